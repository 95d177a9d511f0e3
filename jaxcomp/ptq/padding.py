"""Reads `mask=`, and notices batches that are padded and have none."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from jaxcomp.graph import paths, products, trace
from jaxcomp.graph.inputs import Inputs, is_array
from jaxcomp.graph.trace import Graph, Value

_FORMS = "a list with a mask for each batch, or a function from a batch's inputs to its mask"
# An additive mask hides a position with a number at most this.
_HIDING = -1e4
# A filler is a value with at least this share of its occurrences at one end of the rows.
_AT_THE_END = 0.9


def masks_of(
    mask: Any, batches: list[Inputs], graphs: list[Graph]
) -> list[list[np.ndarray | None]] | None:
    """Returns a mask, or None, for each array of each batch. None means that all is real.

    Args:
      mask: as for `jaxcomp.quantize`.
      batches: the inputs.
      graphs: the model on each of them.
    """
    if mask is True:
        return None
    if mask is None:
        for number, batch in enumerate(batches):
            if sign := next(chain(_signs(batch), _lengths(batch, graphs[number])), None):
                raise ValueError(
                    f"Batch {number} looks padded: {sign}. Padding would count as data, so say "
                    f"which positions are real with mask=: {_FORMS}, such as `lambda ids, "
                    "attention_mask: attention_mask`. If nothing is padding, pass mask=True."
                )
        return None
    if not callable(mask) and (is_array(mask) or not hasattr(mask, "__iter__")):
        raise TypeError(f"mask is True, {_FORMS}, not a {type(mask).__name__}.")
    given = [mask(*batch.args) for batch in batches] if callable(mask) else [*mask]
    if len(given) != len(batches):
        raise ValueError(f"There are {len(given)} masks for {len(batches)} batches.")
    found = [*map(_for_arrays, given, batches)]
    present = jax.tree.leaves(found)
    if present and not any(each.any() for each in present):
        raise ValueError("The masks mark no position as real. True means real, and False padding.")
    return None if all(each.all() for each in present) else found


def _for_arrays(mask: Any, batch: Inputs) -> list[np.ndarray | None]:
    keywords = Inputs((), batch.kwargs).arrays()
    if not isinstance(mask, tuple):
        return _spread(mask, Inputs(batch.args, {}).arrays(), keywords)
    if len(mask) != len(batch.args):
        raise ValueError(
            f"A tuple of masks has one, or None, for each of the {len(batch.args)} inputs, "
            f"not {len(mask)}."
        )
    parts = (
        _spread(each, Inputs((arg,), {}).arrays(), [])
        for each, arg in zip(mask, batch.args, strict=True)
    )
    return [each for part in parts for each in part] + [None] * len(keywords)


def _spread(mask: Any, arrays: list[Any], keywords: list[Any]) -> list[np.ndarray | None]:
    """Gives a mask to the arrays that it fits, and its examples' part to others of that length."""
    if mask is None:
        return [None] * len(arrays + keywords)
    real = _on_host(mask)
    if not real.ndim or not np.isin(real, (0, 1)).all():
        raise ValueError(
            "A mask is an array that is True or 1 where a position is real, and False or 0 "
            f"elsewhere, not {real.dtype}{[*real.shape]} with values such as {np.unique(real)[:4]}."
        )
    real = real.astype(bool)

    def fitted(part: np.ndarray, array: Any) -> np.ndarray | None:
        sizes = zip(part.shape, array.shape, strict=False)
        if part.ndim > array.ndim or _is_key(array) or any(a not in (1, b) for a, b in sizes):
            return None
        return part.reshape(part.shape + (1,) * (array.ndim - part.ndim))

    found = [fitted(real, array) for array in arrays + keywords]
    if all(each is None for each in found):
        raise ValueError(
            f"A mask of shape {real.shape} is not the leading axes of any input: "
            f"{', '.join(str(array.shape) for array in arrays + keywords)}."
        )
    examples = real.reshape(len(real), -1).any(1)
    for i, array in enumerate(arrays):
        if found[i] is None and array.shape[:1] == examples.shape:
            found[i] = fitted(examples, array)
    return found


def _is_key(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _on_host(array: Any) -> np.ndarray:
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        return multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)


def _signs(batch: Inputs) -> Iterator[str]:
    """Yields each sign that a batch is padded."""
    leaves = paths.flatten({"input": batch.args, "kwargs": batch.kwargs})
    arrays = {
        name.replace("/", " ", 1): _on_host(leaf)
        for name, leaf in leaves.items()
        if is_array(leaf) and not _is_key(leaf) and leaf.ndim and leaf.size
    }
    for name, array in arrays.items():
        if _hides_positions(array, [x.shape for x in arrays.values() if x is not array]):
            yield f"{name} is like a mask that hides some positions"
    for place, (name, x) in enumerate(arrays.items()):
        ids = x.ndim == 2 and x.dtype.kind in "iu" and x.itemsize > 1
        if ids or (not place and x.ndim in (2, 3)):
            rows = x.reshape(*x.shape[:2], -1)
            # Rows of plain numbers that end alike are a table with a constant column.
            uneven = x.ndim == 2 and not ids
            for end, ordered in (("end", rows[:, ::-1]), ("start", rows)):
                if _starts_with_filler(ordered, uneven):
                    yield f"rows of {name} {end} with a run of one value"
        if not place and x.size > len(x) and _starts_with_filler(x.reshape(1, len(x), -1)[:, ::-1]):
            yield f"the last examples of {name} are zeros or copies"


def _lengths(batch: Inputs, graph: Graph) -> Iterator[str]:
    """Yields a sign for each vector of integers that the model uses to cut rows short."""
    arrays = batch.arrays()
    for array, value in zip(arrays, graph.inputs, strict=True):
        if array.ndim == 1 and array.size and jnp.issubdtype(array.dtype, jnp.integer):
            widths = [x.shape[1] for x in arrays if x.ndim > 1 and len(x) == len(array)]
            if widths and _on_host(array).min() < min(widths) and _bounds_a_range(value, graph):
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


def _starts_with_filler(rows: np.ndarray, uneven: bool = False) -> bool:
    """Whether [rows, positions, features] start with runs of an item that is rare elsewhere."""

    def runs(same: np.ndarray) -> np.ndarray:
        return np.logical_and.accumulate(same, 1).sum(1)

    filler = rows[runs((rows == rows[:, :1]).all(2)).argmax(), 0]
    same = (rows == filler).all(2)
    same = same[~same.all(1)]
    if not len(same) or (uneven and np.ptp(runs(same)) == 0):
        return False
    lengths = runs(same)
    blank = filler.size > 1 and not filler.any() and lengths.any()
    repeated = np.maximum(lengths - 1, 0).sum() >= 2
    return bool((blank or repeated) and lengths.sum() >= _AT_THE_END * same.sum())
