"""Checks the labels, logits and scores that examples are chosen by."""

from typing import Any

import jax
import numpy as np


def as_labels(labels: Any) -> np.ndarray:
    labels = np.asarray(labels)
    if labels.ndim != 1 or labels.dtype.kind not in "iub":
        raise ValueError(
            f"labels must hold one integer for each example, not {labels.dtype}{[*labels.shape]}. "
            "For one-hot rows, take their argmax."
        )
    if labels.size and not 0 <= labels.min() <= labels.max() < 2**31:
        raise ValueError(
            f"Classes count from 0, but labels go from {labels.min()} to {labels.max()}."
        )
    return labels.astype(np.int32)


def check_logits(logits: Any, whose: str, batch_size: int, highest_label: int) -> jax.Array:
    if getattr(logits, "shape", ())[:-1] != (batch_size,):
        raise ValueError(
            f"{whose} must return only logits, [batch, classes], but on {batch_size} examples "
            f"gave {jax.tree.map(np.shape, logits)}. Call it in evaluation mode."
        )
    if logits.shape[1] <= highest_label:
        raise ValueError(f"{whose} has {logits.shape[1]} classes, but a label is {highest_label}.")
    return logits


def check_finite(scores: np.ndarray) -> np.ndarray:
    if len(bad := np.flatnonzero(~np.isfinite(scores))):
        raise ValueError(
            f"{len(bad)} examples have no finite score, starting with example {bad[0]}. Either its "
            "input holds a NaN or a model has diverged."
        )
    return scores
