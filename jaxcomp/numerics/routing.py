"""Products in which each token meets only the experts that it was routed to.

`chosen` is [..., k]: the experts of each token. One of its entries is a slot, and a slot whose
expert does not exist is skipped. Off a TPU, `jax.lax.ragged_dot` may multiply every token by every
expert. Here a loop takes each expert's slots in tiles, so the work follows the number of slots.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxcomp.numerics.bits import as_bits, from_bits
from jaxcomp.numerics.products import product

T = TypeVar("T")
# Makes one expert's [outputs, inputs] matrix from its slice of each array of a stack.
Expand = Callable[[Any], jax.Array]

_LEAST_TILE, _LARGEST_TILE = 8, 2048
# A large tile is this many small ones, which take what it leaves over.
_SMALL_TILES = 4


class Routes:
    """The slots, sorted by expert. It lives within one traced function."""

    def __init__(self, chosen: jax.Array, experts: int) -> None:
        self.slots, self._experts = chosen.size, experts
        flat = jnp.where(chosen < 0, experts, chosen).ravel().astype(jnp.int32)
        ordered, order = jax.lax.sort_key_val(flat, jnp.arange(self.slots, dtype=jnp.int32))
        self._bounds = jnp.searchsorted(ordered, jnp.arange(experts + 1), method="compare_all")
        usual = 2 ** max(self.slots // experts - 1, 0).bit_length()
        self._tile = min(max(usual, _LEAST_TILE), _LARGEST_TILE)
        self._order = jnp.pad(order, (0, self._tile))

    def each_expert(self, step: Callable[[jax.Array, T], T], state: T) -> T:
        """Calls `step(expert, state)` for each expert that has a slot."""
        used = jnp.diff(self._bounds) > 0
        (experts,) = jnp.nonzero(used, size=self._experts)
        return jax.lax.fori_loop(0, used.sum(), lambda i, state: step(experts[i], state), state)

    def each_tile(self, expert: jax.Array, step: Callable[[jax.Array, T], T], state: T) -> T:
        """Calls `step(slots, state)` on an expert's slots. Those past its last are out of range."""
        start, stop = self._bounds[expert], self._bounds[expert + 1]

        def tiles(size: int, first: jax.Array, count: jax.Array, state: T) -> T:
            def one(index: jax.Array, state: T) -> T:
                at = first + index * size
                slots = jax.lax.dynamic_slice_in_dim(self._order, at, size)
                return step(jnp.where(at + jnp.arange(size) < stop, slots, self.slots), state)

            return jax.lax.fori_loop(0, count, one, state)

        small = max(self._tile // _SMALL_TILES, _LEAST_TILE)
        count = -((start - stop) // small)
        if small < self._tile:
            large, count = jnp.divmod(count, self._tile // small)
            state, start = tiles(self._tile, start, large, state), start + large * self._tile
        return tiles(small, start, count, state)

    def reader(self, x: jax.Array) -> Callable[[jax.Array], jax.Array]:
        """Returns the function from slots to their rows of [..., k or 1, n], or to zeros."""
        rows = as_bits(x).reshape(-1, x.shape[-1])
        each = self.slots // len(rows)
        return lambda slots: from_bits(
            jnp.take(rows, slots // each, 0, mode="fill", fill_value=0), x.dtype
        )

    def add_up(self, add: Callable[[jax.Array, T], T], totals: T) -> T:
        """Calls `add(slots, sums)` on each tile, with its expert's part of [experts, ...] sums."""

        def step(expert: jax.Array, totals: T) -> T:
            own = self.each_tile(expert, add, jax.tree.map(lambda x: x[expert], totals))
            put = functools.partial(jax.lax.dynamic_update_index_in_dim, index=expert, axis=0)
            return jax.tree.map(put, totals, own)

        return self.each_expert(step, totals)


@jax.jit
def routed_matmul(
    x: jax.Array, weight: jax.Array, chosen: jax.Array, gates: jax.Array
) -> jax.Array:
    """Returns [..., k, outputs]: each slot's input times its expert's weight, or else zeros.

    Graphs keep a call of this whole, and know it by its name as a layer.

    Args:
      x: [..., k, inputs], or [..., 1, inputs] if a token gives all its experts the same.
      weight: [experts, outputs, inputs].
      chosen: [..., k].
      gates: [..., k], what the model will multiply each slot by. Only calibration reads them.
    """
    return multiply(_as_it_is, x, weight, chosen)


def _as_it_is(matrix: jax.Array) -> jax.Array:
    return matrix


def _multiply(expand: Expand, x: jax.Array, stack: Any, chosen: jax.Array) -> jax.Array:
    bits = jax.tree.map(as_bits, stack)
    experts, outputs, _ = jax.eval_shape(jax.vmap(expand), stack).shape
    routes = Routes(chosen, experts)
    rows = routes.reader(x)

    def step(expert: jax.Array, y: jax.Array) -> jax.Array:
        own = jax.tree.map(lambda a, like: from_bits(a[expert], like.dtype), bits, stack)
        weight = expand(own).astype(x.dtype)

        def tile(slots: jax.Array, y: jax.Array) -> jax.Array:
            part = product(rows(slots), weight).astype(x.dtype)
            return y.at[slots].set(as_bits(part), mode="drop")

        return routes.each_tile(expert, tile, y)

    y = routes.each_expert(step, as_bits(jnp.zeros((chosen.size, outputs), x.dtype)))
    return from_bits(y, x.dtype).reshape(*chosen.shape, outputs)


def _forward(expand: Expand, *operands: Any) -> tuple[jax.Array, Any]:
    return _multiply(expand, *operands), operands


def _backward(expand: Expand, operands: Any, dy: jax.Array) -> tuple[jax.Array, Any, None]:
    x, stack, chosen = operands
    dx = _multiply(lambda own: expand(own).T, dy, stack, chosen)
    dx = dx if dx.shape == x.shape else dx.sum(-2, keepdims=True)
    weights, to_stack = jax.vjp(jax.vmap(expand), stack)
    routes = Routes(chosen, len(weights))
    inputs, outputs = routes.reader(x), routes.reader(dy)
    sums = routes.add_up(
        lambda slots, total: total + product(outputs(slots).T, inputs(slots).T),
        jnp.zeros(weights.shape, jnp.float32),
    )
    return dx, to_stack(sums.astype(weights.dtype))[0], None


# `routed_matmul` for a stack in any form, as `multiply(expand, x, stack, chosen)`.
multiply = jax.custom_vjp(_multiply, nondiff_argnums=(0,))
multiply.defvjp(_forward, _backward)

# Gives the gradient of `multiply` to a result that was found in another way, as
# `as_multiplied(expand, x, stack, chosen, result)`.
as_multiplied = jax.custom_vjp(lambda expand, x, stack, chosen, y: y, nondiff_argnums=(0,))
as_multiplied.defvjp(
    lambda expand, *operands: (operands[3], operands[:3]),
    lambda expand, operands, dy: (*_backward(expand, operands, dy), None),
)
