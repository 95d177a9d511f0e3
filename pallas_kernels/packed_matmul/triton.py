"""Multiplication by packed int4 or int8 weights, as one Triton kernel.

A program owns one tile of the result, and walks along a part of the words. The parts are added up
outside. Triton does not mask a block that overhangs its array, so every load and store has a mask.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from pallas_kernels import packing, sharding
from pallas_kernels.grids import Grid
from pallas_kernels.packed_matmul import places, reference
from pallas_kernels.packed_matmul.case import Tiles

_LEAST_ROWS = 16  # Of a Triton product.


def matmul(
    x: jax.Array,
    words: jax.Array,
    scale: jax.Array,
    zero: jax.Array | None,
    *,
    grid: Grid,
    precision: Any,
    tiles: Tiles,
    interpret: bool,
) -> jax.Array:
    """`reference.matmul`, for a matrix `x` and a scale for every row."""
    tokens, (outputs, length) = len(x), words.shape
    height = min(max(pl.next_power_of_2(tokens), _LEAST_ROWS), tiles.tokens)
    width = tiles.inputs * grid.bits // packing.WORD
    counts = pl.cdiv(tokens, height), pl.cdiv(outputs, tiles.outputs)
    blocks = pl.cdiv(length, width)
    steps = pl.cdiv(blocks, max(_LEAST_ROWS * tiles.blocks // (height * math.prod(counts)), 1))
    parts, words_per_group = pl.cdiv(blocks, steps), length // scale.shape[1]
    run = math.gcd(words_per_group, width)  # So many words in a row are sure to share a scale.

    def packed_matmul(x_ref: Any, words_ref: Any, scale_ref: Any, zero_ref: Any, out: Any) -> None:
        def span(block: Any, size: int) -> jax.Array:
            return block * size + jax.lax.iota(jnp.int32, size)

        token, output = span(pl.program_id(0), height), span(pl.program_id(1), tiles.outputs)
        rows, first = output[:, None], pl.program_id(2) * steps

        def by_word(ref: Any, block: jax.Array) -> jax.Array:
            start = run * span(block, width // run)[None, :]
            group = jax.lax.div(start, jnp.int32(words_per_group))
            own = plt.load(ref.at[rows, group], mask=(rows < outputs) & (start < length), other=0.0)
            return own if run in (1, width) else jnp.repeat(own, run, 1)

        def add_tile(number: jax.Array, total: jax.Array) -> jax.Array:
            word = span(block := first + number, width)[None, :]
            mask = (rows < outputs) & (word < length)
            tile = plt.load(words_ref.at[rows, word], mask=mask, other=0)
            step, offset = by_word(scale_ref, block), by_word(zero_ref[0], block) if zero_ref else 0
            mask = (token[:, None] < tokens) & (word < length)
            for place in range(x_ref.shape[0]):
                part = plt.load(x_ref.at[place, token[:, None], word], mask=mask, other=0.0)
                weight = (places.codes(tile, place, grid) - offset) * step
                total += reference.product(part, weight, precision)
            return total

        empty = jnp.zeros((height, tiles.outputs), jnp.float32)
        total = jax.lax.fori_loop(jnp.int32(0), jnp.int32(steps), add_tile, empty)
        plt.store(out, total, mask=(token[:, None] < tokens) & (output[None, :] < outputs))

    zeros = [] if zero is None else [zero.astype(jnp.float32)]
    return pl.pallas_call(
        packed_matmul,
        out_shape=sharding.result_like(x, (parts, tokens, outputs), jnp.float32),
        grid=(*counts, parts),
        out_specs=pl.BlockSpec((None, height, tiles.outputs), lambda i, j, part: (part, i, j)),
        compiler_params=plt.CompilerParams(num_warps=4, num_stages=tiles.stages),
        interpret=interpret,
        name="packed_matmul",
    )(places.deal(x, grid), words, scale.astype(jnp.float32), zeros).sum(0)
