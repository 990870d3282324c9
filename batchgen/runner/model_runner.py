"""Turn a scheduled step into work on the device. Nothing here waits for the device.

The chunks A[5:6] and B[0:3] are packed into four tokens, at positions 5, 0, 1 and 2. The model runs
them as one batch, rows 0 and 3 get logits, and the sampler draws a token from each.

A's token was drawn by the step before, and may not have reached the host. So the device keeps each
slot's latest token, and the batch refers to it as `-1 - slot`.

A chunk that ends in guessed tokens gets logits, and a draw, for the token before them and for each.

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
from batchgen.runner.input_buffers import to_device, to_host
from batchgen.runner.kv_cache import KVCache
from batchgen.runner.logprobs import LogprobsProcessor, ScoredSpan, claim_span
from batchgen.runner.sampler import Sampler
from batchgen.runner.sequence import SampledRows, Sequence
from batchgen.scheduling.page_table import PageTable
from batchgen.scheduling.scheduler import Scheduler, SchedulerOutput
from batchgen_kernels.ragged import ranges

NO_GUESS = -2  # It equals no draw, not even a failed one.
_MOST_SPLIT_GUESSES = 512  # tokens in a step: see `_attention_batch`


class LaunchedStep(NamedTuple):
    """A step in flight. Each function waits for the device, and then gives a part of its result.

    The arrays have an entry for each draw.
    """

    slots: np.ndarray
    lengths: np.ndarray  # of its sequence, with the drawn token
    guessed: np.ndarray | None  # the token that was guessed for it, if the step has any guess
    tokens: Callable[[], np.ndarray]
    prompt_logprobs: Callable[[], None] | None  # see `LogprobsProcessor.on_prompts`
    output_logprobs: list[Callable[[np.ndarray], np.ndarray]]  # and `on_outputs`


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
        use_graphs: bool,
    ) -> None:
        self.platform, self.model = platform, model
        self.sampler, self._logprobs, self.kv_cache = sampler, logprobs, kv_cache
        self.graphs = Graphs(platform, model.nbytes) if use_graphs else None
        self._backends = list(dict.fromkeys(shape.backend for shape in kv_cache.shapes))
        self.page_size, self.dtype = self._backends[0].page_size, self._backends[0].dtype
        self._adapters, self.prompt_lengths = np.zeros((2, slots), np.int64)
        # Graphs read and write fixed addresses: each slot's latest token, and the hidden states.
        self._last_tokens = torch.zeros(slots, dtype=torch.int32, device=platform.device)
        rows = GRAPH_TOKENS if use_graphs else 0
        self._hidden = self._last_tokens.new_empty((rows, hidden_size), dtype=self.dtype)

    def launch(
        self, step: SchedulerOutput[Sequence], scheduler: Scheduler[Sequence]
    ) -> LaunchedStep:
        counts = step.ends - step.starts
        end_rows = np.cumsum(counts)
        token_ids, spans = self._token_ids(step, scheduler, end_rows - counts)
        chunk, turn = ranges(step.samples + step.guessed)  # for each draw
        later = step.guessed[chunk] - turn  # draws in its chunk
        slots, drawing_rows = step.slots[chunk], end_rows[chunk] - 1 - later
        lengths, guessed = step.ends[chunk] + 1 - later, None
        if len(step.guesses):
            guessed = np.full(len(slots), NO_GUESS)
            guessed[later > 0] = token_ids[drawing_rows[later > 0] + 1] = step.guesses
        scoring = (s.first_row + np.arange(s.end - s.start) for s in spans)
        logit_rows = np.concatenate([drawing_rows, *scoring])
        if not len(logit_rows):  # Keep a row all the same, so that no tensor is empty.
            logit_rows = end_rows[:1] - 1

        with self.platform.active():
            if step.admitted:
                self._fill_slots(step.slots[-len(step.admitted) :], step.admitted)
            self._prepare_cache(step, scheduler)
            logit_rows_there, slots_there = to_device(self.platform, logit_rows, slots)
            hidden = self._forward(step, scheduler, token_ids, logit_rows_there)
            to_sample, to_score = hidden.tensor_split([len(slots)])
            prompt_logprobs = self._logprobs.on_prompts(to_score, spans) if spans else None
            if not len(slots):  # Still wait for this step, so that the host stays only one ahead.
                nothing = to_host(self.platform, self._last_tokens[:0])
                return LaunchedStep(slots, lengths, None, nothing, prompt_logprobs, [])

            positions = lengths - 1 - self.prompt_lengths[slots]
            rows = SampledRows(slots, scheduler.running.sequences[slots], positions)
            tokens, logprobs = self._sample(to_sample, rows)
            # After a guess the host feeds the next token, so any of that slot's draws will do.
            self._last_tokens.index_copy_(0, slots_there, tokens)
            download = to_host(self.platform, tokens)
            return LaunchedStep(slots, lengths, guessed, download, prompt_logprobs, logprobs)

    def _sample(
        self, hidden: torch.Tensor, rows: SampledRows
    ) -> tuple[torch.Tensor, list[Callable[[np.ndarray], np.ndarray]]]:
        """Guesses can make more rows than the memory plan has logits for, so they go in slices."""
        drawn, logprobs = [], []
        for start in range(0, len(hidden), self._logprobs.most_rows):
            own = slice(start, start + self._logprobs.most_rows)
            logits, own_rows = self.model.compute_logits(hidden[own]), rows.select(own)
            report = self._logprobs.on_outputs(logits, own_rows, start)
            drawn.append(self.sampler.draw(logits, own_rows))
            if report:
                logprobs.append(report(drawn[-1]))
            del logits, report
        return torch.cat(drawn) if len(drawn) > 1 else drawn[0], logprobs

    def _prepare_cache(
        self, step: SchedulerOutput[Sequence], scheduler: Scheduler[Sequence]
    ) -> None:
        if (capacities := scheduler.kv_cache.capacities.tolist()) != self.kv_cache.capacities:
            if self.graphs:
                self.graphs.forget()
            self.kv_cache.divide(capacities)
        for kind, table in enumerate(scheduler.kv_cache.table_of):
            self.kv_cache.copy_pages(kind, step.copies[table])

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
        """The step's tokens but for its guesses, and the parts of prompts that it scores."""
        running, spans = scheduler.running, []
        token_ids = np.repeat(-1 - step.slots, step.ends - step.starts)
        chunks = np.stack([step.slots, step.starts, step.ends - step.guessed, first_rows], 1)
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
        count = len(token_ids)
        splits = self.graphs is not None and 0 < len(step.guesses) <= _MOST_SPLIT_GUESSES
        batches = [_attention_batch(step, table, splits) for table in scheduler.kv_cache.tables]
        replays = count <= GRAPH_TOKENS and all(b.can_replay(batches[0]) for b in self._backends)
        graphs = self.graphs if replays else None
        size = graphs.padded_size(count) if graphs else count
        table_of = scheduler.kv_cache.table_of
        plans = self._plans(batches, table_of, size)
        distinct = {id(array): array for plan in plans.values() for array in plan.arrays}
        arrays = [
            self._token_arrays(step, scheduler, token_ids, size),
            _recurrent_chunks(step, min(size, len(self._adapters)) if graphs else len(step.slots)),
            *distinct.values(),
        ]

        def forward(tensors: list[torch.Tensor], rows: torch.Tensor | None = None) -> torch.Tensor:
            (token_ids, positions, adapters, *slot_mappings), chunks, *planned = tensors
            slots = (~token_ids).clamp_(min=0)  # ~x is -1 - x.
            latest = self._last_tokens.index_select(0, slots)
            # A failed draw is -1. It runs as token 0, and its sequence ends a step later.
            token_ids = torch.where(token_ids < 0, latest, token_ids).clamp_(min=0)
            copy_of = dict(zip(distinct, planned, strict=True))
            there = {
                key: Plan(tuple(copy_of[id(array)] for array in plan.arrays), plan.constants)
                for key, plan in plans.items()
            }
            caches = []
            for layer, (kind, backend) in zip(
                self.kv_cache.layers, self.kv_cache.shapes, strict=True
            ):
                table = table_of[kind]
                caches.append(
                    PagedCache(layer, slot_mappings[table], backend, there[table, backend])
                )
            inputs = (token_ids, positions, adapters, caches)
            return self.model.forward(ForwardBatch(*inputs, self.kv_cache.states, chunks), rows)

        if graphs is None:
            return forward(to_device(self.platform, *arrays), rows)
        graphs.run(lambda tensors: self._hidden[:size].copy_(forward(tensors)), arrays, size)
        return self._hidden.index_select(0, rows)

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

    def _token_arrays(
        self,
        step: SchedulerOutput[Sequence],
        scheduler: Scheduler[Sequence],
        token_ids: np.ndarray,
        size: int,
    ) -> np.ndarray:
        """int32 [*, size]: each token, its position, its adapter, and its place in each table."""
        page_size, count = self.page_size, len(token_ids)
        tables = scheduler.kv_cache.tables
        owner, index = ranges(step.ends - step.starts)
        slots, positions = step.slots[owner], step.starts[owner] + index

        arrays = np.zeros((3 + len(tables), size), np.int32)
        arrays[:3, :count] = token_ids, positions, self._adapters[slots]
        for places, table in zip(arrays[3:], tables, strict=True):
            pages = table.block_table[slots, positions // page_size]
            places[:count] = pages * page_size + positions % page_size
            places[count:] = -1  # Padding writes nothing to the cache.
        return arrays


def _attention_batch(step: SchedulerOutput[Sequence], table: PageTable, splits: bool) -> Batch:
    """If it `splits`, each token of a guess attends as a decoding sequence with the same pages.

    The bits are the same. But the step then keeps the graph of a decoding one, and a long context
    is spread over the chip.
    """
    num_pages = table.num_pages[step.slots]
    rows = table.block_table[step.slots, : num_pages.max()]
    pages = rows[np.arange(rows.shape[1]) < num_pages[:, None]]
    counts, lengths, first_page = step.ends - step.starts, step.ends, num_pages.cumsum() - num_pages
    if not splits:
        return Batch(counts, lengths, first_page, pages)
    chunk, turn = ranges(1 + step.guessed)
    counts, lengths = (counts - step.guessed)[chunk], (lengths - step.guessed)[chunk]
    return Batch(np.where(turn, 1, counts), lengths + turn, first_page[chunk], pages)


def _recurrent_chunks(step: SchedulerOutput[Sequence], rows: int) -> np.ndarray:
    """`ForwardBatch.chunks`. The longest go first, so that a launch ends on its shortest work."""
    if step.states is None:
        return np.zeros((0, 4), np.int32)
    counts, chunks = step.ends - step.starts, np.zeros((rows, 4), np.int32)
    own = np.column_stack([np.cumsum(counts) - counts, counts, step.states])
    chunks[: len(own)] = own[np.argsort(-counts, kind="stable")]
    return chunks
