"""What the Mosaic GPU kernels share.

A block of threads is a warpgroup: four warps of 32 lanes. It has no masked loads, so arrays are
padded to whole tiles outside. A layout says which thread holds each element of a tile.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu

plgpu: Any = mosaic_gpu  # Types are checked on a JAX that lacks some of its names.

WARPS, LANES = 4, 32


def launch(
    name: str, body: Callable[..., None], blocks: int, results: Any, interpret: bool, **options: Any
) -> Callable[..., Any]:
    """Returns the call that runs `body(number, *operand refs, *result refs)` for each block."""

    def numbered(*refs: Any, **scratch: Any) -> None:
        body(jax.lax.axis_index("block"), *refs, **scratch)

    return plgpu.kernel(
        numbered,
        out_type=results,
        grid=(blocks,),  # Only one of CUDA's axes can be longer than 65,535.
        grid_names=("block",),
        kernel_name=name,
        interpret=plgpu.InterpretGPUParams(detect_races=True) if interpret else None,
        **options,
    )


def place(number: jax.Array, *sizes: int) -> list[jax.Array]:
    """Returns a block's index along each axis of a grid, of which the first needs no size."""
    found: list[jax.Array] = []
    for size in map(jnp.int32, reversed(sizes)):
        number, found = jax.lax.div(number, size), [jax.lax.rem(number, size), *found]
    return [number, *found]


def layout(across: int, run: int) -> Any:
    """That in which `across` lanes share a row, and each holds runs of `run` elements of it."""
    down = LANES // across
    whole, of_warp = (WARPS * down, across * run), (down, across * run)
    # Mosaic takes no tiling that divides nothing.
    if across == 1:
        return plgpu.Layout.TILED(plgpu.Tiling((whole, of_warp)), (-4,), (-2,), -1)
    if down == 1:
        return plgpu.Layout.TILED(plgpu.Tiling((whole, (run,))), (-3,), (-2,), -1)
    return plgpu.Layout.TILED(plgpu.Tiling((whole, of_warp, (run,))), (-5,), (-3, -2), -1)


def span(index: jax.Array, size: int) -> Any:
    return pl.ds(index * size, size)


def spread(line: jax.Array, shape: tuple[int, int], axis: int, own_layout: Any) -> jax.Array:
    """Repeats a vector, which lies along `axis`, over a tile."""
    return plgpu.layout_cast(jax.lax.broadcast_in_dim(line, shape, [axis]), own_layout)


def load(ref: Any, own_layout: Any) -> jax.Array:
    """Reads into registers, whatever the strides."""
    return plgpu.load(ref, layout=own_layout, optimized=False)


def store(ref: Any, value: jax.Array) -> None:
    plgpu.store(ref, value.astype(ref.dtype), optimized=False)


def padded(x: jax.Array, multiples: Sequence[int], value: Any = 0) -> jax.Array:
    """Pads the last axes to these multiples."""
    each = [1] * (x.ndim - len(multiples)) + [*multiples]
    widths = [(0, -size % multiple) for size, multiple in zip(x.shape, each, strict=True)]
    return jnp.pad(x, widths, constant_values=value) if any(n for _, n in widths) else x
