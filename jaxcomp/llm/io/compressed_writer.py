"""Writes a quantized model as a compressed-tensors folder, which transformers and vLLM load."""

import functools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from jaxcomp.llm.io import compressed_tensors, expert_layouts, packed_layouts, serving
from jaxcomp.llm.io.dense import DenseWriter
from jaxcomp.llm.models.architecture import Twin
from jaxcomp.llm.models.dense import Flat, Leaf, Shapes, rows_times
from jaxcomp.llm.models.experts import Experts, Fused
from jaxcomp.llm.models.spec import Spec
from jaxcomp.numerics.formats import Format
from jaxcomp.numerics.quantized_array import QuantizedArray
from jaxcomp.ptq.report import LayerReport
from jaxcomp.spelling import option
from pallas_kernels.grids import FP4

# What a twin may multiply FP4 scales by. With these, a float8 scale changes only its exponent,
# unless it is under a few thousandths of the layer's greatest.
_FP4_FACTORS = 1, 1 / 2, 1 / 4, 1 / 8, 1 / 16


class CompressedTensorsWriter(DenseWriter):
    """The `Writer` that stores each quantized layer as codes and scales, in its own format.

    No engine ties a head to a packed embedding, so such a table is stored twice, and untied.
    """

    # On CUDA, vLLM runs 4 and 8 bits with Marlin or Machete, and the other widths with Humming.
    MENU: ClassVar[tuple[str, ...]] = (
        "w2a16:64",
        "w3a16:128",
        "w3a16:64",
        "w3a16:32",
        "w4a16:128",
        "w4a16:64",
        "w4a16:32",
        "w5a16:128",
        "w5a16:64",
        "w6a16:128",
        "w6a16:64",
        "w8a16:channel",
    )
    DENSE_MENU: ClassVar[tuple[str, ...]] = (
        *MENU,
        "w4a16-asym:channel",
        "w4a16-asym:128",
        "w4a16-asym:64",
        "w4a16-asym:32",
    )
    EMBEDDING_MENU: ClassVar[tuple[str, ...]] = (
        "w2a16:64",
        "w4a16:128",
        "w4a16:64",
        "w4a16:32",
        "w8a16:channel",
    )

    @staticmethod
    def check(spec: Spec, formats: Mapping[str, Format]) -> None:
        tables, layers = spec.tables(), _shapes(spec)
        for name, scheme in formats.items():
            if name not in layers:
                raise ValueError(
                    f"{name} cannot be stored packed: only a block's layers can, the embedding, "
                    "and a head that is not tied."
                )
            cause = compressed_tensors.obstacle(scheme, layers[name][-1])
            if name in tables and not compressed_tensors.is_for_tables(scheme):
                cause = "the embedding and the head take only integer weights, with float inputs"
            if cause:
                raise ValueError(f"{name} cannot be stored as compressed-tensors: {cause}.")
        if (twin := twin_of(spec, formats)) is not None:
            _check_factors(spec, twin, formats)

    @staticmethod
    def nbytes(spec: Spec, formats: Mapping[str, Format], dtype: np.dtype) -> int:
        shapes, total = _shapes(spec), DenseWriter.nbytes(spec, {}, dtype)
        for name, scheme in formats.items():
            packed = DenseWriter.layer_bytes(scheme, shapes[name], dtype)
            total += CompressedTensorsWriter.copies(spec, name) * packed
            total -= dtype.itemsize * math.prod(shapes[name])
        return total

    @staticmethod
    def copies(spec: Spec, name: str) -> int:
        """How many times a layer's `layer_bytes` are stored, if it is packed."""
        return 2 if spec.tied and name == spec.names.embedding else 1

    @staticmethod
    def widths(spec: Spec) -> dict[str, int]:
        return DenseWriter.widths(spec) | dict.fromkeys(serving.float_tables(spec), 0)

    @functools.cached_property
    def _twin(self) -> Twin | None:
        return twin_of(self._spec, self._formats)

    @functools.cached_property
    def _copies_table(self) -> bool:
        """Whether the head is written as a copy of the packed embedding."""
        spec = self._spec
        is_tied = spec.tied and spec.head not in self._checkpoint.tensors
        return is_tied and spec.names.embedding in self._formats

    @functools.cached_property
    def _stored_formats(self) -> Mapping[str, Format]:
        names, formats = self._spec.names, self._formats
        return {**formats, names.head: formats[names.embedding]} if self._copies_table else formats

    def config(self) -> dict[str, Any]:
        spec, stacks = self._spec, {n for n, layer in self._spec.layers().items() if layer.experts}

        def targets(layer: str) -> Iterator[str]:
            for each in spec.module_names(self._renamed(f"{layer}.weight").removesuffix(".weight")):
                if layer in stacks:
                    yield f"re:{re.escape(expert_layouts.of_expert(each, 'N'))}$".replace(
                        "N", r"\d+"
                    )
                else:
                    yield each

        packed = self._stored_formats
        formats = {name: f for layer, f in packed.items() for name in targets(layer)}
        floats = [*self._ignored, *spec.floats()]
        if spec.names.embedding in packed:  # Some of vLLM's models know it only by its class.
            formats["Embedding"] = packed[spec.names.embedding]
            floats += (spec.stored_name(x).removesuffix(".weight") for x in spec.start.tables())
        settings = compressed_tensors.quantization_config(
            formats,
            [name for x in floats if x not in packed for name in targets(x)]
            + self._copied_modules(),
            by_name=not packed.keys().isdisjoint(spec.tables()),
            cache=spec.has_cache_scales,
        )
        config = self._float_config() if self._twin is None else self._updated(self._twin.config)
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

    def write_ends(self, tensors: Flat, reports: Sequence[LayerReport] = ()) -> None:
        spec, factors = self._spec, {} if self._twin is None else self._twin.factors
        if self._copies_table:
            tensors = {**tensors, spec.head: tensors[spec.embedding]}
        scaled = {spec.stored_name(name): factor for name, factor in factors.items()}
        super().write_ends(_rescaled(tensors, scaled), reports)

    def rescaled(self, params: Flat) -> Flat:
        return _rescaled(params, {} if self._twin is None else self._twin.factors)

    def _layout(self, prefix: str, experts: Experts) -> Fused | None:
        """transformers takes every tensor of a single expert to be packed."""
        if prefix + experts.routed.down.name in self._formats:
            return None
        return experts.fused[0 if self._twin is None else -1]  # The last is that of `Experts.of`.

    def _renames(self) -> Mapping[str, str]:
        return {} if self._twin is None else self._twin.renamed

    def _encode(self, prefix: str, params: Flat) -> dict[str, np.ndarray]:
        tensors = dict[str, Leaf]()
        for name, weight in params.items():
            layer = name.removesuffix(".weight")
            if (scheme := self._stored_formats.get(prefix + layer)) is None:
                tensors[name] = weight
                continue
            if not isinstance(weight, QuantizedArray) or weight.grid != scheme.grid:
                raise ValueError(f"{prefix}{name} is not packed in its format, {scheme}.")
            if weight.input_rounding is not None and weight.input_rounding.smoothing is not None:
                raise ValueError(f"{prefix}{name} holds smoothing, which must be folded first.")
            parts = packed_layouts.of(scheme).write(weight)
            tensors |= {f"{layer}.{part}": tensor for part, tensor in parts.items()}
        return super()._encode(prefix, tensors)


