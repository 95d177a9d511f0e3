"""Hands one decoder block at a time to the engine."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax

from jaxcomp.graph import hosts, paths
from jaxcomp.llm.models.block import Block
from jaxcomp.llm.models.dense import Flat, Leaf, Params
from jaxcomp.llm.models.parts import CACHE_SCALES
from jaxcomp.llm.settings import Job
from jaxcomp.numerics.formats import Format
from jaxcomp.ptq import engine
from jaxcomp.ptq.engine import Batch
from jaxcomp.ptq.report import LayerReport
from jaxcomp.ptq.rules import Choice
from jaxcomp.ptq.solver import Solver
from jaxcomp.ptq.stages import Tracer
from jaxcomp.ptq.store import QUANTIZED, ActivationStore, Address

# The slots of a batch between two blocks.
STATES, MASK = _SLOTS = 0, 1
_UNTUNED = "tuning did not lower its block's error, and was undone"


class Solved(NamedTuple):
    """A block whose chosen weights are packed, by names such as "mlp.up_proj.weight"."""

    number: int
    weights: dict[str, Leaf]
    reports: list[LayerReport]


def _with_mask(block: Block, params: Params, x: jax.Array, mask: jax.Array) -> list[jax.Array]:
    return [block(params, x, mask), mask]


def _leaf(name: str) -> str:
    return name.replace(".", "/")


class BlockSolver:
    """Quantizes blocks. What it compiles for one serves all those that are like it.

    With `keep_outputs`, each call leaves the block's outputs in the store, in place of its inputs.
    `cache_scales` are the quantized model's, by their names in the checkpoint.
    """

    def __init__(self, job: Job, cache_scales: Flat, keep_outputs: bool = True) -> None:
        self._job, self._cache_scales = job, cache_scales
        self._tracers = {
            block: Tracer(
                functools.partial(_with_mask, block),
                keep_outputs=keep_outputs,
                tensor_parallel=job.shards > 1,
            )
            for block in set(job.config.blocks)
        }

    def __call__(
        self,
        number: int,
        params: Params,
        batches: Sequence[Batch],
        store: ActivationStore,
        finished: Flat | None = None,
    ) -> Solved:
        """Given the block as an earlier run `finished` it, this only takes the batches through."""
        job, block = self._job, self._job.config.blocks[number]
        layers = {_leaf(f"{n}.weight"): n for n in block.layers()}
        full = {leaf: job.config.prefix(number) + name for leaf, name in layers.items()}
        chosen = {
            leaf: Choice(job.formats[name], job.notes.get(name))
            for leaf, name in full.items()
            if name in job.formats
        }
        smoothable = block.smoothable(job.folding_format(number), job.dtype)
        unsmoothed = [leaf for leaf in chosen if layers[leaf] not in smoothable]
        tracer, start = self._tracers[block], job.config.prefix(number)
        cached = block.shapes().keys() & CACHE_SCALES
        scales = {_leaf(name): self._cache_scales[start + name] for name in sorted(cached)}

        def run(batches: Sequence[Batch], known: Flat) -> Solver:
            solver = Solver(job.recipe, params, chosen, unsmoothed, full.__getitem__)
            solver.restore(scales | dict(known))
            engine.run(tracer, solver, params, chosen, batches, store)
            return solver

        tunes = job.recipe.tune > 0 and finished is None and bool(chosen)
        for place in range(len(batches) * tunes):
            store.save(Address(place, "kept"), store.load(Address(place, "quantized"), _SLOTS))
        solver = run(batches, {_leaf(name): x for name, x in (finished or {}).items()})
        products = tracer.trace(params, batches[0].inputs).weights.by_leaf()
        reports = solver.reports
        leaves = paths.flatten(params) | scales
        leaves |= {leaf: solver.pack(products[leaf]) for leaf in chosen}
        del solver
        if tunes:
            formats = {leaf: job.formats[full[leaf]] for leaf in chosen}
            packed = paths.replace(params, leaves)
            tuned = self._tuned(block, packed, params, formats, batches, store)
            if tuned:  # As a resumed job would, so that both have the same activations.
                run([batch._replace(streams=QUANTIZED) for batch in batches], tuned)
                leaves |= tuned
            else:
                notes = ("; ".join(filter(None, [row.note, _UNTUNED])) for row in reports)
                reports = [row._replace(note=n) for row, n in zip(reports, notes, strict=True)]
        return Solved(number, {name: leaves[_leaf(name)] for name in block.shapes()}, reports)

    def _tuned(
        self,
        block: Block,
        packed: Params,
        original: Params,
        formats: Mapping[str, Format],
        batches: Sequence[Batch],
        store: ActivationStore,
    ) -> Flat:
        """The leaves that tuning changed, on the host. If any, the block's inputs are put back."""
        from jaxcomp.llm.job import block_tuning  # No other job needs optax.

        def read(place: int) -> list[jax.Array]:
            kept = store.load(Address(place, "kept"), _SLOTS)
            return [kept[STATES], kept[MASK], store.load(Address(place, "float"), [STATES])[STATES]]

        fitted = [place for place, batch in enumerate(batches) if not batch.held_out]
        steps = self._job.recipe.tune
        tuned = block_tuning.tune(block, packed, original, formats, steps, fitted, read)
        for place in range(len(batches)):
            if tuned is not None:
                store.save(Address(place, "quantized"), store.load(Address(place, "kept"), _SLOTS))
            store.save(Address(place, "kept"), {})
        leaves, changed = paths.flatten(tuned), {*formats, *block_tuning.vectors_of(block)}
        return {name: hosts.gather(x) for name, x in leaves.items() if name in changed}
