"""Which leaves travel together: those with one layer type and bits share levels and a buffer."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxcomp.graph import paths
from jaxcomp.graph.paths import PyTree
from pallas_kernels.bucket_codes import BUCKET
from pallas_kernels.bucket_codes.op import BITS

FLOAT_BITS = 32
LayerType = Callable[[str], str] | None
Leaves = Mapping[str, Any]


def buckets_of(leaf: jax.Array) -> jax.Array:
    flat = leaf.astype(jnp.float32).ravel()
    return jnp.pad(flat, (0, -flat.size % BUCKET)).reshape(-1, BUCKET)


@dataclasses.dataclass(frozen=True)
class Group:
    bits: int
    names: tuple[str, ...]

    def join(self, leaves: Leaves, multiple: int) -> jax.Array:
        """Returns a multiple of so many buckets. No bucket spans two leaves."""
        buckets = jnp.concat([buckets_of(leaves[name]) for name in self.names])
        return jnp.pad(buckets, [(0, -len(buckets) % multiple), (0, 0)])

    def split(self, buckets: jax.Array, like: Leaves) -> dict[str, jax.Array]:
        flat, start, result = buckets.ravel(), 0, {}
        for name in self.names:
            leaf = like[name]
            result[name] = flat[start : start + leaf.size].reshape(leaf.shape).astype(leaf.dtype)
            start += leaf.size + -leaf.size % BUCKET
        return result


def type_of(name: str, layer_type: LayerType) -> str:
    return str(layer_type(name)) if layer_type else re.sub(r"\d+", "N", name)


def check_bits(bits: PyTree) -> dict[str, int]:
    """Returns the bits in a tree by their names."""
    given = paths.flatten(bits)
    for name, count in given.items():
        if count not in (*BITS, FLOAT_BITS):
            where = f" for {name}" if name else ""
            raise ValueError(f"bits must be 2 to 8, or 32 for float, and is {count!r}{where}.")
    return {name: int(count) for name, count in given.items()}


def groups(
    tree: PyTree, given: Mapping[str, int], layer_type: LayerType, min_size: int
) -> dict[str, Group]:
    """Returns the groups by their labels. Leaves that stay float are in none."""
    members: dict[tuple[str, int], list[str]] = {}
    leaves = paths.flatten(tree)
    for name, bits in paths.by_prefix(given, tree, "bits").items():
        if not jnp.issubdtype(leaves[name].dtype, jnp.floating):
            raise ValueError(f"Gradients must be real floats, and {name} is {leaves[name].dtype}.")
        if bits != FLOAT_BITS and leaves[name].size >= max(min_size, 1):
            members.setdefault((type_of(name, layer_type), bits), []).append(name)
    # A label is a key of the state, where Orbax would take a slash for a folder.
    return {
        f"{kind.replace('/', '.')}@{bits}": Group(bits, tuple(names))
        for (kind, bits), names in members.items()
    }
