"""A scheduler with no phases.

Each sequence has some tokens, and a count of those already in the cache. A step hands out a budget
of tokens to close the gaps, oldest sequence first. A prompt, a chunk of one, a decoded token, the
rest of a cached prefix and a recomputation differ only in the size of the gap.

With a budget of 8, a decoding sequence A (5 of 6 tokens computed) and a new prompt B of 10 tokens
get the chunks A[5:6] and B[0:7]. The next step has A[6:7] and B[7:10], and samples for both.

What is left of the budget goes to draft tokens. That step could have A[6:9], with two of them, and
would then draw a token after each of the three. `roll_back` gives up those that were wrong.

A step is scheduled while the one before is still running, so the counts here describe the state
after all scheduled steps. Steps run in order, which makes that safe.
"""

import itertools
import operator
from dataclasses import dataclass, field

import numpy as np

from batchgen.protocol.core import Scoring
from batchgen.scheduling.cache_layout import CacheLayout
from batchgen.scheduling.draft_scheduler import DraftModelConfig, DraftModelScheduler
from batchgen.scheduling.drafts import Drafts, Proposer
from batchgen.scheduling.head_scheduler import HeadScheduler
from batchgen.scheduling.image_ids import outside_images
from batchgen.scheduling.kv_cache_manager import KVCacheManager, PrefixHit
from batchgen.scheduling.output import (
    NO_DRAFT,
    BlockTable,
    Draws,
    Fills,
    SchedulerOutput,
    ScoredSpan,
)
from batchgen.scheduling.request_queue import RequestQueue
from batchgen.scheduling.sequence import PersistentBatch, Sequence
from batchgen_kernels.ragged import ranges

# A sequence waits a step if it can then copy a longer prefix: once for an instruction that all
# lines share, say, and once for the rest of the prompt that its `n` siblings share.
_MAX_DEFERRALS = 2
# A step that starts any sequence costs the host a third more, so a full batch waits until this
# share of its slots is free.
_MIN_FREE_SHARE = 1 / 32
_HORIZON_DECAY = 0.994  # for each sequence that finishes
_REVIEW_STEPS = 32  # of a full cache, between looks at how its memory is divided
# Dividing the memory anew empties the cache, so it must let this much more run at once. The second
# share is added in proportion to the running sequences, which are computed again.
_MIN_DIVISION_GAIN, _MAX_RECOMPUTE_COST = 1.1, 0.4


@dataclass
class _Admissions:
    """The sequences that one step starts, and what it has left to give."""

    budget: int  # tokens
    free_slots: int
    spare: list[int]  # pages of each pool, once all running sequences have grown
    copies: list[list[tuple[int, int]]]  # as in `BlockTable`, for each table
    # For each, its slot and its first chunk:
    slots: list[int] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)

    def add(self, slots: list[int], starts: list[int], ends: list[int]) -> None:
        self.slots += slots
        self.starts += starts
        self.ends += ends
        self.budget -= sum(ends) - sum(starts)
        self.free_slots -= len(slots)


