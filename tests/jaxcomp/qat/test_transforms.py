import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from orbax.checkpoint import v1 as ocp

import jaxcomp
from tests.toys import assert_close, history, mlp, mlp_params, normal, regression_step

X = normal(0, 64, 4)
Y = np.tanh(X @ normal(1, 4, 2))
RULES = ["fisher", "published"]
STAGES = {"warmup_steps": 3, "projection_steps": 8, "pruning_steps": 13, "pruning_periods": 3}


def dead_channels(params):
    layers = list(params.values())[:-1]
    return [int(((layer["w"] == 0).all(0) & (layer["b"] == 0)).sum()) for layer in layers]


@functools.cache
def run(rule):
    """Sixty steps with everything switched on. Pruning periods end after steps 15, 19 and 24."""
    quantizer = jaxcomp.LearnedBits(nonlinear=True)
    apply, params = jaxcomp.fake_quantize(
        mlp, mlp_params(4, 12, 8, 2), X, weights=quantizer, activations=quantizer
    )
    groups = jaxcomp.find_groups(apply, params, X)
    options = {"sparsity": 0.55, "bits": (3, 8), "activation_bits": (4, 6), "rule": rule}
    tx = optax.chain(
        optax.clip_by_global_norm(1.0),
        jaxcomp.geta(optax.adamw(3e-2), groups, steps=60, **options, **STAGES),
    )
    step, start = regression_step(apply, tx, X, Y), jax.device_put((params, tx.init(params)))
    return apply, groups, step, start, history(step, *start, 60)


@pytest.mark.parametrize("rule", RULES)
def test_a_run_follows_its_schedule_in_one_program(rule):
    _, _, step, start, steps = run(rule)
    stages = [jaxcomp.progress(state).stage_name for _, state, _ in steps]
    assert stages == ["warm-up"] * 3 + ["projection"] * 8 + ["pruning"] * 13 + ["cool-down"] * 36
    dead = [sum(dead_channels(params["model"])) for params, _, _ in steps]
    logged = [round(20 * float(jaxcomp.progress(state).sparsity)) for _, state, _ in steps]
    assert logged == [0] * 14 + [3] * 4 + [7] * 5 + [11] * 37
    # The published fade may reach zero before its period closes.
    assert dead == logged if rule == "fisher" else dead[23:] == logged[23:]
    assert step._cache_size() == 1
    chex.assert_trees_all_equal_shapes_and_dtypes(steps[-1][:2], start)
    assert steps[-1][2] < 0.2 * steps[0][2]


@pytest.mark.parametrize("rule", RULES)
def test_widths_fall_into_their_ranges_and_then_freeze(rule):
    apply, groups, _, _, steps = run(rule)
    logs = [jaxcomp.progress(state) for _, state, _ in steps]
    for log, ceiling in zip(logs[3:], [14, 14, 12, 12, 10, 10] + [8] * 51, strict=True):
        assert all(3 <= bits <= ceiling for bits in log.weight_bits.values())
    assert all(4 <= bits <= 6 for log in logs[9:] for bits in log.activation_bits.values())
    for log in logs[23:]:
        chex.assert_trees_all_equal(log[1:], logs[-1][1:])
    for params, _, _ in steps:
        assert all(scalar > 0 for scalar in jax.tree.leaves(params["quant"]))

    params = steps[-1][0]
    small = jaxcomp.pack(*jaxcomp.shrink(apply, params, groups))
    summary = jaxcomp.summary(*small, X)
    assert all(row.weight_bits <= logs[-1].weight_bits[row.name] for row in summary.layers)
    assert {row.name: row.activation_bits for row in summary.layers} == logs[-1].activation_bits
    assert summary.macs / summary.original_macs == pytest.approx(float(logs[-1].macs))
    assert_close(jax.jit(small[0])(small[1], X), jax.jit(apply)(params, X))


def costs(apply, params):
    summary = jaxcomp.summary(apply, params, X)
    return [(row.width, row.weight_bits, row.activation_bits) for row in summary.layers]


