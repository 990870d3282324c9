"""The order in which waiting sequences start. An offline engine sees them long before they do.

Sequences that share a prefix start together. The prefix is then computed once, stays held until
its group is done, and is attended to for the whole group at once. Among groups and within them the
longest outputs start first, so that a job does not end on a few long ones and an idle device.
"""

from collections import deque
from collections.abc import Iterator
from typing import Generic

from batchgen.scheduling.sequence import S


class Planner(Generic[S]):
    """Arrivals are ordered when the ones before them have all started, so none waits for ever."""

    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        self._planned: deque[S] = deque()
        self._arrivals: list[S] = []

    def __len__(self) -> int:
        return len(self._planned) + len(self._arrivals)

    def __iter__(self) -> Iterator[S]:
        yield from self._planned
        yield from self._arrivals

    def add(self, sequence: S) -> None:
        sequence.hashes_to(sequence.reusable, self._page_size)  # now, while a step is in flight
        self._arrivals.append(sequence)

    def put_back(self, sequence: S) -> None:
        self._planned.appendleft(sequence)

    def pop(self) -> S:
        if not self._planned:
            self._planned.extend(self._in_order())
            self._arrivals.clear()
        return self._planned.popleft()

    def remove_all(self, sequences: set[S]) -> None:
        self._planned = deque(s for s in self._planned if s not in sequences)
        self._arrivals = [s for s in self._arrivals if s not in sequences]

    def _in_order(self) -> list[S]:
        """Walk the tree of shared prefixes, taking the branch with the longest output first."""
        by_length = sorted(self._arrivals, key=lambda s: len(s.tokens) - s.limit)
        best: dict[bytes, int] = {}  # the rank of the longest output under each prefix
        paths = {}
        for rank, sequence in enumerate(by_length):
            paths[sequence] = [
                *(best.setdefault(block_hash, rank) for block_hash in sequence.block_hashes),
                rank,
            ]
        return sorted(by_length, key=paths.__getitem__)
