"""Lists of unequal length, laid end to end. This needs no Triton, so any backend may use it."""

import numpy as np


def ranges(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[2, 0, 3] -> owners [0, 0, 2, 2, 2] and indices [0, 1, 0, 1, 2]."""
    owner = np.arange(len(counts)).repeat(counts)
    return owner, np.arange(len(owner)) - (counts.cumsum() - counts)[owner]


def grown(needed: int, capacity: int) -> int:
    """Multiply a capacity by four until it is enough, so that padded arrays have few shapes."""
    while capacity < needed:
        capacity *= 4
    return capacity
