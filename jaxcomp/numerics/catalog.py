"""The `Format` of each named scheme, and its group size."""

import dataclasses

from jaxcomp.numerics import schemes
from jaxcomp.numerics.formats import Format, SquareBlocks
from jaxcomp.numerics.fp4_formats import Mxfp4, Nvfp4
from jaxcomp.numerics.gguf_formats import GgufFormat
from pallas_kernels.grids import FP4, FP8, IQ4, Grid

GROUP_SIZES = 128, 64, 32
_SMALLEST_GROUP = 16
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


def label(format_: Format) -> str:
    """The text that `parse` reads as this format, such as "q4_k" or "w4a16:64"."""
    if not is_open(SCHEMES[format_.name]) or is_open(format_):
        return format_.name
    return f"{format_.name}:{format_.group_size or format_.scales}"


def is_open(format_: Format) -> bool:
    """Whether it has groups whose size is yet to be chosen."""
    return format_.scales == "group" and format_.group_size is None


def parse(text: object) -> Format:
    """Reads the name of a scheme, which a colon and a group size may follow."""
    name, colon, size = str(text).strip().partition(":")
    group_size = int(size) if size.isdecimal() else size.lower()
    return grouped(named(name), group_size if colon else None)


def named(name: object) -> Format:
    if (known := schemes.spelled(name)) not in SCHEMES:
        raise ValueError(schemes.unknown(name))
    return SCHEMES[known]


def grouped(format_: Format, size: object) -> Format:
    """Returns a scheme's format with this group size, which may be "channel" or None."""
    if size in (None, format_.group_size or format_.scales) and size != "group":
        return format_
    if not is_open(format_):
        own = f"{format_.group_size} inputs" if format_.group_size else format_.scales
        raise ValueError(f"{format_.name} has a scale per {own}, so it takes no group size.")
    if size == "channel":
        return dataclasses.replace(format_, scales="channel")
    if type(size) is not int or size <= 0:
        raise ValueError(f"The group size is a positive number or 'channel', not {size!r}.")
    return dataclasses.replace(format_, group_size=size)


def for_width(format_: Format, inputs: int) -> Format:
    """Chooses a group size that divides this many inputs, if the format's is open."""
    if not is_open(format_):
        return format_
    most, least = GROUP_SIZES[0], _SMALLEST_GROUP
    # Multiples of 8 fill whole words, as the kernels need.
    others = *range(most, least - 1, -8), *range(most, least - 1, -1)
    sizes = (*GROUP_SIZES, *others) if inputs > most else GROUP_SIZES
    return grouped(format_, next((size for size in sizes if inputs % size == 0), inputs))
