"""Integer codes packed at their true width."""

from pallas_kernels.packing.reference import pack, unpack

__all__ = ["pack", "unpack"]
