"""A model as a list of stages, each of which ends at the input of layers that are to be quantized.

Between stages a batch keeps only the values that later ones read. So all batches can go through
the model side by side, and each operation runs once for each of them. A scan repeats the stages of
its body, which are compiled once.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxcomp.graph.inputs import Inputs, is_array
from jaxcomp.graph.layers.joined import trace_layers
from jaxcomp.graph.layers.matmul import Product
from jaxcomp.graph.layers.weights import Weights, find_weights
from jaxcomp.graph.paths import PyTree
from jaxcomp.graph.trace import Apply, Graph, Loop, Value
from jaxcomp.ptq import sharding
from jaxcomp.ptq.segments import Cutter, Piece, Readers, Scan, Segment


class LayerKey(NamedTuple):
    """A leaf, and which layer of it if it is a stack of layers."""

    leaf: str
    position: tuple[int, ...]


# A number names an activation of one batch. All batches share the other two: a leaf of the
# parameters, by its name, and the `Operand` of a layer, by its key.
Slot = int | str | LayerKey


class Call(NamedTuple):
    """`function(*reads)`, which returns the activations `writes`."""

    function: Callable[..., Any]
    reads: list[Slot]
    writes: list[int]


@dataclasses.dataclass
class Stage:
    """The calls that take a batch to the input of some layers or, in the last stage, to the end.

    Attributes:
      readers: those layers, or None in the last stage.
      keys: their names.
      data: the slots of `readers.data`.
      loads: the activations that it takes from earlier stages.
      keeps: the slots that later stages read.
    """

    calls: list[Call]
    readers: Readers | None = None
    keys: list[LayerKey] = dataclasses.field(default_factory=list)
    data: list[Slot] = dataclasses.field(default_factory=list)
    loads: frozenset[int] = frozenset()
    keeps: frozenset[Slot] = frozenset()

    def run(
        self, weights: Mapping[Slot, Any], loaded: Mapping[int, jax.Array]
    ) -> tuple[dict[int, jax.Array], list[jax.Array]]:
        """Returns the new activations that later stages read, and the layers' `data`."""
        made: dict[Any, jax.Array] = {}
        scope = collections.ChainMap[Any, Any](made, loaded, weights)  # type: ignore[arg-type]
        for function, reads, writes in self.calls:
            results = sharding.in_turn(function(*(scope[slot] for slot in reads)))
            made.update(zip(writes, results, strict=True))
        kept = {slot: array for slot, array in made.items() if slot in self.keeps}
        return kept, [scope[slot] for slot in self.data]


@dataclasses.dataclass(eq=False)
class Traced:
    """A model on inputs of one shape."""

    graph: Graph
    weights: Weights

    @functools.cached_property
    def repeated(self) -> set[str]:
        """The leaves that are read more than once, as in a recurrent network or a tied table."""
        uses = collections.Counter(self.weights.uses())
        return {leaf for (leaf, _), count in uses.items() if count > 1} | self.weights.shared


class Tracer:
    """Traces a model once for each shape of input. What it compiles serves all later calls.

    Args:
      apply: the model.
      state: the leaves that are running state.
      keep_outputs: whether the last stage computes the outputs, for a model that follows.
      tensor_parallel: see `Cutter`.
    """

    def __init__(
        self,
        apply: Apply,
        state: frozenset[str] = frozenset(),
        *,
        keep_outputs: bool = False,
        tensor_parallel: bool = False,
    ) -> None:
        self._apply, self._state = apply, state
        self._keep_outputs, self._tensor_parallel = keep_outputs, tensor_parallel
        self._traces: dict[Hashable, Traced] = {}
        self._stages: dict[Hashable, list[Stage]] = {}

    def trace(self, params: PyTree, inputs: Inputs) -> Traced:
        leaves, structure = jax.tree.flatten((params, inputs.args, inputs.kwargs))
        key = structure, *map(_signature, leaves)
        if key not in self._traces:
            graph = trace_layers(self._apply, params, inputs)
            self._traces[key] = Traced(graph, find_weights(graph, self._state))
        return self._traces[key]

    def stages(self, traced: Traced, chosen: Collection[str], share: bool = True) -> list[Stage]:
        """Returns stages that end before the layers of the leaves `chosen`. See `Cutter`."""
        if (key := (traced, frozenset(chosen), share)) not in self._stages:
            graph = traced.graph
            outputs = graph.outputs if self._keep_outputs else []
            pieces = Cutter(traced.weights, chosen, share, self._tensor_parallel).cut(
                graph, outputs
            )
            self._stages[key] = _Unroller(graph).unroll(pieces, outputs)
        return self._stages[key]


