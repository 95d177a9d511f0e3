"""Runs a graph again, with channels deleted and with the inputs of layers changed."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.graph import compat, pointwise
from jaxcomp.graph.pruning import narrow
from jaxcomp.graph.pruning.narrow import Kept
from jaxcomp.graph.trace import Graph, Loop, Node, Value, walk

# A hook runs in a node's place, given a function that would run the node, and its operands.
Run = Callable[..., list[Any]]
NodeHook = Callable[[Run, list[Any]], list[Any]]
Hooks = Mapping[Node, NodeHook]


def evaluate(graph: Graph, arguments: Sequence[Any], kept: Kept, hooks: Hooks) -> Any:
    """Returns the model's output, given its parameter leaves followed by its input arrays."""
    inputs = [*graph.leaves.values(), *graph.inputs]
    outputs = _Evaluator(kept, hooks).run(graph.nodes, inputs, graph.outputs, *arguments)
    return jax.tree.unflatten(jax.tree.structure(graph.output_shapes), outputs)


def watch(
    graph: Graph, arguments: Sequence[Any], kept: Kept, operands: Mapping[Node, int]
) -> dict[Node, jax.Array]:
    """Returns one operand of each of some nodes, with a leading axis for each scan around it."""
    evaluator = _Evaluator(kept, {}, operands)
    evaluator.run(graph.nodes, [*graph.leaves.values(), *graph.inputs], [], *arguments)
    return evaluator.seen


def run_nodes(
    nodes: list[Node], inputs: list[Value], outputs: list[Value], arguments: list[Any], hooks: Hooks
) -> list[Any]:
    """Returns the outputs of a part of a graph, given arrays for its inputs."""
    return _Evaluator({}, hooks).run(nodes, inputs, outputs, *arguments)


def take(array: Any, kept: Mapping[int, np.ndarray]) -> Any:
    """Keeps the given indices of each axis, unless the array is already that narrow."""
    for axis, indices in kept.items():
        if array.shape[axis] != len(indices):
            array = jnp.take(array, indices, axis, mode="clip")
    return array


