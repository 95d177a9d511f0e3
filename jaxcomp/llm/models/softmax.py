"""How attention weighs its keys, and that computation for whole sequences."""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxcomp.numerics.products import precision

# Queries go in a few runs, each of which skips the keys that lie wholly in its future.
_RUN, _MOST_RUNS = 128, 4


class Softmax(NamedTuple):
    """Turns the products of queries and keys into causal weights.

    Attributes:
      scale: what the products are multiplied by.
      window: how many positions a token sees, its own included, or None for all.
      cap: if given, the scores are squashed to within this of zero.
    """

    scale: float
    window: int | None = None
    cap: float | None = None

    def scores(self, products: jax.Array) -> jax.Array:
        return soft_capped(products * self.scale, self.cap)

    def sees(self, distance: jax.Array) -> jax.Array:
        """Whether a query sees the key that lies this far before it."""
        return distance >= 0 if self.window is None else (distance >= 0) & (distance < self.window)


def soft_capped(x: jax.Array, cap: float | None) -> jax.Array:
    return x if cap is None else cap * jnp.tanh(x / cap)


def by_query(sinks: jax.Array, kv_heads: int, length: int) -> jax.Array:
    """Lays a score for each head out as [key-value heads, their heads * positions, 1]."""
    return sinks.astype(jnp.float32).repeat(length).reshape(kv_heads, -1, 1)


def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, softmax: Softmax, sinks: jax.Array | None = None
) -> jax.Array:
    """Maps three [batch, positions, heads, size] to [batch, positions, heads * the values' size].

    `sinks` is, for each head, the score of one more key, whose value is zero.
    """
    length, k, v = q.shape[1], k.swapaxes(1, 2), v.swapaxes(1, 2)
    runs, positions = min(max(length // _RUN, 1), _MOST_RUNS), jnp.arange(length)
    parts = [
        _run(q[:, a:b], k[:, :, :b], v[:, :, :b], positions[a:b], softmax, sinks)
        for a, b in itertools.pairwise(length * i // runs for i in range(runs + 1))
    ]
    return jnp.concat(parts, axis=1)


def _run(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    positions: jax.Array,
    softmax: Softmax,
    sinks: jax.Array | None,
) -> jax.Array:
    """Keys and values have their heads before their positions. Neighbouring heads share them."""
    (batch, length, _, size), (_, kv_heads, keys, _) = q.shape, k.shape
    rows = q.swapaxes(1, 2).reshape(batch, kv_heads, -1, size)
    einsum = functools.partial(
        jnp.einsum, precision=precision(q), preferred_element_type=jnp.float32
    )
    scores = softmax.scores(einsum("bhqd,bhkd->bhqk", rows, k))
    distance = jnp.tile(positions, rows.shape[2] // length)[:, None] - jnp.arange(keys)
    scores += jnp.where(softmax.sees(distance), 0, -jnp.inf)
    # The division is left until there are fewer numbers to divide.
    peak = scores.max(-1, keepdims=True)
    sinks = None if sinks is None else by_query(sinks, kv_heads, length)
    peak = jax.lax.stop_gradient(peak if sinks is None else jnp.maximum(peak, sinks))
    weights = jnp.exp(scores - peak)
    mixed = einsum("bhqk,bhkd->bhqd", weights.astype(q.dtype), v)
    total = weights.sum(-1, keepdims=True)
    mixed /= total if sinks is None else total + jnp.exp(sinks - peak)
    return (
        mixed.astype(q.dtype)
        .reshape(batch, -1, length, v.shape[-1])
        .swapaxes(1, 2)
        .reshape(batch, length, -1)
    )
