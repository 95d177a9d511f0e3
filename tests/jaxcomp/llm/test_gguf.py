"""GGUF files, as llama.cpp runs them and as jaxcomp reads them back."""

import json
import shutil
from pathlib import Path
from unittest import mock

import gguf
import jax
import numpy as np
import pytest

import jaxcomp
from jaxcomp.llm.io import destination
from jaxcomp.llm.io.gguf import blocks, checkpoint, tensor_types
from jaxcomp.llm.io.gguf.families import FAMILIES
from jaxcomp.llm.io.gguf.layout import Layout
from jaxcomp.llm.io.gguf.writer import GgufWriter
from jaxcomp.llm.io.reader import Checkpoint
from jaxcomp.llm.job import pipeline
from jaxcomp.llm.models import spec
from jaxcomp.llm.models.families import ARCHITECTURES
from jaxcomp.numerics import schemes
from jaxcomp.numerics.catalog import SCHEMES
from jaxcomp.numerics.quantized_array import QuantizedArray
from tests import llama_cpp, tiny_llm

# With the start token it has 24. llama-results needs a multiple of 4.
PROMPT = "The quick fox, 42 times"
# The changes that make a tiny config one that llama.cpp can run.
GEMMA = {"query_pre_attn_scalar": 8}
LINEAR = {"linear_key_head_dim": 8}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
RUNNABLE = {
    "qwen2": {"hidden_act": "silu", "use_sliding_window": False},
    "qwen3": {"attention_bias": False, "use_sliding_window": False, "layer_types": None},
    "gemma2": GEMMA,
    "gemma3": GEMMA,
    "gemma3 vision": GEMMA | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "phi3": {"sliding_window": None},
    "olmo2": {"attention_bias": False},
    "smollm3": {"num_hidden_layers": 4, "no_rope_layer_interval": 4, "use_sliding_window": False},
    "qwen3_moe": {"mlp_only_layers": [], "norm_topk_prob": True},
    "gpt_oss": {"rope_parameters": YARN | {"rope_theta": 150000.0}},
    "deepseek_v3": {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}},
    "qwen3_5": LINEAR,
    "qwen3_5_moe": LINEAR,
    "qwen3_5 vision": LINEAR | {"linear_num_key_heads": 4},
    "tuned yarn": {"hidden_act": "silu"},
    **{
        name: {}
        for name in (
            *("llama", "llama biases", "mistral", "gemma4", "gemma4 experts", "phi4", "olmo3"),
            *("granite", "ministral", "ministral3", "mixtral", "granitemoe", "gemma4_unified"),
            *("mistral3", "smolvlm", "qwen3_vl", "qwen3_vl_moe", "deepseek_v3 plain", "tied"),
            *("linear rope", "llama3 rope", "proportional rope"),
        )
    },
}


@pytest.fixture(scope="module")
def families():
    return pytest.importorskip("tests.families", reason="needs PyTorch")


def changed(config, changes):
    if "text_config" in config:
        return config | {"text_config": config["text_config"] | changes}
    return config | changes


def engine(path):
    """Returns the prompt's tokens and llama.cpp's logits, with a float32 cache."""
    results = path.parent.parent / "results.gguf"
    exact = "-fa", "off", "-ctk", "f32", "-ctv", "f32"
    quick = "-c", 256, "-t", 1, "-fit", "off"
    llama_cpp.run("llama-results", "-m", path, "-p", PROMPT, "-o", results, *exact, *quick)
    tokens, logits = (np.array(tensor.data) for tensor in gguf.GGUFReader(results).tensors)
    return tokens[None], logits.reshape(1, len(tokens), -1)


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def fields(path):
    return {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}


def test_each_family_has_an_entry_and_a_test(families):
    tested = {spec.text_config(families.CONFIGS[name])["model_type"] for name in RUNNABLE}
    assert tested == FAMILIES.keys() == ARCHITECTURES.keys()


