"""What the scheduler knows of one sequence, and of all that are running."""

import functools
import hashlib
import sys
from array import array
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np

_BUFFERED_TOKENS = 256  # sampled tokens that wait in a slot before they join their sequence


@dataclass(eq=False, kw_only=True, slots=True)
class ScheduledSequence:
    # The prompt, then the sampled tokens. While it runs, `PersistentBatch.sync` adds the latest.
    tokens: "array[int]"
    limit: int  # No token is sampled beyond this length. All but the last must fit in the cache.
    prompt_length: int
    salt: bytes = b""  # Only sequences with equal salts share pages.
    logits_from: int | None = None  # for prompt logprobs: the first position not yet scored
    slot: int | None = None  # in the persistent batch, while it runs
    deferrals: int = 0  # steps for which it has waited for another sequence's prefix
    horizon: float = 0  # `Scheduler.horizon` when this was admitted
    block_hashes: list[bytes] = field(default_factory=list)  # one for each full page of `tokens`
    branches: tuple[int, ...] = ()  # the numbers of pages after which another prompt parts from it
    draft: "array[int] | None" = None  # a guess at its output
    longest_guess: int = sys.maxsize

    @property
    def reusable(self) -> int:
        """How many tokens may come from the prefix cache. Those that need logits may not."""
        return len(self.tokens) - 1 if self.logits_from is None else self.logits_from

    def hashes_to(self, length: int, page_size: int) -> list[bytes]:
        """A chained hash for each full page among the first `length` tokens."""
        hashes = self.block_hashes
        for start in range(len(hashes) * page_size, length - page_size + 1, page_size):
            before = hashes[-1] if hashes else self.salt
            hashes.append(_block_hash(before + self.tokens[start : start + page_size].tobytes()))
        return hashes[: length // page_size]


@functools.lru_cache(maxsize=8192)  # A job's prompts mostly begin alike.
def _block_hash(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=16).digest()


S = TypeVar("S", bound=ScheduledSequence)


class PersistentBatch(Generic[S]):
    """The running sequences. Each holds a slot in these arrays from its admission to its end.

    A step updates all slots with a few array operations, whatever their number. Other classes keep
    their own arrays by the same slots: the block table, sampling parameters and penalties.

    Attributes:
        serials: 0 for a free slot, and otherwise the sequence's place in the order of admission.
            No two admissions have the same, so it also shows that a slot has changed hands.
        prefill_lengths: its tokens at admission: the prompt, and any output from before a
            pre-emption. Later ones are fed to the model on the device, but for those that the
            check of a guess has left.
        computed: its tokens that are in the KV cache, once all launched steps have run.
        lengths: all its tokens, those that launched steps will sample included.
        received: its tokens that have reached the host.
        limits: its `limit`.
        guessed: the guessed tokens that a launched step checks. Only `computed` counts them.
    """

    def __init__(self, slots: int) -> None:
        self.sequences = np.full(slots, None, object)
        self.serials, self.prefill_lengths, self.limits = np.zeros((3, slots), np.int64)
        self.computed, self.lengths, self.received, self.guessed = np.zeros((4, slots), np.int64)
        self._buffer = np.zeros((slots, _BUFFERED_TOKENS), np.int32)
        self._buffered = np.zeros(slots, np.int64)
        self._free = list(reversed(range(slots)))
        self._admissions = 0

    def __len__(self) -> int:
        return len(self.serials) - len(self._free)

    def oldest_first(self) -> np.ndarray:
        """The slots that are in use."""
        return np.argsort(self.serials)[len(self._free) :]

    def add(self, sequence: S, computed: int) -> int:
        sequence.slot = slot = self._free.pop()
        self._admissions += 1
        self.sequences[slot], self.serials[slot] = sequence, self._admissions
        self.prefill_lengths[slot] = self.lengths[slot] = self.received[slot] = len(sequence.tokens)
        self.computed[slot], self.limits[slot] = computed, sequence.limit
        return slot

    def remove(self, slot: int) -> None:
        self.sync(slot).slot = None
        self.sequences[slot], self.serials[slot], self.guessed[slot] = None, 0, 0
        self._free.append(slot)

    def receive(self, slots: np.ndarray, tokens: np.ndarray) -> None:
        """Append one token to each of these slots."""
        places = self._buffered[slots]
        self._buffer[slots, places] = tokens
        self._buffered[slots] = places + 1
        self.received[slots] += 1
        for slot in slots[places == _BUFFERED_TOKENS - 1].tolist():
            self.sync(slot)

    def receive_many(self, slot: int, tokens: np.ndarray) -> None:
        """Append int32 tokens to one slot."""
        self.sync(slot).tokens.frombytes(tokens.tobytes())
        self.received[slot] += len(tokens)

    def sync(self, slot: int) -> S:
        """A slot's sequence, with its `tokens` brought up to date."""
        sequence: S = self.sequences[slot]
        if count := self._buffered[slot]:
            sequence.tokens.frombytes(self._buffer[slot, :count].tobytes())
            self._buffered[slot] = 0
        return sequence
