"""Has a model answer one prompt."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxcomp.llm.data import layouts
from jaxcomp.llm.data.tokenizer import Tokenizer
from jaxcomp.llm.io.reader import Checkpoint
from jaxcomp.llm.models import generation
from jaxcomp.llm.options import GenerateOptions
from jaxcomp.spelling import option

Prompt = str | Sequence[Mapping[str, Any]]


def answer(checkpoint: Checkpoint, prompt: Prompt, options: GenerateOptions) -> str:
    """Returns the text that follows a prompt, up to a stop token."""
    tokenizer = Tokenizer(checkpoint)
    if not (ids := _encode(tokenizer, prompt, options.raw)):
        raise ValueError("The prompt is empty.")
    steps = generation.continuation(
        checkpoint.config,
        checkpoint.lazy_params(),
        np.array([ids], np.int32),
        options.max_tokens,
        options.temperature,
        jax.random.key(options.seed),
    )
    new = []
    for (token,) in steps:
        if token in tokenizer.stops:
            break
        new.append(int(token))
    # A token's text can depend on the one before it, as a leading space does.
    whole, start = tokenizer.decode(ids + new), tokenizer.decode(ids)
    return whole[len(start) :] if whole.startswith(start) else tokenizer.decode(new)


def _encode(tokenizer: Tokenizer, prompt: Prompt, raw: bool) -> list[int]:
    if not isinstance(prompt, str):
        if not isinstance(prompt, Sequence) or not all(isinstance(m, dict) for m in prompt):
            raise TypeError("The prompt must be one string, or a list of messages.")
        if raw:
            raise ValueError(f"Messages need the chat template. Leave out {option('raw', True)}.")
        chat = layouts.content(list(prompt), None)
        if not isinstance(chat, layouts.Chat):
            return []
        return tokenizer.encode_chat(chat.messages, prompt=True)
    if raw or not tokenizer.has_template:
        return tokenizer.encode(prompt, special_tokens=True)
    if tokenizer.start and prompt.startswith(tokenizer.start):
        raise ValueError(
            f"The prompt begins with the start token {tokenizer.start}. Pass {option('raw', True)} "
            "if it has been through the chat template, and otherwise leave the token out."
        )
    return tokenizer.encode_chat([{"role": "user", "content": prompt}], prompt=True)