@pytest.mark.parametrize("name", RUNNABLE)
def test_llama_cpp_gives_the_logits_of_transformers(families, tmp_path, name):
    model = families.write(tmp_path / "model", changed(families.CONFIGS[name], RUNNABLE[name]))
    llama_cpp.write_tokenizer(model, 96)
    apply, params = jaxcomp.llm.load(model)
    path = jaxcomp.llm.save(tmp_path / "out", apply, params, format="gguf") / "model.gguf"
    source = Checkpoint(model)
    tensors = GgufWriter.nbytes(source.config, {}, source.dtype)
    assert 0 <= tensors + GgufWriter.overhead(source) - path.stat().st_size < 3000
    back, params = jax.device_get((jaxcomp.llm.load(path)[1], params))
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, 0, 3e-7), back, params)

    tokens, logits = engine(path)
    (context,) = (x for key, x in fields(path).items() if key.endswith(".context_length"))
    # llama.cpp's GELU is a table of float16.
    limit = 3e-3 if "gemma" in name else 1e-4
    assert error(logits[:, :context], families.their_logits(model, tokens)[:, :context]) < limit


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("qwen2", {}, "has the activation silu, and not gelu"),
        ("qwen3", {}, "has no bias in model.layers.0"),
        ("qwen2", {"hidden_act": "silu", "head_dim": 16}, "takes head_dim"),
        ("qwen2", {"hidden_act": "silu", "rope_scaling": YARN | {"beta_fast": 2}}, "yarn RoPE"),
        ("gemma2", {}, "takes query_pre_attn_scalar to be 8"),
        ("gemma2", GEMMA | {"attn_logit_softcapping": None}, "needs attn_logit_softcapping"),
        ("gemma2", GEMMA | {"tie_word_embeddings": False}, "needs a head that is tied"),
        ("gemma3", GEMMA | {"rope_scaling": YARN | {"attention_factor": 2}}, "attention_factor"),
        ("gemma3", GEMMA | {"layer_types": ["full_attention", "sliding_attention"]}, "interval"),
        ("gemma4", {"layer_types": ["full_attention", "sliding_attention"] * 2}, "shares"),
        ("olmo3", {"rope_theta": 100}, "one rope_theta"),
        ("smollm3", {}, "every fourth block"),
        ("qwen3_moe", {}, "experts in every block"),
        ("qwen3_moe", {"mlp_only_layers": []}, "norm_topk_prob"),
        ("gpt_oss", {"swiglu_limit": 3}, "swiglu_limit"),
        ("deepseek_v3", {}, "yarn RoPE"),
        ("deepseek_v3 plain", {"rms_norm_eps": 0.1}, "rms_norm_eps"),
        ("qwen3_5", {}, "linear_value_head_dim"),
        ("llama", {"architectures": ["LlamaModel"]}, "needs a head"),
    ],
)
def test_what_llama_cpp_would_compute_differently_is_refused(families, name, changes, cause):
    config = changed(families.CONFIGS[name], changes)
    with pytest.raises(ValueError, match=f"cannot be written as GGUF.*llama.cpp's .*{cause}"):
        Layout(config, not spec.parse(config).tied)


@pytest.mark.parametrize(
    ("name", "caution"),
    [("mistral", "window's 5 tokens"), ("gpt_oss", "YaRN's ramp"), ("smolvlm", "only the text")],
)
def test_a_file_that_does_less_says_so(families, name, caution):
    (found,) = Layout(families.CONFIGS[name], has_head=True).cautions
    assert caution in found


@pytest.mark.parametrize("model_type", FAMILIES)
def test_the_default_config_of_each_family_is_accepted(model_type):
    more = {"norm_topk_prob": True} if "moe" in model_type else {}
    config = {"model_type": model_type, **more}
    layout = Layout(config, not spec.parse(config).tied)
    assert layout.architecture in gguf.MODEL_ARCH_NAMES.values()


def write(folder, **config):
    model = tiny_llm.write_family(folder, **config)
    llama_cpp.write_tokenizer(model, 96)
    return model


def test_a_refusal_comes_before_the_weights_are_read(tmp_path):
    model = write(tmp_path / "model", hidden_act="relu")
    for shard in model.glob("*.safetensors"):
        shard.unlink()
    with pytest.raises(ValueError, match="has the activation silu, and not relu"):
        jaxcomp.llm.quantize(model, tmp_path / "out", scheme="q4_0")
    assert [*tmp_path.iterdir()] == [model]


def test_layers_that_llama_cpp_rearranges_keep_whole_blocks(families):
    deepseek, qwen = (spec.parse(families.CONFIGS[name]) for name in ("deepseek_v3", "qwen3_5"))
    for model, name, width, cause in (
        (deepseek, "model.layers.0.self_attn.kv_b_proj", 0, "must stay float"),
        (qwen, "model.layers.0.linear_attn.out_proj", 8, "its runs of 8"),
    ):
        assert GgufWriter.widths(model)[name] == width
        with pytest.raises(ValueError, match=cause):
            GgufWriter.check(model, {name: SCHEMES["q4_0"]})
    with pytest.raises(ValueError, match="has no type w8a8"):
        GgufWriter.check(qwen, {"lm_head": SCHEMES["w8a8"]})


def assert_runs_as_packed(out, apply, params):
    """Its tensors expand to the packed weights, and llama.cpp adds only its 8-bit inputs."""
    path = jaxcomp.llm.save(out, apply, params) / "model.gguf"
    dense = jax.jit(
        lambda tree: jax.tree.map(
            lambda x: x.dequantize() if isinstance(x, QuantizedArray) else x,
            tree,
            is_leaf=lambda x: isinstance(x, QuantizedArray),
        )
    )(params)
    plain, back = jaxcomp.llm.load(path)
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, 0, 3e-7), back, dense)
    tokens, logits = engine(path)
    assert error(logits, jax.jit(plain)(dense, tokens)) < 0.05
    return {tensor.tensor_type.name.lower() for tensor in gguf.GGUFReader(path).tensors}


