"""What a block says of itself, its fused attention, and the folding of smoothing."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import traverse_util

from jaxcomp.graph.compressed import Compressed
from jaxcomp.llm.io.reader import Checkpoint, cast, nest
from jaxcomp.llm.models import decoder, flash, softmax, spec
from jaxcomp.llm.models.softmax import Softmax
from jaxcomp.numerics.catalog import SCHEMES
from jaxcomp.numerics.input_rounding import InputRounding
from tests import tiny_llm
from tests.toys import assert_close

X = np.random.default_rng(0).normal(size=(2, 12, 64)).astype(np.float32)


@pytest.fixture(scope="module")
def packed():
    checkpoint = Checkpoint(Path(__file__).with_name("output_1"))
    return checkpoint.config.blocks[0], cast(checkpoint.block(0), np.float32)


def test_only_blocks_that_compute_alike_are_equal():
    late = {"use_sliding_window": True, "max_window_layers": 1, "num_hidden_layers": 3}
    first, second, third = spec.parse(tiny_llm.CONFIG | late | {"model_type": "qwen2"}).blocks
    assert first != second == third and hash(second) == hash(third)


def test_folding_keeps_what_a_block_computes(packed):
    block, params = packed
    settings, flat = (SCHEMES["w4a16"], np.float32), traverse_util.flatten_dict(params, sep=".")
    flat["self_attn.k_proj.weight"] = flat["self_attn.k_proj.weight"].dequantize()
    smoothed = block.smoothable(*settings)
    assert block.layers().keys() - smoothed == {"self_attn.o_proj"}
    for seed, group in enumerate(block.readers()):
        factors = np.random.default_rng(seed).uniform(0.5, 2, 64).astype(np.float32)
        for name in smoothed.intersection(group) - {"self_attn.k_proj"}:
            rounding = InputRounding(factors, None, None)
            flat[f"{name}.weight"] = flat[f"{name}.weight"].with_input_rounding(rounding)
    folded = block.fold(flat, *settings)
    assert folded["mlp.down_proj.weight"].input_rounding is None
    assert folded["self_attn.o_proj.weight"] is flat["self_attn.o_proj.weight"]
    assert_close(*(decoder.run_block(block, nest(each), X) for each in (folded, flat)))


@pytest.mark.parametrize("window", [None, 5])
def test_fused_attention_is_ours(monkeypatch, window):
    """XLA's implementation stands in for cuDNN's, which takes the same arguments."""
    monkeypatch.setattr(flash, "_IMPLEMENTATION", "xla")
    q, k, v = X.reshape(2, 12, 8, 8), X[..., :16].reshape(2, 12, 2, 8), X.reshape(2, 12, 8, 8)
    ours, fused = (
        jax.jit(each.attend, static_argnums=3)(q, k, v[:, :, 6:], Softmax(0.2, window))
        for each in (softmax, flash)
    )
    assert_close(fused.reshape(ours.shape), ours)


def test_a_gpu_gets_fused_attention_only_where_it_can_run(monkeypatch):
    def can_run(dtype=jnp.bfloat16, size=16):
        flash._compiles.cache_clear()
        q = jax.ShapeDtypeStruct((1, 8, 2, size), dtype)
        return flash.can_run(q, q, Softmax(1))

    on_cpu = jax.default_backend() == "cpu"
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    assert not (on_cpu and can_run())  # cuDNN does not compile.
    monkeypatch.setattr(flash, "_IMPLEMENTATION", "xla")
    assert can_run()
    assert not can_run(jnp.float32) and not can_run(size=12) and not can_run(size=256)


def test_fused_attention_survives_a_graph_being_run_again(packed, monkeypatch):
    """cuDNN's is one call with a custom gradient, and packed weights make a block a graph."""
    block, params = packed
    expected, calls, attend = decoder.run_block(block, params, X), [], flash.attend
    opaque = jax.custom_vjp(lambda *arrays: calls.append(0) or attend(*arrays, Softmax(0.25)))
    opaque.defvjp(lambda *arrays: (opaque(*arrays), None), lambda *_: (None,) * 3)
    monkeypatch.setattr(flash, "_IMPLEMENTATION", "xla")
    monkeypatch.setattr(flash, "can_run", lambda *_: True)
    monkeypatch.setattr(flash, "attend", lambda q, k, v, _: opaque(q, k, v))
    assert_close(jax.jit(Compressed(block))(params, X), expected)
    assert calls
