"""Writes the params of a loaded model as a Hugging Face folder, or as GGUF."""

import os
import shutil
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxcomp.graph import hosts
from jaxcomp.llm.io import companions, destination, files, stored_params, writer
from jaxcomp.llm.io.checksums import REPORT_VERSION
from jaxcomp.llm.io.gguf import stored_params as gguf_params
from jaxcomp.llm.io.reader import Checkpoint
from jaxcomp.llm.io.staging import Staging
from jaxcomp.llm.io.stored_params import StoredParams
from jaxcomp.llm.io.writer import Writer
from jaxcomp.llm.models.dense import Params
from jaxcomp.ptq.report import LayerReport


def save(
    checkpoint: Checkpoint, params: Params, out: str | os.PathLike[str], format: str | None = None
) -> Path:
    """Writes `params` beside the config, tokenizer and companions of the model they came from.

    Float weights give a plain folder, and `QuantizedArray`s a compressed-tensors one. One block at
    a time is brought to the host. With several processes all must call it, and the first writes.

    Args:
      checkpoint: the model that was loaded.
      params: nested as `load` gives them.
      out: a new or empty folder, or one that holds only an unchanged result of jaxcomp's.
      format: see `writer.choose`.

    Returns:
      The absolute path of `out`.
    """
    is_gguf = gguf_params.need_gguf(params) if format is None else format == "gguf"
    stored = (gguf_params.of if is_gguf else stored_params.of)(checkpoint, params)
    folder, source = Path(os.path.realpath(files.local(out))), checkpoint.source
    report = {"jaxcomp_report_version": REPORT_VERSION, destination.SAVED: True}
    origin = {"model": source.name, "commit": source.commit, "skipped": stored.ignored}
    write(checkpoint, stored, writer.choose(stored.formats, format), folder, report | origin)
    return folder


def write(
    checkpoint: Checkpoint,
    stored: StoredParams,
    kind: type[Writer],
    folder: Path,
    report: Mapping[str, Any],
    layers: Sequence[LayerReport] = (),
    private: Collection[Path] = (),
    home: Path | None = None,
) -> dict[str, Any] | None:
    """Writes a result beside its report, which host 0 gets back.

    `private` files are not copied. It is staged in `home`, or else beside `folder`.
    """
    kind.check(checkpoint.config, stored.formats)
    result = None
    workspace, output = None, None
    try:
        with hosts.together():
            if jax.process_index() == 0:
                destination.earlier_result(folder, saving=destination.SAVED in report)
                copied = companions.of(checkpoint, [folder, *private])
                workspace = _workspace(home or folder)
                staging = Staging(workspace, len(stored.blocks) + 1)
                output = kind(checkpoint, stored.formats, stored.ignored, staging)
                staging.start(_with_dtype(output.config(), stored.dtype), copied)
        _write(stored, output, layers)
        with hosts.together():
            if output is not None:
                result = output.finish(report)
                staging.publish(folder)
                staging.discard()
    finally:
        # A move that could not be undone leaves the only copy of the earlier result there.
        if workspace is not None and not staging.holds_replaced():
            shutil.rmtree(workspace, ignore_errors=True)
    return result


def _workspace(out: Path) -> Path:
    """A new hidden folder, on the file system of `out`."""
    home = out if out.is_dir() else out.parent
    home.mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix=".jaxcomp-saving-", dir=home))


def _with_dtype(config: Mapping[str, Any], dtype: np.dtype) -> dict[str, Any]:
    keys = [key for key in ("dtype", "torch_dtype") if key in config] or ["dtype"]
    return {**config, **dict.fromkeys(keys, dtype.name)}


def _write(stored: StoredParams, output: Writer | None, layers: Sequence[LayerReport]) -> None:
    """All hosts gather each shard, and the one that has an `output` writes it."""
    ends = hosts.gather(stored.ends)
    with hosts.together():
        if output is not None:
            output.write_ends(ends, layers)
    del ends
    for number, block in enumerate(stored.blocks):
        params = hosts.gather(block.params)
        with hosts.together():
            if output is not None:
                output.write_block(number, block.fold(params))
