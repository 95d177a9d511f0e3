import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from orbax.checkpoint import v1 as ocp

import jaxcomp
from jaxcomp.coreset import Coreset, find_suspects
from tests.toys import LinenNet, assert_close, mlp, mlp_params, normal, random_variables

X, FLOATS = normal(0, 203, 6), mlp_params(6, 16, 3)
LOGITS = 8 * np.asarray(mlp(FLOATS, X))
Y = LOGITS.argmax(1)


def make(inputs=X, labels=Y, apply=mlp, **options):
    usual = {"fraction": 0.3, "epochs": 6, "every": 2, "teacher": LOGITS, "batch_size": 50}
    return Coreset(apply, inputs, labels, **usual | options)


def first(coreset, params=FLOATS):
    return coreset.update(coreset.init(), params, 0).indices.tolist()


def test_the_teacher_is_the_float_model_and_outlives_donation():
    apply, params = jaxcomp.fake_quantize(
        mlp, jax.device_put(FLOATS), X, weights=jaxcomp.LSQ(2), activations=jaxcomp.LSQ(2)
    )
    teacher = jaxcomp.Teacher(apply, params)
    jax.tree.map(lambda leaf: leaf.delete(), params)
    called = jax.jit(lambda teacher, x: teacher(x))(teacher, X)
    assert_close([called, teacher.predict(X, batch_size=50)], [LOGITS / 8] * 2)


def test_the_teacher_of_a_linen_model():
    x = normal(0, 5, 4, 4, 2)
    variables = random_variables(LinenNet(), x)
    model, quantized = jaxcomp.linen.fake_quantize(LinenNet(), variables, x, weights=jaxcomp.LSQ(2))
    assert_close(jaxcomp.Teacher(model.apply, quantized).predict(x), LinenNet().apply(variables, x))


@pytest.mark.nnx
def test_an_nnx_model():
    from flax import nnx

    floats = nnx.Linear(6, 3, rngs=nnx.Rngs(0))
    model = jaxcomp.nnx.fake_quantize(floats, X, weights=jaxcomp.LSQ(2))
    teacher = jaxcomp.Teacher(lambda model, x: model(x), model)
    scores = make(apply=lambda model, x: model(x), teacher=teacher).scores(model, 0)
    assert_close(scores, jaxcomp.coreset.disagreement_scores(model(X), floats(X)))


@pytest.mark.nnx
def test_an_nnx_model_in_training_is_read_in_evaluation_mode_and_left_as_it_was():
    from flax import nnx

    rngs = nnx.Rngs(0)
    dense, norm = nnx.Linear(6, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs)
    floats = nnx.Sequential(dense, norm, nnx.Dropout(0.5, rngs=rngs))
    model = jaxcomp.nnx.fake_quantize(floats, X, weights=jaxcomp.LSQ(2))
    teacher = jaxcomp.Teacher(lambda model, x: model(x), model)
    assert_close(teacher.predict(X), norm(dense(X), use_running_average=True))
    scores = make(apply=lambda model, x: model(x), teacher=teacher).scores(model, 0)
    assert not model.model.layers[2].deterministic
    model.eval()
    assert_close(scores, jaxcomp.coreset.disagreement_scores(model(X), teacher.predict(X)))


def test_a_source_is_never_asked_for_an_index_twice():
    def read(indices):
        assert (np.diff(indices) > 0).all()
        return X[indices]

    assert_close(
        jaxcomp.Teacher(mlp, FLOATS).predict(read, size=len(X), batch_size=7), mlp(FLOATS, X)
    )


def test_all_but_the_excluded_and_no_state_from_before_them():
    assert first(make(fraction=1, exclude=[0, 1])) == [*range(2, len(X))]
    with pytest.raises(ValueError, match="exclude"):
        make(exclude=[0]).update(make().init(), FLOATS, 0)


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_every_way_to_give_the_data_gives_one_subset(kind):
    mesh, sizes = jax.make_mesh((jax.device_count(),), ("d",), (kind,)), []

    def read(indices):
        sizes.append(len(indices))
        return X[indices]

    live = jaxcomp.Teacher(lambda params, x: 8 * mlp(params, x), FLOATS)
    expected = first(make())
    assert first(make(read, teacher=live)) == expected and max(sizes) == 50
    assert first(make((X, X), apply=lambda p, a, b: mlp(p, (a + b) / 2))) == expected
    assert first(make({"x": jnp.array(X)}, apply=lambda p, b: mlp(p, b["x"]))) == expected
    assert first(make(teacher=live, sharding=jax.NamedSharding(mesh, jax.P("d")))) == expected
    with jax.set_mesh(mesh):
        assert first(make(sharding=jax.NamedSharding(mesh, jax.P("d", None)))) == expected
    seven = jax.make_mesh((7,), ("d",), (kind,))  # It divides the number of examples.
    assert first(make(jax.device_put(X, jax.NamedSharding(seven, jax.P("d"))))) == expected


def test_it_chooses_on_time_and_traces_once():
    traces = []

    def counted(params, x):
        traces.append(1)
        return mlp(params, x)

    for method, distinct in {"sampled": 3, "acs": 3, "redrawn": 3, "random": 1}.items():
        coreset, subsets = make(apply=counted, method=method), []
        state = coreset.init()
        for epoch in range(6):
            state = coreset.update(state, mlp_params(6, 16, 3, seed=epoch), epoch)
            rows = coreset.batches(state, epoch, 20)
            assert rows.shape == (3, 20) and len(set(rows.flat) & set(state.indices)) == 60
            subsets.append(tuple(state.indices))
        assert subsets[::2] == subsets[1::2] and len(set(subsets)) == distinct
        assert (len(coreset), coreset.steps(20)) == (61, 18)
    assert len(traces) == 2


