"""Continues token sequences, in a compiled loop over positions and blocks."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.graph.compressed import Compressed
from jaxcomp.llm.models import decoder, stacks
from jaxcomp.llm.models.cache import Cursor
from jaxcomp.llm.models.dense import Params, weight_first
from jaxcomp.llm.models.dtypes import working_dtype
from jaxcomp.llm.models.spec import Spec
from jaxcomp.llm.models.stacks import Stack
from jaxcomp.numerics.quantized_array import QuantizedArray
from jaxcomp.ptq import compiling

# The tokens that one call makes. Between calls, the caller can stop or show progress.
_STRIDE = 16

Caches = list[Any]


class Sampler:
    """A float or packed model, laid out for generation.

    Args:
      spec: the model's.
      params: the decoder's. Its "layers" are copied, so pass them as a lazy iterable if they
        should be in memory only once.
    """

    def __init__(self, spec: Spec, params: Params) -> None:
        self.dtype = working_dtype(params["embed_tokens"]["weight"].dtype)
        ends = {name: part for name, part in params.items() if name != "layers"}
        self._spec, self._ends = spec, jax.tree.map(lambda x: x.astype(self.dtype), ends)
        self._stacks, self._bounds = stacks.stack(
            spec.blocks, map(self._in_working_dtype, params["layers"])
        )

    def _in_working_dtype(self, block: Params) -> Params:
        """Packed weights are not first rounded to their own dtype, and so can stay packed."""

        def is_packed(leaf: Any) -> bool:
            return isinstance(leaf, QuantizedArray)

        def own(leaf: Any) -> Any:
            return dataclasses.replace(leaf, dtype=self.dtype) if is_packed(leaf) else leaf

        return jax.tree.map(own, block, is_leaf=is_packed)

    def continuation(
        self,
        prompts: np.ndarray,
        steps: int,
        temperature: float,
        key: jax.Array,
        *,
        rows: range | None = None,
        cache_dtype: np.dtype | None = None,
    ) -> Iterator[np.ndarray]:
        """Yields the next token of each of [batch, positions] prompts, `steps` times.

        Args:
          prompts: token ids, without padding.
          steps: how many tokens to add to each.
          temperature: 0 picks the likeliest token.
          key: decides the draws.
          rows: if given, only these consecutive prompts have a cache, and only their tokens are
            yielded. They are the very tokens that the whole batch gives them, because the dense
            layers still run on the whole batch: products of another shape would round differently.
          cache_dtype: by default, the one that the model computes in.
        """
        rows = range(len(prompts)) if rows is None else rows
        dtype = self.dtype if cache_dtype is None else cache_dtype
        length = prompts.shape[1]
        caches = [
            each.layout.block.attention.empty_cache(each.depth, len(rows), length + steps, dtype)
            for each in self._stacks
        ]
        advance = functools.partial(
            _advance, self._spec, temperature, self._ends, (self._stacks, self._bounds)
        )
        tokens, position, made = np.asarray(prompts, np.int32), 0, 0
        while made < steps:
            count = min(_STRIDE if tokens.shape[1] == 1 else 1, steps - made)
            with jax.default_matmul_precision(_precision(tokens)):
                caches, picked = advance(caches, tokens, key, rows.start, position, count)
            new = np.asarray(picked)[:count]
            yield from new[:, rows]
            made += count
            tokens, position = new[-1][:, None], length + made - 1


def _precision(tokens: np.ndarray) -> str | None:
    """A CPU's default is float32 too, and JAX 0.12 multiplies one token slowly at any other."""
    is_one = tokens.size == 1 and jax.default_backend() == "cpu"
    return jax.default_matmul_precision.value or ("default" if is_one else None)


def continuation(
    spec: Spec, params: Params, prompts: np.ndarray, steps: int, temperature: float, key: jax.Array
) -> Iterator[np.ndarray]:
    """`Sampler.continuation`, for a model that is used once."""
    return Sampler(spec, params).continuation(prompts, steps, temperature, key)


@compiling.jit(static_argnums=(0, 1), donate_argnums=4)
def _advance(
    spec: Spec,
    temperature: float,
    ends: Params,
    layers: tuple[list[Stack], jax.Array],
    caches: Caches,
    tokens: jax.Array,
    key: jax.Array,
    row: jax.Array,
    position: jax.Array,
    count: jax.Array,
) -> tuple[Caches, jax.Array]:
    """Reads [batch, positions] tokens that start at `position`, and picks those that follow.

    They are the first rows of a [steps, batch] array: `count` after one token, and one after more.
    """

    def step(caches: Caches, tokens: jax.Array, start: jax.Array) -> tuple[Caches, jax.Array]:
        x, caches = _through(*layers, decoder.embed(spec, ends, tokens), caches, row, start)
        logits = decoder.logits(spec, ends, x[:, -1], weight_first)
        return caches, _pick(logits, temperature, jax.random.fold_in(key, start + tokens.shape[1]))

    if tokens.shape[1] > 1:
        caches, picked = step(caches, tokens, position)
        return caches, picked[None]

    def again(index: jax.Array, state: tuple[Caches, jax.Array]) -> tuple[Caches, jax.Array]:
        caches, text = state
        caches, picked = step(caches, text[index][:, None], position + index)
        return caches, text.at[index + 1].set(picked)

    caches, text = jax.lax.fori_loop(0, count, again, (caches, tokens.T.repeat(_STRIDE + 1, 0)))
    return caches, text[1:]


def _through(
    layers: list[Stack],
    bounds: jax.Array,
    x: jax.Array,
    caches: Caches,
    row: jax.Array,
    position: jax.Array,
) -> tuple[jax.Array, Caches]:
    """Runs all blocks on [batch, new positions, width]. See `stacks.stack` for the bounds."""

    def block(stack: Stack, index: jax.Array, state: tuple[jax.Array, Any]) -> Any:
        at = Cursor(block=index, row=row, position=position)
        return Compressed(stack.layout.block.cached)(stack.params(index), *state, at)

    def one_round(turn: jax.Array, state: tuple[jax.Array, Caches]) -> tuple[jax.Array, Caches]:
        x, caches = state[0], [*state[1]]
        for i, stack in enumerate(layers):
            span, step = (bounds[turn, i], bounds[turn + 1, i]), functools.partial(block, stack)
            x, caches[i] = jax.lax.fori_loop(*span, step, (x, caches[i]))
        return x, caches

    return jax.lax.fori_loop(0, len(bounds) - 1, one_round, (x, caches))


def _pick(logits: jax.Array, temperature: float, key: jax.Array) -> jax.Array:
    """Chooses a token from each row of [batch, vocabulary].

    It draws a span of the vocabulary and then a token in it, which takes few random numbers.
    """
    if not temperature:
        return logits.argmax(-1).astype(jnp.int32)
    (batch, size), (first, second) = logits.shape, jax.random.split(key)
    width = 2 ** math.ceil(math.log2(size) / 2)
    padded = jnp.pad(logits / temperature, [(0, 0), (0, -size % width)], constant_values=-jnp.inf)
    spans = padded.reshape(batch, -1, width)
    span = jax.random.categorical(first, jax.nn.logsumexp(spans, -1))
    within = jax.random.categorical(second, spans[jnp.arange(batch), span])
    return (span * width + within).astype(jnp.int32)
