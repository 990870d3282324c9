"""Which pages each running sequence has, in one kind of attention layer.

A layer with a sliding window gives a page back once no later token can see it. With pages of 4
tokens and a window of 6, a sequence about to compute token 13 has the table [7, 7, 2, 9]. Tokens 0
to 3 are gone, and the first page that is left stands in for theirs. A backend may still read it
there, and finds keys that it masks anyway.
"""

import numpy as np

from batchgen.scheduling.cache_layout import pages_behind
from batchgen.scheduling.page_pool import PagePool
from batchgen_kernels.ragged import ranges


class PageTable:
    """
    Attributes:
        block_table: [slots, *], the pages of each running sequence.
        num_pages: [slots], how many those are, the ones that it has given back included.
        published: [slots], the leading pages that the prefix cache has been told of, or has lost.
    """

    def __init__(self, pool: PagePool, page_size: int, window: int | None, slots: int) -> None:
        self.pool, self.page_size = pool, page_size
        self.behind = pages_behind(window, page_size) if window else None
        self.block_table = np.zeros((slots, 16), np.int32)
        self.num_pages = np.zeros(slots, np.int64)
        # How many of its leading pages it has given back, and how many it found in the cache.
        self._released, self._shared = np.zeros((2, slots), np.int64)
        self.published = np.zeros(slots, np.int64)

    def pages_of(self, slot: int) -> list[int]:
        """Those that it holds."""
        own = slice(self._released.item(slot), self.num_pages.item(slot))
        pages: list[int] = self.block_table[slot, own].tolist()
        return pages

    def rows_of(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A copy of these slots' `block_table` and `num_pages`."""
        num_pages = self.num_pages[slots]
        return self.block_table[slots, : num_pages.max()], num_pages

    def visible(self, hashes: list[bytes], count: int) -> list[bytes]:
        """Of a prefix of `count` pages, the part that the tokens after it can see."""
        return hashes[max(0, count - self.behind) if self.behind else 0 : count]

    def share(self, slot: int, pages: list[int], count: int) -> None:
        """Start a slot off with a prefix of `count` pages, of which these are `visible`."""
        self.pool.share(pages)
        self.published[slot] = count
        if self.behind:
            self._released[slot], self._shared[slot] = count - len(pages), count
            pages = pages[:1] * (count - len(pages)) + pages
        self._append(slot, 0, pages)

    def start_like(
        self, leader: int, slots: np.ndarray, count: int, firsts: np.ndarray, lengths: np.ndarray
    ) -> None:
        """Give slots `count` pages of one just started, then `firsts`, and more up to `lengths`."""
        prefix = self.block_table[leader, :count]
        self.pool.share(prefix[self._released[leader] :].tolist(), holders=len(slots))
        self._released[slots], self._shared[slots] = self._released[leader], self._shared[leader]
        self.published[slots] = count
        self.num_pages[slots] = count + 1
        self.block_table[slots, :count] = prefix
        self.block_table[slots, count] = firsts
        self.add_pages(slots, -(-lengths // self.page_size) - count - 1)

    def add_pages(self, slots: np.ndarray, counts: np.ndarray) -> None:
        """Give each slot so many more. They must be available."""
        owner, index = ranges(counts)
        places = self.num_pages[slots][owner] + index
        self.num_pages[slots] += counts
        self._widen(int(self.num_pages[slots].max()))
        self.block_table[slots[owner], places] = [self.pool.allocate() for _ in owner.data]

    def room(self, slot: int) -> int:
        """The length to which a slot can grow now."""
        return (self.num_pages.item(slot) + self.pool.available) * self.page_size

    def grow(self, slot: int, length: int) -> None:
        """Give a slot the pages for `length` tokens. There must be `room`."""
        count = self.num_pages.item(slot)
        if (missing := -(-length // self.page_size) - count) > 0:
            self._append(slot, count, [self.pool.allocate() for _ in range(missing)])

    def shrink(self, slots: np.ndarray, lengths: np.ndarray) -> None:
        """Give back the pages beyond so many tokens."""
        kept = np.minimum(-(-lengths // self.page_size), self.num_pages[slots])
        owner, index = ranges(self.num_pages[slots] - kept)
        self.pool.free(self.block_table[slots[owner], kept[owner] + index].tolist())
        self.num_pages[slots] = kept

    def slide(self, slots: np.ndarray, starts: np.ndarray) -> None:
        """Give back the pages that lie before the window of each slot's next token."""
        if self.behind is None:
            return
        firsts = starts // self.page_size - self.behind
        moved = firsts > self._released[slots]
        for slot, first in zip(slots[moved].tolist(), firsts[moved].tolist(), strict=True):
            row = self.block_table[slot]
            self.pool.free(row[self._released.item(slot) : first].tolist())
            row[:first] = row.item(first)
            self._released[slot], self.published[slot] = first, max(first, self.published[slot])

    def wanted(self, slots: np.ndarray, lengths: np.ndarray, chunks: np.ndarray) -> int:
        """How many more pages these slots will take, to reach `lengths` in such `chunks`."""
        more = -(-lengths // self.page_size) - self.num_pages[slots]
        if self.behind:  # Giving back a shared page may free nothing.
            own = self.num_pages[slots] - np.maximum(self._released, self._shared)[slots]
            more = np.minimum(more, self.behind + 1 + chunks // self.page_size - own)
        return int(np.maximum(more, 0).sum())

    def wanted_to_start(self, pages: list[int], count: int, length: int, chunk: int) -> int:
        """The same for a waiting sequence, which will `share` these."""
        more = -(-length // self.page_size) - count
        if self.behind:
            more = min(more, self.behind + 1 + chunk // self.page_size)
        return more + len(pages) - self.pool.count_held(pages)

    def publish(self, slot: int, hashes: list[bytes]) -> None:
        """Make a slot's first pages findable. `hashes` has one for each."""
        if (first := self.published.item(slot)) < len(hashes):
            pages = self.block_table[slot, first : len(hashes)].tolist()
            for page, block_hash in zip(pages, hashes[first:], strict=True):
                self.pool.publish(page, block_hash)
            self.published[slot] = len(hashes)

    def publish_all(self, slots: np.ndarray, hashes: list[list[bytes]]) -> None:
        firsts = self.published[slots]
        counts = np.maximum(np.array([*map(len, hashes)]), firsts)
        owner, index = ranges(counts - firsts)
        index = index + firsts[owner]
        pages = self.block_table[slots[owner], index]
        for page, own, place in zip(pages.tolist(), owner.tolist(), index.tolist(), strict=True):
            self.pool.publish(page, hashes[own][place])
        self.published[slots] = counts

    def free(self, slots: np.ndarray) -> None:
        firsts = self._released[slots]
        owner, index = ranges(self.num_pages[slots] - firsts)
        self.pool.free(self.block_table[slots[owner], firsts[owner] + index].tolist())
        self.num_pages[slots] = 0

    def _append(self, slot: int, start: int, pages: list[int]) -> None:
        self.num_pages[slot] = end = start + len(pages)
        self._widen(end)
        self.block_table[slot, start:end] = pages

    def _widen(self, pages: int) -> None:
        if pages > self.block_table.shape[1]:
            self.block_table = np.pad(self.block_table, ((0, 0), (0, pages)))
