"""Log-probabilities of the model's raw distribution, for prompts and for sampled tokens."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from batchgen.models.base import Model
from batchgen.ops.interface import Ops
from batchgen.platforms.base import Platform
from batchgen.runner.input_buffers import InputBuffers
from batchgen.runner.sequence import LogprobsArrays, Sequence
from batchgen.scheduling.scheduler import Chunk

LEAST_SLICE = 64  # rows of a prompt's logits that exist at a time

Delivery = Callable[[], None]  # waits for the device, and hands sequences their reports


class ScoredSpan(NamedTuple):
    """Positions of one prompt whose logits score the tokens after them."""

    sequence: Sequence
    start: int
    end: int
    first_row: int  # among the step's tokens


def claim_spans(chunks: list[Chunk[Sequence]]) -> list[ScoredSpan]:
    """What this step scores. A position is claimed once, even if it is computed again."""
    spans, row = [], 0
    for sequence, start, end, _ in chunks:
        if (first := sequence.needed_from) is not None and first < end:
            last = min(end, len(sequence.scored) - 1)
            spans.append(ScoredSpan(sequence, first, last, row + first - start))
            sequence.needed_from = last if last < len(sequence.scored) - 1 else None
        row += end - start
    return spans


class LogprobsProcessor:
    def __init__(self, platform: Platform, ops: Ops, model: Model, max_sequences: int) -> None:
        self._platform, self._ops, self._model = platform, ops, model
        self._slice = max(max_sequences, LEAST_SLICE)

    def on_prompts(self, hidden: torch.Tensor, spans: list[ScoredSpan]) -> Delivery:
        """`hidden` holds the spans' rows. Their logits need no more room than a step's own."""
        targets = np.concatenate([s.sequence.scored[s.start + 1 : s.end + 1] for s in spans])
        (tokens,) = InputBuffers(self._platform, [targets]).tensors
        count = max(s.sequence.sampling.prompt_logprobs for s in spans)
        slices = zip(hidden.split(self._slice), tokens.split(self._slice), strict=True)
        tables = [self._table(self._model.compute_logits(rows), own, count) for rows, own in slices]
        shares = [
            (s.sequence.prompt_logprobs, s.end - s.start, s.sequence.sampling.prompt_logprobs)
            for s in spans
        ]
        return self._delivery(torch.cat(tables), shares)

    def on_outputs(
        self, logits: torch.Tensor, sequences: list[Sequence]
    ) -> Callable[[torch.Tensor], Delivery] | None:
        """Set aside the logits that the sampler is about to change. The result takes its draws."""
        asking = {r: s for r, s in enumerate(sequences) if s.sampling.logprobs is not None}
        if not asking:
            return None
        (rows,) = InputBuffers(self._platform, [np.array([*asking], np.int32)]).tensors
        raw = logits.index_select(0, rows)
        shares = [(s.output_logprobs, 1, s.sampling.logprobs or 0) for s in asking.values()]
        count = max(count for _, _, count in shares)
        return lambda drawn: self._delivery(
            self._table(raw, drawn.index_select(0, rows).clamp_(min=0), count), shares
        )

    def _table(self, logits: torch.Tensor, tokens: torch.Tensor, count: int) -> torch.Tensor:
        """int32 [rows, 2, 1 + count]: a token and the likeliest ones, and their logprobs' bits."""
        tokens = tokens[:, None]
        if count := min(count, logits.shape[1]):
            tokens = torch.cat([tokens, self._ops.likeliest(logits, count).int()], 1)
        top, log_total = self._ops.normaliser(logits).split(1, 1)
        logprobs = logits.gather(1, tokens.long()) - top - log_total
        return torch.stack([tokens, logprobs.view(torch.int32)], 1)

    def _delivery(
        self, table: torch.Tensor, shares: list[tuple[list[LogprobsArrays], int, int]]
    ) -> Delivery:
        """Each share is where a report goes, its rows, and how many likely tokens it wants."""
        shape, download = table.shape, self._platform.download(table.view(-1))

        def deliver() -> None:
            rest = np.array(download(), np.int32).reshape(shape)
            for reports, rows, count in shares:
                own, rest = rest[:rows, :, : 1 + count].copy(), rest[rows:]
                reports.append(LogprobsArrays(own[:, 0], own[:, 1].view(np.float32)))

        return deliver
