"""The file that `export` writes: a serialized program, and then any weights as an .npz archive."""

import contextlib
import os
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Sequence

import numpy as np
from etils import epath


def write(path: epath.Path, program: bytes | bytearray, weights: Sequence[np.ndarray] = ()) -> None:
    """Writes a draft beside `path`, reads it back, and only then gives it that name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.parent / f"jaxcomp-{uuid.uuid4().hex}.draft"
    try:
        with draft.open("wb") as file:
            file.write(program)
            if weights:
                np.savez(file, *weights)
        if not _is_whole(draft, program, bool(weights)):
            raise OSError(f"{path} was not written: its disk gives back other bytes than it took.")
        if os.path.isfile(path):  # It keeps its permissions, which a bucket has none of.
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink(missing_ok=True)


def _is_whole(draft: epath.Path, program: bytes | bytearray, has_weights: bool) -> bool:
    with draft.open("rb") as file:
        if zlib.crc32(file.read(len(program))) != zlib.crc32(program):
            return False
        return not has_weights or (zipfile.is_zipfile(file) and not zipfile.ZipFile(file).testzip())
