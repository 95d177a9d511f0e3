"""Keeps the inputs that share a scale as they will be once the pruned ones are gone."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.graph.pruning.groups import Grouping, family_numbers, input_groups
from jaxcomp.graph.quant_tree import Quantizers, with_formats
from jaxcomp.numerics import catalog, learned_format
from jaxcomp.numerics.learned_format import ORDER, Layout
from jaxcomp.qat.blocks import Blocks
from jaxcomp.qat.calibration import ByLayer


def prepared(groups: Grouping, scalars: ByLayer) -> ByLayer:
    """Gives an order of inputs to each weight whose groups of inputs pruning can change."""
    result = dict(scalars)
    for name, own in scalars.items():
        if not learned_format.has_format(own):
            continue
        format_, rows = Layout.of(own)
        if not (cut := input_groups(groups, name, rows)):
            continue
        cause = None
        if "smoothing" in own or format_.inputs == "group":
            cause = "its input is smoothed, or rounded in groups"
        elif format_.group_size and any(x.shape[axis] > 1 for x in cut for axis in rows):
            cause = "each step of a scan chooses its own"
        if cause:
            raise ValueError(
                f"The inputs of {name} cannot be pruned in {format_.name}: {cause}. Prune and "
                "shrink the float model first."
            )
        if format_.group_size:
            inputs = math.prod(_input_shape(groups, name, rows))
            result[name] = own | {ORDER: jnp.arange(1, inputs + 1, dtype=jnp.float32)}
    return result


def check_widths(groups: Grouping, blocks: Blocks, quantizers: Quantizers) -> None:
    """Checks that every width which a run can end with fills whole blocks of its format."""
    family = family_numbers(groups)
    for name, own in with_formats(quantizers).items():
        format_, rows = Layout.of(own)
        shape = _input_shape(groups, name, rows)
        for numbers in input_groups(groups, name, rows) if ORDER in own else ():
            numbers = np.broadcast_to(numbers, shape)
            for group in np.unique(family[numbers[numbers < len(groups)]]):
                ends = blocks.ends[group]
                each = (family[numbers] == group).sum() // ends[0]
                if (each * (ends[0] - ends) % format_.block).any():
                    raise ValueError(
                        f"{name} is in {catalog.label(format_)}, so it must keep a multiple of "
                        f"{format_.block} inputs. Pass multiple_of={format_.block}."
                    )


def after(
    groups: Grouping, name: str, weight: jax.Array, scalars: dict[str, jax.Array], pruned: jax.Array
) -> dict[str, jax.Array]:
    """Returns a weight's scalars, given the groups that are pruned so far."""
    if ORDER not in scalars:
        return scalars
    rows = Layout.of(scalars).rows
    start = jnp.zeros(_input_shape(groups, name, rows), bool)
    cut = (pruned[numbers] for numbers in input_groups(groups, name, rows))
    return _regrouped(weight, scalars, functools.reduce(jnp.logical_or, cut, start).ravel())


_regrouped = jax.jit(learned_format.regrouped)


def _input_shape(groups: Grouping, name: str, rows: tuple[int, ...]) -> list[int]:
    return [1 if axis in rows else size for axis, size in enumerate(groups.shapes[name])]
