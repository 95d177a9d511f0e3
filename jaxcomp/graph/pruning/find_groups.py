"""Sorts the components of a traced model into families of groups."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxcomp.graph import paths
from jaxcomp.graph.analysis import Analysis
from jaxcomp.graph.compressed import as_compressed
from jaxcomp.graph.inputs import Inputs
from jaxcomp.graph.layers import matmul
from jaxcomp.graph.layers.leftover import leftover_layers
from jaxcomp.graph.pruning import propagate
from jaxcomp.graph.pruning.costs import Costs, LayerCost, LeafCost
from jaxcomp.graph.pruning.groups import Family, Grouping, Groups, with_offsets
from jaxcomp.graph.quant_tree import Quantizers
from jaxcomp.graph.trace import Apply, Loop, Value


def find_groups(
    apply: Apply,
    params: paths.PyTree,
    *inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    state: Any = None,
    exclude: str | Iterable[str] = (),
    through_norms: bool = False,
) -> Groups:
    """Finds the channels that can be deleted once their parameters are zero.

    Only shapes are read, so parameters and inputs may be abstract.

    Args:
      apply: the model, `apply(params, *inputs, **kwargs)`.
      params: its parameters.
      *inputs: an example input, or several `Call`s.
      kwargs: keyword arguments for `apply`.
      state: a mask over the model's own params that marks running state, such as BatchNorm's.
        What an earlier verb was told is remembered.
      exclude: patterns for layers whose output channels must all stay.
      through_norms: also prune channels that LayerNorm or RMSNorm averages over, such as a
        transformer's residual stream. The shrunk model is exact because it goes on dividing by the
        original width, so its parameters do not suit a narrower instance of your class.

    Returns:
      The groups, for `geta`, `prune` and `shrink`. Print them to see what was found.

    Examples:
      >>> groups = jaxcomp.find_groups(apply, params, x)
      >>> tx = jaxcomp.prune(optax.adam(1e-3), groups, steps=1000, macs=0.5)
    """
    model = as_compressed("find_groups", apply, params, state)
    example = Inputs.example("find_groups", inputs, kwargs)
    weights, quantizers = model.split(params)
    analysis = model.analyse(weights, example)
    excluded = paths.matching(exclude, {**analysis.found.tables, **analysis.layers})
    example = example.abstract()
    return build_groups(analysis, model.state, example, quantizers, excluded, through_norms)


def build_groups(
    analysis: Analysis,
    state: frozenset[str],
    example: Inputs,
    quantizers: Quantizers,
    excluded: Iterable[str] = (),
    through_norms: bool = False,
) -> Groups:
    produced = {
        name: _produced(analysis, name) for name in {**analysis.found.tables, **analysis.layers}
    }
    reasons = _reasons(analysis, quantizers, [produced[name] for name in excluded], through_norms)

    # A family is components of one kind. Each keeps a group, so no axis is ever left empty.
    free, kinds = reasons == "", analysis.components.kinds
    members: dict[int, np.ndarray] = {}
    producers: dict[int, list[str]] = {}
    for name, labels in produced.items():
        labels = _distinct(labels[free[labels]])
        for kind in _distinct(kinds[labels]).tolist():
            producers.setdefault(kind, []).append(name)
            members.setdefault(kind, labels[kinds[labels] == np.uint64(kind)])
    for kind in [kind for kind, labels in members.items() if len(labels) == 1]:
        reasons[members.pop(kind)] = "its channels can only go all together"

    numbering = _Numbering(analysis, list(members.values()))
    cut: dict[str, dict[int, np.ndarray]] = {}
    zeroed: dict[str, dict[int, np.ndarray]] = {}
    shapes = {}
    for name, leaf in analysis.graph.leaves.items():
        shapes[name] = tuple(len(analysis.remaining(leaf, i)) for i in range(len(leaf.shape)))
        for axis in range(len(leaf.shape)):
            if len(numbering.families_on(leaf, axis)):
                cut.setdefault(name, {})[axis] = numbers = numbering.numbers(name, axis)
                if propagate.is_zeroed(name, axis, analysis.layers, state):
                    zeroed.setdefault(name, {})[axis] = numbers

    left_whole = {
        name: reasons[labels[0]] if len(labels) else "it has no output channels"
        for name, labels in produced.items()
        if (numbering.family[labels] == len(members)).all()
    }
    seen = cut.keys() | produced.keys()
    left_whole |= {name: why for name, why in analysis.not_layers.items() if name not in seen}
    families = tuple(
        Family(tuple(producers[kind]), int(size))
        for kind, size in zip(members, np.diff(numbering.starts), strict=True)
    )
    grouping = Grouping(
        families=families,
        depths=tuple(numbering.depths[:-1].tolist()),
        channels=numbering.channels(),
        cut=cut,
        zeroed=zeroed,
        shapes=shapes,
        costs=numbering.costs(state),
        state=state,
        example=example,
    )
    return Groups(families, left_whole, grouping)


def _distinct(values: np.ndarray) -> np.ndarray:
    """Drops repeats, and keeps the order."""
    return values[np.sort(np.unique(values, return_index=True)[1])]


def _produced(analysis: Analysis, name: str) -> np.ndarray:
    """Returns the components of a table's rows and of a layer's output channels."""
    axes = [(analysis.graph.leaves[name], axis) for axis in analysis.found.tables.get(name, ())]
    for use in analysis.layers[name].uses if name in analysis.layers else ():
        axes += [(use.weight, axis) for axis in use.channel_axes]
    return np.concatenate([np.zeros(0, int), *(analysis.remaining(*axis) for axis in axes)])


def _reasons(
    analysis: Analysis, quantizers: Quantizers, excluded: list[np.ndarray], through_norms: bool
) -> np.ndarray:
    """Returns why each component must stay, or an empty string."""
    reasons, summed = analysis.components.reasons.copy(), analysis.components.summed

    def hold(labels: np.ndarray, reason: str) -> None:
        reasons[labels[reasons[labels] == ""]] = reason

    for labels in excluded:
        reasons[labels] = "it is excluded, or shares its channels with a layer that is"
    for name in with_offsets(quantizers) & analysis.layers.keys():
        for axis in analysis.layers[name].summed_axes:
            labels = analysis.remaining(analysis.graph.leaves[name], axis)
            hold(labels, f"the LSQ+ offset of {name} moves its zeros")
    if not (through_norms or summed[analysis.deleted].any()):
        hold(
            np.flatnonzero(summed),
            "a sum runs across its channels, as in LayerNorm or RMSNorm; see through_norms",
        )
    return reasons


class _Numbering:
    """Gives each component its family and its group numbers. A spare family holds the rest."""

    def __init__(self, analysis: Analysis, members: list[np.ndarray]) -> None:
        self._analysis, self._spare = analysis, len(members)
        self.family = np.full(len(analysis.deleted), self._spare)
        self._place = np.zeros_like(self.family)
        for index, labels in enumerate(members):
            self.family[labels], self._place[labels] = index, np.arange(len(labels))
        self._widths = np.array([*map(len, members), 1])

        # The steps of a scan choose their own channels if nothing but stacks tells those apart.
        placed = analysis.components.placed
        loops: list[set[Loop | None]] = [
            {None} if placed[labels].any() else set() for labels in members
        ]
        for name, leaf in analysis.graph.leaves.items():
            for axis in range(len(leaf.shape)):
                for index in self.families_on(leaf, axis):
                    loops[index].add(
                        stack.loop if (stack := analysis.found.stacks.get(name)) else None
                    )
        lengths = [loop.length if len(each) == 1 and (loop := each.pop()) else 1 for each in loops]
        self.depths = np.array([*lengths, 1])
        self.starts = np.cumsum([0, *(self._widths * self.depths)[:-1]])

    def _per_group(self, value: Value, axis: int) -> np.ndarray:
        families = self.family[self._analysis.remaining(value, axis)]
        return np.bincount(families, minlength=self._spare + 1) // self._widths

    def families_on(self, value: Value, axis: int) -> np.ndarray:
        return np.flatnonzero(self._per_group(value, axis)[:-1])

    def numbers(self, name: str, axis: int) -> np.ndarray:
        """Returns the group of each index of an axis, in a shape that broadcasts to the leaf."""
        leaf = self._analysis.graph.leaves[name]
        labels = self._analysis.remaining(leaf, axis)
        family = self.family[labels]

        def along(axis: int, vector: np.ndarray) -> np.ndarray:
            return vector.reshape([-1 if i == axis else 1 for i in range(len(leaf.shape))])

        numbers = along(axis, self.starts[family] + self._place[labels])
        if (depth := self.depths[family].max()) == 1:
            return numbers
        stride = along(axis, np.where(self.depths[family] > 1, self._widths[family], 0))
        return numbers + stride * along(self._analysis.found.stacks[name].axis, np.arange(depth))

    def channels(self) -> tuple[int, ...]:
        """Returns the channels that one group of each family gives the layers it is part of."""
        counts = np.zeros(self._spare + 1, int)
        for layer in self._analysis.layers.values():
            for use in layer.uses:
                weight, read = use.weight, use.summed
                if use.node.primitive == matmul.CONV:  # Its window holds no channels.
                    read = use.node.params["dimension_numbers"].rhs_spec[1:2]
                for axes in (use.channel_axes, read):
                    for axis in axes:
                        others = math.prod(weight.shape[i] for i in axes if i != axis)
                        counts = np.gcd(counts, others * self._per_group(weight, axis))
        return tuple(counts[:-1].clip(1).tolist())

    def costs(self, state: frozenset[str]) -> Costs:
        numbers: dict[tuple[tuple[int, ...], int, int], int] = {}

        def number(value: Value, axis: int) -> int:
            now = size = value.shape[axis]
            per_group = [0] * self._spare + [size]
            if value in self._analysis.components.labels:  # No value in a while_loop or cond is.
                now = len(self._analysis.remaining(value, axis))
                per_group = self._per_group(value, axis).tolist()
            return numbers.setdefault((tuple(per_group), now, size), len(numbers))

        found = self._analysis.found
        counted = found.lookups | found.layers | leftover_layers(self._analysis.graph, found, state)
        layers = {name: LayerCost.of(each, number) for name, each in counted.items()}
        leaves = {
            name: LeafCost([number(leaf, i) for i in range(len(leaf.shape))], leaf.dtype.itemsize)
            for name, leaf in self._analysis.graph.leaves.items()
        }
        return Costs(
            lengths=np.array([per_group for per_group, _, _ in numbers], np.float32),
            current=[now for _, now, _ in numbers],
            original=[original for _, _, original in numbers],
            layers=layers,
            leaves=leaves,
        )
