"""What describes a family of models."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple

from jaxcomp.llm.models.block import Block
from jaxcomp.llm.models.config import FULL, Config, Json
from jaxcomp.llm.models.ends import Embedding, Logits
from jaxcomp.llm.models.norms import Norm, RMSNorm

# The class that takes tokenizer.json as it stands. Others bring their own rules for splitting text.
GENERIC_TOKENIZER = "TokenizersBackend"


class TokenizerClass(NamedTuple):
    """The class that `AutoTokenizer` takes if the files name none or, if `fixed`, always."""

    usual: str = GENERIC_TOKENIZER
    fixed: bool = False


ALWAYS_GENERIC = TokenizerClass(fixed=True)
# The usual values of `Architecture.resizable`.
DENSE, SPARSE = ("mlp", "heads", "residual", "blocks"), ("experts", "heads", "blocks")


@dataclasses.dataclass(frozen=True)
class Names:
    """Where a checkpoint keeps its modules.

    Attributes:
      root: the prefix of all but the head. A model that was saved without its head lacks it.
      derived: the endings of tensors that some checkpoints store, but that the config determines.
      exact: the endings of tensors that are never rounded to a narrower dtype.
      aliases: regular expressions for other names that tensors may have, and their replacements.
    """

    root: str = "model."
    embedding: str = "model.embed_tokens"
    blocks: str = "model.layers"
    norm: str = "model.norm"
    head: str = "lm_head"
    derived: tuple[str, ...] = ("rotary_emb.inv_freq",)
    exact: tuple[str, ...] = ()
    aliases: tuple[tuple[str, str], ...] = ()


class Twin(NamedTuple):
    """The same function as a model of another type, for servers that read only that one packed.

    Attributes:
      config: its config.json.
      factors: what tensors are multiplied by, by their names in the parameters or in a block.
      renamed: the pieces of a block's names that it has others for.
    """

    config: Json
    factors: Mapping[str, float]
    renamed: Mapping[str, str]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture:
    """A family of models, as data. `families.ARCHITECTURES` lists those that jaxcomp reads.

    Attributes:
      model_type: as config.json has it.
      defaults: transformers' values for the keys that a config may leave out. A key that some
        family's maths depends on is refused unless it is here, if only as None.
      block: makes the block with a given index, from parts.
      embedding: makes the part before the first block.
      norm: makes the norm before the head, given its name in the parameters.
      logits: makes the part after the head.
      layer_types: the values that the config's `layer_types` may hold.
      only: for some keys, the one value that is supported, or `...` for any.
      needs_start: whether it predicts badly in a sequence that lacks the start token.
      twin: makes what a model with packed experts is written as, if transformers needs that.
      resizable: the dimensions that it can be pruned in, such that servers read the result. For
        "heads" and "residual", they must all honour a `head_dim`.
      heads_divide_hidden: whether transformers refuses a config in which they do not.
    """

    model_type: str
    defaults: Mapping[str, object]
    block: Callable[[Config, int], Block]
    embedding: Callable[[Config], Embedding] = Embedding.read
    norm: Callable[[Config, str], Norm] = RMSNorm.read
    logits: Callable[[Config], Logits] = lambda _: Logits()
    layer_types: tuple[str, ...] = (FULL,)
    only: Mapping[str, object] = dataclasses.field(default_factory=dict)
    tokenizer: TokenizerClass = dataclasses.field(default_factory=TokenizerClass)
    needs_start: bool = False
    twin: Callable[[Config], Twin | None] = lambda _: None
    names: Names = dataclasses.field(default_factory=Names)
    resizable: tuple[str, ...] = ("mlp", "blocks")
    heads_divide_hidden: bool = False
