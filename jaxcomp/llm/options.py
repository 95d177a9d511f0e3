"""The options of `quantize`, `compress`, `plan`, `evaluate` and `generate`. It needs no JAX."""

# ruff: noqa: RUF009  `described` returns a field, and not a shared default.

import dataclasses
import decimal
import numbers
import os
import re
import typing
from collections.abc import Iterable, Mapping

from jaxcomp.numerics import schemes
from jaxcomp.ptq.options import RecipeOptions, described, listed
from jaxcomp.spelling import option

# A folder, or a name on the Hugging Face Hub.
Model = str | os.PathLike[str]
# A file, or an iterable of strings, chats, records or token arrays.
Text = str | os.PathLike[str] | Iterable[object]

_T = typing.TypeVar("_T")
PLATFORMS = "cpu", "gpu", "tpu"
WINDOWS = 32
FILES = "plain text, or of records in JSON, JSON Lines, CSV, TSV or Parquet"
_COLUMN = "the field of a record that holds its text, chat or tokens"
_LAST_SEED = 2**31 - 1
_TUNE_STEPS = 128
RATE = 2e-3
DIMENSIONS = "mlp", "heads", "residual", "experts", "blocks"
_DEFAULT_SCHEMES = {"compressed-tensors": "w4a16", "gguf": "q4_k"}
_SIZE = re.compile(r"(\d*\.?\d+) ?(?:([KMGT])(i?)B|B)", re.IGNORECASE)


def parse_size(size: float | str, what: str = "A memory limit") -> int:
    """Returns the bytes of a size such as "8GiB" or "1.5 GB"."""
    count = int(size) if isinstance(size, float) and size.is_integer() and size > 1e3 else size
    if isinstance(size, str) and (match := _SIZE.fullmatch(size.strip())):
        power = " KMGT".index((match[2] or " ").upper())
        count = int(decimal.Decimal(match[1]) * (1024 if match[3] else 1000) ** power)
    if not isinstance(count, int) or count <= 0:
        raise ValueError(f"{what} is a size such as 8GiB or 1.5GB, not {size!r}.")
    return count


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

    _TEXT: typing.ClassVar[str] = "calibration"

    format: str | None = described(
        None,
        "the kind of output (default: the one that stores the scheme; gguf's own default is q4_k)",
        choices=tuple(_DEFAULT_SCHEMES),
    )
    size: int | str | None = described(
        None,
        "choose each layer's scheme, so that the weights take this much, such as 4.5GB",
        "SIZE",
    )
    bits: float | None = described(
        None,
        "in place of a size, the mean bits of a quantized weight, scales included",
        "B",
        least=1,
        most=16,
    )
    embedding: bool | None = described(
        None, "quantize the embedding and lm_head too (default: on for gguf)"
    )
    kv_cache: str | None = described(
        None, "store static scales for a key-value cache of this type", choices=("fp8",)
    )
    tune: bool = described(
        False, "then tune each block's codes and scales by gradient, against the float model"
    )
    tune_steps: int | None = described(
        None, f"the steps for each block (default: {_TUNE_STEPS})", "N", least=1
    )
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
        if self.column is not None and getattr(self, self._TEXT) is None:
            raise ValueError(
                f"{option('column')} names a column of {option(self._TEXT)}, which is not given."
            )
        if not isinstance(self.rules, str | Mapping):
            object.__setattr__(self, "rules", tuple(self.rules))  # It may be an iterator.
        if self.size is not None:
            object.__setattr__(self, "size", parse_size(self.size, option("size")))
        if self.tune_steps is not None and not self.tune:
            raise ValueError(f"{option('tune_steps')} needs {option('tune', True)}.")
        if self.tune and self.layer_parallel:
            raise ValueError(
                f"{option('tune', True)} makes up for the errors of earlier blocks, so it does "
                f"not go with {option('layer_parallel', True)}."
            )
        if self.format not in (None, *_DEFAULT_SCHEMES):
            known = " or ".join(_DEFAULT_SCHEMES)
            raise ValueError(f"Unknown format {self.format!r}. Choose {known}.")
        if self.kv_cache not in (None, "fp8"):
            raise ValueError(f"{option('kv_cache')} can only be fp8, not {self.kv_cache!r}.")
        if self.kv_cache is not None and self.output == "gguf":
            raise ValueError(
                f"A GGUF has no place for {option('kv_cache')}. llama.cpp quantizes its cache at "
                "run time, with --cache-type-k and --cache-type-v."
            )
        deciding = "size", "bits", "scheme", "group_size"
        given = [option(name) for name in deciding if getattr(self, name) is not None]
        if self.has_target and given[1:]:
            raise ValueError(
                f"{given[0]} chooses each layer's scheme, so it does not go with {given[1]}. "
                f"{option('rules')} fixes that of some layers."
            )

    @property
    def output(self) -> str:
        """The kind of output."""
        return self.format or schemes.output_of(schemes.spelled(self.scheme))

    @property
    def default_scheme(self) -> str:
        return _DEFAULT_SCHEMES[self.output]

    @property
    def tuning(self) -> int:
        return self.tune * (self.tune_steps or _TUNE_STEPS)

    @property
    def has_target(self) -> bool:
        return self.size is not None or self.bits is not None

    @property
    def quantizes_tables(self) -> bool:
        return self.output == "gguf" if self.embedding is None else self.embedding


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    """What `compress` takes beside the options of `quantize`."""

    keep: float | None = described(
        None,
        "the share of the blocks' parameters that stays, such as 0.75, in place of a size",
        "SHARE",
        least=0,
        most=1,
    )
    prune: str | Iterable[str] = described(
        (),
        f"what may shrink, in equal shares: any of {', '.join(DIMENSIONS)} (default: experts if "
        "the model has some, otherwise mlp)",
        "WHAT",
    )
    data: Text | None = described(
        None, f"the text to train on: a file of {FILES} (default: the model writes it)", "FILE"
    )
    steps: int | None = described(
        None, "of training (default: 300 on a CPU, otherwise 1000)", "N", least=5
    )
    batch: int | None = described(
        None,
        "sequences in a step, on all devices together (default: 512 tokens for each CPU, otherwise "
        "4096 for each device)",
        "N",
        least=1,
    )
    rate: float = described(RATE, "Adafactor's first learning rate", "R", least=1e-7, most=1)
    coreset: float | None = described(
        None,
        "read more text, and train on this share of it, drawn by the student's error",
        "SHARE",
        least=0.01,
        most=1,
    )
    gradient_bits: int | None = described(
        None,
        "send gradients between hosts as codes of this many bits; each then holds a whole model",
        "B",
        least=2,
        most=8,
    )


