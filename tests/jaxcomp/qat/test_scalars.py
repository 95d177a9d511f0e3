"""Widths, ranges and steps under geta, prune and plain optimizers."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcomp
from jaxcomp import LSQ, LearnedBits
from jaxcomp.numerics import bits_leaf, learned, learned_root
from tests.toys import normal

X = normal(0, 128, 8)
STEPS = 300


def net(params, x):
    return jax.nn.relu(x @ params["first"]) @ params["head"]


def floats(first=1.0, head=1.0):
    return {"first": first / 3 * normal(1, 8, 32), "head": head / 6 * normal(2, 32, 2)}


def train(apply, tx, params, x):
    """Returns the last parameters, and the mean of the last losses as a share of the target's."""

    def loss(params):
        return jnp.square(apply(params, x) - x[:, :2]).mean() / jnp.square(x).mean()

    def step(carry, _):
        value, gradients = jax.value_and_grad(loss)(carry[0])
        updates, state = tx.update(gradients, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), value

    (params, _), losses = jax.lax.scan(step, (params, tx.init(params)), length=STEPS)
    return params, losses[-20:].mean()


@pytest.mark.parametrize(
    ("quantizer", "transform"),
    [(LearnedBits(), jaxcomp.geta), (LSQ(5, offset=True), jaxcomp.prune), (LSQ(8), None)],
)
def test_small_weights_and_inputs_train_as_others_do(quantizer, transform):
    @jax.jit
    def start(params, x):
        return jaxcomp.fake_quantize(net, params, x, weights=quantizer, activations=quantizer)[1]

    apply, params = jaxcomp.fake_quantize(
        net, floats(), X, weights=quantizer, activations=quantizer
    )
    adam = optax.adam(1e-2)
    optimizers = [adam, optax.sgd(0.03, 0.9)]
    if transform:
        groups = jaxcomp.find_groups(apply, params, X)
        optimizers = [transform(adam, groups, steps=STEPS, sparsity=0)]
    for tx in optimizers:
        run = jax.jit(functools.partial(train, apply, tx))
        usual = run(params, X)[1]
        assert usual < 0.01
        for small, x in ((floats(head=1e-4), X), (floats(first=1e-4), X), (floats(), X / 1000)):
            assert run(start(small, x), x)[1] < 3 * usual


def test_fine_tuning_keeps_the_widths():
    quantizers = {"weights": LearnedBits(4), "activations": LearnedBits(7)}
    apply, params = jaxcomp.fake_quantize(net, floats(), X, **quantizers)
    tx = optax.adamw(1e-2, weight_decay=1)
    params, loss = jax.jit(functools.partial(train, apply, tx))(params, X)
    rows = jaxcomp.summary(*jaxcomp.pack(apply, params), X).layers
    assert loss < 0.05 and [(row.weight_bits, row.activation_bits) for row in rows] == [(4, 7)] * 2


@pytest.mark.parametrize(
    "tx",
    [
        optax.adam(0.1),
        optax.adamw(1e-2, weight_decay=0.5),
        optax.lion(1e-3, weight_decay=0.5),
        optax.chain(optax.add_decayed_weights(1e-2), optax.adam(3e-3)),
        optax.chain(optax.add_decayed_weights(1e-2), optax.sgd(0.1, 0.9)),
        optax.adafactor(1e-2, weight_decay_rate=1e-3),
    ],
)
def test_no_width_ever_moves_under_a_plain_optimizer(tx):
    bits = np.arange(2.0, 17)

    def step(carry, pull):
        leaves, state = carry
        gradients = jax.grad(lambda leaves: (pull * bits_leaf.read(leaves)).sum())(leaves)
        updates, state = tx.update(gradients, state, leaves)
        return (leaves + updates, state), bits_leaf.read(leaves)

    @jax.jit
    def run(leaves, pulls):
        return jax.lax.scan(step, (leaves, tx.init(leaves)), pulls)[1]

    assert (run(bits_leaf.leaf_for(bits), normal(0, 10_000, 15) - 1) == bits).all()


@pytest.mark.parametrize("quantizer", [LearnedBits(4), LSQ(8, offset=True)])
def test_gradients_are_linear_in_the_loss(quantizer):
    """Loss scaling, clipping and averaging over replicas all count on that."""
    apply, params = jaxcomp.fake_quantize(
        net, floats(), X, weights=quantizer, activations=quantizer
    )
    slopes = jax.jit(jax.grad(lambda params, scale: scale * jnp.square(apply(params, X)).mean()))
    scaled = jax.tree.map(lambda slope: slope / 1024, slopes(params, 1024.0))
    chex.assert_trees_all_close(scaled, slopes(params, 1.0), rtol=1e-5)


def test_a_penalty_on_every_leaf_does_not_drown_the_gradient_of_a_width():
    leaf = bits_leaf.leaf_for(4, midway=True)
    for dtype in (jnp.float32, jnp.bfloat16, jnp.float16):
        slope = jax.grad(lambda x, t=dtype: -0.25 * bits_leaf.read(x.astype(t)) + 1e-6 * x**2)
        assert bits_leaf.slope(leaf, slope(leaf)) == pytest.approx(-0.25, 1e-3)


def test_leaves_give_back_their_values_and_gradients():
    @jax.jit(static_argnums=0)
    def through(form, values):
        leaves = form.leaf_for(values, True) if form is bits_leaf else form.leaf_for(values)
        gradients = jax.grad(lambda leaves: (form.read(leaves) * values).sum())(leaves)
        return form.read(leaves), form.slope(leaves, gradients)

    for form, values in (
        (bits_leaf, np.linspace(2, 16, 57)),
        (learned_root, np.geomspace(1e-8, 100, 21)),
    ):
        np.testing.assert_allclose(through(form, values), [values] * 2, 1e-4)
    old = {"bits": jnp.float32(1.2)}, {"step_int4": jnp.float32(-0.7)}
    width, step = map(learned.from_plain, old)
    assert learned.bits_of(width, True) == 2 and learned_root.read(step["step_int4"]) == np.float32(
        0.7
    )
