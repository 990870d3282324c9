"""A scheduler with no phases.

Each sequence has some tokens, and a count of those already in the cache. A step hands out a budget
of tokens to close the gaps, oldest sequence first. A prompt, a chunk of one, a decoded token, the
rest of a cached prefix and a recomputation differ only in the size of the gap.

With a budget of 8, a decoding sequence A (5 of 6 tokens computed) and a new prompt B of 10 tokens
get the chunks A[5:6] and B[0:7]. The next step has A[6:7] and B[7:10], and samples for both.

What is left of the budget goes to guesses. That step could have A[6:9], with two guessed tokens,
and would then draw a token after each of the three. `settle` keeps as many as were right.

A step is scheduled while the one before is still running, so the counts here describe the state
after all scheduled steps. Steps run in order, which makes that safe.
"""

import operator
from array import array
from typing import Generic, NamedTuple

import numpy as np

from batchgen.scheduling.cache_layout import CacheLayout
from batchgen.scheduling.guesser import Guesser
from batchgen.scheduling.kv_cache_manager import KVCacheManager, PrefixHit
from batchgen.scheduling.planner import Planner
from batchgen.scheduling.sequence import PersistentBatch, S

# A sequence waits a step if it can then copy a longer prefix: once for an instruction that all
# lines share, say, and once for the rest of the prompt that its `n` siblings share.
_MOST_DEFERRALS = 2
_HORIZON_DECAY = 0.994  # for each sequence that leaves
_REVIEW_STEPS = 32  # of a full cache, between looks at how its memory is divided


class SchedulerOutput(NamedTuple, Generic[S]):
    """One step. The arrays have an entry for each chunk: tokens `start` to `end` of a slot."""

    slots: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    samples: np.ndarray  # whether the chunk ends its sequence, so that the next token is drawn
    guessed: np.ndarray  # how many of its last tokens are guesses
    states: np.ndarray | None  # [chunks, 2]: the recurrent states that it reads and writes
    guesses: np.ndarray  # all chunks' guessed tokens, end to end
    admitted: list[S]  # the sequences that have just been given slots. Their chunks come last.
    copies: list[list[tuple[int, int]]]  # for each table, pages to copy first: from, and to


