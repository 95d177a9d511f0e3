"""The decoder and the files, against transformers. These need the `parity` extra."""

import dataclasses
import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxcomp
from jaxcomp.graph import paths
from jaxcomp.llm import selection
from jaxcomp.llm.data.tokenizer import Tokenizer
from jaxcomp.llm.io.reader import Checkpoint
from jaxcomp.llm.models import llama, mlp, spec
from jaxcomp.llm.models.architecture import Architecture, Names
from jaxcomp.llm.models.attention import Attention
from tests import tiny_llm
from tests.tiny_llm import TOKENS
from tests.toys import assert_close

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SIZES = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
LONG = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.5, 2.0, 2.5],
    "long_factor": [2.0, 3.0, 4.0, 5.0],
    "original_max_position_embeddings": 16,
}
SLIDING = {"use_sliding_window": True, "sliding_window": 5}
VARIANTS = {
    "defaults": ("llama", {"num_key_value_heads": None, "head_dim": None, "rope_scaling": None}),
    "biases": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "head_dim": 16, "rms_norm_eps": 0.1},
    ),
    "tied": ("llama", {"tie_word_embeddings": True, "rope_theta": 50, "sliding_window": 3}),
    "linear rope": (
        "llama",
        {"rope_theta": 50.0, "rope_scaling": {"type": "linear", "factor": 4.0}},
    ),
    "llama3 rope": ("llama", {"rope_theta": 500.0, "rope_scaling": LLAMA3}),
    "new rope": ("llama", {"rope_parameters": {**LLAMA3, "rope_theta": 500.0}}),
    "both ropes": (
        "llama",
        {
            "rope_theta": 50.0,
            "rope_parameters": {"rope_type": "default", "rope_theta": 7.0},
            "rope_scaling": {"rope_type": "linear", "factor": 2.0},
        },
    ),
    "yarn": ("qwen2", {"rope_scaling": YARN, "hidden_act": "gelu"}),
    "tuned yarn": (
        "llama",
        {
            "rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5, "truncate": False},
            "hidden_act": "gelu_pytorch_tanh",
        },
    ),
    "dynamic rope": (
        "llama",
        {"rope_scaling": {"type": "dynamic", "factor": 2.0}, "max_position_embeddings": 10},
    ),
    "long rope": ("llama", {"rope_scaling": LONG, "hidden_act": "relu2"}),
    "proportional rope": (
        "llama",
        {"rope_scaling": {"rope_type": "proportional", "partial_rotary_factor": 0.5}},
    ),
    "some windows": (
        "mistral",
        {
            "sliding_window": 5,
            "head_dim": 8,
            "layer_types": ["full_attention", "sliding_attention"],
        },
    ),
    "window": ("mistral", {"sliding_window": 5}),
    "no window": ("mistral", {"sliding_window": None, "head_dim": 4}),
    "idle window": ("qwen2", {"sliding_window": 5, "max_window_layers": 0}),
    "late window": ("qwen2", {**SLIDING, "max_window_layers": 1}),
    "wide heads": ("qwen3", {"attention_bias": True}),
    "layer types": (
        "qwen3",
        {**SLIDING, "head_dim": 8, "layer_types": ["sliding_attention", "full_attention"]},
    ),
}


def their_model(folder):
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(info[key] for key in ("missing_keys", "unexpected_keys", "mismatched_keys"))
    return model


def their_logits(folder, tokens=TOKENS):
    with torch.no_grad():
        return their_model(folder)(torch.tensor(tokens)).logits.numpy()


def our_logits(folder, tokens=TOKENS):
    apply, params = jaxcomp.llm.load(folder, dtype="float32")
    return np.asarray(jax.jit(apply)(params, tokens))


def write_random(folder, family, settings):
    """Saves a model by transformers, under a config.json that holds only these settings."""
    text = json.dumps({"model_type": family, **SIZES, **settings})
    (folder / "config.json").write_text(text)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.from_pretrained(folder)
    )
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    (folder / "config.json").write_text(text)


@pytest.mark.parametrize("name", VARIANTS)
def test_float_logits(tmp_path, name):
    write_random(tmp_path, *VARIANTS[name])
    tokens = np.tile(TOKENS, 11) if name == "window" else TOKENS  # Long enough for runs of queries.
    assert_close(our_logits(tmp_path, tokens), their_logits(tmp_path, tokens))


@pytest.mark.parametrize("family", spec.ARCHITECTURES)
def test_a_config_may_leave_out_every_default(family):
    theirs = transformers.AutoConfig.for_model(family).to_dict()
    ours = spec.parse({"model_type": family})
    assert ours == dataclasses.replace(spec.parse(theirs), context=None)
    assert (
        spec.ARCHITECTURES[family].defaults["max_position_embeddings"]
        == theirs["max_position_embeddings"]
    )


