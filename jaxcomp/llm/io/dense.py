"""Writes a float model as a Hugging Face folder of safetensors shards."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax
import numpy as np

from jaxcomp.llm.io import (
    compressed_tensors,
    derived,
    expert_layouts,
    packed_layouts,
    reader,
    serving,
)
from jaxcomp.llm.io.derived import Lazy
from jaxcomp.llm.io.reader import Checkpoint
from jaxcomp.llm.io.staging import Staging
from jaxcomp.llm.models.dense import Dense, Flat, Leaf, Shapes
from jaxcomp.llm.models.experts import Experts, Fused
from jaxcomp.llm.models.parts import CACHE_SCALES
from jaxcomp.llm.models.spec import Spec, text_config
from jaxcomp.numerics.formats import Format
from jaxcomp.numerics.quantized_array import QuantizedArray
from jaxcomp.ptq.report import LayerReport

# The most tensors that a packed layer has. Those of NVFP4 have the longest names.
_MOST_PARTS = "weight_packed", "weight_scale", "weight_global_scale", "input_global_scale"
# A shard's length of its header, the metadata in it, and its padding.
_SHARD_BYTES = 48


class DenseWriter:
    """The `Writer` that stores each weight as it is. Subclasses change how a block is encoded."""

    MENU: ClassVar[tuple[str, ...]] = ()
    DENSE_MENU: ClassVar[tuple[str, ...]] = ()
    EMBEDDING_MENU: ClassVar[tuple[str, ...]] = ()
    TIMES: ClassVar[Mapping[str, float]] = {}
    IS_ONE_FILE: ClassVar[bool] = False

    def __init__(
        self,
        checkpoint: Checkpoint,
        formats: Mapping[str, Format],
        ignored: Sequence[str],
        staging: Staging,
    ) -> None:
        self._checkpoint, self._spec, self._staging = checkpoint, checkpoint.config, staging
        self._formats, self._ignored = formats, ignored

    @staticmethod
    def check(spec: Spec, formats: Mapping[str, Format]) -> None:
        if formats:
            raise ValueError(f"{min(formats)} is quantized, and a float folder cannot store that.")

    @staticmethod
    def warn(spec: Spec, formats: Mapping[str, Format]) -> None:
        serving.warn(spec, formats)

    @staticmethod
    def nbytes(spec: Spec, formats: Mapping[str, Format], dtype: np.dtype) -> int:
        ends = [
            s for name, s in spec.outer_shapes().items() if not (spec.tied and name == spec.head)
        ]
        blocks = [shape for block in spec.blocks for shape in block.shapes().values()]
        return dtype.itemsize * sum(map(math.prod, ends + blocks))

    @staticmethod
    def layer_bytes(format_: Format | None, shape: tuple[int, ...], dtype: np.dtype) -> int:
        if format_ is None:
            return dtype.itemsize * math.prod(shape)
        return packed_layouts.of(format_).nbytes(shape, dtype)

    @staticmethod
    def copies(spec: Spec, name: str) -> int:
        return 1

    @staticmethod
    def overhead(checkpoint: Checkpoint) -> int:
        spec = checkpoint.config
        more = checkpoint.surplus + sum(map(derived.size, checkpoint.copied.values()))
        tables = [
            Dense(x, spec.vocabulary, spec.hidden) for x in (spec.names.embedding, spec.names.head)
        ]
        copied = {name: tensor.shape for name, tensor in checkpoint.copied.items()}
        shards = [_header_bytes("", spec.outer_shapes() | copied, tables)]
        shards += (
            _header_bytes(spec.prefix(number), block.shapes(), [*block.layers().values()])
            for number, block in enumerate(spec.blocks)
        )
        return more + sum(shards)

    @staticmethod
    def widths(spec: Spec) -> dict[str, int]:
        return {name: layer.inputs for name, layer in spec.layers().items()}

    @staticmethod
    def fused(spec: Spec) -> list[tuple[str, ...]]:
        return [
            tuple(spec.prefix(number) + name for name in group)
            for number, block in enumerate(spec.blocks)
            for group in block.fused()
        ]

    def config(self) -> dict[str, Any]:
        if not self._spec.has_cache_scales:
            return self._float_config()
        settings = compressed_tensors.quantization_config({}, [], by_name=False, cache=True)
        return self._float_config() | {"quantization_config": settings}

    def _float_config(self) -> dict[str, Any]:
        raw = self._checkpoint.raw_config
        if text_config(raw) is not raw:
            raw = raw | {"text_config": self._updated(raw["text_config"])}
        return self._updated(raw)

    def _updated(self, config: Mapping[str, Any]) -> dict[str, Any]:
        dropped = "transformers_weights", "quantization_config"
        kept = {key: value for key, value in config.items() if key not in dropped}
        is_packed = self._spec.names.embedding in self._formats
        if self._spec.tied and (self._spec.head in self._checkpoint.tensors or is_packed):
            kept["tie_word_embeddings"] = False  # vLLM would skip a head that differs.
        return kept

    def write_ends(self, tensors: Flat, reports: Sequence[LayerReport] = ()) -> None:
        rows = [report._asdict() for report in reports]
        with self._staging.scratch() as file:
            copied = derived.mapped(self._checkpoint.copied, file)
            self._staging.write_shard(0, self._encode("", tensors) | copied, rows)

    def rescaled(self, params: Flat) -> Flat:
        return params

    def write_block(self, number: int, params: Flat, reports: Sequence[LayerReport] = ()) -> None:
        block, prefix = self._spec.blocks[number], self._spec.prefix(number)
        tensors = self._encode(prefix, self.rescaled(params))
        for name in filter(tensors.__contains__, CACHE_SCALES):
            if not 0 < (scale := float(tensors[name][0])) < math.inf:
                raise ValueError(f"{prefix}{name} is {scale}, and a cache divides by it.")
        if block.experts and (layout := self._layout(prefix, block.experts)):
            tensors = expert_layouts.fused(tensors, block.experts, layout)
        stacks = [name for name, layer in block.layers().items() if layer.experts]
        tensors = {self._renamed(n): x for n, x in expert_layouts.split(tensors, stacks).items()}
        rows = [report._asdict() for report in reports]
        self._staging.write_shard(number + 1, {prefix + n: x for n, x in tensors.items()}, rows)

    def read_block(self, number: int) -> dict[str, Leaf]:
        block, prefix = self._spec.blocks[number], self._spec.prefix(number)
        stored = self._staging.read_shard(number + 1).items()
        tensors: dict[str, Lazy] = {
            self._renamed(n.removeprefix(prefix), back=True): x for n, x in stored
        }
        tensors = expert_layouts.gathered(tensors, {"": block.experts} if block.experts else {})
        layouts = {n.removeprefix(prefix): packed_layouts.of(f) for n, f in self._formats.items()}
        return jax.device_get(
            reader.read_block(block, "", tensors, layouts, self._checkpoint.dtype)
        )

    def finish(self, report: Mapping[str, Any]) -> dict[str, Any]:
        return self._staging.finish(report)

    def _encode(self, prefix: str, params: Flat) -> dict[str, np.ndarray]:
        """The tensors that stand for some weights. The names of both follow the prefix."""
        tensors = {}
        for name, weight in params.items():
            if isinstance(weight, QuantizedArray):
                raise ValueError(f"{prefix}{name} is packed, but has no format.")
            tensors[name] = np.asarray(weight)
        return tensors

    def _layout(self, prefix: str, experts: Experts) -> Fused | None:
        """That of a block's experts in the folder, or None for tensors of their own."""
        return experts.fused[0] if experts.is_fused else None

    def _renames(self) -> Mapping[str, str]:
        """The pieces of a block's names, other than the last, that the folder has others for."""
        return {}

    def _renamed(self, name: str, back: bool = False) -> str:
        for pair in self._renames().items():
            old, new = pair[::-1] if back else pair
            name = name.replace(f".{old}.", f".{new}.")
        return name


def _header_bytes(prefix: str, shapes: Shapes, layers: Sequence[Dense]) -> int:
    """The most that the header of a shard takes, whichever of its layers are packed."""
    offset = 4 * sum(map(math.prod, shapes.values()))

    def entry(name: str, shape: tuple[int, ...]) -> int:
        fields = {"dtype": "BF16", "shape": shape, "data_offsets": [offset, offset]}
        return len(json.dumps({prefix + name: fields}, separators=(",", ":")))

    total, rest = _SHARD_BYTES, dict(shapes)
    for layer in layers:
        name = expert_layouts.of_expert(layer.name, layer.experts) if layer.experts else layer.name
        for part in (*_MOST_PARTS, *["bias"] * layer.bias):
            total += layer.count * entry(f"{name}.{part}", layer.shape[-2:])
            rest.pop(f"{layer.name}.{part.partition('_')[0]}", None)
    return total + sum(entry(name, shape) for name, shape in rest.items())
