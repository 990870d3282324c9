"""A worker process. Its engine steps in its own thread, so it never waits for the driver."""

import logging
import os
import queue
import socket
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Set
from typing import Any

from batchgen.cluster.protocol import (
    REPORT_SECONDS,
    Answer,
    Description,
    Lost,
    WorkerExecutor,
    WorkerReport,
)
from batchgen.platforms.garbage import rare_collections
from batchgen.protocol.errors import BatchgenError, brief
from batchgen.protocol.request import Request, Result
from batchgen.protocol.sampling_params import SamplingParams

log = logging.getLogger("batchgen")

_WARM_UP = Request("trial", (0,), SamplingParams(max_tokens=2, min_tokens=0, n=1, temperature=0))


class Worker:
    def __init__(self, make_executor: Callable[[], WorkerExecutor]) -> None:
        self._make_executor, self._log = make_executor, _LogBuffer()
        self._loop: _EngineThread | None = None
        log.addHandler(self._log)
        log.setLevel(logging.DEBUG)

    def call(self, method: str, *arguments: Any) -> Answer:
        """The driver's only entry point, so that every answer carries the log and any failure."""
        try:
            value = getattr(self, method)(*arguments)
        except BatchgenError as error:
            value = error
        except Exception as error:  # After a GPU fault, the whole process is unusable.
            log.debug("%s", traceback.format_exc())
            value = Lost(f"{type(error).__name__}: {brief(error)}")
        return Answer(value, self._log.take())

    def locate(self) -> str:
        return f"process {os.getpid()} on {socket.gethostname()}"

    def describe(self, file_digests: dict[str, str]) -> Description:
        self._executor = self._make_executor()
        return self._executor.describe(file_digests)

    def can_run(self, request: Request) -> bool:
        return self._executor.can_run(request)

    def start(self) -> dict[str, int]:
        limits = self._executor.start()
        # A broken worker must fail here. Later, the job's requests would be blamed for its crash.
        can_generate = self._executor.can_run(_WARM_UP)
        self._executor.engine.submit({-1: _WARM_UP if can_generate else Request("trial", (0,))})
        while not self._executor.engine.poll():
            pass
        return limits

    def exchange(self, batch: dict[int, Request], aborted: Set[int] = frozenset()) -> WorkerReport:
        self._loop = self._loop or _EngineThread(self._executor)
        return self._loop.exchange(batch, aborted)


class _EngineThread:
    """The thread that polls a worker's engine. `_changed` guards all that the two threads share."""

    def __init__(self, executor: WorkerExecutor) -> None:
        self._executor, self._engine = executor, executor.engine
        self._changed = threading.Condition()
        self._to_submit: dict[int, Request] = {}
        self._to_abort: set[int] = set()
        self._unfinished: set[int] = set()
        self._finished: dict[int, Result] = {}
        self._running = self._waiting = 0  # sequences
        self._counts = self._reported = self._engine_counts()
        self._failure: BaseException | None = None
        threading.Thread(target=self._run, daemon=True).start()

    def exchange(self, batch: dict[int, Request], aborted: Set[int]) -> WorkerReport:
        with self._changed:
            self._to_submit |= batch
            self._to_abort |= aborted
            self._unfinished = self._unfinished.union(batch) - aborted
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._failure or not self._unfinished, REPORT_SECONDS)
            if self._failure and not self._finished:
                raise self._failure
            running_share = self._running / max(self._running + self._waiting, 1)
            report = WorkerReport(
                finished=self._finished,
                counts=self._counts - self._reported,
                running=int(running_share * (len(self._unfinished) - len(self._to_submit))),
                is_full=bool(self._waiting or self._to_submit),
            )
            self._finished, self._reported = {}, self._counts
            return report

    def _run(self) -> None:
        try:
            with rare_collections():
                while True:
                    self._apply_orders()
                    self._publish(self._engine.poll())
        except BaseException as error:  # `exchange` raises it again.
            with self._changed:
                self._failure = error
                self._changed.notify_all()

    def _apply_orders(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._unfinished or self._to_abort)
            batch, self._to_submit = self._to_submit, {}
            aborted, self._to_abort = self._to_abort, set()
        if batch:
            self._engine.submit(batch)
        self._engine.abort(aborted)

    def _publish(self, results: dict[int, Result]) -> None:
        with self._changed:
            self._finished |= results
            self._unfinished.difference_update(results)
            self._running, self._waiting = self._executor.sequences()
            self._counts = self._engine_counts()
            if not self._unfinished:
                self._changed.notify_all()

    def _engine_counts(self) -> Counter[str]:
        """Leaves out requests, which the driver counts, since it fails some of them itself."""
        return Counter(vars(self._engine.stats) | {"done": 0, "failed": 0})


class _LogBuffer(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._records = queue.SimpleQueue[tuple[int, str]]()

    def emit(self, record: logging.LogRecord) -> None:
        self._records.put((record.levelno, record.getMessage()))

    def take(self) -> tuple[tuple[int, str], ...]:
        return tuple(self._records.get() for _ in range(self._records.qsize()))
