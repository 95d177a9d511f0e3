"""The settings of one quantization, checked and with their defaults filled in."""

import dataclasses
from collections.abc import Mapping
from typing import Literal

from jaxcomp.numerics.catalog import SCHEMES
from jaxcomp.numerics.formats import Format
from jaxcomp.ptq.options import RecipeOptions
from jaxcomp.spelling import option
from pallas_kernels import backend
from pallas_kernels.backend import Implementation

GROUP_SIZES = (128, 64, 32)
_SMALLEST_GROUP = 16
CORRECTION = 0.5
SMOOTH = 0.5

GroupSize = int | Literal["channel"] | None


@dataclasses.dataclass(frozen=True)
class Recipe:
    """See `jaxcomp.quantize`. `for_layers` or `format_of` chooses a `group_size` that is None.

    A new field needs a default that changes no result, or saved progress could not be resumed.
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

    @classmethod
    def of(cls, options: RecipeOptions, implementation: Implementation | None = None) -> "Recipe":
        scheme = str(options.scheme).lower().replace("_", "-")  # Other tools write FP8_DYNAMIC.
        method, group_size, fast = options.method, options.group_size, options.fast
        correction, smooth, damping = options.correction, options.smooth, options.damping
        if scheme not in SCHEMES:
            raise ValueError(f"Unknown scheme {scheme!r}. Choose from {', '.join(SCHEMES)}.")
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
        if not 0 < damping <= 1:
            raise ValueError(f"{option('damping')} must be above 0 and at most 1, not {damping}.")
        if group_size is not None and (scales := SCHEMES[scheme].scales) != "group":
            if group_size != scales:
                raise ValueError(f"{scheme} has a scale per {scales}, so it takes no group size.")
        elif group_size not in (None, "channel") and not (
            type(group_size) is int and group_size > 0
        ):
            raise ValueError(
                f"The group size is a positive number or 'channel', not {group_size!r}."
            )
        backend.check_name(implementation)
        # In float8 most inherited error is the rounding of inputs. A shift only fits that noise.
        corrects = gptq and not fast and not SCHEMES[scheme].grid.floating
        return cls(
            scheme,
            method,
            group_size,
            act_order=gptq if options.act_order is None else options.act_order,
            search=gptq if options.search is None else options.search,
            correction=CORRECTION * corrects if correction is None else correction,
            smooth=SMOOTH * (scheme == "w8a8") if smooth is None else smooth,
            damping=damping,
            implementation=implementation,
        )

    @property
    def format(self) -> Format:
        """The format of every layer, but for a group size that is still to be chosen."""
        if self.group_size == "channel":
            return dataclasses.replace(SCHEMES[self.scheme], scales="channel")
        size = self.group_size if isinstance(self.group_size, int) else None
        return dataclasses.replace(SCHEMES[self.scheme], group_size=size)

    def format_of(self, layer: str, inputs: int) -> Format:
        """The format of one layer, given its name and its number of inputs."""
        return self.for_row(inputs).format

    @property
    def needs_data(self) -> bool:
        calibrated = self.format.calibrates_inputs
        return self.method == "gptq" or self.search or self.smooth > 0 or calibrated

    def for_row(self, inputs: int) -> "Recipe":
        """Chooses the group size of one layer, unless there is one already."""
        if self.format.scales != "group" or self.group_size is not None:
            return self
        usual, most, least = GROUP_SIZES, GROUP_SIZES[0], _SMALLEST_GROUP
        # Multiples of 8 fill whole words, as the kernels need.
        others = *range(most, least - 1, -8), *range(most, least - 1, -1)
        sizes = (*usual, *others) if inputs > most else usual
        size = next((size for size in sizes if inputs % size == 0), inputs)
        return dataclasses.replace(self, group_size=size)

    def for_layers(self, inputs: Mapping[str, int]) -> "Recipe":
        """Chooses or checks one group size for all, given each layer's number of inputs."""
        if self.format.scales != "group":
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
