"""Multiplication by packed weights."""

from pallas_kernels.packed_matmul.op import expert_matmul, packed_matmul

__all__ = ["expert_matmul", "packed_matmul"]
