"""How channels pass through the primitives that only move data, and in and out of a scan."""

import collections
import math
from collections.abc import Callable, Sequence

import numpy as np

from jaxcomp.graph import pointwise
from jaxcomp.graph.pruning.union_find import Axis, Ties
from jaxcomp.graph.trace import Node, Value

Rule = Callable[[Ties, Node], None]


def unknown(ties: Ties, node: Node, what: str | None = None) -> None:
    for value in node.inputs:
        ties.freeze_value(value, f"its channels reach {what or node.primitive}, which has no rule")
    # A random draw ends in this cast, and treats all channels alike.
    placed = node.primitive != "bitcast_convert_type"
    for value in node.outputs:
        ties[value] = [ties.fresh(size, placed=placed) for size in value.shape]


def carry(ties: Ties, node: Node, sources: Sequence[int | None]) -> None:
    """Gives output axis i the operand's axis `sources[i]`, and freezes those that are left over."""
    before = ties[node.inputs[0]]
    for axis in set(range(len(before))) - set(sources):
        ties.freeze(before[axis].ids, f"{node.primitive} works across its channels")
    for result in node.outputs:
        pairs = zip(sources, result.shape, strict=True)
        ties[result] = [ties.fresh(size) if s is None else before[s] for s, size in pairs]


def along(touched: Callable[[Node, int], bool]) -> Rule:
    """A rule for a primitive that keeps the rank, and leaves some axes alone."""

    def rule(ties: Ties, node: Node) -> None:
        axes = range(len(node.inputs[0].shape))
        carry(ties, node, [None if touched(node, axis) else axis for axis in axes])

    return rule


def without(parameter: str) -> Rule:
    """A rule for a primitive that removes some axes."""

    def rule(ties: Ties, node: Node) -> None:
        axes = range(len(node.inputs[0].shape))
        carry(ties, node, [axis for axis in axes if axis not in np.ravel(node.params[parameter])])

    return rule


def _filled(ties: Ties, value: Value, fill: float) -> None:
    ties[value] = [Axis(a.ids, np.where(a.rest == fill, fill, np.nan)) for a in ties[value]]


def _pad(ties: Ties, node: Node) -> None:
    along(lambda node, axis: any(node.params["padding_config"][axis]))(ties, node)
    _filled(ties, node.outputs[0], ties.constant(node.inputs[1]))


def _cut(ties: Ties, node: Node, result: Value, starts: Sequence[int]) -> None:
    ties[result] = [
        axis if size == len(axis.ids) else Axis(*(part[start : start + size] for part in axis))
        for axis, start, size in zip(ties[node.inputs[0]], starts, result.shape, strict=True)
    ]


def _slice(ties: Ties, node: Node) -> None:
    (result,) = node.outputs
    _cut(ties, node, result, node.params["start_indices"])
    for axis, stride in enumerate(node.params["strides"] or ()):
        if stride > 1:
            ties.freeze(ties[node.inputs[0]][axis].ids, "a strided slice skips its channels")
            ties[result][axis] = ties.fresh(result.shape[axis])


def _split(ties: Ties, node: Node) -> None:
    starts = [0] * len(node.inputs[0].shape)
    for result, size in zip(node.outputs, node.params["sizes"], strict=True):
        _cut(ties, node, result, starts)
        starts[node.params["axis"]] += size


def _gather(ties: Ties, node: Node) -> None:
    (operand, indices), (result,) = node.inputs, node.outputs
    numbers, sizes = node.params["dimension_numbers"], node.params["slice_sizes"]
    gone = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    left = [axis for axis in range(len(sizes)) if axis not in gone]
    sources = {
        target: axis
        for target, axis in zip(numbers.offset_dims, left, strict=True)
        if sizes[axis] == operand.shape[axis] and axis not in numbers.start_index_map
    }
    ties.freeze_value(indices, "its channels are used as indices")
    carry(ties, node, [sources.get(axis) for axis in range(len(result.shape))])
    # The default, NaN, spoils the output with or without a channel.
    if (fill := node.params["fill_value"]) is not None and not np.isnan(fill):
        _filled(ties, result, fill)


