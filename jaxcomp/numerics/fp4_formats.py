"""NVFP4 and MXFP4: four-bit floats in small groups, whose scales take one byte."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.numerics import counts, scales
from jaxcomp.numerics.formats import Format
from jaxcomp.numerics.input_rounding import mx_scale, nv_scale
from jaxcomp.numerics.scales import Groups, Scales
from pallas_kernels.grids import FP4, FP8

# How many values of float8 the search goes up from the plain scale. A group's peak then lies
# between about 3.7 and 7.5, which takes in both of the two greatest codes, 4 and 6.
_NEIGHBOURS = 0, -2, -1, 1, 2, 3, 4, 5
_FP8_ULP = 1 << 20  # In the bits of a float32.


@dataclasses.dataclass(frozen=True)
class _OneByteScales(Format):
    def nbytes(self, shape: tuple[int, int], dtype: Any) -> int:
        outputs, inputs = shape
        row = counts.row_bytes(inputs, self.grid.bits) + self.groups(inputs)
        return outputs * row + 4 * (self.has_tensor_scale + self.calibrates_inputs)

    def reach(self, dtype: Any) -> tuple[float, float]:
        return 2.0**-80, float(np.finfo(np.float32).max)


@dataclasses.dataclass(frozen=True)
class Nvfp4(_OneByteScales):
    """Scales are float8_e4m3fn, in units of one float32 `super_scale` for the tensor."""

    @property
    def has_tensor_scale(self) -> bool:
        return True

    @property
    def calibrates_inputs(self) -> bool:
        return self.inputs is not None

    def input_scale(self, peak: jax.Array, dtype: Any) -> jax.Array:
        return _unit(jnp.float32(peak))

    def fit(self, weight: jax.Array, dtype: Any, importance: jax.Array | None = None) -> Scales:
        groups = Groups.of(weight, self.block, importance)
        peak = abs(groups.values).max(0)
        unit = _unit(peak.max(keepdims=True))
        scale = plain = nv_scale(peak / FP4.high / unit)

        def attempt(places: jax.Array) -> tuple[jax.Array, jax.Array]:
            moved = plain.view(jnp.int32) + places.astype(jnp.int32) * _FP8_ULP
            scale = nv_scale(moved.view(jnp.float32))
            return groups.error(self.grid, scale * unit), scale

        if importance is not None:
            scale = scales.least(attempt, _NEIGHBOURS)
        return Scales(scale.astype(jnp.float8_e4m3fn), super_scale=unit)


def _unit(peak: jax.Array) -> jax.Array:
    """One in which this peak can still be the code 4.

    It is a power of two, so its reciprocal, which files hold, is exact, and so is each weight in
    bfloat16.
    """
    return 2 * scales.power_of_two(scales.storable(peak / (4 * FP8.high), jnp.float32))


@dataclasses.dataclass(frozen=True)
class Mxfp4(_OneByteScales):
    """Scales are powers of two, as float8_e8m0fnu."""

    def fit(self, weight: jax.Array, dtype: Any, importance: jax.Array | None = None) -> Scales:
        groups = Groups.of(weight, self.block, importance)
        scale = plain = mx_scale(abs(groups.values).max(0))

        def attempt(factor: jax.Array) -> tuple[jax.Array, jax.Array]:
            return groups.error(self.grid, plain * factor), plain * factor

        if importance is not None:
            scale = scales.least(attempt, (1, 0.5, 2))
        return Scales(scale.astype(jnp.float8_e8m0fnu))
