"""What the scheduler knows of one sequence, and of all that are running."""

import functools
import hashlib
from array import array

import numpy as np
from msgspec import Struct, field

from batchgen.protocol.core import CoreRequest, Task
from batchgen_kernels.ragged import ranges

_BUFFERED_TOKENS = 256  # sampled tokens that wait in a slot before they join their sequence
# A chat prompt ends in a cue, such as "<think>", that the template may leave out of the next turn.
_MAX_CUE_TOKENS = 8


class Sequence(Struct, eq=False, gc=False):
    request: CoreRequest
    # The prompt, then the sampled tokens. While it runs, `PersistentBatch.sync` adds the latest.
    tokens: "array[int]"
    limit: int  # No token is sampled beyond this length. All but the last must fit in the cache.
    salt: bytes = b""  # Only sequences with equal salts share pages.
    logits_from: int | None = None  # for prompt logprobs: the first position not yet scored
    slot: int | None = None  # in the persistent batch, while it runs
    deferrals: int = 0  # steps for which it has waited for another sequence's prefix
    horizon: float = 0  # `Scheduler.horizon` when this was admitted
    block_hashes: list[bytes] = field(default_factory=list)  # one for each full page of `tokens`
    branches: tuple[int, ...] = ()  # the numbers of pages after which another prompt parts from it

    @property
    def output(self) -> "array[int]":
        return self.tokens[len(self.request.prompt) :]

    @property
    def reusable(self) -> int:
        """How many tokens may come from the prefix cache. Those that need logits may not."""
        return len(self.tokens) - 1 if self.logits_from is None else self.logits_from

    def pages_for_follow_up(self, page_size: int) -> int:
        """How many full pages of its prompt the conversation's next turn would begin with."""
        if not self.request.may_continue:
            return 0
        return max(0, len(self.request.prompt) - _MAX_CUE_TOKENS) // page_size

    def hashes_to(self, length: int, page_size: int) -> list[bytes]:
        """A chained hash for each full page among the first `length` tokens."""
        hashes = self.block_hashes
        count, before = length // page_size, hashes[-1] if hashes else self.salt
        for start in range(len(hashes) * page_size, count * page_size, page_size):
            hashes.append(before := _block_hash(before + self.tokens[start : start + page_size]))
        return hashes[:count]


@functools.lru_cache(maxsize=8192)  # A job's prompts mostly begin alike.
def _block_hash(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=16).digest()


