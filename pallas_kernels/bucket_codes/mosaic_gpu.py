"""Encoding and decoding as Mosaic GPU kernels. A bucket is a row, which four lanes share."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels import mosaic, sharding
from pallas_kernels.bucket_codes import reference, runs
from pallas_kernels.bucket_codes.case import Tiles
from pallas_kernels.bucket_codes.reference import BUCKET
from pallas_kernels.packing import WORD

_LAYOUT = mosaic.layout(4, 4)
_BY_BUCKET = _LAYOUT.reduce(1)


def _spread(line: jax.Array) -> jax.Array:
    return mosaic.spread(line, (len(line), WORD), 0, _LAYOUT)


def encode(
    values: jax.Array, levels: jax.Array, seed: jax.Array, *, tiles: Tiles, interpret: bool
) -> tuple[jax.Array, jax.Array]:
    """`reference.encode`, as one kernel."""
    count, width = len(values), runs.RUNS * reference.bits_of(levels)
    values = mosaic.padded(values, [tiles.buckets, 1])

    def kernel(number: Any, values: Any, levels: Any, seed: Any, words: Any, norms: Any) -> None:
        own = mosaic.span(number, tiles.buckets)
        parts = [
            mosaic.load(values.at[own, pl.ds(i, WORD)], _LAYOUT) for i in range(0, BUCKET, WORD)
        ]
        norm = runs.largest(parts).max(1)
        mosaic.store(norms.at[own], norm)
        made = runs.words_of(parts, _spread(norm), number * tiles.buckets, levels, seed, axis=1)
        for place, word in enumerate(made):
            total = mosaic.plgpu.layout_cast(word, _LAYOUT).sum(1, jnp.int32)
            mosaic.store(words.at[own, place], total)

    results = [
        sharding.result_like(values, (len(values), width), jnp.int32),
        sharding.result_like(values, (len(values),), jnp.float32),
    ]
    call = mosaic.launch("bucket_encode", kernel, len(values) // tiles.buckets, results, interpret)
    words, norms = call(values, levels, seed)
    return words[:count].view(jnp.uint32), norms[:count]


def decode(
    words: jax.Array, norms: jax.Array, levels: jax.Array, *, tiles: Tiles, interpret: bool
) -> jax.Array:
    """`reference.decode`, as one kernel."""
    count, words = len(words), mosaic.padded(words.view(jnp.int32), [tiles.buckets, 1])

    def kernel(number: jax.Array, words: Any, norms: Any, levels: Any, values: Any) -> None:
        own = mosaic.span(number, tiles.buckets)

        def spread(ref: Any) -> jax.Array:
            return _spread(mosaic.load(ref, _BY_BUCKET))

        made = runs.runs_of(
            lambda i: spread(words.at[own, i]), spread(norms.at[own]), levels, axis=1
        )
        for index, run in enumerate(made):
            mosaic.store(values.at[own, pl.ds(index * WORD, WORD)], run)

    result = sharding.result_like(words, (len(words), BUCKET), jnp.float32)
    call = mosaic.launch("bucket_decode", kernel, len(words) // tiles.buckets, result, interpret)
    return call(words, mosaic.padded(norms, [tiles.buckets]), levels)[:count]
