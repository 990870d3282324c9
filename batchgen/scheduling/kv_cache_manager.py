"""The KV cache manager owns all pages, and finds the prefixes that sequences can share.

With pages of 4 tokens, let "abcdefg" be in the cache, in pages 0 (abcd) and 1 (efg). A new prompt
"abcdefxy" *shares* page 0, which is full and never changes. It also has "ef" in common with page 1,
but must write its own tokens after them, so it gets a *copy* of that page. Only "xy" is computed.

A model may have three kinds of layer, and a prefix counts only if every kind can go on from it:

    full attention      needs all its pages                     `PageTable`
    a sliding window    needs the last few                      `PageTable`
    recurrent           needs a state at its end, so no copy    `StateTable`
"""

import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from batchgen.scheduling.cache_layout import CacheLayout
from batchgen.scheduling.copy_sources import CopySources
from batchgen.scheduling.page_pool import PagePool
from batchgen.scheduling.page_table import PageTable
from batchgen.scheduling.sequence import Sequence
from batchgen.scheduling.state_table import StateTable

# In a block of sequences, so many search for a page to copy, and so many offer their own. More do
# only if their prefixes differ, since each costs the host some time.
_SAMPLE, _MAX_OFFERS = 16, 128
# Prefixes that differ in length by no more than this count as alike: among many texts, some begin
# with the same word by chance.
_CHANCE_TOKENS = 2


class PrefixHit(NamedTuple):
    tokens: int
    full_pages: int
    pages: list[list[int]]  # for each pool, those to share
    sources: tuple[int, ...]  # for each table, a page to copy for the next one; or none
    longer_next_step: bool  # whether the step being scheduled leaves more of it to copy
    branches: dict[int, bytes]  # after it: the lengths at which to keep a state, with their hashes


