"""jaxcomp's verbs for NNX: each takes a module, and returns a new one.

Every variable that is not an `nnx.Param` is running state, random streams included. A verb traces
the module in the mode that it is in, and leaves it unchanged.
"""

import dataclasses
import functools
import os
from collections.abc import Iterable, Mapping
from typing import Any

import flax
import jax
import numpy as np

from jaxcomp.checkpoint import export as exporting
from jaxcomp.checkpoint import store
from jaxcomp.graph.compressed import Compressed
from jaxcomp.graph.inputs import Call, Inputs
from jaxcomp.graph.pruning import find_groups as finding
from jaxcomp.graph.pruning import shrink as shrinking
from jaxcomp.graph.pruning.groups import Groups, nested
from jaxcomp.graph.trace import Apply, trace
from jaxcomp.ptq import quantize as post_training
from jaxcomp.qat import quantizers as training
from jaxcomp.report import summary as summaries
from jaxcomp.report.summary import Summary

try:
    from flax import nnx
except ImportError as error:
    raise ImportError(
        f"Flax {flax.__version__} cannot load NNX with JAX {jax.__version__}. Upgrade Flax, or if "
        'that does not help, run pip install "jax<0.12.2".'
    ) from error

from jaxcomp.nnx import function, modes
from jaxcomp.nnx.module import CompressedModule, inner, pair, variables

__all__ = [
    "export",
    "fake_quantize",
    "find_groups",
    "load",
    "pack",
    "quantize",
    "save",
    "shrink",
    "summary",
]

Kwargs = Mapping[str, Any] | None


def _wrap(module: nnx.Module, apply: Apply, params: Any) -> Any:
    if not isinstance(apply, Compressed) or not apply.is_needed_for(params):
        return function.with_leaves(inner(module), params)
    leaves, quantizers = apply.split(params)
    return CompressedModule(function.with_leaves(inner(module), leaves), quantizers, apply)


def _calls(inputs: Any) -> Any:
    """Tells a `Call`'s method, such as "decoder.step", from an argument of the same name."""

    def one(call: Call) -> Call:
        kwargs = dict(call.kwargs)
        if not isinstance(method := kwargs.pop("method", "__call__"), str):
            raise TypeError(
                f'method is a name, such as "encode" or "decoder.step", not {method!r}.'
            )
        path = [int(part) if part.isdigit() else part for part in method.split(".")]
        return Call(*call.inputs, **kwargs, **{function.METHOD: tuple(path)})

    if not isinstance(inputs, tuple):
        return inputs
    return tuple(one(each) if isinstance(each, Call) else each for each in inputs)


def fake_quantize(module: nnx.Module, *inputs: Any, **options: Any) -> CompressedModule:
    """Adds learned quantizers to a module, as `jaxcomp.fake_quantize` does.

    The quantizers' scalars are `nnx.Param`s of the result. `start` takes a module.

    Examples:
      >>> model = jaxcomp.nnx.fake_quantize(model, x)
      >>> optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)
    """
    if options.get("start") is not None:
        options["start"] = pair(options["start"])[1]
    return _wrap(module, *training.fake_quantize(*pair(module), *_calls(inputs), **options))


def find_groups(
    module: nnx.Module,
    *inputs: Any,
    kwargs: Kwargs = None,
    exclude: str | Iterable[str] = (),
    through_norms: bool = False,
) -> Groups:
    """Finds the channels that can be pruned together, as `jaxcomp.find_groups` does.

    The groups suit `nnx.Optimizer(module, tx, wrt=nnx.Param)`.

    Examples:
      >>> groups = jaxcomp.nnx.find_groups(model, x)
    """
    groups = finding.find_groups(
        *pair(module), *_calls(inputs), kwargs=kwargs, exclude=exclude, through_norms=through_norms
    )
    return nested(groups) if isinstance(module, CompressedModule) else groups


def shrink(module: nnx.Module, groups: Groups, **options: Any) -> nnx.Module:
    """Removes the pruned groups from a module, as `jaxcomp.shrink` does.

    Examples:
      >>> model = jaxcomp.nnx.shrink(model, groups)
    """
    return _wrap(module, *shrinking.shrink(*pair(module), groups, **options))


