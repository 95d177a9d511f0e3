"""Multiplication by packed weights, in a form that XLA compiles well for a CPU.

The reference interleaves codes, which a CPU does one at a time. Here every operation runs along
the words, and so on whole vectors.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels import fusion, sharding
from pallas_kernels.grids import Grid
from pallas_kernels.packed_matmul import places, reference
from pallas_kernels.packed_matmul.case import Case

_FEW_TOKENS = 6  # Each of so few expands the weight for itself, in registers.
_MOST_TOKENS = 256  # With more, expanding is a small part of the work.
_LEAST_WEIGHTS = 2**16


def gains(x: jax.Array, words: jax.Array, case: Case) -> bool:
    suits = case.tokens <= _MOST_TOKENS and case.outputs * case.inputs >= _LEAST_WEIGHTS
    suits &= not sharding.axes_of(x) + sharding.axes_of(words)
    return suits and case.dtype != "float16" and sharding.is_on_one_cpu(x, words)


def matmul(x: jax.Array, words: jax.Array, *groups: Any, grid: Grid, precision: Any) -> jax.Array:
    """`reference.matmul`."""

    def by_word(each: jax.Array) -> jax.Array:
        return each.astype(jnp.float32).repeat(words.shape[1] // each.shape[1], 1)

    scale, zero = jax.tree.map(by_word, groups)
    dealt = places.deal(x.reshape(-1, x.shape[-1]), grid)
    if dealt.shape[1] <= _FEW_TOKENS:
        result = _by_word(grid)(dealt, words, scale, zero).sum(2)
    else:
        weights = [_codes(words, place, zero, grid) * scale for place in range(len(dealt))]
        result = reference.product(
            jnp.concat([*dealt], axis=1), jnp.concat(weights, axis=1), precision
        )
    return result.reshape(*x.shape[:-1], len(words))


def _codes(words: jax.Array, place: int, zero: jax.Array | None, grid: Grid) -> jax.Array:
    codes = places.codes_by_mask(words, place, grid)
    return codes if zero is None else codes - zero


@functools.cache
def _by_word(grid: Grid) -> Any:
    """Returns the function that gives each word's share of the result, as [tokens, m, words]."""

    def shares(dealt: jax.Array, words: jax.Array, scale: jax.Array, zero: Any) -> jax.Array:
        pairs = [
            (_codes(words, place, zero, grid), part.astype(jnp.float32)[:, None])
            for place, part in enumerate(dealt)
        ]
        if dealt.dtype == jnp.float32:
            return sum(codes * part for codes, part in pairs) * scale
        kind = jnp.finfo(dealt.dtype)
        rounded = functools.partial(
            jax.lax.reduce_precision, exponent_bits=kind.nexp, mantissa_bits=kind.nmant
        )
        return functools.reduce(jnp.add, (rounded(codes * scale) * part for codes, part in pairs))

    return fusion.apart(shares)
