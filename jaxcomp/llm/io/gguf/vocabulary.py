"""The metadata from which llama.cpp tokenizes as transformers does.

It describes the tokenizer that transformers builds, whose class may overrule tokenizer.json.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gguf
from gguf import GGUFValue, GGUFValueType, TokenType

from jaxcomp.llm.io import tokenizer_files
from jaxcomp.llm.io.gguf import special_tokens, splitting, tokenizer_record
from jaxcomp.llm.io.gguf.splitting import SPACE, Json
from jaxcomp.llm.io.gguf.tokenizer_record import restore
from jaxcomp.llm.progress import LOG

if TYPE_CHECKING:
    from jaxcomp.llm.io.reader import Checkpoint

__all__ = ["metadata", "restore"]

_KEYS = gguf.Keys.Tokenizer
_BYTE_TOKENS = frozenset(f"<0x{byte:02X}>" for byte in range(256))
_SCALARS = {str: GGUFValueType.STRING, bool: GGUFValueType.BOOL, int: GGUFValueType.UINT32}
_ITEMS = {str: GGUFValueType.STRING, float: GGUFValueType.FLOAT32, int: GGUFValueType.INT32}
# The share of a vocabulary that may be split otherwise, where `ignore_merges` cannot be matched.
_STRAYS = 0.001

# Keys with their plain values, and the kinds of text on which llama.cpp gives other tokens.
Described = tuple[dict[str, Any], list[str | None]]


def metadata(checkpoint: Checkpoint) -> dict[str, GGUFValue]:
    """Returns the keys of the tokenizer, its chat templates and its stop tokens.

    It logs the kinds of text, if any, on which llama.cpp will give other tokens. It includes
    general.name if llama.cpp would draw the wrong conclusion from the model's own name.

    Raises:
      ValueError: if llama.cpp has no tokenizer of this kind.
    """
    codec = tokenizer_files.load(checkpoint)
    try:
        values, differences = _describe(checkpoint, codec)
    except ValueError as error:
        name = checkpoint.tokenizer_source.name
        raise ValueError(f"llama.cpp cannot run the tokenizer of {name}: {error}.") from None
    if listed := "; ".join(filter(None, differences)):
        LOG.info("llama.cpp may tokenize these otherwise than transformers: %s.", listed)
    return {key: _typed(value) for key, value in values.items()}


def _describe(checkpoint: Checkpoint, codec: Any) -> Described:
    if not hasattr(codec, "backend_tokenizer"):
        raise ValueError(f"{type(codec).__name__} does not run on the tokenizers library")
    tokenizer = json.loads(codec.backend_tokenizer.to_str())
    _check(tokenizer["model"])
    steps = splitting.steps(tokenizer)
    is_bytes = splitting.BYTES in steps
    tokens, types = _tokens(tokenizer, checkpoint.config.vocabulary, is_bytes)
    if is_bytes:
        values, differences = _byte_level(codec, tokenizer["model"], steps)
    else:
        values, differences = _sentencepiece(tokenizer["model"], steps, tokens, types)
    values |= {_KEYS.LIST: tokens, _KEYS.TOKEN_TYPE: [int(kind) for kind in types]}

    bos, eos = (tokenizer_files.named(checkpoint, codec, kind) for kind in ("bos", "eos"))
    needs_start = checkpoint.config.needs_start or values[_KEYS.MODEL] == "gemma4"
    values |= special_tokens.keys(codec, tokens, bos, eos, needs_start)
    added, source = tokenizer["added_tokens"], checkpoint.source
    differences += special_tokens.differences(codec, added, tokens, values[_KEYS.ADD_BOS])
    name = Path(source.name if source.is_published else source.folder.resolve()).name
    if (fitting := special_tokens.model_name(name, added)) != name:
        values[gguf.Keys.General.NAME] = fitting
    values |= {tokenizer_record.template_key(x): text for x, text in codec.chat_template.items()}
    if names := [name for name in codec.chat_template if name != "default"]:
        values[_KEYS.CHAT_TEMPLATES] = names

    generation = tokenizer_files.generation_config(checkpoint) | {"eos_token_id": eos}
    generation |= {"bos_token_id": bos[0]} if bos else {}
    has_merges = _KEYS.MERGES in values
    values[tokenizer_record.KEY] = tokenizer_record.record(codec, tokenizer, generation, has_merges)
    return values, differences


def _check(model: Json) -> None:
    if model["type"] != "BPE":
        raise ValueError(f"it is a {model['type']} model, and only BPE is supported")
    for setting in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model[setting]:
            raise ValueError(f"it sets {setting} to {model[setting]!r}")


def _tokens(tokenizer: Json, size: int, is_bytes: bool) -> tuple[list[str], list[TokenType]]:
    """The text and type of each row of the embedding. Rows without a token get a placeholder."""
    model = tokenizer["model"]
    vocabulary = model["vocab"]
    if (last := max(vocabulary.values())) >= size:
        raise ValueError(f"it has the id {last}, but vocab_size is {size}")
    tokens, types = [f"[PAD{i}]" for i in range(size)], [TokenType.UNUSED] * size

    def place(i: int, text: str, kind: TokenType) -> None:
        if types[i] != TokenType.UNUSED and tokens[i] != text:
            raise ValueError(f"{tokens[i]!r} and {text!r} share the id {i}")
        tokens[i], types[i] = text, kind

    for text, i in vocabulary.items():
        place(
            i, text, TokenType.BYTE if not is_bytes and text in _BYTE_TOKENS else TokenType.NORMAL
        )
    for added in tokenizer["added_tokens"]:
        i, text = added["id"], added["content"]
        # Gemma adds its runs of spaces. Merges reach them, and only normal tokens print as spaces.
        is_spaces = not is_bytes and text in vocabulary and not text.strip(SPACE)
        if i < size and types[i] != TokenType.BYTE and not is_spaces:
            is_hidden = added["special"] and text not in special_tokens.PRINTED
            place(i, text, TokenType.CONTROL if is_hidden else TokenType.USER_DEFINED)
    if len(set(tokens)) < size:
        ids = {text: i for i, text in enumerate(tokens)}
        twice = next(text for i, text in enumerate(tokens) if ids[text] != i)
        raise ValueError(f"{twice!r} has two ids")
    return tokens, types


def _byte_level(codec: Any, model: Json, steps: tuple[str, ...]) -> Described:
    pre = splitting.pre_tokenizer(steps, model["ignore_merges"])
    if pre is None:
        raise _unknown(steps)
    differences = [pre.differs, "text that is not in NFC" if splitting.NFC in steps else None]
    if pre.ignore_merges != model["ignore_merges"] and (strays := _unmerged_words(codec, model)):
        words = f"{len(strays)} words that its merges do not reach, such as {strays[0]!r}"
        if len(strays) > _STRAYS * len(model["vocab"]):
            raise ValueError(
                f"ignore_merges is {model['ignore_merges']}, unlike in llama.cpp's {pre.name}, and "
                f"it has {words}"
            )
        differences.append(words)
    return {_KEYS.MODEL: "gpt2", _KEYS.PRE: pre.name, _KEYS.MERGES: _merges(model)}, differences


def _unmerged_words(codec: Any, model: Json) -> list[str]:
    """The words on which `ignore_merges` has an effect."""
    backend = codec.backend_tokenizer
    merger, added = backend.model, codec.get_added_vocab()
    merger.ignore_merges = False
    split = [x for x in model["vocab"] if x not in added and len(merger.tokenize(x)) > 1]
    merger.ignore_merges = model["ignore_merges"]
    texts = {token: codec.convert_tokens_to_string([token]) for token in split}
    words = backend.pre_tokenizer.pre_tokenize_str
    return [text for token, text in texts.items() if [x for x, _ in words(text)] == [token]]


def _sentencepiece(
    model: Json, steps: tuple[str, ...], tokens: list[str], types: list[TokenType]
) -> Described:
    spaces = splitting.SPACES.get(steps)
    if spaces is None:
        raise _unknown(steps)
    if not model["byte_fallback"] or not _BYTE_TOKENS.issubset(model["vocab"]):
        raise ValueError("it does not fall back on a token for each of the 256 bytes")
    values: dict[str, Any] = {_KEYS.ADD_PREFIX: spaces.prefix}
    # With scores, any two neighbours merge if they make a token. Only Gemma 4's way takes a list.
    if pair := next(_unlisted_merges(model, tokens, types), None):
        if spaces.prefix:
            raise ValueError(
                f"it starts text with a space and does not merge {pair[0]!r} with {pair[1]!r}, "
                "although they make a token"
            )
        return values | {_KEYS.MODEL: "gemma4", _KEYS.MERGES: _merges(model)}, []
    ranks: dict[str, int] = {}
    for left, right in model["merges"]:
        ranks.setdefault(left + right, len(ranks))
    scores = [-float(ranks.get(text, len(ranks))) for text in tokens]
    return values | {_KEYS.MODEL: "llama", _KEYS.SCORES: scores}, [spaces.differs]


def _unlisted_merges(
    model: Json, tokens: list[str], types: list[TokenType]
) -> Iterator[tuple[str, str]]:
    normal = {text: None for text, x in zip(tokens, types, strict=True) if x == TokenType.NORMAL}
    listed = set(map(tuple, model["merges"]))
    for text in normal:
        for cut in range(1, len(text)):
            pair = text[:cut], text[cut:]
            if pair[0] in normal and pair[1] in normal and pair not in listed:
                yield pair


def _merges(model: Json) -> list[str]:
    merges = [f"{left} {right}" for left, right in model["merges"]]
    if not merges:
        raise ValueError("it has no merges")
    if spaced := next((merge for merge in merges if merge.count(" ") > 1), None):
        raise ValueError(f"a half of the merge {spaced!r} holds a space")
    return merges


def _unknown(steps: tuple[str, ...]) -> ValueError:
    listed = ", then ".join(steps) or "none"
    return ValueError(f"no known pre-tokenizer takes its steps, which are: {listed}")


def _typed(value: Any) -> GGUFValue:
    if isinstance(value, list):
        return GGUFValue(value, GGUFValueType.ARRAY, _ITEMS[type(value[0])])
    return GGUFValue(value, _SCALARS[type(value)])