@pytest.mark.parametrize("rule", RULES)
def test_shrink_refuses_a_run_that_stopped_early(rule):
    apply, groups, _, _, steps = run(rule)
    for stop, reason in ((2, "has 1[67] bits, not"), (20, "groups are zero, and sparsity=0.55")):
        params, state, _ = steps[stop - 1]
        with pytest.raises(ValueError, match=f"{reason}.*MultiSteps"):
            jaxcomp.shrink(apply, params, groups)
        with pytest.raises(ValueError, match=f"applied {stop} updates, and needs 24"):
            jaxcomp.shrink(apply, params, groups, opt_state=state)
    with pytest.raises(ValueError, match="before the end of pruning"):
        jaxcomp.shrink(apply, params, jaxcomp.find_groups(apply, params, X))
    if rule == "fisher":
        small = jaxcomp.shrink(apply, params, groups, unfinished=True)
        assert sum(width for width, *_ in costs(*small)[:2]) == 20 - 7


def test_an_average_is_cut_as_the_run_chose():
    apply, groups, _, _, steps = run("fisher")
    params, state, _ = steps[-1]
    average = jax.tree.map(lambda *all: np.mean(all, 0), *(params for params, _, _ in steps))
    with pytest.raises(ValueError, match="opt_state="):
        jaxcomp.shrink(apply, average, groups)
    # As in another process, these groups know of no run.
    fresh = jaxcomp.find_groups(apply, params, X)
    small = jaxcomp.shrink(apply, average, fresh, opt_state=state)
    kept, log = params["model"]["fc1"]["b"] != 0, jaxcomp.progress(state)
    assert_close(small[1]["model"]["fc1"]["b"], average["model"]["fc1"]["b"][kept], 0)
    widths = [12, 8, 2] - np.array([*dead_channels(params["model"]), 0])
    bits = log.weight_bits.values(), log.activation_bits.values()
    assert costs(*small) == list(zip(widths, *bits, strict=True))

    # A long average has forgotten the first groups to go, but not quite the last.
    faded = jax.tree.map(lambda last, early: last + 1e-20 * early, params, steps[20][0])
    assert costs(*jaxcomp.shrink(apply, faded, groups)) == costs(*small)
    with pytest.raises(ValueError, match="4 groups are almost zero"):
        jaxcomp.shrink(apply, faded, fresh)
    with pytest.raises(ValueError, match="holds 2"):
        jaxcomp.shrink(apply, average, groups, opt_state=(state, state))
    with pytest.raises(ValueError, match="run on 20 groups"):
        others = jaxcomp.find_groups(apply, params, X, exclude="fc1")
        jaxcomp.shrink(apply, average, others, opt_state=state)


@pytest.mark.parametrize("inside", [True, False])
def test_schedule_free(inside):
    apply, params = jaxcomp.fake_quantize(mlp, mlp_params(4, 16, 2), X)
    groups = jaxcomp.find_groups(apply, params, X)
    geta = functools.partial(jaxcomp.geta, groups=groups, steps=200, macs=0.51, bits=6)
    free, adam = (
        functools.partial(optax.contrib.schedule_free, learning_rate=0.03),
        optax.adam(0.03, 0),
    )
    tx = geta(free(adam)) if inside else free(geta(adam))
    steps = history(regression_step(apply, tx, X, Y), params, tx.init(params), 200)
    params, state, _ = steps[-1]
    evaluated = optax.contrib.schedule_free_eval_params
    if inside:
        params = params | {"model": evaluated(state.inner_state, params["model"])}
    else:
        params = evaluated(state, params)
    small, small_params = jaxcomp.shrink(apply, params, groups, opt_state=state)
    assert costs(small, small_params) == [(8, 6, 32), (2, 6, 32)]
    loss = np.mean((jax.jit(small)(small_params, X) - Y) ** 2)
    trained = np.mean([step[2] for step in steps[-20:]])  # Rounding moves one step's by a tenth.
    assert loss < 1.15 * trained < 0.15 * steps[0][2]


@pytest.mark.parametrize("unit", ["sparsity", "macs"])
def test_runs_on_the_same_groups_each_have_their_budget(unit):
    params = mlp_params(4, 20, 2)
    groups, runs = jaxcomp.find_groups(mlp, params, X), []
    for gone, periods in ((4, 1), (16, 2)):
        share = {unit: gone / 20 if unit == "sparsity" else 1.01 - gone / 20}
        tx = jaxcomp.prune(optax.sgd(0), groups, steps=periods, pruning_steps=periods, **share)
        runs.append(history(regression_step(mlp, tx, X, Y), params, tx.init(params), periods))
    loose, tight = runs
    assert jaxcomp.shrink(mlp, loose[-1][0], groups)[1]["fc1"]["b"].shape == (16,)
    assert jaxcomp.shrink(mlp, tight[-1][0], groups)[1]["fc1"]["b"].shape == (4,)
    with pytest.raises(ValueError, match=f"not where the run was to end.*{unit}="):
        jaxcomp.shrink(mlp, tight[0][0], groups)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("saved", [1, 6, 16, 30])
