"""`geta` and `prune`, the optax transforms."""

import dataclasses
import warnings
from typing import Any, Literal

import optax

from jaxcomp.graph.pruning.groups import Groups, grouping_of
from jaxcomp.qat import scalars
from jaxcomp.qat.blocks import Blocks
from jaxcomp.qat.budget import Budget
from jaxcomp.qat.schedule import Schedule
from jaxcomp.qat.selection import Selector
from jaxcomp.qat.slots import bit_range
from jaxcomp.qat.step import Engine

Rule = Literal["fisher", "published"]


def geta(
    inner: optax.GradientTransformation,
    groups: Groups,
    *,
    steps: int,
    sparsity: float | None = None,
    macs: float | None = None,
    bops: float | None = None,
    bytes: float | None = None,
    multiple_of: int = 1,
    max_pruned: float = 1.0,
    bits: int | tuple[int, int] = (4, 8),
    activation_bits: int | tuple[int, int] | None = None,
    mean_bits: float | None = None,
    rule: Rule = "fisher",
    warmup_steps: int | None = None,
    projection_steps: int | None = None,
    projection_periods: int | None = None,
    pruning_steps: int | None = None,
    pruning_periods: int | None = None,
    quantizer_optimizer: optax.GradientTransformation | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Prunes and chooses bits while `inner` trains (Qu et al., arXiv 2502.16638).

    A run warms up, lowers the limit on bits, prunes in periods, and then cools down with the
    structure fixed. The transform goes last in a chain; `MultiSteps` and `apply_if_finite` may wrap
    it. All arguments are static, so put `inject_hyperparams` around `inner`.

    Args:
      inner: the optimizer, learning rate included. It sees the model's own tree, `params["model"]`,
        so it cannot search along a line, as `lbfgs` does by default.
      groups: from `find_groups`.
      steps: the length of the run, in updates applied. Later steps go on cooling down.
      sparsity: the share of groups to zero, rounded down to whole groups. The default is 0.5.
      macs: in place of `sparsity`, the most that may remain of the MACs, as a share.
      bops: in place of `sparsity`, the most that may remain of the float model's bit operations,
        as a share. Channels and bits compete for this budget.
      bytes: the same for the float model's bytes, after `shrink` and `pack`.
      multiple_of: pruned layers keep a multiple of this many channels. Groups then go in blocks,
        until the target is met or passed.
      max_pruned: the largest share of its channels that any layer may lose.
      bits: the fewest and most bits that a weight may end with, or one number for all.
      activation_bits: the same for layers' inputs. The default is `bits`.
      mean_bits: the most that the final bits may average, weighted by their layers' MACs. The
        default is the middle of the range. For the "fisher" rule, under `sparsity` or `macs`.
      rule: "fisher" ranks channels and bits by the loss that they are estimated to save.
        "published" is the paper's saliency and joint step.
      warmup_steps: by default a tenth of `steps`.
      projection_steps: by default a tenth of `steps`.
      projection_periods: the number of cuts to the limit on bits, by default 4.
      pruning_steps: by default three tenths of `steps`.
      pruning_periods: the number of rounds of pruning, by default 10.
      quantizer_optimizer: trains bits, and the logarithms of ranges and exponents. The default is
        Adam, at a rate that falls from 0.01 to 0 over `steps`. Under it, an input's range that is
        far too small grows faster.

    Returns:
      A transform for the params that `fake_quantize` returned. `update` needs `params`.

    Examples:
      >>> apply, params = jaxcomp.fake_quantize(apply, params, x)
      >>> groups = jaxcomp.find_groups(apply, params, x)
      >>> tx = jaxcomp.geta(optax.adam(1e-3), groups, steps=1000, bops=0.05, bits=(2, 8))
      >>> opt_state = tx.init(params)
    """
    schedule = Schedule.create(
        steps, warmup_steps, projection_steps, projection_periods, pruning_steps, pruning_periods
    )
    ranges = {
        "w": bit_range("bits", bits),
        "x": bit_range("activation_bits", bits if activation_bits is None else activation_bits),
    }
    on_bits = {"mean_bits": mean_bits, "bops": bops, "bytes": bytes}
    given = [name for name, value in on_bits.items() if value is not None]
    if given and rule == "published":
        raise ValueError(
            f'The published rule sets widths itself, so {given[0]} needs rule="fisher".'
        )
    if len(given) > 1:
        raise ValueError(f"Give one budget for the widths, not {' and '.join(given)}.")
    shares = {"sparsity": sparsity, "macs": macs, "bops": bops, "bytes": bytes}
    tx = _transform(
        inner,
        groups,
        schedule,
        shares=shares,
        multiple_of=multiple_of,
        max_pruned=max_pruned,
        rule=rule,
        quantizer_optimizer=quantizer_optimizer,
        ranges=ranges,
        mean_bits=mean_bits,
    )

    def init(params: optax.Params) -> optax.OptState:
        state: Any = tx.init(params)
        if activation_bits is not None and not state.compression.activation_bits:
            warnings.warn(
                "activation_bits has no effect, because no layer's input is quantized. Pass "
                "activations=jaxcomp.LearnedBits() to fake_quantize.",
                stacklevel=2,
            )
        return state

    return optax.GradientTransformationExtraArgs(init, tx.update)


def prune(
    inner: optax.GradientTransformation,
    groups: Groups,
    *,
    steps: int,
    sparsity: float | None = None,
    macs: float | None = None,
    bops: float | None = None,
    bytes: float | None = None,
    multiple_of: int = 1,
    max_pruned: float = 1.0,
    rule: Rule = "fisher",
    warmup_steps: int | None = None,
    pruning_steps: int | None = None,
    pruning_periods: int | None = None,
    quantizer_optimizer: optax.GradientTransformation | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Prunes while `inner` trains. The arguments mean what they do for `geta`.

    There is no projection stage. If the model has quantizers, they keep their bits and train
    their ranges.

    Examples:
      >>> groups = jaxcomp.find_groups(apply, params, x)
      >>> tx = jaxcomp.prune(optax.adam(1e-3), groups, steps=1000, macs=0.5)
      >>> opt_state = tx.init(params)
    """
    schedule = Schedule.create(steps, warmup_steps, 0, None, pruning_steps, pruning_periods)
    shares = {"sparsity": sparsity, "macs": macs, "bops": bops, "bytes": bytes}
    return _transform(
        inner,
        groups,
        schedule,
        shares=shares,
        multiple_of=multiple_of,
        max_pruned=max_pruned,
        rule=rule,
        quantizer_optimizer=quantizer_optimizer,
    )


def _transform(
    inner: optax.GradientTransformation,
    groups: Groups,
    schedule: Schedule,
    *,
    shares: dict[str, float | None],
    multiple_of: int,
    max_pruned: float,
    rule: Rule,
    quantizer_optimizer: optax.GradientTransformation | None,
    ranges: dict[str, tuple[int, int]] | None = None,
    mean_bits: float | None = None,
) -> optax.GradientTransformationExtraArgs:
    if not hasattr(inner, "update"):
        raise TypeError(f"inner must be an optimizer, such as optax.adam(1e-3), not {inner!r}.")
    grouping = grouping_of(groups)
    if not any(cost.uses for cost in grouping.costs.layers.values()):
        raise ValueError(f"find_groups found no dense or conv layer.\n{groups}")
    if rule not in ("fisher", "published"):
        raise ValueError(f'rule must be "fisher" or "published", not {rule!r}.')
    if quantizer_optimizer is None:
        quantizer_optimizer = scalars.default_optimizer(schedule.steps)
    selector = Selector(
        grouping, schedule.periods, shares, Blocks(grouping, multiple_of, max_pruned)
    )
    averages = bool(ranges) and rule == "fisher" and not selector.counts_bits
    engine = Engine(
        inner=optax.with_extra_args_support(inner),
        quantizer_optimizer=optax.with_extra_args_support(quantizer_optimizer),
        # A run that prunes nothing needs none of the groups' leaves, so any may be frozen.
        groups=dataclasses.replace(grouping, zeroed={}) if shares["sparsity"] == 0 else grouping,
        schedule=schedule,
        budget=Budget(grouping, selector, int(schedule.pruning[-1]), ranges, mean_bits, averages),
        published=rule == "published",
    )
    grouping.budgets.append(engine.budget)
    return optax.GradientTransformationExtraArgs(engine.init, engine.update)
