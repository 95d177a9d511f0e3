"""Bookkeeping for which indices of which axes can only be deleted together."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy import sparse

from jaxcomp.graph.trace import Value


class Axis(NamedTuple):
    """An id for each index, and the value that its slice takes once its group is zeroed."""

    ids: np.ndarray
    rest: np.ndarray  # NaN where it is not known

    def zeros_only(self) -> "Axis":
        """The axis after a linear map along the others, which preserves only zeros."""
        return Axis(self.ids, np.where(self.rest == 0, 0.0, np.nan))


class Ties:
    """A union-find with an id for each index of each axis of a graph's values.

    A primitive's rule ties the ids that must be deleted together, and freezes those that cannot be
    deleted. `solve` then gives the connected components.
    """

    def __init__(self) -> None:
        self._count = 0
        self._axes: dict[Value, list[Axis]] = {}
        self._edges = [np.zeros((2, 0), int)]
        self._frozen: list[tuple[np.ndarray, str]] = []
        self.uniform: dict[Value, float] = {}  # arrays known to hold one value throughout
        self.indexed: Mapping[Value, set[int]] = {}  # axes that are taken apart, or become space
        self.state: list[np.ndarray] = []  # the ids of leaves that hold running state
        self.new_state: set[Value] = set()  # outputs that replace leaves, and are cut as those are
        self.summed: list[np.ndarray] = []  # ids that a reduction adds up, as zeros
        self.placed: list[np.ndarray] = []  # ids whose position matters, as in `Components`

    def __getitem__(self, value: Value) -> list[Axis]:
        """Returns a value's axes. One that no rule made is computed in full, then sliced."""
        if value not in self._axes:
            self._axes[value] = [self.fresh(size) for size in value.shape]
        return self._axes[value]

    def __setitem__(self, value: Value, axes: list[Axis]) -> None:
        self._axes[value] = axes

    def constant(self, value: Value) -> float:
        return self.uniform.get(value, value.scalar)

    def fresh(self, size: int, rest: float = np.nan, placed: bool = True) -> Axis:
        ids = np.arange(self._count, self._count + size)
        self._count += size
        if size == 1:
            self.freeze(ids, "it has one channel")
        if placed:
            self.placed.append(ids)
        return Axis(ids, np.full(size, rest))

    def tie(self, first: np.ndarray, second: np.ndarray) -> None:
        if first is not second:
            self._edges.append(np.stack(np.broadcast_arrays(first, second)).reshape(2, -1))

    def freeze(self, ids: np.ndarray, reason: str) -> None:
        self._frozen.append((ids, reason))

    def freeze_value(self, value: Value, reason: str) -> None:
        for axis in self[value]:
            self.freeze(axis.ids, reason)

    def solve(self) -> "Components":
        first, second = np.concatenate(self._edges, axis=1)
        links = sparse.coo_array((np.ones(len(first), bool), (first, second)), (self._count,) * 2)
        count, label = sparse.csgraph.connected_components(links, directed=False)
        reasons = np.full(count, "", object)
        for ids, reason in reversed(self._frozen):
            reasons[label[ids]] = reason

        def touched(parts: list[np.ndarray]) -> np.ndarray:
            return np.bincount(label[np.concatenate([first[:0], *parts])], minlength=count) > 0

        # Most values pass their operand's ids on, and those are looked up once.
        distinct = {id(axis.ids): axis.ids for axes in self._axes.values() for axis in axes}
        found = {key: label[ids] for key, ids in distinct.items()}
        labels = {value: [found[id(a.ids)] for a in axes] for value, axes in self._axes.items()}
        kinds = np.zeros(count, np.uint64)
        marks = np.random.default_rng(0).integers(2**63, size=len(found), dtype=np.uint64)
        for mark, indices in zip(marks, found.values(), strict=True):
            np.add.at(kinds, indices, mark)
        return Components(labels, reasons, kinds, touched(self.summed), touched(self.placed))


class Components(NamedTuple):
    """Sets of indices that can only be deleted together. All but `labels` are [components] arrays.

    In `relu(x @ a) @ b`, column j of `a`, feature j of the hidden values and row j of `b` are one.

    Attributes:
      labels: by value and axis, the component of each index.
      reasons: the first reason why it must stay, or "".
      kinds: a hash of how many indices it has on each axis of each value. Components of one kind,
        such as the channels of a layer, form a family.
      summed: whether a reduction adds it up, as a norm over channels does.
      placed: whether its position matters, because it lines up with something that is no
        parameter, such as a constant vector. Then all steps of a scan must keep the same channels.
    """

    labels: dict[Value, list[np.ndarray]]
    reasons: np.ndarray
    kinds: np.ndarray
    summed: np.ndarray
    placed: np.ndarray
