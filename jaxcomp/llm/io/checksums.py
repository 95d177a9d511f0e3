"""Compares a finished checkpoint's files with the checksums in its report."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from jaxcomp.llm.io import files
from jaxcomp.llm.progress import LOG

REPORT = "jaxcomp-report.json"
REPORT_VERSION = 1
_OWN = "report_sha256"


def sealed(report: Mapping[str, Any], digests: Mapping[str, str]) -> dict[str, Any]:
    """Returns a report with the checksums of the other files, and its own."""
    content = {key: value for key, value in report.items() if key != _OWN}
    content |= {"files": sorted(digests), "sha256": dict(digests)}
    return content | {_OWN: files.digest_json(content)}


def is_edited(report: Mapping[str, Any]) -> bool:
    return _OWN in report and report[_OWN] != sealed(report, report["sha256"])[_OWN]


def read_report(folder: Path) -> dict[str, Any] | None:
    if not (path := folder / REPORT).exists():
        return None
    try:
        report = json.loads(path.read_bytes())
        if isinstance(report["sha256"], dict):
            return report
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise ValueError(
        f"{path} is damaged, so the files beside it cannot be checked. Copy it again, or delete it."
    )


def verify(folder: Path, shards: Collection[str]) -> None:
    """Refuses shards that differ from what jaxcomp wrote. Other files may have been edited."""
    if (report := read_report(folder)) is None:
        return
    recorded = report["sha256"]
    names = [name for name in {*files.visible(folder)} & recorded.keys() if name not in shards]
    small = [name for name in sorted(names) if not name.endswith(".safetensors")]
    for name, found in files.digests(folder, [*filter(recorded.get, shards), *small]).items():
        if found == recorded[name]:
            continue
        if name in shards:
            raise ValueError(
                f"{folder / name} is damaged: it does not match its checksum in {REPORT}. Copy it "
                "again, or delete it and run quantize again. If you changed the weights on "
                f"purpose, delete {REPORT}."
            )
        LOG.warning("%s has changed since jaxcomp wrote it.", folder / name)