class PersistentBatch:
    """The running sequences. Each holds a slot in these arrays from its admission to its end.

    A step updates all slots with a few array operations, whatever their number. Other classes keep
    their own arrays by the same slots: the block table, sampling parameters and penalties.

    Attributes:
        serials: 0 for a free slot, and otherwise the sequence's place in the order of admission.
            No two admissions have the same, so it also shows that a slot has changed hands.
        prefill_lengths: its tokens at admission: the prompt, and any output from before a
            pre-emption.
        host_lengths: its tokens at admission, or at the latest check of draft tokens. Later
            tokens reach the model on the device.
        computed: its tokens that are in the KV cache, once all launched steps have run.
        lengths: all its tokens, those that launched steps will sample included.
        received: its tokens that have reached the host.
        limits: its `limit`.
        num_drafts: the draft tokens that a launched step checks. Only `computed` counts them.
        generates: whether its task draws tokens.
    """

    def __init__(self, slots: int) -> None:
        self.sequences = np.full(slots, None, object)
        self.serials, self.prefill_lengths, self.limits = np.zeros((3, slots), np.int64)
        self.computed, self.lengths, self.received = np.zeros((3, slots), np.int64)
        self.host_lengths, self.num_drafts = np.zeros((2, slots), np.int64)
        self.generates = np.zeros(slots, bool)
        self._buffer = np.zeros((slots, _BUFFERED_TOKENS), np.int32)
        self._buffer_bytes = self._buffer.data.cast("B")  # It is sliced faster than an array.
        self._buffered = np.zeros(slots, np.int64)
        self._free = list(reversed(range(slots)))
        self._admissions = 0

    def __len__(self) -> int:
        return len(self.serials) - len(self._free)

    def is_occupied(self, slots: np.ndarray | int) -> np.ndarray:
        return np.asarray(self.serials[slots] > 0)

    def occupied(self) -> np.ndarray:
        return np.flatnonzero(self.serials)

    def oldest_first(self) -> np.ndarray:
        """The occupied slots, in order of admission."""
        return np.argsort(self.serials)[len(self._free) :]

    def take_slots(self, sequences: list[Sequence], horizon: float) -> list[int]:
        """`fill` must follow, once for all the sequences that a step admits."""
        slots = [self._free.pop() for _ in sequences]
        for sequence, slot in zip(sequences, slots, strict=True):
            sequence.slot = slot
            sequence.horizon = horizon
            self.sequences[slot] = sequence
        return slots

    def fill(self, slots: np.ndarray, sequences: list[Sequence], computed: np.ndarray) -> None:
        self.serials[slots] = self._admissions + 1 + np.arange(len(slots))
        self._admissions += len(slots)
        lengths = np.array([len(sequence.tokens) for sequence in sequences])
        self.prefill_lengths[slots] = self.host_lengths[slots] = lengths
        self.lengths[slots] = self.received[slots] = lengths
        self.computed[slots] = computed
        self.num_drafts[slots] = 0
        self.limits[slots] = [sequence.limit for sequence in sequences]
        self.generates[slots] = [sequence.request.task is Task.GENERATE for sequence in sequences]

    def remove(self, slots: np.ndarray) -> None:
        """Their sequences must have been brought up to date by `sync`."""
        for sequence in self.sequences[slots]:
            sequence.slot = None
        self.sequences[slots], self.serials[slots] = None, 0
        self._free += slots.tolist()

    def receive(self, slots: np.ndarray, tokens: np.ndarray) -> None:
        """Append one token to each of these slots."""
        places = self._buffered[slots]
        self._buffer[slots, places] = tokens
        self._buffered[slots] = places + 1
        self.received[slots] += 1
        for slot in slots[places == _BUFFERED_TOKENS - 1].tolist():
            self.sync(slot)

    def receive_runs(self, slots: np.ndarray, counts: np.ndarray, tokens: np.ndarray) -> None:
        """Append to each slot so many of the int32 `tokens`, in turn."""
        owner, turn = ranges(counts)
        fits = self._buffered[slots] + counts < _BUFFERED_TOKENS
        places = self._buffered[slots][owner] + turn
        self._buffer[slots[owner][fits[owner]], places[fits[owner]]] = tokens[fits[owner]]
        self._buffered[slots[fits]] += counts[fits]
        ends = np.cumsum(counts)
        for slot, start, end in np.stack([slots, ends - counts, ends], 1)[~fits].tolist():
            self.sync(slot).tokens.frombytes(tokens[start:end].tobytes())
        self.received[slots] += counts

    def is_buffered(self, slots: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Whether these tokens have yet to join their sequences."""
        return np.asarray(positions >= self.received[slots] - self._buffered[slots])

    def latest(self, slots: np.ndarray) -> np.ndarray:
        """The last token that each has received, which must be buffered."""
        return np.asarray(self._buffer[slots, self._buffered[slots] - 1])

    def sync(self, slot: int) -> Sequence:
        """A slot's sequence, with its `tokens` brought up to date."""
        sequence: Sequence = self.sequences[slot]
        if count := self._buffered.item(slot):
            start = 4 * _BUFFERED_TOKENS * slot
            sequence.tokens.frombytes(self._buffer_bytes[start : start + 4 * count])
            self._buffered[slot] = 0
        return sequence

    def sync_all(self, slots: np.ndarray) -> list[Sequence]:
        """`sync`, for many slots."""
        behind = slots[self._buffered[slots] > 0]
        starts = 4 * _BUFFERED_TOKENS * behind
        ends = starts + 4 * self._buffered[behind]
        for sequence, start, end in zip(
            self.sequences[behind].tolist(), starts.tolist(), ends.tolist(), strict=True
        ):
            sequence.tokens.frombytes(self._buffer_bytes[start:end])
        self._buffered[behind] = 0
        sequences: list[Sequence] = self.sequences[slots].tolist()
        return sequences
