"""The step loop: core requests in, core outputs out.

Each step is launched before the tokens of the one before are read:

    step() 1:  schedule A, launch A
    step() 2:  schedule B, launch B, wait for A's tokens and see which sequences have ended

So the device never waits for the host, and the host learns of a stop one step late.

A draft token is accepted if it equals the token that the sampler drew in its place. That draw had
the logits and the noise that it would have had with no drafts, so the output is the same:

    fed      the   cat   sat   on
    drawn    cat   sat   by    the       "cat sat by" is kept, and the last draw is dropped
"""

import itertools
from collections import deque
from collections.abc import Callable, Set
from typing import NamedTuple, cast

import numpy as np
import torch
from msgspec import field

from batchgen.engine.interface import Stats
from batchgen.engine.stop_checker import StopChecker
from batchgen.frontend.replies.stops import StopFilter
from batchgen.platforms.host_memory import exhausted
from batchgen.protocol.core import CoreOutput, CoreRequest, StopRule, Task
from batchgen.protocol.errors import BatchgenError, RequestError
from batchgen.protocol.request import FinishReason
from batchgen.runner.logprobs import DrawLogprobs, PromptLogprobs
from batchgen.runner.model_runner import ModelRunner, RunnerOutput
from batchgen.runner.ngram_proposer import CPU_COSTS, DraftCosts, NgramProposer
from batchgen.scheduling.config import SchedulerConfig
from batchgen.scheduling.image_ids import ImageIds
from batchgen.scheduling.output import NO_DRAFT, Fills, SchedulerOutput
from batchgen.scheduling.scheduler import Scheduler
from batchgen.scheduling.sequence import Sequence

_Ended = dict[int, FinishReason | RequestError]  # by slot


class _CoreSequence(Sequence, kw_only=True):
    """A sequence, with the parts of its `CoreOutput` that the scheduler has no use for."""

    number: int
    place: int
    logprobs: bytearray = field(default_factory=bytearray)
    prompt_logprobs: bytes = b""
    candidate_logprobs: bytes = b""
    has_nan_logprobs: bool = False
    pooled: bytes = b""


class _PooledSequence(_CoreSequence):
    @property
    def reusable(self) -> int:
        """The prefix cache holds no hidden states, so the pooled tokens must be computed."""
        return self.request.pooled_span[0]


class _StepInFlight(NamedTuple):
    step: SchedulerOutput
    wait: Callable[[], RunnerOutput]
    serials: np.ndarray  # of every slot, which show whether it has changed hands since
    scored: list[_CoreSequence]  # for each scored span


class _Drawn(NamedTuple):
    """Draws whose tokens are still wanted."""

    slots: np.ndarray
    tokens: np.ndarray
    may_end: np.ndarray
    errors: np.ndarray  # a `RequestError`, or None

    def select(self, rows: np.ndarray | slice) -> "_Drawn":
        return _Drawn(*(column[rows] for column in self))