def _unused(value: _T) -> _T:
    return dataclasses.field(default=value, init=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompressOptions(TrainingOptions, JobOptions):
    """The options of `compress`."""

    _TEXT: typing.ClassVar[str] = "data"

    size: int | str | None = described(
        None, "prune until the weights take this much, such as 4.5GB", "SIZE"
    )
    samples: int | None = described(
        None,
        "sequences that GPTQ calibrates on (default: 32 on a CPU, otherwise 512)",
        "N",
        least=1,
    )
    seed: int = described(
        0, "for the order of the text, and any that the model writes", "N", least=0, most=_LAST_SEED
    )
    bits: float | None = _unused(None)
    calibration: Text | None = _unused(None)
    layer_parallel: bool = _unused(False)

    def __post_init__(self) -> None:
        super().__post_init__()
        given = [self.prune] if isinstance(self.prune, str) else self.prune
        names = tuple(
            dict.fromkeys(x for each in given for x in re.findall(r"[^,\s]+", each.lower()))
        )
        object.__setattr__(self, "prune", names)
        if unknown := [name for name in names if name not in DIMENSIONS]:
            raise ValueError(
                f"{option('prune')} takes {', '.join(DIMENSIONS)}, not {unknown[0]!r}."
            )
        if (self.keep is None) == (self.size is None):
            raise ValueError(
                f"Give one budget: {option('keep', 0.75)} for a share of the blocks' parameters, "
                f"or {option('size', '4.5GB')}."
            )

    @property
    def has_target(self) -> bool:
        return False

    def quantizing(self) -> JobOptions:
        """Those for quantizing the pruned model."""
        shared = {each.name: getattr(self, each.name) for each in listed(JobOptions)}
        shared.update(calibration=self.data, size=None, restart=False)
        return JobOptions(**shared)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlanOptions(TrainingOptions, JobOptions):
    """The options of `plan`. With any of `TrainingOptions`, it is of `compress`."""

    def __post_init__(self) -> None:
        if self.compressing() is not None:
            return
        if self.size is not None and self.scheme is not None:
            raise ValueError(
                f"In quantize, {option('size')} does not go with {option('scheme')}. To plan "
                f"compress, add {option('steps')}."
            )
        super().__post_init__()

    def compressing(self) -> CompressOptions | None:
        def is_given(name: str, default: object) -> bool:
            value = getattr(self, name)
            return value is not None if default is None else bool(value) and value != default

        own = [each.name for each in listed(TrainingOptions) if is_given(each.name, each.default)]
        if not own:
            return None
        names = {each.name for each in listed(CompressOptions)}
        for each in listed(JobOptions):
            if each.name not in names and is_given(each.name, each.default):
                raise ValueError(
                    f"{option(own[0])} is an option of compress, and {option(each.name)} is not."
                )
        return CompressOptions(**{name: getattr(self, name) for name in names})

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
