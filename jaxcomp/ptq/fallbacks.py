"""Quantizes the layers that read one tensor, and falls back where the statistics cannot serve."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.graph.layers.matmul import Product
from jaxcomp.numerics import formats
from jaxcomp.numerics.input_rounding import InputRounding
from jaxcomp.numerics.quantized_array import QuantizedArray, as_rows
from jaxcomp.ptq import gptq, sharding, smoothing
from jaxcomp.ptq.gptq import Curvature
from jaxcomp.ptq.recipe import Recipe
from jaxcomp.ptq.statistics import Statistics

# With fewer tokens than inputs the Hessian is singular, and light damping would fit their noise.
_SCARCE_DAMPING = 0.1


class LayerReport(NamedTuple):
    """How one matrix fared.

    Attributes:
      name: its leaf, with its position in brackets if the leaf is a stack.
      method: "gptq" or "rtn".
      error: the mean squared error that rounding adds to an output, on the calibration tokens. With
        correction it is measured from the corrected weight. None without calibration.
      rtn_error: the same for plain rounding to nearest.
      note: what was done other than asked, if anything.
    """

    name: str
    method: str
    error: float | None
    rtn_error: float | None
    note: str | None


class Layer(NamedTuple):
    """A quantized layer: the words, scales and zero points of each matrix of its stack."""

    matrices: list[tuple[jax.Array, jax.Array, jax.Array | None]]
    rounding: InputRounding | None
    reports: list[LayerReport]


def label(leaf: str, index: Sequence[int]) -> str:
    return f"{leaf}{list(index)}" if index else leaf


@jax.jit(static_argnums=(0, 1))
def matrices_of(
    rows: tuple[int, ...], shape: tuple[int, ...], leaf: jax.Array, index: tuple[int, ...]
) -> list[jax.Array]:
    """Returns the stack of matrices that one layer of a leaf holds."""
    return [sharding.split(matrix) for matrix in as_rows(leaf, rows)[index].reshape(shape)]


def quantize_readers(
    recipe: Recipe,
    layers: Mapping[tuple[str, tuple[int, ...]], list[jax.Array]],
    seen: Statistics | None,
    plain: bool,
) -> list[tuple[Layer, list[jax.Array]]]:
    """Returns each layer, and the dense matrices that now stand in for its own.

    Args:
      recipe: the settings.
      layers: the stack of matrices of each leaf and position.
      seen: the statistics of the tensor that they read, if there are any.
      plain: whether they are plain dense layers, which alone can be smoothed.
    """
    names = ", ".join(label(*key) for key in layers)
    for key, matrices in layers.items():
        if not _is_finite(matrices):
            raise ValueError(f"The weight {label(*key)} holds a NaN or an infinity.")
    if seen is not None and not _is_finite(seen):
        raise ValueError(
            f"The input of {names} holds a NaN or an infinity, or overflows. Check the calibration "
            "data, and that the float model runs on it."
        )
    first = next(iter(layers.values()))
    recipe = recipe.for_row(first[0].shape[1])
    rounding = _rounding(recipe, seen, [*layers.values()], plain, names)
    factors = rounding.smoothing if rounding else None

    results = [(Layer([], rounding, []), list[jax.Array]()) for _ in layers]
    for member in range(len(first)):
        curvature, note = _curvature(recipe, seen, member, factors)
        if recipe.smooth and not plain:
            note = "; ".join(filter(None, [note, "only plain dense layers are smoothed"]))
        method = "rtn" if curvature is None or curvature.root is None else "gptq"
        scale, peers = None, [matrices[member] for matrices in layers.values()]
        if recipe.format.scales == "tensor" and peers[1:] and len({w.dtype for w in peers}) == 1:
            # vLLM fuses such layers, and would round them again to the largest of their scales.
            scale = gptq.common_scale(recipe, peers, factors, curvature)
        for (leaf, index), matrix, (layer, dense) in zip(layers, peers, results, strict=True):
            solution = jax.block_until_ready(gptq.solve(recipe, matrix, factors, curvature, scale))
            errors = [None if e is None else float(e) for e in (solution.error, solution.rtn_error)]
            name = label(leaf, (*index, member) if len(first) > 1 else index)
            layer.reports.append(LayerReport(name, method, errors[0], errors[1], note))
            layer.matrices.append((solution.words, solution.scale, solution.zero))
            dense.append(solution.values)
        del curvature
    return results


@jax.jit
def _is_finite(tree: Any) -> jax.Array:
    checks = [jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]
    return sharding.whole(jnp.array(checks).all())


def _rounding(
    recipe: Recipe,
    seen: Statistics | None,
    stacks: list[list[jax.Array]],
    plain: bool,
    names: str,
) -> InputRounding | None:
    scheme, dtype = recipe.format, stacks[0][0].dtype
    peaks = np.zeros(stacks[0][0].shape[1], np.float32)
    if seen is not None:
        peaks = np.asarray(seen.peaks).max(0)
    factors = scale = None
    if recipe.smooth and plain:
        factors = smoothing.factors(peaks, [stack[0] for stack in stacks], recipe.smooth)
        peaks = peaks / np.asarray(factors)
    if scheme.inputs == "tensor":
        if not peaks.any():
            raise ValueError(
                f"{recipe.scheme} calibrates the range of each input, but {names} saw only zeros. "
                "Calibrate on data that reaches it, or leave it out."
            )
        scale = formats.symmetric_scale(peaks.max(), scheme.grid, dtype).astype(dtype)
    if factors is None and scheme.inputs is None:
        return None
    return InputRounding(factors, scale, scheme.grid if scheme.inputs else None)


def _curvature(
    recipe: Recipe, seen: Statistics | None, member: int, factors: jax.Array | None
) -> tuple[Curvature | None, str | None]:
    """Returns what the solver needs for one matrix of a stack, and a note if it fell back."""
    if not recipe.needs_data:
        return None, None
    if seen is None or not (tokens := int(np.asarray(seen.tokens)[member])):
        return None, "it saw no token but zeros, so it was rounded to nearest"
    damping, cause, inputs = recipe.damping, None, seen.peaks.shape[1]
    if tokens < inputs and recipe.method == "gptq":
        damping = max(damping, _SCARCE_DAMPING)
        cause = f"it saw {tokens} tokens for {inputs} inputs"
    while True:
        curvature, factored = gptq.factor(recipe, seen, member, factors, damping)
        if factored:
            return curvature, cause and f"{cause}, so its damping is {damping:g}"
        del curvature
        if damping >= 1:
            plain = dataclasses.replace(recipe, method="rtn")
            note = "its Hessian could not be factored, so it was rounded to nearest"
            return gptq.factor(plain, seen, member, factors, damping)[0], note
        damping, cause = min(10 * damping, 1.0), cause or "its Hessian could not be factored"


def assemble(recipe: Recipe, product: Product, leaf: Any, layers: list[Layer]) -> QuantizedArray:
    """Joins the layers of one leaf, given in row-major order."""
    rows = [leaf.shape[axis] for axis in product.rows]
    indexed = rows[: len(product.view.index)]
    lead = len(indexed) + len(product.view.behind(product.stacked))
    outputs = product.shape[1]

    def join(*parts: jax.Array) -> jax.Array:
        shape = rows
        if len(parts[0]) < outputs and len(parts) == math.prod(rows[:lead]):
            shape = rows[:lead] + [1] * len(rows[lead:])  # One scale serves each whole matrix.
        elif len(parts[0]) < outputs:
            parts = tuple(jnp.repeat(part, outputs, 0) for part in parts)
        if len(parts) == 1 and [*parts[0].shape[:-1]] == shape:
            return parts[0]
        return jnp.concatenate(parts).reshape(*shape, -1)

    def stack(*parts: jax.Array) -> jax.Array:
        return jnp.stack(parts).reshape((*indexed, *parts[0].shape))

    words, scale, zero = jax.tree.map(join, *(m for layer in layers for m in layer.matrices))
    rounding = jax.tree.map(stack, *(layer.rounding for layer in layers))
    settings = tuple(leaf.shape), np.dtype(leaf.dtype), product.rows, recipe.format.grid
    return QuantizedArray(words, scale, zero, rounding, *settings)
