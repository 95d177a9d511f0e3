"""The first scalars of quantizers in a serving format: fitted to the weights, or taken over."""

import dataclasses
import math
from collections.abc import Collection

import jax
import jax.numpy as jnp

from jaxcomp.graph import paths
from jaxcomp.graph.layers.weights import find_weights
from jaxcomp.graph.paths import PyTree
from jaxcomp.graph.placement import sharding_like
from jaxcomp.graph.trace import Graph
from jaxcomp.numerics import catalog, learned_format
from jaxcomp.numerics.formats import Format
from jaxcomp.numerics.learned_format import Layout
from jaxcomp.numerics.quantized_array import QuantizedArray
from jaxcomp.qat.calibration import ByLayer, absmax_of, check_finite
from pallas_kernels.sharding import replicated


def from_scheme(
    scheme: str, params: PyTree, graph: Graph, state: frozenset[str], layers: Collection[str]
) -> ByLayer:
    """Fits each layer's scales, for a scheme such as "w4a16:64"."""
    asked, leaves = catalog.parse(scheme), paths.flatten(params)
    if asked.calibrates_inputs:
        raise ValueError(
            f"{asked.name} calibrates the range of each input. Call jaxcomp.quantize with it, and "
            "pass the result as start."
        )
    products, found = find_weights(graph, state).by_leaf(), {}
    for name in layers:
        weight, rows = leaves[name], products[name].rows
        inputs = math.prod(size for axis, size in enumerate(weight.shape) if axis not in rows)
        if inputs % (format_ := catalog.for_width(asked, inputs)).block:
            raise ValueError(
                f"The blocks of {catalog.label(format_)} have {format_.block} inputs, which do not "
                f"divide the {inputs} of {name}. Choose another scheme or size, or exclude it."
            )
        if products[name].is_lookup:
            format_ = dataclasses.replace(format_, inputs=None)
        found[name], absmax = _fitted(Layout(format_, rows), weight)
        check_finite(absmax, f"The weight {name}")
    return found


@jax.jit(static_argnums=0)
def _fitted(layout: Layout, weight: jax.Array) -> tuple[dict[str, jax.Array], jax.Array]:
    return learned_format.fitted(layout, replicated(weight)), absmax_of(weight)


def from_packed(params: PyTree, start: PyTree, layers: Collection[str]) -> tuple[PyTree, ByLayer]:
    """Returns float params, and scalars under which they compute what `start` does."""
    leaves, given = paths.flatten(params), paths.flatten(start)
    shapes = ({name: jnp.shape(x) for name, x in each.items()} for each in (leaves, given))
    if unlike := next(shapes).items() ^ next(shapes).items():
        raise ValueError(f"start is not made of these params: they differ in {min(unlike)[0]}.")
    if not paths.packed(start):
        raise ValueError("start has no packed weight. Pass the params that quantize returned.")
    found = {}
    for name, array in given.items():
        leaf = leaves[name]
        if not isinstance(array, QuantizedArray):
            leaves[name] = jnp.asarray(array, leaf.dtype) if hasattr(leaf, "dtype") else array
        elif name in layers:
            if (format_ := learned_format.format_of(array)) is None:
                raise ValueError(f"{name} is packed in none of jaxcomp's schemes, so exclude it.")
            # A 16-bit weight is too coarse to lie near the edge of a code's cell.
            leans = not isinstance(leaf, QuantizedArray) and leaf.dtype == jnp.float32
            array = dataclasses.replace(array, dtype=leaf.dtype)
            weight, found[name] = _unpacked(format_, array, leaf if leans else None)
            leaves[name] = jax.device_put(weight, sharding_like(leaf, weight.shape))
        elif isinstance(leaf, QuantizedArray):
            leaves[name] = leaf.dequantize()
    return paths.replace(params, leaves), found


@jax.jit(static_argnums=0)
def _unpacked(
    format_: Format, array: QuantizedArray, original: jax.Array | None
) -> tuple[jax.Array, dict[str, jax.Array]]:
    array, original = jax.tree.map(replicated, (array, original))
    scalars = learned_format.of_packed(array, format_)
    places = learned_format.positions(array, scalars, original)
    return learned_format.at_positions(places, scalars, array).astype(array.dtype), scalars
