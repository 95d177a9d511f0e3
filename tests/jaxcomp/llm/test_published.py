"""Models in the forms that they are published in, against what their makers' code reads."""

import json

import jax
import numpy as np
import pytest

import jaxcomp
from jaxcomp.graph import paths
from tests import families
from tests.families import CONFIGS, our_logits, their_logits, their_model, torch, transformers
from tests.tiny_llm import TOKENS
from tests.toys import assert_close

peft = pytest.importorskip("peft")
files = pytest.importorskip("safetensors.torch")


def weights(folder):
    return jax.device_get(paths.flatten(jaxcomp.llm.load(folder, dtype="float32")[1]))


def rewrite(folder, tensors, **changes):
    files.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "granitemoe", "gemma3 vision"])
def test_both_layouts_hold_the_same_model(tmp_path, name):
    published = families.write(tmp_path / "a", CONFIGS[name])
    in_memory = families.write(tmp_path / "b", CONFIGS[name], save_original_format=False)
    first, second = (files.load_file(x / "model.safetensors") for x in (published, in_memory))
    assert first.keys() != second.keys()
    np.testing.assert_equal(weights(published), weights(in_memory))


def test_block_scaled_fp8(tmp_path):
    folder = families.write(tmp_path / "fp8", CONFIGS["qwen3_moe"])
    tensors = files.load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        rows, columns = tensors[name].shape
        tensors[f"{name}_scale_inv"] = (1 + torch.rand(rows // 8, columns // 16)) / 200
        tensors[name] = (100 * tensors[name]).to(torch.float8_e4m3fn)
    draft = {key.replace("layers.1", "layers.2"): x for key, x in tensors.items() if "1.s" in key}
    tensors |= {key: x.clone() for key, x in draft.items()}
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [8, 16]}
    rewrite(folder, tensors, quantization_config=settings)
    expanded = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=transformers.FineGrainedFP8Config(dequantize=True)
    )
    exact = expanded(torch.tensor(TOKENS)).logits.detach().numpy()
    assert_close(our_logits(folder), exact)
    families.quantize(folder, tmp_path / "out", scheme="w8a16")
    assert np.median(abs(our_logits(tmp_path / "out") - exact)) < 0.05 * np.std(exact)
    copied = files.load_file(tmp_path / "out" / "model-00001-of-00003.safetensors")
    original = expanded.model.layers[1].self_attn.k_proj.weight.detach()
    assert_close(copied["model.layers.2.self_attn.k_proj.weight"], original, 1e-6)


def test_a_multimodal_result_also_loads_as_its_text_model(tmp_path):
    model, out = families.write(tmp_path / "model", CONFIGS["qwen3_5 vision"]), tmp_path / "out"
    jaxcomp.llm.quantize(model, out, scheme="w8a16", method="rtn", ignore=["0.mlp.*"])
    alone, info = transformers.AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not info["missing_keys"]
    assert_close(alone(torch.tensor(TOKENS)).logits.detach(), their_logits(out))


def test_the_balance_of_a_router_is_never_rounded(tmp_path):
    model = families.write(tmp_path, CONFIGS["deepseek_v3"])
    gate = jaxcomp.llm.load(model, dtype="bfloat16")[1]["layers"][1]["mlp"]["gate"]
    assert (gate["weight"].dtype, gate["e_score_correction_bias"].dtype) == ("bfloat16", "float32")


