"""Encoding and decoding, over whichever back end suits the call."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels import backend, sharding
from pallas_kernels.backend import Implementation
from pallas_kernels.bucket_codes import reference
from pallas_kernels.bucket_codes.case import Case
from pallas_kernels.bucket_codes.reference import BUCKET

BITS = range(2, 9)


def encode(
    values: jax.Array,
    levels: jax.Array,
    key: jax.Array,
    *,
    implementation: Implementation | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Rounds each value at random to a level times its bucket's norm, so that its mean is kept.

    Args:
        values: [n, 128], a bucket to a row. They are read as float32.
        levels: 2 ** (bits - 1) numbers that rise from 0 to 1, for 2 to 8 bits with the sign.
        key: The seed of the rounding.
        implementation: As for `fake_quant`.

    Returns:
        Uint32 [n, 4 * bits] words, and float32 [n] norms. A bucket that holds a NaN or an infinity
        has an infinite norm, and none of its values decodes as finite.
    """
    values, levels = jnp.asarray(values, jnp.float32), _checked(levels)
    if values.shape[1:] != (BUCKET,):
        raise ValueError(f"encode takes [n, {BUCKET}] values, not {list(values.shape)}.")
    seed = jax.random.bits(key, (2,), jnp.uint32)
    return _run(
        Case("encode", len(values), reference.bits_of(levels)), implementation, values, levels, seed
    )


def decode(
    words: jax.Array,
    norms: jax.Array,
    levels: jax.Array,
    *,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Returns the float32 [n, 128] values that `encode` chose, given the same levels."""
    words, norms, levels = jnp.asarray(words), jnp.asarray(norms, jnp.float32), _checked(levels)
    expected = (*norms.shape, reference.bits_of(levels) * BUCKET // 32)
    if words.dtype != jnp.uint32 or norms.ndim != 1 or words.shape != expected:
        raise ValueError(
            f"For these norms and levels, decode takes uint32{list(expected)} words, not "
            f"{words.dtype}{list(words.shape)}."
        )
    return _run(
        Case("decode", len(words), reference.bits_of(levels)), implementation, words, norms, levels
    )


def _checked(levels: jax.Array) -> jax.Array:
    levels = jnp.asarray(levels, jnp.float32)
    if levels.shape not in [(2 ** (bits - 1),) for bits in BITS]:
        raise ValueError(f"There must be 2, 4, 8 ... or 128 levels, not {list(levels.shape)}.")
    return levels


def _run(case: Case, implementation: Implementation | None, *operands: Any) -> Any:
    obstacle = None
    if not 0 < case.buckets * BUCKET < 2**31:
        obstacle = f"the kernels take 1 to 2**24 - 1 buckets, not {case.buckets}"
    elif any(map(sharding.axes_of, operands)):
        obstacle = "the buckets are sharded; call the op inside jax.shard_map"
    chosen = backend.choose(implementation, case, *operands, obstacle=obstacle)
    op = getattr(reference, case.direction)
    return backend.run(chosen, op, _launch, *sharding.vary_together(*operands))


def _launch(kernel: Callable[..., Any], *operands: jax.Array) -> Any:
    return sharding.per_shard(kernel, jax.P(), *operands)
