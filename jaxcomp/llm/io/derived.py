"""Tensors that are computed from stored ones, and only when they are read."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np

from jaxcomp.llm.io.safetensors import Tensor


class Derived(NamedTuple):
    """It is read as a `Tensor` is.

    Attributes:
      nbytes: those that are stored for it.
      make: computes the rows in a range of its first axis.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    nbytes: int
    make: Callable[[range], np.ndarray]

    def rows(self, part: slice) -> "Derived":
        kept = range(self.shape[0])[part]
        return Derived(
            (len(kept), *self.shape[1:]),
            self.dtype,
            self.nbytes * len(kept) // self.shape[0],
            lambda rows: self.make(kept[rows.start : rows.stop]),
        )

    def read(self) -> np.ndarray:
        return np.ascontiguousarray(self.make(range(self.shape[0])), self.dtype)


Lazy = Tensor | Derived


def rows_of(tensor: Lazy, rows: range) -> np.ndarray:
    return tensor.rows(slice(rows.start, rows.stop)).read()


def by_member(
    shape: Sequence[int], dtype: np.dtype, nbytes: int, member: Callable[[int], np.ndarray]
) -> Derived:
    """A stack that is made one member at a time, which keeps the temporaries small."""

    def make(members: range) -> np.ndarray:
        stack = np.empty((len(members), *shape[1:]), dtype)
        for place, index in enumerate(members):
            stack[place] = member(index)
        return stack

    return Derived(tuple(shape), dtype, nbytes, make)


def zeros(like: np.ndarray) -> Derived:
    shape = like.shape[1:]
    return Derived(like.shape, like.dtype, 0, lambda rows: np.zeros((len(rows), *shape)))


def member_of(stack: Lazy, index: int) -> np.ndarray:
    return rows_of(stack, range(index, index + 1))[0]


def equal(a: Lazy, b: Lazy) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.equals(b)
    return np.array_equal(a.read(), b.read())


def size(tensor: Lazy) -> int:
    """The bytes that it takes once it is read."""
    return math.prod(tensor.shape) * tensor.dtype.itemsize


def mapped(tensors: Mapping[str, Lazy], scratch: BinaryIO) -> dict[str, np.ndarray]:
    """Returns them all without filling memory. Derived ones are first written to an empty file."""
    computed = {name: x for name, x in tensors.items() if isinstance(x, Derived)}
    for tensor in computed.values():
        scratch.write(tensor.read().tobytes())
    scratch.flush()
    found = {name: x.mapped() for name, x in tensors.items() if isinstance(x, Tensor)}
    rest = np.memmap(scratch, np.uint8, "r") if computed else np.empty(0, np.uint8)
    for name, tensor in computed.items():
        own, rest = np.split(rest, [size(tensor)])
        found[name] = own.view(tensor.dtype).reshape(tensor.shape)
    return found
