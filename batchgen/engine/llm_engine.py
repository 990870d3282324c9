"""Requests in, results out, in order and in bounded memory."""

import functools
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from batchgen.data.errors import RequestError
from batchgen.data.options import Options
from batchgen.data.prompt import Chat
from batchgen.data.request import (
    EXPECTED_OUTPUT_TOKENS,
    LOGPROB_BYTES,
    WINDOW_BYTES,
    Request,
    Result,
    ResultStore,
    Tally,
    request_bytes,
)
from batchgen.data.sampling_params import SamplingParams
from batchgen.engine.core import EngineCore
from batchgen.engine.input_processor import InputProcessor, SequenceGroup
from batchgen.engine.output_processor import failure_of, result_of
from batchgen.engine.setup import decide
from batchgen.engine.startup import read_adapters, start_engine
from batchgen.platforms.host_memory import rare_collections
from batchgen.runner.sequence import Sequence

_BACKLOG = 16  # full batches to read ahead, for the planner to order
_TOKENISED_TOGETHER = 32  # requests
# How long to read at a time when the engine is short of work. A GPU should not wait long for it.
_READING_SECONDS, _GPU_READING_SECONDS = 0.5, 0.05


@dataclass
class _Run:
    tally: Tally
    memory: ResultStore | None
    window: "deque[_Entry]" = field(default_factory=deque)
    unsubmitted: "deque[_Entry]" = field(default_factory=deque)  # the newest in the window
    held_bytes: int = 0
    exhausted: bool = False
    read_until: float = 0


@dataclass(slots=True)
class _Entry:
    run: _Run
    request: Request
    work: list[tuple[SequenceGroup, list[Sequence]]] = field(default_factory=list)
    unfinished: int = 0
    result: Result | None = None
    held_bytes: int = 0
    logprobs: int = 0

    def hold(self, size: int) -> None:
        self.held_bytes += size
        self.run.held_bytes += size

    def reserve(self, logprobs: int) -> None:
        """Logprobs can outweigh all else, so they count before they are made."""
        self.logprobs += logprobs
        self.hold(LOGPROB_BYTES * logprobs)

    def finish(self, result: Result, recalled: bool = False) -> None:
        self.result, self.work = result, []
        self.hold(8 * result.usage.completion_tokens if result.usage else 0)
        self.reserve(_count_logprobs(result) - self.logprobs)
        if not recalled:
            self.run.tally.done += 1
            self.run.tally.failed += result.error is not None
            if self.run.memory:
                self.run.memory.record(self.request, result)


