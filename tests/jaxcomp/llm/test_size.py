"""Rules, target sizes, the embedding and the cache's scales, in whole jobs."""

import dataclasses
import json
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcomp
from jaxcomp.llm.io.reader import Checkpoint
from jaxcomp.llm.job import block, survey
from jaxcomp.llm.memory import limits
from jaxcomp.llm.options import JobOptions
from jaxcomp.llm.progress import silently
from jaxcomp.llm.settings import Job
from jaxcomp.numerics import catalog
from jaxcomp.numerics.catalog import SCHEMES
from jaxcomp.ptq import gptq
from tests import llama_cpp, tiny_llm

ROWS = np.random.default_rng(0).integers(0, 96, (36, 64))
TEXT = {"calibration": ROWS, "samples": 32, "length": 64}
SIZE = 54_000
DOWN = "model.layers.1.mlp.down_proj"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its first block's MLP hardly counts, and its predictions are not all certain."""
    tensors = tiny_llm.weights()
    tensors["model.layers.0.mlp.down_proj.weight"] /= 100
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"][::-1] / 2
    folder = tmp_path_factory.mktemp("size") / "model"
    tiny_llm.write(folder, tensors, tie_word_embeddings=False)
    llama_cpp.write_tokenizer(folder, 96)
    return folder


def job(model, **options):
    return Job.from_options(Checkpoint(model), JobOptions(**options), limits.describe())


def labels(model, **options):
    return {name: catalog.label(x) for name, x in job(model, **options).formats.items()}


def assert_scored_as_read(report, model):
    (read,) = jaxcomp.llm.evaluate(report, ROWS[32:], reference=model, length=64).scores
    assert report.quality.kl == pytest.approx(read.kl, 0.01)


@pytest.fixture(scope="module")
def sized(model):
    return jaxcomp.llm.quantize(model, model.parent / "sized", format="gguf", size=SIZE, **TEXT)


def test_the_file_fills_its_size_with_what_counts(model, sized):
    assert 0.98 * SIZE <= (sized.out / "model.gguf").stat().st_size <= SIZE
    planned = jaxcomp.llm.plan(model, format="gguf", size=SIZE).output_bytes
    assert 0.98 * SIZE <= planned <= SIZE
    bits = {layer.name: catalog.parse(layer.scheme).grid.bits for layer in sized.layers}
    assert {bits[f"model.layers.0.mlp.{name}_proj"] for name in ("gate", "up", "down")} == {4}
    assert bits["model.embed_tokens"] == 8 and "lm_head" in bits
    assert re.search(r"model\.gguf: 16 layers in mixed schemes", str(sized))
    assert_scored_as_read(sized, model)


def test_it_goes_on_without_measuring_again(model, sized, tmp_path):
    real, options = block.BlockSolver.__call__, {"format": "gguf", "size": SIZE, **TEXT}

    def stopping(self, number, *args):
        if number == 1:
            raise KeyboardInterrupt
        return real(self, number, *args)

    with (
        mock.patch.object(block.BlockSolver, "__call__", stopping),
        pytest.raises(KeyboardInterrupt),
    ):
        jaxcomp.llm.quantize(model, tmp_path / "out", **options)
    with pytest.raises(ValueError, match=f"was {SIZE} and is now {SIZE + 1}"):
        jaxcomp.llm.quantize(model, tmp_path / "out", **options | {"size": SIZE + 1})
    with mock.patch.object(survey, "run", side_effect=AssertionError):
        for _ in range(2):  # The second finds it whole.
            report = jaxcomp.llm.quantize(model, tmp_path / "out", **options)
            assert report.as_dict()["resumed_after"] == 1
    assert (tmp_path / "out/model.gguf").read_bytes() == (sized.out / "model.gguf").read_bytes()
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_each_layers_effect_is_the_kl_of_rounding_it_alone(model, tmp_path):
    work = job(model, format="gguf", size=SIZE, **TEXT)
    work = dataclasses.replace(work, recipe=dataclasses.replace(work.recipe, method="rtn"))
    effects = survey.run(work, Checkpoint(model), ROWS[:32].tolist(), tmp_path, silently).effects
    (apply, params), format_ = jaxcomp.llm.load(model), SCHEMES["q5_0"]
    logs = jax.jit(lambda params: jax.nn.log_softmax(apply(params, ROWS[:32])))
    rounded = jax.jit(
        lambda w: gptq.nearest_values(format_, w, format_.fit(w, w.dtype, jnp.ones(64)))
    )
    exact, ratios = logs(params), []
    for name, effect in effects.items():
        changed = jax.tree.map(lambda x: x, params)
        layer = changed
        for piece in name.removeprefix("model.").split("."):
            layer = layer[int(piece) if piece.isdecimal() else piece]
        layer["weight"] = rounded(layer["weight"])
        ratios.append(effect[format_] / (np.exp(exact) * (exact - logs(changed))).sum(-1).mean())
    assert len(ratios) == 16 and 0.6 < np.median(ratios) < 1.4
    assert min(ratios) > 0.2 and max(ratios) < 5


