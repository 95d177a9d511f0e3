"""Notices that batches are padded."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.graph import hosts, paths, products, trace
from jaxcomp.graph.inputs import Inputs, is_array
from jaxcomp.graph.trace import Graph, Value

# An additive mask hides a position with a number at most this.
_HIDING = -1e4
# A filler is a value with at least this share of its occurrences at one end of the rows.
_AT_THE_END = 0.9


def of_padding(batches: list[Inputs], graphs: list[Graph]) -> Iterator[str]:
    """Yields each sign of padding in some batches, given the model's graph on each."""
    sequences: dict[str, list[np.ndarray]] = {}
    for batch, graph in zip(batches, graphs, strict=True):
        leaves = paths.flatten({"input": batch.args, "kwargs": batch.kwargs})
        arrays = {
            name.replace("/", " ", 1): hosts.whole(leaf)
            for name, leaf in leaves.items()
            if is_array(leaf) and not is_key(leaf) and leaf.ndim and leaf.size
        }
        for place, (name, x) in enumerate(arrays.items()):
            if _hides_positions(x, [other.shape for other in arrays.values() if other is not x]):
                yield f"{name} is like a mask that hides some positions"
            if _holds_ids(x) or (not place and x.ndim in (2, 3)):
                sequences.setdefault(name, []).append(x)
        yield from _lengths(batch, graph)
        for name, x in [*arrays.items()][:1]:
            if x.size > len(x) and _start_with_filler([x.reshape(1, len(x), -1)[:, ::-1]]):
                yield f"the last examples of {name} are zeros or copies"
    for name, parts in sequences.items():
        # Rows of plain numbers that all end alike are a table with a constant column.
        uneven = parts[0].ndim == 2 and not _holds_ids(parts[0])
        for end, step in (("end", -1), ("start", 1)):
            if _start_with_filler([x.reshape(*x.shape[:2], -1)[:, ::step] for x in parts], uneven):
                yield f"rows of {name} {end} with a run of one value"


def is_key(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _holds_ids(x: np.ndarray) -> bool:
    return x.ndim == 2 and x.dtype.kind in "iu" and x.itemsize > 1


def _lengths(batch: Inputs, graph: Graph) -> Iterator[str]:
    """Yields a sign for each vector of integers that the model uses to cut rows short."""
    arrays = batch.arrays()
    for array, value in zip(arrays, graph.inputs, strict=True):
        if array.ndim == 1 and array.size and jnp.issubdtype(array.dtype, jnp.integer):
            widths = [x.shape[1] for x in arrays if x.ndim > 1 and len(x) == len(array)]
            if widths and hosts.whole(array).min() < min(widths) and _bounds_a_range(value, graph):
                yield f"the model takes an input of shape {array.shape} as the lengths of its rows"


def _bounds_a_range(value: Value, graph: Graph) -> bool:
    """Whether the model does something like `arange(n) < value[:, None]`."""
    bounds, data = {value}, set(graph.inputs)
    for node, _ in trace.walk(graph.nodes):
        if not data.isdisjoint(node.inputs):
            data.update(node.outputs)
        if bounds.isdisjoint(node.inputs) or node.primitive in (*products.PRIMITIVES, "gather"):
            continue
        ranges = (x for x in node.inputs if x not in data and any(n > 1 for n in x.shape))
        if node.primitive in ("lt", "le", "gt", "ge") and any(ranges):
            return True
        bounds.update(node.outputs)
    return False


def _hides_positions(array: np.ndarray, others: list[tuple[int, ...]]) -> bool:
    on = array == 0
    if on.all() or not on.any() or jnp.iscomplexobj(array):
        return False
    rest = array[~on].astype(np.float32)
    if not ((rest == 1).all() or (rest <= _HIDING).all()):
        return False
    if on.ndim > 2 and on.shape[-1] == on.shape[-2]:
        # A causal or a sliding mask lets each position see itself, or at least does so evenly.
        on = on.diagonal(0, -2, -1)
    if on.ndim == 3 and on.shape[1] > 1 and on.shape[2] > 1:  # An axis of heads.
        if (on != on[:, :1]).any():
            return False
        on = on[:, 0]
    on = on.reshape(len(on), *(size for size in on.shape[1:] if size > 1))
    if on.all() or not on.any() or not any(shape[: on.ndim] == on.shape for shape in others):
        return False
    # Binary labels and features can have the shape of a mask, but are not in one run.
    in_runs = (np.diff(on).sum(-1) <= 1).all()
    return bool(in_runs or (on.ndim > 1 and array.dtype.kind in "biu"))


def _start_with_filler(parts: list[np.ndarray], uneven: bool = False) -> bool:
    """Whether [rows, positions, features] arrays start with runs of an item that is else rare."""

    def runs(same: np.ndarray) -> np.ndarray:
        return np.logical_and.accumulate(same, 1).sum(1) * ~same.all(1)

    own = (zip(runs((x == x[:, :1]).all(2)), x[:, 0], strict=True) for x in parts)
    _, filler = max((pair for pairs in own for pair in pairs), key=lambda pair: pair[0])
    found = [(x == filler).all(2) for x in parts if x.shape[2:] == filler.shape]
    found = [same[~same.all(1)] for same in found]
    lengths = np.concatenate([*map(runs, found)])
    if not lengths.any() or (uneven and np.ptp(lengths) == 0):
        return False
    blank = filler.size > 1 and not filler.any()
    repeated = np.maximum(lengths - 1, 0).sum() >= 2
    return bool((blank or repeated) and lengths.sum() >= _AT_THE_END * sum(map(np.sum, found)))
