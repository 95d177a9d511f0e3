"""Decides which of a language model's layers are quantized."""

import re
from collections.abc import Iterable

from jaxcomp.graph import paths
from jaxcomp.llm.checkpoint import prefix
from jaxcomp.llm.config import ATTENTION, MLP, Config
from jaxcomp.llm.progress import LOG

_HEAD = "lm_head"


def select(config: Config, patterns: Iterable[str]) -> tuple[dict[str, tuple[int, int]], list[str]]:
    """Returns the shapes of the layers to quantize, and the names of those that stay float."""
    blocks = [prefix(number) for number in range(config.depth)]
    shapes = {
        block + name: shape for block in blocks for name, shape in config.projections().items()
    }
    names, ignored = [*shapes, _HEAD], {_HEAD}
    for pattern in patterns:
        ignored |= _matching(pattern, names)
    if not (chosen := {name: shape for name, shape in shapes.items() if name not in ignored}):
        raise ValueError("--ignore leaves no layer to quantize.")
    fused = (
        [block + name for name in group] for block in blocks for group in (ATTENTION[:3], MLP[:2])
    )
    if any(len({name in ignored for name in group}) > 1 for group in fused):
        LOG.warning(
            "vLLM will not load this: it needs q, k and v, and gate and up, ignored together."
        )
    return chosen, [name for name in names if name in ignored]


def _matching(pattern: str, names: list[str]) -> set[str]:
    if not pattern.startswith("re:"):
        return paths.matching(pattern, names, separator=".")
    try:
        found = set(filter(re.compile(pattern.removeprefix("re:")).match, names))
    except re.error as error:
        raise ValueError(f"The pattern {pattern!r} is not a regular expression: {error}.") from None
    if not found:
        raise ValueError(f"The pattern {pattern!r} matches no layer. Names are like {names[0]}.")
    return found
