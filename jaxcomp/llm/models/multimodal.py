"""Checkpoints that hold a text model beside a vision or audio tower, which is only copied."""

import dataclasses
from typing import NamedTuple

from jaxcomp.llm.models.architecture import ALWAYS_GENERIC, Names, TokenizerClass


class Multimodal(NamedTuple):
    """A model type whose config has a `text_config`.

    Attributes:
      text_type: the text model's type, unless its config says.
      tied: whether the head is the embedding, unless either config says.
      module: the name of the text model within the whole.
    """

    text_type: str
    tied: bool = False
    module: str = "language_model"
    tokenizer: TokenizerClass = TokenizerClass()

    def names(self, text: Names) -> Names:
        """As transformers names the modules. Its checkpoints and adapters may have other names."""
        root = f"model.{self.module}."
        aliases = (
            (rf"^{self.module}\.(?=lm_head)", ""),
            (rf"^{self.module}\.(model\.)?", root),
            (r"^model\.(?=(layers|embed_tokens|norm)\.)", root),
            (r"^(model\.)?vision_tower\.(vision_model\.)?", "vision_tower."),
            (r"^model\.(?=multi_modal_projector)", ""),
        )
        return dataclasses.replace(
            text,
            root=root,
            embedding=f"{root}embed_tokens",
            blocks=f"{root}layers",
            norm=f"{root}norm",
            aliases=aliases + tuple(each for each in text.aliases if not each[0].startswith("^")),
        )


_QWEN2, _QWEN3_5 = TokenizerClass("Qwen2Tokenizer"), TokenizerClass("Qwen3_5Tokenizer", fixed=True)
MULTIMODAL = {
    "gemma3": Multimodal("gemma3_text", tied=True, tokenizer=TokenizerClass("GemmaTokenizer")),
    "gemma4": Multimodal("gemma4_text", tied=True),
    "gemma4_unified": Multimodal("gemma4_unified_text", tied=True),
    "idefics3": Multimodal("llama", module="text_model"),
    "mistral3": Multimodal("mistral", tied=True, tokenizer=ALWAYS_GENERIC),
    "qwen3_5": Multimodal("qwen3_5_text", tokenizer=_QWEN3_5),
    "qwen3_5_moe": Multimodal("qwen3_5_moe_text", tokenizer=_QWEN3_5),
    "qwen3_vl": Multimodal("qwen3_vl_text", tokenizer=_QWEN2),
    "qwen3_vl_moe": Multimodal("qwen3_vl_moe_text", tokenizer=_QWEN2),
    "smolvlm": Multimodal("llama", module="text_model", tokenizer=ALWAYS_GENERIC),
}
