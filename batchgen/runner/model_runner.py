"""Turn a scheduled step into work on the device. Nothing here waits for the device.

The chunks A[5:6] and B[0:3] are packed into four tokens, at positions 5, 0, 1 and 2. The model runs
them as one batch, rows 0 and 3 get logits, and the sampler draws a token from each.

A's token was drawn by the step before, and may not have reached the host. So the device keeps each
slot's latest token, and the batch refers to it as `-1 - slot`.

A chunk that ends in draft tokens gets logits, and a draw, for the token before them and for each.

In this package, a name that ends in `_gpu` is a host array's copy on the device.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from batchgen.attention.backend import GRAPH_TOKENS, Backend, Batch, Plan
from batchgen.models.base import ForwardBatch, Model, PagedCache
from batchgen.platforms.base import Platform
from batchgen.runner.graphs import Graphs
from batchgen.runner.image_encoder import ImageEncoder
from batchgen.runner.input_buffers import to_device, to_host
from batchgen.runner.kv_cache import KVCache
from batchgen.runner.logprobs import DrawLogprobs, LogprobsProcessor, PromptLogprobs
from batchgen.runner.sampler import Sampler
from batchgen.runner.slots import SampledRows
from batchgen.scheduling.output import BlockTable, Fills, SchedulerOutput
from batchgen_kernels.ragged import ranges

_MAX_SPLIT_DRAFTS = 512  # tokens in a step: see `_attention_batch`


class RunnerOutput(NamedTuple):
    """What a step has computed."""

    tokens: np.ndarray  # for each of the step's draws. It is -1 if the logits overflowed.
    logprobs: list[DrawLogprobs]
    prompt_logprobs: PromptLogprobs | None
    grammar_errors: dict[int, str]  # by draw: why its grammar allowed no token
    pooled: np.ndarray | None = None  # float32, a row for each chunk that completes a `Task.POOL`
    draft_tokens: np.ndarray | None = None  # the step's, with a draft model's filled in


class ModelRunner:
    def __init__(
        self,
        platform: Platform,
        model: Model,
        hidden_size: int,
        sampler: Sampler,
        logprobs: LogprobsProcessor,
        kv_cache: KVCache,
        slots: int,
        graphs: Graphs | None,
    ) -> None:
        self.platform, self.model, self.graphs = platform, model, graphs
        self.sampler, self._logprobs, self.kv_cache = sampler, logprobs, kv_cache
        self._backends = list(dict.fromkeys(shape.backend for shape in kv_cache.shapes))
        self.page_size, self.dtype = self._backends[0].page_size, self._backends[0].dtype
        self.images: ImageEncoder | None = None  # set when a job's first image comes
        self.before_forward: Callable[[SchedulerOutput, torch.Tensor], None] | None = None
        self.num_slots = slots
        self._adapters, self._prompt_lengths = np.zeros((2, slots), np.int64)
        # Graphs read and write fixed addresses: each slot's latest token, and the hidden states.
        self._last_tokens = torch.zeros(slots, dtype=torch.int32, device=platform.device)
        rows = graphs.max_tokens if graphs else 0
        self._hidden = self._last_tokens.new_empty((rows, hidden_size), dtype=self.dtype)

    def launch(self, step: SchedulerOutput) -> Callable[[], RunnerOutput]:
        """Start a step. The result waits for it to end."""
        draws, spans = step.draws, step.scored_spans
        scored_rows = (span.first_row + np.arange(len(span.targets)) for span in spans)
        logit_rows = at_least_one(np.concatenate([draws.rows, *scored_rows]))

        with self.platform.active():
            if step.fills:
                self._fill_slots(step.fills)
            self._prepare_cache(step)
            logit_rows_gpu, slots_gpu = to_device(self.platform, logit_rows, draws.slots)
            hidden = self._forward(step, logit_rows_gpu)
            to_sample, to_score = hidden.tensor_split([len(draws.slots)])
            prompt_logprobs = self._logprobs.on_prompts(to_score, spans) if spans else None

            positions = draws.lengths - 1 - self._prompt_lengths[draws.slots]
            places = np.arange(len(positions))
            rows = SampledRows(draws.slots, positions, places)
            tokens_gpu, logprobs = self._sample(to_sample, rows)
            self._keep_draws(slots_gpu, tokens_gpu)
            tokens = to_host(self.platform, tokens_gpu)
        grammar_errors = self.sampler.take_grammar_errors()
        return lambda: RunnerOutput(
            tokens=tokens(),
            logprobs=[wait() for wait in logprobs],
            prompt_logprobs=prompt_logprobs() if prompt_logprobs else None,
            grammar_errors=grammar_errors,
        )

    def _keep_draws(self, slots_gpu: torch.Tensor, tokens_gpu: torch.Tensor) -> None:
        """After draft tokens the host feeds the next token, so any of that slot's draws will do."""
        self._last_tokens.index_copy_(0, slots_gpu, tokens_gpu)

    def _sample(
        self, hidden: torch.Tensor, rows: SampledRows
    ) -> tuple[torch.Tensor, list[Callable[[], DrawLogprobs]]]:
        """Draft tokens can make more rows than the memory plan has logits for, so go in slices."""
        drawn, logprobs = [], []
        for start in range(0, len(rows.slots), self._logprobs.max_rows):
            part = slice(start, start + self._logprobs.max_rows)
            logits, own_rows = self.model.compute_logits(hidden[part]), rows.select(part)
            report = self._logprobs.on_outputs(logits, own_rows)
            drawn.append(self.sampler.draw(logits, own_rows))
            if report:
                logprobs.append(report(drawn[-1]))
            del logits, report
        if len(drawn) == 1:
            return drawn[0], logprobs
        return torch.cat([self._last_tokens[:0], *drawn]), logprobs

    def release_cache(self) -> None:
        """Free the KV cache, until it is allocated again with another size."""
        if self.graphs:
            self.graphs.forget()
        self.kv_cache.allocate(0)

    def _prepare_cache(self, step: SchedulerOutput) -> None:
        if step.capacities != self.kv_cache.capacities:
            if self.graphs:
                self.graphs.forget()
            self.kv_cache.divide(step.capacities)
        for kind, table in enumerate(step.table_of):
            self.kv_cache.copy_pages(kind, step.tables[table].copies)

    def _fill_slots(self, fills: Fills) -> None:
        self._fill_model_inputs(fills)
        self._prompt_lengths[fills.slots] = fills.prompt_lengths
        self.sampler.fill_slots(fills)
        self._logprobs.fill_slots(fills)

    def _fill_model_inputs(self, fills: Fills) -> None:
        self._adapters[fills.slots] = [request.adapter for request in fills.requests]
        if self.images:
            self.images.fill_slots(fills.slots, fills.requests)

    def _forward(self, step: SchedulerOutput, rows: torch.Tensor) -> torch.Tensor:
        """Run the model, and return these rows of its hidden states."""
        if self.before_forward:  # With several ranks, this brings the others along.
            self.before_forward(step, rows)
        splits = self.graphs is not None and 0 < step.num_drafts.sum() <= _MAX_SPLIT_DRAFTS
        batches = [_attention_batch(step, table, splits) for table in step.tables]
        images = self.images.encode(step) if self.images else None
        spans = images.spans if images else []  # PyTorch attends within these, in any shape.
        graph_size = None if spans else self._graph_size(batches[0], len(step.token_ids))
        size = graph_size or len(step.token_ids)
        plans = self._plans(batches, step.table_of, size)
        plan_arrays = {id(array): array for plan in plans.values() for array in plan.arrays}
        chunk_rows = min(size, self.num_slots) if graph_size else len(step.slots)
        arrays = [
            self._token_arrays(step, size),
            _recurrent_chunks(step, chunk_rows),
            *plan_arrays.values(),
            *(images.arrays(graph_size or len(images.rows)) if images else ()),
        ]

        def forward(tensors: list[torch.Tensor], rows: torch.Tensor | None = None) -> torch.Tensor:
            (token_ids, positions, adapters, *slot_mappings), chunks, *others = tensors
            plan_tensors, image_tensors = others[: len(plan_arrays)], others[len(plan_arrays) :]
            slots = (~token_ids).clamp_(min=0)  # ~x is -1 - x.
            latest = self._last_tokens.index_select(0, slots)
            # A failed draw is -1. It runs as token 0, and its sequence ends a step later.
            token_ids = torch.where(token_ids < 0, latest, token_ids).clamp_(min=0)
            copy_of = dict(zip(plan_arrays, plan_tensors, strict=True))
            plans_gpu = {
                key: Plan(tuple(copy_of[id(array)] for array in plan.arrays), plan.constants)
                for key, plan in plans.items()
            }
            caches = []
            for layer, shape in zip(self.kv_cache.layers, self.kv_cache.shapes, strict=True):
                table, backend = step.table_of[shape.kind], shape.backend
                plan = plans_gpu[table, backend]
                caches.append(PagedCache(layer, slot_mappings[table], backend, plan))
            inputs = (token_ids, positions, adapters, caches)
            states, index_keys = self.kv_cache.states, self.kv_cache.index_keys
            images_gpu = (
                self.images.rows_in(image_tensors, spans) if self.images and images else None
            )
            is_real = slot_mappings[0] >= 0 if graph_size else None
            batch = ForwardBatch(*inputs, states, chunks, images_gpu, index_keys, is_real)
            return self.model.forward(batch, rows)

        if not (self.graphs and graph_size):
            return forward(to_device(self.platform, *arrays), rows)
        hidden = self._hidden[:size]
        may_pad = not images and all(backend.pads_with_zeros for backend in self._backends)
        self.graphs.run(lambda tensors: hidden.copy_(forward(tensors)), arrays, size, may_pad)
        return self._hidden.index_select(0, rows)

    def _graph_size(self, batch: Batch, tokens: int) -> int | None:
        """The tokens, with padding, of the graph that runs this step. None is no graph."""
        if not self.graphs or tokens > self.graphs.max_tokens:
            return None
        if tokens > GRAPH_TOKENS and not all(one.runs_our_kernel for one in self._backends):
            return None  # The other libraries' fixed buffers are made for small steps.
        if not all(backend.can_replay(batch) for backend in self._backends):
            return None
        return self.graphs.padded_size(tokens)

    def _plans(
        self, batches: list[Batch], table_of: list[int], size: int
    ) -> dict[tuple[int, Backend], Plan[np.ndarray]]:
        """One for each block table and backend. A backend's plans differ only in their pages."""
        plans: dict[tuple[int, Backend], Plan[np.ndarray]] = {}
        used = {(table_of[kind], backend) for kind, backend in self.kv_cache.shapes}
        for backend in self._backends:
            first: Plan[np.ndarray] | None = None
            for table, batch in enumerate(batches):
                if (table, backend) in used:
                    moved = backend.replan(first, batch) if first else None
                    plans[table, backend] = moved or backend.plan(batch, size)
                    first = first or plans[table, backend]
        return plans

    def _token_arrays(self, step: SchedulerOutput, size: int) -> np.ndarray:
        """int32 [*, size]: each token, its position, its adapter, and its place in each table."""
        count = len(step.token_ids)
        chunk, index = ranges(step.ends - step.starts)
        positions = step.starts[chunk] + index
        page, offset = np.divmod(positions, self.page_size)

        arrays = np.zeros((3 + len(step.tables), size), np.int32)
        arrays[:3, :count] = step.token_ids, positions, self._adapters[step.slots][chunk]
        if self.images:
            self.images.adjust(step, arrays[0, :count], arrays[1, :count])
        for places, table in zip(arrays[3:], step.tables, strict=True):
            places[:count] = table.pages[chunk, page] * self.page_size + offset
            places[count:] = -1  # Padding writes nothing to the cache.
        return arrays


