"""A model's tokenizer and chat templates, which are transformers' own."""

import contextlib
import json
from collections.abc import Sequence
from typing import Any

from jaxcomp.llm.io import tokenizer_files
from jaxcomp.llm.io.reader import Checkpoint


class Tokenizer:
    """Turns text and conversations into the tokens that `AutoTokenizer` gives, and back.

    Attributes:
      first: the token that a document follows, if the model names one.
      start: the text of the start token, if the tokenizer has one.
      opening: the tokens that a window of plain text must begin with. Most models need none.
      stops: the tokens that end an answer.
      has_template: whether it can read conversations.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._codec = codec = tokenizer_files.load(checkpoint)
        self._vocabulary = checkpoint.config.vocabulary
        bos, eos = (tokenizer_files.named(checkpoint, codec, kind) for kind in ("bos", "eos"))
        self.first = next(iter(bos + eos), None)
        self.start: str | None = codec.bos_token
        self.opening = bos[:1] if checkpoint.config.needs_start else []
        self.stops = frozenset(eos)
        self.has_template = "default" in codec.chat_template

    def encode(self, text: str, special_tokens: bool = False) -> list[int]:
        """With `special_tokens`, adds the start and end tokens that the text does not yet have."""
        text.encode()  # Names a lone surrogate, which the library would call a wrong type.
        found = self._codec(
            text, add_special_tokens=special_tokens, return_special_tokens_mask=True, verbose=False
        )
        ids, added = found["input_ids"], found["special_tokens_mask"]
        if special_tokens and 0 in added:
            start, stop = added.index(0), len(ids) - added[::-1].index(0)
            before, own, after = ids[:start], ids[start:stop], ids[stop:]
            before = [] if own[: len(before)] == before else before
            after = [] if own[-len(after) :] == after else after
            ids = before + own + after
        return self._checked(ids)

    def decode(self, ids: Sequence[int]) -> str:
        return self._codec.decode(
            list(ids), skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def encode_chat(
        self, messages: list[Any], prompt: bool = False, tools: Any = None, documents: Any = None
    ) -> list[int]:
        """Returns a conversation's tokens. With `prompt` they end where the answer would begin."""
        if not self._codec.chat_template:
            raise ValueError(
                "The model has no chat template, so it cannot read messages. Use text."
            )
        json.dumps([messages, tools, documents], ensure_ascii=False, default=str).encode()
        try:
            ids = self._codec.apply_chat_template(
                messages,
                tools=tools,
                documents=documents,
                add_generation_prompt=prompt,
                return_dict=False,
                tokenizer_kwargs={"verbose": False},
            )
        except Exception as error:  # A template can raise anything.
            cause = tokenizer_files.brief(error)
            raise ValueError(f"The model's chat template failed: {cause}.") from None
        return self._checked(ids)

    def starts(self) -> list[int]:
        """The tokens that a document and a conversation begin with, as far as they are known."""
        found = [] if self.first is None else [self.first]
        with contextlib.suppress(ValueError):
            found += self.encode_chat([{"role": "user", "content": "."}])[:1]
        return found

    def pieces(self, ids: Sequence[int]) -> list[str | None]:
        """Returns each id's entry in the vocabulary, or None if it has none."""
        return self._codec.convert_ids_to_tokens(list(ids))

    def given(self, ids: list[int]) -> list[int]:
        """Returns ids that the user made, once they are known to be this model's."""
        if wrong := [each for each in ids if not 0 <= each < self._vocabulary]:
            raise ValueError(
                f"it has the token id {wrong[0]}, and the model's are from 0 to "
                f"{self._vocabulary - 1}. Use the model's own tokenizer."
            )
        return ids

    def _checked(self, ids: list[int]) -> list[int]:
        if ids and max(ids) >= self._vocabulary:
            raise ValueError(
                f"The tokenizer gives the id {max(ids)}, but vocab_size is {self._vocabulary}."
            )
        return ids