class Scheduler:
    def __init__(
        self,
        layout: CacheLayout,
        max_sequences: int,
        max_tokens: int,
        proposer: Proposer,
        draft_model: DraftModelConfig | None = None,
    ) -> None:
        self._max_sequences, self._max_tokens = min(max_sequences, max_tokens), max_tokens
        self._layout = layout
        self.kv_cache = self._new_cache(layout.divide())
        self.waiting = RequestQueue(layout.page_size, marks_branches=layout.has_states)
        self.running = PersistentBatch(self._max_sequences)
        drafter = HeadScheduler if draft_model and draft_model.is_head else DraftModelScheduler
        passes = drafter(draft_model, self.running, max_tokens) if draft_model else None
        self.drafts = Drafts(self.running, max_tokens, proposer, passes)
        self.preemptions = 0
        self.cached_tokens = 0
        # How many more tokens to leave room for in each sequence. Outputs usually end long before
        # their limit, so this is learnt: it shrinks as sequences end, and grows on a pre-emption.
        self.horizon = 256.0
        self._full_steps = 0  # in which a sequence found no room, since the last review
        self._to_fill: list[Sequence] = []  # whose slots the runner must fill, in the next step

    def add(self, sequence: Sequence) -> None:
        self.waiting.add(sequence)

    def finish(self, slots: list[int]) -> list[Sequence]:
        """These running sequences have ended. Returns them."""
        self.horizon *= _HORIZON_DECAY ** len(slots)
        return self._free(slots)

    def unfinished(self) -> list[Sequence]:
        return [*filter(None, self.running.sequences), *self.waiting]

    def abort(self, sequences: list[Sequence]) -> None:
        self.waiting.remove_all(set(sequences))
        self._free([sequence.slot for sequence in sequences if sequence.slot is not None])

    def _free(self, slots: list[int]) -> list[Sequence]:
        """Give back these slots and their pages. Returns their sequences."""
        if not slots:
            return []
        freed = np.array(slots)
        sequences = self.running.sync_all(freed)
        self.kv_cache.free(freed, sequences, self.running.computed[freed])
        self.drafts.free(freed)
        self.running.remove(freed)
        return sequences

    def schedule(self) -> SchedulerOutput | None:
        """The next step, if there is work. At most one earlier step may still be in flight."""
        if len(self.kv_cache.capacities) > 1 and self.waiting:
            self._review_division()
        running, preemptions = self.running, self.preemptions
        slots, ends = self._advance_running()
        budget = self._max_tokens - int((ends - running.computed[slots]).sum())

        copies: list[list[tuple[int, int]]] = [[] for _ in self.kv_cache.tables]
        # After a pre-emption the cache is full, so admitting a sequence would only cause another.
        if self.preemptions == preemptions and (admitted := self._admit_waiting(budget, copies)):
            new_slots, new_starts = np.array(admitted.slots), np.array(admitted.starts)
            sequences: list[Sequence] = running.sequences[new_slots].tolist()
            running.fill(new_slots, sequences, computed=new_starts)
            self.drafts.fill_slots(new_slots, [sequence.request for sequence in sequences])
            self._to_fill += sequences
            self.cached_tokens += int(new_starts.sum())
            slots, ends = np.append(slots, new_slots), np.append(ends, admitted.ends)
        if not len(slots):
            return None

        step = self.drafts.add_passes(self._describe(slots, ends, copies))
        running.computed[slots] = step.ends
        running.lengths[slots] += step.completes
        return step

    def _describe(
        self, slots: np.ndarray, ends: np.ndarray, copies: list[list[tuple[int, int]]]
    ) -> SchedulerOutput:
        """Add draft tokens to these chunks, and copy out all that the runner needs of them."""
        running, kv_cache = self.running, self.kv_cache
        starts = running.computed[slots]
        completes = ends == running.lengths[slots]
        samples = completes & running.generates[slots]
        drafts = self.drafts.reserve(kv_cache, slots[samples], int((ends - starts).sum()))
        num_drafts = running.num_drafts[slots]
        token_ids, end_rows, spans = self._token_ids(slots, starts, ends, num_drafts)
        ends = ends + num_drafts

        chunk, turn = ranges(samples + num_drafts)  # for each draw
        later = num_drafts[chunk] - turn  # the draws after it in its chunk
        rows, proposed = end_rows[chunk] - 1 - later, None
        if len(drafts):
            proposed = np.full(len(rows), NO_DRAFT)
            proposed[later > 0] = token_ids[rows[later > 0] + 1] = drafts

        fills, self._to_fill = _fills(self._to_fill), []
        return SchedulerOutput(
            slots=slots,
            starts=starts,
            ends=ends,
            completes=completes,
            num_drafts=num_drafts,
            states=kv_cache.end_step(slots, ends),
            token_ids=token_ids,
            draws=Draws(slots[chunk], rows, ends[chunk] + 1 - later, proposed),
            scored_spans=spans,
            fills=fills,
            tables=[
                BlockTable(*table.rows_of(slots), own_copies)
                for table, own_copies in zip(kv_cache.tables, copies, strict=True)
            ],
            table_of=kv_cache.table_of,
            capacities=kv_cache.capacities.tolist(),
        )

    def _token_ids(
        self, slots: np.ndarray, starts: np.ndarray, ends: np.ndarray, num_drafts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, list[ScoredSpan]]:
        """The step's tokens, with gaps for its drafts; where each chunk ends; what is scored."""
        running, spans = self.running, []
        counts = ends - starts + num_drafts
        end_rows = np.cumsum(counts)
        token_ids = np.repeat(-1 - slots, counts).astype(np.int32)
        is_from_host = starts < running.host_lengths[slots]
        if (follows_drafts := is_from_host & running.is_buffered(slots, starts)).any():
            token_ids[(end_rows - counts)[follows_drafts]] = running.latest(slots[follows_drafts])
            is_from_host &= ~follows_drafts
        chunks = np.stack([slots, starts, ends, end_rows - counts], 1)[is_from_host]
        rows = token_ids.data  # Slices are copied into a memoryview faster than into an array.
        for slot, start, end, row in chunks.tolist():
            sequence = running.sequences[slot]
            rows[row : row + end - start] = sequence.tokens[start:end]
            if sequence.logits_from is not None and sequence.logits_from < end:
                spans.append(_claim_span(sequence, slot, end, row + sequence.logits_from - start))
        return token_ids, end_rows, spans

    def _advance_running(self) -> tuple[np.ndarray, np.ndarray]:
        """Share the budget among the running sequences. Returns slots, and where each will end."""
        running, kv_cache = self.running, self.kv_cache
        slots = running.oldest_first()
        # A sequence at its limit is only waiting for its last step to end. One with draft tokens
        # in flight does not know its length yet.
        slots = slots[((running.lengths < running.limits) & (running.num_drafts == 0))[slots]]
        starts, targets = running.computed[slots], running.lengths[slots]
        if kv_cache.states:
            targets = np.minimum(targets, kv_cache.states.next_branch[slots])
        gaps = targets - starts
        budgets = self._max_tokens - (np.cumsum(gaps) - gaps)  # what the older ones have left
        ends = starts + np.minimum(gaps, np.maximum(budgets, 0))
        if self._layout.whole_image_tokens:
            for index in np.flatnonzero(ends < targets):
                ends[index] = self._chunk_end(running.sequences[slots[index]], ends[index])

        kv_cache.slide(slots, starts)
        growing = np.flatnonzero(ends > kv_cache.num_pages[slots] * kv_cache.page_size)
        if len(growing) and not kv_cache.grow_all(slots[growing], ends[growing]):
            for index in growing:
                ends[index] = self._grow_or_preempt(int(slots[index]), int(ends[index]))
        scheduled = (ends > starts) & running.is_occupied(slots)
        for index in np.flatnonzero(scheduled & (starts < running.prefill_lengths[slots])):
            kv_cache.publish(int(slots[index]), running.sequences[slots[index]], int(ends[index]))
        return slots[scheduled], ends[scheduled]

    def _grow_or_preempt(self, slot: int, end: int) -> int:
        """Find pages for a chunk, and return where it ends. It is cut short if there are few.

        If there is none, the youngest sequence gives back its own, even if that is this one.
        """
        while self.running.is_occupied(slot):
            cut = self._chunk_end(self.running.sequences[slot], min(end, self.kv_cache.room(slot)))
            if cut > self.running.computed[slot]:
                self.kv_cache.grow(slot, cut)
                return cut
            youngest = self._preempt(int(self.running.serials.argmax()))
            self.horizon = max(self.horizon, 2 * youngest.horizon + self.kv_cache.page_size)
        return end

    def _chunk_end(self, sequence: Sequence, end: int) -> int:
        """Where an image's tokens attend to each other, a chunk stops short of one that it cuts."""
        return outside_images(sequence.request, end) if self._layout.whole_image_tokens else end

    def _preempt(self, slot: int) -> Sequence:
        """Free a sequence's pages. It will be the next to start, and is recomputed."""
        [victim] = self._free([slot])
        self.waiting.put_back(victim)
        self.preemptions += 1
        return victim

    def _admit_waiting(
        self, budget: int, copies: list[list[tuple[int, int]]]
    ) -> _Admissions | None:
        """Start sequences, for as long as all running ones have room to grow."""
        kv_cache, free_slots = self.kv_cache, self._max_sequences - len(self.running)
        enough_slots = min(self._max_sequences * _MIN_FREE_SHARE, len(self.waiting))
        if not (budget and self.waiting and free_slots >= enough_slots):
            return None
        step = _Admissions(budget, free_slots, self._spare_pages(), copies)
        deferred: list[Sequence] = []
        while step.budget and step.free_slots > len(deferred) and self.waiting:
            sequence = self.waiting.pop()
            hit = kv_cache.find_prefix(sequence)
            if self._should_wait(sequence, hit):
                deferred.append(sequence)
                continue
            if self._chunk_end(sequence, hit.tokens + step.budget) <= hit.tokens:
                deferred.append(sequence)
                break
            chunk = min(len(sequence.tokens) - hit.tokens, self._max_tokens)
            wanted = kv_cache.wanted_to_start(hit, self._grown(sequence), chunk)
            step.spare = [*map(operator.sub, step.spare, wanted)]
            if min(step.spare) < 0 and self.running:  # Alone, it starts with no room to grow.
                deferred.append(sequence)
                self._full_steps += 1
                break
            slot = self._admit(sequence, hit, step)
            if not kv_cache.states:
                self._admit_sharers(slot, hit, step)
        for sequence in reversed(deferred):
            self.waiting.put_back(sequence)
        return step if step.slots else None

    def _should_wait(self, sequence: Sequence, hit: PrefixHit) -> bool:
        """Whether another sequence is about to compute more of its prefix."""
        if self.kv_cache.states:
            return self.kv_cache.states.is_promised(hit.branches)
        sequence.deferrals += hit.longer_next_step
        return hit.longer_next_step and sequence.deferrals <= _MAX_DEFERRALS

    def _admit(self, sequence: Sequence, hit: PrefixHit, step: _Admissions) -> int:
        """Give a sequence a slot, its cached prefix and a first chunk. Returns the slot."""
        kv_cache = self.kv_cache
        [slot] = self.running.take_slots([sequence], self.horizon)
        kv_cache.start(slot, hit)
        end = min(
            len(sequence.tokens), hit.tokens + step.budget, kv_cache.room(slot), *hit.branches
        )
        end = self._chunk_end(sequence, end)
        kv_cache.grow(slot, end)
        for copies, table, source in zip(step.copies, kv_cache.tables, hit.sources, strict=False):
            copies.append((source, table.block_table.item(slot, hit.full_pages)))
        kv_cache.publish(slot, sequence, end)
        step.add([slot], [hit.tokens], [end])
        return slot

    def _admit_sharers(self, leader_slot: int, hit: PrefixHit, step: _Admissions) -> None:
        """Start, as one block, the next sequences that share the leader's full pages and no more.

        Most lines of a job are one instruction and a text of their own, so most start this way.
        """
        kv_cache, shared = self.kv_cache, hit.full_pages
        leader = self.running.sequences[leader_slot]
        sharers, starts, ends, first_pages = [], [], [], []
        budget, pages, spare = step.budget, 0, min(step.spare)
        waiting = itertools.islice(self.waiting.planned(), step.free_slots)
        for sequence, start, sources in kv_cache.sharers(leader, hit, waiting):
            end = len(sequence.tokens)
            wanted = -(-self._grown(sequence) // kv_cache.page_size) - shared
            if end - start > budget or pages + wanted > spare:
                break
            budget -= end - start
            pages += wanted
            sharers.append(sequence)
            starts.append(start)
            ends.append(end)
            first_pages.append(kv_cache.allocate())
            for table, source in enumerate(sources):
                step.copies[table].append((source, first_pages[-1][table]))
        if sharers:
            self.waiting.drop(len(sharers))
            slots = self.running.take_slots(sharers, self.horizon)
            step.add(slots, starts, ends)
            step.spare = [count - pages for count in step.spare]
            kv_cache.start_sharers(
                leader_slot, shared, np.array(slots), sharers, starts, first_pages
            )

    def _grown(self, sequence: Sequence) -> int:
        """The length to leave room for."""
        return min(len(sequence.tokens) + int(self.horizon), sequence.limit - 1)

    def _spare_pages(self) -> list[int]:
        """What each pool will have left when all running sequences have grown by `horizon`."""
        running = self.running
        slots = running.occupied()
        lengths = np.minimum(running.lengths[slots] + int(self.horizon), running.limits[slots] - 1)
        chunks = np.clip(running.lengths[slots] - running.computed[slots], 0, self._max_tokens)
        return self.kv_cache.spare(slots, lengths, chunks)

    def _review_division(self) -> None:
        """Divide the memory anew among the kinds of layer, if the coming sequences call for it."""
        layout, running, kv_cache = self._layout, self.running, self.kv_cache
        if running and self._full_steps < _REVIEW_STEPS:
            return
        self._full_steps = 0
        started = running.sync_all(running.oldest_first())
        coming = [*started, *self.waiting.peek(self._max_sequences - len(started))]
        demand = layout.demand(coming, 2 * int(self.horizon), self._max_tokens)
        length = self._grown(coming[0])
        capacities = layout.divide(demand, length)

        # The share of the coming sequences that fits, in each division.
        share_now = min(1, (kv_cache.capacities / demand).min())
        share_then = min(1, (capacities / demand).min())
        recompute_cost = min(_MAX_RECOMPUTE_COST, len(running) / len(self.waiting))
        is_needed = not running and (layout.least(length) > kv_cache.capacities).any()
        is_free = not kv_cache.pools[0].touched and not self._can_stay_even(coming)
        pays = share_then / share_now > _MIN_DIVISION_GAIN + recompute_cost
        if is_needed or is_free or pays:
            for slot in reversed(running.oldest_first().tolist()):
                self._preempt(slot)
            self.kv_cache = self._new_cache(capacities)

    def _can_stay_even(self, coming: list[Sequence]) -> bool:
        """Whether the first division costs nothing. Sliding-window layers then share one table."""
        layout = self._layout
        if layout.has_states or layout.idle_bytes < layout.nbytes:  # Untouched pages are free.
            return False
        at_limits = layout.demand(coming, max(s.limit for s in coming), self._max_tokens)
        return bool((at_limits <= self.kv_cache.capacities).all())

    def _new_cache(self, capacities: np.ndarray) -> KVCacheManager:
        return KVCacheManager(self._layout, capacities, self._max_sequences)

    def roll_back(self, slots: np.ndarray) -> None:
        """These have received their accepted draft tokens and one more. Give up the rejected."""
        for slot in self.drafts.roll_back(self.kv_cache, slots).tolist():
            if self.running.sequences[slot].request.sampling.is_stateful:
                self._to_fill.append(self.running.sync(slot))  # The sampler has followed them.


def _fills(sequences: list[Sequence]) -> Fills | None:
    """For those of these sequences that are still running."""
    if not (by_slot := {s.slot: s for s in sequences if s.slot is not None}):
        return None
    outputs = {
        slot: s.output for slot, s in by_slot.items() if len(s.tokens) > len(s.request.prompt)
    }
    return Fills([*by_slot], [sequence.request for sequence in by_slot.values()], outputs)


def _claim_span(sequence: Sequence, slot: int, end: int, first_row: int) -> ScoredSpan:
    """What a chunk up to `end` scores. A position is claimed once, even if it is computed again."""
    prompt, scoring = sequence.request.prompt, sequence.request.scoring or Scoring(0)
    first, last = sequence.logits_from or 0, min(end, len(prompt) - 1)
    sequence.logits_from = last if last < len(prompt) - 1 else None
    candidates = scoring.candidates[first + 1 - scoring.start : last + 1 - scoring.start]
    return ScoredSpan(slot, first_row, prompt[first + 1 : last + 1], scoring.top, candidates)
