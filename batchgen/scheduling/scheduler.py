"""A scheduler with no phases.

Each sequence has some tokens, and a count of those already in the cache. A step hands out a budget
of tokens to close the gaps, oldest sequence first. A prompt, a chunk of one, a decoded token, the
rest of a cached prefix and a recomputation differ only in the size of the gap.

With a budget of 8, a decoding sequence A (5 of 6 tokens computed) and a new prompt B of 10 tokens
get the chunks A[5:6] and B[0:7]. The next step has A[6:7] and B[7:10], and samples for both.

A step is scheduled while the one before is still running, so the counts here describe the state
after all scheduled steps. Steps run in order, which makes that safe.
"""

from typing import Generic, NamedTuple

import numpy as np

from batchgen.scheduling.kv_cache_manager import KVCacheManager, PagePool, PrefixHit
from batchgen.scheduling.planner import Planner
from batchgen.scheduling.sequence import PersistentBatch, S

# A sequence waits a step if it can then copy a longer prefix: once for an instruction that all
# lines share, say, and once for the rest of the prompt that its `n` siblings share.
_MOST_DEFERRALS = 2
_HORIZON_DECAY = 0.994  # for each sequence that leaves


class SchedulerOutput(NamedTuple, Generic[S]):
    """One step. The arrays have an entry for each chunk: tokens `start` to `end` of a slot."""

    slots: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    samples: np.ndarray  # whether the chunk ends its sequence, so that the next token is drawn
    admitted: list[S]  # the sequences that have just been given slots. Their chunks come last.
    copies: list[tuple[int, int]]  # pages to copy before the step: from, and to


