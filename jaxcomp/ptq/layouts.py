"""Moves a layer's weights between three layouts: its leaf, its matrices and its operand."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.graph.layers.matmul import Product
from jaxcomp.numerics.input_rounding import InputRounding
from jaxcomp.numerics.quantized_array import as_rows
from jaxcomp.ptq import compiling, sharding
from jaxcomp.ptq.gptq import Rounded
from jaxcomp.ptq.segments import Readers
from pallas_kernels.grids import Grid
from pallas_kernels.packed_matmul.reference import to_codes, to_values


class Layer(NamedTuple):
    """A quantized layer: its matrix or its stack of them, and what it does to its input."""

    grid: Grid
    rounded: Rounded
    rounding: InputRounding | None


@compiling.jit(static_argnums=(0, 1))
def matrices(
    rows: tuple[int, ...], shape: tuple[int, ...], leaf: jax.Array, position: tuple[int, ...]
) -> jax.Array:
    """Returns one layer in a `shape` of [..., outputs, inputs], given its product's `rows`."""
    return sharding.shard(as_rows(leaf, rows)[position].reshape(shape))


@compiling.jit
def replicated_stack(matrices: jax.Array) -> jax.Array:
    return sharding.replicate(matrices.reshape(-1, *matrices.shape[-2:]))


@compiling.jit(static_argnums=0)
def float_operands(
    readers: Readers, leaves: list[jax.Array], positions: list[tuple[int, ...]]
) -> list[jax.Array]:
    """Returns the weight operand of each product, from its leaf."""
    layers = zip(readers.products, leaves, positions, strict=True)
    return _operands(readers, [as_rows(x, p.rows)[at].reshape(p.shape) for p, x, at in layers])


@compiling.jit(static_argnums=(0, 1, 2))
def rounded_operands(
    readers: Readers,
    grids: tuple[Grid, ...],
    dtypes: tuple[np.dtype, ...],
    stacks: Sequence[Rounded],
) -> list[jax.Array]:
    """Returns the weight operand of each product, from its codes, by way of its leaf's dtype."""
    dense = []
    for product, grid, dtype, stack in zip(readers.products, grids, dtypes, stacks, strict=True):
        codes = to_codes(stack.words, grid, product.shape[2])
        values = to_values(codes, *stack.scales.expand(grid))
        # Without the barrier, XLA may drop a cast that the operand's undoes.
        dense.append(jax.lax.optimization_barrier(values.reshape(product.shape).astype(dtype)))
    return _operands(readers, dense)


def _operands(readers: Readers, stacks: list[jax.Array]) -> list[jax.Array]:
    return [
        product.operand(stack) if axis is None else sharding.shard(product.operand(stack), axis)
        for product, stack, axis in zip(readers.products, stacks, readers.shard_axes, strict=True)
    ]


def joined(
    product: Product, leaf_shape: tuple[int, ...], layers: list[Layer]
) -> tuple[Rounded, InputRounding | None]:
    """Joins the layers of one leaf, given in row-major order, as a `QuantizedArray` holds them."""
    rows = [leaf_shape[axis] for axis in product.rows]
    indexed = rows[: len(product.view.index)]
    lead = len(indexed) + len(product.view.behind(product.stacked))
    count, outputs, _ = product.shape

    def join(*parts: jax.Array) -> jax.Array:
        shape, is_shared = rows, parts[0].shape[-2] < outputs
        if is_shared and count * len(parts) == math.prod(rows[:lead]):
            shape = rows[:lead] + [1] * len(rows[lead:])  # One scale serves each whole matrix.
        elif is_shared:
            parts = tuple(jnp.repeat(part, outputs, -2) for part in parts)
        if len(parts) == 1 and [*parts[0].shape[:-1]] == shape:
            return parts[0]
        return sharding.in_turn(jnp.concatenate(parts).reshape(*shape, -1))

    def stack(*parts: jax.Array) -> jax.Array:
        return jnp.stack(parts).reshape((*indexed, *parts[0].shape)) if indexed else parts[0]

    rounded = jax.tree.map(join, *(layer.rounded for layer in layers))
    return rounded, jax.tree.map(stack, *(layer.rounding for layer in layers))
