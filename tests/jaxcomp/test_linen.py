"""The Linen front, from an unchanged train step to a fresh process."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax.training.train_state import TrainState

import jaxcomp
from tests.reloading import X, Y, check_in_a_fresh_process
from tests.toys import LinenNet, assert_close, normal, random_variables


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
    with pytest.raises(ValueError, match="shrink takes all the variables"):
        jaxcomp.linen.shrink(module, {"params": state.params}, groups)
    with pytest.raises(TypeError, match=r"use jaxcomp\.linen\.fake_quantize"):
        jaxcomp.fake_quantize(LinenNet(), variables, X)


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


def test_a_state_mask_is_refused():
    with pytest.raises(TypeError, match="needs no state="):
        jaxcomp.linen.fake_quantize(nn.Dense(2), {"params": {}}, X, state=True)