def test_llama_cpp_runs_every_type(tmp_path):
    model = write(tmp_path / "model", hidden_size=256, intermediate_size=256)
    names = [name for name in schemes.TABLE if schemes.output_of(name) == "gguf"]
    layers = (name.removeprefix("model.") for name in Checkpoint(model).config.layers())
    rules = {f"{x.replace('.', '/')}/weight": name for x, name in zip(layers, names, strict=False)}
    pair = jaxcomp.llm.load(model)
    packed = jaxcomp.quantize(*pair, [(tiny_llm.TOKENS,)], scheme="q4_0", method="rtn", rules=rules)
    assert len(names) == 12
    assert assert_runs_as_packed(tmp_path / "out", *packed) == {"f32", *names}


def test_packed_experts_and_reordered_heads(tmp_path):
    model = write(
        tmp_path / "model",
        model_type="qwen3_5_moe_text",
        **{"head_dim": 16, "full_attention_interval": 2, "num_key_value_heads": 4},
        **{"linear_key_head_dim": 32, "linear_value_head_dim": 32},
        **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
        **{"num_experts": 2, "num_experts_per_tok": 2},
        **{"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64},
    )
    floats = ["*/gate/weight", "*_gate/weight", "*/in_proj_[ab]/weight", "*conv1d*", "embed*"]
    pair = jaxcomp.llm.load(model)
    packed = jaxcomp.quantize(
        *pair, [(tiny_llm.TOKENS,)], scheme="q4_0", method="rtn", exclude=floats
    )
    assert assert_runs_as_packed(tmp_path / "out", *packed) == {"f32", "q4_0"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    model = write(tmp_path_factory.mktemp("gguf") / "model")
    (model / "LICENSE").write_text("Free.")
    return model


def quantize(model, out):
    return tiny_llm.quantize(model, out, "--scheme", "q4_0")


@pytest.fixture(scope="module")
def whole(model):
    assert quantize(model, model.parent / "whole") == 0
    return model.parent / "whole"


def test_a_job_leaves_one_file_that_llama_cpp_runs(model, whole):
    path, report = whole / "model.gguf", tiny_llm.report(whole)
    assert {x.name for x in whole.iterdir()} == {"model.gguf", "jaxcomp-report.json", "LICENSE"}
    assert report["bytes"] == path.stat().st_size
    assert fields(path)["general.file_type"] == gguf.LlamaFileType.MOSTLY_Q4_0
    types = {x.name: x.tensor_type.name for x in gguf.GGUFReader(path).tensors}
    assert (types["token_embd.weight"], types["blk.1.attn_q.weight"]) == ("Q8_0", "Q4_0")
    tokens, logits = engine(path)
    assert tokens[0, 1:].tolist() == jaxcomp.llm.tokenize(path, PROMPT).tolist()
    apply, params = jaxcomp.llm.load(whole)
    assert error(logits, jax.jit(apply)(params, tokens)) < 0.02


def test_evaluate_and_generate_take_the_folder_or_the_file(model, whole, tmp_path):
    lone = shutil.copy(whole / "model.gguf", tmp_path / "renamed.gguf")
    found = jaxcomp.llm.evaluate([whole, lone], model / "text.txt", reference=model, length=64)
    first, second = found.scores
    assert 0 < first.kl == second.kl < 0.5
    assert (second.model, second.bytes) == (str(lone), lone.stat().st_size)
    answers = [jaxcomp.llm.generate(each, "Hello", max_tokens=4) for each in (whole, lone)]
    assert answers[0] == answers[1]


@pytest.mark.parametrize(
    ("owner", "name", "call"),
    [(GgufWriter, "write_block", 2), (blocks, "encode", 5), (destination, "_move", 2)],
)
def test_a_killed_job_resumes_to_the_same_file(model, whole, tmp_path, owner, name, call):
    (out := tmp_path / "out").mkdir()
    real, calls = getattr(owner, name), iter(range(1, 99))

    def stopping(*args):
        if next(calls) == call:
            raise KeyboardInterrupt
        return real(*args)

    with mock.patch.object(owner, name, stopping):
        assert quantize(model, out) == 130
    assert not (out / "model.gguf").exists()
    assert quantize(model, out) == 0
    assert tiny_llm.report(out)["resumed_after"] == (1 if name == "write_block" else 2)
    assert (out / "model.gguf").read_bytes() == (whole / "model.gguf").read_bytes()
    assert sorted(x.name for x in tmp_path.rglob("*")) == sorted(
        ["out", *(x.name for x in whole.iterdir())]
    )


def test_a_whole_result_is_not_computed_again(model, whole):
    before = {path: path.stat().st_mtime_ns for path in whole.iterdir()}
    with mock.patch.object(pipeline.Pipeline, "start", side_effect=AssertionError):
        assert quantize(model, whole) == 0
    assert {path: path.stat().st_mtime_ns for path in whole.iterdir()} == before


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_floats_stay_as_they_are_held_and_llama_quantize_takes_them(model, tmp_path, dtype):
    apply, params = jaxcomp.llm.load(model, dtype=dtype)
    path = jaxcomp.llm.save(tmp_path / "out", apply, params, format="gguf") / "model.gguf"
    stored = {"bfloat16": "BF16", "float16": "F16"}[dtype]
    assert {x.tensor_type.name for x in gguf.GGUFReader(path).tensors} == {"F32", stored}
    jax.tree.map(np.testing.assert_array_equal, jaxcomp.llm.load(path)[1], params)
    llama_cpp.run("llama-quantize", path, copy := tmp_path / "copy.gguf", "Q8_0", 1)
    near = jax.device_get((jaxcomp.llm.load(copy)[1], params))
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y.astype(x.dtype), 0, 4e-3), *near)


