"""The definitions of the two learned grids, and of their straight-through gradients.

The symmetric one, with step d, range q_m and exponent t (1 when linear):

    C = sign(x) * min(|x|, q_m) ** t        codes = round(C * (1 / d))        Q = d * codes

LSQ's, with step d, offset z (0 when there is none) and a fixed lowest and highest code:

    codes = round(clip((x - z) * (1 / d), low, high))        Q = d * codes + z

Given a `Grid` in place of those two, `round` goes to its nearest value.

Ties round to even. A grid multiplies by a reciprocal, because compilers and accelerators do not
all divide alike, and a value on a tie must get the same code everywhere. All maths is in float32.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels import fusion, sharding
from pallas_kernels.grids import Grid

Round = Callable[[jax.Array], jax.Array]
Gradients = tuple[jax.Array, jax.Array, jax.Array, jax.Array | None]
LsqGradients = tuple[jax.Array, jax.Array, jax.Array | None]
Ends = tuple[int, int] | Grid  # The lowest and the highest of integer codes, or any others.


def _log_magnitude(clipped: jax.Array) -> jax.Array:
    return jnp.log(jnp.where(clipped == 0, 1.0, jnp.abs(clipped)))


def compand(x: jax.Array, q_m: jax.Array, t: jax.Array | None) -> jax.Array:
    """Returns C, the value before rounding."""
    clipped = jnp.minimum(jnp.maximum(x.astype(jnp.float32), -q_m), q_m)
    if t is None:
        return clipped
    # exp and log are much cheaper than pow.
    return jnp.sign(clipped) * jnp.exp(t * _log_magnitude(clipped))


def codes(
    x: jax.Array,
    inverse_d: jax.Array,
    q_m: jax.Array,
    t: jax.Array | None,
    round_: Round = jnp.rint,
) -> jax.Array:
    """Returns the integer codes of `x`, as floats."""
    return round_(compand(x, q_m, t) * inverse_d)


def gradient_terms(
    x: jax.Array,
    cotangent: jax.Array,
    inverse_d: jax.Array,
    q_m: jax.Array,
    t: jax.Array | None,
    round_: Round = jnp.rint,
) -> Gradients:
    """Returns each element's share of the gradients for x, d, q_m and t."""
    x, cotangent = x.astype(jnp.float32), cotangent.astype(jnp.float32)
    companded = compand(x, q_m, t)
    scaled = companded * inverse_d
    inside = jnp.abs(x) <= q_m
    for_x = jnp.where(inside, cotangent, 0.0)
    # These terms are zero at x = 0 in any case. Ending in a select stops XLA on CPU from computing
    # their other factor in the forward pass and keeping it, which takes half as much memory again.
    for_d = jnp.where(x == 0, 0.0, cotangent * (round_(scaled) - scaled))
    for_q_m = jnp.where(inside, 0.0, jnp.where(x < 0, -cotangent, cotangent))
    if t is None:
        return for_x, for_d, for_q_m, None
    slope = t * jnp.exp((t - 1) * jnp.log(q_m))
    for_t = jnp.where(x == 0, 0.0, cotangent * companded * _log_magnitude(compand(x, q_m, None)))
    return for_x, for_d, for_q_m * slope, for_t


def forward(x: jax.Array, d: jax.Array, q_m: jax.Array, t: jax.Array | None) -> jax.Array:
    """Returns Q in the dtype of `x`. The scalars share one shape, which broadcasts to `x`."""
    if t is None or not _lies_flat(x, d):
        return _forward(x, d, q_m, t)
    scalars = (each.reshape(-1, 1) for each in (d, q_m, t))
    return _flat_forward(x.reshape(d.size, -1), *scalars).reshape(x.shape)


def _forward(x: jax.Array, d: jax.Array, q_m: jax.Array, t: jax.Array | None) -> jax.Array:
    return (codes(x, 1 / d, q_m, t) * d).astype(x.dtype)


_flat_forward = fusion.apart(_forward)


def backward(
    x: jax.Array, cotangent: jax.Array, d: jax.Array, q_m: jax.Array, t: jax.Array | None
) -> Gradients:
    """Returns the gradients for x, d, q_m and t."""
    if t is not None and _lies_flat(x, d):
        halves = (each.reshape(d.size, 2, -1) for each in (x, cotangent))
        for_d, for_q_m, for_t = _flat_sums(*halves, d, q_m, t)
        return jnp.where(jnp.abs(x.astype(jnp.float32)) <= q_m, cotangent, 0), for_d, for_q_m, for_t
    if t is not None:
        # No term depends on x where the cotangent is zero. Saying so stops XLA from keeping the
        # forward pass's logarithms and powers, which would double the memory for activations.
        x = jnp.where(cotangent == 0, 0, x)
    return _totals(x, d, *gradient_terms(x, cotangent, 1 / d, q_m, t))


