"""A module's mode: the flags of its submodules that tell training from evaluation."""

from flax import nnx

Modes = dict[str, dict[str, bool]]  # by submodule and attribute
# Each flag's value in evaluation. Flax has the first two, and users' own layers the others.
_IN_EVALUATION = {
    **dict.fromkeys(["deterministic", "use_running_average", "inference", "eval_mode"], True),
    **dict.fromkeys(["train", "training", "is_train", "is_training", "train_mode"], False),
}


def _submodules(module: nnx.Module) -> dict[str, nnx.Module]:
    return {"/".join(map(str, path)): each for path, each in nnx.iter_modules(module)}


def of(module: nnx.Module) -> Modes:
    """Returns the flags of each submodule that has any."""
    flags = {
        path: {k: v for k, v in vars(each).items() if k in _IN_EVALUATION and isinstance(v, bool)}
        for path, each in _submodules(module).items()
    }
    return {path: own for path, own in flags.items() if own}


def evaluating(module: nnx.Module) -> nnx.Module:
    """Returns a copy on which `eval` has been called."""
    copy = nnx.clone(module)
    copy.eval()
    return copy


def with_modes(module: nnx.Module, *modes: Modes) -> nnx.Module:
    """Returns a copy with these flags. Where they disagree, evaluation wins.

    A new module is in training mode whether or not that is wanted. Evaluation mode is a choice.
    """
    copy = nnx.clone(module)
    for path, each in _submodules(copy).items():
        for name, evaluates in _IN_EVALUATION.items():
            flags = [own[name] for mode in modes if name in (own := mode.get(path, {}))]
            if flags and isinstance(vars(each).get(name, 0), bool | None):
                setattr(each, name, evaluates if evaluates in flags else not evaluates)
    return copy
