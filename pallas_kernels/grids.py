"""The fixed grids that codes lie on, in operations that every back end has."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

Rounding = Callable[[jax.Array], jax.Array]

_EXPONENT = np.int32(0x7F800000)


class _Float(NamedTuple):
    """A small floating type, with `steps` values from one power of two up to the next."""

    greatest: float
    least_normal: float
    steps: int


_FLOATS = {4: _Float(6.0, 1.0, 2), 8: _Float(448.0, 2.0**-6, 8)}


def round_half_even(value: jax.Array) -> jax.Array:
    """`jnp.rint`, which Triton lacks."""
    below = jnp.floor(value)
    # Compare, and do not subtract: `value - below` may fuse with the product that made `value`,
    # and then it would see an unrounded product and miss the tie.
    half = below + 0.5
    odd = jnp.floor(below * 0.5) * 2 != below
    return jnp.where((value > half) | ((value == half) & odd), below + 1, below)


@dataclasses.dataclass(frozen=True)
class Grid:
    """The values that a code of `bits` bits can take. By default, the signed integers.

    Attributes:
      floating: whether they are those of float8_e4m3fn or float4_e2m1fn.
      levels: a table of them, in rising order.
    """

    bits: int
    floating: bool = False
    levels: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        if self.floating and self.bits not in _FLOATS:
            raise ValueError(f"A floating grid has 4 or 8 bits, not {self.bits}.")

    @property
    def name(self) -> str:
        """Such as "int4", "fp8" or "iq4"."""
        return f"{'iq' if self.levels else 'fp' if self.floating else 'int'}{self.bits}"

    @property
    def low(self) -> float:
        if self.levels is not None:
            return float(self.levels[0])
        return -self.high if self.floating else -(2.0 ** (self.bits - 1))

    @property
    def high(self) -> float:
        if self.levels is not None:
            return float(self.levels[-1])
        return _FLOATS[self.bits].greatest if self.floating else 2.0 ** (self.bits - 1) - 1

    def nearest(self, value: jax.Array, rint: Rounding = jnp.rint) -> jax.Array:
        """Rounds float32 values to the grid. Ties go to even, or down in a table. Ends saturate."""
        value = jnp.minimum(jnp.maximum(value, self.low), self.high)
        if self.levels is not None:
            found = jnp.minimum(value, self.low)  # It keeps a NaN.
            for below, above in itertools.pairwise(self.levels):
                found = jnp.where(value > (below + above) / 2, float(above), found)
            return found
        if not self.floating:
            return rint(value)
        # Not a cast: an A100 has none, and XLA may drop a cast that is undone at once.
        step = self.spacing(value)
        return rint(value / step) * step

    def spacing(self, value: jax.Array) -> jax.Array | float:
        """How far the grid's values lie apart near these. For a table, that is its least gap."""
        if self.levels is not None:
            return float(np.diff(self.levels).min())
        if not self.floating:
            return 1.0
        exponent = jax.lax.bitcast_convert_type(value, jnp.int32) & _EXPONENT
        _, least_normal, steps = _FLOATS[self.bits]
        power = jax.lax.bitcast_convert_type(exponent, jnp.float32)
        return jnp.maximum(power, least_normal) / steps

    def decode(self, stored: jax.Array) -> jax.Array:
        """Returns the float32 code for each int32 below 2 ** bits. FP8's NaN becomes 480."""
        if self.levels is not None:
            found = jnp.full(stored.shape, self.low, jnp.float32)
            for index, level in enumerate(self.levels[1:], 1):
                found = jnp.where(stored == index, float(level), found)
            return found
        if not self.floating:
            return stored.astype(jnp.float32) + self.low
        (_, least_normal, steps), sign = _FLOATS[self.bits], 2 ** (self.bits - 1)
        # Moved to a float32's exponent and fraction, all but the subnormal codes are right.
        bits = (stored & (sign - 1)) * (2**23 // steps) + np.float32(least_normal / 2).view("i4")
        normal = jax.lax.bitcast_convert_type(bits, jnp.float32)
        size = jnp.minimum(normal, 2 * normal - least_normal)
        return jnp.where(stored >= sign, -size, size)

    def encode(
        self, value: jax.Array, scale: jax.Array, zero: jax.Array, rint: Rounding = jnp.rint
    ) -> jax.Array:
        """Returns the code for which `(code - zero) * scale` is nearest to `value`."""
        return self.nearest(value / scale + zero, rint)


INT4, INT8, FP4, FP8 = Grid(4), Grid(8), Grid(4, floating=True), Grid(8, floating=True)
# The table of GGUF's IQ4 types.
IQ4 = Grid(4, levels=(-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))