def test_a_run_resumes_bit_for_bit(tmp_path, rule, saved):
    _, _, step, start, steps = run(rule)
    ocp.save(tmp_path / "run", steps[saved][:2])
    target = jax.tree.map(lambda x: np.empty(x.shape, x.dtype), start)
    restored = jax.tree.map(jnp.asarray, ocp.load(tmp_path / "run", target))
    chex.assert_trees_all_equal(history(step, *restored, 59 - saved)[-1], steps[-1])


def prune_for(steps, params, inner, wrap=lambda tx: tx, apply=mlp, **options):
    groups = jaxcomp.find_groups(apply, params, X, state=options.pop("state", None))
    tx = wrap(jaxcomp.prune(inner, groups, steps=options.pop("length", steps), **options))
    return history(regression_step(apply, tx, X, Y), params, tx.init(params), steps)


@pytest.mark.parametrize(
    ("inner", "rule", "dtype"),
    [
        (optax.sgd(0.05), "fisher", jnp.float32),
        (optax.sgd(0.05, 0.9), "published", jnp.float32),
        (optax.adam(0.01), "fisher", jnp.bfloat16),
    ],
)
def test_exactly_three_of_ten_go(inner, rule, dtype):
    params = jax.tree.map(lambda x: jnp.asarray(x, dtype), mlp_params(4, 10, 2))
    final = prune_for(12, params, inner, sparsity=0.3, rule=rule)[-1][0]
    assert dead_channels(final) == [3]
    assert final["fc1"]["w"].dtype == dtype


def test_the_fade_is_linear_and_ends_on_the_last_step_of_its_period():
    params = mlp_params(4, 2, 2)
    stages = {"warmup_steps": 1, "pruning_steps": 4, "pruning_periods": 1}
    steps = prune_for(6, params, optax.sgd(0.0), sparsity=0.5, **stages)
    shares = np.sort([p["fc1"]["b"] / params["fc1"]["b"] for p, _, _ in steps])
    assert_close(shares, np.array([[1, 0.75, 0.5, 0.25, 0, 0], [1] * 6]).T)


def test_the_default_rule_prunes_channels_that_do_nothing_however_large_they_are():
    params = mlp_params(4, 6, 2)
    params["fc1"]["w"][:, [1, 4]] *= 10
    params["fc2"]["w"][[1, 4]] *= 1e-4
    final = prune_for(3, params, optax.sgd(0.0), sparsity=1 / 3)[-1][0]
    assert np.flatnonzero(final["fc1"]["b"] == 0).tolist() == [1, 4]


def test_without_pruning_the_inner_optimizer_is_untouched():
    params, inner = mlp_params(4, 6, 2), optax.adamw(0.01)
    expected = history(regression_step(mlp, inner, X, Y), params, inner.init(params), 5)
    assert_close(prune_for(5, params, inner, sparsity=0)[-1][0], expected[-1][0], 1e-6)


def test_wrappers_count_applied_updates():
    def wrap(tx):
        return optax.apply_if_finite(optax.MultiSteps(tx, 2).gradient_transformation(), 3)

    inner = optax.inject_hyperparams(optax.adam)(0.01)
    stages = {"length": 4, "warmup_steps": 1, "pruning_steps": 2, "pruning_periods": 1}
    steps = prune_for(8, mlp_params(4, 10, 2), inner, wrap, **stages)
    assert [dead_channels(params) for params, _, _ in steps] == [[0]] * 5 + [[5]] * 3
    assert str(jaxcomp.progress(steps[-1][1])) == "cool-down, 50% pruned, 50% of MACs left"


