"""Turns a config.json into a `Spec`, and refuses whatever the decoder would get wrong."""

import dataclasses

from jaxcomp.llm.models import llama, mistral, qwen
from jaxcomp.llm.models.architecture import Architecture, Names
from jaxcomp.llm.models.block import Block
from jaxcomp.llm.models.config import Config, Json
from jaxcomp.llm.models.dense import Shapes
from jaxcomp.llm.models.norms import Norm
from jaxcomp.spelling import option

ARCHITECTURES = {
    each.model_type: each for each in (llama.LLAMA, mistral.MISTRAL, qwen.QWEN2, qwen.QWEN3)
}
_ONLY = {"rope_interleaved": False, "is_causal": True}
# These have a head that predicts no tokens.
_OTHER_TASKS = "Classification", "QuestionAnswering", "RewardModel"


@dataclasses.dataclass(frozen=True)
class Spec:
    """One model's shapes and maths, without its weights. It is static under jit.

    Attributes:
      tied: whether the head is the embedding.
      context: the longest sequence that the model was made for, if its config says.
      bare: whether it was saved as a base model, which needs no head.
      norm: the one before the head.
    """

    vocabulary: int
    hidden: int
    tied: bool
    context: int | None
    bare: bool
    blocks: tuple[Block, ...]
    norm: Norm
    names: Names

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

    def layers(self) -> dict[str, tuple[int, int]]:
        """The [outputs, inputs] of every block's dense layers, by their names in a checkpoint."""
        return {
            self.prefix(number) + name: shape
            for number, block in enumerate(self.blocks)
            for name, shape in block.layers().items()
        }

    def outer_shapes(self) -> Shapes:
        """The tensors of the embedding, the last norm and the head, as a checkpoint names them."""
        table, norm = (self.vocabulary, self.hidden), self.norm.shapes().items()
        stored = {self.names.norm + name.removeprefix("norm"): shape for name, shape in norm}
        return {self.embedding: table, **stored, self.head: table}

    def parameter_name(self, stored: str) -> str:
        """The dotted name, in the decoder's parameters, of one of `outer_shapes`."""
        tables = {self.embedding: "embed_tokens.weight", self.head: "lm_head.weight"}
        return tables.get(stored, "norm" + stored.removeprefix(self.names.norm))

    def check_length(self, length: int) -> None:
        if self.context is not None and length > self.context:
            raise ValueError(
                f"The model's context is {self.context} tokens, not {length}. "
                f"Lower {option('length')}."
            )


def parse(given: Json) -> Spec:
    """Reads the content of a config.json."""
    architecture = _architecture(given)
    classes = [*map(str, given.get("architectures") or ())]
    for name in classes:
        if name.endswith(_OTHER_TASKS):
            raise ValueError(f"The architecture {name} is not supported, only language models.")
    config = Config({**architecture.defaults, **given})
    for key, only in _ONLY.items():
        if (value := config.raw.get(key)) not in (None, only):
            raise ValueError(f"config.json sets {key} to {value!r}. Only {only!r} is supported.")
    depth, kinds = config.depth, config.raw.get("layer_types")
    if kinds and (len(kinds) != depth or any(k not in architecture.layer_types for k in kinds)):
        raise ValueError(
            f"These layer_types are not supported in a {architecture.model_type} of {depth} "
            f"layers: {kinds}."
        )
    return Spec(
        vocabulary=config.count("vocab_size"),
        hidden=config.hidden,
        tied=config.flag("tie_word_embeddings"),
        context=config.count(limit) if given.get(limit := "max_position_embeddings") else None,
        bare=bool(classes) and all(name.endswith("Model") for name in classes),
        blocks=tuple(architecture.block(config, index) for index in range(depth)),
        norm=architecture.norm(config, "norm"),
        names=architecture.names,
    )


def _architecture(given: Json) -> Architecture:
    model_type = given.get("model_type")
    if not isinstance(model_type, str) or model_type not in ARCHITECTURES:
        raise ValueError(
            f"The model type {model_type!r} is not supported. jaxcomp reads "
            f"{', '.join(ARCHITECTURES)}."
        )
    return ARCHITECTURES[model_type]
