"""Makes a model work out, as it runs, which of the tokens that each layer reads are real."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from jaxcomp.graph import compat, trace
from jaxcomp.graph.inputs import Inputs
from jaxcomp.graph.layers import matmul
from jaxcomp.graph.layers.joined import trace_layers
from jaxcomp.graph.layers.matmul import Product
from jaxcomp.graph.layers.weights import find_weights
from jaxcomp.graph.paths import PyTree
from jaxcomp.graph.trace import Apply, Loop, Node, Value
from jaxcomp.ptq import positions
from jaxcomp.ptq.positions import Mask

_MARK = "jaxcomp.real_tokens"


def marked(apply: Apply, state: frozenset[str], chosen: Collection[str]) -> Callable[..., None]:
    """Returns `function(params, args, kwargs, masks)`, which runs as far as the last chosen layer.

    `masks` has an entry for each array of the inputs: None, or booleans that broadcast to it. In
    the function's graph, `marks` finds the real tokens of each layer.
    """

    def function(params: PyTree, args: Any, kwargs: Any, masks: list[Mask]) -> None:
        inputs = Inputs(args, kwargs)
        graph = trace_layers(apply, params, inputs)
        found = find_weights(graph, state).products
        marker = _Marker({node: each for node, each in found.items() if each.view.leaf in chosen})
        nodes = [*graph.operations()]
        while nodes and not any(node in marker.layers for node, _ in trace.walk(nodes[-1:])):
            nodes.pop()
        arrays = [*jax.tree.leaves(params), *inputs.arrays()]
        real = [*[None] * len(graph.leaves), *map(positions.filled, masks, graph.inputs)]
        marker.run(nodes, [*graph.leaves.values(), *graph.inputs], [], arrays, real)

    return function


def marks(nodes: Sequence[Node]) -> Iterator[tuple[Node, Value]]:
    """Yields each product that is marked, and the value that says which of its tokens are real."""
    mark = None
    for node in nodes:
        if node.primitive == "name" and node.params["name"] == _MARK:
            mark = node.outputs[0]
        elif mark is not None and node.primitive in matmul.PRIMITIVES:
            yield node, mark
            mark = None


class _Marker:
    """Runs nodes on arrays and on their masks, side by side."""

    def __init__(self, layers: dict[Node, Product]) -> None:
        self.layers = layers

    def run(
        self,
        nodes: list[Node],
        inputs: list[Value],
        outputs: list[Value],
        arrays: Sequence[Any],
        masks: Sequence[Mask],
    ) -> tuple[list[Any], list[Mask]]:
        scope, real = (dict(zip(inputs, each, strict=True)) for each in (arrays, masks))

        def read(values: list[Value]) -> tuple[list[Any], list[Mask]]:
            return [scope.get(v, v.constant) for v in values], [real.get(v) for v in values]

        for node in trace.operations(nodes):
            results, found = self._node(node, *read(node.inputs))
            scope.update(zip(node.outputs, results, strict=True))
            real.update(zip(node.outputs, found, strict=True))
        return read(outputs)

    def _node(self, node: Node, operands: list[Any], masks: list[Mask]) -> tuple[Any, Any]:
        if node.eqn is None:
            return operands, masks
        if node.primitive == "scan" and any(mask is not None for mask in masks):
            return self._scan(node.loop, operands, masks)
        if (layer := self.layers.get(node)) and (mask := masks[1 - layer.position]) is not None:
            checkpoint_name(positions.of_tokens(layer, mask), _MARK)
        results = compat.bind(node.eqn, operands)
        return results, positions.follow(node, masks, operands, results)

    def _scan(self, loop: Loop, operands: list[Any], masks: list[Mask]) -> tuple[Any, Any]:
        """Over layers, masks are carried as arrays are.

        Over positions, the carry is real in each step whose input is, and ends real if it ever was.
        """
        constants, start, sliced = loop.split(operands)
        fixed, first, by_step = loop.split(masks)
        values, size = loop.split(loop.inputs)[1], len(start)
        over_positions = any(mask is not None for mask in by_step)
        # Counters and keys stay without a mask.
        first = [
            positions.filled(np.True_, value)
            if mask is None and jnp.issubdtype(value.dtype, jnp.inexact)
            else mask
            for mask, value in zip(first, values, strict=True)
        ]

        def in_step(mask: Mask, value: Value, now: list[Mask]) -> Mask:
            lined_up = [positions.aligned(m, value.shape)[0] for m in now if m is not None]
            return None if mask is None else positions.both([mask, *lined_up], value)

        def after(old: Mask, new: Mask, value: Value) -> Mask:
            if old is None or new is None:
                return None if old is None else positions.filled(np.True_, value)
            return old | new if over_positions else new

        def step(both: Any, now: Any) -> tuple[Any, Any]:
            (carry, carried), (parts, real) = both, now
            inside = carried
            if over_positions:
                inside = [in_step(*each, real) for each in zip(first, values, strict=True)]
            arguments = [*constants, *carry, *parts], [*fixed, *inside, *real]
            results, found = self.run(loop.nodes, loop.inputs, loop.outputs, *arguments)
            carried = [*map(after, carried, found[:size], values)]
            return (results[:size], carried), (results[size:], found[size:])

        before = jax.tree.map(jnp.zeros_like, first) if over_positions else first
        (carry, carried), (stacked, real) = jax.lax.scan(
            step, (start, before), (sliced, by_step), loop.length, loop.reverse
        )
        return [*carry, *stacked], [*carried, *real]
