"""The step loop: launch the next step, then read the tokens of the one before.

    step() 1:  schedule A, launch A
    step() 2:  schedule B, launch B, wait for A's tokens and see which sequences have ended

So the device never waits for the host, and the host learns of a stop one step late. A step's tokens
are screened as an array, and Python looks only at the sequences that may have ended.
"""

import itertools
from array import array
from dataclasses import dataclass

import numpy as np
import torch

from batchgen.data.errors import BatchgenError, RequestError
from batchgen.platforms.host_memory import exhausted
from batchgen.runner.logprobs import LogprobsTable
from batchgen.runner.model_runner import LaunchedStep, ModelRunner
from batchgen.runner.sequence import SamplingMetadata, Sequence
from batchgen.scheduling.kv_cache_manager import PagePool
from batchgen.scheduling.scheduler import Scheduler


@dataclass(frozen=True, kw_only=True)
class Limits:
    context: int
    sequences: int
    step_tokens: int
    pages: int
    idle_pages: int  # `PagePool`'s `idle_limit`
    prefix_caching: bool


class EngineCore:
    def __init__(self, runner: ModelRunner, limits: Limits) -> None:
        self.runner, self.limits = runner, limits
        self.cache_tokens = limits.pages * runner.attention.page_size
        self.prompt_tokens = self.output_tokens = 0
        self.draft_tokens = self.accepted_draft_tokens = 0
        self._salts = itertools.count()
        # By slot: its stop filter's identity, and whether each of its tokens needs a look.
        self._filter_ids = np.zeros(limits.sequences, np.int64)
        self._has_grammar = np.zeros(limits.sequences, bool)
        self._start_afresh()

    def _start_afresh(self) -> None:
        limits, page_size = self.limits, self.runner.attention.page_size
        pool = PagePool(limits.pages, limits.idle_pages)
        self.scheduler = Scheduler[Sequence](pool, page_size, limits.sequences, limits.step_tokens)
        self._in_flight: tuple[LaunchedStep, np.ndarray] | None = None  # with its slots' serials

    @property
    def backlog(self) -> float:
        """The waiting sequences, in full batches."""
        return len(self.scheduler.waiting) / self.limits.sequences

    def require_room(self, prompt: "array[int]", sampling: SamplingMetadata) -> None:
        if _input_length(prompt, sampling) > self.cache_tokens:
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
        limit = min(length + max(1, sampling.max_tokens), self.cache_tokens + 1)
        # An adapter changes the keys and values, so only its own sequences may share them.
        salt = sampling.adapter if self.limits.prefix_caching else next(self._salts)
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
        return self._collect(*before) if before else []

    def _launch(self) -> tuple[LaunchedStep, np.ndarray] | None:
        step = self.scheduler.schedule()
        if not len(step.slots):
            return None
        for sequence in step.admitted:
            self._filter_ids[sequence.slot] = id(sequence.sampling.stop_filter)
            self._has_grammar[sequence.slot] = sequence.sampling.grammar is not None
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
        overflowed = tokens < 0
        if step.prompt_logprobs:
            step.prompt_logprobs()
        if step.output_logprobs:  # A grammar's mask can hide an overflow from the sampler.
            overflowed[step.output_logprobs(wanted)] = True
        slots, tokens, overflowed = step.slots[wanted], tokens[wanted], overflowed[wanted]
        if not len(slots):
            return []
        running.receive(slots, tokens)
        self.output_tokens += len(slots)

        lengths, finished = running.received[slots], []
        is_first_token = lengths == self.runner.prompt_lengths[slots] + 1
        may_end = overflowed | (lengths == running.limits[slots]) | self._has_grammar[slots]
        may_end |= is_first_token  # A prompt is counted, and its logprobs are checked, only then.
        may_end |= self._may_stop(slots, np.maximum(tokens, 0))
        for slot, failed in zip(slots[may_end].tolist(), overflowed[may_end].tolist(), strict=True):
            sequence = running.sync(slot)
            if len(sequence.tokens) == sequence.prompt_length + 1:
                self.prompt_tokens += sequence.prompt_length * sequence.is_first
                self.output_tokens -= not sequence.sampling.max_tokens  # Scoring discards it.
                failed = failed or _has_nan_prompt_logprob(sequence)
            self._check_stop(sequence, failed)
            if sequence.outcome is not None:
                self.scheduler.finish(sequence)
                sequence.matcher = None
                finished.append(sequence)
        return finished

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
        elif generated == sampling.max_tokens:
            sequence.outcome = "length"
        elif len(sequence.tokens) == sequence.limit:
            sequence.outcome = self._too_large("the output has outgrown the cache")

    def _too_large(self, cause: str) -> RequestError:
        return RequestError(
            f"{cause}, and the whole KV cache holds {self.cache_tokens:,} tokens: "
            "raise --kv-cache-tokens or --gpu-memory-utilization",
            "out_of_memory",
        )

    def _overflow(self) -> RequestError:
        narrow = self.runner.attention.dtype != torch.float32
        remedy = "use --dtype float32" if narrow else "check the checkpoint for such weights"
        return RequestError(f"the logits hold NaN or infinity: {remedy}", "overflow")


def _input_length(prompt: "array[int]", sampling: SamplingMetadata) -> int:
    """A prompt that is only scored ends like any other: with a draw, in place of its last token."""
    return len(prompt) if sampling.max_tokens else max(1, len(prompt) - 1)


def _has_nan_prompt_logprob(sequence: Sequence) -> bool:
    """A prompt's logits never reach the sampler, which finds other overflows."""
    if not sequence.prompt_logprobs:
        return False
    table = LogprobsTable.of(sequence.prompt_logprobs, sequence.sampling.prompt_logprobs)
    return bool(np.isnan(table.logprobs).any())
