"""A GPTQ block as one TPU kernel. Each grid step keeps all columns of some outputs in VMEM."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels import sharding
from pallas_kernels.gptq_block import reference
from pallas_kernels.gptq_block.case import Tiles
from pallas_kernels.grids import Grid


def solve(*operands: jax.Array, grid: Grid, tiles: Tiles, interpret: Any) -> jax.Array:
    """`reference.solve`, as one kernel."""
    columns, outputs = operands[0].shape
    width = min(outputs, tiles.outputs)

    # Outputs never mix, so the garbage in an overhanging block stays where it is dropped.
    def kernel(*refs: Any) -> None:
        weight, carried, feedback, scale, zero = (ref[...] for ref in refs[:-1])
        refs[-1][...] = reference.solve_tile(weight, carried, feedback, scale, zero, grid, jnp.rint)

    top = np.int32(0)  # A Python 0 is int64 in x64 mode, which the TPU compiler refuses.
    tile = pl.BlockSpec((columns, width), lambda i: (top, i))
    return pl.pallas_call(
        kernel,
        out_shape=sharding.result_like(operands[0], (columns, outputs), jnp.float32),
        grid=(pl.cdiv(outputs, width),),
        in_specs=[tile, tile, pl.BlockSpec((columns, columns), lambda i: (top, top)), tile, tile],
        out_specs=tile,
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",)),
        interpret=interpret,
        name="gptq_block",
    )(*operands)
