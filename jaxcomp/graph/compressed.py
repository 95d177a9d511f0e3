"""The function that every verb returns: the user's own, plus what has been done to it."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.graph import paths
from jaxcomp.graph.analysis import Analysis, Masks, UnsupportedCall, analysed, check_steps
from jaxcomp.graph.evaluate import NodeHook, Run, evaluate
from jaxcomp.graph.inputs import Inputs
from jaxcomp.graph.layers import packed, sites
from jaxcomp.graph.layers.find import Layer, Layers, find_layers
from jaxcomp.graph.layers.joined import trace_layers
from jaxcomp.graph.layers.matmul import Product
from jaxcomp.graph.paths import PyTree
from jaxcomp.graph.pruning.narrow import Kept
from jaxcomp.graph.quant_tree import (
    Quantizers,
    has_quantizers,
    in_role,
    read_quantizers,
    with_formats,
)
from jaxcomp.graph.trace import Apply, Graph
from jaxcomp.graph.wrapped import wrapped_by
from jaxcomp.numerics import learned, learned_format
from jaxcomp.numerics.learned_bits import Scalars
from jaxcomp.numerics.quantized_array import QuantizedArray
from pallas_kernels.backend import Implementation
from pallas_kernels.sharding import replicated


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Compressed:
    """A model's function, which reads quantizers and narrowed parameters.

    Attributes:
      original: the uncompressed function. It only ever sees the original shapes.
      example: the abstract inputs that the model was compressed with.
      state: the leaves that hold running state.
      quantized: whether params is `{"model": ..., "quant": ...}`.
      unsigned: the layers whose input cannot be negative, and so needs no sign bit.
      unquantized: why some layers, or their inputs, stay float.
      kept: by leaf and axis, which of the original indices remain.
      by_step: the same for those of which each step of a scan kept its own choice.
      implementation: the kernel back end, or None to choose by platform.
      round_input: applies the quantizer of an input. An export brings its own.
      cut_state: as `kept`, for state that `shrink` did not see, such as a cache. Tracing a call
        that cuts it fills this in, so that the next call knows its original shape.
    """

    original: Apply
    example: Inputs | None = None
    state: frozenset[str] = frozenset()
    quantized: bool = False
    unsigned: frozenset[str] = frozenset()
    unquantized: Mapping[str, str] = dataclasses.field(default_factory=dict)
    kept: Masks = dataclasses.field(default_factory=dict)
    by_step: Masks = dataclasses.field(default_factory=dict)
    implementation: Implementation | None = None
    round_input: Callable[..., jax.Array] = learned.quantize_input
    cut_state: dict[str, dict[int, np.ndarray]] = dataclasses.field(default_factory=dict)

    def __call__(self, params: PyTree, /, *args: Any, **kwargs: Any) -> Any:
        for_inputs = learned.for_inputs(in_role(self.split(params)[1], "x"), self.unsigned)
        weights, quantizers = self._gathered(params)
        direct: dict[str, QuantizedArray | packed.InTraining] = {
            name: x for name, x in paths.packed(weights).items() if x.rows or x.input_rounding
        }
        leaves = paths.flatten(weights)
        for name, scalars in with_formats(quantizers).items():
            if rounding := learned_format.rounding(scalars, leaves[name].dtype):
                direct[name] = packed.InTraining(learned_format.Layout.of(scalars).rows, rounding)
        return self.run(self.dense(params), Inputs(args, kwargs), for_inputs, direct=direct)

    def __repr__(self) -> str:
        return f"<jaxcomp's compressed form of {self.original!r}>"

    def is_needed_for(self, params: PyTree) -> bool:
        """Whether the original function would not do in this one's place."""
        return bool(self.quantized or self.kept or paths.packed(params))

    def float_tables(self, tables: Mapping[str, Any]) -> dict[str, str]:
        """Says why each embedding stays float, if the original has a `float_tables` that does."""
        reason = getattr(inspect.unwrap(self.original), "float_tables", None)
        return dict.fromkeys(tables, reason) if reason else {}

    def split(self, params: PyTree) -> tuple[PyTree, Quantizers]:
        if not self.quantized:
            return params, {}
        if not has_quantizers(params):
            raise ValueError(
                'This model takes the params that came with it, {"model": ..., "quant": ...}, '
                "not those of the float model."
            )
        return params["model"], read_quantizers(params["quant"])

    def join(self, weights: PyTree, quantizers: Quantizers) -> PyTree:
        return {"model": weights, "quant": quantizers} if self.quantized else weights

    def _gathered(self, params: PyTree) -> tuple[PyTree, Quantizers]:
        """Splits `params`, and gathers along explicit axes what `shrink` and `pack` have changed.

        The original function's own shardings need not fit their new shapes.
        """
        weights, quantizers = self.split(params)
        names = {*self.kept, *(paths.packed(weights) if self.quantized else ())}
        whole = {
            name: jax.tree.map(replicated, (leaf, quantizers.get(name)))
            for name, leaf in paths.flatten(weights).items()
            if name in names
        }
        quantizers |= {name: roles for name, (_, roles) in whole.items() if roles}
        return paths.replace(weights, {name: leaf for name, (leaf, _) in whole.items()}), quantizers

    def dense(self, params: PyTree) -> PyTree:
        """Returns the model's own tree, with each weight as the float array that its layer sees."""
        weights, quantizers = self._gathered(params)
        dense = {name: leaf.dequantize() for name, leaf in paths.packed(weights).items()}
        floats = {name: x for name, x in paths.flatten(weights).items() if name not in dense}
        dense |= learned.quantize_weights(floats, in_role(quantizers, "w"), self.implementation)
        return paths.replace(weights, dense)

    def run(
        self,
        dense: PyTree,
        inputs: Inputs,
        for_inputs: Mapping[str, Scalars],
        direct: packed.Direct | None = None,
    ) -> Any:
        """Calls the model on dense weights, with quantizers for some layers' inputs.

        Layers whose weight is also in `direct` use that, packed as it is, where they can.
        """
        if not self.kept and not for_inputs and not direct:
            return inputs.given_to(self.original, dense)
        # A jaxpr fixes the batch size and the mode, so each call traces again. Under jit that
        # happens once.
        kept: Kept = {}
        if self.kept:
            analysis = self.analyse(dense, inputs)
            graph, found, kept = analysis.graph, analysis.found, analysis.kept()
        else:
            graph = trace_layers(self.original, dense, inputs)
            found = find_layers(graph, self.state)
        rounded = {*for_inputs, *(name for name, x in (direct or {}).items() if x.input_rounding)}
        whole = graph
        if rounded & {*found.hidden, *found.inputless} and self.example is not None:
            whole = self._with_all_inputs(graph, found, rounded, dense, self.example)
            found = find_layers(whole, self.state)
        rounding = {
            use: functools.partial(self._input_site, use, scalars)
            for name, scalars in for_inputs.items()
            for use in found.layers.get(name, Layer()).uses
        }
        products = packed.sites(whole, direct, kept, self.implementation) if direct else {}
        hooks = sites.hooks(graph, rounding, products)
        return evaluate(graph, [*jax.tree.leaves(dense), *inputs.arrays()], kept, hooks)

    def _with_all_inputs(
        self, graph: Graph, found: Layers, rounded: set[str], dense: PyTree, example: Inputs
    ) -> Graph:
        """Counts as inputs what rounded layers read, as in a call that samples its own.

        A use that the example makes in the same way was trained with a float input, and keeps it.
        """
        trained = Layers()
        with contextlib.suppress(Exception):  # In another mode, the model may refuse the example.
            trained = self.analyse(dense, example).found
        if hidden := rounded & found.hidden - trained.hidden:
            raise UnsupportedCall(
                f"This call runs {min(hidden)} inside a while_loop or a cond, where its input "
                "would not be rounded. Use scan, or put the loop around the compressed model."
            )
        names = rounded - trained.inputless.keys()
        read = [x for name in names for x in found.inputless.get(name, ())]
        return dataclasses.replace(graph, inputs=graph.inputs + read)

    def _input_site(self, use: Product, scalars: Scalars, counters: sites.Counters) -> NodeHook:
        """A stack of layers has scalars for each, in a shape that broadcasts to its weight."""
        places = dict(zip(sorted(use.view.index), use.index(counters), strict=True))

        def own(scalar: jax.Array) -> jax.Array:
            if any(size > 1 and axis not in places for axis, size in enumerate(scalar.shape)):
                raise UnsupportedCall(
                    f"Each layer of {use.view.leaf} rounds its input in its own way, but this call "
                    "runs them all at once."
                )
            return scalar[
                tuple(places[i] if size > 1 else 0 for i, size in enumerate(scalar.shape))
            ]

        def hook(run: Run, operands: list[Any]) -> list[Any]:
            operands = [*operands]
            operands[1 - use.position] = self.round_input(
                operands[1 - use.position],
                {key: own(x) if x.ndim else x for key, x in scalars.items()},
                self.implementation,
            )
            return run(operands)

        return hook

    def masks(self, leaves: Mapping[str, Any]) -> Masks:
        """Returns those of the leaves that are narrow. Running state may come at its full size."""
        if missing := self.kept.keys() - leaves.keys() - self.state:
            raise ValueError(f"This shrunk model needs {sorted(missing)}, which params lacks.")
        return {
            name: axes
            for name, axes in {**self.kept, **self.cut_state}.items()
            if name in leaves and not self._is_fresh(name, axes, leaves[name])
        }

    def _is_fresh(self, name: str, axes: Mapping[int, np.ndarray], leaf: Any) -> bool:
        is_whole = all(leaf.shape[axis] == len(mask) for axis, mask in axes.items())
        return is_whole and name in self.state and name not in self.by_step

    def settled(self, params: PyTree) -> "Compressed":
        """Returns the same model, whose `kept` also has the narrow state among these params."""
        masks = self.masks(paths.flatten(self.split(params)[0]))
        return dataclasses.replace(self, kept={**self.kept, **masks}, cut_state={})

    def analyse(self, weights: PyTree, inputs: Inputs) -> Analysis:
        """Traces the original function at its original width, without allocating anything."""
        leaves = paths.flatten(weights)
        masks = self.masks(leaves)
        full = {name: self.full_size(name, leaf) for name, leaf in leaves.items()}
        graph = trace_layers(self.original, paths.replace(weights, full), inputs)
        analysis, cut = analysed(graph, self.state, masks)
        if self.by_step:
            check_steps(analysis, self.by_step, caches=self.state - self.kept.keys())
        self.cut_state.update(cut)
        return analysis

    def full_size(self, name: str, leaf: Any) -> Any:
        """Returns a leaf, or its abstract value before it was shrunk or packed."""
        axes = self.cut_state.get(name) or self.kept.get(name, {})
        if not isinstance(leaf, QuantizedArray) and (not axes or self._is_fresh(name, axes, leaf)):
            return leaf
        shape = list(leaf.shape)
        for axis, mask in axes.items():
            if shape[axis] != mask.sum():
                raise ValueError(
                    f"{name} has the shape {leaf.shape}, but this shrunk model expects "
                    f"{mask.sum()} on axis {axis}. Pass the params that shrink or load returned."
                )
            shape[axis] = len(mask)
        return jax.ShapeDtypeStruct(shape, leaf.dtype)