def test_mxfp4(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    packed, plain = (families.write(tmp_path / x, CONFIGS["gpt_oss"], "bfloat16") for x in "ab")
    tensors = files.load_file(packed / "model.safetensors")
    expected = dict(tensors)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 125, blocks.shape[:-1], dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        expected[name] = convert_moe_packed_tensors(blocks, scales).contiguous()
    rewrite(packed, tensors, quantization_config={"quant_method": "mxfp4"})
    rewrite(plain, expected)
    np.testing.assert_equal(weights(packed), weights(plain))
    jaxcomp.llm.save(tmp_path / "saved", *jaxcomp.llm.load(packed))
    assert_close(their_logits(tmp_path / "saved"), their_logits(plain), 0)


def write_adapter(folder, name, **settings):
    """Returns the folder of a random adapter, and the logits that PEFT gives with it."""
    base = families.write(folder / "base", CONFIGS[name])
    model = peft.get_peft_model(their_model(base), peft.LoraConfig(r=2, **settings))
    for parameter in filter(lambda x: x.requires_grad, model.parameters()):
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder / "adapter")
    return folder / "adapter", model.eval()(torch.tensor(TOKENS)).logits.detach().numpy()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"target_modules": ["embed_tokens", "q_proj"], "use_rslora": True}),
        (
            "llama",
            {"use_dora": True, "alpha_pattern": {"v_proj": 3}, "rank_pattern": {"q_proj": 3}},
        ),
        ("tied", {"target_modules": "all-linear", "modules_to_save": ["lm_head", "norm"]}),
        ("qwen3_moe", {"target_modules": "all-linear"}),
        ("mixtral", {"target_modules": "all-linear"}),
        ("gpt_oss", {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}),
        ("mistral3", {"target_modules": "all-linear"}),
        ("gemma3 vision", {"target_modules": ["q_proj"]}),
    ],
)
def test_an_adapter_is_merged(tmp_path, name, settings):
    adapter, expected = write_adapter(tmp_path, name, **settings)
    merged = jaxcomp.llm.save(tmp_path / "merged", *jaxcomp.llm.load(adapter))
    assert_close(their_logits(merged), expected)
    theirs = peft.PeftModel.from_pretrained(their_model(tmp_path / "base"), adapter)
    assert_close(*(x.state_dict() for x in (their_model(merged), theirs.merge_and_unload())))


def test_an_adapter_is_quantized_or_refused_by_name(tmp_path):
    adapter, exact = write_adapter(tmp_path, "llama")
    for folder in ("base", "adapter"):
        (tmp_path / folder / "preprocessor_config.json").write_text(json.dumps({"of": folder}))
    families.quantize(adapter, tmp_path / "out", scheme="w8a16")
    assert "adapter" in (tmp_path / "out" / "preprocessor_config.json").read_text()
    assert np.std(their_logits(tmp_path / "out") - exact) < 0.05 * np.std(exact)
    assert not [*(tmp_path / "out").glob("adapter*")]
    settings = json.loads((path := adapter / "adapter_config.json").read_text())
    path.write_text(json.dumps(settings | {"init_lora_weights": "pissa"}))
    with pytest.raises(ValueError, match="sets init_lora_weights"):
        jaxcomp.llm.load(adapter)


def test_transformers_reads_smoothing_in_offset_norms(tmp_path):
    model, out = families.write(tmp_path / "model", CONFIGS["gemma3"], "bfloat16"), tmp_path / "out"
    families.quantize(model, out, scheme="w8a8", method="rtn")
    exact, key = their_logits(model), "layers/0/input_layernorm/weight"
    assert np.std(their_logits(out) - exact) < 0.05 * np.std(exact)
    assert np.mean(weights(model)[key] != weights(out)[key]) > 0.9


@pytest.mark.parametrize("scheme", ["w4a16", "fp8-dynamic", "fp8"])
def test_transformers_reads_the_experts(tmp_path, scheme):
    model, out = families.write(tmp_path / "model", CONFIGS["mixtral"]), tmp_path / "out"
    families.quantize(model, out, scheme=scheme, method="rtn")
    ours = jaxcomp.llm.load(out)[1]["layers"][1]["block_sparse_moe"]["experts"]["w2"]["weight"]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(out).model.layers[1]
    assert_close(ours.dequantize(), theirs.mlp.experts.down_proj.detach())


@pytest.mark.parametrize("ignore", ["layers.0.*", "re:.*experts"])
def test_experts_may_stay_float(tmp_path, ignore):
    model, out = families.write(tmp_path / "model", CONFIGS["granitemoe"]), tmp_path / "out"
    jaxcomp.llm.quantize(model, out, scheme="w8a16", method="rtn", ignore=[ignore])
    exact, theirs = their_logits(model), their_logits(out)
    assert_close(our_logits(out), theirs)
    assert np.median(abs(theirs - exact)) < 0.05 * np.std(exact)
