import math
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from orbax.checkpoint import v1 as ocp

import jaxcomp
from tests.toys import normal

P = jax.P
SHAPES = {"fc1": (100, 41), "fc2": (33, 65), "head": (3000,), "bias": (7,)}


class Workers:
    """Runs a transform on a gradient for each worker, and returns each one's result."""

    def __init__(self, tx, count, shapes=SHAPES, check_vma=True, dtype=np.float32):
        self.traces = 0

        def each(grads, state):
            self.traces += 1
            means, state = tx.update(jax.tree.map(lambda g: g[0], grads), state)
            return jax.tree.map(lambda g: g[None], means), state

        self.mesh, specs = jax.make_mesh((count,), ("d",)), (P("d"), P())
        options = {"in_specs": specs, "out_specs": specs, "check_vma": check_vma}
        self.step = jax.jit(jax.shard_map(each, mesh=self.mesh, **options))
        self.grads = {k: (normal(len(k), count, *s) ** 3).astype(dtype) for k, s in shapes.items()}
        params = {k: g[0] for k, g in self.grads.items()}
        self.state = tx.init(jax.device_put(params, jax.NamedSharding(self.mesh, P())))

    def placed(self):
        return jax.device_put(self.grads, jax.NamedSharding(self.mesh, P("d")))

    def __call__(self):
        means, self.state = self.step(self.placed(), self.state)
        return jax.device_get(means)


@pytest.mark.parametrize(
    ("count", "pattern", "check_vma"),
    [(1, None, True), (2, None, False), (3, None, True), (4, "gather", True)],
)
def test_replicas_get_one_unbiased_mean_with_the_variance_reported(count, pattern, check_vma):
    tx = jaxcomp.compressed_mean("d", {"fc1": 3, "fc2": 3, "head": 2, "bias": 2}, pattern=pattern)
    run, errors, reported = Workers(tx, count, check_vma=check_vma), [], []
    for _ in range(100):
        means = run()
        assert all((mean == mean[0]).all() for mean in means.values())
        errors.append(np.concat([(means[k][0] - g.mean(0)).ravel() for k, g in run.grads.items()]))
        reported.append(run.state.quantization_variance)
    np.testing.assert_allclose(means["bias"][0], run.grads["bias"].mean(0), atol=1e-6)
    variance = np.square(errors).sum(1).mean()
    assert variance == pytest.approx(np.mean(reported), 0.05)
    assert np.square(np.mean(errors, 0)).sum() == pytest.approx(variance / 100, 0.2)
    assert run.traces == 1 and [*run.state.levels] == ["fcN@3", "head@2"]


def collectives(run):
    """The dtype and the number of results of each kind of collective in the compiled step."""
    text, found = run.step.lower(run.placed(), run.state).compile().as_text(), {}
    for result, kind in re.findall(
        r"= (.*?) (all-[\w-]+|collective-[\w-]+|reduce-scatter)\(", text
    ):
        parts = re.findall(r"(\w+)\[([\d,]*)\]", result)
        assert kind not in found and len({dtype for dtype, _ in parts}) == 1
        found[kind] = parts[0][0], sum(math.prod(map(int, s.split(","))) for _, s in parts)
    return found


@pytest.mark.parametrize(("count", "bits"), [(2, 4), (8, 4), (4, 5)])
def test_only_codes_and_a_few_floats_cross_the_wire(count, bits):
    run = Workers(jaxcomp.compressed_mean("d", bits), count, {"w": (1024, 256), "b": (10,)})
    words, floats = 2048 * (4 * bits + 1), 10 + 257 + 1
    if count == 2:
        expected, sent = {"all-gather": ("u32", 2 * words)}, 4 * words
    else:
        expected = dict.fromkeys(["all-to-all", "all-gather"], ("u32", words))
        sent = 8 * words * (count - 1) / count
    assert collectives(run) == expected | {"all-reduce": ("f32", floats)}
    run()
    assert run.state.bytes_sent == sent + 8 * floats * (count - 1) / count
    assert run.state.float_bytes / run.state.bytes_sent == pytest.approx(32 / (bits + 0.25), 0.01)


