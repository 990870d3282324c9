"""A scheduler with no phases.

Each sequence has some tokens, and a count of those already in the cache. A step hands out a budget
of tokens to close the gaps, oldest sequence first. A prompt, a chunk of one, a decoded token, the
rest of a cached prefix and a recomputation differ only in the size of the gap.

A step is planned while the one before is still running, so the counts here describe the state
after all planned steps. Steps run in order, which makes that safe.
"""

from typing import Generic, NamedTuple

from batchgen.scheduling.kv_cache_manager import PagePool
from batchgen.scheduling.planner import Planner
from batchgen.scheduling.sequence import S


class Chunk(NamedTuple, Generic[S]):
    """Tokens `start` to `end` of a sequence. If they are its last, the step samples the next."""

    sequence: S
    start: int
    end: int
    samples: bool


class Scheduler(Generic[S]):
    def __init__(self, pool: PagePool, page_size: int, max_sequences: int, max_tokens: int) -> None:
        self.pool = pool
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
        self._max_tokens = max_tokens

    def add(self, sequence: S) -> None:
        self.waiting.add(sequence)

    def remove(self, sequence: S) -> None:
        self.horizon *= 0.994
        (self.running if sequence.pages else self.waiting).remove(sequence)
        self.pool.release(sequence.pages)
        sequence.pages, sequence.computed, sequence.published = [], 0, 0

    def plan(self) -> list[Chunk[S]]:
        """The next step. Call this only when no more than one step's tokens are awaited."""
        chunks, budget, preemptions = [], self._max_tokens, self.preemptions
        index, self._promised = 0, None
        # After a pre-emption the pool is full, so admitting a sequence would only cause another.
        while budget and (
            index < len(self.running) or (self.preemptions == preemptions and self._admit())
        ):
            sequence = self.running[index]
            index += 1
            length = sequence.length
            end = min(length, sequence.computed + budget)
            if length < sequence.limit and self._grow(sequence, end):
                chunks.append(Chunk(sequence, sequence.computed, end, end == length))
                budget -= end - sequence.computed
                sequence.computed = end
                sequence.awaited += end == length
                self._publish(sequence)
        return chunks

    def _admit(self) -> bool:
        """Start the next waiting sequence, if there is room for it and all the others to grow."""
        if not self.waiting or len(self.running) >= self._max_sequences:
            return False
        sequence = self.waiting.first()
        cached = self.pool.find(sequence.reusable_digests(self._page_size))
        if self._promised is None:
            self._promised = sum(self._forecast(s) - len(s.pages) for s in self.running)
        needed = self._forecast(sequence) - sum(map(self.pool.is_held, cached))
        if self.running and self._promised + needed > self.pool.available:
            return False
        self._promised += self._forecast(sequence) - len(cached)
        self.waiting.remove(sequence)
        self.pool.share(cached)
        sequence.pages, sequence.published = cached, len(cached)
        sequence.computed = len(cached) * self._page_size
        self.cached_tokens += sequence.computed
        sequence.horizon = self.horizon
        self.running.append(sequence)
        return True

    def _forecast(self, sequence: S) -> int:
        """The pages that it will hold `horizon` tokens from now."""
        return -(-min(sequence.length + int(self.horizon), sequence.limit - 1) // self._page_size)

    def _grow(self, sequence: S, length: int) -> bool:
        """Find pages for `length` tokens by pre-empting the youngest. False if that is this one."""
        while len(sequence.pages) * self._page_size < length:
            if self.pool.available:
                sequence.pages.append(self.pool.take())
                self._promised = self._promised and self._promised - 1
                continue
            victim = self.running[-1]
            self.remove(victim)
            self.waiting.put_back(victim)
            self.preemptions += 1
            self.horizon = max(self.horizon, 2 * victim.horizon + self._page_size)
            if victim is sequence:
                return False
        return True

    def _publish(self, sequence: S) -> None:
        """Offer full pages at once: each layer writes all of a step's keys before it reads any."""
        known = min(sequence.computed, len(sequence.tokens))
        if known // self._page_size > sequence.published:
            digests = sequence.digests_to(known, self._page_size)
            for index in range(sequence.published, len(digests)):
                self.pool.publish(sequence.pages[index], digests[index])
            sequence.published = len(digests)
