"""The statistics of experts, each from its own tokens, and a prior for those that have few."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxcomp.graph.layers.matmul import RAGGED, Product, Routed
from jaxcomp.numerics.routing import Routes
from jaxcomp.ptq import compiling, sharding, statistics
from jaxcomp.ptq.segments import Readers
from jaxcomp.ptq.statistics import Drift, Moments, Tokens, Totals

# Every expert is given this many tokens of the prior for each of its inputs.
PRIOR_TOKENS = 0.25


class ExpertStatistics:
    """`Statistics` for a routed product. Each device keeps the sums of its own experts."""

    def __init__(self, product: Product, meshes: sharding.Meshes, corrects: bool) -> None:
        self._shape, self._meshes, self._corrects = product.shape, meshes, corrects
        self._totals: Totals | None = None

    def add(
        self, readers: Readers | None, data: list[jax.Array], floats: list[jax.Array] | None
    ) -> None:
        assert readers is not None
        (experts, _, n), tokens = self._shape, Tokens(readers.layout, readers.products[0])
        data, floats = self._meshes.inward((data, floats))
        with self._meshes.automatic():
            moments, drift = self._totals or (statistics.no_moments(experts, n), None)
            moments = sharding.in_turn(add_moments(tokens, moments, data))
            if self._corrects and floats is not None:
                drift = drift or statistics.no_drift(experts, n, n, False)
                drift = sharding.in_turn(add_drift(tokens, drift, data, floats))
        self._totals = Totals(moments, drift)

    def finish(self) -> Totals | None:
        totals, self._totals = self._totals, None
        return totals


def _routed(tokens: Tokens, data: list[jax.Array], marked: list[jax.Array]) -> Routed:
    """Slots that are padding go to no expert."""
    count = len(tokens.product.data)
    x, chosen, gates = tokens.product.routed(*data[:count])
    if marked[count:]:
        chosen = jnp.where(marked[-1].reshape(x.shape[:-1]), chosen, -1)
    return Routed(x, chosen, abs(gates))


@compiling.jit(static_argnums=0, donate_argnums=1)
def add_moments(tokens: Tokens, total: Moments, data: list[jax.Array]) -> Moments:
    """A token counts by the square of its gate, as its error does in the model's output."""

    def on_device(first: jax.Array, total: Moments, routed: Routed) -> Moments:
        routes = Routes(routed.chosen - first, len(total.tokens))
        rows, gates = routes.reader(routed.x), routes.reader(routed.gates[..., None])

        def add(slots: jax.Array, own: Moments) -> Moments:
            x = rows(slots)
            return statistics.with_tokens(own, x, (x * gates(slots)).astype(x.dtype))

        return routes.add_up(add, total)

    return sharding.by_experts(on_device, total, _routed(tokens, data, data))


@compiling.jit(static_argnums=0, donate_argnums=1)
def add_drift(
    tokens: Tokens, total: Drift, data: list[jax.Array], floats: list[jax.Array]
) -> Drift:
    routed, exact = _routed(tokens, data, data), _routed(tokens, floats, data)
    error = exact.x - routed.x
    if tokens.product.node.primitive == RAGGED:
        # Its rows are sorted by expert, so they are the same tokens only if both chose alike.
        routed = routed._replace(chosen=jnp.where((data[1] == floats[1]).all(), routed.chosen, -1))
    elif not tokens.product.shares_tokens:
        # An input is its expert's own, and the two models may have chosen different experts.
        same = routed.chosen[..., None] == exact.chosen[..., None, :]
        paired = jnp.take_along_axis(exact.x, same.argmax(-1)[..., None], -2)
        error = jnp.where(same.any(-1, keepdims=True), paired - routed.x, 0)

    def on_device(first: jax.Array, total: Drift, routed: Routed, error: jax.Array) -> Drift:
        routes = Routes(routed.chosen - first, len(total.tokens))
        rows, errors, gates = map(routes.reader, (routed.x, error, routed.gates[..., None]))

        def add(slots: jax.Array, own: Drift) -> Drift:
            x = (rows(slots) * gates(slots) ** 2).astype(error.dtype)
            return statistics.with_errors(own, errors(slots), x)

        return routes.add_up(add, total)

    return sharding.by_experts(on_device, total, routed, error)


def with_prior(own: Totals) -> Totals:
    """Adds the prior to the sums of one expert, so that few tokens are not over-fitted.

    The prior is that features are uncorrelated, equally strong, and have no inherited error.
    """
    (strips, absmax, tokens), drift = own
    added = PRIOR_TOKENS * absmax.shape[-1]
    level = statistics.diagonal([strip[0] for strip in strips]).mean() / tokens[0]
    level = jnp.where(tokens[0] > 0, level, 1)
    strips = [x + added * level * jnp.eye(x.shape[1], x.shape[2]) for x in strips]
    if drift is not None:
        grown = drift.tokens * (1 + added / jnp.maximum(tokens, 1))
        drift = dataclasses.replace(drift, tokens=grown)
    return Totals(Moments(strips, absmax, tokens + added), drift)
