"""The fixed grids that codes lie on, in operations that every back end has."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

Rounding = Callable[[jax.Array], jax.Array]

_EXPONENT = np.int32(0x7F800000)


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
    """The signed integers of `bits` bits or, if `floating`, the values of float8_e4m3fn."""

    bits: int
    floating: bool = False

    def __post_init__(self) -> None:
        if self.floating and self.bits != 8:
            raise ValueError(f"The only floating grid has 8 bits, not {self.bits}.")

    @property
    def low(self) -> float:
        return -448.0 if self.floating else -(2.0 ** (self.bits - 1))

    @property
    def high(self) -> float:
        return 448.0 if self.floating else 2.0 ** (self.bits - 1) - 1

    def nearest(self, value: jax.Array, rint: Rounding = jnp.rint) -> jax.Array:
        """Rounds float32 values to the grid. Ties go to even, and the ends saturate."""
        value = jnp.minimum(jnp.maximum(value, self.low), self.high)
        if not self.floating:
            return rint(value)
        # Not a cast: an A100 has none, and XLA may drop a cast that is undone at once.
        exponent = jax.lax.bitcast_convert_type(value, jnp.int32) & _EXPONENT
        step = jnp.maximum(jax.lax.bitcast_convert_type(exponent, jnp.float32), 2.0**-6) / 8
        return rint(value / step) * step

    def encode(
        self, value: jax.Array, scale: jax.Array, zero: jax.Array, rint: Rounding = jnp.rint
    ) -> jax.Array:
        """Returns the code for which `(code - zero) * scale` is nearest to `value`."""
        return self.nearest(value / scale + zero, rint)


INT4, INT8, FP8 = Grid(4), Grid(8), Grid(8, floating=True)
