"""How channels pass through the primitives that compute."""

import numpy as np

from jaxcomp.graph import pointwise
from jaxcomp.graph.pruning import shape_rules
from jaxcomp.graph.pruning.union_find import Axis, Ties
from jaxcomp.graph.trace import Node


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


def _is_windowed(node: Node, axis: int) -> bool:
    names = ("window_dimensions", "window_strides", "base_dilation", "window_dilation")
    return any(node.params[name][axis] != 1 for name in names) or any(node.params["padding"][axis])


def _window_sum(ties: Ties, node: Node) -> None:
    shape_rules.along(_is_windowed)(ties, node)
    ties[node.outputs[0]] = [axis.zeros_only() for axis in ties[node.outputs[0]]]


def _sum(ties: Ties, node: Node) -> None:
    """Deleting zeros changes no sum. A mean goes on dividing by the original count."""
    left = []
    for number, axis in enumerate(ties[node.inputs[0]]):
        if number in node.params["axes"]:
            reason = "a zeroed channel is not zero in a sum across channels (as in a variance)"
            ties.freeze(axis.ids[axis.rest != 0], reason)
            ties.summed.append(axis.ids)
        else:
            left.append(axis.zeros_only())
    ties[node.outputs[0]] = left


def _contract(ties: Ties, first: Axis, second: Axis) -> None:
    ties.tie(first.ids, second.ids)
    ties.freeze(
        first.ids[(first.rest != 0) & (second.rest != 0)],
        "a zeroed channel is not zero at the next layer (as after a sigmoid or a bare norm)",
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
    if node.params["batch_group_count"] > 1:
        return shape_rules.unknown(ties, node, "a convolution with batch groups")
    data_spec, kernel_spec, result_spec = node.params["dimension_numbers"]
    data, kernel = (ties[value] for value in node.inputs)
    read, written, within = data[data_spec[1]], kernel[kernel_spec[0]], kernel[kernel_spec[1]]
    groups = node.params["feature_group_count"]
    inputs, outputs = (axis.ids.reshape(groups, -1) for axis in (read, written))
    if groups > len(within.ids):
        # Many small groups, as in a depthwise conv: one goes whole, inputs and outputs together.
        ties.tie(inputs, outputs[:, :1])
        ties.tie(outputs, outputs[:, :1])
        ties.freeze(within.ids, "a grouped convolution keeps the size of its groups")
        silent = np.repeat((read.rest.reshape(groups, -1) == 0).all(1), outputs.shape[1])
        written = Axis(written.ids, np.where(silent, 0.0, written.rest))
    else:
        # Few large ones, or just one: each loses the same places.
        _contract(ties, read, Axis(*(np.tile(part, groups) for part in within)))
        ties.tie(outputs[1:], outputs[:1])
    for axis in [data[i] for i in data_spec[2:]] + [kernel[i] for i in kernel_spec[2:]]:
        ties.freeze(axis.ids, "its channels become a spatial axis of a convolution")
    axes = [ties.fresh(size) for size in node.outputs[0].shape]
    axes[result_spec[0]] = data[data_spec[0]].zeros_only()
    axes[result_spec[1]] = written.zeros_only()
    ties[node.outputs[0]] = axes


RULES: dict[str, shape_rules.Rule] = {
    **dict.fromkeys(pointwise.PRIMITIVES, _pointwise),
    "conv_general_dilated": _conv,
    "dot_general": _dot,
    "reduce_max": shape_rules.without("axes"),
    "reduce_min": shape_rules.without("axes"),
    "reduce_sum": _sum,
    "reduce_window_max": shape_rules.along(_is_windowed),
    "reduce_window_min": shape_rules.along(_is_windowed),
    "reduce_window_sum": _window_sum,
}
