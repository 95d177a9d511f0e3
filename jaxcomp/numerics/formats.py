"""The number formats of post-training quantization, and how their scales are chosen."""

import dataclasses
import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.grids import FP8, INT4, INT8, Grid

# The shares of a group's range that the search tries.
_SHARES = np.linspace(1, 0.6, 21, dtype=np.float32)


class Scales(NamedTuple):
    """A matrix's scales as they are stored: [outputs, groups], or [1, 1] for the whole tensor.

    Attributes:
      scale: in the weight's dtype.
      zero: int8 zero points, or None for a symmetric format.
    """

    scale: jax.Array
    zero: jax.Array | None


@dataclasses.dataclass(frozen=True)
class Format:
    """How one layer's weights and inputs are stored. It is static under jit.

    GPTQ, the memory plan and the writers know a format only through this class.

    Attributes:
      grid: the codes, of both.
      scales: what shares a weight scale: a group of inputs, an output channel, or the tensor.
      inputs: what shares an input scale. A token's is found at run time, and a tensor's is
        calibrated. None leaves inputs float.
      symmetric: whether weights go without a zero point.
      group_size: the inputs in a group. None, in `SCHEMES`, leaves it to `Recipe.format_of`.
    """

    grid: Grid
    scales: Literal["group", "channel", "tensor"]
    inputs: Literal["token", "tensor"] | None = None
    symmetric: bool = True
    group_size: int | None = None

    def groups(self, inputs: int) -> int:
        """The number of scales in a row of this length."""
        return inputs // (self.group_size or inputs)

    def nbytes(self, shape: tuple[int, int], dtype: Any) -> int:
        """The bytes of an [outputs, inputs] weight as a `QuantizedArray`, with its scales."""
        (outputs, inputs), size = shape, np.dtype(dtype).itemsize
        scales = 1 if self.scales == "tensor" else outputs * self.groups(inputs)
        codes = 4 * outputs * math.ceil(inputs * self.grid.bits / 32)
        return codes + scales * (size + (not self.symmetric)) + size * (self.inputs == "tensor")

    def fit(self, weight: jax.Array, dtype: Any, importance: jax.Array | None = None) -> Scales:
        """Chooses the scales of an [outputs, inputs] weight.

        Args:
          weight: in float32.
          dtype: the one in which scales are stored.
          importance: [inputs]. With it, each range is clipped to the share of itself that gives
            the least squared error under these weights.
        """
        groups = weight.reshape(len(weight), self.groups(weight.shape[1]), -1)
        grid, axes = self.grid, (0, 1, 2) if self.scales == "tensor" else 2
        low = jnp.minimum(groups.min(axes, keepdims=True), 0)
        high = jnp.maximum(groups.max(axes, keepdims=True), 0)

        def clipped(share: Any) -> tuple[jax.Array, jax.Array]:
            if self.symmetric:
                scale = symmetric_scale(share * jnp.maximum(high, -low), grid, dtype)
                return scale, jnp.zeros_like(scale)
            scale = _storable(share * (high - low) / (grid.high - grid.low), dtype)
            return scale, grid.nearest(grid.low - share * low / scale)

        def loss(share: jax.Array) -> jax.Array:
            assert importance is not None
            scale, zero = clipped(share)
            error = groups - (grid.encode(groups, scale, zero) - zero) * scale
            return (error * error * importance.reshape(groups[0].shape)).sum(axes, keepdims=True)

        shares = jnp.asarray(_SHARES)
        best = 1.0 if importance is None else shares[jax.lax.map(loss, shares).argmin(0)]
        scale, zero = (each[..., 0] for each in clipped(best))
        return Scales(scale.astype(dtype), None if self.symmetric else zero.astype(jnp.int8))

    def expand(self, scales: Scales) -> tuple[jax.Array, jax.Array]:
        """The float32 scale and zero point that codes are rounded against, in the same shape."""
        scale = jax.lax.optimization_barrier(scales.scale).astype(jnp.float32)
        zero = jnp.zeros_like(scale) if scales.zero is None else scales.zero.astype(jnp.float32)
        return scale, zero


SCHEMES = {
    "w4a16": Format(INT4, "group"),
    "w4a16-asym": Format(INT4, "group", symmetric=False),
    "w8a16": Format(INT8, "group"),
    "w8a8": Format(INT8, "channel", "token"),
    "fp8": Format(FP8, "tensor", "tensor"),
    "fp8-dynamic": Format(FP8, "channel", "token"),
}


def _storable(scale: jax.Array, dtype: Any) -> jax.Array:
    """Returns, in float32, the nearest positive scale that `dtype` holds."""
    floor = max(float(jnp.finfo(dtype).smallest_subnormal), 2.0**-100)
    scale = jnp.maximum(scale, floor)
    if dtype == scale.dtype:
        return scale
    # Without the barrier, XLA may drop both casts.
    return jax.lax.optimization_barrier(scale.astype(dtype)).astype(jnp.float32)


def symmetric_scale(peak: jax.Array, grid: Grid, dtype: Any) -> jax.Array:
    """The step that spans -peak to peak. For int4 it is peak / 7.5, so that -8 is used."""
    return _storable(peak / ((grid.high - grid.low) / 2), dtype)
