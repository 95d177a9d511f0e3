"""Stacks the parameters of consecutive equal blocks, so that one compiled loop runs them all."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.llm.models.bits import as_bits, from_bits
from jaxcomp.llm.models.block import Block
from jaxcomp.llm.models.dense import Params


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


def stack(blocks: Sequence[Block], layers: Iterable[Params]) -> Iterator[Stack]:
    """Copies in one block at a time, so if `layers` is lazy, no weight is in memory twice."""

    def layout_of(entry: tuple[int, Params]) -> Layout:
        leaves, tree = jax.tree.flatten(entry[1])
        shapes, dtypes = tuple(x.shape for x in leaves), tuple(x.dtype for x in leaves)
        return Layout(blocks[entry[0]], tree, shapes, dtypes)

    for layout, entries in itertools.groupby(enumerate(layers), layout_of):
        leaves: list[jax.Array] = []
        for index, (number, params) in enumerate(entries):
            if index == 0:
                room = len([*itertools.takewhile(layout.block.__eq__, blocks[number:])])
                leaves = _empty(layout, room)
            leaves = jax.block_until_ready(_written(leaves, jax.tree.leaves(params), index))
        # Equal blocks may yet differ in which of their layers are packed.
        yield Stack(layout, leaves if index + 1 == room else [x[: index + 1] for x in leaves])


@jax.jit(static_argnums=(0, 1))
def _empty(layout: Layout, depth: int) -> list[jax.Array]:
    pairs = zip(layout.shapes, layout.dtypes, strict=True)
    return [as_bits(jnp.zeros((depth, *shape), dtype)) for shape, dtype in pairs]


@jax.jit(donate_argnums=0)
def _written(leaves: list[jax.Array], new: list[jax.Array], index: int) -> list[jax.Array]:
    write = functools.partial(jax.lax.dynamic_update_index_in_dim, index=index, axis=0)
    return [write(leaf, as_bits(x)) for leaf, x in zip(leaves, new, strict=True)]
