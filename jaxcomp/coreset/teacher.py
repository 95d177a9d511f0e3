"""Reads a `teacher=` argument, which is a model or its logits."""

from typing import Any

import jax
import numpy as np

from jaxcomp.distill import Teacher


def split(teacher: Any, size: int) -> tuple[Teacher | None, np.ndarray | None]:
    """Returns a teacher that must be run, or else its cached logits."""
    if teacher is None or isinstance(teacher, Teacher):
        return teacher, None
    if not isinstance(teacher, np.ndarray | jax.Array):
        raise TypeError(
            f"teacher takes a jaxcomp.Teacher or its logits, not a {type(teacher).__name__}."
        )
    if teacher.ndim != 2 or len(teacher) != size:
        raise ValueError(f"The teacher's logits are {teacher.shape}, not ({size}, classes).")
    logits = np.asarray(teacher)
    first = logits[:1024].astype(np.float32)
    if (first >= 0).all() and np.allclose(first.sum(1), 1, atol=0.01):
        raise ValueError("The teacher's rows are probabilities. Pass their logarithms.")
    return None, logits
