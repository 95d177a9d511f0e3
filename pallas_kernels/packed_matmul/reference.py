"""The definition of packed weights, and of multiplying by them.

A row of n weights is a stream of n codes (see `packing`), cut into equal groups that each have a
scale and perhaps a zero point. An integer code is stored plus 2 ** (bits - 1), a floating one as
its bits, and one of a table as its index.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import packing
from pallas_kernels.grids import FP4, FP8, Grid

_FP4_SIZES = 0, 0.5, 1, 1.5, 2, 3, 4, 6


def to_words(codes: jax.Array, grid: Grid) -> jax.Array:
    """Packs the last axis of codes that lie on the grid."""
    if grid == FP8:
        stored = codes.astype(jnp.float8_e4m3fn).view(jnp.uint8)
    elif grid == FP4:
        stored = _index(abs(codes), _FP4_SIZES) + 8 * jnp.signbit(codes)
    elif grid.levels is not None:
        stored = _index(codes, grid.levels)
    else:
        stored = codes.astype(jnp.int32) - int(grid.low)
    return packing.pack(stored, grid.bits)


def to_codes(words: jax.Array, grid: Grid, count: int) -> jax.Array:
    """Returns `count` codes of each row, as int32 or, if they are floating, float8_e4m3fn."""
    stored = packing.unpack(words, grid.bits, count)
    if grid == FP8:
        return stored.astype(jnp.uint8).view(jnp.float8_e4m3fn)
    if grid == FP4:
        sizes = np.array(_FP4_SIZES, jnp.float8_e4m3fn).view(np.uint8)
        signed = _entry(stored & 7, sizes.tolist()).astype(jnp.uint32) | (stored & 8) << 4
        return signed.astype(jnp.uint8).view(jnp.float8_e4m3fn)
    if grid.levels is not None:
        return _entry(stored, grid.levels)
    return stored.astype(jnp.int32) + int(grid.low)


def _index(values: jax.Array, table: Sequence[float]) -> jax.Array:
    return sum((values > entry for entry in table[:-1]), jnp.zeros_like(values, jnp.int32))


def _entry(index: jax.Array, table: Sequence[int]) -> jax.Array:
    """Not a gather, which neither fuses well nor follows a sharding."""
    start = jnp.zeros_like(index, jnp.int32)
    return sum(((index == place) * np.int32(entry) for place, entry in enumerate(table)), start)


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


def expert_matmul(
    x: jax.Array,
    words: jax.Array,
    scale: jax.Array,
    zero: jax.Array | None,
    chosen: jax.Array,
    *,
    grid: Grid,
    precision: Any,
) -> jax.Array:
    """See `expert_matmul`."""
    weights = to_values(to_codes(words, grid, x.shape[-1]), scale, zero).astype(x.dtype)
    order, is_own = jnp.argsort(chosen), chosen[:, None] == jnp.arange(len(words))
    sizes = is_own.sum(0, jnp.int32)
    ordered = jax.lax.ragged_dot(x[order], weights.mT, sizes, precision, jnp.float32)
    return jnp.where(is_own.any(1, keepdims=True), ordered[jnp.argsort(order)], 0)
