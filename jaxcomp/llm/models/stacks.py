"""Stacks the parameters of equal blocks, so that one compiled loop runs them all."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.llm.models.block import Block
from jaxcomp.llm.models.dense import Params
from jaxcomp.numerics.bits import as_bits, from_bits


@dataclasses.dataclass(frozen=True)
class Layout:
    """What the blocks of a stack have in common: their maths, and the form of their parameters."""

    block: Block
    tree: jax.tree_util.PyTreeDef
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[np.dtype, ...]


@functools.partial(jax.tree_util.register_dataclass, data_fields=["leaves"], meta_fields=["layout"])
@dataclasses.dataclass(frozen=True)
class Stack:
    """Each of `leaves` is [blocks, *its shape in one block], through `as_bits`."""

    layout: Layout
    leaves: list[jax.Array]

    @property
    def depth(self) -> int:
        return len(self.leaves[0])

    def params(self, index: jax.Array) -> Params:
        """Those of one block."""
        pairs = zip(self.leaves, self.layout.dtypes, strict=True)
        return jax.tree.unflatten(self.layout.tree, [from_bits(x[index], d) for x, d in pairs])


def stack(blocks: Sequence[Block], layers: Iterable[Params]) -> tuple[list[Stack], np.ndarray]:
    """Copies in one block at a time, so if `layers` is lazy, no weight is in memory twice.

    Returns:
      The stacks, and the order of their blocks as [rounds + 1, stacks] bounds. In each round, each
      stack in turn runs its blocks from that round's bound to the next.
    """
    filled: dict[Layout, list[jax.Array]] = {}
    order: list[int] = []
    for number, params in enumerate(layers):
        leaves, tree = jax.tree.flatten(params)
        shapes, dtypes = tuple(x.shape for x in leaves), tuple(x.dtype for x in leaves)
        if (layout := Layout(blocks[number], tree, shapes, dtypes)) not in filled:
            filled[layout] = _empty(layout, blocks[number:].count(layout.block))
        place = [*filled].index(layout)
        filled[layout] = jax.block_until_ready(_written(filled[layout], leaves, order.count(place)))
        order.append(place)
    ends = [0, *np.flatnonzero(np.diff(order) < 0) + 1, len(order)]
    bounds = np.array(
        [[order[:end].count(i) for i in range(len(filled))] for end in ends], np.int32
    )
    # Equal blocks may yet differ in which of their layers are packed.
    stacks = [
        Stack(layout, leaves if len(leaves[0]) == depth else [x[:depth] for x in leaves])
        for (layout, leaves), depth in zip(filled.items(), bounds[-1], strict=True)
    ]
    return stacks, bounds


@jax.jit(static_argnums=(0, 1))
def _empty(layout: Layout, depth: int) -> list[jax.Array]:
    pairs = zip(layout.shapes, layout.dtypes, strict=True)
    return [as_bits(jnp.zeros((depth, *shape), dtype)) for shape, dtype in pairs]


@jax.jit(donate_argnums=0)
def _written(leaves: list[jax.Array], new: list[jax.Array], index: int) -> list[jax.Array]:
    write = functools.partial(jax.lax.dynamic_update_index_in_dim, index=index, axis=0)
    return [write(leaf, as_bits(x)) for leaf, x in zip(leaves, new, strict=True)]
