"""Requests in, results out, in order and in bounded memory.

Each caller has a *run*: a window of requests, whose results leave from the front while more are
read in at the back. Python's callers can have several runs at once, and can be interrupted at any
line, so the engine's books are put right before they are next used, and never on the way out.
"""

import functools
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field

from batchgen.data.errors import RequestError
from batchgen.data.options import Options
from batchgen.data.prompt import Chat
from batchgen.data.request import (
    LOGPROB_BYTES,
    WINDOW_BYTES,
    Request,
    Result,
    ResultStore,
    Tally,
    request_bytes,
)
from batchgen.data.sampling_params import SamplingParams
from batchgen.engine.choices import add_branches
from batchgen.engine.core import EngineCore
from batchgen.engine.input_processor import InputProcessor, SequenceGroup
from batchgen.engine.output_processor import failure_of, result_of
from batchgen.engine.request_size import (
    MOST_LOGPROBS,
    count_logprobs,
    too_many_logprobs,
)
from batchgen.engine.setup import decide
from batchgen.engine.startup import read_adapters, start_engine
from batchgen.platforms.host_memory import rare_collections
from batchgen.runner.sequence import Sequence

_BACKLOG = 16  # full batches to read ahead, for the planner to order
_TOKENISED_TOGETHER = 32  # requests
# How long to read at a time when the engine is short of work. A GPU should not wait long for it.
_READING_SECONDS, _GPU_READING_SECONDS = 0.5, 0.05


@dataclass(eq=False)
class _Run:
    tally: Tally
    memory: ResultStore | None
    window: "deque[_Entry]" = field(default_factory=deque)
    unsubmitted: "deque[_Entry]" = field(default_factory=deque)  # the newest in the window
    held_bytes: int = 0
    exhausted: bool = False
    read_until: float = 0
    is_paused: bool = False  # Its caller has taken a result, and not yet asked for the next.
    is_closed: bool = False
    parked: list[Sequence] = field(default_factory=list)  # out of the scheduler, until it goes on


