"""The compiled loop, against whole forward passes."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcomp
from jaxcomp.llm.data import own_text
from jaxcomp.llm.io.reader import Checkpoint
from jaxcomp.llm.models import cache, generation
from tests import tiny_llm
from tests.tiny_llm import TOKENS


@pytest.mark.parametrize("quantized", [False, True])
def test_the_cache_gives_what_a_whole_pass_does(tmp_path, monkeypatch, quantized):
    """It spans pages and calls. Each model has two stacks, by its windows or by its packing."""
    monkeypatch.setattr(cache, "_LEAST_PAGE", 4)
    folder = Path(__file__).with_name("output_1")
    if not quantized:
        kept = {name: tensor for name, tensor in tiny_llm.weights().items() if "bias" not in name}
        kept |= {name: t[:32] for name, t in kept.items() if "k_proj" in name or "v_proj" in name}
        kept["lm_head.weight"] = kept["model.embed_tokens.weight"][::-1].copy()
        kinds = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 3}
        shape = {"num_key_value_heads": 2, "tie_word_embeddings": False}
        folder = tiny_llm.write(tmp_path / "model", kept, model_type="mistral", **kinds, **shape)
    apply, params = jaxcomp.llm.load(folder, dtype="float32")
    if quantized:
        layer = params["layers"][1]["mlp"]["down_proj"]
        layer["weight"] = layer["weight"].dequantize()
    settings = TOKENS[:, :9], 20, 0, jax.random.key(0)
    new = np.stack([*generation.continuation(Checkpoint(folder).config, params, *settings)], 1)
    whole = jax.jit(apply)(params, np.hstack([TOKENS[:, :9], new]))
    np.testing.assert_array_equal(new, whole.argmax(-1)[:, 8:-1])
    assert len(np.unique(new)) > 4


def test_draws_follow_the_logits():
    logits = 2 * np.random.default_rng(0).normal(size=90).astype(np.float32)
    pick = jax.jit(generation._pick, static_argnums=1)
    drawn = pick(np.tile(logits, (20_000, 1)), 0.8, jax.random.key(0))
    shares = np.bincount(drawn, minlength=90) / 20_000
    np.testing.assert_allclose(shares, jax.nn.softmax(logits / 0.8), atol=0.01)


def test_a_model_writes_the_same_text_in_any_memory(tmp_path, monkeypatch):
    """Every bit of the logits moves the token, since a rounding would do so only rarely."""
    pick = generation._pick

    def sensitive(logits, *others):
        checksum = jax.lax.bitcast_convert_type(logits, jnp.uint32).sum(-1) % 96
        return (pick(logits, *others) + checksum.astype(jnp.int32)) % 96

    def write(rows, seed=0):
        return own_text.write(sampler, 0, 15, 139, rows, seed, range)

    checkpoint = Checkpoint(tiny_llm.write(tmp_path / "model", dtype="bfloat16"))
    sampler = generation.Sampler(checkpoint.config, checkpoint.lazy_params())
    monkeypatch.setattr(own_text, "WIDEST", 8)
    monkeypatch.setattr(generation, "_pick", sensitive)
    try:
        ample = write(8)
        assert write(3) == ample != write(8, seed=1)
    finally:
        generation._advance.clear_cache()
    assert [*map(len, ample)] == [70, 69] * 15 and len({*map(tuple, ample)}) == 30


def test_sample_writes_rows_that_the_model_finds_likely(tmp_path):
    model = tiny_llm.write(tmp_path / "model")
    tokens = jaxcomp.llm.sample(model, 5, 16)
    assert tokens.shape == (5, 16) and tokens.dtype == np.int32 and len({*tokens[:, 0]}) == 1
    assert (tokens != jaxcomp.llm.sample(model, 5, 16, seed=1)).any()
    apply, params = jaxcomp.llm.load(model)
    odds = jax.nn.log_softmax(jax.jit(apply)(params, tokens[:, :-1]))
    drawn = jnp.take_along_axis(odds, tokens[:, 1:, None], -1)
    np.testing.assert_allclose(drawn.mean(), (jnp.exp(odds) * odds).sum(-1).mean(), atol=0.4)
    with pytest.raises(ValueError, match="length must be"):
        jaxcomp.llm.sample(model, 5, 1)
