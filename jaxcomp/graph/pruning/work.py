"""Counts the MACs of each layer, now and at its full size."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from jaxcomp.graph.compressed import Analysis
from jaxcomp.graph.layers import matmul
from jaxcomp.graph.layers.weights import find_weights
from jaxcomp.graph.trace import Value


class Work(NamedTuple):
    """What one layer computes, now and at its full size."""

    name: str
    kind: str
    width: int
    full_width: int
    macs: int
    full_macs: int
    weight: Value
    data: Value

    @property
    def float_bops(self) -> int:
        return self.full_macs * 64 * self.weight.dtype.itemsize * self.data.dtype.itemsize


def of_layers(analysis: Analysis) -> Iterator[Work]:
    """The layers that pruning can follow."""
    for name, layer in analysis.layers.items():
        axes, first = [(use.repeats, use.mac_axes) for use in layer.uses], layer.uses[0]
        weight, data = first.node.inputs[first.weight], first.node.inputs[1 - first.weight]
        yield Work(
            name,
            layer.kind,
            math.prod(len(analysis.remaining(weight, axis)) for axis in first.output_axes),
            math.prod(weight.shape[axis] for axis in first.output_axes),
            sum(n * math.prod(len(analysis.remaining(*axis)) for axis in use) for n, use in axes),
            sum(n * math.prod(value.shape[axis] for value, axis in use) for n, use in axes),
            weight,
            data,
        )


def of_others(analysis: Analysis, state: frozenset[str]) -> Iterator[Work]:
    """The others that `quantize` can reach, such as ragged experts. None is ever narrowed."""
    weights = find_weights(analysis.graph, state)
    for name, first in weights.by_leaf().items():
        if name not in analysis.layers:
            macs = sum(
                math.prod([*use.node.outputs[0].shape, use.shape[2], *(x.length for x in loops)])
                for use, loops in weights.enclosing.items()
                if use.view.leaf == name
            )
            kind, width = (
                "conv" if first.node.primitive == matmul.CONV else "dense",
                first.shape[1],
            )
            yield Work(name, kind, width, width, macs, macs, first.weight, first.data[0])
