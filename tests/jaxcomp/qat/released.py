"""The runs in `states_1/`, which version 0.1.0 saved part-way through pruning.

Run as a script with that version on the path, this writes them again.
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
from orbax.checkpoint import v1 as ocp

import jaxcomp
from tests.toys import history, mlp, mlp_params, normal, regression_step

X = normal(0, 16, 4)
SAVED, STEPS = 7, 20


def build(name):
    """Returns the model, its groups, the step and a fresh train state."""
    kinds = [jaxcomp.LearnedBits(6), jaxcomp.LSQ(4)]
    weights, activations = kinds if name == "geta" else kinds[::-1]
    apply, params = jaxcomp.fake_quantize(
        mlp, mlp_params(4, 12, 2), X, weights=weights, activations=activations
    )
    groups = jaxcomp.find_groups(apply, params, X)
    tx = getattr(jaxcomp, name)(optax.adam(1e-2), groups, steps=STEPS, pruning_periods=2)
    return apply, groups, regression_step(apply, tx, X, X[:, :2]), (params, tx.init(params))


def stacked(params, tokens):
    """0.1.0 left its table, its joined weights, and the inputs in its scan float."""
    x = jnp.asarray(params["table"])[tokens] @ jnp.concatenate([params["left"], params["right"]], 1)
    x, _ = jax.lax.scan(lambda x, weight: (jnp.tanh(x @ weight), None), x, params["stack"])
    return mlp(params["head"], x)


def build_stacked(upgraded):
    """The step and a fresh state for that model. If `upgraded`, by the changelog's steps."""
    shapes = {"table": (16, 4), "left": (4, 2), "right": (4, 2), "stack": (2, 4, 4)}
    params = {name: normal(seed, *shape) for seed, (name, shape) in enumerate(shapes.items())}
    params["head"], tokens = mlp_params(4, 12, 2), jnp.arange(16)
    kind, exclude = jaxcomp.LearnedBits(6), ["table", "left", "right"] * upgraded
    apply, params = jaxcomp.fake_quantize(
        stacked, params, tokens, weights=kind, activations=kind, exclude=exclude
    )
    if upgraded:
        del params["quant"]["stack"]["x"]
    groups = jaxcomp.find_groups(apply, params, tokens)
    tx = jaxcomp.geta(optax.adam(1e-2), groups, steps=STEPS, pruning_periods=2)
    return regression_step(apply, tx, tokens, X[:, :2]), (params, tx.init(params))


if __name__ == "__main__":
    for name in sys.argv[2:] or ("geta", "prune", "stacked"):
        step, fresh = build_stacked(upgraded=False) if name == "stacked" else build(name)[2:]
        steps = history(step, *fresh, STEPS)
        ocp.save(Path(sys.argv[1]).resolve() / name, jax.device_get(steps[SAVED - 1][:2]))
        print(name, float(steps[SAVED][2]), float(steps[-1][2]), jaxcomp.progress(steps[-1][1]))
