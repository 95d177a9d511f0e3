"""Writes a checkpoint shard by shard, in a folder that gets its name only when it is complete."""

import contextlib
import errno
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from jaxcomp.llm.source import INDEX, Source

REPORT = "jaxcomp-report.json"


def _files(folder: Path) -> list[str]:
    found = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in found)


def check_destination(out: Path) -> None:
    """Refuses anything but a new folder, an empty one, or one that holds only an earlier result."""
    if not out.exists():
        return
    if not out.is_dir():
        raise FileExistsError(f"{out} is a file. Choose another --out.")
    try:
        ours = {REPORT, *json.loads((out / REPORT).read_bytes())["files"]}
    except (OSError, ValueError, KeyError, TypeError):
        ours = set()
    for entry in sorted(out.iterdir()):
        names = [f"{entry.name}/{name}" for name in _files(entry)] if entry.is_dir() else []
        if other := set(names or [entry.name]) - ours:
            raise FileExistsError(
                f"{out} holds {min(other)}, which jaxcomp did not write. Choose another --out."
            )
    if out.is_mount() or out == Path.cwd():
        raise FileExistsError(
            f"{out} is the working folder or a mount point, so it cannot be replaced. Name a new "
            "folder inside it."
        )


class Draft:
    """A checkpoint that is being written."""

    def __init__(self, folder: Path, shards: int) -> None:
        self._folder, self._shards = folder, shards
        self._places: dict[str, str] = {}
        self.size = 0

    def write_json(self, name: str, content: Mapping[str, Any]) -> None:
        (self._folder / name).write_text(json.dumps(content, indent=2) + "\n", "utf-8")

    def copy_companions(self, source: Source) -> None:
        for name in source.companions():
            (self._folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source.folder / name, self._folder / name)

    def write_shard(self, tensors: Mapping[str, Any]) -> None:
        name = f"model-{len(set(self._places.values())) + 1:05}-of-{self._shards:05}.safetensors"
        arrays = {key: np.ascontiguousarray(tensor) for key, tensor in tensors.items()}
        try:
            safetensors.numpy.save_file(arrays, self._folder / name, {"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(errno.EIO, str(error)) from None
        shutil.copymode(self._folder / "config.json", self._folder / name)  # It starts private.
        self._places |= dict.fromkeys(arrays, name)
        self.size += sum(array.nbytes for array in arrays.values())

    def finish(self, report: Mapping[str, Any]) -> None:
        self.write_json(INDEX, {"metadata": {"total_size": self.size}, "weight_map": self._places})
        self.write_json(REPORT, {**report, "files": _files(self._folder)})
        for name in _files(self._folder):
            with (self._folder / name).open("rb+") as file:
                os.fsync(file.fileno())


@contextlib.contextmanager
def drafting(out: Path, shards: int, size: int) -> Iterator[Draft]:
    """Yields a draft that becomes `out` if the block ends well, and is deleted otherwise.

    Args:
      out: the destination, resolved.
      shards: how many there will be.
      size: about how many bytes they will take.
    """
    out.parent.mkdir(parents=True, exist_ok=True)
    if (free := shutil.disk_usage(out.parent).free) < size:
        raise OSError(
            f"The result needs {size / 1e6:,.1f} MB, but the disk of {out.parent} has "
            f"{free / 1e6:,.1f} MB free. Make room, or choose another --out."
        )
    scratch = Path(tempfile.mkdtemp(prefix=f".{out.name}.partial-", dir=out.parent))
    new, old = scratch / "new", scratch / "old"
    try:
        new.mkdir()
        yield Draft(new, shards)
    except BaseException as error:
        shutil.rmtree(scratch)
        if isinstance(error, OSError) and error.errno:
            raise OSError(f"{out} was not written, and nothing was changed: {error}") from error
        raise
    try:
        check_destination(out)
        if out.exists():
            out.rename(old)
        new.rename(out)
    except OSError as error:
        raise OSError(f"{error} The finished model is in {new}.") from error
    shutil.rmtree(scratch)
