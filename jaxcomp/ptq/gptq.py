"""Rounds one matrix: to the nearest codes, or by GPTQ (Frantar et al., arXiv 2210.17323).

With the damped Hessian written as R Rᵀ for an upper triangular R, column j makes up for the errors
of earlier columns i in proportion to R[i, j] / R[j, j]. This gives GPTQ's codes without an inverse.
"""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxcomp.numerics.formats import Format
from jaxcomp.numerics.scales import Scales
from jaxcomp.ptq import compiling, linalg, sharding, statistics
from jaxcomp.ptq.correction import Shift
from jaxcomp.ptq.recipe import Recipe
from jaxcomp.ptq.statistics import Moments
from pallas_kernels.gptq_block import gptq_block
from pallas_kernels.packed_matmul.reference import to_values, to_words

_BLOCK = 64
# The sweep goes in spans of at least this many columns, each of which skips the errors to come.
_SPAN, _MOST_SPANS = 1024, 4
# Plain rounding's error is estimated from evenly spaced rows, at least this many.
_SAMPLED_ROWS = 128
_dot = functools.partial(jnp.dot, precision="highest")


class Hessian(NamedTuple):
    """The damped Hessian of smoothed inputs, as a mean over tokens.

    Attributes:
      matrix: [inputs, inputs]. For GPTQ it is the Cholesky factor Rᵀ, with its rows and columns
        in `order`. For rounding to nearest it is the Hessian itself.
      diagonal: that of the damped Hessian.
      damping: what was added to it.
      order: the columns in the order that GPTQ rounds them, or None for rounding to nearest.
    """

    matrix: jax.Array
    diagonal: jax.Array
    damping: jax.Array
    order: jax.Array | None


class Rounded(NamedTuple):
    """A rounded [outputs, inputs] matrix or a stack, with the fields of a `QuantizedArray`."""

    words: jax.Array
    scales: Scales


class Outcome(NamedTuple):
    """What the host reads of a solve.

    Attributes:
      is_finite: false if the weights or the statistics were not.
      errors: given a Hessian, [weights, 2] mean squares: the error that this rounding adds to an
        output, and the one that plain rounding would.
      peaks: [weights], the greatest size in each.
    """

    is_finite: jax.Array
    errors: jax.Array | None
    peaks: jax.Array


@compiling.jit(static_argnums=0)
def factor(
    recipe: Recipe, moments: Moments, smoothing: jax.Array | None, damping: ArrayLike
) -> tuple[Hessian, jax.Array]:
    """Returns the Hessian of a stack of one matrix, and whether it could be factored.

    Every device does all of this, which is quicker than sending the result round.
    """
    strips, _, tokens = jax.tree.map(lambda stack: stack[0], moments)
    hessian = statistics.hessian(strips) / tokens
    diagonal = statistics.diagonal(strips) / tokens
    if smoothing is not None:
        hessian, diagonal = hessian / smoothing / smoothing[:, None], diagonal / smoothing**2
    added = damping * diagonal.mean()
    diagonal += added
    damped = jnp.where(jnp.eye(len(hessian), dtype=bool), diagonal, hessian)
    if recipe.method == "rtn":
        return sharding.replicate((Hessian(damped, diagonal, added, None), jnp.array(True)))
    order = jnp.argsort(-diagonal) if recipe.act_order else jnp.arange(len(hessian))
    # Factoring the matrix back to front gives R Rᵀ, where Cholesky's own order gives Rᵀ R.
    lower = linalg.cholesky(damped[order[::-1]][:, order[::-1]])
    factored = jnp.isfinite(lower.diagonal()).all()
    return sharding.replicate((Hessian(lower[::-1, ::-1].T, diagonal, added, order), factored))


@compiling.jit(static_argnums=(0, 1))
def solve(
    recipe: Recipe,
    format_: Format,
    weights: list[jax.Array],
    smoothing: jax.Array | None,
    hessian: Hessian | None,
    shift: Shift | None,
) -> tuple[list[Rounded], Outcome]:
    """Rounds [outputs, inputs] weights of one dtype that read one tensor, joined by their rows.

    They share a scale if the format has one for the tensor.
    """
    dtype, bounds = weights[0].dtype, [0, *itertools.accumulate(map(len, weights))]
    target = sharding.shard(jnp.concat(weights)).astype(jnp.float32)
    if shift is not None:
        target = shift.applied(target, recipe.correction)
    target *= 1 if smoothing is None else smoothing

    importance = hessian.diagonal if hessian is not None and recipe.search else None
    scales = format_.fit(target, dtype, importance)
    scale, zero = format_.expand(scales)
    if hessian is None or hessian.order is None:
        codes, damped = _nearest(format_, target, scale, zero), None
    else:
        grids = (jnp.broadcast_to(each, (len(target), each.shape[1])) for each in (scale, zero))
        sweep = functools.partial(_sweep, recipe, format_)
        codes, damped = sharding.by_rows(sweep, hessian, target, *grids)

    words, spans = to_words(codes, format_.grid), [*itertools.pairwise(bounds)]
    rounded = [_rows(Rounded(words, scales), start, stop) for start, stop in spans]
    miss = target - to_values(codes, scale, zero)
    missed = jnp.square(miss).sum(1)
    peaks = jnp.array([abs(weight).max() for weight in weights], jnp.float32)
    if hessian is None:
        return rounded, sharding.replicate(Outcome(jnp.isfinite(missed.sum()), None, peaks))
    error = (_damped_error(miss, hessian) if damped is None else damped) - hessian.damping * missed
    means = jnp.array([error[start:stop].mean() for start, stop in spans])
    errors = jnp.stack([means, _rtn_errors(format_, target, dtype, hessian, spans)], axis=1)
    outcome = Outcome(jnp.isfinite(errors).all(), jnp.maximum(errors, 0), peaks)
    return rounded, sharding.replicate(outcome)


