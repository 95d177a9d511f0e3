"""Gives each layer its format: by the first rule that names it, or else by the recipe's scheme."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from jaxcomp.numerics import schemes
from jaxcomp.numerics.catalog import SCHEMES, for_width, label, parse
from jaxcomp.numerics.formats import Format
from jaxcomp.spelling import option

GivenRules = str | Iterable[str] | Iterable[tuple[str, str]] | Mapping[str, str]


class Rule(NamedTuple):
    """A pattern for layers' names, and their format. Its group size may still be open."""

    pattern: str
    format: Format

    def __str__(self) -> str:
        return f"{self.pattern}={label(self.format)}"


class Choice(NamedTuple):
    """A layer's format, or None for float. `note` says why, if it is not the one asked for."""

    format: Format | None
    note: str | None = None


def read(given: GivenRules) -> tuple[Rule, ...]:
    """Reads texts such as "down_proj=w8a16", pairs, or a mapping from patterns to schemes."""
    listed = [given] if isinstance(given, str) else given
    found = []
    for each in listed.items() if isinstance(listed, Mapping) else listed:
        pair = each.rsplit("=", 1) if isinstance(each, str) else each
        if isinstance(each, str) and re.search(r"=[\w:-]+[, ;]+\S+=", each):
            raise ValueError(f"{each!r} holds several rules. Give each of {option('rules')} apart.")
        if not isinstance(pair, list | tuple) or len(pair) != 2 or not str(pair[0]).strip():
            raise ValueError(
                f"Each of {option('rules')} is PATTERN=SCHEME, such as down_proj=w8a16, "
                f"not {each!r}."
            )
        found.append(Rule(str(pair[0]).strip(), parse(pair[1])))
    return tuple(found)


def first_matches(
    rules: Iterable[Rule], matching: Callable[[str], Collection[str]]
) -> dict[str, Rule]:
    """Returns the rule of each layer that has one, given what finds a pattern's layers."""
    found: dict[str, Rule] = {}
    for rule in rules:
        if not (new := [name for name in sorted(matching(rule.pattern)) if name not in found]):
            raise ValueError(
                f"The rule {rule} would change nothing: its layers stay float, or an earlier rule "
                "has them. The first rule that matches a layer decides."
            )
        found |= dict.fromkeys(new, rule)
    return found


def nearest(asked: Format, inputs: int) -> Choice:
    """That format or, if its block does not divide the inputs, the first fallback whose does."""
    format_ = for_width(asked, inputs)
    if inputs % format_.block == 0:
        return Choice(format_)
    fallback = schemes.TABLE[asked.name].fallback
    found = None if fallback is None else nearest(SCHEMES[fallback], inputs).format
    outcome = "float" if found is None else label(found)
    return Choice(found, f"{_misfit(format_, inputs)}, so it is {outcome}")


def choose(layer: str, inputs: int, rule: Rule | None, default: Format) -> Choice:
    """A rule's format must fit, since the user named it for this layer."""
    choice = nearest(default if rule is None else rule.format, inputs)
    if rule is not None and choice.note is not None:
        fits = nearest(SCHEMES[rule.format.name], inputs).format
        hint = "" if fits is None else f" {label(fits)} would fit."
        raise ValueError(
            f"The rule {rule} names {layer}, but {_misfit(rule.format, inputs)}.{hint}"
        )
    return choice


def _misfit(format_: Format, inputs: int) -> str:
    return f"{label(format_)}'s blocks of {format_.block} do not divide {inputs} inputs"
