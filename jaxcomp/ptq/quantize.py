"""Quantizes a trained model, given a few batches of its inputs."""

import collections
import dataclasses
import itertools
import logging
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.graph import paths
from jaxcomp.graph.compressed import as_compressed
from jaxcomp.graph.inputs import Call, Inputs
from jaxcomp.graph.layers.matmul import Product
from jaxcomp.graph.layers.weights import Weights
from jaxcomp.graph.paths import PyTree
from jaxcomp.graph.trace import Apply
from jaxcomp.numerics import catalog
from jaxcomp.numerics.quantized_array import QuantizedArray
from jaxcomp.ptq import engine, marking, padding, rules, sharding
from jaxcomp.ptq.engine import Batch
from jaxcomp.ptq.options import RecipeOptions, takes
from jaxcomp.ptq.recipe import Recipe
from jaxcomp.ptq.report import LayerReport
from jaxcomp.ptq.rules import Choice
from jaxcomp.ptq.solver import Solver
from jaxcomp.ptq.stages import Tracer
from jaxcomp.ptq.store import BOTH, QUANTIZED, Address, DeviceStore
from pallas_kernels.backend import Implementation

_LOG = logging.getLogger("jaxcomp")


@takes(RecipeOptions)
def quantize(
    apply: Apply,
    params: PyTree,
    batches: Iterable[tuple[Any, ...]],
    *,
    mask: Iterable[Any] | Callable[..., Any] | Literal[True] | None = None,
    exclude: str | Iterable[str] = (),
    report: Callable[[LayerReport], object] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    state: Any = None,
    implementation: Implementation | None = None,
    **options: Any,
) -> tuple[Apply, PyTree]:
    """Quantizes dense, conv, scanned and expert layers, one after another in the order they run.

    Embedding tables are rounded to nearest.
    A warning lists any matrix that is left float or falls back on a simpler method. If a mesh is
    set, or the arrays are on one, all its devices share the statistics and the solver.

    >>> apply, packed = jaxcomp.quantize(apply, params, [(x,)], scheme="w4a16")
    >>> y = jax.jit(apply)(packed, x)

    Args:
      apply: the model, `apply(params, *inputs, **kwargs)`.
      params: its trained parameters.
      batches: tuples of inputs, such as `[(x1,), (x2,)]`. For several entry points, each is a
        tuple of the same `Call`s.
      mask: which positions are real: a list with a mask for each batch, or a function from a
        batch's inputs to its mask. A mask is True where real, and has the leading axes of the
        inputs, such as [examples] or [examples, positions]. A tuple gives each input its own, or
        None. `mask=True` says that nothing is padding. Without it, a batch that looks padded is
        refused.
      exclude: patterns for layers that stay float, such as "Dense_0" or "head/*".
      report: called with a `LayerReport` for each matrix.
      kwargs: keyword arguments for `apply`.
      state: a mask over `params` that marks running state, such as BatchNorm's.
      implementation: forces a back end of the kernels. By default the platform decides.
      **options: those of the recipe.

    Returns:
      A function that is called like `apply`, and `params` with `QuantizedArray`s for weights.
    """
    recipe = Recipe.of(RecipeOptions(**options), implementation)
    model = as_compressed("quantize", apply, params, state)
    if model.quantized or paths.packed(params):
        raise ValueError("This model is already quantized.")
    examples = [_inputs(batch, kwargs) for batch in batches]
    if not examples:
        raise ValueError("batches is empty. Even rtn needs one, to find the layers.")
    if len({jax.tree.structure((x.args, x.kwargs)) for x in examples}) > 1 and any(
        x.is_several for x in examples
    ):
        raise ValueError("Every batch must be a tuple of the same Calls, in the same order.")

    tracer, placed = Tracer(model, model.state), (params, examples[0].arrays())
    with sharding.on_mesh_of(placed):
        weights = tracer.trace(params, examples[0]).weights
    excluded = paths.matching(exclude, [*weights.by_leaf(), *weights.reasons])
    float_tables = model.float_tables(weights.tables)
    choices = _choices(recipe, weights, excluded | float_tables.keys())
    reasons = {n: r for n, r in _reasons(weights, recipe, choices).items() if n not in excluded}
    reasons |= {name: reason for name, reason in float_tables.items() if name not in excluded}
    left_float = reasons | dict.fromkeys(sorted(excluded), "it is excluded")
    if not (chosen := {name: each for name, each in choices.items() if name not in left_float}):
        raise ValueError(f"There is no layer to quantize.{_listed(left_float)}")
    _log_groups(recipe, chosen)

    used = examples if recipe.needs_data else examples[:1]
    with sharding.on_mesh_of(placed):
        graphs = [tracer.trace(params, inputs).graph for inputs in used]
    if recipe.needs_data and (masks := padding.masks_of(mask, used, graphs)):
        tracer = Tracer(marking.marked(model, model.state, chosen), model.state)
        used = [Inputs((x.args, x.kwargs, real), {}) for x, real in zip(used, masks, strict=True)]
    with sharding.on_mesh_of(placed):
        packed, rows = _solve(tracer, recipe, params, chosen, used)
    if report is not None:
        for row in rows:
            report(row)
    notes = {
        n: f"it is left float, because {r}" for n, r in reasons.items() if n not in weights.biases
    }
    if notes := notes | {row.name: row.note for row in rows if row.note}:
        warnings.warn(f"Not everything was quantized as asked:{_listed(notes)}", stacklevel=2)
    model = dataclasses.replace(
        model, example=examples[0].abstract(), unquantized=left_float, implementation=implementation
    )
    return model, paths.replace(params, packed)