def test_rules_tables_and_cache_scales_in_compressed_tensors(model, tmp_path, caplog):
    options = {"rules": ["layers.1.*q_proj=w8a16:channel"], "embedding": True, "kv_cache": "fp8"}
    report = jaxcomp.llm.quantize(model, tmp_path / "out", method="rtn", **options, **TEXT)
    assert "also apply to k_proj, v_proj" in caplog.text
    found = {layer.name: layer.scheme for layer in report.layers}
    assert found["model.layers.1.self_attn.v_proj"] == found["lm_head"] == "w8a16:channel"
    assert found[DOWN] == found["model.embed_tokens"] == "w4a16:64"
    config = json.loads((report.out / "config.json").read_text())["quantization_config"]
    assert config["kv_cache_scheme"]["type"] == "float"
    assert_scored_as_read(report, model)

    tensors = {name: x.read() for name, x in Checkpoint(model).tensors.items()}
    x = tensors["model.embed_tokens.weight"][ROWS[:32]]
    x *= tensors["model.layers.0.input_layernorm.weight"] / np.sqrt((x * x).mean(-1, keepdims=True))
    peak = abs(x @ tensors["model.layers.0.self_attn.v_proj.weight"].T).max()
    scale = Checkpoint(report).tensors["model.layers.0.self_attn.v_scale"].read()
    assert 448 * scale == pytest.approx(2 * peak, 1e-3)


@pytest.mark.parametrize("bits", [3.5, 5, 7.25])
def test_mean_bits_keep_fused_layers_alike(model, bits):
    work = job(model, bits=bits, rules={DOWN: "w8a16"})
    sizes = [work.kind.layer_bytes(x, (64, 64), work.dtype) for x in work.formats.values()]
    assert 0.98 * bits <= 8 * np.mean(sizes) / 64**2 <= bits
    assert work.formats[DOWN].name == "w8a16"
    for group in work.kind.fused(work.config):
        assert len({work.formats[name] for name in group}) == 1


def test_a_size_out_of_reach_is_refused_with_the_range(model):
    with pytest.raises(ValueError, match=r"is 0\.001 MB") as error:
        job(model, format="gguf", size="1KB")
    least, most = re.findall(r"from (\S+) MB to (\S+) MB", str(error.value))[0]
    assert set(labels(model, format="gguf", size=f"{most}MB").values()) >= {"q8_0"}
    assert set(labels(model, format="gguf", size=f"{least}MB").values()) >= {"iq4_nl"}
    with pytest.raises(ValueError, match=f"to {most} MB"):
        job(model, format="gguf", size="1GB")


