"""Schedules a prediction head. It runs just after each step, and draws the drafts of the next.

The device thus has work while the host reads the step's tokens. But the host then plans the head's
passes without knowing which drafts the step will accept, so each pass covers every case, and the
device picks the row that counts. Here the step accepts x, and draws z in place of y:

    the step feeds      e  x  y           and draws x z ?
    pass 1 feeds        x  z  ?           and draws u from z's row
    pass 2 feeds           z  u  ?  ?     and draws v from u's row
    pass 3 feeds           z  u  v  ?     and draws w from v's row

With each token comes a hidden state: that of the row which drew it. A row marked ? is seen by no
row before it, and a later pass overwrites its keys.

Hidden states are not kept, so a head cannot catch up. It never sees a prefix that came from the
cache, or the tokens up to a step in which it rested.
"""

import numpy as np

from batchgen.protocol.core import CoreRequest
from batchgen.scheduling.draft_scheduler import DraftModelConfig, DraftScheduler
from batchgen.scheduling.output import Draws, HeadPasses, SchedulerOutput
from batchgen.scheduling.sequence import PersistentBatch
from batchgen_kernels.ragged import ranges

# Prompt tokens for each output token. Past this, following the prompt costs more than drafts save.
_MAX_PROMPT_RATIO = 64


class HeadScheduler(DraftScheduler):
    def __init__(self, config: DraftModelConfig, running: PersistentBatch, max_tokens: int) -> None:
        super().__init__(config, running, max_tokens)
        # Where the head began to follow each sequence, and how many drafts it has ready.
        self._firsts, self._drawn = np.zeros((2, self._slots), np.int64)
        self._is_resting = True

    def fill_slots(self, slots: np.ndarray, requests: list[CoreRequest]) -> None:
        super().fill_slots(slots, requests)
        self._firsts[slots], self._drawn[slots] = self._running.computed[slots], 0

    def _wants_drafts(self, request: CoreRequest) -> bool:
        is_mostly_prompt = len(request.prompt) > _MAX_PROMPT_RATIO * request.max_tokens
        return super()._wants_drafts(request) and not is_mostly_prompt

    def choose(self, slots: np.ndarray) -> np.ndarray:
        """Those that it has drawn, unless the step before has shown that they would not pay."""
        running = len(self._running)
        pays = self.policy.choose(running, running, any_gain=True).length > 0
        return np.asarray(self._drawn[slots] * pays)

    def add_passes(self, step: SchedulerOutput, num_drafts: np.ndarray) -> SchedulerOutput:
        running, slots = len(self._running), step.slots
        self._drawn[slots] = 0
        # A rest loses all that the head has seen, so it goes on for any gain.
        length = self.policy.choose(running, running, not self._is_resting).length
        self._is_resting = not length
        if self._is_resting:  # The head rests, since keeping up with the model costs it a layer.
            self.table.free(slots)
            self._firsts[slots] = step.ends
            return step
        # After a miss, a recurrent model may go back to tokens from before the head's first.
        self._firsts[slots] = np.minimum(self._firsts[slots], step.starts)
        wanted = self._is_wanted[slots]
        self._find_pages(slots[wanted], (step.ends - self._firsts[slots])[wanted])
        if not self._is_wanted[slots].any():
            return step
        return step._replace(head_passes=self._passes(step, length))

    def _passes(self, step: SchedulerOutput, length: int) -> HeadPasses:
        chunks = np.flatnonzero(self._is_wanted[step.slots])
        slots, checked = step.slots[chunks], step.num_drafts[chunks]
        counts, ends = (step.ends - step.starts)[chunks], step.ends[chunks] - self._firsts[slots]
        first_rows = np.append(0, np.cumsum(step.ends - step.starts))[chunks]
        owner, index = ranges(counts)
        hidden_rows = first_rows[owner] + index

        # A step that prompts have filled is likely to leave the next no room for drafts.
        is_full = len(step.token_ids) - step.num_drafts.sum() == self._max_tokens
        widths = checked + length - 1  # of the later passes
        proposes = step.completes[chunks] & self._may_draft(slots) & (not is_full)
        proposes &= np.cumsum(widths) <= self._max_tokens
        draw_rows = np.cumsum(counts) - 1 - checked
        first_draws = np.searchsorted(step.draws.rows, hidden_rows[draw_rows[proposes]])
        draws = Draws(
            slots[proposes], draw_rows[proposes], step.draws.lengths[first_draws] + 1, None
        )
        token_ids = self._next_tokens(step)[hidden_rows]
        first = self._pass(slots, ends - counts, ends, token_ids, draws)._replace(
            num_drafts=checked
        )
        self._drawn[draws.slots] = length
        if length == 1 or not proposes.any():
            return HeadPasses(first, hidden_rows, first_draws, [], first_draws[:0])

        checked, widths = checked[proposes], widths[proposes]
        starts, rows = ends[proposes] - checked, np.arange(widths.sum(), dtype=np.int32)
        draws = draws._replace(rows=np.cumsum(widths) - widths)
        later = self._pass(draws.slots, starts, starts + widths, -1 - rows, draws)
        owner, index = ranges(widths)
        later_draws = first_draws[owner] + np.minimum(1 + index, checked[owner])
        passes = [later._replace(num_drafts=widths - 1)] * (length - 1)
        return HeadPasses(first, hidden_rows, first_draws, passes, later_draws)

    def _next_tokens(self, step: SchedulerOutput) -> np.ndarray:
        """The token after each of the step's. Draw i, which is on the device, is -1 - i."""
        tokens = np.roll(step.token_ids, -1)
        last_rows = np.cumsum(step.ends - step.starts) - 1
        is_cut = ~step.completes & self._is_wanted[step.slots]
        for slot, end, row in np.stack([step.slots, step.ends, last_rows], 1)[is_cut].tolist():
            tokens[row] = self._running.sync(slot).tokens[end]
        tokens[step.draws.rows] = -1 - np.arange(len(step.draws.rows))
        return tokens
