"""Gives each layer its bits under a budget of error or of size, by dynamic programming."""

import numpy as np

_UNITS = 10_000  # The budget is divided into this many parts, or more.
_ROUNDS = 3  # Each prices time by the choice of the one before.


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


def least_error(sizes: np.ndarray, errors: np.ndarray, times: np.ndarray, room: float) -> list[int]:
    """Picks a column in each row, for a low total error times total time, with sizes that fit.

    So a slower choice must lower the error by a greater share than it adds to the time. If each
    row's times are equal, the error is the least. Each row must have a choice of size 0.
    """
    rows, price = np.arange(len(sizes)), 0.0
    delays, tried = times - times.min(1, keepdims=True), []
    for _ in range(_ROUNDS if delays.any() else 1):
        start = cheapest(errors + price * delays, sizes, room) or sizes.argmin(1)
        picks = _filled(np.array(start, int), sizes, errors, room)
        error, time = errors[rows, picks].sum(), times[rows, picks].sum()
        tried.append((error * time, picks.tolist()))
        price = error / max(time, 1e-30)
    return min(tried)[1]


def _filled(picks: np.ndarray, sizes: np.ndarray, errors: np.ndarray, room: float) -> np.ndarray:
    """Spends what is left of the room, until no row could take a larger choice with less error."""
    rows = np.arange(len(sizes))
    while True:
        added = sizes - sizes[rows, picks, None]
        gains = errors[rows, picks, None] - errors
        allowed = (added > 0) & (added <= room - sizes[rows, picks].sum()) & (gains >= 0)
        if not allowed.any():
            return picks
        best = np.where(allowed, gains / added.clip(1), -1).argmax()
        picks[best // sizes.shape[1]] = best % sizes.shape[1]
