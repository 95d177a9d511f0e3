"""The options of a recipe, listed once for the keywords, the flags and the docs. It needs no JAX.

A list of options is a keyword-only dataclass whose fields are made by `described`. A function
takes them as `**options` under `@takes(TheList)`, and the command makes a flag of each.
"""

import dataclasses
import difflib
import functools
import inspect
import re
import textwrap
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, ParamSpec, TypeVar

from jaxcomp.numerics import schemes

_P = ParamSpec("_P")
_T = TypeVar("_T")
_PLACEHOLDER = re.compile(r"^( +)\*\*options:.*$", re.MULTILINE)


class Description(NamedTuple):
    """What is known of an option beside its type and its default.

    Attributes:
      help: a phrase that reads well for both the keyword and the flag.
      metavar: what stands for the value in the command's help.
      choices: all its values, if it is a name.
      least: its lowest value, if it is a number.
      most: its highest.
    """

    help: str
    metavar: str | None = None
    choices: tuple[str, ...] = ()
    least: float | None = None
    most: float | None = None

    def objection(self, number: float) -> str | None:
        """Says what a number must be, if it is out of range."""
        if self.least is None:
            return None
        if self.most is None:
            return None if number >= self.least else f"must be at least {self.least}"
        within = self.least <= number <= self.most
        return None if within else f"must be from {self.least} to {self.most}"


class Option(NamedTuple):
    """One field of a list of options."""

    name: str
    type: Any
    default: object
    description: Description

    @property
    def help(self) -> str:
        """Its help, which ends with the default if that is a name or a number."""
        plain = type(self.default) in (str, int, float)
        return self.description.help + (f" (default: {self.default})" if plain else "")


def described(
    default: _T,
    help: str,
    metavar: str | None = None,
    *,
    choices: tuple[str, ...] = (),
    least: float | None = None,
    most: float | None = None,
) -> _T:
    """Returns a dataclass field that carries its `Description`."""
    description = Description(help, metavar, choices, least, most)
    return dataclasses.field(default=default, metadata={Description: description})


def listed(options: type) -> list[Option]:
    """Returns the options of such a dataclass, in order."""
    return [
        Option(field.name, field.type, field.default, field.metadata[Description])
        for field in dataclasses.fields(options)
        if field.init
    ]


def takes(options: type) -> Callable[[Callable[_P, _T]], Callable[_P, _T]]:
    """Spells out a function's `**options` as the fields of a dataclass.

    They appear in its signature, and in its docstring in place of the line `**options: ...`. Any
    other keyword raises a TypeError that gives the nearest name.
    """

    def decorate(function: Callable[_P, _T]) -> Callable[_P, _T]:
        signature, fields = inspect.signature(function), listed(options)
        *own, rest = signature.parameters.values()
        added = [
            inspect.Parameter(
                each.name, rest.KEYWORD_ONLY, default=each.default, annotation=each.type
            )
            for each in fields
        ]
        signature = signature.replace(parameters=[*own, *added])

        @functools.wraps(function)
        def checked(*args: _P.args, **kwargs: _P.kwargs) -> _T:
            for name in kwargs:
                if name not in signature.parameters:
                    near = difflib.get_close_matches(name, signature.parameters, 1)
                    hint = f" Did you mean {near[0]!r}?" if near else ""
                    raise TypeError(
                        f"{function.__name__}() got an unexpected keyword argument {name!r}.{hint}"
                    )
            return function(*args, **kwargs)

        checked.__signature__ = signature  # type: ignore[attr-defined]
        if function.__doc__ is not None:
            checked.__doc__ = _PLACEHOLDER.sub(
                lambda line: "\n".join(_entry(each, line[1]) for each in fields), function.__doc__
            )
        return checked

    return decorate


def _entry(option: Option, indent: str) -> str:
    """An option's lines under `Args:`."""
    choices = ", ".join(f'"{choice}"' for choice in option.description.choices)
    text = f"{option.name}: {option.help}." + (f" One of {choices}." if choices else "")
    return textwrap.fill(
        text, 100, initial_indent=indent, subsequent_indent=f"{indent}  ", break_on_hyphens=False
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecipeOptions:
    """How to quantize, as the user gave it. `Recipe.of` checks it and fills in the defaults."""

    scheme: str | None = described(
        None, "the number format (default: w4a16)", choices=tuple(schemes.TABLE)
    )
    rules: str | Iterable[str] | Mapping[str, str] = described(
        (),
        "another scheme for the layers that a pattern names, such as `down_proj=w8a16` or, with a "
        "group size, `mlp=w4a16:32`; the first match decides",
        "PATTERN=SCHEME",
    )
    method: str = described(
        "gptq", "how to round: by GPTQ, or each weight to its nearest code", choices=("gptq", "rtn")
    )
    group_size: int | Literal["channel"] | None = described(
        None,
        "how many inputs share a scale, or `channel` for all of them (default: a size that fits "
        "the layers, usually 128)",
        "G",
    )
    fast: bool = described(False, "skip the correction, and with it the float model's pass")
    act_order: bool | None = described(
        None, "round the most active inputs first (default: on with gptq)"
    )
    search: bool | None = described(
        None, "search each scale for the least weighted error (default: on with gptq)"
    )
    correction: float | None = described(
        None,
        "the share of earlier layers' error that each layer undoes, from 0 to 1 (default: 0.5 "
        "with gptq, but 0 in the fp8 schemes)",
        "ALPHA",
    )
    smooth: float | None = described(
        None,
        "SmoothQuant's strength, from 0 to 1 (default: 0.5 for w8a8, nvfp4 and mxfp4, otherwise 0)",
        "ALPHA",
    )
    damping: float | None = described(
        None,
        "what is added to the Hessian's diagonal, as a share of its mean (default: 0.01, or "
        "0.1 for a job that tunes; in FP4 and GGUF's types 0.2, or 0.6 with smoothing, and "
        "more for few tokens)",
        "D",
    )

    @property
    def default_scheme(self) -> str:
        return "w4a16"

    @property
    def tuning(self) -> int:
        """The steps for each block."""
        return 0
