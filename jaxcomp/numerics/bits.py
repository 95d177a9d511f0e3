"""Keeps 16-bit floats as integers while they are in a compiled loop.

XLA on a CPU widens the whole of a 16-bit float array each time that it reads or writes a slice.
"""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


def as_bits(x: jax.Array) -> jax.Array:
    """Returns uint16 for a 16-bit array, and any other as it is."""
    return jax.lax.bitcast_convert_type(x, jnp.uint16) if x.dtype.itemsize == 2 else x


def from_bits(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Undoes `as_bits` for an array that had this dtype."""
    return jax.lax.bitcast_convert_type(x, dtype)
