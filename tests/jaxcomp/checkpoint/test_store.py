import functools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcomp
from tests.toys import assert_close, history, mlp, mlp_params, normal, regression_step, zero_groups

X = normal(0, 8, 4)


@functools.cache
def stages():
    floats = mlp_params(4, 8, 3)
    groups = jaxcomp.find_groups(mlp, floats, X)
    floats, _ = zero_groups(floats, groups)
    weights = jaxcomp.LearnedBits(5, nonlinear=True, per_channel=True)
    quantized = jaxcomp.fake_quantize(
        mlp, floats, X, weights=weights, activations=jaxcomp.LearnedBits(6)
    )
    shrunk = jaxcomp.shrink(*quantized, groups)
    return {
        "float": (mlp, floats),
        "pruned": jaxcomp.shrink(mlp, floats, groups),
        "quantized": quantized,
        "shrunk": shrunk,
        "packed": jaxcomp.pack(*shrunk),
    }


def folder_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("stage", ["float", "pruned", "quantized", "shrunk", "packed"])
def test_every_stage_round_trips(tmp_path, stage):
    apply, params = stages()[stage]
    jaxcomp.save(tmp_path / "a b" / "é", apply, params)
    loaded, loaded_params = jaxcomp.load(str(tmp_path / "a b" / "é"), mlp)
    chex.assert_trees_all_equal(loaded_params, params)
    np.testing.assert_array_equal(jax.jit(loaded)(loaded_params, X), jax.jit(apply)(params, X))
    assert jaxcomp.summary(loaded, loaded_params, X) == jaxcomp.summary(apply, params, X)


@pytest.mark.parametrize("sample", ["format_1", "format_2"])
def test_each_format_still_opens(sample):
    """The folders were written by `save(..., *stages()["packed"])`. Never rewrite them."""
    apply, params = jaxcomp.load(Path(__file__).parent / sample, mlp)
    expected_apply, expected_params = stages()["packed"]
    assert_close(apply(params, X), expected_apply(expected_params, X))


def test_eight_bits_take_a_quarter_of_the_disk(tmp_path):
    floats, x = mlp_params(256, 512, 64), normal(0, 8, 256)
    apply, params = jaxcomp.fake_quantize(mlp, floats, x)
    groups = jaxcomp.find_groups(apply, params, x)
    tx = jaxcomp.geta(optax.adam(1e-4), groups, steps=4, sparsity=0, bits=8)
    params = history(regression_step(apply, tx, x, 0), params, tx.init(params), 4)[-1][0]
    packed = jaxcomp.pack(apply, params)
    jaxcomp.save(tmp_path, *packed)
    summary = jaxcomp.summary(*packed, x)
    assert summary.bytes == 256 * 512 + 512 * 64 + 4 * (512 + 64 + 2)
    assert folder_bytes(tmp_path) < 0.27 * summary.original_bytes


class Pair(NamedTuple):
    w: jax.Array
    rest: dict


def test_odd_leaves_and_custom_nodes(tmp_path):
    def apply(params, x):
        return x @ params.w

    rest = {1: jnp.zeros((0, 2)), 2: [jnp.array(True), None, 0.5], 3: (jnp.ones(3, jnp.bfloat16),)}
    jaxcomp.save(tmp_path, apply, {**rest, 4: jax.random.key(5)})
    loaded = jaxcomp.load(tmp_path, apply)[1]
    assert loaded.pop(4) == jax.random.key(5)
    chex.assert_trees_all_equal(loaded, rest)

    params = Pair(normal(0, 4, 2), {"count": jnp.int32(7)})
    packed = jaxcomp.pack(*jaxcomp.fake_quantize(apply, params, X))
    jaxcomp.save(tmp_path, *packed)
    with pytest.raises(ValueError, match=r"Pair.*like="):
        jaxcomp.load(tmp_path, apply)
    with pytest.raises(ValueError, match=r"another model.*\(4, 2\), not \(4, 3\)"):
        jaxcomp.load(tmp_path, apply, like=params._replace(w=normal(0, 4, 3)))
    like = jax.eval_shape(lambda: params)
    chex.assert_trees_all_equal(jaxcomp.load(tmp_path, apply, like=like)[1], packed[1])


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_load_takes_the_float_models_shardings(tmp_path, axis_type):
    mesh = jax.make_mesh((8,), ("model",), (axis_type,))
    columns, nowhere = (jax.NamedSharding(mesh, spec) for spec in (jax.P(None, "model"), jax.P()))
    floats, x = mlp_params(512, 128, 3), normal(0, 2, 512)
    apply, params = jaxcomp.quantize(mlp, floats, [(x,)], scheme="w8a16", method="rtn")
    jaxcomp.save(tmp_path, apply, params)
    shardings = {name: {"w": columns, "b": nowhere} for name in floats}
    loaded = jaxcomp.load(tmp_path, mlp, shardings=shardings)[1]
    chex.assert_trees_all_equal(jax.device_get(loaded), jax.device_get(params))
    assert loaded["fc1"]["w"].words.addressable_shards[0].data.shape == (16, 128)
    assert loaded["fc2"]["w"].words.is_fully_replicated  # It has three outputs.

    jaxcomp.save(tmp_path, apply, loaded)
    own = jax.tree.map(lambda leaf: leaf.sharding, loaded)
    again = jaxcomp.load(tmp_path, mlp, shardings=own, verify=False)[1]
    assert [leaf.sharding for leaf in jax.tree.leaves(again)] == jax.tree.leaves(own)
    with pytest.raises(ValueError, match="no entry for fc2"):
        jaxcomp.load(tmp_path, mlp, shardings={"fc1": nowhere})


