"""The number formats of post-training quantization, and how their scales are chosen."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.numerics import counts
from jaxcomp.numerics.input_rounding import InputRounding
from jaxcomp.numerics.scales import Scales, smallest, storable, symmetric_scale
from pallas_kernels.grids import INT8, Grid

# The search tries shares of a group's range: these, and then the best one's two neighbours, twice.
_COARSE = 1, 0.92, 0.84, 0.76, 0.68
_FINE = 0.04, 0.02
# Grids of 2 and 3 bits do best with more clipping, so all its steps are this much longer.
_STRIDES = {2: 2, 3: 1.5}
# The top code of 2 bits is 1, and stands for two thirds of the range. A positive weight that
# matters more than all others in its group, as those that make huge activations do, needs more.
_WIDER = {2: (1.5,)}


@dataclasses.dataclass(frozen=True)
class Format:
    """How one layer's weights and inputs are stored. It is static under jit.

    GPTQ, the memory plan and the writers know a format only through this class. Its own scales
    have the weight's dtype. A subclass stores them in another way.

    Attributes:
      grid: the codes of the weights.
      scales: what shares a weight scale: a group of inputs, an output channel, or the tensor.
      inputs: what shares an input scale. A token's or a group's is found at run time, and a
        tensor's is calibrated. None leaves inputs float.
      symmetric: whether weights go without a zero point or a minimum.
      group_size: the inputs in a group. In `catalog.SCHEMES`, None leaves it to be chosen.
      name: that of its scheme.
    """

    grid: Grid
    scales: Literal["group", "channel", "tensor"]
    inputs: Literal["token", "group", "tensor"] | None = None
    symmetric: bool = True
    group_size: int | None = None
    name: str = dataclasses.field(default="", compare=False)

    @property
    def block(self) -> int:
        """What a layer's number of inputs must be a multiple of."""
        return self.group_size or 1

    @property
    def block_rows(self) -> int:
        """How many neighbouring outputs share their groups' scales."""
        return 1

    @property
    def has_tensor_scale(self) -> bool:
        """Whether one scale serves the whole weight. Layers that read one tensor share it."""
        return self.scales == "tensor"

    @property
    def scales_rows(self) -> bool:
        """Whether a row can be multiplied by a power of two, by changing only its own scales."""
        return self.scales != "tensor"

    def is_narrow(self, dtype: Any) -> bool:
        """Whether a weight of this dtype has float16 scales, which rescaling would round again."""
        return bool(dtype == jnp.float16)

    @property
    def input_grid(self) -> Grid | None:
        """The codes of the inputs, if they are rounded."""
        return None if self.inputs is None else self.grid if self.grid.floating else INT8

    @property
    def calibrates_inputs(self) -> bool:
        """Whether rounding them takes an `input_scale`."""
        return self.inputs == "tensor"

    def input_scale(self, peak: jax.Array, dtype: Any) -> jax.Array:
        """The scale for inputs of at most this size."""
        return symmetric_scale(peak, self.input_grid or self.grid, dtype).astype(dtype)

    def rounding(self, smoothing: Any = None, scale: Any = None) -> InputRounding | None:
        """What a layer does to its input, given its smoothing and its `input_scale`."""
        if smoothing is None and self.inputs is None:
            return None
        size = self.group_size if self.inputs == "group" else None
        return InputRounding(smoothing, scale, self.input_grid, size)

    def groups(self, inputs: int) -> int:
        """The number of scales in a row of this length."""
        return inputs // (self.group_size or inputs)

    def nbytes(self, shape: tuple[int, int], dtype: Any) -> int:
        """The bytes of an [outputs, inputs] weight with its scales, as a file holds them."""
        (outputs, inputs), size = shape, np.dtype(dtype).itemsize
        scales = 1 if self.scales == "tensor" else outputs * self.groups(inputs)
        codes = outputs * counts.row_bytes(inputs, self.grid.bits)
        return codes + scales * (size + (not self.symmetric)) + size * self.calibrates_inputs

    def reach(self, dtype: Any) -> tuple[float, float]:
        """The least and the greatest that a weight's peak can be, for its scale to be stored."""
        return self.grid.high * smallest(dtype), self.grid.high * float(jnp.finfo(dtype).max)

    def fit(self, weight: jax.Array, dtype: Any, importance: jax.Array | None = None) -> Scales:
        """Chooses the scales of an [outputs, inputs] weight.

        Args:
          weight: in float32.
          dtype: the weight's own.
          importance: [inputs]. With it, scales are searched for the least squared error under
            these weights.
        """
        groups = weight.reshape(len(weight), self.groups(weight.shape[1]), -1)
        grid, axes = self.grid, (0, 1, 2) if self.scales == "tensor" else 2
        low = jnp.minimum(groups.min(axes, keepdims=True), 0)
        high = jnp.maximum(groups.max(axes, keepdims=True), 0)

        def clipped(share: Any) -> tuple[jax.Array, jax.Array]:
            if self.symmetric:
                scale = symmetric_scale(share * jnp.maximum(high, -low), grid, dtype)
                return scale, jnp.zeros_like(scale)
            scale = storable(share * (high - low) / (grid.high - grid.low), dtype)
            return scale, grid.nearest(grid.low - share * low / scale)

        def loss(share: jax.Array) -> jax.Array:
            assert importance is not None
            scale, zero = clipped(share)
            error = groups - (grid.encode(groups, scale, zero) - zero) * scale
            return (error * error * importance.reshape(groups[0].shape)).sum(axes, keepdims=True)

        best = 1.0 if importance is None else _search(loss, low.shape, grid.bits)
        scale, zero = (each[..., 0] for each in clipped(best))
        return Scales(scale.astype(dtype), None if self.symmetric else zero.astype(jnp.int8))

    def expand(self, scales: Scales) -> tuple[jax.Array, jax.Array]:
        """The float32 scale and zero point that codes are rounded against, in the same shape."""
        scale, zero = jax.lax.optimization_barrier(scales).expand(self.grid)
        return scale, jnp.zeros_like(scale) if zero is None else zero


