"""Several devices and several processes give what one device gives."""

import json
import os
import shutil
import socket
import subprocess
import sys
from unittest import mock

import jax
import numpy as np
import pytest

import jaxcomp
from jaxcomp.graph import paths
from jaxcomp.llm.job import block
from tests import tiny_llm
from tests.tiny_llm import quantize

OPTIONS = "--samples", 12, "--scheme", "w4a16-asym", "--smooth", 0.5


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_llm.write(tmp_path_factory.mktemp("devices") / "model")


@pytest.fixture(scope="module")
def one(model):
    assert quantize(model, model.parent / "one", *OPTIONS) == 0
    return model.parent / "one"


def agreement(a, b, block):
    ours, theirs = (paths.packed(jaxcomp.llm.load(each)[1]["layers"][block]) for each in (a, b))
    return min(np.mean(ours[name].codes() == theirs[name].codes()) for name in theirs)


def assert_alike(out, one):
    # Sums in another order can move a weight that lies on a tie, and then others after it.
    assert agreement(out, one, 0) > 0.99 and agreement(out, one, 1) > 0.9
    ours, theirs = (tiny_llm.report(each)["quality"] for each in (out, one))
    assert all(ours[key] == pytest.approx(theirs[key], 0.05) for key in ("kl", "perplexity"))


def test_eight_devices(model, one, tmp_path):
    assert quantize(model, tmp_path / "out", *OPTIONS, "--devices", 8) == 0
    assert_alike(tmp_path / "out", one)


def test_two_processes_stop_together_and_go_on(model, one, tmp_path):
    def run(*scripts):
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        words = ["quantize", model, "--out", tmp_path / "out", "--calibration", model / "text.txt"]
        words += [*OPTIONS, "--length", 64, "--devices", 4, "--hosts", 2, "--coordinator", address]
        processes = [
            subprocess.Popen(
                [sys.executable, "-c", MAIN, script, *map(str, words), f"--host-index={i}"],
                env=os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1", "JAX_PLATFORMS": "cpu"},
                stderr=subprocess.PIPE,
                text=True,
            )
            for i, script in enumerate(scripts)
        ]
        try:
            return [(each.communicate(timeout=150)[1], each.returncode) for each in processes]
        finally:
            for process in processes:
                process.kill()

    (message, first), (_, second) = run(FULL_DISK_AT_BLOCK_2, "")
    assert first and second and "No space" in message and not (tmp_path / "out").exists()
    shutil.rmtree(tmp_path / ".out.partial-1", ignore_errors=True)  # Only host 0's is needed.
    job = tmp_path / ".out.partial" / "job.json"  # As 0.1.0 chose, which only host 0 can know.
    job.write_text(json.dumps(json.loads(job.read_text()) | {"servable": False}))
    for message, status in run("", ""):
        assert status == 0 and "Going on after block 1" in message, message
    assert [*tmp_path.iterdir()] == [tmp_path / "out"]
    assert_alike(tmp_path / "out", one)


# One line for both hosts: in JAX 0.12.1, Gloo hangs if their tracebacks' line numbers differ.
MAIN = "import sys, jaxcomp.cli; exec(sys.argv.pop(1)); sys.exit(jaxcomp.cli.main())"
FULL_DISK_AT_BLOCK_2 = """
from jaxcomp.llm.io.staging import Staging
def write(self, shard, *args, real=Staging.write_shard):
    if shard == 2:
        raise OSError(28, "No space left on device")
    real(self, shard, *args)
Staging.write_shard = write
"""


def test_layer_parallel_solves_each_block_on_its_own_device(model, one, tmp_path):
    real, used = block.BlockSolver.__call__, {}

    def watched(*args):
        block = real(*args)
        used[block.number] = {d for leaf in jax.tree.leaves(block.weights) for d in leaf.devices()}
        return block

    with mock.patch.object(block.BlockSolver, "__call__", watched):
        for devices in (1, 3):
            out = tmp_path / str(devices)
            assert quantize(model, out, *OPTIONS, "--layer-parallel", "--devices", devices) == 0
    assert used == {0: {jax.devices()[0]}, 1: {jax.devices()[1]}}
    assert tiny_llm.shards(out) == tiny_llm.shards(tmp_path / "1")
    # Only the first block has the same inputs as in the ordinary order.
    assert agreement(out, one, 0) > 0.99 > agreement(out, one, 1)
    (tmp_path / "text").write_text(tiny_llm.TEXT[768:1030])
    scores = jaxcomp.llm.evaluate(out, tmp_path / "text", reference=model, length=64).scores[0]
    assert scores.kl == pytest.approx(tiny_llm.report(out)["quality"]["kl"], 1e-2)
