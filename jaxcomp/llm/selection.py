"""Decides which of a language model's layers are quantized."""

import re
from collections.abc import Iterable

from jaxcomp.graph import paths
from jaxcomp.llm.io import serving
from jaxcomp.llm.models.dense import Dense
from jaxcomp.llm.models.spec import Spec
from jaxcomp.llm.progress import LOG
from jaxcomp.spelling import option


def select(
    spec: Spec, patterns: Iterable[str], servable: bool = True
) -> tuple[dict[str, Dense], list[str]]:
    """Returns the layers to quantize, and the names of those that stay float."""
    layers, head = spec.layers(), spec.names.head
    names, ignored = [*layers, head], {head}
    for pattern in patterns:
        ignored |= _matching(pattern, [*names, *spec.floats()])
    if (partners := serving.partners(spec, ignored)) and servable:
        kinds = ", ".join(sorted({name.rpartition(".")[2] for name in partners}))
        LOG.warning("Leaving %s float too, where vLLM fuses them with an ignored layer.", kinds)
        ignored |= partners
    elif partners:
        LOG.warning(
            "The saved progress splits layers that vLLM fuses. For vLLM, pass %s.",
            option("restart", True),
        )
    if not (chosen := {name: layer for name, layer in layers.items() if name not in ignored}):
        raise ValueError(f"{option('ignore')} leaves no layer to quantize.")
    return chosen, [name for name in names if name in ignored]


def _matching(pattern: str, names: list[str]) -> set[str]:
    if not pattern.startswith("re:"):
        return paths.matching(pattern, names, separator=".")
    try:
        found = set(filter(re.compile(pattern.removeprefix("re:")).match, names))
    except re.error as error:
        raise ValueError(f"The pattern {pattern!r} is not a regular expression: {error}.") from None
    if not found:
        raise ValueError(
            f"The pattern {pattern!r} matches no layer of the text model, and all else is copied. "
            f"Names are like {names[0]}."
        )
    return found
