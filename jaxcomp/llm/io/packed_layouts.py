"""The tensors that stand for one quantized weight in a compressed-tensors folder.

A `Layout` is an encoding of the codes and one of the scales. `of` gives that of a format.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxcomp.numerics import quantized_array
from jaxcomp.numerics.formats import Format
from jaxcomp.numerics.fp4_formats import Mxfp4, Nvfp4
from jaxcomp.numerics.quantized_array import QuantizedArray
from jaxcomp.numerics.scales import Scales
from pallas_kernels.packed_matmul.reference import to_codes, to_words

Tensors = Mapping[str, np.ndarray]

FLOATS = jnp.float32, jnp.bfloat16, jnp.float16


class Part(NamedTuple):
    """One of a layer's tensors. It is written in the first of its dtypes, or in the model's."""

    shape: tuple[int, ...]
    dtypes: tuple[DTypeLike, ...] = FLOATS

    def nbytes(self, dtype: np.dtype) -> int:
        own = dtype if self.dtypes == FLOATS else np.dtype(self.dtypes[0])
        return math.prod(self.shape) * own.itemsize


class _Codes(Protocol):
    def parts(self, scheme: Format, outputs: int, inputs: int) -> dict[str, Part]: ...

    def write(self, scheme: Format, weight: QuantizedArray) -> dict[str, np.ndarray]: ...

    def read(self, scheme: Format, tensors: Tensors) -> np.ndarray:
        """Returns the words of a `QuantizedArray`."""


class _Scaling(Protocol):
    def parts(self, scheme: Format, outputs: int, inputs: int) -> dict[str, Part]: ...

    def write(self, scheme: Format, weight: QuantizedArray) -> dict[str, np.ndarray]: ...

    def read(self, scheme: Format, tensors: Tensors, outputs: int) -> tuple[Scales, Any]:
        """Also returns the scale of the inputs. Experts all get the largest, as in a server."""


def _words(codes: int, scheme: Format) -> int:
    """Codes are a dense stream of bits, so at 3, 5, 6 and 7 bits some straddle two words."""
    return -(-codes * scheme.grid.bits // 32)


def _bytes(weight: QuantizedArray) -> np.ndarray:
    return np.asarray(weight.words).view(np.uint8)[..., : weight.shape[-1] * weight.bits // 8]


def _as_words(stream: np.ndarray) -> np.ndarray:
    padding = [(0, 0)] * (stream.ndim - 1) + [(0, -stream.shape[-1] % 4)]
    return np.pad(stream.view(np.uint8), padding).view(np.uint32)


def _for_each(weight: QuantizedArray, number: Any) -> np.ndarray:
    """Returns [..., 1], given one number for a stack or one for each of its members."""
    lead = weight.shape[:-2]
    return np.resize(np.asarray(number), lead)[..., None]


def _input_scale(weight: QuantizedArray) -> np.ndarray:
    assert weight.input_rounding is not None
    return _for_each(weight, weight.input_rounding.scale)


class _Words:
    """Integers in the very words of a `QuantizedArray`."""

    def parts(self, scheme: Format, outputs: int, inputs: int) -> dict[str, Part]:
        return {
            "weight_packed": Part((outputs, _words(inputs, scheme)), (jnp.int32,)),
            "weight_shape": Part((2,), (np.int64, jnp.int32)),
        }

    def write(self, scheme: Format, weight: QuantizedArray) -> dict[str, np.ndarray]:
        return {
            "weight_packed": np.asarray(weight.words).view(np.int32),
            "weight_shape": np.full((*weight.shape[:-2], 2), weight.shape[-2:], np.int64),
        }

    def read(self, scheme: Format, tensors: Tensors) -> np.ndarray:
        return tensors["weight_packed"].view(np.uint32)


class _Int8:
    """Each integer in a byte of its own, even one of fewer bits."""

    _SIGN = np.uint8(0x80)  # Adding 128 flips it.

    def parts(self, scheme: Format, outputs: int, inputs: int) -> dict[str, Part]:
        return {"weight": Part((outputs, inputs), (jnp.int8,))}

    def write(self, scheme: Format, weight: QuantizedArray) -> dict[str, np.ndarray]:
        assert weight.bits == 8
        return {"weight": (_bytes(weight) ^ self._SIGN).view(np.int8)}

    def read(self, scheme: Format, tensors: Tensors) -> np.ndarray:
        if scheme.grid.bits < 8:
            return np.asarray(to_words(jnp.asarray(tensors["weight"]), scheme.grid))
        return _as_words(tensors["weight"].view(np.uint8) ^ self._SIGN)


@dataclasses.dataclass(frozen=True)
class _Bits:
    """The bits of floating codes, in a tensor of one-byte entries. The low nibble comes first."""

    name: str
    dtype: DTypeLike

    def parts(self, scheme: Format, outputs: int, inputs: int) -> dict[str, Part]:
        return {self.name: Part((outputs, inputs * scheme.grid.bits // 8), (self.dtype,))}

    def write(self, scheme: Format, weight: QuantizedArray) -> dict[str, np.ndarray]:
        return {self.name: _bytes(weight).view(self.dtype)}

    def read(self, scheme: Format, tensors: Tensors) -> np.ndarray:
        return _as_words(tensors[self.name])


class _FloatScales:
    """Multipliers in the model's dtype, and perhaps zero points, packed down the outputs."""

    def parts(self, scheme: Format, outputs: int, inputs: int) -> dict[str, Part]:
        shape = -(-outputs // scheme.block_rows), scheme.groups(inputs)
        parts = {"weight_scale": Part((1,) if scheme.has_tensor_scale else shape)}
        if not scheme.symmetric:
            parts["weight_zero_point"] = Part((_words(outputs, scheme), shape[1]), (jnp.int32,))
        return parts | ({"input_scale": Part((1,))} if scheme.calibrates_inputs else {})

    def write(self, scheme: Format, weight: QuantizedArray) -> dict[str, np.ndarray]:
        scale = np.asarray(weight.scale)[..., :: scheme.block_rows, :]
        tensors = {"weight_scale": _for_each(weight, scale) if scheme.has_tensor_scale else scale}
        if weight.zero is not None:
            zero = np.asarray(to_words(weight.zero.mT, scheme.grid))
            tensors["weight_zero_point"] = zero.view(np.int32).mT
        return tensors | ({"input_scale": _input_scale(weight)} if scheme.calibrates_inputs else {})

    def read(self, scheme: Format, tensors: Tensors, outputs: int) -> tuple[Scales, Any]:
        scale: Any = tensors["weight_scale"]
        scale, zero = scale[..., None] if scheme.has_tensor_scale else scale, None
        scale = scale.repeat(scheme.block_rows, -2)[..., :outputs, :]
        if not scheme.symmetric:
            packed = jnp.asarray(tensors["weight_zero_point"].view(np.uint32).mT)
            zero = to_codes(packed, scheme.grid, outputs).mT.astype(jnp.int8)
        step = tensors["input_scale"].max() if scheme.calibrates_inputs else None
        return Scales(scale, zero), step


class _NvScales:
    """Multipliers in float8. The global scales of the weight and of the inputs are divisors."""

    def parts(self, scheme: Format, outputs: int, inputs: int) -> dict[str, Part]:
        # A model that was cast as a whole has them in 16 bits.
        divisor = Part((1,), (jnp.float32, jnp.float16, jnp.bfloat16))
        return {
            "weight_scale": Part((outputs, scheme.groups(inputs)), (jnp.float8_e4m3fn,)),
            "weight_global_scale": divisor,
            **({"input_global_scale": divisor} if scheme.calibrates_inputs else {}),
        }

    def write(self, scheme: Format, weight: QuantizedArray) -> dict[str, np.ndarray]:
        units = {"weight_global_scale": _for_each(weight, weight.scales.super_scale)}
        if scheme.calibrates_inputs:
            units["input_global_scale"] = _input_scale(weight)
        divisors = {name: _reciprocal(unit) for name, unit in units.items()}
        return {"weight_scale": np.asarray(weight.scale), **divisors}

    def read(self, scheme: Format, tensors: Tensors, outputs: int) -> tuple[Scales, Any]:
        scale: Any = tensors["weight_scale"]
        step = _reciprocal(tensors["input_global_scale"]).max() if scheme.inputs else None
        unit = _reciprocal(tensors["weight_global_scale"])[..., None]
        return Scales(scale, super_scale=unit), step


def _reciprocal(x: np.ndarray) -> Any:
    return np.reciprocal(x.astype(np.float32))


class _MxScales:
    """Powers of two, as their exponents plus 127."""

    def parts(self, scheme: Format, outputs: int, inputs: int) -> dict[str, Part]:
        shape = outputs, scheme.groups(inputs)
        return {"weight_scale": Part(shape, (jnp.uint8, jnp.float8_e8m0fnu))}

    def write(self, scheme: Format, weight: QuantizedArray) -> dict[str, np.ndarray]:
        return {"weight_scale": np.asarray(weight.scale).view(np.uint8)}

    def read(self, scheme: Format, tensors: Tensors, outputs: int) -> tuple[Scales, Any]:
        scale: Any = tensors["weight_scale"].view(jnp.float8_e8m0fnu)
        return Scales(scale), None


class Layout(NamedTuple):
    """How a layer of some format is stored. A stack's tensors lead with its axes.

    Attributes:
      name: the `format` of its config group.
    """

    name: str
    scheme: Format
    codes: _Codes
    scaling: _Scaling

    def parts(self, shape: tuple[int, ...]) -> dict[str, Part]:
        """The tensors that stand for an [..., outputs, inputs] weight."""
        sizes = self.scheme, shape[-2], shape[-1]
        parts = self.codes.parts(*sizes) | self.scaling.parts(*sizes)
        return {name: x._replace(shape=shape[:-2] + x.shape) for name, x in parts.items()}

    def nbytes(self, shape: tuple[int, ...], dtype: np.dtype) -> int:
        return sum(part.nbytes(dtype) for part in self.parts(shape).values())

    def write(self, weight: QuantizedArray) -> dict[str, np.ndarray]:
        """Returns those tensors. They hold no smoothing."""
        return self.codes.write(self.scheme, weight) | self.scaling.write(self.scheme, weight)

    def read(self, tensors: Tensors, shape: tuple[int, ...], dtype: np.dtype) -> QuantizedArray:
        """The reverse. The weight is on the device, and expands to `dtype`."""
        scheme, rows = self.scheme, tuple(range(len(shape) - 1))
        words = self.codes.read(scheme, tensors)
        scales, step = self.scaling.read(scheme, tensors, shape[-2])
        rounding = scheme.rounding(None, step)
        weight = quantized_array.packed(words, scales, rounding, shape, dtype, rows, scheme.grid)
        return jax.device_put(weight)


_NIBBLES = _Bits("weight_packed", jnp.uint8)
_ENCODINGS: dict[str, tuple[_Codes, _Scaling]] = {
    "pack-quantized": (_Words(), _FloatScales()),
    "int-quantized": (_Int8(), _FloatScales()),
    "float-quantized": (_Bits("weight", jnp.float8_e4m3fn), _FloatScales()),
    "nvfp4-pack-quantized": (_NIBBLES, _NvScales()),
    "mxfp4-pack-quantized": (_NIBBLES, _MxScales()),
}
_OWN: dict[type[Format], str] = {Nvfp4: "nvfp4-pack-quantized", Mxfp4: "mxfp4-pack-quantized"}


def _names(scheme: Format) -> tuple[str, ...]:
    if type(scheme) in _OWN:
        return (_OWN[type(scheme)],)
    if scheme.grid.floating:
        return ("float-quantized",)
    if scheme.inputs is None:
        return ("pack-quantized",)
    both = "int-quantized", "pack-quantized"
    return both if scheme.grid.bits == 8 else both[::-1]


def choices(scheme: Format) -> list[Layout]:
    """The layouts that files have for a format. The first is the one that is written."""
    return [Layout(name, scheme, *_ENCODINGS[name]) for name in _names(scheme)]


def of(scheme: Format) -> Layout:
    return choices(scheme)[0]
