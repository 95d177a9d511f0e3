import json
import re
import shlex

import pytest

from benchmarks import llamas
from jaxcomp.cli import main
from jaxcomp.llm.memory import limits
from jaxcomp.memory import plan_quantization
from tests import tiny_llm

V5E = {"platform": "tpu", "devices": 8, "memory_limit": "14GiB", "calibration": "text.txt"}


@pytest.fixture
def large(tmp_path):
    return llamas.write_config(tmp_path, llamas.LLAMA_70B)


def sizes(plan):
    return {term.name: term.bytes for term in plan.terms}


def test_terms_are_the_closed_forms(large):
    plan = plan_quantization(large / "config.json", **V5E, host_memory_limit="32GiB")
    found, block = sizes(plan), 2 * 8192 * (8192 + 1024) + 3 * 8192 * 28672
    assert found["prefetch"] == 2 * block / 8
    assert found["Hessians"] == 4 * 28672**2 * 9 / 16
    assert found["cached activations"] == 2 * (512 + 8) * 2048 * (28672 + 2 * 8192) / 8
    assert plan.output_bytes == pytest.approx(
        80 * block * (4 / 8 + 2 / 128) + 4 * 128256 * 8192, 1e-3
    )
    assert plan.fits and plan.peak_device_bytes <= 14 * 2**30 and plan.peak_host_bytes <= 2**35
    assert (
        0 < found["spilled to host"] + found["spilled to disk"] <= 8 * found["cached activations"]
    )
    assert plan.disk_bytes == plan.output_bytes + found["progress"] + found["spilled to disk"]


def test_weights_that_the_devices_cannot_split_count_in_full(large):
    six, eight = (sizes(plan_quantization(large, **V5E | {"devices": n})) for n in (6, 8))
    assert six["prefetch"] == 8 * eight["prefetch"]


def test_memory_does_not_grow_with_depth(large, tmp_path):
    deep = llamas.write_config(tmp_path / "deep", llamas.LLAMA_70B | {"num_hidden_layers": 800})
    a, b = (plan_quantization(model, **V5E) for model in (large, deep))
    assert (a.peak_host_bytes, a.peak_device_bytes) == (b.peak_host_bytes, b.peak_device_bytes)


@pytest.mark.parametrize("scheme", ["w4a16-asym", "w8a8", "fp8"])
def test_the_output_is_the_size_that_was_planned(tmp_path, scheme):
    model = tiny_llm.write(tmp_path / "model")
    options = "--scheme", scheme, "--method", "rtn", "--smooth", 0, "--ignore", "o_proj"
    assert tiny_llm.quantize(model, tmp_path / "out", *options) == 0
    plan = plan_quantization(model, scheme=scheme, method="rtn", ignore="o_proj")
    assert 0 <= plan.output_bytes - tiny_llm.report(tmp_path / "out")["bytes"] <= 12 * 16


@pytest.mark.parametrize(
    "options",
    [
        "--platform gpu --memory-limit 14GiB",
        "--platform gpu --memory-limit 15GiB --devices 4 --layer-parallel",
        "--platform cpu --memory-limit 16GB",
    ],
)
def test_every_cure_that_is_named_works(large, capsys, options):
    def plan(extra=""):
        words = shlex.split(f"{options} --calibration text.txt --json {extra}")
        if extra.startswith("no "):
            words = [word for word in words[:-2] if word != words[-1]]
        assert main(["plan", str(large), *words]) == 0
        return json.loads(capsys.readouterr().out)

    refused = plan()
    cures = re.fullmatch(r".*one of: (.*), if the machine.*", refused["problem"])[1].split("; ")
    assert not refused["fits"] and len(cures) > 1
    assert all(plan(cure)["fits"] for cure in cures)


def test_a_large_model_is_asked_for_text(large, capsys):
    assert main(["plan", str(large), "--platform", "gpu"]) == 0
    printed = capsys.readouterr().out
    assert "4 * 0.5625 * 28672 * 28672" in printed and "--calibration FILE" in printed


def test_processes_on_one_machine_share_its_memory():
    assert limits.describe("cpu", processes=4).host_limit == limits.describe("cpu").host_limit // 4


def test_sizes():
    assert [*map(limits.parse_size, ["8GiB", "1.5 GB", "300mb", "7B", 9])] == [
        *(2**33, 1_500_000_000, 300_000_000, 7, 9)
    ]
    for size in ("8", "8G", "0GB", "-1GB", "", 1.5):
        with pytest.raises(ValueError, match="such as 8GiB"):
            limits.parse_size(size)


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes")],
)
def test_a_control_group_caps_the_host(tmp_path, line, file):
    files = {f"sys/fs/cgroup/{file}": "1000\n", "sys/fs/cgroup/job/step/memory.max": "max\n"}
    for name, text in (files | {"proc/self/cgroup": f"3:cpu:/job\n{line}\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert limits.host_memory(tmp_path) == 1000