class LLMEngine:
    def __init__(
        self,
        options: Options,
        flags: SamplingParams,
        on_layer: Callable[[int, int], None] = lambda done, total: None,
    ) -> None:
        self.setup = decide(options)
        self._adapters = read_adapters(self.setup)
        self.input_processor = InputProcessor(self.setup, flags)
        self._on_layer = on_layer
        self._reading_seconds = (
            _GPU_READING_SECONDS if self.setup.platform.has_graphs else _READING_SECONDS
        )
        self._entries: dict[Sequence, _Entry] = {}  # of every unfinished sequence, in any run
        self._abandoned: list[Sequence] = []

    @functools.cached_property
    def core(self) -> EngineCore:
        """The weights are loaded when this is first used."""
        return start_engine(
            self.setup, self._adapters, self.input_processor.vocabulary, self._on_layer
        )

    def run(
        self,
        requests: Iterable[Request | None],
        tally: Tally,
        on_progress: Callable[[Tally], object] = lambda tally: None,
        memory: ResultStore | None = None,
    ) -> Generator[tuple[Request, Result], None, None]:
        """Keeps `tally` up to date. Runs may be interleaved: each step advances them all.

        A `None` among the requests means that the next one has not arrived yet.
        """
        self.setup.check_precision()
        run, source = _Run(tally, memory), iter(requests)
        window, unsubmitted = run.window, run.unsubmitted
        run.read_until = time.monotonic() + self._reading_seconds
        try:
            with rare_collections():
                while window or not run.exhausted:
                    if window and (result := window[0].result):
                        run.held_bytes -= window[0].held_bytes
                        yield window.popleft().request, result
                    elif unsubmitted and (unsubmitted[0] is window[0] or self._has_room(run)):
                        self._submit(unsubmitted.popleft())
                    elif self._can_read(run):
                        self._read(run, source)
                    else:
                        seconds = self._step(tally) if window else self._reading_seconds
                        on_progress(tally)
                        run.read_until = time.monotonic() + seconds
            on_progress(tally)
        finally:
            # The garbage collector may close a run in the middle of another's step.
            self._abandoned += (
                s for entry in window for _, sequences in entry.work for s in sequences
            )
            window.clear()

    def _has_room(self, run: _Run) -> bool:
        return not run.window or (self.core.backlog < _BACKLOG and run.held_bytes < WINDOW_BYTES)

    def _can_read(self, run: _Run) -> bool:
        return not run.exhausted and time.monotonic() < run.read_until and self._has_room(run)

    def _read(self, run: _Run, source: Iterator[Request | None]) -> None:
        """Take a few requests into the window. Text is tokenised faster in bulk."""
        for request in source:
            if request is None:
                run.read_until = 0
                break
            entry = _Entry(run, request)
            entry.hold(request_bytes(request))
            run.window.append(entry)
            if run.memory and (known := run.memory.recall(request)):
                entry.finish(known, recalled=True)
                break
            run.unsubmitted.append(entry)
            is_full = len(run.unsubmitted) >= _TOKENISED_TOGETHER
            if is_full or not isinstance(request.prompt, str | Chat) or not self._can_read(run):
                break
        else:
            run.exhausted = True
        if len(run.unsubmitted) > 1:
            self.input_processor.prefetch([entry.request for entry in run.unsubmitted])

    def _submit(self, entry: _Entry) -> None:
        request = entry.request
        try:
            groups = self.input_processor.process(request)
            for group in groups:
                self.core.require_room(group.prompt, group.sampling)
        except RequestError as error:
            entry.finish(failure_of(request, error))
            return
        for group in groups:
            sequences = self.core.add(group.prompt, group.sampling, group.seeds)
            entry.work.append((group, sequences))
            entry.unfinished += len(sequences)
            entry.hold(4 * len(group.prompt) * (1 + len(sequences)))
            entry.reserve(_expected_logprobs(group))
            self._entries.update(dict.fromkeys(sequences, entry))

    def _step(self, tally: Tally) -> float:
        """Returns how long to read and tokenise now. A GPU is busy with the next step meanwhile."""
        engine, began = self.core, time.monotonic()
        while self._abandoned:
            sequence = self._abandoned.pop()
            engine.cancel(sequence)
            self._entries.pop(sequence, None)
        before = engine.prompt_tokens, engine.output_tokens
        try:
            for sequence in engine.step():
                entry = self._entries[sequence]
                entry.unfinished -= 1
                if not entry.unfinished:
                    entry.finish(result_of(entry.request, entry.work))
                del self._entries[sequence]
        except BaseException:
            engine.reset()  # Its books may count on work that never ran.
            interrupted = RequestError("the engine was interrupted", "cancelled")
            for entry in self._entries.values():
                entry.result = entry.result or failure_of(entry.request, interrupted)
            self._entries.clear()
            raise
        tally.prompt_tokens += engine.prompt_tokens - before[0]
        tally.output_tokens += engine.output_tokens - before[1]
        return self._reading_seconds if engine.backlog < 1 else (time.monotonic() - began) / 4


def _expected_logprobs(group: SequenceGroup) -> int:
    sampling = group.sampling
    scored = 0 if sampling.scored_from is None else len(group.prompt) - sampling.scored_from
    each = 0 if sampling.logprobs is None else min(sampling.max_tokens, EXPECTED_OUTPUT_TOKENS)
    made = len(group.seeds) * each
    return scored * (1 + sampling.prompt_logprobs) + made * (1 + (sampling.logprobs or 0))


def _count_logprobs(result: Result) -> int:
    lists: list[Any] = [result.prompt_logprobs, *(output.logprobs for output in result.outputs)]
    return sum(
        len(entries) * (1 + len(entries[-1].top or ()))
        for entries in lists
        if entries and entries[-1]
    )
