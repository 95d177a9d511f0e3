"""jaxcomp's verbs for NNX: each takes a module, and returns a new one.

Every variable that is not an `nnx.Param` is running state, random streams included. A verb traces
the module in the mode that it is in, and leaves it unchanged.
"""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from typing import Any

import flax
import jax

from jaxcomp.checkpoint import export as exporting
from jaxcomp.checkpoint import store
from jaxcomp.distill import without_quantizers
from jaxcomp.graph import paths
from jaxcomp.graph.compressed import Compressed
from jaxcomp.graph.inputs import Inputs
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

from jaxcomp.nnx import arguments, modes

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


class QuantizerParam(nnx.Param):
    """A quantizer's width, range, exponent, step or offset."""


class CompressedModule(nnx.Module):
    """Stands in for a module once it is compressed, and is called as that was.

    Attributes:
      model: holds the variables and the mode. Calling it directly would bypass the compression.
      quant: the quantizers' scalars.
    """

    def __init__(self, model: nnx.Module, quantizers: Any, settings: Compressed) -> None:
        self.model = model
        self.quant = nnx.data(jax.tree.map(QuantizerParam, quantizers))
        self._settings = nnx.static(dataclasses.replace(settings, original=_unbound))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        apply, params = _pair(self)
        (output, updates), changed = apply(params, *args, **kwargs)
        arguments.update(args, kwargs, updates)
        state = nnx.filter_state(
            nnx.state(self.model), lambda path, _: "/".join(map(str, path)) in changed
        )
        nnx.update(self.model, paths.replace(state, changed))
        return output


@without_quantizers.register
def _float_module(module: CompressedModule) -> CompressedModule:
    return CompressedModule(module.model, {}, module._settings)


def _unbound(*_: Any) -> None:
    """Takes the place of the model's function, which depends on the mode at each call."""


def _variables(model: nnx.Module) -> dict[str, nnx.Variable]:
    flat = nnx.to_flat_state(nnx.state(model, nnx.Variable))
    return {"/".join(map(str, path)): variable for path, variable in flat}


def _running_state(model: nnx.Module) -> dict[str, Any]:
    return paths.flatten(nnx.state(model, nnx.Not(nnx.Param)))


def _inner(module: nnx.Module) -> nnx.Module:
    if not isinstance(module, nnx.Module):
        raise TypeError(f"Expected an instance of an NNX module, not {type(module).__name__}.")
    return module.model if isinstance(module, CompressedModule) else module


def _with_leaves(model: nnx.Module, leaves: Mapping[str, Any]) -> Any:
    graphdef, state = nnx.split(model)
    return nnx.merge(graphdef, paths.replace(state, leaves), copy=True)