class _Evaluator:
    def __init__(self, kept: Kept, hooks: Hooks, watched: Mapping[Node, int] | None = None) -> None:
        self._kept, self._hooks, self._watched = kept, hooks, watched or {}
        self.seen: dict[Node, jax.Array] = {}

    def run(
        self, nodes: list[Node], inputs: list[Value], outputs: list[Value], *arguments: Any
    ) -> list[Any]:
        arrays: dict[Value, Any] = {}

        def write(values: list[Value], results: Sequence[Any]) -> None:
            for value, result in zip(values, results, strict=True):
                arrays[value] = take(result, self._kept.get(value, {}))

        def read(value: Value) -> Any:
            if value not in arrays:
                write([value], [value.constant])
            return arrays[value]

        write(inputs, arguments)
        for node in nodes:
            write(node.outputs, self._node(node, [read(value) for value in node.inputs]))
        return [read(value) for value in outputs]

    def _node(self, node: Node, operands: list[Any]) -> Sequence[Any]:
        if node.eqn is None:
            return operands
        if node in self._watched:
            self.seen[node] = operands[self._watched[node]]
        if node.body is not None and self._is_changed(node):
            return self._call(node, operands)
        run: Any = functools.partial(compat.bind, node.eqn, **narrow.parameters(node, self._kept))
        if node.primitive == "scan" and (node in self._hooks or self._is_changed(node)):
            run = functools.partial(self._scan, node.loop)
        return self._hooks[node](run, operands) if node in self._hooks else run(operands)

    def _is_changed(self, call: Node) -> bool:
        nodes = [call, *call.operations(), *(node for node, _ in walk([call]))]
        return any(
            node in self._hooks
            or node in self._watched
            or any(value in self._kept for value in node.inputs + node.outputs)
            for node in nodes
        )

    def _scan(
        self, loop: Loop, operands: list[Any], hooks_at: Callable[[jax.Array], Hooks] = lambda _: {}
    ) -> list[Any]:
        """Runs a scan. `hooks_at` adds hooks that depend on the step's number."""
        constants, carry, sliced = loop.split(operands)

        watched = [node for node, _ in walk(loop.nodes) if node in self._watched]

        def step(carry: list[Any], now: tuple[jax.Array, list[Any]]) -> tuple[list[Any], Any]:
            inner = _Evaluator(self._kept, {**self._hooks, **hooks_at(now[0])}, self._watched)
            results = inner.run(loop.nodes, loop.inputs, loop.outputs, *constants, *carry, *now[1])
            return results[: len(carry)], (results[len(carry) :], [inner.seen[n] for n in watched])

        steps = jnp.arange(loop.node.eqn.params["length"]), sliced  # type: ignore[union-attr]
        unroll = loop.node.params["unroll"]
        carry, (stacked, seen) = jax.lax.scan(
            step, carry, steps, reverse=loop.reverse, unroll=unroll
        )
        self.seen.update(zip(watched, seen, strict=True))
        return [*carry, *stacked]

    def _call(self, node: Node, operands: list[Any]) -> Sequence[Any]:
        body = functools.partial(self.run, node.body or [], node.inputs, node.outputs)
        if node.primitive in compat.REMAT and not self._watched:
            options = {name: node.params[name] for name in ("prevent_cse", "policy")}
            return jax.checkpoint(body, **options)(*operands)
        if node.primitive == "custom_vjp_call":
            return self._at_full_width(node, *operands)
        if node.primitive == "custom_jvp_call":
            # Only derivatives pay for the padding.
            padded = functools.partial(self._at_full_width, node)
            function = jax.custom_jvp(lambda *operands: body(*operands))
            function.defjvp(lambda primals, tangents: jax.jvp(padded, primals, tangents))
            return function(*operands)
        results = body(*_constrain(operands, node.params.get("in_shardings")))
        return _constrain(results, node.params.get("out_shardings"))

    def _at_full_width(self, node: Node, *operands: Any) -> list[Any]:
        """Pads with zeros, calls and slices, because a custom derivative rule fixes its shapes."""
        assert node.eqn is not None
        # Order means nothing to a pointwise function, and padding at the end needs no scatter.
        in_order = not all(
            inner.primitive in pointwise.PRIMITIVES | {"broadcast_in_dim"}
            and all(value.constant is None or not value.shape for value in inner.inputs)
            for inner in node.operations()
        )

        def widen(array: jax.Array, value: Value) -> jax.Array:
            for axis, indices in self._kept.get(value, {}).items():
                padding = [(0, 0)] * array.ndim
                padding[axis] = (0, value.shape[axis] - len(indices))
                array = jnp.pad(array, padding)
                if in_order:
                    source = np.full(value.shape[axis], len(indices))
                    source[indices] = np.arange(len(indices))
                    array = jnp.take(array, source, axis, mode="clip")
            return array

        results = compat.bind(node.eqn, list(map(widen, operands, node.inputs)))
        pairs = zip(results, node.outputs, strict=True)
        if in_order:
            return [take(result, self._kept.get(value, {})) for result, value in pairs]
        for place, value in enumerate(node.outputs):
            for axis, indices in self._kept.get(value, {}).items():
                results[place] = jax.lax.slice_in_dim(results[place], 0, len(indices), axis=axis)
        return results


def _constrain(arrays: Sequence[Any], shardings: Sequence[Any] | None) -> list[Any]:
    """Reapplies the shardings of a jit that is being inlined."""
    return [
        jax.lax.with_sharding_constraint(array, sharding)
        if isinstance(sharding, jax.NamedSharding)
        else array
        for array, sharding in zip(arrays, shardings or [None] * len(arrays), strict=True)
    ]
