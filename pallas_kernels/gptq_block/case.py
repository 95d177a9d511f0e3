"""A call of the GPTQ block, and the kernels that may take it."""

import dataclasses
from typing import Any, Self

import numpy as np

from pallas_kernels import kernel
from pallas_kernels.gptq_block import reference
from pallas_kernels.grids import Grid
from pallas_kernels.kernel import Kernel, Run, variations


@dataclasses.dataclass(frozen=True)
class Tiles:
    """The outputs of one block, and Triton's warps."""

    outputs: int
    warps: int = 4


_KERNELS = [
    Kernel("mosaic_gpu", Tiles(128)),  # A thread for each output.
    Kernel("triton", Tiles(32), variations(Tiles(32), outputs=(16, 64), warps=(2,))),
    Kernel("tpu", Tiles(256), (Tiles(128), Tiles(512))),
]


@dataclasses.dataclass(frozen=True)
class Case(kernel.Case):
    """A block of [columns, outputs] weights."""

    columns: int
    outputs: int
    grid: Grid

    @property
    def variant(self) -> str:
        return "gptq_block"

    @property
    def size(self) -> str:
        return f"{self.columns} columns of {self.outputs}, {self.grid.name}"

    @property
    def tolerance(self) -> float:
        return 1e-2  # A tie that falls the other way changes a few of the codes after it.

    def kernels(self) -> list[Kernel]:
        return _KERNELS

    def small(self) -> Self:
        return dataclasses.replace(self, outputs=300)

    def operands(self, rng: np.random.Generator) -> tuple[Any, ...]:
        weight, carried = rng.standard_normal((2, self.columns, self.outputs), np.float32)
        feedback = rng.standard_normal((self.columns,) * 2, np.float32) / self.columns**0.5
        scale = (2 + rng.random(weight.shape, np.float32)) / self.grid.high
        zero = rng.integers(-1, 2, weight.shape).astype(np.float32)
        return weight, carried / 10, feedback, scale, zero

    def call(self, run: Run, *operands: Any) -> Any:
        return run(reference.solve, *operands, grid=self.grid)
