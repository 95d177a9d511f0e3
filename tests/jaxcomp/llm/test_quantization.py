import json

import jax
import numpy as np
import pytest

import jaxcomp
from jaxcomp.cli import main
from jaxcomp.graph import paths
from jaxcomp.llm import scoring
from jaxcomp.llm.data import batching, calibration
from jaxcomp.llm.data.tokenizer import Tokenizer
from jaxcomp.llm.io import serving
from jaxcomp.llm.io.reader import Checkpoint
from jaxcomp.llm.memory import planner
from jaxcomp.llm.models import generation
from tests import tiny_llm
from tests.tiny_llm import TEXT, TOKENS


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_llm.write(tmp_path_factory.mktemp("llm") / "model")


@pytest.fixture(scope="module")
def small(model):
    assert tiny_llm.quantize(model, model.parent / "small") == 0
    return model.parent / "small"


@pytest.fixture(scope="module")
def windows(model):
    return np.reshape(Tokenizer(Checkpoint(model)).encode(TEXT)[:512], (8, 64))


def log_probabilities(folder, tokens):
    apply, params = jaxcomp.llm.load(folder)
    return np.asarray(jax.nn.log_softmax(jax.jit(apply)(params, tokens)))


def test_the_output_keeps_the_config_and_the_tokenizer(model, small):
    config = json.loads((small / "config.json").read_text())
    assert (
        config.pop("quantization_config")["config_groups"]["group_0"]["weights"]["group_size"] == 64
    )
    assert config == tiny_llm.CONFIG
    for name in ("tokenizer.json", "tokenizer_config.json"):
        assert (small / name).read_bytes() == (model / name).read_bytes()
    assert len({path.stat().st_mode for path in small.iterdir()}) == 1
    report = tiny_llm.report(small)
    assert report["skipped"] == ["lm_head"] and len(report["layers"]) == 14
    assert all(layer["error"] < layer["rtn_error"] for layer in report["layers"])


def test_streaming_gives_what_quantizing_in_memory_does(model, small, windows):
    with pytest.warns(UserWarning, match="embed_tokens"):
        _, expected = jaxcomp.quantize(*jaxcomp.llm.load(model), [(windows[:4],)])
    streamed = paths.packed(jaxcomp.llm.load(small)[1])
    for name, weight in paths.packed(expected).items():
        assert np.mean(streamed[name].codes() == weight.codes()) > 0.98


def test_the_report_and_evaluate_give_the_true_scores(model, small, windows, tmp_path, capsys):
    held_out = windows[4:]
    exact, ours = (log_probabilities(folder, held_out)[:, :-1] for folder in (model, small))
    expected = {
        "kl": (np.exp(exact) * (exact - ours)).sum(-1).mean(),
        "perplexity": np.exp(-np.take_along_axis(ours, held_out[:, 1:, None], -1).mean()),
        "tokens": 4 * 63,
    }
    (tmp_path / "text").write_text(TEXT[256:520])
    capsys.readouterr()
    arguments = [small, "--text", tmp_path / "text", "--reference", model, "--length", 64, "--json"]
    assert main(["evaluate", *map(str, arguments)]) == 0
    for scores in (json.loads(capsys.readouterr().out), tiny_llm.report(small)["quality"]):
        assert {key: scores[key] for key in expected} == pytest.approx(expected, 1e-3)


@pytest.mark.parametrize("ignore", [[], ["--ignore", "0.*.k_proj", "--ignore", "1.mlp.up_proj"]])
def test_stored_smoothing_computes_what_was_calibrated(model, tmp_path, monkeypatch, ignore):
    # Saved progress may ignore only one of the layers that read a norm.
    monkeypatch.setattr(serving, "partners", lambda *_: set())
    options = "--scheme", "w8a16", "--method", "rtn", "--smooth", "0.8"
    assert tiny_llm.quantize(model, tmp_path, *options, *ignore) == 0
    norm = jaxcomp.llm.load(tmp_path)[1]["layers"][0]["input_layernorm"]["weight"]
    assert norm[5] < 4  # The outlier has moved.
    (tmp_path / "text").write_text(TEXT[256:520])
    scores = scoring.evaluate(tmp_path, tmp_path / "text", model, length=64)
    assert scores.kl == pytest.approx(tiny_llm.report(tmp_path)["quality"]["kl"], 1e-2)
    assert scores.kl < 3e-3


