"""Follows a parameter through the operations that only rearrange or index it."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from jaxcomp.graph import pointwise
from jaxcomp.graph.trace import Loop, Node

PRIMITIVES = pointwise.IDENTITIES | {"broadcast_in_dim", "reshape", "slice", "squeeze", "transpose"}


class Axis(NamedTuple):
    """An axis, by the distance between its elements in the flattened leaf."""

    size: int
    stride: int

    def overlaps(self, other: "Axis") -> bool:
        return max(self.stride, other.stride) < min(math.prod(self), math.prod(other))


@dataclasses.dataclass(frozen=True)
class View:
    """A value that shows a leaf, or one layer of a stacked leaf.

    Attributes:
      leaf: its name.
      leaf_axes: its own axes.
      axes: the value's axes.
      index: for each axis of the leaf that is indexed away, the position or the loop that gives it.
    """

    leaf: str
    leaf_axes: tuple[Axis, ...]
    axes: tuple[Axis, ...]
    index: Mapping[int, int | Loop]

    @classmethod
    def whole(cls, leaf: str, shape: Sequence[int]) -> Self:
        return cls(leaf, _contiguous(shape), _contiguous(shape), {})

    def after(self, node: Node) -> Self | None:
        """Returns the view that a node makes of this one, if strides can express it."""
        shape = node.outputs[0].shape
        if node.primitive == "slice":
            view: Self | None = self
            for axis, (size, start) in enumerate(
                zip(shape, node.params["start_indices"], strict=True)
            ):
                if view and size != self.axes[axis].size:
                    view = view.at(axis, start) if size == 1 else None
            return view
        order = node.params.get("permutation") or node.params.get("dimensions")
        if order and node.primitive != "squeeze":
            return dataclasses.replace(self, axes=tuple(self.axes[i] for i in order)).reshape(shape)
        return self.reshape(shape)

    def at(self, axis: int, position: int | Loop) -> Self | None:
        """Indexes an axis, which is left with size 1."""
        if self.axes[axis].size == 1:
            return self
        if self.axes[axis] not in self.leaf_axes:
            return None
        index = {**self.index, self.leaf_axes.index(self.axes[axis]): position}
        axes = (*self.axes[:axis], Axis(1, 1), *self.axes[axis + 1 :])
        return dataclasses.replace(self, axes=axes, index=index)

    def reshape(self, shape: Sequence[int]) -> Self | None:
        runs: list[Axis] = []  # The longest stretches with one stride, from the innermost out.
        for axis in reversed(self.axes):
            if runs and math.prod(runs[-1]) == axis.stride:
                runs[-1] = Axis(runs[-1].size * axis.size, runs[-1].stride)
            elif axis.size > 1:
                runs.append(axis)
        axes = []
        for size in reversed(shape):
            if size == 1:
                axes.append(Axis(1, 1))
                continue
            if not runs or runs[0].size % size:
                return None
            run = runs.pop(0)
            axes.append(Axis(size, run.stride))
            if run.size > size:
                runs.insert(0, Axis(run.size // size, run.stride * size))
        return dataclasses.replace(self, axes=tuple(reversed(axes)))

    def in_leaf_order(self, axes: Sequence[int]) -> tuple[int, ...]:
        """Sorts some of the value's axes as their elements lie in the leaf."""
        return tuple(sorted(axes, key=lambda axis: -self.axes[axis].stride))

    def behind(self, axes: Sequence[int]) -> tuple[int, ...]:
        """Returns the leaf's axes that some of the value's run along."""
        return tuple(
            number
            for number, leaf_axis in enumerate(self.leaf_axes)
            if any(leaf_axis.overlaps(self.axes[axis]) for axis in axes)
        )


def _contiguous(shape: Sequence[int]) -> tuple[Axis, ...]:
    return tuple(Axis(size, math.prod(shape[i + 1 :])) for i, size in enumerate(shape))
