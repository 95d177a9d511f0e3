"""Integer codes packed at their true width."""

from pallas_kernels.packing.reference import WORD, pack, unpack

__all__ = ["WORD", "pack", "unpack"]
