"""Runs the example of every public function, on small models."""

import doctest
import functools
import importlib
import re
import shutil
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcomp
from tests import needs, tiny_llm
from tests.toys import history, mlp, mlp_params, normal, regression_step

PAGE = (Path(__file__).parents[1] / "docs/api.md").read_text("utf-8")
NAMES = re.findall(r"^### (jaxcomp\..*)\n\n(?!The same as)", PAGE, re.M)
X = normal(0, 128, 32)
OF_TRAINED = {"shrink", "pack", "progress", "save", "load"}


def pruning(groups):
    return jaxcomp.prune(optax.sgd(0), groups, steps=1, sparsity=0.5)


@functools.cache
def trained():
    apply, params = jaxcomp.fake_quantize(mlp, mlp_params(32, 8, 2), X)
    tx = pruning(groups := jaxcomp.find_groups(apply, params, X))
    step = regression_step(apply, tx, X, X[:, :2])
    params, state, _ = history(step, params, tx.init(params), 1)[0]
    return {"apply": apply, "params": params, "groups": groups, "tx": tx, "opt_state": state}


def for_functions(verb, _):
    params = mlp_params(32, 8, 2)
    scope = {"apply": mlp, "original_apply": mlp, "params": params, "sample_gradients": [params]}
    scope |= {"teacher": jaxcomp.Teacher(mlp, params), "labels": np.arange(len(X)) % 2}
    scope |= trained() if verb in OF_TRAINED else {"opt_state": jaxcomp.qoda().init(params)}
    if verb == "load":
        jaxcomp.save("out/model", scope["apply"], scope["params"])
    return scope


def zeroed(groups, params):
    tx = pruning(groups)
    update = jax.jit(lambda p: tx.update(optax.tree.zeros_like(p), tx.init(p), p)[0])
    return optax.apply_updates(params, update(params))


def for_linen(verb, _):
    model = original = nn.Sequential([nn.Dense(8), nn.relu, nn.Dense(2)])
    variables, groups = model.init(jax.random.key(0), X), None
    if verb == "shrink":
        groups = jaxcomp.linen.find_groups(model, variables, X)
        variables = {"params": zeroed(groups, variables["params"])}
    elif verb in OF_TRAINED:
        model, variables = jaxcomp.linen.fake_quantize(model, variables, X)
    if verb == "load":
        jaxcomp.linen.save("out/model", model, variables)
    return {"model": model, "variables": variables, "original": original, "groups": groups}


def for_nnx(verb, _):
    nnx, groups = needs.nnx(), None
    first, last = (nnx.Linear(*sizes, rngs=nnx.Rngs(0)) for sizes in ((32, 8), (8, 2)))
    model = original = nnx.Sequential(first, nnx.relu, last)
    if verb == "shrink":
        groups = jaxcomp.nnx.find_groups(model, X)
        nnx.update(model, zeroed(groups, nnx.state(model, nnx.Param)))
    elif verb in OF_TRAINED:
        model = jaxcomp.nnx.fake_quantize(model, X)
    if verb == "load":
        jaxcomp.nnx.save("out/model", model)
    return {"model": model, "original": original, "groups": groups, "nnx": nnx}


def for_llm(verb, model):
    """A folder of a Hub model's name comes before the Hub."""
    names = ["HuggingFaceTB/SmolLM2-135M-Instruct", "Qwen/Qwen3-32B", "gptq", "rtn", "float"]
    for name in names + ["small"] * (verb in ("generate", "load")):
        shutil.copytree(model, name)
    Path("article.txt").write_text(tiny_llm.TEXT * 20)
    apply, params = jaxcomp.llm.load(model)
    scope = {"apply": apply, "params": params, "updates": optax.tree.zeros_like(params)}
    texts = np.random.default_rng(0).integers(96, size=(400, 64))
    return scope | {"texts": texts, "tokens": tiny_llm.TOKENS}


@pytest.fixture(scope="module")
def language_model(tmp_path_factory):
    shape = {"intermediate_size": 256, "max_position_embeddings": 512}
    return tiny_llm.write_family(tmp_path_factory.mktemp("examples") / "model", **shape)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.nnx] * (".nnx." in name)) for name in NAMES]
)
def test_the_example_runs(tmp_path, monkeypatch, language_model, name):
    monkeypatch.chdir(tmp_path)
    module, _, verb = name.rpartition(".")
    function = getattr(importlib.import_module(module), verb)
    given = {"jaxcomp.linen": for_linen, "jaxcomp.nnx": for_nnx, "jaxcomp.llm": for_llm}
    scope = {"jaxcomp": jaxcomp, "jax": jax, "jnp": jnp, "optax": optax, "x": X}
    scope |= given.get(module, for_functions)(verb, language_model)
    examples = doctest.DocTestParser().get_doctest(function.__doc__, scope, name, "", 0)
    result = doctest.DocTestRunner().run(examples)
    assert result.attempted and not result.failed