def _lies_flat(x: jax.Array, d: jax.Array) -> bool:
    """Whether `x` is whole on a CPU, and each scalar serves an even run of it.

    All such tensors of one size can share their compiled kernels.
    """
    is_fixed = not jax.export.is_symbolic_dim(x.size)
    has_runs = is_fixed and x.size and (d.size == 1 or d.shape == (*x.shape[:-1], 1))
    return bool(has_runs) and x.size // d.size % 2 == 0 and sharding.is_on_one_cpu(x)


@fusion.apart
def _flat_sums(x: jax.Array, cotangent: jax.Array, *scalars: jax.Array) -> list[jax.Array]:
    """The scalars' gradients, from [scalars, 2, rest] arrays.

    A CPU's kernels have one result each, unless they reduce. So one kernel adds the halves of all
    three terms, where five would write them, their logarithms and their powers in full.
    """
    d, q_m, t = (each.reshape(-1, 1, 1) for each in scalars)
    _, *terms = gradient_terms(jnp.where(cotangent == 0, 0, x), cotangent, 1 / d, q_m, t)
    added = jax.lax.reduce(terms, [jnp.float32(0)] * 3, lambda a, b: [*map(jnp.add, a, b)], [1])
    return [term.sum(1).reshape(scalars[0].shape) for term in added]


def _totals(x: jax.Array, d: jax.Array, for_x: jax.Array, *terms: jax.Array | None) -> Any:
    padded = (1,) * (x.ndim - d.ndim) + d.shape
    axes = tuple(axis for axis, size in enumerate(padded) if size == 1)
    return for_x.astype(x.dtype), *jax.tree.map(lambda term: term.sum(axes).reshape(d.shape), terms)


def _in_steps(x: jax.Array, inverse_d: jax.Array, z: jax.Array | None) -> jax.Array:
    x = x.astype(jnp.float32)
    return (x if z is None else x - z) * inverse_d


def _limits(ends: Ends) -> tuple[float, float]:
    return (ends.low, ends.high) if isinstance(ends, Grid) else (float(ends[0]), float(ends[1]))


def lsq_codes(
    x: jax.Array, inverse_d: jax.Array, z: jax.Array | None, ends: Ends, round_: Round = jnp.rint
) -> jax.Array:
    """Returns the codes of `x`, as floats."""
    v, (low, high) = _in_steps(x, inverse_d, z), _limits(ends)
    # Selects, because Triton's minimum and maximum drop a NaN.
    if isinstance(ends, Grid):
        return jnp.where(v == v, ends.nearest(v, round_), v)
    return round_(jnp.where(v < low, low, jnp.where(v > high, high, v)))


def lsq_values(codes: jax.Array, d: jax.Array, z: jax.Array | None) -> jax.Array:
    return codes * d if z is None else codes * d + z


def lsq_gradient_terms(
    x: jax.Array,
    cotangent: jax.Array,
    inverse_d: jax.Array,
    z: jax.Array | None,
    ends: Ends,
    round_: Round = jnp.rint,
) -> LsqGradients:
    """Returns each element's share of the gradients for x, d and z."""
    v, cotangent = _in_steps(x, inverse_d, z), cotangent.astype(jnp.float32)
    low, high = _limits(ends)
    inside, rounded = (v > low) & (v < high), lsq_codes(x, inverse_d, z, ends, round_)
    for_d = jnp.where(inside, cotangent * (rounded - v), cotangent * rounded)
    for_z = None if z is None else jnp.where(inside, 0.0, cotangent)
    return jnp.where(inside, cotangent, 0.0), for_d, for_z


def lsq_forward(x: jax.Array, d: jax.Array, z: jax.Array | None, *, ends: Ends) -> jax.Array:
    """Returns Q in the dtype of `x`."""
    return lsq_values(lsq_codes(x, 1 / d, z, ends), d, z).astype(x.dtype)


def lsq_backward(
    x: jax.Array, cotangent: jax.Array, d: jax.Array, z: jax.Array | None, *, ends: Ends
) -> LsqGradients:
    """Returns the gradients for x, d and z."""
    return _totals(x, d, *lsq_gradient_terms(x, cotangent, 1 / d, z, ends))


def passes(ends: Ends | None) -> tuple[Callable[..., Any], Callable[..., Any], dict[str, Any]]:
    """Returns the forward pass, the backward one and their options. None is the symmetric grid."""
    return (lsq_forward, lsq_backward, {"ends": ends}) if ends else (forward, backward, {})
