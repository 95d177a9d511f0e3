"""The NNX front, from an unchanged train step to a fresh process."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from orbax.checkpoint import v1 as ocp

import jaxcomp
from tests import needs
from tests.reloading import X, Y, check_in_a_fresh_process
from tests.toys import assert_close, normal

nnx = needs.nnx()
pytestmark = pytest.mark.nnx


class NnxNet(nnx.Module):
    def __init__(self, rngs, width=6):
        self.conv = nnx.Conv(1, width, (3, 3), rngs=rngs)
        self.norm = nnx.BatchNorm(width, momentum=0.5, rngs=rngs)
        self.drop = nnx.Dropout(0.25, rngs=rngs)
        self.dense = nnx.List([nnx.Linear(4 * width, 10, rngs=rngs), nnx.Linear(10, 3, rngs=rngs)])

    def __call__(self, x):
        x = nnx.avg_pool(nnx.relu(self.norm(self.conv(x))), (2, 2), (2, 2))
        return self.dense[1](self.drop(nnx.silu(self.dense[0](x.reshape(len(x), -1)))))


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
    with pytest.raises(ValueError, match=r"\.eval\(\)"):
        jaxcomp.nnx.export(tmp_path / "exported", small, X)
    small.eval()
    jaxcomp.nnx.save(tmp_path, small)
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


class Cache(nnx.Module):
    def __init__(self):
        self.sum, self.turns = nnx.Cache(jnp.zeros((16, 4))), 0


class Recurrent(nnx.Module):
    def __init__(self):
        self.dense, self.last = nnx.Linear(3, 4, rngs=nnx.Rngs(0)), jnp.zeros((16, 4))
        self.drop, self.counts = nnx.Dropout(0.5), False

    def __call__(self, x, cache, rngs):
        self.last = self.drop(self.dense(x), rngs=rngs)
        cache.sum[...] += self.last
        cache.turns += self.counts
        return cache.sum[...]


@pytest.mark.parametrize("transform", [nnx.jit, lambda step: step])
def test_nnx_updates_state_that_is_passed_in(transform):
    original, wide = Recurrent(), jaxcomp.LearnedBits(16)
    module = jaxcomp.nnx.fake_quantize(original, Y, Cache(), nnx.Rngs(0), activations=wide)
    step = transform(lambda model, cache, rngs: model(Y, cache, rngs=rngs))
    ours, theirs = ((Cache(), nnx.Rngs(1)) for _ in range(2))
    for _ in range(3):
        assert_close(step(module, *ours), step(original, *theirs), 0.02)
    assert_close(ours[0].sum[...], theirs[0].sum[...], 0.02)
    assert_close(module.model.last, original.last, 0.02)
    assert ours[1].default.count[...] == 3
    module.model.counts = True
    with pytest.raises(ValueError, match="changes an argument"):
        step(module, *ours)


@pytest.mark.parametrize(
    ("saved", "given", "loaded"),
    [
        ("eval", "train", (True, True, False)),
        ("train", "train", (False, False, True)),
        ("frozen", "train", (True, False, True)),
        ("eval", "frozen", (True, True, False)),
        ("train", "eval", (True, True, False)),
    ],
)
def test_nnx_loads_in_the_mode_it_was_saved_in(tmp_path, saved, given, loaded):
    def create(mode, decode):
        module = NnxNet(nnx.Rngs(0))
        module.training, module.decode = mode != "eval", decode
        {"eval": module.eval, "train": module.train, "frozen": module.norm.eval}[mode]()
        return module

    jaxcomp.nnx.save(tmp_path, create(saved, False))
    module = jaxcomp.nnx.load(tmp_path, create(given, True))
    assert (module.norm.use_running_average, module.drop.deterministic, module.training) == loaded
    assert module.decode


class Stack(nnx.Module):
    def __init__(self, rngs):
        self.layers = nnx.vmap(lambda key: nnx.Linear(32, 32, rngs=nnx.Rngs(key)))(
            jax.random.split(rngs(), 2)
        )
        self.norm = nnx.BatchNorm(32, rngs=rngs)

    def __call__(self, x):
        step = nnx.scan(lambda x, layer: nnx.relu(layer(x)), out_axes=nnx.Carry)
        return self.norm(step(x, self.layers))


def test_nnx_in_a_scan(tmp_path):
    module, x = Stack(nnx.Rngs(0)), normal(0, 256, 32)
    model = jaxcomp.nnx.quantize(module, [(x,)], scheme="w8a8")
    output = nnx.jit(lambda model: model(x))(model)
    module.eval()
    assert 0 < np.mean((output - module(x)) ** 2) / np.mean(module(x) ** 2) < 1e-3
    jaxcomp.nnx.save(tmp_path, model)
    assert_close(jaxcomp.nnx.load(tmp_path, module)(x), output, 0.02)


def test_export_refuses_only_keys_that_are_used(tmp_path):
    rngs, x, path = nnx.Rngs(0), normal(0, 2, 5, 4), tmp_path / "model"
    layers = nnx.RNN(nnx.GRUCell(4, 8, rngs=rngs)), nnx.Dropout(0.5, rngs=rngs)
    module = jaxcomp.nnx.pack(jaxcomp.nnx.fake_quantize(nnx.Sequential(*layers), x))
    with pytest.raises(ValueError, match="updates layers/1/rngs/count"):
        jaxcomp.nnx.export(path, module, x)
    module.eval()
    jaxcomp.nnx.export(path, module, x)
    assert_close(jax.export.deserialize(bytearray(path.read_bytes())).call(x), module(x))
