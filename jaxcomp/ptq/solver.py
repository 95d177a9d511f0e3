"""Quantizes the layers of each stage, keeps the results, and packs them into leaves at the end."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxcomp.graph import paths
from jaxcomp.graph.layers.matmul import ROUTED, Product
from jaxcomp.graph.paths import PyTree
from jaxcomp.numerics import catalog, quantized_array
from jaxcomp.numerics.formats import Format
from jaxcomp.numerics.input_rounding import InputRounding
from jaxcomp.numerics.quantized_array import QuantizedArray
from jaxcomp.ptq import fallbacks, layouts, sharding, smoothing, stacks, statistics
from jaxcomp.ptq.experts import ExpertStatistics
from jaxcomp.ptq.gptq import Rounded
from jaxcomp.ptq.layouts import Layer
from jaxcomp.ptq.recipe import Recipe
from jaxcomp.ptq.report import LayerReport
from jaxcomp.ptq.rules import Choice
from jaxcomp.ptq.segments import Operand
from jaxcomp.ptq.stages import LayerKey, Slot, Stage
from jaxcomp.ptq.statistics import Statistics, Totals
from jaxcomp.ptq.store import Stream

# Layers that read one tensor are solved as one matrix, up to this many weights.
MOST_JOINED = 2**25


class Solver:
    """The quantized layers of one model. It works on the mesh in force, if there is one.

    Args:
      recipe: the settings.
      params: the float parameters.
      choices: the format of each leaf to quantize.
      unsmoothed: the leaves whose input is not to be smoothed.
      rename: gives the name of a leaf in reports and errors.

    Attributes:
      reports: how each matrix fared, in the order they were solved.
    """

    def __init__(
        self,
        recipe: Recipe,
        params: PyTree,
        choices: Mapping[str, Choice],
        unsmoothed: Collection[str] = (),
        rename: Callable[[str], str] = str,
    ) -> None:
        self._recipe, self._unsmoothed, self._rename = recipe, unsmoothed, rename
        self._choices = choices
        self._meshes, self._params = sharding.Meshes(), paths.flatten(params)
        self._leaves = self._meshes.inward(self._params)
        self._layers: dict[LayerKey, Layer] = {}
        self.reports: list[LayerReport] = []
        self._replaced: dict[str, jax.Array] = {}

    def restore(self, leaves: Mapping[str, QuantizedArray | ArrayLike]) -> None:
        """Takes back a model that was solved before, so that it is only run.

        The leaves are on the host, and those that are packed are [..., outputs, inputs].
        """
        for name, leaf in leaves.items():
            if isinstance(leaf, QuantizedArray):
                matrix = Rounded(leaf.words, leaf.scales)
                self._layers[LayerKey(name, ())] = Layer(leaf.grid, matrix, leaf.input_rounding)
            else:
                self._replaced[name] = sharding.placed_like(self._params[name], np.asarray(leaf))

    def substitute(self, packed: Mapping[str, QuantizedArray]) -> None:
        """Makes the quantized model read these leaves dequantized, wherever it reads them."""
        for name, array in packed.items():
            with self._meshes.automatic():
                dense = self._meshes.inward(array).dequantize()
            spec = jax.typeof(self._params[name]).sharding.spec
            self._replaced[name] = self._meshes.outward(dense, spec)

    def leaves(self, stream: Stream) -> dict[Slot, Any]:
        """The parameters of one of the two models, by name. Layers read `operands` instead."""
        replaced = self._replaced if stream == "quantized" else {}
        return {name: replaced.get(name, leaf) for name, leaf in self._params.items()}

    def start(self, stage: Stage) -> Statistics | ExpertStatistics | None:
        """Returns empty statistics for a stage's layers, or None if they need none."""
        if stage.readers is None or stage.keys[0] in self._layers or not self._recipe.needs_data:
            return None
        corrects, product, projection = self._recipe.correction > 0, stage.readers.products[0], None
        if product.is_routed:
            return ExpertStatistics(product, self._meshes, corrects)
        _, outputs, inputs = product.shape
        if corrects and statistics.drift_rows(outputs, inputs, len(stage.keys)) < inputs:
            with self._meshes.automatic():
                projection = sharding.in_turn(
                    layouts.replicated_stack(self._matrices(stage.keys[0], product))
                )
        return Statistics(product.shape, self._meshes, corrects, projection)

    def solve(self, stage: Stage, totals: Totals | None) -> None:
        """Quantizes a stage's layers, unless that has been done."""
        if stage.readers is not None and stage.keys[0] not in self._layers:
            with self._meshes.automatic():
                self._solve(dict(zip(stage.keys, stage.readers.products, strict=True)), totals)

    def operands(self, stage: Stage, stream: Stream) -> list[Operand]:
        """Returns what each of a stage's layers multiplies by, in one of the two models."""
        assert stage.readers is not None
        readers, leaves = stage.readers, [self._leaves[key.leaf] for key in stage.keys]
        with self._meshes.automatic():
            if stream == "float":
                weights = layouts.float_operands(
                    readers, leaves, [key.position for key in stage.keys]
                )
                roundings: list[InputRounding | None] = [None] * len(leaves)
            else:
                grids, rounded, kept = zip(*(self._layers[key] for key in stage.keys), strict=True)
                dtypes = tuple(np.dtype(leaf.dtype) for leaf in leaves)
                weights, roundings = (
                    layouts.rounded_operands(readers, grids, dtypes, rounded),
                    [*kept],
                )
        outward, weights = self._meshes.outward, sharding.in_turn(weights)
        return [
            Operand(outward(weight, product.weight.spec), outward(rounding))
            for product, weight, rounding in zip(readers.products, weights, roundings, strict=True)
        ]

    def pack(self, product: Product) -> QuantizedArray:
        """Returns the leaf of a product, packed. A layer of it that never ran is rounded now."""
        name, leaf = product.view.leaf, self._leaves[product.view.leaf]
        positions = np.ndindex(*(leaf.shape[axis] for axis in sorted(product.view.index)))
        keys = [LayerKey(name, position) for position in positions]
        with self._meshes.automatic():
            for key in keys:
                if key not in self._layers:
                    self._solve({key: product}, None)
            layers = [self._layers[key] for key in keys]
            rounded, rounding = layouts.joined(product, leaf.shape, layers)
        spec = jax.typeof(self._params[name]).sharding.spec
        words, scales = self._meshes.outward(rounded, [spec[axis] for axis in product.rows])
        rounding, dtype, grid = self._meshes.outward(rounding), np.dtype(leaf.dtype), layers[0].grid
        return quantized_array.packed(
            words, scales, rounding, leaf.shape, dtype, product.rows, grid
        )

    def _label(self, key: LayerKey, *member: int) -> str:
        position = [*key.position, *member]
        return f"{self._rename(key.leaf)}{position or ''}"

    def _format(self, key: LayerKey) -> Format:
        format_ = self._choices[key.leaf].format
        assert format_ is not None
        return format_

    def _matrices(self, key: LayerKey, product: Product) -> jax.Array:
        """A layer's [outputs, inputs] matrix, or its stack of several."""
        leaf, shape = self._leaves[key.leaf], product.shape[product.shape[0] == 1 :]
        if leaf.shape == shape and product.rows == tuple(range(len(shape) - 1)):
            return leaf
        return sharding.in_turn(layouts.matrices(product.rows, shape, leaf, key.position))

    def _solve(self, products: dict[LayerKey, Product], totals: Totals | None) -> None:
        """Quantizes layers that read one tensor."""
        (first, product), recipe = next(iter(products.items())), self._recipe
        count, _, inputs = product.shape
        weights = {key: self._matrices(key, each) for key, each in products.items()}
        named = {self._label(key): weight for key, weight in weights.items()}
        tokens, absmax = np.zeros(count), np.zeros(inputs, np.float32)
        if totals is not None:
            tokens, by_matrix = jax.device_get(statistics.for_the_host(totals.moments))
            if not np.isfinite(absmax := by_matrix.max(0)).all():
                fallbacks.refuse_non_finite(named)

        is_table = product.is_lookup
        factors = None
        smooths = recipe.smooth > 0 and first.leaf not in self._unsmoothed and not is_table
        if smooths and product.is_plain:
            if totals is not None and recipe.smooths_by_rms:
                factors = smoothing.rms_factors(totals.moments, [*weights.values()], recipe.smooth)
            else:
                factors = smoothing.factors(absmax, [*weights.values()], recipe.smooth)
            factors = sharding.in_turn(factors)
        remark = "only plain dense layers are smoothed" if smooths and factors is None else None
        kinds = {key: (self._format(key), np.dtype(x.dtype)) for key, x in weights.items()}
        roundings = {
            key: None if is_table else self._input_rounding(key, *kinds[key], absmax, factors)
            for key in kinds
        }
        if count == 1:
            prepared = fallbacks.prepare(recipe, totals, int(tokens[0]), inputs, factors)
            if is_table:  # It has no input, so rounding to nearest is no fallback.
                prepared = prepared._replace(fallback=fallbacks.Fallback(recipe.damping, False))

        rows: dict[LayerKey, list[LayerReport]] = {}
        for keys in _joinable(kinds, products):
            matrices, format_ = [weights[key] for key in keys], kinds[keys[0]][0]
            if count == 1:
                solved = stacks.solve_one(recipe, format_, matrices, factors, prepared)
            else:
                has_prior = product.node.primitive == ROUTED
                solved = stacks.solve(recipe, format_, matrices, totals, tokens, has_prior)
            if not solved.outcome.is_finite.all():
                fallbacks.refuse_non_finite(named, format_)
            for place, key in enumerate(keys):
                peak = float(solved.outcome.peaks[:, place].max())
                remarks = remark, fallbacks.too_small(*kinds[key], peak)
                self._layers[key] = Layer(format_.grid, solved.rounded[place], roundings[key])
                seen = None if totals is None else tokens
                rows[key] = [*self._reports(key, place, solved, seen, remarks)]
        self.reports += [row for key in products for row in rows[key]]

    def _reports(
        self,
        key: LayerKey,
        place: int,
        solved: stacks.Solved,
        tokens: np.ndarray | None,
        remarks: tuple[str | None, ...],
    ) -> Iterator[LayerReport]:
        """Yields a row for each matrix of the layer at this `place` among those solved."""
        errors, scheme = solved.outcome.errors, catalog.label(self._format(key))
        for member, fallback in enumerate(solved.fallbacks):
            name = self._label(key, member) if solved.fallbacks[1:] else self._label(key)
            seen = None if tokens is None else int(tokens[member])
            is_stand_in = solved.fallbacks[1:] and not fallback.has_hessian
            error, rtn_error = (
                (None, None) if errors is None or is_stand_in else errors[member, place].tolist()
            )
            method = self._recipe.method if fallback.has_hessian else "rtn"
            note = (
                "; ".join(filter(None, [self._choices[key.leaf].note, fallback.note, *remarks]))
                or None
            )
            yield LayerReport(name, method, error, rtn_error, note, seen, scheme)

    def _input_rounding(
        self,
        key: LayerKey,
        format_: Format,
        dtype: np.dtype,
        absmax: np.ndarray,
        factors: jax.Array | None,
    ) -> InputRounding | None:
        scale = None
        if format_.calibrates_inputs:
            if not absmax.any():
                raise ValueError(
                    f"{format_.name} calibrates the range of each input, but "
                    f"{self._label(key)} saw only zeros. Calibrate on data that reaches it, or "
                    "leave it out."
                )
            peak = (absmax if factors is None else absmax / factors).max()
            scale = format_.input_scale(peak, dtype)
        return format_.rounding(factors, scale)


def joins(format_: Format, weights: int, devices: int) -> bool:
    """Whether layers that read one tensor, with this many weights in all, are solved as one.

    A scale for the tensor must be shared: vLLM fuses such layers, and would round them again to
    the largest of their scales. Otherwise joining only saves calls, and would move shards.
    """
    return format_.has_tensor_scale or (weights <= MOST_JOINED and devices == 1)


def _joinable(
    kinds: Mapping[LayerKey, tuple[Format, np.dtype]], products: Mapping[LayerKey, Product]
) -> list[list[LayerKey]]:
    result = []
    for kind in dict.fromkeys(kinds.values()):
        keys = [key for key in kinds if kinds[key] == kind]
        weights = sum(math.prod(products[key].shape[1:]) for key in keys)
        together = products[keys[0]].shape[0] > 1 or joins(kind[0], weights, sharding.count())
        whole_blocks = not any(products[key].shape[1] % kind[0].block_rows for key in keys)
        result += [keys] if together and whole_blocks else [[key] for key in keys]
    return result
