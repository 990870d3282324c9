"""A scheduler with no phases.

Each sequence has some tokens, and a count of those already in the cache. A step hands out a budget
of tokens to close the gaps, oldest sequence first. A prompt, a chunk of one, a decoded token, the
rest of a cached prefix and a recomputation differ only in the size of the gap.

With a budget of 8, a decoding sequence A (5 of 6 tokens computed) and a new prompt B of 10 tokens
get the chunks A[5:6] and B[0:7]. The next step has A[6:7] and B[7:10], and samples for both.

A step is planned while the one before is still running, so the counts here describe the state
after all planned steps. Steps run in order, which makes that safe.
"""

from typing import Generic, NamedTuple

from batchgen.scheduling.kv_cache_manager import KVCacheManager
from batchgen.scheduling.planner import Planner
from batchgen.scheduling.sequence import S


class Chunk(NamedTuple, Generic[S]):
    """Tokens `start` to `end` of a sequence. If they are its last, the step samples the next."""

    sequence: S
    start: int
    end: int
    samples: bool


class Scheduler(Generic[S]):
    def __init__(
        self, kv_cache: KVCacheManager, page_size: int, max_sequences: int, max_tokens: int
    ) -> None:
        self.kv_cache = kv_cache
        self.waiting = Planner[S](page_size)
        self.running: list[S] = []  # oldest first
        self.preemptions = 0
        self.cached_tokens = 0
        # How many more tokens to leave room for in each sequence. Outputs usually end long before
        # their limit, so this is learnt: it shrinks as sequences end, and grows on a pre-emption.
        self.horizon = 256.0
        self._promised: int | None = None  # pages that running sequences are expected to take
        self._page_size = page_size
        self._max_sequences = min(max_sequences, max_tokens)
        self._max_tokens = self._budget = max_tokens
        self._chunks: list[Chunk[S]] = []

    def add(self, sequence: S) -> None:
        self.waiting.add(sequence)

    def finish(self, sequence: S) -> None:
        """Take a sequence out, and free its pages."""
        self.horizon *= 0.994
        (self.running if sequence.pages else self.waiting).remove(sequence)
        self.kv_cache.free(sequence.pages)
        sequence.pages, sequence.computed, sequence.published = [], 0, 0

    def schedule(self) -> list[Chunk[S]]:
        """The next step. Call this only when no more than one step's tokens are awaited."""
        self._chunks, self._budget, self._promised = [], self._max_tokens, None
        preemptions = self.preemptions
        for sequence in self.running:  # Pre-emption shortens this list from its end.
            self._advance(sequence)
        # After a pre-emption the cache is full, so admitting a sequence would only cause another.
        while self._budget and self.preemptions == preemptions:
            if not self._admit():
                break
            self._advance(self.running[-1])
        return self._chunks

    def _advance(self, sequence: S) -> None:
        """Give a running sequence as many of its uncomputed tokens as the budget allows."""
        start, length = sequence.computed, sequence.length
        end = min(length, start + self._budget)
        if start == end or length >= sequence.limit or not self._allocate(sequence, end):
            return
        self._chunks.append(Chunk(sequence, start, end, samples=end == length))
        self._budget -= end - start
        sequence.computed = end
        if end == length:
            sequence.awaited += 1
        self._publish(sequence)

    def _admit(self) -> bool:
        """Start the next waiting sequence, if there is room for it and all the others to grow."""
        if not self.waiting or len(self.running) >= self._max_sequences:
            return False
        sequence = self.waiting.first()
        cached = self.kv_cache.find(sequence.reusable_hashes(self._page_size))
        if self._promised is None:
            self._promised = sum(self._forecast(s) - len(s.pages) for s in self.running)
        needed = self._forecast(sequence) - sum(map(self.kv_cache.is_held, cached))
        if self.running and self._promised + needed > self.kv_cache.available:
            return False
        self._promised += self._forecast(sequence) - len(cached)
        self.waiting.remove(sequence)
        self.kv_cache.share(cached)
        sequence.pages, sequence.published = cached, len(cached)
        sequence.computed = len(cached) * self._page_size
        self.cached_tokens += sequence.computed
        sequence.horizon = self.horizon
        self.running.append(sequence)
        return True

    def _forecast(self, sequence: S) -> int:
        """The pages that it will hold `horizon` tokens from now."""
        return -(-min(sequence.length + int(self.horizon), sequence.limit - 1) // self._page_size)

    def _allocate(self, sequence: S, length: int) -> bool:
        """Find pages for `length` tokens by pre-empting the youngest. False if that is this one."""
        while len(sequence.pages) * self._page_size < length:
            if self.kv_cache.available:
                sequence.pages.append(self.kv_cache.allocate())
                self._promised = self._promised and self._promised - 1
                continue
            if self._preempt() is sequence:
                return False
        return True

    def _preempt(self) -> S:
        """Free the youngest sequence's pages. It will be the next to start, and is recomputed."""
        victim = self.running[-1]
        self.finish(victim)
        self.waiting.put_back(victim)
        self.preemptions += 1
        self.horizon = max(self.horizon, 2 * victim.horizon + self._page_size)
        return victim

    def _publish(self, sequence: S) -> None:
        """Offer full pages at once: each layer writes all of a step's keys before it reads any."""
        known = min(sequence.computed, len(sequence.tokens))
        if known // self._page_size > sequence.published:
            block_hashes = sequence.hashes_to(known, self._page_size)
            for index in range(sequence.published, len(block_hashes)):
                self.kv_cache.publish(sequence.pages[index], block_hashes[index])
            sequence.published = len(block_hashes)
