"""GGUF's tensor types, and the one by which a whole file is labelled."""

import math
from collections.abc import Sequence

import gguf
import jax.numpy as jnp
import numpy as np
from gguf import GGMLQuantizationType as Type

from jaxcomp.numerics.formats import Format

FLOATS = {
    Type.F32: np.dtype(jnp.float32),
    Type.F16: np.dtype(jnp.float16),
    Type.BF16: np.dtype(jnp.bfloat16),
}
# llama.cpp's mixtures of a K type with wider ones, by the bits that they add to the mean.
_MIXTURES = {"_S": 0, "_M": 0.3, "_L": 0.8}


def of(format_: Format | None, dtype: np.dtype) -> Type:
    """None stands for float."""
    if format_ is not None:
        return Type[format_.name.upper()]
    return next(type_ for type_, own in FLOATS.items() if own == dtype)


def _bits(type_: Type) -> float:
    weights, size = gguf.GGML_QUANT_SIZES[type_]
    return 8 * size / weights


def file_type(layers: Sequence[tuple[Type, tuple[int, ...]]]) -> gguf.LlamaFileType:
    """Of the labels for the types that these layers have, the nearest to their mean bits."""
    weights = [math.prod(shape) for _, shape in layers]
    mean = np.average([_bits(type_) for type_, _ in layers], weights=weights)
    labels = {
        label: _bits(type_) + more
        for type_, _ in layers
        for ending, more in {"": 0, **_MIXTURES}.items()
        if (label := f"MOSTLY_{type_.name}{ending}") in gguf.LlamaFileType.__members__
    }
    nearest = min(labels, key=lambda label: abs(labels[label] - mean), default="ALL_F32")
    return gguf.LlamaFileType[nearest]
