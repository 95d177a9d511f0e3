"""The folder in which a job keeps its progress, so that the same command can go on after a kill.

The progress is the staged shards on host 0. Version 1 also held activations, which are not needed.
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import jax

from jaxcomp.llm.io import files, staging
from jaxcomp.llm.io.staging import Staging
from jaxcomp.llm.job import array_file, fingerprint, replay, snapshots
from jaxcomp.llm.progress import LOG
from jaxcomp.spelling import option

VERSION = 2
_LOCK, _JOB, _TEXT, _VERSION = "lock", "job.json", "text.json", "jaxcomp_progress_version"
_ACTIVATIONS_1 = re.compile(
    r"after-[1-9][0-9]*/(\d+|last|unchecked|deleted)(\.orbax-checkpoint-tmp.*)?|deleted"
)
_LONGEST_NAME = 255


def place(out: Path, suffix: str) -> Path:
    """A hidden folder beside the destination, unless files could not move from there into it."""
    name = f".{out.name}{suffix}"
    if len(os.fsencode(name)) > _LONGEST_NAME:
        name = f".{hashlib.sha256(os.fsencode(out.name)).hexdigest()}{suffix}"
    beside, inside = out.parent / name, out / f".jaxcomp{suffix}"
    if inside.is_dir() or beside.is_dir() or not out.is_dir():
        return inside if inside.is_dir() else beside
    apart = out.is_mount() or out == Path.cwd() or not os.access(out.parent, os.W_OK)
    return inside if apart else beside


class Workspace:
    """One host's folder. Whatever else is put in it stays there.

    Attributes:
      spill: a folder for what a run needs only while it lasts.
      text: the file for the text that the model wrote.
      prepared: the array file for what was settled before the first block.
    """

    def __init__(self, out: Path) -> None:
        host = jax.process_index()
        self.folder = place(out, f".partial{f'-{host}' if host else ''}")
        self.spill, self.text = self.folder / "spill", self.folder / _TEXT
        self.prepared = self.folder / "prepared.json"

    def finished(self) -> int:
        """The number of blocks whose shards are safe. It is 0 on all hosts but the first."""
        blocks = max(Staging(self.folder, 0).finished() - 1, 0)
        if self._saved().get(_VERSION) != 1:
            return blocks
        # There, a shard's record could outlive it, and saved activations marked a safe block.
        marks = (
            path.parent.name.removeprefix("after-") for path in self.folder.glob("after-*/last")
        )
        return min(blocks, max(map(int, filter(str.isdecimal, marks)), default=0))

    def is_needed(self) -> bool:
        """Whether it holds finished blocks or, on the other hosts, the activations after some."""
        if jax.process_index():
            return snapshots.exist(self.folder) or any(self.folder.glob("after-*/last"))
        return self.finished() > 0

    def _saved(self) -> dict[str, Any]:
        with contextlib.suppress(OSError, ValueError, TypeError):
            return dict(json.loads((self.folder / _JOB).read_bytes()))
        return {}

    def is_servable(self) -> bool:
        """False for progress whose layers and group size were chosen without regard to vLLM."""
        return not self.finished() or bool(self._saved().get("servable"))

    def require_ours(self) -> None:
        """Refuses a folder that only has our name, if it holds names that we would write."""
        if _VERSION in self._saved() or self.finished():
            return
        for name in (_JOB, _TEXT, self.prepared.name, *staging.FOLDERS, self.spill.name):
            if (self.folder / name).exists():
                raise FileExistsError(
                    f"Progress is kept in {self.folder}, but that holds {name}, which jaxcomp did "
                    f"not write. Move it away, or choose another {option('out')}."
                )

    def check(self, job: Mapping[str, Any]) -> None:
        """Refuses progress that was made by a job with another fingerprint."""
        if not self.finished():
            return
        hint = f"Pass {option('restart', True)} to discard that work"
        version, earlier = (self._saved().get(key) for key in (_VERSION, "job"))
        if version is not None and version not in range(1, VERSION + 1):
            raise ValueError(
                f"{self.folder} has format version {version}, and this jaxcomp reads up to "
                f"{VERSION}. {hint}, or upgrade."
            )
        if version is None or not isinstance(earlier, dict):
            raise ValueError(f"{self.folder / _JOB} is missing or damaged. {hint}.")
        if changes := fingerprint.differences(earlier, job):
            raise ValueError(
                f"{self.folder} holds another job, finished up to block {self.finished()}: "
                f"{'; '.join(changes)}. {hint}, or run the earlier job to finish it."
            )

    def start(self, job: Mapping[str, Any], servable: bool = True) -> None:
        """Records the fingerprint of the job that the folder is for."""
        files.write_json(self.folder / _JOB, {_VERSION: VERSION, "job": job, "servable": servable})
        self._delete_activations_1()

    def _delete_activations_1(self) -> None:
        for path in [*self.folder.glob("after-*/*"), self.folder / "deleted"]:
            if _ACTIVATIONS_1.fullmatch(path.relative_to(self.folder).as_posix()):
                shutil.rmtree(path, ignore_errors=True)
                if path.parent != self.folder:
                    files.prune(path.parent)

    def clear(self) -> None:
        """Deletes the progress. The job's file stays, as the sign that the folder is ours."""
        Staging(self.folder, 0).discard()
        snapshots.delete(self.folder)
        replay.delete(self.folder)
        array_file.delete(self.prepared)
        self._delete_activations_1()
        for name in (_TEXT, f"{_TEXT}.tmp", f"{_JOB}.tmp"):
            (self.folder / name).unlink(missing_ok=True)

    def _empty_spill(self) -> None:
        Staging(self.spill, 0).discard()
        for path in [*self.spill.glob("tmp????????")]:
            path.unlink(missing_ok=True)
        files.prune(self.spill)


def require_room(folder: Path, size: int) -> None:
    """Refuses a disk on which a progress folder cannot grow to this many bytes."""
    needed = size - sum(path.lstat().st_size for path in folder.rglob("*"))
    if (free := shutil.disk_usage(folder).free) < needed:
        raise OSError(
            f"The result and its progress need {needed / 1e6:,.1f} MB, but the disk of "
            f"{folder.parent} has {free / 1e6:,.1f} MB free. Make room, or choose "
            f"another {option('out')}."
        )


def locked(path: Path, out: Path) -> filelock.BaseFileLock:
    lock = filelock.FileLock(path)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise OSError(
            f"Another run is writing {out}. Wait for it, or choose another {option('out')}. "
            "Processes that are to share one job must be joined as its hosts."
        ) from None
    return lock


@contextlib.contextmanager
def claim(out: Path) -> Iterator[Workspace]:
    """Yields this host's workspace, locked. It is deleted unless it holds progress."""
    space = Workspace(out)
    space.require_ours()
    space.folder.mkdir(parents=True, exist_ok=True)
    lock = locked(space.folder / _LOCK, out)
    try:
        if not space.is_needed():
            space.start({})
        space._empty_spill()
        space.spill.mkdir(exist_ok=True)
        yield space
    finally:
        space._empty_spill()
        if blocks := space.finished():
            LOG.info("%s keeps the work up to block %s.", space.folder, blocks)
        elif not space.is_needed():
            space.clear()
            (space.folder / _LOCK).unlink(missing_ok=True)
            if not any((space.folder / name).exists() for name in (*staging.FOLDERS, "spill")):
                (space.folder / _JOB).unlink(missing_ok=True)
        lock.release()
        files.prune(space.folder)  # Only now, since NFS keeps a file while it is open.
