"""One of two processes that share a model: `python pod.py ADDRESS INDEX FOLDER`."""

import sys

import jax
import numpy as np

address, index, folder = sys.argv[1:]
jax.distributed.initialize(
    address, 2, int(index), cluster_detection_method="deactivate", coordinator_bind_address=address
)

import jaxcomp  # noqa: E402
from jaxcomp.graph import hosts  # noqa: E402


def original(params, x):
    return jax.nn.relu(x @ params["first"]) @ params["second"]


random = np.random.default_rng(0)
x, first, second = (random.normal(size=s).astype("f4") for s in [(64, 32), (32, 64), (64, 4)])
first[:, ::2] = 0
expected = np.maximum(x @ first, 0) @ second
mesh = jax.sharding.Mesh(jax.devices(), ("model",))
shardings = {
    "first": jax.NamedSharding(mesh, jax.P(None, "model")),
    "second": jax.NamedSharding(mesh, jax.P("model")),
}
params = jax.device_put({"first": first, "second": second}, shardings)


def check(output):
    assert np.linalg.norm(hosts.whole(output) - expected) < 0.03 * np.linalg.norm(expected)


pair = jaxcomp.fake_quantize(original, params, x, weights=jaxcomp.LearnedBits(8))
small = jaxcomp.pack(*jaxcomp.shrink(*pair, jaxcomp.find_groups(*pair, x)))
assert small[1]["model"]["first"].shape == (32, 32)
quantized = jaxcomp.quantize(original, params, [(x,)], scheme="w8a16", method="rtn")
for saved in (quantized, small, (original, params)):
    jaxcomp.save(f"{folder}/run[1]**", *saved)
    apply, loaded = jaxcomp.load(f"{folder}/run[1]**", original, shardings=shardings)
    assert any(map(hosts.is_spread, jax.tree.leaves(loaded)))
    check(jax.jit(apply)(loaded, x))
assert jax.tree.map(lambda leaf: leaf.sharding, loaded) == shardings

jaxcomp.export(f"{folder}/model", *small, x)
with open(f"{folder}/model", "rb") as file:
    check(jax.export.deserialize(bytearray(file.read())).call(x))
