"""How the cache's memory is divided among the kinds of layer. Each kind has a pool of its own.

What a sequence needs of each kind depends on its length. In Gemma 3 27B, 10 layers see all tokens
and 52 see the last 1,024. Sequences of 500 tokens want 16% of the memory for the former, and
sequences of 32,000 want 85%. So no one division suits all jobs, and the scheduler makes it from
the sequences that are about to run.
"""

import bisect
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from batchgen.scheduling.sequence import Sequence

MIN_STATES = 3  # for a sequence alone: its own, the prefix that it starts from, and one to keep


def pages_behind(window: int, page_size: int) -> int:
    """How many pages before its own a token may see. There is always one, to stand in for more."""
    return max(1, -(-(window - 1) // page_size))


@dataclass(frozen=True, kw_only=True)
class CacheLayout:
    """Arrays here have an entry for each pool: one for each window, and then one for states."""

    page_size: int
    windows: tuple[int | None, ...]  # of each kind of attention. None is full, and comes first.
    page_bytes: tuple[int, ...]  # for each pool, of all its layers together
    nbytes: int
    idle_bytes: int  # see `PagePool`'s `idle_limit`
    whole_image_tokens: int = 0  # If no chunk may end inside an image: the most that one has.
    states_each: int = 1  # that a running sequence wants: one more if most steps have drafts
    max_undone_drafts: int = 0  # A state can take back so many, so they need no second state.

    @property
    def has_states(self) -> bool:
        return len(self.page_bytes) > len(self.windows)

    @property
    def tokens(self) -> int:
        """How many it holds if no layer gives any back."""
        states = self.bytes_for(0)
        return (self.nbytes - states) // (self.bytes_for(1) - states) * self.page_size

    def bytes_for(self, tokens: int) -> int:
        """The memory that holds so many in that way."""
        page = sum(self.page_bytes[: len(self.windows)])
        return -(-tokens // self.page_size) * page + self.bytes_of(self.least(0))

    def longest(self, most: int) -> int:
        """The length of the longest sequence that fits alone, or `most`."""
        lengths = range(1, most + 1)
        return bisect.bisect(lengths, self.nbytes, key=lambda n: self.bytes_of(self.least(n)))

    def bytes_of(self, pages: np.ndarray) -> int:
        return int(pages @ self.page_bytes)

    def least(self, length: int) -> np.ndarray:
        """The pages that a sequence of this length needs to run at all."""
        return np.array(self._held(-(-length // self.page_size), states=MIN_STATES))

    def demand(self, sequences: Iterable[Sequence], growth: int, step_tokens: int) -> np.ndarray:
        """The pages for the first of `sequences`, once grown: as many as fill the memory."""
        total, longest = np.zeros(len(self.page_bytes), np.int64), 0
        prefixes: set[bytes] = set()
        for sequence in sequences:
            pages = -(-min(len(sequence.tokens) + growth, sequence.limit - 1) // self.page_size)
            shared = sum(map(prefixes.__contains__, sequence.block_hashes))
            prefixes.update(sequence.block_hashes)
            total += self._held(max(1, pages - shared), self.states_each)
            longest = max(longest, pages)
            if self.bytes_of(total) >= self.nbytes:
                break
        # Until its step is over, a chunk holds pages beyond the window.
        beyond = longest - np.array(self._held(longest, states=longest))
        total += np.minimum(beyond, -(-step_tokens // self.page_size))
        return total

    def divide(self, demand: np.ndarray | None = None, length: int = 1) -> np.ndarray:
        """Capacities in proportion to `demand`, in which a sequence of `length` fits."""
        least = self.least(length)
        demand = least if demand is None else demand
        more = np.maximum(demand - least, 0) if self.bytes_of(demand) > self.nbytes else demand
        spare, wanted = self.nbytes - self.bytes_of(least), self.bytes_of(more)
        least += [count * spare // wanted for count in more.tolist()]
        return least

    def _held(self, pages: int, states: int) -> list[int]:
        """What each kind keeps of a sequence that spans so many pages."""
        own = 1 + -(-self.whole_image_tokens // self.page_size)  # of the shortest possible chunk
        held = [
            min(pages, pages_behind(window, self.page_size) + own) if window else pages
            for window in self.windows
        ]
        return [*held, states] if self.has_states else held