class EngineCore:
    def __init__(
        self,
        runner: ModelRunner,
        config: SchedulerConfig,
        stats: Stats,
        filter_for: Callable[[StopRule], StopFilter],
    ) -> None:
        self.runner, self.config, self.stats = runner, config, stats
        on_gpu = runner.platform.has_graphs
        self._draft_costs = DraftCosts.on_gpu(runner.model.nbytes) if on_gpu else CPU_COSTS
        self._stops = StopChecker(config.max_num_seqs, filter_for)
        self._salts, self._image_ids = itertools.count(), ImageIds()
        self._logprobs = np.full(config.max_num_seqs, None, object)  # each sequence's, by slot
        self._uncounted_prompts = np.zeros(config.max_num_seqs, np.int64)  # their tokens, by slot
        self.reset()

    def reset(self) -> None:
        """Forget all sequences, and empty the prefix cache."""
        config = self.config
        proposer = NgramProposer(config.max_num_seqs, config.speculates, self._draft_costs)
        self.scheduler = Scheduler(
            config.cache,
            config.max_num_seqs,
            config.max_num_batched_tokens,
            proposer,
            config.draft_model,
        )
        self._in_flight: _StepInFlight | None = None

    @property
    def num_waiting(self) -> int:
        return len(self.scheduler.waiting)

    @property
    def num_running(self) -> int:
        return len(self.scheduler.running)

    def add(self, number: int, requests: list[CoreRequest]) -> None:
        """Queue all the sequences of one request, or raise `RequestError` and queue none."""
        # An adapter changes the keys and values, so only its own sequences may share them. With
        # prefix caching off, the sequences of one request still do.
        salt = requests[0].adapter if self.config.prefix_caching else next(self._salts)
        sequences = [
            self._sequence(request, number, place, salt.to_bytes(8))
            for place, request in enumerate(requests)
        ]
        for sequence in sequences:
            self.scheduler.add(sequence)

    def _sequence(
        self, request: CoreRequest, number: int, place: int, salt: bytes
    ) -> _CoreSequence:
        prompt, scoring = request.prompt, request.scoring
        # A prompt's last token is scored by the logits before it, so it need not run.
        tokens = prompt[: max(1, len(prompt) - 1)] if request.task is Task.SCORE else prompt[:]
        if request.images:
            self._image_ids.mark(tokens, request.images)
        if len(tokens) > self.config.longest:
            raise self._too_large(f"the prompt has {len(prompt):,} tokens")
        limit = min(len(tokens) + max(1, request.max_tokens), self.config.longest + 1)
        logits_from = scoring.start - 1 if scoring and scoring.start < len(prompt) else None
        kind = _PooledSequence if request.task is Task.POOL else _CoreSequence
        return kind(request, tokens, limit, salt, logits_from, number=number, place=place)

    def abort(self, numbers: Set[int]) -> None:
        """Drop the unfinished sequences of these requests. They give no output."""
        sequences = self.scheduler.unfinished()
        self.scheduler.abort(
            [s for s in sequences if isinstance(s, _CoreSequence) and s.number in numbers]
        )

    def step(self) -> list[CoreOutput]:
        """Advance, and return the outputs of what has ended. If this raises, call `reset`."""
        before = self._in_flight
        if before and self._must_wait_for(before.step):
            outputs = self._collect(before)
            self._in_flight = self._launch()
            return outputs
        self._in_flight = self._launch()
        return self._collect(before) if before else []

    def _must_wait_for(self, step: SchedulerOutput) -> bool:
        """A sequence with draft tokens in flight has no known length, and would skip the next step.

        With a draft model most sequences would, and a CPU has done the step already.
        """
        may_skip = self._draft_costs.skips_a_step and not self.config.draft_model
        return step.draws.draft_tokens is not None and not may_skip

    def _launch(self) -> _StepInFlight | None:
        scheduler, running = self.scheduler, self.scheduler.running
        cached_tokens, preemptions = scheduler.cached_tokens, scheduler.preemptions
        step = scheduler.schedule()
        self.stats.cached_tokens += scheduler.cached_tokens - cached_tokens
        self.stats.preemptions += scheduler.preemptions - preemptions
        if step is None:
            return None
        try:
            wait = self.runner.launch(step)
        except (MemoryError, RuntimeError) as error:
            if not (whose := exhausted(error, self.runner.platform.device)):
                raise
            raise BatchgenError(
                f"{whose} ran out of memory during a step: lower --gpu-memory-utilization or "
                "--max-num-batched-tokens"
            ) from None
        if step.fills:
            self._fill_slots(step.fills)
        scored = [running.sequences[span.slot] for span in step.scored_spans]
        return _StepInFlight(step, wait, running.serials.copy(), scored)

    def _fill_slots(self, fills: Fills) -> None:
        self._stops.fill_slots(fills)
        sequences = self.scheduler.running.sequences[fills.slots].tolist()
        self._logprobs[fills.slots] = np.fromiter([s.logprobs for s in sequences], object)
        is_sibling = [request.is_sibling for request in fills.requests]
        self._uncounted_prompts[fills.slots] = np.where(is_sibling, 0, fills.prompt_lengths)
        self._uncounted_prompts[[*fills.outputs]] = 0  # Their first token has counted them.

    def _collect(self, in_flight: _StepInFlight) -> list[CoreOutput]:
        """Wait for a step, and finish the sequences that it has ended."""
        step, output, running = in_flight.step, in_flight.wait(), self.scheduler.running
        if output.prompt_logprobs:
            _store_prompt_logprobs(in_flight, output.prompt_logprobs)
        # Leave out the sequences that ended, or were pre-empted, with this step in flight.
        is_live = running.serials == in_flight.serials
        drawn = self._screen(step, output, is_live)

        completed = step.slots[step.completes & is_live[step.slots]]
        if output.pooled is not None:
            vectors = output.pooled[is_live[step.slots[step.completes]]]
            for sequence, vector in zip(running.sequences[completed], vectors, strict=True):
                sequence.pooled = vector.tobytes()
        self.stats.prompt_tokens += int(self._uncounted_prompts[completed].sum())
        self._uncounted_prompts[completed] = 0
        drawing_nothing = completed[~running.generates[completed]]
        ended: _Ended = dict.fromkeys(drawing_nothing.tolist(), "length")
        if step.draws.draft_tokens is None:
            return self._finish(ended | self._receive(drawn))
        has_drafts = np.isin(drawn.slots, step.slots[step.num_drafts > 0])
        ended |= self._receive(drawn.select(~has_drafts))
        return self._finish(ended | self._receive_runs(drawn.select(has_drafts)))

    def _screen(self, step: SchedulerOutput, output: RunnerOutput, is_live: np.ndarray) -> _Drawn:
        """Keep the draws that count, store their logprobs, and mark those that may be an end."""
        draws, tokens = step.draws, output.tokens
        wanted = is_live[draws.slots]
        if draws.draft_tokens is not None:
            proposed = draws.draft_tokens if output.draft_tokens is None else output.draft_tokens
            wanted &= _follows_accepted_drafts(proposed, tokens)
        failed = tokens < 0
        for logprobs in output.logprobs:
            self._store_logprobs(logprobs, draws.slots, wanted)
            # A grammar's mask can hide an overflow from the draw, but not from the logprobs.
            failed[logprobs.places] |= np.isnan(logprobs.table[:, 0, 1].view(np.float32))
        errors = np.full(len(tokens), None, object)
        if failed.any():
            errors[failed] = self._overflow()
        for place, problem in output.grammar_errors.items():
            message = f"the grammar cannot be followed: {problem}"
            errors[place], failed[place] = RequestError(message, "invalid_grammar"), True

        slots, tokens, lengths = draws.slots[wanted], tokens[wanted], draws.lengths[wanted]
        may_end = failed[wanted] | (lengths == self.scheduler.running.limits[slots])
        if len(slots):
            may_end |= self._stops.may_end(slots, np.maximum(tokens, 0), lengths)
        return _Drawn(slots, tokens, may_end, errors[wanted])

    def _store_logprobs(
        self, logprobs: DrawLogprobs, slots: np.ndarray, wanted: np.ndarray
    ) -> None:
        for top in np.unique(logprobs.tops).tolist():
            chosen = wanted[logprobs.places] & (logprobs.tops == top)
            table = np.ascontiguousarray(logprobs.table[chosen, : 1 + top]).reshape(-1, 2 + 2 * top)
            rows = table.view(f"V{8 + 8 * top}").ravel().tolist()  # as bytes
            buffers = self._logprobs[slots[logprobs.places[chosen]]]
            deque(map(bytearray.extend, buffers, rows), maxlen=0)  # a loop in C

    def _receive(self, drawn: _Drawn) -> _Ended:
        """Give each slot its one token."""
        self.scheduler.running.receive(drawn.slots, drawn.tokens)
        self.stats.output_tokens += len(drawn.slots)
        doubtful = drawn.select(drawn.may_end)
        sequences = self.scheduler.running.sync_all(doubtful.slots)
        return {
            slot: outcome
            for slot, sequence, error in zip(
                doubtful.slots.tolist(), sequences, doubtful.errors.tolist(), strict=True
            )
            if (outcome := error or self._outcome(slot, sequence))
        }

    def _receive_runs(self, drawn: _Drawn) -> _Ended:
        """Give each slot its accepted draft tokens and the draw after them, up to any end."""
        running = self.scheduler.running
        starts = np.flatnonzero(np.diff(drawn.slots, prepend=-1))
        slots, counts = drawn.slots[starts], np.diff(starts, append=len(drawn.slots))
        before = int(running.received[slots].sum())

        goes_on = ~np.isin(slots, drawn.slots[drawn.may_end])
        tokens = drawn.tokens[np.repeat(goes_on, counts)]
        running.receive_runs(slots[goes_on], counts[goes_on], tokens)
        ended: _Ended = {}
        for start, count in np.stack([starts, counts], 1)[~goes_on].tolist():
            if outcome := self._receive_up_to_end(drawn.select(slice(start, start + count))):
                ended[int(drawn.slots[start])] = outcome

        taken = int(running.received[slots].sum()) - before
        self.stats.output_tokens += taken
        self.stats.draft_tokens += int(running.num_drafts[slots].sum())
        self.stats.accepted_draft_tokens += taken - len(slots)
        self.scheduler.roll_back(slots)
        return ended

    def _receive_up_to_end(self, run: _Drawn) -> FinishReason | RequestError | None:
        """Give one slot these tokens, with a look after each that may be an end."""
        running, slot, taken = self.scheduler.running, run.slots.item(0), 0
        for end in np.union1d(np.flatnonzero(run.may_end) + 1, len(run.slots)).tolist():
            running.receive_runs(run.slots[:1], np.array([end - taken]), run.tokens[taken:end])
            if outcome := run.errors[end - 1] or self._outcome(slot, running.sync(slot)):
                return outcome
            taken = end
        return None

    def _outcome(self, slot: int, sequence: Sequence) -> FinishReason | RequestError | None:
        """How the sequence's latest token has ended it, if it has."""
        reason = self._stops.finish_reason(slot, sequence.request, sequence.tokens)
        if reason is None and len(sequence.tokens) == sequence.limit:
            return self._too_large("the output has outgrown the cache")
        return reason

    def _finish(self, ended: _Ended) -> list[CoreOutput]:
        sequences = cast(list[_CoreSequence], self.scheduler.finish([*ended]))
        return [*map(self._output, sequences, ended.values())]

    def _output(self, sequence: _CoreSequence, outcome: FinishReason | RequestError) -> CoreOutput:
        request, tokens = sequence.request, sequence.output
        row_bytes = 8 * (1 + (request.sampling.logprobs or 0))
        return CoreOutput(
            sequence.number,
            sequence.place,
            self._overflow() if sequence.has_nan_logprobs else outcome,
            tokens,
            bytes(sequence.logprobs[: row_bytes * len(tokens)]),  # Drafts can run past the end.
            sequence.prompt_logprobs,
            sequence.candidate_logprobs,
            sequence.pooled,
        )

    def _too_large(self, cause: str) -> RequestError:
        return RequestError(
            f"{cause}, and the whole KV cache holds {self.config.longest:,} tokens: "
            "raise --kv-cache-tokens or --gpu-memory-utilization",
            "out_of_memory",
        )

    def _overflow(self) -> RequestError:
        narrow = self.runner.dtype != torch.float32
        remedy = "use --dtype float32" if narrow else "check the checkpoint for such weights"
        return RequestError(f"the logits hold NaN or infinity: {remedy}", "overflow")


