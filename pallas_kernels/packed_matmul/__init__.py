"""Multiplication by packed weights."""

from pallas_kernels.packed_matmul.op import packed_matmul

__all__ = ["packed_matmul"]
