"""The definition of packed weights, and of multiplying by them.

A row of n weights is a stream of n codes (see `packing`), cut into equal groups that each have a
scale and perhaps a zero point. An integer code is stored plus 2 ** (bits - 1), and a floating one
as its bits.
"""

from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels import packing
from pallas_kernels.grids import Grid


def to_words(codes: jax.Array, grid: Grid) -> jax.Array:
    """Packs the last axis of codes that lie on the grid."""
    if grid.floating:
        return packing.pack(codes.astype(jnp.float8_e4m3fn).view(jnp.uint8), grid.bits)
    return packing.pack(codes.astype(jnp.int32) - int(grid.low), grid.bits)


def to_codes(words: jax.Array, grid: Grid, count: int) -> jax.Array:
    """Returns `count` codes of each row, as int32 or float8_e4m3fn."""
    stored = packing.unpack(words, grid.bits, count)
    if grid.floating:
        return stored.astype(jnp.uint8).view(jnp.float8_e4m3fn)
    return stored.astype(jnp.int32) + int(grid.low)


def to_values(codes: jax.Array, scale: jax.Array, zero: jax.Array | None) -> jax.Array:
    """Returns the float32 weights that [..., n] codes stand for, given [..., groups] scales."""
    groups = codes.astype(jnp.float32).reshape(*codes.shape[:-1], scale.shape[-1], -1)
    if zero is not None:
        groups -= zero.astype(jnp.float32)[..., None]
    return (groups * scale.astype(jnp.float32)[..., None]).reshape(codes.shape)


def product(x: jax.Array, weight: jax.Array, precision: Any) -> jax.Array:
    """`x @ weight.T`, with the weight in the dtype of `x` and the sum in float32."""
    axes = (((x.ndim - 1,), (1,)), ((), ()))
    return jax.lax.dot_general(x, weight.astype(x.dtype), axes, precision, jnp.float32)


def matmul(
    x: jax.Array,
    words: jax.Array,
    scale: jax.Array,
    zero: jax.Array | None,
    *,
    grid: Grid,
    precision: Any,
) -> jax.Array:
    """See `packed_matmul`."""
    return product(x, to_values(to_codes(words, grid, x.shape[-1]), scale, zero), precision)


def by_place(x: jax.Array, grid: Grid) -> jax.Array:
    """Deals [tokens, n] out as [places in a word, tokens, words], for the kernels.

    Each place of a tile of words is then a matrix that multiplies its own slice of `x`, and no
    kernel has to interleave codes.
    """
    return jnp.moveaxis(x.reshape(len(x), -1, packing.WORD // grid.bits), 2, 0)


def at_place(words: jax.Array, place: int, scale: jax.Array, zero: Any, grid: Grid) -> jax.Array:
    """Returns the float32 weights at one place of a tile of words."""
    stored = (jax.lax.bitcast_convert_type(words, jnp.int32) >> place * grid.bits) & (
        2**grid.bits - 1
    )
    return (stored.astype(jnp.float32) + grid.low - zero) * scale
