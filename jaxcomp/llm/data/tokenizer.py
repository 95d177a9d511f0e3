"""A model's tokenizer and chat templates, which are transformers' own."""

import contextlib
import json
import logging
from collections.abc import Sequence
from typing import Any

from jaxcomp.llm.io.reader import Checkpoint
from jaxcomp.llm.models.architecture import GENERIC_TOKENIZER as _GENERIC
from jaxcomp.llm.models.spec import text_config

_VOCABULARIES = "tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json"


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
        source, raw = checkpoint.tokenizer_source, checkpoint.raw_config
        name = "generation_config.json"
        generation = checkpoint.source.json(name) or checkpoint.base.json(name)
        self._codec = codec = _load(checkpoint)
        self._vocabulary = checkpoint.config.vocabulary

        def named(kind: str) -> list[int]:
            files = generation, raw, text_config(raw)
            given = [file.get(f"{kind}_token_id") for file in files]
            given.append(getattr(codec, f"{kind}_token_id"))
            ids = (i for each in given for i in (each if isinstance(each, list) else [each]))
            return [i for i in ids if isinstance(i, int) and 0 <= i < self._vocabulary]

        self.first = next(iter(named("bos") + named("eos")), None)
        self.start: str | None = codec.bos_token
        self.opening = named("bos")[:1] if checkpoint.config.needs_start else []
        self.stops = frozenset(named("eos"))
        found = codec.chat_template or source.json("chat_template.json").get("chat_template")
        if isinstance(found, list):
            found = {each["name"]: each["template"] for each in found}
        templates = found if isinstance(found, dict) else {"default": found}
        # An editor's byte order mark would otherwise start every conversation.
        codec.chat_template = {
            name: text.removeprefix("\ufeff") for name, text in templates.items() if text
        }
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
            raise ValueError(f"The model's chat template failed: {_brief(error)}.") from None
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


def _class_name(checkpoint: Checkpoint) -> str:
    """The class that `AutoTokenizer` chooses. Importing that would import an installed PyTorch."""
    source, raw = checkpoint.tokenizer_source, checkpoint.raw_config
    settings, family = source.json("tokenizer_config.json"), checkpoint.config.tokenizer
    stated = settings.get("tokenizer_class") or raw.get("tokenizer_class")
    name, code = str(stated).removesuffix("Fast"), settings.get("auto_map")
    has_code = code.get("AutoTokenizer") if isinstance(code, dict) else code
    if not stated or (family.fixed and not has_code):
        return family.usual
    if name == "LlamaTokenizer" and not has_code:
        # Some models name this class for a vocabulary of bytes, which it cannot split.
        path = source.folder / "tokenizer.json"
        if path.is_file() and b'"ByteLevel"' in path.read_bytes():
            return _GENERIC
    concrete = name.endswith("Tokenizer") and name not in ("AutoTokenizer", "PreTrainedTokenizer")
    return name if concrete else _GENERIC


def _load(checkpoint: Checkpoint) -> Any:
    source, name, log = (
        checkpoint.tokenizer_source,
        _class_name(checkpoint),
        logging.getLogger("transformers"),
    )

    def relevant(record: logging.LogRecord) -> bool:
        return "PyTorch was not found" not in record.getMessage()

    log.addFilter(relevant)
    try:
        import transformers  # Here, so that only the commands that read text wait for it.
    finally:
        log.removeFilter(relevant)

    kind = getattr(transformers, name, None) or getattr(transformers, _GENERIC)
    try:
        codec = kind.from_pretrained(source.folder, local_files_only=True)
        # Without its files, a class makes up a vocabulary of its special tokens.
        if codec.vocab_size > len(codec.all_special_tokens):
            return codec
        cause = "its vocabulary is empty"
    except Exception as error:  # The library raises nothing narrower.
        cause = f"{type(error).__name__}: {_brief(error)}"
    if found := [file for file in _VOCABULARIES if (source.folder / file).is_file()]:
        raise ValueError(f"{source.folder / found[0]} cannot be read by {kind.__name__}: {cause}.")
    raise FileNotFoundError(
        f"{source.name} has no {', '.join(_VOCABULARIES[:-1])} or {_VOCABULARIES[-1]}. Copy the "
        "tokenizer's files from the model that it was made from."
    )


def _brief(error: Exception) -> str:
    return " ".join(str(error).split()).rstrip(".")
