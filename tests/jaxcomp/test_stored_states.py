"""Training states that an earlier release saved go on as they did there.

`states_1` is an Orbax checkpoint of `{"middle": advance(start(), 0), "end": advance(middle, 1)}`.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import P
from orbax.checkpoint import v1 as ocp

import jaxcomp
from tests.toys import assert_close, normal

SAMPLE = Path(__file__).parent / "states_1"
TRANSFORMS = {
    "adafactor": jaxcomp.adafactor(0.1, momentum=0.5),
    "stochastic_rounding": optax.chain(optax.sgd(0.125), jaxcomp.stochastic_rounding()),
    "qoda_1": jaxcomp.qoda(rule=1),
    "qoda_2": jaxcomp.qoda(),
    "qoda_adam": jaxcomp.qoda_adam(0.1),
    "compressed_mean": jaxcomp.compressed_mean("data", 3, min_size=16, refit_every=2),
}
X = normal(0, 40, 4)
CORESET = jaxcomp.coreset.Coreset(
    lambda w, x: x @ w, X, X.argmax(1), fraction=0.3, epochs=6, every=2
)


def start():
    def pair(name):
        dtype = jnp.bfloat16 if name == "stochastic_rounding" else jnp.float32
        params = {"w": jnp.asarray(normal(1, 4, 4), dtype), "b": jnp.ones(4, dtype)}
        return params, TRANSFORMS[name].init(params)

    return {"runs": jax.jit(lambda: {name: pair(name) for name in TRANSFORMS})()} | {
        "subset": CORESET.init(),
        "batches": np.zeros((3, 3, 4), np.int32),
    }


@jax.jit
@jax.shard_map(mesh=jax.make_mesh((2,), ("data",)), in_specs=P(), out_specs=P())
def step(runs):
    def one(name, params, state):
        grads = jax.tree.map(lambda w: w.clip(-1, 1), params)
        if name == "compressed_mean":
            grads = jax.lax.pcast(grads, "data", to="varying")
        updates, state = TRANSFORMS[name].update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return {name: one(name, *pair) for name, pair in runs.items()}


def advance(whole, half):
    runs, subset, batches = whole["runs"], whole["subset"], []
    for epoch in range(3 * half, 3 * half + 3):
        runs = jax.device_get(step(runs))
        subset = CORESET.update(subset, runs["adafactor"][0]["w"], epoch)
        batches.append(CORESET.batches(subset, epoch, 4))
    return {"runs": runs, "subset": subset, "batches": np.stack(batches)}


def test_saved_states_go_on_to_the_values_that_their_release_reached():
    target = jax.device_get(start())
    saved = ocp.load(SAMPLE, {"middle": target, "end": target})
    assert_close(advance(saved["middle"], 1), saved["end"], 1e-5)
