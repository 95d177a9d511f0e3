"""Stochastic rounding of 16-bit weights, as the last transform of any optimizer."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxcomp.graph.paths import PyTree
from pallas_kernels import noise

STATE_VERSION = 1


class StochasticRoundingState(NamedTuple):
    """The key is kept as plain integers, which every checkpoint format can hold."""

    rounding_version: jax.Array
    rounding_key: jax.Array


def stochastic_rounding(key: jax.Array | None = None) -> optax.GradientTransformationExtraArgs:
    """Makes each bfloat16 or float16 weight round up or down at random, without bias.

    Rounding to nearest drops any update below half a weight's last digit, which in bfloat16 is up
    to 0.4% of it. This goes last in a chain, after the learning rate. It changes each update to one
    that `optax.apply_updates` can add without loss. Wider weights are left alone.

    >>> tx = optax.chain(optax.adamw(1e-4), jaxcomp.stochastic_rounding())

    Args:
      key: a JAX key for the rounding, by default `jax.random.key(0)`. Replicas need the same one.

    Returns:
      A transform whose `update` needs `params`.
    """

    def init(params: PyTree) -> StochasticRoundingState:
        seed = jax.random.key(0) if key is None else key
        return StochasticRoundingState(
            jnp.int32(STATE_VERSION), jax.random.bits(seed, (2,), jnp.uint32)
        )

    def update(
        updates: PyTree, state: StochasticRoundingState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, StochasticRoundingState]:
        if params is None:
            raise ValueError("Rounding needs the parameters: tx.update(grads, state, params).")
        leaves, structure = jax.tree.flatten(updates)
        current = jax.random.wrap_key_data(state.rounding_key, impl="threefry2x32")
        following, *seeds = jax.random.bits(current, (len(leaves) + 1, 2), jnp.uint32)
        each = zip(leaves, jax.tree.leaves(params), seeds, strict=True)
        rounded = jax.tree.unflatten(structure, [_round(*leaf) for leaf in each])
        return rounded, state._replace(rounding_key=following)

    return optax.GradientTransformationExtraArgs(init, update)


def is_narrow(weight: Any) -> bool:
    return jnp.result_type(weight) in (jnp.bfloat16, jnp.float16)


def _round(update: jax.Array, weight: jax.Array, seed: jax.Array) -> jax.Array:
    if not is_narrow(weight):
        return update
    old = weight.astype(jnp.float32)
    spare = np.uint32(2 ** (23 - jnp.finfo(weight.dtype).nmant) - 1)
    pattern = jax.lax.bitcast_convert_type(old + update.astype(jnp.float32), jnp.uint32)
    pattern += noise.bits(noise.positions(weight.shape), seed[0], seed[1]) & spare
    new = jax.lax.bitcast_convert_type(pattern & ~spare, jnp.float32)
    # Numbers within a factor of two have an exact difference. Past that, the update is so large
    # that its own rounding does not matter. Noise could carry a NaN's bits round to zero.
    return jnp.where(jnp.isfinite(update), new - old, update).astype(weight.dtype)
