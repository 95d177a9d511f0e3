"""GGUF's block types. Their scales are float16, or small integers under a float16 super-scale."""

import dataclasses
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.numerics import scales
from jaxcomp.numerics.formats import Format
from jaxcomp.numerics.scales import Groups, Scales

SUPER_BLOCK = 256
# The search puts a group's ends this far beyond the grid's, in sixteenths of the grid or, on
# grids of fewer codes, in steps. The first trial is the plain one.
_BEYOND = 0, -1, -0.7, -0.35, 0.3, 0.6, 0.9, 1.2, 1.6
_BOTH_BEYOND = (0, 0), *itertools.product((-0.25, 0.25, 0.7), repeat=2)
# It then tries these neighbours of the nearest integer scale, and of the minimum with it.
_NEIGHBOURS = (0, 0), (1, 1), (-1, -1), (0, 1), (0, -1)


@dataclasses.dataclass(frozen=True)
class GgufFormat(Format):
    """A symmetric type has signed scales, which give a group's peak the grid's longer side.

    The others have a minimum in place of a zero point.

    Attributes:
      scale_bits: those of an integer scale or minimum, or None for float16 ones.
    """

    scale_bits: int | None = None

    @property
    def block(self) -> int:
        return SUPER_BLOCK if self.scale_bits else super().block

    def is_narrow(self, dtype: Any) -> bool:
        return True

    def nbytes(self, shape: tuple[int, int], dtype: Any) -> int:
        outputs, inputs = shape
        scale_bits = 16 * inputs // self.block + (self.scale_bits or 0) * self.groups(inputs)
        return outputs * (inputs * self.grid.bits + scale_bits * (2 - self.symmetric)) // 8

    def reach(self, dtype: Any) -> tuple[float, float]:
        least, greatest = super().reach(jnp.float16)
        # A minimum is not multiplied by a code.
        reach = greatest if self.symmetric else greatest / self.grid.high
        return least, reach * (2 ** (self.scale_bits - 1) if self.scale_bits else 1)

    @property
    def _unit(self) -> float:
        return max((self.grid.high - self.grid.low + 1) / 16, 1)

    def fit(self, weight: jax.Array, dtype: Any, importance: jax.Array | None = None) -> Scales:
        assert self.group_size is not None
        groups = Groups.of(weight, self.group_size, importance)
        if self.symmetric:
            return self._stored(groups, self._signed_scale(groups))
        return self._stored_with_minimum(groups, *self._scale_and_minimum(groups))

    def _signed_scale(self, groups: Groups) -> jax.Array:
        """Each trial rounds the group, and fits a scale to those codes by least squares."""
        x, grid = groups.values, self.grid
        peak = _signed_peak(x, 0)
        peak = jnp.where(peak == 0, scales.smallest(x.dtype), peak)
        if groups.importance is None:
            return peak / grid.low

        def attempt(code: jax.Array) -> tuple[jax.Array, jax.Array]:
            codes = grid.nearest(x * (code / peak))
            products, squares = groups.sums(x * codes, codes * codes)
            scale = jnp.where(squares > 0, products / squares, peak / code)
            return -scale * products, scale

        ends = [grid.low - self._unit * beyond for beyond in _BEYOND]
        if grid.levels is not None:  # Its two sides differ in more than their length.
            ends += [grid.high + self._unit * beyond for beyond in _BEYOND[::2]]
        return scales.least(attempt, ends)

    def _scale_and_minimum(self, groups: Groups) -> tuple[jax.Array, jax.Array]:
        """The same for a line. No minimum is above 0, since an integer one has no sign."""
        x, top = groups.values, self.grid.high - self.grid.low
        low = jnp.minimum(x.min(0), 0)
        span = jnp.maximum(x.max(0) - low, scales.smallest(x.dtype))
        if groups.importance is None:
            return span / top, low
        total, (sum_x,) = groups.importance.sum(0), groups.sums(x)

        def attempt(beyond: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
            step = span / (top + beyond.sum())
            start = low + beyond[0] * step
            codes = jnp.rint((x - start) / step).clip(0, top)
            sum_c, squares, products = groups.sums(codes, codes * codes, codes * x)
            slope = (total * products - sum_c * sum_x) / (total * squares - sum_c**2)
            is_line = (slope > step / 2) & (slope < step * 2)
            scale = jnp.where(is_line, slope, step)
            minimum = jnp.minimum(jnp.where(is_line, (sum_x - slope * sum_c) / total, start), 0)
            error = scale * (scale * squares + 2 * (minimum * sum_c - products))
            return error + minimum * (minimum * total - 2 * sum_x), (scale, minimum)

        return scales.least(attempt, self._unit * np.array(_BOTH_BEYOND))

    def _stored(self, groups: Groups, scale: jax.Array) -> Scales:
        if self.scale_bits is None:
            return Scales(_half(scale))
        most = 2 ** (self.scale_bits - 1)
        shared, unit = self._super(scale, -most)
        nearest = jnp.rint(scale / unit)

        def integer(move: Any) -> jax.Array:
            moved = (nearest + move).clip(-most, most - 1)
            return jnp.where(moved == 0, 1, moved)  # GPTQ divides by it.

        def attempt(move: jax.Array) -> tuple[jax.Array, jax.Array]:
            return groups.error(self.grid, integer(move) * unit), integer(move)

        own = integer(0) if groups.importance is None else scales.least(attempt, (0, 1, -1))
        return Scales(own.astype(jnp.int8), super_scale=shared)

    def _stored_with_minimum(self, groups: Groups, scale: jax.Array, minimum: jax.Array) -> Scales:
        if self.scale_bits is None:
            return Scales(_half(scale), minimum=minimum.astype(jnp.float16))
        most = 2**self.scale_bits - 1
        (shared, unit), (shared_low, low) = self._super(scale, most), self._super(minimum, most)
        nearest = jnp.rint(scale / unit), jnp.rint(minimum / low)

        def integers(move: Any) -> tuple[jax.Array, jax.Array]:
            return (nearest[0] + move[0]).clip(1, most), (nearest[1] + move[1]).clip(0, most)

        def attempt(move: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
            step, start = integers(move)
            zero = self.grid.low - start * low / (step * unit)
            return groups.error(self.grid, step * unit, zero), (step, start)

        own = integers((0, 0)) if groups.importance is None else scales.least(attempt, _NEIGHBOURS)
        return Scales(own[0].astype(jnp.int8), None, shared, own[1].astype(jnp.int8), shared_low)

    def _super(self, values: jax.Array, code: int) -> tuple[jax.Array, jax.Array]:
        """The float16 that makes each super-block's peak this integer, and that for each group."""
        count = self.groups(SUPER_BLOCK)
        shared = _half(_signed_peak(values.reshape(len(values), -1, count), 2) / code)
        return shared, jnp.repeat(shared.astype(jnp.float32), count, 1)


def _signed_peak(x: jax.Array, axis: int) -> jax.Array:
    low, high = x.min(axis), x.max(axis)
    return jnp.where(high > -low, high, low)


def _half(scale: jax.Array) -> jax.Array:
    """Never 0. A subnormal is rounded away from it, as its few digits would otherwise clip."""
    tiny = scales.smallest(jnp.float16)
    size = jnp.maximum(jnp.ceil(abs(scale) / tiny), 1) * tiny
    # Without the barrier, XLA may drop this cast and the next.
    return jax.lax.optimization_barrier(jnp.copysign(size, scale).astype(jnp.float16))
