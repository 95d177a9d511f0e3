"""The dense layer, and what all parts of a block share.

A part is a frozen description, and holds no arrays. It names its tensors as a checkpoint does
within a block, such as "mlp.up_proj.weight", and is called with the whole block's parameters.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.numerics.formats import Format
from jaxcomp.numerics.quantized_array import QuantizedArray

# Tensors, nested by the pieces of their names.
Params = dict[str, Any]
Leaf = jax.Array | np.ndarray | QuantizedArray
# The same, by dotted name.
Flat = Mapping[str, Leaf]
Shapes = dict[str, tuple[int, ...]]
Multiply = Callable[[jax.Array, jax.Array], jax.Array]


def product(x: jax.Array, weight: jax.Array) -> jax.Array:
    """Returns `x @ weight.T` in float32, computed in the dtype of `x`."""
    axes = (((x.ndim - 1,), (1,)), ((), ()))
    return jax.lax.dot_general(x, weight.astype(x.dtype), axes, precision(x), jnp.float32)


def weight_first(x: jax.Array, weight: jax.Array) -> jax.Array:
    """`product` for few tokens. A CPU copies the second operand, which is then the smaller."""
    columns = product(weight.astype(x.dtype), x.reshape(-1, x.shape[-1]))
    # Without the barrier, XLA would swap the operands back.
    return jax.lax.optimization_barrier(columns).T.reshape(*x.shape[:-1], -1)


def precision(x: jax.Array) -> str | None:
    """Left to itself, a TPU multiplies float32 in bfloat16, and a GPU in TF32."""
    if x.dtype != jnp.float32:
        return None
    return jax.default_matmul_precision.value or "highest"


@dataclasses.dataclass(frozen=True)
class Dense:
    """A layer with an [outputs, inputs] weight, and perhaps a bias."""

    name: str
    outputs: int
    inputs: int
    bias: bool = False

    def shapes(self) -> Shapes:
        bias: Shapes = {f"{self.name}.bias": (self.outputs,)} if self.bias else {}
        return {f"{self.name}.weight": (self.outputs, self.inputs), **bias}

    def __call__(self, params: Params, x: jax.Array, multiply: Multiply = product) -> jax.Array:
        own = lookup(params, self.name)
        y = multiply(x, own["weight"])
        return (y + own["bias"] if "bias" in own else y).astype(x.dtype)

    def takes_factors(self, format: Format, dtype: np.dtype) -> bool:
        """They go into its rows' scales, which must exist and have more range than float16."""
        return format.scales != "tensor" and dtype != jnp.float16

    def divided(self, flat: Flat, factors: jax.Array) -> Flat:
        weight, bias = f"{self.name}.weight", f"{self.name}.bias"
        changed = {weight: times(flat[weight], 1 / factors[:, None])}
        return changed | ({bias: times(flat[bias], 1 / factors)} if self.bias else {})


def lookup(params: Params, name: str) -> Params:
    """The parameters under a dotted name."""
    return functools.reduce(operator.getitem, name.split("."), params)


def times(leaf: Leaf, factors: jax.Array) -> Leaf:
    """Multiplies a float tensor, or the scales of a packed one, and keeps its dtype."""
    if isinstance(leaf, QuantizedArray):
        return dataclasses.replace(leaf, scale=(leaf.scale * factors).astype(leaf.scale.dtype))
    return (leaf * factors).astype(leaf.dtype)


def unpadded(x: jax.Array, mask: jax.Array | None) -> jax.Array:
    """Zeroes [batch, positions, features] where the [batch, positions] mask is false."""
    return x if mask is None else jnp.where(mask[..., None], x, 0)
