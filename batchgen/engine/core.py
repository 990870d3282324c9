"""The step loop: launch the next step, then read the tokens of the one before.

    step() 1:  schedule A, launch A
    step() 2:  schedule B, launch B, wait for A's tokens and see which sequences have ended

So the device never waits for the host, and the host learns of a stop one step late. A step's tokens
are screened as an array, and Python looks only at the sequences that may have ended.

A guessed token is kept if it equals the token that the sampler drew in its place. That draw had
the logits and the noise that it would have had with no guess, so the output is the same:

    fed      the   cat   sat   on
    drawn    cat   sat   by    the       "cat sat by" is kept, and the last draw is dropped
"""

import itertools
from array import array
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from batchgen.data.errors import BatchgenError, RequestError
from batchgen.engine.repetition import LOOP_TOKENS, tokens_until_loop
from batchgen.platforms.host_memory import exhausted
from batchgen.runner.logprobs import LogprobsTable, drop_late_logprobs
from batchgen.runner.model_runner import NO_GUESS, LaunchedStep, ModelRunner
from batchgen.runner.sequence import SamplingMetadata, Sequence
from batchgen.scheduling.cache_layout import CacheLayout
from batchgen.scheduling.guesser import CPU_COSTS, GuessCosts, Guesser
from batchgen.scheduling.scheduler import Scheduler

_LONGEST_STATEFUL_GUESS = 16  # Each of its tokens takes a turn of the sampler.


@dataclass(frozen=True, kw_only=True)
class Limits:
    context: int
    sequences: int
    step_tokens: int
    cache: CacheLayout
    longest: int  # tokens of one sequence that the cache can hold
    prefix_caching: bool
    speculates: bool  # whether to guess from repeated text


class _Draws(NamedTuple):
    """Rows of a step whose tokens are still wanted."""

    slots: np.ndarray
    tokens: np.ndarray
    may_end: np.ndarray
    overflowed: np.ndarray

    def select(self, rows: np.ndarray | slice) -> "_Draws":
        return _Draws(*(array[rows] for array in self))


