"""A call of encoding or decoding, and the kernels that may take it."""

import dataclasses
from typing import Any, Literal, Self

import numpy as np

from pallas_kernels import kernel
from pallas_kernels.bucket_codes import reference
from pallas_kernels.bucket_codes.reference import BUCKET
from pallas_kernels.kernel import Kernel, Run
from pallas_kernels.packing import WORD


@dataclasses.dataclass(frozen=True)
class Tiles:
    """The buckets of one block, and Triton's warps."""

    buckets: int
    warps: int = 1


_KERNELS = [
    Kernel("mosaic_gpu", Tiles(32), (Tiles(64),)),
    Kernel("triton", Tiles(4), (Tiles(8), Tiles(16, 4))),
    Kernel("tpu", Tiles(512), (Tiles(256), Tiles(1024))),
]


@dataclasses.dataclass(frozen=True)
class Case(kernel.Case):
    """This many buckets, with codes of `bits` bits."""

    direction: Literal["encode", "decode"]
    buckets: int
    bits: int

    @property
    def variant(self) -> str:
        return f"bucket_codes, {self.direction}"

    @property
    def size(self) -> str:
        return f"{self.buckets} buckets, {self.bits} bits"

    @property
    def tolerance(self) -> float:
        return 1e-2 if self.direction == "encode" else 1e-5

    def kernels(self) -> list[Kernel]:
        return _KERNELS

    def small(self) -> Self:
        return dataclasses.replace(self, buckets=601)

    def operands(self, rng: np.random.Generator) -> tuple[Any, ...]:
        levels = np.linspace(0, 1, 2 ** (self.bits - 1), dtype=np.float32) ** 2
        if self.direction == "encode":
            values = rng.standard_normal((self.buckets, BUCKET), np.float32)
            return values, levels, rng.integers(2**WORD, size=2, dtype=np.uint32)
        words = rng.integers(
            2**WORD, size=(self.buckets, self.bits * BUCKET // WORD), dtype=np.uint32
        )
        return words, rng.random(self.buckets, np.float32), levels

    def call(self, run: Run, *operands: Any) -> Any:
        return run(getattr(reference, self.direction), *operands)

    def values(self, result: Any, *operands: Any) -> Any:
        if self.direction == "decode":
            return result
        return reference.decode(result[0], result[1], operands[1])
