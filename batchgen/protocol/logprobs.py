"""From the device's float32 logprobs to the `Logprob` lists of a result."""

import math

import numpy as np

from batchgen.protocol.request import Logprob

MIN_LOGPROB = -9999.0  # JSON has no -inf.
_POWERS_OF_TEN = np.array([float(10**power) for power in range(23)])  # all that are exact
_DIGITS = np.array([[6], [7], [8], [9]])  # A float32 needs at most 9, and 6 stand for any fewer.
_TINY = 1e-14  # Below this, the powers of ten that rounding needs are not exact.


def logprob_list(table: list[Logprob], width: int, top: int) -> list[Logprob]:
    """Each position's own entry of `table`, with its `top` set in place.

    `table` has `width` entries for each position: its own token, and then the likeliest.
    """
    for start in range(0, len(table), width):
        table[start].top = table[start + 1 : start + 1 + top]
    return table[::width]


def shortest(logprobs: np.ndarray) -> list[float]:
    return shortest_decimals(np.maximum(logprobs, np.float32(MIN_LOGPROB)))


def shortest_decimals(numbers: np.ndarray) -> list[float]:
    """The shortest decimals that give back each float32.

    Rounding the whole array to each length is five times as fast as printing and parsing it.
    """
    if not len(numbers):
        return []
    exact = numbers.astype(float)
    sizes = np.fmax(abs(exact), _TINY)
    scales = _POWERS_OF_TEN.take(_DIGITS - 1 - np.floor(np.log10(sizes)).astype(int), mode="clip")
    rounded = np.rint(exact * scales) / scales
    fits = rounded.astype(np.float32) == numbers
    found = rounded[3]
    for row in (2, 1, 0):
        found = np.where(fits[row], rounded[row], found)
    is_tiny = (sizes == _TINY) & (exact != 0)
    found[is_tiny] = [*map(float, numbers[is_tiny].astype(bytes).tolist())]
    values: list[float] = found.tolist()
    return values


def softmax(logits: list[float]) -> list[float]:
    top = max(logits)
    weights = [math.exp(logit - top) for logit in logits]
    total = math.fsum(weights)
    return [weight / total for weight in weights]