def _rows(rounded: Rounded, start: int, stop: int) -> Rounded:
    """A scale for the whole tensor has one row, which serves all."""
    return jax.tree.map(lambda x: sharding.shard(x[start:stop] if len(x) > 1 else x), rounded)


def nearest_values(format_: Format, weight: jax.Array, scales: Scales) -> jax.Array:
    """The float32 values nearest to an [outputs, inputs] weight, under these scales."""
    scale, zero = format_.expand(scales)
    return to_values(_nearest(format_, weight, scale, zero), scale, zero)


def _nearest(format_: Format, weight: jax.Array, scale: jax.Array, zero: jax.Array) -> jax.Array:
    groups = weight.reshape(len(weight), scale.shape[1], -1)
    return format_.grid.encode(groups, scale[..., None], zero[..., None]).reshape(weight.shape)


def _damped_error(miss: jax.Array, hessian: Hessian) -> jax.Array:
    """The mean square that a change of weights adds to each output, by the damped Hessian."""
    if hessian.order is None:
        return (_dot(miss, hessian.matrix) * miss).sum(1)
    return jnp.square(_dot(miss[:, hessian.order], hessian.matrix.T)).sum(1)


def _rtn_errors(
    format_: Format,
    weight: jax.Array,
    dtype: jnp.dtype,
    hessian: Hessian,
    spans: list[tuple[int, int]],
) -> jax.Array:
    """The mean square that plain rounding adds to an output, for each span of rows.

    It is measured on evenly spaced rows, and scaled up by the squares of all rows' scales.
    """
    sizes = [stop - start for start, stop in spans]
    stride = next(
        k
        for k in (8, 4, 2, 1)
        if k == 1 or all(n % k == 0 and n >= k * _SAMPLED_ROWS for n in sizes)
    )
    scale, zero = format_.expand(format_.fit(weight, dtype))
    sample, steps, zero = (each[::stride] for each in (weight, scale, zero))
    miss = sample - to_values(_nearest(format_, sample, steps, zero), steps, zero)
    error = _damped_error(miss, hessian) - hessian.damping * jnp.square(miss).sum(1)
    means = jnp.array([error[start // stride : stop // stride].mean() for start, stop in spans])
    if stride == 1 or len(scale) == 1:
        return means
    squares = jnp.square(scale / abs(scale).max()).sum(1) + jnp.finfo(jnp.float32).eps
    return means * jnp.array([squares[a:b].mean() / squares[a:b:stride].mean() for a, b in spans])


def _sweep(
    recipe: Recipe,
    format_: Format,
    hessian: Hessian,
    weight: jax.Array,
    scale: jax.Array,
    zero: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Returns GPTQ's codes, and each row's `_damped_error`.

    Scales are fixed beforehand, so the order leaves no trace in a file.
    """
    (lower, _, _, order), (outputs, inputs) = hessian, weight.shape
    assert order is not None
    size = min(_BLOCK, inputs)
    spare = -inputs % size

    def blocks(columns: jax.Array, mode: str = "constant") -> jax.Array:
        padding = [(0, spare)] + [(0, 0)] * (columns.ndim - 1)
        return jnp.pad(columns, padding, mode).reshape(-1, size, *columns.shape[1:])

    rows, pivots = blocks(jnp.pad(lower, [(0, 0), (0, spare)])), blocks(lower.diagonal(), "edge")
    columns, groups = blocks(weight.T[order]), blocks(order // (inputs // scale.shape[1]))
    scales, zeros = scale.T, zero.T

    def step(errors: jax.Array, block: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        pivot, weight, start = pivots[block][:, None], columns[block], block * size
        scale, zero = scales[groups[block]], zeros[groups[block]]
        feedback = jax.lax.dynamic_slice(rows, (block, 0, 0), (1, size, len(errors)))[0] / pivot
        carried, within = (
            _dot(feedback, errors),
            jax.lax.dynamic_slice_in_dim(feedback, start, size, 1),
        )
        codes = gptq_block(
            weight,
            carried,
            within,
            scale,
            zero,
            grid=format_.grid,
            implementation=recipe.implementation,
        )
        error = weight - (codes - zero) * scale
        cost = jnp.square(pivot * (carried + _dot(within, error))).sum(0)
        return jax.lax.dynamic_update_slice_in_dim(errors, error, start, 0), (codes, cost)

    spans = min(max(inputs // _SPAN, 1), _MOST_SPANS)
    errors, parts = jnp.zeros((0, outputs), jnp.float32), []
    for first, last in itertools.pairwise(len(rows) * i // spans for i in range(spans + 1)):
        errors = jnp.pad(errors, [(0, (last - first) * size), (0, 0)])
        errors, part = jax.lax.scan(step, errors, jnp.arange(first, last, dtype=jnp.int32))
        parts.append(part)
    codes, costs = (jnp.concat(each) for each in zip(*parts, strict=True))
    return codes.reshape(-1, outputs)[jnp.argsort(order)].T, costs.sum(0)
