import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcomp
from jaxcomp.graph import paths
from jaxcomp.numerics import learned_format
from jaxcomp.numerics.catalog import SCHEMES
from tests.toys import assert_close, history, mlp, mlp_params, normal, regression_step

X = normal(0, 48, 256)
PARAMS = mlp_params(256, 8)
WIDE = mlp_params(32, 96, 8)
KINDS = "w2a16:64", "w4a16-asym:32", "w4a8:channel", "mxfp4", "nvfp4a16", "q4_1", "q4_k", "iq4_xs"


def train(apply, params, tx, x, y, steps):
    return history(regression_step(apply, tx, x, y), params, tx.init(params), steps)


@pytest.mark.parametrize("scheme", KINDS)
def test_the_codes_that_were_trained_are_packed(scheme):
    apply, params = jaxcomp.fake_quantize(mlp, PARAMS, X, weights=scheme)
    steps = train(apply, params, optax.adam(3e-3), X, normal(2, 48, 8), 30)
    assert steps[-1][2] < 0.5 * steps[0][2]
    packed = jaxcomp.pack(apply, steps[-1][0])
    weight = packed[1]["model"]["fc1"]["w"]
    assert learned_format.format_of(weight).name == scheme.partition(":")[0]
    assert_close(weight.dequantize(), apply.dense(steps[-1][0])["fc1"]["w"], 1e-6)
    assert_close(jax.jit(packed[0])(packed[1], X), jax.jit(apply)(steps[-1][0], X), 1e-5)


@pytest.mark.parametrize("scheme", ["w3a16", "w8a8", "fp8", "fp8-block", "nvfp4", "q4_0", "q3_k"])
def test_training_starts_from_the_codes_of_gptq(scheme):
    model, start = jaxcomp.quantize(mlp, PARAMS, [(normal(1, 512, 256),)], scheme=scheme)
    assert learned_format.format_of(start["fc1"]["w"]).name == scheme
    for pair in (mlp, PARAMS), (model, start):
        apply, params = jaxcomp.fake_quantize(*pair, X, start=start)
        assert_close(jax.jit(apply)(params, X), jax.jit(model)(start, X), 1e-5)
        again = jaxcomp.pack(apply, params)[1]["model"]
        assert jax.tree.structure(again) == jax.tree.structure(start)
        np.testing.assert_array_equal(*(np.float32(x["fc1"]["w"].codes()) for x in (again, start)))
    gradient = jax.jit(jax.grad(lambda x: apply(params, x).sum()))(X)  # Through rounded inputs.
    assert_close(gradient[0], PARAMS["fc1"]["w"].sum(1), 0.4)


def test_each_scheme_is_told_from_its_arrays():
    for name, format_ in SCHEMES.items():
        scheme = name + ":64" * (format_.scales == "group" and format_.group_size is None)
        if not format_.calibrates_inputs:
            pair = jax.eval_shape(
                lambda s=scheme: jaxcomp.fake_quantize(mlp, PARAMS, X, weights=s)[1]
            )
            array = jax.eval_shape(
                learned_format.to_packed, pair["model"]["fc1"]["w"], pair["quant"]["fc1/w"]["w"]
            )
            assert learned_format.format_of(array).name == name


@pytest.mark.parametrize("scheme", ["w4a16:16", "q4_1"])
def test_pruned_inputs_leave_their_groups(scheme, tmp_path):
    x = X[:, :32]
    groups = jaxcomp.find_groups(mlp, WIDE, x)
    apply, params = jaxcomp.fake_quantize(mlp, WIDE, x, weights=scheme, groups=groups)
    tx = jaxcomp.prune(optax.adam(1e-3), groups, steps=20, bytes=0.16, multiple_of=32)
    params = train(apply, params, tx, x, mlp(WIDE, x), 20)[-1][0]
    gone = np.flatnonzero(~params["model"]["fc1"]["w"].any(0))
    assert len(gone) in (32, 64) and np.ptp(gone) > 64
    with pytest.raises(ValueError, match="call shrink first"):
        jaxcomp.pack(apply, params)
    small = jaxcomp.shrink(apply, params, groups)
    jaxcomp.save(tmp_path, *small)
    packed = jaxcomp.pack(*jaxcomp.load(tmp_path, mlp))
    assert_close(packed[0](packed[1], x), apply(params, x), 1e-5)
    trained = np.delete(apply.dense(params)["fc2"]["w"], gone, 0)
    assert_close(packed[1]["model"]["fc2"]["w"].dequantize(), trained, 1e-6)
    summary = jaxcomp.summary(*packed, x)
    assert 0.08 < summary.bytes / summary.original_bytes <= 0.16


def test_a_convolution_has_groups_along_its_window():
    def conv(params, x):
        return jax.lax.conv_general_dilated(
            x, params, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")
        )

    kernel, x = normal(0, 2, 2, 16, 3), normal(1, 1, 4, 4, 16)
    apply, params = jaxcomp.fake_quantize(conv, kernel, x, weights="w8a16:32")
    (packed,) = paths.packed(jaxcomp.pack(apply, params)[1]).values()
    assert packed.scale.shape == (3, 2)
    assert_close(apply(params, x), conv(kernel, x), 0.02)


def test_refusals():
    x, adam = X[:, :32], optax.adam(1e-3)
    groups = jaxcomp.find_groups(mlp, WIDE, x)
    for options, message in [
        ({"weights": "w4a16:64"}, "do not divide the 32 of fc1/w"),
        ({"weights": "q4_k_m"}, "Unknown scheme"),
        ({"weights": "fp8"}, "pass the result as start"),
        ({"weights": "w4a16", "activations": jaxcomp.LSQ(4)}, "leave out activations"),
        ({"start": WIDE}, "no packed weight"),
        ({"start": PARAMS}, "differ in fc1/b"),
        ({"weights": "mxfp4", "groups": groups}, "shrink the float model first"),
    ]:
        with pytest.raises(ValueError, match=message):
            jaxcomp.fake_quantize(mlp, WIDE, x, **options)
    for given, message in (None, "give fake_quantize groups="), (groups, "Pass multiple_of=32"):
        _, params = jaxcomp.fake_quantize(mlp, WIDE, x, weights="w4a16:32", groups=given)
        with pytest.raises(ValueError, match=message):
            jaxcomp.prune(adam, groups, steps=10, multiple_of=8).init(params)
    with pytest.raises(ValueError, match="The weight fc1/w holds a NaN"):
        jaxcomp.fake_quantize(mlp, jax.tree.map(lambda w: w * jnp.nan, WIDE), x, weights="q4_0")
