"""Takes batches through a model side by side, and quantizes each layer as they reach it."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.graph import paths
from jaxcomp.graph.layers.matmul import Product
from jaxcomp.graph.paths import PyTree
from jaxcomp.numerics.quantized_array import QuantizedArray
from jaxcomp.ptq import fallbacks, sharding, statistics, store
from jaxcomp.ptq.fallbacks import Layer, LayerReport
from jaxcomp.ptq.passes import Pass, Tracer
from jaxcomp.ptq.recipe import Recipe
from jaxcomp.ptq.stages import Key, Reply, Stop
from jaxcomp.ptq.statistics import Statistics

Stacks = dict[Key, list[jax.Array]]
# Waiting keeps two programs with collectives from being under way at once, and bounds memory.
_wait = jax.block_until_ready


class Batch(NamedTuple):
    """One batch, on its way into a model or out of it.

    Attributes:
      quantized: its inputs, or outputs, in the model as quantized so far.
      exact: the same in the float model, or None if that need not be run.
      held_out: whether it only rides along, and adds to no statistics.
      store: the `Store` for its activations. With one, inputs and outputs are `Held`.
    """

    quantized: Any
    exact: Any = None
    held_out: bool = False
    store: Any = None


class Result(NamedTuple):
    packed: dict[str, QuantizedArray]
    reports: list[LayerReport]
    outputs: list[Batch]


def run(
    tracer: Tracer,
    recipe: Recipe,
    params: PyTree,
    batches: list[Batch],
    chosen: Collection[str],
    unsmoothed: Collection[str] = (),
    rename: Callable[[str], str] = str,
    between: Callable[[list[Key]], object] = lambda _: None,
) -> Result:
    """Quantizes some leaves, on the mesh in force if there is one.

    Args:
      tracer: the model.
      recipe: the settings. Without a group size, each layer gets its own.
      params: the float parameters.
      batches: of `Inputs`. The list is emptied, so that each can be freed once it is read.
      chosen: the leaves, which the tracer must have found.
      unsmoothed: those of them whose input is not to be smoothed.
      rename: gives the name of a leaf in reports and errors.
      between: is told which layers are solved, before the batches move on.
    """
    traced = tracer.trace(params, batches[0].quantized)
    repeated = traced.repeated() & set(chosen)
    state = _Run(recipe, params, repeated, unsmoothed, rename)
    if recipe.needs_data and repeated:
        state.survey(Pass(tracer, repeated, params, b.quantized) for b in batches if not b.held_out)

    def start(batch: Batch) -> Batch:
        quantized, exact = (x and Pass(tracer, chosen, params, x, batch.store) for x in batch[:2])
        return batch._replace(quantized=quantized, exact=exact)

    passes = [start(batch) for batch in batches]
    batches.clear()
    while keys := state.step(passes):
        between(keys)
    products = traced.weights.by_leaf().items()
    packed = {name: state.assemble(product) for name, product in products if name in chosen}
    outputs = [
        p._replace(quantized=p.quantized.output, exact=p.exact and p.exact.output) for p in passes
    ]
    return Result(packed, state.reports(), outputs)


class _Run:
    """The layers solved so far, and the weights that the batches are waiting for."""

    def __init__(
        self,
        recipe: Recipe,
        params: PyTree,
        repeated: set[str],
        unsmoothed: Collection[str],
        rename: Callable[[str], str],
    ) -> None:
        self._recipe, self._repeated = recipe, repeated
        self._unsmoothed, self._rename = unsmoothed, rename
        self._meshes, self._params = sharding.Meshes(), paths.flatten(params)
        self._leaves = self._meshes.inward(self._params)
        self._done: dict[Key, Layer] = {}
        # For layers that run several times: their statistics, and then their rounded weights.
        self._surveyed: dict[Key, Statistics] = {}
        self._rounded: Stacks = {}
        self._quantized: Reply | None = None
        self._exact: Reply | None = None

    def survey(self, passes: Iterator[Pass]) -> None:
        """Gathers, in the float model, the statistics of layers that run several times."""
        for current in passes:
            current.resume(None)
            while stop := current.stop:
                (key,) = stop.keys
                self._surveyed[key] = self._add(self._surveyed.get(key), stop, None, None)
                current.resume(self._reply(stop, self._stacks(stop)))

    def step(self, passes: list[Batch]) -> list[Key]:
        """Takes every batch to its next stop, and solves the layers there. Returns their names."""
        stop, stacks, exact, seen = self._advance(passes)
        self._quantized, self._exact = None, exact
        if stop is None:
            return []
        if (key := stop.keys[0]) not in self._rounded:
            with self._meshes.automatic():
                seen = seen or self._surveyed.pop(key, None)
                seen = seen and _wait(statistics.combined(seen))
                stacks = self._solve(stop, stacks, seen)
            del seen
            self._rounded |= stacks if key[0] in self._repeated else {}
        else:
            stacks = {key: self._rounded[key]}
        self._quantized = self._reply(stop, stacks, [self._done[key] for key in stop.keys])
        return stop.keys

    def _advance(
        self, passes: list[Batch]
    ) -> tuple[Stop | None, Stacks, Reply | None, Statistics | None]:
        """Returns the stop, its float weights as stacks and as a reply, and its statistics."""
        recipe, first, stacks, reply, weights, seen = self._recipe, None, {}, None, None, None
        for batch in passes:
            quantized, exact = batch[:2]
            quantized.resume(self._quantized)
            if exact:
                exact.resume(self._exact)
            stop = quantized.stop
            if batch is passes[0] and (first := stop and stop._replace(data=[])):
                stacks = self._stacks(first)
                reply = self._reply(first, stacks) if any(p.exact for p in passes) else None
                weights = self._projection(first, stacks)
            if (stop and stop.keys) != (first and first.keys):
                raise ValueError("The batches run different layers. Give them all the same shape.")
            counts = recipe.needs_data and not batch.held_out
            if stop and counts and stop.keys[0][0] not in self._repeated:
                seen = self._add(seen, stop, exact.stop if recipe.correction else None, weights)
            if stop and stop.last and exact:
                exact.resume(reply)  # It need not wait, and its output takes less room.
            del stop
            for each in filter(None, batch[:2]):
                each.rest()
        return first, stacks, reply, seen

    def _stacks(self, stop: Stop) -> Stacks:
        with self._meshes.automatic():
            return {
                (name, index): _wait(
                    fallbacks.matrices_of(p.rows, p.shape, self._leaves[name], index)
                )
                for (name, index), p in zip(stop.keys, stop.products, strict=True)
            }

    def _reply(self, stop: Stop, stacks: Stacks, solved: Sequence[Layer] = ()) -> Reply:
        with self._meshes.automatic():
            operands = _wait(stop.operands([*stacks.values()]))
        roundings = [layer.rounding for layer in solved] or [None] * len(operands)
        return [
            (self._meshes.outward(operand, product.weight.spec), self._meshes.outward(rounding))
            for product, operand, rounding in zip(stop.products, operands, roundings, strict=True)
        ]

    def _projection(self, stop: Stop, stacks: Stacks) -> jax.Array | None:
        """The weights that the drift is multiplied by as it is gathered, if any."""
        _, outputs, inputs = stop.products[0].shape
        if self._recipe.correction and statistics.drift_rows(outputs, inputs, len(stacks)) < inputs:
            with self._meshes.automatic():
                return _wait(_whole_stack(*stacks.values()))
        return None

    def _add(
        self, total: Statistics | None, stop: Stop, exact: Stop | None, weights: jax.Array | None
    ) -> Statistics:
        stack, outputs, inputs = stop.products[0].shape
        rows = 0 if exact is None else inputs if weights is None else outputs
        data = [
            each and self._meshes.inward([*map(store.fetch, each.data)]) for each in (stop, exact)
        ]
        with self._meshes.automatic():
            total = stop.add(total or statistics.empty(stack, inputs, rows), *data, weights)
        return _wait(total)

    def _solve(self, stop: Stop, stacks: Stacks, seen: Statistics | None) -> Stacks:
        recipe = self._recipe
        if stop.keys[0][0] in self._unsmoothed:
            recipe = dataclasses.replace(recipe, smooth=0.0)
        named = {(self._rename(name), index): stack for (name, index), stack in stacks.items()}
        solved = fallbacks.quantize_readers(recipe, named, seen, stop.products[0].is_plain)
        self._done |= {key: layer for key, (layer, _) in zip(stacks, solved, strict=True)}
        return {key: dense for key, (_, dense) in zip(stacks, solved, strict=True)}

    def assemble(self, product: Product) -> QuantizedArray:
        """Returns a leaf, packed. A layer of it that never ran is rounded now."""
        name, parts = product.view.leaf, []
        leaf = self._leaves[name]
        with self._meshes.automatic():
            for index in np.ndindex(*(leaf.shape[axis] for axis in sorted(product.view.index))):
                if (key := (name, index)) not in self._done:
                    stacks = {key: fallbacks.matrices_of(product.rows, product.shape, leaf, index)}
                    ((self._done[key], _),) = fallbacks.quantize_readers(
                        self._recipe, stacks, None, product.is_plain
                    )
                parts.append(self._done[key])
            packed = fallbacks.assemble(self._recipe, product, leaf, parts)
        spec = jax.typeof(self._params[name]).sharding.spec
        rows = [spec[axis] for axis in product.rows]
        words, scale, zero = self._meshes.outward((packed.words, packed.scale, packed.zero), rows)
        rounding = self._meshes.outward(packed.input_rounding)
        return dataclasses.replace(packed, words=words, scale=scale, zero=zero, _inputs=rounding)

    def reports(self) -> list[LayerReport]:
        return [report for layer in self._done.values() for report in layer.reports]


@jax.jit
def _whole_stack(matrices: list[jax.Array]) -> jax.Array:
    return sharding.whole(jnp.stack(matrices))
