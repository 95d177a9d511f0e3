"""Tells whether a model is where a run was to end."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.graph import hosts
from jaxcomp.graph.pruning.groups import Grouping, widths_without
from jaxcomp.graph.quant_tree import Quantizers
from jaxcomp.numerics import bits_leaf, learned_bits
from jaxcomp.numerics.learned_bits import MAX_BITS, MIN_BITS
from jaxcomp.qat.selection import Selector
from jaxcomp.qat.slots import Slots


@dataclasses.dataclass(frozen=True, eq=False)
class Budget:
    """A run's limits, as `graph.runs.Budget`. With no `ranges`, any bits will do."""

    groups: Grouping
    selector: Selector
    last_cut: int
    ranges: dict[str, tuple[int, int]] | None
    mean_bits: float | None
    averages: bool  # whether the bits are held to `mean_bits`, or to its default

    def slots(self, quantizers: Quantizers) -> Slots | None:
        ranges = self.ranges or dict.fromkeys("wx", (MIN_BITS, MAX_BITS))
        return Slots.of(quantizers, self.groups, ranges)

    def excess(self, gone: np.ndarray, quantizers: Quantizers) -> str | None:
        slots, bits = self._slots_and_bits(quantizers)
        if slots and self.ranges:
            for (layer, role), own, low, high in zip(slots.keys, bits, *slots[-2:], strict=True):
                if not low <= own <= high:
                    what = layer if role == "w" else f"the input of {layer}"
                    return f"{what} has {own:g} bits, not {low:g} to {high:g}"
        if over := self.selector.excess(gone, quantizers, slots, bits):
            return over
        if slots and self.averages:
            macs = jax.jit(lambda gone: self.groups.costs.macs(widths_without(self.groups, gone)))
            weights = hosts.whole(macs(gone))[slots.layer]
            mean, middle = np.average([bits, (slots.low + slots.high) / 2], 1, weights)
            # Groups that are zero of their own accord shift the weighting a little.
            if mean > 1.01 * (limit := self.mean_bits or middle):
                return f"the widths average {mean:.3g} bits, and the limit is {limit:.3g}"
        return None

    def could_end(self, gone: np.ndarray, quantizers: Quantizers) -> bool:
        return self.selector.is_near(gone, quantizers, *self._slots_and_bits(quantizers))

    def _slots_and_bits(self, quantizers: Quantizers) -> tuple[Slots | None, Any]:
        if not (slots := self.slots(quantizers)):
            return None, None

        @jax.jit
        def whole(quantizers: Quantizers) -> jax.Array:
            bits = bits_leaf.read(slots.bits(quantizers))
            return learned_bits.whole_bits(bits, slots.signed).astype(jnp.float32)

        return slots, hosts.whole(whole(quantizers))
