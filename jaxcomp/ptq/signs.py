"""Notices that batches are padded."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

from jaxcomp.graph import hosts, trace
from jaxcomp.graph.inputs import Inputs, is_array
from jaxcomp.graph.layers import matmul
from jaxcomp.graph.trace import Graph, Node, Value

# An additive mask hides a position with a number at most this.
_HIDING = -1e4
# Sparse data with at most this many nonzeros has blanks and copies by chance.
_FEW = 32
_LOOKUPS = (*matmul.PRIMITIVES, "gather")


def of_padding(batches: list[Inputs], graphs: list[Graph]) -> Iterator[str]:
    """Yields each sign of padding in some batches, given the model's graph on each."""
    sequences: dict[tuple[str, int], list[np.ndarray]] = {}
    for batch, graph in zip(batches, graphs, strict=True):
        leaves = jax.tree.leaves_with_path({"input": batch.args, "kwargs": batch.kwargs})
        names = [keystr(path, simple=True, separator="/") for path, x in leaves if is_array(x)]
        arrays = [
            (name.replace("/", " ", 1), hosts.whole(x), value)
            for name, x, value in zip(names, batch.arrays(), graph.inputs, strict=True)
            if not is_key(x) and x.ndim and x.size
        ]
        axes = {value: _position_axes(value, graph) for *_, value in arrays}
        for name, x, value in arrays:
            others = [y.shape if axes[y] else y.shape[:1] for y in axes if y is not value]
            if _hides_positions(x, others) and not _is_content(value, graph):
                yield f"{name} is like a mask that hides some positions"
            if x.ndim == 1 and x.dtype.kind in "iu":
                widths = [y.shape[1] for y in axes if len(y.shape) > 1 and y.shape[0] == len(x)]
                if widths and x.min() < min(widths) and _bounds_a_range(value, graph):
                    yield f"the model takes {name} as the lengths of its rows"
            for axis in axes[value]:
                sequences.setdefault((name, axis), []).append(np.moveaxis(x, axis, 1))
        for name, x, _ in arrays[:1]:
            if x.size > len(x) and _filler_runs([x[None, ::-1]], centred=True).any():
                yield f"the last examples of {name} are zeros or copies"
    for (name, _), parts in sequences.items():
        rank, kind = parts[0].ndim, parts[0].dtype
        ids = rank == 2 and kind.kind in "iu" and kind.itemsize > 1
        for end, step in (("end", -1), ("start", 1)):
            runs = _filler_runs([x[:, ::step] for x in parts], centred=ids)
            # Signals and images can have a fixed margin, and a few photos have a flat edge.
            if runs.any() and (ids or rank == 3 or (np.ptp(runs) and (runs > 0).mean() >= 0.25)):
                yield f"rows of {name} {end} with a run of one value"