def _written(ties: Ties, node: Node, update: Value, targets: Sequence[int | None]) -> None:
    """Axis i of `update` is written along the operand's axis `targets[i]`."""
    operand, (result,) = node.inputs[0], node.outputs
    whole = {
        target: axis
        for target, axis in zip(targets, ties[update], strict=True)
        if target is not None and len(axis.ids) == operand.shape[target]
    }
    for axis in ties[update]:
        if not any(axis is each for each in whole.values()):
            ties.freeze(axis.ids, f"{node.primitive} works across its channels")
    carry(ties, node, [axis if axis in whole else None for axis in range(len(operand.shape))])
    for target, new in whole.items():
        old = ties[operand][target]
        ties.tie(old.ids, new.ids)
        # A cache holds only what earlier calls wrote to it.
        is_cache = np.isin(old.ids, np.concatenate([old.ids[:0], *ties.state]))
        rest = np.where(is_cache | (old.rest == new.rest), new.rest, np.nan)
        ties[result][target] = Axis(old.ids, rest)


def _update_slice(ties: Ties, node: Node) -> None:
    _written(ties, node, node.inputs[1], range(len(node.inputs[0].shape)))


def _scatter(ties: Ties, node: Node) -> None:
    (operand, indices, update), numbers = node.inputs, node.params["dimension_numbers"]
    gone = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    left = [axis for axis in range(len(operand.shape)) if axis not in gone]
    pairs = zip(numbers.update_window_dims, left, strict=True)
    targets = {own: axis for own, axis in pairs if axis not in numbers.scatter_dims_to_operand_dims}
    ties.freeze_value(indices, "its channels are used as indices")
    _written(ties, node, update, [targets.get(axis) for axis in range(len(update.shape))])


def _tile(ties: Ties, node: Node) -> None:
    ties[node.outputs[0]] = [
        Axis(*(np.tile(part, times) for part in axis))
        for axis, times in zip(ties[node.inputs[0]], node.params["reps"], strict=True)
    ]


def _broadcast(ties: Ties, node: Node) -> None:
    operand, result = node.inputs[0], node.outputs[0]
    ties.uniform[result] = constant = ties.constant(operand)
    carried = dict(zip(node.params["broadcast_dimensions"], ties[operand], strict=True))
    ties[result] = [
        carried[i]
        if i in carried and len(carried[i].ids) == size
        else ties.fresh(size, constant, placed=False)
        for i, size in enumerate(result.shape)
    ]


def _joined(ties: Ties, values: Sequence[Value], dimension: int | None = None) -> list[Axis]:
    axes = []
    for axis, parts in enumerate(zip(*(ties[value] for value in values), strict=True)):
        ids, rests = zip(*parts, strict=True)
        if axis == dimension:
            axes.append(Axis(np.concatenate(ids), np.concatenate(rests)))
        else:
            for other in ids:
                ties.tie(ids[0], other)
            axes.append(Axis(ids[0], _agreed(np.stack(rests, axis=1))))
    return axes


def _concatenate(ties: Ties, node: Node) -> None:
    ties[node.outputs[0]] = _joined(ties, node.inputs, node.params["dimension"])


def _stack(ties: Ties, node: Node) -> None:
    ties[node.outputs[0]] = axes = _joined(ties, node.inputs)
    axes.insert(node.params["axis"], ties.fresh(len(node.inputs)))


def _agreed(rests: np.ndarray) -> np.ndarray:
    """Each row's value, where the whole row has one."""
    return np.where((rests == rests[:, :1]).all(axis=1), rests[:, 0], np.nan)


def _reshape(ties: Ties, node: Node) -> None:
    if node.params["dimensions"] is not None:
        return unknown(ties, node)
    operand, result = node.inputs[0], node.outputs[0]
    axes = [ties.fresh(size) for size in result.shape]
    for sources, targets in _reshape_blocks(operand.shape, result.shape):
        # Within a block only one factor can shrink on each side. Channels are the one whose value
        # at zero is known: after flattening NHWC, channel j owns indices j, j + C, j + 2C, ...
        known = [axis for axis in sources if not np.isnan(ties[operand][axis].rest).all()]
        source = (known or sources[-1:])[0]
        sizes = [operand.shape[axis] for axis in sources]
        index = np.indices(sizes)[sources.index(source)].reshape([result.shape[a] for a in targets])
        ids, rest = (part[index] for part in ties[operand][source])
        # On the other side it is the factor that the ids already follow, or else the outermost
        # that is not about to be taken apart, as the 3 of a fused query, key and value is.
        rows = [np.moveaxis(ids, i, 0).reshape(size, -1) for i, size in enumerate(ids.shape)]
        followed = [i for i, row in enumerate(rows) if (row == row[:, :1]).all()]
        free = [i for i, axis in enumerate(targets) if axis not in ties.indexed.get(result, ())]
        if len(sources) > 1 and sources[0] > 0 and source == sources[-1]:
            free.reverse()  # Its outer part joins space, as from [time, 2c] to [2 time, c].
        kept = [*followed, *free, 0][0]
        ties.tie(rows[kept], rows[kept][:, :1])
        rest = np.moveaxis(rest, kept, 0).reshape(rows[kept].shape)
        axes[targets[kept]] = Axis(rows[kept][:, 0], _agreed(rest))
        fixed = [ties[operand][axis] for axis in sources if axis != source]
        for axis in fixed + [axes[axis] for axis in targets if axis != targets[kept]]:
            ties.freeze(axis.ids, "a reshape mixes its channels with another axis")
    ties[result] = axes


