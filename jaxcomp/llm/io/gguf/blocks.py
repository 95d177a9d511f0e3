"""Lays the codes and scales of a weight out as GGUF's blocks. Nothing is rounded."""

from collections.abc import Callable
from typing import NamedTuple

import gguf
import numpy as np

from jaxcomp.numerics import catalog
from jaxcomp.numerics.formats import Format
from jaxcomp.numerics.quantized_array import QuantizedArray

# The weights that are unpacked at a time. They fit a CPU's cache.
_CHUNK = 2**19


class _Blocks(NamedTuple):
    """Each is uint8 [blocks, n]: the unsigned codes, and the bytes of the fields of `Scales`."""

    codes: np.ndarray
    scale: np.ndarray
    super_scale: np.ndarray
    minimum: np.ndarray
    super_minimum: np.ndarray

    @property
    def dmin(self) -> np.ndarray:
        """GGUF subtracts its integer minimums, so their float16 factor has the other sign."""
        return self.super_minimum ^ np.array([0, 0x80], np.uint8)


def _field(values: np.ndarray, bits: int, stride: int, shift: int = 0) -> np.ndarray:
    """Packs `bits` bits of each value, from bit `shift` up. Values `stride` apart share a byte."""
    runs = ((values >> shift) & (2**bits - 1)).reshape(len(values), -1, 8 // bits, stride)
    packed = runs[:, :, 0].copy()
    for place in range(1, 8 // bits):
        packed |= runs[:, :, place] * np.uint8(2 ** (bits * place))
    return packed.reshape(len(values), -1)


def _five_bits(x: _Blocks) -> list[np.ndarray]:
    high = np.packbits(x.codes & 16, bitorder="little").reshape(len(x.codes), -1)
    return [high, _field(x.codes, 4, 16)]


def _six_bit_pairs(x: _Blocks) -> list[np.ndarray]:
    """Four scales and four minimums lend their spare bits to the top of the other four."""
    both = x.scale, x.minimum
    first = [each[:, :4] | (each[:, 4:] >> 4 << 6) for each in both]
    rest = _field(np.concatenate([each[:, 4:] for each in both], 1), 4, 4)
    return [x.super_scale, x.dmin, *first, rest]


def _q3_k(x: _Blocks) -> list[np.ndarray]:
    scale = x.scale + np.uint8(32)
    codes = _field(x.codes, 1, 32, shift=2), _field(x.codes, 2, 32)
    return [*codes, _field(scale, 4, 8), _field(scale, 2, 4, shift=4), x.super_scale]


def _iq4_xs(x: _Blocks) -> list[np.ndarray]:
    scale = x.scale + np.uint8(32)
    return [
        x.super_scale,
        _field(scale, 2, 1, shift=4),
        _field(scale, 4, 1),
        _field(x.codes, 4, 16),
    ]


# The parts of each type's block, in order.
_LAYOUTS: dict[str, Callable[[_Blocks], list[np.ndarray]]] = {
    "q4_0": lambda x: [x.scale, _field(x.codes, 4, 16)],
    "q4_1": lambda x: [x.scale, x.minimum, _field(x.codes, 4, 16)],
    "q5_0": lambda x: [x.scale, *_five_bits(x)],
    "q5_1": lambda x: [x.scale, x.minimum, *_five_bits(x)],
    "q8_0": lambda x: [x.scale, x.codes ^ 0x80],
    "q2_k": lambda x: [x.scale | (x.minimum << 4), _field(x.codes, 2, 32), x.super_scale, x.dmin],
    "q3_k": _q3_k,
    "q4_k": lambda x: [*_six_bit_pairs(x), _field(x.codes, 4, 32)],
    "q5_k": lambda x: [*_six_bit_pairs(x), _field(x.codes, 1, 32, shift=4), _field(x.codes, 4, 32)],
    "q6_k": lambda x: [_field(x.codes, 4, 64), _field(x.codes, 2, 32, 4), x.scale, x.super_scale],
    "iq4_nl": lambda x: [x.scale, _field(x.codes, 4, 16)],
    "iq4_xs": _iq4_xs,
}


def format_of(weight: QuantizedArray) -> Format | None:
    """The GGUF type that holds exactly these codes and scales, if there is one."""
    formats = (catalog.SCHEMES[name] for name in _LAYOUTS)
    return next((format for format in formats if _holds(format, weight)), None)


def _holds(format: Format, weight: QuantizedArray) -> bool:
    *rows, inputs = weight.shape
    if weight.grid != format.grid or weight.input_rounding is not None:
        return False
    if weight.rows != tuple(range(len(rows))) or inputs % format.block:
        return False
    has_super = format.block != format.group_size
    own = (*rows, format.groups(inputs)), np.int8 if has_super else np.float16
    shared = ((*rows, inputs // format.block), np.float16) if has_super else None
    expected = own, None, shared, *((None, None) if format.symmetric else (own, shared))
    return expected == tuple(None if x is None else (x.shape, x.dtype) for x in weight.scales)


def encode(format: Format, weight: QuantizedArray) -> np.ndarray:
    """Returns the blocks of a [..., rows, inputs] weight, as uint8 [..., rows, bytes]."""
    if format.name not in _LAYOUTS:
        raise ValueError(f"GGUF has no type {format.name}. It has {', '.join(_LAYOUTS)}.")
    if not _holds(format, weight):
        raise ValueError(
            f"The codes and scales of this {weight.shape} weight are not those of {format.name}."
        )
    block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format.name.upper()]]
    count = int(np.prod(weight.shape)) // block
    scale, _, *others = weight.scales
    stream, *scales = (_bytes(array, count) for array in (weight.words, scale, *others))
    blocks = np.empty((count, size), np.uint8)
    for start in range(0, count, _CHUNK // block):
        part = slice(start, start + _CHUNK // block)
        given = _Blocks(_unpack(stream[part], weight.bits), *(each[part] for each in scales))
        np.concatenate(_LAYOUTS[format.name](given), 1, out=blocks[part])
    return blocks.reshape(*weight.shape[:-1], -1)


def _bytes(array: object, count: int) -> np.ndarray:
    if array is None:
        return np.empty((count, 0), np.uint8)
    return np.ascontiguousarray(array).view(np.uint8).reshape(count, -1)


def _unpack(stream: np.ndarray, bits: int) -> np.ndarray:
    """Gives each code of a little-endian stream a byte. Eight codes fill `bits` bytes."""
    runs = np.ascontiguousarray(stream.reshape(-1, bits).T)
    codes = np.empty((runs.shape[1], 8), np.uint8)
    for place in range(8):
        byte, shift = divmod(place * bits, 8)
        code = runs[byte] >> shift
        if shift + bits > 8:
            code |= runs[byte + 1] * np.uint8(2 ** (8 - shift))
        codes[:, place] = code & (2**bits - 1)
    return codes.reshape(len(stream), -1)
