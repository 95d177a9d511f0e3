"""Fake quantization as TPU kernels, for scalars per tensor, per channel or per row.

The input keeps its last axis, because changing that axis copies a tiled array. The scalars arrive
as a row as wide as the input, or as a column as tall. Each grid step writes its own partial sums,
which are added up outside, so the steps may run on any core in any order.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels import sharding
from pallas_kernels.fake_quant.case import Tiles
from pallas_kernels.fake_quant.passes import Body, Passes, is_per_row

# Along each axis, a block is a whole number of tiles or else the whole axis.
TILE = (16, 128)


def _block(rows: int, columns: int, size: int) -> tuple[int, int]:
    tiles_across = pl.cdiv(columns, TILE[1])
    tiles_down = size // (tiles_across * TILE[0] * TILE[1])
    return min(rows, tiles_down * TILE[0]), columns


def _map_blocks(
    name: str,
    body: Body,
    tensors: Sequence[jax.Array],
    scalars: Sequence[jax.Array | None],
    sums: int,
    *,
    tiles: Tiles,
    interpret: Any,
) -> list[jax.Array]:
    """A `passes.MapBlocks`."""
    x, scalar = tensors[0], jax.tree.leaves(scalars)[0]
    columns = x.shape[-1] if x.ndim else 1
    rows = x.size // columns
    shared = int(is_per_row(scalar))  # The axis along which scalars do not change.
    most = tiles.row_columns if shared else tiles.columns
    shape, block = (rows, columns), _block(rows, min(columns, most), tiles.size)
    grid = (pl.cdiv(rows, block[0]), pl.cdiv(columns, block[1]))

    def kernel(tensor_refs: Any, scalar_refs: Any, out_ref: Any, *sum_refs: Any) -> None:
        values = jax.tree.map(lambda ref: ref[...], [*tensor_refs, *scalar_refs])
        out, *terms = jax.tree.leaves(body(*values))
        out_ref[...] = out.astype(out_ref.dtype)
        for ref, term in zip(sum_refs, terms, strict=True):
            # An overhanging block holds garbage. On one axis that is dropped as it is written,
            # but on the other it would reach the sums.
            if shape[shared] % block[shared]:
                place = jax.lax.broadcasted_iota(jnp.int32, block, shared)
                inside = place < shape[shared] - pl.program_id(shared) * block[shared]
                term = jnp.where(inside, term, 0.0)
            ref[...] = term.sum(shared, keepdims=True)

    zero = np.int32(0)  # A Python 0 is int64 in x64 mode, which the TPU compiler refuses.
    tensor_spec = pl.BlockSpec(block, lambda i, j: (i, j))
    thin, line = ((block[0], 1), (rows, 1)) if shared else ((1, block[1]), (1, columns))
    scalar_spec = pl.BlockSpec(thin, lambda i, j: (i, zero) if shared else (zero, j))
    sum_spec = pl.BlockSpec((None, *thin), lambda i, j: (j, i, zero) if shared else (i, zero, j))
    partial_sums = sharding.result_like(x, (grid[shared], *line), jnp.float32)
    out, *partials = pl.pallas_call(
        kernel,
        out_shape=[sharding.result_like(x, (rows, columns), x.dtype), *[partial_sums] * sums],
        grid=grid,
        in_specs=[[tensor_spec] * len(tensors), jax.tree.map(lambda _: scalar_spec, scalars)],
        out_specs=[tensor_spec, *[sum_spec] * sums],
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel")),
        interpret=interpret,
        name=name,
    )(
        [tensor.reshape(rows, columns) for tensor in tensors],
        jax.tree.map(
            lambda each: jnp.broadcast_to(each.reshape((-1, 1) if shared else (1, -1)), line),
            scalars,
        ),
    )
    axes = None if scalar.size == 1 else 0
    return [out.reshape(x.shape), *(each.sum(axes).reshape(scalar.shape) for each in partials)]


_PASSES = Passes(_map_blocks)
forward, backward = _PASSES.forward, _PASSES.backward
lsq_forward, lsq_backward = _PASSES.lsq_forward, _PASSES.lsq_backward
