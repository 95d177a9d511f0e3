"""The store in which activations wait: on the device while there is room, then the host, then disk.

Copies in both directions run in threads, beside the device's work.
"""

import collections
import os
import tempfile
import weakref
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import jax
import numpy as np

from jaxcomp.llm import malloc
from jaxcomp.llm.job.distributed import Cluster, local_rows
from jaxcomp.ptq.store import Address

Place = Literal["device", "host", "disk"]
# This many saves may be on their way off the device before the next has to wait.
_IN_FLIGHT = 2


class _File:
    """Rows in a file that lasts as long as this object. A mapped one would stay resident."""

    def __init__(self, rows: np.ndarray, folder: Path) -> None:
        descriptor, name = tempfile.mkstemp(dir=folder)
        self._path, self._shape, self._dtype = Path(name), rows.shape, rows.dtype
        weakref.finalize(self, self._path.unlink, missing_ok=True)
        with os.fdopen(descriptor, "wb") as file:
            file.write(np.ascontiguousarray(rows).view(np.uint8).data)

    def read(self) -> np.ndarray:
        return np.fromfile(self._path, np.uint8).view(self._dtype).reshape(self._shape)


class Activation:
    """One array in the store: on the device, or on its way to the host or the disk."""

    def __init__(self, content: jax.Array | Future[np.ndarray | _File]) -> None:
        self.content = content

    def rows(self) -> np.ndarray:
        """Returns this host's rows of it."""
        if not isinstance(self.content, Future):
            return local_rows(self.content)
        copy = self.content.result()
        return copy.read() if isinstance(copy, _File) else copy


class OffloadStore:
    """An `ActivationStore` for arrays whose first axis the devices share out. Close it after use.

    Args:
      places: where each batch waits.
      cluster: the devices.
      folder: for the files of batches that wait on disk.
    """

    def __init__(self, places: Sequence[Place], cluster: Cluster, folder: Path) -> None:
        self.places, self.folder, self._cluster = places, folder, cluster
        self._held = collections.defaultdict[Address, dict[int, Activation]](dict)
        self._outward, self._inward = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._leaving = collections.deque[list[Future[np.ndarray | _File]]]()
        self._arriving: dict[tuple[Address, int], Future[jax.Array]] = {}

    def prefetch(self, address: Address, slots: Collection[int]) -> None:
        if self.places[address.batch] != "device":
            for slot in slots:
                held = self._held[address][slot]
                self._arriving[address, slot] = self._inward.submit(self._fetch, held)

    def load(self, address: Address, slots: Collection[int]) -> dict[int, jax.Array]:
        return {
            slot: self._arriving.pop((address, slot)).result()
            if (address, slot) in self._arriving
            else self._fetch(self._held[address][slot])
            for slot in slots
        }

    def save(
        self,
        address: Address,
        arrays: Mapping[int, jax.Array | np.ndarray],
        keep: Collection[int] = (),
    ) -> None:
        """As in `ActivationStore`. A NumPy array stands for this host's rows."""
        held = {slot: each for slot, each in self._held[address].items() if slot in keep}
        self._held[address], place = held, self.places[address.batch]
        if place != "device" or jax.default_backend() == "cpu":
            malloc.count(sum(array.nbytes for array in arrays.values()))
        if place == "device":
            for slot, x in arrays.items():
                held[slot] = Activation(self._cluster.put(x) if isinstance(x, np.ndarray) else x)
            return
        copies = [self._outward.submit(self._offload, x, place) for x in arrays.values()]
        held.update(zip(arrays, map(Activation, copies), strict=True))
        self._leaving.append(copies)
        if len(self._leaving) > _IN_FLIGHT:
            for copy in self._leaving.popleft():
                copy.result()

    def activation(self, address: Address, slot: int) -> Activation:
        return self._held[address][slot]

    def close(self) -> None:
        """Stops the threads, and frees everything."""
        for pool in (self._inward, self._outward):
            pool.shutdown(cancel_futures=True)
        for holder in (self._held, self._leaving, self._arriving):
            holder.clear()

    def _offload(self, array: jax.Array | np.ndarray, place: Place) -> np.ndarray | _File:
        rows = array if isinstance(array, np.ndarray) else local_rows(array)
        return _File(rows, self.folder) if place == "disk" else rows

    def _fetch(self, held: Activation) -> jax.Array:
        return self._cluster.put(held.rows()) if isinstance(held.content, Future) else held.content


def places(sizes: list[int], device_room: int, host_room: int) -> list[Place]:
    """Gives each batch the first place that has room. All are in bytes for one device."""
    room: dict[Place, int] = {"device": device_room, "host": host_room, "disk": sum(sizes)}
    result = []
    for size in sizes:
        result.append(next(place for place, left in room.items() if size <= left))
        room[result[-1]] -= size
    return result
