"""A GPTQ block as one Mosaic GPU kernel.

A thread owns one output, and keeps its errors so far in registers. So threads never wait for each
other, and all of them read the same row of the feedback.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels import mosaic, sharding
from pallas_kernels.gptq_block.case import Tiles
from pallas_kernels.grids import Grid
from pallas_kernels.mosaic import plgpu

_RUN = 4


def solve(*operands: jax.Array, grid: Grid, tiles: Tiles, interpret: bool) -> jax.Array:
    """`reference.solve`, as one kernel."""
    weight, carried, feedback, scale, zero = operands
    columns, outputs = weight.shape
    shares = mosaic.padded(jnp.tril(feedback, -1), [2 * _RUN])
    by_output = [mosaic.padded(x, [tiles.outputs], 1) for x in (weight, carried, scale, zero)]
    tile, layout = (tiles.outputs, shares.shape[1]), mosaic.layout(1, _RUN)

    def kernel(number: jax.Array, refs: Any, shares_ref: Any, out: Any) -> None:
        own = mosaic.span(number, tiles.outputs)
        place = plgpu.broadcasted_iota(jnp.int32, tile, 1, layout=layout)

        def read(j: jax.Array) -> list[jax.Array]:
            return [mosaic.load(ref.at[j, own], layout.reduce(1)) for ref in refs]

        def column(j: jax.Array, state: Any) -> Any:
            errors, (weight, carried, scale, zero) = state
            following = read(jnp.minimum(j + 1, columns - 1))  # It arrives during this step.
            row = mosaic.load(shares_ref.at[j], layout.reduce(0))
            inherited = (jax.lax.broadcast_in_dim(row, tile, [1]) * errors).sum(1)
            code = grid.encode(weight + carried + inherited, scale, zero)
            mosaic.store(out.at[j, own], code)
            error = jax.lax.broadcast_in_dim(weight - (code - zero) * scale, tile, [0])
            return jnp.where(place == j, error, errors), following

        start = plgpu.layout_cast(jnp.zeros(tile, jnp.float32), layout), read(jnp.int32(0))
        jax.lax.fori_loop(jnp.int32(0), jnp.int32(columns), column, start)

    result = sharding.result_like(weight, by_output[0].shape, jnp.float32)
    call = mosaic.launch("gptq_block", kernel, pl.cdiv(outputs, tiles.outputs), result, interpret)
    return call(by_output, shares)[:, :outputs]
