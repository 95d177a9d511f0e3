"""The options of `quantize`, `plan`, `evaluate` and `generate`. It needs no JAX."""

# ruff: noqa: RUF009  `described` returns a field, and not a shared default.

import dataclasses
import numbers
import os
import typing
from collections.abc import Iterable

from jaxcomp.ptq.options import RecipeOptions, described, listed
from jaxcomp.spelling import option

# A folder, or a name on the Hugging Face Hub.
Model = str | os.PathLike[str]
# A file, or an iterable of strings, chats, records or token arrays.
Text = str | os.PathLike[str] | Iterable[object]

PLATFORMS = "cpu", "gpu", "tpu"
WINDOWS = 32
FILES = "plain text, or of records in JSON, JSON Lines, CSV, TSV or Parquet"
_COLUMN = "the field of a record that holds its text, chat or tokens"
_LAST_SEED = 2**31 - 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class CommonOptions:
    """What every verb takes. Making a list of options checks the ranges of its numbers."""

    revision: str | None = described(
        None, "the branch, tag or commit of a model on the Hub (default: main)", "REF"
    )
    quiet: bool = described(False, "show no progress, and no messages but warnings")

    def __post_init__(self) -> None:
        from jaxcomp.numerics.counts import whole_number  # It imports JAX.

        for each in listed(type(self)):
            value, least = getattr(self, each.name), each.description.least
            if least is None or (value is None and each.default is None):
                continue
            if int in (each.type, *typing.get_args(each.type)):
                value = whole_number(option(each.name), value, int(least))
                object.__setattr__(self, each.name, value)  # JSON takes no NumPy integer.
            elif not isinstance(value, numbers.Real):
                raise TypeError(f"{option(each.name)} must be a number, not {value!r}.")
            if objection := each.description.objection(value):
                raise ValueError(f"{option(each.name)} {objection}, not {value}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class JobOptions(CommonOptions, RecipeOptions):
    """The options of `quantize`."""

    calibration: Text | None = described(
        None, f"the text to calibrate on: a file of {FILES} (default: the model writes it)", "FILE"
    )
    column: str | None = described(None, _COLUMN, "NAME")
    samples: int | None = described(
        None, "calibration sequences (default: 32 on a CPU, otherwise 512)", "N", least=1
    )
    length: int | None = described(
        None, "tokens in each (default: 512 on a CPU, otherwise 2048)", "L", least=2
    )
    ignore: str | Iterable[str] = described(
        (), "layers to leave float, such as `down_proj`, `layers.0.*` or `re:.*mlp`", "PATTERN"
    )
    seed: int = described(0, "for the text that the model writes", "N", least=0, most=_LAST_SEED)
    devices: int | None = described(
        None, "how many to use, on all hosts together (default: every accelerator)", "N", least=1
    )
    hosts: int = described(1, "how many processes share the job", "N", least=1)
    layer_parallel: bool = described(False, "give each device a block of its own")
    memory_limit: int | str | None = described(
        None,
        "for each device, or on a CPU for the process, such as 8GiB (default: detected)",
        "SIZE",
    )
    host_memory_limit: int | str | None = described(
        None, "the same for each process (default: detected)", "SIZE"
    )
    restart: bool = described(False, "discard saved progress, and start again")

    def __post_init__(self) -> None:
        super().__post_init__()
        patterns = (self.ignore,) if isinstance(self.ignore, str) else tuple(self.ignore)
        object.__setattr__(self, "ignore", patterns)
        if self.column is not None and self.calibration is None:
            raise ValueError(
                f"{option('column')} names a column of {option('calibration')}, which is not given."
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlanOptions(JobOptions):
    """The options of `plan`."""

    platform: str | None = described(
        None, "plan for a usual machine of this kind (default: this machine)", choices=PLATFORMS
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluateOptions(CommonOptions):
    """The options of `evaluate`."""

    reference: Model | None = described(
        None, "the model to compare with, usually the float one", "MODEL"
    )
    column: str | None = described(None, _COLUMN, "NAME")
    windows: int | None = described(
        None, f"sequences to score (default: up to {WINDOWS})", "N", least=1
    )
    length: int = described(512, "tokens in each", "L", least=2)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GenerateOptions(CommonOptions):
    """The options of `generate`."""

    max_tokens: int = described(128, "the longest answer", "N", least=1)
    temperature: float = described(0.0, "for sampling, where 0 is greedy", "T", least=0, most=100)
    seed: int = described(0, "for sampling", "N", least=0, most=_LAST_SEED)
    raw: bool = described(False, "continue the prompt, without the chat template")