def pack(module: nnx.Module) -> CompressedModule:
    """Stores a trained module's quantized weights as packed codes, as `jaxcomp.pack` does.

    Examples:
      >>> model = jaxcomp.nnx.pack(model)
    """
    return _wrap(module, *training.pack(*pair(module)))


def quantize(
    module: nnx.Module, batches: Iterable[tuple[Any, ...]], **options: Any
) -> CompressedModule:
    """Quantizes a trained module on a few batches of inputs, as `jaxcomp.quantize` does.

    It calibrates in evaluation mode, and the result is in that mode.

    Examples:
      >>> model = jaxcomp.nnx.quantize(model, [(x,)], scheme="w4a16")
    """
    inner(module)
    module = modes.evaluating(module)
    return _wrap(module, *post_training.quantize(*pair(module), map(_calls, batches), **options))


def summary(module: nnx.Module, *inputs: Any, kwargs: Kwargs = None) -> Summary:
    """Counts a module's widths, bits, MACs, BOPs and bytes, as `jaxcomp.summary` does.

    Examples:
      >>> costs = jaxcomp.nnx.summary(model, x[:1])
    """
    return summaries.summary(*pair(module), *_calls(inputs), kwargs=kwargs)


def save(directory: str | os.PathLike[str], module: nnx.Module) -> None:
    """Writes a module's variables, its mode and how it was compressed, as `jaxcomp.save` does.

    Examples:
      >>> jaxcomp.nnx.save("out/model", model)
    """
    flags = modes.of(inner(module))
    store.write(directory, *pair(modes.evaluating(module)), flags)


def load(
    directory: str | os.PathLike[str],
    module: nnx.Module,
    *,
    shardings: Any = None,
    verify: bool = True,
) -> nnx.Module:
    """Reads a saved module, as `jaxcomp.load` does.

    `module` is the original at its full width, and may come from `nnx.eval_shape`. The result is in
    the mode that it was saved in, or in evaluation mode if `module` is. `shardings` is one
    sharding, or a tree like the original's state, such as `nnx.get_named_sharding` gives.

    Examples:
      >>> model = jaxcomp.nnx.load("out/model", original)
    """
    if inner(module) is not module:
        raise TypeError("load takes the uncompressed module.")
    saved = store.Saved(directory)
    # The check needs the flags that the save was made with, whichever the result has.
    apply, leaves = pair(modes.evaluating(modes.with_modes(module, saved.settings.modes)))
    module = modes.with_modes(module, saved.settings.modes, modes.of(module))
    return _wrap(module, *saved.load(apply.original, leaves, shardings, verify))


def export(
    path: str | os.PathLike[str], module: nnx.Module, *inputs: Any, **options: Any
) -> dict[str, np.ndarray] | None:
    """Writes a module as ONNX or StableHLO, which run without its code, as `jaxcomp.export` does.

    Put the module in evaluation mode. Only with `stateful` may the call update its variables.

    Examples:
      >>> jaxcomp.nnx.export("model.onnx", model, x)
    """
    apply, params = pair(module)
    original = functools.partial(_exported, inner(module), bool(options.get("stateful")))
    apply = dataclasses.replace(apply, original=original)
    return exporting.export(path, apply, params, *_calls(inputs), **options)


def _exported(model: nnx.Module, stateful: bool, leaves: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Returns the output and, if `stateful`, the leaves that changed."""
    effects, changed = function.run(model, leaves, *args, **kwargs)
    if effects.arguments or jax.tree.leaves(effects.attributes):
        raise ValueError("The call changes an argument or adds a variable, which a file cannot do.")
    own = variables(model)
    if streams := {name for name in changed if isinstance(own.get(name), nnx.RngState)}:
        # Keys may be drawn and not used, as `nnx.RNN`'s are.
        def output(leaves: Any, /, *args: Any, **kwargs: Any) -> Any:
            return function.run(model, leaves, *args, **kwargs)[0]

        drawn = streams & trace(output, leaves, Inputs(args, kwargs)).leaves_read()
        changed = {name: x for name, x in changed.items() if name not in streams - drawn}
    if refused := changed.keys() & streams if stateful else changed:
        raise ValueError(
            f"The call updates {min(refused)}. If the module is in training mode, call .eval() on "
            "it first. For a cache, pass stateful=True."
        )
    result = function.unboxed(effects.output, str)
    return (result, changed) if stateful else result
