"""GETA's quantizer, whose range and bits are learned.

A quantizer's scalars are a dict of float32 arrays: "bits", "range" (q_m, one value or one per
channel) and, if it is non-linear, "power" (t). The step follows from them,

    d = range ** power / levels(bits),

so that no optimizer can make it negative, and all channels of a layer share their bits.
`bits_leaf` says how "bits" holds them.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.numerics import bits_leaf, stacking
from jaxcomp.numerics.learned_reach import Spread
from jaxcomp.numerics.stacking import Rows
from pallas_kernels.fake_quant import fake_quant, reference
from pallas_kernels.sharding import replicated

MIN_BITS, MAX_BITS = 2, 16
_FLOOR = 1e-12

Scalars = Mapping[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class LearnedBits:
    """A symmetric quantizer whose range and bits are trained (Qu et al., arXiv 2502.16638).

    Attributes:
      start: the bits to begin with, from 2 to 16.
      nonlinear: also learn an exponent that is applied to magnitudes before rounding.
      per_channel: learn a range for each output channel. For weights only.
    """

    start: int = 16
    nonlinear: bool = False
    per_channel: bool = False

    def __post_init__(self) -> None:
        if not MIN_BITS <= self.start <= MAX_BITS:
            raise ValueError(f"start must be {MIN_BITS} to {MAX_BITS} bits, not {self.start}.")


def initial_scalars(quantizer: LearnedBits, peak: jax.Array) -> dict[str, jax.Array]:
    """Returns scalars that cover magnitudes up to `peak`, or up to 1 where it is zero."""
    scalars = {
        "bits": bits_leaf.leaf_for(quantizer.start),
        "range": jnp.where(peak > 0, peak, 1).astype(jnp.float32),
    }
    if quantizer.nonlinear:
        scalars["power"] = jnp.array(1, jnp.float32)
    return scalars


def levels(bits: Any, signed: Any = True) -> jax.Array:
    """Returns the largest code: a whole number, with the gradient of 2 ** (bits - sign) - 1."""
    bits = jnp.asarray(bits, jnp.float32)
    bits = jnp.where(bits < MIN_BITS, MIN_BITS, jnp.where(bits > MAX_BITS, MAX_BITS, bits))
    smooth = jnp.exp2(bits - signed) - 1
    return jnp.rint(smooth) + (smooth - jax.lax.stop_gradient(smooth))


def whole_bits(bits: Any, signed: Any = True) -> jax.Array:
    """Returns the whole number of bits that a quantizer's codes need."""
    return 32 - jax.lax.clz(levels(bits, signed).astype(jnp.int32)) + signed


def grid(scalars: Scalars, signed: Any = True) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """Returns the step d, the range q_m and the exponent t."""

    def positive(name: str) -> jax.Array:
        return jnp.maximum(jnp.abs(scalars[name]).astype(jnp.float32), _FLOOR)

    q_m, t = positive("range"), positive("power") if "power" in scalars else None
    # The barriers stop the compiler from folding or reassociating these few operations in one
    # program and not in another, which would move values that lie on a tie.
    top = levels(bits_leaf.read(scalars["bits"]), signed)
    q_m, t, top = jax.lax.optimization_barrier((q_m, t, top))
    return jax.lax.optimization_barrier(((q_m if t is None else q_m**t) / top, q_m, t))


def following(spread: Spread, scalars: Scalars) -> dict[str, jax.Array]:
    """Returns the scalars, with a range that the weight has not outgrown."""
    top, q_m = levels(bits_leaf.read(scalars["bits"])), jnp.abs(scalars["range"])
    least = spread.least_reach(top)
    return {**scalars, "range": jnp.where(q_m < least, least, q_m).astype(q_m.dtype)}


@jax.jit
def grids(scalars: Sequence[Scalars], signed: np.ndarray) -> dict[str, jax.Array]:
    """Returns the stacked "step", "range" and any "power" of quantizers that are alike."""
    d, q_m, t = jax.vmap(grid)(stacking.stack(scalars), signed)
    return {"step": d, "range": q_m} | ({} if t is None else {"power": t})


@jax.jit(static_argnums=2)  # Layers of one shape are traced and differentiated once.
def quantize(x: jax.Array, grid: Scalars, implementation: Any) -> jax.Array:
    """Rounds `x` to one of `grids`."""
    return fake_quant(
        x, grid["step"], grid["range"], grid.get("power"), implementation=implementation
    )


@jax.jit(static_argnums=2)
def quantize_weights(
    weights: Sequence[jax.Array], scalars: Sequence[Scalars], implementation: Any
) -> list[jax.Array]:
    """Rounds weights whose quantizers are alike."""
    stacked = grids(scalars, np.ones(len(scalars), bool))
    if stacked["step"].ndim > 1 or not Rows.suit(weights):
        pairs = zip(weights, stacking.unstack(stacked), strict=True)
        return [quantize(weight, own, implementation) for weight, own in pairs]
    rows = Rows(weights)
    by_row = {key: each[rows.owners, None] for key, each in stacked.items()}
    return rows.split(quantize(rows.join(weights), by_row, implementation))


@jax.jit
def codes_and_step(weight: jax.Array, scalars: Scalars) -> tuple[jax.Array, jax.Array]:
    d, q_m, t = grid(scalars)
    return replicated(reference.codes(weight, 1 / d, q_m, t)), replicated(d)