@dataclasses.dataclass(frozen=True)
class SquareBlocks(Format):
    """A scale for each square of `group_size` inputs and outputs, repeated on each row."""

    @property
    def block_rows(self) -> int:
        return self.block

    @property
    def scales_rows(self) -> bool:
        return False

    def fit(self, weight: jax.Array, dtype: Any, importance: jax.Array | None = None) -> Scales:
        """Floating codes gain nothing from clipping, so there is no search."""
        size, outputs = self.block, len(weight)
        peaks = abs(weight).reshape(outputs, -1, size).max(2)
        peaks = jnp.pad(peaks, [(0, -outputs % size), (0, 0)]).reshape(-1, size, peaks.shape[1])
        scale = symmetric_scale(peaks.max(1), self.grid, dtype).astype(dtype)
        return Scales(jnp.repeat(scale, size, 0)[:outputs])


def _search(loss: Callable[[jax.Array], jax.Array], shape: tuple[int, ...], bits: int) -> jax.Array:
    """Returns the share of each range that has the least loss, from coarse steps and fine ones."""
    stride = _STRIDES.get(bits, 1)
    coarse = [(share + (share - 1) * (stride - 1), False) for share in _COARSE]
    coarse += [(share, False) for share in _WIDER.get(bits, ())]
    fine = [(sign * stride * step, True) for step in _FINE for sign in (1, -1)]

    def attempt(state: tuple[jax.Array, jax.Array], trial: jax.Array) -> tuple[Any, None]:
        (best, least), share = state, trial[0] + trial[1] * state[0]
        error = loss(share)
        return (jnp.where(error < least, share, best), jnp.minimum(error, least)), None

    start = jnp.ones(shape, jnp.float32), jnp.full(shape, jnp.inf, jnp.float32)
    return jax.lax.scan(attempt, start, jnp.array(coarse + fine))[0][0]
