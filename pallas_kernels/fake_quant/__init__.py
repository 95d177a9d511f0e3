"""Fake quantization with learned step, range and exponent."""

from pallas_kernels.fake_quant.op import fake_quant

__all__ = ["fake_quant"]