def _solve(
    tracer: Tracer,
    recipe: Recipe,
    params: PyTree,
    chosen: Mapping[str, Choice],
    batches: list[Inputs],
) -> tuple[dict[str, QuantizedArray], list[LayerReport]]:
    """Runs the engine with all activations on the device, and the float model on every batch."""
    traces = [tracer.trace(params, inputs) for inputs in batches]
    solver, products = Solver(recipe, params, chosen), traces[0].weights.by_leaf()
    repeated = [name for name in chosen if any(name in each.repeated for each in traces)]
    once, packed = [name for name in chosen if name not in repeated], {}
    if recipe.needs_data and repeated:
        engine.solve_repeated(tracer, solver, params, repeated, batches)
        packed = {name: solver.pack(products[name]) for name in repeated}
        solver.substitute(packed)
    if recipe.needs_data and once:
        store = DeviceStore()
        streams = BOTH if recipe.correction else QUANTIZED
        for (number, inputs), stream in itertools.product(enumerate(batches), streams):
            store.save(Address(number, stream), dict(enumerate(inputs.arrays())))
        engine.run(tracer, solver, params, once, [Batch(x, streams) for x in batches], store)
    elif once:  # With no statistics to gather, the model need not run.
        for stage in tracer.stages(traces[0], once):
            solver.solve(stage, None)
    packed |= {name: solver.pack(products[name]) for name in chosen if name not in packed}
    return packed, solver.reports


def _inputs(batch: Any, kwargs: Mapping[str, Any] | None) -> Inputs:
    if isinstance(batch, Call):
        raise TypeError(
            "Each batch is a tuple with a Call for each entry point: [(first, second)]."
        )
    if not isinstance(batch, tuple):
        raise TypeError(
            f"Each batch is a tuple of inputs, not a {type(batch).__name__}. Pass [(x,), ...], "
            "without labels."
        )
    inputs = Inputs.example("quantize", batch, kwargs)
    if inputs.arrays() and not any(array.size for array in inputs.arrays()):
        raise ValueError("A batch is empty.")
    # A data loader may fill the same buffer again.
    return inputs.map(lambda array: array.copy() if isinstance(array, np.ndarray) else array)


def _choices(recipe: Recipe, weights: Weights, excluded: Collection[str]) -> dict[str, Choice]:
    """Gives each layer its format. A group size that the user gave must fit."""
    products, unfit = weights.by_leaf(), weights.reasons.keys() | excluded
    inputs = {name: product.shape[2] for name, product in products.items() if name not in unfit}
    names = [*products, *weights.reasons]
    ruled = rules.first_matches(recipe.rules, lambda x: paths.matching(x, names) - unfit)
    if recipe.group_size is not None:
        free = ruled.keys() | weights.tables.keys()
        recipe.for_layers({name: count for name, count in inputs.items() if name not in free})
    return {n: rules.choose(n, count, ruled.get(n), recipe.format) for n, count in inputs.items()}


def _log_groups(recipe: Recipe, choices: Mapping[str, Choice]) -> None:
    """Says which group sizes were chosen, if the user gave none."""
    layers = collections.defaultdict(list)
    for name, (format_, _) in choices.items():
        if format_ is not None and format_.name == recipe.scheme and catalog.is_open(recipe.format):
            layers[format_.group_size or "all"].append(name)
    parts = (
        f"{size} inputs for {names[0]}" + (f" and {len(names) - 1} more" if names[1:] else "")
        for size, names in layers.items()
    )
    if layers:
        _LOG.warning("jaxcomp.quantize chose groups of %s.", "; ".join(parts))


def _reasons(weights: Weights, recipe: Recipe, choices: Mapping[str, Choice]) -> dict[str, str]:
    """Says why each matrix that must stay float does."""

    def obstacle(product: Product) -> str | None:
        format_, note = choices.get(product.view.leaf, Choice(None))
        if format_ is None:
            return note and note.rpartition(", so ")[0]
        if format_.inputs is None and not recipe.smooth:
            return None
        if product.node.in_custom_rule:
            return "its input is inside a custom derivative"
        floating = jnp.issubdtype(product.data[0].dtype, jnp.floating)
        return None if floating else "its input is not floating-point"

    found = {
        product.view.leaf: r for product in weights.products.values() if (r := obstacle(product))
    }
    return found | weights.reasons


def _listed(reasons: Mapping[str, str]) -> str:
    return "".join(f"\n  {name}: {reason}" for name, reason in reasons.items())
