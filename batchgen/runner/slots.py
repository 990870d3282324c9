"""The rows of a step's logits, and the slots that they belong to."""

from typing import NamedTuple

import numpy as np


class SampledRows(NamedTuple):
    """One entry for each draw. Draft tokens give a sequence several."""

    slots: np.ndarray
    positions: np.ndarray  # of the token to be drawn, within its output
    places: np.ndarray  # among all the step's draws

    def select(self, rows: np.ndarray | slice) -> "SampledRows":
        return SampledRows(*(column[rows] for column in self))
