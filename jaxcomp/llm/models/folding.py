"""Stores smoothing in a block's own weights, since compressed-tensors has no place for it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxcomp.numerics.formats import Format
from jaxcomp.numerics.quantized_array import QuantizedArray

ATTENTION = tuple(f"self_attn.{name}_proj" for name in "qkvo")
MLP = tuple(f"mlp.{name}_proj" for name in ("gate", "up", "down"))
# What makes a tensor, one feature at a time, and the layers that read it.
Pairs = Mapping[str, tuple[str, ...]]


def pairs(scheme: Format, dtype: np.dtype) -> Pairs:
    """Returns the places where smoothing can be stored exactly."""
    norms = {"input_layernorm": ATTENTION[:3], "post_attention_layernorm": MLP[:2]}
    # The factors go into the scales of up_proj's rows, which needs a scale per row, and more range
    # than float16 has.
    return norms if scheme.scales == "tensor" or dtype == jnp.float16 else norms | {MLP[1]: MLP[2:]}


def fold(block: Mapping[str, Any], places: Pairs) -> dict[str, Any]:
    """Returns a block's weights, by dotted name, with every smoothing moved into them."""
    block = dict(block)

    def times(name: str, factors: Any) -> None:
        if isinstance(leaf := block.get(name), QuantizedArray):
            block[name] = dataclasses.replace(
                leaf, scale=(leaf.scale * factors).astype(leaf.scale.dtype)
            )
        elif leaf is not None:
            block[name] = (leaf * factors).astype(leaf.dtype)

    for maker, readers in places.items():
        factors, floats = None, []
        for name in (f"{reader}.weight" for reader in readers):
            if not isinstance(leaf := block[name], QuantizedArray):
                floats.append(name)
            elif leaf.input_rounding is not None:
                factors, inputs = (
                    leaf.input_rounding.smoothing,
                    dataclasses.replace(leaf.input_rounding, smoothing=None),
                )
                block[name] = leaf.with_input_rounding(inputs)
        if factors is not None:
            for name in floats:
                times(name, factors)
            times(f"{maker}.weight", 1 / (factors[:, None] if maker in MLP else factors))
            times(f"{maker}.bias", 1 / factors)
    return block
