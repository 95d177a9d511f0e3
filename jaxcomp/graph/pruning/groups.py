"""Dependency groups: the sets of parameter slices that are pruned together."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.graph.inputs import Inputs
from jaxcomp.graph.pruning.costs import Costs
from jaxcomp.graph.quant_tree import Quantizers, with_formats
from jaxcomp.graph.runs import Budget
from jaxcomp.numerics.learned_format import ORDER, Layout
from pallas_kernels import sharding


class Family(NamedTuple):
    """Layers whose output channels are coupled, and the number of groups that those form."""

    layers: tuple[str, ...]
    size: int


@dataclasses.dataclass(frozen=True, eq=False)
class Grouping:
    """Where the groups lie in a model's parameters. Users hold it inside a `Groups`.

    Groups are numbered by family, and then by step of a scan. The number `len(self)` stands for no
    group, so a vector over groups has one spare entry at its end.

    Attributes:
      families: the prunable families, in the order they run.
      depths: by family, the steps of a scan that each have groups of their own, or 1.
      channels: by family, the channels that one group holds.
      cut: by leaf and axis, the group of each index, in a shape that broadcasts to the leaf.
      zeroed: the part of `cut` that produces the channels, and that pruning sets to zero.
      shapes: of all leaves.
      costs: MACs and bytes, as functions of the families' widths.
      state: the leaves that hold running state.
      example: the abstract inputs that were traced.
      nested: whether the optimizer finds the model under "model" even without "quant".
      stops: by family, the only numbers of groups that a layer may be left with, or None for any.
        It is empty if no family has such a limit.
      budgets: those of the runs that were set up on these groups. `shrink` checks against them.
    """

    families: tuple[Family, ...]
    depths: tuple[int, ...]
    channels: tuple[int, ...]
    cut: Mapping[str, Mapping[int, np.ndarray]]
    zeroed: Mapping[str, Mapping[int, np.ndarray]]
    shapes: Mapping[str, tuple[int, ...]]
    costs: Costs
    state: frozenset[str]
    example: Inputs
    nested: bool = False
    stops: tuple[tuple[int, ...] | None, ...] = ()
    budgets: list[Budget] = dataclasses.field(default_factory=list)

    def __len__(self) -> int:
        return sum(family.size for family in self.families)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Groups:
    """What can be pruned together, and why the rest cannot. `len` counts the groups.

    Attributes:
      families: the prunable families, in the order they run.
      left_whole: the reason for each layer or matrix that cannot be pruned.
    """

    families: tuple[Family, ...]
    left_whole: Mapping[str, str]
    _grouping: Grouping

    def __len__(self) -> int:
        return len(self._grouping)

    def __repr__(self) -> str:
        lines = [f"{len(self)} groups in {len(self.families)} families"]
        for (layers, size), depth in zip(self.families, self._grouping.depths, strict=True):
            each = f" ({size // depth} in each of {depth} steps)" if depth > 1 else ""
            lines.append(f"  {size:5} {', '.join(layers)}{each}")
        lines += [f"  whole {name}: {reason}" for name, reason in self.left_whole.items()]
        return "\n".join(lines)


def grouping_of(groups: Groups) -> Grouping:
    """Opens the groups that a verb was given."""
    if not isinstance(groups, Groups):
        raise TypeError(f"groups must come from find_groups, not be a {type(groups).__name__}.")
    return groups._grouping


def nested(groups: Groups) -> Groups:
    """Returns the same groups, for an optimizer that sees the model's leaves under "model"."""
    return dataclasses.replace(groups, _grouping=dataclasses.replace(groups._grouping, nested=True))


def family_numbers(groups: Grouping) -> np.ndarray:
    """Returns each group's family. The spare entry has a family of its own."""
    sizes = [family.size for family in groups.families]
    return np.repeat(np.arange(len(sizes) + 1), [*sizes, 1])


