"""Schedules the passes of a draft model, which run just before the step that checks their tokens.

The draft model has a small cache of its own, and lags behind each sequence until drafting pays.
For a sequence "abcde" of which it has computed "abc", two drafts take two passes:

    pass 1 feeds    d e      and draws x
    pass 2 feeds    x        and draws y
    the step feeds  e x y    to the target, which checks x and y

A prediction head is scheduled in another way: see `head_scheduler.py`.
"""

from abc import ABC, abstractmethod
from array import array
from typing import NamedTuple

import numpy as np

from batchgen.protocol.core import CoreRequest
from batchgen.scheduling.draft_policy import MAX_DRAFT_LENGTH, DeviceSpeed, DraftPolicy, ModelSize
from batchgen.scheduling.output import BlockTable, Draws, SchedulerOutput, device_token
from batchgen.scheduling.page_pool import PagePool
from batchgen.scheduling.page_table import PageTable
from batchgen.scheduling.sequence import PersistentBatch

_MIN_OUTPUT_TOKENS = 16  # A shorter output is over before drafts can pay for its prompt.
_MIN_RETURN = 2  # Catching up must be expected to save this many times its cost.
# With penalties or a grammar, a miss makes the host go through the whole output again.
_MAX_RUNNING_FOR_STATEFUL = 16


class DraftModelConfig(NamedTuple):
    is_head: bool  # whether it is the checkpoint's prediction head, and not a model of its own
    context: int
    pages: int
    page_size: int
    speed: DeviceSpeed
    target_size: ModelSize
    size: ModelSize


