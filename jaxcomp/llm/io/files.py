"""Local files: naming them, writing them safely, and taking their checksums."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

# pathlib turns gs://bucket into gs:/bucket.
_URL = re.compile(r"\w[\w+.-]+://|(gs|gcs|s3|az|abfs|hdfs|hf|https?|file):/", re.IGNORECASE)
# What file browsers and file systems leave in any folder.
_LITTER = re.compile(
    r"\.DS_Store|\._.*|\.directory|Thumbs\.db|desktop\.ini|Icon\r|__MACOSX|@eaDir|lost\+found",
    re.IGNORECASE,
)


def local(location: str | os.PathLike[str]) -> Path:
    """Returns a path on this machine. A URL would otherwise pass for a relative one."""
    if _URL.match(text := os.fspath(location)):
        raise ValueError(
            f"{text} is a URL, and language models and their texts must be on a disk. Name a "
            "local path, such as one where the bucket is mounted, or a model on the Hub as "
            "OWNER/NAME."
        )
    return Path(os.path.expanduser(text))


def is_hidden(name: str) -> bool:
    return name.startswith(".") or bool(_LITTER.fullmatch(name))


def visible(folder: Path) -> list[str]:
    """The relative names of all files and links below a folder, except hidden ones."""
    names = []
    for entry in sorted(folder.iterdir()) if folder.is_dir() else ():
        if not is_hidden(entry.name):
            inner = entry.is_dir() and not entry.is_symlink()
            names += [f"{entry.name}/{name}" for name in visible(entry)] if inner else [entry.name]
    return names


def prune(folder: Path) -> None:
    """Deletes a folder of ours, unless it holds more than a file browser's litter."""
    with contextlib.suppress(OSError):
        entries = [*folder.iterdir()]
        if all(_LITTER.fullmatch(entry.name) for entry in entries):
            for entry in entries:
                entry.unlink()
            folder.rmdir()


def prune_parents(folder: Path, names: Iterable[str]) -> None:
    """Prunes the subfolders that held these files."""
    parents = {parent for name in names for parent in Path(name).parents[:-1]}
    for parent in sorted(parents, reverse=True):
        prune(folder / parent)


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digests(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """The SHA-256 of each of the named files that exists."""
    present = [name for name in names if (folder / name).is_file()]
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(digest, (folder / name for name in present))
        return dict(zip(present, found, strict=True))


def digest_json(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def sync(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def write_json(path: Path, content: Any) -> None:
    """Leaves the whole file or none of it, even if the machine fails."""
    temporary = path.with_name(f"{path.name}.tmp")
    temporary.write_text(json.dumps(content, indent=2) + "\n", "utf-8")
    sync(temporary)
    temporary.replace(path)
