"""What calibration learns about the tokens that a layer reads."""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxcomp.graph.products import Product

_STRIP, _MOST_STRIPS = 192, 8


class Statistics(NamedTuple):
    """Sums over tokens, for each matrix of a stack. X is what the quantized model feeds the layer.

    Attributes:
      strips: horizontal strips of the Hessian XᵀX, each from the diagonal rightwards. The rest
        follows by symmetry.
      drift: (X_float - X)ᵀX, or None if the float model is not run.
      peaks: the largest magnitude of each feature.
      tokens: how many are not all zero.
    """

    strips: list[jax.Array]
    drift: jax.Array | None
    peaks: jax.Array
    tokens: jax.Array


def _edges(inputs: int) -> list[tuple[int, int]]:
    count = min(max(inputs // _STRIP, 1), _MOST_STRIPS)
    return list(itertools.pairwise(inputs * i // count for i in range(count + 1)))


@jax.jit(static_argnums=(0, 1))
def empty(shape: tuple[int, int, int], drift: bool) -> Statistics:
    stack, _, n = shape
    zeros = functools.partial(jnp.zeros, dtype=jnp.float32)
    return Statistics(
        [zeros((stack, stop - start, n - start)) for start, stop in _edges(n)],
        zeros((stack, n, n)) if drift else None,
        zeros((stack, n)),
        zeros(stack),
    )


def _summed(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.einsum("sti,stj->sij", a, b, precision="highest", preferred_element_type=jnp.float32)


def add(
    product: Product, total: Statistics, data: list[jax.Array], exact: list[jax.Array] | None
) -> Statistics:
    """Adds a batch: the product's `data` in the quantized model, and in the float one."""
    x = product.tokens(*data)
    strips = [
        strip + _summed(x[..., start:stop], x[..., start:])
        for strip, (start, stop) in zip(total.strips, _edges(x.shape[-1]), strict=True)
    ]
    drift = total.drift
    if drift is not None and exact is not None:
        drift += _summed(product.tokens(*exact) - x, x)
    peaks = jnp.maximum(total.peaks, abs(x).max(1).astype(jnp.float32))
    return Statistics(strips, drift, peaks, total.tokens + x.any(2).sum(1, jnp.float32))


@jax.jit
def hessian(strips: list[jax.Array]) -> jax.Array:
    """Returns the whole of each Hessian."""
    n = strips[0].shape[-1]
    upper = jnp.concat([jnp.pad(s, [(0, 0), (0, 0), (n - s.shape[-1], 0)]) for s in strips], axis=1)
    return jnp.where(jnp.tri(n, dtype=bool), upper.mT, upper)
