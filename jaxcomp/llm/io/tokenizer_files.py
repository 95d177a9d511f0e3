"""Loads a model's tokenizer as transformers does, with its chat templates and special tokens."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any

from jaxcomp.llm.models.architecture import GENERIC_TOKENIZER as _GENERIC
from jaxcomp.llm.models.spec import text_config

if TYPE_CHECKING:
    from jaxcomp.llm.io.reader import Checkpoint

_VOCABULARIES = "tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json"


def load(checkpoint: Checkpoint) -> Any:
    """Returns transformers' tokenizer. Its `chat_template` is a dict of templates by name."""
    codec, source = _open(checkpoint), checkpoint.tokenizer_source
    found = codec.chat_template or source.json("chat_template.json").get("chat_template")
    if isinstance(found, list):
        found = {each["name"]: each["template"] for each in found}
    templates = found if isinstance(found, dict) else {"default": found}
    # An editor's byte order mark would otherwise start every conversation.
    codec.chat_template = {
        name: text.removeprefix("\ufeff") for name, text in templates.items() if text
    }
    return codec


def generation_config(checkpoint: Checkpoint) -> dict[str, Any]:
    name = "generation_config.json"
    return checkpoint.source.json(name) or checkpoint.base.json(name)


def named(checkpoint: Checkpoint, codec: Any, kind: str) -> list[int]:
    """The ids that the configs and then the tokenizer give for a kind of token, such as "eos"."""
    raw = checkpoint.raw_config
    files = generation_config(checkpoint), raw, text_config(raw)
    given = [file.get(f"{kind}_token_id") for file in files]
    given.append(getattr(codec, f"{kind}_token_id"))
    ids = (i for each in given for i in (each if isinstance(each, list) else [each]))
    size = checkpoint.config.vocabulary
    return list(dict.fromkeys(i for i in ids if isinstance(i, int) and 0 <= i < size))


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


def _open(checkpoint: Checkpoint) -> Any:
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
        cause = f"{type(error).__name__}: {brief(error)}"
    if found := [file for file in _VOCABULARIES if (source.folder / file).is_file()]:
        raise ValueError(f"{source.folder / found[0]} cannot be read by {kind.__name__}: {cause}.")
    raise FileNotFoundError(
        f"{source.name} has no {', '.join(_VOCABULARIES[:-1])} or {_VOCABULARIES[-1]}. Copy the "
        "tokenizer's files from the model that it was made from."
    )


def brief(error: Exception) -> str:
    return " ".join(str(error).split()).rstrip(".")
