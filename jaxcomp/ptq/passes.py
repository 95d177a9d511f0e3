"""Traces a model once for each shape of input, and takes one batch through it from stop to stop."""

import collections
import dataclasses
import weakref
from collections.abc import Collection, Hashable
from typing import Any

import jax

from jaxcomp.graph.inputs import Inputs, is_array
from jaxcomp.graph.layers.weights import Weights, find_weights
from jaxcomp.graph.paths import PyTree
from jaxcomp.graph.trace import Apply, Graph, trace
from jaxcomp.ptq.stages import Program, Reply, Stop
from jaxcomp.ptq.store import Held, Store


@dataclasses.dataclass
class Traced:
    """A model on inputs of one shape."""

    graph: Graph
    weights: Weights
    tensor_parallel: bool
    programs: dict[frozenset[str], Program] = dataclasses.field(default_factory=dict)

    def repeated(self) -> set[str]:
        """The leaves of which some layer runs more than once, as in a recurrent network."""
        uses = collections.Counter(self.weights.uses())
        return {leaf for (leaf, _), count in uses.items() if count > 1}

    def program(self, chosen: Collection[str]) -> Program:
        if (key := frozenset(chosen)) not in self.programs:
            settings = key, self.repeated(), self.tensor_parallel
            self.programs[key] = Program(self.graph, self.weights, *settings)
        return self.programs[key]


class Tracer:
    """What it compiles serves every call with the same shapes. See `Program` for the flag."""

    def __init__(
        self, apply: Apply, state: frozenset[str] = frozenset(), tensor_parallel: bool = False
    ) -> None:
        self._apply, self._state, self._tensor_parallel = apply, state, tensor_parallel
        self._traces: dict[Hashable, Traced] = {}

    def trace(self, params: PyTree, inputs: Inputs) -> Traced:
        given = inputs.args, inputs.kwargs
        inputs = Inputs(*jax.tree.map(lambda x: x.like if isinstance(x, Held) else x, given))
        leaves, structure = jax.tree.flatten((params, inputs.args, inputs.kwargs))
        key = structure, *map(_signature, leaves)
        if key not in self._traces:
            graph = trace(self._apply, params, inputs)
            weights = find_weights(graph, self._state)
            self._traces[key] = Traced(graph, weights, self._tensor_parallel)
        return self._traces[key]


def _signature(leaf: Any) -> Hashable:
    if is_array(leaf):
        return jax.typeof(leaf)
    return (type(leaf), leaf) if isinstance(leaf, Hashable) else id(leaf)


class Pass:
    """One batch in one model, waiting at `stop`, or `finished` with `output`.

    Given a `store`, all that it computes is `Held`, and goes there when it rests.
    """

    def __init__(
        self,
        tracer: Tracer,
        chosen: Collection[str],
        params: PyTree,
        inputs: Inputs,
        store: Store | None = None,
    ) -> None:
        traced, leaves = tracer.trace(params, inputs), jax.tree.leaves((inputs.args, inputs.kwargs))
        arrays = [leaf for leaf in leaves if is_array(leaf) or isinstance(leaf, Held)]
        held = self._held = weakref.WeakSet(leaf for leaf in leaves if isinstance(leaf, Held))

        def hold(array: jax.Array) -> Any:  # It must not refer to `self`, which would be a cycle.
            # Work that is only queued would hold the old values of all batches at once.
            jax.block_until_ready(array)
            if store is None:
                return array
            held.add(result := Held(array, array=array))
            return result

        self._running = traced.program(chosen).run([*jax.tree.leaves(params), *arrays], {}, hold)
        self._structure, self._store = jax.tree.structure(traced.graph.output_shapes), store
        self.stop: Stop | None = None
        self.finished = False
        self.output: Any = None

    def resume(self, reply: Reply | None) -> None:
        if self.finished:
            return
        self.stop = None
        try:
            self.stop = self._running.send(reply)  # type: ignore[arg-type]
        except StopIteration as end:
            self.finished, self.output = True, jax.tree.unflatten(self._structure, end.value)

    def rest(self) -> None:
        if self._store is None:
            jax.block_until_ready(self.stop and self.stop.data)
            return
        for each in self._held:
            each.rest(self._store)
