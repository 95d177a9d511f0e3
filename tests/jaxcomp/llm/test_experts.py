"""Mixtures of experts: whose tokens each one sees, rare ones, several devices, and large plans."""

import json
from unittest import mock

import jax
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file, save_file

import jaxcomp
from jaxcomp.graph import paths
from jaxcomp.llm.job import block
from jaxcomp.numerics.routing import routed_matmul
from tests import tiny_llm
from tests.tiny_llm import TOKENS, quantize
from tests.toys import assert_close

GPT_OSS = {
    "model_type": "gpt_oss",
    "architectures": ["GptOssForCausalLM"],
    "layer_types": ["full_attention"] * 2,
    "head_dim": 16,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """No token goes to the last expert of the first block."""
    folder = tiny_llm.write_family(tmp_path_factory.mktemp("experts") / "model", **GPT_OSS)
    for shard in folder.glob("*.safetensors"):
        tensors = load_file(shard)
        tensors.get("model.layers.0.mlp.router.bias", np.zeros(4))[3] = -100
        save_file(tensors, shard)
    return folder


@pytest.fixture(scope="module")
def whole(model):
    assert quantize(model, model.parent / "whole") == 0
    return model.parent / "whole"


def test_an_expert_without_tokens_is_quantized_and_reported(model, whole):
    rows = {row["name"]: row for row in tiny_llm.report(whole)["layers"]}
    openings = len({*tiny_llm.TEXT[: 4 * 64], "<s>"})
    for layer in ("gate", "up", "down"):
        own = [rows[f"model.layers.0.mlp.experts.{layer}_proj[{i}]"] for i in range(4)]
        assert sum(row["tokens"] for row in own) == 2 * (4 * 64 + openings)
        assert own[3]["tokens"] == 0 and "it saw 0 tokens" in own[3]["note"]
    exact, packed = (jaxcomp.llm.load(each)[1]["layers"][0]["mlp"] for each in (model, whole))
    np.testing.assert_array_equal(packed["router"]["weight"], exact["router"]["weight"])
    for name, own in packed["experts"].items():
        weight = exact["experts"][name]["weight"][3]
        assert np.std(own["weight"].dequantize()[3] - weight) < 0.2 * np.std(weight)


def test_each_expert_is_fitted_to_its_own_tokens():
    """Those of each lie near a subspace of their own. A third expert has too few to be trusted."""
    rng = np.random.default_rng(0)
    weight = rng.normal(size=(3, 16, 64)).astype(np.float32)
    mixing = rng.normal(size=(3, 64, 64)) * np.geomspace(1, 0.01, 64)[:, None]
    mixing[2] = np.eye(64)

    def draw(counts):
        chosen = np.repeat(np.arange(3), counts)
        x = np.einsum("ti,tij->tj", rng.normal(size=(len(chosen), 64)), mixing[chosen])
        return x[:, None].astype(np.float32), chosen[:, None]

    def apply(params, x, chosen):
        return routed_matmul(x, params["w"], chosen, np.ones(chosen.shape, np.float32))

    batch, fresh = draw([2000, 2000, 12]), draw([500] * 3)
    errors = {}
    for method in ("gptq", "rtn"):
        _, packed = jaxcomp.quantize(apply, {"w": weight}, [batch], method=method, mask=True)
        wrong = apply({"w": packed["w"].dequantize() - weight}, *fresh)
        errors[method] = np.square(wrong).reshape(3, -1).mean(1)
    assert (errors["gptq"] / errors["rtn"] < [0.5, 0.5, 1.1]).all()


def test_devices_share_out_the_experts(model, whole, tmp_path):
    real, held = block.BlockSolver.__call__, set()

    def watched(*args):
        solved = real(*args)
        stacks = (x for x in jax.tree.leaves(solved.weights) if x.ndim == 3)
        held.update(x.sharding.shard_shape(x.shape)[0] for x in stacks)
        return solved

    with mock.patch.object(block.BlockSolver, "__call__", watched):
        assert quantize(model, tmp_path / "out", "--devices", 2) == 0
    ours, theirs = (
        paths.packed(jaxcomp.llm.load(each)[1]["layers"][0]) for each in (tmp_path / "out", whole)
    )
    assert held == {2}
    assert all(np.mean(ours[name].codes() == theirs[name].codes()) > 0.97 for name in theirs)


def test_a_job_goes_on_to_the_same_bytes(model, whole, tmp_path):
    real = block.BlockSolver.__call__

    def stopping(self, number, *others):
        if number:
            raise KeyboardInterrupt
        return real(self, number, *others)

    with mock.patch.object(block.BlockSolver, "__call__", stopping):
        assert quantize(model, tmp_path / "out") == 130
    assert quantize(model, tmp_path / "out") == 0
    assert tiny_llm.report(tmp_path / "out")["resumed_after"] == 1
    assert tiny_llm.shards(tmp_path / "out") == tiny_llm.shards(whole)


def test_a_loaded_model_trains_with_quantizers_and_is_saved(model, whole, tmp_path):
    apply, params = jaxcomp.llm.load(model)
    trained, params = jaxcomp.fake_quantize(apply, params, TOKENS, exclude=["embed*", "*router*"])
    assert sum("experts" in name for name in params["quant"]) == 6

    @jax.jit
    @jax.value_and_grad
    def loss(params):
        logits = trained(params, TOKENS)[:, :-1]
        return optax.softmax_cross_entropy_with_integer_labels(logits, TOKENS[:, 1:]).mean()

    before, gradients = loss(params)
    mlp = params["model"]["layers"][1]["mlp"]
    mlp |= jax.tree.map(lambda x, g: x - g, mlp, gradients["model"]["layers"][1]["mlp"])
    assert loss(params)[0] < before - 0.01

    for source, values in (model, params["model"]), (whole, jaxcomp.llm.load(whole)[1]):
        out = jaxcomp.llm.save(tmp_path / source.name, jaxcomp.llm.load(source)[0], values)
        assert_close(jaxcomp.llm.load(out)[1], values, 0)


QWEN3_235B = {
    **{"model_type": "qwen3_moe", "hidden_size": 4096, "num_hidden_layers": 94, "head_dim": 128},
    **{"num_attention_heads": 64, "moe_intermediate_size": 1536, "use_qk_norm": True},
}


@pytest.mark.parametrize(
    ("config", "weights"), [(QWEN3_235B, 235e9), ({"model_type": "deepseek_v3"}, 671e9)]
)
def test_plans_count_every_expert_and_share_them_out(tmp_path, config, weights):
    (tmp_path / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    given = {"platform": "gpu", "calibration": "unread.txt"}
    one, eight = (jaxcomp.llm.plan(tmp_path, devices=n, **given) for n in (1, 8))
    assert eight.output_bytes == pytest.approx(weights * (4 + 16 / 128) / 8, 0.04)
    assert eight.fits and "experts" in eight.explain()
    hessians = [
        max(term.bytes for term in each.terms if "Hessian" in term.name) for each in (one, eight)
    ]
    assert hessians[1] < hessians[0] / 4


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "llama4_text"}, "'llama4_text' is not supported. jaxcomp reads deepseek"),
        ({"model_type": "idefics3", "text_config": {"model_type": "phi"}}, "'phi' is not"),
        ({"model_type": "gemma3"}, "must have a text_config"),
        ({"model_type": "llama", "num_local_experts": 4}, "sets num_local_experts"),
        ({"model_type": "llama", "attn_logit_softcapping": 30}, "sets attn_logit_softcapping"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "bidirectional"),
        ({"model_type": "deepseek_v3", "scoring_func": "softmax"}, "sets scoring_func"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "9 of 8 experts"),
        ({"model_type": "olmo2", "rope_scaling": {"type": "yarn", "alpha": 2}}, "setting alpha"),
    ],
)
def test_what_is_not_understood_is_refused_without_weights(tmp_path, config, cause):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=cause):
        jaxcomp.llm.quantize(tmp_path, tmp_path / "out")
