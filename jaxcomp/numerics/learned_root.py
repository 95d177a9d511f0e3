"""How LSQ's step is held among the parameters, so that no optimizer swamps a small one.

Adam moves a leaf by about its rate, which may be many times the step. So a step that starts small
is held as minus its 20th root, and moves by factors. Any other leaf is the step, up to its sign.
"""

import jax
import jax.numpy as jnp

_SMALL = 0.05
_ROOT, _START = 20, -1 / 3
_LEAST = 1e-9  # Its root lies past `_START`.
_FLOOR = 1e-12


def is_root(leaf: jax.Array) -> jax.Array:
    return leaf < _START


def leaf_for(step: jax.Array, like: jax.Array | None = None) -> jax.Array:
    """Returns the leaf that holds a step, in the way that `like` does or else as suits its size."""
    rooted = step < _SMALL if like is None else is_root(like)
    return jnp.where(rooted, -(jnp.maximum(step, _LEAST) ** (1 / _ROOT)), step)


@jax.custom_vjp
def read(leaf: jax.Array) -> jax.Array:
    """Returns the step that a leaf holds, as float32."""
    size = power = jnp.abs(leaf).astype(jnp.float32)
    # The barriers fix the order of the products, so that every program gets the same step.
    for _ in range(2):
        power = jax.lax.optimization_barrier(power * power)
    power = jax.lax.optimization_barrier(power * size)
    for _ in range(2):
        power = jax.lax.optimization_barrier(power * power)
    return jnp.maximum(jnp.where(is_root(leaf), power, size), _FLOOR)


def _factor(leaf: jax.Array) -> jax.Array:
    """The leaf's gradient over the step's. It ignores that gradient, so loss scaling cancels.

    A root gets the slope along the step's logarithm, which vanishes with the step, and a little
    more. So SGD can grow a tiny step, and does not throw a sensitive one.
    """
    share = jnp.minimum(read(leaf) / _SMALL, 1)
    for_root = leaf.astype(jnp.float32) / _ROOT * (share / _SMALL + share**0.25)
    return jnp.where(is_root(leaf), for_root, jnp.where(leaf < 0, -share, share))


def _backward(leaf: jax.Array, cotangent: jax.Array) -> tuple[jax.Array]:
    return ((_factor(leaf) * cotangent).astype(leaf.dtype),)


read.defvjp(lambda leaf: (read(leaf), leaf), _backward)


def slope(leaf: jax.Array, gradient: jax.Array) -> jax.Array:
    """Returns the loss's gradient for the step, given the leaf's."""
    return gradient / _factor(leaf)