def _shapes(spec: Spec) -> Shapes:
    """Those of the weights that can be packed."""
    tables = dict.fromkeys(spec.tables(), (spec.vocabulary, spec.hidden))
    return {name: layer.shape for name, layer in spec.layers().items()} | tables


def twin_of(spec: Spec, formats: Mapping[str, Format]) -> Twin | None:
    """What a model is written as, if it has a twin and packed experts."""
    stacks = (name for name, layer in spec.layers().items() if layer.experts)
    return spec.twin if any(name in formats for name in stacks) else None


def _check_factors(spec: Spec, twin: Twin, formats: Mapping[str, Format]) -> None:
    for name, factor in twin.factors.items():
        layers = (spec.prefix(n) + name.removesuffix(".weight") for n in range(spec.depth))
        for layer in filter(formats.__contains__, layers):
            if formats[layer].grid == FP4 and factor not in _FP4_FACTORS:
                raise ValueError(
                    f"With packed experts this model is written as a {twin.config['model_type']}, "
                    f"which multiplies {layer} by {factor:.3g}. FP4 scales cannot take that. "
                    f"Give the attention another scheme, or {option('ignore')} it."
                )


def _rescaled(tensors: Flat, factors: Mapping[str, float]) -> Flat:
    return {n: rows_times(x, factors[n]) if n in factors else x for n, x in tensors.items()}