def _reshape_blocks(*shapes: tuple[int, ...]) -> list[list[list[int]]]:
    """Pairs up the shortest runs of axes that hold the same elements, ignoring axes of size one."""
    ends = [
        {math.prod(shape[: axis + 1]): axis for axis, size in enumerate(shape) if size > 1}
        for shape in shapes
    ]
    cuts = sorted(ends[0].keys() & ends[1].keys())
    return [
        [[axis for end, axis in side.items() if low < end <= high] for side in ends]
        for low, high in zip([1, *cuts], cuts, strict=False)
    ]


def indexed_axes(nodes: Sequence[Node]) -> dict[Value, set[int]]:
    """Returns each value's axes that later nodes take apart index by index, or merge into space."""
    found: dict[Value, set[int]] = collections.defaultdict(set)
    for node in reversed(nodes):
        if node.primitive == "unstack":
            found[node.inputs[0]].add(node.params["axis"])
        elif node.primitive in ("slice", "split"):
            sizes = zip(node.inputs[0].shape, node.outputs[0].shape, strict=True)
            found[node.inputs[0]] |= {axis for axis, (a, b) in enumerate(sizes) if a > b == 1}
        elif node.primitive == "reshape":
            blocks = _reshape_blocks(node.inputs[0].shape, node.outputs[0].shape)
            merges = [sources for sources, _ in blocks if len(sources) > 1]
            # Heads may join the batch or their own size. Pixel shuffle widens two axes at once.
            if len(merges) > 1:
                found[node.inputs[0]].update(*merges)
        elif node.primitive == "transpose":
            found[node.inputs[0]] |= {node.params["permutation"][i] for i in found[node.outputs[0]]}
        elif node.primitive in pointwise.PRIMITIVES:
            for value in node.inputs:
                found[value] |= found[node.outputs[0]]
    return found


def _into_every_step(ties: Ties, node: Node) -> None:
    ties[node.outputs[0]] = axes = ties[node.inputs[0]]
    ties.placed += [axis.ids for axis in axes]
    if node.primitive == "scan_constant":
        ties.uniform[node.outputs[0]] = ties.constant(node.inputs[0])


def _scan_result(ties: Ties, node: Node) -> None:
    """The body was followed with the first carry's values at zero, so it must keep them."""
    for new, old in zip(*(ties[value] for value in node.inputs), strict=True):
        ties.tie(new.ids, old.ids)
        changed = ~np.isnan(old.rest) & (new.rest != old.rest)
        ties.freeze(old.ids[changed], "a zeroed channel does not stay zero through a scan")
    ties[node.outputs[0]] = ties[node.inputs[0]]


def _scan_stack(ties: Ties, node: Node) -> None:
    axes = ties[node.inputs[0]]
    if node.outputs[0] not in ties.new_state:
        ties.placed += [axis.ids for axis in axes]
    ties[node.outputs[0]] = [ties.fresh(node.outputs[0].shape[0]), *axes]


RULES: dict[str, Rule] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "dynamic_slice": along(lambda node, i: node.inputs[0].shape[i] != node.outputs[0].shape[i]),
    "dynamic_update_slice": _update_slice,
    "gather": _gather,
    "pad": _pad,
    "reshape": _reshape,
    "rev": along(lambda node, axis: axis in node.params["dimensions"]),
    "scan_carry": _into_every_step,
    "scan_constant": _into_every_step,
    "scan_result": _scan_result,
    "scan_slice": lambda ties, node: carry(ties, node, range(1, len(node.inputs[0].shape))),
    "scan_stack": _scan_stack,
    "scatter": _scatter,
    "slice": _slice,
    "split": _split,
    "squeeze": without("dimensions"),
    "stack": _stack,
    "tile": _tile,
    "transpose": lambda ties, node: carry(ties, node, node.params["permutation"]),
    "unstack": without("axis"),
}
