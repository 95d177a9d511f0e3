"""Runs a graph again, with channels deleted and with the inputs of layers changed."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.graph import compat, pointwise
from jaxcomp.graph.trace import Graph, Node, Value

# For each narrowed value, the indices that it keeps on each narrowed axis.
Kept = Mapping[Value, Mapping[int, np.ndarray]]
# A hook runs in a node's place, given a function that would run the node, and its operands.
NodeHook = Callable[[Callable[[list[Any]], list[Any]], list[Any]], list[Any]]
Hooks = Mapping[Node, NodeHook]


def on_operand(
    position: int, change: Callable[[jax.Array], jax.Array], then: NodeHook | None = None
) -> NodeHook:
    """Returns a hook that passes one operand through a function, before any other hook."""

    def hook(run: Callable[[list[Any]], list[Any]], operands: list[Any]) -> list[Any]:
        changed = [change(each) if i == position else each for i, each in enumerate(operands)]
        return then(run, changed) if then else run(changed)

    return hook


def evaluate(graph: Graph, arguments: Sequence[Any], kept: Kept, hooks: Hooks, remat: bool) -> Any:
    """Returns the model's output, given its parameter leaves followed by its input arrays.

    Without `remat`, checkpointed blocks are inlined, so that hooks may keep what they see.
    """
    inputs = [*graph.leaves.values(), *graph.inputs]
    outputs = _Evaluator(kept, hooks, remat).run(graph.nodes, inputs, graph.outputs, *arguments)
    return jax.tree.unflatten(jax.tree.structure(graph.output_shapes), outputs)


def run_nodes(
    nodes: list[Node], inputs: list[Value], outputs: list[Value], arguments: list[Any], hooks: Hooks
) -> list[Any]:
    """Returns the outputs of a part of a graph, given arrays for its inputs."""
    return _Evaluator({}, hooks, remat=True).run(nodes, inputs, outputs, *arguments)


def take(array: Any, kept: Mapping[int, np.ndarray]) -> Any:
    """Keeps the given indices of each axis, unless the array is already that narrow."""
    for axis, indices in kept.items():
        if array.shape[axis] != len(indices):
            array = jnp.take(array, indices, axis, mode="clip")
    return array


class _Evaluator:
    def __init__(self, kept: Kept, hooks: Hooks, remat: bool) -> None:
        self._kept, self._hooks, self._remat = kept, hooks, remat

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

    def _shape(self, value: Value) -> tuple[int, ...]:
        kept = self._kept.get(value, {})
        return tuple(len(kept[i]) if i in kept else size for i, size in enumerate(value.shape))

    def _node(self, node: Node, operands: list[Any]) -> Sequence[Any]:
        if node.eqn is None:
            return operands
        if node.body is not None and self._is_changed(node):
            return self._call(node, operands)
        run: Any = functools.partial(compat.bind, node.eqn, **self._resized(node))
        return self._hooks[node](run, operands) if node in self._hooks else run(operands)

    def _is_changed(self, call: Node) -> bool:
        return any(
            node in self._hooks or any(value in self._kept for value in node.inputs + node.outputs)
            for node in (call, *call.operations())
        )

    def _resized(self, node: Node) -> dict[str, Any]:
        """Returns the parameters that spell out a shape which has changed."""
        if not node.outputs or node.outputs[0] not in self._kept:
            return {}
        result = node.outputs[0]
        if node.primitive == "broadcast_in_dim":
            return {"shape": self._shape(result)}
        if node.primitive == "reshape" and node.inputs[0] in self._kept:
            return {"new_sizes": self._shape(result)}
        if node.primitive == "slice":
            limits = zip(node.params["limit_indices"], self._shape(node.inputs[0]), strict=True)
            return {"limit_indices": tuple(min(pair) for pair in limits)}
        return {}

    def _call(self, node: Node, operands: list[Any]) -> Sequence[Any]:
        body = functools.partial(self.run, node.body or [], node.inputs, node.outputs)
        if node.primitive in compat.REMAT and self._remat:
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
        return [result[tuple(map(slice, self._shape(value)))] for result, value in pairs]


def _constrain(arrays: Sequence[Any], shardings: Sequence[Any] | None) -> list[Any]:
    """Reapplies the shardings of a jit that is being inlined."""
    return [
        jax.lax.with_sharding_constraint(array, sharding)
        if isinstance(sharding, jax.NamedSharding)
        else array
        for array, sharding in zip(arrays, shardings or [None] * len(arrays), strict=True)
    ]
