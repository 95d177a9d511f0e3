"""Takes batches through a model side by side, and quantizes each layer as they reach it."""

import collections
import dataclasses
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.graph import paths
from jaxcomp.graph.inputs import Inputs, is_array
from jaxcomp.graph.paths import PyTree
from jaxcomp.graph.products import Product
from jaxcomp.graph.trace import Apply, Graph, trace
from jaxcomp.graph.weights import Weights, find_weights
from jaxcomp.numerics.quantized_array import QuantizedArray
from jaxcomp.ptq import layers, statistics
from jaxcomp.ptq.layers import Layer, LayerReport
from jaxcomp.ptq.program import Key, Program, Reply, Stop
from jaxcomp.ptq.recipe import Recipe
from jaxcomp.ptq.statistics import Statistics


class Batch(NamedTuple):
    """One batch, on its way into a model or out of it.

    Attributes:
      quantized: its inputs, or outputs, in the model as quantized so far.
      exact: the same in the float model, or None if that need not be run.
      held_out: whether it only rides along, and adds to no statistics.
    """

    quantized: Any
    exact: Any = None
    held_out: bool = False


class Result(NamedTuple):
    packed: dict[str, QuantizedArray]
    reports: list[LayerReport]
    outputs: list[Batch]


@dataclasses.dataclass
class Traced:
    """A model on inputs of one shape."""

    graph: Graph
    weights: Weights
    programs: dict[frozenset[str], Program] = dataclasses.field(default_factory=dict)

    def repeated(self) -> set[str]:
        """The leaves of which some layer runs more than once, as in a recurrent network."""
        uses = collections.Counter(self.weights.uses())
        return {leaf for (leaf, _), count in uses.items() if count > 1}

    def program(self, chosen: Collection[str]) -> Program:
        if (key := frozenset(chosen)) not in self.programs:
            self.programs[key] = Program(self.graph, self.weights, key, self.repeated())
        return self.programs[key]


class _Pass:
    """One batch in one model, waiting at `stop`, or finished with `output`."""

    def __init__(
        self, traced: Traced, chosen: Collection[str], params: PyTree, inputs: Inputs
    ) -> None:
        arguments = [*jax.tree.leaves(params), *inputs.arrays()]
        self._running = traced.program(chosen).run(arguments, {})
        self._structure = jax.tree.structure(traced.graph.output_shapes)
        self.stop: Stop | None = None
        self.output: Any = None

    def resume(self, reply: Any) -> None:
        self.stop = None
        try:
            self.stop = self._running.send(reply)
        except StopIteration as end:
            self.output = jax.tree.unflatten(self._structure, end.value)