class Scheduler(Generic[S]):
    def __init__(
        self, layout: CacheLayout, max_sequences: int, max_tokens: int, guesser: Guesser
    ) -> None:
        self._max_sequences, self._max_tokens = min(max_sequences, max_tokens), max_tokens
        self._layout, self._guesser = layout, guesser
        self.kv_cache = self._new_cache(layout.divide())
        self.waiting = Planner[S](layout.page_size, marks_branches=layout.has_states)
        self.running = PersistentBatch[S](self._max_sequences)
        self.preemptions = 0
        self.cached_tokens = 0
        # How many more tokens to leave room for in each sequence. Outputs usually end long before
        # their limit, so this is learnt: it shrinks as sequences end, and grows on a pre-emption.
        self.horizon = 256.0
        self._full_steps = 0  # in which a sequence found no room, since the last review

    def add(self, sequence: S) -> None:
        self.waiting.add(sequence)

    def finish(self, sequence: S) -> None:
        """A running sequence has ended."""
        self._free(sequence)
        self.horizon *= _HORIZON_DECAY

    def withdraw(self, sequences: list[S]) -> None:
        """Take unfinished sequences out. One that is added again goes on as if pre-empted."""
        self.waiting.remove_all(set(sequences))
        for sequence in sequences:
            self._free(sequence)

    def _free(self, sequence: S) -> None:
        """Give back its pages and its slot, if it is running."""
        if (slot := sequence.slot) is not None:
            self.kv_cache.free(slot, self.running.sync(slot), int(self.running.computed[slot]))
            self.running.remove(slot)

    def schedule(self) -> SchedulerOutput[S]:
        """The next step. Call this only when no more than one step's tokens are awaited."""
        if len(self.kv_cache.capacities) > 1 and self.waiting:
            self._review_division()
        running, preemptions = self.running, self.preemptions
        slots, ends = self._advance_running()
        budget = self._max_tokens - int((ends - running.computed[slots]).sum())

        admitted: list[S] = []
        copies: list[list[tuple[int, int]]] = [[] for _ in self.kv_cache.tables]
        # After a pre-emption the cache is full, so admitting a sequence would only cause another.
        if self.preemptions == preemptions and (chunks := self._admit_waiting(budget, copies)):
            new_slots, new_ends = np.array(chunks).T
            slots, ends = np.append(slots, new_slots), np.append(ends, new_ends)
            admitted = running.sequences[new_slots].tolist()
            self._guesser.fill_slots(new_slots, list(admitted))

        starts, samples = running.computed[slots], ends == running.lengths[slots]
        guesses = self._guess(slots, samples, int((ends - starts).sum()))
        guessed = running.guessed[slots]
        ends = ends + guessed
        states = self.kv_cache.end_step(slots, ends)
        running.computed[slots] = ends
        running.lengths[slots] += samples
        return SchedulerOutput(
            slots, starts, ends, samples, guessed, states, guesses, admitted, copies
        )

    def _advance_running(self) -> tuple[np.ndarray, np.ndarray]:
        """Share the budget among the running sequences. Returns slots, and where each will end."""
        running, kv_cache = self.running, self.kv_cache
        slots = running.oldest_first()
        # A sequence at its limit is only waiting for its last token to reach the host. One with a
        # guess in flight does not know its length yet.
        slots = slots[(running.lengths < running.limits)[slots] & (running.guessed[slots] == 0)]
        starts, targets = running.computed[slots], running.lengths[slots]
        if kv_cache.states:
            targets = np.minimum(targets, kv_cache.states.next_branch[slots])
        gaps = targets - starts
        budgets = self._max_tokens - (np.cumsum(gaps) - gaps)  # what the older ones have left
        ends = starts + np.minimum(gaps, np.maximum(budgets, 0))

        kv_cache.slide(slots, starts)
        for index in np.flatnonzero(ends > kv_cache.num_pages[slots] * kv_cache.page_size):
            ends[index] = self._grow_or_preempt(int(slots[index]), int(ends[index]))
        not_preempted = running.serials[slots] > 0
        scheduled = (ends > starts) & not_preempted
        for index in np.flatnonzero(scheduled & (starts < running.prefill_lengths[slots])):
            kv_cache.publish(int(slots[index]), running.sequences[slots[index]], int(ends[index]))
        return slots[scheduled], ends[scheduled]

    def _grow_or_preempt(self, slot: int, end: int) -> int:
        """Find pages for a chunk, and return where it ends. It is cut short if there are few.

        If there is none, the youngest sequence gives back its own, even if that is this one.
        """
        while self.running.serials[slot]:
            if (room := self.kv_cache.room(slot)) > self.running.computed[slot]:
                self.kv_cache.grow(slot, min(end, room))
                return min(end, room)
            youngest = self.running.sequences[self.running.serials.argmax()]
            self._preempt(youngest)
            self.horizon = max(self.horizon, 2 * youngest.horizon + self.kv_cache.page_size)
        return end

    def _preempt(self, victim: S) -> None:
        """Free its pages. It will be the next to start, and is recomputed."""
        self._free(victim)
        self.waiting.put_back(victim)
        self.preemptions += 1

    def _admit_waiting(
        self, budget: int, copies: list[list[tuple[int, int]]]
    ) -> list[tuple[int, int]]:
        """Start sequences while all have room to grow. Returns each one's slot and chunk's end."""
        kv_cache, free_slots = self.kv_cache, self._max_sequences - len(self.running)
        if not (budget and free_slots and self.waiting):
            return []
        spare, chunks, deferred = self._spare_pages(), [], []
        for _ in range(min(free_slots, len(self.waiting))):
            sequence = self.waiting.pop()
            hit = kv_cache.find_prefix(sequence)
            if self._should_wait(sequence, hit):
                deferred.append(sequence)
                continue
            chunk = min(len(sequence.tokens) - hit.tokens, self._max_tokens)
            wanted = kv_cache.wanted_to_start(hit, self._grown(sequence), chunk)
            spare = [*map(operator.sub, spare, wanted)]
            if min(spare) < 0 and self.running:  # Alone, it starts even with no room to grow.
                deferred.append(sequence)
                self._full_steps += 1
                break
            chunks.append(self._admit(sequence, hit, budget, copies))
            budget -= chunks[-1][1] - hit.tokens
            if not budget:
                break
        for sequence in reversed(deferred):
            self.waiting.put_back(sequence)
        return chunks

    def _should_wait(self, sequence: S, hit: PrefixHit) -> bool:
        """Whether another sequence is about to compute more of its prefix."""
        if self.kv_cache.states:
            return self.kv_cache.states.is_promised(hit.branches)
        sequence.deferrals += hit.longer_next_step
        return hit.longer_next_step and sequence.deferrals <= _MOST_DEFERRALS

    def _admit(
        self, sequence: S, hit: PrefixHit, budget: int, copies: list[list[tuple[int, int]]]
    ) -> tuple[int, int]:
        """Give a sequence a slot, its cached prefix and a first chunk. Returns the slot and end."""
        kv_cache, slot = self.kv_cache, self.running.add(sequence, computed=hit.tokens)
        kv_cache.start(slot, hit)
        end = min(len(sequence.tokens), hit.tokens + budget, kv_cache.room(slot), *hit.branches)
        kv_cache.grow(slot, end)
        for own, table, source in zip(copies, kv_cache.tables, hit.sources, strict=False):
            own.append((source, table.block_table.item(slot, hit.full_pages)))
        kv_cache.publish(slot, sequence, end)
        self.cached_tokens += hit.tokens
        sequence.horizon = self.horizon
        return slot, end

    def _grown(self, sequence: S) -> int:
        """The length to leave room for."""
        return min(len(sequence.tokens) + int(self.horizon), sequence.limit - 1)

    def _spare_pages(self) -> list[int]:
        """What each pool will have left when all running sequences have grown by `horizon`."""
        running, slots = self.running, np.flatnonzero(self.running.serials)
        lengths = np.minimum(running.lengths[slots] + int(self.horizon), running.limits[slots] - 1)
        chunks = np.clip(running.lengths[slots] - running.computed[slots], 0, self._max_tokens)
        return self.kv_cache.spare(slots, lengths, chunks)

    def _review_division(self) -> None:
        """Divide the memory anew among the kinds of layer, if the coming sequences call for it."""
        layout, running, kv_cache = self._layout, self.running, self.kv_cache
        if running and self._full_steps < _REVIEW_STEPS:
            return
        self._full_steps = 0
        started = [running.sync(slot) for slot in running.oldest_first().tolist()]
        coming = [*started, *self.waiting.peek(self._max_sequences - len(started))]
        demand = layout.demand(coming, 2 * int(self.horizon), self._max_tokens)
        length = self._grown(coming[0])
        capacities = layout.divide(demand, length)

        now, then = (min(1, (own / demand).min()) for own in (kv_cache.capacities, capacities))
        is_needed = not running and (layout.least(length) > kv_cache.capacities).any()
        is_free = not kv_cache.pools[0].touched and not self._can_stay_even(coming)
        # A new division empties the cache, and what is running must be computed again.
        pays = then / now > 1.1 + min(0.4, len(running) / len(self.waiting))
        if is_needed or is_free or pays:
            for sequence in reversed(started):
                self._preempt(sequence)
            self.kv_cache = self._new_cache(capacities)

    def _can_stay_even(self, coming: list[S]) -> bool:
        """Whether the first division costs nothing. It spares windows tables of their own."""
        layout = self._layout
        if layout.has_states or layout.idle_bytes < layout.nbytes:  # Untouched pages are free.
            return False
        at_limits = layout.demand(coming, max(s.limit for s in coming), self._max_tokens)
        return bool((at_limits <= self.kv_cache.capacities).all())

    def _new_cache(self, capacities: np.ndarray) -> KVCacheManager:
        return KVCacheManager(self._layout, capacities, self._max_sequences)

    def _guess(self, slots: np.ndarray, samples: np.ndarray, tokens: int) -> np.ndarray:
        """Lengthen chunks by guesses, with the budget and the pages that sure work has left."""
        running, kv_cache, budget = self.running, self.kv_cache, self._max_tokens - tokens
        found: dict[int, array[int]] = {}
        if budget and running and self._guesser.begin_step(len(running), tokens):
            if kv_cache.states:  # A miss takes the whole chunk back, so it must hold nothing else.
                samples = samples & (running.lengths - running.computed == 1)[slots]
            drawing = np.flatnonzero(samples)
            chosen = self._guesser.worth_trying(slots[drawing], running.lengths[slots[drawing]])
            for index in drawing[chosen].tolist():
                if guess := self._guess_for(int(slots[index]), budget):
                    found[index] = guess
                    budget -= len(guess)
                if not budget:
                    break
        return np.frombuffer(b"".join(found[index] for index in sorted(found)), np.int32)

    def _guess_for(self, slot: int, budget: int) -> "array[int] | None":
        running, kv_cache, length = self.running, self.kv_cache, int(self.running.lengths[slot])
        most = min(length + budget, kv_cache.room(slot), int(running.limits[slot]) - 1) - length
        if most <= 0 or (kv_cache.states and not kv_cache.states.pool.available):
            return None
        sequence = running.sync(slot)
        if guess := self._guesser.guess(slot, sequence, length - len(sequence.tokens), most):
            running.guessed[slot] = len(guess)
            kv_cache.grow(slot, length + len(guess))
            if kv_cache.states:
                kv_cache.states.begin_guess(slot)
        return guess

    def settle(self, slot: int) -> None:
        """A slot has received the right part of its guess, and a token more. Take back the rest."""
        running, kv_cache = self.running, self.kv_cache
        length, guessed = int(running.received[slot]), int(running.guessed[slot])
        accepted = length - int(running.lengths[slot])
        running.computed[slot] = length - 1
        if kv_cache.states:
            kv_cache.states.end_guess(slot, was_right=accepted == guessed)
            if (
                accepted < guessed
            ):  # The state is from before the guess, so the next step catches up.
                running.computed[slot] -= 1 + accepted
        running.lengths[slot] = running.prefill_lengths[slot] = length
        running.guessed[slot] = 0
        kv_cache.shrink(slot, length)
        self._guesser.learn(slot, length, guessed, accepted)
