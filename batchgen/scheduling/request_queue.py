"""The order in which waiting sequences start. An offline engine sees them long before they do.

Sequences that share a prefix start together. The prefix is then computed once, stays held until
its group is done, and is attended to for the whole group at once. Among groups and within them the
longest outputs start first, so that a job does not end on a few long ones and an idle device.

The same tree of prefixes shows where prompts branch, which is where a recurrent state is worth
keeping.
"""

import itertools
from collections import Counter, deque
from collections.abc import Iterator

from batchgen.scheduling.sequence import Sequence


class RequestQueue:
    """Arrivals are ordered when the ones before them have all started, so none waits for ever."""

    def __init__(self, page_size: int, marks_branches: bool) -> None:
        self._page_size, self._marks_branches = page_size, marks_branches
        self._planned: deque[Sequence] = deque()
        self._arrivals: list[Sequence] = []

    def __len__(self) -> int:
        return len(self._planned) + len(self._arrivals)

    def __iter__(self) -> Iterator[Sequence]:
        yield from self._planned
        yield from self._arrivals

    def add(self, sequence: Sequence) -> None:
        sequence.hashes_to(sequence.reusable, self._page_size)  # now, while a step is in flight
        if sequence.request.is_follow_up:  # Whatever starts before it may evict its prefix.
            self._planned.appendleft(sequence)
        else:
            self._arrivals.append(sequence)

    def put_back(self, sequence: Sequence) -> None:
        self._planned.appendleft(sequence)

    def pop(self) -> Sequence:
        self._plan_if_due()
        return self._planned.popleft()

    def planned(self) -> Iterator[Sequence]:
        """Those whose order is fixed. Stop reading before the queue is changed."""
        return iter(self._planned)

    def drop(self, count: int) -> None:
        """The first of the `planned` have started."""
        for _ in range(count):
            self._planned.popleft()

    def peek(self, count: int) -> list[Sequence]:
        """The next few."""
        self._plan_if_due()
        return list(itertools.islice(self, count))

    def remove_all(self, sequences: set[Sequence]) -> None:
        self._planned = deque(s for s in self._planned if s not in sequences)
        self._arrivals = [s for s in self._arrivals if s not in sequences]

    def _plan_if_due(self) -> None:
        if not self._planned:
            if self._marks_branches:
                self._mark_branches()
            self._planned.extend(self._in_order())
            self._arrivals.clear()

    def _mark_branches(self) -> None:
        """A prompt is at a branch where fewer prompts share its next page."""
        sharers = Counter(itertools.chain.from_iterable(s.block_hashes for s in self._arrivals))
        branches: set[bytes] = set()
        for sequence in self._arrivals:
            counts = [*map(sharers.__getitem__, sequence.block_hashes), 1]
            steps = zip(sequence.block_hashes, itertools.pairwise(counts), strict=True)
            branches.update(block_hash for block_hash, (here, then) in steps if here > then)
        for sequence in self._arrivals:
            hashes = enumerate(sequence.block_hashes, 1)
            sequence.branches = tuple(end for end, block_hash in hashes if block_hash in branches)

    def _in_order(self) -> list[Sequence]:
        """Walk the tree of shared prefixes, taking the branch with the longest output first."""
        by_length = sorted(self._arrivals, key=lambda s: len(s.tokens) - s.limit)
        best: dict[bytes, int] = {}  # the rank of the longest output under each prefix
        paths = {
            sequence: [*map(best.setdefault, sequence.block_hashes, itertools.repeat(rank)), rank]
            for rank, sequence in enumerate(by_length)
        }
        return sorted(by_length, key=paths.__getitem__)
