"""One block of a decoder: its maths, and all that the rest of jaxcomp asks about its shape."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from jaxcomp.llm.models.cache import Cursor
from jaxcomp.llm.models.dense import Dense, Flat, Leaf, Params, Shapes
from jaxcomp.llm.models.experts import Experts
from jaxcomp.llm.models.norms import Norm
from jaxcomp.llm.models.parts import Branch, FeedForward, Mixer, Pass
from jaxcomp.llm.models.smoothing import Site
from jaxcomp.numerics.formats import Format


@dataclasses.dataclass(frozen=True)
class Block:
    """Attention and then an MLP, each multiplied by `residual` and added to the residual stream.

    It holds no arrays. Equal blocks compare equal, so under jit one compilation serves them all.
    Tensors and layers are named as they are within a block, such as "self_attn.q_proj".
    """

    attention_norm: Norm
    attention: Mixer
    mlp_norm: Norm
    mlp: FeedForward
    residual: float = 1

    def __call__(
        self, params: Params, x: jax.Array, mask: jax.Array | None = None, *, kernels: bool = True
    ) -> jax.Array:
        """Runs on [batch, positions, width], in the dtype of `x`. See `Pass` for the rest."""
        return self.forward(params, x, Pass(mask, kernels))

    def cached(self, params: Params, x: jax.Array, cache: Any, at: Cursor) -> tuple[jax.Array, Any]:
        """Runs on [batch, new positions, width], and adds them to a cache of the earlier ones."""
        run = Pass(cache=cache, at=at)
        return self.forward(params, x, run), run.cache

    def forward(self, params: Params, x: jax.Array, run: Pass) -> jax.Array:
        for norm, branch in self.branches():
            y = norm.after(params, branch(params, run.unpadded(norm(params, x)), run))
            x += y if self.residual == 1 else y * self.residual
        return x

    def branches(self) -> tuple[tuple[Norm, Branch], ...]:
        return (self.attention_norm, self.attention), (self.mlp_norm, self.mlp)

    @property
    def experts(self) -> Experts | None:
        return self.mlp if isinstance(self.mlp, Experts) else None

    def shapes(self) -> Shapes:
        """The shapes of all its tensors, when they are float."""
        found: Shapes = {}
        for norm, branch in self.branches():
            found |= norm.shapes() | branch.vectors()
        for layer in (*self.layers().values(), *self.floats()):
            found |= layer.shapes()
        return found

    def layers(self) -> dict[str, Dense]:
        """The layers that can be quantized, in the order in which they run."""
        return {each.name: each for group in self._groups() for each in group}

    def floats(self) -> tuple[Dense, ...]:
        """Those that always stay float, such as a router."""
        return tuple(each for _, branch in self.branches() for each in branch.floats())

    def readers(self) -> tuple[tuple[str, ...], ...]:
        """The former in that order, grouped by the tensor that they read."""
        return tuple(tuple(each.name for each in group) for group in self._groups())

    def fused(self) -> tuple[tuple[str, ...], ...]:
        """The groups of layers that a server runs as one. All those of the experts are one."""
        stacks = tuple(name for name, layer in self.layers().items() if layer.experts)
        dense = (group for group in self.readers() if group[0] not in stacks)
        return tuple(group for group in (*dense, stacks) if len(group) > 1)

    def _groups(self) -> tuple[tuple[Dense, ...], ...]:
        return tuple(group for _, branch in self.branches() for group in branch.readers())

    def splits(self, devices: int) -> bool:
        """Whether tensor parallelism can share it evenly among this many devices."""
        return all(branch.splits(devices) for _, branch in self.branches())

    def row_parallel(self) -> tuple[str, ...]:
        """The layers that tensor parallelism splits by their inputs."""
        return tuple(each.name for _, branch in self.branches() for each in branch.row_parallel())

    def smoothable(self, format: Format, dtype: np.dtype) -> set[str]:
        """The layers whose smoothing `fold` can store, in a model of this stored dtype."""
        return {each.name for site in self._sites(format, dtype) for each in site.readers}

    def fold(self, flat: Flat, format: Format, dtype: np.dtype) -> dict[str, Leaf]:
        """Moves each layer's smoothing into what makes its input. Other leaves are not copied."""
        for site in self._sites(format, dtype):
            flat = site.fold(flat)
        return dict(flat)

    def _sites(self, format: Format, dtype: np.dtype) -> list[Site]:
        sites = (site for norm, branch in self.branches() for site in branch.sites(norm))
        return [site for site in sites if site.source.takes_factors(format, dtype)]

    def waiting_width(self, streams: int) -> int:
        """The most numbers that a token keeps while it waits for a layer to be quantized.

        `streams` is 2 if the float model runs beside the quantized one, and otherwise 1.
        """
        return streams * max(branch.waiting_width() for _, branch in self.branches())

    def forward_bytes(self, length: int, itemsize: int, platform: str, devices: int = 1) -> int:
        """The working memory of a forward pass, for each token of sequences of this length."""
        attention = self.attention.forward_bytes(length, itemsize, platform)
        return max(attention, self.mlp.forward_bytes(devices))

    def flops(self, length: int) -> int:
        """The operations of a forward pass, for each token of sequences of this length."""
        layers = *self.layers().values(), *self.floats()
        used = sum(each.active * each.outputs * each.inputs for each in layers)
        return 2 * used + self.attention.flops(length)


def weights(block: Block) -> int:
    """The weights of a block's dense layers and experts."""
    return sum(math.prod(layer.shape) for layer in (*block.layers().values(), *block.floats()))
