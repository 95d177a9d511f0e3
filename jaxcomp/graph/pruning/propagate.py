"""Follows channels through a graph, with one rule per primitive.

A channel can be deleted if zeroing the parameters that produce it makes it exactly zero wherever it
is summed away. A primitive without a rule freezes every channel that reaches it.
"""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from jaxcomp.graph.layers.find import Layer
from jaxcomp.graph.pruning import math_rules, shape_rules
from jaxcomp.graph.pruning.union_find import Axis, Components, Ties
from jaxcomp.graph.trace import Graph, Node, Value, walk

_RULES = shape_rules.RULES | math_rules.RULES


def is_zeroed(name: str, axis: int, layers: Mapping[str, Layer], state: Collection[str]) -> bool:
    """Whether pruning zeroes a leaf's slices along an axis. State and input slices are just cut."""
    layer = layers.get(name)
    only_read = layer and not layer.looked_up and axis in layer.summed_axes - layer.output_axes
    return name not in state and not (layer and only_read and not layer.uses[0].node.is_piece)


def follow(graph: Graph, layers: Mapping[str, Layer], state: frozenset[str]) -> Components:
    """Returns the components of indices that can only be deleted together."""
    ties, nodes = Ties(), [node for node, _ in walk(graph.nodes)]
    ties.indexed = shape_rules.indexed_axes(nodes)
    for name, leaf in graph.leaves.items():
        ties[leaf] = [
            ties.fresh(size, 0.0 if is_zeroed(name, axis, layers, state) else np.nan, placed=False)
            for axis, size in enumerate(leaf.shape)
        ]
    ties.state = [
        axis.ids for name in state & graph.leaves.keys() for axis in ties[graph.leaves[name]]
    ]
    for value in graph.inputs:
        ties.freeze_value(value, "its channels are tied to the model's input")
    updates = graph.state_outputs(state)
    ties.new_state = {graph.outputs[position] for position in updates}
    statistics = _statistics(nodes, ties.new_state)
    for node in nodes:
        empty = any(0 in value.shape for value in node.inputs)
        (shape_rules.unknown if empty else _RULES.get(node.primitive, shape_rules.unknown))(
            ties, node
        )
        for value in statistics.intersection(node.outputs):
            ties[value] = [Axis(axis.ids, axis.rest * np.nan) for axis in ties[value]]

    for position, value in enumerate(graph.outputs):
        if position in updates:
            for new, old in zip(ties[value], ties[graph.leaves[updates[position]]], strict=True):
                ties.tie(new.ids, old.ids)
        else:
            ties.freeze_value(value, "its channels are the model's output")
    components = ties.solve()
    _keep_head_sizes(components, layers)
    return components


def _keep_head_sizes(components: Components, layers: Mapping[str, Layer]) -> None:
    """Of a layer's output axes, as in [3, heads, size], only the first that can shrink does."""
    free = components.reasons == ""
    for use in (use for layer in layers.values() for use in layer.uses):
        axes = (components.labels[use.weight][axis] for axis in use.channel_axes)
        for labels in [labels[free[labels]] for labels in axes if free[labels].any()][1:]:
            components.reasons[labels] = "a head keeps its size"


def _statistics(nodes: Sequence[Node], new_state: set[Value]) -> set[Value]:
    """Returns the batch statistics that running state is updated with.

    In evaluation the state takes their place, and is not zero for a zeroed channel. Groups must
    hold in both modes, so nothing may be assumed about their values.
    """
    feeding, found = set(new_state), set()
    for node in reversed(nodes):
        if not feeding.isdisjoint(node.outputs):
            if node.primitive.startswith("reduce_"):
                found.update(node.outputs)
            else:
                feeding.update(node.inputs)
    return found
