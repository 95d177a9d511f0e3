"""The folder in which `compress` keeps its progress, so that the same command goes on after a kill.

All hosts must see it. It holds job.json, small notes, one Orbax checkpoint, the pruned float model
and the progress of quantizing that.
"""

import contextlib
import json
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import jax
from etils import epath

from jaxcomp.checkpoint import arrays
from jaxcomp.graph import hosts, paths
from jaxcomp.llm.io import files
from jaxcomp.llm.job import fingerprint, resume
from jaxcomp.llm.progress import LOG
from jaxcomp.spelling import option

T = TypeVar("T")
VERSION = 1
_VERSION, _JOB, _LOCK = "jaxcomp_training_version", "job.json", "lock"
_STEP = re.compile(r"step-(\d+)")
_OURS = re.compile(
    r"step-\d+(\.orbax-checkpoint-tmp.*|\.unchecked.*)?|note-\w+\.json(\.tmp)?|pruned"
    r"|\.jaxcomp-saving-\w+|\.packed\.partial(-\d+)?|job\.json\.tmp"
)


class Workspace:
    """Only host 0 writes, but for the checkpoints.

    Attributes:
      pruned: the folder of the float model, which exists once it has been pruned and retrained.
      packed: where its quantization would go. Only the progress of that is ever written.
    """

    def __init__(self, out: Path) -> None:
        self.folder = resume.place(out, ".training")
        self.pruned, self.packed = self.folder / "pruned", self.folder / "packed"

    def _names(self) -> list[str]:
        return [x.name for x in self.folder.glob("*") if _OURS.fullmatch(x.name)]

    def has_progress(self) -> bool:
        return any(not name.endswith(".tmp") for name in self._names())

    def note(self, name: str) -> Any:
        """Returns what `keep` stored, or None."""
        path = self.folder / f"note-{name}.json"
        with hosts.together():
            is_read = jax.process_index() == 0 and path.exists()
            with _reading(path):
                content = json.loads(path.read_bytes()) if is_read else None
        return hosts.as_on_first(content)

    def keep(self, name: str, content: Any) -> None:
        with hosts.together():
            if jax.process_index() == 0:
                files.write_json(self.folder / f"note-{name}.json", content)

    def last_step(self) -> int:
        """The steps that the checkpoint follows, or 0."""
        found = filter(None, map(_STEP.fullmatch, self._names()))
        return hosts.as_on_first(max((int(each[1]) for each in found), default=0))

    def save(self, step: int, state: Any) -> None:
        """Replaces the checkpoint, once the new one has been read back."""
        name = f"step-{step}"
        self._delete([x for x in self._names() if x.startswith("step-") and not _STEP.fullmatch(x)])
        draft = self.folder / f"{name}.unchecked"
        arrays.write(
            epath.Path(draft), _numbered(state), {_VERSION: VERSION, "names": _names(state)}
        )
        with hosts.together():
            if jax.process_index() == 0:
                draft.rename(self.folder / name)
        self._delete([x for x in self._names() if x.startswith("step-") and x != name])

    def restore(self, step: int, like: T) -> T:
        """Reads the checkpoint into the shapes and shardings of a tree."""
        path, wanted = epath.Path(self.folder / f"step-{step}"), _numbered(like)
        with _reading(path):
            if arrays.read_metadata(path)["names"] != _names(like):
                raise ValueError("it holds other arrays than this job has")
            found = dict(arrays.read(path, wanted))
        return jax.tree.unflatten(jax.tree.structure(like), [found[name] for name in wanted])

    def start(self, job: Mapping[str, Any], restart: bool) -> None:
        """Refuses another job's progress, and a folder that some host does not see."""
        token, path = hosts.as_on_first(uuid.uuid4().hex), self.folder / _JOB
        if restart:
            self.clear()
        with hosts.together():
            if jax.process_index() == 0:
                if self.has_progress():
                    self._check(job)
                files.write_json(path, {_VERSION: VERSION, "job": job, "run": token})
        with hosts.together():
            if not path.exists() or token not in path.read_text():
                raise OSError(
                    f"Host {jax.process_index()} does not see {self.folder}. The hosts save their "
                    f"shards there, so put {option('out')} on a disk that they share."
                )

    def _check(self, job: Mapping[str, Any]) -> None:
        hint = f"Pass {option('restart', True)} to discard that work"
        with _reading(self.folder / _JOB):
            saved = json.loads((self.folder / _JOB).read_bytes())
            version, earlier = saved[_VERSION], saved["job"]
        if version != VERSION:
            raise ValueError(
                f"{self.folder} has format version {version}, and this jaxcomp reads up to "
                f"{VERSION}. {hint}, or upgrade."
            )
        if changes := fingerprint.differences(earlier, job):
            raise ValueError(
                f"{self.folder} holds another job: {'; '.join(changes)}. {hint}, or run the "
                "earlier job to finish it."
            )

    def clear_if_of(self, job: Mapping[str, Any]) -> None:
        is_own = False
        with contextlib.suppress(ValueError):
            self._check(job)
            is_own = True
        if hosts.as_on_first(is_own):
            self.clear()

    def clear(self) -> None:
        self._delete(self._names())

    def _delete(self, names: list[str]) -> None:
        with hosts.together():
            for name in names if jax.process_index() == 0 else ():
                path = self.folder / name
                shutil.rmtree(path) if path.is_dir() else path.unlink()


def _numbered(tree: Any) -> dict[str, Any]:
    return {str(number): leaf for number, leaf in enumerate(jax.tree.leaves(tree))}


def _names(tree: Any) -> list[str]:
    return [*paths.flatten(tree)]


@contextlib.contextmanager
def _reading(path: Path | epath.Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"{path} is missing or damaged: {error}. Pass {option('restart', True)} to start again."
        ) from error


@contextlib.contextmanager
def claim(out: Path) -> Iterator[Workspace]:
    """Yields the workspace, locked. It is deleted unless it holds progress."""
    space = Workspace(out)
    if jax.process_index():
        yield space
        return
    if space.has_progress() and not (space.folder / _JOB).exists():
        raise FileExistsError(
            f"Progress is kept in {space.folder}, but jaxcomp did not write what that holds. Move "
            f"it away, or choose another {option('out')}."
        )
    space.folder.mkdir(parents=True, exist_ok=True)
    lock = resume.locked(space.folder / _LOCK, out)
    try:
        yield space
    finally:
        if space.has_progress():
            LOG.info("%s keeps the work so far.", space.folder)
        else:
            for name in (_JOB, _LOCK):
                (space.folder / name).unlink(missing_ok=True)
        lock.release()
        files.prune(space.folder)
