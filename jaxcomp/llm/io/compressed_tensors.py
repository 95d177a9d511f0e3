"""The compressed-tensors format, which transformers and vLLM load: its config and its tensors."""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.numerics.catalog import SCHEMES
from jaxcomp.numerics.formats import Format
from jaxcomp.numerics.input_rounding import InputRounding
from jaxcomp.numerics.quantized_array import QuantizedArray
from pallas_kernels.packed_matmul.reference import to_codes, to_words

Shapes = dict[str, tuple[int | None, ...]]

# A stored int8 code is offset by 128, which flips its top bit.
_SIGN = np.uint8(0x80)
# `weight_shape` is two int64s.
_SHAPE_BYTES = 16


def _format(scheme: Format) -> str:
    if scheme.inputs is None:
        return "pack-quantized"
    return "float-quantized" if scheme.grid.floating else "int-quantized"


def _group(scheme: Format, targets: Sequence[str] = ("Linear",)) -> dict[str, Any]:
    codes = {"num_bits": scheme.grid.bits, "type": "float" if scheme.grid.floating else "int"}
    weights = {"symmetric": scheme.symmetric, "strategy": scheme.scales, "dynamic": False}
    inputs = {"symmetric": True, "strategy": scheme.inputs, "dynamic": scheme.inputs == "token"}
    return {
        "targets": list(targets),
        "format": _format(scheme),
        "weights": codes | weights | {"group_size": scheme.group_size},
        "input_activations": codes | inputs if scheme.inputs else None,
    }


def quantization_config(formats: Mapping[str, Format], ignored: Sequence[str]) -> dict[str, Any]:
    """Returns config.json's `quantization_config`, with a config group for each distinct format."""
    layers = collections.defaultdict(list)
    for name, scheme in formats.items():
        layers[scheme].append(name)
    groups = [
        _group(scheme, names) if len(layers) > 1 else _group(scheme)
        for scheme, names in layers.items()
    ]
    kinds = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "format": kinds.pop() if len(kinds) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "ignore": list(ignored),
        "config_groups": {f"group_{i}": group for i, group in enumerate(groups)},
    }


def obstacle(scheme: Format, inputs: int) -> str | None:
    """Says why a layer with this many inputs cannot be stored in a format, or returns None."""
    if scheme.inputs is not None:
        if scheme.grid.bits != 8 or not scheme.symmetric:
            return "a layer that rounds its inputs needs symmetric 8-bit codes"
        if (scheme.scales, scheme.inputs) not in (("channel", "token"), ("tensor", "tensor")):
            return f"a scale per {scheme.scales} does not go with input scales per {scheme.inputs}"
    elif scheme.grid.floating or scheme.grid.bits > 8 or scheme.scales == "tensor":
        return "a layer with float inputs needs integers of up to 8 bits, by group or by channel"
    elif scheme.scales == "group" and (scheme.group_size is None or inputs % scheme.group_size):
        return f"the group size {scheme.group_size} does not divide its {inputs} inputs"
    return None


def from_config(config: Any) -> Format:
    """Returns the scheme of a `quantization_config`. Tensors tell the group size of each layer."""
    method = config.get("quant_method") if isinstance(config, dict) else config
    if method != "compressed-tensors":
        raise ValueError(
            f"The model is quantized by {method!r}. jaxcomp reads compressed-tensors, fp8 and "
            "mxfp4."
        )
    if (status := config.get("quantization_status")) != "compressed":
        raise ValueError(f"The model's quantization_status is {status!r}, not 'compressed'.")
    for key in ("kv_cache_scheme", "transform_config", "sparsity_config"):
        if config.get(key):
            raise ValueError(
                f"The model's quantization_config has a {key}, which is not supported."
            )

    def essence(group: Mapping[str, Any]) -> list[Any]:
        keys = "num_bits", "type", "symmetric", "strategy", "dynamic"
        parts = (group.get(part) for part in ("weights", "input_activations", "output_activations"))
        settings = [part and [part.get(key) for key in keys] for part in parts]
        if settings[0] and settings[0][3] == "channel" and not settings[1]:
            settings[0][3] = "group"  # A channel is one long group.
        return [group.get("format") or config.get("format"), *settings]

    found = [essence(group) for group in (config.get("config_groups") or {}).values()]
    for scheme in SCHEMES.values():
        if found and all(each == essence(_group(scheme)) for each in found):
            return scheme
    raise ValueError(f"The model's config_groups are not all one of {', '.join(SCHEMES)}: {found}.")


