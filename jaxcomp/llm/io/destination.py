"""The folder of a result. Only what jaxcomp wrote there is replaced, and only unchanged."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxcomp.llm.io import checksums, files
from jaxcomp.llm.io.checksums import REPORT
from jaxcomp.spelling import option

# The key that marks the report of `save`.
SAVED = "saved"


def _hint() -> str:
    return f"Move it out of that folder or delete it, or choose another {option('out')}."


def earlier_result(out: Path, saving: bool = False) -> dict[str, Any] | None:
    """Returns the report in `out`, once every visible file there is known to match it.

    Only `saving` may replace what `save` wrote, since no job could compute those weights again.
    """
    if out.exists() and not out.is_dir():
        raise FileExistsError(f"{out} is a file. Choose another {option('out')}.")
    report = checksums.read_report(out)
    if report and checksums.is_edited(report):
        raise FileExistsError(f"{out / REPORT} has changed since jaxcomp wrote it. {_hint()}")
    if report and report.get(SAVED) and not saving:
        raise FileExistsError(
            f"{out} holds a model that jaxcomp.llm.save wrote, which no job replaces. "
            f"Delete it, or choose another {option('out')}."
        )
    names = [name for name in files.visible(out) if name != REPORT]
    require_unchanged(out, names, report["sha256"] if report else {})
    return report


def require_unchanged(folder: Path, names: list[str], recorded: Mapping[str, str]) -> None:
    if other := [name for name in names if name not in recorded]:
        raise FileExistsError(f"{folder} holds {other[0]}, which jaxcomp did not write. {_hint()}")
    found = files.digests(folder, names)
    if changed := [name for name in names if found.get(name) != recorded[name]]:
        raise FileExistsError(
            f"{folder / changed[0]} was edited or damaged after jaxcomp wrote it, so it is not "
            f"replaced. {_hint()}"
        )


def publish(staged: Path, out: Path, replaced: Path) -> None:
    """Moves a finished checkpoint to `out`, and the files that it supersedes to `replaced`.

    A folder that exists stays, with its hidden files, since it may be a mount point or someone's
    working folder. At each moment its files are all of one result, and match the report in it.
    """
    if not out.exists():
        staged.rename(out)
        return
    new = checksums.read_report(staged)
    assert new is not None
    old = earlier_result(out, saving=SAVED in new)
    present = [name for name in files.visible(out) if name != REPORT]
    kept = {name for name in present if old and old["sha256"][name] == new["sha256"].get(name)}
    leaving = [name for name in present if name not in kept] + [REPORT] * bool(old)
    arriving = [REPORT, *(name for name in new["sha256"] if name not in kept)]
    moves = [(out / name, replaced / name) for name in leaving]
    moves += [(staged / name, out / name) for name in arriving]
    try:
        for started, move in enumerate(moves, 1):  # noqa: B007
            _move(*move)
    except BaseException:
        for origin, target in reversed(moves[:started]):
            if target.exists() and not origin.exists():
                _move(target, origin)
        raise
    files.prune_parents(out, leaving)


def _move(origin: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(origin, target)
