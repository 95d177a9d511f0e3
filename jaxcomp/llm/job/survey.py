"""Runs the float model on some of the text, a block at a time, before anything is quantized.

It finds what the blocks' own calibration cannot: the inputs of the head, which may also be the
embedding, the range of the key-value cache, and each layer's effect on the output.
"""

import functools
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.llm.budget import Effects
from jaxcomp.llm.data import batching
from jaxcomp.llm.data.batching import Tokens
from jaxcomp.llm.io.reader import Checkpoint, nest
from jaxcomp.llm.job import sensitivity
from jaxcomp.llm.models import decoder
from jaxcomp.llm.models.block import Block
from jaxcomp.llm.models.dense import Flat, Params, lookup
from jaxcomp.llm.models.parts import CACHE_SCALES, Pass
from jaxcomp.llm.models.spec import Spec
from jaxcomp.llm.progress import Track
from jaxcomp.llm.settings import Job
from jaxcomp.numerics.formats import Format
from jaxcomp.ptq import compiling

T = TypeVar("T")
_embed = jax.jit(decoder.embed, static_argnums=(0, 3))


class Survey(NamedTuple):
    """What was found.

    Attributes:
      head: [hidden, hidden], the Hessian of the head's inputs, as a sum over `tokens`.
      peaks: the greatest key and value of each block, by the name of its scale.
      effects: those of the formats on the budget's menus, if there is one.
    """

    head: jax.Array
    tokens: int
    peaks: dict[str, float]
    effects: Effects | None


def run(
    job: Job, checkpoint: Checkpoint, sequences: list[list[int]], spill: Path, track: Track
) -> Survey:
    """It takes one sequence at a time, on one device. Activations wait in a file in `spill`."""
    spec, peaks = checkpoint.config, dict[str, float]()
    batches = _spaced(batching.batches(sequences, job.length, tokens=1), job.survey_tokens)
    probes = _spaced(batches, job.probe_tokens)
    batches = probes + [each for each in batches if not any(each is x for x in probes)]
    with tempfile.TemporaryFile(dir=spill) as file:

        def spilled(x: np.ndarray) -> np.ndarray:
            kept = np.memmap(file, x.dtype, "r+", file.seek(0, os.SEEK_END), x.shape)
            kept[:] = x
            return kept

        ends, inputs = checkpoint.read_ends(), []
        states = [np.asarray(embedded(spec, ends, x.ids, job.working_dtype)) for x in batches]
        del ends
        for number in track("Surveying", spec.depth):
            params, start = checkpoint.block(number), spec.prefix(number)
            inputs.append([spilled(x) for x in states[: len(probes)]])
            for place, batch in enumerate(batches):
                step = _forward(spec.blocks[number], params, states[place], batch.mask)
                states[place], found = jax.device_get(step)
                for name, peak in found.items():
                    peaks[start + name] = max(float(peak), peaks.get(start + name, 0))
        norm = nest({n: checkpoint.tensors[spec.stored_name(n)].read() for n in spec.norm.shapes()})
        pairs = zip(states, batches, strict=True)
        head = _total(_head_hessian(spec, norm, x, batch.mask) for x, batch in pairs)
        if not np.isfinite(head).all():
            raise ValueError(
                "The float model's output holds a NaN or an infinity. Check its weights."
            )
        effects = None
        if probes:
            effects = _backward(job, checkpoint, probes, [*inputs, states[: len(probes)]], track)
    return Survey(head, _count(batches), peaks, effects)


def embedded(spec: Spec, ends: Flat, ids: np.ndarray, dtype: np.dtype) -> jax.Array:
    """The first block's input, given the tensors outside the blocks by their stored names."""
    places = np.arange(ids.size).reshape(ids.shape)
    return _embed(spec, _rows(spec, ends, ids), places, dtype)


def _rows(spec: Spec, ends: Mapping[str, Any], ids: np.ndarray) -> Params:
    """The embedding's parameters with only these tokens' rows, so that no table need move."""
    params = {name: ends[spec.stored_name(name)] for name in spec.start.shapes()}
    return nest(params | {name: params[name][ids.ravel()] for name in spec.start.tables()})


def _count(batches: list[Tokens]) -> int:
    return sum(int(batch.mask.sum()) for batch in batches)


def _spaced(batches: list[Tokens], tokens: int) -> list[Tokens]:
    share = min(tokens / _count(batches), 1)
    return [batches[number] for number in sorted(batching.spread(batches, share))]


def _total(trees: Iterable[T]) -> T:
    return functools.reduce(functools.partial(jax.tree.map, jnp.add), trees)


@compiling.jit(static_argnums=0)
def _forward(
    block: Block, params: Params, x: jax.Array, mask: jax.Array
) -> tuple[jax.Array, dict[str, jax.Array]]:
    seen: dict[str, jax.Array] = {}
    y = block.forward(params, x, Pass(mask, observe=seen.__setitem__))
    cached = {name: abs(seen[name]).reshape(*mask.shape, -1) for name in seen.keys() & CACHE_SCALES}
    return y, {name: (sizes * mask[..., None]).max() for name, sizes in cached.items()}


@compiling.jit(static_argnums=0)
def _head_hessian(spec: Spec, norm: Params, x: jax.Array, mask: jax.Array) -> jax.Array:
    read = spec.norm(norm, x[..., : spec.hidden]).astype(jnp.float32) * mask[..., None]
    return jnp.einsum("bti,btj->ij", read, read, precision="highest")


def _backward(
    job: Job,
    checkpoint: Checkpoint,
    batches: list[Tokens],
    inputs: list[list[np.ndarray]],
    track: Track,
) -> Effects:
    """`inputs` are those of each block and then of the head, for each batch."""
    assert job.budget is not None
    spec, masks = checkpoint.config, [x.mask for x in batches]
    menus = {name: menu for group, menu in job.budget.menus.items() for name in group}
    effects: dict[str, dict[Format, float]] = {}
    gradients: list[Any] = [jax.random.key(number) for number in range(len(batches))]

    def step_back(function: Callable[..., tuple[jax.Array, T]]) -> Iterator[T]:
        for place, x in enumerate(inputs.pop()):
            gradients[place], sums = function(np.array(x), masks[place], gradients[place])
            yield sums

    def importance(sums: sensitivity.Sums) -> jax.Array:
        return sensitivity.importance(
            sums, job.recipe.damping if job.recipe.method == "gptq" else None
        )

    def record(name: str, weight: Any, importance: jax.Array) -> None:
        if name in menus:
            effects[name] = sensitivity.effects(weight, importance, _count(batches), menus[name])

    through = functools.partial(sensitivity.through_head, spec, checkpoint.head(job.working_dtype))
    of_head = importance(_total(step_back(through)))
    for step in track("Measuring layers", spec.depth):
        params = checkpoint.block(number := spec.depth - 1 - step)
        through = functools.partial(sensitivity.through_block, spec.blocks[number], params)
        for name, sums in _total(step_back(through)).items():
            record(spec.prefix(number) + name, lookup(params, name)["weight"], importance(sums))
    ends = checkpoint.read_ends()
    of_table = _total(
        sensitivity.through_embedding(spec, _rows(spec, ends, batch.ids), gradient)
        for batch, gradient in zip(batches, gradients, strict=True)
    )
    record(spec.names.embedding, ends[spec.embedding], of_table + spec.tied * of_head)
    record(spec.names.head, ends.get(spec.head), of_head)
    return effects
