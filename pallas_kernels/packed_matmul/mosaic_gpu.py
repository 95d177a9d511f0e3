"""Multiplication by packed weights, as one Mosaic GPU kernel.

It computes the transposed product, because tensor cores take only their left operand from
registers, and only the right one can be as narrow as a few tokens. A block owns one tile of the
result and a part of the summed axis. Words and inputs stream through shared memory, and a weight
exists only in registers or tensor memory. The parts are added up outside.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels import mosaic, sharding
from pallas_kernels.grids import Grid
from pallas_kernels.mosaic import plgpu
from pallas_kernels.packed_matmul import places, tensor_cores
from pallas_kernels.packed_matmul.case import ROW_WORDS, Tiles
from pallas_kernels.packed_matmul.tensor_cores import CHUNK
from pallas_kernels.packing import WORD

_SHARED_BYTES = 200 * 2**10  # For the stages, of the 227 KiB that a block can have.


def matmul(
    x: jax.Array, *weight: Any, grid: Grid, precision: Any, tiles: Tiles, interpret: bool
) -> jax.Array:
    """`reference.matmul`, for a matrix `x` and a scale for every row."""
    height, stack = _height(len(x), x, tiles), jax.tree.map(lambda each: each[None], weight)
    rows = mosaic.padded(x, [height, 1])
    return _by_tile(rows, stack, None, height, grid, tiles, interpret)[: len(x)]


def expert_matmul(
    x: jax.Array, *rest: Any, grid: Grid, precision: Any, tiles: Tiles, interpret: bool
) -> jax.Array:
    """`reference.expert_matmul`. Each expert's tokens are gathered into whole tiles."""
    *stack, chosen = rest
    tokens, experts = len(x), len(stack[0])
    height = _height(pl.cdiv(tokens, experts), x, tiles)
    count = min(tokens, tokens // height + experts)
    is_own = chosen[:, None] == jnp.arange(experts)
    own_tiles = (is_own.sum(0, jnp.int32) + height - 1) // height
    ends = jnp.cumsum(own_tiles)
    rows = (is_own * ((ends - own_tiles) * height + is_own.cumsum(0) - 1)).sum(1, jnp.int32)
    rows = jnp.where(is_own.any(1), rows, count * height)
    owners = (jnp.arange(count)[:, None] >= ends).sum(1, jnp.int32)
    gathered = jnp.zeros((count * height, x.shape[1]), x.dtype).at[rows].set(x, mode="drop")
    result = _by_tile(gathered, stack, owners, height, grid, tiles, interpret)
    return result.at[rows].get(mode="fill", fill_value=0)


def _height(tokens: int, x: jax.Array, tiles: Tiles) -> int:
    most = min(tiles.tokens, 64) if x.dtype == jnp.float32 else tiles.tokens  # It has three pieces.
    return min(max(pl.next_power_of_2(tokens), 16 if tiles.tensor_memory else 8), most)


def _pieces(x: jax.Array, dtype: Any) -> list[jax.Array]:
    """Returns `x` as tensor cores take it: in a 16-bit dtype, or as three bfloat16 terms."""
    if dtype != jnp.float32:
        return [x.astype(dtype)]
    found = []
    for _ in range(3):
        upper = jax.lax.bitcast_convert_type(x, jnp.int32) & -(2**16)
        found.append(jax.lax.bitcast_convert_type(upper, jnp.float32))
        x -= found[-1]
    return [each.astype(jnp.bfloat16) for each in found]


def _by_tile(
    x: jax.Array,
    stack: Any,
    owners: jax.Array | None,
    height: int,
    grid: Grid,
    tiles: Tiles,
    interpret: bool,
) -> jax.Array:
    """Multiplies each tile of `x` by the stack's matrix that `owners` names, or by the only one.

    A tile whose owner does not exist is left unwritten. No dtype loses precision in the product.
    """
    words, *groups = stack
    experts, outputs, length = words.shape
    per_word, words_per_group = WORD // grid.bits, length // groups[0].shape[2]
    depth = tiles.inputs // per_word
    counts, all_steps = (len(x) // height, pl.cdiv(outputs, tiles.outputs)), pl.cdiv(length, depth)
    steps = pl.cdiv(all_steps, max(tiles.blocks // math.prod(counts), 1))
    steps = min(max(steps, tiles.stages + 1), all_steps)  # Enough to keep a pipeline going.
    parts = pl.cdiv(all_steps, steps)

    # Within a step, inputs go by place. Words past the end of a row meet zeros.
    by_step = mosaic.padded(x, [parts * steps * tiles.inputs]).reshape(len(x), -1, depth, per_word)
    inputs = _pieces(by_step.mT.reshape(len(x), -1), x.dtype)
    rows = mosaic.padded(words, [ROW_WORDS]).reshape(experts * outputs, -1)
    groups = [each if each is None else mosaic.padded(each, [tiles.outputs, 1]) for each in groups]
    stage_bytes = len(inputs) * height * tiles.inputs * 2 + tiles.outputs * depth * 4
    cores = tensor_cores.Blackwell if tiles.tensor_memory else tensor_cores.Hopper

    def kernel(
        number: jax.Array, inputs: Any, rows: Any, groups: Any, owners: Any, out: Any
    ) -> None:
        # Blocks that read the same words run side by side.
        across, part, down = mosaic.place(number, parts, counts[0])
        own, first = mosaic.span(across, tiles.outputs), part * steps
        expert = jnp.int32(0) if owners is None else owners[down]

        def step(product: Any, index: Any, words_ref: Any, *input_refs: Any) -> None:
            tile = mosaic.load(words_ref, cores.layout)
            plgpu.commit_smem()  # Orders this read before the copy that refills the stage.
            start = (first + index[0]) * depth
            scale, zero = jax.tree.map(
                lambda ref: _by_word(
                    ref, (expert, own), start, tile.shape, words_per_group, cores.layout
                ),
                groups,
            )

            def weights(place: int) -> jax.Array:
                codes = places.codes_by_mask(tile, place, grid)
                return (codes if zero is None else codes - zero) * scale

            for chunk in range(tiles.inputs // CHUNK):
                own_places = range(chunk * CHUNK // depth, (chunk + 1) * CHUNK // depth)
                pieces = _pieces(jnp.concatenate([*map(weights, own_places)], 1), x.dtype)
                for order, piece in enumerate(pieces):
                    refs = input_refs[: len(pieces) - order]  # Smaller terms are below rounding.
                    product(piece, [ref.at[:, pl.ds(chunk * CHUNK, CHUNK)] for ref in refs])

        def stream(product: Callable[..., None]) -> None:
            swizzled = plgpu.TilingTransform((8, CHUNK)), plgpu.SwizzleTransform(2 * CHUNK)
            of_x = plgpu.BlockSpec(
                (height, tiles.inputs), lambda i: (down, first + i), transforms=swizzled
            )
            top = expert * outputs + across * tiles.outputs
            of_words = plgpu.BlockSpec(
                (pl.Element(tiles.outputs), depth), lambda i: (top, first + i)
            )
            plgpu.emit_pipeline(
                lambda *arguments: step(product, *arguments),
                grid=(steps,),
                in_specs=[of_words, *[of_x] * len(inputs)],
                max_concurrent_steps=min(tiles.stages, _SHARED_BYTES // stage_bytes),
            )(rows, *inputs)

        @pl.when(expert < experts)
        def _() -> None:
            total = cores.accumulate(stream, (tiles.outputs, height), inputs[0].dtype)
            mosaic.store(out.at[part, own, mosaic.span(down, height)], total)

    result = sharding.result_like(x, (parts, counts[1] * tiles.outputs, len(x)), jnp.float32)
    # Otherwise Mosaic would tile the words in shared memory, and refuse rows that fill no tile.
    params = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane)
    blocks = parts * math.prod(counts)
    call = mosaic.launch("packed_matmul", kernel, blocks, result, interpret, compiler_params=params)
    return call(inputs, rows, groups, owners).sum(0)[:outputs].T


def _by_word(
    ref: Any, rows: tuple[Any, ...], start: jax.Array, shape: Any, words_per_group: int, layout: Any
) -> jax.Array:
    """Reads the scale or the zero point for each word of a tile, whose first column is `start`."""
    run = shape[1] if ref.shape[2] == 1 else math.gcd(words_per_group, shape[1])
    word = plgpu.broadcasted_iota(jnp.int32, shape, 1, layout=layout)

    def column(offset: int) -> jax.Array:
        group = jnp.minimum(
            jax.lax.div(start + offset, jnp.int32(words_per_group)), ref.shape[2] - 1
        )
        own = mosaic.load(ref.at[(*rows, group)], layout.reduce(1)).astype(jnp.float32)
        return mosaic.spread(own, shape, 0, layout)

    found = column(0)
    for offset in range(run, shape[1], run):
        found = jnp.where(word >= offset, column(offset), found)
    return found
