"""A call of fake quantization, and the kernels that may take it."""

import dataclasses
from typing import Any, Literal, Self

import numpy as np

from pallas_kernels import kernel
from pallas_kernels.fake_quant import reference
from pallas_kernels.grids import Grid
from pallas_kernels.kernel import Kernel, Run, variations

_STEP = 0.25


@dataclasses.dataclass(frozen=True)
class Tiles:
    """A block's elements and its most columns. On a GPU all are powers of two.

    Attributes:
        row_columns: The most columns when each row has its own scalars.
        warps: Triton's.
    """

    size: int
    columns: int
    row_columns: int
    warps: int = 4


_MOSAIC, _TRITON, _TPU = Tiles(4096, 64, 128), Tiles(2048, 32, 256, 8), Tiles(2**17, 1024, 1024)


@dataclasses.dataclass(frozen=True)
class Case(kernel.Case):
    """Both passes, with `ends` for LSQ. `is_full` if it has the optional scalar, t or z."""

    shape: tuple[int, ...]
    dtype: str
    per: Literal["tensor", "channel", "row"]
    ends: reference.Ends | None = None
    is_full: bool = False

    @property
    def variant(self) -> str:
        kind = "LSQ" if self.ends else "non-linear" if self.is_full else "linear"
        return f"fake_quant, {kind}, per {self.per}"

    @property
    def size(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    @property
    def tolerance(self) -> float:
        return 2e-3

    def kernels(self) -> list[Kernel]:
        # On an H100, XLA was faster than Triton's linear kernels.
        gains = bool(self.ends or self.is_full)
        return [
            Kernel("mosaic_gpu", _MOSAIC, variations(_MOSAIC, size=(2048, 8192), columns=(128,))),
            Kernel(
                "triton", _TRITON, variations(_TRITON, size=(1024, 4096), warps=(4,)), gains=gains
            ),
            Kernel("tpu", _TPU, variations(_TPU, size=(2**16, 2**18), columns=(512,))),
        ]

    def small(self) -> Self:
        # Tiles are as wide as the next power of two, and a TPU's are the largest.
        columns = max(min(1 << (self.shape[-1] - 1).bit_length(), 2 * _TPU.columns) - 1, 2)
        ends = self.ends if isinstance(self.ends, Grid | None) else (-8, 7)
        return dataclasses.replace(self, shape=(_TPU.size // columns + 67, columns), ends=ends)

    def operands(self, rng: np.random.Generator) -> tuple[Any, ...]:
        # No value is near a tie or an end of the grid, where devices may rightly disagree.
        sizes = {"tensor": (), "channel": self.shape[-1:], "row": (*self.shape[:-1], 1)}[self.per]
        d = (_STEP * 2.0 ** rng.integers(-1, 2, sizes)).astype(np.float32)
        within, cotangent = rng.random((2, *self.shape), np.float32)
        x = d * (rng.integers(-9, 9, self.shape, np.int8) + 0.1 + 0.3 * within).astype(np.float32)
        scalars: list[Any] = [d if self.is_full else None] if self.ends else [7 * d, None]
        if self.is_full and not self.ends:
            x, scalars = x * abs(x), [(7 * d) ** 2, 0 * d + 0.5]
        # The backward pass has its own x, since in a network XLA cannot read one for both.
        return *(each.astype(self.dtype) for each in (x, -x, cotangent)), d, *scalars

    def call(self, run: Run, *operands: Any) -> Any:
        x, other, cotangent, *scalars = operands
        forward, backward, options = reference.passes(self.ends)
        return run(forward, x, *scalars, **options), run(
            backward, other, cotangent, *scalars, **options
        )
