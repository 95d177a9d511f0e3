"""How much each example matters. `select` keeps the highest scores."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.coreset.checks import as_labels
from jaxcomp.distill import check_pair

# The weight of the error-vector score, given the share of the run that is done.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "cosine": lambda done: math.cos(math.pi * done / 2),
    "cosine_squared": lambda done: math.cos(math.pi * done / 2) ** 2,
    "linear": lambda done: 1 - done,
    "quadratic": lambda done: 1 - done**2,
    "sqrt": lambda done: 1 - math.sqrt(done),
}


def _softmax(logits: Any) -> jax.Array:
    return jax.nn.softmax(jnp.asarray(logits, jnp.float32))


def error_vector_scores(logits: Any, labels: Any) -> jax.Array:
    """Returns the distance from each softmax to its one-hot label.

    This is the norm of the label loss's gradient at the logits. After a few epochs on all the data
    it is the EL2N baseline (Paul et al., arXiv 2107.07075). A label that is no class scores NaN.

    Examples:
      >>> scores = jaxcomp.coreset.error_vector_scores(apply(params, x), labels)
    """
    if np.shape(labels) != logits.shape[:-1]:
        raise ValueError(f"labels are {np.shape(labels)}, not one for each row of {logits.shape}.")
    hot = jax.nn.one_hot(labels, logits.shape[-1])
    return jnp.where(hot.any(-1), jnp.linalg.norm(_softmax(logits) - hot, axis=-1), jnp.nan)


def disagreement_scores(logits: Any, teacher_logits: Any) -> jax.Array:
    """Returns the distance between the two softmaxes: the norm of distillation's gradient.

    Examples:
      >>> scores = jaxcomp.coreset.disagreement_scores(apply(params, x), teacher(x))
    """
    check_pair(logits, teacher_logits)
    return jnp.linalg.norm(_softmax(logits) - _softmax(teacher_logits), axis=-1)


def forgetting_scores(correct: Any) -> np.ndarray:
    """Counts how often each example went from right to wrong (Toneva et al., arXiv 1812.05159).

    `correct` is [visits, examples], from a run on all the data. Those never right come first.

    Examples:
      >>> jaxcomp.coreset.forgetting_scores([[True, True], [False, True]]).tolist()
      [1, 0]
    """
    correct = np.asarray(correct)
    if correct.ndim != 2 or len(correct) < 2 or correct.dtype != bool:
        raise ValueError(
            "correct must be booleans as [visits, examples], with two visits or more, "
            f"not {correct.dtype}{[*correct.shape]}."
        )
    return np.where(correct.any(0), (correct[:-1] & ~correct[1:]).sum(0), len(correct))


def moderate_scores(features: Any, labels: Any) -> np.ndarray:
    """Favours examples at the median distance from their class's mean (Xia et al., ICLR 2023).

    `features` is [examples, width], usually the input of the last layer.

    Examples:
      >>> scores = jaxcomp.coreset.moderate_scores(x, labels)
    """
    features, labels = np.asarray(features), as_labels(labels)
    if features.ndim != 2 or len(features) != len(labels):
        raise ValueError(f"features are {features.shape}, not ({len(labels)}, width).")
    scores = np.zeros(len(labels))
    for members in np.split(np.argsort(labels), np.cumsum(np.unique_counts(labels).counts)[:-1]):
        own = features[members].astype(np.float64)
        distance = np.linalg.norm(own - own.mean(0), axis=1)
        scores[members] = -abs(distance - np.median(distance))
    return scores
