"""Writes a quantized model as a compressed-tensors folder, which transformers and vLLM load."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxcomp.llm.io import compressed_tensors
from jaxcomp.llm.io.dense import DenseWriter
from jaxcomp.llm.models.dense import Flat, Leaf
from jaxcomp.llm.models.spec import Spec
from jaxcomp.numerics.formats import Format
from jaxcomp.numerics.quantized_array import QuantizedArray


class CompressedTensorsWriter(DenseWriter):
    """The `Writer` that stores each quantized layer as codes and scales, in its own format."""

    @staticmethod
    def check(spec: Spec, formats: Mapping[str, Format]) -> None:
        layers = spec.layers()
        for name, scheme in formats.items():
            if name not in layers:
                raise ValueError(f"{name} cannot be stored packed: only a block's layers can.")
            if cause := compressed_tensors.obstacle(scheme, layers[name][1]):
                raise ValueError(f"{name} cannot be stored as compressed-tensors: {cause}.")

    @staticmethod
    def nbytes(spec: Spec, formats: Mapping[str, Format], dtype: np.dtype) -> int:
        layers = spec.layers()
        packed = sum(compressed_tensors.nbytes(f, layers[n], dtype) for n, f in formats.items())
        replaced = dtype.itemsize * sum(math.prod(layers[name]) for name in formats)
        return DenseWriter.nbytes(spec, {}, dtype) - replaced + packed

    def config(self) -> dict[str, Any]:
        formats, ignored = dict(self._formats), list(self._ignored)
        if self._spec.bare:  # AutoModel names its layers without the prefix.
            root = self._spec.names.root
            formats |= {name.removeprefix(root): scheme for name, scheme in formats.items()}
            ignored = [*dict.fromkeys(ignored + [name.removeprefix(root) for name in ignored])]
        settings = compressed_tensors.quantization_config(formats, ignored)
        return super().config() | {"quantization_config": settings}

    def _encode(self, number: int, params: Flat) -> dict[str, np.ndarray]:
        prefix, tensors = self._spec.prefix(number), dict[str, Leaf]()
        for name, weight in params.items():
            layer = name.removesuffix(".weight")
            if (scheme := self._formats.get(prefix + layer)) is None:
                tensors[name] = weight
                continue
            if not isinstance(weight, QuantizedArray) or weight.grid != scheme.grid:
                raise ValueError(f"{prefix}{name} is not packed in its format, {scheme}.")
            if weight.input_rounding is not None and weight.input_rounding.smoothing is not None:
                raise ValueError(f"{prefix}{name} holds smoothing, which must be folded first.")
            parts = compressed_tensors.to_tensors(scheme, weight)
            tensors |= {f"{layer}.{part}": tensor for part, tensor in parts.items()}
        return super()._encode(number, tensors)

    def _decode(self, number: int, tensors: Mapping[str, np.ndarray]) -> dict[str, Leaf]:
        params = dict[str, Leaf](tensors)
        for layer, shape in self._spec.blocks[number].layers().items():
            if (scheme := self._formats.get(self._spec.prefix(number) + layer)) is None:
                continue
            parts = {p: tensors[f"{layer}.{p}"] for p in compressed_tensors.shapes(scheme, *shape)}
            for part in parts:
                del params[f"{layer}.{part}"]
            dtype = parts["weight_scale"].dtype  # Scales are stored in their weight's dtype.
            weight = compressed_tensors.from_tensors(scheme, parts, shape, dtype)
            params[f"{layer}.weight"] = jax.device_get(weight)
        return params
