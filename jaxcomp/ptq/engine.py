"""Takes all batches through a model side by side, and quantizes each layer as they reach it.

`run` is the whole method. `stages` cuts the model up, `statistics` sums over tokens, and `solver`
rounds the weights.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax

from jaxcomp.graph.inputs import Inputs
from jaxcomp.graph.paths import PyTree
from jaxcomp.ptq.experts import ExpertStatistics
from jaxcomp.ptq.solver import Solver
from jaxcomp.ptq.stages import LayerKey, Slot, Stage, Tracer
from jaxcomp.ptq.statistics import Statistics
from jaxcomp.ptq.store import QUANTIZED, ActivationStore, Address, Stream

# The host waits this often in a stage, or queued work would hold two copies of every activation.
WAITS = 12


class Batch(NamedTuple):
    """One batch, whose input arrays are in the store.

    Attributes:
      inputs: the model's arguments. Only the shapes of their arrays are read.
      streams: the models that it goes through. The correction needs the float one too.
      held_out: whether it adds to no statistics.
    """

    inputs: Inputs
    streams: tuple[Stream, ...] = QUANTIZED
    held_out: bool = False


def run(
    tracer: Tracer,
    solver: Solver,
    params: PyTree,
    chosen: Collection[str],
    batches: Sequence[Batch],
    store: ActivationStore,
) -> None:
    """Has `solver` quantize the leaves `chosen`, each on what the quantized layers before it give.

    Layers that it has already are only run. With `Tracer(keep_outputs=True)`, the model's outputs
    replace its inputs in the store.
    """
    programs = [tracer.stages(tracer.trace(params, batch.inputs), chosen) for batch in batches]
    if len({tuple(tuple(stage.keys) for stage in program) for program in programs}) > 1:
        raise ValueError("The batches run different layers. Give them all the same shape.")
    weights: dict[Stream, dict[Slot, Any]] = {"quantized": solver.leaves("quantized")}
    if any("float" in batch.streams for batch in batches):
        weights["float"] = solver.leaves("float")

    for stages in zip(*programs, strict=True):  # The same stage, for each batch's shape.
        stage = stages[0]
        sums, previous = solver.start(stage), None
        for number, batch in enumerate(batches):
            if number + 1 < len(batches):
                for stream in batches[number + 1].streams:
                    store.prefetch(Address(number + 1, stream), stages[number + 1].loads)
            data, made = _advance(stages[number], weights, number, batch, store)
            if sums is not None and not batch.held_out:
                sums.add(stages[number].readers, data["quantized"], data.get("float"))
            if number % math.ceil(len(batches) / WAITS) == 0:
                jax.block_until_ready(previous)  # The device still has this batch to work on.
            previous = made

        keeps = frozenset[Slot]().union(*(each.keeps for each in stages))
        weights = {
            stream: {slot: weight for slot, weight in each.items() if slot in keeps}
            for stream, each in weights.items()
        }
        if stage.readers is not None:
            solver.solve(stage, None if sums is None else sums.finish())
            for stream, each in weights.items():
                each.update(zip(stage.keys, solver.operands(stage, stream), strict=True))


def _advance(
    stage: Stage,
    weights: dict[Stream, dict[Slot, Any]],
    number: int,
    batch: Batch,
    store: ActivationStore,
) -> tuple[dict[Stream, list[jax.Array]], dict[int, jax.Array]]:
    """Runs a stage on one batch. Returns the layers' input in each model, and the last results."""
    data, kept = {}, [slot for slot in stage.keeps if isinstance(slot, int)]
    for stream in batch.streams:
        address = Address(number, stream)
        made, data[stream] = stage.run(weights[stream], store.load(address, stage.loads))
        store.save(address, made, keep=kept)
    return data, made


def solve_repeated(
    tracer: Tracer, solver: Solver, params: PyTree, chosen: Collection[str], batches: list[Inputs]
) -> None:
    """Quantizes leaves that are read several times, on all that they read in the float model.

    Their later inputs depend on themselves, so they cannot wait their turn in `run`.
    """
    found: dict[LayerKey, tuple[Stage, Statistics | ExpertStatistics | None]] = {}
    for inputs in batches:
        weights = solver.leaves("float")
        live = dict(enumerate(inputs.arrays()))
        for stage in tracer.stages(tracer.trace(params, inputs), chosen, share=False)[:-1]:
            made, data = stage.run(weights, live)
            live = {slot: x for slot, x in live.items() if slot in stage.keeps} | made
            (key,) = stage.keys
            if key not in found:
                found[key] = stage, solver.start(stage)
            if (sums := found[key][1]) is not None:
                sums.add(stage.readers, data, None)
            weights = {slot: weight for slot, weight in weights.items() if slot in stage.keeps}
            (weights[key],) = solver.operands(stage, "float")
        jax.block_until_ready(live)
    for stage, sums in found.values():
        solver.solve(stage, None if sums is None else sums.finish())
