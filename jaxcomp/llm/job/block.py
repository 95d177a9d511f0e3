"""Hands one decoder block at a time to the engine."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax

from jaxcomp.graph import paths
from jaxcomp.llm.models.block import Block
from jaxcomp.llm.models.dense import Flat, Leaf, Params
from jaxcomp.llm.models.parts import CACHE_SCALES
from jaxcomp.llm.settings import Job
from jaxcomp.ptq import engine
from jaxcomp.ptq.engine import Batch
from jaxcomp.ptq.report import LayerReport
from jaxcomp.ptq.rules import Choice
from jaxcomp.ptq.solver import Solver
from jaxcomp.ptq.stages import Tracer
from jaxcomp.ptq.store import ActivationStore

# The slots of a batch between two blocks.
STATES, MASK = 0, 1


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
        solver = Solver(job.recipe, params, chosen, unsmoothed, full.__getitem__)
        tracer, start = self._tracers[block], job.config.prefix(number)
        cached = block.shapes().keys() & CACHE_SCALES
        scales = {_leaf(name): self._cache_scales[start + name] for name in sorted(cached)}
        solver.restore(scales)
        if finished is not None:
            solver.restore({_leaf(name): weight for name, weight in finished.items()})
        engine.run(tracer, solver, params, chosen, batches, store)
        products = tracer.trace(params, batches[0].inputs).weights.by_leaf()
        leaves = paths.flatten(params) | scales
        leaves |= {leaf: solver.pack(products[leaf]) for leaf in chosen}
        weights = {name: leaves[_leaf(name)] for name in block.shapes()}
        return Solved(number, weights, solver.reports)
