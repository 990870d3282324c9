"""How requests reach an engine. `LLMEngine` is one implementation, and a Ray cluster another.

    engine.submit({7: request, 8: another})
    while unfinished:
        for number, result in engine.poll().items():   # perhaps 8 first
            ...

The caller numbers its requests. Results come back as they are finished, in any order.
"""

from collections.abc import Collection, Mapping, Set
from dataclasses import dataclass
from typing import Protocol

from batchgen.protocol.request import Request, Result


@dataclass
class Stats:
    """What an engine has done since it was made."""

    done: int = 0  # requests, the failed ones included
    failed: int = 0
    prompt_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0  # taken from the prefix cache
    preemptions: int = 0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0

    def count(self, results: Collection[Result]) -> None:
        self.done += len(results)
        self.failed += sum(result.error is not None for result in results)


class Engine(Protocol):
    @property
    def stats(self) -> Stats: ...

    def room(self) -> int:
        """How many more requests it wants before the next `poll`. Only a busy engine says 0."""

    def submit(self, requests: Mapping[int, Request]) -> None:
        """Queue requests, each under a number of its own. A bad one gets an error as its result."""

    def poll(self) -> dict[int, Result]:
        """Work for a moment, such as one step, and return what has finished since the last call."""

    def abort(self, numbers: Set[int]) -> None:
        """Drop these requests, so that they get no result. Unknown numbers are ignored."""
