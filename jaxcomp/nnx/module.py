"""The NNX module that the verbs return, through which every method runs compressed."""

import dataclasses
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from jaxcomp.distill import without_quantizers
from jaxcomp.graph import paths
from jaxcomp.graph.analysis import UnsupportedCall
from jaxcomp.graph.compressed import Compressed
from jaxcomp.nnx import arguments, function
from jaxcomp.nnx.function import METHOD, Path

# What Python's own control flow raises when it meets a traced array.
_NOT_TRACEABLE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


class QuantizerParam(nnx.Param):
    """A quantizer's bits, range, exponent, step or offset."""


class LoRAQuantizerParam(QuantizerParam, nnx.LoRAParam):
    """The same in a model with adapters, with which it is trained."""


def _stored(name: str) -> Any:
    """One of the two parts of the state. An attribute of the user's module comes first."""

    def get(self: "CompressedModule") -> Any:
        if hasattr(self._target(), name) or self._path:
            return self.__getattr__(name)
        return self if name == "model" else vars(self)[name]

    def set_(self: "CompressedModule", value: Any) -> None:
        vars(self)[name] = value

    return property(get, set_)


def _for_target(name: str) -> Any:
    """One of Flax's own methods, which is to work on the user's module."""

    def method(self: "CompressedModule", *args: Any, **kwargs: Any) -> Any:
        if getattr(type(self._target()), name) is getattr(nnx.Module, name):
            return getattr(self._target(), name)(*args, **kwargs)
        return self._run(name, args, kwargs)

    return method


