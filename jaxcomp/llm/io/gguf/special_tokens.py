"""How llama.cpp treats special tokens: those that start a text, end an answer, or take spaces."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import gguf

from jaxcomp.llm.io.gguf.splitting import Json

_KEYS = gguf.Keys.Tokenizer
# llama.cpp stops at these whatever the file says, so they need none of its three places.
_KNOWN_STOPS = {
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>", "<|im_end|>", "<|end|>"),
    *("<|return|>", "<|call|>", "<end_of_turn>", "<end_of_utterance>", "<eos>", "<turn|>"),
    "<|tool_response>",
}
# Gemma 4's marks of thoughts and tool calls. llama.cpp looks for them in the printed answer.
PRINTED = {
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"),
    *("<|tool_response>", "<tool_response|>", '<|"|>'),
}
# In a model with such a name, all added tokens but these swallow the spaces that follow them.
_PHI3, _PHI3_PLAIN = re.compile(r"(phi)-?(3)", re.IGNORECASE), {"<unk>", "<s>", "<|endoftext|>"}


def keys(
    codec: Any, tokens: Sequence[str], bos: Sequence[int], eos: Sequence[int], needs_start: bool
) -> dict[str, int | bool]:
    """The ids of the special tokens, and whether they are added to a text.

    Args:
      codec: transformers' tokenizer.
      tokens: the text of each id.
      bos: the ids that any of the model's files gives for the start token.
      eos: those of all the stop tokens.
      needs_start: whether the model needs a start token, even if its tokenizer adds none.
    """
    if not eos:
        raise ValueError(
            "it has no stop token, and llama.cpp would take an ordinary token for one. Set "
            "eos_token_id in generation_config.json"
        )
    own = {kind: getattr(codec, f"{kind}_token_id") for kind in ("bos", "eos", "unk", "pad")}
    own = {kind: i for kind, i in own.items() if i is not None and i < len(tokens)}
    before, after = _added(codec)
    if len(before) > 1 or len(after) > 1:
        raise ValueError(
            f"it adds {len(before)} tokens before a text and {len(after)} after it, and llama.cpp "
            "adds at most one of each"
        )
    # The tokenizer's own come before the configs', since a chat template spells them.
    start = before[0] if before else own.get("bos", [*bos, *eos][0])
    end = after[0] if after else own.get("eos", eos[0])
    others = [i for i in eos if i != end]
    unknown = [i for i in others if tokens[i] not in _KNOWN_STOPS]
    if len(unknown) > 2:
        raise ValueError(
            f"beside {tokens[end]!r} it stops at {', '.join(repr(tokens[i]) for i in unknown)}, "
            "and a file has room for only two of those. Shorten eos_token_id in "
            "generation_config.json"
        )
    # A known one is written too if there is room, but not as the token that ends a turn.
    places = (_KEYS.EOT_ID, _KEYS.EOM_ID) if unknown else (_KEYS.EOM_ID,)
    return {
        _KEYS.BOS_ID: start,
        _KEYS.EOS_ID: end,
        **dict(zip(places, dict.fromkeys(unknown + others), strict=False)),
        **{key: own[x] for x, key in (("unk", _KEYS.UNK_ID), ("pad", _KEYS.PAD_ID)) if x in own},
        _KEYS.ADD_BOS: bool(before) or needs_start,
        _KEYS.ADD_EOS: bool(after),
    }


def model_name(name: str, added: Sequence[Json]) -> str:
    """Returns a name that mentions Phi-3 only if the added tokens are like Phi-3's.

    llama.cpp has no other sign of those, and fails to load a file that has the name without them.
    """
    if _is_like_phi3(added):
        return name if _PHI3.search(name) else f"{name} (Phi-3)"
    return _PHI3.sub(r"\1 \2", name)


def _is_like_phi3(added: Sequence[Json]) -> bool:
    plain = {x["content"] for x in added if not x["rstrip"]}
    return plain == _PHI3_PLAIN and any(x["content"] == "</s>" for x in added)


def differences(
    codec: Any, added: Sequence[Json], tokens: Sequence[str], adds_start: bool
) -> Iterator[str]:
    """The kinds of text on which llama.cpp finds other special tokens than transformers."""
    strips = ["lstrip"] if _is_like_phi3(added) else ["lstrip", "rstrip"]
    ordinary = {*_KNOWN_STOPS, "</s>"}.intersection(tokens) - {x["content"] for x in added}
    kinds = {
        "spaces beside {}": [x["content"] for x in added if any(x[side] for side in strips)],
        "words that contain {}": [x["content"] for x in added if x["single_word"]],
        "{}, beyond vocab_size": [x["content"] for x in added if x["id"] >= len(tokens)],
        "{}, which it takes for a stop token": sorted(ordinary),
    }
    for kind, found in kinds.items():
        if found:
            yield kind.format(repr(found[0]) + f" and {len(found) - 1} more" * (len(found) > 1))
    if adds_start and not _added(codec)[0]:
        yield "the start of a text, where it adds the start token that the model needs"


def _added(codec: Any) -> tuple[list[int], list[int]]:
    """The tokens that the tokenizer puts before a text, and after it."""
    found = codec("a 1.", return_special_tokens_mask=True)
    ids, added = found["input_ids"], found["special_tokens_mask"]
    start = added.index(0) if 0 in added else len(ids)
    return ids[:start], [i for i, is_added in zip(ids, added, strict=True) if is_added][start:]
