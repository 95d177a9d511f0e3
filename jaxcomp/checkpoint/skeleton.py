"""Turns a tree into JSON and a few flat arrays, and back, without pickling anything.

Arrays of one dtype are joined end to end. Orbax spends several hundred bytes on each array that it
stores, which would outweigh a small packed model.
"""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from jaxcomp.graph import paths
from jaxcomp.graph.inputs import is_array
from jaxcomp.numerics.input_rounding import InputRounding
from jaxcomp.numerics.quantized_array import QuantizedArray
from pallas_kernels.grids import Grid


class Encoder:
    """Describes trees as nested `[kind, ...]` lists, and collects their arrays.

    Attributes:
      custom: the node types met that JSON cannot rebuild. Only their leaves are kept, by name.
    """

    def __init__(self) -> None:
        self.custom: set[str] = set()
        self._parts: dict[str, list[np.ndarray]] = {}

    def arrays(self) -> dict[str, np.ndarray]:
        return {dtype: np.concatenate(parts) for dtype, parts in self._parts.items()}

    def encode(self, node: Any) -> list[Any]:
        if isinstance(node, QuantizedArray):
            parts = node.words, node.scale, node.zero, node._inputs, node._grid
            return [
                "packed",
                [*node.shape],
                node.dtype.name,
                [*node.rows],
                *map(self.encode, parts),
            ]
        if isinstance(node, InputRounding):
            return ["rounding", *map(self.encode, (node.smoothing, node.scale, node.grid))]
        if isinstance(node, Grid):
            return ["grid", node.bits, node.floating]
        if is_array(node) or isinstance(node, np.generic):
            return self._array(node)
        if node is None or isinstance(node, bool | int | float | str):
            return ["value", node]
        if type(node) in (list, tuple):
            return [type(node).__name__, *map(self.encode, node)]
        if _is_plain_mapping(node):
            return ["dict", *([key, self.encode(child)] for key, child in node.items())]
        if jax.tree_util.all_leaves([node]):
            raise TypeError(f"a {type(node).__name__} is neither an array nor a plain value")
        self.custom.add(type(node).__name__)
        leaves = paths.flatten(node)
        return self.encode(leaves.get("", leaves))

    def _array(self, array: Any) -> list[Any]:
        is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
        if isinstance(array, jax.ShapeDtypeStruct):
            return ["abstract", "key" if is_key else array.dtype.name, list(array.shape)]
        if is_key:
            return ["key", str(jax.random.key_impl(array)), self._array(jax.random.key_data(array))]
        if isinstance(array, jax.Array) and not array.is_fully_addressable:
            array = multihost_utils.process_allgather(array, tiled=True)
        if array.size:
            self._parts.setdefault(array.dtype.name, []).append(np.asarray(array).ravel())
        return ["array", array.dtype.name, list(array.shape)]


def _is_plain_mapping(node: Any) -> bool:
    # A FrozenDict comes back as a dict, which Linen takes just as well.
    plain = type(node) is dict or type(node).__name__ == "FrozenDict"
    return plain and all(type(key) in (str, int) for key in node)


def decode(skeleton: list[Any], arrays: Mapping[str, np.ndarray]) -> Any:
    """Rebuilds the tree that an `Encoder` described."""
    used = dict.fromkeys(arrays, 0)

    def build(node: list[Any]) -> Any:
        match node:
            case ["packed", shape, dtype, rows, *parts]:
                words, scale, zero, inputs, grid = map(build, parts)
                settings = (*shape,), jnp.dtype(dtype), (*rows,)
                return QuantizedArray(words, scale, zero, inputs, *settings, grid)
            case ["rounding", *parts]:
                return InputRounding(*map(build, parts))
            case ["grid", bits, floating]:
                return Grid(bits, floating)
            case ["array", dtype, shape] if 0 in shape:
                return jnp.zeros(shape, dtype)
            case ["array", dtype, shape]:
                start, used[dtype] = used[dtype], used[dtype] + math.prod(shape)
                return jax.device_put(arrays[dtype][start : used[dtype]].reshape(shape))
            case ["abstract", dtype, shape]:
                dtype = jax.random.key(0).dtype if dtype == "key" else jnp.dtype(dtype)
                return jax.ShapeDtypeStruct(shape, dtype)
            case ["key", impl, data]:
                return jax.random.wrap_key_data(build(data), impl=impl)
            case ["value", value]:
                return value
            case ["list", *children]:
                return list(map(build, children))
            case ["tuple", *children]:
                return tuple(map(build, children))
            case ["dict", *items]:
                return {key: build(child) for key, child in items}
        raise ValueError(f"unknown node {node!r}")

    return build(skeleton)
