"""One block of a decoder: its maths, and all that the rest of jaxcomp asks about its shape."""

import dataclasses

import jax
import numpy as np

from jaxcomp.llm.models.attention import Attention
from jaxcomp.llm.models.cache import Cache, Cursor
from jaxcomp.llm.models.dense import (
    Dense,
    Flat,
    Leaf,
    Multiply,
    Params,
    Shapes,
    product,
    unpadded,
    weight_first,
)
from jaxcomp.llm.models.mlp import GatedMLP
from jaxcomp.llm.models.norms import Norm
from jaxcomp.llm.models.smoothing import Site
from jaxcomp.numerics.formats import Format


@dataclasses.dataclass(frozen=True)
class Block:
    """Attention and then an MLP, each added to the residual stream.

    It holds no arrays. Equal blocks compare equal, so under jit one compilation serves them all.
    Tensors and layers are named as they are within a block, such as "self_attn.q_proj".
    """

    attention_norm: Norm
    attention: Attention
    mlp_norm: Norm
    mlp: GatedMLP

    def __call__(
        self, params: Params, x: jax.Array, mask: jax.Array | None = None, *, kernels: bool = True
    ) -> jax.Array:
        """Runs on [batch, positions, hidden], in the dtype of `x`.

        Args:
          params: the block's float tensors, nested.
          x: the residual stream.
          mask: [batch, positions]. Where it is false, every dense layer reads zeros, so padding
            adds nothing to its statistics.
          kernels: whether attention may be a fused kernel, into which pruning cannot see.
        """
        h = unpadded(self.attention_norm(params, x), mask)
        x += self.attention_norm.after(params, self.attention(params, h, mask, kernels=kernels))
        return self._with_mlp(params, x, mask, product)

    def cached(
        self, params: Params, x: jax.Array, cache: Cache, at: Cursor
    ) -> tuple[jax.Array, Cache]:
        """Runs on [batch, new positions, hidden], and adds them to a cache of the earlier ones."""
        y, cache = self.attention.cached(params, self.attention_norm(params, x), cache, at)
        x += self.attention_norm.after(params, y)
        return self._with_mlp(params, x, None, weight_first), cache

    def empty_cache(self, blocks: int, rows: int, positions: int, dtype: np.dtype) -> Cache:
        """A cache for a stack of such blocks, and `rows` sequences of this many positions."""
        return self.attention.empty_cache(blocks, rows, positions, dtype)

    def _with_mlp(
        self, params: Params, x: jax.Array, mask: jax.Array | None, multiply: Multiply
    ) -> jax.Array:
        h = unpadded(self.mlp_norm(params, x), mask)
        return x + self.mlp_norm.after(params, self.mlp(params, h, mask, multiply))

    def shapes(self) -> Shapes:
        """The shapes of all its tensors, when they are float."""
        norms = self.attention_norm.shapes() | self.mlp_norm.shapes()
        return norms | self.attention.shapes() | self.mlp.shapes()

    def layers(self) -> dict[str, tuple[int, int]]:
        """The [outputs, inputs] of each dense layer, in the order in which they run."""
        return {
            each.name: (each.outputs, each.inputs) for group in self._groups() for each in group
        }

    def readers(self) -> tuple[tuple[str, ...], ...]:
        """The dense layers in that order, grouped by the tensor that they read."""
        return tuple(tuple(each.name for each in group) for group in self._groups())

    def fused(self) -> tuple[tuple[str, ...], ...]:
        """The groups of layers that a server runs as one."""
        return tuple(group for group in self.readers() if len(group) > 1)

    def _groups(self) -> tuple[tuple[Dense, ...], ...]:
        return self.attention.readers() + self.mlp.readers()

    def splits(self, devices: int) -> bool:
        """Whether tensor parallelism can share it evenly among this many devices."""
        return self.attention.splits(devices) and self.mlp.splits(devices)

    def row_parallel(self) -> tuple[str, ...]:
        """The layers that tensor parallelism splits by their inputs: the last of each branch."""
        return tuple(
            each.name for part in (self.attention, self.mlp) for each in part.readers()[-1]
        )

    def smoothable(self, format: Format, dtype: np.dtype) -> set[str]:
        """The layers whose smoothing `fold` can store exactly, in a model of this stored dtype."""
        return {each.name for site in self._sites(format, dtype) for each in site.readers}

    def fold(self, flat: Flat, format: Format, dtype: np.dtype) -> dict[str, Leaf]:
        """Moves each layer's smoothing into what makes its input. Other leaves are not copied."""
        for site in self._sites(format, dtype):
            flat = site.fold(flat)
        return dict(flat)

    def _sites(self, format: Format, dtype: np.dtype) -> list[Site]:
        sites = (
            Site(self.attention_norm, self.attention.readers()[0]),
            Site(self.mlp_norm, self.mlp.readers()[0]),
            *self.mlp.sites(),
        )
        return [site for site in sites if site.source.takes_factors(format, dtype)]

    def waiting_width(self, streams: int) -> int:
        """The most numbers that a token keeps while it waits for a layer to be quantized.

        `streams` is 2 if the float model runs beside the quantized one, and otherwise 1.
        """
        return max(self.attention.waiting_width(streams), self.mlp.waiting_width(streams))

    def forward_bytes(self, length: int, itemsize: int, platform: str) -> int:
        """The working memory of a forward pass, for each token of sequences of this length."""
        attention = self.attention.forward_bytes(length, itemsize, platform)
        return max(attention, self.mlp.forward_bytes())

    def flops(self, length: int) -> int:
        """The operations of a forward pass, for each token of sequences of this length."""
        weights = sum(outputs * inputs for outputs, inputs in self.layers().values())
        return 2 * weights + self.attention.flops(length)

    def cache_width(self) -> int:
        """The numbers that generation keeps for each token."""
        return self.attention.cache_width()