def test_a_new_family_is_only_data(tmp_path, monkeypatch):
    """This is Seed-OSS, with its tensors moved to where no supported family keeps them."""

    def block(config, index):
        bias, output_bias = config.flag("attention_bias"), config.flag("attention_out_bias")
        attention = Attention.read(config, bias=bias, output_bias=output_bias)
        return llama.pre_norm_block(config, attention, mlp.GatedMLP.read(config))

    names = Names(root="lm.", embedding="lm.wte", blocks="lm.h", norm="lm.ln", head="out")
    defaults = {"attention_bias": True, "max_position_embeddings": 64}
    family = Architecture(model_type="seed_oss", defaults=defaults, block=block, names=names)
    monkeypatch.setitem(spec.ARCHITECTURES, "seed_oss", family)

    write_random(tmp_path, "seed_oss", {"head_dim": 8})
    expected, tensors = their_logits(tmp_path), load_file(tmp_path / "model.safetensors")
    for field in "embedding", "blocks", "norm", "head":
        usual, moved = getattr(Names(), field), getattr(names, field)
        tensors = {name.replace(usual, moved): tensor for name, tensor in tensors.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    assert_close(our_logits(tmp_path), expected)
    _, ignored = selection.select(Checkpoint(tmp_path).config, ["1.mlp.up_proj"])
    assert ignored == ["lm.h.1.mlp.gate_proj", "lm.h.1.mlp.up_proj", "out"]


def test_activations():
    x = np.linspace(-7, 7, 29, dtype=np.float32)
    for name, ours in mlp.ACTIVATIONS.items():
        assert_close(ours(x), transformers.activations.ACT2FN[name](torch.tensor(x)).numpy())


def test_odd_tensor_names(tmp_path):
    write_random(tmp_path, *VARIANTS["tied"])
    expected, tensors = their_logits(tmp_path), load_file(tmp_path / "model.safetensors")
    tensors = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
    tensors["lm_head.weight"] = tensors["embed_tokens.weight"].copy()
    tensors["layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(4, np.float32)
    save_file(tensors, tmp_path / "model.safetensors")
    assert_close(our_logits(tmp_path), expected)
    assert "lm_head" not in jaxcomp.llm.load(tmp_path)[1]


@pytest.mark.parametrize(
    ("options", "dtype", "loss"),
    [
        ("--scheme w4a16 --group-size 32", "bfloat16", 0.4),
        ("--scheme w4a16 --group-size channel --method rtn", "float16", 0.5),
        ("--scheme w4a16-asym --ignore re:.*1.mlp", "float32", 0.4),
        ("--scheme w8a16 --method rtn --smooth 0.5", "float32", 0.05),
        ("--scheme w8a8 --fast --ignore 0.*.k_proj", "bfloat16", 0.05),
        ("--scheme fp8 --method rtn", "bfloat16", 0.25),
        ("--scheme fp8-dynamic --method rtn", "float32", 0.25),
    ],
)
def test_transformers_loads_every_scheme(tmp_path, options, dtype, loss):
    model = tiny_llm.write(tmp_path / "model", dtype=dtype)
    assert tiny_llm.quantize(model, tmp_path / "out", *options.split()) == 0
    theirs, ours, exact = (
        their_logits(tmp_path / "out"),
        our_logits(tmp_path / "out"),
        their_logits(model),
    )
    assert 0 < np.std(theirs - exact) < loss * np.std(exact)
    if "a16" in options:
        assert_close(ours, theirs)
    else:  # An input on a rounding tie may go either way. In int8, each token's peak is on one.
        assert np.std(ours - theirs) < np.std(theirs - exact)
        assert "w8a8" in options or np.abs(ours - theirs).max(-1).min() < 1e-4

    loaded = their_model(tmp_path / "out")
    loaded(torch.tensor(TOKENS))  # The first call expands the weights.
    for name, weight in paths.packed(
        jaxcomp.llm.load(tmp_path / "out", dtype="float32")[1]
    ).items():
        expanded = loaded.model.get_parameter(name.replace("/", "."))
        np.testing.assert_array_equal(weight.dequantize(), expanded.detach())


def test_chat_templates(tmp_path):
    model = tiny_llm.write(tmp_path / "model")
    (model / "chat_template.jinja").write_text(
        "{% for m in messages %}\n  {% if m.role == 'system' %}{% continue %}{% endif %}\n"
        "{% generation %}{{ m | tojson }}{% endgeneration %}{{ eos_token }}\n{% endfor %}"
        "{% if add_generation_prompt %}>{% endif %}"
    )
    (model / "tokenizer_config.json").write_text('{"eos_token": "<s>"}')
    messages = [{"role": role, "content": "a <b>"} for role in ("system", "user")]
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(model)
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert Tokenizer(Checkpoint(model)).encode_chat(messages, prompt=True) == expected
