import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcomp
from jaxcomp import LSQ
from tests.toys import assert_close, history, mlp, mlp_params, normal, regression_step

X = normal(0, 64, 6)
VALUES = np.float32([[-1.3, -0.4, 0, 0.1, 0.3, 0.9, 2.5]])


def linear(params, x):
    return x @ params["w"]


@pytest.mark.parametrize(("offset", "step"), [(False, 0.90726), (True, 0.89561)])
def test_first_steps_worked_by_hand(offset, step):
    _, params = jaxcomp.fake_quantize(linear, {"w": VALUES}, X[:, :1], weights=LSQ(3, offset))
    assert params["quant"]["w"]["w"] == {"step_int3": pytest.approx(step, abs=1e-5)}


@pytest.mark.parametrize("role", "wx")
def test_the_gradient_of_a_step_is_scaled_by_one_example(role):
    weight, x = (VALUES, np.ones((2, 1))) if role == "w" else (np.eye(7), VALUES.repeat(2, 0))
    options = {"weights": LSQ(3)} if role == "w" else {"weights": None, "activations": LSQ(3)}
    apply, params = jaxcomp.fake_quantize(linear, {"w": weight}, x, **options)
    params["quant"]["w"][role]["step_int3"] = jnp.float32(0.25)
    grads = jax.grad(lambda p: (apply(p, x) * jnp.arange(1, 8)).sum() / 2)(params)
    assert grads["quant"]["w"][role]["step_int3"] == pytest.approx(31.6 * 0.21822, 1e-4)


def test_it_agrees_with_pytorch():
    torch = pytest.importorskip("torch")
    params = {"w": normal(1, 6, 5)}
    apply, params = jaxcomp.fake_quantize(linear, params, X, weights=LSQ(8, per_channel=True))
    grads = jax.grad(lambda p: jnp.sin(apply(p, X)).sum())(params)
    w = torch.tensor(params["model"]["w"], requires_grad=True)
    step = torch.tensor(np.ravel(params["quant"]["w"]["w"]["step_int8"]), requires_grad=True)
    rounded = torch._fake_quantize_learnable_per_channel_affine(
        w, step, torch.zeros(5), 1, -128, 127, (6 * 127) ** -0.5
    )
    torch.sin(torch.tensor(X) @ rounded).sum().backward()
    assert_close(
        [grads["model"]["w"], grads["quant"]["w"]["w"]["step_int8"][0]], [w.grad, step.grad]
    )


def test_an_offset_fits_gelu_better():
    x = jax.nn.gelu(2 * normal(0, 4096, 16))

    def error(quantizer):
        apply, params = jaxcomp.fake_quantize(
            linear, {"w": jnp.eye(16)}, x, weights=None, activations=quantizer
        )
        assert len(np.unique(apply(params, x))) <= 4
        return jnp.square(apply(params, x) - x).mean()

    assert error(LSQ(2, offset=True)) < 0.5 * error(LSQ(2))


def test_edges_keep_their_own_width_and_relus_need_no_sign():
    lsq = LSQ(2, edge_bits=8)
    _, params = jaxcomp.fake_quantize(
        mlp, mlp_params(6, 8, 8, 8, 2), X, weights=lsq, activations=lsq
    )
    assert [[*roles["w"], *roles["x"]] for roles in params["quant"].values()] == [
        ["step_int8", "step_int8"],
        *[["step_int2", "step_uint2"]] * 2,
        ["step_int8", "step_uint8"],
    ]


@pytest.mark.parametrize(
    ("weights", "activations"),
    [
        (LSQ(2, per_channel=True), LSQ(4)),
        (LSQ(3, offset=True), LSQ(4, offset=True)),
        (jaxcomp.LearnedBits(), LSQ(4)),
    ],
)
def test_train_shrink_pack_save_and_export(tmp_path, weights, activations):
    apply, params = jaxcomp.fake_quantize(
        mlp, mlp_params(6, 32, 32, 2), X, weights=weights, activations=activations
    )
    groups, tx = jaxcomp.find_groups(apply, params, X), optax.adam(1e-2)
    if groups:
        method = jaxcomp.prune if isinstance(weights, LSQ) else jaxcomp.geta
        tx = method(tx, groups, steps=120, sparsity=0.25)
    runs = history(regression_step(apply, tx, X, X[:, :2]), params, tx.init(params), 120)
    trained, state, loss = runs[-1]
    assert loss < 0.1 * runs[0][2]
    for before, after in zip(
        *map(jax.tree.leaves, (params["quant"], trained["quant"])), strict=True
    ):
        assert (before != after).any()
    expected = apply(trained, X)
    if groups:
        assert set(map(int, jaxcomp.progress(state).activation_bits.values())) == {4}
        apply, trained = jaxcomp.shrink(apply, trained, groups)
    jaxcomp.save(tmp_path / "m", *jaxcomp.pack(apply, trained))
    apply, packed = jaxcomp.load(tmp_path / "m", mlp)
    jaxcomp.export(tmp_path / "e", apply, packed, X)
    exported = jax.export.deserialize(bytearray((tmp_path / "e").read_bytes()))
    assert_close([apply(packed, X), exported.call(X)], [expected] * 2)
    for layer in jaxcomp.summary(apply, packed, X).layers:
        assert layer.weight_bits <= getattr(weights, "bits", 8) and layer.activation_bits == 4


def test_weights_on_ties_are_packed_as_they_were_trained():
    weight = 0.3 * np.arange(-9, 9, 0.5, np.float32).reshape(6, 6)
    apply, params = jaxcomp.fake_quantize(linear, {"w": weight}, X, weights=LSQ(4))
    params["quant"]["w"]["w"]["step_int4"] = jnp.float32(-0.3)  # An optimizer overshot zero.
    packed = jaxcomp.pack(apply, params)[1]["model"]["w"]
    assert (packed.bits, packed.codes().min(), packed.codes().max()) == (4, -8, 7)
    np.testing.assert_array_equal(packed.dequantize(), jax.jit(apply)(params, np.eye(6)))


def test_mistakes():
    for bad in (1, 17, 2.5, None):
        with pytest.raises(ValueError, match="whole number from 2"):
            LSQ(bad)
    floats = mlp_params(6, 8, 2)
    early = jaxcomp.find_groups(mlp, floats, X)
    apply, params = jaxcomp.fake_quantize(mlp, floats, X, weights=LSQ(4))
    with pytest.raises(ValueError, match="Use prune"):
        jaxcomp.geta(optax.sgd(0.1), early, steps=10).init(params)
    apply, params = jaxcomp.fake_quantize(mlp, floats, X, activations=LSQ(4, offset=True))
    assert "offset" in jaxcomp.find_groups(apply, params, X).left_whole["fc1/w"]
    with pytest.raises(ValueError, match="offset"):
        jaxcomp.prune(optax.sgd(0.1), early, steps=10).init(params)
    with pytest.raises(ValueError, match="offset"):
        jaxcomp.shrink(apply, params, early)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_16_bit_weight_that_is_widened_packs_as_it_trained(dtype):
    x, params = jnp.eye(8), {"w": jnp.asarray(normal(0, 8, 16), dtype)}
    apply, params = jaxcomp.fake_quantize(linear, params, x, weights=LSQ(4))
    packed, small = jaxcomp.pack(apply, params)
    np.testing.assert_array_equal(packed(small, x), apply(params, x))
