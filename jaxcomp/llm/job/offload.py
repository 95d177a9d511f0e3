"""The places where activations wait: the device, then the host, then the disk."""

import os
import tempfile
import weakref
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxcomp.llm import malloc
from jaxcomp.llm.job.distributed import Cluster, local_rows
from jaxcomp.ptq.store import Held


class _OnDevice:
    def __init__(self, array: jax.Array) -> None:
        self._array = array

    def rows(self) -> np.ndarray:
        return local_rows(self._array)

    def load(self) -> jax.Array:
        return self._array


class _OnHost:
    def __init__(self, rows: np.ndarray, cluster: Cluster) -> None:
        self._rows, self._cluster = rows, cluster

    def rows(self) -> np.ndarray:
        return self._rows

    def load(self) -> jax.Array:
        return self._cluster.put(self._rows)


class _OnDisk:
    """A file that lasts as long as this object. It is not mapped, which would keep it resident."""

    def __init__(self, rows: np.ndarray, cluster: Cluster, folder: Path) -> None:
        descriptor, name = tempfile.mkstemp(dir=folder)
        self._path, self._shape, self._dtype = Path(name), rows.shape, rows.dtype
        self._cluster = cluster
        weakref.finalize(self, self._path.unlink, missing_ok=True)
        with os.fdopen(descriptor, "wb") as file:
            file.write(np.ascontiguousarray(rows).view(np.uint8).data)

    def rows(self) -> np.ndarray:
        return np.fromfile(self._path, np.uint8).view(self._dtype).reshape(self._shape)

    def load(self) -> jax.Array:
        return self._cluster.put(self.rows())


class Shelf:
    """One of those places. What lies on it can `load` the array, or give this host's `rows`."""

    def __init__(self, place: str, cluster: Cluster, folder: Path) -> None:
        self._place, self._cluster, self._folder = place, cluster, folder

    def __call__(self, array: jax.Array) -> Any:
        malloc.count(array.nbytes)
        return _OnDevice(array) if self._place == "device" else self._store(local_rows(array))

    def hold(self, rows: np.ndarray) -> Held:
        """Shelves the array of which these are this host's rows."""
        shape = len(rows) * jax.process_count(), *rows.shape[1:]
        return Held(jax.ShapeDtypeStruct(shape, rows.dtype), stored=self._store(rows))

    def _store(self, rows: np.ndarray) -> Any:
        if self._place == "device":
            return _OnDevice(self._cluster.put(rows).block_until_ready())
        if self._place == "host":
            return _OnHost(rows, self._cluster)
        return _OnDisk(rows, self._cluster, self._folder)


def places(sizes: list[int], device_room: int, host_room: int) -> list[str]:
    """Gives each batch the first place that has room. All are in bytes for one device."""
    room, result = {"device": device_room, "host": host_room, "disk": sum(sizes)}, []
    for size in sizes:
        result.append(next(place for place, left in room.items() if size <= left))
        room[result[-1]] -= size
    return result
