"""What describes a family of models."""

import dataclasses
from collections.abc import Callable, Mapping

from jaxcomp.llm.models.block import Block
from jaxcomp.llm.models.config import Config
from jaxcomp.llm.models.norms import Norm, RMSNorm


@dataclasses.dataclass(frozen=True)
class Names:
    """Where a checkpoint keeps its modules.

    Attributes:
      root: the prefix of all but the head. A model that was saved without its head lacks it.
      derived: the endings of tensors that some checkpoints store, but that the config determines.
    """

    root: str = "model."
    embedding: str = "model.embed_tokens"
    blocks: str = "model.layers"
    norm: str = "model.norm"
    head: str = "lm_head"
    derived: tuple[str, ...] = ("rotary_emb.inv_freq",)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture:
    """A family of models, as data. `spec.ARCHITECTURES` lists those that jaxcomp reads.

    Attributes:
      model_type: as config.json has it.
      defaults: transformers' values for the keys that a config may leave out.
      block: makes the block with a given index, from parts.
      norm: makes the norm before the head, given its name in the parameters.
      layer_types: the values that the config's `layer_types` may hold.
    """

    model_type: str
    defaults: Mapping[str, object]
    block: Callable[[Config, int], Block]
    norm: Callable[[Config, str], Norm] = RMSNorm.read
    layer_types: tuple[str, ...] = ("full_attention",)
    names: Names = dataclasses.field(default_factory=Names)
