"""Makes a graph multiply by its packed weights as they are, and round the inputs that go with them.

The graph still expands each weight, but under jit what no layer reads is never computed.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.graph import trace
from jaxcomp.graph.evaluate import NodeHook, Run
from jaxcomp.graph.layers.matmul import RAGGED, Product, take
from jaxcomp.graph.layers.sites import Counters, Site
from jaxcomp.graph.layers.weights import find_weights
from jaxcomp.graph.pruning.narrow import Kept
from jaxcomp.graph.trace import Graph
from jaxcomp.numerics import products, routing
from jaxcomp.numerics.input_rounding import InputRounding
from jaxcomp.numerics.quantized_array import QuantizedArray
from pallas_kernels import sharding
from pallas_kernels.backend import Implementation
from pallas_kernels.packed_matmul import expert_matmul, packed_matmul


class InTraining(NamedTuple):
    """A weight that is still dense, but whose layer treats its input as the packed one's will."""

    rows: tuple[int, ...]
    input_rounding: InputRounding


Direct = Mapping[str, QuantizedArray | InTraining]


def sites(
    graph: Graph,
    packed: Direct,
    kept: Kept,
    implementation: Implementation | None,
) -> dict[Product, Site]:
    """Returns a site for each product with a packed weight."""

    def site(product: Product, counters: Counters) -> NodeHook:
        name = product.view.leaf
        piece = dataclasses.replace(product, kept=kept.get(graph.leaves[name], {}))
        index = product.index(counters)
        return functools.partial(_multiply, piece, packed[name], index, implementation)

    return {
        product: functools.partial(site, product)
        for product in find_weights(graph).products.values()
        if (array := packed.get(product.view.leaf)) is not None
        # It may have been packed for another use, which this call does not make.
        and set(product.layout.summed).isdisjoint(array.rows)
    }


def _multiply(
    product: Product,
    array: QuantizedArray | InTraining,
    index: tuple[jax.Array | int, ...],
    implementation: Implementation | None,
    run: Run,
    operands: list[Any],
) -> list[Any]:
    x, weight = operands[1 - product.position], operands[product.position]
    rounding = jax.tree.map(lambda leaf: leaf[index], array.input_rounding)
    if rounding is not None:
        x = product.map_tokens(rounding, x)

    def with_dense_weight(x: jax.Array) -> list[Any]:
        if rounding is not None and rounding.smoothing is not None:
            # The expanded weight has its smoothing undone.
            x = product.map_tokens(lambda t: (t * rounding.smoothing).astype(t.dtype), x)
        return run([x if i == 1 - product.position else each for i, each in enumerate(operands)])

    if isinstance(array, InTraining):
        return with_dense_weight(x)
    # The kernel rounds a weight to the dtype of `x` alone, so it cannot stand for a 16-bit weight
    # that the model casts to another.
    recast = x.dtype != weight.dtype or (array.dtype.itemsize < 4 and array.dtype != weight.dtype)
    whole_rows = product.rows == array.rows and product.piece_inputs is None
    if product.is_routed and _is_whole_stack(product, array):
        found = None if recast else _in_kernel(product, array, x, operands[2], implementation)
        if product.node.primitive == trace.ROUTED:
            one = dataclasses.replace(array, shape=array.shape[1:], rows=(0,), _inputs=None)
            expand = functools.partial(_expert, jax.tree.structure(one))
            routed = expand, x, jax.tree.leaves(one), operands[2]
            if found is None:
                return [routing.multiply(*routed)]
            # The kernel's own derivative would expand every expert.
            return [routing.as_multiplied(*routed, jax.lax.stop_gradient(found))]
        if found is not None:
            return [found]
    if not product.is_plain or not whole_rows or recast:
        return with_dense_weight(x)

    def matrix(leaf: jax.Array) -> jax.Array:
        shared = tuple(i if size > 1 else 0 for i, size in zip(index, leaf.shape, strict=False))
        rows = leaf[shared].reshape(-1, leaf.shape[-1])
        return take(rows, product.piece_outputs, 0) if len(rows) == product.shape[1] else rows

    summed = product.input_axes(product.summed)
    tokens = jnp.moveaxis(x, summed, range(-len(summed), 0))
    lead = tokens.shape[: x.ndim - len(summed)]
    parts = jax.tree.map(matrix, (array.words, *array.scales.for_kernels(array.grid)))
    if set(sharding.axes_of(tokens)) & set(sharding.axes_of(parts[0])):
        parts = jax.sharding.reshard(parts, jax.P())  # As in FSDP, where one axis splits both.
    result = packed_matmul(
        tokens.reshape(*lead, -1),
        *parts,
        grid=array.grid,
        precision=product.node.params["precision"],
        implementation=implementation,
    ).reshape(*lead, *(weight.shape[axis] for axis in product.outputs))
    own = len(lead) + np.argsort(product.outputs)
    order = (*range(len(lead)), *own) if product.position == 1 else (*own, *range(len(lead)))
    return [result.transpose(order).astype(product.node.outputs[0].dtype)]


def _is_whole_stack(product: Product, array: QuantizedArray) -> bool:
    """Whether the product reads the array as it is, and each expert has its own scales."""
    rows = (0, 2) if product.node.primitive == RAGGED else (0, 1)
    is_stack = product.rows == array.rows == rows and product.weight.shape == array.shape
    whole = product.piece_inputs is None and product.piece_outputs is None
    return (
        is_stack
        and whole
        and all(len(x) == len(array.words) for x in jax.tree.leaves(array.scales))
    )


def _in_kernel(
    product: Product,
    array: QuantizedArray,
    x: jax.Array,
    routes: jax.Array,
    implementation: Implementation | None,
) -> jax.Array | None:
    """The product with a stack of experts, if a kernel takes it."""
    if product.node.primitive == RAGGED:  # `routes` counts each expert's tokens.
        routes = (jnp.arange(x.shape[0])[:, None] >= routes.cumsum()).sum(1)
    result = expert_matmul(
        jnp.broadcast_to(x, (*routes.shape, x.shape[-1])).reshape(-1, x.shape[-1]),
        array.words,
        *array.scales.for_kernels(array.grid),
        routes.ravel(),
        grid=array.grid,
        precision=product.node.params.get("precision", products.precision(x)),
        implementation=implementation,
    )
    if result is None:
        return None
    return result.reshape(*routes.shape, -1).astype(product.node.outputs[0].dtype)


def _expert(structure: jax.tree_util.PyTreeDef, parts: list[jax.Array]) -> jax.Array:
    return jax.tree.unflatten(structure, parts).dequantize()
