"""GETA's own saliency and joint step (Qu et al., arXiv 2502.16638), as its authors released them.

The rules need only angles with the search direction g, and the step's length. So the inner
optimizer's update u stands for -lr * g, whatever that optimizer is.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.graph.pruning.groups import Grouping, family_numbers, spread, sum_by_group
from jaxcomp.graph.quant_tree import Quantizers, in_role
from jaxcomp.numerics import learned, learned_bits
from jaxcomp.qat.fisher import inner
from jaxcomp.qat.slots import Slots
from pallas_kernels.fake_quant import reference

ETA, XI, EPSILON, BACK_OFF = 0.999, 0.9, 1e-8, 0.8

Leaves = Mapping[str, jax.Array]


def _sizes(groups: Grouping, weights: Leaves) -> jax.Array:
    return sum_by_group(groups, {name: jnp.ones_like(weights[name]) for name in groups.zeroed})


def group_scores(groups: Grouping, weights: Leaves, updates: Leaves) -> jax.Array:
    """Returns the mean of five criteria, each normalised over all groups."""
    magnitude = jnp.sqrt(inner(groups, weights, weights))
    slope = -inner(groups, weights, updates)
    lengths = magnitude * jnp.sqrt(inner(groups, updates, updates))
    cosine = jnp.where(lengths > 0, slope / lengths, 0)
    # The last criterion squares the slope, so it is brought to unit size first.
    slope /= jnp.maximum(jnp.abs(slope[:-1]).max(initial=0), 1e-30)
    average = magnitude / jnp.maximum(_sizes(groups, weights), 1)
    criteria = jnp.stack([magnitude, average, 1 + cosine, jnp.abs(slope), slope**2 / 2])
    return (criteria / (jnp.linalg.norm(criteria[:, :-1], axis=1, keepdims=True) + EPSILON)).mean(0)


class JointStep(NamedTuple):
    bits: jax.Array  # per quantizer
    rate: jax.Array  # per group: the share of its quantized value to take away
    handled: jax.Array  # per group: whether its family has a weight quantizer


def joint_step(
    groups: Grouping,
    slots: Slots,
    quantizers: Quantizers,
    bits: jax.Array,
    weights: Leaves,
    updates: Leaves,
    fading: jax.Array,
    steps_left: jax.Array,
) -> JointStep:
    """Picks each fading family's forget rate and step size so that the step still descends."""
    clipped, residual = dict(weights), {name: jnp.zeros_like(weights[name]) for name in weights}
    tops = []
    for layer, role in slots.keys:
        d, q_m, t = learned_bits.grid(quantizers[layer][role])
        tops.append(reference.compand(q_m, q_m, t).max())
        if role == "w" and layer in weights:
            clipped[layer] = reference.compand(weights[layer], q_m, t)
            residual[layer] = reference.codes(weights[layer], 1 / d, q_m, t) - clipped[layer] / d
    top, family = jnp.stack(tops), family_numbers(groups)

    def total(per_group: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(jnp.where(fading, per_group, 0), family, int(family[-1]) + 1)

    entries = total(_sizes(groups, weights))
    mass = total(sum_by_group(groups, {name: jnp.abs(clipped[name]) for name in groups.zeroed}))
    descent = total(inner(groups, updates, updates))
    along_clipped = -total(inner(groups, clipped, updates))
    along_residual = -total(inner(groups, residual, updates))

    rate = jnp.where(along_clipped >= 0, 1 / steps_left, (1 - ETA) * descent / -along_clipped)
    rate = jnp.where((mass > EPSILON * entries) & (descent > 0), jnp.minimum(rate, 1), 0)
    bounded = (along_residual < 0) & (rate > 0)
    step = jnp.where(bounded, XI * ETA * descent / (rate * -along_residual), jnp.inf)

    # Rows are families and columns are quantizers. Each layer is bounded by its own range.
    layers = [family.layers for family in groups.families] + [()]
    member = np.array([[r == "w" and n in names for n, r in slots.keys] for names in layers])
    finest = jnp.where(member, top / learned_bits.levels(slots.high), 0).max(axis=1)
    turns = jnp.where(step < finest, jnp.ceil(jnp.log(step / finest) / np.log(BACK_OFF)), 0)
    rate, step = rate * BACK_OFF**turns, step / BACK_OFF**turns

    active = member & (entries > 0)[:, None]
    wanted = jnp.where(active, jnp.log2(top / step[:, None] + 1) + 1, 0).max(axis=0)
    bits = jnp.where(active.any(axis=0), jnp.clip(wanted, slots.low, slots.high), bits)
    return JointStep(bits, jnp.where(fading, rate[family], 0), jnp.any(member, axis=1)[family])


def forget(
    groups: Grouping, quantizers: Quantizers, weights: Leaves, updates: Leaves, rate: jax.Array
) -> dict[str, jax.Array]:
    """Returns the updates less `rate` times the quantized weights."""
    result = dict(updates)
    values = {name: weights[name] for name in groups.zeroed}
    values |= learned.quantize_weights(values, in_role(quantizers, "w"), "reference")
    for name, value in values.items():
        share = jnp.minimum(sum(spread(groups, name, value, rate)), 1)
        result[name] = (updates[name] - share * value).astype(updates[name].dtype)
    return result
