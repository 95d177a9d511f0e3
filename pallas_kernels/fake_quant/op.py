"""Fake quantization as one differentiable op, over whichever back end suits the call."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from pallas_kernels import backend, sharding
from pallas_kernels.backend import Implementation
from pallas_kernels.fake_quant import reference
from pallas_kernels.fake_quant.case import Case
from pallas_kernels.kernel import Kernel

Ends = reference.Ends | None  # None stands for the symmetric grid.


def fake_quant(
    x: ArrayLike,
    d: ArrayLike,
    q_m: ArrayLike,
    t: ArrayLike | None = None,
    *,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Returns `sign(x) * d * round(min(|x|, q_m) ** t / d)`, in the shape and dtype of `x`.

    Ties round to even, and all maths is in float32. Gradients pass straight through the rounding
    to all four arguments. The scalars must be positive and broadcast to `x`: one value for the
    tensor, or one per channel in the shape that `keepdims=True` gives. For one per group, give `x`
    the shape [..., groups, group size].

    >>> fake_quant(jnp.array([-1.3, 0.1, 0.3]), d=0.25, q_m=1.0).tolist()
    [-1.0, 0.0, 0.25]

    Args:
        x: A floating-point array.
        d: The step between levels.
        q_m: The magnitude at which `x` is clipped.
        t: The exponent. None is linear, and cheaper than 1.
        implementation: None picks a kernel for the platform where one can run, and otherwise the
            reference. "reference", "gpu" and "tpu" force one. "gpu_interpret" and "tpu_interpret"
            run a kernel in the Pallas interpreter, on any platform.

    Raises:
        TypeError: If `x` is not floating-point.
        ValueError: If a scalar does not broadcast to `x`, or if `implementation` is unknown or
            forces a kernel that cannot take these arguments.
    """
    return _apply(None, implementation, x, d=d, q_m=q_m, t=t)


def lsq(
    x: ArrayLike,
    d: ArrayLike,
    z: ArrayLike | None = None,
    *,
    ends: reference.Ends,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Returns `d * round(clip((x - z) / d, *ends)) + z`. The rest is as for `fake_quant`.

    >>> lsq(jnp.array([-1.3, 0.1, 2.5]), d=0.25, ends=(-4, 3)).tolist()
    [-1.0, 0.0, 0.75]

    Args:
        x: A floating-point array.
        d: The step between levels.
        z: The value of code 0. None is cheaper than 0.
        ends: The lowest and the highest code, or a `Grid` to whose values `x` is rounded.
        implementation: As for `fake_quant`.
    """
    return _apply(ends, implementation, x, d=d, z=z)


def _apply(ends: Ends, implementation: Any, x: ArrayLike, **given: ArrayLike | None) -> jax.Array:
    x = jnp.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"fake_quant needs a floating-point x, not {x.dtype}. Cast it first.")
    scalars = [_scalar(name, value, x) for name, value in given.items() if value is not None]
    shape = jnp.broadcast_shapes(*(scalar.shape for scalar in scalars))
    scalars = [sharding.broadcast_beside(x, scalar, shape) for scalar in scalars]
    absent = [None] * (len(given) - len(scalars))  # Only the last scalar is optional.
    per: Any = "tensor" if scalars[0].size == 1 else "row" if shape[-1] == 1 else "channel"
    case = Case(x.shape, x.dtype.name, per, ends, is_full=not absent)
    chosen = backend.choose(implementation, case, x, *scalars, obstacle=_obstacle(x, scalars[0]))
    return _op(chosen, ends, *sharding.vary_together(x, *scalars), *absent)


def _scalar(name: str, value: ArrayLike, x: jax.Array) -> jax.Array:
    """Returns `value` in float32, if it broadcasts to `x`."""
    scalar = jnp.asarray(value, jnp.float32)
    sizes = zip(reversed(scalar.shape), reversed(x.shape), strict=False)
    if scalar.ndim > x.ndim or any(own not in (1, size) for own, size in sizes):
        raise ValueError(
            f"{name} has shape {scalar.shape}, which does not broadcast to x of shape {x.shape}. "
            "Give one value, or one per channel with size 1 on the other axes."
        )
    return scalar


def _obstacle(x: jax.Array, scalar: jax.Array) -> str | None:
    """Why the kernels cannot take these operands, if they cannot."""
    if x.dtype not in (jnp.float32, jnp.bfloat16):
        return f"the kernels take float32 and bfloat16, not {x.dtype}"
    if jax.export.is_symbolic_dim(x.size) or not 0 < x.size < 2**31:
        return f"the kernels take a fixed size from 1 to 2**31 - 1, and x has shape {x.shape}"
    if any(size != 1 for size in scalar.shape[:-1]) and scalar.shape != (*x.shape[:-1], 1):
        return (
            "the kernels take scalars per tensor, per channel of the last axis or per row, "
            f"not of shape {scalar.shape} for x of shape {x.shape}"
        )
    return None


def _launch_forward(kernel: Callable[..., jax.Array], x: jax.Array, *scalars: Any) -> jax.Array:
    return sharding.per_shard(kernel, sharding.spec_of(x), x, *scalars)


def _launch_backward(
    kernel: Callable[..., Any], x: jax.Array, cotangent: jax.Array, *scalars: Any
) -> Any:
    summed = tuple(axis for axis in sharding.axes_of(x) if axis not in sharding.axes_of(scalars[0]))

    def on_shard(*shards: Any) -> tuple[Any, ...]:
        for_x, *for_scalars = kernel(*shards)
        return for_x, *jax.lax.psum(for_scalars, summed)

    out_specs = jax.tree.map(sharding.spec_of, (x, *scalars))
    return sharding.per_shard(on_shard, out_specs, x, cotangent, *scalars)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _op(chosen: Kernel | None, ends: Ends, *operands: Any) -> jax.Array:
    forward, _, options = reference.passes(ends)
    return backend.run(chosen, forward, _launch_forward, *operands, **options)


def _forward(
    chosen: Kernel | None, ends: Ends, *operands: Any
) -> tuple[jax.Array, tuple[Any, ...]]:
    # Through the op itself, so that a second derivative also passes straight through.
    return _op(chosen, ends, *operands), operands


def _backward(
    chosen: Kernel | None, ends: Ends, saved: tuple[Any, ...], cotangent: jax.Array
) -> Any:
    _, backward, options = reference.passes(ends)
    operands = saved[0], cotangent, *saved[1:]
    return backend.run(chosen, backward, _launch_backward, *operands, **options)


_op.defvjp(_forward, _backward)
