"""The schemes of post-training quantization, and how their scales are chosen."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.grids import FP8, INT4, INT8, Grid

# The shares of a group's range that the search tries.
_SHARES = np.linspace(1, 0.6, 21, dtype=np.float32)


@dataclasses.dataclass(frozen=True)
class Scheme:
    """A number format for weights and inputs.

    Attributes:
      grid: the codes, of both.
      scales: what shares a weight scale: a group of inputs, an output channel, or the tensor.
      inputs: what shares an input scale. A token's is found at run time, and a tensor's is
        calibrated. None leaves inputs float.
      symmetric: whether weights go without a zero point.
    """

    grid: Grid
    scales: Literal["group", "channel", "tensor"]
    inputs: Literal["token", "tensor"] | None = None
    symmetric: bool = True


SCHEMES = {
    "w4a16": Scheme(INT4, "group"),
    "w4a16-asym": Scheme(INT4, "group", symmetric=False),
    "w8a16": Scheme(INT8, "group"),
    "w8a8": Scheme(INT8, "channel", "token"),
    "fp8": Scheme(FP8, "tensor", "tensor"),
    "fp8-dynamic": Scheme(FP8, "channel", "token"),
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


def fit(
    groups: jax.Array, scheme: Scheme, dtype: Any, importance: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """Returns a scale and a zero point that broadcast to [outputs, groups, group size] weights.

    Args:
      groups: the weights, in float32.
      scheme: their format.
      dtype: the one in which scales will be stored.
      importance: [groups, group size]. With it, each range is clipped to the share of itself that
        gives the least squared error under these weights.
    """
    grid, axes = scheme.grid, (0, 1, 2) if scheme.scales == "tensor" else 2
    low = jnp.minimum(groups.min(axes, keepdims=True), 0)
    high = jnp.maximum(groups.max(axes, keepdims=True), 0)

    def clipped(share: Any) -> tuple[jax.Array, jax.Array]:
        if scheme.symmetric:
            scale = symmetric_scale(share * jnp.maximum(high, -low), grid, dtype)
            return scale, jnp.zeros_like(scale)
        scale = _storable(share * (high - low) / (grid.high - grid.low), dtype)
        return scale, grid.nearest(grid.low - share * low / scale)

    if importance is None:
        return clipped(1.0)

    def loss(share: jax.Array) -> jax.Array:
        scale, zero = clipped(share)
        error = groups - (grid.encode(groups, scale, zero) - zero) * scale
        return (error * error * importance).sum(axes, keepdims=True)

    shares = jnp.asarray(_SHARES)
    return clipped(shares[jax.lax.map(loss, shares).argmin(0)])
