"""Trains the quantizers' scalars. Those that must stay positive move by factors."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxcomp.graph.quant_tree import Quantizers
from jaxcomp.numerics import bits_leaf, learned, learned_format, learned_root
from jaxcomp.numerics.learned_step import Codes
from jaxcomp.qat.stacks import Stacks

_RATE = 1e-2
_MOST_HASTE = 40  # times the rate
_FOR_FORMATS = 0.05  # The same. Their scales start out fitted, and each serves few weights.
_TINY = 1e-37


class _Elementwise(optax.GradientTransformationExtraArgs):
    """An optimizer that gives the same steps on stacked scalars. A user's may tell layers apart."""


def default_optimizer(steps: int) -> optax.GradientTransformation:
    """Adam on a cosine, under which an input's small range that is pushed outwards hurries.

    Such a range then grows by about the rate in each step, as the layer that feeds it can.
    """
    adam = optax.scale_by_adam()

    def update(pulls: Any, state: Any, logs: Any) -> tuple[Any, Any]:
        directions: Any
        directions, state = adam.update(pulls, state)
        for layer, roles in logs.items():
            if learned_format.has_format(roles.get("w", {})):
                slow = jax.tree.map(lambda way: _FOR_FORMATS * way, directions[layer]["w"])
                directions[layer]["w"] = slow
            if own := roles.get("x"):
                key, top = "range", 1
                if not learned.learns_bits(own):
                    key, top = Codes.of(own).key, Codes.of(own).ends[1]
                way, slope, mean = (t[layer]["x"][key] for t in (directions, pulls, state.mu))
                haste = jnp.clip(jnp.exp(-own[key]) / top, 1, _MOST_HASTE)
                steady = (way < -0.5) & (slope < mean / 2)
                directions[layer]["x"][key] = jnp.where(steady, haste * way, way)
        return directions, state

    chain = optax.chain(
        optax.GradientTransformation(adam.init, update),
        optax.scale_by_learning_rate(optax.cosine_decay_schedule(_RATE, steps)),
    )
    return _Elementwise(*chain)


def _by_form(for_bits: Any, for_step: Any, *trees: Quantizers) -> Quantizers:
    def one(path: Any, *leaves: jax.Array) -> jax.Array:
        if path[-1].key == "bits":
            return for_bits(*leaves)
        return for_step(*leaves) if path[-1].key.startswith("step") else leaves[-1]

    return jax.tree.map_with_path(one, *trees)


def values(stored: Quantizers) -> Quantizers:
    """Returns the bits, steps and other scalars that the parameters' leaves hold."""
    return _by_form(bits_leaf.read, learned_root.read, stored)


def slopes(stored: Quantizers, gradients: Quantizers) -> Quantizers:
    """Returns the gradients for `values(stored)`, given those for the leaves."""
    return _by_form(bits_leaf.slope, learned_root.slope, stored, gradients)


def updates(stored: Quantizers, new: Quantizers, midway: jax.Array) -> Quantizers:
    """Returns what to add to the leaves, so that they hold `new` and whether pruning is midway."""
    leaves = _by_form(
        lambda _, bits: bits_leaf.leaf_for(bits, midway),
        lambda leaf, step: learned_root.leaf_for(step, like=leaf),
        stored,
        new,
    )
    return jax.tree.map(jnp.subtract, leaves, stored)


def _by_kind(for_free: Any, for_positive: Any, *trees: Quantizers) -> Quantizers:
    def one(path: Any, *leaves: jax.Array) -> jax.Array:
        return (for_free if path[-1].key in ("bits", "offset") else for_positive)(*leaves)

    return jax.tree.map_with_path(one, *trees)


def _free(quantizers: Quantizers) -> Quantizers:
    """The scalars as their optimizer sees them, with the positive ones as logarithms."""
    return _by_kind(jnp.copy, lambda x: jnp.log(jnp.maximum(jnp.abs(x), _TINY)), quantizers)


def init(optimizer: optax.GradientTransformation, quantizers: Quantizers) -> optax.OptState:
    return optimizer.init(_free(quantizers))


def _map_moments(function: Any, state: optax.OptState) -> optax.OptState:
    def is_moment(node: Any) -> bool:
        return isinstance(node, dict)

    return jax.tree.map(lambda x: function(x) if is_moment(x) else x, state, is_leaf=is_moment)


def descend(
    optimizer: optax.GradientTransformationExtraArgs,
    stacks: Stacks,
    state: optax.OptState,
    quantizers: Quantizers,
    gradients: Quantizers,
    extra: Mapping[str, Any],
) -> tuple[optax.OptState, Quantizers]:
    """Returns the optimizer's state and the scalars after one step. The scalars are stacked."""
    # A guard against bad gradients that is inside the weights' optimizer does not cover these.
    pulls = jax.tree.map(lambda g: jnp.where(jnp.isfinite(g), g, 0), gradients)
    pulls = _by_kind(lambda g, _: g, jnp.multiply, pulls, quantizers)
    logs = _free(quantizers)
    if isinstance(optimizer, _Elementwise):
        steps, state = optimizer.update(pulls, _map_moments(stacks.stack, state), logs)
        state = _map_moments(stacks.unstack, state)
    else:
        steps, state = optimizer.update(stacks.unstack(pulls), state, stacks.unstack(logs), **extra)
        steps = stacks.stack(steps)
    return state, _by_kind(jnp.add, lambda x, s: x * jnp.exp(jnp.clip(s, -1, 1)), quantizers, steps)
