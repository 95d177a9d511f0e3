"""Named arrays in one file of a progress folder, written and read one at a time, with checksums.

The arrays' bytes follow one another in `NAME.bin`. `NAME.json` lists them, and is written last.
"""

import json
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from jaxcomp.llm.io import files


def write(index: Path, arrays: Iterable[tuple[str, np.ndarray]]) -> None:
    entries = []
    with index.with_suffix(".bin").open("wb") as file:
        for name, array in arrays:
            content = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
            file.write(content)
            entries.append([name, array.dtype.name, array.shape, zlib.crc32(content)])
    files.sync(index.with_suffix(".bin"))
    files.write_json(index, {"arrays": entries})


def read(index: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each array, or raises a ValueError at the first sign of damage."""
    try:
        with index.with_suffix(".bin").open("rb") as file:
            for name, dtype, shape, checksum in json.loads(index.read_bytes())["arrays"]:
                array = np.empty(shape, jnp.dtype(dtype))
                if file.readinto(content := array.reshape(-1).view(np.uint8).data) < array.nbytes:
                    raise ValueError("it is cut short")
                if zlib.crc32(content) != checksum:
                    raise ValueError("a checksum differs")
                yield name, array
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{index.with_suffix('.bin')} is damaged: {error}") from error


def delete(index: Path) -> None:
    for suffix in (".json", ".json.tmp", ".bin"):
        index.with_suffix(suffix).unlink(missing_ok=True)
