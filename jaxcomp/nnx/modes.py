"""A module's mode: the boolean attributes of its submodules, which `eval` and `train` set."""

from flax import nnx

Modes = dict[str, dict[str, bool]]  # by submodule and attribute
_SET_BY_EVAL = "deterministic", "use_running_average"


def _submodules(module: nnx.Module) -> dict[str, nnx.Module]:
    return {"/".join(map(str, path)): each for path, each in nnx.iter_modules(module)}


def of(module: nnx.Module) -> Modes:
    """Returns the public flags of each submodule that has any."""
    flags = {
        path: {k: v for k, v in vars(each).items() if isinstance(v, bool) and k[0] != "_"}
        for path, each in _submodules(module).items()
    }
    return {path: own for path, own in flags.items() if own}


def evaluating(module: nnx.Module) -> nnx.Module:
    """Returns a copy in evaluation mode."""
    copy = nnx.clone(module)
    copy.eval()
    return copy


def restored(module: nnx.Module, saved: Modes) -> nnx.Module:
    """Returns a copy in the saved mode, except that nothing leaves evaluation mode.

    A new module is in training mode whether or not that is wanted. Evaluation mode is a choice.
    """
    copy = nnx.clone(module)
    given = [own[name] for own in of(copy).values() for name in _SET_BY_EVAL if name in own]
    if given and all(given):
        return copy
    for path, each in _submodules(copy).items():
        for name, flag in saved.get(path, {}).items():
            if isinstance(now := vars(each).get(name, 0), bool | None):
                setattr(each, name, flag or (name in _SET_BY_EVAL and bool(now)))
    return copy
