"""Trained pairs that become Hugging Face folders. transformers is the judge."""

import json

import jax
import numpy as np
import optax
import pytest

import jaxcomp
from jaxcomp.graph import paths
from jaxcomp.llm.models import resizing
from tests import families, llama_cpp, tiny_llm
from tests.families import CONFIGS
from tests.tiny_llm import TOKENS
from tests.toys import assert_close, optimize, zero_groups

WIDE = CONFIGS["llama"] | {"hidden_size": 64, "intermediate_size": 96, "num_key_value_heads": 2}
ROWS = np.random.default_rng(3).integers(0, 96, (4, 32))


def loaded(folder, config):
    return jaxcomp.llm.load(families.write(folder, config))


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return loaded(tmp_path_factory.mktemp("wide"), WIDE | {"tie_word_embeddings": True})


def assert_served(out, apply, params, tolerance=1e-4):
    jaxcomp.llm.save(out, apply, params)
    assert_close(families.their_logits(out), jax.jit(apply)(params, TOKENS), tolerance)
    return json.loads((out / "config.json").read_text())


@pytest.mark.parametrize(
    "name",
    [
        "llama biases",
        "qwen2",
        "qwen3",
        "gemma3 vision",
        "phi3",
        "mixtral",
        "deepseek_v3",
        "qwen3_5",
    ],
)
def test_each_dimension_of_a_family_is_served_at_half_its_size(tmp_path, name):
    apply, params = loaded(tmp_path / "model", CONFIGS[name])
    full = resizing.dimensions(apply.checkpoint.raw_config)
    groups = jaxcomp.llm.find_groups(apply, params, prune={*full} - {"blocks", "experts"})
    small = jaxcomp.shrink(apply, zero_groups(params, groups)[0], groups)
    assert_served(tmp_path / "narrow", *small)
    if name == "qwen3_5":  # It has one block of each kind.
        with pytest.raises(ValueError, match="fewer than 2"):
            jaxcomp.llm.drop(*small, ROWS, blocks=1)
        return
    dropped = jaxcomp.llm.drop(*small, ROWS, blocks=1, experts=2 * ("experts" in full))
    assert_served(tmp_path / "short", *dropped)
    config = json.loads((tmp_path / "short/config.json").read_text())
    assert all(2 * x.size == full[n].size for n, x in resizing.dimensions(config).items())


def test_every_family_has_dimensions_that_its_config_expresses():
    for raw in CONFIGS.values():
        for name, (size, axes) in resizing.dimensions(raw).items():
            assert axes or name == "blocks"
            if name != "blocks":
                found = resizing.dimensions(resizing.resized(raw, {name: 3 * size}))
                assert found[name].size == 3 * size


def trained(apply, params, tx, steps=10):
    gradient = jax.jit(jax.grad(lambda p: apply(p, ROWS).var()))(params)
    return optimize(tx, params, [gradient] * steps)[0]


def test_geta_ends_in_a_shape_and_bits_that_transformers_runs(wide, tmp_path):
    quantizer = jaxcomp.LearnedBits(8, per_channel=True)
    apply, params = jaxcomp.fake_quantize(*wide, TOKENS, weights=quantizer, exclude="embed_tokens")
    groups = jaxcomp.llm.find_groups(apply, params, prune=["mlp", "heads", "residual"])
    tx = jaxcomp.geta(optax.adam(1e-3), groups, steps=10, macs=0.2, multiple_of=16, bits=(3, 6))
    params = trained(apply, params, tx)
    gone = [~x["mlp"]["up_proj"]["weight"].any(1) for x in params["model"]["layers"]]
    assert gone[0].sum() == gone[1].sum() and (not gone[0].any() or (gone[0] != gone[1]).any())
    config = assert_served(tmp_path, *jaxcomp.shrink(apply, params, groups))
    assert config["hidden_size"] < 64 and config["hidden_size"] % 16 == 0


def test_a_scheme_is_pruned_and_trained_at_once(wide, tmp_path):
    groups = jaxcomp.llm.find_groups(*wide)
    options = {"weights": "w4a16:32", "groups": groups, "exclude": "embed_tokens"}
    apply, params = jaxcomp.fake_quantize(*wide, TOKENS, **options)
    tx = jaxcomp.prune(optax.adam(1e-3), groups, steps=10, macs=0.9, multiple_of=32)
    small = jaxcomp.shrink(apply, trained(apply, params, tx), groups)
    assert assert_served(tmp_path / "out", *small)["intermediate_size"] == 64
    half = jaxcomp.llm.load(jaxcomp.llm.save(tmp_path / "half", *small, dtype="bfloat16"))[1]
    for name, weight in paths.packed(jaxcomp.pack(*small)[1]["model"]).items():
        np.testing.assert_array_equal(paths.flatten(half)[name].codes(), weight.codes())
        assert paths.flatten(half)[name].scale.dtype == "bfloat16"