def _signature(leaf: Any) -> Hashable:
    if is_array(leaf):
        return jax.typeof(leaf)
    return (type(leaf), leaf) if isinstance(leaf, Hashable) else id(leaf)


class _Unroller:
    """Writes pieces out as stages, with a slot for each value in each step of each scan."""

    def __init__(self, graph: Graph) -> None:
        self._slots: dict[Value | Product, Slot] = {v: name for name, v in graph.leaves.items()}
        self._slots |= {value: slot for slot, value in enumerate(graph.inputs)}
        self._unused: Iterator[int] = itertools.count(len(graph.inputs))
        self._stages = [Stage([])]

    def unroll(self, pieces: list[Piece], outputs: list[Value]) -> list[Stage]:
        self._add(pieces, {})
        results = [*range(len(outputs))]
        self._stages[-1].calls.append(Call(_same, [*map(self._slot, outputs)], results))
        live = set[Slot](results)
        for stage in reversed(self._stages):
            stage.keeps, needed, calls = frozenset(live), set(stage.data), list[Call]()
            live.difference_update(stage.keys)
            for call in reversed(stage.calls):
                if any(slot in live or slot in needed for slot in call.writes):
                    calls.append(call)
                    live.difference_update(call.writes)
                    needed = needed.difference(call.writes).union(call.reads)
            stage.calls = calls[::-1]
            stage.loads = frozenset(slot for slot in needed if isinstance(slot, int))
            live |= needed
        return self._stages

    def _add(self, pieces: list[Piece], counters: dict[Loop, int]) -> None:
        for piece in pieces:
            if isinstance(piece, Segment):
                reads = [*map(self._slot, piece.reads)]
                writes = self._call(piece.function, reads, len(piece.writes))
                self._slots.update(zip(piece.writes, writes, strict=True))
            elif isinstance(piece, Scan):
                self._add_scan(piece, counters)
            else:
                stage = self._stages[-1]
                stage.readers, stage.data = piece, [*map(self._slot, piece.data)]
                stage.keys = [LayerKey(p.view.leaf, p.index(counters)) for p in piece.products]
                self._slots.update(zip(piece.products, stage.keys, strict=True))
                self._stages.append(Stage([]))

    def _add_scan(self, scan: Scan, counters: dict[Loop, int]) -> None:
        loop, steps = scan.loop, []
        constants, carry, sliced = loop.split([*map(self._slot, loop.node.inputs)])
        direction = -1 if loop.reverse else 1
        for position in range(loop.length)[::direction]:
            take = functools.partial(_take, position)
            slices = [self._call(take, [slot])[0] for slot in sliced]
            self._slots.update(zip(loop.inputs, constants + carry + slices, strict=True))
            self._add(scan.pieces, counters | {loop: position})
            results = [*map(self._slot, loop.outputs)]
            carry = results[: len(carry)]
            steps.append(results[len(carry) :])
        stacks = [self._call(_stack, [*each[::direction]])[0] for each in zip(*steps, strict=True)]
        self._slots.update(zip(loop.node.outputs, carry + stacks, strict=True))

    def _call(self, function: Callable[..., Any], reads: list[Slot], results: int = 1) -> list[int]:
        writes = list(itertools.islice(self._unused, results))
        self._stages[-1].calls.append(Call(function, reads, writes))
        return writes

    def _slot(self, read: Value | Product) -> Slot:
        if isinstance(read, Value) and read.constant is not None:
            return self._call(functools.partial(_same, read.constant), [])[0]
        return self._slots[read]


def _same(*arrays: Any) -> tuple[Any, ...]:
    return arrays


@jax.jit
def _take(position: int, array: jax.Array) -> list[jax.Array]:
    return [array[position]]


def _stack(*arrays: jax.Array) -> list[jax.Array]:
    return [jnp.stack(arrays)]
