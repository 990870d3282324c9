"""An engine that is fed from afar. It steps in its own thread, so it never waits for the driver."""

import logging
import os
import pickle
import queue
import socket
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from batchgen.cluster.protocol import (
    REPORT_SECONDS,
    Answer,
    Description,
    Finished,
    Lost,
    WorkerEngine,
    WorkerReport,
)
from batchgen.data.errors import BatchgenError, brief
from batchgen.data.request import Request, Result, Tally
from batchgen.data.sampling_params import SamplingParams

log = logging.getLogger("batchgen")

_WARM_UP = Request("trial", (0,), SamplingParams(max_tokens=2, min_tokens=0, n=1, temperature=0))


class Worker:
    def __init__(self, make_engine: Callable[[], WorkerEngine]) -> None:
        self._make_engine, self._log = make_engine, _LogBuffer()
        self._loop: _Loop | None = None
        log.addHandler(self._log)
        log.setLevel(logging.DEBUG)

    def call(self, method: str, *arguments: Any) -> Answer:
        """The driver's only way in, so that every answer carries the log and any failure."""
        try:
            value = getattr(self, method)(*arguments)
        except BatchgenError as error:
            value = error
        except Exception as error:  # After a fault on a GPU, nothing in the process is sound.
            log.debug("%s", traceback.format_exc())
            value = Lost(f"{type(error).__name__}: {brief(error)}")
        return Answer(value, self._log.take())

    def locate(self) -> str:
        return f"process {os.getpid()} on {socket.gethostname()}"

    def describe(self, file_digests: dict[str, str]) -> Description:
        self._engine = self._make_engine()
        return self._engine.describe(file_digests)

    def can_run(self, request: Request) -> bool:
        return self._engine.can_run(request)

    def start(self) -> dict[str, int]:
        limits = self._engine.start()
        # A worker that can run nothing must fail now, or the job's requests would take the blame.
        list(self._engine.run([_WARM_UP], Tally(), lambda tally: None, None))
        return limits

    def exchange(self, batch: list[tuple[int, Request]]) -> WorkerReport:
        self._loop = self._loop or _Loop(self._engine)
        return self._loop.exchange(batch)


class _Loop:
    """One endless run of an engine. It poses as the result store, to get results in any order."""

    def __init__(self, engine: WorkerEngine) -> None:
        self._engine = engine
        self._inbox = queue.SimpleQueue[tuple[int, Request]]()
        # The engine's thread alone uses these.
        self._numbers: dict[int, int] = {}  # of each unfinished request, by its `id()`
        self._fresh: list[Finished] = []
        # `_changed` guards these.
        self._changed = threading.Condition()
        self._finished: list[Finished] = []
        self._held = self._running = self._waiting = 0
        self._counts, self._reported = Counter[str](), Counter[str]()
        self._failure: BaseException | None = None
        threading.Thread(target=self._run, daemon=True).start()

    def exchange(self, batch: list[tuple[int, Request]]) -> WorkerReport:
        with self._changed:
            self._held += len(batch)
            for item in batch:
                self._inbox.put(item)
            self._changed.wait_for(lambda: self._failure or not self._held, REPORT_SECONDS)
            if self._failure and not self._finished:
                raise self._failure
            report = WorkerReport(
                finished=self._finished,
                counts=self._counts - self._reported,
                running=self._running,
                is_full=self._waiting > 0 or not self._inbox.empty(),
            )
            self._finished, self._reported = [], self._counts
            return report

    def recall(self, request: Request) -> None:
        return None

    def record(self, request: Request, result: Result) -> None:
        number = self._numbers.pop(id(request))
        self._fresh.append(Finished(number, result, len(pickle.dumps(result))))

    def _run(self) -> None:
        try:
            for _ in self._engine.run(self._requests(), Tally(), self._publish, self):
                pass
        except BaseException as error:  # `exchange` raises it again.
            with self._changed:
                self._failure = error
                self._changed.notify()

    def _requests(self) -> Iterator[Request | None]:
        while True:
            try:
                number, request = self._inbox.get(block=not (self._numbers or self._fresh))
            except queue.Empty:
                yield None
            else:
                self._numbers[id(request)] = number
                yield request

    def _publish(self, tally: Tally) -> None:
        running, waiting = self._engine.samples()
        tokens = Counter(prompt_tokens=tally.prompt_tokens, output_tokens=tally.output_tokens)
        with self._changed:
            self._finished += self._fresh
            self._held -= len(self._fresh)
            self._running = len(self._numbers) * running // max(running + waiting, 1)
            self._waiting, self._counts = waiting, tokens + self._engine.counts()
            if not self._held:
                self._changed.notify()
        self._fresh = []


class _LogBuffer(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._records = queue.SimpleQueue[tuple[int, str]]()

    def emit(self, record: logging.LogRecord) -> None:
        self._records.put((record.levelno, record.getMessage()))

    def take(self) -> tuple[tuple[int, str], ...]:
        return tuple(self._records.get() for _ in range(self._records.qsize()))
