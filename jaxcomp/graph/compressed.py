"""The function that every verb returns: the user's own, plus what has been done to it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.graph import paths
from jaxcomp.graph.evaluate import evaluate, on_operand
from jaxcomp.graph.inputs import Inputs
from jaxcomp.graph.layers import packed
from jaxcomp.graph.layers.find import Layer, Stack, find_layers
from jaxcomp.graph.paths import PyTree
from jaxcomp.graph.pruning import propagate
from jaxcomp.graph.pruning.narrow import Kept
from jaxcomp.graph.pruning.union_find import Components
from jaxcomp.graph.trace import Apply, Graph, Value, trace
from jaxcomp.graph.wrapped import wrapped_by
from jaxcomp.numerics import learned, learned_format
from jaxcomp.numerics.quantized_array import QuantizedArray
from pallas_kernels.backend import Implementation
from pallas_kernels.sharding import replicated

# By layer, then "w" for its weight or "x" for its input, then the scalar's name.
Quantizers = dict[str, dict[str, dict[str, jax.Array]]]
Masks = Mapping[str, Mapping[int, np.ndarray]]  # by leaf and axis, over its original indices
Hook = Callable[[jax.Array], jax.Array]


def has_quantizers(params: PyTree) -> bool:
    """Whether `params` has the form that `fake_quantize` returns."""
    return isinstance(params, Mapping) and set(params) == {"model", "quant"}


def read_quantizers(tree: PyTree) -> Quantizers:
    """Returns `params["quant"]` as plain dicts, whatever Flax has put it in."""
    quantizers: Quantizers = {}
    for name, leaf in paths.flatten(tree).items():
        layer, role, scalar = name.rsplit("/", 2)
        quantizers.setdefault(layer, {}).setdefault(role, {})[scalar] = leaf
    return quantizers


def in_role(quantizers: Quantizers, role: str) -> dict[str, dict[str, jax.Array]]:
    return {layer: roles[role] for layer, roles in quantizers.items() if role in roles}


def with_formats(quantizers: Quantizers) -> dict[str, dict[str, jax.Array]]:
    """The scalars of the weights that are trained in a serving format."""
    return {n: own for n, own in in_role(quantizers, "w").items() if learned_format.has_format(own)}


class Analysis(NamedTuple):
    """What tracing shows of the model at its original width.

    Attributes:
      graph: the traced call.
      layers: as in `Layers`, like `tables` and `stacks`.
      not_layers: why each other matrix is not a layer. Biases are left out.
      components: the sets of indices that can only be deleted together.
      deleted: for each component, whether `shrink` has removed it.
    """

    graph: Graph
    layers: dict[str, Layer]
    not_layers: dict[str, str]
    tables: dict[str, set[int]]
    stacks: dict[str, Stack]
    components: Components
    deleted: np.ndarray

    def remaining(self, value: Value, axis: int) -> np.ndarray:
        """Returns the component of each index that an axis still has."""
        labels = self.components.labels[value][axis]
        return labels[~self.deleted[labels]]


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

    def __call__(self, params: PyTree, /, *args: Any, **kwargs: Any) -> Any:
        hooks = {
            layer: functools.partial(
                learned.quantize_input,
                scalars=scalars,
                signed=layer not in self.unsigned,
                implementation=self.implementation,
            )
            for layer, scalars in in_role(self.split(params)[1], "x").items()
        }
        weights, quantizers = self._gathered(params)
        direct: dict[str, QuantizedArray | packed.InTraining] = {
            name: x for name, x in paths.packed(weights).items() if x.rows or x.input_rounding
        }
        leaves = paths.flatten(weights)
        for name, scalars in with_formats(quantizers).items():
            if rounding := learned_format.rounding(scalars, leaves[name].dtype):
                direct[name] = packed.InTraining(learned_format.Layout.of(scalars).rows, rounding)
        return self.run(self.dense(params), Inputs(args, kwargs), hooks, direct=direct)

    def __repr__(self) -> str:
        return f"<jaxcomp's compressed form of {self.original!r}>"

    def is_needed_for(self, params: PyTree) -> bool:
        """Whether the original function would not do in this one's place."""
        return bool(self.quantized or self.kept or paths.packed(params))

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
        dense = {}
        for name, leaf in paths.flatten(weights).items():
            if isinstance(leaf, QuantizedArray):
                dense[name] = leaf.dequantize()
            elif scalars := quantizers.get(name, {}).get("w"):
                dense[name] = learned.quantize_weight(leaf, scalars, self.implementation)
        return paths.replace(weights, dense)

    def run(
        self,
        dense: PyTree,
        inputs: Inputs,
        hooks: Mapping[str, Hook],
        remat: bool = True,
        direct: packed.Direct | None = None,
    ) -> Any:
        """Calls the model on dense weights, and passes some layers' inputs through hooks.

        Layers whose weight is also in `direct` use that, packed as it is, where they can.
        """
        if not self.kept and not hooks and not direct:
            return self.original(dense, *inputs.args, **inputs.kwargs)
        # A jaxpr fixes the batch size and the mode, so each call traces again. Under jit that
        # happens once.
        kept: Kept = {}
        if self.kept:
            analysis = self.analyse(dense, inputs)
            graph, layers, kept = analysis.graph, analysis.layers, _kept_indices(analysis)
        else:
            graph = trace(self.original, dense, inputs)
            layers = find_layers(graph, self.state).layers
        sites = packed.hooks(graph, direct, kept, self.implementation) if direct else {}
        sites |= {
            use.node: on_operand(1 - use.position, hooks[name], sites.get(use.node))
            for name in hooks.keys() & layers.keys()
            for use in layers[name].uses
        }
        return evaluate(graph, [*jax.tree.leaves(dense), *inputs.arrays()], kept, sites, remat)

    def analyse(self, weights: PyTree, inputs: Inputs) -> Analysis:
        """Traces the original function at its original width, without allocating anything."""
        leaves = paths.flatten(weights)
        if missing := self.kept.keys() - leaves.keys():
            raise ValueError(f"This shrunk model needs {sorted(missing)}, which params lacks.")
        full = {name: self.full_size(name, leaf) for name, leaf in leaves.items()}
        graph = trace(self.original, paths.replace(weights, full), inputs)
        found = find_layers(graph, self.state)
        layers = found.layers
        components = propagate.follow(graph, layers, self.state)
        deleted = np.zeros(len(components.reasons), bool)
        for name, axes in self.kept.items():
            for axis, mask in axes.items():
                labels = components.labels[graph.leaves[name]][axis][~mask]
                if reason := max(components.reasons[labels]):
                    raise ValueError(f"{name} was shrunk, but this call needs it whole: {reason}.")
                deleted[labels] = True
        for name, leaf in graph.leaves.items():
            for axis, labels in enumerate(components.labels[leaf]):
                lost = deleted[labels] & self.kept.get(name, {}).get(axis, True)
                if lost.any() and propagate.is_zeroed(name, axis, layers, self.state):
                    raise ValueError(
                        f"In this call {name} writes to channels that were removed. The call that "
                        "find_groups traced must use every layer."
                    )
        if self.by_step:
            self._check_steps(graph, components)
        return Analysis(
            graph=graph,
            layers=layers,
            not_layers={n: why for n, why in found.reasons.items() if n not in found.vectors},
            tables=found.tables,
            stacks=found.stacks,
            components=components,
            deleted=deleted,
        )

    def _check_steps(self, graph: Graph, components: Components) -> None:
        """Checks that nothing in this call would have to be cut in another way for each step."""
        fixed = components.placed.copy()
        for name, leaf in graph.leaves.items():
            for axis, labels in enumerate(components.labels[leaf]):
                fixed[labels] |= axis not in self.by_step.get(name, {})
        for name, axes in self.by_step.items():
            for axis, mask in axes.items():
                if fixed[components.labels[graph.leaves[name]][axis][mask]].any():
                    raise ValueError(
                        f"Each step of a scan kept other channels of {name}, and this call meets "
                        "them with a constant, an output or a weight that was not cut to match. "
                        "Give find_groups this call."
                    )

    def full_size(self, name: str, leaf: Any) -> Any:
        """Returns a leaf, or its abstract value before it was shrunk or packed."""
        if not isinstance(leaf, QuantizedArray) and name not in self.kept:
            return leaf
        shape = list(leaf.shape)
        for axis, mask in self.kept.get(name, {}).items():
            if shape[axis] != mask.sum():
                raise ValueError(
                    f"{name} has the shape {leaf.shape}, but this shrunk model expects "
                    f"{mask.sum()} on axis {axis}. Pass the params that shrink or load returned."
                )
            shape[axis] = len(mask)
        return jax.ShapeDtypeStruct(shape, leaf.dtype)


def _kept_indices(analysis: Analysis) -> Kept:
    kept: dict[Value, dict[int, np.ndarray]] = {}
    for value, axes in analysis.components.labels.items():
        for axis, labels in enumerate(axes):
            if analysis.deleted[labels].any():
                kept.setdefault(value, {})[axis] = np.flatnonzero(~analysis.deleted[labels])
    return kept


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
