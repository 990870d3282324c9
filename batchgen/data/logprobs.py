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

from batchgen.data.request import Logprob, Result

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
    """The same result, changed in place: to copy it would cost more than its few logprobs do."""
    if result.prompt_logprobs is not None:
        object.__setattr__(result, "prompt_logprobs", list(result.prompt_logprobs))
    for output in result.outputs:
        if output.logprobs is not None:
            object.__setattr__(output, "logprobs", list(output.logprobs))
    return result
