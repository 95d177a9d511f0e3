"""The parts that only Gemma 4 has.

Its blocks read more than the residual stream: an embedding of their own, and perhaps an earlier
block's keys and values. All that travels in one wider stream, so that a block stays a function of
one array: the residual stream, then the keys and values of each layer type, then the embeddings.
Each block takes the first of those and moves it to the end, and so equal blocks stay equal.
"""

import dataclasses
from typing import Literal, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxcomp.llm.models.attention import Attention, mix
from jaxcomp.llm.models.block import Block
from jaxcomp.llm.models.dense import Dense, Params, Shapes, lookup
from jaxcomp.llm.models.ends import Embedding
from jaxcomp.llm.models.experts import Experts, Router, Routing
from jaxcomp.llm.models.mlp import ACTIVATIONS
from jaxcomp.llm.models.norms import Norm, RMSNorm, Sandwich, normalized
from jaxcomp.llm.models.parts import Branch, Pass
from jaxcomp.llm.models.smoothing import Site, Source

_TABLE = "embed_tokens_per_layer"


@dataclasses.dataclass(frozen=True, kw_only=True)
class WideEmbedding(Embedding):
    """Starts the wide stream.

    Attributes:
      shared: the room for keys and values.
      per_layer: the layer that projects the embedding for all blocks, and the norm of each part.
    """

    shared: int
    per_layer: tuple[Dense, RMSNorm] | None

    @property
    def width(self) -> int:
        return self.hidden + self.shared + sum(layer.outputs for layer in self.floats())

    def __call__(self, params: Params, tokens: jax.Array, dtype: DTypeLike) -> jax.Array:
        x = super().__call__(params, tokens, dtype)
        parts = [x, jnp.zeros((*tokens.shape, self.shared), dtype)]
        if self.per_layer is not None:
            layer, norm = self.per_layer
            own = jnp.take(params[_TABLE]["weight"], tokens, axis=0).astype(dtype) * norm.size**0.5
            projected = (layer(params, x) * self.hidden**-0.5).reshape(*tokens.shape, -1, norm.size)
            parts.append((own + norm(params, projected).reshape(own.shape)) * 0.5**0.5)
        return jnp.concat(parts, axis=-1)

    def floats(self) -> tuple[Dense, ...]:
        return self.per_layer[:1] if self.per_layer else ()

    def tables(self) -> Shapes:
        own: Shapes = {f"{_TABLE}.weight": (self.vocabulary, x.outputs) for x in self.floats()}
        return super().tables() | own

    def shapes(self) -> Shapes:
        parts = self.per_layer or ()
        return self.tables() | {name: s for part in parts for name, s in part.shapes().items()}


@dataclasses.dataclass(frozen=True)
class SharingAttention(Attention):
    """Attention that normalizes its values, and may make fewer projections.

    Attributes:
      sharing: whether it leaves its keys and values for later blocks, or has only those.
      keys_are_values: whether one layer makes both.
    """

    sharing: Literal["gives", "takes"] | None = None
    keys_are_values: bool = False

    def __call__(self, params: Params, x: jax.Array, run: Pass) -> jax.Array:
        assert self.head_norms is not None
        q, *own = (run.through(layer, params, x) for layer in self.readers()[0])
        q_norm, k_norm = self.head_norms
        if own:
            k = self.placed(params, own[0], k_norm, run)
            v = normalized(self.in_heads(own[-1]), k_norm.epsilon).astype(x.dtype)
        else:
            assert run.shared is not None
            k, v = jnp.split(self.in_heads(run.shared), 2, 2)
        if self.sharing == "gives":
            run.shared = jnp.concat([k, v], axis=2).reshape(*x.shape[:2], -1)
        k, v = self.stored(params, k, v, run)
        mixed = mix(self.placed(params, q, q_norm, run), k, v, self.softmax, run)
        return run.through(self.output, params, run.unpadded(mixed))

    def with_cache_scales(self) -> Self:
        if self.sharing == "takes":
            raise ValueError("some blocks read the keys and values of others")
        return super().with_cache_scales()

    def readers(self) -> tuple[tuple[Dense, ...], ...]:
        count = 1 if self.sharing == "takes" else 2 if self.keys_are_values else 3
        return (self.query, self.key, self.value)[:count], (self.output,)

    def vectors(self) -> Shapes:
        assert self.head_norms is not None
        return self.head_norms[0].shapes() if self.sharing == "takes" else super().vectors()


