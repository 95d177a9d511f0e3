"""What GGUF's own keys lose of a tokenizer, kept under one more key, and the files it restores."""

import base64
import json
import lzma
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import gguf

from jaxcomp.llm.models.architecture import GENERIC_TOKENIZER

KEY, VERSION = "jaxcomp.tokenizer", 1
_KEYS = gguf.Keys.Tokenizer


def template_key(name: str) -> str:
    return _KEYS.CHAT_TEMPLATE if name == "default" else _KEYS.CHAT_TEMPLATE_N.format(name=name)


def record(
    codec: Any, tokenizer: Mapping[str, Any], generation: Mapping[str, Any], has_merges: bool
) -> str:
    """Returns the value of `KEY`, which is JSON, compressed and then in Base85.

    Args:
      codec: transformers' tokenizer.
      tokenizer: what it runs, as tokenizer.json has it.
      generation: the content of generation_config.json.
      has_merges: whether the file lists the merges, and not scores.
    """
    model = dict(tokenizer["model"])
    vocabulary, merges = model.pop("vocab"), model.pop("merges")
    special = dict.fromkeys(codec.SPECIAL_TOKENS_ATTRIBUTES) | codec.special_tokens_map
    content = {
        "version": VERSION,
        "tokenizer": {**tokenizer, "model": model},
        "settings": special | {"split_special_tokens": codec.split_special_tokens},
        "templates": list(codec.chat_template),
        "generation": generation,
        "added": [x["id"] for x in tokenizer["added_tokens"] if x["content"] not in vocabulary],
        "merges": None if has_merges else _cuts(merges, vocabulary),
    }
    text = json.dumps(content, separators=(",", ":"))
    return base64.b85encode(lzma.compress(text.encode(), preset=4)).decode()


def restore(fields: Mapping[str, Any], folder: Path) -> None:
    """Writes the tokenizer's files and generation_config.json, from a file's metadata values."""
    content = _read(fields)
    tokens, added = list(fields[_KEYS.LIST]), set(content["added"])
    tokenizer = content["tokenizer"]
    tokenizer["model"]["vocab"] = {
        token: i
        for i, (token, kind) in enumerate(zip(tokens, fields[_KEYS.TOKEN_TYPE], strict=True))
        if kind != gguf.TokenType.UNUSED and i not in added
    }
    if content["merges"] is None:
        tokenizer["model"]["merges"] = [merge.split(" ") for merge in fields[_KEYS.MERGES]]
    else:
        tokenizer["model"]["merges"] = _merges(tokens, *content["merges"])
    settings = content["settings"] | {"tokenizer_class": GENERIC_TOKENIZER}
    if names := [name for name in content["templates"] if template_key(name) in fields]:
        settings["chat_template"] = [
            {"name": x, "template": fields[template_key(x)]} for x in names
        ]
    files = {
        "tokenizer.json": tokenizer,
        "tokenizer_config.json": settings,
        "generation_config.json": content["generation"],
    }
    for name, value in files.items():
        (folder / name).write_text(json.dumps(value, ensure_ascii=False), "utf-8")


def _read(fields: Mapping[str, Any]) -> dict[str, Any]:
    if KEY not in fields:
        raise ValueError(f"The GGUF file has no {KEY}. jaxcomp reads only the files that it wrote.")
    try:
        content = json.loads(lzma.decompress(base64.b85decode(fields[KEY])))
    except (ValueError, lzma.LZMAError) as error:
        raise ValueError(f"The GGUF file's {KEY} is damaged: {error}.") from None
    if content["version"] > VERSION:
        raise ValueError(
            f"The GGUF file's {KEY} has version {content['version']}, and this release reads up "
            f"to {VERSION}. Upgrade jaxcomp."
        )
    return content


def _cuts(merges: Sequence[Sequence[str]], vocabulary: Mapping[str, int]) -> list[list[int]]:
    """For each merge, the step from the last result's id to its own, and where its halves meet."""
    ids = [vocabulary[left + right] for left, right in merges]
    steps = [new - old for old, new in zip([0, *ids], ids, strict=False)]
    return [steps, [len(left) for left, _ in merges]]


def _merges(tokens: Sequence[str], steps: Sequence[int], cuts: Sequence[int]) -> list[list[str]]:
    merges, at = [], 0
    for step, cut in zip(steps, cuts, strict=True):
        at += step
        merges.append([tokens[at][:cut], tokens[at][cut:]])
    return merges
