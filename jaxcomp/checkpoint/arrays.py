"""Writes and reads a flat dict of arrays with Orbax, each host its own shards."""

import contextlib
import logging
import math
import os
import re
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from etils import epath
from orbax.checkpoint import v1 as ocp

from jaxcomp.graph import hosts

_CHUNK_BYTES = 1 << 26
# How much is in flight at once, unless one array is larger.
_BATCH_BYTES = 1 << 28
# What Orbax or TensorStore takes for a pattern, a URL, a separator or a lock, or cannot encode.
_MISREAD = re.compile(r"\*\*|gs:/|__lock|[\\\ud800-\udfff]")


def _chunks(_: Any, array: Any) -> Any:
    """Halves each shard until it fits a chunk, or a long axis is odd.

    A chunk must divide its shard, so under a fixed limit a prime length falls into single numbers.
    """
    shape = array.sharding.shard_shape(array.shape) if isinstance(array, jax.Array) else array.shape
    size = math.prod(shape) * array.dtype.itemsize
    wanted = 1 << ((size - 1) // _CHUNK_BYTES).bit_length()
    parts = math.gcd(wanted, *(length for length in shape if length * wanted > max(shape)))
    options = ocp.options.ArrayOptions.Saving.StorageOptions
    return options(chunk_byte_size=size // parts) if parts > 1 else None


def _is_news(record: logging.LogRecord) -> bool:
    return "Skipping merge of OCDBT" not in str(record.msg)


@contextlib.contextmanager
def _link_to(folder: epath.Path) -> Iterator[epath.Path]:
    """Gives a folder a plain name for a while. Orbax needs the same one on every host."""
    link = epath.Path(hosts.as_on_first(f"{tempfile.gettempdir()}/jaxcomp-{uuid.uuid4().hex}"))
    try:
        with hosts.together():
            link.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):  # Processes may share a machine.
                os.symlink(folder, link)
            yield link
    finally:
        link.unlink(missing_ok=True)


@contextlib.contextmanager
def _orbax_at(path: epath.Path) -> Iterator[epath.Path]:
    """Sets Orbax's options, and gives a name for `path` that it reads rightly."""
    context = ocp.Context()
    saving = context.array.saving
    # These two look for their files by a pattern, and find none under a path such as run[1].
    saving.use_ocdbt, saving.array_metadata_store = False, None
    saving.use_zarr3 = saving.use_compression = saving.use_replica_parallel = False
    saving.enable_write_sharding_file = False
    saving.scoped_storage_options_creator = _chunks
    context.memory.deepcopy_host_arrays = False
    context.pytree.loading.partial_load = True
    with context, contextlib.ExitStack() as stack:
        logging.getLogger("absl").addFilter(_is_news)
        stack.callback(logging.getLogger("absl").removeFilter, _is_news)
        if os.fspath(path).startswith("/") and _MISREAD.search(os.fspath(path)):
            path = stack.enter_context(_link_to(path.parent)) / path.name
        yield path


def write(path: epath.Path, arrays: Mapping[str, Any], metadata: Mapping[str, Any]) -> None:
    """Saves the arrays with custom metadata, and compares what can be read back with both."""
    # Orbax takes only NumPy arrays for what each host has a copy of, and host 0 writes those.
    arrays = {name: np.asarray(x) if _is_a_copy(x) else x for name, x in arrays.items()}
    with _orbax_at(path) as place:
        ocp.save(place, arrays, custom_metadata=dict(metadata))
    first = jax.process_index() == 0
    same = read_metadata(path) == metadata or not first
    for name, found in read(path, arrays):
        if first or isinstance(found, jax.Array):
            same &= _is_same(arrays[name], found)
    with hosts.together():
        if not same:
            raise OSError(f"Nothing was saved: {path.parent} gives back other bytes than it took.")


def read_metadata(path: epath.Path) -> dict[str, Any]:
    """Returns the custom metadata."""
    with _orbax_at(path) as place:
        return ocp.checkpointables_metadata(place).custom_metadata


def read(path: epath.Path, like: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yields the named arrays, each in the sharding of its like, or in NumPy if that has none."""

    def target(x: Any) -> Any:
        if sharding := getattr(x, "sharding", None):
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)
        return np.broadcast_to(np.zeros((), x.dtype), x.shape)

    for batch in _batches(like):
        with _orbax_at(path) as place:
            found = ocp.load(place, {name: target(x) for name, x in batch.items()})
        while found:
            yield found.popitem()


def _is_a_copy(array: Any) -> bool:
    return jax.process_count() > 1 and isinstance(array, jax.Array) and array.is_fully_addressable


def _batches(arrays: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    batch, size = dict[str, Any](), 0
    for name, array in arrays.items():
        batch[name], size = array, size + array.size * array.dtype.itemsize
        if size >= _BATCH_BYTES:
            yield batch
            batch, size = {}, 0
    if batch:
        yield batch


def _is_same(first: Any, second: Any) -> bool:
    """Compares the bytes of the shards that are on this host."""

    def shards(array: Any) -> list[Any]:
        return (
            [s.data for s in array.addressable_shards] if isinstance(array, jax.Array) else [array]
        )

    def blocks(shard: Any) -> list[np.ndarray]:
        data = np.asarray(shard).reshape(-1).view(np.uint8)
        return np.array_split(data, data.size // _CHUNK_BYTES + 1)

    return all(
        all(map(np.array_equal, blocks(a), blocks(b)))
        for a, b in zip(shards(first), shards(second), strict=True)
    )
