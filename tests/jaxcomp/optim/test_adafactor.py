"""The rule, against peers and closed forms, and the faults that other versions of it have."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcomp
from jaxcomp import FactorAxes
from tests.toys import assert_close, normal, optimize


def uneven(seed, *shape):
    """Its rows and columns differ widely in size."""
    sizes = np.exp(normal(seed + 1, *shape[:-1], 1) + normal(seed + 2, shape[-1]))
    return normal(seed, *shape) * sizes


def gradients(params, steps=20):
    # Sizes that jump from step to step make the clipping act.
    return [
        jax.tree.map(lambda w, t=t: uneven(7 * t, *w.shape) * 3.0 ** (t % 4), params)
        for t in range(steps)
    ]


def change(tx, params, grads):
    return jax.tree.map(jnp.subtract, optimize(tx, params, grads)[0], params)


# The second matrix is large enough to be summed in blocks.
PARAMS = {"a": normal(0, 130, 200), "c": normal(1, 640, 520) / 50, "d": normal(2, 7)}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"momentum": 0.9, "decay_rate": 0.6, "clipping_threshold": 0.5},
        {"multiply_by_parameter_scale": False, "clipping_threshold": None},
    ],
)
def test_agreement_with_optax(options):
    rate, grads = optax.linear_schedule(0.03, 0.01, 20), gradients(PARAMS)
    expected = change(optax.adafactor(rate, **options), PARAMS, grads)
    assert_close(change(jaxcomp.adafactor(rate, **options), PARAMS, grads), expected, 1e-5)


def test_agreement_with_pytorch():
    torch = pytest.importorskip("torch")
    grads, theirs = gradients(PARAMS), {k: torch.tensor(w) for k, w in PARAMS.items()}
    optimizer = torch.optim.Adafactor(theirs.values(), eps=(1e-30, 1e-3), weight_decay=0)
    for step in grads:
        for name, weight in theirs.items():
            weight.grad = torch.tensor(step[name])
        optimizer.step()
    expected = {name: weight.numpy() for name, weight in theirs.items()}
    assert_close(optimize(jaxcomp.adafactor(), PARAMS, grads)[0], expected, 1e-5)


@pytest.mark.parametrize(("count", "rate"), [(0, 0.01), (39_999, 0.005)])
def test_the_default_rate_is_the_papers(count, rate):
    tx, w = jaxcomp.adafactor(), jnp.full(4, 2.0)
    state = optax.tree.set(tx.init(w), count=jnp.int32(count))
    np.testing.assert_allclose(tx.update(w, state, w)[0], -rate * 2, 1e-5)


def layer(seed):
    def dense(i, inputs, outputs):
        return {"kernel": normal(seed + i, *inputs, *outputs), "bias": normal(seed, *outputs)}

    return {
        "mlp": {"w": normal(seed, 512, 528), "gain": normal(seed, 528)},
        "input_norm": {"weight": normal(seed, 16)},
        "attention": {"q": {"w": normal(seed, 16, 2, 8)}, "o": {"w": normal(seed, 2, 8, 16)}},
        "conv": dense(1, (3, 4), (5,)),
        "experts": {"w": normal(seed, 4, 6, 10)},
    }


def test_a_stack_trains_as_its_layers_would_apart():
    apart = [jax.tree.map(lambda w, i=i: w * 0.02 * 10**i, layer(i)) for i in range(2)]
    grads = gradients(apart, 4)
    grads[2][0] = jax.tree.map(lambda g: 100 * g, grads[2][0])

    def stack(layers):
        return jax.tree.map(lambda *each: np.stack(each), *layers)

    tx = jaxcomp.adafactor(0.1, momentum=0.5)
    together = change(tx, stack(apart), [*map(stack, grads)])
    for i, expected in enumerate(change(tx, apart, grads)):
        assert_close(jax.tree.map(lambda w, i=i: w[i], together), expected, 1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_any_layout_is_a_stack_of_matrices(seed):
    w, order = normal(seed, 2, 3, 4, 5, 6), np.random.default_rng(seed).permutation(5)
    grads, place = gradients(w, 3), np.argsort(order)
    axes = FactorAxes(row=place[1:3], column=place[3:])
    tx = jaxcomp.adafactor(0.1, axes=lambda name, shape: axes)
    actual = change(tx, w.transpose(order), [g.transpose(order) for g in grads]).transpose(place)
    for i in range(2):
        peer = optax.adafactor(0.1, min_dim_size_to_factor=1)
        expected = change(peer, w[i].reshape(12, 30), [g[i].reshape(12, 30) for g in grads])
        assert_close(actual[i].reshape(12, 30), expected, 1e-5)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_statistics_of_narrow_weights_keep_moving(dtype):
    w, tx = jnp.ones((4, 4), dtype), jaxcomp.scale_by_adafactor()
    state = optax.tree.set(tx.update(w, tx.init(w), w)[1], count=jnp.int32(10_000))
    directions, state = jax.lax.scan(
        lambda state, _: tx.update(w / 8, state, w)[::-1], state, length=5_000
    )[::-1]
    expected = 1 / 64 + 63 / 64 * np.prod(1 - np.arange(10_001, 15_001) ** -0.8)
    np.testing.assert_allclose(state.moments.by_row, expected, 1e-3)
    assert directions.dtype == dtype


@pytest.mark.parametrize("offset", [1000, -1000])
def test_an_offset_on_fresh_state_gives_steps_of_the_usual_size(offset):
    w, tx = jnp.ones((3, 3)), jaxcomp.adafactor(1.0, decay_offset=offset, clipping_threshold=None)
    np.testing.assert_allclose(tx.update(5 * w, tx.init(w), w)[0], -1, 1e-5)


def test_an_offset_restarts_restored_statistics_and_a_cap_holds():
    w = jnp.ones(3)
    for options, expected in (({"decay_offset": 10**6}, 9), ({"max_decay": 0.75}, 3)):
        tx = jaxcomp.scale_by_adafactor(**options)
        state = optax.tree.set(tx.update(w, tx.init(w), w)[1], count=jnp.int32(10**6))
        np.testing.assert_allclose(tx.update(3 * w, state, w)[1].moments.by_element, expected)


@pytest.mark.parametrize("rate", [0.0, 0.5])
def test_weight_decay_follows_the_rate_and_the_mask(rate):
    params = {"w": jnp.ones((2, 2)), "b": jnp.ones(2)}
    tx = jaxcomp.adafactor(rate, weight_decay=0.1, weight_decay_mask={"w": True, "b": False})
    updates, _ = tx.update(optax.tree.zeros_like(params), tx.init(params), params)
    np.testing.assert_allclose(updates["w"], -0.1 * rate)
    assert not updates["b"].any()


@pytest.mark.parametrize("size", [1e-12, 1e4, 1e12])
@pytest.mark.parametrize("shape", [(6, 5), (512, 512)])
def test_dead_rows_and_columns_disturb_nothing(size, shape):
    w, g = normal(0, *shape), normal(1, *shape)
    g[2], g[:, 3] = 0, 0
    tx = jaxcomp.adafactor(0.1)
    actual = change(tx, w, [g * size] * 2)
    assert not actual[2].any() and not actual[:, 3].any()
    assert_close(actual, change(tx, w, [g] * 2), 1e-3)


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_layer_sits_out_a_gradient_that_is_not_finite(bad):
    params = {"w": normal(0, 2, 4, 5), "b": normal(1, 2, 5)}
    tx, grads = jaxcomp.adafactor(0.1), gradients(params, 3)
    clean = change(tx, params, grads)
    grads[1]["w"][0, 1, 1] = grads[1]["b"][0, 1] = bad
    (first, before), (second, after) = (optimize(tx, params, grads[:n]) for n in (1, 2))
    for a, b in zip(
        *(jax.tree.leaves(x) for x in ((first, before[0].moments), (second, after[0].moments))),
        strict=True,
    ):
        np.testing.assert_array_equal(a[0], b[0])
    last, state = optimize(tx, params, grads)
    assert optax.tree.get(state, "nonfinite_steps") == 1
    assert np.all(last["w"][0] != second["w"][0]) and np.isfinite(last["w"]).all()
    assert_close(last["w"][1] - params["w"][1], clean["w"][1])


def test_scalars_and_empty_leaves():
    params = {"s": jnp.float32(2), "e": jnp.zeros((0, 3)), "none": None}
    new, state = optimize(jaxcomp.adafactor(0.1), params, [params])
    assert new["s"] == pytest.approx(1.8) and state.scaling.nonfinite_steps == 0


def test_mistakes_are_named():
    w, tx = {"w": jnp.ones((3, 4))}, jaxcomp.adafactor()
    with pytest.raises(ValueError, match="needs the parameters"):
        tx.update(w, tx.init(w))
    with pytest.raises(ValueError, match=r"w had shape \(4, 4\) in init"):
        tx.update(w, tx.init({"w": jnp.ones((4, 4))}), w)
    with pytest.raises(ValueError, match="w is complex"):
        tx.init({"w": jnp.ones(2, complex)})
    for option in ({"eps": 0}, {"momentum": 1}, {"max_decay": 2}, {"clipping_threshold": -1}):
        with pytest.raises(ValueError, match=next(iter(option))):
            jaxcomp.adafactor(**option)
