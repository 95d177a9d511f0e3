"""The settings of one quantization, checked and with their defaults filled in."""

import dataclasses
from collections.abc import Mapping
from typing import Literal

from jaxcomp.numerics import catalog, schemes
from jaxcomp.numerics.catalog import GROUP_SIZES
from jaxcomp.numerics.formats import Format
from jaxcomp.ptq import rules
from jaxcomp.ptq.options import RecipeOptions
from jaxcomp.ptq.rules import Rule
from jaxcomp.spelling import option
from pallas_kernels import backend
from pallas_kernels.backend import Implementation
from pallas_kernels.grids import FP8

CORRECTION = 0.5
SMOOTH = 0.5
DAMPING, _TUNED_DAMPING = 0.01, 0.1
_SMOOTHED = "w8a8", "nvfp4", "mxfp4"
# The kinds of scheme whose groups have 32 inputs at most.
_SMALL_GROUPS = "nvfp4", "mxfp4", "gguf"
# For those, heavy damping does as well on text like the calibration's, and much better on other
# text. Smoothing lowers the mean of the Hessian's diagonal, of which the damping is a share.
_HEAVY_DAMPING, _SMOOTHED_DAMPING, _HEAVY_PRIOR = 0.2, 0.6, 0.25

GroupSize = int | Literal["channel"] | None


@dataclasses.dataclass(frozen=True)
class Recipe:
    """See `jaxcomp.quantize`. `for_layers`, or each layer, chooses a `group_size` that is None.

    A new field needs a default that changes no result, or saved progress could not be resumed.

    Attributes:
      prior: what is added to the damping, for each input of a layer per token that it saw.
      tune: the steps for which a language model's job tunes each block, once it is solved.
    """

    scheme: str
    method: str
    group_size: GroupSize
    act_order: bool
    search: bool
    correction: float
    smooth: float
    damping: float
    implementation: Implementation | None
    rules: tuple[Rule, ...] = ()
    prior: float = 0
    tune: int = 0

    @classmethod
    def of(cls, options: RecipeOptions, implementation: Implementation | None = None) -> "Recipe":
        format_ = catalog.named(
            options.default_scheme if options.scheme is None else options.scheme
        )
        method, group_size, fast = options.method, options.group_size, options.fast
        correction, smooth, damping = options.correction, options.smooth, options.damping
        if method not in ("gptq", "rtn"):
            raise ValueError(f"Unknown method {method!r}. Choose gptq or rtn.")
        gptq = method == "gptq"
        if not gptq and (fast or options.act_order or correction):
            names = [option(name) for name in ("fast", "act_order", "correction")]
            raise ValueError("{}, {} and {} are options of gptq, not of rtn.".format(*names))
        if fast and correction:
            raise ValueError(
                f"{option('fast')} makes one pass, and {option('correction')} needs two. "
                "Choose one of them."
            )
        for name, value in (("correction", correction), ("smooth", smooth)):
            if value is not None and not 0 <= value <= 1:
                raise ValueError(f"{option(name)} must be from 0 (off) to 1, not {value}.")
        prior, smooth = 0.0, SMOOTH * (format_.name in _SMOOTHED) if smooth is None else smooth
        if damping is None and _has_small_groups(format_):
            damping, prior = _SMOOTHED_DAMPING if smooth else _HEAVY_DAMPING, _HEAVY_PRIOR
        damping = (_TUNED_DAMPING if options.tuning else DAMPING) if damping is None else damping
        if not 0 < damping <= 1:
            raise ValueError(f"{option('damping')} must be above 0 and at most 1, not {damping}.")
        catalog.grouped(format_, group_size)
        backend.check_name(implementation)
        # In float8 most inherited error is the rounding of inputs. A shift only fits that noise.
        corrects = gptq and not fast and format_.grid != FP8
        return cls(
            format_.name,
            method,
            group_size,
            act_order=gptq if options.act_order is None else options.act_order,
            search=gptq if options.search is None else options.search,
            correction=CORRECTION * corrects if correction is None else correction,
            smooth=smooth,
            damping=damping,
            implementation=implementation,
            rules=rules.read(options.rules),
            prior=prior,
            tune=options.tuning,
        )

    @property
    def format(self) -> Format:
        """That of the layers which no rule names. Its group size may still be open."""
        return catalog.grouped(catalog.named(self.scheme), self.group_size)

    @property
    def needs_data(self) -> bool:
        formats = self.format, *(rule.format for rule in self.rules)
        calibrated = any(each.calibrates_inputs for each in formats)
        return (
            self.method == "gptq" or self.search or self.smooth > 0 or calibrated or self.tune > 0
        )

    @property
    def smooths_by_rms(self) -> bool:
        """One rule serves all layers, since each layer's factors go into the one before."""
        return any(map(_has_small_groups, (self.format, *(rule.format for rule in self.rules))))

    @property
    def takes_group_size(self) -> bool:
        """Whether it has groups whose size the scheme does not fix."""
        return catalog.is_open(catalog.named(self.scheme)) and self.group_size != "channel"

    def for_layers(self, inputs: Mapping[str, int]) -> "Recipe":
        """Chooses or checks one group size for all, given each layer's number of inputs."""
        if not self.takes_group_size:
            return self
        fitting = [size for size in GROUP_SIZES if not any(n % size for n in inputs.values())]
        size = self.group_size or (fitting or GROUP_SIZES[-1:])[0]
        assert isinstance(size, int)
        if misfits := [f"{name} ({n} inputs)" for name, n in inputs.items() if n % size]:
            asked = f"The group size {size} does not divide"
            if self.group_size is None:
                asked = "None of the group sizes 128, 64 and 32 divides"
            more = f" and {len(misfits) - 5} more" if len(misfits) > 5 else ""
            choices = " or ".join([*map(str, fitting), "'channel' (one scale per output)"])
            raise ValueError(
                f"{asked} {', '.join(misfits[:5])}{more}. "
                f"Use a group size of {choices}, or leave those layers out."
            )
        return dataclasses.replace(self, group_size=size)


def _has_small_groups(format_: Format) -> bool:
    return schemes.TABLE[format_.name].kind in _SMALL_GROUPS
