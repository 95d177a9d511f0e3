"""Multiplication by packed int4 or int8 weights, as one Triton kernel.

A program owns one tile of the result, and walks along the words. Triton does not mask a block that
overhangs its array, so every load and store has a mask.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from pallas_kernels import sharding
from pallas_kernels.grids import Grid
from pallas_kernels.packed_matmul import reference

# Powers of two, and at least the 16 that a Triton product needs.
BLOCK_TOKENS = 64
BLOCK_OUTPUTS = 64
BLOCK_WORDS = 16
WARPS = 4


def matmul(
    x: jax.Array,
    words: jax.Array,
    scale: jax.Array,
    zero: jax.Array | None,
    *,
    grid: Grid,
    precision: Any,
    interpret: bool = False,
) -> jax.Array:
    """`reference.matmul`, for a matrix `x` and a scale for every row."""
    tokens, (outputs, length) = len(x), words.shape
    height = min(max(pl.next_power_of_2(tokens), 16), BLOCK_TOKENS)
    words_per_group = length // scale.shape[1]

    def packed_matmul(x_ref: Any, words_ref: Any, scale_ref: Any, zero_ref: Any, out: Any) -> None:
        def span(block: Any, size: int) -> jax.Array:
            return block * size + jax.lax.iota(jnp.int32, size)

        token, output = span(pl.program_id(0), height), span(pl.program_id(1), BLOCK_OUTPUTS)

        def add_tile(block: jax.Array, total: jax.Array) -> jax.Array:
            rows, word = output[:, None], span(block, BLOCK_WORDS)[None, :]
            group = jax.lax.div(word, jnp.int32(words_per_group))
            mask = (rows < outputs) & (word < length)
            tile = plt.load(words_ref.at[rows, word], mask=mask, other=0)
            step = plt.load(scale_ref.at[rows, group], mask=mask, other=0.0)
            offset = plt.load(zero_ref[0].at[rows, group], mask=mask, other=0.0) if zero_ref else 0
            mask = (token[:, None] < tokens) & (word < length)
            for place in range(x_ref.shape[0]):
                part = plt.load(x_ref.at[place, token[:, None], word], mask=mask, other=0.0)
                weight = reference.at_place(tile, place, step, offset, grid)
                total += reference.product(part, weight, precision)
            return total

        blocks = jnp.int32(pl.cdiv(length, BLOCK_WORDS))
        empty = jnp.zeros((height, BLOCK_OUTPUTS), jnp.float32)
        total = jax.lax.fori_loop(jnp.int32(0), blocks, add_tile, empty)
        plt.store(out, total, mask=(token[:, None] < tokens) & (output[None, :] < outputs))

    return pl.pallas_call(
        packed_matmul,
        out_shape=sharding.result_like(x, (tokens, outputs), jnp.float32),
        grid=(pl.cdiv(tokens, height), pl.cdiv(outputs, BLOCK_OUTPUTS)),
        out_specs=pl.BlockSpec((height, BLOCK_OUTPUTS), lambda i, j: (i, j)),
        compiler_params=plt.CompilerParams(num_warps=WARPS, num_stages=2),
        interpret=interpret,
        name="packed_matmul",
    )(reference.by_place(x, grid), words, scale, [] if zero is None else [zero])