def test_state_and_frozen_layers_do_not_move():
    def apply(params, x):
        hidden = (x @ params["fc1"]["w"] - params["mean"]) * params["fc1"]["b"]
        return hidden @ params["fc2"]["w"]

    params = {**mlp_params(4, 6, 2), "mean": normal(0, 6)}
    inner = optax.selective_transform(
        optax.adamw(0.1, weight_decay=1), freeze_mask={"fc1": False, "fc2": True, "mean": False}
    )
    state = {"fc1": False, "fc2": False, "mean": True}
    final = prune_for(5, params, inner, apply=apply, state=state)[-1][0]
    assert dead_channels({"fc1": final["fc1"], "fc2": None}) == [3]
    chex.assert_trees_all_equal((final["mean"], final["fc2"]), (params["mean"], params["fc2"]))


@pytest.mark.parametrize("rule", RULES)
def test_the_inner_optimizer_sees_only_the_model_and_buffers_can_be_donated(rule):
    floats = jax.device_put(mlp_params(4, 10, 2))
    # The one prunable family has no quantizer.
    apply, params = jaxcomp.fake_quantize(mlp, floats, X, exclude="fc1")
    groups = jaxcomp.find_groups(apply, params, X)
    tx = jaxcomp.geta(optax.adam(0.01), groups, steps=5, bits=5, rule=rule)
    state = tx.init(params)
    assert jax.tree.structure(state.inner_state[0].mu) == jax.tree.structure(floats)
    step = jax.jit(regression_step(apply, tx, X, Y), donate_argnums=(0, 1))
    params, state, _ = history(step, params, state, 5)[-1]
    assert dead_channels(params["model"]) == [5]
    assert jaxcomp.progress(state).weight_bits == {"fc2/w": 5}


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_data_parallel_run_matches_one_device(axis_type):
    apply, params = jaxcomp.fake_quantize(
        mlp, mlp_params(4, 8, 2), X, activations=jaxcomp.LearnedBits()
    )
    groups = jaxcomp.find_groups(apply, params, X)
    tx = jaxcomp.geta(optax.sgd(0.05), groups, steps=4, bits=12)

    def train(params, x, y):
        step = jax.jit(lambda p, s, x, y: regression_step(apply, tx, x, y)(p, s))
        return history(lambda p, s: step(p, s, x, y), params, tx.init(params), 4)[-1][0]

    expected = train(params, X, Y)
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (axis_type,))):
        params = jax.device_put(params, jax.P())
        x, y = jax.device_put((X, Y), jax.P("data"))
        actual = train(params, x, y)
        small, small_params = jaxcomp.pack(*jaxcomp.shrink(apply, actual, groups))
        output = jax.jit(small)(small_params, x)
    assert_close(actual["model"], expected["model"], 1e-2)
    assert_close(output, jax.jit(apply)(expected, X), 1e-2)


def test_sharded_weights_train_shrink_and_pack_on_explicit_axes():
    def apply(params, x):
        hidden = jax.nn.relu(x @ params["fc1"]["w"])
        return jnp.dot(hidden, params["fc2"]["w"], out_sharding=jax.P())

    with jax.set_mesh(jax.make_mesh((4,), ("model",))):
        params = {"fc1": {"w": normal(0, 4, 8)}, "fc2": {"w": normal(1, 8, 2)}}
        specs = {"fc1": {"w": jax.P(None, "model")}, "fc2": {"w": jax.P("model", None)}}
        apply, params = jaxcomp.fake_quantize(apply, jax.device_put(params, specs), X)
        groups = jaxcomp.find_groups(apply, params, X)
        tx = jaxcomp.geta(optax.sgd(0.01), groups, steps=2, sparsity=0.4, bits=4)
        params = history(regression_step(apply, tx, X, Y), params, tx.init(params), 2)[-1][0]
        assert params["model"]["fc1"]["w"].sharding.spec == specs["fc1"]["w"]
        packed = jaxcomp.pack(apply, params)[1]["model"]["fc1"]["w"]
        assert packed.shape == (4, 8) and packed.words.sharding.spec == jax.P("model")
        small, narrow = jaxcomp.shrink(apply, params, groups)
        # Five channels do not divide among four devices, but four inputs do.
        assert narrow["model"]["fc1"]["w"].sharding.spec == jax.P("model", None)
        gradients = jax.jit(jax.grad(lambda p: small(p, X).sum()))(narrow)
        assert gradients["model"]["fc1"]["w"].sharding.spec == jax.P("model", None)
        small, small_params = jaxcomp.pack(small, narrow)
        assert small_params["model"]["fc1"]["w"].shape == (4, 5)
        assert_close(jax.jit(small)(small_params, X), jax.jit(apply)(params, X))


