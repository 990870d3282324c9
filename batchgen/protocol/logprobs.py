"""Logprobs on their way from the engine to a file, with no Python object for each.

A GPU makes a million in a few seconds, and to build and encode an object for each would take as
long again. So the engine's results hold a `PackedLogprobs` in place of each list of `Logprob`.
The writers use its columns, and `unpacked` makes the lists for everyone else.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import numpy as np

from batchgen.protocol.request import Logprob, Result

MIN_LOGPROB = -9999.0  # JSON has no -inf.
_POWERS_OF_TEN = np.array([float(10**power) for power in range(23)])  # all that are exact
_DIGITS = np.array([[6], [7], [8], [9]])  # A float32 needs at most 9, and 6 stand for any fewer.
_TINY = 1e-14  # Below this, the powers of ten that rounding needs are not exact.
_SETTERS = [getattr(Logprob, name).__set__ for name in ("token_id", "token", "logprob", "top")]


@dataclass(slots=True, eq=False)
class PackedLogprobs:
    """Each column has `width` entries for a position: its own token, and then the likeliest."""

    token_ids: Any  # a numpy array
    tokens: Sequence[str | None]
    logprobs: Any  # a numpy array
    width: int
    is_prompt: bool = False  # Its list then opens with a None, for the first token.
    json: bytes | None = None  # kept from the journal for the output

    def __iter__(self) -> Iterator[Logprob | None]:
        """They are filled in a field at a time, by loops that run in C.

        That is several times as fast as a frozen dataclass's constructor.
        """
        size, width = len(self.tokens), self.width
        entries = list(map(object.__new__, repeat(Logprob, size)))
        tops: list[list[Logprob] | None] = [None] * size
        tops[::width] = [entries[start + 1 : start + width] for start in range(0, size, width)]
        columns: list[Iterable[object]]
        columns = [self.token_ids.tolist(), self.tokens, self.logprobs.tolist(), tops]
        for setter, column in zip(_SETTERS, columns, strict=True):
            deque(map(setter, entries, column), maxlen=0)
        return iter([None] * self.is_prompt + entries[::width])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PackedLogprobs | list) and list(self) == list(other)

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        columns = self.token_ids, self.tokens, self.logprobs
        return PackedLogprobs, (*columns, self.width, self.is_prompt)


def unpacked(result: Result) -> Result:
    return result


def logprob_list(
    token_ids: list[int], tokens: Iterable[str | None], logprobs: list[float], width: int, top: int
) -> list[Logprob]:
    """The columns have `width` entries for each position: its own token, and then the likeliest."""
    size = len(token_ids)
    entries = list(map(object.__new__, repeat(Logprob, size)))
    tops: list[list[Logprob] | None] = [None] * size
    tops[::width] = [entries[start : start + top] for start in range(1, size + 1, width)]
    columns: list[Iterable[object]] = [token_ids, tokens, logprobs, tops]
    for setter, column in zip(_SETTERS, columns, strict=True):
        deque(map(setter, entries, column), maxlen=0)  # several times as fast as the constructor
    return entries[::width]


def shortest(logprobs: np.ndarray) -> list[float]:
    """The shortest decimals that give back each float32.

    Rounding the whole array to each length is five times as fast as printing and parsing it.
    """
    if not len(logprobs):
        return []
    logprobs = np.maximum(logprobs, np.float32(MIN_LOGPROB))
    exact = logprobs.astype(float)
    sizes = np.fmax(abs(exact), _TINY)
    scales = _POWERS_OF_TEN.take(_DIGITS - 1 - np.floor(np.log10(sizes)).astype(int), mode="clip")
    rounded = np.rint(exact * scales) / scales
    fits = rounded.astype(np.float32) == logprobs
    found = rounded[3]
    for row in (2, 1, 0):
        found = np.where(fits[row], rounded[row], found)
    is_tiny = (sizes == _TINY) & (exact != 0)
    found[is_tiny] = [*map(float, logprobs[is_tiny].astype(bytes).tolist())]
    values: list[float] = found.tolist()
    return values
