"""The two ends of a decoder: the embedding, and what is done to the logits."""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxcomp.llm.models.config import Config
from jaxcomp.llm.models.dense import Dense, Params, Shapes
from jaxcomp.llm.models.softmax import soft_capped


@dataclasses.dataclass(frozen=True)
class Embedding:
    """Looks tokens up in a [vocabulary, hidden] table, and multiplies them by `scale`."""

    vocabulary: int
    hidden: int
    scale: float = 1

    @classmethod
    def read(cls, config: Config, scale: float = 1) -> Self:
        return cls(config.count("vocab_size"), config.hidden, scale)

    @property
    def width(self) -> int:
        """That of what goes from block to block. The residual stream is its first `hidden`."""
        return self.hidden

    def __call__(self, params: Params, tokens: jax.Array, dtype: DTypeLike) -> jax.Array:
        """Returns [*tokens.shape, width]."""
        x = jnp.take(params["embed_tokens"]["weight"], tokens, axis=0).astype(dtype)
        return x if self.scale == 1 else x * self.scale

    def tables(self) -> Shapes:
        """Its tensors that have a row for each token."""
        return {"embed_tokens.weight": (self.vocabulary, self.hidden)}

    def floats(self) -> tuple[Dense, ...]:
        """Its dense layers, which stay float."""
        return ()

    def shapes(self) -> Shapes:
        return self.tables()


class Logits(NamedTuple):
    """Divides the head's output by `temperature`, and perhaps squashes it to within `cap` of 0."""

    temperature: float = 1
    cap: float | None = None

    def __call__(self, x: jax.Array) -> jax.Array:
        return soft_capped(x if self.temperature == 1 else x / self.temperature, self.cap)
