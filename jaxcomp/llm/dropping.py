"""Chooses the blocks and experts that a model can best do without, by running it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.graph import paths
from jaxcomp.llm import scoring
from jaxcomp.llm.data.batching import Tokens
from jaxcomp.llm.io.reader import Checkpoint
from jaxcomp.llm.models import decoder, resizing
from jaxcomp.llm.models.block import Block
from jaxcomp.llm.models.dense import Params, lookup
from jaxcomp.llm.models.parts import Pass
from jaxcomp.llm.progress import Track
from jaxcomp.numerics.routing import routed_matmul
from jaxcomp.ptq import compiling

# After the first block has gone, each next is chosen among this many of the best so far.
_REMEASURED = 4

Read = Callable[[int], Params]


class Kept(NamedTuple):
    """The numbers of the blocks that stay, and of the experts in each. None of those means all."""

    blocks: Sequence[int]
    experts: Sequence[Sequence[int]]

    @classmethod
    def everything(cls, checkpoint: Checkpoint) -> "Kept":
        return cls(range(checkpoint.config.depth), [()] * checkpoint.config.depth)

    def model(self, checkpoint: Checkpoint) -> Checkpoint:
        """A checkpoint with the smaller model's config."""
        count = max(map(len, self.experts))
        blocks = self.blocks if len(self.blocks) < checkpoint.config.depth else None
        return checkpoint.resized({"experts": count} if count else {}, blocks)

    def reader(self, checkpoint: Checkpoint, read: Read) -> Read:
        """Turns what reads the blocks of a model into what reads those of the smaller one."""
        axes = self._axes(checkpoint) if any(self.experts) else {}

        def smaller(place: int) -> Params:
            params, kept = read(self.blocks[place]), np.array(self.experts[place], int)
            leaves = paths.flatten(params) if len(kept) else {}
            taken = {name: x.take(kept, axes[name]) for name, x in leaves.items() if name in axes}
            return paths.replace(params, taken)

        return smaller

    @staticmethod
    def _axes(checkpoint: Checkpoint) -> dict[str, int]:
        axes = resizing.dimensions(checkpoint.raw_config)["experts"].axes
        return {name.replace(".", "/"): axis for name, axis in axes.items()}


def choose(
    checkpoint: Checkpoint,
    ends: Params,
    read: Read,
    batches: Sequence[Tokens],
    sizes: Mapping[str, int],
    track: Track,
) -> Kept:
    """Keeps as many "blocks" and "experts" as `sizes` says. It holds one block at a time."""
    spec, raw = checkpoint.config, checkpoint.raw_config
    blocks, experts = [*range(spec.depth)], dict[int, list[int]]()
    if not sizes.keys() & {"blocks", "experts"}:
        return Kept.everything(checkpoint)
    start = [decoder.embed(spec, ends, jnp.asarray(x.ids), jnp.float32) for x in batches]

    def through(block: Block, params: Params, states: list[jax.Array]) -> list[jax.Array]:
        return jax.block_until_ready([decoder.run_block(block, params, x) for x in states])

    states = start
    for number in track("Measuring", spec.depth):
        block, params = spec.blocks[number], read(number)
        if block.experts and "experts" in sizes:
            pairs = zip(states, batches, strict=True)
            effects = sum(np.asarray(_effects(block, params, x, each.mask)) for x, each in pairs)
            experts[number] = sorted(np.argsort(-effects)[: sizes["experts"]].tolist())
        states = through(block, params, states)
    reference, kls = scoring.Hidden(spec, ends, states), dict[int, float]()

    while len(blocks) > sizes.get("blocks", spec.depth):
        free = [n for n in blocks if resizing.can_keep(raw, [m for m in blocks if m != n])]
        if not free:
            raise ValueError(f"No config.json describes fewer than {len(blocks)} of these blocks.")
        free.sort(key=lambda n: kls.get(n, np.inf))
        tried, states = free[: _REMEASURED if kls else None], start
        without: dict[int, list[jax.Array]] = {}
        for place in track(f"Ranking {len(blocks)} blocks", len(blocks)):
            block, params = spec.blocks[number := blocks[place]], read(number)
            without = {n: through(block, params, x) for n, x in without.items()}
            without |= {number: states} if number in tried else {}
            states = through(block, params, states)
        kls |= {n: _kl(batches, reference, x) for n, x in without.items()}
        blocks.remove(min(tried, key=kls.__getitem__))
    return Kept(blocks, [experts.get(number, []) for number in blocks])


def _kl(batches: Sequence[Tokens], reference: scoring.Hidden, states: Any) -> float:
    return scoring.score(batches, reference._replace(states=states), reference).kl or 0.0


@compiling.jit(static_argnums=0)
def _effects(block: Block, params: Params, x: jax.Array, mask: jax.Array) -> jax.Array:
    """[experts], the squared size of what each adds to its tokens, relative to their own."""
    experts = block.experts
    assert experts is not None
    seen: dict[str, jax.Array] = {}
    y = block.forward(params, x, Pass(observe=seen.__setitem__))
    mlp = experts.routed
    chosen, gates = experts.router(params, seen[mlp.gate.name][..., 0, :])
    added = routed_matmul(
        seen[mlp.down.name], lookup(params, mlp.down.name)["weight"], chosen, gates
    )
    shares = jnp.square(added).sum(-1) * gates**2 * (mask / jnp.square(y).sum(-1))[..., None]
    return jax.ops.segment_sum(shares.ravel(), chosen.ravel(), mlp.down.experts)
