import itertools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcomp
from tests.toys import history, mlp, mlp_params, normal, regression_step

X, Y = normal(0, 16, 24), normal(1, 16, 3)
PARAMS = mlp_params(24, 96, 120, 64, 3)
BITS = jaxcomp.LearnedBits()


def compressed(transform, quantizers, steps=10, **options):
    """Trains, shrinks and packs, and returns the summary."""
    apply, params = (
        jaxcomp.fake_quantize(mlp, PARAMS, X, **quantizers) if quantizers else (mlp, PARAMS)
    )
    groups = jaxcomp.find_groups(apply, params, X)
    frozen = optax.set_to_zero()  # So that the ranges stay filled, and pack needs every bit.
    tx = transform(optax.sgd(1e-2), groups, steps=steps, quantizer_optimizer=frozen, **options)
    params, state, _ = history(regression_step(apply, tx, X, Y), params, tx.init(params), steps)[-1]
    if jaxcomp.progress(state).sparsity:
        apply, params = jaxcomp.shrink(apply, params, groups)
    return jaxcomp.summary(*(jaxcomp.pack(apply, params) if quantizers else (apply, params)), X)


@pytest.mark.parametrize(
    ("transform", "quantizers", "unit", "share"),
    [
        (jaxcomp.prune, {}, "macs", 0.3),
        (jaxcomp.prune, {}, "bytes", 0.3),
        (jaxcomp.prune, {"weights": jaxcomp.LSQ(3, per_channel=True)}, "bytes", 0.08),
        (
            jaxcomp.prune,
            {"weights": jaxcomp.LearnedBits(5), "activations": jaxcomp.LSQ(4)},
            "bops",
            0.01,
        ),
        (jaxcomp.geta, {"weights": BITS}, "bytes", 0.2),
        (jaxcomp.geta, {"weights": jaxcomp.LearnedBits(per_channel=True)}, "bytes", 0.07),
        (jaxcomp.geta, {"weights": BITS}, "bops", 0.05),
        (jaxcomp.geta, {"weights": BITS, "activations": BITS}, "bops", 0.02),
    ],
)
def test_a_run_lands_just_under_its_budget(transform, quantizers, unit, share):
    summary = compressed(transform, quantizers, **{unit: share})
    assert 0.98 * share <= getattr(summary, unit) / getattr(summary, f"original_{unit}") <= share


def test_widths_are_multiples_and_no_layer_passes_the_cap():
    layers = compressed(jaxcomp.prune, {}, macs=0.45, multiple_of=8, max_pruned=0.4).layers[:-1]
    assert all(layer.width % 8 == 0 for layer in layers)
    assert all(layer.width >= 0.6 * layer.original_width for layer in layers)


def test_a_whole_budget_prunes_nothing():
    summary = compressed(jaxcomp.prune, {}, macs=1)
    assert summary.macs == summary.original_macs


def test_the_range_in_a_refusal_is_the_true_one():
    groups = jaxcomp.find_groups(mlp, PARAMS, X)
    with pytest.raises(ValueError, match=r"macs=0\.1 cannot be reached") as error:
        jaxcomp.prune(optax.sgd(0.1), groups, steps=10, macs=0.1, max_pruned=0.5)
    least = (24 * 48 + 48 * 60 + 60 * 32 + 32 * 3) / (24 * 96 + 96 * 120 + 120 * 64 + 64 * 3)
    low, high = map(float, re.search(r"allows (\S+) to (\S+)\.\n", str(error.value)).groups())
    assert (least <= low < least + 1e-3, high) == (True, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bops": 0.5}, r"allows 0\.000\d+ to 0\.25\."),
        ({"bytes": 1e-4}, "bytes=0.0001 cannot be reached"),
        ({"bytes": float("nan")}, "cannot be reached"),
        ({"bytes": 0.1, "macs": 0.5}, "one budget, not macs and bytes"),
        ({"bops": 0.1, "mean_bits": 5}, "one budget"),
        ({"bops": 0.1, "rule": "published"}, "bops needs rule"),
        ({"max_pruned": 50}, "from 0 to 1"),
    ],
)
def test_a_budget_that_cannot_be_met_is_refused_before_training(options, message):
    apply, params = jaxcomp.fake_quantize(mlp, PARAMS, X)
    groups = jaxcomp.find_groups(apply, params, X)
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(jaxcomp.geta(optax.sgd(0.1), groups, steps=10, **options).init, params)


