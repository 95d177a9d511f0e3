"""Weights stored as integer codes at their true width."""

import dataclasses
import functools
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import packing

_pack = jax.jit(packing.pack, static_argnames="bits")


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["words", "scale"],
    meta_fields=["bits", "shape", "dtype"],
)
@dataclasses.dataclass(frozen=True, eq=False)
class QuantizedArray:
    """An array that equals `codes() * scale`, with each code held in `bits` bits.

    Attributes:
      words: the codes plus 2 ** (bits - 1), in row-major order, as one stream of uint32 words.
      scale: the float32 step, which broadcasts to `shape`.
      bits: the width of one code.
      shape: the shape of the array that this stands for.
      dtype: its dtype.
    """

    words: jax.Array
    scale: jax.Array
    bits: int
    shape: tuple[int, ...]
    dtype: np.dtype

    @classmethod
    def _from_codes(cls, codes: jax.Array, scale: jax.Array, dtype: Any) -> Self:
        """Packs concrete, signed codes into the fewest bits that hold them."""
        bits = max(int(codes.max()), -1 - int(codes.min()), 0).bit_length() + 1
        words = _pack(codes.astype(jnp.int32).ravel() + (1 << (bits - 1)), bits=bits)
        return cls(words, scale, bits, codes.shape, np.dtype(dtype))

    @property
    def nbytes(self) -> int:
        """The bytes that the codes and the scale take, in memory and on disk."""
        return 4 * (self.words.size + self.scale.size)

    def codes(self) -> jax.Array:
        """Returns the signed codes as int32."""
        unsigned = packing.unpack(self.words, self.bits, math.prod(self.shape))
        return (unsigned.astype(jnp.int32) - (1 << (self.bits - 1))).reshape(self.shape)

    def dequantize(self) -> jax.Array:
        """Returns the dense array."""
        return (self.codes().astype(jnp.float32) * self.scale).astype(self.dtype)