class DraftScheduler(ABC):
    """In each step, call `choose`, and then `add_passes` with the drafts that found room."""

    def __init__(self, config: DraftModelConfig, running: PersistentBatch, max_tokens: int) -> None:
        self._config, self._running, self._max_tokens = config, running, max_tokens
        self._slots = slots = len(running.serials)
        self.policy = DraftPolicy(config.speed, config.target_size, config.size, config.is_head)
        self.table = PageTable(PagePool(config.pages, 0), config.page_size, None, slots)
        self._is_wanted, self._is_stateful = np.zeros((2, slots), bool)

    @abstractmethod
    def choose(self, slots: np.ndarray) -> np.ndarray:
        """How many drafts each of these slots should have. The step draws a token for each."""

    @abstractmethod
    def add_passes(self, step: SchedulerOutput, num_drafts: np.ndarray) -> SchedulerOutput:
        """`num_drafts` is by slot, and leaves out drafts from text."""

    def fill_slots(self, slots: np.ndarray, requests: list[CoreRequest]) -> None:
        self._is_wanted[slots] = [*map(self._wants_drafts, requests)]
        self._is_stateful[slots] = [request.sampling.is_stateful for request in requests]

    def _wants_drafts(self, request: CoreRequest) -> bool:
        return request.max_tokens >= _MIN_OUTPUT_TOKENS and not (request.images or request.draft)

    def free(self, slots: np.ndarray) -> None:
        self.table.free(slots)
        self._is_wanted[slots] = False

    def _may_draft(self, slots: np.ndarray) -> np.ndarray:
        is_crowded = len(self._running) > _MAX_RUNNING_FOR_STATEFUL
        return np.asarray(self._is_wanted[slots] & ~(is_crowded & self._is_stateful[slots]))

    def _find_pages(self, slots: np.ndarray, ends: np.ndarray) -> None:
        """Find pages up to these positions and for drafts after. A slot with none is given up."""
        table, lengths = self.table, ends + MAX_DRAFT_LENGTH
        missing = np.maximum(-(-lengths // table.page_size) - table.num_pages[slots], 0)
        fits = (lengths <= self._config.context) & (
            (missing == 0) | (np.cumsum(missing) <= table.pool.available)
        )
        if missing[fits].any():
            table.add_pages(slots[fits], missing[fits])
        if not fits.all():
            self.free(slots[~fits])

    def _pass(
        self,
        slots: np.ndarray,
        starts: np.ndarray,
        ends: np.ndarray,
        token_ids: np.ndarray,
        draws: Draws,
    ) -> SchedulerOutput:
        """One run of the draft model, in its own pages and positions."""
        return SchedulerOutput(
            slots=slots,
            starts=starts,
            ends=ends,
            completes=np.zeros(len(slots), bool),
            num_drafts=np.zeros_like(slots),
            states=None,
            token_ids=token_ids,
            draws=draws,
            scored_spans=[],
            fills=None,
            tables=[BlockTable(*self.table.rows_of(slots), [])],
            table_of=[0],
            capacities=[self._config.pages],
        )


class DraftModelScheduler(DraftScheduler):
    def __init__(self, config: DraftModelConfig, running: PersistentBatch, max_tokens: int) -> None:
        super().__init__(config, running, max_tokens)
        self._computed, self._prompt_lengths = np.zeros((2, self._slots), np.int64)
        self._feeds = np.zeros((2, 0), np.int64)  # the first pass: its slots, and where each ends

    def fill_slots(self, slots: np.ndarray, requests: list[CoreRequest]) -> None:
        super().fill_slots(slots, requests)
        self._prompt_lengths[slots] = [len(request.prompt) for request in requests]
        self._computed[slots] = 0

    def choose(self, slots: np.ndarray) -> np.ndarray:
        lengths = self._running.lengths
        # Forget the drafts that were rejected. The latest token is always fed, for its logits.
        np.minimum(self._computed, lengths - 1, out=self._computed)
        is_fit = self._may_draft(slots) & (lengths > self._prompt_lengths)[slots]
        fed, ends = self._worth_catching_up(slots[is_fit], len(slots))
        is_behind = ends > self._computed[fed]
        self._find_pages(fed[is_behind], ends[is_behind])
        self._feeds = np.stack([fed, ends])[:, is_behind & self._is_wanted[fed]]

        fed, ends = self._feeds
        is_ready = np.isin(slots, fed[ends == lengths[fed]])
        if not is_ready.any():
            return np.zeros(len(slots), np.int64)
        return np.where(is_ready, self.policy.choose(len(slots), int(is_ready.sum())).length, 0)

    def _worth_catching_up(self, slots: np.ndarray, decoding: int) -> tuple[np.ndarray, np.ndarray]:
        """The slots to feed, those that lag least first, and how far one pass takes each.

        An output is expected to go on for as long again as it has so far.
        """
        if not len(slots):
            return slots, slots
        lengths = self._running.lengths[slots]
        lags = lengths - self._computed[slots]
        generated = lengths - self._prompt_lengths[slots]
        expected = np.minimum(generated, self._running.limits[slots] - lengths)
        saving = self.policy.choose(decoding, len(slots)).saving
        worthwhile = np.flatnonzero(expected * saving >= _MIN_RETURN * lags)
        if not (len(worthwhile) and self.policy.choose(decoding, len(worthwhile)).length):
            return slots[:0], slots[:0]
        order = worthwhile[np.argsort(lags[worthwhile], kind="stable")]
        beyond_budget = np.maximum(np.cumsum(lags[order]) - self._max_tokens, 0)
        return slots[order], lengths[order] - beyond_budget

    def add_passes(self, step: SchedulerOutput, num_drafts: np.ndarray) -> SchedulerOutput:
        slots, ends = self._feeds
        starts, turn = self._computed[slots], 0
        token_ids, passes = self._token_ids(slots, starts, ends), []
        while len(slots):
            drawing, last_rows = num_drafts[slots] > turn, np.cumsum(ends - starts) - 1
            draws = Draws(slots[drawing], last_rows[drawing], ends[drawing] + 1, None)
            passes.append(self._pass(slots, starts, ends, token_ids, draws))
            self._computed[slots] = ends

            turn += 1
            goes_on = num_drafts[slots] > turn
            slots, starts, ends = slots[goes_on], ends[goes_on], ends[goes_on] + 1
            token_ids = device_token(slots, turn, self._slots)
        return step._replace(draft_passes=passes)

    def _token_ids(self, slots: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        token_ids = array("i")
        for slot, start, end in np.stack([slots, starts, ends], 1).tolist():
            tokens = self._running.sync(slot).tokens
            token_ids += tokens[start:end]
            if end > len(tokens):  # The last is still on the device.
                token_ids.append(-1 - slot)
        return np.frombuffer(token_ids, np.int32)
