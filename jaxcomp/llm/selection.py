"""Decides which of a language model's layers are quantized."""

import re
from collections.abc import Iterable

from jaxcomp.graph import paths
from jaxcomp.llm.models.spec import Spec
from jaxcomp.llm.progress import LOG
from jaxcomp.spelling import option


def layers(
    spec: Spec, ignore: Iterable[str], fused: list[tuple[str, ...]], servable: bool = True
) -> list[str]:
    """Returns the blocks' layers that are not ignored, nor fused with one that is."""
    ignored = {name for pattern in ignore for name in matching(spec, pattern)}
    partners = {
        name for group in fused if not ignored.isdisjoint(group) for name in group
    } - ignored
    if partners and servable:
        kinds = ", ".join(sorted({name.rpartition(".")[2] for name in partners}))
        LOG.warning("Leaving %s float too, where vLLM fuses them with an ignored layer.", kinds)
        ignored |= partners
    elif partners:
        LOG.warning(
            "The saved progress splits layers that vLLM fuses. For vLLM, pass %s.",
            option("restart", True),
        )
    if not (chosen := [name for name in spec.layers() if name not in ignored]):
        raise ValueError(f"{option('ignore')} leaves no layer to quantize.")
    return chosen


def tables(spec: Spec, ignore: Iterable[str]) -> list[str]:
    """Returns those of `spec.tables()` that are not ignored."""
    ignored = {name for pattern in ignore for name in matching(spec, pattern)}
    return [name for name in spec.tables() if name not in ignored]


def matching(spec: Spec, pattern: str) -> set[str]:
    """Returns the layers that a pattern names. A tied head stands for the embedding."""
    names = [*spec.layers(), spec.names.embedding, spec.names.head, *spec.floats()]
    found = _matching(pattern, names)
    return found | {spec.names.embedding} if spec.tied and spec.names.head in found else found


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
