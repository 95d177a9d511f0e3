"""Chooses the files that a quantized copy keeps, beside its config and weights."""

import fnmatch
import glob
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from jaxcomp.llm import files
from jaxcomp.llm.checksums import REPORT
from jaxcomp.llm.progress import LOG
from jaxcomp.llm.source import Source

_FORMATS = (
    *("safetensors", "bin", "pt", "pth", "ckpt", "distcp", "pkl", "npz", "h5", "keras", "msgpack"),
    *("gguf", "ggml", "llamafile", "onnx", "onnx_data", "onnx_data_*", "onnx.data", "ot", "pte"),
    *("tflite", "litertlm", "task", "mlmodel", "nemo", "engine"),
)
_WEIGHTS = [f"*.{suffix}{index}" for suffix in _FORMATS for index in ("", ".index*.json")]
# An adapter's config would make transformers look for weights that are not copied.
_ADAPTER = "adapter_config.json"
_NEVER = "config.json", REPORT, _ADAPTER


def find(source: Source, excluded: Collection[Path]) -> dict[str, Path]:
    """Returns, by relative name, all but hidden files, weights, other models and those excluded."""
    source.fetch_all(but=[*_WEIGHTS, ".*", "*/.*"])
    seen = {os.path.realpath(path) for path in (source.folder, *excluded)}
    found = dict(_walk(source, source.folder, seen, False))
    if left := [name for name, path in found.items() if path is None]:
        LOG.info("Not copied, as they hold weights: %s.", ", ".join(left))
    return {name: path for name, path in found.items() if path}


def _walk(
    source: Source, folder: Path, seen: set[str], in_module: bool
) -> Iterator[tuple[str, Path | None]]:
    """Yields None for what a subfolder loses because it holds weights."""
    for path in sorted(folder.iterdir()):
        name, real = path.relative_to(source.folder).as_posix(), os.path.realpath(path)
        if files.is_hidden(path.name) or path.name == "__pycache__" or name in _NEVER:
            continue
        if real in seen:  # It is excluded, or a link back to a folder above it.
            continue
        if path.is_file():
            if in_module or not any(fnmatch.fnmatchcase(name, each) for each in _WEIGHTS):
                yield name, path
            elif folder != source.folder:
                yield name, None
        elif path.is_dir():
            # A module of sentence-transformers, such as 2_Dense, has weights of its own.
            if module := bool(re.fullmatch(r"\d+_\w+", name)):
                source.fetch_matching([f"{glob.escape(name)}/*"])
            elif _is_model(path):
                yield f"{name}/", None
                continue
            yield from _walk(source, path, seen | {real}, in_module or module)


def _is_model(folder: Path) -> bool:
    """Whether it holds a model of its own, such as a trainer's checkpoint or an earlier result."""
    if (config := folder / "config.json").is_file():
        return b'"model_type"' in config.read_bytes()
    return (folder / _ADAPTER).is_file()
