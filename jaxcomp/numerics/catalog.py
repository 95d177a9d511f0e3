"""The `Format` of each named scheme."""

from jaxcomp.numerics import schemes
from jaxcomp.numerics.formats import Format, SquareBlocks
from jaxcomp.numerics.fp4_formats import Mxfp4, Nvfp4
from jaxcomp.numerics.gguf_formats import GgufFormat
from pallas_kernels.grids import FP4, FP8, IQ4, Grid

_GRIDS = {"fp4": FP4, "fp8": FP8, "iq4": IQ4} | {f"int{n}": Grid(n) for n in range(2, 9)}
_KINDS = {
    "plain": Format,
    "square": SquareBlocks,
    "nvfp4": Nvfp4,
    "mxfp4": Mxfp4,
    "gguf": GgufFormat,
}


def _format(name: str, x: schemes.Scheme) -> Format:
    more = {} if x.scale_bits is None else {"scale_bits": x.scale_bits}
    grid = _GRIDS[x.grid]
    return _KINDS[x.kind](grid, x.scales, x.inputs, x.symmetric, x.group_size, name, **more)


SCHEMES = {name: _format(name, scheme) for name, scheme in schemes.TABLE.items()}
