"""A sum of matrix products in a Mosaic GPU kernel, for each generation of tensor cores.

`accumulate(stream, shape, dtype)` calls `stream(product)`, and returns the float32 sum of `shape`.
`product(left, refs)` adds `left @ ref.T` for each ref in shared memory, and returns when they have
been read. `left` is [shape[0], CHUNK], in `layout` and `dtype`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.mosaic import plgpu

CHUNK = 64  # A row of 128 bytes, which is what tensor cores read fastest.
Stream = Callable[[Callable[[jax.Array, list[Any]], None]], None]


class Hopper:
    """Both the left operand and the sum are in registers."""

    layout = plgpu.Layout.WGMMA

    @staticmethod
    def accumulate(stream: Stream, shape: tuple[int, int], dtype: Any) -> jax.Array:
        def scoped(total: Any) -> jax.Array:
            def product(left: jax.Array, refs: list[Any]) -> None:
                for ref in refs:
                    plgpu.wgmma(total, left, ref.T)
                plgpu.wgmma_wait(0)

            stream(product)
            return total[...]

        return pl.run_scoped(scoped, plgpu.ACC(shape, jnp.float32))


class Blackwell:
    """Both are in tensor memory."""

    layout = plgpu.Layout.TCGEN05

    @staticmethod
    def accumulate(stream: Stream, shape: tuple[int, int], dtype: Any) -> jax.Array:
        def scoped(total: Any, operand: Any, done: Any) -> jax.Array:
            def put(ref: Any, value: jax.Array) -> None:
                plgpu.async_store_tmem(ref, plgpu.layout_cast(value, Blackwell.layout))
                plgpu.commit_tmem()

            def product(left: jax.Array, refs: list[Any]) -> None:
                put(operand, left)
                for ref in refs:
                    plgpu.tcgen05_mma(total, operand, ref.T)
                plgpu.tcgen05_commit_arrive(done)
                plgpu.barrier_wait(done)

            put(total, jnp.zeros(shape, jnp.float32))
            stream(product)
            found = plgpu.async_load_tmem(total, layout=Blackwell.layout)
            plgpu.wait_load_tmem()
            return found

        return pl.run_scoped(
            scoped,
            plgpu.TMEM(shape, jnp.float32),
            plgpu.TMEM((shape[0], CHUNK), dtype, packed=True),
            plgpu.Barrier(orders_tensor_core=True),
        )
