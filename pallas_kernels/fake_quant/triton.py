"""Fake quantization as Triton kernels, for scalars per tensor, per channel or per row.

The input is seen as a matrix with a column per channel, so a single column when it is per tensor.
With scalars per row, it keeps its last axis.
Triton neither masks a block that overhangs its array nor orders its programs. So every load and
store has a mask, and each program writes its own partial sums, which are added up outside.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from pallas_kernels import sharding
from pallas_kernels.fake_quant.case import Tiles
from pallas_kernels.fake_quant.passes import Body, Passes, is_per_row
from pallas_kernels.grids import round_half_even


def _masks(shape: tuple[int, ...], block: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    """Which rows of this program's block, and which of its columns, lie inside the matrix."""

    def inside(axis: int, extent: tuple[int, ...]) -> jax.Array:
        index = jax.lax.broadcasted_iota(jnp.int32, extent, axis)
        return index < shape[axis] - pl.program_id(axis) * block[axis]

    return inside(0, (block[0], 1)), inside(1, (1, block[1]))


def _map_blocks(
    name: str,
    body: Body,
    tensors: Sequence[jax.Array],
    scalars: Sequence[jax.Array | None],
    sums: int,
    *,
    tiles: Tiles,
    interpret: bool,
) -> list[jax.Array]:
    """A `passes.MapBlocks`."""
    x, scalar = tensors[0], jax.tree.leaves(scalars)[0]
    shared = int(is_per_row(scalar))  # The axis of the matrix along which scalars do not change.
    channels = x.shape[-1] if shared else scalar.size
    shape = (x.size // channels, channels)
    columns = min(pl.next_power_of_2(channels), tiles.row_columns if shared else tiles.columns)
    block = (min(pl.next_power_of_2(shape[0]), tiles.size // columns), columns)
    grid = (pl.cdiv(shape[0], block[0]), pl.cdiv(channels, columns))

    def kernel(tensor_refs: Any, scalar_refs: Any, out_ref: Any, *sum_refs: Any) -> None:
        masks = _masks(shape, block)
        mask, scalar_mask = masks[0] & masks[1], masks[1 - shared]
        # Outside the matrix the cotangent is 0 and the scalars are 1, which adds 0 to every sum.
        out, *terms = jax.tree.leaves(
            body(
                *(plt.load(ref, mask=mask, other=0.0) for ref in tensor_refs),
                *jax.tree.map(lambda ref: plt.load(ref, mask=scalar_mask, other=1.0), scalar_refs),
            )
        )
        plt.store(out_ref, out.astype(out_ref.dtype), mask=mask)
        for ref, term in zip(sum_refs, terms, strict=True):
            plt.store(ref, term.sum(shared, keepdims=True), mask=scalar_mask)

    kernel.__name__ = kernel.__qualname__ = name  # Triton ignores the name of the call.
    tensor_spec = pl.BlockSpec(block, lambda i, j: (i, j))
    thin = (block[0], 1) if shared else (1, columns)
    scalar_spec = pl.BlockSpec(thin, lambda i, j: (i, 0) if shared else (0, j))
    sum_spec = pl.BlockSpec(thin, lambda i, j: (i, j))
    sum_shape = (shape[0], grid[1]) if shared else (grid[0], channels)
    partial_sums = sharding.result_like(x, sum_shape, jnp.float32)
    out, *partials = pl.pallas_call(
        kernel,
        out_shape=[sharding.result_like(x, shape, x.dtype), *[partial_sums] * sums],
        grid=grid,
        in_specs=[[tensor_spec] * len(tensors), jax.tree.map(lambda _: scalar_spec, scalars)],
        out_specs=[tensor_spec, *[sum_spec] * sums],
        compiler_params=plt.CompilerParams(num_warps=tiles.warps, num_stages=1),
        interpret=interpret,
        name=name,
    )(
        [tensor.reshape(shape) for tensor in tensors],
        jax.tree.map(lambda each: each.reshape((-1, 1) if shared else (1, -1)), scalars),
    )
    return [out.reshape(x.shape), *(each.sum(shared).reshape(scalar.shape) for each in partials)]


_PASSES = Passes(_map_blocks, round_=round_half_even, clipping_drops_nan=True)
forward, backward = _PASSES.forward, _PASSES.backward
lsq_forward, lsq_backward = _PASSES.lsq_forward, _PASSES.lsq_backward
