"""Chooses the files that a quantized copy keeps, beside its config and weights."""

import fnmatch
import glob
import json
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from jaxcomp.llm.io import files
from jaxcomp.llm.io.checksums import REPORT
from jaxcomp.llm.io.hub import ADAPTER, TOKENIZER, Source
from jaxcomp.llm.io.reader import Checkpoint
from jaxcomp.llm.progress import LOG

_FORMATS = (
    *("safetensors", "bin", "pt", "pth", "ckpt", "distcp", "pkl", "npz", "h5", "keras", "msgpack"),
    *("gguf", "ggml", "llamafile", "onnx", "onnx_data", "onnx_data_*", "onnx.data", "ot", "pte"),
    *("tflite", "litertlm", "task", "mlmodel", "nemo", "engine"),
)
_WEIGHTS = [f"*.{suffix}{index}" for suffix in _FORMATS for index in ("", ".index*.json")]
# An adapter's config would make transformers look for weights that are not copied.
_NEVER = "config.json", REPORT, ADAPTER
_PROCESSORS = "*processor_config.json"
# A module of sentence-transformers, such as 2_Dense, which has weights of its own.
_MODULE = re.compile(r"\d+_\w+")
# A local folder may also hold its owner's data, logs and keys, so there only known kinds count.
_FOLDERS = "additional_chat_templates", "original"
_KINDS = re.compile(
    r".*\.(json|jinja2?|py|md|tiktoken|spm|model(\.v\w+)?)|Modelfile"
    r"|(.*[-_])?(merges|vocab|prompt|requirements|readme|licen[cs]e|notice|copying|policy)"
    r"([-_][\w.-]*|\.(txt|pdf))?",
    re.IGNORECASE,
)
_PRIVATE = re.compile(
    r"(?<![a-z])(secrets?|credentials?|keys?|auth|passwords?|token|account|kaggle|wandb"
    r"|train(er|ing)?|valid(ation)?|test|data(set)?|calib(ration)?)(?![a-z])",
    re.IGNORECASE,
)


def of(checkpoint: Checkpoint, excluded: Collection[Path]) -> dict[str, Path]:
    """Those of its base model, and over them an adapter's tokenizer, processor and settings."""
    base, own = checkpoint.base, checkpoint.source
    found = find(base, excluded)
    if own is base:
        return found
    own.fetch([_PROCESSORS])
    newer = {
        x.as_posix(): own.folder / x for x in (*own.essentials(), *own.essentials([_PROCESSORS]))
    }
    if checkpoint.tokenizer_source is own:
        stale = {path.as_posix() for path in base.essentials([*TOKENIZER, "tekken.json"])}
        if not any("chat_template" in name for name in newer):
            stale.discard("chat_template.json")  # It is the processor's, and not the tokenizer's.
        found = {name: path for name, path in found.items() if name not in stale}
    return found | newer


def find(source: Source, excluded: Collection[Path]) -> dict[str, Path]:
    """Returns the companions by relative name, and logs what else the folder holds."""
    source.fetch_all(but=[*_WEIGHTS, ".*", "*/.*"])
    seen = {os.path.realpath(path) for path in (source.folder, *excluded)}
    found = dict(_walk(source, source.folder, seen, False))
    if left := [name for name, path in found.items() if path is None]:
        LOG.info("Not copied, as they may be other weights or private: %s.", ", ".join(left))
    return {name: path for name, path in found.items() if path}


def _walk(
    source: Source, folder: Path, seen: set[str], in_module: bool
) -> Iterator[tuple[str, Path | None]]:
    """Yields None for what is left out, unless it is hidden or the model's own weights."""
    for path in sorted(folder.iterdir()):
        name, real = path.relative_to(source.folder).as_posix(), os.path.realpath(path)
        if files.is_hidden(path.name) or path.name == "__pycache__" or name in _NEVER:
            continue
        if real in seen:  # It is excluded, or a link back to a folder above it.
            continue
        if path.is_file():
            if in_module:
                yield name, path
            elif not any(fnmatch.fnmatchcase(name, each) for each in _WEIGHTS):
                known = _KINDS.fullmatch(path.name) and not _PRIVATE.search(path.name)
                yield name, path if known or source.is_published else None
            elif folder != source.folder:
                yield name, None
        elif path.is_dir():
            if module := _is_module(source, name):
                source.fetch_matching([f"{glob.escape(name)}/*"])
            elif _is_model(path) or not (in_module or source.is_published or name in _FOLDERS):
                yield f"{name}/", None
                continue
            yield from _walk(source, path, seen | {real}, in_module or module)


def _is_module(source: Source, name: str) -> bool:
    """Whether modules.json names a folder, or it is numbered as those are and has a config."""
    listing = source.folder / "modules.json"
    if listing.is_file() and json.dumps(name).encode() in listing.read_bytes():
        return True
    return bool(_MODULE.fullmatch(name)) and (source.folder / name / "config.json").is_file()


def _is_model(folder: Path) -> bool:
    """Whether it holds a model of its own, such as a trainer's checkpoint or an earlier result."""
    if (config := folder / "config.json").is_file():
        return b'"model_type"' in config.read_bytes()
    return (folder / ADAPTER).is_file()
