"""Loads what a Flax front saved, in a fresh process."""

import subprocess
import sys
from pathlib import Path

import jax
import numpy as np

from tests.toys import assert_close, normal

X, Y = normal(0, 16, 4, 4, 1) + 1, normal(1, 16, 3)

RELOAD = """
import sys
import jax, numpy as np
import jaxcomp

front, folder = sys.argv[1:]
x = np.load(f"{folder}/x.npy")
if front == "linen":
    from tests.toys import LinenNet
    module, variables = jaxcomp.linen.load(folder, LinenNet())
    stats = variables["batch_stats"]["BatchNorm_0"]
    results = jax.jit(module.apply)(variables, x), stats["mean"], stats["var"]
else:
    from flax import nnx
    from tests.jaxcomp.test_nnx import NnxNet
    module = jaxcomp.nnx.load(folder, nnx.eval_shape(lambda: NnxNet(nnx.Rngs(9))))
    norm = module.model.norm
    results = nnx.jit(lambda m: m(x))(module), norm.mean[...], norm.var[...]
np.savez(f"{folder}/results.npz", *results)
"""


def check_in_a_fresh_process(front, folder, output, mean, var, scale):
    np.save(folder / "x.npy", X[:5])
    subprocess.run(
        [sys.executable, "-c", RELOAD, front, folder], check=True, cwd=Path(__file__).parents[1]
    )
    loaded_output, loaded_mean, loaded_var = np.load(folder / "results.npz").values()
    kept = np.asarray(scale != 0)
    assert 0 < kept.sum() < len(kept)
    assert np.all(mean[kept] != 0)
    np.testing.assert_array_equal(loaded_mean, mean[kept])
    np.testing.assert_array_equal(loaded_var, var[kept])
    assert_close(loaded_output, output[:5])
    exported = jax.export.deserialize(bytearray((folder / "exported").read_bytes()))
    assert_close(exported.call(X[:5]), output[:5])
