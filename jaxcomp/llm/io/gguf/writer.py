"""Writes a model as one GGUF file. Its blocks are staged as jaxcomp's arrays, and then joined."""

import errno
import functools
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValue, GGUFValueType

from jaxcomp.llm.io.gguf import blocks, header, layout, tensor_types, vocabulary
from jaxcomp.llm.io.gguf.checkpoint import CONFIG_KEY, VERSION, VERSION_KEY
from jaxcomp.llm.io.gguf.layout import Entry, Layout, Source
from jaxcomp.llm.io.reader import Checkpoint
from jaxcomp.llm.io.safetensors import Tensor
from jaxcomp.llm.io.staging import Staging
from jaxcomp.llm.models.dense import Flat, Leaf
from jaxcomp.llm.models.spec import Spec, text_config
from jaxcomp.llm.progress import LOG
from jaxcomp.numerics import quantized_array
from jaxcomp.numerics.formats import Format
from jaxcomp.numerics.gguf_formats import SUPER_BLOCK, GgufFormat
from jaxcomp.numerics.quantized_array import QuantizedArray
from jaxcomp.numerics.scales import Scales
from jaxcomp.ptq.report import LayerReport

_ALIGNMENT = gguf.GGUF_DEFAULT_ALIGNMENT
# A vocabulary's share for each token, with its merge, where only a config is at hand.
_TOKEN_BYTES = 64
_FLOAT32 = np.dtype(np.float32)


