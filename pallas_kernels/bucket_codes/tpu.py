"""Encoding and decoding as TPU kernels. A block of buckets is transposed on chip.

Buckets never mix, so the garbage in an overhanging block stays where it is dropped.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels import sharding
from pallas_kernels.bucket_codes import reference, runs
from pallas_kernels.bucket_codes.case import Tiles
from pallas_kernels.bucket_codes.reference import BUCKET

_ZERO = np.int32(0)  # A Python 0 is int64 in x64 mode, which the TPU compiler refuses.


def _values(tiles: Tiles) -> pl.BlockSpec:
    return pl.BlockSpec((tiles.buckets, BUCKET), lambda i: (i, _ZERO))


def _scalars(array: jax.Array) -> pl.BlockSpec:
    return pl.BlockSpec(array.shape, lambda i: (_ZERO,), memory_space=pltpu.SMEM)


def _rows(count: int, tiles: Tiles) -> pl.BlockSpec:
    return pl.BlockSpec((count, tiles.buckets), lambda i: (_ZERO, i))


def _call(
    kernel: Callable[..., None], count: int, tiles: Tiles, interpret: Any, **layout: Any
) -> Any:
    return pl.pallas_call(
        kernel,
        grid=(pl.cdiv(count, tiles.buckets),),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",)),
        interpret=interpret,
        name=kernel.__name__,
        **layout,
    )


def encode(
    values: jax.Array, levels: jax.Array, seed: jax.Array, *, tiles: Tiles, interpret: Any
) -> tuple[jax.Array, jax.Array]:
    """`reference.encode`, as one kernel."""
    count, width = len(values), runs.RUNS * reference.bits_of(levels)

    def bucket_encode(values: Any, levels: Any, seed: Any, words: Any, norms: Any) -> None:
        parts = jnp.split(values[...].T, runs.RUNS)
        norms[...] = norm = runs.largest(parts).max(0, keepdims=True)
        first = pl.program_id(0) * tiles.buckets
        for place, word in enumerate(runs.words_of(parts, norm, first, levels, seed)):
            words[place : place + 1, :] = word.sum(0, jnp.int32, keepdims=True)

    results = [
        sharding.result_like(values, (width, count), jnp.int32),
        sharding.result_like(values, (1, count), jnp.float32),
    ]
    specs = {
        "in_specs": [_values(tiles), _scalars(levels), _scalars(seed)],
        "out_specs": [_rows(width, tiles), _rows(1, tiles)],
    }
    call = _call(bucket_encode, count, tiles, interpret, out_shape=results, **specs)
    words, norms = call(values, levels, seed)
    return words.T.view(jnp.uint32), norms[0]


def decode(
    words: jax.Array, norms: jax.Array, levels: jax.Array, *, tiles: Tiles, interpret: Any
) -> jax.Array:
    """`reference.decode`, as one kernel."""
    count, width = words.shape

    def bucket_decode(words: Any, norms: Any, levels: Any, values: Any) -> None:
        parts = runs.runs_of(lambda place: words[place : place + 1, :], norms[...], levels)
        values[...] = jnp.concat([*parts]).T

    result = sharding.result_like(words, (count, BUCKET), jnp.float32)
    specs = {
        "in_specs": [_rows(width, tiles), _rows(1, tiles), _scalars(levels)],
        "out_specs": _values(tiles),
    }
    call = _call(bucket_decode, count, tiles, interpret, out_shape=result, **specs)
    return call(words.view(jnp.int32).T, norms[None], levels)
