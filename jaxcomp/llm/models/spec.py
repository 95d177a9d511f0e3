"""Turns a config.json into a `Spec`, and refuses whatever the decoder would get wrong."""

import dataclasses
from typing import Self

from jaxcomp.llm.models import families
from jaxcomp.llm.models.architecture import Names, TokenizerClass, Twin
from jaxcomp.llm.models.block import Block
from jaxcomp.llm.models.config import Json
from jaxcomp.llm.models.dense import Dense, Shapes
from jaxcomp.llm.models.ends import Embedding, Logits
from jaxcomp.llm.models.multimodal import MULTIMODAL
from jaxcomp.llm.models.norms import Norm
from jaxcomp.llm.models.parts import CACHE_SCALES
from jaxcomp.spelling import option

# These have a head that predicts no tokens.
_OTHER_TASKS = "Classification", "QuestionAnswering", "RewardModel"


@dataclasses.dataclass(frozen=True)
class Spec:
    """One model's shapes and maths, without its weights. It is static under jit.

    Attributes:
      tied: whether the head is the embedding.
      context: the longest sequence that the model was made for, if its config says.
      bare: whether it was saved as a base model, which needs no head.
      start: the part before the first block.
      norm: the one before the head.
      needs_start: see `Architecture`.
      twin: the same.
      family: the `model_type` of the text model.
    """

    tied: bool
    context: int | None
    bare: bool
    start: Embedding
    blocks: tuple[Block, ...]
    norm: Norm
    logits: Logits
    names: Names
    tokenizer: TokenizerClass
    needs_start: bool
    twin: Twin | None = dataclasses.field(compare=False)
    family: str = dataclasses.field(compare=False)

    @property
    def vocabulary(self) -> int:
        return self.start.vocabulary

    @property
    def hidden(self) -> int:
        return self.start.hidden

    @property
    def width(self) -> int:
        """That of the activations between blocks."""
        return self.start.width

    @property
    def depth(self) -> int:
        return len(self.blocks)

    @property
    def embedding(self) -> str:
        """The name of the embedding's tensor in a checkpoint."""
        return f"{self.names.embedding}.weight"

    @property
    def head(self) -> str:
        """The name of the head's tensor in a checkpoint, which a tied model need not store."""
        return f"{self.names.head}.weight"

    def prefix(self, number: int) -> str:
        """What a checkpoint puts before the names within a block, such as "model.layers.0."."""
        return f"{self.names.blocks}.{number}."

    def layers(self) -> dict[str, Dense]:
        """Every block's layers that can be quantized, by their names in a checkpoint."""
        return {
            self.prefix(number) + name: layer
            for number, block in enumerate(self.blocks)
            for name, layer in block.layers().items()
        }

    @property
    def head_table(self) -> str:
        """The name of the layer whose weight makes the logits."""
        return self.names.embedding if self.tied else self.names.head

    def tables(self) -> list[str]:
        """The names of the embedding and of a head that is not tied. Both can be quantized."""
        return [self.names.embedding, *[self.names.head] * (not (self.tied or self.bare))]

    def with_cache_scales(self) -> Self:
        """The model with a float8 key-value cache. Blocks that have one gain `CACHE_SCALES`."""
        try:
            blocks = tuple(
                dataclasses.replace(block, attention=block.attention.with_cache_scales())
                for block in self.blocks
            )
        except ValueError as error:
            raise ValueError(
                f"This {self.family} cannot have scales for its key-value cache: {error}."
            ) from None
        return dataclasses.replace(self, blocks=blocks)

    @property
    def has_cache_scales(self) -> bool:
        return any(CACHE_SCALES[0] in block.attention.vectors() for block in self.blocks)

    def floats(self) -> list[str]:
        """The names of the dense layers that always stay float, but for the head."""
        inner = (
            self.prefix(n) + x.name for n, block in enumerate(self.blocks) for x in block.floats()
        )
        return [*(self.names.root + layer.name for layer in self.start.floats()), *inner]

    def outer_shapes(self) -> Shapes:
        """The tensors outside the blocks, as a checkpoint names them."""
        head: Shapes = {"lm_head.weight": (self.vocabulary, self.hidden)}
        shapes = self.start.shapes() | self.norm.shapes() | head
        return {self.stored_name(name): shape for name, shape in shapes.items()}

    def stored_name(self, parameter: str) -> str:
        """The name in a checkpoint of one of those, given its dotted name in the parameters."""
        module, _, tensor = parameter.partition(".")
        names = self.names
        known = {"embed_tokens": names.embedding, "norm": names.norm, "lm_head": names.head}
        return f"{known.get(module, names.root + module)}.{tensor}"

    def module_names(self, name: str) -> list[str]:
        """Those that a module may have once transformers has loaded it.

        AutoModel has no first prefix, and AutoModelForCausalLM may build no tower.
        """
        bare = name.partition(".")[2] if self.bare else name
        return [*filter(None, dict.fromkeys([name, bare, name.replace(self.names.root, "model.")]))]

    def parameter_name(self, stored: str) -> str:
        """The reverse."""
        names = *self.start.shapes(), *self.norm.shapes(), "lm_head.weight"
        return next(name for name in names if self.stored_name(name) == stored)

    def check_length(self, length: int) -> None:
        if self.context is not None and length > self.context:
            raise ValueError(
                f"The model's context is {self.context} tokens, not {length}. "
                f"Lower {option('length')}."
            )


def text_config(given: Json) -> Json:
    """The part of a config.json that describes the text model, which may be all of it."""
    model_type = given.get("model_type")
    if not isinstance(model_type, str) or model_type not in MULTIMODAL:
        return given
    if not isinstance(text := given.get("text_config"), dict):
        raise ValueError(f"The config.json of a {model_type} must have a text_config.")
    key, whole = "tie_word_embeddings", MULTIMODAL[model_type]
    tied = given.get(key, text.get(key) or whole.tied)
    return {"model_type": whole.text_type, **text, key: tied}


def parse(given: Json) -> Spec:
    """Reads the content of a config.json."""
    text = text_config(given)
    architecture = families.find(text.get("model_type"))
    classes = [*map(str, given.get("architectures") or ())]
    for name in classes:
        if name.endswith(_OTHER_TASKS):
            raise ValueError(f"The architecture {name} is not supported, only language models.")
    config, names = families.configure(architecture, text), architecture.names
    bare = bool(classes) and all(name.endswith("Model") for name in classes)
    whole = None if text is given else MULTIMODAL[given["model_type"]]
    return Spec(
        tied=config.flag("tie_word_embeddings"),
        context=config.count(limit) if text.get(limit := "max_position_embeddings") else None,
        bare=bare,
        start=architecture.embedding(config),
        blocks=tuple(architecture.block(config, index) for index in range(config.depth)),
        norm=architecture.norm(config, "norm"),
        logits=architecture.logits(config),
        names=names if whole is None else whole.names(names),
        tokenizer=(whole or architecture).tokenizer,
        needs_start=architecture.needs_start,
        twin=architecture.twin(config) if whole is None and not bare else None,
        family=architecture.model_type,
    )
