"""Turns a tree into JSON and a flat dict of arrays, and back, without pickling anything.

Small arrays of one dtype are joined end to end. Orbax spends two files and several hundred bytes on
each array that it stores, which would outweigh a small packed model.
"""

import collections
import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.graph import hosts, paths
from jaxcomp.graph.inputs import Call, is_array
from jaxcomp.numerics.input_rounding import InputRounding
from jaxcomp.numerics.quantized_array import QuantizedArray, SuperScaledArray, packed
from jaxcomp.numerics.scales import Scales
from pallas_kernels.grids import Grid

_SMALL_BYTES = 1 << 16


@dataclasses.dataclass(frozen=True)
class Slot:
    """Where a leaf is stored.

    Attributes:
      name: that of the stored array.
      start: the leaf's offset in a joined array, or None if it has the array to itself.
      shape: the leaf's shape.
      dtype: its dtype.
      key: for a random key, the generator. The rest then describes the key's data.
    """

    name: str
    start: int | None
    shape: tuple[int, ...]
    dtype: np.dtype
    key: str | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Encoder:
    """Describes trees as nested `[kind, ...]` lists, and collects their arrays.

    Attributes:
      custom: the node types met that JSON cannot rebuild. Only their leaves are kept, by name.
      apart: the arrays that are large or spread over hosts, as they are.
    """

    def __init__(self) -> None:
        self.custom: set[str] = set()
        self.apart: dict[str, Any] = {}
        self._parts: dict[str, list[np.ndarray]] = {}

    def joined(self) -> dict[str, np.ndarray]:
        """Returns all other arrays, as one for each dtype."""
        return {dtype: np.concatenate(parts) for dtype, parts in self._parts.items()}

    def encode(self, node: Any) -> list[Any]:
        if isinstance(node, QuantizedArray):
            parts = node.words, node.scale, node.zero, node.input_rounding, node.grid
            more = node.scales[2:] if isinstance(node, SuperScaledArray) else ()
            return [
                "packed",
                [*node.shape],
                node.dtype.name,
                [*node.rows],
                *map(self.encode, (*parts, *more)),
            ]
        if isinstance(node, InputRounding):
            fields = node.smoothing, node.scale, node.grid, *filter(None, [node.group_size])
            return ["rounding", *map(self.encode, fields)]
        if isinstance(node, Grid):
            return ["grid", node.bits, node.floating, *(node.levels or ())]
        if isinstance(node, Call):
            return ["call", self.encode(node.inputs), self.encode(node.kwargs)]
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
            data = hosts.whole(jax.random.key_data(array))
            return ["key", str(jax.random.key_impl(array)), self._join(data)]
        if array.nbytes < _SMALL_BYTES and not (array.size and hosts.is_spread(array)):
            return self._join(hosts.whole(array))
        self.apart[name := str(len(self.apart))] = array
        return ["apart", array.dtype.name, list(array.shape), name]

    def _join(self, array: np.ndarray) -> list[Any]:
        if array.size:
            self._parts.setdefault(array.dtype.name, []).append(array.ravel())
        return ["array", array.dtype.name, list(array.shape)]


def _is_plain_mapping(node: Any) -> bool:
    # A FrozenDict comes back as a dict, which Linen takes just as well.
    plain = type(node) is dict or type(node).__name__ == "FrozenDict"
    return plain and all(type(key) in (str, int) for key in node)


def decode(skeleton: list[Any]) -> Any:
    """Rebuilds the tree that an `Encoder` described, with a `Slot` for each array."""
    used = collections.Counter[str]()

    def build(node: list[Any]) -> Any:
        match node:
            case ["packed", shape, dtype, rows, *parts]:
                words, scale, zero, inputs, grid, *more = map(build, parts)
                settings = (*shape,), jnp.dtype(dtype), (*rows,)
                return packed(words, Scales(scale, zero, *more), inputs, *settings, grid)
            case ["rounding", *parts]:
                return InputRounding(*map(build, parts))
            case ["grid", bits, floating, *levels]:
                return Grid(bits, floating, (*levels,) or None)
            case ["array", dtype, shape]:
                start, used[dtype] = used[dtype], used[dtype] + math.prod(shape)
                return Slot(dtype, start, (*shape,), jnp.dtype(dtype))
            case ["apart", dtype, shape, name]:
                return Slot(name, None, (*shape,), jnp.dtype(dtype))
            case ["abstract", dtype, shape]:
                dtype = jax.random.key(0).dtype if dtype == "key" else jnp.dtype(dtype)
                return jax.ShapeDtypeStruct(shape, dtype)
            case ["key", impl, data]:
                return dataclasses.replace(build(data), key=impl)
            case ["call", inputs, kwargs]:
                return Call(*build(inputs), **build(kwargs))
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