def is_key(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _uses(
    value: Value, graph: Graph, layers: tuple[str, ...]
) -> Iterator[tuple[Node, list[str], bool]]:
    """Follows an input up to the first `layers` that have weights.

    Yields each operation, whether each operand is its "own", other "data" or "fixed", and whether
    it is such a layer.
    """
    own, data = {value}, set(graph.inputs)
    for node, _ in trace.walk(graph.nodes):
        kinds = ["own" if x in own else "data" if x in data else "fixed" for x in node.inputs]
        if not data.isdisjoint(node.inputs):
            data.update(node.outputs)
        if "own" in kinds:
            is_layer = node.primitive in layers and "fixed" in kinds
            own.update(() if is_layer else node.outputs)
            yield node, kinds, is_layer


def _position_axes(value: Value, graph: Graph) -> list[int]:
    """An input's axes, after the first, along which its first layers see separate tokens."""
    kept: Counter[int] = Counter()
    shape, layers = value.shape, 0
    for node, kinds, is_layer in _uses(value, graph, matmul.PRIMITIVES):
        if node.primitive == "scan_slice":
            kept |= Counter(node.inputs[0].shape[:1])
        elif is_layer:
            place, layers = kinds.index("own"), layers + 1
            summed = [len(node.inputs[place].shape) - 1]
            if node.primitive in (matmul.DENSE, matmul.CONV):
                numbers = node.params["dimension_numbers"]
                summed = numbers[0][place] if node.primitive == matmul.DENSE else numbers[0][1:2]
            sizes = (n for i, n in enumerate(node.inputs[place].shape) if i not in summed and n > 1)
            kept |= Counter(sizes) - Counter(shape[:1])
    axes = [i for i, n in enumerate(shape) if i and shape[1 : i + 1].count(n) <= kept[n]]
    if axes or len(shape) < 2:
        return axes
    # The positions may have been merged with the examples, cut into frames, or unrolled.
    framed = kept and value is graph.inputs[0]
    return [1] if kept[shape[0] * shape[1]] or framed or layers >= shape[1] else []


def _is_content(value: Value, graph: Graph) -> bool:
    """Whether an input is looked up in a table or taken as features, and acts on no other data."""
    read = False
    for node, kinds, is_layer in _uses(value, graph, _LOOKUPS):
        if "data" in kinds:
            return node.primitive in ("concatenate", "stack")
        read |= is_layer
    return read


def _bounds_a_range(value: Value, graph: Graph) -> bool:
    """Whether the model does something like `arange(n) < value[:, None]`."""
    return any(
        kind == "fixed" and max(x.shape, default=0) > 1
        for node, kinds, _ in _uses(value, graph, _LOOKUPS)
        if node.primitive in ("lt", "le", "gt", "ge")
        for x, kind in zip(node.inputs, kinds, strict=True)
    )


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
    # Batches are filled up at the end, while sorted labels start with their zeros.
    return bool(in_runs and on[-1] if on.ndim == 1 else in_runs or array.dtype.kind in "biu")


def _filler_runs(parts: list[np.ndarray], centred: bool) -> np.ndarray:
    """Returns how much filler starts each row of some [rows, positions, ...] arrays.

    A filler is an item whose runs there are too long for the way items repeat elsewhere. Unless it
    may be `centred`, an item that also ends a row is a background. No filler gives an empty array.
    """

    def leading(same: np.ndarray) -> np.ndarray:
        return np.logical_and.accumulate(same, 1)

    parts = [x.reshape(*x.shape[:2], -1) for x in parts]
    starts = [leading((x == x[:, :1]).all(2)).sum(1) % x.shape[1] for x in parts]
    best = np.argmax([each.max() for each in starts])
    filler = parts[best][starts[best].argmax(), 0]
    lengths, repeats, nonzero, elsewhere, background = [], [], 0, False, False
    for x in (x for x in parts if x.shape[2:] == filler.shape):
        same = (x == filler).all(2)
        rest = ~(leading(same) | leading(same[:, ::-1])[:, ::-1])
        lengths.append(leading(same)[rest.any(1)].sum(1))
        repeats.append(((x == np.roll(x, 1, 1)).all(2) & (np.arange(x.shape[1]) > 0))[rest])
        nonzero += int(np.count_nonzero(x[rest]))
        elsewhere |= same[rest].any()
        background |= not centred and same[rest.any(1), -1].any()
    runs, repeated = np.concatenate(lengths), np.concatenate(repeats)
    sparse = nonzero <= min(_FEW, repeated.size * filler.size / 2)
    # Sorted or stepwise data, such as segment ids and running totals, is mostly repeats.
    if background or sparse or 2 * repeated.sum() >= repeated.size:
        return runs[:0]
    longest = np.diff(np.flatnonzero(~repeated), append=repeated.size).max(initial=1 + elsewhere)
    blank = filler.size > 1 and not filler.any() and not elsewhere
    return runs if blank or (runs - longest).clip(0).sum() >= 2 * longest else runs[:0]
