"""The definition of a GPTQ block, in the form that needs no inverse (LDLQ, arXiv 2307.13304).

Arrays are [columns, outputs], so that a column of the weight matrix is contiguous.
"""

import jax
import jax.numpy as jnp

from pallas_kernels.grids import Grid, Rounding


def solve(
    weight: jax.Array,
    carried: jax.Array,
    feedback: jax.Array,
    scale: jax.Array,
    zero: jax.Array,
    *,
    grid: Grid,
) -> jax.Array:
    """See `gptq_block`."""
    shares = jnp.tril(feedback, -1).T

    # Each step first passes the last column's error on, so that the targets change in place. To
    # gather the errors takes a matrix-vector product, which JAX 0.12 runs slowly on a CPU.
    def column(j: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        target, error = state
        target += shares[j - 1][:, None] * error
        return target, weight[j] - (grid.encode(target[j], scale[j], zero[j]) - zero[j]) * scale[j]

    start = weight + carried, jnp.zeros_like(weight[0])
    return grid.encode(jax.lax.fori_loop(0, len(weight), column, start)[0], scale, zero)


def solve_tile(
    weight: jax.Array,
    carried: jax.Array,
    feedback: jax.Array,
    scale: jax.Array,
    zero: jax.Array,
    grid: Grid,
    rint: Rounding,
) -> jax.Array:
    """`solve` for Triton and TPUs, which cannot index a value: a mask and a sum pick a row out."""
    rows = jax.lax.broadcasted_iota(jnp.int32, weight.shape, 0)
    later, earlier = (jax.lax.broadcasted_iota(jnp.int32, feedback.shape, axis) for axis in (0, 1))

    def column(j: jax.Array, target: jax.Array) -> jax.Array:
        def row(tile: jax.Array) -> jax.Array:
            return jnp.where(rows == j, tile, 0.0).sum(0, keepdims=True)

        step, offset = row(scale), row(zero)
        code = grid.encode(row(target), step, offset, rint)
        shares = jnp.where((earlier == j) & (later > j), feedback, 0.0).sum(1, keepdims=True)
        # A finished row holds its codes.
        return jnp.where(rows == j, code, target + shares * (row(weight) - (code - offset) * step))

    return jax.lax.fori_loop(jnp.int32(0), jnp.int32(len(weight)), column, weight + carried)
