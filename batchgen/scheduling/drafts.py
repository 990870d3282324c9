"""Gives draft tokens the room that a step has left, and rolls back those that were wrong.

They come from text (a prediction or a repeat), which the host has, or from a draft model, whose
tokens are still to be drawn on the device.
"""

from array import array
from typing import Protocol

import numpy as np

from batchgen.protocol.core import CoreRequest
from batchgen.scheduling.draft_policy import MAX_REPLAYED_TOKENS
from batchgen.scheduling.draft_scheduler import DraftScheduler
from batchgen.scheduling.kv_cache_manager import KVCacheManager
from batchgen.scheduling.output import SchedulerOutput, device_token
from batchgen.scheduling.sequence import PersistentBatch
from batchgen_kernels.ragged import ranges


class Proposer(Protocol):
    """Finds draft tokens in text."""

    def fill_slots(self, slots: np.ndarray, requests: list[CoreRequest]) -> None: ...

    def begin_step(self, running: int, tokens: int) -> bool:
        """Whether it may propose anything, in a step that has `tokens` of other work."""

    def choose(self, slots: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Indices into `slots`: the sequences to propose for, best first."""

    def propose(self, slot: int, tokens: "array[int]", unseen: int, room: int) -> "array[int]":
        """Up to `room` tokens to follow `tokens` and `unseen` more, which are on the device."""

    def observe(self, slot: int, length: int, proposed: int, accepted: int) -> None:
        """Draft tokens have been checked, and have left their sequence at `length`."""


class Drafts:
    def __init__(
        self,
        running: PersistentBatch,
        max_tokens: int,
        proposer: Proposer,
        model: DraftScheduler | None,
    ) -> None:
        self._running, self._max_tokens = running, max_tokens
        self._proposer, self.model = proposer, model
        self._slots = len(running.serials)
        self._is_from_model = np.zeros(self._slots, bool)
        self._chunk_starts = np.zeros(self._slots, np.int64)  # of the chunks that hold them

    def fill_slots(self, slots: np.ndarray, requests: list[CoreRequest]) -> None:
        self._proposer.fill_slots(slots, requests)
        if self.model:
            self.model.fill_slots(slots, requests)

    def free(self, slots: np.ndarray) -> None:
        if self.model:
            self.model.free(slots)

    def reserve(self, kv_cache: KVCacheManager, slots: np.ndarray, tokens: int) -> np.ndarray:
        """Set `num_drafts` for some of the slots that draw in a step of so many `tokens`.

        Returns all their draft tokens, end to end.
        """
        running, budget = self._running, self._max_tokens - tokens
        if kv_cache.states:  # A miss may undo the whole chunk, so it must be short.
            slots = slots[(running.lengths - running.computed)[slots] <= 1 + MAX_REPLAYED_TOKENS]
        from_model = 0
        if self.model:
            self.model.policy.begin_step()
            from_model = self._reserve_for_model(kv_cache, slots, self.model.choose(slots), budget)
            budget -= from_model
        found = self._from_text(kv_cache, slots, budget) if budget else {}
        if not (found or from_model):
            return np.zeros(0, np.int32)

        slots = slots[running.num_drafts[slots] > 0]
        self._chunk_starts[slots] = running.computed[slots]
        owner, turn = ranges(running.num_drafts[slots])
        drafts = device_token(slots[owner], 1 + turn, self._slots)
        texts = map(found.__getitem__, slots[~self._is_from_model[slots]].tolist())
        drafts[~self._is_from_model[slots[owner]]] = np.frombuffer(b"".join(texts), np.int32)
        return drafts

    def add_passes(self, step: SchedulerOutput) -> SchedulerOutput:
        """The step, with the runs of the draft model, if there is one."""
        if not self.model:
            return step
        return self.model.add_passes(step, self._running.num_drafts * self._is_from_model)

    def _reserve_for_model(
        self, kv_cache: KVCacheManager, slots: np.ndarray, wanted: np.ndarray, budget: int
    ) -> int:
        """Cut down the `wanted` numbers of drafts to what has room. Returns their total."""
        running = self._running
        lengths = running.lengths[slots]
        counts = np.minimum(wanted, running.limits[slots] - 1 - lengths)
        counts[np.cumsum(counts) > budget] = 0
        if states := kv_cache.states:
            needs_spare = counts > states.max_undone
            lacks_spare = needs_spare & (np.cumsum(needs_spare) > states.pool.available)
            counts[lacks_spare] = states.max_undone
        room = kv_cache.num_pages[slots] * kv_cache.page_size - lengths
        short = np.flatnonzero(counts > room)
        if len(short) and not kv_cache.grow_all(slots[short], (lengths + counts)[short]):
            counts[short] = room[short]
        running.num_drafts[slots], self._is_from_model[slots] = counts, counts > 0
        if kv_cache.states:
            kv_cache.states.begin_drafts(slots, counts)
        return int(counts.sum())

    def _from_text(
        self, kv_cache: KVCacheManager, slots: np.ndarray, budget: int
    ) -> "dict[int, array[int]]":
        running = self._running
        found: dict[int, array[int]] = {}
        if not self._proposer.begin_step(len(running), self._max_tokens - budget):
            return found
        slots = slots[running.num_drafts[slots] == 0]
        for slot in slots[self._proposer.choose(slots, running.lengths[slots])].tolist():
            length = int(running.lengths[slot])
            room = min(length + budget, kv_cache.room(slot), int(running.limits[slot]) - 1) - length
            if room <= 0 or (kv_cache.states and not kv_cache.states.pool.available):
                continue
            tokens = running.sync(slot).tokens
            if drafts := self._proposer.propose(slot, tokens, length - len(tokens), room):
                found[slot], running.num_drafts[slot] = drafts, len(drafts)
                budget -= len(drafts)
                kv_cache.grow(slot, length + len(drafts))
                if kv_cache.states:
                    kv_cache.states.begin_drafts(np.array([slot]), np.array([len(drafts)]))
        return found

    def roll_back(self, kv_cache: KVCacheManager, slots: np.ndarray) -> np.ndarray:
        """These have their accepted drafts and one more token. Returns those that missed."""
        running = self._running
        lengths, proposed = running.received[slots], running.num_drafts[slots]
        accepted = lengths - running.lengths[slots]
        missed = accepted < proposed
        running.computed[slots] = lengths - 1
        running.lengths[slots] = running.host_lengths[slots] = lengths
        running.num_drafts[slots] = 0
        kv_cache.shrink(slots, lengths)
        if kv_cache.states:
            behind = kv_cache.states.end_drafts(slots, rejected=proposed - accepted)
            running.computed[behind] = self._chunk_starts[behind]
            for slot in behind.tolist():  # Its next chunk is read from the sequence's tokens.
                running.sync(slot)

        from_model = self._is_from_model[slots]
        self._is_from_model[slots] = False
        for outcome in np.stack([slots, lengths, proposed, accepted], 1)[~from_model].tolist():
            self._proposer.observe(*outcome)
        if self.model and from_model.any():
            hits, misses = accepted[from_model].sum(), missed[from_model].sum()
            self.model.policy.observe(int(hits), int(misses))
        missed_slots: np.ndarray = slots[missed]
        return missed_slots
