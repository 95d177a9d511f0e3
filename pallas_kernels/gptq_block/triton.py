"""A GPTQ block as one Triton kernel. Each program keeps all columns of a few outputs on chip."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from pallas_kernels import sharding
from pallas_kernels.gptq_block import reference
from pallas_kernels.gptq_block.case import Tiles
from pallas_kernels.grids import Grid, round_half_even


def solve(*operands: jax.Array, grid: Grid, tiles: Tiles, interpret: bool) -> jax.Array:
    """`reference.solve`, as one kernel."""
    columns, outputs = operands[0].shape
    height = pl.next_power_of_2(columns)

    def gptq_block(
        weight: Any, carried: Any, feedback: Any, scale: Any, zero: Any, out: Any
    ) -> None:
        def inside(width: int, limit: Any) -> jax.Array:
            down, across = (jax.lax.broadcasted_iota(jnp.int32, (height, width), i) for i in (0, 1))
            return (down < columns) & (across < limit)

        mask = inside(tiles.outputs, outputs - pl.program_id(0) * tiles.outputs)
        codes = reference.solve_tile(
            plt.load(weight, mask=mask, other=0.0),
            plt.load(carried, mask=mask, other=0.0),
            plt.load(feedback, mask=inside(height, columns), other=0.0),
            plt.load(scale, mask=mask, other=1.0),
            plt.load(zero, mask=mask, other=0.0),
            grid,
            round_half_even,
        )
        plt.store(out, codes, mask=mask)

    tile = pl.BlockSpec((height, tiles.outputs), lambda i: (0, i))
    return pl.pallas_call(
        gptq_block,
        out_shape=sharding.result_like(operands[0], (columns, outputs), jnp.float32),
        grid=(pl.cdiv(outputs, tiles.outputs),),
        in_specs=[tile, tile, pl.BlockSpec((height, height), lambda i: (0, 0)), tile, tile],
        out_specs=tile,
        compiler_params=plt.CompilerParams(num_warps=tiles.warps, num_stages=1),
        interpret=interpret,
        name="gptq_block",
    )(*operands)
