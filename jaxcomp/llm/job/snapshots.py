"""Saves the activations between two blocks in the background, so that a resumed job replays less.

A job never waits for a snapshot, and keeps nothing in memory for one. If the device overtakes the
disk, the snapshot is dropped: replaying is then the quicker way anyway.
"""

import re
import time
import weakref
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from jaxcomp.llm.job import array_file
from jaxcomp.llm.job.offload import Activation
from jaxcomp.llm.progress import LOG

# The seconds between snapshots. They double whenever one is dropped.
INTERVAL = 5.0
_NAME = re.compile(r"activations-(?P<blocks>[1-9][0-9]*)-(?P<job>[0-9a-f]{16})\.(bin|json(\.tmp)?)")


class _Overtaken(Exception):
    """The job has freed an activation that is not yet saved."""


class Snapshots:
    """One host's snapshots of one job, each known by the number of blocks before it.

    Args:
      folder: the host's progress folder.
      job: the digest of the job's fingerprint.
    """

    def __init__(self, folder: Path, job: str) -> None:
        self._folder, self._job = folder, job[:16]
        self._pool, self._interval, self._last = ThreadPoolExecutor(1), INTERVAL, time.monotonic()
        self._saving: Future[None] | None = None

    def saved(self) -> list[int]:
        """The numbers of the complete ones, in order."""
        found = [(blocks, index) for blocks, index in _indexes(self._folder) if index.exists()]
        return sorted(blocks for blocks, index in found if index == self._index(blocks))

    def load(self, blocks: int) -> Iterator[tuple[str, np.ndarray]]:
        return array_file.read(self._index(blocks))

    def offer(self, blocks: int, activations: Mapping[str, Activation]) -> None:
        """Starts a snapshot, if one is due."""
        busy = self._saving is not None and not self._saving.done()
        if not busy and time.monotonic() - self._last >= self._interval:
            references = {name: weakref.ref(each) for name, each in activations.items()}
            self._last = time.monotonic()
            self._saving = self._pool.submit(self._save, blocks, references)

    def close(self) -> None:
        self._pool.shutdown()

    def _index(self, blocks: int) -> Path:
        return self._folder / f"activations-{blocks}-{self._job}.json"

    def _save(self, blocks: int, references: Mapping[str, weakref.ref[Activation]]) -> None:
        def rows(name: str) -> tuple[str, np.ndarray]:
            if (activation := references[name]()) is None:
                raise _Overtaken
            return name, activation.rows()

        # One earlier snapshot stays, since the shard before this one may not be written yet.
        earlier = [self._index(each) for each in self.saved() if each < blocks][-1:]
        try:
            delete(self._folder, *earlier)
            array_file.write(self._index(blocks), map(rows, references))
        except (_Overtaken, OSError) as error:
            self._interval *= 2
            array_file.delete(self._index(blocks))
            if isinstance(error, OSError):
                LOG.warning("No activations were saved, so resuming would take longer: %s", error)


def _indexes(folder: Path) -> set[tuple[int, Path]]:
    matches = filter(None, (_NAME.fullmatch(path.name) for path in folder.glob("activations-*")))
    return {(int(m["blocks"]), folder / f"{m[0].partition('.')[0]}.json") for m in matches}


def exist(folder: Path) -> bool:
    """Whether a folder holds a complete snapshot of any job."""
    return any(index.exists() for _, index in _indexes(folder))


def delete(folder: Path, *kept: Path) -> None:
    """Deletes the snapshots of every job, complete or not."""
    for index in {index for _, index in _indexes(folder)} - {*kept}:
        array_file.delete(index)
