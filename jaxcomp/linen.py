"""jaxcomp's verbs for Linen: each takes a module and its variables.

Every collection but "params" is running state. While a verb traces the module, that state is
mutable and random streams are supplied, so `kwargs={"train": True}` is all that a mode needs.
"""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from jaxcomp.checkpoint import export as exporting
from jaxcomp.checkpoint import store
from jaxcomp.graph import paths
from jaxcomp.graph.compressed import Compressed
from jaxcomp.graph.pruning import find_groups as finding
from jaxcomp.graph.pruning import shrink as shrinking
from jaxcomp.graph.pruning.groups import Groups
from jaxcomp.graph.quant_tree import has_quantizers
from jaxcomp.graph.trace import Apply
from jaxcomp.ptq import quantize as post_training
from jaxcomp.qat import quantizers as training
from jaxcomp.report import summary as summaries
from jaxcomp.report.summary import Summary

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

Variables = Mapping[str, Any]
Kwargs = Mapping[str, Any] | None

# The core works on one tree: the "params" collection, so that layers have the names that the
# optimizer sees, with all other collections under this key.
_STATE = "@state"


@dataclasses.dataclass(frozen=True, eq=False)
class CompressedModule:
    """Stands in for a module once it is compressed, and shows that module's settings."""

    _module: nn.Module
    _apply: Apply

    def apply(self, variables: Variables, *args: Any, **kwargs: Any) -> Any:
        """Calls the model, with `method=`, `mutable=` and the rest as for `nn.Module.apply`."""
        tree, apply = _to_tree(variables), self._apply
        if isinstance(apply, Compressed):  # A call may bring more state, such as a cache.
            names = paths.flatten({_STATE: apply.split(tree)[0][_STATE]})
            apply = dataclasses.replace(apply, state=apply.state | names.keys())
        return apply(tree, *args, **kwargs)

    def clone(self, **updates: Any) -> "CompressedModule":
        """Returns the same model with other settings, such as `decode=True`."""
        original = _function(module := self._module.clone(**updates))
        if isinstance(self._apply, Compressed):
            original = dataclasses.replace(self._apply, original=original)
        return CompressedModule(module, original)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if callable(getattr(type(self._module), name, None)) or isinstance(
            value := getattr(self._module, name), nn.Module
        ):
            raise AttributeError(
                f"{name} would run uncompressed. Call a method as apply(variables, ..., method=)."
            )
        return value


Module = nn.Module | CompressedModule


def _to_tree(variables: Variables) -> dict[str, Any]:
    if not isinstance(variables, Mapping) or "params" not in variables:
        raise ValueError('Expected all the variables, as in {"params": ..., "batch_stats": ...}.')
    params = variables["params"]
    state = {name: tree for name, tree in variables.items() if name != "params"}
    if has_quantizers(params):
        return {"model": {**params["model"], _STATE: state}, "quant": params["quant"]}
    return {**params, _STATE: state}


def _to_variables(tree: Mapping[str, Any]) -> dict[str, Any]:
    params = dict(tree["model"] if has_quantizers(tree) else tree)
    state = params.pop(_STATE)
    return {"params": {**tree, "model": params} if has_quantizers(tree) else params, **state}


def _function(module: Module) -> Apply:
    if isinstance(module, CompressedModule):
        return module._apply
    if not isinstance(module, nn.Module):
        raise TypeError(f"Expected an instance of a Linen module, not {type(module).__name__}.")
    return lambda tree, *args, **kwargs: module.apply(_to_variables(tree), *args, **kwargs)


def _tracing(variables: Variables, kwargs: Kwargs, /, **options: Any) -> dict[str, Any]:
    """Adds to `options` the `kwargs=` and `state=` with which the core can trace any mode."""
    if "state" in options:
        raise TypeError('Linen needs no state=: every collection but "params" is running state.')
    # Linen falls back on the "params" stream for any other that is missing.
    supplied = {"rngs": {"params": jax.random.key(0)}}
    mutable = [name for name in variables if name != "params"] or False
    return options | {
        "kwargs": {**supplied, "mutable": mutable, **(kwargs or {})},
        "state": lambda tree: {name: name == _STATE for name in tree},
    }


def _wrap(module: Module, apply: Apply, tree: Any) -> tuple[CompressedModule, dict[str, Any]]:
    original = module._module if isinstance(module, CompressedModule) else module
    return CompressedModule(original, apply), _to_variables(tree)


