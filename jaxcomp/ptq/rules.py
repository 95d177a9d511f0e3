"""Gives each layer its format: by the first rule that names it, or else by the recipe's scheme."""

import dataclasses
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from jaxcomp.numerics import schemes
from jaxcomp.numerics.catalog import SCHEMES
from jaxcomp.numerics.formats import Format
from jaxcomp.spelling import option

GROUP_SIZES = 128, 64, 32
_SMALLEST_GROUP = 16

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


def label(format_: Format) -> str:
    """The text that `parse` reads as this format, such as "q4_k" or "w4a16:64"."""
    if not is_open(SCHEMES[format_.name]) or is_open(format_):
        return format_.name
    return f"{format_.name}:{format_.group_size or format_.scales}"


def is_open(format_: Format) -> bool:
    """Whether it has groups whose size is yet to be chosen."""
    return format_.scales == "group" and format_.group_size is None


def parse(text: object) -> Format:
    """Reads the name of a scheme, which a colon and a group size may follow."""
    name, colon, size = str(text).strip().partition(":")
    group_size = int(size) if size.isdecimal() else size.lower()
    return grouped(named(name), group_size if colon else None)


def named(name: object) -> Format:
    if (known := schemes.spelled(name)) not in SCHEMES:
        raise ValueError(schemes.unknown(name))
    return SCHEMES[known]


def grouped(format_: Format, size: object) -> Format:
    """Returns a scheme's format with this group size, which may be "channel" or None."""
    if size in (None, format_.group_size or format_.scales) and size != "group":
        return format_
    if not is_open(format_):
        own = f"{format_.group_size} inputs" if format_.group_size else format_.scales
        raise ValueError(f"{format_.name} has a scale per {own}, so it takes no group size.")
    if size == "channel":
        return dataclasses.replace(format_, scales="channel")
    if type(size) is not int or size <= 0:
        raise ValueError(f"The group size is a positive number or 'channel', not {size!r}.")
    return dataclasses.replace(format_, group_size=size)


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


def for_width(format_: Format, inputs: int) -> Format:
    """Chooses a group size that divides this many inputs, if the format's is open."""
    if not is_open(format_):
        return format_
    most, least = GROUP_SIZES[0], _SMALLEST_GROUP
    # Multiples of 8 fill whole words, as the kernels need.
    others = *range(most, least - 1, -8), *range(most, least - 1, -1)
    sizes = (*GROUP_SIZES, *others) if inputs > most else GROUP_SIZES
    return grouped(format_, next((size for size in sizes if inputs % size == 0), inputs))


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