class KVCacheManager:
    """
    Attributes:
        capacities: the number of pages in each of the layout's pools.
        table_of: for each kind of attention, which of `tables` it uses.
    """

    def __init__(self, layout: CacheLayout, capacities: np.ndarray, slots: int) -> None:
        self.capacities, self.page_size = capacities, layout.page_size
        kinds = len(layout.windows)
        self.table_of = list(range(kinds))
        sizes = list(zip(capacities.tolist(), layout.page_bytes, strict=True))
        if layout.windows[0] is None and capacities[0] == capacities[:kinds].min():
            # Full attention runs out first, so windows gain nothing from tables of their own.
            self.table_of = [0] * kinds
            sizes[:kinds] = [(int(capacities[0]), sum(layout.page_bytes[:kinds]))]
        self.pools = [PagePool(pages, layout.idle_bytes // size) for pages, size in sizes]
        self.tables = [
            PageTable(self.pools[kind], self.page_size, layout.windows[kind], slots)
            for kind in sorted(set(self.table_of))
        ]
        self.states: StateTable | None = None
        if layout.has_states:
            self.states = StateTable(self.pools[-1], slots, layout.max_undone_drafts)
        self.num_pages = self.tables[0].num_pages  # the same in every table
        self._sources = CopySources(len(self.tables))
        for kind, table in enumerate(self.tables):
            table.pool.on_allocate = functools.partial(self._sources.withdraw, kind)
        self._min_copy = max(1, self.page_size // 8)  # Fewer tokens cost less to compute.

    def find_prefix(self, sequence: Sequence) -> PrefixHit:
        """The longest cached prefix of a sequence."""
        size, reusable = self.page_size, sequence.reusable
        hashes = sequence.hashes_to(reusable, size)
        count, pages = self._find_pages(hashes, needs_state=False)
        if self.states:
            # Another sequence has been as far as the pages go, so that too is a branch.
            ends = sorted({*sequence.branches, count, sequence.pages_for_follow_up(size)})
            count, pages = self._find_pages(hashes[:count], needs_state=True)
            branches = {end * size: hashes[end - 1] for end in ends if count < end <= len(hashes)}
            pages.append(self.states.pool.find(hashes[:count][-1:]))
            return PrefixHit(count * size, count, pages, (), False, branches)

        start, parent = count * size, _parent(sequence, count)
        rest = sequence.tokens[start : min(start + size, reusable)].tobytes()
        common, sources = self._sources.closest(parent, rest, self._min_copy)
        longer = self._sources.is_coming(parent, rest, common + self._min_copy)
        return PrefixHit(start + common, count, pages, sources, longer, {})

    def _find_pages(self, hashes: list[bytes], needs_state: bool) -> tuple[int, list[list[int]]]:
        """The most full pages that all tables can go on from, and what each must share for that."""
        full = [table.pool.find(hashes) for table in self.tables if not table.behind]
        windowed = self.tables[len(full) :]
        if not (windowed or needs_state):
            return len(full[0]), full
        for count in range(len(full[0] if full else hashes), 0, -1):
            if needs_state and not self.pools[-1].knows(hashes[count - 1]):
                continue
            recent = []
            for table in windowed:
                visible = table.visible(hashes, count)
                if len(found := table.pool.find(visible)) < len(visible):
                    break
                recent.append(found)
            else:
                return count, [pages[:count] for pages in full] + recent
        return 0, [[] for _ in self.tables]

    def spare(self, slots: np.ndarray, lengths: np.ndarray, chunks: np.ndarray) -> list[int]:
        """What each pool will have left when these slots have grown to `lengths`."""
        spare = [t.pool.available - t.wanted(slots, lengths, chunks) for t in self.tables]
        return [*spare, self.states.pool.available - self.states.wanted()] if self.states else spare

    def wanted_to_start(self, hit: PrefixHit, length: int, chunk: int) -> list[int]:
        """What a waiting sequence will take from each pool, to grow to `length`."""
        wanted = [
            table.wanted_to_start(pages, hit.full_pages, length, chunk)
            for table, pages in zip(self.tables, hit.pages, strict=False)
        ]
        if self.states:
            idle = len(hit.pages[-1]) - self.states.pool.count_held(hit.pages[-1])
            wanted.append(1 + idle + bool(hit.branches))
        return wanted

    def start(self, slot: int, hit: PrefixHit) -> None:
        """Start a slot off with its cached prefix."""
        for table, pages in zip(self.tables, hit.pages, strict=False):
            table.share(slot, pages, hit.full_pages)
        if self.states:
            self.states.start(slot, hit.pages[-1], hit.branches)

    def sharers(
        self, leader: Sequence, hit: PrefixHit, waiting: Iterable[Sequence]
    ) -> Iterator[tuple[Sequence, int, tuple[int, ...]]]:
        """The first of `waiting`, as long as they would find the leader's full pages and no more.

        Each comes with its `PrefixHit.tokens` and `sources`. They also end at one that has clearly
        more in common with the sequence before it, since that is worth waiting a step for.
        """
        count, size, min_copy = hit.full_pages, self.page_size, self._min_copy
        start, last_shared = count * size, leader.block_hashes[count - 1 : count]
        parent, previous = _parent(leader, count), leader.tokens
        common, sources, copied, alike = hit.tokens - start, hit.sources, b"", 0
        for sequence in waiting:
            hashes, tokens, reusable = sequence.block_hashes, sequence.tokens, sequence.reusable
            if sequence.salt != leader.salt or reusable < start:
                return
            if hashes[count - 1 : count] != last_shared:
                return
            if len(hashes) > count and self.pools[0].knows(hashes[count]):
                return
            rest = tokens[start : min(start + size, reusable)].tobytes()
            if alike < _SAMPLE or not rest.startswith(copied):
                found, sources = self._sources.closest(parent, rest, min_copy)
                alike = alike + 1 if abs(found - common) <= _CHANCE_TOKENS else 0
                common, copied = found, rest[: 4 * found]
            near = slice(start, start + common + min_copy)
            if tokens[near] == previous[near]:
                return
            yield sequence, start + common, sources
            previous = tokens

    def allocate(self) -> list[int]:
        """A page in each table. A sharer takes its first at once, so no later one copies it."""
        return [pool.allocate() for pool in self.pools]

    def start_sharers(
        self,
        leader: int,
        count: int,
        slots: np.ndarray,
        sequences: list[Sequence],
        starts: list[int],
        first_pages: list[list[int]],
    ) -> None:
        """Give them the leader's first `count` pages, and their own for all their tokens."""
        lengths = np.array([len(sequence.tokens) for sequence in sequences])
        hashes = [sequence.block_hashes for sequence in sequences[:-1]]
        for table, firsts in zip(self.tables, np.array(first_pages).T, strict=True):
            table.start_like(leader, slots, count, firsts, lengths)
            if hashes:
                table.publish_all(slots[:-1], hashes)
        parent, own = _parent(sequences[0], count), slice(count * self.page_size, None)
        differ = max(starts) - min(starts) > _CHANCE_TOKENS
        offered = slice(-_MAX_OFFERS if differ else -_SAMPLE, -1)
        for sequence, pages in zip(sequences[offered], first_pages[offered], strict=True):
            tokens = sequence.tokens[own][: self.page_size]
            self._sources.offer(parent, tokens.tobytes(), tuple(pages))
        # All the last one's pages are offered: the next to start may be its sibling.
        self.publish(int(slots[-1]), sequences[-1], int(lengths[-1]))

    def room(self, slot: int) -> int:
        """The length to which a slot can grow now."""
        return min([table.room(slot) for table in self.tables])

    def grow(self, slot: int, length: int) -> None:
        for table in self.tables:
            table.grow(slot, length)

    def grow_all(self, slots: np.ndarray, lengths: np.ndarray) -> bool:
        """Grow these slots if there are pages for them all, and otherwise none."""
        missing = -(-lengths // self.page_size) - self.num_pages[slots]
        if missing.sum() > min([table.pool.available for table in self.tables]):
            return False
        for table in self.tables:
            table.add_pages(slots, missing)
        return True

    def shrink(self, slots: np.ndarray, lengths: np.ndarray) -> None:
        for table in self.tables:
            table.shrink(slots, lengths)

    def slide(self, slots: np.ndarray, starts: np.ndarray) -> None:
        for table in self.tables:
            table.slide(slots, starts)

    def publish(self, slot: int, sequence: Sequence, end: int) -> None:
        """Put the first `end` tokens in the prefix cache. The step being scheduled computes them.

        Full pages can be shared at once: a layer writes all of a step's keys before it reads any.
        """
        size, first = self.page_size, max([table.published.item(slot) for table in self.tables])
        hashes, count = sequence.hashes_to(end, size), -(-end // size)
        for table in self.tables:
            table.publish(slot, hashes)
        if self.states:
            return
        rows = [table.block_table[slot, first:count].tolist() for table in self.tables]
        for index, pages in enumerate(zip(*rows, strict=True), first):
            tokens = sequence.tokens[index * size : min((index + 1) * size, end)].tobytes()
            self._sources.offer(_parent(sequence, index), tokens, pages)

    def end_step(self, slots: np.ndarray, ends: np.ndarray) -> np.ndarray | None:
        """What the step writes becomes findable. Returns its chunks' states, if there are any."""
        self._sources.end_step()
        return self.states.advance(slots, ends) if self.states else None

    def free(self, slots: np.ndarray, sequences: list[Sequence], computed: np.ndarray) -> None:
        """Give back these slots' pages. The full ones stay findable until they are needed."""
        lengths = np.minimum(computed, [len(sequence.tokens) for sequence in sequences])
        for table in self.tables:
            has_new = np.flatnonzero(lengths // self.page_size > table.published[slots]).tolist()
            for index in has_new:
                hashes = sequences[index].hashes_to(lengths.item(index), self.page_size)
                table.publish(slots.item(index), hashes)
            table.free(slots)
        if self.states:
            for slot in slots.tolist():
                self.states.free(slot)


def _parent(sequence: Sequence, page: int) -> bytes:
    """What stands for the tokens before one of its pages."""
    return sequence.block_hashes[page - 1] if page else sequence.salt