def _store_prompt_logprobs(in_flight: _StepInFlight, logprobs: PromptLogprobs) -> None:
    """A position is scored only once, so this is kept even for a sequence that was pre-empted."""
    row = candidate = 0
    is_nan = np.isnan(logprobs.table[:, 0, 1].view(np.float32))
    has_any_nan = is_nan.any()
    for sequence, span in zip(in_flight.scored, in_flight.step.scored_spans, strict=True):
        rows = slice(row, row + len(span.targets))
        candidates = slice(candidate, candidate + sum(map(len, span.candidates)))
        sequence.prompt_logprobs += logprobs.table[rows, : 1 + span.top].tobytes()
        sequence.candidate_logprobs += logprobs.candidates[candidates].tobytes()
        if has_any_nan and is_nan[rows].any():
            sequence.has_nan_logprobs = True
        row, candidate = rows.stop, candidates.stop


def _follows_accepted_drafts(proposed: np.ndarray, drawn: np.ndarray) -> np.ndarray:
    """Which draws come before their sequence's first miss, or are that miss."""
    misses = np.append(0, np.cumsum(proposed != drawn)[:-1])  # before each, in all sequences
    is_first = np.append(True, proposed[:-1] == NO_DRAFT)
    same: np.ndarray = misses == np.maximum.accumulate(misses * is_first)
    return same
