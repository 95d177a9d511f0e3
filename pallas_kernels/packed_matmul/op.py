"""Multiplication by packed weights, over whichever back end suits the call."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels import backend, packing, sharding
from pallas_kernels.backend import Backend, Implementation
from pallas_kernels.grids import INT4, INT8, Grid
from pallas_kernels.packed_matmul import reference


def packed_matmul(
    x: jax.Array,
    words: jax.Array,
    scale: jax.Array,
    zero: jax.Array | None = None,
    *,
    grid: Grid,
    precision: jax.lax.PrecisionLike = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Returns `x @ weight.T` in float32, where `weight = (codes - zero) * scale`.

    The kernels expand one tile of the weight at a time, on chip. The weight is rounded to the dtype
    of `x` before it is multiplied. Gradients come from the reference.

    Args:
        x: [..., n], floating-point.
        words: Uint32 [m, ceil(n * bits / 32)].
        scale: [m, groups], or [1, 1] for the whole matrix. The number of groups divides n.
        zero: The codes that stand for 0, in the shape of `scale`. None means 0.
        grid: What the codes are.
        precision: As for `jax.lax.dot_general`.
        implementation: As for `fake_quant`.
    """
    n = x.shape[-1]
    if (
        words.shape[1:] != (-(-n * grid.bits // packing.WORD),)
        or scale.ndim != 2
        or scale.shape[0] not in (1, len(words))
        or n % scale.shape[1]
        or (zero is not None and zero.shape != scale.shape)
    ):
        raise ValueError(
            f"Words of shape {words.shape} and scales of shape {scale.shape} do not make a "
            f"{grid.bits}-bit matrix with {n} inputs."
        )
    obstacle = _obstacle(x, words, scale, grid)
    chosen = backend.choose(implementation, x, words, scale, obstacle=obstacle)
    if chosen == backend.REFERENCE or (chosen == Backend("gpu") and not _gains_on_a_gpu(x, words)):
        return reference.matmul(x, words, scale, zero, grid=grid, precision=precision)
    groups = [
        sharding.broadcast_beside(words, each.astype(jnp.float32), (len(words), scale.shape[1]))
        for each in (scale, zero)
        if each is not None
    ]
    x, words, scale, *zeros = sharding.vary_together(x, words, *groups)
    return _op(chosen, grid, precision, x, words, scale, zeros[0] if zeros else None)


def _obstacle(x: jax.Array, words: jax.Array, scale: jax.Array, grid: Grid) -> str | None:
    if grid not in (INT4, INT8):
        return "the kernels take int4 and int8 codes"
    if x.dtype not in (jnp.float32, jnp.bfloat16):
        return f"the kernels take float32 and bfloat16, not {x.dtype}"
    if jax.export.is_symbolic_dim(x.size) or not x.size:
        return f"the kernels take a fixed size above 0, and x has shape {x.shape}"
    if max(x.size, words.size, x.size // x.shape[-1] * len(words)) >= 2**31:
        return "the kernels take arrays of under 2**31 elements"
    if (group := x.shape[-1] // scale.shape[1]) * grid.bits % packing.WORD:
        return f"a group of {group} codes does not fill whole words"
    if sharding.spec_of(x)[-1] or sharding.spec_of(words)[1]:
        return "the summed axis is sharded"
    if set(sharding.axes_of(x)) & set(sharding.axes_of(words)):
        return "x and the weight are sharded over the same mesh axis"
    return None


def _gains_on_a_gpu(x: jax.Array, words: jax.Array) -> bool:
    """Whether the kernel beats XLA on an H100. Each tile of tokens expands the weight again."""
    tokens, weights = x.size // x.shape[-1], len(words) * x.shape[-1]
    return x.dtype == jnp.bfloat16 and tokens <= 64 and weights > 2**22


def _launch(kernel: Callable[..., jax.Array], x: jax.Array, words: jax.Array, *rest: Any) -> Any:
    def on_shard(x: jax.Array, *weight: Any) -> jax.Array:
        return kernel(x.reshape(-1, x.shape[-1]), *weight).reshape(*x.shape[:-1], -1)

    spec = jax.P(*tuple(sharding.spec_of(x))[:-1], sharding.spec_of(words)[0])
    return sharding.per_shard(on_shard, spec, x, words, *rest)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _op(chosen: Backend, grid: Grid, precision: Any, *operands: Any) -> jax.Array:
    return backend.run(chosen, reference.matmul, _launch, *operands, grid=grid, precision=precision)


@_op.defjvp
def _derivative(chosen: Backend, grid: Grid, precision: Any, primals: Any, tangents: Any) -> Any:
    matmul = functools.partial(reference.matmul, grid=grid, precision=precision)
    return _op(chosen, grid, precision, *primals), jax.jvp(matmul, primals, tangents)[1]
