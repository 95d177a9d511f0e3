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
from jaxcomp.numerics.input_rounding import nv_scale
from jaxcomp.numerics.products import product
from jaxcomp.numerics.quantized_array import QuantizedArray

# Tensors, nested by the pieces of their names.
Params = dict[str, Any]
Leaf = jax.Array | np.ndarray | QuantizedArray
# The same, by dotted name.
Flat = Mapping[str, Leaf]
Shapes = dict[str, tuple[int, ...]]
Multiply = Callable[[jax.Array, jax.Array], jax.Array]


def weight_first(x: jax.Array, weight: jax.Array) -> jax.Array:
    """`product` for few tokens. A CPU copies the second operand, which is then the smaller."""
    columns = product(weight.astype(x.dtype), x.reshape(-1, x.shape[-1]))
    # Without the barrier, XLA would swap the operands back.
    return jax.lax.optimization_barrier(columns).T.reshape(*x.shape[:-1], -1)


@dataclasses.dataclass(frozen=True)
class Dense:
    """A layer with an [outputs, inputs] weight, and perhaps a bias.

    Attributes:
      experts: if not 0, it is a stack of this many, and its tensors lead with that axis.
      active: how many of those each token goes through.
    """

    name: str
    outputs: int
    inputs: int
    bias: bool = False
    experts: int = 0
    active: int = 1

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the weight."""
        return *filter(None, [self.experts]), self.outputs, self.inputs

    @property
    def count(self) -> int:
        """The number of matrices."""
        return self.experts or 1

    def shapes(self) -> Shapes:
        bias: Shapes = {f"{self.name}.bias": self.shape[:-1]} if self.bias else {}
        return {f"{self.name}.weight": self.shape, **bias}

    def __call__(self, params: Params, x: jax.Array, multiply: Multiply = product) -> jax.Array:
        own = lookup(params, self.name)
        y = multiply(x, own["weight"])
        return (y + own["bias"] if "bias" in own else y).astype(x.dtype)

    def takes_factors(self, format: Format, dtype: np.dtype) -> bool:
        """They go into its rows' scales, which must exist and have more range than float16."""
        return format.scales_rows and not format.is_narrow(dtype)

    def unit(self, flat: Flat, factors: jax.Array) -> float:
        """Float8 scales start near the top of their range, so rows may only shrink."""
        return float(factors.min()) if _has_float8_scales(flat[f"{self.name}.weight"]) else 1

    def divided(self, flat: Flat, factors: jax.Array) -> Flat:
        weight, bias = f"{self.name}.weight", f"{self.name}.bias"
        changed = {weight: rows_times(flat[weight], 1 / factors[:, None])}
        return changed | ({bias: times(flat[bias], 1 / factors)} if self.bias else {})


def lookup(params: Params, name: str) -> Any:
    """The parameter or parameters under a dotted name."""
    return functools.reduce(operator.getitem, name.split("."), params)


def times(leaf: Leaf, factors: jax.Array | float) -> Any:
    """Multiplies a float tensor, or the outermost scales of a packed one, and keeps its dtype."""
    if isinstance(leaf, QuantizedArray):
        scales = leaf.scales._asdict()
        outer = (
            f"super_{name}" if scales[f"super_{name}"] is not None else name
            for name in ("scale", "minimum")
        )
        changed = {name: times(scales[name], factors) for name in outer if scales[name] is not None}
        return dataclasses.replace(leaf, **changed)
    return (leaf.astype(np.float32) * factors).astype(leaf.dtype)


def rows_times(leaf: Leaf, factors: jax.Array | float) -> Any:
    """The same, but it leaves NVFP4's tensor scale, which fused layers share."""
    if not isinstance(leaf, QuantizedArray) or not _has_float8_scales(leaf):
        return times(leaf, factors)
    scale = nv_scale(leaf.scale.astype(np.float32) * factors)
    return dataclasses.replace(leaf, scale=scale.astype(leaf.scale.dtype))


def _has_float8_scales(leaf: Leaf) -> bool:
    return isinstance(leaf, QuantizedArray) and leaf.scale.dtype == jnp.float8_e4m3fn
