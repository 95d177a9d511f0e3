"""Turns scores into indices, with a share for each class."""

from typing import Any

import numpy as np

from jaxcomp.coreset.checks import as_labels, check_finite

_FLOOR = 0.1  # of the mean score is added to each, so that learned examples come back at times


def eligible(exclude: Any, size: int) -> np.ndarray:
    """Returns the indices that `exclude` does not list."""
    exclude = np.asarray(exclude)
    if exclude.size and not (
        exclude.dtype.kind in "iu" and 0 <= exclude.min() <= exclude.max() < size
    ):
        raise ValueError(f"exclude takes indices from 0 to {size - 1}, such as suspects.indices.")
    return np.delete(np.arange(size), exclude.astype(int))


def count_of(fraction: float, size: int, available: int) -> int:
    if not 0 < fraction <= 1:
        raise ValueError(f"fraction must be above 0 and at most 1, not {fraction}.")
    if not 0 < (count := available if fraction == 1 else round(fraction * size)) <= available:
        raise ValueError(
            f"fraction={fraction} of {size} examples is {count}, outside 1 to {available}."
        )
    return count


def drawn(odds: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Returns scores, to keep the highest of which is to draw by the odds, without replacement."""
    return rng.gumbel(size=len(odds)) + np.log(odds + _FLOOR * odds.mean() + 1e-30)


def select(scores: Any, labels: Any, fraction: float, *, exclude: Any = ()) -> np.ndarray:
    """Returns the sorted indices of the highest scores in each class.

    Args:
      scores: one for each example. Of equal ones, the earlier is kept.
      labels: their classes, each of which keeps its share. None ranks all examples together.
      fraction: exactly `round(fraction * len(scores))` are kept, but 1 keeps all that are left.
      exclude: indices that are never chosen. Classes are weighed without them.

    Examples:
      >>> jaxcomp.coreset.select([0.1, 0.9, 0.8, 0.2], [0, 0, 1, 1], 0.5).tolist()
      [1, 2]
    """
    scores = np.asarray(scores, np.float64)
    labels = as_labels(np.zeros(len(scores), int) if labels is None else labels)
    if scores.shape != labels.shape:
        raise ValueError(f"scores are {scores.shape}, but labels are {labels.shape}.")
    pool = eligible(exclude, len(check_finite(scores)))
    count, sizes = count_of(fraction, len(scores), len(pool)), np.unique_counts(labels[pool]).counts
    quotas, remainders = np.divmod(count * sizes, len(pool))
    quotas[np.argsort(-remainders, stable=True)[: count - quotas.sum()]] += 1
    ranked = pool[np.lexsort((-scores[pool], labels[pool]))]
    ends = np.repeat(np.cumsum(sizes) - sizes + quotas, sizes)
    return np.sort(ranked[np.arange(len(pool)) < ends])
