"""Requests in, results out, in order and in bounded memory."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field

from batchgen.config import Options
from batchgen.engine.sample import Sample
from batchgen.engine.setup import decide
from batchgen.engine.start import start_engine
from batchgen.errors import BatchgenError, RequestError
from batchgen.params import SamplingParams
from batchgen.request import Request, Result, Tally
from batchgen.translator import Task, Translator, failure_of, result_of

WINDOW = 32768  # Reading pauses while this many results wait behind an unfinished one.


@dataclass
class _Entry:
    request: Request
    tally: Tally
    task: Task | None = None
    samples: list[Sample] = field(default_factory=list)
    unfinished: int = 0
    result: Result | None = None


class Pipeline:
    def __init__(
        self,
        options: Options,
        flags: SamplingParams | None = None,
        on_layer: Callable[[int, int], None] = lambda done, total: None,
        needs_chat: bool = False,
    ) -> None:
        self.setup = decide(options)
        self.translator = Translator(self.setup, flags or SamplingParams())
        if needs_chat and not (self.translator.tokenizer and self.translator.tokenizer.can_chat):
            raise BatchgenError(f"{options.model} has no chat template: give --chat-template")
        self.engine = start_engine(self.setup, self.translator.vocabulary, on_layer)
        self._entries: dict[Sample, _Entry] = {}  # of every unfinished sample, in any run
        self._abandoned: list[Sample] = []

    def run(
        self,
        requests: Iterable[Request],
        tally: Tally,
        on_progress: Callable[[Tally], object] = lambda tally: None,
    ) -> Generator[Result, None, None]:
        """Keeps `tally` up to date. Runs may be interleaved: each step advances them all."""
        self.setup.check_precision()
        source, engine = iter(requests), self.engine
        window: deque[_Entry] = deque()
        exhausted = False
        try:
            while window or not exhausted:
                if window and (result := window[0].result):
                    window.popleft()
                    yield result
                elif not exhausted and (not window or (engine.hungry and len(window) < WINDOW)):
                    request = next(source, None)
                    exhausted = request is None
                    if request is not None:
                        window.append(self._submit(request, tally))
                else:
                    self._step(tally)
                    on_progress(tally)
            on_progress(tally)
        finally:
            # The garbage collector may close a run in the middle of another's step.
            self._abandoned += (sample for entry in window for sample in entry.samples)

    def _submit(self, request: Request, tally: Tally) -> _Entry:
        entry = _Entry(request, tally)
        try:
            entry.task = task = self.translator.task(request)
            entry.samples = self.engine.add(task.prompt, task.policy, task.seeds)
        except RequestError as error:
            self._finish(entry, failure_of(request, error))
        entry.unfinished = len(entry.samples)
        self._entries.update(dict.fromkeys(entry.samples, entry))
        return entry

    def _step(self, tally: Tally) -> None:
        engine = self.engine
        while self._abandoned:
            sample = self._abandoned.pop()
            engine.cancel(sample)
            self._entries.pop(sample, None)
        before = engine.prompt_tokens, engine.output_tokens
        try:
            self._hand_over(engine.step())
        except BaseException:
            engine.reset()  # Its books may count on work that never ran.
            self._hand_over(list(self._entries))
            raise
        tally.prompt_tokens += engine.prompt_tokens - before[0]
        tally.output_tokens += engine.output_tokens - before[1]

    def _hand_over(self, finished: list[Sample]) -> None:
        for sample in finished:
            entry = self._entries.pop(sample)
            entry.unfinished -= 1
            if entry.task and not entry.unfinished:
                self._finish(entry, result_of(entry.request, entry.task, entry.samples))

    def _finish(self, entry: _Entry, result: Result) -> None:
        entry.result, entry.task, entry.samples = result, None, []
        entry.tally.done += 1
        entry.tally.failed += result.error is not None
        entry.tally.cut += sum(output.finish_reason == "length" for output in result.outputs)
