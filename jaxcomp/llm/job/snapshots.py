"""Saves the activations between two blocks with Orbax, a few at a time, and reads them back."""

import contextlib
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore

from jaxcomp.llm.io import files
from jaxcomp.ptq.store import Held

# The checkpoint of this name is saved after all the others, and lists them.
LAST = "last"
_UNCHECKED, _DELETED, _MANIFEST = "unchecked", "deleted", "manifest.ocdbt"
_PART = re.compile(rf"(\d+|{LAST}|{_UNCHECKED}|{_DELETED})(\.orbax-checkpoint-tmp.*)?")
_MOST_PARTS, _SMALLEST_PART = 64, 2**24


def part_bytes(total: int) -> int:
    """About how much of this many bytes is in memory at once."""
    return min(max(total // _MOST_PARTS, _SMALLEST_PART), total)


class _OnEveryHost(ocp.type_handlers.NumpyHandler):
    """Orbax's own handler takes NumPy arrays to be replicas, and writes only those of host 0."""

    async def serialize(self, values: Any, infos: Any, args: Any = None) -> list[Any]:
        for rows, info in zip(values, infos, strict=True):
            await info.await_path_creation()
            chunk, host = (1, *rows.shape[1:]), jax.process_index()
            spec = ocp.type_handlers.get_json_tspec_write(
                info, True, rows.shape, chunk, rows.dtype, process_index=host
            )
            store = await tensorstore.open(spec, create=True, context=info.ts_context)
            await store.write(rows)
        return []


def _checkpointer() -> ocp.Checkpointer:
    """One that saves this host's rows alone. Orbax's v1 interface always waits for all hosts."""
    host = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
    handlers = (np.ndarray, _OnEveryHost()), (jax.Array, ocp.type_handlers.ArrayHandler())
    registry = ocp.type_handlers.create_type_handler_registry(*handlers)
    handler = ocp.PyTreeCheckpointHandler(
        use_zarr3=True,
        use_compression=False,
        multiprocessing_options=alone,
        type_handler_registry=registry,
    )
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def _checksum(rows: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(rows).view(np.uint8).data)


@contextlib.contextmanager
def _plainly_named(folder: Path) -> Iterator[Path]:
    """Yields a link to a folder. Orbax reads a path as a pattern, and TensorStore as a URL."""
    with tempfile.TemporaryDirectory(prefix="jaxcomp-") as parent:
        (link := Path(parent, "activations")).symlink_to(os.path.abspath(folder))
        yield link


def save(folder: Path, arrays: dict[str, Held]) -> None:
    """Empties `arrays` as it goes, so that they can be freed. Each part is read back."""
    total = sum(each.like.size * each.like.dtype.itemsize for each in arrays.values())
    limit, parts = part_bytes(total // jax.process_count()), list[str]()
    folder.mkdir(exist_ok=True)
    while arrays:
        part: dict[str, np.ndarray] = {}
        while arrays and sum(rows.nbytes for rows in part.values()) < limit:
            name = next(iter(arrays))
            part[name] = arrays.pop(name).stored.rows()
        parts.append(str(len(parts)) if arrays else LAST)
        metadata = {"parts": parts, "crc32": {name: _checksum(rows) for name, rows in part.items()}}
        with _plainly_named(folder) as link, _checkpointer() as checkpointer:
            checkpointer.save(link / _UNCHECKED, part, custom_metadata=metadata)
        part.clear()
        _read(folder, _UNCHECKED)
        (folder / _UNCHECKED).rename(folder / parts[-1])


def load(folder: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Yields this host's rows of each array."""
    for store in folder.glob("*/ocdbt.process_*"):
        # Given a path with brackets, Orbax left this host's store without its index one level up.
        if not (store.parent / _MANIFEST).exists() and (store / _MANIFEST).exists():
            shutil.copytree(store, store.parent, dirs_exist_ok=True)
    with _reading(folder) as (link, checkpointer):
        parts = checkpointer.metadata(link / LAST).custom_metadata["parts"]
    for part in parts:
        yield from _read(folder, part).items()


def _read(folder: Path, part: str) -> dict[str, np.ndarray]:
    with _reading(folder) as (link, checkpointer):
        checksums = checkpointer.metadata(link / part).custom_metadata["crc32"]
        arrays = checkpointer.restore(link / part)
        if {name: _checksum(rows) for name, rows in arrays.items()} != checksums:
            raise ValueError("a checksum differs")
    return arrays


@contextlib.contextmanager
def _reading(folder: Path) -> Iterator[tuple[Path, ocp.Checkpointer]]:
    with _plainly_named(folder) as link, _checkpointer() as checkpointer:
        try:
            yield link, checkpointer
        except MemoryError:
            raise
        except Exception as error:  # Orbax and TensorStore raise many types.
            cause = str(error).strip().partition("\n")[0].replace(str(link), str(folder))
            raise ValueError(f"{folder} is damaged: {cause}") from error


def delete(folder: Path) -> None:
    """Deletes a save, finished or not, and nothing else that is in its folder."""
    if (folder / LAST).exists():  # A save that is half deleted must not look finished.
        shutil.rmtree(folder / _DELETED, ignore_errors=True)
        (folder / LAST).rename(folder / _DELETED)
    for part in [*folder.iterdir()]:
        if _PART.fullmatch(part.name) and part.is_dir():
            shutil.rmtree(part)
    files.prune(folder)
