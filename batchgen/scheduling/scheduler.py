"""A scheduler with no phases.

Each sequence has some tokens, and a count of those already in the cache. A step hands out a budget
of tokens to close the gaps, oldest sequence first. A prompt, a chunk of one, a decoded token, the
rest of a cached prefix and a recomputation differ only in the size of the gap.

A step is planned while the one before is still running, so the counts here describe the state
after all planned steps. Steps run in order, which makes that safe.
"""

import hashlib
from array import array
from collections import deque
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from batchgen.scheduling.pages import PagePool


@dataclass(eq=False, kw_only=True)
class Sequence:
    tokens: "array[int]"  # the prompt, then the sampled tokens that have reached the host
    limit: int  # No token is sampled beyond this length. All but the last must fit in the pool.
    salt: bytes = b""  # Only sequences with equal salts share pages.
    awaited: int = 0  # tokens that planned steps will sample
    computed: int = 0
    pages: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)  # one for each full page of `tokens`
    published: int = 0  # leading pages that the prefix cache has been told of

    @property
    def length(self) -> int:
        return len(self.tokens) + self.awaited

    def receive(self, token: int) -> None:
        self.tokens.append(token)
        self.awaited -= 1


S = TypeVar("S", bound=Sequence)


class Chunk(NamedTuple, Generic[S]):
    """Tokens `start` to `end` of a sequence. If they are its last, the step samples the next."""

    sequence: S
    start: int
    end: int
    samples: bool


class Scheduler(Generic[S]):
    def __init__(self, pool: PagePool, page_size: int, max_sequences: int, max_tokens: int) -> None:
        self.pool = pool
        self.waiting: deque[S] = deque()
        self.running: list[S] = []  # oldest first
        self.preemptions = 0
        self.cached_tokens = 0
        self._page_size = page_size
        self._max_sequences = min(max_sequences, max_tokens)
        self._max_tokens = max_tokens

    def add(self, sequence: S) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: S) -> None:
        (self.running if sequence.pages else self.waiting).remove(sequence)
        self.pool.release(sequence.pages)
        sequence.pages, sequence.computed, sequence.published = [], 0, 0

    def plan(self) -> list[Chunk[S]]:
        """The next step. Call this only when no more than one step's tokens are awaited."""
        chunks, budget, preemptions = [], self._max_tokens, self.preemptions
        index = 0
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
        """Start the first waiting sequence, if its whole prompt fits with room to spare."""
        if not self.waiting or len(self.running) >= self._max_sequences:
            return False
        sequence = self.waiting[0]
        # The last token is always computed, since its logits are needed.
        cached = self.pool.find(self._digests(sequence, len(sequence.tokens) - 1))
        needed = self._pages_for(sequence.length) - sum(map(self.pool.is_held, cached))
        spare = min(len(self.running), self.pool.capacity // 16)
        if needed + spare > self.pool.available:
            return False
        self.pool.share(cached)
        sequence.pages, sequence.published = cached, len(cached)
        sequence.computed = len(cached) * self._page_size
        self.cached_tokens += sequence.computed
        self.running.append(self.waiting.popleft())
        return True

    def _grow(self, sequence: S, length: int) -> bool:
        """Find pages for `length` tokens by pre-empting the youngest. False if that is this one."""
        while len(sequence.pages) * self._page_size < length:
            if self.pool.available:
                sequence.pages.append(self.pool.take())
                continue
            victim = self.running[-1]
            self.remove(victim)
            self.waiting.appendleft(victim)
            self.preemptions += 1
            if victim is sequence:
                return False
        return True

    def _publish(self, sequence: S) -> None:
        """Offer full pages at once: each layer writes all of a step's keys before it reads any."""
        known = min(sequence.computed, len(sequence.tokens))
        if known // self._page_size > sequence.published:
            digests = self._digests(sequence, known)
            for index in range(sequence.published, len(digests)):
                self.pool.publish(sequence.pages[index], digests[index])
            sequence.published = len(digests)

    def _digests(self, sequence: S, length: int) -> list[bytes]:
        """A chained digest for each full page among the first `length` tokens."""
        size, digests = self._page_size, sequence.digests
        for start in range(len(digests) * size, length - size + 1, size):
            before = digests[-1] if digests else sequence.salt
            page = sequence.tokens[start : start + size].tobytes()
            digests.append(hashlib.blake2b(before + page, digest_size=16).digest())
        return digests[: length // size]

    def _pages_for(self, length: int) -> int:
        return -(-length // self._page_size)