def test_plain_integers_are_gguf_only_on_request(model, tmp_path):
    """In float16 and in groups of 32, their arrays are those of Q4_0."""
    pair, batches = jaxcomp.llm.load(model, dtype="float16"), [(tiny_llm.TOKENS,)]
    packed = jaxcomp.quantize(*pair, batches, method="rtn", group_size=32, exclude="embed*")
    assert (jaxcomp.llm.save(tmp_path / "out", *packed) / "config.json").exists()
    out = jaxcomp.llm.save(tmp_path / "out", *packed, format="gguf")
    assert fields(out / "model.gguf")["general.file_type"] == gguf.LlamaFileType.MOSTLY_Q4_0
    assert not (out / "config.json").exists()
    with pytest.raises(ValueError, match="not 'ggml'"):
        jaxcomp.llm.save(out, *packed, format="ggml")


@pytest.mark.parametrize(
    ("counts", "label"),
    [
        ({"Q4_K": 9}, "MOSTLY_Q4_K_S"),
        ({"Q4_K": 8, "Q6_K": 1}, "MOSTLY_Q4_K_M"),
        ({"Q2_K": 1, "Q5_K": 1, "Q6_K": 3}, "MOSTLY_Q5_K_S"),
        ({"F32": 1}, "ALL_F32"),
    ],
)
def test_the_label_is_the_nearest(counts, label):
    layers = [(gguf.GGMLQuantizationType[name], (count, 256)) for name, count in counts.items()]
    assert tensor_types.file_type(layers).name == label


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: x.replace(b"jaxcomp.config", b"another.config"), "jaxcomp did not write"),
        (lambda x: x.replace(b"p.version\4\0\0\0\1", b"p.version\4\0\0\0\2"), "Upgrade jaxcomp"),
        (lambda x: x.replace(b"blk.1.attn_q.", b"blk.2.attn_q."), "has no blk.1.attn_q.weight"),
        (lambda x: x[:-100], "truncated or damaged"),
        (lambda x: x[:100], "truncated or damaged"),
        (lambda x: b"text", "is not a GGUF file"),
    ],
)
def test_other_files_are_refused(whole, tmp_path, change, cause):
    (path := tmp_path / "other.gguf").write_bytes(change((whole / "model.gguf").read_bytes()))
    with pytest.raises(ValueError, match=cause):
        jaxcomp.llm.load(path)


def test_a_damaged_result_is_refused(whole, tmp_path):
    path = shutil.copytree(whole, tmp_path / "out") / "model.gguf"
    path.write_bytes(path.read_bytes()[:-4] + b"oops")
    with pytest.raises(ValueError, match="does not match its checksum"):
        jaxcomp.llm.load(path.parent)


def test_a_gguf_is_not_quantized_again(whole, tmp_path):
    for each in (whole, whole / "model.gguf"):
        with pytest.raises(ValueError, match="is a GGUF"):
            jaxcomp.llm.quantize(each, tmp_path / "out")


def test_a_file_of_version_1_still_opens(model):
    sample = Path(__file__).parent / "gguf_1"
    (score,) = jaxcomp.llm.evaluate(sample, model / "text.txt", reference=model, length=64).scores
    assert 0 < score.kl < 0.5


def test_the_stored_config_has_a_version(model, whole):
    found = fields(whole / "model.gguf")
    assert found[checkpoint.VERSION_KEY] == 1
    assert json.loads(found[checkpoint.CONFIG_KEY]) == tiny_llm.CONFIG
