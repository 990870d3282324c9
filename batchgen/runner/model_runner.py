"""Turn a scheduled step into work on the device. Nothing here waits for the device.

The chunks A[5:6] and B[0:3] are packed into four tokens, at positions 5, 0, 1 and 2. The model runs
them as one batch, rows 0 and 3 get logits, and the sampler draws a token from each.

A's token was drawn by the step before, and may not have reached the host. So the device keeps each
slot's latest token, and the batch refers to it as `-1 - slot`.

In this package, a name that ends in `_there` is a host array's copy on the device.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from batchgen.attention.backend import GRAPH_TOKENS, Backend, Batch, Plan
from batchgen.models.base import ForwardBatch, Model, PagedCache
from batchgen.platforms.base import Platform
from batchgen.runner.graphs import Graphs
from batchgen.runner.input_buffers import to_device
from batchgen.runner.kv_cache import KVCache
from batchgen.runner.logprobs import LogprobsProcessor, ScoredSpan, claim_span
from batchgen.runner.sampler import Sampler
from batchgen.runner.sequence import SampledRows, Sequence
from batchgen.scheduling.scheduler import Scheduler, SchedulerOutput
from batchgen_kernels.ragged import ranges


class LaunchedStep(NamedTuple):
    """A step in flight. Each function waits for the device, and then gives a part of its result."""

    slots: np.ndarray  # of the sequences that draw a token
    tokens: Callable[[], np.ndarray]
    prompt_logprobs: Callable[[], None] | None  # see `LogprobsProcessor.on_prompts`
    output_logprobs: Callable[[np.ndarray], np.ndarray] | None  # and `on_outputs`


class ModelRunner:
    def __init__(
        self,
        platform: Platform,
        model: Model,
        hidden_size: int,
        attention: Backend,
        sampler: Sampler,
        logprobs: LogprobsProcessor,
        kv_cache: KVCache,
        slots: int,
        use_graphs: bool,
    ) -> None:
        self.platform, self.model, self.attention = platform, model, attention
        self.sampler, self._logprobs, self.kv_cache = sampler, logprobs, kv_cache
        self.graphs = Graphs(platform, model.nbytes) if use_graphs else None
        self._adapters, self.prompt_lengths = np.zeros((2, slots), np.int64)
        # Graphs read and write fixed addresses: each slot's latest token, and the hidden states.
        self._last_tokens = torch.zeros(slots, dtype=torch.int32, device=platform.device)
        rows = GRAPH_TOKENS if use_graphs else 0
        self._hidden = self._last_tokens.new_empty((rows, hidden_size), dtype=attention.dtype)

    def launch(
        self, step: SchedulerOutput[Sequence], scheduler: Scheduler[Sequence]
    ) -> LaunchedStep:
        counts = step.ends - step.starts
        end_rows = np.cumsum(counts)
        token_ids, spans = self._token_ids(step, scheduler, end_rows - counts)
        slots = step.slots[step.samples]
        scoring = (s.first_row + np.arange(s.end - s.start) for s in spans)
        logit_rows = np.concatenate([end_rows[step.samples] - 1, *scoring])
        if not len(logit_rows):  # Keep a row all the same, so that no tensor is empty.
            logit_rows = end_rows[:1] - 1

        with self.platform.active():
            if step.admitted:
                self._fill_slots(step.slots[-len(step.admitted) :], step.admitted)
            self.kv_cache.copy_pages(step.copies)
            logit_rows_there, slots_there = to_device(self.platform, logit_rows, slots)
            hidden = self._forward(step, scheduler, token_ids, logit_rows_there)
            to_sample, to_score = hidden.tensor_split([len(slots)])
            prompt_logprobs = self._logprobs.on_prompts(to_score, spans) if spans else None
            if not len(slots):  # Still wait for this step, so that the host stays only one ahead.
                nothing = self.platform.download_array(self._last_tokens[:0])
                return LaunchedStep(slots, nothing, prompt_logprobs, None)

            positions = step.ends[step.samples] - self.prompt_lengths[slots]
            rows = SampledRows(slots, scheduler.running.sequences[slots], positions)
            logits = self.model.compute_logits(to_sample)
            report = self._logprobs.on_outputs(logits, rows)
            tokens = self.sampler.draw(logits, rows)
            self._last_tokens.index_copy_(0, slots_there, tokens)
            output_logprobs = report(tokens) if report else None
            download = self.platform.download_array(tokens)
            return LaunchedStep(slots, download, prompt_logprobs, output_logprobs)

    def _fill_slots(self, slots: np.ndarray, sequences: list[Sequence]) -> None:
        self._adapters[slots] = [sequence.sampling.adapter for sequence in sequences]
        self.prompt_lengths[slots] = [sequence.prompt_length for sequence in sequences]
        self.sampler.fill_slots(slots, sequences)
        self._logprobs.fill_slots(slots, sequences)

    def _token_ids(
        self,
        step: SchedulerOutput[Sequence],
        scheduler: Scheduler[Sequence],
        first_rows: np.ndarray,
    ) -> tuple[np.ndarray, list[ScoredSpan]]:
        """The step's tokens, and the parts of prompts that it scores."""
        running, spans = scheduler.running, []
        token_ids = np.repeat(-1 - step.slots, step.ends - step.starts)
        chunks = np.stack([step.slots, step.starts, step.ends, first_rows], 1)
        for slot, start, end, row in chunks[
            step.starts < running.prefill_lengths[step.slots]
        ].tolist():
            sequence = running.sequences[slot]
            token_ids[row : row + end - start] = sequence.tokens[start:end]
            if span := claim_span(sequence, start, end, row):
                spans.append(span)
        return token_ids, spans

    def _forward(
        self,
        step: SchedulerOutput[Sequence],
        scheduler: Scheduler[Sequence],
        token_ids: np.ndarray,
        rows: torch.Tensor,
    ) -> torch.Tensor:
        """Run the model, and return these rows of its hidden states."""
        batch, count = _attention_batch(step, scheduler), len(token_ids)
        graphs = self.graphs if count <= GRAPH_TOKENS and self.attention.can_replay(batch) else None
        size = graphs.padded_size(count) if graphs else count
        plan = self.attention.plan(batch, size)
        arrays = [*self._token_arrays(step, batch, token_ids, size), *plan.arrays]

        def forward(tensors: list[torch.Tensor], rows: torch.Tensor | None = None) -> torch.Tensor:
            token_ids, positions, slot_mapping, adapters, *planned = tensors
            slots = (~token_ids).clamp_(min=0)  # ~x is -1 - x.
            latest = self._last_tokens.index_select(0, slots)
            # A failed draw is -1. It runs as token 0, and its sequence ends a step later.
            token_ids = torch.where(token_ids < 0, latest, token_ids).clamp_(min=0)
            plan_there = Plan(tuple(planned), plan.constants)
            caches = [PagedCache(layer, slot_mapping, plan_there) for layer in self.kv_cache.layers]
            inputs = ForwardBatch(token_ids, positions, adapters, self.attention, caches)
            return self.model.forward(inputs, rows)

        if graphs is None:
            return forward(to_device(self.platform, *arrays), rows)
        graphs.run(lambda tensors: self._hidden[:size].copy_(forward(tensors)), arrays, size)
        return self._hidden.index_select(0, rows)

    def _token_arrays(
        self, step: SchedulerOutput[Sequence], batch: Batch, token_ids: np.ndarray, size: int
    ) -> np.ndarray:
        """int32 [4, size]: each token, its position, its place in the KV cache and its adapter."""
        page_size, count = self.attention.page_size, len(token_ids)
        owner, index = ranges(batch.counts)
        positions = step.starts[owner] + index
        pages = batch.pages[batch.first_page[owner] + positions // page_size]

        arrays = np.zeros((4, size), np.int32)
        arrays[0, :count] = token_ids
        arrays[1, :count] = positions
        arrays[2, :count] = pages * page_size + positions % page_size
        arrays[2, count:] = -1  # Padding writes nothing to the cache.
        arrays[3, :count] = self._adapters[step.slots][owner]
        return arrays


def _attention_batch(step: SchedulerOutput[Sequence], scheduler: Scheduler[Sequence]) -> Batch:
    num_pages = scheduler.kv_cache.num_pages[step.slots]
    table = scheduler.kv_cache.block_table[step.slots, : num_pages.max()]
    pages = table[np.arange(table.shape[1]) < num_pages[:, None]]
    return Batch(step.ends - step.starts, step.ends, np.cumsum(num_pages) - num_pages, pages)
