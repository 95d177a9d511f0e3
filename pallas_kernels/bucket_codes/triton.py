"""Encoding and decoding as Triton kernels. A program takes a few buckets, under a mask."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from pallas_kernels import sharding
from pallas_kernels.bucket_codes import reference, runs
from pallas_kernels.bucket_codes.case import Tiles
from pallas_kernels.bucket_codes.reference import BUCKET
from pallas_kernels.packing.reference import WORD


def _call(
    kernel: Callable[..., None], count: int, out_shape: Any, tiles: Tiles, interpret: bool
) -> Any:
    return pl.pallas_call(
        kernel,
        out_shape=out_shape,
        grid=(pl.cdiv(count, tiles.buckets),),
        compiler_params=plt.CompilerParams(num_warps=tiles.warps, num_stages=1),
        interpret=interpret,
        name=kernel.__name__,
    )


def _places(count: int, tiles: Tiles) -> tuple[jax.Array, jax.Array, list[jax.Array]]:
    """This program's buckets as a row, which of them exist, and the columns of each run."""
    bucket = pl.program_id(0) * tiles.buckets + jax.lax.iota(jnp.int32, tiles.buckets)[None, :]
    column = jax.lax.iota(jnp.int32, WORD)[:, None]
    return bucket, bucket < count, [column + run * WORD for run in range(runs.RUNS)]


def encode(
    values: jax.Array, levels: jax.Array, seed: jax.Array, *, tiles: Tiles, interpret: bool
) -> tuple[jax.Array, jax.Array]:
    """`reference.encode`, as one kernel."""
    count, width = len(values), runs.RUNS * reference.bits_of(levels)

    def bucket_encode(values: Any, levels: Any, seed: Any, words: Any, norms: Any) -> None:
        bucket, mask, columns = _places(count, tiles)
        parts = [plt.load(values.at[bucket, each], mask=mask, other=0.0) for each in columns]
        norm, first = runs.largest(parts).max(0, keepdims=True), pl.program_id(0) * tiles.buckets
        plt.store(norms.at[bucket], norm, mask=mask)
        for place, word in enumerate(runs.words_of(parts, norm, first, levels, seed)):
            plt.store(words.at[bucket, place], word.sum(0, jnp.int32, keepdims=True), mask=mask)

    results = [
        sharding.result_like(values, (count, width), jnp.int32),
        sharding.result_like(values, (count,), jnp.float32),
    ]
    words, norms = _call(bucket_encode, count, results, tiles, interpret)(values, levels, seed)
    return words.view(jnp.uint32), norms


def decode(
    words: jax.Array, norms: jax.Array, levels: jax.Array, *, tiles: Tiles, interpret: bool
) -> jax.Array:
    """`reference.decode`, as one kernel."""
    count = len(words)

    def bucket_decode(words: Any, norms: Any, levels: Any, values: Any) -> None:
        bucket, mask, columns = _places(count, tiles)

        def word_at(place: int) -> jax.Array:
            return plt.load(words.at[bucket, place], mask=mask, other=0)

        norm = plt.load(norms.at[bucket], mask=mask, other=0.0)
        for column, run in zip(columns, runs.runs_of(word_at, norm, levels), strict=True):
            plt.store(values.at[bucket, column], run, mask=mask)

    result = sharding.result_like(words, (count, BUCKET), jnp.float32)
    return _call(bucket_decode, count, result, tiles, interpret)(
        words.view(jnp.int32), norms, levels
    )
