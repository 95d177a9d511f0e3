"""What a layer that was quantized after training does to its input."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jaxcomp.numerics import formats
from pallas_kernels.grids import Grid


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["smoothing", "scale"], meta_fields=["grid"]
)
@dataclasses.dataclass(frozen=True, eq=False)
class InputRounding:
    """Divides tokens by `smoothing`, and rounds them. For a stack, the arrays lead with its axes.

    Attributes:
      smoothing: a power of two for each input feature, or None.
      scale: one calibrated step, or None for a step per token.
      grid: the codes, or None to leave the tokens unrounded.
    """

    smoothing: jax.Array | None
    scale: jax.Array | None
    grid: Grid | None

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """Returns what the layer multiplies, given [..., features]."""
        x = tokens.astype(jnp.float32)
        if self.smoothing is not None:
            x = x / self.smoothing
        if self.grid is not None:
            if self.scale is None:
                scale = formats.symmetric_scale(abs(x).max(-1, keepdims=True), self.grid, x.dtype)
            else:
                scale = self.scale.astype(x.dtype)
            x = self.grid.nearest(x / scale) * scale
        return x.astype(tokens.dtype)
