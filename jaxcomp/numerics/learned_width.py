"""How a bit width is held among the parameters, where only `geta` can change it.

An optimizer updates every leaf, and weight decay needs no gradient. So the leaf is not the width
but a position on a staircase, with a flat tread for each whole width and a steep riser for the
fractions between. Towards the edges of a tread the gradient pushes back. The treads lie near
zero, where decay is weaker than that push: width b is at (b - 1.5) / 10.

The loss's own gradient for the width comes through too faintly to move it, and `slope` reads it.
A leaf beyond the staircase, from 2 up, is the width itself.
"""

import jax
import jax.numpy as jnp

_AT_ZERO, _PER_UNIT, _END = 1.5, 10, 1.55
_MARK, _CALM, _EDGE = 1 / 32, 1 / 16, 31 / 64  # in bits from the middle of a tread
_FAINT = 2.0**-48


def leaf_for(bits: jax.typing.ArrayLike, midway: jax.typing.ArrayLike = False) -> jax.Array:
    """Returns the leaf that holds a width. A whole one can also say that pruning is `midway`."""
    bits = jnp.asarray(bits, jnp.float32)
    whole, fraction = jnp.divmod(bits, 1)
    position = whole + jnp.where(fraction > 0, _EDGE + fraction * (1 - 2 * _EDGE), midway * _MARK)
    return (position - _AT_ZERO) / _PER_UNIT


def _position(leaf: jax.Array) -> jax.Array:
    return leaf.astype(jnp.float32) * _PER_UNIT + _AT_ZERO


def is_midway(leaf: jax.Array) -> jax.Array:
    return (leaf < _END) & (jnp.abs(_position(leaf) % 1 - _MARK) < 1e-5)


@jax.custom_vjp
def read(leaf: jax.Array) -> jax.Array:
    """Returns the width that a leaf holds, as float32."""
    whole, fraction = jnp.divmod(_position(leaf), 1)
    bits = whole + jnp.clip((fraction - _EDGE) / (1 - 2 * _EDGE), 0, 1)
    return jnp.where(leaf < _END, bits, leaf.astype(jnp.float32))


def _push(leaf: jax.Array) -> jax.Array:
    """It rises so steeply that Adam and SGD each find a place on the tread to come to rest."""
    off = _position(leaf) - jnp.rint(_position(leaf))
    depth = jnp.maximum(jnp.abs(off) - _CALM, 0) / (_EDGE - _CALM)
    return jnp.where((leaf < _END) & (depth < 1), jnp.sign(off) * depth**12, 0)


def _backward(leaf: jax.Array, cotangent: jax.Array) -> tuple[jax.Array]:
    return ((_FAINT * cotangent + _push(leaf)).astype(leaf.dtype),)


read.defvjp(lambda leaf: (read(leaf), leaf), _backward)


def slope(leaf: jax.Array, gradient: jax.Array) -> jax.Array:
    """Returns the loss's gradient for the width, given the leaf's, or 0 where a push drowns it."""
    return jnp.where(_push(leaf) == 0, gradient.astype(jnp.float32) / _FAINT, 0)
