"""Both Flax fronts, from an unchanged train step to a fresh process."""

import subprocess
import sys
from pathlib import Path

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from orbax.checkpoint import v1 as ocp

import jaxcomp
from tests.toys import LinenNet, NnxNet, assert_close, normal, random_variables

X, Y = normal(0, 16, 4, 4, 1) + 1, normal(1, 16, 3)

RELOAD = """
import sys
import jax, numpy as np
from flax import nnx
import jaxcomp
from tests.toys import LinenNet, NnxNet

front, folder = sys.argv[1:]
x = np.load(f"{folder}/x.npy")
if front == "linen":
    module, variables = jaxcomp.linen.load(folder, LinenNet())
    stats = variables["batch_stats"]["BatchNorm_0"]
    results = jax.jit(module.apply)(variables, x), stats["mean"], stats["var"]
else:
    module = jaxcomp.nnx.load(folder, nnx.eval_shape(lambda: NnxNet(nnx.Rngs(9))))
    module.eval()
    norm = module.model.norm
    results = nnx.jit(lambda m: m(x))(module), norm.mean[...], norm.var[...]
np.savez(f"{folder}/results.npz", *results)
"""


def check_in_a_fresh_process(front, folder, output, mean, var, scale):
    np.save(folder / "x.npy", X[:5])
    subprocess.run(
        [sys.executable, "-c", RELOAD, front, folder], check=True, cwd=Path(__file__).parents[2]
    )
    loaded_output, loaded_mean, loaded_var = np.load(folder / "results.npz").values()
    kept = np.asarray(scale != 0)
    assert 0 < kept.sum() < len(kept)
    assert np.all(mean[kept] != 0)
    np.testing.assert_array_equal(loaded_mean, mean[kept])
    np.testing.assert_array_equal(loaded_var, var[kept])
    assert_close(loaded_output, output[:5])
    exported = jax.export.deserialize(bytearray((folder / "exported").read_bytes()))
    assert_close(exported.call(X[:5]), output[:5])


@jax.jit
def linen_step(state, stats, key):
    def loss(params):
        variables = {"params": params, "batch_stats": stats}
        y, new = state.apply_fn(variables, X, True, mutable=["batch_stats"], rngs={"dropout": key})
        return jnp.mean((y - Y) ** 2), new["batch_stats"]

    grads, stats = jax.grad(loss, has_aux=True)(state.params)
    return state.apply_gradients(grads=grads), stats


def test_linen(tmp_path):
    module, variables = jaxcomp.linen.fake_quantize(
        LinenNet(),
        random_variables(LinenNet(), X),
        X,
        activations=jaxcomp.LearnedBits(),
        kwargs={"train": True},
    )
    groups = jaxcomp.linen.find_groups(module, variables, X)
    tx = jaxcomp.geta(optax.adamw(0.01), groups, steps=10, sparsity=0.65)
    state = TrainState.create(apply_fn=module.apply, params=variables["params"], tx=tx)
    stats = variables["batch_stats"]
    for step in range(10):
        state, stats = linen_step(state, stats, jax.random.key(step))
    assert jaxcomp.progress(state).sparsity == 10 / 16

    variables = {"params": state.params, "batch_stats": stats}
    small = jaxcomp.linen.pack(*jaxcomp.linen.shrink(module, variables, groups))
    jaxcomp.linen.save(tmp_path, *small)
    jaxcomp.linen.export(tmp_path / "exported", *small, X)
    output, scale = (
        jax.jit(module.apply)(variables, X),
        state.params["model"]["BatchNorm_0"]["scale"],
    )
    check_in_a_fresh_process("linen", tmp_path, output, scale=scale, **stats["BatchNorm_0"])
    with pytest.raises(ValueError, match="another model"):
        jaxcomp.linen.load(tmp_path, LinenNet(width=7))
    with pytest.raises(ValueError, match="which is not in params"):
        jaxcomp.linen.shrink(module, {"params": state.params}, groups)


def test_linen_with_partitioned_parameters(tmp_path):
    init = nn.with_partitioning(nn.initializers.lecun_normal(), (None, "model"))
    original = nn.Sequential([nn.Dense(6, kernel_init=init), nn.relu, nn.Dense(2)])
    x = normal(0, 3, 4)
    module, variables = jaxcomp.linen.fake_quantize(
        original, original.init(jax.random.key(0), x), x
    )
    groups = jaxcomp.linen.find_groups(module, variables, x)
    tx = jaxcomp.geta(optax.sgd(0.1), groups, steps=1)
    state = TrainState.create(apply_fn=module.apply, params=variables["params"], tx=tx)
    variables = {"params": jax.jit(lambda s: s.apply_gradients(grads=s.params))(state).params}
    jaxcomp.linen.save(
        tmp_path, *jaxcomp.linen.pack(*jaxcomp.linen.shrink(module, variables, groups))
    )
    small, small_variables = jaxcomp.linen.load(tmp_path, original)
    assert small_variables["params"]["model"]["layers_0"]["kernel"].shape == (4, 3)
    assert_close(small.apply(small_variables, x), module.apply(variables, x))