def at_least_one(rows: np.ndarray) -> np.ndarray:
    """A forward pass returns a row even if none is wanted, so that no tensor is empty."""
    return rows if len(rows) else np.zeros(1, np.int64)


def _attention_batch(step: SchedulerOutput, table: BlockTable, splits: bool) -> Batch:
    """If it `splits`, each draft token attends as a decoding sequence with the same pages.

    The bits are the same. But the step then keeps the graph of a decoding one, and a long context
    is spread over the chip.
    """
    pages = table.pages[np.arange(table.pages.shape[1]) < table.num_pages[:, None]]
    first_page = table.num_pages.cumsum() - table.num_pages
    counts, lengths = step.ends - step.starts, step.ends
    if not splits:
        return Batch(counts, lengths, first_page, pages)
    chunk, turn = ranges(1 + step.num_drafts)
    counts, lengths = (counts - step.num_drafts)[chunk], (lengths - step.num_drafts)[chunk]
    return Batch(np.where(turn, 1, counts), lengths + turn, first_page[chunk], pages)


def _recurrent_chunks(step: SchedulerOutput, rows: int) -> np.ndarray:
    """`ForwardBatch.chunks`. The longest go first, so that a launch ends on its shortest work."""
    if step.states is None:
        return np.zeros((0, 6), np.int32)
    counts, chunks = step.ends - step.starts, np.zeros((rows, 6), np.int32)
    own = np.column_stack([np.cumsum(counts) - counts, counts, step.states])
    chunks[: len(own)] = own[np.argsort(-counts, kind="stable")]
    return chunks
