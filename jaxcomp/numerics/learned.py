"""What all kinds of learned quantizer do. Their scalars tell which kind they are."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.numerics import bits_leaf, learned_bits, learned_format, learned_step, stacking
from jaxcomp.numerics.learned_bits import MAX_BITS, MIN_BITS, Scalars
from jaxcomp.numerics.learned_reach import Spread
from jaxcomp.numerics.quantized_array import QuantizedArray, from_codes
from pallas_kernels.backend import Implementation
from pallas_kernels.sharding import replicated


def learns_bits(scalars: Scalars) -> bool:
    return "bits" in scalars


def following(weights: Sequence[jax.Array], stacked: Scalars) -> dict[str, jax.Array]:
    """Returns a stack of weights' scalars, with each grid widened if its weight has outgrown it."""
    if learns_bits(stacked):
        return jax.vmap(learned_bits.following)(Spread.of_each(weights, stacked["range"]), stacked)
    spread = Spread.of_each(weights, stacked[learned_step.Codes.of(stacked).key])
    return learned_step.following(spread, stacked)


def with_bits(scalars: Scalars, bits: Any = None) -> dict[str, jax.Array]:
    """Returns the scalars with learned bits held firmly at `bits`, or at what they are."""
    if not learns_bits(scalars):
        return dict(scalars)
    return {**scalars, "bits": _hold(scalars["bits"], bits)}


@jax.jit(keep_unused=True)  # The result is placed as the leaf is.
def _hold(leaf: jax.Array, bits: Any) -> jax.Array:
    return bits_leaf.leaf_for(bits_leaf.read(leaf) if bits is None else bits)


def from_plain(scalars: Scalars) -> dict[str, jax.Array]:
    """Converts scalars whose leaves are the bits and the step, as in a save of version 1."""
    if learns_bits(scalars):
        return with_bits(scalars, jnp.clip(scalars["bits"], MIN_BITS, MAX_BITS))
    key = learned_step.Codes.of(scalars).key
    return {**scalars, key: jnp.abs(scalars[key])}


def quantize_weights(
    weights: Mapping[str, jax.Array],
    scalars: Mapping[str, Scalars],
    implementation: Implementation | None,
) -> dict[str, jax.Array]:
    """Rounds each weight that has scalars. Both are by name."""
    rounded: dict[str, jax.Array] = {}
    names = sorted(weights.keys() & scalars.keys())
    for some in stacking.alike({n: scalars[n] for n in names if learns_bits(scalars[n])}):
        arrays, own = ([tree[name] for name in some] for tree in (weights, scalars))
        rounded |= dict(
            zip(some, learned_bits.quantize_weights(arrays, own, implementation), strict=True)
        )
    for name in names:
        if learned_format.has_format(scalars[name]):
            rounded[name] = learned_format.quantize(weights[name], scalars[name], implementation)
        elif name not in rounded:
            rounded[name] = learned_step.quantize(
                weights[name], scalars[name], False, implementation
            )
    return rounded


def for_inputs(scalars: Mapping[str, Scalars], unsigned: Collection[str]) -> dict[str, Scalars]:
    """Returns what `quantize_input` takes for each layer. `unsigned` inputs cannot be negative."""
    result = dict(scalars)
    for some in stacking.alike({n: own for n, own in scalars.items() if learns_bits(own)}):
        signed = np.array([name not in unsigned for name in some])
        grids = learned_bits.grids([scalars[name] for name in some], signed)
        result |= dict(zip(some, stacking.unstack(grids), strict=True))
    return result


def quantize_input(x: jax.Array, own: Scalars, implementation: Implementation | None) -> jax.Array:
    if "range" in own:
        return learned_bits.quantize(x, own, implementation)
    return learned_step.quantize(x, own, True, implementation)


@jax.jit(static_argnums=1)
def input_grid(scalars: Scalars, signed: bool) -> dict[str, jax.Array]:
    """Returns the "step", the "low" and "high" code, and any "offset", or "power" and "range"."""
    if not learns_bits(scalars):
        return learned_step.grid(scalars)
    step, q_m, t = learned_bits.grid(scalars, signed)
    high = learned_bits.levels(bits_leaf.read(scalars["bits"]), signed)
    companding = {} if t is None else {"power": t, "range": q_m}
    return {"step": step, "low": -high * signed, "high": high, **companding}


def bits_of(scalars: Scalars, signed: bool) -> int:
    """Returns the number of bits that the codes need."""
    if learns_bits(scalars):
        return int(learned_bits.whole_bits(bits_leaf.read(scalars["bits"]), signed))
    if learned_format.has_format(scalars):
        return learned_format.Layout.of(scalars).format.grid.bits
    return learned_step.Codes.of(scalars).bits


def to_packed(weight: jax.Array, scalars: Scalars) -> QuantizedArray:
    """Returns the packed array that dequantizes to what `quantize_weights` gives."""
    if learned_format.has_format(scalars):
        _require_finite((weight, dict(scalars)))
        if not learned_format.is_in_order(scalars):
            raise ValueError("its inputs are pruned, so call shrink first")
        return learned_format.to_packed(*jax.tree.map(replicated, (weight, dict(scalars))))
    encode = learned_bits.codes_and_step if learns_bits(scalars) else learned_step.codes_and_step
    codes, step = encode(weight, dict(scalars))
    _require_finite(codes * step)
    return from_codes(codes, step, weight.dtype)


def _require_finite(tree: Any) -> None:
    if not all(jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)):
        raise ValueError("the weight or its quantizer is not finite")
