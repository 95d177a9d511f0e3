"""The tokens with which llama.cpp starts a text and ends an answer."""

from collections.abc import Sequence
from typing import Any

import gguf

_KEYS = gguf.Keys.Tokenizer
# llama.cpp stops at these whatever the file says, so they need none of its three places.
_KNOWN_STOPS = {
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>", "<|im_end|>", "<|end|>"),
    *("<|return|>", "<|call|>", "<end_of_turn>", "<end_of_utterance>", "<eos>", "<turn|>"),
    "<|tool_response>",
}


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
        _KEYS.ADD_BOS: bool(before) or (needs_start and bool(bos)),
        _KEYS.ADD_EOS: bool(after),
    }


def _added(codec: Any) -> tuple[list[int], list[int]]:
    """The tokens that the tokenizer puts before a text, and after it."""
    found = codec("a 1.", return_special_tokens_mask=True)
    ids, added = found["input_ids"], found["special_tokens_mask"]
    start = added.index(0) if 0 in added else len(ids)
    return ids[:start], [i for i, is_added in zip(ids, added, strict=True) if is_added][start:]
