"""Multiplication by packed weights, as one TPU kernel.

The last axis of the grid walks along the words, and adds to one tile of the result. Past the end of
a row the words are garbage, but they are integers, and the padding of `x` there is zero.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels import sharding
from pallas_kernels.grids import Grid
from pallas_kernels.packed_matmul import places, reference
from pallas_kernels.packed_matmul.case import Tiles

_DEPTH = 128  # The words of a step, one for each lane.


def matmul(
    x: jax.Array,
    words: jax.Array,
    scale: jax.Array,
    zero: jax.Array | None,
    *,
    grid: Grid,
    precision: Any,
    tiles: Tiles,
    interpret: Any,
) -> jax.Array:
    """`reference.matmul`, for a matrix `x` and a scale for every row."""
    tokens, (outputs, length) = len(x), words.shape
    height, width = min(tokens, tiles.tokens), min(outputs, tiles.outputs)
    depth = min(length, _DEPTH)
    blocks, words_per_group = pl.cdiv(length, depth), length // scale.shape[1]
    # A run of words lies within one group and one block.
    run = depth if scale.shape[1] == 1 else math.gcd(depth, words_per_group)
    runs = depth // run

    def by_run(groups: jax.Array) -> jax.Array:
        """[outputs, groups] as [blocks, runs, outputs], which pads no short last axis to a tile."""
        group = np.minimum(np.arange(blocks * runs) * run // words_per_group, groups.shape[1] - 1)
        return groups.astype(jnp.float32).T[group].reshape(blocks, runs, outputs)

    def by_word(ref: Any) -> jax.Array:
        """Repeats each run's value for its words. A product does it, since lanes cannot gather."""
        which, word = (jax.lax.broadcasted_iota(jnp.int32, (runs, depth), i) for i in (0, 1))
        spread = ((word >= which * run) & (word < (which + 1) * run)).astype(jnp.float32)
        return jax.lax.dot_general(ref[...], spread, (((0,), (0,)), ((), ())), "highest")

    def kernel(x_ref: Any, words_ref: Any, scale_ref: Any, zero_ref: Any, out: Any) -> None:
        @pl.when(pl.program_id(2) == 0)
        def _() -> None:
            out[...] = jnp.zeros_like(out)

        tile, step = words_ref[...], by_word(scale_ref)
        offset = by_word(zero_ref[0]) if zero_ref else 0
        for place in range(x_ref.shape[0]):
            weight = (places.codes(tile, place, grid) - offset) * step
            out[...] += reference.product(x_ref[np.int32(place)], weight, precision)

    parts = jnp.pad(places.deal(x, grid), [(0, 0), (0, 0), (0, -length % depth)])
    zeros = [] if zero is None else [by_run(zero)]
    first = np.int32(0)  # A Python 0 is int64 in x64 mode, which the TPU compiler refuses.
    run_spec = pl.BlockSpec((None, runs, width), lambda i, j, k: (k, first, j))
    return pl.pallas_call(
        kernel,
        out_shape=sharding.result_like(x, (tokens, outputs), jnp.float32),
        grid=(pl.cdiv(tokens, height), pl.cdiv(outputs, width), blocks),
        in_specs=[
            pl.BlockSpec((len(parts), height, depth), lambda i, j, k: (first, i, k)),
            pl.BlockSpec((width, depth), lambda i, j, k: (j, k)),
            run_spec,
            [run_spec] * len(zeros),
        ],
        out_specs=pl.BlockSpec((height, width), lambda i, j, k: (i, j)),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "arbitrary")
        ),
        interpret=interpret,
        name="packed_matmul",
    )(parts, words, by_run(scale), zeros)
