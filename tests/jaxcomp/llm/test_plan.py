import dataclasses
import json
import math
import re
import shlex
from unittest import mock

import pytest

from benchmarks import llamas
from jaxcomp.cli import main
from jaxcomp.llm.memory import limits, quantity, timing
from jaxcomp.llm.memory.quantity import named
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
    both = 512 / 4 + 8  # The sequences that the float model also runs on.
    assert found["cached activations"] == 2 * 2048 * (520 + both) * (28672 + 8192) / 8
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
    assert plan.output_bytes == tiny_llm.report(tmp_path / "out")["bytes"]


@pytest.mark.parametrize(
    "options",
    [
        "--platform gpu --memory-limit 14GiB",
        "--platform gpu --memory-limit 15GiB --devices 4 --layer-parallel",
        "--platform cpu --memory-limit 16GB",
    ],
)
def test_every_hint_that_is_named_works(large, capsys, options):
    def plan(extra=""):
        words = shlex.split(
            f"{options} --calibration text.txt --json {extra.replace(' and ', ' ')}"
        )
        if extra.startswith("no "):
            words = [word for word in words[:-2] if word != words[-1]]
        assert main(["plan", str(large), *words]) == 0
        return json.loads(capsys.readouterr().out)

    refused = plan()
    hints = re.fullmatch(r".*one of: (.*), if the machine.*", refused["problem"])[1].split("; ")
    assert not refused["fits"] and len(hints) > 1
    assert all(plan(hint)["fits"] for hint in hints)


def test_a_large_model_is_asked_for_text(large, capsys):
    assert main(["plan", str(large), "--platform", "gpu"]) == 0
    printed = capsys.readouterr().out
    assert re.match("It does not fit. .* --calibration FILE", printed) and " * " not in printed


@pytest.mark.parametrize("options", [V5E, {"platform": "cpu", "memory_limit": "999GB"}])
def test_formulas_give_their_bytes(large, options):
    plan = plan_quantization(large, **options)
    values = {name: symbol.value for name, symbol in plan.symbols.items()}
    for term in plan.terms:
        assert math.ceil(eval(term.numbers)) == math.ceil(eval(term.formula, values)) == term.bytes
    assert "4 * 0.5625 * 28672 * 28672" in plan.explain()
    assert str(plan).startswith("It fits.\n") and len(str(plan).splitlines()) < 12
    assert "&lt;b&gt;" in dataclasses.replace(plan, problem="<b>")._repr_html_()


def test_a_formula_keeps_its_brackets():
    a, b = named("a", 6, ""), named("b", 2, "")
    result = 1 - (a - b) / (2 * b) * (a + 0.5)
    assert (
        result == -5.5 and quantity.describe(result).formula == "1 - (a - b) / (2 * b) * (a + 0.5)"
    )


def test_the_time_follows_the_work(large):
    short, long, spread = (
        plan_quantization(large, **V5E | changes)
        for changes in ({"fast": True}, {"fast": True, "samples": 1024}, {"devices": 16})
    )
    assert short.seconds < long.seconds < 2 * short.seconds
    assert spread.seconds < plan_quantization(large, **V5E).seconds
    # No chip does better than its peak on the forward pass alone: two FLOPs a weight and token.
    assert short.seconds > 2 * 68e9 * 512 * 2048 / (8 * 197e12)
    assert re.search("estimate, from a nominal .* rough", str(short))


def test_only_the_estimate_for_this_machine_times_a_product(large, monkeypatch):
    monkeypatch.setattr(timing, "_measure", measure := mock.Mock(wraps=timing._measure))
    plan = plan_quantization(large, calibration="text.txt", memory_limit="999GB")
    assert repr(plan).startswith("<Plan that fits: ") and not measure.called
    assert "timed on this machine" in str(plan) and measure.called
    assert plan.as_dict()["seconds"] == round(plan.seconds, 1)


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
