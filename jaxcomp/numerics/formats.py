"""The number formats of post-training quantization, and how their scales are chosen."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.numerics import counts, schemes
from pallas_kernels.grids import FP8, INT4, INT8, Grid

# The search tries shares of a group's range: these, and then the best one's two neighbours, twice.
_COARSE = 1, 0.92, 0.84, 0.76, 0.68
_FINE = 0.04, 0.02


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
        codes = outputs * counts.row_bytes(inputs, self.grid.bits)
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

        best = 1.0 if importance is None else _search(loss, low.shape)
        scale, zero = (each[..., 0] for each in clipped(best))
        return Scales(scale.astype(dtype), None if self.symmetric else zero.astype(jnp.int8))

    def expand(self, scales: Scales) -> tuple[jax.Array, jax.Array]:
        """The float32 scale and zero point that codes are rounded against, in the same shape."""
        scale = jax.lax.optimization_barrier(scales.scale).astype(jnp.float32)
        zero = jnp.zeros_like(scale) if scales.zero is None else scales.zero.astype(jnp.float32)
        return scale, zero


_GRIDS = {"int4": INT4, "int8": INT8, "fp8": FP8}
SCHEMES = {
    name: Format(_GRIDS[each.grid], each.scales, each.inputs, each.symmetric)
    for name, each in schemes.TABLE.items()
}


def _search(loss: Callable[[jax.Array], jax.Array], shape: tuple[int, ...]) -> jax.Array:
    """Returns the share of each range that has the least loss, from coarse steps and fine ones."""
    coarse = [(share, False) for share in _COARSE]
    trials = jnp.array(coarse + [(sign * step, True) for step in _FINE for sign in (1, -1)])

    def attempt(state: tuple[jax.Array, jax.Array], trial: jax.Array) -> tuple[Any, None]:
        (best, least), share = state, trial[0] + trial[1] * state[0]
        error = loss(share)
        return (jnp.where(error < least, share, best), jnp.minimum(error, least)), None

    start = jnp.ones(shape, jnp.float32), jnp.full(shape, jnp.inf, jnp.float32)
    return jax.lax.scan(attempt, start, trials)[0][0]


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