def test_sampling_follows_the_scores():
    logits = np.repeat(np.log([[0.9, 0.1], [0.7, 0.3]]), 5000, 0)
    coreset = make(logits, np.zeros(10_000, int), lambda _, x: x, teacher=None, fraction=0.1)
    assert 0.68 < np.mean(np.array(first(coreset)) >= 5000) < 0.76


def test_a_run_under_geta_resumes_between_choices(tmp_path):
    apply, params = jaxcomp.fake_quantize(mlp, FLOATS, X)
    coreset = make(apply=apply)
    groups = jaxcomp.find_groups(apply, params, X)
    tx = jaxcomp.geta(optax.adam(1e-2), groups, steps=coreset.steps(10), sparsity=0.25)

    @jax.jit
    def step(params, state, x, targets):
        grads = jax.grad(lambda p: jaxcomp.distillation_loss(apply(p, x), targets).mean())(params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    def run(coreset, params, state, subset, epochs):
        for epoch in epochs:
            subset = coreset.update(subset, params, epoch)
            for rows in coreset.batches(subset, epoch, 10):
                params, state = step(params, state, X[rows], LOGITS[rows])
        return params, state, subset

    start = params, tx.init(params), coreset.init()
    whole = run(coreset, *start, range(6))
    ocp.save(tmp_path / "run", run(coreset, *start, range(3)))
    restored = ocp.load(tmp_path / "run", start)
    assert_close(run(make(apply=apply), *restored, range(3, 6)), whole, 0)
    assert jaxcomp.progress(whole[1]).sparsity == 0.25
    with pytest.raises(ValueError, match="other labels"):
        make(labels=Y[::-1]).update(restored[2], FLOATS, 3)


def test_wrong_labels_are_listed_and_never_chosen():
    wrong = np.arange(0, 200, 10)
    labels = np.where(np.isin(np.arange(len(Y)), wrong), LOGITS.argmin(1), Y)
    suspects = find_suspects(jaxcomp.Teacher(mlp, FLOATS), X, labels, threshold=1, batch_size=64)
    assert sorted(suspects.indices) == [*wrong] and (np.diff(suspects.probabilities) >= 0).all()
    assert (suspects.predictions == Y[suspects.indices]).all()
    assert repr(suspects).startswith(f"20 suspect labels\n  example {suspects.indices[0]}:")
    with pytest.warns(UserWarning, match="collects wrong labels"):
        assert len(set(first(make(labels=labels, teacher=None, method="acs"))) & set(wrong)) > 15
    filtered = make(labels=labels, teacher=None, method="acs", exclude=suspects.indices)
    assert not set(first(filtered)) & set(wrong)


@pytest.mark.parametrize("share", [0.1, 0.3])
def test_the_default_finds_wrong_labels_that_the_teacher_half_believes(share):
    """The teacher is the exact posterior of the noisy labels, for four Gaussian classes."""
    rng = np.random.default_rng(0)
    truth = rng.integers(4, size=2000)
    clean = np.exp(2 * (2 * np.eye(4)[truth] + normal(0, 2000, 4)))
    logits = np.log((1 - share) * clean + share * np.roll(clean, 1, 1))
    wrong = rng.random(2000) < share
    labels = (truth + wrong) % 4
    listed = np.isin(np.arange(2000), find_suspects(logits, (), labels, batch_size=2000).indices)
    disputed = logits.argmax(1) != labels
    assert listed[wrong].mean() > max(0.93, disputed[wrong].mean()) and listed[~wrong].mean() < 0.35


def test_the_threshold_is_on_the_odds_against_the_likeliest_other_class():
    logits = np.log([[0.1, 0.6, 0.3], [0.3, 0.5, 0.2], [0.6, 0.3, 0.1], [0.8, 0.1, 0.1]])
    for threshold, count in {0.1: 0, 0.5: 1, 1: 2, 3: 3, 9: 4}.items():
        suspects = find_suspects(logits, (), np.zeros(4, int), threshold=threshold)
        assert suspects.indices.tolist() == [*range(count)]
    with pytest.raises(ValueError, match="above 0"):
        find_suspects(logits, (), np.zeros(4, int), threshold=np.nan)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fraction": 30}, "at most 1"),
        ({"fraction": 0.001}, "is 0"),
        ({"fraction": 0.999, "exclude": [3]}, "1 to 202"),
        ({"exclude": Y > 0}, "takes indices"),
        ({"every": 2.5}, "every must be"),
        ({"method": "el2n"}, "method must be"),
        ({"method": "acs", "schedule": "cos"}, "schedule must be"),
        ({"method": "redrawn", "schedule": "linear"}, "mixes two scores"),
        ({"labels": Y[1:]}, "differ in length"),
        ({"labels": np.eye(3)[Y]}, "argmax"),
        ({"labels": Y + 1}, "a label is 3"),
        ({"labels": Y - 1}, "count from 0"),
        ({"teacher": LOGITS[1:]}, "teacher's logits"),
        ({"teacher": mlp}, "takes a jaxcomp.Teacher"),
        ({"inputs": X.tolist()}, "not list"),
        ({"inputs": np.where(np.arange(203)[:, None] == 77, np.nan, X)}, "example 77"),
        ({"apply": lambda p, x: (mlp(p, x), {})}, "only logits"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        first(make(**options))