class Scheduler(Generic[S]):
    def __init__(self, pool: PagePool, page_size: int, max_sequences: int, max_tokens: int) -> None:
        self._max_sequences, self._max_tokens = min(max_sequences, max_tokens), max_tokens
        self.kv_cache = KVCacheManager(pool, page_size, self._max_sequences)
        self.waiting = Planner[S](page_size)
        self.running = PersistentBatch[S](self._max_sequences)
        self.preemptions = 0
        self.cached_tokens = 0
        # How many more tokens to leave room for in each sequence. Outputs usually end long before
        # their limit, so this is learnt: it shrinks as sequences end, and grows on a pre-emption.
        self.horizon = 256.0

    def add(self, sequence: S) -> None:
        self.waiting.add(sequence)

    def finish(self, sequence: S) -> None:
        """A running sequence has ended."""
        self._free(sequence)
        self.horizon *= _HORIZON_DECAY

    def withdraw(self, sequences: list[S]) -> None:
        """Take unfinished sequences out. One that is added again goes on as if pre-empted."""
        self.waiting.remove_all(set(sequences))
        for sequence in sequences:
            self._free(sequence)

    def _free(self, sequence: S) -> None:
        """Give back its pages and its slot, if it is running."""
        if (slot := sequence.slot) is not None:
            self.kv_cache.free(slot, self.running.sync(slot), int(self.running.computed[slot]))
            self.running.remove(slot)

    def schedule(self) -> SchedulerOutput[S]:
        """The next step. Call this only when no more than one step's tokens are awaited."""
        running, preemptions = self.running, self.preemptions
        slots, ends = self._advance_running()
        budget = self._max_tokens - int((ends - running.computed[slots]).sum())

        admitted: list[S] = []
        copies: list[tuple[int, int]] = []
        # After a pre-emption the cache is full, so admitting a sequence would only cause another.
        if self.preemptions == preemptions and (chunks := self._admit_waiting(budget, copies)):
            new_slots, new_ends = np.array(chunks).T
            slots, ends = np.append(slots, new_slots), np.append(ends, new_ends)
            admitted = running.sequences[new_slots].tolist()
        self.kv_cache.end_step()

        starts, samples = running.computed[slots], ends == running.lengths[slots]
        running.computed[slots] = ends
        running.lengths[slots] += samples
        return SchedulerOutput(slots, starts, ends, samples, admitted, copies)

    def _advance_running(self) -> tuple[np.ndarray, np.ndarray]:
        """Share the budget among the running sequences. Returns slots, and where each will end."""
        running, kv_cache = self.running, self.kv_cache
        slots = running.oldest_first()
        # A sequence at its limit is only waiting for its last token to reach the host.
        slots = slots[running.lengths[slots] < running.limits[slots]]
        starts = running.computed[slots]
        gaps = running.lengths[slots] - starts
        budgets = self._max_tokens - (np.cumsum(gaps) - gaps)  # what the older ones have left
        ends = starts + np.minimum(gaps, np.maximum(budgets, 0))

        for index in np.flatnonzero(ends > kv_cache.num_pages[slots] * kv_cache.page_size):
            self._allocate_or_preempt(int(slots[index]), int(ends[index]))
        not_preempted = running.serials[slots] > 0
        scheduled = (ends > starts) & not_preempted
        for index in np.flatnonzero(scheduled & (starts < running.prefill_lengths[slots])):
            kv_cache.publish(int(slots[index]), running.sequences[slots[index]], int(ends[index]))
        return slots[scheduled], ends[scheduled]

    def _allocate_or_preempt(self, slot: int, length: int) -> None:
        """Find pages for `length` tokens, at the cost of the youngest, which may be this one."""
        missing = self.kv_cache.missing(slot, length)
        while self.running.serials[slot]:  # until it is pre-empted itself
            if missing <= self.kv_cache.pool.available:
                self.kv_cache.allocate(slot, missing)
                return
            youngest = self.running.sequences[self.running.serials.argmax()]
            self._preempt(youngest)

    def _preempt(self, victim: S) -> None:
        """Free its pages. It will be the next to start, and is recomputed."""
        self._free(victim)
        self.waiting.put_back(victim)
        self.preemptions += 1
        self.horizon = max(self.horizon, 2 * victim.horizon + self.kv_cache.page_size)

    def _admit_waiting(self, budget: int, copies: list[tuple[int, int]]) -> list[tuple[int, int]]:
        """Start sequences while all have room to grow. Returns each one's slot and chunk's end."""
        free_slots = self._max_sequences - len(self.running)
        if not (budget and free_slots and self.waiting):
            return []
        spare, chunks, deferred = self._spare_pages(), [], []
        for _ in range(min(free_slots, len(self.waiting))):
            sequence = self.waiting.pop()
            hit = self.kv_cache.find_prefix(sequence)
            if hit.longer_next_step and sequence.deferrals < _MOST_DEFERRALS:
                sequence.deferrals += 1
                deferred.append(sequence)
                continue
            length = min(len(sequence.tokens) + int(self.horizon), sequence.limit - 1)
            spare -= self._pages(length) - self.kv_cache.pool.count_held(hit.pages)
            if spare < 0 and self.running:  # Alone, it starts even with no room to grow.
                deferred.append(sequence)
                break
            end = min(len(sequence.tokens), hit.tokens + budget)
            chunks.append((self._admit(sequence, hit, end, copies), end))
            budget -= end - hit.tokens
            if not budget:
                break
        for sequence in reversed(deferred):
            self.waiting.put_back(sequence)
        return chunks

    def _admit(self, sequence: S, hit: PrefixHit, end: int, copies: list[tuple[int, int]]) -> int:
        """Give a sequence a slot, its cached prefix, and pages up to `end`."""
        slot = self.running.add(sequence, computed=hit.tokens)
        self.kv_cache.share(slot, hit.pages)
        own_pages = self.kv_cache.allocate(slot, self._pages(end) - len(hit.pages))
        if hit.source is not None:
            copies.append((hit.source, own_pages[0]))
        self.kv_cache.publish(slot, sequence, end)
        self.cached_tokens += hit.tokens
        sequence.horizon = self.horizon
        return slot

    def _spare_pages(self) -> int:
        """What will be left when all running sequences have grown by `horizon` tokens."""
        running, slots = self.running, np.flatnonzero(self.running.serials)
        lengths = np.minimum(running.lengths[slots] + int(self.horizon), running.limits[slots] - 1)
        wanted = -(-lengths // self.kv_cache.page_size) - self.kv_cache.num_pages[slots]
        return self.kv_cache.pool.available - int(wanted.sum())

    def _pages(self, tokens: int) -> int:
        return -(-tokens // self.kv_cache.page_size)