def test_a_size_is_judged_by_the_weights_if_the_config_cannot_tell(tmp_path):
    tensors = {name: x.astype(jnp.bfloat16) for name, x in tiny_llm.weights().items()}
    tiny_llm.write(model := tmp_path / "model", tensors, dtype=None, torch_dtype=None)
    with pytest.raises(ValueError, match=r"is 0\.001 MB") as error:
        job(model, size=1000).for_weights(Checkpoint(model))
    least = re.findall(r"from (\S+) MB", str(error.value))[0]
    assert job(model, size=f"{least}MB").for_weights(Checkpoint(model)).dtype == jnp.bfloat16


def test_room_that_is_better_left_unused_is_told(model, caplog):
    work = job(model, bits=3, rules={"self_attn": "w2a16:64", "layers.0.*": "w2a16:64"})
    effects = {
        name: {x: float(x.grid.bits > 2) for x in menu}
        for group, menu in work.budget.menus.items()
        for name in group
    }
    assert {x.grid.bits for x in work.budget.choose(effects).values()} == {2}
    assert re.search(r"takes only \d\d% of `bits`", caplog.text)


@pytest.mark.parametrize(
    ("options", "label"),
    [({"rules": "experts=w8a16"}, "w8a16:64"), ({"scheme": "fp8-block"}, "fp8-dynamic")],
)
def test_experts_of_two_widths_get_one_format(tmp_path, options, label):
    config = tiny_llm.CONFIG | {"model_type": "mixtral", "num_local_experts": 4}
    config |= {"num_experts_per_tok": 2, "hidden_size": 128, "intermediate_size": 192}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert {x for name, x in labels(tmp_path, **options).items() if "experts" in name} == {label}


def test_a_rules_groups_are_checked_for_vllm(model, caplog):
    job(model, rules="down_proj=w8a16:16")
    assert "Marlin" in caplog.text


def test_out_is_no_gguf_file(model, tmp_path):
    with pytest.raises(ValueError, match=r"which writes small/model\.gguf"):
        jaxcomp.llm.quantize(model, tmp_path / "small.gguf", size=SIZE)


def test_the_tables_of_a_gguf(model):
    assert labels(model, scheme="Q4_0")["lm_head"] == "q8_0"
    assert labels(model, scheme="q4_0", rules="lm_head=q5_1")["lm_head"] == "q5_1"
    assert "lm_head" not in labels(model, format="gguf", ignore="lm_head")
    assert len(labels(model, scheme="q4_0", embedding=False)) == 14
    assert len(labels(model, rules="*=w8a16")) == 14
    assert "lm_head" in labels(model, rules="lm_head=w8a16")
    assert "so it is iq4_nl" in job(model, scheme="q4_k").notes[DOWN]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": "1GB", "bits": 4}, "does not go with `bits`"),
        ({"bits": 4, "scheme": "w4a16"}, "does not go with `scheme`"),
        ({"size": "big"}, "`size` is a size such as"),
        ({"bits": 1.5}, r"`bits` is 1\.5, but .* from 2\.\d+ to 8\.\d+"),
        ({"scheme": "Q4_K_M"}, "mixture of llama-quantize's. Choose q4_k"),
        ({"scheme": "w4a16:32"}, "Pass the group size as `group_size`"),
        ({"rules": "mlp=bf16"}, "name them in `ignore`"),
        ({"rules": "mlp=w8a16,o_proj=w8a16"}, "holds several rules"),
        ({"format": "onnx"}, "Unknown format"),
        ({"format": "gguf", "scheme": "nvfp4"}, "nvfp4 needs format='compressed-tensors'"),
        ({"rules": "mlp=q4_0"}, "q4_0 needs format='gguf'"),
        ({"format": "gguf", "rules": "mlp=q4_k"}, "do not divide 64 inputs. iq4_nl would fit"),
        ({"format": "gguf", "kv_cache": "fp8"}, "no place for"),
        ({"rules": ["q_proj=w8a16", "k_proj=w6a16"]}, "fuses .* need one format"),
        ({"rules": "mlp=w8a16", "ignore": "mlp"}, "would change nothing"),
    ],
)
def test_refusals(model, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        jaxcomp.llm.quantize(model, tmp_path / "out", **options)
    assert not [*tmp_path.iterdir()]
