"""LSQ and LSQ+, whose bits are fixed and whose step is learned.

A quantizer's scalars are a dict of float32 arrays: the step, and perhaps "offset". The step's key
names the codes, as in "step_int4" or "step_uint2". So no optimizer can change the bits, and
whatever holds the parameters can read them. `learned_root` says how the leaf holds the step.
"""

import dataclasses
import math
import numbers
import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.numerics import learned_root
from jaxcomp.numerics.learned_bits import MAX_BITS, MIN_BITS, Scalars
from jaxcomp.numerics.learned_reach import Spread
from pallas_kernels.fake_quant import lsq, reference
from pallas_kernels.sharding import replicated

_SAMPLE = 2**15  # values, over which LSQ+ searches for its first range
_TRIMS = np.array([0, 0.01, 0.03, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9], np.float32)


@dataclasses.dataclass(frozen=True)
class LSQ:
    """A quantizer with fixed bits whose step is trained (Esser et al., arXiv 1902.08153).

    Attributes:
      bits: those of a code, from 2 to 16.
      offset: use LSQ+ (Bhalgat et al., arXiv 2004.09576). Inputs learn an offset, which suits GELU
        and SiLU. Weights get none, but take LSQ+'s first step.
      per_channel: learn a step for each output channel. For weights only.
      edge_bits: other bits, usually 8, for the first and last layers: those that no other layer
        feeds, and those that feed no other.
    """

    bits: int
    offset: bool = False
    per_channel: bool = False
    edge_bits: int | None = None

    def __post_init__(self) -> None:
        edge = {} if self.edge_bits is None else {"edge_bits": self.edge_bits}
        for name, bits in ({"bits": self.bits} | edge).items():
            if not (isinstance(bits, numbers.Integral) and MIN_BITS <= int(bits) <= MAX_BITS):
                raise ValueError(
                    f"{name} must be a whole number from {MIN_BITS} to {MAX_BITS}, not {bits!r}."
                )


class Codes(NamedTuple):
    bits: int
    signed: bool

    @classmethod
    def of(cls, scalars: Scalars) -> "Codes":
        (found,) = filter(None, (re.fullmatch(r"step_(u?)int(\d+)", key) for key in scalars))
        return cls(int(found[2]), not found[1])

    @property
    def key(self) -> str:
        return f"step_{'' if self.signed else 'u'}int{self.bits}"

    @property
    def ends(self) -> tuple[int, int]:
        low = -(2 ** (self.bits - 1)) if self.signed else 0
        return low, low + 2**self.bits - 1


def for_weight(quantizer: LSQ, weight: jax.Array, axes: Any) -> dict[str, jax.Array]:
    """Returns the first scalars. `axes` are those that share a step, or None for all."""
    codes, weight = Codes(quantizer.bits, True), weight.astype(jnp.float32)
    over = {"axis": axes, "keepdims": axes is not None}
    if quantizer.offset:
        step = (abs(weight.mean(**over)) + 3 * weight.std(**over)) / -codes.ends[0]
    else:
        step = 2 * abs(weight).mean(**over) / math.sqrt(codes.ends[1])
    return {codes.key: learned_root.leaf_for(_usable(step, codes))}


def for_input(quantizer: LSQ, x: jax.Array, signed: bool) -> dict[str, jax.Array]:
    """Returns the first scalars, given the values that the layer read on the example."""
    codes, x = Codes(quantizer.bits, signed and not quantizer.offset), x.astype(jnp.float32)
    top = codes.ends[1]
    if not quantizer.offset:
        step = _usable(2 * abs(x).mean() / math.sqrt(top), codes)
        return {codes.key: learned_root.leaf_for(step)}

    # The range from the least value to the greatest is trimmed to the least squared error.
    span, sample = jnp.ptp(x), x
    if x.size > _SAMPLE:
        sample = x[np.random.default_rng(0).integers(x.size, size=_SAMPLE)]
    below, above = np.array([(a, b) for a in _TRIMS for b in _TRIMS if a + b < 0.95]).T
    steps, offsets = _usable(span * (1 - below - above) / top, codes), x.min() + span * below

    def error(grid: tuple[jax.Array, jax.Array]) -> jax.Array:
        return jnp.square(reference.lsq_forward(sample, *grid, ends=codes.ends) - sample).sum()

    best = jax.lax.map(error, (steps, offsets)).argmin()
    scalars = {codes.key: learned_root.leaf_for(steps[best])}
    return scalars | {"offset": offsets[best] / _offset_unit(scalars)}


def _usable(step: jax.Array, codes: Codes) -> jax.Array:
    return jnp.where(step == 0, 1 / codes.ends[1], step)


def _step(scalars: Scalars) -> jax.Array:
    return learned_root.read(scalars[Codes.of(scalars).key])


def _offset_unit(scalars: Scalars) -> jax.Array:
    """Beside a small step an offset is held as a share of the range, or it too would be swamped."""
    codes = Codes.of(scalars)
    span = jax.lax.stop_gradient(_step(scalars)) * codes.ends[1]
    return jnp.where(learned_root.is_root(scalars[codes.key]), span, 1)


def grid(scalars: Scalars) -> dict[str, jax.Array]:
    """Returns the "step", the "low" and "high" code, and any "offset"."""
    low, high = jnp.array(Codes.of(scalars).ends, jnp.float32)
    offset = {"offset": scalars["offset"] * _offset_unit(scalars)} if "offset" in scalars else {}
    return {"step": _step(scalars), "low": low, "high": high, **offset}


def following(spread: Spread, scalars: Scalars) -> dict[str, jax.Array]:
    """Returns the scalars, with a step that the weight has not outgrown."""
    codes, step = Codes.of(scalars), _step(scalars)
    least = spread.least_reach(codes.ends[1]) / (codes.ends[1] + 0.5)
    return {codes.key: jnp.where(step < least, least, step)}


def quantize(x: jax.Array, scalars: Scalars, batched: bool, implementation: Any) -> jax.Array:
    """Rounds `x`. If it is `batched`, its first axis does not count in the gradient's scale."""
    ends, step = Codes.of(scalars).ends, _step(scalars)
    count = math.prod(x.shape[batched and x.ndim > 1 :]) // step.size
    scale = jax.lax.rsqrt(jnp.asarray(count).astype(jnp.float32) * ends[1])

    def with_scaled_gradient(value: jax.Array) -> jax.Array:
        still = jax.lax.stop_gradient(value)
        return still + scale * (value - still)

    d, z = jax.tree.map(with_scaled_gradient, (step, scalars.get("offset")))
    if z is not None:
        z *= _offset_unit(scalars)
    # As in `learned_bits.grid`, so that a value on a tie gets one code in every program.
    return lsq(x, *jax.lax.optimization_barrier((d, z)), ends=ends, implementation=implementation)


@jax.jit
def codes_and_step(weight: jax.Array, scalars: Scalars) -> tuple[jax.Array, jax.Array]:
    d = jax.lax.optimization_barrier(_step(scalars))
    codes = reference.lsq_codes(weight, 1 / d, None, Codes.of(scalars).ends)
    return replicated(codes), replicated(d)
