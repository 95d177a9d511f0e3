"""Follows channels through a graph, with one rule per primitive.

A channel can be deleted if zeroing the parameters that produce it makes it exactly zero wherever it
is summed away. A primitive without a rule freezes every channel that reaches it.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from jaxcomp.graph import pointwise
from jaxcomp.graph.layers import Layer
from jaxcomp.graph.ties import Axis, Components, Ties
from jaxcomp.graph.trace import Graph, Node, Value


def is_zeroed(name: str, axis: int, layers: Mapping[str, Layer], state: Collection[str]) -> bool:
    """Whether pruning zeroes a leaf's slices along an axis. State and input slices are just cut."""
    layer = layers.get(name)
    return name not in state and not (layer and axis in layer.summed_axes - layer.output_axes)


def follow(graph: Graph, layers: Mapping[str, Layer], state: frozenset[str]) -> Components:
    """Returns the components of indices that can only be deleted together."""
    ties = Ties()
    for name, leaf in graph.leaves.items():
        ties[leaf] = [
            ties.fresh(size, 0.0 if is_zeroed(name, axis, layers, state) else np.nan)
            for axis, size in enumerate(leaf.shape)
        ]
    for value in graph.inputs:
        ties.freeze_value(value, "its channels are tied to the model's input")
    updates = graph.state_outputs(state)
    statistics = _statistics(graph, {graph.outputs[position] for position in updates})
    for node in graph.operations():
        empty = any(0 in value.shape for value in node.inputs)
        (_unknown if empty else _RULES.get(node.primitive, _unknown))(ties, node)
        for value in statistics.intersection(node.outputs):
            ties[value] = [Axis(axis.ids, axis.rest * np.nan) for axis in ties[value]]
    for use in (use for layer in layers.values() for use in layer.uses):
        for axis in use.output_axes[1:]:
            ties.freeze(ties[use.node.inputs[use.weight]][axis].ids, "a head keeps its size")

    for position, value in enumerate(graph.outputs):
        if position in updates:
            for new, old in zip(ties[value], ties[graph.leaves[updates[position]]], strict=True):
                ties.tie(new.ids, old.ids)
        else:
            ties.freeze_value(value, "its channels are the model's output")
    return ties.solve()


def _statistics(graph: Graph, new_state: set[Value]) -> set[Value]:
    """Returns the batch statistics that running state is updated with.

    In evaluation the state takes their place, and is not zero for a zeroed channel. Groups must
    hold in both modes, so nothing may be assumed about their values.
    """
    feeding, found = set(new_state), set()
    for node in reversed(list(graph.operations())):
        if not feeding.isdisjoint(node.outputs):
            if node.primitive.startswith("reduce_"):
                found.update(node.outputs)
            else:
                feeding.update(node.inputs)
    return found


def _unknown(ties: Ties, node: Node, what: str | None = None) -> None:
    for value in node.inputs:
        ties.freeze_value(value, f"its channels reach {what or node.primitive}, which has no rule")
    for value in node.outputs:
        ties[value] = [ties.fresh(size) for size in value.shape]


def _pointwise(ties: Ties, node: Node) -> None:
    (result,) = node.outputs
    constants = [np.array(ties.constant(value)) for value in node.inputs]
    ties.uniform[result] = float(pointwise.evaluate(node, constants))
    axes = []
    for axis, size in enumerate(result.shape):
        # Scalars and axes of size one are broadcast.
        full = {v: ties[v][axis] for v in node.inputs if v.shape and v.shape[axis] == size}
        ids = next(iter(full.values())).ids
        for other in full.values():
            ties.tie(ids, other.ids)
        rests = [
            full[v].rest if v in full else np.full(size, ties.constant(v)) for v in node.inputs
        ]
        axes.append(Axis(ids, pointwise.evaluate(node, rests)))
        if node.primitive in pointwise.SINGULAR_AT_ZERO:
            reason = f"a zeroed channel would have no finite gradient at {node.primitive}"
            ties.freeze(ids[rests[-1] == 0], reason)
    ties[result] = axes


def _carry(ties: Ties, node: Node, sources: Sequence[int | None], linear: bool = False) -> None:
    """Gives output axis i the operand's axis `sources[i]`, and freezes those that are left over."""
    before = ties[node.inputs[0]]
    for axis in set(range(len(before))) - set(sources):
        hint = ", as in LayerNorm or softmax" if "axes" in node.params else ""
        ties.freeze(before[axis].ids, f"{node.primitive} works across its channels{hint}")
    carried = [axis.zeros_only() for axis in before] if linear else before
    for result in node.outputs:
        pairs = zip(sources, result.shape, strict=True)
        ties[result] = [ties.fresh(size) if s is None else carried[s] for s, size in pairs]


def _along(touched: Callable[[Node, int], bool], linear: bool = False) -> "Rule":
    """A rule for a primitive that keeps the rank, and leaves some axes alone."""

    def rule(ties: Ties, node: Node) -> None:
        axes = range(len(node.inputs[0].shape))
        _carry(ties, node, [None if touched(node, axis) else axis for axis in axes], linear)

    return rule


def _is_windowed(node: Node, axis: int) -> bool:
    names = ("window_dimensions", "window_strides", "base_dilation", "window_dilation")
    return any(node.params[name][axis] != 1 for name in names) or any(node.params["padding"][axis])


