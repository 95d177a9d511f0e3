"""Shards calibration and the solver over all the devices of a mesh, whatever its axes are called.

Without a mesh, everything here leaves its argument as it is.
"""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding

from jaxcomp.graph.layers.matmul import Product
from jaxcomp.numerics.routing import routed_matmul

T = TypeVar("T")


def count() -> int:
    """The number of devices of the mesh in force, or 1 within a function for one of them."""
    mesh = jax.sharding.get_abstract_mesh()
    return 1 if mesh.manual_axes else max(mesh.size, 1)


def platform() -> str:
    """That of the mesh in force, or else the default one."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return jax.default_backend() if device is None else device.platform


def _along(axis: int) -> jax.P:
    return jax.P(*[None] * axis, jax.sharding.get_abstract_mesh().axis_names)


def shard(x: jax.Array, axis: int = 0) -> jax.Array:
    """Gives each device a slice of one axis or, if it does not divide, the whole."""
    if count() == 1 or x.shape[axis] % count():
        return replicate(x)
    return jax.lax.with_sharding_constraint(x, _along(axis % x.ndim))


def replicate(tree: Any) -> Any:
    """Gives each device a copy."""
    return tree if count() == 1 else jax.lax.with_sharding_constraint(tree, jax.P())


def padded(x: jax.Array, axis: int, mode: str = "constant") -> jax.Array:
    """Lengthens an axis until the devices can share it."""
    spare = -x.shape[axis] % count()
    return jnp.pad(x, [(0, spare * (i == axis)) for i in range(x.ndim)], mode) if spare else x


def by_rows(function: Callable[..., Any], shared: Any, *matrices: jax.Array) -> Any:
    """Calls `function(shared, *matrices)` on each device's rows. It returns as many rows."""
    if count() == 1:
        return function(shared, *matrices)
    specs = jax.P(), *[_along(0)] * len(matrices)
    mapped = jax.shard_map(function, in_specs=specs, out_specs=_along(0), check_vma=False)
    results = mapped(shared, *(padded(matrix, 0, "edge") for matrix in matrices))
    return jax.tree.map(lambda rows: rows[: len(matrices[0])], results)


def by_experts(function: Callable[..., T], stacks: Any, *shared: Any) -> T:
    """Calls `function(first, stacks, *shared)` on each device's experts, from the `first` on.

    The arrays of `stacks` and of the result lead with the experts. If the devices do not divide
    those, each takes all of them.
    """
    experts = len(jax.tree.leaves(stacks)[0])
    if count() == 1:
        return function(0, stacks, *shared)
    own, axes = experts // count(), _along(0)
    if experts % count():
        own, axes = 0, jax.P()

    def on_device(*arguments: Any) -> T:
        return function(own * jax.lax.axis_index(_along(0)[0]), *arguments)

    specs = axes, *[jax.P()] * len(shared)
    return jax.shard_map(on_device, in_specs=specs, out_specs=axes, check_vma=False)(
        stacks, *shared
    )


def expert_product(x: jax.Array, weight: jax.Array, *routing: jax.Array) -> jax.Array:
    """`routed_matmul`, for tokens that are sharded by batch and a weight sharded by expert."""
    if len(weight) % count():
        specs = _along(0), jax.P(), _along(0), _along(0)
        mapped = jax.shard_map(routed_matmul, in_specs=specs, out_specs=_along(0), check_vma=False)
        return mapped(x, weight, *routing)

    def on_device(first: Any, own: jax.Array, x: jax.Array, chosen: Any, gates: Any) -> jax.Array:
        y = routed_matmul(x, own, chosen - first, gates)
        return jax.lax.psum_scatter(y, _along(0)[0], tiled=True)

    return by_experts(on_device, weight, x, *routing)


def megatron_axis(product: Product, shares_input: bool) -> int:
    """The axis of a weight that tensor parallelism shards (Megatron, arXiv 1909.08053).

    Layers that share an input are sharded by their outputs, a lone one by its inputs, and a stack
    by its experts.
    """
    return (product.stacked or (product.outputs if shares_input else product.summed))[0]


def megatron_product(
    product: Product, axis: int, multiply: Callable[[jax.Array], jax.Array], x: jax.Array
) -> jax.Array:
    """Sends tokens, which are sharded by batch, to a weight that is sharded on `axis`, and back."""
    x, (_, outputs, inputs) = shard(x), product.shape
    y = multiply(shard(x, -1) if axis in product.summed else replicate(x))
    return shard(y, -1 if outputs > 2 * inputs else 0)  # Wide outputs go back once they are merged.


def in_turn(result: T) -> T:
    """Waits for a result on a mesh of CPUs, where two programs with collectives can deadlock."""
    if count() > 1 and jax.sharding.get_mesh().devices.flat[0].platform == "cpu":
        jax.block_until_ready(result)
    return result


def placed_like(like: jax.Array, array: np.ndarray) -> jax.Array:
    """Puts an array that every host has whole where another one is."""
    if count() == 1:
        return jax.device_put(array)
    return jax.make_array_from_callback(array.shape, like.sharding, lambda index: array[index])


def on_mesh_of(tree: Any) -> contextlib.AbstractContextManager[Any]:
    """Sets the mesh that some arrays are on, unless one is set already."""
    shardings = (getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(tree))
    mesh = next((each.mesh for each in shardings if isinstance(each, NamedSharding)), None)
    if isinstance(mesh, Mesh) and jax.sharding.get_mesh().empty:
        return jax.set_mesh(mesh)
    return contextlib.nullcontext()


class Meshes:
    """The mesh in force, for the model, and its twin with automatic axes, for the rest."""

    def __init__(self) -> None:
        self._given = self._twin = jax.sharding.get_mesh()
        if self._given.explicit_axes:
            names = self._given.axis_names
            self._twin = Mesh(self._given.devices, names, (AxisType.Auto,) * len(names))

    def automatic(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if self._twin is self._given else jax.set_mesh(self._twin)

    def inward(self, tree: Any) -> Any:
        """Moves arrays to the twin, without changing what each device holds."""

        def move(leaf: Any) -> Any:
            if not isinstance(sharding := getattr(leaf, "sharding", None), NamedSharding):
                return leaf
            return jax.device_put(leaf, NamedSharding(self._twin, sharding.spec))

        return tree if self._twin is self._given else jax.tree.map(move, tree)

    def outward(self, tree: Any, spec: Any = ()) -> Any:
        """Moves arrays back, to be split as `spec` says on every axis that is long enough."""

        def move(leaf: jax.Array) -> jax.Array:
            axes = (on if size > 1 else None for on, size in zip(spec, leaf.shape, strict=False))
            return jax.device_put(leaf, NamedSharding(self._given, jax.P(*axes)))

        return tree if self._twin is self._given else jax.tree.map(move, tree)
