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
_GAIN = 0.02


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


def _brake(leaf: jax.Array) -> jax.Array:
    """The factor on the gradient of a plain step, which slows down if it becomes small."""
    return jnp.where(leaf < 0, -1, 1) * jnp.minimum(read(leaf) / _SMALL, 1)


def _backward(leaf: jax.Array, cotangent: jax.Array) -> tuple[jax.Array]:
    # The slope along the step's logarithm vanishes with the step. Its fifth root lets SGD grow a
    # tiny step, and does not let it throw a sensitive one.
    for_root = -_GAIN * jnp.sign(cotangent) * jnp.abs(cotangent * read(leaf)) ** 0.2
    return (jnp.where(is_root(leaf), for_root, _brake(leaf) * cotangent).astype(leaf.dtype),)


read.defvjp(lambda leaf: (read(leaf), leaf), _backward)


def slope(leaf: jax.Array, gradient: jax.Array) -> jax.Array:
    """Returns the loss's gradient for the step, given the leaf's."""
    for_root = (gradient / -_GAIN) ** 5 / read(leaf)
    return jnp.where(is_root(leaf), for_root, gradient / _brake(leaf))
