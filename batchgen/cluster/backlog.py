"""Requests that no worker has yet, in an order that keeps shared prefixes on one worker.

The driver has no tokenizer, so it sorts prompts by their text. Those that begin alike become
neighbours, at every depth, and a batch ends where two neighbours have least in common.
"""

import itertools
from collections import deque
from typing import NamedTuple

from batchgen.data.prompt import Chat, Prompt, Several
from batchgen.data.request import Request

_BLOCK = 64  # characters: about a page of the cache, and less than a page is never shared


class _Planned(NamedTuple):
    number: int
    bond: int  # the blocks that it shares with the next


class Backlog:
    """Arrivals are sorted when the ones before them have all gone, so none waits for ever."""

    def __init__(self) -> None:
        self._planned = deque[_Planned]()
        self._arrivals: list[tuple[str, int]] = []

    def __len__(self) -> int:
        return len(self._planned) + len(self._arrivals)

    @property
    def arrivals(self) -> int:
        return len(self._arrivals)

    def add(self, number: int, request: Request) -> None:
        self._arrivals.append((_text_of(request), number))

    def put_back(self, requests: dict[int, Request]) -> None:
        """They go first, since the output is waiting for them."""
        plan = _plan([(_text_of(request), number) for number, request in requests.items()])
        self._planned.extendleft(reversed(plan))

    def take(self, least: int, most: int) -> list[int]:
        """Between `least` and `most` requests, if there are so many."""
        if len(self._planned) < least:
            self._planned += _plan(self._arrivals)
            self._arrivals = []
        bonds = [item.bond for item in itertools.islice(self._planned, least - 1, most)]
        count = least + bonds.index(min(bonds)) if bonds else len(self._planned)
        return [self._planned.popleft().number for _ in range(count)]


def _plan(arrivals: list[tuple[str, int]]) -> list[_Planned]:
    pairs = itertools.pairwise([*sorted(arrivals), ("", 0)])
    return [_Planned(number, _shared_blocks(text, after)) for (text, number), (after, _) in pairs]


def _shared_blocks(one: str, other: str) -> int:
    low, high = 0, min(len(one), len(other)) // _BLOCK
    while low < high:
        middle = (low + high + 1) // 2
        if other.startswith(one[: middle * _BLOCK]):
            low = middle
        else:
            high = middle - 1
    return low


def _text_of(request: Request) -> str:
    """Requests with different adapters share nothing, so the adapter comes first."""
    if isinstance(request.prompt, Exception):
        return ""
    return f"{request.params.lora or ''}\0{_spelt(request.prompt)}"


def _spelt(prompt: Prompt) -> str:
    if isinstance(prompt, str):
        return prompt
    if isinstance(prompt, Several):
        return _spelt(prompt.prompts[0])
    if isinstance(prompt, Chat):
        return "\0".join(f"{message['role']}\0{message['content']}" for message in prompt.messages)
    return repr(prompt)
