"""The saves in a folder: which is the newest, which are ours, and whether they are unchanged.

Save number N is the folder `jaxcomp-N`. The marker `jaxcomp-N.unfinished` lies beside it from
before its first byte until it has been read back, and again while it is deleted. Its receipt lists
its files. A name alone never makes anything ours.
"""

import json
import os
import re
import warnings
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
from etils import epath

from jaxcomp.graph import hosts

RECEIPT = "jaxcomp_receipt.json"
_NAME = re.compile(r"jaxcomp-([0-9]+)")
_UNFINISHED = ".unfinished"
_MARK = b"jaxcomp was writing or deleting the save of this name. Its next save here clears it.\n"
_ORBAX_METADATA = "_CHECKPOINT_METADATA"
_ORBAX_DRAFT = ".orbax-checkpoint-tmp"
_LITTER = re.compile(r"\.DS_Store|\._.*|Thumbs\.db|desktop\.ini")

Files = dict[str, int]  # the CRC-32 of each file, by its path in the save


def _number(save: epath.Path) -> int:
    return int(save.name.removeprefix("jaxcomp-"))


def _marker(save: epath.Path) -> epath.Path:
    return save.parent / (save.name + _UNFINISHED)


def _is_unfinished(save: epath.Path) -> bool:
    marker = _marker(save)
    # A kill may have cut the text short.
    return marker.exists() and not marker.is_dir() and _MARK.startswith(marker.read_bytes())


def _named(folder: epath.Path) -> list[epath.Path]:
    """Returns all that has the name of a save or of its marker, in the order of the numbers."""
    entries = folder.iterdir() if folder.exists() else ()
    names = {entry.name.removesuffix(_UNFINISHED) for entry in entries}
    return sorted((folder / name for name in names if _NAME.fullmatch(name)), key=_number)


def _receipt(save: epath.Path) -> dict[str, Any]:
    receipt = json.loads((save / RECEIPT).read_bytes())
    if receipt.pop("crc32") != zlib.crc32(json.dumps(receipt).encode()):
        raise ValueError("its receipt fails its checksum")
    return receipt


def _written_as(save: epath.Path) -> str | None:
    try:
        return _receipt(save)["name"]
    except (OSError, ValueError, LookupError):
        return None


def _is_save(save: epath.Path) -> bool:
    """Whether a folder is a finished save of any version, though perhaps a damaged one."""
    metadata = save / _ORBAX_METADATA
    ours = (save / RECEIPT).exists() or (
        metadata.exists() and b"jaxcomp_version" in metadata.read_bytes()
    )
    return ours and not _is_unfinished(save)


def newest(folder: epath.Path) -> epath.Path | None:
    """Returns the save that was written last. Copies under other names and version 1 come after."""

    def rank(save: epath.Path) -> tuple[bool, int]:
        return (save / RECEIPT).exists() and _written_as(save) in (save.name, None), _number(save)

    named = _named(folder)
    # A save of version 1 that has lost its metadata is still to be reported as damaged.
    found = [*filter(_is_save, named)] or [
        save for save in named if (save / "state").is_dir() and not _is_unfinished(save)
    ]
    return max(found, key=rank, default=None)


def begin(folder: epath.Path) -> epath.Path:
    """Claims the next free name, which every host must be able to see."""
    number = 0
    with hosts.together():
        if jax.process_index() == 0:
            named, last = _named(folder), newest(folder)
            number = _number(last) + 1 if last else 0
            while folder / f"jaxcomp-{number}" in named:
                number += 1
            folder.mkdir(parents=True, exist_ok=True)
            _marker(folder / f"jaxcomp-{number}").write_bytes(_MARK)
    save = folder / f"jaxcomp-{hosts.as_on_first(number)}"
    with hosts.together():
        if not _is_unfinished(save):
            raise OSError(f"The hosts do not share {folder}. Save to a bucket or a shared disk.")
    return save


def finish(save: epath.Path) -> None:
    """Makes a save the newest, and then deletes the earlier ones that are as they were written."""
    first = jax.process_index() == 0
    receipt = {"name": save.name, "files": _checksums(save, _listing(save))}
    with hosts.together():
        if first:
            receipt["crc32"] = zlib.crc32(json.dumps(receipt).encode())
            (save / RECEIPT).write_text(json.dumps(receipt))
            _receipt(save)
            _marker(save).unlink()

    earlier = [each for each in _named(save.parent) if each != save and not os.path.islink(each)]
    own = [each.name for each in earlier if _written_as(each) == each.name and _is_save(each)]
    for name in hosts.as_on_first(own):
        other = save.parent / name
        files, listing = hosts.as_on_first(_receipt(other)["files"]), _listing(other)
        unchanged = files.keys() == {*listing} and _checksums(other, listing) == files
        if first and unchanged:
            _marker(other).write_bytes(_MARK)
        elif first:
            warnings.warn(f"{other} has changed since it was saved, so it is kept.", stacklevel=4)
    with hosts.together():
        for other in filter(_is_unfinished, earlier if first else ()):
            discard(other)


def discard(save: epath.Path) -> None:
    """Deletes a save that is marked as unfinished."""
    for entry in list(save.parent.iterdir()):
        if entry.name.partition(_ORBAX_DRAFT)[0] == save.name:
            entry.rmtree()
    _marker(save).unlink()


def check(save: epath.Path) -> None:
    """Raises an error unless every file that the receipt lists is as it was written."""
    files = _receipt(save)["files"]
    found = _checksums(save, files.keys() & _listing(save))
    if wrong := [name for name in files if found.get(name) != files[name]]:
        raise ValueError(
            f"{wrong[0]} {'fails its checksum' if wrong[0] in found else 'is missing'}"
        )


def _listing(save: epath.Path) -> list[str]:
    """Names all in a save but its folders, its receipt, and what file browsers leave."""
    walked = list(save.walk())
    names = (
        (root / name).relative_to(walked[0][0]).as_posix()
        for root, folders, files in walked
        for name in [*files, *(each for each in folders if os.path.islink(root / each))]
        if name and name != RECEIPT and not _LITTER.fullmatch(name)
    )
    return hosts.as_on_first(sorted(names))


def _checksums(save: epath.Path, names: Iterable[str]) -> Files:
    """Reads the files, of which each host takes a share."""

    def one(name: str) -> int:
        value = 0
        with (save / name).open("rb") as file:
            while block := file.read(1 << 24):
                value = zlib.crc32(block, value)
        return value

    share = sorted(names)[jax.process_index() :: jax.process_count()]
    with hosts.together(), ThreadPoolExecutor(8) as pool:
        own = dict(zip(share, pool.map(one, share), strict=True))
    shares = hosts.json_from_each_host(own)
    return {name: value for share in shares for name, value in share.items()}