@nnx.jit
def nnx_step(module, optimizer):
    optimizer.update(module, nnx.grad(lambda module: jnp.mean((module(X) - Y) ** 2))(module))


def train_nnx(module, transform, **options):
    groups = jaxcomp.nnx.find_groups(module, X)
    tx = transform(optax.adamw(0.01), groups, steps=10, **options)
    optimizer = nnx.Optimizer(module, tx, wrt=nnx.Param)
    for _ in range(10):
        nnx_step(module, optimizer)
    return groups, jaxcomp.progress(optimizer)


def test_nnx(tmp_path):
    original = NnxNet(nnx.Rngs(0))
    module = jaxcomp.nnx.fake_quantize(original, X, activations=jaxcomp.LearnedBits())
    groups, progress = train_nnx(module, jaxcomp.geta, sparsity=0.65)
    assert progress.sparsity == 10 / 16
    assert module.model.drop.rngs.count[...] == 10
    assert not original.norm.mean[...].any()

    small = jaxcomp.nnx.pack(jaxcomp.nnx.shrink(module, groups))
    jaxcomp.nnx.save(tmp_path, small)
    with pytest.raises(ValueError, match=r"\.eval\(\)"):
        jaxcomp.nnx.export(tmp_path / "exported", small, X)
    small.eval()
    jaxcomp.nnx.export(tmp_path / "exported", small, X)
    module.eval()
    norm, output = module.model.norm, nnx.jit(lambda module: module(X))(module)
    check_in_a_fresh_process(
        "nnx", tmp_path, output, norm.mean[...], norm.var[...], norm.scale[...]
    )
    with pytest.raises(ValueError, match="another model"):
        jaxcomp.nnx.load(tmp_path, nnx.eval_shape(lambda: NnxNet(nnx.Rngs(0), width=7)))


def test_nnx_resumes_into_an_abstract_run(tmp_path):
    def create():
        rngs = nnx.Rngs(0)
        net = nnx.Sequential(nnx.Linear(3, 6, rngs=rngs), nnx.relu, nnx.Linear(6, 1, rngs=rngs))
        module = jaxcomp.nnx.fake_quantize(net, Y, activations=jaxcomp.LearnedBits())
        tx = jaxcomp.geta(optax.adam(0.1), jaxcomp.nnx.find_groups(module, Y), steps=9, macs=0.5)
        return module, nnx.Optimizer(module, tx, wrt=nnx.Param)

    @nnx.jit
    def step(module, optimizer):
        optimizer.update(module, nnx.grad(lambda module: jnp.mean(module(Y) ** 2))(module))

    run = create()
    step(*run)
    ocp.save(tmp_path / "run", nnx.state(run))
    graphdef, abstract = nnx.split(nnx.eval_shape(create))
    target = jax.tree.map(lambda x: np.empty(x.shape, x.dtype), abstract)
    resumed = nnx.merge(graphdef, jax.device_put(ocp.load(tmp_path / "run", target)))
    for _ in range(2):
        step(*run)
        step(*resumed)
    chex.assert_trees_all_equal(jax.tree.leaves(resumed), jax.tree.leaves(run))


def test_nnx_prunes_twice_without_quantizers():
    module = NnxNet(nnx.Rngs(0))
    for left in (8, 4):
        module = jaxcomp.nnx.shrink(module, train_nnx(module, jaxcomp.prune)[0])
        assert sum(row.width for row in jaxcomp.nnx.summary(module, X).layers[:2]) == left


def test_nnx_advances_streams_that_are_passed_in():
    class Net(nnx.Module):
        def __init__(self):
            self.dense, self.drop = nnx.Linear(3, 20, rngs=nnx.Rngs(0)), nnx.Dropout(0.5)

        def __call__(self, x, rngs):
            return self.drop(self.dense(x), rngs=rngs)

    rngs = nnx.Rngs(1)
    module = jaxcomp.nnx.fake_quantize(Net(), Y, rngs, activations=jaxcomp.LearnedBits())
    assert ((module(Y, rngs) == 0) != (module(Y, rngs=rngs) == 0)).any()
