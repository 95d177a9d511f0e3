"""What all kernels compute, on a tile whose `axis` runs along its buckets' values.

A bucket is four runs of 32 values, and the codes of a run fill `bits` words, so packing is a sum
along that axis. Words are int32 here, since a TPU cannot sum unsigned ones.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.bucket_codes import reference
from pallas_kernels.bucket_codes.reference import BUCKET
from pallas_kernels.packing.reference import WORD

RUNS = BUCKET // WORD


def _moved(x: jax.Array, left: jax.Array) -> jax.Array:
    """Shifts bits left, or right by a negative amount. Those that leave the word are lost."""
    x, amount = jnp.broadcast_to(x, left.shape), jnp.minimum(jnp.abs(left), WORD - 1)
    shifted = jnp.where(left >= 0, x << amount, jax.lax.shift_right_logical(x, amount))
    return jnp.where(jnp.abs(left) < WORD, shifted, jnp.int32(0))


def _over_levels(levels_ref: Any, step: Callable[..., jax.Array], start: jax.Array) -> jax.Array:
    return jax.lax.fori_loop(jnp.int32(1), jnp.int32(levels_ref.shape[0]), step, start)


def largest(runs: list[jax.Array]) -> jax.Array:
    """Returns a tile whose maximum along the values is the norm."""
    return functools.reduce(jnp.maximum, map(reference.magnitudes, runs))


def words_of(
    runs: list[jax.Array],
    norm: jax.Array,
    first: jax.Array,
    levels_ref: Any,
    seed_ref: Any,
    axis: int = 0,
) -> Iterator[jax.Array]:
    """For each word of the buckets from number `first` on, yields the tile that sums to it."""
    bits = levels_ref.shape[0].bit_length()
    row = jax.lax.broadcasted_iota(jnp.int32, runs[0].shape, axis)
    bucket = first + jax.lax.broadcasted_iota(jnp.int32, row.shape, 1 - axis)
    for number, run in enumerate(runs):
        position = (bucket * BUCKET + number * WORD + row).astype(jnp.uint32)
        pair = reference.shares(run, norm), reference.uniform(position, seed_ref[0], seed_ref[1])

        def count(j: jax.Array, index: jax.Array, pair: Any = pair) -> jax.Array:
            return index + reference.passes(pair[0], pair[1], levels_ref[j - 1], levels_ref[j])

        codes = reference.signed(_over_levels(levels_ref, count, jnp.zeros_like(row)), run, bits)
        for word in range(bits):
            yield _moved(codes, row * bits - word * WORD)


def runs_of(
    word_at: Callable[[int], jax.Array], norm: jax.Array, levels_ref: Any, axis: int = 0
) -> Iterator[jax.Array]:
    """Yields the values of each run."""
    bits, shape = (
        levels_ref.shape[0].bit_length(),
        (*norm.shape[:axis], WORD, *norm.shape[axis + 1 :]),
    )
    row = jax.lax.broadcasted_iota(jnp.int32, shape, axis)
    for number in range(RUNS):
        codes = jnp.zeros_like(row)
        for word in range(bits):
            codes |= _moved(word_at(number * bits + word), word * WORD - row * bits)
        codes &= 2**bits - 1

        def pick(j: jax.Array, level: jax.Array, codes: jax.Array = codes) -> jax.Array:
            return jnp.where((codes & (2 ** (bits - 1) - 1)) == j, levels_ref[j], level)

        level = _over_levels(levels_ref, pick, jnp.zeros(row.shape, jnp.float32))
        yield reference.to_values(codes, level, norm, bits)