def test_fitted_levels_beat_the_baselines():
    variances = {}
    for levels in ("fitted", "uniform", "exponential"):
        run = Workers(jaxcomp.compressed_mean("d", 5, levels=levels), 2, {"w": (9000,)})
        run()
        variances[levels] = np.square(run()["w"][0] - run.grads["w"].mean(0)).sum()
    assert 1.5 * variances.pop("fitted") < min(variances.values())


@pytest.mark.parametrize("count", [2, 4])
def test_one_workers_nan_makes_all_skip_the_step(count):
    tx = optax.chain(jaxcomp.compressed_mean("d"), optax.apply_if_finite(optax.sgd(1.0), 9))
    run = Workers(tx, count, {"w": (2000,), "b": (3,)}, dtype=jnp.bfloat16)
    for name, bad in (("w", np.nan), ("w", -np.inf), ("b", np.nan)):
        run.grads[name][1, -1] = bad
        assert not any(update.any() for update in run().values())
        run.grads[name][1, -1] = 0
    updates = run()["w"]
    assert updates.dtype == jnp.bfloat16 and updates.any() and run.state[1].total_notfinite == 3
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(run.state))


def test_it_resumes_with_its_levels_and_keys(tmp_path):
    tx = jaxcomp.compressed_mean("d", key=jax.random.key(5), refit_every=2)
    run, resumed = Workers(tx, 2), Workers(tx, 2)
    run()
    ocp.save(tmp_path / "state", run.state)
    resumed.state, resumed.step = ocp.load(tmp_path / "state", resumed.state), run.step
    chex.assert_trees_all_equal([run(), run(), run.state], [resumed(), resumed(), resumed.state])


def test_a_kernel_gives_the_same_mean():
    kernel, reference = (
        Workers(jaxcomp.compressed_mean("d", 2, implementation=name), 2, {"w": (2000,)})()
        for name in ("tpu_interpret", "reference")
    )
    chex.assert_trees_all_equal(kernel, reference)


def test_with_no_large_leaf_it_is_the_plain_mean():
    run = Workers(jaxcomp.compressed_mean("d", 32), 2)
    np.testing.assert_allclose(run()["fc1"][0], run.grads["fc1"].mean(0), atol=1e-6)


def test_mistakes_are_named():
    tx, w = jaxcomp.compressed_mean("d"), {"a": {"w": jnp.ones(2000)}}
    with pytest.raises(ValueError, match=r"inside a jax\.shard_map"):
        tx.update(w, tx.init(w))
    with jax.set_mesh(jax.make_mesh((2,), ("d",))), pytest.raises(ValueError, match="pcast"):
        jax.eval_shape(jax.shard_map(tx.update, in_specs=P(), out_specs=P()), w, tx.init(w))
    for options, message in (
        ({"bits": 1}, "2 to 8"),
        ({"bits": {"b": 4}}, "no entry for a/w"),
        ({"bits": {"a": 4, "c": 4}}, r"names \['c'\]"),
        ({"levels": "log"}, "levels must be"),
        ({"refit_every": 0}, "refit_every"),
    ):
        with pytest.raises(ValueError, match=message):
            jaxcomp.compressed_mean("d", **options).init(w)
    with pytest.raises(TypeError, match="layer_type must be a function"):
        jaxcomp.compressed_mean("d", layer_type={"a": "dense"})


def test_parameters_that_another_axis_splits_are_refused():
    tx, mesh = jaxcomp.compressed_mean("data"), jax.make_mesh((2, 2), ("data", "model"))

    @jax.shard_map(in_specs=jax.P(), out_specs=jax.P(), axis_names={"data"})
    def step(w, state):
        return tx.update(jax.lax.pcast(w, "data", to="varying"), state)

    with jax.set_mesh(mesh), pytest.raises(ValueError, match="whole parameters"):
        w = jax.device_put(np.ones((64, 64), np.float32), jax.P(None, "model"))
        jax.eval_shape(step, w, tx.init(w))
