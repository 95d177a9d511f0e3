"""Gives each layer its bits under a budget of error or of size, by dynamic programming."""

import numpy as np

_UNITS = 10_000  # The budget is divided into this many parts, or more.


def cheapest(sizes: np.ndarray, errors: np.ndarray, budget: float) -> list[int] | None:
    """Picks a column in each row, for the least total size with errors that fit the budget.

    Errors are rounded up to whole parts of the budget, so a choice that only just fits may be
    missed, and none that is returned is over.

    Args:
      sizes: [layers, choices], such as the bytes of each layer at each number of bits.
      errors: [layers, choices], the error that each choice adds.
      budget: the most that the chosen errors may add up to.

    Returns:
      The choice for each layer, or None if nothing fits.
    """
    if not budget:
        return None
    total = max(_UNITS, 100 * len(sizes))
    units = np.ceil(np.minimum(errors / budget, 2) * total).astype(int)
    # The least size of the rows so far, for each allowance of error.
    least, picks = np.zeros(total + 1), []
    for row_sizes, row_units in zip(sizes, units, strict=True):
        left = np.arange(total + 1) - row_units[:, None]
        options = np.where(left >= 0, least[left.clip(0)] + row_sizes[:, None], np.inf)
        least = options.min(0)
        picks.append(options.argmin(0).astype(np.int8))
    if np.isinf(least[total]):
        return None
    chosen = []
    for pick, row_units in zip(picks[::-1], units[::-1], strict=True):
        chosen.append(int(pick[total]))
        total -= row_units[chosen[-1]]
    return chosen[::-1]


def least_error(sizes: np.ndarray, errors: np.ndarray, room: float) -> list[int]:
    """Picks a column in each row, for the least total error with sizes that fit the room.

    Each row must have a choice of size 0. What is left of the room is then spent, so that no row
    could take a larger choice with less error.
    """
    rows = np.arange(len(sizes))
    picks = np.array(cheapest(errors, sizes, room) or sizes.argmin(1), int)
    while True:
        added = sizes - sizes[rows, picks, None]
        gains = errors[rows, picks, None] - errors
        allowed = (added > 0) & (added <= room - sizes[rows, picks].sum()) & (gains >= 0)
        if not allowed.any():
            return picks.tolist()
        best = np.where(allowed, gains / added.clip(1), -1).argmax()
        picks[best // sizes.shape[1]] = best % sizes.shape[1]
