"""The default rule: channels and bits go where they cost the least loss for what they save.

The mean square of a directional derivative over batches is the Fisher estimate of how far the loss
rises along that direction. The backward pass already yields the two that matter: towards zeroing a
group, and along a quantizer's rounding error. Both are in units of loss, so they compare across
layers, which magnitudes do not once there is a normalisation between them.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.graph.pruning.groups import Grouping, sum_by_group
from jaxcomp.numerics.learned_bits import levels
from jaxcomp.qat.slots import Slots

Leaves = Mapping[str, jax.Array]


def inner(groups: Grouping, first: Leaves, second: Leaves) -> jax.Array:
    """Returns the inner product of each group's entries."""
    products = {name: first[name].astype(jnp.float32) * second[name] for name in groups.zeroed}
    return sum_by_group(groups, products)


def group_loss(groups: Grouping, weights: Leaves, gradients: Leaves) -> jax.Array:
    """Returns one batch's estimate of the loss from zeroing each group."""
    return jnp.square(inner(groups, weights, gradients))


def group_scores(groups: Grouping, loss: jax.Array, weights: Leaves, saved: Any) -> jax.Array:
    """Returns each group's share of the loss for what it saves. Magnitude breaks ties."""
    copies = jax.lax.optimization_barrier({name: weights[name] for name in groups.zeroed})
    # With two operands, these products share their compiled kernels with `group_loss`.
    magnitude = inner(groups, weights, copies)
    return (loss / _total(loss) + 1e-6 * magnitude / _total(magnitude)) / jnp.maximum(saved, 1e-30)


def bit_scores(slots: Slots, rounding: jax.Array, loss: jax.Array, saved: jax.Array) -> jax.Array:
    """Returns the same for each of `slots.cuts()`, on the scale that the groups' `loss` sets."""
    # The gradient for bits is ln 2 times the slope along the rounding error.
    score = _rounding_steps(slots, rounding) / np.log(2) ** 2 / _total(loss)
    return jnp.minimum(jnp.nan_to_num(score / saved[slots.cuts()[0]]), 1e30)


def _total(per_group: jax.Array) -> jax.Array:
    return jnp.maximum(per_group[:-1].sum(), 1e-20)


def _rounding_steps(slots: Slots, loss: jax.Array) -> jax.Array:
    slot, left = slots.cuts()
    coarse, fine = (levels(left + i, slots.signed[slot]) for i in (0, 1))
    return loss[slot] * (coarse**-2 - fine**-2)


def rounding_loss(slots: Slots, bits: jax.Array, bits_gradient: jax.Array) -> jax.Array:
    """Returns one batch's estimate of s, where rounding to L levels costs s / L² in loss."""
    top = levels(bits, slots.signed)
    return jnp.square(bits_gradient * top * top / (top + 1))


def allocate_bits(
    slots: Slots, loss: jax.Array, macs: jax.Array, mean_bits: float | None, done: jax.Array
) -> jax.Array:
    """Returns whole bits that keep the estimated loss low under a MAC-weighted mean.

    The mean falls from the slots' highest bits to `mean_bits` as `done` goes from 0 to 1. From the
    lowest, bits are bought one at a time, those that save most loss per MAC first.
    """
    price = macs[slots.layer] / macs[slots.layer].sum()
    span = slots.high - slots.low
    final = price @ span / 2 if mean_bits is None else mean_bits - price @ slots.low
    budget = final + (1 - done) * jnp.maximum(price @ span - final, 0)

    slot, _ = slots.cuts()
    if not len(slot):
        return jnp.asarray(slots.low)
    gain = _rounding_steps(slots, loss) / price[slot]
    offers = jnp.asarray(slot)[jnp.argsort(-gain)]

    def buy(left: jax.Array, cost: jax.Array) -> tuple[jax.Array, jax.Array]:
        affordable = cost <= left + 1e-5
        return left - affordable * cost, affordable

    _, bought = jax.lax.scan(buy, budget, price[offers])
    return jnp.asarray(slots.low).at[offers].add(bought.astype(jnp.float32))
