"""Weights stored as codes, in as few bits as those have."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.numerics.input_rounding import InputRounding
from jaxcomp.numerics.scales import Scales
from pallas_kernels.grids import Grid
from pallas_kernels.packed_matmul import reference

_to_words = jax.jit(reference.to_words, static_argnames="grid")


def _order(rank: int, rows: Sequence[int]) -> list[int]:
    return [*rows, *(axis for axis in range(rank) if axis not in rows)]


def as_rows(array: jax.Array, rows: Sequence[int]) -> jax.Array:
    """Moves the axes `rows` to the front, and flattens the others into one."""
    moved = array.transpose(_order(array.ndim, rows))
    return moved.reshape(*moved.shape[: len(rows)], -1)


def from_rows(matrix: jax.Array, rows: Sequence[int], shape: Sequence[int]) -> jax.Array:
    """The reverse, for an array of this shape."""
    order = _order(len(shape), rows)
    return matrix.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["words", "scale", "zero", "_inputs"],
    meta_fields=["shape", "dtype", "rows", "_grid"],
)
@dataclasses.dataclass(frozen=True, eq=False)
class QuantizedArray:
    """A weight held as codes of `bits` bits. Each stands for `(code - zero) * scale`.

    The axes `rows` index rows, and the other axes, flattened, run along a row. Each row is cut into
    equal groups that share a scale. In NVFP4 and GGUF's types a group's scale or offset has more
    parts, which `scales` gives.

    Attributes:
      words: [*rows, words], the codes of each row as a stream of bits in uint32 words.
      scale: [*rows, groups], with size 1 on the axes whose rows share it.
      zero: the zero points, as int8 in the shape of `scale`, or None for 0.
      shape: the shape of the array that this stands for.
      dtype: its dtype.
      rows: axes of `shape`: those of a stack of layers, if any, and then the outputs.
    """

    words: jax.Array
    scale: jax.Array
    zero: jax.Array | None
    _inputs: InputRounding | None  # Users' own checkpoints hold this name.
    shape: tuple[int, ...]
    dtype: np.dtype
    rows: tuple[int, ...]
    _grid: Grid

    @property
    def grid(self) -> Grid:
        """The values that a code can take."""
        return self._grid

    @property
    def scales(self) -> Scales:
        """`scale`, `zero` and any other such arrays, as a named tuple."""
        return Scales(self.scale, self.zero)

    @property
    def input_rounding(self) -> InputRounding | None:
        """What the layer does to its input: smoothing, rounding, both or neither."""
        return self._inputs

    def with_input_rounding(self, rounding: InputRounding | None) -> Self:
        """Returns the same codes with another `input_rounding`."""
        return dataclasses.replace(self, _inputs=rounding)

    @property
    def bits(self) -> int:
        """The bits of one code."""
        return self._grid.bits

    @property
    def nbytes(self) -> int:
        """The bytes that all its arrays take, in memory and on disk."""
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))

    def codes(self) -> jax.Array:
        """Returns the signed codes in `shape`, as int32 or float8_e4m3fn."""
        return from_rows(self._row_codes(), self.rows, self.shape)

    def dequantize(self) -> jax.Array:
        """Returns the dense array, with any smoothing undone."""
        values = reference.to_values(self._row_codes(), *self.scales.expand(self._grid))
        if self._inputs is not None and (smoothing := self._inputs.smoothing) is not None:
            values /= jnp.expand_dims(smoothing, range(smoothing.ndim - 1, values.ndim - 1))
        return from_rows(values.astype(self.dtype), self.rows, self.shape)

    def _row_codes(self) -> jax.Array:
        length = math.prod(size for axis, size in enumerate(self.shape) if axis not in self.rows)
        return reference.to_codes(self.words, self._grid, length)


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["words", *Scales._fields, "_inputs"],
    meta_fields=["shape", "dtype", "rows", "_grid"],
)
@dataclasses.dataclass(frozen=True, eq=False)
class SuperScaledArray(QuantizedArray):
    """One with the other fields of `Scales`. Users' checkpoints hold the plain class's tree."""

    super_scale: jax.Array | None
    minimum: jax.Array | None
    super_minimum: jax.Array | None

    @property
    def scales(self) -> Scales:
        return Scales(self.scale, self.zero, self.super_scale, self.minimum, self.super_minimum)


def packed(
    words: Any,
    scales: Scales,
    rounding: InputRounding | None,
    shape: tuple[int, ...],
    dtype: np.dtype,
    rows: tuple[int, ...],
    grid: Grid,
) -> QuantizedArray:
    """Puts a `QuantizedArray` together."""
    fields = words, scales.scale, scales.zero, rounding, shape, dtype, rows, grid
    if scales.super_scale is None and scales.minimum is None:
        return QuantizedArray(*fields)
    return SuperScaledArray(*fields, *scales[2:])


def from_codes(codes: jax.Array, scale: jax.Array, dtype: jax.typing.DTypeLike) -> QuantizedArray:
    """Packs concrete integers into the fewest bits that hold them. `scale` broadcasts to them."""
    grid = Grid(max(int(codes.max()), -1 - int(codes.min()), 0).bit_length() + 1)
    scale = jax.lax.broadcast_to_rank(scale, codes.ndim)
    rows = tuple(axis for axis, size in enumerate(scale.shape) if size > 1)
    if not rows and codes.ndim == 2 and len(codes) * grid.bits % 32 == 0:
        rows = (1,)  # It costs no padding, and suits the kernels.
    return QuantizedArray(
        words=_to_words(as_rows(codes, rows), grid),
        scale=as_rows(scale, rows),
        zero=None,
        _inputs=None,
        shape=codes.shape,
        dtype=np.dtype(dtype),
        rows=rows,
        _grid=grid,
    )
