"""The calls on which kernels are checked: each op at a working size, and at an awkward one."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.bucket_codes import BUCKET, decode, encode
from pallas_kernels.fake_quant import fake_quant, lsq
from pallas_kernels.gptq_block import gptq_block
from pallas_kernels.grids import FP8, INT4, INT8, IQ4, Grid
from pallas_kernels.packed_matmul import packed_matmul
from pallas_kernels.packing import WORD

Shape = tuple[int, ...]
_STEP = 0.25


class Case(NamedTuple):
    """One call of an op.

    Attributes:
        kernel: What is checked.
        size: The operands, in words.
        operands: Makes them from a key.
        call: Takes them, and `implementation=`.
        tolerance: The largest distance from the reference's result, as a share of its norm.
        values: Turns a result into numbers that can be compared, given the operands after it.
    """

    kernel: str
    size: str
    operands: Callable[[jax.Array], tuple[jax.Array, ...]]
    call: Callable[..., Any]
    tolerance: float
    values: Callable[..., Any] = lambda result, *_: result


def awkward() -> Iterator[Case]:
    """Sizes that fill no tile, and are small enough to interpret."""
    yield _fake_quant("linear", (37, 130), "bfloat16", "tensor")
    yield _fake_quant("non-linear", (131, 270), "float32", "channel")
    yield _fake_quant("LSQ", (45, 70), "float32", "channel")
    yield _fake_quant("LSQ", (45, 7, 48), "float32", "group")
    yield _gptq_block(27, 300, INT4)
    yield _gptq_block(16, 260, FP8)
    yield _gptq_block(16, 260, IQ4)
    yield _packed_matmul((3, 576, 70), "float32", 64, INT4)
    yield _packed_matmul((33, 960, 130), "bfloat16", 960, INT8)
    yield from _bucket_codes(101, 5)


def working() -> Iterator[Case]:
    """Sizes from large models, which outgrow a device's cache and outlast a call's dispatch."""
    yield _fake_quant("linear", (8192, 4096), "bfloat16", "tensor")
    yield _fake_quant("non-linear", (4096, 4096), "float32", "channel")
    yield _fake_quant("LSQ", (8192, 4096), "bfloat16", "tensor")
    yield _fake_quant("LSQ", (8192, 32, 128), "float32", "group")
    yield _gptq_block(64, 14336, INT4)
    yield _packed_matmul((1, 8192, 28672), "bfloat16", 128, INT4)
    yield _packed_matmul((64, 8192, 28672), "bfloat16", 128, INT4)
    yield _packed_matmul((16, 8192, 28672), "bfloat16", 8192, INT8)
    yield from _bucket_codes(2**19, 4)


def _fake_quant(kind: str, shape: Shape, dtype: str, per: str) -> Case:
    scalars = {"linear": (7 * _STEP,), "non-linear": ((7 * _STEP) ** 2, 0.5), "LSQ": (0.0,)}[kind]
    op: Any = functools.partial(lsq, ends=(-8, 7)) if kind == "LSQ" else fake_quant

    def operands(key: jax.Array) -> tuple[jax.Array, ...]:
        # No value is near a tie or an end of the grid, where devices may rightly disagree.
        keys = jax.random.split(key, 3)
        codes = jax.random.randint(keys[0], shape, -9, 9)
        x = _STEP * (codes + jax.random.uniform(keys[1], shape, minval=0.1, maxval=0.4))
        x = x * abs(x) if kind == "non-linear" else x
        sizes = {"tensor": (), "channel": shape[-1:], "group": (*shape[:-1], 1)}[per]
        own = (jnp.full(sizes, value) for value in (_STEP, *scalars))
        return x.astype(dtype), jax.random.uniform(keys[2], shape).astype(dtype), *own

    def both_passes(x: jax.Array, cotangent: jax.Array, *scalars: jax.Array, **options: Any) -> Any:
        out, pullback = jax.vjp(functools.partial(op, **options), x, *scalars)
        return out, pullback(cotangent)

    size = f"{dtype}{list(shape)}, per {per}"
    return Case(f"fake_quant, {kind}, both passes", size, operands, both_passes, 2e-3)


def _gptq_block(columns: int, outputs: int, grid: Grid) -> Case:
    def operands(key: jax.Array) -> tuple[jax.Array, ...]:
        keys = jax.random.split(key)
        weight, carried = jax.random.normal(keys[0], (2, columns, outputs))
        feedback = jax.random.normal(keys[1], (columns, columns)) / columns**0.5
        return weight, carried / 10, feedback, jnp.full_like(weight, 3 / grid.high), 0 * weight

    # A tie that falls the other way changes a few of the codes after it.
    size = f"{columns} columns of {outputs}, {_name(grid)}"
    return Case("gptq_block", size, operands, functools.partial(gptq_block, grid=grid), 1e-2)


def _packed_matmul(shape: Shape, dtype: str, group: int, grid: Grid) -> Case:
    rows, inputs, outputs = shape

    def operands(key: jax.Array) -> tuple[jax.Array, ...]:
        keys = jax.random.split(key, 3)
        return (
            jax.random.normal(keys[0], (rows, inputs), dtype),
            jax.random.bits(keys[1], (outputs, inputs * grid.bits // WORD), jnp.uint32),
            jax.random.uniform(keys[2], (outputs, inputs // group), dtype, 0.5, 1),
        )

    precision, tolerance = ("highest", 1e-4) if dtype == "float32" else (None, 1e-2)
    call = functools.partial(packed_matmul, grid=grid, precision=precision)
    size = f"{dtype}[{rows}, {inputs}] by {_name(grid)}[{outputs}, {inputs}]"
    return Case("packed_matmul", size, operands, call, tolerance)


def _bucket_codes(buckets: int, bits: int) -> Iterator[Case]:
    def floats(key: jax.Array) -> tuple[jax.Array, ...]:
        levels = jnp.linspace(0, 1, 2 ** (bits - 1)) ** 2
        return jax.random.normal(key, (buckets, BUCKET)), levels, jax.random.fold_in(key, 1)

    def codes(key: jax.Array) -> tuple[jax.Array, ...]:
        values, levels, key = floats(key)
        return *encode(values, levels, key, implementation="reference"), levels

    def decoded(result: Any, values: jax.Array, levels: jax.Array, key: jax.Array) -> jax.Array:
        return decode(result[0], result[1], levels, implementation="reference")

    size = f"{buckets} buckets, {bits} bits"
    yield Case("bucket_codes, encode", size, floats, encode, 1e-2, decoded)
    yield Case("bucket_codes, decode", size, codes, decode, 1e-5)


def _name(grid: Grid) -> str:
    return f"{'iq' if grid.levels else 'fp' if grid.floating else 'int'}{grid.bits}"
