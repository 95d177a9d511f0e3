"""Quantizes the embedding and the head, some rows at a time."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.llm.job.survey import Survey
from jaxcomp.llm.memory.constants import TABLE_WEIGHTS
from jaxcomp.llm.settings import Job
from jaxcomp.numerics import catalog, quantized_array
from jaxcomp.numerics.quantized_array import QuantizedArray
from jaxcomp.ptq import fallbacks, stacks
from jaxcomp.ptq.report import LayerReport
from jaxcomp.ptq.statistics import Moments, Totals

# GPTQ moves error into the directions that the head hardly reads, and an embedding reads them all.
_TIED_DAMPING = 0.1

_dequantize = jax.jit(QuantizedArray.dequantize)


def quantize(
    job: Job, name: str, weight: np.ndarray, survey: Survey | None
) -> tuple[QuantizedArray, LayerReport]:
    """Rounds a [vocabulary, hidden] table on one device, and returns it on the host."""
    format_, recipe, inputs = job.formats[name], job.recipe, weight.shape[1]
    is_head = name == job.config.head_table and survey is not None
    if is_head and job.config.tied:
        recipe = dataclasses.replace(recipe, damping=max(recipe.damping, _TIED_DAMPING))
    if survey is not None and is_head:
        hessian, tokens = survey.head, survey.tokens
    else:  # All of an embedding's features count alike.
        hessian, tokens, recipe = jnp.eye(inputs), 1, dataclasses.replace(recipe, method="rtn")
    moments = Moments([hessian[None]], jnp.ones((1, inputs)), jnp.array([tokens], jnp.float32))
    prepared = fallbacks.prepare(recipe, Totals(moments, None), tokens, inputs, None)

    parts, outcomes = [], []
    for rows, skipped in _pieces(weight.shape):
        piece = jnp.asarray(weight[rows])
        solved = stacks.solve_one(recipe, format_, [piece], None, prepared)
        if not solved.outcome.is_finite.all():
            fallbacks.refuse_non_finite({name: piece}, format_)
        parts.append(jax.tree.map(lambda x, n=skipped: np.asarray(x)[n:], solved.rounded[0]))
        outcomes.append(solved.outcome)
    words, scales = jax.tree.map(lambda *x: np.concatenate(x), *parts)
    peak = max(float(each.peaks.max()) for each in outcomes)
    error, rtn_error = np.array([each.errors for each in outcomes]).mean(0).ravel().tolist()
    notes = (
        job.notes.get(name),
        prepared.fallback.note,
        fallbacks.too_small(format_, weight.dtype, peak),
    )
    report = LayerReport(
        name,
        recipe.method if prepared.fallback.has_hessian else "rtn",
        error=error if is_head else None,
        rtn_error=rtn_error if is_head else None,
        note="; ".join(filter(None, notes)) or None,
        tokens=tokens if is_head else None,
        scheme=catalog.label(format_),
    )
    shape, dtype = weight.shape, weight.dtype
    return quantized_array.packed(words, scales, None, shape, dtype, (0,), format_.grid), report


def expanded(table: QuantizedArray, dtype: np.dtype) -> np.ndarray:
    """Returns a packed table's values on the host."""
    dense = np.empty(table.shape, dtype)
    for rows, _ in _pieces(table.shape):
        piece = jax.tree.map(lambda x, rows=rows: x[rows], table)
        dense[rows] = _dequantize(dataclasses.replace(piece, shape=dense[rows].shape, dtype=dtype))
    return dense


def _pieces(shape: tuple[int, ...]) -> list[tuple[slice, int]]:
    """Runs of equally many rows, each with the number of them that the one before has too."""
    count, inputs = shape
    size = min(max(TABLE_WEIGHTS // inputs, 1), count)
    starts = {start: min(start, count - size) for start in range(0, count, size)}
    return [(slice(first, first + size), start - first) for start, first in starts.items()]
