"""Files that ONNX Runtime runs, against the pairs that they were written from."""

import collections

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import optax
import pytest

import jaxcomp
from tests.toys import (
    LinenNet,
    assert_close,
    mlp,
    mlp_params,
    normal,
    random_variables,
    zeroed_and_shrunk,
)

IMAGES, X = normal(0, 2, 8, 8, 3), normal(1, 5, 64)
TOKENS = np.random.default_rng(0).integers(20, size=(2, 6), dtype=np.int32)


def session(path, optimized=None):
    onnx.checker.check_model(str(path), full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.optimized_model_filepath = str(optimized or "")
    return onnxruntime.InferenceSession(str(path), options)


def run(path, *inputs):
    model = session(path)
    return model.run(None, {x.name: y for x, y in zip(model.get_inputs(), inputs, strict=True)})


def distance(actual, expected):
    a, b = (np.concatenate([np.ravel(x) for x in jax.tree.leaves(y)]) for y in (actual, expected))
    return np.linalg.norm(a - b) / np.linalg.norm(b)


def operators(path):
    return collections.Counter(node.op_type for node in onnx.load(str(path)).graph.node)


def bits(path):
    """Of the integer matrices in a file."""
    sizes = {onnx.TensorProto.INT4: 4, onnx.TensorProto.INT8: 8, onnx.TensorProto.INT16: 16}
    sizes[onnx.TensorProto.UINT8] = 8
    arrays = onnx.load(str(path)).graph.initializer
    return {sizes[x.data_type] for x in arrays if x.data_type in sizes and len(x.dims) > 1}


class Detector(nn.Module):
    """YOLO's parts: a split block, pooling in a row, upsampling, and heads on two scales."""

    @nn.compact
    def __call__(self, x):
        def conv(x, width, size=1, stride=1):
            return nn.silu(
                nn.BatchNorm(True)(nn.Conv(width, (size, size), stride, use_bias=False)(x))
            )

        a, b = jnp.split(fine := conv(x, 8, 3, 2), 2, -1)
        x = conv(jnp.concatenate([a, b, b + conv(b, 4, 3)], -1), 8, 3, 2)
        x = jnp.concatenate([x, nn.max_pool(x, (3, 3), padding="SAME")], -1)
        head, up = nn.Conv(4, (1, 1)), jnp.concatenate([x.repeat(2, 1).repeat(2, 2), fine], -1)
        cells = [y.reshape(len(y), -1, 4) for y in (head(x), nn.Conv(4, (1, 1))(up))]
        return nn.softmax(jnp.concatenate(cells, 1))


class ViT(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Conv(8, (4, 4), 4)(x).reshape(len(x), -1, 8)
        token = self.param("token", nn.initializers.zeros, (1, 1, 8))
        x = jnp.concatenate([jnp.tile(token, (len(x), 1, 1)), x], 1)
        x += nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x))
        x += nn.Dense(8)(nn.gelu(nn.Dense(12)(nn.LayerNorm()(x))))
        return nn.Dense(3)(x[:, 0])


class UNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        skip = nn.relu(nn.GroupNorm(2)(nn.Conv(4, (3, 3))(x)))
        x = nn.ConvTranspose(4, (3, 3), (2, 2))(nn.relu(nn.Conv(8, (3, 3), 2)(skip)))
        return nn.Conv(2, (1, 1))(jnp.concatenate([nn.leaky_relu(x), skip], -1))


class Decoder(nn.Module):
    decode: bool = False

    @nn.compact
    def __call__(self, tokens):
        x, mask = nn.Embed(20, 8)(tokens), None if self.decode else nn.make_causal_mask(tokens)
        x += nn.MultiHeadDotProductAttention(4, decode=self.decode)(nn.RMSNorm()(x), mask=mask)
        return nn.Dense(20)(x)


MODELS = {
    "conv": (LinenNet(), IMAGES),
    "detector": (Detector(), IMAGES),
    "vit": (ViT(), IMAGES),
    "unet": (UNet(), IMAGES),
    "lstm": (nn.Sequential([nn.RNN(nn.OptimizedLSTMCell(6)), nn.Dense(2)]), normal(2, 2, 5, 3)),
    "decoder": (Decoder(), TOKENS),
}


