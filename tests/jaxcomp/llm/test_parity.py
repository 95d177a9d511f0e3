"""The decoder and the files, against transformers. These need the `parity` extra."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxcomp
from jaxcomp.graph import paths
from jaxcomp.llm import selection
from jaxcomp.llm.data.tokenizer import Tokenizer
from jaxcomp.llm.io.dense import DenseWriter
from jaxcomp.llm.io.reader import Checkpoint
from jaxcomp.llm.models import llama, mlp
from jaxcomp.llm.models.architecture import Architecture, Names
from jaxcomp.llm.models.attention import Attention
from jaxcomp.llm.models.families import ARCHITECTURES
from tests import families, tiny_llm
from tests.families import CONFIGS, our_logits, text, their_logits, their_model, torch, transformers
from tests.tiny_llm import TOKENS
from tests.toys import assert_close

# What a pass of 24 tokens would not reach, or a cache would give otherwise: it keeps old angles.
LONG = {
    "runs of queries": CONFIGS["mistral"],
    "chunks of linear attention": CONFIGS["qwen3_5"],
    "dynamic rope": text(
        "llama", rope_scaling={"type": "dynamic", "factor": 2.0}, max_position_embeddings=10
    ),
}


@pytest.mark.parametrize("name", LONG)
def test_long_sequences(tmp_path, name):
    folder, tokens = families.write(tmp_path, LONG[name]), np.tile(TOKENS, 11)
    assert_close(our_logits(folder, tokens), their_logits(folder, tokens))


def test_a_new_family_is_only_data(tmp_path, monkeypatch):
    """This is Seed-OSS, with its tensors moved to where no supported family keeps them."""

    def block(config, index):
        bias, output_bias = config.flag("attention_bias"), config.flag("attention_out_bias")
        attention = Attention.read(config, bias=bias, output_bias=output_bias)
        return llama.pre_norm_block(config, attention, mlp.GatedMLP.read(config))

    names = Names(root="lm.", embedding="lm.wte", blocks="lm.h", norm="lm.ln", head="out")
    defaults = {"attention_bias": True, "max_position_embeddings": 64}
    family = Architecture(model_type="seed_oss", defaults=defaults, block=block, names=names)
    monkeypatch.setitem(ARCHITECTURES, "seed_oss", family)

    families.write(tmp_path, text("seed_oss", head_dim=8))
    expected, tensors = their_logits(tmp_path), load_file(tmp_path / "model.safetensors")
    for field in "embedding", "blocks", "norm", "head":
        usual, moved = getattr(Names(), field), getattr(names, field)
        tensors = {name.replace(usual, moved): tensor for name, tensor in tensors.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    assert_close(our_logits(tmp_path), expected)
    spec = Checkpoint(tmp_path).config
    chosen = selection.layers(spec, ["1.mlp.up_proj"], DenseWriter.fused(spec), True)
    assert spec.layers().keys() - chosen == {"lm.h.1.mlp.gate_proj", "lm.h.1.mlp.up_proj"}


def test_activations():
    x = np.linspace(-7, 7, 29, dtype=np.float32)
    for name, ours in mlp.ACTIVATIONS.items():
        assert_close(ours(x), transformers.activations.ACT2FN[name](torch.tensor(x)).numpy())


def test_odd_tensor_names(tmp_path):
    families.write(tmp_path, CONFIGS["tied"])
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