def gathered(step, *arguments):
    """The elements that a compiled step's all-gathers produce."""
    text = step.lower(*arguments).compile().as_text()
    results = " ".join(re.findall(r"= (.*?) all-gather(?:-start)?\(", text))
    return sum(np.prod(np.array(s.split(","), int)) for s in re.findall(r"\[([\d,]+)\]", results))


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_fully_sharded_run_picks_the_same_groups_and_gathers_no_more(kind):
    """Rounding amplifies the last bit of a sum, so each step also restarts from one device's."""
    explicit = kind == jax.sharding.AxisType.Explicit
    x, y = normal(0, 64, 16), normal(1, 64, 8)

    def model(params, x):
        if explicit and jax.sharding.get_abstract_mesh().size > 1:
            params = jax.sharding.reshard(params, jax.P())
        return mlp(params, x, nn.gelu)

    def run(place, steps, compress=True):
        apply, params, tx = model, place(mlp_params(16, 32, 48, 8)), optax.adam(1e-2)
        if compress:
            weights = jaxcomp.LearnedBits(per_channel=True)
            apply, params = jaxcomp.fake_quantize(apply, params, x, weights=weights)
            tx = jaxcomp.geta(tx, jaxcomp.find_groups(apply, params, x), steps=20, bytes=0.15)

        @jax.jit
        def step(held, x, y):
            grads = jax.grad(lambda p: jnp.mean((apply(p, x) - y) ** 2))(held[0])
            updates, state = tx.update(grads, held[1], held[0])
            return optax.apply_updates(held[0], updates), state

        batch = jax.device_put((x, y), jax.P("d")) if place is not dict else (x, y)
        history = [(params, tx.init(params))]
        for _ in range(steps):
            history.append(jax.block_until_ready(step(history[-1], *batch)))
        return history, lambda held: step(held, *batch), gathered(step, history[-1], *batch)

    def shard(params):
        return jax.tree.map(lambda w: jax.device_put(w, jax.P(*[None] * (w.ndim - 1), "d")), params)

    alone = jax.device_get(run(dict, 20)[0])
    with jax.set_mesh(jax.make_mesh((8,), ("d",), (kind,))):
        history, step, elements = run(shard, 20)
        assert 0 < elements <= run(shard, 1, compress=False)[2]
        params, state = history[-1]
        shardings = jax.tree.map(lambda leaf: leaf.sharding, history[-1])
        for before, (_, expected) in itertools.pairwise(alone):
            _, after = jax.device_get(step(jax.device_put(before, shardings)))
            np.testing.assert_array_equal(after.pruned, expected.pruned)
            np.testing.assert_array_equal(after.fading, expected.fading)
            assert after.compression.weight_bits == expected.compression.weight_bits
    assert params["model"]["fc2"]["w"].sharding.spec == jax.P(None, "d")
    assert expected.pruned.sum() > 10
    assert np.mean(np.asarray(state.pruned) == expected.pruned) > 0.9


@pytest.mark.parametrize("unit", ["macs", "bops"])
def test_layers_that_cannot_be_pruned_count_in_the_budget(unit):
    def model(params, x):
        return jax.lax.ragged_dot(mlp(params["mlp"], x), params["experts"], jnp.array([8, 8]))

    params = {"mlp": mlp_params(24, 128, 3), "experts": normal(2, 2, 3, 1000)}
    groups = jaxcomp.find_groups(model, params, X)
    tx = jaxcomp.prune(optax.sgd(0), groups, steps=1, **{unit: 0.7})
    updates, _ = jax.jit(tx.update)(params, tx.init(params), params)
    summary = jaxcomp.summary(
        *jaxcomp.shrink(model, optax.apply_updates(params, updates), groups), X
    )
    assert 0.69 < summary.macs / summary.original_macs <= 0.7
