"""What calibration learns about the tokens that a layer reads."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxcomp.graph.layers.matmul import Product
from jaxcomp.ptq import sharding

_STRIP, _MOST_STRIPS = 192, 8


class Statistics(NamedTuple):
    """Sums over tokens, for each matrix of a stack. X is what the quantized model feeds the layer.

    Until `combined`, each device has a stack of its own, and they lie one after another.

    Attributes:
      strips: horizontal strips of the Hessian XᵀX, each from the diagonal rightwards. The rest
        follows by symmetry.
      drift: D = (X_float - X)ᵀX, or None if the float model is not run. If it has fewer rows than
        columns it is W D, for the one weight W that reads X.
      peaks: the largest magnitude of each feature.
      tokens: how many are neither padding nor all zero.
    """

    strips: list[jax.Array]
    drift: jax.Array | None
    peaks: jax.Array
    tokens: jax.Array


def edges(inputs: int) -> list[tuple[int, int]]:
    """The rows of each strip."""
    count = min(max(inputs // _STRIP, 1), _MOST_STRIPS)
    return list(itertools.pairwise(inputs * i // count for i in range(count + 1)))


def drift_rows(outputs: int, inputs: int, readers: int) -> int:
    """W D takes two products with W's shape, and D one that is square. This picks the cheaper."""
    return outputs if readers == 1 and 2 * outputs < inputs else inputs


@jax.jit(static_argnums=(0, 1, 2))
def empty(stack: int, n: int, drift_rows: int) -> Statistics:
    def zeros(*shape: int) -> jax.Array:
        return sharding.split(jnp.zeros((sharding.count() * stack, *shape), jnp.float32))

    strips = [zeros(stop - start, n - start) for start, stop in edges(n)]
    return Statistics(strips, zeros(drift_rows, n) if drift_rows else None, zeros(n), zeros())


def _product(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.einsum(subscripts, a, b, precision="highest", preferred_element_type=jnp.float32)


def _shared_out(tokens: jax.Array) -> jax.Array:
    """Turns [stack, tokens, inputs] into a stack for each device, with its share of the tokens."""
    stack, _, n = tokens.shape
    shares = sharding.padded(tokens, 1).reshape(stack, sharding.count(), -1, n).swapaxes(0, 1)
    return sharding.split(shares.reshape(-1, *shares.shape[2:]))


def add(
    product: Product,
    total: Statistics,
    data: list[jax.Array],
    exact: list[jax.Array] | None,
    weights: jax.Array | None,
) -> Statistics:
    """Adds a batch. Each device sums its own tokens, and sends nothing.

    Args:
      product: one of the layers that read the tensor.
      total: the sums so far.
      data: the product's `data` in the quantized model. If some tokens are padding, booleans
        follow as [stack or 1, tokens], which are True for the others.
      exact: the same in the float model, if the drift is gathered.
      weights: the stack of W, if the drift is W D.
    """
    count = len(product.data)

    def real_tokens(operands: list[jax.Array]) -> jax.Array:
        tokens = product.tokens(*operands[:count])
        return _shared_out(jnp.where(data[-1][..., None], tokens, 0) if data[count:] else tokens)

    x = real_tokens(data)
    strips = [
        strip + _product("sti,stj->sij", x[..., start:stop], x[..., start:])
        for strip, (start, stop) in zip(total.strips, edges(x.shape[-1]), strict=True)
    ]
    drift = total.drift
    if drift is not None and exact is not None:
        error = real_tokens(exact) - x
        if weights is not None:
            error = _product(
                "dstn,smn->dstm", error.reshape(-1, len(weights), *x.shape[1:]), weights
            )
            error = error.reshape(*x.shape[:2], -1).astype(x.dtype)
        drift += _product("sti,stj->sij", error, x)
    peaks = jnp.maximum(total.peaks, abs(x).max(1).astype(jnp.float32))
    tokens = total.tokens + x.any(2).sum(1, jnp.float32)
    return jax.tree.map(sharding.split, Statistics(strips, drift, peaks, tokens))


def combined(total: Statistics) -> Statistics:
    """Adds up the devices' sums. This is the only time that they cross between devices."""
    return total if sharding.count() == 1 else _combined(total)


@jax.jit
def _combined(total: Statistics) -> Statistics:
    parts = jax.tree.map(lambda part: part.reshape(sharding.count(), -1, *part.shape[1:]), total)
    # Each device's peaks travel in a slot of their own, so that one sum carries everything.
    slots = parts.peaks[:, None] * jnp.eye(sharding.count())[..., None, None]
    sums = jax.tree.map(lambda part: sharding.whole(part.sum(0)), parts._replace(peaks=slots))
    sums = sums._replace(peaks=sums.peaks.max(0))
    result = sharding.whole(sums)
    if sums.drift is not None and sums.drift.shape[1] < sums.drift.shape[2]:
        return result._replace(drift=sharding.split(sums.drift, 1))
    return result


def hessian(strips: list[jax.Array]) -> jax.Array:
    """Returns the whole of one Hessian."""
    n = strips[0].shape[-1]
    upper = jnp.concat([jnp.pad(strip, [(0, 0), (n - strip.shape[-1], 0)]) for strip in strips])
    return jnp.where(jnp.tri(n, dtype=bool), upper.T, upper)
