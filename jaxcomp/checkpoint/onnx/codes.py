"""A quantized weight as ONNX stores it: integers in the narrowest type that holds them."""

import dataclasses
from collections.abc import Callable
from typing import Self

import jax.numpy as jnp
import numpy as np

from jaxcomp.checkpoint.onnx.builder import Builder, code_of, ints

# Without VNNI, x86 adds two products of uint8 and int8 in 16 bits. Its kernels for uint8 weights
# are slower, and exact.
_NEVER_SATURATES = 64


@dataclasses.dataclass(frozen=True, eq=False)
class Codes:
    """The array `(codes - zero) * scale * factor`. All four have its shape, by broadcasting.

    So it can be cut and rearranged like any constant. Which elements share a scale is read off the
    values when it is written.
    """

    codes: np.ndarray
    zero: np.ndarray
    scale: np.ndarray
    factor: np.ndarray  # one for each input feature, which undoes smoothing

    dtype = np.dtype(np.float32)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def map(self, move: Callable[[np.ndarray], np.ndarray]) -> Self:
        return type(self)(*map(move, vars(self).values()))

    def folded(self, graph: Builder) -> str:
        """Expands it by operators that a runtime evaluates once, as it loads the file."""
        axis, block = self._blocks()
        shape = [*self.shape[:axis], -1, block, *self.shape[axis + 1 :]]
        zero, scale = (_compact(x.reshape(shape)) for x in (self.zero, self.scale))
        x = graph("Cast", self._stored().reshape(shape), to=code_of(np.float32))
        if zero.any():
            x = graph("Sub", x, graph("Cast", zero, to=code_of(np.float32)))
        x = graph("Reshape", graph("Mul", x, scale), ints(*self.shape))
        factor = _compact(self.factor)
        return x if (factor == 1).all() else graph("Mul", x, factor)

    def dequantized(self, graph: Builder, meets_integers: bool) -> str:
        """Expands it by `DequantizeLinear`, which a runtime fuses with the product after it."""
        if (self.factor != 1).any():
            return self.folded(graph)
        codes = self._stored()
        varies = np.broadcast_shapes(_compact(self.scale).shape, _compact(self.zero).shape)
        axes = [axis for axis, size in enumerate(varies) if size > 1]
        if len(axes) > 1:
            axis, block = self._blocks()
            options = {"axis": axis, "block_size": block}
            first = tuple(np.s_[::block] if i == axis else np.s_[:] for i in range(codes.ndim))
        else:
            options = {"axis": axes[0]} if axes else {}
            first = tuple(np.s_[:] if i in axes else 0 for i in range(codes.ndim))  # type: ignore[misc]
        zero = self.zero[first]
        if meets_integers and codes.dtype == np.int8 and abs(self.codes).max() > _NEVER_SATURATES:
            codes, zero = (x.astype(np.int8).view(np.uint8) ^ np.uint8(128) for x in (codes, zero))
        name, dtype = graph.constant(codes), codes.dtype
        if meets_integers and dtype == jnp.int4:  # Integer kernels read bytes.
            name, dtype = graph("Cast", name, to=code_of(np.int8)), np.dtype(np.int8)
        # ONNX Runtime may rewrite a weight with its zero point, and fails if another shares that.
        own = graph.constant(zero.astype(dtype), owner=name)
        return graph("DequantizeLinear", name, self.scale[first], own, **options)

    def _stored(self) -> np.ndarray:
        reach = max(max(int(x.max()), -1 - int(x.min())) for x in (self.codes, self.zero))
        return self.codes.astype(jnp.int4 if reach < 8 else np.int8 if reach < 128 else np.int16)

    def _blocks(self) -> tuple[int, int]:
        """The axis along which the longest runs of elements share a scale, and their length."""
        runs = []
        for axis, size in enumerate(self.shape):
            others = tuple(i for i in range(len(self.shape)) if i != axis)
            changes = (np.diff(self.scale, axis=axis) != 0) | (np.diff(self.zero, axis=axis) != 0)
            runs.append(int(np.gcd.reduce([size, *np.flatnonzero(changes.any(others)) + 1])))
        return int(np.argmax(runs)), max(runs)


def _compact(x: np.ndarray) -> np.ndarray:
    """Gives size one to each axis along which nothing changes."""
    for axis in range(x.ndim):
        first = x[(np.s_[:],) * axis + (np.s_[:1],)]
        x = first if (x == first).all() else x
    return x