class Engine:
    """Quantizes one function. What it compiles serves every call with the same shapes."""

    def __init__(self, apply: Apply, state: frozenset[str] = frozenset()) -> None:
        self._apply, self._state = apply, state
        self._traces: dict[Hashable, Traced] = {}

    def trace(self, params: PyTree, inputs: Inputs) -> Traced:
        leaves, structure = jax.tree.flatten((params, inputs.args, inputs.kwargs))
        key = structure, *map(_signature, leaves)
        if key not in self._traces:
            graph = trace(self._apply, params, inputs)
            self._traces[key] = Traced(graph, find_weights(graph, self._state))
        return self._traces[key]

    def run(
        self,
        recipe: Recipe,
        params: PyTree,
        batches: list[Batch],
        chosen: Collection[str],
        unsmoothed: Collection[str] = (),
        rename: Callable[[str], str] = str,
    ) -> Result:
        """Quantizes some leaves.

        Args:
          recipe: the settings, with the group size chosen.
          params: the float parameters.
          batches: of `Inputs`. The list is emptied, so that each can be freed once it is read.
          chosen: the leaves, which `trace` must have found.
          unsmoothed: those of them whose input is not to be smoothed.
          rename: gives the name of a leaf in reports and errors.
        """
        leaves = paths.flatten(params)
        traced = self.trace(params, batches[0].quantized)
        repeated = traced.repeated() & set(chosen)
        early = self._survey(params, batches, repeated) if recipe.needs_data and repeated else {}

        def start(inputs: Inputs) -> _Pass:
            return _Pass(self.trace(params, inputs), chosen, params, inputs)

        passes = [
            Batch(start(b.quantized), b.exact and start(b.exact), b.held_out) for b in batches
        ]
        batches.clear()
        done: dict[Key, Layer] = {}
        replies: dict[Key, Any] = {}  # Kept only for layers that run again.
        quantized = exact = None
        while stop := _advance(passes, quantized, exact):
            stacks = _stacks(stop, leaves)
            exact = [
                (_operand(p, m), None) for p, m in zip(stop.products, stacks.values(), strict=True)
            ]
            if (key := stop.keys[0]) in replies:
                quantized = [(_operand(stop.products[0], replies[key]), done[key].rounding)]
                continue
            seen = early.get(key) if key[0] in repeated else _observe(recipe, passes)
            own = dataclasses.replace(recipe, smooth=0.0) if key[0] in unsmoothed else recipe
            named = {(rename(name), index): stack for (name, index), stack in stacks.items()}
            solved = layers.quantize_readers(own, named, seen, stop.products[0].is_plain)
            quantized = []
            for key, product, (layer, dense) in zip(stop.keys, stop.products, solved, strict=True):
                done[key] = layer
                quantized.append((_operand(product, dense), layer.rounding))
                if key[0] in repeated:
                    replies[key] = dense
            del stop, seen

        packed = {}
        for name, product in traced.weights.by_leaf().items():
            if name in chosen:
                parts = list(_all_layers(recipe, product, leaves[name], done))
                packed[name] = layers.assemble(recipe, product, leaves[name], parts)
        reports = [report for layer in done.values() for report in layer.reports]
        outputs = [
            Batch(p.quantized.output, p.exact and p.exact.output, p.held_out) for p in passes
        ]
        return Result(packed, reports, outputs)

    def _survey(
        self, params: PyTree, batches: Sequence[Batch], repeated: set[str]
    ) -> dict[Key, Statistics]:
        """Gathers, in the float model, the statistics of layers that run several times."""
        leaves, totals = paths.flatten(params), dict[Key, Statistics]()
        for inputs in (batch.quantized for batch in batches if not batch.held_out):
            current = _Pass(self.trace(params, inputs), repeated, params, inputs)
            current.resume(None)
            while stop := current.stop:
                (key,), (product,) = stop.keys, stop.products
                total = totals.get(key) or statistics.empty(product.shape, False)
                totals[key] = stop.add(total, stop.data, None)
                current.resume([(_operand(product, _stacks(stop, leaves)[key]), None)])
        return totals


def _signature(leaf: Any) -> Hashable:
    if is_array(leaf):
        return jax.typeof(leaf)
    return (type(leaf), leaf) if isinstance(leaf, Hashable) else id(leaf)


def _advance(passes: list[Batch], quantized: Reply | None, exact: Reply | None) -> Stop | None:
    """Takes every batch to its next stop, and returns the first one's."""
    for batch in passes:
        for current, reply in ((batch.quantized, quantized), (batch.exact, exact)):
            if current is not None:
                current.resume(reply)
                # Work that is only queued would hold the old values of all batches at once.
                jax.block_until_ready(current.stop.data if current.stop else current.output)
    stops = [batch.quantized.stop for batch in passes]
    if len({stop and tuple(stop.keys) for stop in stops}) > 1:
        raise ValueError("The batches run different layers. Give them all the same shape.")
    return stops[0]


def _observe(recipe: Recipe, passes: list[Batch]) -> Statistics | None:
    total = None
    for quantized, exact, held_out in passes:
        if recipe.needs_data and not held_out:
            stop: Stop = quantized.stop
            total = total or statistics.empty(stop.products[0].shape, recipe.correction > 0)
            total = stop.add(total, stop.data, exact.stop.data if recipe.correction else None)
    return total


def _stacks(stop: Stop, leaves: Mapping[str, jax.Array]) -> dict[Key, list[jax.Array]]:
    return {
        (name, index): layers.matrices_of(product.rows, product.shape, leaves[name], index)
        for (name, index), product in zip(stop.keys, stop.products, strict=True)
    }


def _operand(product: Product, matrices: list[jax.Array]) -> jax.Array:
    return product.operand(jnp.stack(matrices) if len(matrices) > 1 else matrices[0])


def _all_layers(
    recipe: Recipe, product: Product, leaf: jax.Array, done: dict[Key, Layer]
) -> Iterator[Layer]:
    """Yields every layer of a leaf. One that never ran is rounded now, and added to `done`."""
    for index in np.ndindex(*(leaf.shape[axis] for axis in sorted(product.view.index))):
        if (key := (product.view.leaf, index)) not in done:
            stacks = {key: layers.matrices_of(product.rows, product.shape, leaf, index)}
            ((done[key], _),) = layers.quantize_readers(recipe, stacks, None, product.is_plain)
        yield done[key]
