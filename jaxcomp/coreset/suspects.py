"""Finds the labels that a teacher doubts."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.coreset import teacher as teachers
from jaxcomp.coreset.checks import as_labels, check_finite, check_logits
from jaxcomp.distill import Reader, Teacher

_SHOWN = 10
_THRESHOLD = 3.0


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Suspects:
    """Examples whose label may be wrong, the most doubtful first. It prints the first few.

    Attributes:
      indices: their places in the data, for `exclude=`.
      labels: the labels that they have.
      predictions: the teacher's classes.
      probabilities: what the teacher gives each one's label.
    """

    indices: np.ndarray
    labels: np.ndarray
    predictions: np.ndarray
    probabilities: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)

    def __repr__(self) -> str:
        rows = zip(*(column[:_SHOWN] for column in dataclasses.astuple(self)), strict=True)
        lines = [f"  example {i}: labelled {a} ({p:.1e}), predicted {b}" for i, a, b, p in rows]
        return "\n".join([f"{len(self)} suspect labels", *lines, *["  ..."] * (len(self) > _SHOWN)])


def find_suspects(
    teacher: Teacher | np.ndarray,
    inputs: Any,
    labels: Any,
    *,
    threshold: float | None = None,
    batch_size: int = 256,
    sharding: jax.NamedSharding | None = None,
) -> Suspects:
    """Lists the examples whose label a teacher doubts.

    The teacher must not have learned the wrong labels by heart, so stop its training early.

    Args:
      teacher: a `jaxcomp.Teacher`, or its logits for every example.
      inputs: as for `Coreset`, as are `labels`, `batch_size` and `sharding`.
      threshold: a label is suspect if its probability is under this many times that of the
        likeliest other class. Lower it to list fewer right labels, and miss more wrong ones.
        By default it is 3, or less for a teacher that is seldom that sure.

    Examples:
      >>> suspects = jaxcomp.coreset.find_suspects(teacher, x, labels)
    """
    if threshold is not None and not 0 < threshold < np.inf:
        raise ValueError(f"threshold must be a number above 0, not {threshold}.")
    if teacher is None:
        raise TypeError("find_suspects needs a teacher: a jaxcomp.Teacher or its logits.")
    labels = as_labels(labels)
    model, cached = teachers.split(teacher, len(labels))
    reader = Reader.of(inputs if model else (), len(labels), batch_size, sharding)

    def judge(model: Teacher | None, arguments: tuple[Any, ...], rows: Any) -> Any:
        logits = model(*arguments) if model else rows[1]
        check_logits(logits, "The teacher", reader.batch_size, labels.max())
        chances = jax.nn.softmax(logits.astype(jnp.float32))
        own = chances * jax.nn.one_hot(rows[0], logits.shape[1])
        return own.sum(1), (chances - own).max(1), chances.argmax(1)

    own, rival, predictions = reader.map(reader.compile(judge), model, (labels, cached))
    check_finite(own)
    found = np.flatnonzero(own < (threshold or _default_threshold(own, rival)) * rival)
    found = found[np.argsort(own[found], stable=True)]
    return Suspects(found, labels[found], predictions[found], own[found])


def _default_threshold(own: np.ndarray, rival: np.ndarray) -> float:
    """At most halfway, in log odds, to the median of the labels that the teacher agrees with."""
    agrees = own > rival
    odds = own[agrees] / np.maximum(rival[agrees], 1e-30)
    return min(_THRESHOLD, float(np.sqrt(np.median(odds)))) if agrees.any() else _THRESHOLD
