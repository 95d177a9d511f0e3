import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcomp
from jaxcomp import coreset
from tests.toys import normal

STUDENT, TEACHER = np.log([[0.7, 0.2, 0.1]]), np.log([[0.5, 0.4, 0.1]])


def test_values_worked_by_hand():
    assert coreset.error_vector_scores(STUDENT, np.array([1])) == pytest.approx(1.06771, 1e-5)
    assert coreset.disagreement_scores(STUDENT, TEACHER) == pytest.approx(0.28284, 1e-4)
    assert jaxcomp.distillation_loss(STUDENT, TEACHER) == pytest.approx(1.05237, 1e-5)


@pytest.mark.parametrize(
    ("schedule", "weight"),
    [
        (None, 0.5**0.5),
        ("cosine_squared", 0.5),
        ("linear", 0.5),
        ("quadratic", 0.75),
        ("sqrt", 1 - 0.5**0.5),
        (1, 1),
    ],
)
def test_schedules_half_way(schedule, weight):
    options = {"fraction": 1, "epochs": 10, "teacher": TEACHER, "method": "acs"}
    chooser = coreset.Coreset(lambda _, x: x, STUDENT, [1], schedule=schedule, **options)
    assert chooser.scores((), 5) == pytest.approx(weight * 1.06771 + (1 - weight) * 0.28284, 1e-4)


def test_disagreement_is_the_size_of_the_gradient_and_the_teacher_gets_none():
    own, theirs = normal(0, 8, 5), normal(1, 8, 5)
    grads = jax.grad(lambda *both: jaxcomp.distillation_loss(*both).sum(), (0, 1))(own, theirs)
    expected = np.linalg.norm(grads[0], axis=1)
    np.testing.assert_allclose(coreset.disagreement_scores(own, theirs), expected, 1e-5)
    assert not grads[1].any()


def test_temperature_and_masked_classes():
    assert jaxcomp.distillation_loss(2 * STUDENT, 2 * TEACHER, 2) == pytest.approx(4.2095, 1e-4)
    masked = jnp.array([0, 0, -jnp.inf], jnp.bfloat16)
    assert jaxcomp.distillation_loss(masked, masked) == pytest.approx(np.log(2))


def test_baselines():
    correct = np.array([[1, 0, 1, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 1, 0, 0]], bool)
    assert coreset.forgetting_scores(correct).tolist() == [0, 1, 2, 4]
    features, labels = np.array([[-5, 100, 1, 101, 4, 105]]).T, [0, 7, 0, 7, 0, 7]
    assert coreset.select(coreset.moderate_scores(features, labels), labels, 1 / 3).tolist() == [
        1,
        4,
    ]


@pytest.mark.parametrize("seed", range(20))
def test_each_class_keeps_its_share_of_its_best(seed):
    rng = np.random.default_rng(seed)
    size, fraction = rng.integers(20, 200), rng.uniform(0.1, 0.7)
    labels, scores = rng.geometric(0.3, size), rng.integers(5, size=size)
    exclude = rng.integers(size, size=seed % 5)
    chosen = coreset.select(scores, labels, fraction, exclude=exclude).tolist()
    assert chosen == sorted(set(chosen)) and len(chosen) == round(fraction * size)
    pool = sorted(set(range(size)) - set(exclude), key=lambda i: (-scores[i], i))
    for label in set(labels):
        members, kept = ([i for i in each if labels[i] == label] for each in (pool, chosen))
        assert abs(len(kept) - len(members) * len(chosen) / len(pool)) < 1
        assert kept == sorted(members[: len(kept)])


def test_what_would_give_a_plausible_wrong_answer_is_refused():
    logits, labels = normal(0, 8, 3), np.arange(8) % 3
    with pytest.raises(ValueError, match="one for each row"):
        coreset.error_vector_scores(logits, labels[:, None])
    assert np.isnan(coreset.error_vector_scores(logits[:3], [-1, 2, 3])).tolist() == [1, 0, 1]
    with pytest.raises(ValueError, match="the teacher's are"):
        coreset.disagreement_scores(logits, logits[0])
    with pytest.raises(ValueError, match="one class"):
        jaxcomp.distillation_loss(logits[:, :1], logits[:, :1])
    with pytest.raises(ValueError, match="probabilities"):
        coreset.find_suspects(jax.nn.softmax(logits), (), labels)
