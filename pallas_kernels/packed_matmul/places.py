"""Multiplies one place of each word at a time, as all but the reference do.

Each place of a tile of words is a matrix that multiplies its own slice of `x`. So `x` is dealt out
once, and no codes have to be interleaved.
"""

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.grids import Grid
from pallas_kernels.packing import WORD

_FRACTION_BITS = 23


def deal(x: jax.Array, grid: Grid) -> jax.Array:
    """Turns [tokens, n] into [places, tokens, words]."""
    return jnp.moveaxis(x.reshape(len(x), -1, WORD // grid.bits), 2, 0)


def codes(words: jax.Array, place: int, grid: Grid) -> jax.Array:
    """Returns the float32 codes at one place of each word."""
    signed = jax.lax.bitcast_convert_type(words, jnp.int32)
    return grid.decode((signed >> place * grid.bits) & (2**grid.bits - 1))


def codes_by_mask(words: jax.Array, place: int, grid: Grid) -> jax.Array:
    """`codes`, with one integer operation for an integer code where that takes three.

    The code stays where it is, in the fraction of a float whose exponent makes its last bit 1.
    """
    if grid.floating or grid.levels:
        return codes(words, place, grid)
    signed, start = jax.lax.bitcast_convert_type(words, jnp.int32), place * grid.bits
    if start + grid.bits > _FRACTION_BITS:
        signed, start = signed >> WORD // 2, start - WORD // 2
    power = np.float32(2 ** (_FRACTION_BITS - start))
    bits = (signed & ((2**grid.bits - 1) << start)) | power.view(np.int32)
    return jax.lax.bitcast_convert_type(bits, jnp.float32) - np.float32(power - grid.low)
