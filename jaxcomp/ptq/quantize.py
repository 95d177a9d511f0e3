"""Quantizes a trained model, given a few batches of its inputs."""

import collections
import dataclasses
import logging
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np

from jaxcomp.graph import paths
from jaxcomp.graph.compressed import as_compressed
from jaxcomp.graph.inputs import Inputs
from jaxcomp.graph.layers.matmul import Product
from jaxcomp.graph.layers.weights import Weights
from jaxcomp.graph.paths import PyTree
from jaxcomp.graph.trace import Apply
from jaxcomp.ptq import engine, marking, padding, sharding
from jaxcomp.ptq.engine import Batch
from jaxcomp.ptq.fallbacks import LayerReport
from jaxcomp.ptq.passes import Tracer
from jaxcomp.ptq.recipe import GroupSize, Recipe
from pallas_kernels.backend import Implementation

_LOG = logging.getLogger("jaxcomp")


def quantize(
    apply: Apply,
    params: PyTree,
    batches: Iterable[tuple[Any, ...]],
    *,
    mask: Iterable[Any] | Callable[..., Any] | Literal[True] | None = None,
    scheme: str = "w4a16",
    method: str = "gptq",
    group_size: GroupSize = None,
    fast: bool = False,
    act_order: bool | None = None,
    search: bool | None = None,
    correction: float | None = None,
    smooth: float | None = None,
    damping: float = 0.01,
    exclude: str | Iterable[str] = (),
    report: Callable[[LayerReport], object] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    state: Any = None,
    implementation: Implementation | None = None,
) -> tuple[Apply, PyTree]:
    """Quantizes dense, conv, scanned and expert layers, one after another in the order they run.

    A warning lists any matrix that is left float or falls back on a simpler method. If a mesh is
    set, or the arrays are on one, all its devices share the statistics and the solver.

    Args:
      apply: the model, `apply(params, *inputs, **kwargs)`.
      params: its trained parameters.
      batches: tuples of inputs, such as `[(x1,), (x2,)]`.
      mask: which positions are real: a list with a mask for each batch, or a function from a
        batch's inputs to its mask. A mask is True where real, and has the leading axes of the
        inputs, such as [examples] or [examples, positions]. A tuple gives each input its own, or
        None. `mask=True` says that nothing is padding. Without it, a batch that looks padded is
        refused.
      scheme: "w4a16", "w4a16-asym", "w8a16", "w8a8", "fp8" or "fp8-dynamic".
      method: "gptq", or "rtn" to round each weight to its nearest code.
      group_size: how many inputs share a scale in the first three schemes, or "channel" for all.
        By default each layer gets a size that fits it, which `summary` shows.
      fast: skip the correction, and with it the float model's pass.
      act_order: round the most active inputs first. On by default with GPTQ.
      search: clip each range to the least weighted error. On by default with GPTQ.
      correction: the share of earlier layers' error that each layer undoes. 0.5 with GPTQ,
        except in the fp8 schemes.
      smooth: SmoothQuant's alpha, or 0 for none. 0.5 for "w8a8", and otherwise 0.
      damping: what is added to the Hessian's diagonal, as a share of its mean.
      exclude: patterns for layers that stay float, such as "Dense_0" or "head/*".
      report: called for each matrix with a named tuple of `name`, `method`, `error`, `rtn_error`
        and `note`. The errors are mean squares of its outputs.
      kwargs: keyword arguments for `apply`.
      state: a mask over `params` that marks running state, such as BatchNorm's.
      implementation: forces a kernel: "reference", "gpu" or "tpu". By default the platform decides.

    Returns:
      A function that is called like `apply`, and `params` with `QuantizedArray`s for weights.
    """
    recipe = Recipe.of(
        scheme,
        method,
        group_size=group_size,
        fast=fast,
        act_order=act_order,
        search=search,
        correction=correction,
        smooth=smooth,
        damping=damping,
        implementation=implementation,
    )
    model = as_compressed("quantize", apply, params, state)
    if model.quantized or paths.packed(params):
        raise ValueError("This model is already quantized.")
    examples = [_inputs(batch, kwargs) for batch in batches]
    if not examples:
        raise ValueError("batches is empty. Even rtn needs one, to find the layers.")

    tracer, placed = Tracer(model, model.state), (params, examples[0].arrays())
    with sharding.on_mesh_of(placed):
        weights = tracer.trace(params, examples[0]).weights
    excluded = paths.matching(exclude, [*weights.by_leaf(), *weights.reasons])
    reasons = {n: r for n, r in _reasons(weights, recipe).items() if n not in excluded}
    left_float = reasons | dict.fromkeys(sorted(excluded), "it is excluded")
    chosen = {name: each for name, each in weights.by_leaf().items() if name not in left_float}
    if not chosen:
        raise ValueError(f"There is no layer to quantize.{_listed(left_float)}")
    _check_groups(recipe, {name: product.shape[2] for name, product in chosen.items()})

    used = examples if recipe.needs_data else examples[:1]
    with sharding.on_mesh_of(placed):
        graphs = [tracer.trace(params, inputs).graph for inputs in used]
    if recipe.needs_data and (masks := padding.masks_of(mask, used, graphs)):
        tracer = Tracer(marking.marked(model, model.state, chosen), model.state)
        used = [Inputs((x.args, x.kwargs, real), {}) for x, real in zip(used, masks, strict=True)]
    streams = [Batch(inputs, inputs if recipe.correction else None) for inputs in used]
    with sharding.on_mesh_of(placed):
        result = engine.run(tracer, recipe, params, streams, chosen)
    for row in result.reports if report else ():
        report(row)  # type: ignore[misc]
    notes = {
        n: f"it is left float, because {r}" for n, r in reasons.items() if n not in weights.biases
    }
    if notes := notes | {row.name: row.note for row in result.reports if row.note}:
        warnings.warn(f"Not everything was quantized as asked:{_listed(notes)}", stacklevel=2)
    model = dataclasses.replace(
        model, example=examples[0].abstract(), unquantized=left_float, implementation=implementation
    )
    return model, paths.replace(params, result.packed)


def _inputs(batch: Any, kwargs: Mapping[str, Any] | None) -> Inputs:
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


def _check_groups(recipe: Recipe, inputs: Mapping[str, int]) -> None:
    """Refuses a group size that does not fit some layer, or else logs those that were chosen."""
    if recipe.group_size is not None or recipe.format.scales != "group":
        recipe.for_layers(inputs)
        return
    layers = collections.defaultdict(list)
    for name, count in inputs.items():
        layers[recipe.for_row(count).group_size].append(name)
    parts = (
        f"{size} inputs for {names[0]}" + (f" and {len(names) - 1} more" if names[1:] else "")
        for size, names in layers.items()
    )
    _LOG.warning("jaxcomp.quantize chose groups of %s.", "; ".join(parts))


def _reasons(weights: Weights, recipe: Recipe) -> dict[str, str]:
    """Says why each matrix that must stay float does."""

    def obstacle(product: Product) -> str | None:
        if recipe.format.inputs is None and not recipe.smooth:
            return None
        if product.node.in_custom_rule:
            return "its input is inside a custom derivative"
        floating = jnp.issubdtype(product.data[0].dtype, jnp.floating)
        return None if floating else "its input is not floating-point"

    found = {product.view.leaf: r for product in weights.enclosing if (r := obstacle(product))}
    return found | weights.reasons


def _listed(reasons: Mapping[str, str]) -> str:
    return "".join(f"\n  {name}: {reason}" for name, reason in reasons.items())