def fake_quantize(
    module: Module, variables: Variables, *inputs: Any, kwargs: Kwargs = None, **options: Any
) -> tuple[CompressedModule, dict[str, Any]]:
    """Adds learned quantizers to a module, as `jaxcomp.fake_quantize` does.

    `variables["params"]` becomes `{"model": ..., "quant": ...}`. `start` takes variables.

    Examples:
      >>> model, variables = jaxcomp.linen.fake_quantize(model, variables, x)
      >>> y = model.apply(variables, x)
    """
    apply, tree = _function(module), _to_tree(variables)
    options = _tracing(variables, kwargs, **options)
    if options.get("start") is not None:
        options["start"] = _to_tree(options["start"])
    return _wrap(module, *training.fake_quantize(apply, tree, *inputs, **options))


def find_groups(
    module: Module,
    variables: Variables,
    *inputs: Any,
    kwargs: Kwargs = None,
    exclude: str | Iterable[str] = (),
    through_norms: bool = False,
) -> Groups:
    """Finds the channels that can be pruned together, as `jaxcomp.find_groups` does.

    The groups suit an optimizer of `variables["params"]`.

    Examples:
      >>> groups = jaxcomp.linen.find_groups(model, variables, x)
    """
    pair = _function(module), _to_tree(variables)
    return finding.find_groups(
        *pair, *inputs, exclude=exclude, through_norms=through_norms, **_tracing(variables, kwargs)
    )


def shrink(
    module: Module, variables: Variables, groups: Groups, **options: Any
) -> tuple[CompressedModule, dict[str, Any]]:
    """Removes the pruned groups from a module, as `jaxcomp.shrink` does.

    Pass every collection, so that running statistics are cut too.

    Examples:
      >>> model, variables = jaxcomp.linen.shrink(model, variables, groups)
    """
    return _wrap(
        module, *shrinking.shrink(_function(module), _to_tree(variables), groups, **options)
    )


def pack(module: Module, variables: Variables) -> tuple[CompressedModule, dict[str, Any]]:
    """Stores a trained module's quantized weights as packed codes, as `jaxcomp.pack` does.

    Examples:
      >>> model, variables = jaxcomp.linen.pack(model, variables)
    """
    return _wrap(module, *training.pack(_function(module), _to_tree(variables)))


def quantize(
    module: Module,
    variables: Variables,
    batches: Iterable[tuple[Any, ...]],
    *,
    kwargs: Kwargs = None,
    **options: Any,
) -> tuple[CompressedModule, dict[str, Any]]:
    """Quantizes a trained module on a few batches of inputs, as `jaxcomp.quantize` does.

    Examples:
      >>> model, variables = jaxcomp.linen.quantize(model, variables, [(x,)], scheme="w4a16")
    """
    options = _tracing(variables, kwargs, **options)
    return _wrap(
        module, *post_training.quantize(_function(module), _to_tree(variables), batches, **options)
    )


def summary(module: Module, variables: Variables, *inputs: Any, kwargs: Kwargs = None) -> Summary:
    """Counts a module's widths, bits, MACs, BOPs and bytes, as `jaxcomp.summary` does.

    Examples:
      >>> costs = jaxcomp.linen.summary(model, variables, x[:1])
    """
    pair = _function(module), _to_tree(variables)
    return summaries.summary(*pair, *inputs, **_tracing(variables, kwargs))


def save(directory: str | os.PathLike[str], module: Module, variables: Variables) -> None:
    """Writes a module's variables and how it was compressed, as `jaxcomp.save` does.

    Examples:
      >>> jaxcomp.linen.save("out/model", model, variables)
    """
    store.save(directory, _function(module), _to_tree(nn.meta.unbox(variables)))


def load(
    directory: str | os.PathLike[str],
    module: nn.Module,
    *,
    shardings: Any = None,
    verify: bool = True,
) -> tuple[Module, dict[str, Any]]:
    """Reads a saved module, as `jaxcomp.load` does. `module` is the original, at its full width.

    `shardings` is one sharding, or a tree like the variables, such as `nn.get_sharding` gives.

    Examples:
      >>> model, variables = jaxcomp.linen.load("out/model", original)
    """
    if isinstance(shardings, Mapping):
        shardings = _to_tree(shardings)
    apply, tree = store.load(directory, _function(module), shardings=shardings, verify=verify)
    if isinstance(apply, Compressed):
        return _wrap(module, apply, tree)
    return module, _to_variables(tree)


def export(
    path: str | os.PathLike[str], module: Module, variables: Variables, *inputs: Any, **options: Any
) -> dict[str, np.ndarray] | None:
    """Writes a module as ONNX or StableHLO, which run without its code, as `jaxcomp.export` does.

    Examples:
      >>> jaxcomp.linen.export("model.onnx", model, variables, x)
    """
    if options.get("stateful"):
        options = _tracing(variables, options.pop("kwargs", None), **options)
    return exporting.export(path, _function(module), _to_tree(variables), *inputs, **options)