@pytest.mark.parametrize("weights", ["w3a16:64", jaxcomp.LSQ(5, per_channel=True), "q4_1"])
def test_trained_codes_go_into_a_gguf(tmp_path, weights):
    model = tiny_llm.write_family(tmp_path / "model", mlp_bias=False, max_position_embeddings=256)
    llama_cpp.write_tokenizer(model, 96)
    apply, params = jaxcomp.fake_quantize(*jaxcomp.llm.load(model), TOKENS, weights=weights)
    out = jaxcomp.llm.save(tmp_path / "out", apply, params, format="gguf")
    assert_close(jaxcomp.llm.load(out)[1], apply.dense(params), 1e-3)


def test_lsq_is_served_with_a_scale_for_each_row(wide, tmp_path):
    pair = jaxcomp.fake_quantize(*wide, TOKENS, weights=jaxcomp.LSQ(4), exclude="embed_tokens")
    assert_served(tmp_path / "out", *jaxcomp.pack(*pair))


def test_the_block_and_the_experts_that_do_least_are_dropped(tmp_path):
    config = CONFIGS["mixtral"] | {"num_hidden_layers": 3}
    apply, params = jaxcomp.llm.load(tiny_llm.write_family(tmp_path / "model", **config))
    down, output = "block_sparse_moe/experts/w2/weight", "self_attn/o_proj/weight"
    leaves = paths.flatten(params)
    faint = {f"layers/1/{name}": 1e-2 for name in (down, output)}
    faint |= {f"layers/{n}/{down}": np.roll([1e-2, 1, 1, 1], n)[:, None, None] for n in (0, 2)}
    params = paths.replace(params, {n: leaves[n] * np.float32(x) for n, x in faint.items()})
    small = paths.flatten(jaxcomp.llm.drop(apply, params, ROWS, blocks=1, experts=1)[1])
    np.testing.assert_array_equal(small[f"layers/0/{down}"], leaves[f"layers/0/{down}"][1:])
    kept = np.delete(leaves[f"layers/2/{down}"], 2, 0)
    np.testing.assert_array_equal(small[f"layers/1/{down}"], kept)


def test_what_no_config_expresses_is_refused(wide, tmp_path):
    apply, params = wide
    up = "layers/0/mlp/up_proj/weight"
    zeros = {n: paths.flatten(params)[n].at[:8].set(0) for n in (up, up.replace("up", "gate"))}
    groups = jaxcomp.find_groups(apply, params, TOKENS)
    uneven = jaxcomp.shrink(apply, paths.replace(params, zeros), groups)
    lsq = jaxcomp.LSQ(12)
    for pair, message in [
        (uneven, "it is 88 in layers/0.*jaxcomp.llm.find_groups"),
        (jaxcomp.fake_quantize(*wide, TOKENS, weights=None, activations=lsq), "no server applies"),
        (jaxcomp.fake_quantize(*wide, TOKENS, weights=lsq), "servers read at most 8"),
    ]:
        with pytest.raises(ValueError, match=message):
            jaxcomp.llm.save(tmp_path / "out", *pair)
    assert not [*tmp_path.iterdir()]
    with pytest.raises(ValueError, match=r"cannot lose 'experts'.*mlp, heads, residual, blocks"):
        jaxcomp.llm.find_groups(*wide, prune="experts")
    with pytest.raises(ValueError, match=r"Use jaxcomp\.llm\.drop"):
        jaxcomp.llm.find_groups(*wide, prune="blocks")
    with pytest.raises(ValueError, match="At most 1 blocks can go"):
        jaxcomp.llm.drop(*wide, ROWS, blocks=2)


def test_heads_stop_where_transformers_accepts_them():
    raw = CONFIGS["llama"] | {
        "hidden_size": 80,
        "num_attention_heads": 10,
        "num_key_value_heads": 5,
    }
    assert resizing.stops(raw, ["heads"]) == {"heads": [5, 4, 2, 1]}
    assert resizing.stops(raw | {"model_type": "mistral"}, ["heads"]) == {"heads": [5, 4, 3, 2, 1]}
    with pytest.raises(ValueError, match="6 heads of a llama"):
        resizing.check(resizing.resized(raw, {"heads": 3}))
