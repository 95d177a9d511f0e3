"""Solves a stack of matrices in one call: experts, or the groups of a convolution.

Each device takes its own matrices, and solves as many of them side by side as suits it.
"""

import dataclasses
import inspect
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.numerics.formats import Format
from jaxcomp.ptq import compiling, correction, experts, fallbacks, gptq, sharding
from jaxcomp.ptq.gptq import Outcome, Rounded
from jaxcomp.ptq.recipe import Recipe
from jaxcomp.ptq.statistics import Totals

# The numbers in the weights and Hessians that are solved side by side. A CPU's stay in its cache.
_AT_ONCE_ON_A_CPU, _AT_ONCE = 2**19, 2**27
_regress, _factor, _solve = map(inspect.unwrap, (correction.regress, gptq.factor, gptq.solve))


class Solved(NamedTuple):
    """The results for stacked weights. `outcome` is on the host, and leads with the stack."""

    rounded: list[Rounded]
    outcome: Outcome
    fallbacks: list[fallbacks.Fallback]


def at_once(platform: str, count: int, outputs: int, inputs: int) -> int:
    """How many of a device's `count` matrices it solves side by side. It divides `count`."""
    most = (_AT_ONCE_ON_A_CPU if platform == "cpu" else _AT_ONCE) // (inputs * (inputs + outputs))
    return max(n for n in range(1, min(max(most, 1), count) + 1) if count % n == 0)


def solve_one(
    recipe: Recipe,
    format_: Format,
    weights: list[jax.Array],
    smoothing: jax.Array | None,
    prepared: fallbacks.Prepared,
) -> Solved:
    """Rounds lone [outputs, inputs] matrices, whose rows the devices share out."""
    hessian, shift, fallback = prepared
    rounded, outcome = gptq.solve(recipe, format_, weights, smoothing, hessian, shift)
    return Solved(rounded, jax.tree.map(lambda x: x[None], jax.device_get(outcome)), [fallback])


def solve(
    recipe: Recipe,
    format_: Format,
    weights: list[jax.Array],
    totals: Totals | None,
    tokens: np.ndarray,
    has_prior: bool,
) -> Solved:
    """Rounds [stack, outputs, inputs] weights that read one tensor, of which each saw `tokens`."""
    inputs = weights[0].shape[-1]
    chosen = [fallbacks.first(recipe, totals, int(n), inputs, has_prior) for n in tokens]
    while True:
        damping = np.array([each.damping for each in chosen], np.float32)
        usable = np.array([each.has_hessian for each in chosen])
        rounded, *results = solve_all(recipe, format_, has_prior, weights, totals, damping, usable)
        outcome, factored = jax.device_get(results)
        if (factored.astype(bool) | ~usable).all():
            return Solved(rounded, outcome, chosen)
        chosen = [each if ok else each.next() for each, ok in zip(chosen, factored, strict=True)]


@compiling.jit(static_argnums=(0, 1, 2))
def solve_all(
    recipe: Recipe,
    format_: Format,
    has_prior: bool,
    weights: list[jax.Array],
    totals: Totals | None,
    damping: jax.Array,
    usable: jax.Array,
) -> tuple[list[Rounded], Outcome, jax.Array]:
    """Also returns whether each Hessian could be factored. One not `usable` is the identity."""
    platform = sharding.platform()

    def on_device(_: jax.Array, stacks: tuple) -> tuple:
        def one(member: tuple) -> tuple[list[Rounded], Outcome, jax.Array]:
            matrices, own, damping, usable = member
            if own is None:
                rounded, outcome = _solve(recipe, format_, matrices, None, None, None)
                return rounded, outcome, jnp.array(True)
            own = jax.tree.map(lambda x: x[None], own)
            own = _or_nothing(experts.with_prior(own) if has_prior else own, usable)
            shift, regressed = None, jnp.array(True)
            if own.drift is not None:
                shift, regressed = _regress(own.moments, own.drift, damping)
            hessian, factored = _factor(recipe, own.moments, None, damping)
            hessian = hessian._replace(diagonal=hessian.diagonal * usable)  # No scale is clipped.
            rounded, outcome = _solve(recipe, format_, matrices, None, hessian, shift)
            return rounded, outcome, factored & regressed

        count, _, inputs = stacks[0][0].shape
        size = at_once(platform, count, sum(x.shape[1] for x in stacks[0]), inputs)
        return jax.lax.map(one, stacks, batch_size=size if size > 1 else None)

    rounded, *rest = sharding.by_experts(on_device, (weights, totals, damping, usable))
    return rounded, *sharding.replicate(rest)


def _or_nothing(own: Totals, usable: jax.Array) -> Totals:
    """If it is not `usable`, the sums with which GPTQ rounds to nearest."""
    (strips, _, tokens), drift = own
    strips = [jnp.where(usable, x, jnp.eye(x.shape[1], x.shape[2])) for x in strips]
    if drift is not None:
        drift = dataclasses.replace(drift, sums=jnp.where(usable, drift.sums, 0))
    moments = own.moments._replace(strips=strips, tokens=jnp.where(usable, tokens, 1))
    return Totals(moments, drift)