def test_a_bad_gradient_that_the_inner_optimizer_skips_poisons_nothing():
    apply, params = jaxcomp.fake_quantize(mlp, mlp_params(4, 6, 2), X)
    inner = optax.apply_if_finite(optax.sgd(0.1), 5)
    tx = jaxcomp.geta(inner, jaxcomp.find_groups(apply, params, X), steps=20)
    gradients = jax.tree.map(lambda leaf: jnp.full_like(leaf, jnp.inf), params)
    chex.assert_tree_all_finite(jax.jit(tx.update)(gradients, tx.init(params), params))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "steps must be"),
        ({"steps": 1e3}, "fixed integer"),
        ({"pruning_steps": 0}, "pruning_steps must be"),
        ({"pruning_steps": 3, "pruning_periods": 4}, "4 pruning_periods do not fit"),
        ({"projection_steps": 0, "projection_periods": 2}, "2 projection_periods do not fit"),
        ({"warmup_steps": 90}, "more than steps=100"),
        ({"bits": (8, 4)}, "lowest, highest"),
        ({"activation_bits": (1, 4)}, "activation_bits must be"),
        ({"mean_bits": 3}, "under the lowest width"),
        ({"mean_bits": 5, "rule": "published"}, "needs rule"),
        ({"sparsity": 50}, "allows 0 to 0.9"),
        ({"sparsity": 0.5, "multiple_of": 8}, "allows 0 to 0.2"),
        ({"macs": 0.01}, "allows 0.101 to 1"),
        ({"macs": 0.5, "sparsity": 0.5}, "not sparsity and macs"),
        ({"rule": "best"}, "rule must be"),
    ],
)
def test_bad_settings_are_refused_before_training(options, message):
    apply, params = jaxcomp.fake_quantize(mlp, mlp_params(4, 10, 2), X)
    groups = jaxcomp.find_groups(apply, params, X)
    with pytest.raises(ValueError, match=message):
        jaxcomp.geta(optax.sgd(0.1), groups, **{"steps": 100, **options}).init(params)


def test_misuse_is_named():
    params = mlp_params(4, 10, 2)
    groups = jaxcomp.find_groups(mlp, params, X)
    with pytest.raises(ValueError, match="use prune"):
        jaxcomp.geta(optax.sgd(0.1), groups, steps=9).init(params)
    tx = jaxcomp.prune(optax.sgd(0.1), groups, steps=9)
    with pytest.raises(ValueError, match="need the parameters"):
        tx.update(params, tx.init(params))
    with pytest.raises(ValueError, match="masks inside"):
        optax.masked(tx, {"fc1": False, "fc2": True}).init(params)
    with pytest.raises(ValueError, match="found 0"):
        jaxcomp.progress(optax.sgd(0.1).init(params))
    with pytest.raises(TypeError, match="inner must be an optimizer"):
        jaxcomp.prune(optax.sgd, groups, steps=9)
    with pytest.raises(ValueError, match="state takes True and False"):
        jaxcomp.find_groups(mlp, params, X, state="fc1")
    _, params = jaxcomp.fake_quantize(mlp, params, X)
    for search in (optax.lbfgs(), optax.scale_by_backtracking_linesearch(3)):
        with pytest.raises(ValueError, match="inner optimizer has a line search"):
            jaxcomp.geta(search, groups, steps=9).init(params)
    tx = jaxcomp.geta(optax.lookahead(optax.sgd(0.1), 2, 0.5), groups, steps=9)
    with pytest.raises(ValueError, match="sees only the model's own parameters"):
        jax.eval_shape(lambda p: tx.update(p, tx.init(p), p), params)
    tx = jaxcomp.geta(optax.lbfgs(0.1, linesearch=None), groups, steps=9)
    jax.eval_shape(lambda p: tx.update(p, tx.init(p), p), params)
    with pytest.warns(UserWarning, match="activation_bits has no effect"):
        jaxcomp.geta(optax.sgd(0.1), groups, steps=20, activation_bits=8).init(params)
