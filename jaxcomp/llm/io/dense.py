"""Writes a float model as a Hugging Face folder of safetensors shards."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxcomp.llm.io.reader import Checkpoint
from jaxcomp.llm.io.staging import Staging
from jaxcomp.llm.models.dense import Flat, Leaf
from jaxcomp.llm.models.spec import Spec
from jaxcomp.numerics.formats import Format
from jaxcomp.numerics.quantized_array import QuantizedArray
from jaxcomp.ptq.report import LayerReport


class DenseWriter:
    """The `Writer` that stores each weight as it is. Subclasses change how a block is encoded."""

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
    def nbytes(spec: Spec, formats: Mapping[str, Format], dtype: np.dtype) -> int:
        ends = [
            s for name, s in spec.outer_shapes().items() if not (spec.tied and name == spec.head)
        ]
        blocks = [shape for block in spec.blocks for shape in block.shapes().values()]
        return dtype.itemsize * sum(map(math.prod, ends + blocks))

    def config(self) -> dict[str, Any]:
        dropped = "transformers_weights", "quantization_config"
        raw = {key: v for key, v in self._checkpoint.raw_config.items() if key not in dropped}
        if self._spec.tied and self._spec.head in self._checkpoint.tensors:
            raw["tie_word_embeddings"] = False  # vLLM would skip a head that differs.
        return raw

    def write_ends(self, tensors: Mapping[str, np.ndarray]) -> None:
        self._staging.write_shard(0, tensors)

    def write_block(self, number: int, params: Flat, reports: Sequence[LayerReport] = ()) -> None:
        prefix = self._spec.prefix(number)
        tensors = {prefix + name: tensor for name, tensor in self._encode(number, params).items()}
        self._staging.write_shard(number + 1, tensors, [report._asdict() for report in reports])

    def read_block(self, number: int) -> dict[str, Leaf]:
        prefix, stored = self._spec.prefix(number), self._staging.read_shard(number + 1)
        return self._decode(number, {name.removeprefix(prefix): t for name, t in stored.items()})

    def finish(self, report: Mapping[str, Any]) -> dict[str, Any]:
        return self._staging.finish(report)

    def _encode(self, number: int, params: Flat) -> dict[str, np.ndarray]:
        """The tensors that stand for a block's weights. Both are named within the block."""
        tensors = {}
        for name, weight in params.items():
            if isinstance(weight, QuantizedArray):
                raise ValueError(f"{self._spec.prefix(number)}{name} is packed, but has no format.")
            tensors[name] = np.asarray(weight)
        return tensors

    def _decode(self, number: int, tensors: Mapping[str, np.ndarray]) -> dict[str, Leaf]:
        return dict(tensors)
