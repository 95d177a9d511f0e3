"""Checks what a layer is solved from, and falls back where its statistics cannot serve."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.numerics.formats import Format
from jaxcomp.ptq import correction, experts, gptq, sharding
from jaxcomp.ptq.correction import Shift
from jaxcomp.ptq.gptq import Hessian
from jaxcomp.ptq.recipe import Recipe
from jaxcomp.ptq.statistics import Totals

# With fewer tokens than inputs the Hessian is singular, and light damping would fit their noise.
_SCARCE_DAMPING = 0.1


def refuse_non_finite(weights: Mapping[str, jax.Array], format_: Format | None = None) -> NoReturn:
    """Names the cause of statistics or scales that are not finite, given each layer's matrices."""
    for name, stack in weights.items():
        if not jnp.isfinite(stack).all():
            raise ValueError(f"The weight {name} holds a NaN or an infinity.")
        if format_ is not None and (peak := abs(stack).max()) > format_.reach(stack.dtype)[1]:
            raise ValueError(
                f"The weight {name} reaches {peak:.3g}, which overflows the scales of "
                f"{format_.name}. Give it another scheme, or leave it float."
            )
    raise ValueError(
        f"The input of {', '.join(weights)} holds a NaN or an infinity, or overflows. Check the "
        "calibration data, and that the float model runs on it."
    )


def too_small(format_: Format, dtype: np.dtype, peak: float) -> str | None:
    """Returns a note for a weight of this peak, if even the least scale is too large for it."""
    if not 0 < peak < format_.reach(dtype)[0]:
        return None
    return f"it reaches only {peak:.3g}, which underflows the scales of {format_.name}"


class Fallback(NamedTuple):
    """How one matrix is to be solved.

    Attributes:
      damping: that of its Hessian.
      has_hessian: false if it is rounded to nearest for the lack of one.
      cause: why that is so, or why the damping is not the recipe's.
      remark: a note that calls for no change to either.
    """

    damping: float
    has_hessian: bool = True
    cause: str | None = None
    remark: str | None = None

    def next(self) -> "Fallback":
        """What to try if the Hessian could not be factored."""
        cause = "its Hessian could not be factored"
        if self.damping >= 1:
            return Fallback(self.damping, False, cause)
        return Fallback(min(10 * self.damping, 1.0), True, self.cause or cause)

    @property
    def note(self) -> str | None:
        outcome = f"its damping is {self.damping:g}"
        outcome = outcome if self.has_hessian else "it was rounded to nearest"
        return f"{self.cause}, so {outcome}" if self.cause else self.remark


def first(
    recipe: Recipe, totals: Totals | None, tokens: int, inputs: int, has_prior: bool = False
) -> Fallback:
    """What to try first, for a matrix that saw this many tokens."""
    if totals is None:
        cause = "no input meets it as a matrix" if recipe.needs_data else None
        return Fallback(recipe.damping, False, cause)
    scarce = f"it saw {tokens} tokens for {inputs} inputs"
    if has_prior:
        remark = None if tokens >= inputs * experts.PRIOR_TOKENS else f"{scarce}, so a prior leads"
        return Fallback(recipe.damping, remark=remark)
    if not tokens:
        return Fallback(recipe.damping, False, "it saw no token but zeros")
    damping = min(recipe.damping + recipe.prior * inputs / tokens, 1.0)
    if tokens < inputs and recipe.method == "gptq":
        return Fallback(max(damping, _SCARCE_DAMPING), True, scarce)
    return Fallback(damping)


class Prepared(NamedTuple):
    """What `gptq.solve` needs for a lone matrix, and how that was reached."""

    hessian: Hessian | None
    shift: Shift | None
    fallback: Fallback


def prepare(
    recipe: Recipe, totals: Totals | None, tokens: int, inputs: int, smoothing: jax.Array | None
) -> Prepared:
    """Factors the Hessian, with more damping until that succeeds, or else gives up on GPTQ."""
    fallback = first(recipe, totals, tokens, inputs)
    if totals is None or not fallback.has_hessian:
        return Prepared(None, None, fallback)
    while fallback.has_hessian:
        if (prepared := _attempt(recipe, totals, smoothing, fallback)) is not None:
            return prepared
        fallback = fallback.next()
    plain = dataclasses.replace(recipe, method="rtn")
    hessian, _ = gptq.factor(plain, totals.moments, smoothing, fallback.damping)
    return Prepared(sharding.in_turn(hessian), None, fallback)


def _attempt(
    recipe: Recipe, totals: Totals, smoothing: jax.Array | None, fallback: Fallback
) -> Prepared | None:
    (moments, drift), shift = totals, None
    if drift is not None:
        shift, is_finite = correction.regress(moments, drift, fallback.damping)
        if not jax.device_get(is_finite):
            return None
    hessian, is_finite = gptq.factor(recipe, moments, smoothing, fallback.damping)
    return Prepared(hessian, shift, fallback) if jax.device_get(is_finite) else None