class CompressedModule(nnx.Module):
    """Stands in for a module once it is compressed, with all its methods and attributes.

    So does each submodule that is reached through it. Its state has the module's variables under
    "model", and the quantizers' scalars under "quant".
    """

    def __init__(self, model: nnx.Module, quantizers: Any, settings: Compressed) -> None:
        kind = LoRAQuantizerParam if nnx.state(model, nnx.LoRAParam) else QuantizerParam
        vars(self).update(
            _pytree__nodes=self._pytree__nodes.update({"model": True, "quant": True}),
            model=model,
            quant=jax.tree.map(kind, quantizers),
        )
        fields = {
            "_settings": nnx.static(dataclasses.replace(settings, original=_unbound)),
            "_path": (),  # of the submodule that it stands for
            "_is_guarded": False,  # whether it is the `self` of a method that runs as Python
        }
        for name, value in fields.items():
            super().__setattr__(name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """In a method that runs as Python, `isinstance` and `super` must work as they did."""
        return type(self._target() if vars(self).get("_is_guarded") else self)

    model, quant = _stored("model"), _stored("quant")
    train, eval, set_attributes = map(_for_target, ("train", "eval", "set_attributes"))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run("__call__", args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_pytree")) or "_is_guarded" not in vars(self):
            raise AttributeError(name)
        target = self._target()
        if function.is_property(target, name):
            return self._run(name, (), {})
        value = getattr(target, name)
        if not function.is_method(target, name):
            return self._wrapped(value, (*self._path, name))
        return functools.wraps(value)(lambda *args, **kwargs: self._run(name, args, kwargs))

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name in ("model", "quant") and not hasattr(self._target(), name)
        if is_own or name.startswith("_pytree"):
            super().__setattr__(name, value)
        else:
            setattr(self._target(), name, value)

    def __dir__(self) -> list[str]:
        return dir(self._target())

    def _target(self) -> Any:
        return function.at(vars(self)["model"], self._path)

    def _view(self, path: Path, is_guarded: bool = False) -> "CompressedModule":
        view = object.__new__(CompressedModule)
        vars(view).update(vars(self), _path=path, _is_guarded=is_guarded or self._is_guarded)
        return view

    def _wrapped(self, value: Any, path: Path) -> Any:
        """An attribute as users may have it. A container of submodules cannot be changed."""
        if type(value) in (nnx.List, list, tuple) and function.holds_modules(value):
            return tuple(self._wrapped(each, (*path, i)) for i, each in enumerate(value))
        if type(value) in (nnx.Dict, dict) and function.holds_modules(value):
            items = {key: self._wrapped(each, (*path, key)) for key, each in value.items()}
            return types.MappingProxyType(items)
        if function.is_module(value):
            return self._view(path)
        if self._is_guarded and (
            read := [*filter(arguments.is_variable, jax.tree.leaves(value, arguments.is_variable))]
        ):
            apply, params = pair(self._view(()))
            changed = {*_rounded(apply, params), *apply.kept}
            own = variables(vars(self)["model"])
            if any(own.get(name) is each for name in changed for each in read):
                raise UnsupportedCall(
                    f"A method that cannot be traced reads {'/'.join(map(str, path))}, and would "
                    "get it uncompressed. Read it in a method that can be traced, and call that."
                )
        return value

    def _run(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        model, (apply, params) = vars(self)["model"], pair(self._view(()))
        try:
            effects, changed = apply(params, *args, **kwargs, **{METHOD: (*self._path, name)})
        except (UnsupportedCall, *_NOT_TRACEABLE) as error:
            return self._in_python(name, error)(*args, **kwargs)
        if rounded := changed.keys() & _rounded(apply, params):
            raise ValueError(f"{name} changes {min(rounded)}, of which it sees a rounded copy.")
        arguments.update(args, kwargs, effects.arguments)
        state = nnx.filter_state(
            nnx.state(model), lambda path, x: not changed.keys().isdisjoint(_names(path, x))
        )
        nnx.update(model, paths.replace(state, changed))
        for (*owner, attribute), value in function.unboxed(effects.attributes, self._view):
            setattr(function.at(model, owner), attribute, value)
        return function.unboxed(effects.output, self._view)

    def _in_python(self, name: str, cause: Exception) -> Callable[..., Any]:
        """Runs a method's own code, so that each method or submodule that it calls is traced."""
        method = inspect.getattr_static(type(self._target()), name)

        def run(*args: Any, **kwargs: Any) -> Any:
            try:
                member = method.__get__(self._view(self._path, is_guarded=True))
                return (
                    member
                    if function.is_property(self._target(), name)
                    else member(*args, **kwargs)
                )
            except UnsupportedCall as error:
                raise cause if isinstance(cause, UnsupportedCall) else error from None

        return run


@without_quantizers.register
def _float_module(module: CompressedModule) -> CompressedModule:
    return CompressedModule(vars(module)["model"], {}, module._settings)._view(module._path)


def _unbound(*_: Any) -> None:
    """Takes the place of the model's function, which depends on the mode at each call."""


def _names(path: tuple[Any, ...], node: Any) -> list[str]:
    return [*paths.flatten({"/".join(map(str, path)): node})]


def _rounded(apply: Compressed, params: Any) -> set[str]:
    leaves, quantizers = apply.split(params)
    return {*quantizers, *paths.packed(leaves)}


def variables(model: nnx.Module) -> dict[str, nnx.Variable]:
    """Returns a module's own variables, not copies, by name."""
    found = (pair for pair in nnx.iter_graph(model) if arguments.is_variable(pair[1]))
    return {"/".join(map(str, path)): variable for path, variable in found}


def inner(module: nnx.Module) -> nnx.Module:
    """Returns the user's module, which holds the variables and the mode."""
    if not isinstance(module, nnx.Module):
        raise TypeError(f"Expected an instance of an NNX module, not {type(module).__name__}.")
    if not isinstance(module, CompressedModule):
        return module
    if module._path:
        path = ".".join(map(str, module._path))
        raise TypeError(
            f"This is a part of a compressed module. Pass the whole, and jaxcomp.Call(..., "
            f"method={path!r}) as the input."
        )
    return vars(module)["model"]


def pair(module: nnx.Module) -> tuple[Compressed, Any]:
    """Returns the module as `function.run` on its leaves by name, and those leaves."""
    model = inner(module)
    original, leaves = functools.partial(function.run, model), paths.flatten(nnx.state(model))
    state = frozenset(paths.flatten(nnx.state(model, nnx.Not(nnx.Param))))
    if not isinstance(module, CompressedModule):
        return Compressed(original, state=state), leaves
    settings, stored = module._settings, vars(module)["quant"]
    apply = dataclasses.replace(settings, original=original, state=settings.state | state)
    quantizers = jax.tree.map(lambda x: x[...], stored, is_leaf=arguments.is_variable)
    return apply, apply.join(leaves, quantizers)