def _pair(module: nnx.Module, returns_state: bool = True) -> tuple[Compressed, Any]:
    """Returns the module as a function of its leaves by name, and those leaves.

    With `returns_state` it gives `((output, updates to the arguments), updates to the leaves)`.
    """
    model = _inner(module)

    def apply(leaves: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        copy = _with_leaves(model, leaves)
        before = _running_state(copy)
        output, updates = arguments.call(copy, args, kwargs)
        changed = {n: x for n, x in _running_state(copy).items() if x is not before.get(n)}
        if added := sorted(changed.keys() - before.keys()):
            raise ValueError(f"A compressed module cannot add variables when called: {added}.")
        if returns_state:
            return (output, updates), changed
        if updates:
            raise ValueError("The call updates an argument, which an exported function cannot do.")
        if changed:
            _check_idle(model, leaves, Inputs(args, kwargs), changed)
        return output

    leaves = paths.flatten(nnx.state(model))
    if not isinstance(module, CompressedModule):
        return Compressed(apply, state=frozenset(_running_state(model))), leaves
    function = dataclasses.replace(module._settings, original=apply)
    quantizers = jax.tree.map(lambda x: x[...], module.quant, is_leaf=arguments.is_variable)
    return function, function.join(leaves, quantizers)


def _check_idle(model: nnx.Module, leaves: Any, inputs: Inputs, changed: Iterable[str]) -> None:
    """Refuses changes of state, but for keys that are drawn and not used, as `nnx.RNN`'s are."""
    graph = trace(lambda own, /, *a, **k: _with_leaves(model, own)(*a, **k), leaves, inputs)
    streams = {name for name, v in _variables(model).items() if isinstance(v, nnx.RngState)}
    if names := set(changed) - (streams - graph.leaves_read()):
        raise ValueError(
            f"The call updates {min(names)}, which an exported function cannot do. If the module "
            "is in training mode, call .eval() on it first."
        )


def _wrap(module: nnx.Module, apply: Apply, params: Any) -> Any:
    if not isinstance(apply, Compressed) or not apply.is_needed_for(params):
        return _with_leaves(_inner(module), params)
    leaves, quantizers = apply.split(params)
    return CompressedModule(_with_leaves(_inner(module), leaves), quantizers, apply)


def fake_quantize(module: nnx.Module, *inputs: Any, **options: Any) -> CompressedModule:
    """Adds learned quantizers to a module, as `jaxcomp.fake_quantize` does.

    The quantizers' scalars are `nnx.Param`s of the result. `start` takes a module.

    Examples:
      >>> model = jaxcomp.nnx.fake_quantize(model, x)
      >>> optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)
    """
    if options.get("start") is not None:
        options["start"] = _pair(options["start"])[1]
    return _wrap(module, *training.fake_quantize(*_pair(module), *inputs, **options))


def find_groups(
    module: nnx.Module,
    *inputs: Any,
    kwargs: Kwargs = None,
    exclude: str | Iterable[str] = (),
    through_norms: bool = False,
) -> Groups:
    """Finds the channels that can be pruned together, as `jaxcomp.find_groups` does.

    The groups suit `nnx.Optimizer(module, tx, wrt=nnx.Param)`.
    """
    groups = finding.find_groups(
        *_pair(module), *inputs, kwargs=kwargs, exclude=exclude, through_norms=through_norms
    )
    return nested(groups) if isinstance(module, CompressedModule) else groups


def shrink(module: nnx.Module, groups: Groups, **options: Any) -> nnx.Module:
    """Removes the pruned groups from a module, as `jaxcomp.shrink` does."""
    return _wrap(module, *shrinking.shrink(*_pair(module), groups, **options))


def pack(module: nnx.Module) -> CompressedModule:
    """Stores a trained module's quantized weights as packed codes, as `jaxcomp.pack` does."""
    return _wrap(module, *training.pack(*_pair(module)))


def quantize(
    module: nnx.Module, batches: Iterable[tuple[Any, ...]], **options: Any
) -> CompressedModule:
    """Quantizes a trained module on a few batches of inputs, as `jaxcomp.quantize` does.

    It calibrates in evaluation mode, and the result is in that mode.
    """
    _inner(module)
    module = modes.evaluating(module)
    return _wrap(module, *post_training.quantize(*_pair(module), batches, **options))


def summary(module: nnx.Module, *inputs: Any, kwargs: Kwargs = None) -> Summary:
    """Counts a module's widths, bits, MACs, BOPs and bytes, as `jaxcomp.summary` does."""
    return summaries.summary(*_pair(module), *inputs, kwargs=kwargs)


def save(directory: str | os.PathLike[str], module: nnx.Module) -> None:
    """Writes a module's variables, its mode and how it was compressed, as `jaxcomp.save` does."""
    flags = modes.of(_inner(module))
    store.write(directory, *_pair(modes.evaluating(module)), flags)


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
    """
    if _inner(module) is not module:
        raise TypeError("load takes the uncompressed module.")
    saved = store.Saved(directory)
    # The check needs the flags that the save was made with, whichever the result has.
    apply, leaves = _pair(modes.evaluating(modes.with_modes(module, saved.settings.modes)))
    module = modes.with_modes(module, saved.settings.modes, modes.of(module))
    return _wrap(module, *saved.load(apply.original, leaves, shardings, verify))


def export(path: str | os.PathLike[str], module: nnx.Module, *inputs: Any, **options: Any) -> None:
    """Writes a module as one program that runs without its code, as `jaxcomp.export` does.

    The call must update no state, so put the module in evaluation mode.
    """
    exporting.export(path, *_pair(module, returns_state=False), *inputs, **options)
