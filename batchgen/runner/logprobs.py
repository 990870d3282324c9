"""Log-probabilities of the model's raw distribution, for prompts and for sampled tokens."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from batchgen.models.base import Model
from batchgen.ops.interface import Ops
from batchgen.platforms.base import Platform
from batchgen.runner.input_buffers import to_device, to_host
from batchgen.runner.sequence import SampledRows, Sequence

LEAST_SLICE = 64  # rows of logits


class LogprobsTable(NamedTuple):
    """[positions, 1 + K]: each position's own token, and then the K likeliest.

    On the device and in a sequence, a table is int32 [positions, 1 + K, 2]: a token, and the bits
    of its logprob.
    """

    tokens: np.ndarray
    logprobs: np.ndarray

    @classmethod
    def of(cls, rows: bytearray, count: int) -> "LogprobsTable":
        table = np.frombuffer(bytes(rows), np.int32).reshape(-1, 1 + count, 2)
        return cls(table[..., 0], table[..., 1].view(np.float32))


class ScoredSpan(NamedTuple):
    """Positions of one prompt whose logits score the tokens after them."""

    sequence: Sequence
    start: int
    end: int
    first_row: int  # among the step's tokens

    @property
    def candidates(self) -> tuple[tuple[int, ...], ...]:
        """For each position, the further tokens to score there. Mostly there are none at all."""
        sampling = self.sequence.sampling
        first = self.start + 1 - (sampling.scored_from or 0)
        return sampling.candidates[first : first + self.end - self.start]


def claim_span(sequence: Sequence, start: int, end: int, first_row: int) -> ScoredSpan | None:
    """What a chunk scores. A position is claimed once, even if it is computed again."""
    first = sequence.logits_from
    if first is None or first >= end:
        return None
    last = min(end, len(sequence.whole_prompt) - 1)
    sequence.logits_from = last if last < len(sequence.whole_prompt) - 1 else None
    return ScoredSpan(sequence, first, last, first_row + first - start)


def drop_late_logprobs(sequence: Sequence) -> None:
    """Those of the draws that followed its end, in the step that checked a guess."""
    row_bytes = 8 * (1 + (sequence.sampling.logprobs or 0))
    del sequence.output_logprobs[row_bytes * (len(sequence.tokens) - sequence.prompt_length) :]


def _candidates(spans: list[ScoredSpan]) -> tuple[np.ndarray, np.ndarray]:
    """All the spans' candidates: each one's row among the spans' positions, and its token."""
    rows: list[int] = []
    tokens: list[int] = []
    first_row = 0
    for span in spans:
        for row, candidates in enumerate(span.candidates, first_row):
            rows += [row] * len(candidates)
            tokens += candidates
        first_row += span.end - span.start
    return np.array(rows, np.int32), np.array(tokens, np.int32)


class LogprobsProcessor:
    """Its methods start work on the device, and return a function that waits for the result."""

    def __init__(self, platform: Platform, ops: Ops, model: Model, slots: int) -> None:
        self._platform, self._ops, self._model = platform, ops, model
        self.most_rows = max(slots, LEAST_SLICE)  # of logits at a time
        self._counts = np.full(slots, -1)  # of the likeliest tokens to report, or -1 for nothing
        self._outputs = np.full(slots, None, object)  # each sequence's `output_logprobs`

    def fill_slots(self, slots: np.ndarray, sequences: list[Sequence]) -> None:
        for slot, sequence in zip(slots.tolist(), sequences, strict=True):
            count = sequence.sampling.logprobs
            self._counts[slot] = -1 if count is None else count
            self._outputs[slot] = sequence.output_logprobs

    def on_prompts(self, hidden: torch.Tensor, spans: list[ScoredSpan]) -> Callable[[], None]:
        """`hidden` holds the spans' rows. Their logits need no more room than a step's own."""
        targets = np.concatenate([s.sequence.whole_prompt[s.start + 1 : s.end + 1] for s in spans])
        rows, candidates = _candidates(spans)
        count = max(s.sequence.sampling.prompt_logprobs for s in spans)
        tokens, rows_there, candidates_there = to_device(self._platform, targets, rows, candidates)

        tables, picked = [], []
        for start in range(0, len(hidden), self.most_rows):
            end = start + self.most_rows
            logits = self._model.compute_logits(hidden[start:end])
            table, normaliser = self._ops.logprobs(logits, tokens[start:end], count)
            tables.append(table)
            here = slice(*rows.searchsorted([start, end]).tolist())
            if here.start < here.stop:
                own_rows = rows_there[here].long() - start
                top, log_total = normaliser[own_rows].unbind(1)
                picked.append(logits[own_rows, candidates_there[here].long()] - top - log_total)
        download = to_host(self._platform, torch.cat(tables))
        bits = torch.cat(picked).view(torch.int32) if picked else None
        download_picked = None if bits is None else to_host(self._platform, bits)

        def deliver() -> None:
            rest = download()
            for sequence, start, end, _ in spans:
                own, rest = rest[: end - start], rest[end - start :]
                width = 1 + sequence.sampling.prompt_logprobs
                sequence.prompt_logprobs += own[:, :width].tobytes()
            if download_picked:
                rest = download_picked()
                for span in spans:
                    size = sum(map(len, span.candidates))
                    span.sequence.candidate_logprobs += rest[:size].tobytes()
                    rest = rest[size:]

        return deliver

    def on_outputs(
        self, logits: torch.Tensor, rows: SampledRows, first_row: int
    ) -> Callable[[torch.Tensor], Callable[[np.ndarray], np.ndarray]] | None:
        """Set aside the logits that the sampler is about to change. The result takes its draws.

        What that returns takes a mask of the step's rows whose tokens are still wanted, of which
        these begin at `first_row`. It hands out their logprobs, and returns the rows with a NaN.
        """
        asking = np.flatnonzero(self._counts[rows.slots] >= 0)
        if not len(asking):
            return None
        counts, outputs = self._counts[rows.slots[asking]], self._outputs[rows.slots[asking]]
        (there,) = to_device(self._platform, asking)
        raw = logits.index_select(0, there)
        asking = asking + first_row

        def deliver(table: np.ndarray, wanted: np.ndarray) -> np.ndarray:
            for count in np.unique(counts).tolist():
                chosen = wanted[asking] & (counts == count)
                own = np.ascontiguousarray(table[chosen, : 1 + count]).reshape(-1, 2 + 2 * count)
                entries = own.view(f"V{8 + 8 * count}").ravel().tolist()
                deque(map(bytearray.extend, outputs[chosen], entries), maxlen=0)  # a loop in C
            spoilt: np.ndarray = asking[np.isnan(table[:, 0, 1].view(np.float32))]
            return spoilt

        def report(drawn: torch.Tensor) -> Callable[[np.ndarray], np.ndarray]:
            tokens = drawn.index_select(0, there).clamp_(min=0)
            table, _ = self._ops.logprobs(raw, tokens, int(counts.max()))
            download = to_host(self._platform, table)
            return lambda wanted: deliver(download(), wanted)

        return report
