"""Requests that no worker has yet, in an order that keeps shared prefixes on one worker.

The driver has no tokenizer, so it sorts prompts by their text. Prompts with a common prefix become
neighbours, and a batch is cut where two neighbours have least in common.
"""

import bisect
import itertools
from collections import deque
from collections.abc import Set
from typing import NamedTuple

from batchgen.protocol.prompt import Chat, Prompt, Several
from batchgen.protocol.request import Request

_BLOCK = 64  # characters: about one page of the KV cache, which is the least that can be shared


class _Planned(NamedTuple):
    number: int
    shared_blocks: int  # of its prefix, with the next request


class Backlog:
    """Arrivals are sorted only when the planned requests run out, so none waits for ever."""

    def __init__(self) -> None:
        self._planned = deque[_Planned]()
        self._arrivals: list[tuple[str, int]] = []

    def __len__(self) -> int:
        return len(self._planned) + len(self._arrivals)

    @property
    def arrivals(self) -> int:
        return len(self._arrivals)

    def add(self, number: int, request: Request) -> None:
        if request.call and request.call.is_follow_up:  # Its row is begun, and holds memory.
            self._planned.appendleft(_Planned(number, shared_blocks=0))
        else:
            self._arrivals.append((_text_of(request), number))

    def put_back(self, requests: dict[int, Request]) -> None:
        """Put a dead worker's requests first, since the output is waiting for them."""
        plan = _plan([(_text_of(request), number) for number, request in requests.items()])
        self._planned.extendleft(reversed(plan))

    def remove(self, numbers: Set[int]) -> None:
        self._planned = deque(item for item in self._planned if item.number not in numbers)
        self._arrivals = [item for item in self._arrivals if item[1] not in numbers]

    def take(self, fewest: int, most: int) -> list[int]:
        """Between `fewest` and `most` requests, if there are so many."""
        if len(self._planned) < fewest:
            self._planned += _plan(self._arrivals)
            self._arrivals = []
        shared = [item.shared_blocks for item in itertools.islice(self._planned, fewest - 1, most)]
        count = fewest + shared.index(min(shared)) if shared else len(self._planned)
        return [self._planned.popleft().number for _ in range(count)]


def _plan(arrivals: list[tuple[str, int]]) -> list[_Planned]:
    pairs = itertools.pairwise([*sorted(arrivals), ("", 0)])
    return [_Planned(number, _shared_blocks(text, after)) for (text, number), (after, _) in pairs]


def _shared_blocks(one: str, other: str) -> int:
    ends = range(_BLOCK, min(len(one), len(other)) + 1, _BLOCK)
    return bisect.bisect_left(ends, True, key=lambda end: not other.startswith(one[:end]))


def _text_of(request: Request) -> str:
    """Requests with different adapters or images share little, so those come first."""
    if isinstance(request.prompt, Exception):
        return ""
    images = "".join(image.digest for image in request.images) if request.images else ""
    return f"{request.params.lora or ''}\0{images}{_prompt_text(request.prompt)}"


def _prompt_text(prompt: Prompt) -> str:
    if isinstance(prompt, str):
        return prompt
    if isinstance(prompt, Several):
        return _prompt_text(prompt.prompts[0])
    if isinstance(prompt, Chat):
        return "\0".join(f"{message['role']}\0{message['content']}" for message in prompt.messages)
    return repr(prompt)
