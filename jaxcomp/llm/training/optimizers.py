"""The optimizers of the two phases: GETA's pruning of float weights, and the tuning of codes."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxcomp.graph import paths
from jaxcomp.graph.pruning.groups import Groups, grouping_of, spread, sum_by_group
from jaxcomp.llm.models.dense import Params
from jaxcomp.llm.options import RATE
from jaxcomp.llm.training.devices import STACKED
from jaxcomp.optim.adafactor import adafactor, scale_by_adafactor
from jaxcomp.optim.axes import FactorAxes
from jaxcomp.qat.blocks import Blocks
from jaxcomp.qat.transforms import prune

# The first steps only rank the channels. Those then fade out over a share of all steps.
_PROBING, _MOST_PROBING, _FADING = 0.05, 16, 0.3
# The rates of `Tuned.moved` at the default rate, times the root of the steps. A batch says little
# of one code, so places also walk at random, and must not get far that way.
_TUNING_RATES = 4, 24


def _axes(name: str, shape: tuple[int, ...]) -> FactorAxes:
    if "/places/" in name:
        return FactorAxes(row=-3, column=(-2, -1))
    is_matrix = len(shape) - name.startswith(STACKED) > 1 and "/scalars/" not in name
    return FactorAxes(row=-2 if is_matrix else (), column=-1)


def probing_steps(steps: int) -> int:
    return min(max(int(_PROBING * steps), 1), _MOST_PROBING)


def pruning(groups: Groups | None, steps: int, rate: float) -> optax.GradientTransformation:
    """Adafactor, within `prune` if there are groups. All of them go that may."""
    still = probing_steps(steps) if groups else 0
    falling = optax.linear_schedule(rate, 0, steps - still)
    inner = adafactor(optax.join_schedules([lambda _: 0.0, falling], [still]), axes=_axes)
    if groups is None:
        return inner
    going = Blocks(grouping_of(groups), 1, 1).removable.sum()
    return prune(
        inner,
        groups,
        steps=steps,
        sparsity=(going + 0.5) / len(groups),
        warmup_steps=still,
        pruning_steps=max(int(_FADING * steps), 1),
    )


def by_magnitude(groups: Groups, params: Params) -> Params:
    """Zeroes as many groups at once: the lightest. Training has to do better than this."""
    grouping, leaves = grouping_of(groups), paths.flatten(params)
    squares = sum_by_group(grouping, {name: jnp.square(leaves[name]) for name in grouping.zeroed})
    block, price = Blocks(grouping, 1, 1).price(squares, jnp.zeros(len(squares), bool))
    for name in grouping.zeroed:
        for stays in spread(grouping, name, leaves[name], jnp.isinf(price)[block]):
            leaves[name] = jnp.where(stays, leaves[name], 0)
    return paths.replace(params, leaves)


def finishing(steps: int, rate: float) -> optax.GradientTransformation:
    """Moves the stacks under "tuned" along Adafactor's directions."""
    scaling = scale_by_adafactor(axes=_axes, multiply_by_parameter_scale=False)

    def update(gradients: Params, state: Any, params: Any) -> tuple[Params, Any]:
        now = rate / RATE * (1 - state.count / steps) / steps**0.5
        directions, state = scaling.update(gradients, state)
        pairs = zip(params["tuned"], directions["tuned"], strict=True)
        moved = {
            "tuned": [tuned.moved(way, *(now * x for x in _TUNING_RATES)) for tuned, way in pairs]
        }
        return jax.tree.map(jnp.subtract, moved, params), state

    return optax.GradientTransformation(scaling.init, update)
