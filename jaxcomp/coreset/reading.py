"""Runs a function over a data set in batches of one size, on one device or on a mesh."""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

_AHEAD = 2  # batches that are in flight while the next is read


@dataclasses.dataclass(frozen=True)
class Reader:
    """A data set's inputs: an array, a tuple or tree of arrays, or a function of indices."""

    inputs: Any
    size: int
    batch_size: int
    sharding: jax.NamedSharding | None

    @classmethod
    def of(cls, inputs: Any, size: int | None, batch_size: int, sharding: Any) -> "Reader":
        if not callable(inputs):
            if isinstance(inputs, list) or not all(map(np.ndim, jax.tree.leaves(inputs))):
                raise TypeError(
                    "inputs must be an array with a row for each example, a tuple or dict of such "
                    f"arrays, or a function from indices to a batch, not {type(inputs).__name__}."
                )
            lengths = {len(leaf) for leaf in jax.tree.leaves(inputs)}
            if len(lengths := lengths | ({size} if size is not None else set())) != 1:
                raise ValueError(f"The inputs and labels differ in length: {sorted(lengths)}.")
            size, inputs = lengths.pop(), jax.tree.map(_unsharded, inputs)
        if size is None:
            raise ValueError("inputs is a function, so pass the number of examples as size=.")
        if size < 1 or batch_size < 1:
            raise ValueError(
                f"There are {size} examples in batches of {batch_size}; need 1 or more."
            )
        if not isinstance(sharding, jax.NamedSharding | None):
            raise TypeError('sharding must be a NamedSharding, such as (mesh, P("data")).')
        parts = 1
        if sharding:
            parts = math.prod(sharding.mesh.shape[a] for a in jax.tree.leaves(sharding.spec[:1]))
            sharding = sharding.update(spec=jax.P(*sharding.spec[:1]))
        return cls(inputs, size, parts * math.ceil(min(batch_size, size) / parts), sharding)

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Jits a function so that every process gets all of its results."""
        if self.sharding is None:
            return jax.jit(function)
        return jax.jit(function, out_shardings=self.sharding.update(spec=jax.P()))

    def map(self, compiled: Callable[..., Any], held: Any, columns: Any = ()) -> Any:
        """Joins `compiled(held, arguments, rows of columns)` over all batches, on the host."""
        if self.sharding is None:
            held = jax.device_put(held)  # Or NumPy parameters would be sent with every batch.
        joined = None
        for start, found in self._results(compiled, held, columns):
            if joined is None:
                joined = jax.tree.map(lambda x: np.empty((self.size, *x.shape[1:]), x.dtype), found)
            for whole, part in zip(jax.tree.leaves(joined), jax.tree.leaves(found), strict=True):
                whole[start : start + self.batch_size] = np.asarray(part)[: self.size - start]
        return joined

    def _results(self, compiled: Any, held: Any, columns: Any) -> Iterator[tuple[int, Any]]:
        waiting: collections.deque[tuple[int, Any]] = collections.deque()
        own = np.arange(self.batch_size)
        if self.sharding:
            slices = self.sharding.addressable_devices_indices_map(own.shape).values()
            own = np.unique(np.concatenate([own[index] for index in slices if index]))
        for start in range(0, self.size, self.batch_size):
            indices = np.minimum(start + own, self.size - 1)  # The last example pads the end.
            distinct, places = np.unique(indices, return_inverse=True)  # HDF5 takes no repeats.
            batch = self.inputs(distinct) if callable(self.inputs) else _rows(self.inputs, distinct)
            batch = batch if len(distinct) == len(indices) else _rows(batch, places)
            both = batch if isinstance(batch, tuple) else (batch,), _rows(columns, indices)
            if self.sharding:
                both = jax.make_array_from_process_local_data(self.sharding, jax.device_get(both))
            waiting.append((start, compiled(held, *both)))
            if len(waiting) > _AHEAD:
                yield waiting.popleft()
        yield from waiting


def _rows(tree: Any, indices: np.ndarray) -> Any:
    return jax.tree.map(lambda leaf: leaf[indices], tree)


def _unsharded(leaf: Any) -> Any:
    return np.asarray(leaf) if isinstance(leaf, jax.Array) and len(leaf.devices()) > 1 else leaf


def in_evaluation_mode(params: Any) -> Any:
    """Returns a tree in which each NNX module is a copy, with no dropout or batch statistics."""

    def is_module(node: Any) -> bool:
        return hasattr(type(node), "eval")

    copy = jax.tree.map(lambda leaf: leaf, params)
    for module in filter(is_module, jax.tree.leaves(copy, is_leaf=is_module)):
        module.eval()
    return copy


def as_labels(labels: Any) -> np.ndarray:
    labels = np.asarray(labels)
    if labels.ndim != 1 or labels.dtype.kind not in "iub":
        raise ValueError(
            f"labels must hold one integer for each example, not {labels.dtype}{[*labels.shape]}. "
            "For one-hot rows, take their argmax."
        )
    if labels.size and not 0 <= labels.min() <= labels.max() < 2**31:
        raise ValueError(
            f"Classes count from 0, but labels go from {labels.min()} to {labels.max()}."
        )
    return labels.astype(np.int32)


def check_logits(logits: Any, whose: str, batch_size: int, highest_label: int) -> jax.Array:
    if getattr(logits, "shape", ())[:-1] != (batch_size,):
        raise ValueError(
            f"{whose} must return only logits, [batch, classes], but on {batch_size} examples "
            f"gave {jax.tree.map(np.shape, logits)}. Call it in evaluation mode."
        )
    if logits.shape[1] <= highest_label:
        raise ValueError(f"{whose} has {logits.shape[1]} classes, but a label is {highest_label}.")
    return logits


def check_pair(logits: Any, teacher_logits: Any) -> None:
    shape, theirs = np.shape(logits), np.shape(teacher_logits)
    if shape != theirs:
        raise ValueError(f"logits are {shape}, but the teacher's are {theirs}.")
    if shape[-1:] == (1,):
        raise ValueError(
            f"logits of shape {shape} have one class, whose softmax is always 1. For a binary "
            "head, put a column of zeros before them."
        )


def check_finite(scores: np.ndarray) -> np.ndarray:
    if len(bad := np.flatnonzero(~np.isfinite(scores))):
        raise ValueError(
            f"{len(bad)} examples have no finite score, starting with example {bad[0]}. Either its "
            "input holds a NaN or a model has diverged."
        )
    return scores
