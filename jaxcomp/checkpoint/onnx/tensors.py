"""A JAX value as ONNX holds it.

Transposes, broadcasts and axes of size one cost nothing until an operator needs a layout. So a
network of convolutions stays channels-first from end to end, whichever layout its code uses.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from jaxcomp.checkpoint.onnx.builder import Builder, ints
from jaxcomp.checkpoint.onnx.codes import Codes
from jaxcomp.graph.symbolic import is_symbolic

Axes = tuple[int | None, ...]


@dataclasses.dataclass(frozen=True)
class Missing:
    """A value that ONNX cannot compute. That matters only if an output depends on it."""

    reason: str


@dataclasses.dataclass(frozen=True, eq=False)
class Pending:
    """A convolution that is not written yet, so that a norm after it can join its weights.

    Attributes:
      write: adds it to the graph, given a factor and a bias for each channel.
    """

    write: Callable[[np.ndarray, np.ndarray], str]
    factor: np.ndarray
    bias: np.ndarray

    @functools.cached_property
    def name(self) -> str:
        return self.write(self.factor, self.bias)


@dataclasses.dataclass(frozen=True, eq=False)
class Tensor:
    """An array of `shape`, which is a view of `source`.

    Attributes:
      source: the name of a value in the graph, a constant, or something that stands for either.
      axes: for each axis of the source, which axis of the array it is, or None if it has size one.
        The array is broadcast along any other.
      grid: the step and zero point of the integers that it was dequantized from, if it was.
    """

    source: str | np.ndarray | Codes | Pending | Missing
    axes: Axes
    shape: tuple[Any, ...]
    dtype: Any
    grid: tuple[np.ndarray, np.ndarray] | None = None

    @classmethod
    def of(cls, source: Any, shape: Sequence[Any], dtype: Any, axes: Any = None) -> Self:
        axes = range(len(shape)) if axes is None else axes
        return cls(
            source, tuple(None if a is None or shape[a] == 1 else a for a in axes), (*shape,), dtype
        )

    @classmethod
    def constant(cls, array: Any, shape: Sequence[Any] | None = None) -> Self:
        """The array's axes of size one are broadcast to `shape`."""
        axes = [None if size == 1 else axis for axis, size in enumerate(array.shape)]
        return cls.of(array, array.shape if shape is None else shape, array.dtype, axes)

    @property
    def is_constant(self) -> bool:
        return isinstance(self.source, np.ndarray | Codes)

    @property
    def is_known(self) -> bool:
        """Whether it is a constant at every index, which a dynamic axis rules out."""
        return self.is_constant and not any(map(is_symbolic, self.shape))

    @property
    def own_axes(self) -> list[int]:
        return [axis for axis in self.axes if axis is not None]

    def written(self) -> Self:
        """Returns the same, with any pending convolution in the graph."""
        source = self.source
        return (
            dataclasses.replace(self, source=source.name) if isinstance(source, Pending) else self
        )

    def viewed(self, places: Any, shape: Sequence[Any]) -> Self:
        """Returns the view in `shape` whose axis `places[i]` is this one's axis i."""
        axes = tuple(None if axis is None else places[axis] for axis in self.axes)
        return dataclasses.replace(self, axes=axes, shape=(*shape,))

    def transposed(self, order: Sequence[int]) -> Self:
        return self.viewed(np.argsort(order).tolist(), [self.shape[axis] for axis in order])

    def value(self, axes: Sequence[int | None] | None = None, whole: bool = False) -> Any:
        """Returns a constant with these axes. Broadcast ones have size one, unless `whole`."""
        axes = range(len(self.shape)) if axes is None else axes
        own = self.own_axes

        def arranged(x: np.ndarray) -> np.ndarray:
            x = x.reshape(
                [size for size, axis in zip(x.shape, self.axes, strict=True) if axis is not None]
            )
            x = x.transpose([own.index(axis) for axis in axes if axis in own])
            x = np.expand_dims(x, [i for i, axis in enumerate(axes) if axis not in own])
            return np.broadcast_to(x, self._sizes(axes)) if whole else x

        return mapped(arranged, self.source)

    def name(
        self, graph: Builder, axes: Sequence[int | None] | None = None, whole: bool = True
    ) -> str:
        """Does the same in the graph, for any tensor."""
        axes = tuple(range(len(self.shape)) if axes is None else axes)
        own, source = self.own_axes, self.source
        if isinstance(source, Missing):
            raise ValueError(source.reason)
        if isinstance(source, np.ndarray):
            name = graph.constant(self.value(axes))
        elif isinstance(source, Codes):
            name = self.value(axes).folded(graph)
        else:
            wanted = tuple(axis if axis in own else None for axis in axes)
            name = source.name if isinstance(source, Pending) else source
            name = _moved(graph, name, self.axes, wanted)
        if whole and any(
            a not in (None, *own) and self.shape[a] != 1 for a in axes if a is not None
        ):
            return graph("Expand", name, graph.sizes(self._sizes(axes)))
        return name

    def reshaped(self, graph: Builder, shape: Sequence[Any]) -> "Tensor":
        old, new = ([i for i, size in enumerate(each) if size != 1] for each in (self.shape, shape))
        if [self.shape[i] for i in old] == [shape[i] for i in new]:
            return self.viewed(dict(zip(old, new, strict=True)), shape)
        if self.is_constant and not self.own_axes:
            return self.viewed({}, shape)
        if self.is_known:
            source = mapped(lambda x: x.reshape(shape), self.value(whole=True))
        else:
            dynamic = [i for i, size in enumerate(shape) if is_symbolic(size)]
            sizes = [-1 if [i] == dynamic else size for i, size in enumerate(shape)]
            source = graph("Reshape", self.name(graph, old), graph.sizes(sizes))
        return dataclasses.replace(Tensor.of(source, shape, self.dtype), grid=self.grid)

    def _sizes(self, axes: Sequence[int | None]) -> list[Any]:
        return [1 if axis is None else self.shape[axis] for axis in axes]


def mapped(move: Callable[[np.ndarray], np.ndarray], constant: Any) -> Any:
    """Rearranges the elements of an array, or those of a quantized one."""
    return constant.map(move) if isinstance(constant, Codes) else move(constant)


def _moved(graph: Builder, name: str, axes: Axes, wanted: Axes) -> str:
    def units(each: Axes) -> list[int]:
        return [i for i, axis in enumerate(each) if axis is None]

    if axes == wanted:
        return name
    if len(axes) == len(wanted):
        spare = iter(units(axes))
        order = [next(spare) if axis is None else axes.index(axis) for axis in wanted]
        return graph("Transpose", name, perm=order)
    old, new = (tuple(axis for axis in each if axis is not None) for each in (axes, wanted))
    name = graph("Squeeze", name, ints(*units(axes))) if units(axes) else name
    name = _moved(graph, name, old, new)
    return graph("Unsqueeze", name, ints(*units(wanted))) if units(wanted) else name
