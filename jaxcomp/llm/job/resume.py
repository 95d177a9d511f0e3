"""The folder in which a job keeps its progress, so that the same command can go on after a kill."""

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
import numpy as np

from jaxcomp.llm.io import files, staging
from jaxcomp.llm.job import snapshots
from jaxcomp.llm.progress import LOG
from jaxcomp.ptq.store import Held

VERSION = 1
_LOCK, _JOB, _TEXT, _VERSION = "lock", "job.json", "text.json", "jaxcomp_progress_version"
_SAVE = re.compile(r"after-([1-9][0-9]*)")
_LONGEST_NAME = 255


def _place(out: Path) -> Path:
    """Beside the destination, unless files could not move from there into it."""
    host = jax.process_index()
    suffix = f".partial{f'-{host}' if host else ''}"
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
    """

    def __init__(self, out: Path) -> None:
        self.folder = _place(out)
        self.spill, self.text = self.folder / "spill", self.folder / _TEXT

    def after(self, blocks: int) -> Path:
        """Where the activations that follow this many blocks are saved."""
        return self.folder / f"after-{blocks}"

    def finished(self) -> int:
        """The number of blocks that are safe."""
        return max(self._saves(), default=0)

    def _saves(self) -> list[int]:
        return [n for n in self._begun() if (self.after(n) / snapshots.LAST).exists()]

    def _begun(self) -> list[int]:
        matches = (_SAVE.fullmatch(path.name) for path in self.folder.glob("*") if path.is_dir())
        return [int(match[1]) for match in matches if match]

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
        for name in (_JOB, _TEXT, *staging.FOLDERS, self.spill.name):
            if (self.folder / name).exists():
                raise FileExistsError(
                    f"Progress is kept in {self.folder}, but that holds {name}, which jaxcomp did "
                    "not write. Move it away, or choose another --out."
                )

    def _before(self, blocks: int) -> int:
        return max((each for each in self._saves() if each < blocks), default=0)

    def load(self, blocks: int) -> Iterator[tuple[str, np.ndarray]]:
        """Yields this host's rows of the activations that follow this many blocks."""
        try:
            yield from snapshots.load(self.after(blocks))
        except ValueError as error:
            cure = "Pass --restart to start again"
            if earlier := self._before(blocks):
                cure = f"Delete that folder, and the same command goes on after block {earlier}"
            raise ValueError(f"{error}. {cure}.") from error

    def check(self, identity: Mapping[str, Any]) -> None:
        """Refuses progress that another job made."""
        if not self.finished():
            return
        cure = "Pass --restart to discard that work"
        version, earlier = (self._saved().get(key) for key in (_VERSION, "job"))
        if version is None or (version == VERSION and not isinstance(earlier, dict)):
            raise ValueError(f"{self.folder / _JOB} is missing or damaged. {cure}.")
        if version != VERSION:
            raise ValueError(
                f"{self.folder} has format version {version}, and this jaxcomp reads {VERSION}. "
                f"{cure}, or upgrade."
            )
        assert isinstance(earlier, dict)
        changes = [
            f"{key} was {earlier.get(key)} and is now {value}"
            if key.startswith("--")
            else f"{key} changed"
            for key, value in identity.items()
            if earlier.get(key) != value
        ]
        if changes:
            raise ValueError(
                f"{self.folder} holds another job, finished up to block {self.finished()}: "
                f"{'; '.join(changes)}. {cure}, or run the earlier command to finish it."
            )

    def start(self, identity: Mapping[str, Any], blocks: int, servable: bool = True) -> None:
        """Goes back to the state after this many blocks."""
        self._keep_only(blocks, self._before(blocks))
        saved = {_VERSION: VERSION, "job": identity, "servable": servable}
        files.write_json(self.folder / _JOB, saved)

    def save(self, blocks: int, arrays: dict[str, Held], previous: int) -> None:
        """The `previous` save is kept, because another host may not finish this one."""
        self._keep_only(previous)
        snapshots.save(self.after(blocks), arrays)

    def clear(self) -> None:
        """Deletes the progress. The job's file stays, as the sign that the folder is ours."""
        self._keep_only()
        staging.Draft(self.folder, 0).discard()
        for name in (_TEXT, f"{_TEXT}.tmp", f"{_JOB}.tmp"):
            (self.folder / name).unlink(missing_ok=True)

    def _keep_only(self, *kept: int) -> None:
        for blocks in {*self._begun()} - {*kept}:
            snapshots.delete(self.after(blocks))
        shutil.rmtree(self.folder / "deleted", ignore_errors=True)

    def _empty_spill(self) -> None:
        staging.Draft(self.spill, 0).discard()
        for path in [*self.spill.glob("tmp????????")]:
            path.unlink(missing_ok=True)
        files.prune(self.spill)


@contextlib.contextmanager
def claim(out: Path) -> Iterator[Workspace]:
    """Yields this host's workspace, locked. It is deleted unless it holds progress."""
    space = Workspace(out)
    space.require_ours()
    space.folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(space.folder / _LOCK)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise OSError(
            f"Another run is writing {out}. Wait for it, or choose another --out. Processes that "
            "are to share one job need --hosts."
        ) from None
    try:
        if not space.finished():
            space.start({}, 0)
        space._empty_spill()
        space.spill.mkdir(exist_ok=True)
        yield space
    finally:
        space._empty_spill()
        if blocks := space.finished():
            LOG.info("%s keeps the work up to block %s.", space.folder, blocks)
        else:
            space.clear()
            (space.folder / _LOCK).unlink(missing_ok=True)
            if not any((space.folder / name).exists() for name in (*staging.FOLDERS, "spill")):
                (space.folder / _JOB).unlink(missing_ok=True)
        lock.release()
        files.prune(space.folder)  # Only now, since NFS keeps a file while it is open.
