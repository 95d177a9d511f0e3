"""What a layer that was quantized after training does to its input."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jaxcomp.numerics import scales
from pallas_kernels.grids import FP4, FP8, Grid


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["smoothing", "scale"],
    meta_fields=["grid", "group_size"],
)
@dataclasses.dataclass(frozen=True, eq=False)
class InputRounding:
    """Divides tokens by `smoothing`, and rounds them. For a stack, the arrays lead with its axes.

    Attributes:
      smoothing: a power of two for each input feature, or None.
      scale: one calibrated step, or None for steps that are found at run time. With groups, it is
        NVFP4's: the unit of their float8 steps.
      grid: the codes, or None to leave the tokens unrounded.
      group_size: how many features share a step, if not all of a token's.
    """

    smoothing: jax.Array | None
    scale: jax.Array | None
    grid: Grid | None
    group_size: int | None = None

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """Returns what the layer multiplies, given [..., features]."""
        x = tokens.astype(jnp.float32)
        if self.smoothing is not None:
            x = x / self.smoothing
        if self.grid is not None:
            if self.group_size is not None:
                x = x.reshape(*x.shape[:-1], -1, self.group_size)
            x = straight_through(x, self._rounded(jax.lax.stop_gradient(x), self.grid))
        return x.astype(tokens.dtype).reshape(tokens.shape)

    def _rounded(self, x: jax.Array, grid: Grid) -> jax.Array:
        step = self._step(abs(x).max(-1, keepdims=True), grid)
        return grid.nearest(x / step) * step

    def _step(self, peak: jax.Array, grid: Grid) -> jax.Array:
        if self.scale is None:
            return mx_scale(peak) if grid == FP4 else scales.symmetric_scale(peak, grid, peak.dtype)
        unit = self.scale.astype(peak.dtype)
        return unit if self.group_size is None else unit * nv_scale(peak / FP4.high / unit)


@jax.custom_jvp
def straight_through(x: jax.Array, rounded: jax.Array) -> jax.Array:
    """Returns `rounded`, with the gradient of `x`."""
    return rounded


straight_through.defjvp(lambda primals, tangents: (primals[1], tangents[0]))


def mx_scale(peak: jax.Array) -> jax.Array:
    """MXFP4's usual step: the power of two that brings a group's peak to from 3.5 up to 7."""
    peak = jnp.maximum(peak, scales.smallest(peak.dtype))
    below = scales.power_of_two(peak)
    return below * jnp.where(peak >= 1.75 * below, 0.5, 0.25)


def nv_scale(step: jax.Array) -> jax.Array:
    """The nearest positive value of float8_e4m3fn."""
    return jnp.maximum(FP8.nearest(step), scales.smallest(jnp.float8_e4m3fn))
