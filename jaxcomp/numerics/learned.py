"""What both kinds of learned quantizer do. Their scalars tell which kind they are."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxcomp.numerics import learned_bits, learned_step, learned_width
from jaxcomp.numerics.learned_bits import MAX_BITS, MIN_BITS, Scalars
from jaxcomp.numerics.quantized_array import QuantizedArray


def learns_width(scalars: Scalars) -> bool:
    return "bits" in scalars


def following(weight: jax.Array, scalars: Scalars) -> dict[str, jax.Array]:
    """Returns a weight's scalars, with the grid widened if the weight has outgrown it."""
    return (learned_bits if learns_width(scalars) else learned_step).following(weight, scalars)


def with_width(scalars: Scalars, bits: Any = None) -> dict[str, jax.Array]:
    """Returns the scalars with a learned width held firmly at `bits`, or at what it is."""
    if not learns_width(scalars):
        return dict(scalars)
    return {**scalars, "bits": _hold(scalars["bits"], bits)}


@jax.jit(keep_unused=True)  # The result is placed as the leaf is.
def _hold(leaf: jax.Array, bits: Any) -> jax.Array:
    return learned_width.leaf_for(learned_width.read(leaf) if bits is None else bits)


def from_plain(scalars: Scalars) -> dict[str, jax.Array]:
    """Converts scalars whose leaves are the width and the step, as in a save of version 1."""
    if learns_width(scalars):
        return with_width(scalars, jnp.clip(scalars["bits"], MIN_BITS, MAX_BITS))
    key = learned_step.Codes.of(scalars).key
    return {**scalars, key: jnp.abs(scalars[key])}


def quantize_weight(weight: jax.Array, scalars: Scalars, implementation: Any) -> jax.Array:
    if learns_width(scalars):
        return learned_bits.quantize(weight, scalars, True, implementation)
    return learned_step.quantize(weight, scalars, False, implementation)


def quantize_input(x: jax.Array, scalars: Scalars, signed: bool, implementation: Any) -> jax.Array:
    if learns_width(scalars):
        return learned_bits.quantize(x, scalars, signed, implementation)
    return learned_step.quantize(x, scalars, True, implementation)


def width(scalars: Scalars, signed: bool) -> int:
    """Returns the number of bits that the codes need."""
    if learns_width(scalars):
        return int(learned_bits.width(learned_width.read(scalars["bits"]), signed))
    return learned_step.Codes.of(scalars).bits


def to_packed(weight: jax.Array, scalars: Scalars) -> QuantizedArray:
    """Returns the packed array that dequantizes to `quantize_weight(weight, scalars)`."""
    encode = learned_bits.codes_and_step if learns_width(scalars) else learned_step.codes_and_step
    codes, step = encode(weight, dict(scalars))
    if not jnp.isfinite(codes * step).all():
        raise FloatingPointError("the weight or its quantizer is not finite")
    return QuantizedArray._from_codes(codes, step, weight.dtype)
