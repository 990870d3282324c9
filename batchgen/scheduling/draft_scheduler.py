"""Schedules the passes of a draft model, which run just before the step that checks their tokens.

The draft model has a small cache of its own, and lags behind each sequence until drafting pays.
For a sequence "abcde" of which it has computed "abc", two drafts take two passes:

    pass 1 feeds    d e      and draws x
    pass 2 feeds    x        and draws y
    the step feeds  e x y    to the target, which checks x and y

A prediction head also takes, with each token, the target's hidden state for the token before. Only
the latest step's are kept, so a head cannot lag: its first pass always has all that step's tokens.
It never sees a prefix that came from the cache, or the tokens up to a step in which it rested.
"""

from array import array
from typing import NamedTuple

import numpy as np

from batchgen.protocol.core import CoreRequest
from batchgen.scheduling.draft_policy import MAX_DRAFT_LENGTH, DeviceSpeed, DraftPolicy, ModelSize
from batchgen.scheduling.output import BlockTable, DraftPass, Draws, SchedulerOutput, device_token
from batchgen.scheduling.page_pool import PagePool
from batchgen.scheduling.page_table import PageTable
from batchgen.scheduling.sequence import PersistentBatch
from batchgen_kernels.ragged import ranges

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


class DraftScheduler:
    """In each step, call `choose`, and then `schedule` with the drafts that found room."""

    def __init__(self, config: DraftModelConfig, running: PersistentBatch, max_tokens: int) -> None:
        self._config, self._running, self._max_tokens = config, running, max_tokens
        self._slots = slots = len(running.serials)
        self.policy = DraftPolicy(config.speed, config.target_size, config.size)
        self.table = PageTable(PagePool(config.pages, 0), config.page_size, None, slots)
        self._is_wanted, self._is_stateful = np.zeros((2, slots), bool)
        # These are positions in the sequence. The draft model's own are counted from `_firsts`.
        self._firsts, self._computed, self._prompt_lengths = np.zeros((3, slots), np.int64)
        # For a head: how far it can go on the kept hidden states, and the row for position 0.
        self._reaches, self._hidden_rows = np.zeros((2, slots), np.int64)
        self._feeds = np.zeros((2, 0), np.int64)  # the first pass: its slots, and where each ends

    def fill_slots(self, slots: np.ndarray, requests: list[CoreRequest]) -> None:
        self._is_wanted[slots] = [
            request.max_tokens >= _MIN_OUTPUT_TOKENS and not (request.images or request.draft)
            for request in requests
        ]
        self._is_stateful[slots] = [request.sampling.is_stateful for request in requests]
        self._prompt_lengths[slots] = [len(request.prompt) for request in requests]
        self._start_at(slots, self._running.computed[slots] + 1 if self._config.is_head else 0)

    def _start_at(self, slots: np.ndarray, firsts: np.ndarray | int) -> None:
        self._firsts[slots] = self._computed[slots] = self._reaches[slots] = firsts

    def free(self, slots: np.ndarray) -> None:
        self.table.free(slots)
        self._is_wanted[slots] = False

    def choose(self, slots: np.ndarray) -> np.ndarray:
        """How many drafts each of these slots should have. The step draws a token for each."""
        running = self._running
        self.policy.begin_step()
        is_fit = self._is_wanted[slots] & (running.lengths > self._prompt_lengths)[slots]
        if len(running) > _MAX_RUNNING_FOR_STATEFUL:
            is_fit &= ~self._is_stateful[slots]
        if self._config.is_head:
            fed = np.flatnonzero(self._is_wanted)
            ends = np.minimum(self._reaches[fed], running.lengths[fed])
        else:
            fed, ends = self._worth_catching_up(slots[is_fit], len(slots))
        is_behind = ends > self._computed[fed]
        self._feeds = self._with_pages(fed[is_behind], ends[is_behind])

        fed, ends = self._feeds
        is_ready = is_fit & np.isin(slots, fed[ends == running.lengths[fed]])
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

    def _with_pages(self, slots: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Find pages for these chunks and for drafts after them. A slot with none is given up."""
        table, lengths = self.table, ends + MAX_DRAFT_LENGTH - self._firsts[slots]
        is_short = lengths > np.minimum(
            table.num_pages[slots] * table.page_size, self._config.context
        )
        for slot, length in zip(slots[is_short].tolist(), lengths[is_short].tolist(), strict=True):
            if length <= min(table.room(slot), self._config.context):
                table.grow(slot, length)
            else:
                self.free(np.array([slot]))
        return np.stack([slots, ends])[:, self._is_wanted[slots]]

    def schedule(self, num_drafts: np.ndarray) -> list[DraftPass]:
        """The passes that draw so many tokens for each slot."""
        slots, ends = self._feeds
        if not len(slots):
            return []
        starts, hidden_rows = self._computed[slots], None
        if self._config.is_head:
            chunk, index = ranges(ends - starts)
            hidden_rows = (self._hidden_rows[slots] + starts - 1)[chunk] + index
        draws = num_drafts[slots] > 0
        token_ids = self._token_ids(slots, starts, ends)
        passes = [DraftPass(self._pass(slots, starts, ends, token_ids, draws), hidden_rows)]
        self._computed[slots] = ends

        for turn in range(1, int(num_drafts[slots].max())):
            goes_on = num_drafts[slots[draws]] > turn
            slots, ends = slots[draws][goes_on], ends[draws][goes_on] + 1
            draws = np.ones(len(slots), bool)
            token_ids = device_token(slots, turn, self._slots)
            step = self._pass(slots, ends - 1, ends, token_ids, draws)
            passes.append(
                DraftPass(step, np.flatnonzero(goes_on) if self._config.is_head else None)
            )
            if not self._config.is_head:  # A head computes them again, from the target's states.
                self._computed[slots] = ends
        return passes

    def _token_ids(self, slots: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        token_ids = array("i")
        for slot, start, end in np.stack([slots, starts, ends], 1).tolist():
            tokens = self._running.sync(slot).tokens
            token_ids += tokens[start:end]
            if end > len(tokens):  # The last is still on the device.
                token_ids.append(-1 - slot)
        return np.frombuffer(token_ids, np.int32)

    def _pass(
        self,
        slots: np.ndarray,
        starts: np.ndarray,
        ends: np.ndarray,
        token_ids: np.ndarray,
        draws: np.ndarray,
    ) -> SchedulerOutput:
        last_rows = np.cumsum(ends - starts) - 1
        return SchedulerOutput(
            slots=slots,
            starts=starts - self._firsts[slots],
            ends=ends - self._firsts[slots],
            completes=draws,
            num_drafts=np.zeros_like(slots),
            states=None,
            token_ids=token_ids,
            draws=Draws(slots[draws], last_rows[draws], ends[draws] + 1, None),
            scored_spans=[],
            fills=[],
            tables=[BlockTable(*self.table.rows_of(slots), [])],
            table_of=[0],
            capacities=[self._config.pages],
        )

    def keeps_hidden(self, slots: np.ndarray, ends: np.ndarray, end_rows: np.ndarray) -> bool:
        """Whether the next passes need this step's hidden states, which it notes the rows of.

        A head rests while drafts would not pay, since keeping up with the model costs it a layer.
        """
        if not self._config.is_head:
            return False
        running = len(self._running)
        has_drafts = self._running.num_drafts[self._is_wanted].any()
        if not (has_drafts or self.policy.choose(running, running).length):
            self.table.free(slots)
            self._start_at(slots, ends + 1)
            return False
        self._reaches[slots], self._hidden_rows[slots] = ends + 1, end_rows - ends
        return bool(self._is_wanted[slots].any())

    def roll_back(self, slots: np.ndarray) -> None:
        """These sequences have their new lengths, after a check of drafts."""
        self._computed[slots] = np.minimum(self._computed[slots], self._running.lengths[slots] - 1)
