"""Fake quantization as Mosaic GPU kernels, for scalars per tensor, per channel or per row.

Each value is used once, so it goes from device memory to registers and back, in runs of 4. Each
block writes its own partial sums, which are added up outside.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels import mosaic, sharding
from pallas_kernels.fake_quant.case import Tiles
from pallas_kernels.fake_quant.passes import Body, Passes, is_per_row

_RUN, _LEAST_COLUMNS = 4, 16  # Mosaic can sum runs of up to 4 across warps.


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
    channels = x.shape[-1] if scalar.size > 1 else tiles.columns
    most = tiles.row_columns if shared else tiles.columns
    columns = min(max(pl.next_power_of_2(channels), _LEAST_COLUMNS), most)
    block, layout = (tiles.size // columns, columns), mosaic.layout(columns // _RUN, _RUN)

    def matrix(tensor: jax.Array) -> jax.Array:
        return mosaic.padded(mosaic.padded(tensor.ravel(), [channels]).reshape(-1, channels), block)

    def line(each: jax.Array) -> jax.Array:
        each = jnp.broadcast_to(each.ravel(), (channels,)) if each.size == 1 else each.ravel()
        return mosaic.padded(each, [block[1 - shared]], 1)

    # In the padding the cotangent is 0 and the scalars are 1, which adds 0 to every sum.
    matrices, lines = [*map(matrix, tensors)], jax.tree.map(line, scalars)
    shape = matrices[0].shape
    grid = shape[0] // block[0], shape[1] // block[1]

    def kernel(number: jax.Array, tensors: Any, scalars: Any, out: Any, *sum_refs: Any) -> None:
        place = mosaic.place(number, grid[1])
        spans = tuple(map(mosaic.span, place, block))

        def spread(ref: Any) -> jax.Array:
            own = mosaic.load(ref.at[spans[1 - shared]], layout.reduce(shared))
            return mosaic.spread(own, block, 1 - shared, layout)

        values = [mosaic.load(ref.at[spans], layout) for ref in tensors]
        result, *terms = jax.tree.leaves(body(*values, *jax.tree.map(spread, scalars)))
        mosaic.store(out.at[spans], result)
        for ref, term in zip(sum_refs, terms, strict=True):
            mosaic.store(ref.at[place[shared], spans[1 - shared]], term.sum(shared))

    def total(partial: jax.Array) -> jax.Array:
        own = partial.sum() if scalar.size == 1 else partial.sum(0)[: scalar.size]
        return own.reshape(scalar.shape)

    partial_sums = sharding.result_like(x, (grid[shared], shape[1 - shared]), jnp.float32)
    results = [sharding.result_like(x, shape, x.dtype), *[partial_sums] * sums]
    call = mosaic.launch(name, kernel, grid[0] * grid[1], results, interpret)
    out, *partials = call(matrices, lines)
    out = out[: pl.cdiv(x.size, channels), :channels].ravel()[: x.size]
    return [out.reshape(x.shape), *map(total, partials)]


_PASSES = Passes(_map_blocks)
forward, backward = _PASSES.forward, _PASSES.backward
lsq_forward, lsq_backward = _PASSES.lsq_forward, _PASSES.lsq_backward
