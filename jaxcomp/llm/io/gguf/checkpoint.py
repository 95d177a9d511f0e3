"""Reads back a GGUF that jaxcomp wrote, or that llama-quantize made of one."""

import functools
import os
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path

import gguf
import numpy as np

from jaxcomp.llm.io import checksums, files
from jaxcomp.llm.io.derived import Derived, Lazy
from jaxcomp.llm.io.gguf import header, vocabulary
from jaxcomp.llm.io.gguf.layout import Entry, Layout
from jaxcomp.llm.io.gguf.tensor_types import FLOATS
from jaxcomp.llm.io.hub import GGUF
from jaxcomp.llm.io.reader import Checkpoint
from jaxcomp.spelling import option

VERSION_KEY, CONFIG_KEY = "jaxcomp.version", "jaxcomp.config"
VERSION = 1


def open_any(model: str | os.PathLike[str], revision: str | None = None) -> Checkpoint:
    """Opens a GGUF file, a folder that holds one and no other model, or a Hugging Face model."""
    path = files.local(model)
    if (path / GGUF).is_file() and not (path / "config.json").exists():
        path /= GGUF
    elif path.suffix.lower() != ".gguf" or path.is_dir():
        return Checkpoint(model, revision)
    elif not path.exists():
        raise FileNotFoundError(f"There is no file {os.fspath(model)}.")
    if revision is not None:
        raise ValueError(
            f"{os.fspath(model)} is on this machine, and only a model on the Hub has revisions. "
            f"Leave out {option('revision', revision)}."
        )
    return GgufCheckpoint(path, os.fspath(model))


class GgufCheckpoint(Checkpoint):
    """Its config and tokenizer lie in a temporary folder. Tensors are expanded as they are read.

    If any is quantized, all become float32, which holds their values without rounding them again.
    """

    def __init__(self, path: Path, name: str) -> None:
        self._path, self._header = path.absolute(), header.read(path.absolute())
        fields = self._header.fields
        if CONFIG_KEY not in fields:
            raise ValueError(
                f"{name} is a GGUF that jaxcomp did not write. It reads only its own, and what "
                "llama-quantize makes of those. Name the Hugging Face model instead."
            )
        if fields.get(VERSION_KEY) != VERSION:
            raise ValueError(
                f"{name} has {VERSION_KEY} {fields.get(VERSION_KEY)}, and this release reads "
                f"{VERSION}. Upgrade jaxcomp."
            )
        if fields.get("split.count", 0) > 1:
            raise ValueError(f"{name} is part of a split GGUF. Use llama-gguf-split --merge.")
        folder = Path(tempfile.mkdtemp(prefix="jaxcomp-gguf-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        (folder / "config.json").write_text(fields[CONFIG_KEY], "utf-8")
        try:
            vocabulary.restore(fields, folder)
            super().__init__(folder)
        except KeyError as error:
            raise ValueError(f"The metadata of {name} lacks {error}.") from error
        except ValueError as error:
            cause = str(error).replace(str(folder / "config.json"), CONFIG_KEY)
            raise ValueError(f"{name}: {cause}") from error
        self.source.name = name

    @property
    def shards(self) -> list[Path]:
        return [self._path]

    @property
    def nbytes(self) -> int:
        return self._path.stat().st_size

    @functools.cached_property
    def tensors(self) -> dict[str, Lazy]:
        stored, folder = self._header.tensors, self._path.parent
        if self._path.name == GGUF:
            checksums.verify(folder, [GGUF])
        by_source: dict[str, list[Entry]] = {}
        for entry in Layout(self.raw_config, not self.config.tied).entries:
            found = stored.get(entry.name)
            # llama-quantize drops leading axes of size 1.
            if found is None or _squeezed(found.shape) != _squeezed(entry.shape):
                raise ValueError(
                    f"{self.source.name} does not fit the config in its metadata: it has no "
                    f"{entry.name} of the shape {entry.shape}."
                )
            by_source.setdefault(entry.source.name, []).append(entry)
        is_float = all(tensor.type in FLOATS for tensor in stored.values())
        return {name: self._lazy(entries, is_float) for name, entries in by_source.items()}

    def _lazy(self, entries: Sequence[Entry], is_float: bool) -> Derived:
        shape, stored = entries[0].source.shape, [self._header.tensors[x.name] for x in entries]
        dtype = FLOATS[stored[0].type if is_float else gguf.GGMLQuantizationType.F32]

        def make(rows: range) -> np.ndarray:
            whole = np.empty(shape, dtype)
            for entry, tensor in zip(entries, stored, strict=True):
                entry.transform.undo(_expanded(tensor).reshape(entry.shape), whole)
            return whole[rows.start : rows.stop]

        return Derived(shape, dtype, sum(tensor.nbytes for tensor in stored), make)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _expanded(tensor: header.Tensor) -> np.ndarray:
    if tensor.type in FLOATS:
        return tensor.read().view(FLOATS[tensor.type])
    try:
        return gguf.dequantize(tensor.read(), tensor.type)
    except NotImplementedError:
        raise ValueError(
            f"{tensor.path} holds {tensor.type.name}, which the gguf package cannot expand."
        ) from None
