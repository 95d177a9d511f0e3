"""Tunes a block that GPTQ has solved, on the batches in the store."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxcomp.llm.models.block import Block
from jaxcomp.llm.models.dense import Params
from jaxcomp.llm.models.parts import CACHE_SCALES
from jaxcomp.numerics.formats import Format
from jaxcomp.ptq import compiling, sharding
from jaxcomp.ptq.tuning import Fit, Tuned

# The batches on which a tuned block must beat the one it started from.
_CHECKED = 4

# Given a batch's number: the block's input in the quantized model, the mask, and its float output.
Read = Callable[[int], Sequence[jax.Array]]


@dataclasses.dataclass(frozen=True)
class _Unfused:
    block: Block

    def __call__(self, params: Params, x: jax.Array, mask: jax.Array) -> jax.Array:
        return self.block(params, x, mask, kernels=False)


def vectors_of(block: Block) -> list[str]:
    """The norms and biases that are tuned, by the names of their leaves."""
    names = (name for name, shape in block.shapes().items() if len(shape) == 1)
    return [name.replace(".", "/") for name in names if name not in CACHE_SCALES]


def tune(
    block: Block,
    packed: Params,
    original: Params,
    formats: Mapping[str, Format],
    steps: int,
    batches: Sequence[int],
    read: Read,
) -> Params | None:
    """Returns the tuned parameters, or None if they are no better than `packed`."""
    fit, named = Fit(_Unfused(block), steps), tuple(formats.items())

    def error(params: Params) -> float:
        checked = batches[:: -(-len(batches) // _CHECKED)]
        checked = sorted({*checked, batches[-1]})  # The last has the first tokens.
        return sum(float(_error(fit, named, params, *read(number))) for number in checked)

    tuned, state = sharding.in_turn(_start(fit, named, tuple(vectors_of(block)), packed, original))
    rng = np.random.default_rng(0)
    order = np.concatenate([rng.permutation(batches) for _ in range(-(-steps // len(batches)))])
    for number in order[:steps].tolist():
        batch = read(number)
        jax.block_until_ready(state)  # Queued steps would each hold a batch.
        tuned, state = _step(fit, tuned, state, packed, *batch)
    del state
    result = sharding.in_turn(_written(sharding.in_turn(tuned), packed))
    return result if error(result) < error(packed) else None


def _sharded(tree: Any) -> Any:
    return jax.tree.map(lambda x: sharding.shard(x) if x.ndim > 1 else sharding.replicate(x), tree)


@compiling.jit(static_argnums=(0, 1, 2))
def _start(
    fit: Fit, formats: tuple, vectors: tuple[str, ...], packed: Params, original: Params
) -> tuple[Tuned, Any]:
    tuned = Tuned.of(packed, original, dict(formats), vectors)
    return _sharded((tuned, fit.optimizer.init(tuned)))


@compiling.jit(static_argnums=0, donate_argnums=(1, 2))
def _step(fit: Fit, *arguments: Any) -> tuple[Tuned, Any]:
    return _sharded(fit.step(*arguments))


@compiling.jit(static_argnums=(0, 1))
def _error(fit: Fit, formats: tuple, packed: Params, *batch: jax.Array) -> jax.Array:
    tuned = Tuned.of(packed, None, dict(formats), ())
    return sharding.replicate(fit.error(tuned, packed, *batch))


@compiling.jit
def _written(tuned: Tuned, packed: Params) -> Params:
    return _sharded(tuned.written(packed))