def trained(net, x):
    variables, eight = random_variables(net, x), jaxcomp.LSQ(8)
    target = jax.jit(net.apply)(variables, x)
    model, variables = jaxcomp.linen.fake_quantize(
        net, variables, x, weights=eight, activations=eight
    )
    groups = jaxcomp.linen.find_groups(model, variables, x)
    tx, params = jaxcomp.prune(optax.sgd(1e-3), groups, steps=4, sparsity=0.3), variables["params"]

    @jax.jit
    def step(params, state):
        def loss(params):
            return optax.l2_loss(model.apply(variables | {"params": params}, x), target).mean()

        updates, state = tx.update(jax.grad(loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    state = tx.init(params)
    for _ in range(4):
        params, state = step(params, state)
    return jaxcomp.linen.shrink(model, variables | {"params": params}, groups)


@pytest.mark.parametrize("name", MODELS)
def test_from_training_to_onnx_runtime(tmp_path, name):
    (net, x), path = MODELS[name], tmp_path / "model.onnx"
    small, variables = trained(net, x)
    if name != "decoder":
        jaxcomp.linen.export(path, small, variables, x[:1])
        actual = run(path, x)
    else:
        step, logits = small.clone(decode=True), []
        cached = variables | step.apply(variables, x, mutable=["cache"])[1]
        state = jaxcomp.linen.export(path, step, cached, x[:, :1], stateful=True)
        assert state["cache/MultiHeadDotProductAttention_0/cached_key"].shape == (2, 6, 3, 2)
        for token in x.T:
            output, *new = run(path, token[:, None].copy(), *state.values())
            logits.append(output)
            state = dict(zip(state, new, strict=True))
        actual = np.concatenate(logits, 1)
    assert distance(actual, jax.jit(small.apply)(variables, x)) < 0.01
    assert bits(path) <= {4, 8} and operators(path)["QuantizeLinear"] >= 2


@pytest.mark.parametrize(
    ("weights", "activations", "container"),
    [
        (jaxcomp.LSQ(3, per_channel=True), jaxcomp.LSQ(5, offset=True), 4),
        (jaxcomp.LearnedBits(5, nonlinear=True), jaxcomp.LearnedBits(6, nonlinear=True), 8),
        (jaxcomp.LearnedBits(12), jaxcomp.LearnedBits(12), 16),
        ("w4a16:32", None, 4),
    ],
)
def test_learned_quantizers_keep_their_codes(tmp_path, weights, activations, container):
    pair = jaxcomp.fake_quantize(
        mlp, mlp_params(64, 32, 4), X, weights=weights, activations=activations
    )
    jaxcomp.export(path := tmp_path / "model.onnx", *pair, X)
    assert bits(path) == {container}
    assert distance(run(path, X), pair[0](pair[1], X)) < (1e-4 if activations else 0.02)
    stored = map(onnx.numpy_helper.to_array, onnx.load(str(path)).graph.initializer)
    codes = jaxcomp.pack(*pair)[1]["model"]["fc1"]["w"].codes()
    assert any(np.array_equal(x.astype(int), codes) for x in stored)


@pytest.mark.parametrize("options", [{"scheme": "w8a8", "smooth": 0.5}, {"scheme": "w4a16-asym"}])
def test_models_that_were_quantized_after_training(tmp_path, options):
    pair = jaxcomp.quantize(mlp, mlp_params(64, 32, 4), [(normal(3, 256, 64),)], **options)
    jaxcomp.export(path := tmp_path / "model.onnx", *pair, X)
    assert distance(run(path, X), pair[0](pair[1], X)) < 0.02


def test_layers_of_one_shape_that_fill_eight_bits(tmp_path):
    def apply(params, x):
        for name in "ab":
            x = jax.nn.relu(x @ params[name])
        return x

    eight, params = jaxcomp.LearnedBits(8), {"a": normal(0, 64, 64), "b": normal(1, 64, 64)}
    pair = jaxcomp.fake_quantize(apply, params, X, weights=eight, activations=eight)
    jaxcomp.export(path := tmp_path / "model.onnx", *pair, X)
    assert distance(run(path, X), pair[0](pair[1], X)) < 0.01


@pytest.mark.parametrize("is_calibrated", [False, True])
def test_fused_kernels_do_not_saturate_on_high_inputs(tmp_path, is_calibrated):
    def apply(p, x):
        return jax.nn.relu((x @ p["first"]) ** 4) @ p["second"]

    params = {"first": 1 + normal(0, 64, 32) / 9, "second": normal(1, 32, 16)}
    x, path = 1 + normal(2, 256, 64) / 9, tmp_path / "model.onnx"
    x = (
        x * np.float32(0.6 + 0.4 * (np.arange(256) < 2))[:, None]
    )  # Few rows give a high hidden value.
    eight = jaxcomp.LearnedBits(8)
    model, params = jaxcomp.fake_quantize(apply, params, x, weights=eight, activations=eight)
    jaxcomp.export(path, model, params, x, calibration=[(x,)] if is_calibrated else None)
    assert distance(run(path, x[2:]), model(params, x[2:])) < 0.01
    types = {x.dims[0]: x.data_type for x in onnx.load(path).graph.initializer if len(x.dims) == 2}
    unsigned, signed = onnx.TensorProto.UINT8, onnx.TensorProto.INT8
    assert types == {64: unsigned, 32: signed if is_calibrated else unsigned}


def test_an_integer_output_is_checked_though_large_floats_hide_it(tmp_path, monkeypatch):
    run = onnxruntime.InferenceSession.run

    def wrong(*arguments):
        floats, integers = run(*arguments)
        return [floats, integers + 1]

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", wrong)
    with pytest.raises(RuntimeError, match="integers differ"):
        jaxcomp.export(
            tmp_path / "model.onnx", lambda w, x: (x * w, x.argmax(1)), jnp.float32(1e6), X
        )


def test_the_runtime_fuses_every_convolution_given_calibration(tmp_path):
    class Residual(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.max_pool(nn.relu(nn.BatchNorm(True)(nn.Conv(8, (3, 3))(x))), (2, 2), (2, 2))
            y = nn.Conv(8, (3, 3))(nn.relu(nn.BatchNorm(True)(nn.Conv(8, (3, 3))(x))))
            return nn.Dense(3)(nn.relu(x + y).mean((1, 2)))

    variables = random_variables(Residual(), IMAGES)
    variables["params"]["BatchNorm_0"]["scale"][0] = 1e-12
    quantizers = {"weights": jaxcomp.LSQ(4), "activations": jaxcomp.LearnedBits(7)}
    model, variables = jaxcomp.linen.fake_quantize(Residual(), variables, IMAGES, **quantizers)
    for calibration, fused in ((None, 1), ([(IMAGES,)], 3)):
        path, optimized = tmp_path / "model.onnx", tmp_path / "optimized.onnx"
        jaxcomp.linen.export(path, model, variables, IMAGES, calibration=calibration)
        (output,) = session(path, optimized).run(None, {"input": IMAGES})
        assert operators(optimized)["QLinearConv"] == fused
        assert operators(path)["Transpose"] <= 2
        assert distance(output, model.apply(variables, IMAGES)) < 0.01


@pytest.mark.parametrize("suffix", ["onnx", "bin"])
@pytest.mark.parametrize(
    ("name", "shapes", "other"),
    [
        ("decoder", "batch, length", TOKENS[:1, :3]),
        ("unet", "batch, 2*h, 2*w, _", IMAGES[:1, :4, :6]),
    ],
)
def test_named_axes_of_a_shrunk_model_take_any_size(tmp_path, suffix, name, shapes, other):
    (net, x), path = MODELS[name], tmp_path / f"model.{suffix}"
    variables, *small = zeroed_and_shrunk(net, x)
    jaxcomp.linen.export(path, *small, x, shapes=shapes)
    if suffix == "onnx":
        (actual,) = run(path, other.copy())
    else:
        actual = jax.export.deserialize(bytearray(path.read_bytes())).call(other)
    assert_close(actual, net.apply(variables, other))


def test_state_goes_in_and_out_of_stablehlo(tmp_path):
    def apply(params, x):
        total = params["total"] + x @ params["w"]
        return 2 * total, {"total": total}

    params, path = {"w": normal(0, 64, 2), "total": jnp.ones((5, 2))}, tmp_path / "model"
    options = {"shapes": "batch, _", "stateful": {"total": "batch, _"}}
    state = jaxcomp.export(path, apply, params, X, state={"w": False, "total": True}, **options)
    call, state = (
        jax.export.deserialize(bytearray(path.read_bytes())).call,
        {"total": state["total"][:3]},
    )
    for _ in range(2):
        output, state = call(X[:3], state)
    assert_close(output, 2 + 4 * X[:3] @ params["w"])


def scanned(w, x):
    x, rows = jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), x.sum(1)), x, w, reverse=True)
    return x, rows.T


