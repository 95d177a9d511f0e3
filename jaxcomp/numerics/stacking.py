"""Lets many small arrays go through one operation, so that a deep model compiles in little time.

XLA compiles each distinct kernel apart, and a slice at another offset makes a kernel distinct. So
offsets are hidden from the compiler, and slices are kept out of their neighbours' kernels.
"""

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier

from pallas_kernels import fusion, sharding

Name = TypeVar("Name")

_ROW = 256
# Joining copies every weight. That pays for at least this many, of at most this mean size.
_MANY, _SMALL = 4, 2**17


def alike(trees: Mapping[Name, Any]) -> list[list[Name]]:
    """Groups the names of trees that have the same structure and types."""
    kinds: dict[Hashable, list[Name]] = {}
    for name, tree in trees.items():
        leaves, structure = jax.tree.flatten(tree)
        kinds.setdefault((structure, *map(jax.typeof, leaves)), []).append(name)
    return [*kinds.values()]


def stack(trees: Sequence[Any]) -> Any:
    """Returns one tree, whose leaves have a new first axis."""
    return jax.tree.map(lambda *leaves: _stack(leaves), *trees)


def unstack(tree: Any) -> list[Any]:
    """Undoes `stack`."""
    leaves, structure = jax.tree.flatten(tree)
    parts = zip(*map(_unstack, leaves), strict=True)
    return [jax.tree.unflatten(structure, each) for each in parts]


@jax.jit
def _stack(arrays: Sequence[jax.Array]) -> jax.Array:
    return _concat([x[None] for x in arrays], (1,) * len(arrays))


@jax.jit
def _unstack(x: jax.Array) -> list[jax.Array]:
    return [piece.squeeze(0) for piece in _cut(x, (1,) * len(x))]


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _concat(pieces: list[jax.Array], sizes: tuple[int, ...]) -> jax.Array:
    return jnp.concat(pieces)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _cut(x: jax.Array, sizes: tuple[int, ...]) -> list[jax.Array]:
    return (_slices_apart if sharding.is_on_one_cpu(x) else _slices)(x, sizes)


def _slices(x: jax.Array, sizes: tuple[int, ...]) -> list[jax.Array]:
    x, starts = optimization_barrier((x, [*np.cumsum([0, *sizes[:-1]], dtype=np.uint32)]))
    pairs = zip(starts, sizes, strict=True)
    return optimization_barrier([jax.lax.dynamic_slice_in_dim(x, *pair) for pair in pairs])


_slices_apart = fusion.apart(_slices, static_argnums=1)
_concat.defvjp(lambda *given: (_concat(*given), None), lambda sizes, _, x: (_cut(x, sizes),))
_cut.defvjp(lambda *given: (_cut(*given), None), lambda sizes, _, x: (_concat(x, sizes),))


class Rows:
    """Arrays of any shapes, laid end to end in one [rows, 256] buffer. Zeros fill their last rows.

    Attributes:
      owners: by row, the number of its array.
    """

    def __init__(self, arrays: Sequence[jax.Array]) -> None:
        self._shapes = [x.shape for x in arrays]
        self._sizes = tuple(x.size + -x.size % _ROW for x in arrays)
        self.owners = np.repeat(np.arange(len(arrays)), np.array(self._sizes) // _ROW)

    @staticmethod
    def suit(arrays: Sequence[jax.Array]) -> bool:
        """Whether these are many, small, of one type, and each whole on a CPU."""
        kinds = {(x.dtype, jax.typeof(x).manual_axis_type) for x in arrays}
        is_small = sum(x.size for x in arrays) <= _SMALL * len(arrays)
        is_plain = len(kinds) == 1 and sharding.is_on_one_cpu(*arrays)
        return len(arrays) >= _MANY and is_small and is_plain

    def join(self, arrays: Sequence[jax.Array]) -> jax.Array:
        flat = optimization_barrier([x.ravel() for x in arrays])
        padded = [jnp.pad(x, (0, -x.size % _ROW)) if x.size % _ROW else x for x in flat]
        return optimization_barrier(_concat(padded, self._sizes)).reshape(-1, _ROW)

    def split(self, buffer: jax.Array) -> list[jax.Array]:
        pieces = optimization_barrier(_cut(optimization_barrier(buffer.ravel()), self._sizes))
        pairs = zip(pieces, self._shapes, strict=True)
        return [x[: math.prod(shape)].reshape(shape) for x, shape in pairs]

    def by_array(self, reduce: Callable[..., jax.Array], by_row: jax.Array) -> jax.Array:
        """Applies a reduction such as `jax.ops.segment_sum` to each array's part of a vector."""
        return reduce(by_row, self.owners, len(self._sizes), indices_are_sorted=True)
