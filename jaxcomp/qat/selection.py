"""Chooses the groups and the bits that go in each period, so that a run ends on its budget."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.graph import hosts
from jaxcomp.graph.pruning.groups import Grouping, family_numbers, full_widths, widths_without
from jaxcomp.graph.quant_tree import Quantizers
from jaxcomp.qat.blocks import Blocks
from jaxcomp.qat.meter import Meter
from jaxcomp.qat.slots import Slots

_SLACK = 0.98  # A run that ends under this share of its budget has given up too much.
_ROUNDING = 1e-6  # Costs are summed in float32.


class Selector:
    """Makes the cuts that lose least for what they save, until a period's limit is met.

    A cut is a block of groups or, under a budget of BOPs or bytes, one bit of one quantizer.
    """

    def __init__(
        self, groups: Grouping, periods: int, budgets: Mapping[str, float | None], blocks: Blocks
    ) -> None:
        given = {unit: share for unit, share in budgets.items() if share is not None}
        if len(given) > 1:
            raise ValueError(f"Give one budget, not {' and '.join(given)}.")
        self.unit: Any = next(iter(given), "sparsity")
        self._share = given.get(self.unit, 0.5)
        self._groups, self._periods, self.blocks = groups, periods, blocks
        if self.unit == "macs":
            self.check({}, None)
        elif self.unit == "sparsity":
            share, most = self._share, blocks.removable.sum()
            self._count = math.floor(len(groups) * share + 1e-9) if 0 <= share < 1 else math.inf
            if self._count > most or (share > 0 and not len(groups)):
                self._refuse(0, most / max(len(groups), 1))

    @property
    def counts_bits(self) -> bool:
        return self.unit in ("bops", "bytes")

    def check(self, quantizers: Quantizers, slots: Slots | None) -> None:
        """Refuses a share of MACs, BOPs or bytes that no choice of groups and bits meets."""

        def ends(removable: jax.Array) -> tuple[jax.Array, jax.Array]:
            meter = Meter(self.unit, self._groups, quantizers, slots)
            least = meter(widths_without(self._groups, removable), slots and slots.low)
            return least, meter(full_widths(self._groups), slots and slots.high)

        with jax.core.eval_context():
            least, most = map(float, jax.jit(ends)(self.blocks.removable))
        if not (least <= self._limit and self._share <= min(most / _SLACK, 1)):
            self._refuse(least, most)

    @property
    def _limit(self) -> float:
        return 1 + 10 * _ROUNDING if self._share == 1 else self._share * (1 - _ROUNDING)

    def _refuse(self, least: float, most: float) -> None:
        def inward(end: float, round_: Callable[[float], int]) -> float:
            scale = 10 ** (2 - math.floor(math.log10(end))) if end else 1
            return round_(end * scale) / scale

        least, most = inward(least / (1 - _ROUNDING), math.ceil), inward(most, math.floor)
        allowed = f"{least:g} to {most:g}" if least < most else f"only {most:g}"
        raise ValueError(
            f"{self.unit}={self._share} cannot be reached. It is a share, and with these settings "
            f"the model allows {allowed}.\n{self._groups}"
        )

    def excess(
        self, gone: np.ndarray, quantizers: Quantizers, slots: Slots | None, bits: Any
    ) -> str | None:
        """Says how a choice of groups and bits is over the budget, if it is."""
        asked = f"{self.unit}={self._share}"
        if self.unit == "sparsity":
            short = gone.sum() < self._count
            return (
                f"{gone.sum()} groups are zero, and {asked} takes {self._count}" if short else None
            )
        (size,) = self._sizes(gone, np.zeros((1, 1)), quantizers, slots, bits)
        over = size > self._limit * (1 + _ROUNDING)
        return f"they leave {size:.3g} of the model, which is over {asked}" if over else None

    def is_near(
        self, gone: np.ndarray, quantizers: Quantizers, slots: Slots | None, bits: Any
    ) -> bool:
        """Whether the budget has no room for one more block of some family, or for one more bit."""
        runs = np.array(self.blocks.runs)
        if self.unit == "sparsity":
            return gone.sum() - (runs * [*self._groups.depths, 1]).max() < self._count
        if slots and self.counts_bits:
            bits = bits + 1
        sizes = self._sizes(gone, np.diag(runs), quantizers, slots, bits)
        return sizes.max() > _SLACK * self._limit

    def _sizes(
        self, gone: Any, back: np.ndarray, quantizers: Quantizers, slots: Slots | None, bits: Any
    ) -> np.ndarray:
        """Returns the cost for each row of `back`, which gives groups back to families."""

        def size(back: jax.Array) -> jax.Array:
            widths = widths_without(self._groups, jnp.asarray(gone)) + back
            meter = Meter(self.unit, self._groups, quantizers, slots)
            return meter(jnp.minimum(widths, full_widths(self._groups)), bits)

        return hosts.whole(jax.jit(jax.vmap(size))(back.astype(np.float32)))

    def savings(
        self, pruned: jax.Array, quantizers: Quantizers, slots: Slots | None, bits: Any
    ) -> tuple[Any, Any]:
        """Returns the share of the cost that each group takes now, and each slot's last bit."""
        if self.unit == "sparsity":
            return 1.0, None
        meter = Meter(self.unit, self._groups, quantizers, slots)
        by_width, by_bit = jax.grad(meter, (0, 1))(widths_without(self._groups, pruned), bits)
        by_group = by_width / np.array([*self._groups.depths, 1])
        return by_group[family_numbers(self._groups)], by_bit

    def choose(
        self,
        score: jax.Array,
        pruned: jax.Array,
        period: jax.Array,
        quantizers: Quantizers,
        slots: Slots | None,
        bit_score: jax.Array | None = None,
    ) -> tuple[jax.Array, Any]:
        """Returns the groups to fade in this period, and the slots' bits.

        `bit_score` goes with `slots.cuts()`. Without it, bits stay at their highest.
        """
        block, price = self.blocks.price(score, pruned)
        if slots and bit_score is not None:
            slot, price = slots.cuts()[0], jnp.concatenate([price, bit_score])

        meter = (
            None if self.unit == "sparsity" else Meter(self.unit, self._groups, quantizers, slots)
        )

        def outcome(cut: jax.Array) -> tuple[jax.Array, Any]:
            bits = jnp.asarray(slots.high) if slots else None
            if bits is not None and bit_score is not None:
                bits = bits.at[slot].add(-1.0 * cut[len(self.blocks) :])
            return pruned | cut[block], bits

        def size(cut: jax.Array) -> jax.Array:
            gone, bits = outcome(cut)
            return meter(widths_without(self._groups, gone), bits) if meter else -gone.sum()

        if meter is None:
            counts = self._count * np.arange(1, self._periods + 1) // self._periods
            limit = -jnp.asarray(counts)[period]
        else:
            start: Any = 1.0
            if self.counts_bits:
                whole = full_widths(self._groups)
                start = jnp.maximum(meter(whole, slots and slots.high), self._limit)
            limit = self._limit * (start / self._limit) ** (1 - (period + 1) / self._periods)
            limit = jnp.where(period == self._periods - 1, self._limit, limit)

        order, allowed = jnp.argsort(price), jnp.isfinite(price)
        rank = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)))
        if bit_score is None:
            count = _fewest(lambda n: size(allowed & (rank < n)) <= limit, len(price))
            return outcome(allowed & (rank < count))[0] & ~pruned, None

        # A large layer's bit can overshoot the budget. If so it stays, and the next cuts go.
        owner = jnp.concatenate([jnp.full(len(self.blocks), -1), slot])

        def attempt(state: Any) -> Any:
            allowed = state[0]
            count = _fewest(lambda n: size(allowed & (rank < n)) <= limit, len(price))
            cut, last = allowed & (rank < count), owner[order[count - 1]]
            others = allowed & ~((owner == last) & (rank >= count - 1))
            overshot = (count > 0) & (last >= 0) & (size(cut) < _SLACK * limit)
            return others, cut, overshot & (period == self._periods - 1) & (size(others) <= limit)

        _, cut, _ = jax.lax.while_loop(lambda s: s[2], attempt, (allowed, allowed, jnp.array(True)))
        gone, bits = outcome(cut)
        return gone & ~pruned, bits


def _fewest(enough: Callable[[jax.Array], jax.Array], most: int) -> jax.Array:
    """Returns the lowest count that is enough, by bisection."""

    def halve(span: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = span
        middle = (low + high) // 2
        found = enough(middle)
        return jnp.where(found, low, middle + 1), jnp.where(found, middle, high)

    return jax.lax.while_loop(lambda s: s[0] < s[1], halve, (jnp.int32(0), jnp.int32(most)))[1]
