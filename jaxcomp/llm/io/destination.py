"""The folder that `--out` names. Only what jaxcomp wrote there is replaced, and only unchanged."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxcomp.llm.io import checksums, files
from jaxcomp.llm.io.checksums import REPORT

_CURE = "Move it out of that folder or delete it, or choose another --out."


def earlier_result(out: Path) -> dict[str, Any] | None:
    """Returns the report in `out`, once every visible file there is known to match it."""
    if out.exists() and not out.is_dir():
        raise FileExistsError(f"{out} is a file. Choose another --out.")
    report = checksums.read_report(out)
    if report and checksums.is_edited(report):
        raise FileExistsError(f"{out / REPORT} has changed since jaxcomp wrote it. {_CURE}")
    names = [name for name in files.visible(out) if name != REPORT]
    require_unchanged(out, names, report["sha256"] if report else {})
    return report


def require_unchanged(folder: Path, names: list[str], recorded: Mapping[str, str]) -> None:
    if other := [name for name in names if name not in recorded]:
        raise FileExistsError(f"{folder} holds {other[0]}, which jaxcomp did not write. {_CURE}")
    found = files.digests(folder, names)
    if changed := [name for name in names if found.get(name) != recorded[name]]:
        raise FileExistsError(
            f"{folder / changed[0]} was edited or damaged after jaxcomp wrote it, so it is not "
            f"replaced. {_CURE}"
        )


def publish(draft: Path, out: Path, replaced: Path) -> None:
    """Moves a finished draft to `out`, and the files that it supersedes to `replaced`.

    A folder that exists stays, with its hidden files, since it may be a mount point or someone's
    working folder. At each moment its files are all of one result, and match the report in it.
    """
    if not out.exists():
        draft.rename(out)
        return
    old, new = earlier_result(out), checksums.read_report(draft)
    assert new is not None
    present = [name for name in files.visible(out) if name != REPORT]
    kept = {name for name in present if old and old["sha256"][name] == new["sha256"].get(name)}
    leaving = [name for name in present if name not in kept] + [REPORT] * bool(old)
    arriving = [REPORT, *(name for name in new["sha256"] if name not in kept)]
    moves = [(out / name, replaced / name) for name in leaving]
    moves += [(draft / name, out / name) for name in arriving]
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