def _words(codes: int, scheme: Format) -> int:
    """Codes are a dense stream of bits, so at 3, 5, 6 and 7 bits some straddle two words."""
    return -(-codes * scheme.grid.bits // 32)


def nbytes(scheme: Format, shape: tuple[int, ...], dtype: np.dtype) -> int:
    """The bytes of the tensors that stand for an [..., outputs, inputs] weight."""
    if shape[:-2]:
        return math.prod(shape[:-2]) * nbytes(scheme, shape[-2:], dtype)
    (outputs, inputs), size = shape, dtype.itemsize
    if scheme.inputs is not None:
        return outputs * inputs + size * (2 if scheme.scales == "tensor" else outputs)
    zeros = 0 if scheme.symmetric else 4 * _words(outputs, scheme)
    scales = scheme.groups(inputs) * (size * outputs + zeros)
    return 4 * outputs * _words(inputs, scheme) + scales + _SHAPE_BYTES


def shapes(scheme: Format, shape: tuple[int, ...]) -> Shapes:
    """The tensors that stand for one weight, or a stack of them. None is the number of groups."""
    if shape[:-2]:
        return {part: shape[:-2] + own for part, own in shapes(scheme, shape[-2:]).items()}
    outputs, inputs = shape
    if scheme.inputs is None:
        zero: Shapes = (
            {} if scheme.symmetric else {"weight_zero_point": (_words(outputs, scheme), None)}
        )
        packed = outputs, _words(inputs, scheme)
        return {
            "weight_packed": packed,
            "weight_scale": (outputs, None),
            "weight_shape": (2,),
            **zero,
        }
    if scheme.scales == "tensor":
        return {"weight": (outputs, inputs), "weight_scale": (1,), "input_scale": (1,)}
    return {"weight": (outputs, inputs), "weight_scale": (outputs, 1)}


def to_tensors(scheme: Format, weight: QuantizedArray) -> dict[str, np.ndarray]:
    """Returns the tensors of an [..., outputs, inputs] weight. They hold no smoothing."""
    words, scale, lead = np.asarray(weight.words), np.asarray(weight.scale), weight.shape[:-2]
    if scheme.inputs is None:
        tensors = {
            "weight_packed": words.view(np.int32),
            "weight_scale": scale,
            "weight_shape": np.full((*lead, 2), weight.shape[-2:], np.int64),
        }
        if weight.zero is not None:  # Zero points are packed down the outputs.
            zero = np.asarray(to_words(weight.zero.mT, scheme.grid))
            tensors["weight_zero_point"] = zero.view(np.int32).mT
        return tensors
    stored = words.view(np.uint8)[..., : weight.shape[-1]]
    codes = (
        stored.view(jnp.float8_e4m3fn) if scheme.grid.floating else (stored ^ _SIGN).view(np.int8)
    )
    if scheme.scales == "tensor":
        assert weight.input_rounding is not None
        step = np.full((*lead, 1), np.asarray(weight.input_rounding.scale))
        return {"weight": codes, "weight_scale": scale.reshape(*lead, 1), "input_scale": step}
    return {"weight": codes, "weight_scale": scale}


def from_tensors(
    scheme: Format, tensors: Mapping[str, np.ndarray], shape: tuple[int, ...], dtype: np.dtype
) -> QuantizedArray:
    """The reverse of `to_tensors`. The weight expands to `dtype`."""
    scale, zero, rounding = tensors["weight_scale"], None, None
    if scheme.inputs is None:
        words = tensors["weight_packed"].view(np.uint32)
        if not scheme.symmetric:
            packed = jnp.asarray(tensors["weight_zero_point"].view(np.uint32).mT)
            zero = to_codes(packed, scheme.grid, shape[-2]).mT.astype(jnp.int8)
    else:
        stored = tensors["weight"].view(np.uint8)
        stored = stored if scheme.grid.floating else stored ^ _SIGN
        words = np.pad(stored, [(0, 0)] * (len(shape) - 1) + [(0, -shape[-1] % 4)]).view(np.uint32)
        # A server gives all experts the largest of their input scales.
        step = jnp.asarray(tensors["input_scale"].max()) if scheme.inputs == "tensor" else None
        rounding = InputRounding(None, step, scheme.grid)
    words, steps = jax.device_put((words, scale[..., None] if scheme.scales == "tensor" else scale))
    rows = tuple(range(len(shape) - 1))
    return QuantizedArray(words, steps, zero, rounding, shape, dtype, rows, scheme.grid)
