import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcomp
from jaxcomp.graph import paths
from jaxcomp.graph.evaluate import run_nodes
from jaxcomp.graph.inputs import Inputs
from jaxcomp.graph.layers.weights import find_weights
from jaxcomp.graph.trace import trace
from jaxcomp.numerics.quantized_array import as_rows
from tests.toys import assert_close, normal, zero_groups

X = normal(0, 96, 4) @ normal(1, 4, 16) / 2 + 0.1 * normal(2, 96, 16)


def tied(w, x):
    return (x + 0.1 * w[jnp.arange(len(x)) % 4]) @ w.T


def split(w, x):
    first, second = jnp.split(w, [5], 1)
    return jnp.concatenate([x @ second, x[::-1] @ first], 1)


def conv_transpose(w, x):
    return jax.lax.conv_transpose(x.reshape(12, 16, 8), w, (1,), "SAME", transpose_kernel=True)


def scanned(w, x):
    """A nested scan, which takes the layers from last to first."""

    def layer(x, w):
        return x + jnp.tanh(x @ w / 8), None

    stages = w[::-1].reshape(2, 2, 16, 16)
    return jax.lax.scan(lambda x, stage: jax.lax.scan(layer, x, stage), x, stages)[0]


KINDS = {
    "tied": (tied, (24, 16)),
    "split outputs": (split, (16, 12)),
    "split inputs": (lambda w, x: x[:, :10] @ w[6:] + x[:, 10:] @ w[:6], (16, 12)),
    "flipped": (conv_transpose, (2, 12, 8)),
    "reshaped": (lambda w, x: x @ w.reshape(2, 16, 6)[1] + x @ w[:16], (32, 6)),
    "two layouts": (lambda w, x: jnp.concatenate([x @ w, x[:, :8] @ w.T / 8], 1), (16, 8)),
    "ragged": (lambda w, x: jax.lax.ragged_dot(x, w, jnp.array([40, 56])), (2, 16, 12)),
    "scanned": (scanned, (4, 16, 16)),
}


def pair(layer, shape):
    return lambda params, x: layer(params["w"], x), {"w": normal(3, *shape)}


@pytest.mark.parametrize("kind", KINDS)
def test_both_verbs_take_every_kind_of_layer(kind):
    model, floats = pair(*KINDS[kind])
    floats["unused"] = normal(4, 4, 4)
    trained = jax.eval_shape(lambda p: jaxcomp.fake_quantize(model, p, X)[1], floats)
    exact, errors = jax.jit(model)(floats, X), {}
    for method in ("rtn", "gptq"):
        with pytest.warns(UserWarning, match="unused: it is left float"):
            apply, params = jaxcomp.quantize(
                model, floats, [(X,)], method=method, group_size="channel", fast=method == "gptq"
            )
        assert set(paths.packed(params)) == set(trained["quant"]) == {"w"}
        dense = jax.jit(lambda w: model({"w": w.dequantize()}, X))(params["w"])
        errors[method] = np.mean(np.square(dense - exact))
    assert_close(jax.jit(apply)(params, X), dense)
    assert errors["gptq"] < 0.8 * errors["rtn"]


@pytest.mark.parametrize("kind", ["split outputs", "split inputs", "flipped", "reshaped"])
def test_pieces_add_up_to_the_layer(kind):
    """Each product's operand and output follow from the whole layer's matrix."""
    model, params = pair(*KINDS[kind])
    graph = trace(model, params, Inputs((X,), {}))
    weights = find_weights(graph)
    assert not weights.shared
    for node, product in weights.products.items():
        weight, x, y = values_at(
            graph, [product.weight, product.data[0], node.outputs[0]], params["w"], X
        )
        matrices = as_rows(params["w"], product.rows).reshape(product.shape)
        np.testing.assert_array_equal(product.operand(matrices), weight)
        whole = product.tokens(x)[0] @ matrices[0].T
        own = whole if product.piece_outputs is None else whole[:, list(product.piece_outputs)]
        assert_close(own, y.reshape(own.shape))


def values_at(graph, values, *arguments):
    inputs = [*graph.leaves.values(), *graph.inputs]
    return jax.jit(lambda *arrays: run_nodes(graph.nodes, inputs, values, arrays, {}))(*arguments)


def test_a_weight_whose_axes_are_mixed_is_rounded_to_nearest_with_a_warning():
    model, floats = pair(lambda w, x: x @ w.reshape(16, 6), (12, 8))
    with pytest.warns(UserWarning, match="w: .*rounded to nearest"):
        apply, params = jaxcomp.quantize(model, floats, [(X,)], scheme="w8a16")
    assert_close(params["w"].dequantize(), floats["w"], 0.01)
    assert_close(jax.jit(apply)(params, X), model({"w": params["w"].dequantize()}, X))


def test_smoothing_follows_the_pieces_of_a_weight():
    model, floats = pair(*KINDS["split inputs"])
    size = 4.0 ** np.arange(16, dtype=np.float32).clip(4, 7)
    x, floats = X * size, {"w": floats["w"] / size[:, None]}
    apply, params = jaxcomp.quantize(model, floats, [(x,)], scheme="w8a8", method="rtn")
    assert len(np.unique(params["w"].input_rounding.smoothing)) > 2
    assert_close(jax.jit(apply)(params, x), model(floats, x), 0.03)


@pytest.mark.gpu_kernels
def test_the_pieces_of_a_shrunk_weight_reach_the_kernel():
    def model(params, x):
        gate, up = jnp.split(params["w"], 2, 1)
        return (jax.nn.silu(x @ gate) * (x @ up)) @ params["head"]

    x, floats = normal(0, 8, 256), {"w": normal(1, 256, 512) / 16, "head": normal(2, 256, 2)}
    groups = jaxcomp.find_groups(model, floats, x)
    small = jaxcomp.shrink(model, zero_groups(floats, groups)[0], groups)
    options = {"method": "rtn", "exclude": "head", "implementation": "gpu_interpret"}
    apply, params = jaxcomp.quantize(*small, [(x,)], **options)
    traced = jax.jit(apply).trace(params, x)
    assert params["w"].shape == (256, 256) and "packed_matmul" in str(traced.jaxpr)
    assert "256x256xf32" not in traced.lower().as_text()
    dense = {**params, "w": params["w"].dequantize()}
    assert_close(jax.jit(apply)(params, x), jax.jit(small[0])(dense, x))


def test_ragged_experts_are_counted_and_trained_but_not_pruned():
    model, floats = pair(*KINDS["ragged"])
    quantizer = jaxcomp.LSQ(4)
    apply, params = jaxcomp.fake_quantize(model, floats, X, weights=quantizer)
    summary = jaxcomp.summary(apply, params, X)
    assert (summary.macs, summary.bops) == (96 * 16 * 12, 96 * 16 * 12 * 4 * 32)
    assert "ragged_dot" in summary.left_whole["w"] and not summary.left_float
    gradient = jax.jit(jax.grad(lambda p: jnp.square(apply(p, X)).sum()))(params)
    assert all(np.any(leaf) for leaf in jax.tree.leaves(gradient))
