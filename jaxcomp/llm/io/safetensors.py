"""Reads single tensors from safetensors shards."""

import json
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors

from jaxcomp.llm.io import checksums
from jaxcomp.llm.io.hub import INDEX, Source

_DTYPES = {
    **{"F32": jnp.float32, "BF16": jnp.bfloat16, "F16": jnp.float16, "F8_E4M3": jnp.float8_e4m3fn},
    **{"I8": jnp.int8, "I32": jnp.int32, "I64": jnp.int64, "F64": jnp.float64},
    **{"U8": jnp.uint8, "I16": jnp.int16, "BOOL": jnp.bool, "F8_E8M0": jnp.float8_e8m0fnu},
}
_SINGLE = "model.safetensors"
_CHUNK = 2**22


class Tensor(NamedTuple):
    """Where a tensor lies. `stored` is the name that safetensors has for its dtype."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    stored: str
    nbytes: int

    @property
    def dtype(self) -> np.dtype:
        """That of what `read` returns."""
        if self.stored not in _DTYPES:
            raise ValueError(f"{self.path} holds a weight in the unsupported dtype {self.stored}.")
        return np.dtype(_DTYPES["F32" if self.stored == "F64" else self.stored])

    def rows(self, part: slice) -> "Tensor":
        start, stop, _ = part.indices(self.shape[0])
        row = self.nbytes // self.shape[0]
        shape, size = (stop - start, *self.shape[1:]), (stop - start) * row
        return self._replace(offset=self.offset + start * row, shape=shape, nbytes=size)

    def read(self) -> np.ndarray:
        # The library's own reader lacks float8, and keeps the pages of a shard resident.
        data = self._bytes(0, self.nbytes).view(_DTYPES[self.stored])
        return data.reshape(self.shape).astype(self.dtype, copy=False)

    def mapped(self) -> np.ndarray:
        """Returns it exactly as it is stored. A large one takes no memory until it is touched."""
        dtype = np.float64 if self.stored == "F64" else self.dtype
        if self.nbytes < _CHUNK:
            return self._bytes(0, self.nbytes).view(dtype).reshape(self.shape)
        return np.memmap(self.path, dtype, "r", self.offset, self.shape)

    def equals(self, other: "Tensor") -> bool:
        """Compares the two on disk, a piece at a time."""
        return (self.shape, self.stored) == (other.shape, other.stored) and all(
            np.array_equal(self._bytes(start, _CHUNK), other._bytes(start, _CHUNK))
            for start in range(0, self.nbytes, _CHUNK)
        )

    def holds(self, array: np.ndarray) -> bool:
        """Whether its bytes are those of a contiguous array."""
        flat = array.reshape(-1).view(np.uint8)
        return len(flat) == self.nbytes and all(
            np.array_equal(self._bytes(start, _CHUNK), flat[start : start + _CHUNK])
            for start in range(0, self.nbytes, _CHUNK)
        )

    def _bytes(self, start: int, most: int) -> np.ndarray:
        count = min(most, self.nbytes - start)
        return np.fromfile(self.path, np.uint8, count, offset=self.offset + start)


def locate(source: Source) -> dict[str, Tensor]:
    """Fetches and checks the shards, and returns their tensors by name."""
    shards = _shard_names(source)
    source.fetch(shards)
    for shard in shards:
        if (path := source.folder / shard).is_file():
            continue
        if source.failure:
            raise source.failure
        if shard == _SINGLE:
            raise FileNotFoundError(
                f"{source.name} has no safetensors weights. jaxcomp does not load pickles such "
                "as pytorch_model.bin: if you trust the model, load it in transformers and "
                "call save_pretrained."
            )
        raise FileNotFoundError(f"The shard {path} is missing. Download the model again.")
    checksums.verify(source.folder, shards)
    tensors: dict[str, Tensor] = {}
    for shard in shards:
        for name, tensor in header(source.folder / shard).items():
            if name in tensors and not tensor.equals(tensors[name]):
                raise ValueError(f"{source.name} holds {name} in two shards, and they differ.")
            tensors[name] = tensor
    return tensors


def _shard_names(source: Source) -> list[str]:
    """Like transformers, prefers the file that the config names, and a single file to an index."""
    named = source.json("config.json").get("transformers_weights")
    first = _inside(named, "config.json") if named else _SINGLE
    source.fetch([first])
    if not named and not (source.folder / first).exists() and (source.folder / INDEX).exists():
        first = INDEX
    if not first.endswith(".json"):
        return [first if first.endswith(".safetensors") else _SINGLE]
    if not isinstance(places := source.json(first).get("weight_map"), dict):
        raise ValueError(f"{source.folder / first} has no weight_map.")
    return sorted({_inside(name, first) for name in places.values()})


def _inside(name: object, file: str) -> str:
    if not isinstance(name, str) or "\\" in name or name[:1] == "/" or ".." in name.split("/"):
        raise ValueError(f"{file} names the shard {name!r}, which is outside the model's folder.")
    return Path(name).as_posix()


def header(path: Path) -> dict[str, Tensor]:
    try:
        with safetensors.safe_open(path, "numpy"):  # Checks the header against the file's size.
            pass
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated or damaged ({error}). Download it again.") from None
    with path.open("rb") as file:
        entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        base = file.tell()
    entries.pop("__metadata__", None)
    tensors = {}
    for name, entry in entries.items():
        (start, stop), shape = entry["data_offsets"], tuple(entry["shape"])
        tensors[name] = Tensor(path, base + start, shape, entry["dtype"], stop - start)
    return tensors
