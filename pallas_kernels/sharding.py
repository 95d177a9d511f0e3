"""What a trace knows about sharding, and how a kernel runs on one shard at a time.

The compiler cannot partition a kernel. Left alone, it gathers the operands on a GPU and fails on a
TPU, so a kernel runs only where every mesh axis is manual.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec


def mesh_of(*operands: jax.Array) -> AbstractMesh:
    """Returns the mesh in force, or else the operands' own. It is empty if there is neither."""
    current = jax.sharding.get_abstract_mesh()
    meshes = (current, *(jax.typeof(operand).sharding.mesh for operand in operands))
    return next((mesh for mesh in meshes if not mesh.empty), current)


def is_on_one_cpu(*operands: jax.Array) -> bool:
    """Whether the program is for a CPU, and no mesh in sight may be splitting the operands.

    Operands that only the `in_shardings` of a jit split look whole, and may then be gathered.
    """
    mesh = mesh_of(*operands)
    device = mesh.abstract_device or jax.devices()[0]
    return device.platform == "cpu" and all(mesh.shape[axis] == 1 for axis in _free_axes(mesh))


def spec_of(x: jax.Array) -> PartitionSpec:
    """Returns the explicit mesh axes of `x`, with an entry for each of its dimensions."""
    return jax.typeof(x).sharding.spec


def axes_of(x: jax.Array) -> tuple[str, ...]:
    """Returns the names of the explicit mesh axes that split `x`."""
    return tuple(jax.tree.leaves(tuple(spec_of(x))))


def shard_shape(x: jax.Array) -> tuple[int, ...]:
    """Returns the shape of one device's part of `x`."""
    return jax.typeof(x).sharding.shard_shape(x.shape) if axes_of(x) else x.shape


def _following(x: jax.Array, shape: tuple[int, ...]) -> PartitionSpec:
    """The spec that lines an array of `shape` up with `x`, to which it broadcasts."""
    trailing = tuple(spec_of(x))[x.ndim - len(shape) :]
    return PartitionSpec(*(None if n == 1 else on for on, n in zip(trailing, shape, strict=True)))


def broadcast_beside(x: jax.Array, operand: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Broadcasts `operand` to `shape`, split as `x` is along the axes that they share."""
    if axes_of(operand) or any(_following(x, shape)):
        return _broadcast_sharded(x, operand, shape)
    return jnp.broadcast_to(operand, shape)


# Under jit, `x` supplies the devices that its abstract mesh lacks.
@jax.jit(static_argnums=2, keep_unused=True)
def _broadcast_sharded(x: jax.Array, operand: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    mesh = mesh_of(x, operand)
    operand = jax.sharding.reshard(operand, NamedSharding(mesh, _following(x, operand.shape)))
    return jnp.broadcast_to(operand, shape, out_sharding=NamedSharding(mesh, _following(x, shape)))


def _varying(operands: Any) -> frozenset[str]:
    leaves = jax.tree.leaves(operands)
    return frozenset().union(*(jax.typeof(leaf).manual_axis_type.varying for leaf in leaves))


def _vary(x: jax.Array, axes: frozenset[str]) -> jax.Array:
    missing = axes - _varying(x)
    return jax.lax.pcast(x, tuple(sorted(missing)), to="varying") if missing else x


def vary_together(*operands: jax.Array) -> list[jax.Array]:
    """Inside `shard_map`, marks each operand as varying over the axes that any of them does.

    A `custom_vjp` must return gradients of its operands' types. The transpose of this cast sums
    the shards' gradients for an operand that they share.
    """
    axes = _varying(operands)
    return [_vary(operand, axes) for operand in operands]


def result_like(x: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
    """Describes a result of a kernel that varies over the same manual axes as `x`."""
    return jax.ShapeDtypeStruct(shape, dtype, manual_axis_type=jax.typeof(x).manual_axis_type)


def as_invariant(kernel: Callable[..., Any], *operands: Any) -> Any:
    """Calls an interpreted kernel on operands whose types do not say that they vary.

    The Pallas interpreter fails the type check of `shard_map(check_vma=True)` on varying values.
    A host callback is the one public way to drop that mark without a collective.
    """
    axes = _varying(operands)
    if not axes:
        return kernel(*operands)
    plain = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), operands)
    operands = jax.pure_callback(lambda same: same, plain, operands, vmap_method="broadcast_all")
    return jax.tree.map(lambda result: _vary(result, axes), kernel(*operands))


def _free_axes(mesh: AbstractMesh) -> frozenset[str]:
    return frozenset(mesh.axis_names) - frozenset(mesh.manual_axes)


def obstacle(mesh: AbstractMesh) -> str | None:
    """Why `per_shard` cannot tell where the shards are, if it cannot."""
    if automatic := [axis for axis in mesh.auto_axes if mesh.shape[axis] > 1]:
        return (
            f"the automatic mesh axes {automatic} hide how the input is sharded; "
            "make them explicit, or call the op inside jax.shard_map"
        )
    if axes := _free_axes(mesh):
        # No type shows an axis that `vmap` has mapped away, but `shard_map` refuses it.
        probe = jax.shard_map(lambda: (), mesh=mesh, in_specs=(), out_specs=(), axis_names=axes)
        try:
            jax.eval_shape(probe)
        except ValueError:
            return "vmap hides a sharded axis of the input; put the vmap inside jax.shard_map"
    return None


def per_shard(function: Callable[..., Any], out_specs: Any, *operands: Any) -> Any:
    """Calls `function` on each device's shards of the operands, which stay where they are."""
    mesh = mesh_of(*jax.tree.leaves(operands))
    axes = _free_axes(mesh)
    if not axes:  # A Mosaic GPU kernel's results do not say that they vary.
        return jax.tree.map(lambda x: _vary(x, _varying(operands)), function(*operands))
    in_specs = jax.tree.map(spec_of, operands)
    results = jax.shard_map(
        function,
        mesh=mesh,
        in_specs=in_specs,
        out_specs=out_specs,
        axis_names=axes,
        check_vma=False,
    )(*operands)
    # An unchecked map forgets how values vary over the axes that were manual already.
    return jax.tree.map(lambda result: _vary(result, _varying(operands)), results)


def replicated(array: jax.Array) -> jax.Array:
    """Gathers an array that is sharded on explicit axes. Any other is returned as it is."""
    sharding = jax.typeof(array).sharding
    if not any(sharding.spec):
        return array
    return jax.sharding.reshard(array, sharding.update(spec=jax.P()))
