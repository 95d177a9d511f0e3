"""Rounds one matrix: to the nearest codes, or by GPTQ (Frantar et al., arXiv 2210.17323).

With the damped Hessian written as R Rᵀ for an upper triangular R, column j makes up for the errors
of earlier columns i in proportion to R[i, j] / R[j, j]. This gives GPTQ's codes without an inverse.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxcomp.ptq import linalg, sharding, statistics
from jaxcomp.ptq.recipe import Recipe
from jaxcomp.ptq.statistics import Statistics
from pallas_kernels.gptq_block import gptq_block
from pallas_kernels.packed_matmul.reference import to_values, to_words

_BLOCK = 64
_dot = functools.partial(jnp.dot, precision="highest")


class Curvature(NamedTuple):
    """What the layers that read one tensor share. It holds either `root` or `hessian`.

    Attributes:
      root: Rᵀ, with its columns in `order`, for GPTQ.
      hessian: the damped Hessian, as a mean over tokens, for rounding to nearest.
      drift: as in `Statistics`, on the same scale, or None.
      diagonal: that of the damped Hessian.
      damping: what was added to it.
      order: the columns, in the order they are rounded.
    """

    root: jax.Array | None
    hessian: jax.Array | None
    drift: jax.Array | None
    diagonal: jax.Array
    damping: jax.Array
    order: jax.Array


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
    recipe: Recipe, seen: Statistics, member: int, smoothing: jax.Array | None, damping: float
) -> tuple[Curvature, jax.Array]:
    """Returns one matrix's curvature in smoothed terms, and whether it could be factored.

    Every device does all of this, which is quicker than sending the result round.
    """
    strips, drift, _, tokens = jax.tree.map(lambda stack: stack[member], seen)
    hessian = statistics.hessian(strips) / tokens
    drift = None if drift is None else drift / tokens
    diagonal = jnp.concat([strip.diagonal() for strip in strips]) / tokens
    if smoothing is not None:
        hessian, diagonal = hessian / smoothing / smoothing[:, None], diagonal / smoothing**2
        if drift is not None:
            drift /= smoothing * (smoothing[:, None] if len(drift) == len(hessian) else 1)
    added = damping * diagonal.mean()
    diagonal += added
    damped = jnp.where(jnp.eye(len(hessian), dtype=bool), diagonal, hessian)
    if recipe.method == "rtn":
        curvature = Curvature(None, damped, None, diagonal, added, jnp.arange(len(hessian)))
        return sharding.whole((curvature, jnp.array(True)))
    order = jnp.argsort(-diagonal) if recipe.act_order else jnp.arange(len(hessian))
    # Factoring the matrix back to front gives R Rᵀ, where Cholesky's own order gives Rᵀ R.
    lower = linalg.cholesky(damped[order[::-1]][:, order[::-1]])
    curvature = sharding.whole(Curvature(lower[::-1, ::-1].T, None, None, diagonal, added, order))
    return curvature._replace(drift=drift), sharding.whole(jnp.isfinite(lower).all())


@jax.jit(static_argnums=0)
def common_scale(
    recipe: Recipe,
    weights: list[jax.Array],
    smoothing: jax.Array | None,
    curvature: Curvature | None,
) -> jax.Array:
    """Returns one scale for all of several matrices."""
    rows = jnp.concat(weights).astype(jnp.float32) * (1 if smoothing is None else smoothing)
    importance = curvature.diagonal if curvature is not None and recipe.search else None
    return recipe.format.expand(recipe.format.fit(rows, weights[0].dtype, importance))[0][..., None]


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
    target = sharding.split(weight).astype(jnp.float32) * (1 if smoothing is None else smoothing)
    if curvature is not None and (drift := curvature.drift) is not None:
        pull = _dot(target, drift) if len(drift) == inputs else drift
        shift = sharding.by_rows(_divide, (curvature.root, curvature.order), pull)
        target += recipe.correction * shift
    groups = target.reshape(outputs, recipe.groups(inputs), -1)

    def nearest(scale: jax.Array, zero: jax.Array) -> jax.Array:
        return scheme.grid.encode(groups, scale, zero).reshape(weight.shape)

    def fit(importance: jax.Array | None = None) -> list[jax.Array]:
        return [each[..., None] for each in scheme.expand(scheme.fit(target, dtype, importance))]

    scale, zero = plain = fit()
    if given_scale is not None:
        scale = given_scale
    elif curvature is not None and recipe.search:
        scale, zero = fit(curvature.diagonal)
    if curvature is None or curvature.root is None:
        codes = nearest(scale, zero)
    else:
        grids = (jnp.broadcast_to(each[..., 0], groups.shape[:2]) for each in (scale, zero))
        sweep = functools.partial(_sweep, recipe)
        codes = sharding.by_rows(sweep, (curvature.root, curvature.order), target, *grids)
    values = to_values(codes, scale[..., 0], zero[..., 0])

    errors = None, None
    if curvature is not None:
        rounded = to_values(nearest(*plain), plain[0][..., 0], plain[1][..., 0])
        errors = sharding.whole([_error(target - each, curvature) for each in (values, rounded)])
    zeros = None if scheme.symmetric else zero[..., 0].astype(jnp.int8)
    rows = to_words(codes, scheme.grid), scale[..., 0].astype(dtype), zeros, values.astype(dtype)
    words, scale, zeros, values = jax.tree.map(sharding.split, rows)
    return Solution(words, scale, zeros, values, *errors)


def _error(miss: jax.Array, curvature: Curvature) -> jax.Array:
    """The mean square that a change of weights adds to an output."""
    if curvature.root is not None:
        damped = jnp.square(_dot(miss[:, curvature.order], curvature.root.T)).sum()
    else:
        assert curvature.hessian is not None
        damped = (_dot(miss, curvature.hessian) * miss).sum()
    return jnp.maximum(damped - curvature.damping * jnp.square(miss).sum(), 0) / len(miss)


def _divide(factored: tuple[jax.Array, jax.Array], pull: jax.Array) -> jax.Array:
    """W D H⁻¹: the shift that best undoes the error of earlier layers (QEP, arXiv 2504.09629)."""
    root, order = factored
    shift = pull[:, order]
    for transposed in (False, True):
        shift = linalg.divide(shift, root, transposed)
    return shift[:, jnp.argsort(order)]


def _sweep(
    recipe: Recipe,
    factored: tuple[jax.Array, jax.Array],
    weight: jax.Array,
    scale: jax.Array,
    zero: jax.Array,
) -> jax.Array:
    """Returns GPTQ's codes. Scales are fixed beforehand, so the order leaves no trace in a file."""
    (root, order), (outputs, inputs) = factored, weight.shape
    size = min(_BLOCK, inputs)
    spare = -inputs % size
    group = order // (inputs // scale.shape[1])

    def blocks(columns: jax.Array, mode: str = "constant") -> jax.Array:
        padding = [(0, spare)] + [(0, 0)] * (columns.ndim - 1)
        return jnp.pad(columns, padding, mode).reshape(-1, size, *columns.shape[1:])

    def step(errors: jax.Array, block: tuple[Any, ...]) -> tuple[jax.Array, jax.Array]:
        start, rows, pivots, weight, group = block
        feedback, scale, zero = rows / pivots[:, None], scales[group], zeros[group]
        within = jax.lax.dynamic_slice_in_dim(feedback, start, size, 1)
        codes = gptq_block(
            *(weight, _dot(feedback, errors), within, scale, zero),
            grid=recipe.format.grid,
            implementation=recipe.implementation,
        )
        error = weight - (codes - zero) * scale
        return jax.lax.dynamic_update_slice_in_dim(errors, error, start, 0), codes

    scales, zeros = scale.T, zero.T
    sliced = (
        jnp.arange(0, inputs, size),
        blocks(jnp.pad(root, [(0, 0), (0, spare)])),
        blocks(root.diagonal(), "edge"),
        blocks(weight.T[order]),
        blocks(group),
    )
    _, codes = jax.lax.scan(step, jnp.zeros((inputs + spare, outputs), jnp.float32), sliced)
    return codes.reshape(-1, outputs)[jnp.argsort(order)].T
