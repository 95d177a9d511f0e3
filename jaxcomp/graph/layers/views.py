"""Follows a parameter through the operations that only rearrange or cut it."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Self

import numpy as np

from jaxcomp.graph import pointwise
from jaxcomp.graph.trace import Loop, Node

REORDERS = pointwise.IDENTITIES | {"broadcast_in_dim", "reshape", "squeeze", "transpose"}
PRIMITIVES = REORDERS | {"rev", "scan_constant", "scan_slice", "slice", "split"}
_LONGEST_AXIS = 2**24  # Beyond it, an axis is a flattened matrix, whose offsets would fill memory.

Offsets = tuple[np.ndarray, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """A value whose elements are those of one leaf.

    Its element [i, j] is the flattened leaf's `start + offsets[0][i] + offsets[1][j]`. So with a
    [4, 6] leaf, `leaf[:, 3:].T` has the start 3, the offsets ([0, 1, 2], [0, 6, 12, 18]) and the
    sources (1, 0).

    Attributes:
      leaf: the leaf's name.
      leaf_shape: its shape.
      sources: for each axis, the leaf's axis that it is, or None if a reshape or broadcast made it.
      offsets: a vector for each axis, or None if no such sum describes the value.
      start: the place of its first element, in the first step of any scan.
      index: the leaf's axes of which it holds a single index, as one layer of a stack does.
      steps: for each scan that slices it, how far a step moves along each axis of the leaf.
      sliced: whether any scan does.
    """

    leaf: str
    leaf_shape: tuple[int, ...]
    sources: tuple[int | None, ...]
    offsets: Offsets | None
    start: int = 0
    index: frozenset[int] = frozenset()
    steps: Mapping[Loop, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    sliced: bool = False

    @classmethod
    def whole(cls, leaf: str, shape: tuple[int, ...]) -> Self:
        offsets = None
        if all(0 < size <= _LONGEST_AXIS for size in shape):
            offsets = tuple(np.arange(n) * math.prod(shape[i + 1 :]) for i, n in enumerate(shape))
        return cls(leaf, shape, tuple(range(len(shape))), offsets)

    def after(self, node: Node, loops: Sequence[Loop]) -> list[Self]:
        """Returns the view of each result of one of the `PRIMITIVES`, which runs inside `loops`."""
        params, before, shape = node.params, node.inputs[0].shape, node.outputs[0].shape
        match node.primitive:
            case "scan_slice":
                return [self._scanned(loops[-1])]
            case "slice":
                ends = params["start_indices"], params["limit_indices"]
                parts = map(slice, *ends, params["strides"] or [1] * len(shape))
                return [self._cut(before, dict(enumerate(parts)))]
            case "split":
                ends = np.cumsum([0, *params["sizes"]]).tolist()
                return [self._cut(before, {params["axis"]: s}) for s in map(slice, ends, ends[1:])]
            case "rev":
                return [self._cut(before, dict.fromkeys(params["dimensions"], np.s_[::-1]))]
            case "transpose":
                return [self._transposed(params["permutation"])]
            case "broadcast_in_dim":
                return [self._broadcast(params["broadcast_dimensions"], shape)]
            case "reshape" if (order := params["dimensions"]) is not None:
                return [self._transposed(order)._reshaped([before[i] for i in order], shape)]
        return [self._reshaped(before, shape)]

    def sources_of(self, axes: Iterable[int]) -> set[int]:
        """The leaf's axes that these of its own are, less those that a reshape has changed."""
        return {source for axis in axes if (source := self.sources[axis]) is not None}

    def in_leaf_order(self, axes: Iterable[int]) -> tuple[int, ...]:
        """Sorts some of its axes as their elements lie in the leaf, the slowest first."""
        if (offsets := self.offsets) is None:
            return tuple(axes)
        return tuple(sorted(axes, key=lambda axis: -abs(offsets[axis][:2].sum())))

    def coordinates(self, axes: Sequence[int]) -> np.ndarray:
        """Returns [leaf's rank, elements]: where in the leaf it goes along some of its axes."""
        assert self.offsets is not None
        flat = functools.reduce(np.add.outer, [self.offsets[i] for i in axes], np.array(self.start))
        return np.stack(np.unravel_index(flat.ravel(), self.leaf_shape))

    def behind(self, axes: Sequence[int]) -> tuple[int, ...]:
        """Returns the leaf's axes that some of its own run along, reshaped or not."""
        if self.offsets is None:
            return ()
        return tuple(np.flatnonzero(np.ptp(self.coordinates(axes), axis=1)).tolist())

    def _cut(self, shape: Sequence[int], parts: Mapping[int, slice]) -> Self:
        sizes = {axis: len(range(shape[axis])[part]) for axis, part in parts.items()}
        index = self.index | self.sources_of(i for i, n in sizes.items() if n == 1 < shape[i])
        if self.offsets is None or 0 in sizes.values():
            return dataclasses.replace(self, offsets=None, index=index)
        cut = [each[parts.get(axis, np.s_[:])] for axis, each in enumerate(self.offsets)]
        start = self.start + sum(int(each[0]) for each in cut)
        offsets = tuple(each - each[0] for each in cut)
        return dataclasses.replace(self, offsets=offsets, start=start, index=index)

    def _scanned(self, loop: Loop) -> Self:
        index = self.index | self.sources_of([0])
        view = dataclasses.replace(
            self, sources=self.sources[1:], offsets=None, index=index, sliced=True
        )
        if self.offsets is None:
            return view
        visited = self.coordinates([0])
        first, step = visited[:, 0], visited[:, min(1, loop.length - 1)] - visited[:, 0]
        steps = {**self.steps, loop: tuple(step.tolist())}
        last = first + sum(np.multiply(move, each.length - 1) for each, move in steps.items())
        even = (visited == first[:, None] + np.outer(step, range(loop.length))).all()
        if not even or ((last < 0) | (last >= self.leaf_shape)).any():
            return view
        return dataclasses.replace(view, offsets=self.offsets[1:], steps=steps)

    def _transposed(self, order: Sequence[int]) -> Self:
        offsets = None if self.offsets is None else tuple(self.offsets[i] for i in order)
        sources = tuple(self.sources[i] for i in order)
        return dataclasses.replace(self, sources=sources, offsets=offsets)

    def _broadcast(self, places: Sequence[int], shape: Sequence[int]) -> Self:
        sources, offsets = dict(zip(places, self.sources, strict=True)), None
        if self.offsets is not None and 0 not in shape:
            own = dict(zip(places, self.offsets, strict=True))
            offsets = tuple(np.broadcast_to(own.get(i, 0), size) for i, size in enumerate(shape))
        return dataclasses.replace(
            self, sources=tuple(map(sources.get, range(len(shape)))), offsets=offsets
        )

    def _reshaped(self, before: Sequence[int], shape: Sequence[int]) -> Self:
        # An axis survives a reshape if it has the same size and as many elements ahead of it.
        places = {(math.prod(before[:i]), size): self.sources[i] for i, size in enumerate(before)}
        sources = tuple(places.get((math.prod(shape[:i]), size)) for i, size in enumerate(shape))
        offsets = None if self.offsets is None else _regrouped(self.offsets, shape)
        return dataclasses.replace(self, sources=sources, offsets=offsets)


def _regrouped(offsets: Offsets, shape: Sequence[int]) -> Offsets | None:
    """Returns the offsets of the same elements in another shape, if they are still a sum."""
    unread, result, rest = list(offsets), [], np.zeros(1, int)
    for size in reversed(shape):
        while len(rest) % size:
            if len(unread[-1]) * len(rest) > _LONGEST_AXIS:
                return None
            rest = np.add.outer(unread.pop(), rest).ravel()
        table = rest.reshape(-1, size)
        if (table != table[:, :1] + table[0]).any():
            return None
        result.append(table[0])
        rest = table[:, 0]
    return tuple(reversed(result))
