"""A call of the packed product, and the kernels that may take it."""

import dataclasses
import functools
import math
from typing import Any, Self

import jax
import numpy as np

from pallas_kernels import kernel
from pallas_kernels.devices import BLACKWELL, HOPPER
from pallas_kernels.grids import FP8, INT4, INT8, Grid
from pallas_kernels.kernel import Kernel, Run, variations
from pallas_kernels.packed_matmul import reference
from pallas_kernels.packing import WORD

FEW_TOKENS = 64
ROW_WORDS = 4  # Mosaic GPU copies rows that start on 16 bytes. Others are padded first.
_SMALL_WEIGHT = 2**22


@dataclasses.dataclass(frozen=True)
class Tiles:
    """The most tokens and the outputs of one block. The others are for GPUs.

    Attributes:
        inputs: Those of one step along the summed axis.
        stages: The steps whose operands are on chip or on their way.
        blocks: The summed axis is split until there are about so many blocks.
        tensor_memory: Whether it uses Blackwell's tensor cores, and not Hopper's.
    """

    tokens: int
    outputs: int
    inputs: int = 128
    stages: int = 3
    blocks: int = 1024
    tensor_memory: bool = False


def _mosaic_tiles(is_few: bool, tensor_memory: bool) -> tuple[Tiles, ...]:
    """Several blocks fit on one core, so that one expands weights while another multiplies."""
    if is_few:
        first = Tiles(FEW_TOKENS, 128 if tensor_memory else 64, 128, 4, 768, tensor_memory)
        return first, *variations(first, stages=(2, 6), blocks=(256, 1536))
    first = Tiles(128, 128, 128, 2, 256, tensor_memory)
    wide = dataclasses.replace(first, tokens=256, outputs=128 if tensor_memory else 64)
    return first, wide, *variations(first, stages=(3,), blocks=(1,))


@dataclasses.dataclass(frozen=True)
class Case(kernel.Case):
    """[tokens, inputs] by an [outputs, inputs] weight, or by one of `experts` such weights."""

    tokens: int
    inputs: int
    outputs: int
    grid: Grid
    group: int
    dtype: str = "bfloat16"
    experts: int = 0
    scale_dtype: str = "bfloat16"
    zero_dtype: str | None = None

    @property
    def is_few(self) -> bool:
        """Whether reading the weights is the limit, and not arithmetic."""
        return self.tokens <= FEW_TOKENS * max(self.experts, 1)

    @property
    def variant(self) -> str:
        rows = "few" if self.is_few else "many"
        name = "expert_matmul" if self.experts else "packed_matmul"
        return f"{name}, {rows} tokens, {self.dtype} by {self.grid.name}"

    @property
    def size(self) -> str:
        stack = f"{self.experts} of " if self.experts else ""
        shapes = f"[{self.tokens}, {self.inputs}] by {stack}[{self.outputs}, {self.inputs}]"
        return f"{shapes}, groups of {self.group}{' with zero points' * bool(self.zero_dtype)}"

    @property
    def tolerance(self) -> float:
        return 1e-4 if self.dtype == "float32" else 2e-3

    @property
    def flops(self) -> int:
        return 2 * self.tokens * self.inputs * self.outputs

    def bytes_moved(self, operands: Any, result: Any) -> int:
        if self.experts:  # Only the experts that have a token are read.
            used = min(self.tokens, self.experts)
            operands = operands[0], jax.eval_shape(_first(used), operands[1:4])
        return super().bytes_moved(operands, result)

    def kernels(self) -> list[Kernel]:
        is_large = self.outputs * self.inputs * max(self.experts, 1) > _SMALL_WEIGHT
        # Each tile of tokens expands the weight again, and float32 takes several products.
        gains = self.is_few and self.dtype != "float32"
        is_aligned = self.inputs * self.grid.bits % (WORD * ROW_WORDS) == 0
        found = []
        for capability in (HOPPER, BLACKWELL):
            first, *others = _mosaic_tiles(self.is_few, capability == BLACKWELL)
            found.append(
                Kernel(
                    "mosaic_gpu",
                    first,
                    (*others,),
                    None,
                    (capability,),
                    is_large and is_aligned,
                    gains,
                )
            )
        if self.experts:
            return found
        half = "that kernel takes float32 and bfloat16" if self.dtype == "float16" else None
        other = None if self.grid in (INT4, INT8) else "Triton's kernel takes int4 and int8 codes"
        triton, tpu = Tiles(FEW_TOKENS, 128), Tiles(256, 256)
        others = [*variations(triton, outputs=(64,), blocks=(512, 2048))]
        return [
            *found,
            Kernel("triton", triton, (*others,), other or half, suits=is_large, gains=gains),
            Kernel("tpu", tpu, variations(tpu, tokens=(128,), outputs=(128, 512)), half),
        ]

    def small(self) -> Self:
        experts, step = min(self.experts, 3), Tiles.inputs
        # As many tokens as fill the same height of tile, but not whole.
        each = -(-self.tokens // max(self.experts, 1))
        tokens = max(1 << (each - 1).bit_length(), 8) - 1 if self.is_few else 263
        # More steps than there are stages, with the same runs of words in a group.
        inputs = 9 * step + step // 2 if self.group <= step // 2 else 9 * step
        group = inputs if self.group == self.inputs else math.gcd(self.group, step)
        shape: dict[str, Any] = {
            "tokens": tokens * max(experts, 1),
            "inputs": math.lcm(inputs, group),
        }
        return dataclasses.replace(self, outputs=300, group=group, experts=experts, **shape)

    def operands(self, rng: np.random.Generator) -> tuple[Any, ...]:
        rows = (self.experts, self.outputs) if self.experts else (self.outputs,)
        words = rng.integers(
            2**WORD, size=(*rows, self.inputs * self.grid.bits // WORD), dtype=np.uint32
        )
        if self.grid == FP8:
            words &= np.uint32(0xF7F7F7F7)  # No NaN.
        groups = *rows, self.inputs // self.group
        scale = ((1 + rng.random(groups, np.float32)) / self.grid.high).astype(self.scale_dtype)
        zero = rng.integers(-2, 2, groups).astype(self.zero_dtype) if self.zero_dtype else None
        x = rng.standard_normal((self.tokens, self.inputs), np.float32).astype(self.dtype)
        if not self.experts:
            return x, words, scale, zero
        return x, words, scale, zero, (rng.permutation(self.tokens) % self.experts).astype(np.int32)

    def call(self, run: Run, *operands: Any) -> Any:
        op = reference.expert_matmul if self.experts else reference.matmul
        return run(op, *operands, grid=self.grid, precision=self._precision)

    def in_float(self, *operands: Any) -> tuple[Any, ...] | None:
        if self.experts:
            return None
        x, words, scale, zero = operands
        weight = reference.to_values(reference.to_codes(words, self.grid, self.inputs), scale, zero)
        return (
            functools.partial(reference.product, precision=self._precision),
            x,
            weight.astype(x.dtype),
        )

    @property
    def _precision(self) -> str | None:
        return "highest" if self.dtype == "float32" else None


def _first(count: int) -> Any:
    return functools.partial(jax.tree.map, lambda stack: stack[:count])
