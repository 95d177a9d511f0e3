"""The scales of a quantized matrix as they are stored, and what all ways of choosing them share."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.grids import Grid

T = TypeVar("T")


class Scales(NamedTuple):
    """Each is [..., outputs, groups], with size 1 on the axes whose rows share it.

    A code stands for `(code - zero) * scale * super_scale` or, with a minimum, for
    `(code - grid.low) * scale * super_scale + minimum * super_minimum`. None is left out.

    Attributes:
      scale: one for each group of inputs.
      zero: int8 zero points.
      super_scale: one for each run of groups, or for the whole matrix.
      minimum: in the shape of `scale`.
      super_minimum: in the shape of `super_scale`.
    """

    scale: jax.Array
    zero: jax.Array | None = None
    super_scale: jax.Array | None = None
    minimum: jax.Array | None = None
    super_minimum: jax.Array | None = None

    def expand(self, grid: Grid) -> tuple[jax.Array, jax.Array | None]:
        """One scale and zero for each group, such that a code is `(code - zero) * scale`."""
        scale = _product(self.scale, self.super_scale)
        if self.minimum is not None:
            return scale, grid.low - _product(self.minimum, self.super_minimum) / scale
        return scale, None if self.zero is None else self.zero.astype(jnp.float32)

    def for_kernels(self, grid: Grid) -> tuple[jax.Array, jax.Array | None]:
        """`expand`, but a plain scale and zero point keep their dtypes, and so are not copied."""
        is_plain = self.super_scale is None and self.minimum is None
        return (self.scale, self.zero) if is_plain else self.expand(grid)


def _product(own: jax.Array, shared: jax.Array | None) -> jax.Array:
    if shared is None:
        return own.astype(jnp.float32)
    runs = own.astype(jnp.float32).reshape(*own.shape[:-1], shared.shape[-1], -1)
    return (runs * shared.astype(jnp.float32)[..., None]).reshape(own.shape)


def least(
    attempt: Callable[[jax.Array], tuple[jax.Array, T]], trials: Sequence[Any] | np.ndarray
) -> T:
    """For each group, the first result of least error. `attempt(trial)` returns both."""

    def step(best: tuple[jax.Array, T], trial: jax.Array) -> tuple[Any, None]:
        new = attempt(trial)
        return jax.tree.map(lambda x, y: jnp.where(new[0] < best[0], x, y), new, best), None

    listed = jnp.asarray(trials, jnp.float32)
    error, result = jax.eval_shape(attempt, listed[0])
    # If no error is finite, neither is the result.
    unknown = jax.tree.map(lambda x: jnp.full(x.shape, jnp.nan, x.dtype), result)
    return jax.lax.scan(step, (jnp.full(error.shape, jnp.inf, error.dtype), unknown), listed)[0][1]


class Groups(NamedTuple):
    """A matrix as [group size, outputs, groups]. A CPU sums short groups fastest on that axis.

    Attributes:
      importance: [group size, 1, groups], the weight of each input's squared error, if any.
    """

    values: jax.Array
    importance: jax.Array | None

    @classmethod
    def of(cls, weight: jax.Array, size: int, importance: jax.Array | None) -> "Groups":
        def split(matrix: jax.Array) -> jax.Array:
            return jnp.moveaxis(matrix.reshape(len(matrix), -1, size), 2, 0)

        return cls(split(weight), None if importance is None else split(importance[None]))

    def sums(self, *terms: jax.Array) -> list[jax.Array]:
        """The weighted sum of each term over each group, all in one pass."""
        assert self.importance is not None
        weighted = [term * self.importance for term in terms]
        zeros = [jnp.float32(0)] * len(terms)
        return jax.lax.reduce(weighted, zeros, lambda x, y: jax.tree.map(jnp.add, x, y), (0,))

    def error(self, grid: Grid, scale: jax.Array, zero: Any = 0) -> jax.Array:
        """That of rounding each group to nearest."""
        rounded = (grid.encode(self.values, scale, zero) - zero) * scale
        return self.sums(jnp.square(self.values - rounded))[0]


def storable(scale: jax.Array, dtype: Any) -> jax.Array:
    """Returns, in float32, the nearest positive scale that `dtype` holds."""
    scale = jnp.maximum(scale, smallest(dtype))
    if dtype == scale.dtype:
        return scale
    # Without the barrier, XLA may drop both casts.
    return jax.lax.optimization_barrier(scale.astype(dtype)).astype(jnp.float32)


def smallest(dtype: Any) -> float:
    """The least scale that is ever stored in this dtype."""
    return max(float(jnp.finfo(dtype).smallest_subnormal), 2.0**-100)


def symmetric_scale(peak: jax.Array, grid: Grid, dtype: Any) -> jax.Array:
    """The step that spans -peak to peak. For int4 it is peak / 7.5, so that -8 is used."""
    return storable(peak / ((grid.high - grid.low) / 2), dtype)


def power_of_two(x: jax.Array) -> jax.Array:
    """The greatest that is at most a positive float32."""
    return jax.lax.bitcast_convert_type(x.view(jnp.int32) & 0x7F800000, jnp.float32)
