"""Cholesky factors and triangular solves that compile quickly at any size.

CPUs and GPUs have libraries for them. A TPU's compiler writes out each block of 128 columns, which
takes many minutes for a large layer, so there they are loops over blocks, in place.
"""

import functools

import jax
import jax.numpy as jnp

_BLOCK = 256
_dot = functools.partial(jnp.dot, precision="highest")
_solve = functools.partial(jax.lax.linalg.triangular_solve, lower=True)
_cholesky = functools.partial(jax.lax.linalg.cholesky, symmetrize_input=False)
_slice = functools.partial(jax.lax.dynamic_slice_in_dim, slice_size=_BLOCK)


def cholesky(matrix: jax.Array) -> jax.Array:
    """Returns the lower L with L Lᵀ = `matrix`. It holds NaN if there is none."""
    return jax.lax.platform_dependent(matrix, tpu=cholesky_in_a_loop, default=_cholesky)


def divide(rows: jax.Array, lower: jax.Array, transposed: bool) -> jax.Array:
    """Returns `rows` times the inverse of a lower triangular matrix, or of its transpose."""
    return jax.lax.platform_dependent(
        rows,
        lower,
        tpu=functools.partial(divide_in_a_loop, transposed=transposed),
        default=lambda rows, lower: _solve(lower, rows, transpose_a=transposed),
    )


def _in_whole_blocks(matrix: jax.Array) -> jax.Array:
    spare = -len(matrix) % _BLOCK
    return jax.scipy.linalg.block_diag(matrix, jnp.eye(spare)) if spare else matrix


def cholesky_in_a_loop(matrix: jax.Array) -> jax.Array:
    padded = _in_whole_blocks(matrix)
    index = jnp.arange(len(padded))

    def step(block: jax.Array, work: jax.Array) -> jax.Array:
        start = block * _BLOCK
        finished = jnp.where(index < start, _slice(work, start, axis=0), 0)
        panel = _slice(work, start, axis=1) - _dot(work, finished.T)
        panel = _solve(_cholesky(_slice(panel, start, axis=0)), panel, transpose_a=True)
        panel = jnp.where(index[:, None] >= start + jnp.arange(_BLOCK), panel, 0)
        return jax.lax.dynamic_update_slice_in_dim(work, panel, start, 1)

    return jax.lax.fori_loop(0, len(padded) // _BLOCK, step, padded)[: len(matrix), : len(matrix)]


def divide_in_a_loop(rows: jax.Array, lower: jax.Array, transposed: bool) -> jax.Array:
    padded = _in_whole_blocks(lower)
    given, blocks = jnp.pad(rows, [(0, 0), (0, len(padded) - len(lower))]), len(padded) // _BLOCK

    def step(block: jax.Array, result: jax.Array) -> jax.Array:
        start = (block if transposed else blocks - 1 - block) * _BLOCK
        panel = _slice(padded, start, axis=0).T if transposed else _slice(padded, start, axis=1)
        rest = _slice(given, start, axis=1) - _dot(result, panel)
        corner = jax.lax.dynamic_slice(padded, (start, start), (_BLOCK, _BLOCK))
        solved = _solve(corner, rest, transpose_a=transposed)
        return jax.lax.dynamic_update_slice_in_dim(result, solved, start, 1)

    return jax.lax.fori_loop(0, blocks, step, jnp.zeros_like(given))[:, : len(lower)]