def test_padding_never_reaches_a_hessian(model, tmp_path, monkeypatch):
    lines = (json.dumps({"text": TEXT[n : 2 * n]}) for n in (64, 33, 50, 9))
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    original = batching.batches

    def with_other_padding(*args):
        return [b._replace(ids=np.where(b.mask, b.ids, 77)) for b in original(*args)]

    for out, batches in (("a", original), ("b", with_other_padding)):
        monkeypatch.setattr(batching, "batches", batches)
        assert tiny_llm.quantize(model, tmp_path / out, "--calibration", tmp_path / "a.jsonl") == 0
    for shard in (tmp_path / "a").glob("*.safetensors"):
        assert shard.read_bytes() == (tmp_path / "b" / shard.name).read_bytes()
    report = tiny_llm.report(tmp_path / "a")
    assert report["calibration"]["tokens"] == 156 and not report["quality"]["held_out"]


def test_a_model_writes_its_own_text_from_a_seed(model, tmp_path, monkeypatch):
    checkpoint = Checkpoint(model)

    def write(seed):
        return calibration.from_model(checkpoint, 0, 4, 64, 8, seed, lambda _, n: range(n))

    assert write(1) == write(1) != write(2)
    assert len({*map(tuple, write(1).sequences + write(1).check)}) == 8
    words = ["quantize", str(model), "--samples", "4", "--length", "64", "--out"]
    assert main([*words, str(tmp_path / "a")]) == 0
    assert tiny_llm.report(tmp_path / "a")["quality"]["held_out"]
    monkeypatch.setattr(planner, "_MOST_ROWS", 6)  # As a low --memory-limit would.
    assert main([*words, str(tmp_path / "b")]) == 0
    assert tiny_llm.shards(tmp_path / "a") == tiny_llm.shards(tmp_path / "b")


def test_samples_follow_the_model(model):
    checkpoint, prompts = Checkpoint(model), np.tile(TOKENS[:1, :2], (4000, 1))
    settings = prompts, 1, 1.0, jax.random.key(0)
    (drawn,) = generation.continuation(checkpoint.config, checkpoint.params(), *settings)
    expected = np.exp(log_probabilities(model, prompts[:1])[0, -1])
    np.testing.assert_allclose(np.bincount(drawn, minlength=96) / 4000, expected, atol=0.025)


@pytest.mark.parametrize("quantized", [False, True])
def test_the_cache_gives_what_a_whole_pass_does(small, tmp_path, monkeypatch, quantized):
    monkeypatch.setattr(generation, "_LEAST_GROWTH", 4)
    floats = {name: tensor for name, tensor in tiny_llm.weights().items() if "bias" not in name}
    mistral = {"model_type": "mistral", "architectures": None, "sliding_window": 4}
    folder = small if quantized else tiny_llm.write(tmp_path / "model", floats, **mistral)
    checkpoint = Checkpoint(folder)
    settings = TOKENS[:, :5], 8, 0, jax.random.key(0)
    new = np.stack([*generation.continuation(checkpoint.config, checkpoint.params(), *settings)], 1)
    whole = log_probabilities(folder, np.hstack([TOKENS[:, :5], new]))
    np.testing.assert_array_equal(whole.argmax(-1)[:, 4:-1], new)


def test_generate_prints_the_greedy_answer_to_a_chat(small, capsys):
    assert main(["generate", str(small), "--prompt", "hi", "--max-tokens", "1"]) == 0
    tokenizer = Tokenizer(Checkpoint(small))
    best = log_probabilities(small, np.array([tokenizer.encode("<s>user: hi\n")]))[0, -1].argmax()
    assert capsys.readouterr().out == tokenizer.decode([int(best)]) + "\n"


def test_layers_that_vllm_fuses_share_their_fp8_scale(model, tmp_path):
    assert tiny_llm.quantize(model, tmp_path, "--scheme", "fp8", "--fast") == 0
    scales = [
        w.scale.item() for w in paths.packed(jaxcomp.llm.load(tmp_path)[1]["layers"][0]).values()
    ]
    assert len(scales) == 7 and len(set(scales)) <= 4
    assert all(layer["error"] < layer["rtn_error"] for layer in tiny_llm.report(tmp_path)["layers"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"is_causal": False}, "is_causal"),
        ({"max_position_embeddings": 16}, "context is 16"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused(tmp_path, capsys, change, message):
    assert tiny_llm.quantize(tiny_llm.write(tmp_path / "model", **change), tmp_path / "out") == 1
    assert message in capsys.readouterr().err
