"""Checks what a layer is solved from, and falls back where its statistics cannot serve."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp

from jaxcomp.ptq import correction, gptq, sharding
from jaxcomp.ptq.correction import Shift
from jaxcomp.ptq.gptq import Hessian
from jaxcomp.ptq.recipe import Recipe
from jaxcomp.ptq.statistics import Totals

# With fewer tokens than inputs the Hessian is singular, and light damping would fit their noise.
_SCARCE_DAMPING = 0.1


def refuse_non_finite(weights: Mapping[str, list[jax.Array]]) -> NoReturn:
    """Names the cause of statistics or scales that are not finite, given each layer's matrices."""
    for name, stack in weights.items():
        if not all(jnp.isfinite(matrix).all() for matrix in stack):
            raise ValueError(f"The weight {name} holds a NaN or an infinity.")
    raise ValueError(
        f"The input of {', '.join(weights)} holds a NaN or an infinity, or overflows. Check the "
        "calibration data, and that the float model runs on it."
    )


class Prepared(NamedTuple):
    """What `gptq.solve` needs for one matrix of a stack, and a note if it fell back."""

    hessian: Hessian | None = None
    shift: Shift | None = None
    note: str | None = None


def prepare(
    recipe: Recipe, totals: Totals | None, member: int, tokens: int, smoothing: jax.Array | None
) -> Prepared:
    """Factors the Hessian, with more damping until that succeeds, or else gives up on GPTQ."""
    if not recipe.needs_data:
        return Prepared()
    if totals is None:
        return Prepared(note="no input meets it as a matrix, so it was rounded to nearest")
    if not tokens:
        return Prepared(note="it saw no token but zeros, so it was rounded to nearest")
    damping, cause, inputs = recipe.damping, None, totals.moments.absmax.shape[1]
    if tokens < inputs and recipe.method == "gptq":
        damping = max(damping, _SCARCE_DAMPING)
        cause = f"it saw {tokens} tokens for {inputs} inputs"
    while (prepared := _attempt(recipe, totals, member, smoothing, damping)) is None:
        if damping >= 1:
            plain = dataclasses.replace(recipe, method="rtn")
            hessian, _ = gptq.factor(plain, totals.moments, member, smoothing, damping)
            note = "its Hessian could not be factored, so it was rounded to nearest"
            return Prepared(sharding.in_turn(hessian), note=note)
        damping, cause = min(10 * damping, 1.0), cause or "its Hessian could not be factored"
    return prepared._replace(note=cause and f"{cause}, so its damping is {damping:g}")


def _attempt(
    recipe: Recipe, totals: Totals, member: int, smoothing: jax.Array | None, damping: float
) -> Prepared | None:
    (moments, drift), shift = totals, None
    if drift is not None:
        shift, is_finite = correction.regress(moments, drift, member, damping)
        if not jax.device_get(is_finite):
            return None
    hessian, is_finite = gptq.factor(recipe, moments, member, smoothing, damping)
    return Prepared(hessian, shift) if jax.device_get(is_finite) else None
