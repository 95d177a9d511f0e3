"""How a quantizer's bits are held among the parameters, where only `geta` can change them.

An optimizer updates every leaf, and weight decay needs no gradient. So the leaf is not the bits
but a position on a staircase, with a flat tread for each whole number and a steep riser for the
fractions between. Towards the edges of a tread the gradient pushes back. The treads lie near
zero, where decay is weaker than that push: b bits are at (b - 1.5) / 10.

The loss's own gradient comes through only on a riser and on a ledge of each tread, where `geta`
puts the leaf until pruning ends. A leaf beyond the staircase, from 2 up, is the bits as such.
"""

import jax
import jax.numpy as jnp

_AT_ZERO, _PER_UNIT, _END = 1.5, 10, 1.55
# In bits from the middle of a tread. The ledge is wide enough to be found in bfloat16.
_CALM, _LEDGE, _EDGE = 1 / 16, 5 / 16, 31 / 64


def leaf_for(bits: jax.typing.ArrayLike, midway: jax.typing.ArrayLike = False) -> jax.Array:
    """Returns the leaf that holds `bits`. A whole number can also say that pruning is `midway`."""
    bits = jnp.asarray(bits, jnp.float32)
    whole, fraction = jnp.divmod(bits, 1)
    position = whole + jnp.where(fraction > 0, _EDGE + fraction * (1 - 2 * _EDGE), midway * _LEDGE)
    return (position - _AT_ZERO) / _PER_UNIT


def _position(leaf: jax.Array) -> jax.Array:
    return leaf.astype(jnp.float32) * _PER_UNIT + _AT_ZERO


def _offset(leaf: jax.Array) -> jax.Array:
    return jnp.where(leaf < _END, _position(leaf) - jnp.rint(_position(leaf)), 0)


def is_midway(leaf: jax.Array) -> jax.Array:
    return jnp.abs(_offset(leaf) - _LEDGE) < 1e-5


@jax.custom_vjp
def read(leaf: jax.Array) -> jax.Array:
    """Returns the bits that a leaf holds, as float32."""
    whole, fraction = jnp.divmod(_position(leaf), 1)
    bits = whole + jnp.clip((fraction - _EDGE) / (1 - 2 * _EDGE), 0, 1)
    return jnp.where(leaf < _END, bits, leaf.astype(jnp.float32))


def _push(leaf: jax.Array) -> jax.Array:
    """It rises so steeply that Adam and SGD each find a place on the tread to come to rest."""
    off = _offset(leaf)
    depth = jnp.maximum(jnp.abs(off) - _CALM, 0) / (_EDGE - _CALM)
    return jnp.where(_is_open(leaf), 0, jnp.sign(off) * depth**12)


def _is_open(leaf: jax.Array) -> jax.Array:
    off = _offset(leaf)
    return (jnp.abs(off - _LEDGE) < _CALM) | (jnp.abs(off) >= _EDGE)


def _backward(leaf: jax.Array, cotangent: jax.Array) -> tuple[jax.Array]:
    return ((slope(leaf, cotangent) + _push(leaf)).astype(leaf.dtype),)


read.defvjp(lambda leaf: (read(leaf), leaf), _backward)


def slope(leaf: jax.Array, gradient: jax.Array) -> jax.Array:
    """Returns the loss's gradient for the bits, given the leaf's, or 0 where that has none."""
    return jnp.where(_is_open(leaf), gradient.astype(jnp.float32), 0)
