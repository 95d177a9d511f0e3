"""What a block asks of its two branches, and what they share while it runs."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.llm.models.cache import Cursor
from jaxcomp.llm.models.dense import Dense, Multiply, Params, Shapes, weight_first
from jaxcomp.llm.models.smoothing import Site, Source
from jaxcomp.numerics.products import product

# The [1] tensors by which a float8 cache holds a block's keys and values.
CACHE_SCALES = "self_attn.k_scale", "self_attn.v_scale"


@dataclasses.dataclass
class Pass:
    """One run of a block on [batch, positions]. It lives within one traced function.

    Attributes:
      mask: [batch, positions]. Where it is false, every dense layer reads zeros, so padding adds
        nothing to its statistics.
      kernels: whether attention may be a fused kernel, into which pruning cannot see.
      cache: in generation, what the attention keeps of earlier positions. It puts a new one here.
      at: where the new positions go in that.
      shared: [batch, positions, any], keys and values that go from one block to later ones.
      embedded: [batch, positions, any], an embedding of the tokens for this block alone.
      observe: called while tracing, with the name and input of each layer that can be quantized,
        and with each of `CACHE_SCALES` and the keys or values, before they are rounded.
    """

    mask: jax.Array | None = None
    kernels: bool = True
    cache: Any = None
    at: Cursor | None = None
    shared: jax.Array | None = None
    embedded: jax.Array | None = None
    observe: Callable[[str, jax.Array], None] | None = None

    @property
    def multiply(self) -> Multiply:
        return product if self.at is None else weight_first

    def through(self, layer: Dense, params: Params, x: jax.Array) -> jax.Array:
        """Runs a layer that can be quantized."""
        self.show(layer.name, x)
        return layer(params, x, self.multiply)

    def show(self, name: str, x: jax.Array) -> None:
        if self.observe is not None:
            self.observe(name, x)

    def show_cached(self, keys: jax.Array, values: jax.Array) -> None:
        for name, x in zip(CACHE_SCALES, (keys, values), strict=True):
            self.show(name, x)

    def positions(self, x: jax.Array) -> jax.Array:
        count = jnp.arange(x.shape[1])
        return count if self.at is None else self.at.position + count

    def unpadded(self, x: jax.Array) -> jax.Array:
        """Zeroes [batch, positions, features] where the mask is false."""
        return x if self.mask is None else jnp.where(self.mask[..., None], x, 0)


class Branch(Protocol):
    """Attention or an MLP. It maps [batch, positions, hidden] to the same shape."""

    def __call__(self, params: Params, x: jax.Array, run: Pass) -> jax.Array: ...

    def readers(self) -> tuple[tuple[Dense, ...], ...]:
        """The layers to quantize, in the order they run, grouped by the tensor that they read."""

    def floats(self) -> tuple[Dense, ...]:
        """The layers that always stay float, such as a router."""
        return ()

    def vectors(self) -> Shapes:
        """Its tensors that belong to none of those layers."""
        return {}

    def sites(self, norm: Source) -> tuple[Site, ...]:
        """Where smoothing can be folded, given the norm that makes its input."""
        return (Site(norm, self.readers()[0]),)

    def row_parallel(self) -> tuple[Dense, ...]:
        """The layers that tensor parallelism splits by their inputs."""
        return self.readers()[-1]

    def splits(self, devices: int) -> bool:
        """Whether tensor parallelism can share it evenly among this many devices."""

    def waiting_width(self) -> int:
        """The most numbers that a token keeps while it waits for a layer to be quantized."""


class Mixer(Branch, Protocol):
    """The branch through which a position sees earlier ones."""

    def empty_cache(self, blocks: int, rows: int, positions: int, dtype: np.dtype) -> Any:
        """A cache for a stack of such blocks, and `rows` sequences of this many positions."""

    def with_cache_scales(self) -> Self:
        """The same with a float8 cache, if it keeps keys and values. It may raise a ValueError."""
        return self

    def cache_bytes(self, length: int) -> int:
        """Those of a 16-bit cache for one sequence."""

    def forward_bytes(self, length: int, itemsize: int, platform: str) -> int:
        """Its working memory, for each token of sequences of this length."""

    def flops(self, length: int) -> int:
        """Its operations for the average token, other than those of dense layers."""


class FeedForward(Branch, Protocol):
    """The branch that takes each position alone."""

    @property
    def width(self) -> int:
        """That of the hidden layer of an MLP, or of one expert."""

    def forward_bytes(self, devices: int) -> int:
        """Its working memory for each of a device's tokens, if this many share the block."""
