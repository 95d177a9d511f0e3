"""The keys and values that generation keeps, and attention to them."""

import dataclasses
import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.llm.models.softmax import Softmax, by_query
from jaxcomp.numerics.bits import as_bits, from_bits
from jaxcomp.numerics.products import precision

# A step reads only the pages that have been written, so its cost follows the text's length.
_LEAST_PAGE, _MOST_PAGES = 64, 8
# The score of a hidden key. It is finite, as a query may see nothing of a page.
_HIDDEN = -1e30


class Cursor(NamedTuple):
    """Where new tokens go in a `Cache`. Each field is an int32 scalar.

    Attributes:
      block: the index in the stack of blocks.
      row: the sequence of the batch to which the cache's first row belongs.
      position: that of the first new token.
    """

    block: jax.Array
    row: jax.Array
    position: jax.Array


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["keys", "values"], meta_fields=["dtype"]
)
@dataclasses.dataclass(frozen=True)
class Cache:
    """The keys and values of a stack of equal blocks, for some consecutive rows of a batch.

    Attributes:
      keys: [blocks, pages, rows, heads, head size, positions in a page], through `as_bits`.
      values: the same, with the last two axes swapped. Neither product then transposes a page.
      dtype: what they are rounded to.
    """

    keys: jax.Array
    values: jax.Array
    dtype: np.dtype

    @classmethod
    def empty(
        cls,
        blocks: int,
        rows: int,
        positions: int,
        dtype: np.dtype,
        *,
        heads: int,
        sizes: tuple[int, int],
    ) -> Self:
        """`sizes` are those of a key and of a value."""
        pages = min(-(-positions // _LEAST_PAGE), _MOST_PAGES)
        lead, page = (blocks, pages, rows, heads), -(-positions // pages)
        bits = as_bits(jnp.zeros((), dtype)).dtype
        keys = jnp.zeros((*lead, sizes[0], page), bits)
        return cls(keys, jnp.zeros((*lead, page, sizes[1]), bits), np.dtype(dtype))

    def write(self, k: jax.Array, v: jax.Array, at: Cursor) -> Self:
        """Stores its rows of [batch, new positions, heads, head size] keys and values."""
        _, _, rows, _, _, page = self.keys.shape
        pages, slots = jnp.divmod(at.position + jnp.arange(k.shape[1]), page)
        k, v = (
            as_bits(jax.lax.dynamic_slice_in_dim(x, at.row, rows).astype(self.dtype)).swapaxes(0, 1)
            for x in (k, v)
        )
        keys = self.keys.at[at.block, pages, :, :, :, slots].set(k, unique_indices=True)
        values = self.values.at[at.block, pages, :, :, slots].set(v, unique_indices=True)
        return dataclasses.replace(self, keys=keys, values=values)

    def attend(
        self, q: jax.Array, at: Cursor, softmax: Softmax, sinks: jax.Array | None
    ) -> jax.Array:
        """Maps [batch, new positions, query heads, head size] queries to a value for each.

        The softmax goes a page at a time, against the greatest score so far (arXiv 1805.02867).
        Rows that the cache lacks get zeros. The others get the very numbers that a cache of the
        whole batch would give them, because each page is first padded to the whole batch.
        """
        (batch, length, _, size), (_, _, _, heads, _, page) = q.shape, self.keys.shape
        queries = q.swapaxes(1, 2).reshape(batch, heads, -1, size)
        positions = at.position + jnp.arange(queries.shape[2]) % length
        einsum = functools.partial(
            jnp.einsum, precision=precision(q), preferred_element_type=jnp.float32
        )

        def read(stored: jax.Array, index: jax.Array) -> jax.Array:
            part = from_bits(stored[at.block, index], self.dtype).astype(q.dtype)
            return as_whole_batch(part, at, batch)

        def add(index: jax.Array, sums: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            old_peak, total, mixed = sums
            distance = positions[:, None] - index * page - jnp.arange(page)
            scores = einsum("bhqd,bhdk->bhqk", queries, read(self.keys, index))
            scores = jnp.where(softmax.sees(distance), softmax.scores(scores), _HIDDEN)
            peak = jnp.maximum(old_peak, scores.max(-1, keepdims=True))
            weights, kept = jnp.exp(scores - peak), jnp.exp(old_peak - peak)
            new = einsum("bhqk,bhkd->bhqd", weights.astype(q.dtype), read(self.values, index))
            return peak, kept * total + weights.sum(-1, keepdims=True), kept * mixed + new

        window, zeros = softmax.window, jnp.zeros((*queries.shape[:3], 1), jnp.float32)
        oldest = 0 if window is None else jnp.maximum(at.position - window + 1, 0)
        end = (at.position + length - 1) // page + 1
        peak = zeros + (_HIDDEN if sinks is None else by_query(sinks, heads, length))
        start = peak, zeros + (sinks is not None), zeros.repeat(self.values.shape[-1], -1)
        _, total, mixed = jax.lax.fori_loop(oldest // page, end, add, start)
        mixed = (mixed / total).astype(q.dtype)
        return mixed.reshape(batch, -1, length, mixed.shape[-1]).swapaxes(1, 2)


def as_whole_batch(rows: jax.Array, at: Cursor, batch: int) -> jax.Array:
    """Puts a cache's [rows, ...] in their place among zeros."""
    if len(rows) == batch:
        return rows
    zeros = jnp.zeros((batch, *rows.shape[1:]), rows.dtype)
    return jax.lax.dynamic_update_slice_in_dim(zeros, rows, at.row, 0)
