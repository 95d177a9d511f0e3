"""Defaults follow vLLM's rules, and float32 is float32 on every chip."""

import json
import re
import shutil
from pathlib import Path

import jax
import pytest

import jaxcomp
from benchmarks import llamas
from jaxcomp.llm.io import serving
from jaxcomp.llm.io.reader import Checkpoint
from jaxcomp.llm.job.pipeline import Pipeline
from jaxcomp.llm.memory import limits
from jaxcomp.llm.options import JobOptions
from jaxcomp.llm.settings import Job
from tests import tiny_llm

OUTPUT = Path(__file__).with_name("output_1")


def job(folder, sizes, ignore=(), **recipe):
    checkpoint = Checkpoint(llamas.write_config(folder, llamas.config(*sizes, 1000)))
    target = limits.Machine("cpu", None, None)
    return Job.from_options(checkpoint, JobOptions(calibration=[], ignore=ignore, **recipe), target)


@pytest.mark.parametrize(
    ("sizes", "ignore", "size", "devices"),
    [
        ((8192, 29568, 2, 64, 8), [], 32, 4),  # Qwen2.5-72B
        ((8192, 29568, 2, 64, 8), ["down_proj"], 128, 1),
        ((8192, 28672, 2, 64, 8), [], 128, 8),  # Llama 3 70B
        ((4096, 11008, 2, 32, 32), [], 64, 4),  # Llama 2 7B
        ((3584, 18944, 2, 28, 4), [], 128, 4),  # Qwen2.5-7B
        ((896, 4864, 2, 14, 2), [], 64, 2),  # Qwen2.5-0.5B
        ((576, 1536, 2, 9, 3), [], 64, 1),  # SmolLM2-135M
    ],
)
def test_the_default_group_divides_each_devices_share(tmp_path, sizes, ignore, size, devices):
    assert job(tmp_path, sizes, ignore).recipe.group_size == size
    assert sizes[0] % (devices * size) == sizes[1] % (devices * size) == 0


def test_a_group_size_that_is_given_is_kept(tmp_path):
    assert job(tmp_path, (8192, 29568, 2, 64, 8), group_size=128).recipe.group_size == 128


def test_fused_layers_are_ignored_together(tmp_path):
    ignored = job(tmp_path, (64, 64, 2, 4, 4), ["0.*.q_proj", "1.mlp.up_proj"]).ignored
    names = [f"0.self_attn.{name}" for name in "qkv"] + ["1.mlp.gate", "1.mlp.up"]
    assert ignored == [*(f"model.layers.{name}_proj" for name in names), "lm_head"]


def test_progress_keeps_the_group_size_that_it_began_with(tmp_path, monkeypatch):
    monkeypatch.setattr(serving, "_LEAST_SHARE", 32)  # The tiny model's default is then 32.
    model = tiny_llm.write(tmp_path / "model")
    assert job(tmp_path / "config", (64, 64, 2, 4, 4)).recipe.group_size == 32
    partial = shutil.copytree(OUTPUT.with_name("progress_1"), tmp_path / ".out.partial")
    monkeypatch.setattr(Pipeline, "start", interrupt)
    for _ in range(2):
        assert tiny_llm.quantize(model, tmp_path / "out") == 130
        assert json.loads((partial / "job.json").read_text())["job"]["--group-size"] == 64


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize("quantized", [False, True])
def test_every_float32_product_asks_for_full_precision(tmp_path, quantized):
    def products(dtype):
        apply, params = jaxcomp.llm.load(folder, dtype=dtype)
        text = jax.jit(apply).lower(params, tiny_llm.TOKENS).as_text()
        return {"[HIGHEST, HIGHEST]" in line for line in re.findall(r"dot_general .*", text)}

    folder = OUTPUT if quantized else tiny_llm.write(tmp_path / "model")
    assert products("float32") == {True}
    if not quantized:
        assert products("bfloat16") == {False}
        with jax.default_matmul_precision("bfloat16"):
            assert products("float32") == {False}
