"""Turn a planned step into work on the device. Nothing here waits for the device.

The chunks A[5:6] and B[0:3] are packed into four tokens, at positions 5, 0, 1 and 2. The model runs
them as one batch, rows 0 and 3 get logits, and the sampler draws a token from each.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from batchgen.attention.backend import GRAPH_TOKENS, Backend, Batch, Plan
from batchgen.models.base import ForwardBatch, Model
from batchgen.platforms.base import Platform
from batchgen.runner.graphs import Graphs, padded_size
from batchgen.runner.input_buffers import InputBuffers, resolve
from batchgen.runner.logprobs import Delivery, LogprobsProcessor, claim_spans
from batchgen.runner.sampler import Sampler
from batchgen.runner.sequence import Sequence
from batchgen.scheduling.scheduler import Chunk
from batchgen_kernels.ragged import ranges


class Launched(NamedTuple):
    sequences: list[Sequence]
    tokens: Callable[[], list[int]]  # waits for the step, and gives each sequence's token
    deliveries: list[Delivery]


class ModelRunner:
    def __init__(
        self,
        platform: Platform,
        model: Model,
        width: int,
        attention: Backend,
        sampler: Sampler,
        logprobs: LogprobsProcessor,
        caches: list[torch.Tensor],
        max_sequences: int,
        use_graphs: bool,
    ) -> None:
        self.platform, self.model, self.attention = platform, model, attention
        self.sampler, self._logprobs, self.caches = sampler, logprobs, caches
        self.graphs = Graphs(platform) if use_graphs else None
        # Graphs read and write fixed addresses: the last step's draws, and the hidden states.
        self._sampled = caches[0].new_zeros(max_sequences, dtype=torch.int32)
        self._hidden = caches[0].new_empty(GRAPH_TOKENS if use_graphs else 0, width)

    def launch(self, chunks: list[Chunk[Sequence]]) -> Launched:
        batch = Batch.of(
            [chunk.end - chunk.start for chunk in chunks],
            [chunk.end for chunk in chunks],
            [chunk.sequence.pages for chunk in chunks],
        )
        sequences = [chunk.sequence for chunk in chunks if chunk.samples]
        spans = claim_spans(chunks)
        last_rows = (np.cumsum(batch.counts) - 1)[[chunk.samples for chunk in chunks]]
        scoring = (s.first_row + np.arange(s.end - s.start) for s in spans)
        wanted = np.concatenate([last_rows, *scoring])
        if not len(wanted):  # Keep a row all the same, so that no tensor is empty.
            wanted = batch.counts[:1] - 1
        with self.platform.active():
            (rows,) = InputBuffers(self.platform, [wanted]).tensors
            last, scored = self._hidden_rows(chunks, batch, rows).tensor_split([len(sequences)])
            deliveries = [self._logprobs.on_prompts(scored, spans)] if spans else []
            if not sequences:  # Still wait for this step, so that the host stays only one ahead.
                return Launched([], self.platform.download(rows[:0]), deliveries)
            logits = self.model.compute_logits(last)
            report = self._logprobs.on_outputs(logits, sequences)
            tokens = self.sampler.draw(logits, sequences, self._sampled)
            self._sampled[: len(sequences)] = tokens
            for row, sequence in enumerate(sequences):
                sequence.row = row
            deliveries += [report(tokens)] if report else []
            return Launched(sequences, self.platform.download(tokens), deliveries)

    def _hidden_rows(
        self, chunks: list[Chunk[Sequence]], batch: Batch, rows: torch.Tensor
    ) -> torch.Tensor:
        count = int(batch.counts.sum())
        graphs = self.graphs if count <= GRAPH_TOKENS and self.attention.can_replay(batch) else None
        size = padded_size(count) if graphs else count
        plan = self.attention.plan(batch, size)
        arrays = [*self._token_arrays(chunks, batch, size), *plan.arrays]

        def hidden(tensors: list[torch.Tensor], rows: torch.Tensor | None = None) -> torch.Tensor:
            references, positions, slots, adapters, *planned = tensors
            inputs = (resolve(references, self._sampled), positions, slots, adapters)
            plan_there = Plan(tuple(planned), plan.constants)
            return self.model.forward(
                ForwardBatch(*inputs, self.caches, self.attention, plan_there), rows
            )

        if graphs is None:
            return hidden(InputBuffers(self.platform, arrays).tensors, rows)
        graphs.run(lambda tensors: self._hidden[:size].copy_(hidden(tensors)), arrays)
        return self._hidden.index_select(0, rows)

    def _token_arrays(self, chunks: list[Chunk[Sequence]], batch: Batch, size: int) -> np.ndarray:
        """int32 [4, size]: each token, its position, its slot in the cache and its adapter."""
        page_size = self.attention.page_size
        owner, index = ranges(batch.counts)
        positions = (batch.lengths - batch.counts)[owner] + index
        pages = batch.pages[batch.first_page[owner] + positions // page_size]
        references = b"".join(
            [chunk.sequence.references(chunk.start, chunk.end) for chunk in chunks]
        )

        arrays = np.zeros((4, size), np.int32)
        arrays[0, : len(owner)] = np.frombuffer(references, np.int32)
        arrays[1, : len(owner)] = positions
        arrays[2, : len(owner)] = pages * page_size + positions % page_size
        arrays[2, len(owner) :] = -1
        arrays[3, : len(owner)] = np.array([c.sequence.sampling.adapter for c in chunks])[owner]
        return arrays
