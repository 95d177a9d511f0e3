"""Writes a quantized model as a compressed-tensors folder, which transformers and vLLM load."""

import functools
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxcomp.llm.io import compressed_tensors, expert_layouts
from jaxcomp.llm.io.dense import DenseWriter
from jaxcomp.llm.models.architecture import Twin
from jaxcomp.llm.models.dense import Flat, Leaf, times
from jaxcomp.llm.models.experts import Experts, Fused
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
            if cause := compressed_tensors.obstacle(scheme, layers[name].inputs):
                raise ValueError(f"{name} cannot be stored as compressed-tensors: {cause}.")

    @staticmethod
    def nbytes(spec: Spec, formats: Mapping[str, Format], dtype: np.dtype) -> int:
        layers = {name: layer.shape for name, layer in spec.layers().items()}
        packed = sum(compressed_tensors.nbytes(f, layers[n], dtype) for n, f in formats.items())
        replaced = dtype.itemsize * sum(math.prod(layers[name]) for name in formats)
        return DenseWriter.nbytes(spec, {}, dtype) - replaced + packed

    @functools.cached_property
    def _twin(self) -> Twin | None:
        return twin_of(self._spec, self._formats)

    def config(self) -> dict[str, Any]:
        spec, stacks = self._spec, {n for n, layer in self._spec.layers().items() if layer.experts}

        def targets(layer: str) -> Iterator[str]:
            name = self._renamed(f"{layer}.weight").removesuffix(".weight")
            # AutoModel has no first prefix, and AutoModelForCausalLM may build no tower.
            bare = name.partition(".")[2] if spec.bare else name
            for each in dict.fromkeys([name, bare, name.replace(spec.names.root, "model.")]):
                if layer in stacks:
                    yield f"re:{re.escape(expert_layouts.of_expert(each, 'N'))}$".replace(
                        "N", r"\d+"
                    )
                elif each:
                    yield each

        formats = {name: f for layer, f in self._formats.items() for name in targets(layer)}
        ignored = [name for layer in (*self._ignored, *spec.floats()) for name in targets(layer)]
        settings = compressed_tensors.quantization_config(formats, ignored + self._copied_modules())
        config = super().config() if self._twin is None else self._updated(self._twin.config)
        return config | {"quantization_config": settings}

    def _copied_modules(self) -> list[str]:
        """Names the modules of the copied matrices, such as a vision tower, under any prefix."""
        checkpoint, found = self._checkpoint, dict[str, None]()
        layers = "".join(f".{name}.\n" for name in self._spec.layers())
        for name in checkpoint.tensors and checkpoint.copied:
            pieces = name.removeprefix("model.").split(".")[:-1]
            starts = (".".join(pieces[: count + 1]) for count in range(len(pieces)))
            # The shortest start that no quantized layer has in its name.
            module = next((start for start in starts if f".{start}." not in layers), None)
            if module is not None and len(checkpoint.copied[name].shape) > 1:
                found[rf"re:(.*\.)?{re.escape(module)}(\..*)?$"] = None
        return [*found]

    def write_ends(self, tensors: Mapping[str, np.ndarray]) -> None:
        factors = {} if self._twin is None else self._twin.factors
        scaled = {self._spec.stored_name(name): factor for name, factor in factors.items()}
        super().write_ends(
            {n: times(x, scaled[n]) if n in scaled else x for n, x in tensors.items()}
        )

    def rescaled(self, params: Flat) -> Flat:
        factors = {} if self._twin is None else self._twin.factors
        return {n: times(x, factors[n]) if n in factors else x for n, x in params.items()}

    def _layout(self, prefix: str, experts: Experts) -> Fused | None:
        """transformers takes every tensor of a single expert to be packed."""
        if prefix + experts.routed.down.name in self._formats:
            return None
        return experts.fused[0 if self._twin is None else -1]  # The last is that of `Experts.of`.

    def _renames(self) -> Mapping[str, str]:
        return {} if self._twin is None else self._twin.renamed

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


def twin_of(spec: Spec, formats: Mapping[str, Format]) -> Twin | None:
    """What a model is written as, if it has a twin and packed experts."""
    layers = spec.layers()
    return spec.twin if any(layers[name].experts for name in formats) else None