def as_compressed(verb: str, apply: Apply, params: PyTree, state: Any = None) -> Compressed:
    """Returns a verb's view of `apply`, with the leaves that `state` marks added.

    Raises:
      TypeError: if `apply` hides a function that jaxcomp returned, and with it its settings.
    """
    if not callable(apply):
        raise TypeError(
            f"{verb} takes a function apply(params, *inputs), not {type(apply).__name__}."
        )
    if hasattr(apply, "apply") and hasattr(apply, "init"):
        raise TypeError(f"{verb} takes a function. For a Linen module, use jaxcomp.linen.{verb}.")
    if not isinstance(apply, Compressed):
        if has_quantizers(params) or any(isinstance(f, Compressed) for f in wrapped_by(apply)):
            raise TypeError(
                f"{verb} needs the function that jaxcomp returned with these params, because that "
                "carries the model's settings. Pass it as it is, not the float model's function or "
                "one wrapped by jit, partial or lambda. Keyword arguments go in kwargs=."
            )
        apply = Compressed(apply)
    weights, _ = apply.split(params)
    counters = {
        name
        for name, leaf in paths.flatten(weights).items()
        if not isinstance(leaf, QuantizedArray)
        and not jnp.issubdtype(jax.typeof(leaf).dtype, jnp.inexact)
    }
    return dataclasses.replace(apply, state=apply.state | counters | paths.masked(weights, state))
