"""Hands one decoder block at a time to the engine, and turns its result into a shard's tensors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from flax import traverse_util

from jaxcomp.graph import paths
from jaxcomp.graph.inputs import Inputs
from jaxcomp.llm import malloc
from jaxcomp.llm.data.batching import Tokens
from jaxcomp.llm.io import compressed_tensors
from jaxcomp.llm.io.reader import prefix
from jaxcomp.llm.models import decoder, folding
from jaxcomp.llm.models.decoder import Params
from jaxcomp.llm.settings import Job
from jaxcomp.numerics.quantized_array import QuantizedArray
from jaxcomp.ptq import engine
from jaxcomp.ptq.engine import Batch
from jaxcomp.ptq.fallbacks import LayerReport
from jaxcomp.ptq.passes import Tracer
from jaxcomp.ptq.stages import Key


class Block(NamedTuple):
    """A block, with its chosen weights packed."""

    number: int
    params: Params
    reports: list[LayerReport]


class BlockSolver:
    """Quantizes blocks. What it compiles for the first serves all the others."""

    def __init__(self, job: Job, tokens: Sequence[Tokens]) -> None:
        self._job, self._tokens, config = job, tokens, job.config
        block = functools.partial(decoder.block, config)
        self._tracer = Tracer(block, tensor_parallel=job.shards > 1)
        self._leaves = {name: f"{name}.weight".replace(".", "/") for name in config.projections()}
        smoothed = sum(folding.pairs(job.recipe.format, job.dtype).values(), ())
        self._unsmoothed = [
            leaf
            for name, leaf in self._leaves.items()
            if job.recipe.smooth and name not in smoothed
        ]

    def __call__(
        self, number: int, params: Params, batches: list[Batch], release: Callable[[], object]
    ) -> Block:
        """Replaces each of the batches by the block's output for it.

        `release` must make all else let go of the inputs. It is called before they would be freed.
        """
        job, start, window = self._job, prefix(number), self._job.config.windows[number]
        for i, tokens in enumerate(self._tokens):
            quantized, exact = (x and Inputs((x, window, tokens.mask), {}) for x in batches[i][:2])
            batches[i] = batches[i]._replace(quantized=quantized, exact=exact)
        del quantized, exact

        def between(keys: list[Key]) -> None:
            if not keys[0][0].endswith(("q_proj/weight", "k_proj/weight", "v_proj/weight")):
                release()
            malloc.trim()

        def rename(leaf: str) -> str:
            return start + leaf.removesuffix("/weight").replace("/", ".")

        names = [leaf for name, leaf in self._leaves.items() if start + name in job.chosen]
        settings = names, self._unsmoothed, rename, between
        packed, reports, outputs = engine.run(self._tracer, job.recipe, params, batches, *settings)
        batches += outputs
        return Block(number, paths.replace(params, packed), reports)


def to_tensors(job: Job, block: Block) -> dict[str, Any]:
    """Returns what is stored for a block, whose arrays are on the host."""
    flat = traverse_util.flatten_dict(block.params, sep=".")
    tensors: dict[str, Any] = {}
    for name, leaf in folding.fold(flat, folding.pairs(job.recipe.format, job.dtype)).items():
        if isinstance(leaf, QuantizedArray):
            parts = compressed_tensors.to_tensors(job.recipe.format, leaf)
            tensors |= {name.removesuffix("weight") + part: t for part, t in parts.items()}
        else:
            tensors[name] = leaf
    return {prefix(block.number) + name: tensor for name, tensor in tensors.items()}