@dataclass(slots=True)
class _Entry:
    run: _Run
    request: Request
    work: list[tuple[SequenceGroup, list[Sequence]]] = field(default_factory=list)
    unfinished: int = 0
    result: Result | None = None
    held_bytes: int = 0
    logprobs: int = 0
    logprobs_made: int = 0  # by the sequences that have ended

    def __post_init__(self) -> None:
        self.hold(request_bytes(self.request))

    def unfinished_sequences(self) -> list[Sequence]:
        return [s for _, sequences in self.work for s in sequences if s.outcome is None]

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
        self.reserve(count_logprobs(result) - self.logprobs)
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
        self._runs: list[_Run] = []
        self._is_changing = False  # It stays set if a change of the books is cut short.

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

        A run that is paused when another begins is set aside, until it needs a step itself.
        A `None` among the requests means that the next one has not arrived yet.
        """
        self.setup.check_precision()
        run, source = _Run(tally, memory), iter(requests)
        run.read_until = time.monotonic() + self._reading_seconds
        try:
            self._tidy()
            self._park_paused_runs()
            self._runs.append(run)
            with rare_collections():
                while run.window or not run.exhausted:
                    self._tidy()
                    if run.window and (result := run.window[0].result):
                        run.held_bytes -= run.window[0].held_bytes
                        run.is_paused = True
                        yield run.window.popleft().request, result
                        run.is_paused = False
                    elif self._can_submit(run):
                        self._submit(run.unsubmitted.popleft())
                    elif self._can_read(run):
                        self._read(run, source)
                    else:
                        seconds = self._step(run) if run.window else self._reading_seconds
                        on_progress(tally)
                        run.read_until = time.monotonic() + seconds
            on_progress(tally)
        finally:
            # The garbage collector may close a run in the middle of another's step.
            run.is_closed = True

    def _tidy(self) -> None:
        """Drop the work of runs that were closed, and recover from an interruption."""
        if self._is_changing:
            self._start_again()
        for run in self._runs:
            if run.is_closed:
                self._is_changing = True
                self._drop(run.window)
                self._runs = [other for other in self._runs if other is not run]
                self._is_changing = False

    def _start_again(self) -> None:
        """The books may count on work that never ran. Open runs submit their requests anew."""
        if "core" in vars(self):
            self.core.reset()
        self._entries.clear()
        self._runs = [run for run in self._runs if not run.is_closed]
        for run in self._runs:
            fresh = [entry if entry.result else _Entry(run, entry.request) for entry in run.window]
            run.window, run.unsubmitted = deque(fresh), deque(e for e in fresh if not e.result)
            run.held_bytes = sum(entry.held_bytes for entry in fresh)
            run.parked = []
        self._is_changing = False

    def _drop(self, entries: Iterable[_Entry]) -> None:
        if sequences := [s for entry in entries for s in entry.unfinished_sequences()]:
            self.core.scheduler.withdraw(sequences)
            for sequence in sequences:
                del self._entries[sequence]

    def _park_paused_runs(self) -> None:
        """A stream has many batches waiting, which a new caller should not have to sit out."""
        self._is_changing = True
        for run in self._runs:
            if run.is_paused:
                run.parked = [s for entry in run.window for s in entry.unfinished_sequences()]
                self.core.scheduler.withdraw(run.parked)
        self._is_changing = False

    def _has_room(self, run: _Run) -> bool:
        if not run.window:
            return True
        return not run.parked and self.core.backlog < _BACKLOG and run.held_bytes < WINDOW_BYTES

    def _can_submit(self, run: _Run) -> bool:
        waiting = run.unsubmitted
        return bool(waiting) and (waiting[0] is run.window[0] or self._has_room(run))

    def _can_read(self, run: _Run) -> bool:
        return not run.exhausted and time.monotonic() < run.read_until and self._has_room(run)

    def _read(self, run: _Run, source: Iterator[Request | None]) -> None:
        """Take a few requests into the window. Text is tokenised faster in bulk."""
        for request in source:
            if request is None:
                run.read_until = 0
                break
            entry = _Entry(run, request)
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
        self._is_changing = True
        try:
            groups = self.input_processor.process(entry.request)
            for group in groups:
                self.core.require_room(group.prompt, group.sampling)
            entry.work = [(group, self._add(group)) for group in groups]
        except RequestError as error:
            entry.finish(failure_of(entry.request, error))
        for group, sequences in entry.work:
            entry.unfinished += len(sequences)
            entry.hold(4 * len(group.prompt) * (1 + len(sequences)))
            entry.hold(4 * sum(map(len, group.drafts)))
            entry.reserve(group.expected_logprobs)
            self._entries.update(dict.fromkeys(sequences, entry))
        self._is_changing = False

    def _add(self, group: SequenceGroup) -> list[Sequence]:
        if group.choices:
            return add_branches(self.core, group.prompt, group.sampling, group.choices)
        return self.core.add(group.prompt, group.sampling, group.seeds, drafts=group.drafts)

    def _step(self, run: _Run) -> float:
        """Returns how long to read and tokenise now. A GPU is busy with the next step meanwhile."""
        core, began = self.core, time.monotonic()
        self._is_changing = True
        for sequence in run.parked:
            core.scheduler.add(sequence)
        run.parked = []
        before = core.prompt_tokens, core.output_tokens
        for sequence in core.step():
            self._on_end(sequence, self._entries.pop(sequence))
        self._is_changing = False
        run.tally.prompt_tokens += core.prompt_tokens - before[0]
        run.tally.output_tokens += core.output_tokens - before[1]
        return self._reading_seconds if core.backlog < 1 else (time.monotonic() - began) / 4

    def _on_end(self, sequence: Sequence, entry: _Entry) -> None:
        if entry.result:  # It failed earlier in this step.
            return
        entry.unfinished -= 1
        entry.logprobs_made += (len(sequence.output_logprobs) + len(sequence.prompt_logprobs)) // 8
        if entry.logprobs_made > MOST_LOGPROBS:
            self._drop([entry])
            entry.finish(failure_of(entry.request, too_many_logprobs()))
        elif not entry.unfinished:
            entry.finish(result_of(entry.request, entry.work))