class GgufWriter:
    """The `Writer` for llama.cpp.

    Making one, or asking for its `overhead`, refuses a model or a tokenizer that llama.cpp would
    not run as transformers does. Neither reads a weight.
    """

    MENU: ClassVar[tuple[str, ...]] = "q2_k", "q3_k", "iq4_xs", "q4_k", "q5_k", "q6_k", "q8_0"
    DENSE_MENU: ClassVar[tuple[str, ...]] = MENU
    EMBEDDING_MENU: ClassVar[tuple[str, ...]] = MENU
    # On an x86 CPU, from benchmarks/gguf_types.py. The others that a size chooses are like q4_k.
    TIMES: ClassVar[Mapping[str, float]] = {
        "q2_k": 2.1,  # Taken to be q3_k's. Its fast product needs AVX-512, which most CPUs lack.
        "q3_k": 2.1,
        "iq4_xs": 2.2,
        "q5_k": 2.1,
        "q5_0": 2.0,
        "q6_k": 1.8,
        "q8_0": 1.6,
    }
    IS_ONE_FILE: ClassVar[bool] = True

    def __init__(
        self,
        checkpoint: Checkpoint,
        formats: Mapping[str, Format],
        ignored: Sequence[str],
        staging: Staging,
    ) -> None:
        self._checkpoint, self._spec, self._staging = checkpoint, checkpoint.config, staging
        self._formats = {f"{name}.weight": format_ for name, format_ in formats.items()}
        self._layout = Layout(checkpoint.raw_config, _has_head(checkpoint))
        self._metadata = _metadata(checkpoint, self._layout) | _vocabulary(checkpoint)
        for caution in self._layout.cautions:
            LOG.warning(caution)

    @staticmethod
    def check(spec: Spec, formats: Mapping[str, Format]) -> None:
        ends = (source for source in layout.sources(spec, not spec.tied) if not source.shard)
        widths = {x.name.removesuffix(".weight"): x.shape[-1] for x in ends if x.is_matrix}
        widths |= layout.widths(spec)
        for name, format_ in formats.items():
            if name not in widths:
                cause = "llama.cpp reads it only as float"
            elif not isinstance(format_, GgufFormat):
                cause = f"llama.cpp has no type {format_.name or format_}"
            elif not widths[name]:
                cause = "llama.cpp needs it transposed, so it must stay float"
            elif widths[name] % format_.block:
                cause = (
                    f"{format_.name} has blocks of {format_.block} inputs, which do not divide "
                    f"its runs of {widths[name]}"
                )
            else:
                continue
            raise ValueError(f"{name} cannot be stored as GGUF: {cause}.")

    @staticmethod
    def warn(spec: Spec, formats: Mapping[str, Format]) -> None:
        """llama.cpp runs all that `check` accepts."""

    @staticmethod
    def nbytes(spec: Spec, formats: Mapping[str, Format], dtype: np.dtype) -> int:
        return sum(
            GgufWriter.layer_bytes(
                formats.get(x.name.removesuffix(".weight")),
                x.shape,
                dtype if x.is_matrix else _FLOAT32,
            )
            for x in layout.sources(spec, not spec.tied)
        )

    @staticmethod
    def layer_bytes(format_: Format | None, shape: tuple[int, ...], dtype: np.dtype) -> int:
        return header.nbytes(shape, tensor_types.of(format_, dtype))

    @staticmethod
    def copies(spec: Spec, name: str) -> int:
        return 1

    @staticmethod
    def overhead(checkpoint: Checkpoint) -> int:
        own = Layout(checkpoint.raw_config, _has_head(checkpoint))
        metadata, size = _metadata(checkpoint, own), 24 + _ALIGNMENT
        try:
            metadata |= _vocabulary(checkpoint)
        except FileNotFoundError:  # A plan needs only config.json.
            size += _TOKEN_BYTES * checkpoint.config.vocabulary
        for key, x in metadata.items():
            size += 12 + len(key.encode()) + header.value_bytes(x.value, x.type, x.sub_type)
        shapes = {x.name: x.shape for x in own.entries}
        shapes |= {name: x.shape for name, x in own.constants.items()}
        for name, shape in shapes.items():
            # A block's bytes are even, so 16 blocks or floats need no padding.
            is_aligned = math.prod(shape) % (16 * SUPER_BLOCK if shape[1:] else 16) == 0
            size += 24 + len(name) + 8 * len(shape) + (0 if is_aligned else _ALIGNMENT)
        return size + sum(x.nbytes for x in own.constants.values())

    @staticmethod
    def widths(spec: Spec) -> dict[str, int]:
        return layout.widths(spec)

    @staticmethod
    def fused(spec: Spec) -> list[tuple[str, ...]]:
        """Each of llama.cpp's tensors has a type of its own."""
        return []

    def config(self) -> dict[str, Any]:
        return _config(self._checkpoint)

    def write_ends(self, tensors: Flat, reports: Sequence[LayerReport] = ()) -> None:
        self._write(0, tensors, reports)

    def rescaled(self, params: Flat) -> Flat:
        return params

    def write_block(self, number: int, params: Flat, reports: Sequence[LayerReport] = ()) -> None:
        prefix = self._spec.prefix(number)
        self._write(number + 1, {prefix + name: x for name, x in params.items()}, reports)

    def read_block(self, number: int) -> dict[str, Leaf]:
        stored, prefix = self._staging.read_shard(number + 1), self._spec.prefix(number)
        shapes = self._spec.blocks[number].shapes()
        return {name: self._read(stored, prefix + name, shape) for name, shape in shapes.items()}

    def finish(self, report: Mapping[str, Any]) -> dict[str, Any]:
        return self._staging.join(report, self._join)

    def _write(self, shard: int, tensors: Flat, reports: Sequence[LayerReport]) -> None:
        arrays: dict[str, Any] = {}
        for name, leaf in tensors.items():
            format_ = self._formats.get(name)
            if not isinstance(leaf, QuantizedArray):
                if format_ is not None:
                    raise ValueError(f"{name} is not packed in its format, {format_.name}.")
                arrays[name] = leaf
                continue
            if leaf.input_rounding is not None and leaf.input_rounding.smoothing is not None:
                raise ValueError(f"{name} holds smoothing, which must be folded first.")
            if format_ is None or blocks.format_of(leaf) != format_:
                raise ValueError(f"{name} is packed, but not in the format that it was given.")
            words = np.asarray(leaf.words).view(np.int32)
            parts = {"words": words, "dtype": np.zeros(1, leaf.dtype), **leaf.scales._asdict()}
            arrays |= {f"{name}:{part}": x for part, x in parts.items() if x is not None}
        self._staging.write_shard(shard, arrays, [report._asdict() for report in reports])

    def _read(self, stored: Mapping[str, Tensor], name: str, shape: tuple[int, ...]) -> Leaf:
        if name in stored:
            return stored[name].read()

        def part(key: str) -> Any:
            return stored[f"{name}:{key}"].read() if f"{name}:{key}" in stored else None

        return quantized_array.packed(
            part("words").view(np.uint32),
            Scales(*map(part, Scales._fields)),
            None,
            shape,
            part("dtype").dtype,
            tuple(range(len(shape) - 1)),
            self._formats[name].grid,
        )

    def _join(self, path: Path) -> None:
        """Holds one tensor at a time."""
        shards = [*map(self._staging.read_shard, range(self._spec.depth + 1))]
        entries, constants = self._layout.entries, self._layout.constants
        types = {x.name: self._type(x.source, shards[x.source.shard]) for x in entries}
        layers = [
            (types[x.name], x.shape) for x in entries if x.source.shard and x.source.is_matrix
        ]
        label = GGUFValue(int(tensor_types.file_type(layers)), GGUFValueType.UINT32)
        file = gguf.GGUFWriter(path, self._layout.architecture)
        for key, x in (self._metadata | {"general.file_type": label}).items():
            if key != "general.architecture":
                file.add_key_value(key, x.value, x.type, x.sub_type)
        for name, array in constants.items():
            file.add_tensor_info(name, array.shape, array.dtype, array.nbytes)
        for entry in entries:
            size = header.nbytes(entry.shape, type_ := types[entry.name])
            file.add_tensor_info(entry.name, entry.shape, _FLOAT32, size, type_)
        try:
            file.write_header_to_file()
            file.write_kv_data_to_file()
            file.write_ti_data_to_file()
            for array in constants.values():
                file.write_tensor_data(array)
            for entry in entries:
                file.write_tensor_data(self._bytes(entry, shards[entry.source.shard]))
        except OSError as error:  # NumPy gives a short write no number.
            raise OSError(error.errno or errno.EIO, error.strerror or str(error)) from error
        finally:
            file.close()
        header.read(path)  # As any reader would.

    def _type(self, source: Source, stored: Mapping[str, Tensor]) -> GGMLQuantizationType:
        is_kept = source.is_matrix and source.name in stored
        dtype = stored[source.name].dtype if is_kept else _FLOAT32
        return tensor_types.of(self._formats.get(source.name), dtype)

    def _bytes(self, entry: Entry, stored: Mapping[str, Tensor]) -> np.ndarray:
        source = entry.source
        leaf = self._read(stored, source.name, source.shape)
        if isinstance(leaf, QuantizedArray):
            array = blocks.encode(self._formats[source.name], leaf)
        else:
            array = np.asarray(leaf, None if source.is_matrix else _FLOAT32)
        return np.ascontiguousarray(entry.transform.apply(array)).view(np.uint8)


