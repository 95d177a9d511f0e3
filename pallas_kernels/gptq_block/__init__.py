"""The sequential core of GPTQ: one block of columns, each rounded in view of the last."""

from pallas_kernels.gptq_block.op import gptq_block

__all__ = ["gptq_block"]
