"""Reads `mask=`, and refuses batches that look padded and have none."""

from typing import Any

import jax
import numpy as np

from jaxcomp.graph import hosts
from jaxcomp.graph.inputs import Inputs, is_array
from jaxcomp.graph.trace import Graph
from jaxcomp.ptq import signs

_FORMS = "a list with a mask for each batch, or a function from a batch's inputs to its mask"


def masks_of(
    mask: Any, batches: list[Inputs], graphs: list[Graph]
) -> list[list[np.ndarray | None]] | None:
    """Returns a mask, or None, for each array of each batch. None means that all is real.

    Args:
      mask: as for `jaxcomp.quantize`.
      batches: the inputs.
      graphs: the model on each of them.
    """
    if mask is True:
        return None
    if mask is None:
        if sign := next(signs.of_padding(batches, graphs), None):
            raise ValueError(
                f"A batch looks padded: {sign}. Padding would count as data, so say which "
                f"positions are real with mask=: {_FORMS}, such as `lambda ids, attention_mask: "
                "attention_mask`. If nothing is padding, pass mask=True."
            )
        return None
    if not callable(mask) and (is_array(mask) or not hasattr(mask, "__iter__")):
        raise TypeError(f"mask is True, {_FORMS}, not a {type(mask).__name__}.")
    given = [mask(*batch.args) for batch in batches] if callable(mask) else [*mask]
    if len(given) != len(batches):
        raise ValueError(f"There are {len(given)} masks for {len(batches)} batches.")
    found = [*map(_for_arrays, given, batches)]
    present = jax.tree.leaves(found)
    if present and not any(each.any() for each in present):
        raise ValueError("The masks mark no position as real. True means real, and False padding.")
    return None if all(each.all() for each in present) else found


def _for_arrays(mask: Any, batch: Inputs) -> list[np.ndarray | None]:
    keywords = Inputs((), batch.kwargs).arrays()
    if not isinstance(mask, tuple):
        return _spread(mask, Inputs(batch.args, {}).arrays(), keywords)
    if len(mask) != len(batch.args):
        raise ValueError(
            f"A tuple of masks has one, or None, for each of the {len(batch.args)} inputs, "
            f"not {len(mask)}."
        )
    parts = (
        _spread(each, Inputs((arg,), {}).arrays(), [])
        for each, arg in zip(mask, batch.args, strict=True)
    )
    return [each for part in parts for each in part] + [None] * len(keywords)


def _spread(mask: Any, arrays: list[Any], keywords: list[Any]) -> list[np.ndarray | None]:
    """Gives a mask to the arrays that it fits, and its examples' part to others of that length."""
    if mask is None:
        return [None] * len(arrays + keywords)
    real = hosts.whole(mask)
    if not real.ndim or not np.isin(real, (0, 1)).all():
        raise ValueError(
            "A mask is an array that is True or 1 where a position is real, and False or 0 "
            f"elsewhere, not {real.dtype}{[*real.shape]} with values such as {np.unique(real)[:4]}."
        )
    real = real.astype(bool)

    def fitted(part: np.ndarray, array: Any) -> np.ndarray | None:
        sizes = zip(part.shape, array.shape, strict=False)
        if part.ndim > array.ndim or signs.is_key(array) or any(a not in (1, b) for a, b in sizes):
            return None
        return part.reshape(part.shape + (1,) * (array.ndim - part.ndim))

    found = [fitted(real, array) for array in arrays + keywords]
    if all(each is None for each in found):
        raise ValueError(
            f"A mask of shape {real.shape} is not the leading axes of any input: "
            f"{', '.join(str(array.shape) for array in arrays + keywords)}."
        )
    examples = np.asarray(real.reshape(len(real), -1).any(1))
    for i, array in enumerate(arrays):
        if found[i] is None and array.shape[:1] == examples.shape:
            found[i] = fitted(examples, array)
    return found
