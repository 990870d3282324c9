"""The step loop: launch the next step, then read the tokens of the one before.

    step() 1:  schedule A, launch A
    step() 2:  schedule B, launch B, wait for A's tokens and see which sequences have ended

So the device never waits for the host, and the host learns of a stop one step late.
"""

import itertools
from array import array
from dataclasses import dataclass

import numpy as np
import torch

from batchgen.data.errors import BatchgenError, RequestError
from batchgen.platforms.host_memory import exhausted
from batchgen.runner.model_runner import Launched, ModelRunner
from batchgen.runner.sequence import SamplingMetadata, Sequence
from batchgen.scheduling.kv_cache_manager import KVCacheManager
from batchgen.scheduling.scheduler import Scheduler


@dataclass(frozen=True, kw_only=True)
class Limits:
    context: int
    sequences: int
    step_tokens: int
    pages: int
    idle_pages: int
    prefix_caching: bool


class EngineCore:
    def __init__(self, runner: ModelRunner, limits: Limits) -> None:
        self.runner, self.limits = runner, limits
        self.cache_tokens = limits.pages * runner.attention.page_size
        self.prompt_tokens = self.output_tokens = 0
        self._salts = itertools.count()
        self._start_afresh()

    def _start_afresh(self) -> None:
        limits, page_size = self.limits, self.runner.attention.page_size
        kv_cache = KVCacheManager(limits.pages, limits.idle_pages)
        self.scheduler = Scheduler[Sequence](
            kv_cache, page_size, limits.sequences, limits.step_tokens
        )
        self._in_flight: Launched | None = None

    @property
    def backlog(self) -> float:
        """The waiting sequences, in full batches."""
        return len(self.scheduler.waiting) / self.limits.sequences

    def require_room(self, prompt: "array[int]", sampling: SamplingMetadata) -> None:
        if len(_inputs(prompt, sampling)) > self.cache_tokens:
            raise self._too_large(f"the prompt has {len(prompt):,} tokens")

    def add(
        self, prompt: "array[int]", sampling: SamplingMetadata, seeds: list[int]
    ) -> list[Sequence]:
        """Queue a sequence for each seed. `step` works on them until each has an `outcome`."""
        self.require_room(prompt, sampling)
        run = _inputs(prompt, sampling)
        limit = min(len(run) + max(1, sampling.max_tokens), self.cache_tokens + 1)
        # An adapter changes the keys and values, so only its own sequences may share them.
        salt = sampling.adapter if self.limits.prefix_caching else next(self._salts)
        sequences = [
            Sequence(
                tokens=run[:],
                limit=limit,
                salt=salt.to_bytes(8),
                sampling=sampling,
                prompt_length=len(run),
                scored=prompt,
                seed=seed,
                is_first=index == 0,
            )
            for index, seed in enumerate(seeds)
        ]
        if sampling.scored_from is not None and sampling.scored_from < len(prompt):
            sequences[0].needed_from = sampling.scored_from - 1
        for sequence in sequences:
            self.scheduler.add(sequence)
        return sequences

    def cancel(self, sequence: Sequence) -> None:
        if sequence.outcome is None:
            sequence.outcome = RequestError("the request was cancelled", "cancelled")
            self.scheduler.finish(sequence)

    def reset(self) -> None:
        """Cancel all sequences and empty the prefix cache."""
        for sequence in (*self.scheduler.running, *self.scheduler.waiting):
            sequence.outcome = RequestError("the engine was interrupted", "cancelled")
        self._start_afresh()

    def step(self) -> list[Sequence]:
        """Advance, and return the sequences that have just ended. If this raises, call `reset`."""
        chunks, before = self.scheduler.schedule(), self._in_flight
        try:
            self._in_flight = self.runner.launch(chunks) if chunks else None
        except (MemoryError, RuntimeError) as error:
            if not (whose := exhausted(error, self.runner.platform.device)):
                raise
            raise BatchgenError(
                f"{whose} ran out of memory during a step: lower --gpu-memory-utilization or "
                "--max-num-batched-tokens"
            ) from None
        return self._collect(before) if before else []

    def _collect(self, step: Launched) -> list[Sequence]:
        finished: list[Sequence] = []
        for deliver in step.deliveries:
            deliver()
        for sequence, token in zip(step.sequences, step.tokens(), strict=True):
            if sequence.outcome is None:  # Otherwise it ended while this step was in flight.
                if sequence.is_first and len(sequence.tokens) == sequence.prompt_length:
                    self.prompt_tokens += sequence.prompt_length
                sequence.receive(token)
                self.output_tokens += sequence.sampling.max_tokens > 0
                self._check_stop(sequence, token)
                if sequence.outcome is not None:
                    self.scheduler.finish(sequence)
                    sequence.matcher = None
                    finished.append(sequence)
        return finished

    def _check_stop(self, sequence: Sequence, token: int) -> None:
        sampling, generated = sequence.sampling, len(sequence.tokens) - sequence.prompt_length
        matcher = sequence.matcher  # It may be further on than this token.
        if matcher and matcher.problem and matcher.taken < generated:
            message = f"the grammar cannot be followed: {matcher.problem}"
            sequence.outcome = RequestError(message, "invalid_grammar")
        elif token < 0 or _has_nan_logprob(sequence, generated):
            sequence.outcome = self._overflow()
        elif not sampling.max_tokens:
            sequence.outcome = "length"
        elif token in sampling.end_tokens or (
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
        narrow = self.runner.caches[0].dtype != torch.float32
        remedy = "use --dtype float32" if narrow else "check the checkpoint for such weights"
        return RequestError(f"the logits hold NaN or infinity: {remedy}", "overflow")


def _inputs(prompt: "array[int]", sampling: SamplingMetadata) -> "array[int]":
    """A prompt that is only scored ends like any other: with a draw, in place of its last token."""
    return prompt if sampling.max_tokens else prompt[: max(1, len(prompt) - 1)]


def _has_nan_logprob(sequence: Sequence, generated: int) -> bool:
    """A mask can hide an overflow from the sampler, and a prompt's logits never reach it."""
    fresh = sequence.output_logprobs[-1:] + (sequence.prompt_logprobs if generated == 1 else [])
    return any(np.isnan(report.logprobs).any() for report in fresh)
