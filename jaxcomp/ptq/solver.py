"""Rounds one matrix: to the nearest codes, or by GPTQ (Frantar et al., arXiv 2210.17323).

With the damped Hessian written as R Rᵀ for an upper triangular R, column j makes up for the errors
of earlier columns i in proportion to R[i, j] / R[j, j]. This gives GPTQ's codes without an inverse.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxcomp.numerics import schemes
from jaxcomp.ptq.recipe import Recipe
from pallas_kernels.gptq_block import gptq_block
from pallas_kernels.packed_matmul.reference import to_values, to_words

_BLOCK = 64
_dot = functools.partial(jnp.dot, precision="highest")


class Curvature(NamedTuple):
    """What the layers that read one tensor share.

    Attributes:
      hessian: undamped, and a mean over tokens.
      drift: as in `Statistics`, on the same scale, or None.
      diagonal: that of the damped Hessian.
      order: the columns, in the order they are rounded.
      root: Rᵀ, in that order, or None for rounding to nearest.
    """

    hessian: jax.Array
    drift: jax.Array | None
    diagonal: jax.Array
    order: jax.Array
    root: jax.Array | None


class Solution(NamedTuple):
    """A rounded matrix. The errors are mean squares of its outputs, or None without calibration."""

    words: jax.Array
    scale: jax.Array
    zero: jax.Array | None
    values: jax.Array
    error: jax.Array | None
    rtn_error: jax.Array | None


@jax.jit(static_argnums=0)
def factor(
    recipe: Recipe,
    hessian: jax.Array,
    drift: jax.Array | None,
    tokens: float,
    smoothing: jax.Array | None,
    damping: float,
) -> tuple[Curvature, jax.Array]:
    """Returns the curvature in smoothed terms, and whether it could be factored."""
    divisor = tokens if smoothing is None else tokens * jnp.outer(smoothing, smoothing)
    hessian, drift = hessian / divisor, None if drift is None else drift / divisor
    diagonal = hessian.diagonal() + damping * hessian.diagonal().mean()
    order = jnp.argsort(-diagonal) if recipe.act_order else jnp.arange(len(hessian))
    if recipe.method == "rtn":
        return Curvature(hessian, None, diagonal, order, None), jnp.array(True)
    # Factoring the matrix back to front gives R Rᵀ, where Cholesky's own order gives Rᵀ R.
    damped = jnp.where(jnp.eye(len(hessian), dtype=bool), diagonal, hessian)
    lower = jax.lax.linalg.cholesky(damped[order[::-1]][:, order[::-1]], symmetrize_input=False)
    curvature = Curvature(hessian, drift, diagonal, order, lower[::-1, ::-1].T)
    return curvature, jnp.isfinite(lower).all()


@jax.jit(static_argnums=0)
def common_scale(
    recipe: Recipe,
    weights: list[jax.Array],
    smoothing: jax.Array | None,
    curvature: Curvature | None,
) -> jax.Array:
    """Returns one scale for all of several matrices."""
    rows = jnp.concat(weights).astype(jnp.float32) * (1 if smoothing is None else smoothing)
    importance = curvature.diagonal[None] if curvature is not None and recipe.search else None
    return schemes.fit(rows[:, None], recipe.format, weights[0].dtype, importance)[0]


@jax.jit(static_argnums=0)
def solve(
    recipe: Recipe,
    weight: jax.Array,
    smoothing: jax.Array | None,
    curvature: Curvature | None,
    given_scale: jax.Array | None = None,
) -> Solution:
    """Rounds an [outputs, inputs] weight. Scales and `values` are in the weight's dtype."""
    scheme, dtype, (outputs, inputs) = recipe.format, weight.dtype, weight.shape
    target = weight.astype(jnp.float32) * (1 if smoothing is None else smoothing)
    if curvature is not None and curvature.root is not None and curvature.drift is not None:
        target += recipe.correction * _inherited(target, curvature)
    groups = target.reshape(outputs, recipe.groups(inputs), -1)

    def nearest(scale: jax.Array, zero: jax.Array) -> jax.Array:
        return scheme.grid.encode(groups, scale, zero).reshape(weight.shape)

    scale, zero = plain = schemes.fit(groups, scheme, dtype)
    if given_scale is not None:
        scale = given_scale
    elif curvature is not None and recipe.search:
        scale, zero = schemes.fit(
            groups, scheme, dtype, curvature.diagonal.reshape(groups[0].shape)
        )
    if curvature is None or curvature.root is None:
        codes = nearest(scale, zero)
    else:
        codes = _sweep(recipe, target, scale[..., 0], zero[..., 0], curvature.order, curvature.root)
    values = to_values(codes, scale[..., 0], zero[..., 0])

    error = rtn_error = None
    if curvature is not None:
        rounded = to_values(nearest(*plain), plain[0][..., 0], plain[1][..., 0])
        error, rtn_error = (
            (_dot(miss, curvature.hessian) * miss).sum() / outputs
            for miss in (target - values, target - rounded)
        )
    zeros = None if scheme.symmetric else zero[..., 0].astype(jnp.int8)
    stored = to_words(codes, scheme.grid), scale[..., 0].astype(dtype), zeros
    return Solution(*stored, values.astype(dtype), error, rtn_error)


def _inherited(weight: jax.Array, curvature: Curvature) -> jax.Array:
    """W D H⁻¹: the shift that best undoes the error of earlier layers (QEP, arXiv 2504.09629)."""
    assert curvature.drift is not None and curvature.root is not None
    shift = _dot(weight, curvature.drift)[:, curvature.order]
    for transposed in (False, True):
        shift = jax.lax.linalg.triangular_solve(
            curvature.root, shift, lower=True, transpose_a=transposed
        )
    return shift[:, jnp.argsort(curvature.order)]


def _sweep(
    recipe: Recipe,
    weight: jax.Array,
    scale: jax.Array,
    zero: jax.Array,
    order: jax.Array,
    root: jax.Array,
) -> jax.Array:
    """Returns GPTQ's codes. Scales are fixed beforehand, so the order leaves no trace in a file."""
    outputs, inputs = weight.shape
    size = min(_BLOCK, inputs)
    spare = -inputs % size
    group = order // (inputs // scale.shape[1])

    def blocks(columns: jax.Array, width: int, fill: float = 0) -> jax.Array:
        columns = jnp.broadcast_to(columns, (inputs, width))
        return jnp.pad(columns, [(0, spare), (0, 0)], constant_values=fill).reshape(-1, size, width)

    def step(errors: jax.Array, block: tuple[Any, ...]) -> tuple[jax.Array, jax.Array]:
        start, feedback, weight, scale, zero = block
        within = jax.lax.dynamic_slice_in_dim(feedback, start, size, 1)
        codes = gptq_block(
            *(weight, _dot(feedback, errors), within, scale, zero),
            grid=recipe.format.grid,
            implementation=recipe.implementation,
        )
        error = weight - (codes - zero) * scale
        return jax.lax.dynamic_update_slice_in_dim(errors, error, start, 0), codes

    feedback = jnp.pad(root / root.diagonal()[:, None], [(0, 0), (0, spare)])
    sliced = (
        jnp.arange(0, inputs, size),
        blocks(feedback, inputs + spare),
        blocks(weight.T[order], outputs),
        blocks(scale.T[group], outputs, fill=1),
        blocks(zero.T[group], outputs),
    )
    _, codes = jax.lax.scan(step, jnp.zeros((inputs + spare, outputs), jnp.float32), sliced)
    return codes.reshape(-1, outputs)[jnp.argsort(order)].T