def _is_resized(node: Node, axis: int) -> bool:
    return node.inputs[0].shape[axis] != node.outputs[0].shape[axis]


def _without(parameter: str, linear: bool = False) -> "Rule":
    """A rule for a primitive that removes some axes."""

    def rule(ties: Ties, node: Node) -> None:
        axes = range(len(node.inputs[0].shape))
        _carry(ties, node, [axis for axis in axes if axis not in node.params[parameter]], linear)

    return rule


def _pad(ties: Ties, node: Node) -> None:
    _along(lambda node, axis: any(node.params["padding_config"][axis]))(ties, node)
    fill, (result,) = ties.constant(node.inputs[1]), node.outputs
    ties[result] = [Axis(a.ids, np.where(a.rest == fill, fill, np.nan)) for a in ties[result]]


def _broadcast(ties: Ties, node: Node) -> None:
    operand, result = node.inputs[0], node.outputs[0]
    ties.uniform[result] = constant = ties.constant(operand)
    carried = dict(zip(node.params["broadcast_dimensions"], ties[operand], strict=True))
    ties[result] = [
        carried[i] if i in carried and len(carried[i].ids) == size else ties.fresh(size, constant)
        for i, size in enumerate(result.shape)
    ]


def _concatenate(ties: Ties, node: Node) -> None:
    axes = []
    for axis, parts in enumerate(zip(*(ties[value] for value in node.inputs), strict=True)):
        ids, rests = zip(*parts, strict=True)
        if axis == node.params["dimension"]:
            axes.append(Axis(np.concatenate(ids), np.concatenate(rests)))
        else:
            for other in ids:
                ties.tie(ids[0], other)
            axes.append(Axis(ids[0], _agreed(np.stack(rests, axis=1))))
    ties[node.outputs[0]] = axes


def _agreed(rests: np.ndarray) -> np.ndarray:
    """Each row's value, where the whole row has one."""
    return np.where((rests == rests[:, :1]).all(axis=1), rests[:, 0], np.nan)


def _reshape(ties: Ties, node: Node) -> None:
    if node.params["dimensions"] is not None:
        return _unknown(ties, node)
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
        # On the other side it is the factor that the ids already follow, or else the outermost.
        rows = [np.moveaxis(ids, i, 0).reshape(size, -1) for i, size in enumerate(ids.shape)]
        kept = next((i for i, row in enumerate(rows) if (row == row[:, :1]).all()), 0)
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


def _contract(ties: Ties, first: Axis, second: Axis) -> None:
    ties.tie(first.ids, second.ids)
    ties.freeze(
        first.ids[(first.rest != 0) & (second.rest != 0)],
        "a zeroed channel is not zero at the next layer (as after a sigmoid or an added lookup)",
    )


def _dot(ties: Ties, node: Node) -> None:
    summed, batch = node.params["dimension_numbers"]
    left, right = (ties[value] for value in node.inputs)
    for i, j in zip(*summed, strict=True):
        _contract(ties, left[i], right[j])
    axes = []
    for i, j in zip(*batch, strict=True):
        ties.tie(left[i].ids, right[j].ids)
        zero = (left[i].rest == 0) | (right[j].rest == 0)
        axes.append(Axis(left[i].ids, np.where(zero, 0.0, np.nan)))
    for side, operand in enumerate((left, right)):
        taken = (*summed[side], *batch[side])
        axes += [axis.zeros_only() for i, axis in enumerate(operand) if i not in taken]
    ties[node.outputs[0]] = axes


def _conv(ties: Ties, node: Node) -> None:
    if node.params["feature_group_count"] > 1 or node.params["batch_group_count"] > 1:
        ties.freeze_value(node.inputs[1], "it is a grouped convolution, which has no rule")
        return _unknown(ties, node, "a grouped convolution")
    data_spec, kernel_spec, result_spec = node.params["dimension_numbers"]
    data, kernel = (ties[value] for value in node.inputs)
    _contract(ties, data[data_spec[1]], kernel[kernel_spec[1]])
    for axis in [data[i] for i in data_spec[2:]] + [kernel[i] for i in kernel_spec[2:]]:
        ties.freeze(axis.ids, "its channels become a spatial axis of a convolution")
    axes = [ties.fresh(size) for size in node.outputs[0].shape]
    axes[result_spec[0]] = data[data_spec[0]].zeros_only()
    axes[result_spec[1]] = kernel[kernel_spec[0]].zeros_only()
    ties[node.outputs[0]] = axes


Rule = Callable[[Ties, Node], None]
_RULES: dict[str, Rule] = {
    **dict.fromkeys(pointwise.PRIMITIVES, _pointwise),
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "conv_general_dilated": _conv,
    "dot_general": _dot,
    "pad": _pad,
    "reduce_max": _without("axes"),
    "reduce_min": _without("axes"),
    "reduce_sum": _without("axes", linear=True),
    "reduce_window_max": _along(_is_windowed),
    "reduce_window_min": _along(_is_windowed),
    "reduce_window_sum": _along(_is_windowed, linear=True),
    "reshape": _reshape,
    "rev": _along(lambda node, axis: axis in node.params["dimensions"]),
    "slice": _along(_is_resized),
    "split": _along(lambda node, axis: axis == node.params["axis"]),
    "squeeze": _without("dimensions"),
    "transpose": lambda ties, node: _carry(ties, node, node.params["permutation"]),
}
