"""The KV cache manager owns all pages, and finds the prefixes that sequences can share.

With pages of 4 tokens, let "abcdefg" be in the cache, in pages 0 (abcd) and 1 (efg). A new prompt
"abcdefxy" *shares* page 0, which is full and never changes. It also has "ef" in common with page 1,
but must write its own tokens after them, so it gets a *copy* of that page. Only "xy" is computed.
"""

import bisect
from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from batchgen.scheduling.sequence import ScheduledSequence


class PrefixHit(NamedTuple):
    pages: list[int]  # full ones, to share
    source: int | None  # a page that begins as the next one will, to copy
    tokens: int  # in all of those
    longer_next_step: bool  # whether the step being scheduled leaves more of it to copy


class KVCacheManager:
    """Which pages each slot has. `PagePool` keeps the state of each page.

    Attributes:
        block_table: [slots, *], the pages of each running sequence.
        num_pages: [slots], how many those are.
    """

    def __init__(self, pool: "PagePool", page_size: int, slots: int) -> None:
        self.pool, self.page_size = pool, page_size
        self.block_table = np.zeros((slots, 16), np.int32)
        self.num_pages = np.zeros(slots, np.int64)
        self._published = [0] * slots  # leading pages that the prefix cache has been told of
        self._least_copy = max(1, page_size // 8)  # Fewer tokens cost less to compute.
        # Copies are made before a step, so the pages that it writes are on offer only after it.
        self._unwritten: list[tuple[bytes, bytes, int]] = []  # parent hash, tokens and page
        self._latest_unwritten: dict[bytes, bytes] = {}  # their tokens, by parent hash

    def pages_of(self, slot: int) -> list[int]:
        pages: list[int] = self.block_table[slot, : self.num_pages[slot]].tolist()
        return pages

    def find_prefix(self, sequence: ScheduledSequence) -> PrefixHit:
        """The longest cached prefix of a sequence."""
        size, reusable = self.page_size, sequence.reusable
        hashes = sequence.hashes_to(reusable, size)
        pages = self.pool.find(hashes)
        start = len(pages) * size
        parent = hashes[len(pages) - 1] if pages else sequence.salt
        rest = sequence.tokens[start : min(start + size, reusable)].tobytes()
        common, source = self.pool.closest(parent, rest)
        if common < self._least_copy:
            common, source = 0, None
        soon = _common_tokens(rest, self._latest_unwritten.get(parent, b""))
        return PrefixHit(pages, source, start + common, soon >= common + self._least_copy)

    def share(self, slot: int, pages: list[int]) -> None:
        """Start a slot off with cached pages."""
        self.pool.share(pages)
        self._append(slot, pages)
        self._published[slot] = len(pages)

    def missing(self, slot: int, length: int) -> int:
        """How many more pages a slot needs to hold `length` tokens."""
        return -(-length // self.page_size) - int(self.num_pages[slot])

    def allocate(self, slot: int, count: int) -> list[int]:
        """Give a slot more pages. They must be available."""
        pages = [self.pool.allocate() for _ in range(count)]
        self._append(slot, pages)
        return pages

    def publish(self, slot: int, sequence: ScheduledSequence, end: int) -> None:
        """Put the first `end` tokens in the prefix cache. The step being scheduled computes them.

        Full pages can be shared at once: a layer writes all of a step's keys before it reads any.
        """
        size, first, pages = self.page_size, self._published[slot], self.pages_of(slot)
        hashes = self._publish_full_pages(slot, sequence, end, pages)
        for index in range(first, -(-end // size)):
            parent = hashes[index - 1] if index else sequence.salt
            tokens = sequence.tokens[index * size : min((index + 1) * size, end)].tobytes()
            self._unwritten.append((parent, tokens, pages[index]))
            self._latest_unwritten[parent] = tokens

    def end_step(self) -> None:
        for parent, tokens, page in self._unwritten:
            self.pool.offer_to_copy(page, parent, tokens)
        self._unwritten.clear()
        self._latest_unwritten.clear()

    def free(self, slot: int, sequence: ScheduledSequence, computed: int) -> None:
        """Give back a slot's pages. The full ones stay findable until they are needed."""
        pages = self.pages_of(slot)
        self._publish_full_pages(slot, sequence, min(computed, len(sequence.tokens)), pages)
        self.pool.free(pages)
        self.num_pages[slot] = 0

    def _publish_full_pages(
        self, slot: int, sequence: ScheduledSequence, end: int, pages: list[int]
    ) -> list[bytes]:
        hashes = sequence.hashes_to(end, self.page_size)
        for index in range(self._published[slot], len(hashes)):
            self.pool.publish(pages[index], hashes[index])
        self._published[slot] = len(hashes)
        return hashes

    def _append(self, slot: int, pages: list[int]) -> None:
        start = int(self.num_pages[slot])
        self.num_pages[slot] = end = start + len(pages)
        if end > self.block_table.shape[1]:
            self.block_table = np.pad(self.block_table, ((0, 0), (0, end)))
        self.block_table[slot, start:end] = pages


class PagePool:
    """A page is *held* by sequences, *idle* (not held, but findable by its hash), or *free*.

    Args:
        capacity: the number of pages.
        idle_limit: past this many idle pages, one is reused before a page that was never
            touched. On a CPU untouched pages cost no memory, so this keeps the cache small.
    """

    def __init__(self, capacity: int, idle_limit: int) -> None:
        self.capacity = capacity
        self.touched = 0  # Pages from this one on have never been handed out.
        self._idle_limit = idle_limit
        self._holders: dict[int, int] = {}
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        # By a prefix's hash, the tokens of the pages that go on from it. They are sorted, so those
        # with the most in common are neighbours.
        self._children: dict[bytes, list[tuple[bytes, int]]] = {}
        self._offers: dict[int, tuple[bytes, bytes]] = {}  # by page: its parent's hash and tokens

    @property
    def available(self) -> int:
        return self.capacity - len(self._holders)

    def allocate(self) -> int:
        """Hold a page to write into. One must be `available`."""
        if self._free:
            page = self._free.pop()
        elif self.touched < self.capacity and len(self._idle) <= self._idle_limit:
            page = self.touched
            self.touched += 1
        else:
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._hash_of.pop(page)]
        self._withdraw_offer(page)
        self._holders[page] = 1
        return page

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._idle.pop(page, None)
            self._holders[page] = self._holders.get(page, 0) + 1

    def free(self, pages: list[int]) -> None:
        # A prefix's end is of no use without its start, so it goes first.
        for page in reversed(pages):
            if others := self._holders.pop(page) - 1:
                self._holders[page] = others
            elif page in self._hash_of:
                self._idle[page] = None
            else:
                self._free.append(page)

    def count_held(self, pages: Iterable[int]) -> int:
        return sum(map(self._holders.__contains__, pages))

    def publish(self, page: int, block_hash: bytes) -> None:
        """Make a full page findable by the hash of all the tokens up to its end."""
        if block_hash not in self._page_of:
            self._page_of[block_hash], self._hash_of[page] = page, block_hash

    def find(self, block_hashes: Iterable[bytes]) -> list[int]:
        """The pages of the longest known prefix."""
        pages = [*map(self._page_of.get, block_hashes), None]
        return pages[: pages.index(None)]  # type: ignore[return-value]

    def offer_to_copy(self, page: int, parent: bytes, tokens: bytes) -> None:
        """Note that a page begins with `tokens`, after the prefix whose hash is `parent`."""
        self._withdraw_offer(page)
        self._offers[page] = parent, tokens
        bisect.insort(self._children.setdefault(parent, []), (tokens, page))

    def closest(self, parent: bytes, tokens: bytes) -> tuple[int, int | None]:
        """How many of `tokens` the best page after `parent` begins with, and that page."""
        children = self._children.get(parent, [])
        place = bisect.bisect(children, (tokens,))
        neighbours = children[max(0, place - 1) : place + 1]
        matches = [(_common_tokens(tokens, other), page) for other, page in neighbours]
        return max(matches, default=(0, None))

    def _withdraw_offer(self, page: int) -> None:
        if page in self._offers:
            parent, tokens = self._offers.pop(page)
            children = self._children[parent]
            del children[bisect.bisect_left(children, (tokens, page))]
            if not children:
                del self._children[parent]


def _common_tokens(one: bytes, other: bytes) -> int:
    """The length of the common prefix of two runs of int32 tokens."""
    size = min(len(one), len(other))
    difference = int.from_bytes(one[:size]) ^ int.from_bytes(other[:size])
    return (8 * size - difference.bit_length()) // 32
