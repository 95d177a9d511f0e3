import json
import os
import shutil
import socket
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest

import jaxcomp
from jaxcomp.cli import main
from jaxcomp.graph import paths
from jaxcomp.llm.compression import Compression
from jaxcomp.llm.io.reader import Checkpoint
from jaxcomp.llm.options import CompressOptions
from jaxcomp.llm.settings import Machine
from jaxcomp.llm.training import loop, optimizers
from jaxcomp.llm.training.devices import Devices
from jaxcomp.llm.training.distiller import Distiller, Fixed
from jaxcomp.llm.training.stacked import Stacked
from jaxcomp.llm.training.workspace import Workspace
from tests import llama_cpp, tiny_llm
from tests.toys import assert_close

ROWS = np.random.default_rng(1).integers(0, 96, (200, 32))
OPTIONS = {"data": ROWS, "keep": 0.8, "steps": 40, "length": 32, "batch": 4, "group_size": 32}
OPTIONS |= {"scheme": "w3a16"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_llm.write(tmp_path_factory.mktemp("compress") / "model")


@pytest.fixture(scope="module")
def whole(model):
    return jaxcomp.llm.compress(model, model.parent / "whole", **OPTIONS)


def config_of(report):
    return json.loads((report.out / "config.json").read_text())


def test_each_phase_helps_and_the_folder_is_what_was_scored(model, whole):
    kl = whole.as_dict()["training"]["kl"]
    assert kl["pruned"] < 0.9 * kl["untrained"] and kl["tuned"] < kl["quantized"]
    assert config_of(whole)["intermediate_size"] == 32 and "78.6%" in str(whole)
    (stored,) = jaxcomp.llm.evaluate(whole, ROWS[160:164], reference=model, length=32).scores
    assert stored.kl == pytest.approx(whole.quality.kl, rel=1e-3)
    assert stored.kl == pytest.approx(kl["tuned"], rel=0.05)
    assert sorted(path.name for path in model.parent.iterdir()) == ["model", "whole"]
    assert jaxcomp.llm.compress(model, whole.out, **OPTIONS).as_dict() == whole.as_dict()
    assert jaxcomp.llm.plan(model, **OPTIONS).output_bytes == whole.bytes


def test_transformers_runs_the_result(whole):
    from tests import families

    assert_close(families.their_logits(whole.out), families.our_logits(whole.out))


def test_a_run_that_is_stopped_or_diverges_goes_on_to_the_same_bytes(
    model, whole, tmp_path, monkeypatch
):
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_SAVES", 0)
    step, out, taken = Distiller.step, tmp_path / "out", []

    def failing(self, state, *arguments):
        state, loss = step(self, state, *arguments)
        taken.append(loss)
        if len(taken) == 10:
            return jax.tree.map(lambda x: x * np.nan if x.dtype == "float32" else x, (state, loss))
        if len(taken) == 40:
            raise KeyboardInterrupt
        return state, loss

    monkeypatch.setattr(Distiller, "step", failing)
    with pytest.raises(ValueError, match=r"not finite at step 10.*checkpoint after step 8"):
        jaxcomp.llm.compress(model, out, **OPTIONS)
    with pytest.raises(ValueError, match="`steps` was 40 and is now 39"):
        jaxcomp.llm.compress(model, out, **OPTIONS | {"steps": 39})
    with pytest.raises(KeyboardInterrupt):
        jaxcomp.llm.compress(model, out, **OPTIONS)
    assert not out.exists() and Workspace(out).last_step() == 36
    jaxcomp.llm.compress(model, out, **OPTIONS)
    assert len(taken) == 44 and tiny_llm.shards(out) == tiny_llm.shards(whole.out)


def test_a_result_that_lacks_a_file_is_made_again(model, whole, tmp_path):
    out = shutil.copytree(whole.out, tmp_path / "out")
    (out / "tokenizer.json").unlink()
    jaxcomp.llm.compress(model, out, **OPTIONS)
    assert (out / "tokenizer.json").exists()


def planned(tmp_path, config, platform="cpu", **options):
    (tmp_path / "config.json").write_text(json.dumps(tiny_llm.CONFIG | config))
    given = CompressOptions(**options)
    return Compression.from_options(Checkpoint(tmp_path), given, Machine(platform, None, None))


def test_plans_that_depend_on_the_blocks_and_the_devices(tmp_path):
    mixed = {"model_type": "qwen3_moe", "num_hidden_layers": 6, "mlp_only_layers": [0, 1]}
    run = planned(tmp_path, mixed | {"num_experts": 8}, keep=0.8, prune="blocks")
    assert [bool(block.experts) for block in run.job.config.blocks] == [0, 0, 1, 1, 1]
    deep = {"num_hidden_layers": 16}
    ignore = "layers.12.mlp.down_proj"
    job = planned(tmp_path, deep, keep=1, ignore=ignore).job
    size = job.kind.nbytes(job.config, job.formats, job.dtype) + job.kind.overhead(
        Checkpoint(tmp_path)
    )
    run = planned(tmp_path, deep, size=size - 1, prune="blocks", ignore=ignore)
    assert run.sizes == {"blocks": 15}
    assert [planned(tmp_path, {}, keep=1, devices=n).shards for n in (3, 4)] == [1, 4]
    assert planned(tmp_path, {"dtype": "float16"}, "gpu", keep=1).dtype == "bfloat16"
    gemma = {"model_type": "gemma2", "num_hidden_layers": 4}
    with pytest.raises(ValueError, match="no block can go"):
        planned(tmp_path, gemma, keep=0.8, prune="blocks", scheme="q4_0")


def test_a_worse_model_is_never_the_result(model, tmp_path, monkeypatch, caplog):
    with pytest.raises(ValueError, match=r"made the pruned model worse.*lower `rate`"):
        jaxcomp.llm.compress(model, tmp_path / "out", **OPTIONS | {"rate": 1, "steps": 10})
    assert not (tmp_path / "out").exists()
    monkeypatch.setattr(optimizers, "_TUNING_RATES", (300, 300))
    report = jaxcomp.llm.compress(model, tmp_path / "all", **OPTIONS | {"keep": 1, "steps": 5})
    kl = report.as_dict()["training"]["kl"]
    assert "was undone" in caplog.text and kl["tuned"] == kl["quantized"]
    assert report.quality.kl == pytest.approx(kl["quantized"], rel=0.05)


def test_the_command_meets_a_size_on_its_own_text_and_four_devices(model, tmp_path):
    words = ["compress", model, "--out", tmp_path, "--size", "28KB", "--steps", 20, "--length", 32]
    words += ["--prune", "mlp,heads", "--prune", "residual", "--prune", "blocks", "--devices", 4]
    assert main([*map(str, [*words, "--coreset", 0.5, "--group-size", 16, "--samples", 8])]) == 0
    report, config = tiny_llm.report(tmp_path), json.loads((tmp_path / "config.json").read_text())
    assert 20_000 < sum(map(len, tiny_llm.shards(tmp_path).values())) <= 28_000
    assert config["num_hidden_layers"] == 1 and config["hidden_size"] < 64
    assert report["calibration"]["source"] == "model"
    assert report["quality"]["kl"] == pytest.approx(report["training"]["kl"]["tuned"], rel=0.05)


def test_experts_are_dropped(tmp_path):
    config = {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
    model = tiny_llm.write_family(tmp_path / "model", **config, num_hidden_layers=1)
    report = jaxcomp.llm.compress(model, tmp_path / "out", **OPTIONS | {"keep": 0.85, "steps": 20})
    assert config_of(report)["num_local_experts"] == 3
    assert report.quality.kl == pytest.approx(report.as_dict()["training"]["kl"]["tuned"], rel=0.05)


def test_a_gguf_with_a_packed_embedding_runs_in_llama_cpp(tmp_path):
    model = tiny_llm.write_family(tmp_path / "model", mlp_bias=False, max_position_embeddings=256)
    llama_cpp.write_tokenizer(model, 96)
    options = OPTIONS | {"scheme": "q4_0", "group_size": None}
    report = jaxcomp.llm.compress(model, tmp_path / "out", **options)
    assert jaxcomp.llm.load(report)[1]["layers"][0]["mlp"]["up_proj"]["weight"].shape == (32, 64)
    (stored,) = jaxcomp.llm.evaluate(report, ROWS[160:164], reference=model, length=32).scores
    assert stored.kl == pytest.approx(report.quality.kl, rel=1e-3)
    words = "-m", report.out / "model.gguf", "-p", "The", "-n", 4, "-no-cnv", "--ignore-eos"
    assert "n_ff" in llama_cpp.run("llama-completion", *words, "-v").stderr


def test_two_hosts_send_compressed_gradients(model, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    words = ["compress", model, "--out", tmp_path / "out", "--data", model / "text.txt"]
    words += ["--keep", 0.8, "--steps", 10, "--length", 32, "--batch", 4, "--group-size", 32]
    words += ["--gradient-bits", 4, "--devices", 4, "--hosts", 2, "--coordinator", address]
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "jaxcomp", *map(str, words), f"--host-index={index}"],
            env=os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1", "JAX_PLATFORMS": "cpu"},
            stderr=subprocess.PIPE,
            text=True,
        )
        for index in range(2)
    ]
    try:
        for process in processes:
            message = process.communicate(timeout=300)[1]
            assert process.returncode == 0, message
    finally:
        for process in processes:
            process.kill()
    report = tiny_llm.report(tmp_path / "out")
    assert report["training"]["kl"]["pruned"] < report["training"]["kl"]["untrained"]
    assert [*tmp_path.iterdir()] == [tmp_path / "out"]


