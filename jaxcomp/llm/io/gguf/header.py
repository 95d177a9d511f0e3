"""Reads the start of a GGUF file. The package's own reader takes seconds over a vocabulary."""

import math
import os
import struct
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType

_VERSION = 3
_SCALARS = {
    kind: np.dtype(scalar).newbyteorder("<")
    for kind, scalar in gguf.GGUFReader.gguf_scalar_to_np.items()
}


class Tensor(NamedTuple):
    """Where a tensor lies. Its shape is in NumPy's order."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    type: GGMLQuantizationType

    @property
    def nbytes(self) -> int:
        return nbytes(self.shape, self.type)

    def read(self) -> np.ndarray:
        """Returns [..., the bytes of a row]."""
        data = np.fromfile(self.path, np.uint8, self.nbytes, offset=self.offset)
        return data.reshape(*self.shape[:-1], -1)


class Header(NamedTuple):
    fields: dict[str, Any]
    tensors: dict[str, Tensor]


def nbytes(shape: tuple[int, ...], type_: GGMLQuantizationType) -> int:
    weights, size = gguf.GGML_QUANT_SIZES[type_]
    return math.prod(shape) // weights * size


def value_bytes(value: Any, kind: GGUFValueType, inner: GGUFValueType | None = None) -> int:
    """What a metadata value takes, after its type."""
    if kind == GGUFValueType.STRING:
        return 8 + len(value.encode() if isinstance(value, str) else value)
    if kind != GGUFValueType.ARRAY:
        return _SCALARS[kind].itemsize
    if inner is None:
        inner = (
            GGUFValueType.UINT8 if isinstance(value, bytes) else GGUFValueType.get_type(value[0])
        )
    return 12 + sum(value_bytes(each, inner) for each in value)


class _Cursor:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self.at, self.size = file, 0, os.fstat(file.fileno()).st_size

    def take(self, count: int) -> bytes:
        self.at += count
        if self.at > self.size:
            raise ValueError("its header goes past its end")
        return self._file.read(count)

    def number(self, code: str) -> int:
        return struct.unpack(code, self.take(struct.calcsize(code)))[0]

    def text(self) -> str:
        return self.take(self.number("<Q")).decode()

    def value(self) -> Any:
        if (kind := GGUFValueType(self.number("<I"))) != GGUFValueType.ARRAY:
            return self._values(kind, 1)[0]
        return self._values(GGUFValueType(self.number("<I")), self.number("<Q"))

    def _values(self, kind: GGUFValueType, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return [self.text() for _ in range(count)]
        if kind not in _SCALARS:
            raise ValueError("it has arrays of arrays")
        return np.frombuffer(self.take(count * _SCALARS[kind].itemsize), _SCALARS[kind]).tolist()


def read(path: Path) -> Header:
    with path.open("rb") as file:
        cursor = _Cursor(file)
        if cursor.size < 8 or cursor.number("<I") != gguf.GGUF_MAGIC:
            raise ValueError(f"{path} is not a GGUF file.")
        if (version := cursor.number("<I")) != _VERSION:
            raise ValueError(f"{path} is of GGUF version {version}, and not {_VERSION}.")
        try:
            return _parse(path, cursor)
        except ValueError as error:
            raise ValueError(f"{path} is truncated or damaged: {error}. Copy it again.") from None


def _parse(path: Path, cursor: _Cursor) -> Header:
    count, keys = cursor.number("<Q"), cursor.number("<Q")
    fields = {cursor.text(): cursor.value() for _ in range(keys)}
    listed = {}
    for _ in range(count):
        name, rank = cursor.text(), cursor.number("<I")
        shape = tuple(cursor.number("<Q") for _ in range(rank))[::-1]
        type_ = GGMLQuantizationType(cursor.number("<I"))
        listed[name] = Tensor(path, cursor.number("<Q"), shape, type_)
    alignment = fields.get("general.alignment") or gguf.GGUF_DEFAULT_ALIGNMENT
    start = cursor.at + -cursor.at % alignment
    tensors = {name: x._replace(offset=start + x.offset) for name, x in listed.items()}
    if cut := [name for name, x in tensors.items() if x.offset + x.nbytes > cursor.size]:
        raise ValueError(f"{cut[0]} goes past its end")
    return Header(fields, tensors)