ORDER = np.int32([2, 0, 3])
OPERATIONS = {
    "pointwise": lambda w, x: [
        *(f(x) for f in (nn.softplus, nn.elu, nn.relu6, jnp.round, jnp.isfinite, jnp.exp2)),
        *(nn.gelu(x, False), x**-2, x % 0.7, jax.lax.round(x), (x * 9).astype(int) // 4),
        jnp.where(x > 0, x > 1, x != 0),
    ],
    "reductions": lambda w, x: [
        *(x.argmax(1), x.argmin(2), x.prod(2), (x > 0).any((1, 2)), jnp.cumsum(x, 1)),
        *(*jax.lax.top_k(x, 2), nn.log_softmax(x, 1), jnp.broadcast_to(x[:, :1], x.shape).sum(1)),
    ],
    "moves": lambda w, x: [
        *(
            x[:, ::-1, 1::2],
            jnp.tile(x, (1, 2, 1)),
            jnp.stack([x, 2 * x], 2),
            *jnp.unstack(x, axis=1),
        ),
        *(jax.lax.pad(x, 1.0, [(0, 0, 0), (1, -1, 2), (0, 2, 0)]), jnp.tril(x), jnp.roll(x, 1, 2)),
    ],
    "indexing": lambda w, x: [
        *(x[:, ORDER], x[:, ORDER, ORDER], jnp.take(x, ORDER + 2, 2, fill_value=7)),
        *(jnp.take_along_axis(x, x.argmax(2)[..., None], 2), x.at[:, ORDER].add(1.0)),
        jax.vmap(lambda x: jax.lax.dynamic_slice(x, (x[0].argmax(), 1), (2, 3)))(x),
        x.at[..., :2].set(x[..., 2:]).at[:, 1].add(2.0).at[:, 9].set(0.0),
        jax.lax.dynamic_update_slice(x, x[:, :2] * 2, (0, ORDER[0], 0)),
    ],
    "products": lambda w, x: [
        *(jnp.einsum("hij,btj->bhit", w, x), jnp.einsum("bti,bsi->bts", x, x), x @ w[0, 0]),
        *(jnp.einsum("bhi,hij->bhj", x[:, :3], w), *scanned(w, x[:, 0])),
    ],
    "windows": lambda w, x: [
        *(nn.avg_pool(x, (3,), (2,), "SAME"), nn.max_pool(x, (2,), (1,), [(1, -1)])),
        *(jax.lax.conv_transpose(x, w, (n,), "VALID") for n in (2, 4)),
        jax.lax.conv_general_dilated(
            x, w[:, :2], (1,), [(-1, 4)], None, (2,), ("NWC", "WIO", "NWC"), 2
        ),
    ],
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_operations(tmp_path, name):
    w, x, path = normal(0, 3, 4, 4), normal(1, 2, 5, 4), tmp_path / "model.onnx"
    jaxcomp.export(path, OPERATIONS[name], w, x)
    assert_close(run(path, x), jax.jit(OPERATIONS[name])(w, x))


def test_refusals_name_the_cause_and_keep_the_earlier_file(tmp_path):
    params, path = mlp_params(64, 32), tmp_path / "model.onnx"
    path.write_text("earlier")
    floats = jaxcomp.quantize(mlp, params, [(X,)], scheme="fp8-dynamic", method="rtn")
    for pair, options, message in (
        (floats, {}, "fc1/w has codes of type float8"),
        ((lambda p, x: jnp.sort(mlp(p, x)), params), {}, "uses sort"),
        ((mlp, params), {"shapes": "n, n"}, "size 64, which is not n"),
        ((mlp, params), {"shapes": "batch"}, "names the axes"),
        ((lambda p, x: x[:, None].at[:, 0, ORDER].max(0), params), {}, "uses scatter-max"),
        ((mlp, params), {"stateful": True}, "updates no state"),
    ):
        with pytest.raises(ValueError, match=message):
            jaxcomp.export(path, *pair, X, **options)
    assert path.read_text() == "earlier"