@dataclasses.dataclass(frozen=True)
class ScaledRouter(Router):
    """A router with its own norm, and a learned factor for each expert's gate."""

    epsilon: float = 1e-6

    def __call__(self, params: Params, x: jax.Array) -> Routing:
        own = lookup(params, "router")
        scaled = normalized(x, self.epsilon) * own["scale"] * self.layer.inputs**-0.5
        chosen, gates = super().__call__(params, scaled.astype(x.dtype))
        return chosen, gates * jnp.take(own["per_expert_scale"], chosen)

    def vectors(self) -> Shapes:
        layer = self.layer
        return {"router.scale": (layer.inputs,), "router.per_expert_scale": (layer.outputs,)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ParallelExperts(Experts):
    """Experts beside a shared MLP. It reads the residual stream, and each has its own norms."""

    routed_norm: Sandwich
    shared_norm: Sandwich

    def __call__(self, params: Params, x: jax.Array, run: Pass) -> jax.Array:
        assert self.shared is not None
        routed = self.mixed(params, self.routed_norm(params, x), self.router(params, x), run)
        shared = self.shared(params, self.shared_norm(params, x), run)
        return self.routed_norm.after(params, routed) + self.shared_norm.after(params, shared)

    def vectors(self) -> Shapes:
        return super().vectors() | self.routed_norm.shapes() | self.shared_norm.shapes()

    def sites(self, norm: Source) -> tuple[Site, ...]:
        return self.shared.sites(self.shared_norm) if self.shared else ()


@dataclasses.dataclass(frozen=True)
class PerLayerInput(Branch):
    """A third branch: `output(activation(gate(x)) * the block's own embedding)`."""

    gate: Dense
    output: Dense
    activation: str

    def __call__(self, params: Params, x: jax.Array, run: Pass) -> jax.Array:
        assert run.embedded is not None
        gated = ACTIVATIONS[self.activation](run.through(self.gate, params, x)) * run.embedded
        return run.through(self.output, params, run.unpadded(gated))

    def readers(self) -> tuple[tuple[Dense, ...], ...]:
        return (self.gate,), (self.output,)

    def row_parallel(self) -> tuple[Dense, ...]:
        return ()

    def splits(self, devices: int) -> bool:
        return True

    def waiting_width(self) -> int:
        return 2 * self.gate.inputs


@dataclasses.dataclass(frozen=True, kw_only=True)
class WideBlock(Block):
    """A block on the wide stream, whose result is multiplied by a stored number.

    Attributes:
      embedding: what made the stream.
      slot: where in the room for keys and values those of its layer type start and stop.
    """

    embedding: WideEmbedding
    slot: tuple[int, int]
    per_layer: tuple[Norm, PerLayerInput] | None

    def forward(self, params: Params, x: jax.Array, run: Pass) -> jax.Array:
        hidden, room = self.embedding.hidden, self.embedding.shared
        own = self.per_layer[1].gate.outputs if self.per_layer else 0
        cuts = [hidden + at for at in (0, *self.slot, room, room + own)]
        x, before, run.shared, after, run.embedded, later = jnp.split(x, cuts, -1)
        x = (super().forward(params, x, run) * params["layer_scalar"]).astype(x.dtype)
        return jnp.concat([x, before, run.shared, after, later, run.embedded], axis=-1)

    def branches(self) -> tuple[tuple[Norm, Branch], ...]:
        return super().branches() + ((self.per_layer,) if self.per_layer else ())

    def shapes(self) -> Shapes:
        return super().shapes() | {"layer_scalar": (1,)}

    def waiting_width(self, streams: int) -> int:
        beside = self.embedding.width - self.embedding.hidden
        return super().waiting_width(streams) + streams * beside