def _has_head(checkpoint: Checkpoint) -> bool:
    """A tied model may store a head that differs. That is known once its weights are."""
    spec = checkpoint.config
    return not spec.tied or spec.head in vars(checkpoint).get("tensors", ())


def _config(checkpoint: Checkpoint) -> dict[str, Any]:
    """That of the text model alone."""
    raw, text = checkpoint.raw_config, text_config(checkpoint.raw_config)
    dropped = {"transformers_weights", "quantization_config", "auto_map", "_name_or_path"}
    if text is not raw:
        dropped.add("architectures")
    ids = {key: raw[key] for key in ("bos_token_id", "eos_token_id") if raw.get(key) is not None}
    kept = {key: value for key, value in text.items() if key not in dropped}
    return kept | ids | {"tie_word_embeddings": not _has_head(checkpoint)}


@functools.lru_cache(maxsize=1)
def _vocabulary(checkpoint: Checkpoint) -> dict[str, GGUFValue]:
    return vocabulary.metadata(checkpoint)


def _metadata(checkpoint: Checkpoint, own: Layout) -> dict[str, GGUFValue]:
    """All but the tokenizer's. The file's type is filled in last."""
    source = checkpoint.source
    values = {
        "general.architecture": own.architecture,
        "general.type": "model",
        "general.name": Path(
            source.name if source.is_published else Path(source.name).resolve()
        ).name,
        "general.file_type": 0,
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
        **own.keys,
        VERSION_KEY: VERSION,
        CONFIG_KEY: json.dumps(_config(checkpoint)),
    }
    return {key: GGUFValue(value, _value_type(value)) for key, value in values.items()}


def _value_type(value: object) -> GGUFValueType:
    found = GGUFValueType.get_type(value)
    return GGUFValueType.UINT32 if found == GGUFValueType.INT32 else found