class EngineCore:
    def __init__(self, runner: ModelRunner, limits: Limits) -> None:
        self.runner, self.limits = runner, limits
        self.cache_tokens = limits.cache.tokens
        self.prompt_tokens = self.output_tokens = 0
        self.draft_tokens = self.accepted_draft_tokens = 0
        on_gpu = runner.platform.has_graphs
        self._guess_costs = GuessCosts.on_gpu(runner.model.nbytes) if on_gpu else CPU_COSTS
        self._salts = itertools.count()
        # By slot: its stop filter's identity, and whether each of its tokens needs a look.
        self._filter_ids = np.zeros(limits.sequences, np.int64)
        self._has_grammar = np.zeros(limits.sequences, bool)
        self._next_loop_check = np.zeros(limits.sequences, np.int64)  # at this length
        self._start_afresh()

    def _start_afresh(self) -> None:
        limits, slots = self.limits, self.limits.sequences
        guesser = Guesser(slots, limits.speculates, self._guess_costs)
        self.scheduler = Scheduler[Sequence](limits.cache, slots, limits.step_tokens, guesser)
        self._in_flight: tuple[LaunchedStep, np.ndarray] | None = None  # with its slots' serials

    @property
    def backlog(self) -> float:
        """The waiting sequences, in full batches."""
        return len(self.scheduler.waiting) / self.limits.sequences

    def require_room(self, prompt: "array[int]", sampling: SamplingMetadata) -> None:
        if _input_length(prompt, sampling) > self.limits.longest:
            raise self._too_large(f"the prompt has {len(prompt):,} tokens")

    def add(
        self,
        prompt: "array[int]",
        sampling: SamplingMetadata,
        seeds: list[int],
        sibling: Sequence | None = None,
        drafts: "tuple[array[int], ...]" = (),
    ) -> list[Sequence]:
        """Queue a sequence for each seed. `step` works on them until each has an `outcome`.

        They share pages with a `sibling` of the same request, even with prefix caching off.
        `drafts` are guesses at the outputs, in their order. Further outputs get the last one.
        """
        self.require_room(prompt, sampling)
        length = _input_length(prompt, sampling)
        limit = min(length + max(1, sampling.max_tokens), self.limits.longest + 1)
        # An adapter changes the keys and values, so only its own sequences may share them.
        salt = sampling.adapter if self.limits.prefix_caching else next(self._salts)
        longest_guess = _LONGEST_STATEFUL_GUESS if sampling.is_stateful else limit
        sequences = [
            Sequence(
                tokens=prompt[:length],
                limit=limit,
                salt=sibling.salt if sibling else salt.to_bytes(8),
                sampling=sampling,
                prompt_length=length,
                whole_prompt=prompt,
                seed=seed,
                is_first=index == 0 and not sibling,
                draft=drafts[min(index, len(drafts) - 1)] if drafts else None,
                longest_guess=longest_guess,
            )
            for index, seed in enumerate(seeds)
        ]
        if sampling.scored_from is not None and sampling.scored_from < len(prompt):
            sequences[0].logits_from = sampling.scored_from - 1
        for sequence in sequences:
            self.scheduler.add(sequence)
        return sequences

    def reset(self) -> None:
        """Cancel all sequences and empty the prefix cache."""
        for sequence in filter(None, (*self.scheduler.running.sequences, *self.scheduler.waiting)):
            sequence.outcome = RequestError("the engine was interrupted", "cancelled")
            sequence.slot = None
        self._start_afresh()

    def step(self) -> list[Sequence]:
        """Advance, and return the sequences that have just ended. If this raises, call `reset`."""
        before, self._in_flight = self._in_flight, self._launch()
        finished = self._collect(*before) if before else []
        latest = self._in_flight
        if latest and latest[0].guessed is not None and not self._guess_costs.sits_out:
            self._in_flight = None  # A CPU has done the step already.
            finished += self._collect(*latest)
        return finished

    def _launch(self) -> tuple[LaunchedStep, np.ndarray] | None:
        step = self.scheduler.schedule()
        if not len(step.slots):
            return None
        for sequence in step.admitted:
            self._filter_ids[sequence.slot] = id(sequence.sampling.stop_filter)
            self._has_grammar[sequence.slot] = sequence.sampling.grammar is not None
            first_check = sequence.prompt_length + LOOP_TOKENS
            never = sequence.limit + 1
            self._next_loop_check[sequence.slot] = (
                first_check if sequence.sampling.ends_loops else never
            )
        try:
            launched = self.runner.launch(step, self.scheduler)
        except (MemoryError, RuntimeError) as error:
            if not (whose := exhausted(error, self.runner.platform.device)):
                raise
            raise BatchgenError(
                f"{whose} ran out of memory during a step: lower --gpu-memory-utilization or "
                "--max-num-batched-tokens"
            ) from None
        return launched, self.scheduler.running.serials[launched.slots]

    def _collect(self, step: LaunchedStep, serials: np.ndarray) -> list[Sequence]:
        """Wait for a step's tokens, and finish the sequences that they end."""
        running, tokens = self.scheduler.running, step.tokens()
        # Drop the tokens of sequences that ended, or were pre-empted, with this step in flight.
        wanted = running.serials[step.slots] == serials
        if step.guessed is not None:
            wanted &= _follows_right_guesses(step.guessed, tokens)
        overflowed = tokens < 0
        if step.prompt_logprobs:
            step.prompt_logprobs()
        for deliver in step.output_logprobs:  # A grammar's mask can hide an overflow from the draw.
            overflowed[deliver(wanted)] = True
        slots, tokens, overflowed = step.slots[wanted], tokens[wanted], overflowed[wanted]
        if not len(slots):
            return []

        lengths = step.lengths[wanted]
        is_first_token = lengths == self.runner.prompt_lengths[slots] + 1
        may_end = overflowed | (lengths == running.limits[slots]) | self._has_grammar[slots]
        may_end |= is_first_token  # A prompt is counted, and its logprobs are checked, only then.
        may_end |= lengths >= self._next_loop_check[slots]
        may_end |= self._may_stop(slots, np.maximum(tokens, 0))
        draws = _Draws(slots, tokens, may_end, overflowed)
        if step.guessed is not None:
            has_guess = np.zeros(self.limits.sequences, bool)
            has_guess[step.slots[step.guessed != NO_GUESS]] = True
            finished = self._receive(draws.select(~has_guess[slots]))
            runs = draws.select(has_guess[slots])
            edges = np.flatnonzero(np.diff(runs.slots, prepend=-1, append=-1)).tolist()
            for start, end in itertools.pairwise(edges):
                if sequence := self._check_guess(runs.select(slice(start, end))):
                    finished.append(sequence)
        else:
            finished = self._receive(draws)
        for sequence in finished:
            self.scheduler.finish(sequence)
            sequence.matcher = None
        return finished

    def _receive(self, draws: _Draws) -> list[Sequence]:
        """Give each slot its one token. Returns the sequences that have ended."""
        running, (slots, tokens, may_end, overflowed) = self.scheduler.running, draws
        running.receive(slots, tokens)
        self.output_tokens += len(slots)
        doubtful = zip(slots[may_end].tolist(), overflowed[may_end].tolist(), strict=True)
        return [
            running.sequences[slot]
            for slot, failed in doubtful
            if self._has_ended(running.sync(slot), failed)
        ]

    def _check_guess(self, draws: _Draws) -> Sequence | None:
        """Give one slot a run of tokens, as far as any that ends it. Returns it if one does."""
        running, slot, taken = self.scheduler.running, int(draws.slots[0]), 0
        sequence, guessed = running.sync(slot), int(running.guessed[slot])
        draws.may_end[-1] = True
        for row in draws.may_end.nonzero()[0].tolist():
            running.receive_many(slot, draws.tokens[taken : row + 1])
            taken = row + 1
            if self._has_ended(sequence, draws.overflowed[row]):
                break
        self.scheduler.settle(slot)
        self.output_tokens += taken
        self.draft_tokens += guessed
        self.accepted_draft_tokens += taken - 1
        if sequence.outcome is not None:
            drop_late_logprobs(sequence)
            return sequence
        if taken <= guessed and sequence.sampling.is_stateful:
            self.runner.sampler.fill_slots(draws.slots[:1], [sequence])
        return None

    def _has_ended(self, sequence: Sequence, overflowed: bool) -> bool:
        if len(sequence.tokens) == sequence.prompt_length + 1:
            self.prompt_tokens += sequence.prompt_length * sequence.is_first
            self.output_tokens -= not sequence.sampling.max_tokens  # Scoring discards it.
            overflowed = overflowed or _has_nan_prompt_logprob(sequence)
        self._check_stop(sequence, overflowed)
        return sequence.outcome is not None

    def _may_stop(self, slots: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """Which tokens pass their stop filters. Most jobs have one filter for all their lines."""
        filter_ids = self._filter_ids[slots]
        order = filter_ids.argsort(kind="stable")
        edges = np.flatnonzero(np.diff(filter_ids[order])) + 1
        passes = np.empty(len(slots), bool)
        for rows in np.split(order, edges) if len(edges) else [order]:
            sequence = self.scheduler.running.sequences[slots[rows[0]]]
            passes[rows] = sequence.sampling.stop_filter.may_stop(tokens[rows])
        return passes

    def _check_stop(self, sequence: Sequence, overflowed: bool) -> None:
        """Set the sequence's `outcome` if its latest token has ended it."""
        sampling, generated = sequence.sampling, len(sequence.tokens) - sequence.prompt_length
        matcher = sequence.matcher  # It may be further on than this token.
        if matcher and matcher.problem and matcher.taken < generated:
            message = f"the grammar cannot be followed: {matcher.problem}"
            sequence.outcome = RequestError(message, "invalid_grammar")
        elif overflowed:
            sequence.outcome = self._overflow()
        elif not sampling.max_tokens:
            sequence.outcome = "length"
        elif sequence.tokens[-1] in sampling.stop_filter.end_tokens or (
            sampling.completes_stop
            and generated > sampling.min_tokens
            and sampling.completes_stop(sequence.tokens)
        ):
            sequence.outcome = "stop"
        elif self._is_looping(sequence):
            sequence.outcome = "repetition"
        elif generated == sampling.max_tokens:
            sequence.outcome = "length"
        elif len(sequence.tokens) == sequence.limit:
            sequence.outcome = self._too_large("the output has outgrown the cache")

    def _is_looping(self, sequence: Sequence) -> bool:
        if len(sequence.tokens) < self._next_loop_check[sequence.slot]:
            return False
        remaining = tokens_until_loop(sequence.tokens)
        self._next_loop_check[sequence.slot] = len(sequence.tokens) + remaining
        return not remaining

    def _too_large(self, cause: str) -> RequestError:
        return RequestError(
            f"{cause}, and the whole KV cache holds {self.limits.longest:,} tokens: "
            "raise --kv-cache-tokens or --gpu-memory-utilization",
            "out_of_memory",
        )

    def _overflow(self) -> RequestError:
        narrow = self.runner.dtype != torch.float32
        remedy = "use --dtype float32" if narrow else "check the checkpoint for such weights"
        return RequestError(f"the logits hold NaN or infinity: {remedy}", "overflow")


def _follows_right_guesses(guessed: np.ndarray, drawn: np.ndarray) -> np.ndarray:
    """Which rows come before their sequence's first miss, or are that miss."""
    misses = np.append(0, np.cumsum(guessed != drawn)[:-1])  # before each row, in all sequences
    is_first = np.append(True, guessed[:-1] == NO_GUESS)
    same: np.ndarray = misses == np.maximum.accumulate(misses * is_first)
    return same


def _input_length(prompt: "array[int]", sampling: SamplingMetadata) -> int:
    """A prompt that is only scored ends like any other: with a draw, in place of its last token."""
    return len(prompt) if sampling.max_tokens else max(1, len(prompt) - 1)


def _has_nan_prompt_logprob(sequence: Sequence) -> bool:
    """A prompt's logits never reach the sampler, which finds other overflows."""
    if not sequence.prompt_logprobs:
        return False
    table = LogprobsTable.of(sequence.prompt_logprobs, sequence.sampling.prompt_logprobs)
    return bool(np.isnan(table.logprobs).any())
