"""Log-probabilities of the model's raw distribution, for prompts and for sampled tokens."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from batchgen.models.base import Model
from batchgen.ops.interface import Ops
from batchgen.platforms.base import Platform
from batchgen.runner.input_buffers import to_device, to_host
from batchgen.runner.slots import SampledRows
from batchgen.scheduling.output import Fills, ScoredSpan

MIN_LOGIT_ROWS = 64  # that the memory plan has room for, however few slots there are
_NOT_ASKED = -1


class DrawLogprobs(NamedTuple):
    """For those of a step's draws that ask for logprobs."""

    places: np.ndarray  # among the step's draws
    tops: np.ndarray  # how many of the likeliest tokens each asks for
    table: np.ndarray  # int32 [draws, 1 + the largest top, 2]: see `CoreOutput`


class PromptLogprobs(NamedTuple):
    """For a step's scored spans, end to end."""

    table: np.ndarray  # int32 [positions, 1 + the largest top, 2]
    candidates: np.ndarray  # the bits of float32 logprobs


def _candidates(spans: list[ScoredSpan]) -> tuple[np.ndarray, np.ndarray]:
    """All the spans' candidates: each one's row among the spans' positions, and its token."""
    rows: list[int] = []
    tokens: list[int] = []
    first_row = 0
    for span in spans:
        for row, candidates in enumerate(span.candidates, first_row):
            rows += [row] * len(candidates)
            tokens += candidates
        first_row += len(span.targets)
    return np.array(rows, np.int32), np.array(tokens, np.int32)


class LogprobsProcessor:
    """Its methods start work on the device, and return a function that waits for the result."""

    def __init__(self, platform: Platform, ops: Ops, model: Model, slots: int) -> None:
        self._platform, self._ops, self._model = platform, ops, model
        self.max_rows = max(slots, MIN_LOGIT_ROWS)  # of logits at a time
        self._tops = np.full(slots, _NOT_ASKED)
        self._changes_logits = np.zeros(slots, bool)

    def fill_slots(self, fills: Fills) -> None:
        tops = fills.setting(lambda s: _NOT_ASKED if s.logprobs is None else s.logprobs, int)
        self._tops[fills.slots] = tops
        self._changes_logits[fills.slots] = fills.setting(lambda s: s.changes_logits, bool)

    def on_prompts(
        self, hidden: torch.Tensor, spans: list[ScoredSpan]
    ) -> Callable[[], PromptLogprobs]:
        """`hidden` holds the spans' rows. Their logits need no more room than a step's own."""
        targets = np.frombuffer(b"".join(span.targets for span in spans), np.int32)
        rows, candidates = _candidates(spans)
        top = max(span.top for span in spans)
        targets_gpu, rows_gpu, candidates_gpu = to_device(self._platform, targets, rows, candidates)

        tables, picked = [], [hidden.new_empty(0, dtype=torch.float32)]
        for start in range(0, len(hidden), self.max_rows):
            end = start + self.max_rows
            logits = self._model.compute_logits(hidden[start:end])
            table, normaliser = self._ops.logprobs(logits, targets_gpu[start:end], top)
            tables.append(table)
            here = slice(*rows.searchsorted([start, end]).tolist())
            if here.start < here.stop:
                own_rows = rows_gpu[here].long() - start
                largest, log_total = normaliser[own_rows].unbind(1)
                picked.append(logits[own_rows, candidates_gpu[here].long()] - largest - log_total)
        wait_for_table = to_host(self._platform, torch.cat(tables))
        wait_for_picked = to_host(self._platform, torch.cat(picked).view(torch.int32))
        return lambda: PromptLogprobs(wait_for_table(), wait_for_picked())

    def on_outputs(
        self, logits: torch.Tensor, rows: SampledRows
    ) -> Callable[[torch.Tensor], Callable[[], DrawLogprobs]] | None:
        """Set aside any logits that the sampler is about to change. The result takes its draws."""
        asking = np.flatnonzero(self._tops[rows.slots] != _NOT_ASKED)
        if not len(asking):
            return None
        tops = self._tops[rows.slots[asking]]
        (asking_gpu,) = to_device(self._platform, asking)
        needs_copy = len(asking) < len(logits) or self._changes_logits[rows.slots].any()
        raw = logits.index_select(0, asking_gpu) if needs_copy else logits

        def report(drawn: torch.Tensor) -> Callable[[], DrawLogprobs]:
            tokens = drawn.index_select(0, asking_gpu).clamp_(min=0)
            table, _ = self._ops.logprobs(raw, tokens, int(tops.max()))
            wait = to_host(self._platform, table)
            return lambda: DrawLogprobs(rows.places[asking], tops, wait())

        return report
