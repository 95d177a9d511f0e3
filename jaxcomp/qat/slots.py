"""The bits that a run may use, laid out as vectors over all quantizers."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.graph.pruning.groups import Grouping
from jaxcomp.graph.quant_tree import Quantizers
from jaxcomp.numerics import learned
from jaxcomp.numerics.learned_bits import MAX_BITS, MIN_BITS


def bit_range(name: str, bits: int | Sequence[int]) -> tuple[int, int]:
    """Checks a number of bits or a pair of them, and returns the pair."""
    pair = tuple(bits) if isinstance(bits, Sequence) else (bits, bits)
    whole = len(pair) == 2 and all(isinstance(b, numbers.Integral) for b in pair)
    if not (whole and MIN_BITS <= pair[0] <= pair[1] <= MAX_BITS):
        raise ValueError(
            f"{name} must be (lowest, highest), whole numbers from {MIN_BITS} to {MAX_BITS}, "
            f"not {bits!r}."
        )
    return int(pair[0]), int(pair[1])


class Slots(NamedTuple):
    """One entry per quantizer whose bits are learned."""

    keys: list[tuple[str, str]]  # its layer, and "w" or "x"
    layer: np.ndarray  # the layer's position in `Costs.layers`
    signed: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def of(
        cls, quantizers: Quantizers, groups: Grouping, ranges: dict[str, tuple[int, int]]
    ) -> "Slots | None":
        position = {name: index for index, name in enumerate(groups.costs.layers)}
        if missing := sorted(quantizers.keys() - position.keys()):
            raise ValueError(
                f"The layers {missing} are quantized, but find_groups did not meet them. Give it "
                "the same model, input and kwargs as fake_quantize."
            )
        keys = sorted(
            (layer, role)
            for layer, roles in quantizers.items()
            for role, scalars in roles.items()
            if learned.learns_bits(scalars)
        )
        if not keys:
            return None
        return cls(
            keys,
            np.array([position[layer] for layer, _ in keys]),
            np.array(
                [role == "w" or groups.costs.layers[layer].signed_input for layer, role in keys]
            ),
            *np.array([ranges[role] for _, role in keys], np.float32).T,
        )

    def bits(self, quantizers: Quantizers) -> jax.Array:
        return jnp.stack([quantizers[layer][role]["bits"] for layer, role in self.keys])

    def cuts(self) -> tuple[np.ndarray, np.ndarray]:
        """Lists every bit that may be given up: its slot, and the bits that are left without it."""
        span = self.high - self.low
        extra, slot = np.nonzero(np.arange(span.max())[:, None] < span)
        return slot, (self.low[slot] + extra).astype(np.float32)

    def ceiling(self, start: Any, projected: jax.Array) -> jax.Array:
        """Returns the most bits allowed once a share of the cuts has been made."""
        excess = jnp.maximum(start - self.high, 0) * (1 - projected)
        return (self.high + jnp.floor(excess + 1e-3)).astype(jnp.float32)