@pytest.mark.parametrize(("hosts", "bits", "tolerance"), [(1, None, 1e-4), (2, 8, 0.05)])
def test_the_sharded_gradient_is_that_of_the_plain_model(model, hosts, bits, tolerance):
    apply, teacher = jaxcomp.llm.load(model)
    student, ids, mask = jax.tree.map(lambda x: 0.9 * x, teacher), ROWS[:4], ROWS[:4] > 9
    on, spec = Devices.of(jax.devices()[:4], hosts, bool(bits)), Checkpoint(model).config
    function = Stacked.of(spec, np.dtype("float32"))

    def stacked(params):
        stacks = function.stacks(on, lambda n: on.put(params["layers"][n]))
        return on.put({k: v for k, v in params.items() if k != "layers"}) | {"layers": stacks}

    def loss(params):
        return jaxcomp.distillation_loss(apply(params, ids), apply(teacher, ids)).mean(where=mask)

    distiller = Distiller(on, function, function, optax.sgd(1.0), chunk=12, gradient_bits=bits)
    state, fixed = distiller.start(stacked(student)), Fixed({}, stacked(teacher))
    state, found = distiller.step(state, fixed, on.rows(ids), on.rows(mask))
    expected, gradient = jax.jit(jax.value_and_grad(loss))(student)
    assert float(found) == pytest.approx(float(expected), rel=1e-5)
    moved = jax.tree.map(np.subtract, stacked(student), state.trained)
    assert_close(moved, stacked(gradient), 10 * tolerance if bits is None else tolerance)
    weight = paths.flatten(state.trained)["layers/0/mlp/up_proj/weight"]
    assert weight.addressable_shards[0].data.size == weight.size * hosts // 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": 0.5}, r"MLPs 32 wide, has 78.6%.*keep=0.786, or .* as well: heads"),
        ({"keep": None, "size": "1KB"}, "Pass at least size='0.1MB'"),
        ({"keep": None}, "Give one budget"),
        ({"size": "1GB"}, "Give one budget"),
        ({"prune": "experts"}, "cannot lose 'experts'"),
        ({"prune": "width"}, "takes mlp, heads"),
        ({"data": ROWS[:12]}, "fills 12 rows of 32 tokens, and this run needs 24.*steps=16"),
        ({"memory_limit": "500MB"}, "This job needs .* It would fit with"),
        ({"devices": 8}, "8 devices cannot share a `batch` of 4"),
        ({"gradient_bits": 4}, "between several hosts"),
    ],
)
def test_refusals_come_before_training(model, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        jaxcomp.llm.compress(model, tmp_path / "out", **OPTIONS | options)
    assert not [*tmp_path.iterdir()]