def test_two_processes_shrink_quantize_save_load_and_export(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    script = Path(__file__).with_name("pod.py")
    env = os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1", "JAX_PLATFORMS": "cpu"}
    pod = [subprocess.Popen([sys.executable, script, address, i, tmp_path], env=env) for i in "01"]
    try:
        assert [process.wait(600) for process in pod] == [0, 0]
    finally:
        for process in pod:
            process.kill()
    assert os.listdir(tmp_path / "run[1]**") == ["jaxcomp-2"]
    # Each wrote its half, and one process can read both.
    assert sorted(os.listdir(tmp_path / "run[1]**/jaxcomp-2/state/1")) == [".zarray", "0.0", "1.0"]
    assert jaxcomp.load(tmp_path / "run[1]**", abs)[1]["second"].all()


def test_an_example_that_cannot_be_stored_is_reported(tmp_path):
    pair = jaxcomp.fake_quantize(mlp, mlp_params(4, 3), X, kwargs={"activation": jnp.tanh})
    with pytest.warns(UserWarning, match="load will not check"):
        jaxcomp.save(tmp_path, *pair)
    chex.assert_trees_all_equal(jaxcomp.load(tmp_path, mlp)[1], pair[1])


def test_a_model_with_dropout_and_a_numpy_argument_is_still_checked(tmp_path):
    def model(activation):
        def apply(params, x, gain, key):
            return gain * mlp(params, x * jax.random.bernoulli(key, 0.5, x.shape), activation)

        return apply

    arguments = mlp_params(4, 8, 3), X, np.sqrt(2.0), jax.random.key(1)
    jaxcomp.save(tmp_path, *jaxcomp.fake_quantize(model(jax.nn.relu), *arguments))
    assert "quant" in jaxcomp.load(tmp_path, model(jax.nn.relu))[1]
    with pytest.raises(ValueError, match="computes something else"):
        jaxcomp.load(tmp_path, model(jnp.tanh))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    jaxcomp.save(folder, *stages()["packed"])
    return folder


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda p, x: x @ p["fc3"]["w"], "KeyError"),
        (lambda p, x: x @ p["fc1"]["w"], "another model"),
        (functools.partial(mlp, activation=jnp.tanh), "computes something else"),
    ],
)
def test_another_model_is_refused(saved, other, message):
    with pytest.raises(ValueError, match=message):
        jaxcomp.load(saved, other)
    assert jaxcomp.load(saved, other, verify=False)[1].keys() == {"model", "quant"}


def flip_middle_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 4
    path.write_bytes(data)


@pytest.mark.parametrize(
    "damage", [Path.unlink, lambda p: p.write_bytes(p.read_bytes()[:40]), flip_middle_byte]
)
def test_damage_to_any_file_is_harmless_or_reported(tmp_path, saved, damage):
    files = [path.relative_to(saved) for path in saved.rglob("*") if path.is_file()]
    reported = 0
    for index, file in enumerate(f for f in files if (saved / f).stat().st_size):
        copy = shutil.copytree(saved, tmp_path / str(index))
        damage(copy / file)
        try:
            params = jaxcomp.load(copy, mlp, verify=False)[1]
        except ValueError as error:
            assert "is damaged" in str(error)
            reported += 1
        else:
            chex.assert_trees_all_equal(params, stages()["packed"][1])
    assert reported >= 2


def test_a_newer_format_and_a_missing_save_are_named(tmp_path, saved):
    copy = shutil.copytree(saved, tmp_path / "copy")
    path = copy / "jaxcomp-0" / "_CHECKPOINT_METADATA"
    metadata = json.loads(path.read_text())
    metadata["custom_metadata"]["jaxcomp_version"] = 99
    path.write_text(json.dumps(metadata))
    with pytest.raises(ValueError, match="format version 99"):
        jaxcomp.load(copy, mlp)
    with pytest.raises(FileNotFoundError, match="holds no model"):
        jaxcomp.load(tmp_path / "nothing", mlp)
    with pytest.raises(NotADirectoryError):
        jaxcomp.save(path, *stages()["float"])


KILLED_SAVE = """
import os, signal, sys
import numpy as np
import jaxcomp

def kill(event, arguments):
    if event == sys.argv[2] and "jaxcomp-" in os.path.basename(os.fspath(arguments[0])):
        os.kill(os.getpid(), signal.SIGKILL)

save = jaxcomp.save
sys.addaudithook(kill)
save(sys.argv[1], abs, {"w": np.full(3, 2.0, np.float32)})
"""


@pytest.mark.parametrize(("moment", "survivor"), [("os.rename", 1), ("shutil.rmtree", 2)])
def test_a_killed_save_leaves_a_whole_checkpoint(tmp_path, moment, survivor):
    (tmp_path / "notes.txt").write_text("mine")
    jaxcomp.save(tmp_path, abs, {"w": jnp.ones(3)})
    process = subprocess.run([sys.executable, "-c", KILLED_SAVE, tmp_path, moment])
    assert process.returncode == -signal.SIGKILL
    assert jaxcomp.load(tmp_path, abs)[1]["w"].tolist() == [survivor] * 3
    jaxcomp.save(tmp_path, abs, {"w": jnp.zeros(3)})
    assert jaxcomp.load(tmp_path, abs)[1]["w"].tolist() == [0] * 3
    assert sorted(path.name for path in tmp_path.iterdir()) == ["jaxcomp-2", "notes.txt"]