def full_widths(groups: Grouping) -> jax.Array:
    """Returns the widths that `Costs` takes, before any pruning."""
    return jnp.asarray(np.bincount(family_numbers(groups)) // [*groups.depths, 1], jnp.float32)


def widths_without(groups: Grouping, gone: jax.Array) -> jax.Array:
    """Returns the same once some groups have gone."""
    count = len(groups.families) + 1
    left = jax.ops.segment_sum(1 - gone.astype(jnp.int32), family_numbers(groups), count)
    return (left // np.array([*groups.depths, 1])).astype(jnp.float32)


def check_leaves(groups: Grouping, leaves: Mapping[str, Any], needed: Iterable[str]) -> None:
    """Checks that the needed leaves are there, in the shapes that the groups were found with."""
    for name in needed:
        if name not in leaves:
            raise ValueError(
                f"The groups include {name}, which is not in params. Find them on the same params, "
                "mark running state with state=, and put masks inside geta or prune, not around it."
                ' In Linen, shrink takes all the variables, and an optimizer variables["params"].'
                " In NNX, wrt= must select all that is pruned, so nnx.LoRAParam needs sparsity=0."
            )
        if leaves[name].shape != groups.shapes[name]:
            raise ValueError(
                f"{name} has the shape {leaves[name].shape}, but the groups were found with "
                f"{groups.shapes[name]}. Call find_groups again on this model."
            )


def with_offsets(quantizers: Quantizers) -> set[str]:
    return {name for name, roles in quantizers.items() if "offset" in roles.get("x", ())}


def input_groups(groups: Grouping, name: str, rows: Sequence[int]) -> list[np.ndarray]:
    """For each axis of a weight that is pruned and is not one of `rows`, its part of `cut`."""
    return [numbers for axis, numbers in groups.cut.get(name, {}).items() if axis not in rows]


def check_quantizers(groups: Grouping, quantizers: Quantizers) -> None:
    """Checks that deleting a group would change no other weight's or input's rounding."""
    for name, scalars in with_formats(quantizers).items():
        format_, rows = Layout.of(scalars)
        is_shared = format_.group_size is not None or "smoothing" in scalars
        in_rows = format_.block_rows > 1 and name in groups.cut
        if in_rows or (is_shared and ORDER not in scalars and input_groups(groups, name, rows)):
            raise ValueError(
                f"Channels of {name} share their scales, so it must be told of pruning. Call "
                "find_groups first, and give fake_quantize groups=. Or prune and shrink first."
            )
    for name in sorted(with_offsets(quantizers) & groups.cut.keys()):
        if groups.cut[name].keys() - groups.zeroed.get(name, {}).keys():
            raise ValueError(
                f"The input of {name} has an LSQ+ offset, so its channels cannot be pruned. Call "
                "find_groups after fake_quantize, or use offset=False."
            )


def sum_by_group(groups: Grouping, leaves: Mapping[str, jax.Array]) -> jax.Array:
    """Adds up the entries that produce each group's channel."""
    sums, numbers = [jnp.zeros(1)], [np.array([len(groups)])]
    for name, axes in groups.zeroed.items():
        for indices in axes.values():
            others = tuple(axis for axis, size in enumerate(indices.shape) if size == 1)
            part, indices = leaves[name].sum(others, dtype=jnp.float32), indices.squeeze(others)
            if (mesh := sharding.mesh_of(part)).size > 1 and not mesh.are_all_axes_manual:
                indices, places = np.unique(indices, return_inverse=True)
                part = _reduced(part, places, jax.NamedSharding(mesh, jax.P()))
            sums.append(part.ravel())
            numbers.append(indices.ravel())
    return jax.ops.segment_sum(jnp.concatenate(sums), np.concatenate(numbers), len(groups) + 1)


def _reduced(part: jax.Array, places: np.ndarray, whole: jax.NamedSharding) -> jax.Array:
    """Each device adds in its own channels, so they meet in an all-reduce, not a gather."""
    beside = jnp.zeros_like(part, jnp.int32) + places  # It is sharded as `part` is.
    zeros = jnp.zeros(places.max() + 2)  # The spare entry stops XLA from sharding this too.
    return zeros.at[beside].add(part, out_sharding=whole if sharding.axes_of(part) else None)[:-1]


def spread(groups: Grouping, name: str, leaf: jax.Array, per_group: jax.Array) -> list[jax.Array]:
    """Lays a vector over groups along each producing axis of a leaf, ready to broadcast."""
    parts = [per_group[indices] for indices in groups.zeroed[name].values()]
    return [sharding.broadcast_beside(leaf, part, part.shape) for part in parts]
