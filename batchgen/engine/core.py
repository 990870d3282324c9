"""The step loop: launch the next step, then read the tokens of the one before."""

import itertools
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from batchgen.data.errors import BatchgenError, RequestError
from batchgen.platforms.host_memory import exhausted
from batchgen.runner.model_runner import Launched, ModelRunner
from batchgen.runner.sequence import Sample, SamplingMetadata
from batchgen.scheduling.kv_cache_manager import PagePool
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
        pool = PagePool(limits.pages, limits.idle_pages)
        self.scheduler = Scheduler[Sample](pool, page_size, limits.sequences, limits.step_tokens)
        self._in_flight: Launched | None = None

    @property
    def backlog(self) -> float:
        """The waiting samples, in full batches."""
        return len(self.scheduler.waiting) / self.limits.sequences

    def require_room(self, prompt: "array[int]", policy: SamplingMetadata) -> None:
        if len(_inputs(prompt, policy)) > self.cache_tokens:
            raise self._too_large(f"the prompt has {len(prompt):,} tokens")

    def add(
        self, prompt: "array[int]", policy: SamplingMetadata, seeds: Sequence[int]
    ) -> list[Sample]:
        """Queue a sample for each seed. `step` works on them until each has an `outcome`."""
        self.require_room(prompt, policy)
        run = _inputs(prompt, policy)
        limit = min(len(run) + max(1, policy.max_tokens), self.cache_tokens + 1)
        # An adapter changes the keys and values, so only its own samples may share them.
        group = policy.adapter if self.limits.prefix_caching else next(self._salts)
        samples = [
            Sample(
                tokens=run[:],
                limit=limit,
                salt=group.to_bytes(8),
                policy=policy,
                prompt_length=len(run),
                scored=prompt,
                seed=seed,
                is_first=index == 0,
            )
            for index, seed in enumerate(seeds)
        ]
        if policy.scored_from is not None and policy.scored_from < len(prompt):
            samples[0].needed_from = policy.scored_from - 1
        for sample in samples:
            self.scheduler.add(sample)
        return samples

    def cancel(self, sample: Sample) -> None:
        if sample.outcome is None:
            sample.outcome = RequestError("the request was cancelled", "cancelled")
            self.scheduler.remove(sample)

    def reset(self) -> None:
        """Cancel all samples and empty the prefix cache."""
        for sample in (*self.scheduler.running, *self.scheduler.waiting):
            sample.outcome = RequestError("the engine was interrupted", "cancelled")
        self._start_afresh()

    def step(self) -> list[Sample]:
        """Advance, and return the samples that have just ended. If this raises, call `reset`."""
        chunks, before = self.scheduler.plan(), self._in_flight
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

    def _collect(self, step: Launched) -> list[Sample]:
        finished: list[Sample] = []
        for deliver in step.deliveries:
            deliver()
        for sample, token in zip(step.samples, step.tokens(), strict=True):
            if sample.outcome is None:  # Otherwise it ended while this step was in flight.
                if sample.is_first and len(sample.tokens) == sample.prompt_length:
                    self.prompt_tokens += sample.prompt_length
                sample.receive(token)
                self.output_tokens += sample.policy.max_tokens > 0
                self._judge(sample, token)
                if sample.outcome is not None:
                    self.scheduler.remove(sample)
                    sample.guide = None
                    finished.append(sample)
        return finished

    def _judge(self, sample: Sample, token: int) -> None:
        policy, generated = sample.policy, len(sample.tokens) - sample.prompt_length
        guide = sample.guide  # It may be further on than this token.
        if guide and guide.problem and guide.taken < generated:
            message = f"the grammar cannot be followed: {guide.problem}"
            sample.outcome = RequestError(message, "invalid_grammar")
        elif token < 0 or _has_spoilt_report(sample, generated):
            sample.outcome = self._overflow()
        elif not policy.max_tokens:
            sample.outcome = "length"
        elif token in policy.end_tokens or (
            policy.completes_stop
            and generated > policy.min_tokens
            and policy.completes_stop(sample.tokens)
        ):
            sample.outcome = "stop"
        elif generated == policy.max_tokens:
            sample.outcome = "length"
        elif len(sample.tokens) == sample.limit:
            sample.outcome = self._too_large("the output has outgrown the cache")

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


def _inputs(prompt: "array[int]", policy: SamplingMetadata) -> "array[int]":
    """A prompt that is only scored ends like any other: with a draw, in place of its last token."""
    return prompt if policy.max_tokens else prompt[: max(1, len(prompt) - 1)]


def _has_spoilt_report(sample: Sample, generated: int) -> bool:
    """A mask can hide an overflow from the sampler, and a prompt's logits never reach it."""
    fresh = sample.output_reports[-1:] + (sample.prompt_reports if generated == 1 else [])
    return any(np.isnan(report.logprobs).any() for report in fresh)
