"""Send requests to workers as they have room, and put their results back in order."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from batchgen import __version__
from batchgen.cluster.dispatcher import Dispatcher
from batchgen.cluster.protocol import REPORT_SECONDS, Description, Lost, Transport
from batchgen.cluster.window import Window
from batchgen.cluster.worker_pool import WorkerPool
from batchgen.data.errors import BatchgenError
from batchgen.data.request import Request, Result, ResultStore, Tally
from batchgen.data.sampling_params import SamplingParams

_TURN = 1024  # requests to read, and to write, between two looks at the workers
_LEAST_AHEAD = 4096  # requests to sort at a time
_DRY_SECONDS = 0.02  # to wait for workers, when a pipe may have more at any moment


class Cluster:
    """An `Executor` made of workers. It loads no model and touches no device itself."""

    def __init__(
        self,
        transport: Transport,
        size: int,
        on_ready: Callable[[int, int], None],
        flags: SamplingParams | None = None,
    ) -> None:
        self._flags = flags or SamplingParams()
        self._transport, self._on_ready = transport, on_ready
        self._pool, self._counts = WorkerPool(transport, size), Counter[str]()
        self._slots = 1  # samples that an engine runs at once

    def describe(self, file_digests: dict[str, str] | None) -> Description:
        found: list[Description] = self._pool.prepare(
            "describe", file_digests or {}, on_progress=self._on_ready
        )
        if (theirs := found[0].environment["batchgen"]) != __version__:
            raise BatchgenError(
                f"the workers have batchgen {theirs}, and this is {__version__}: install one "
                "version on every machine"
            )
        digests = {name: digest for each in found for name, digest in each.file_digests.items()}
        return dataclasses.replace(found[0], file_digests=digests)

    def can_run(self, request: Request) -> bool:
        return self._pool.ask("can_run", request) is not False  # If it kills, it is isolated.

    def start(self) -> dict[str, int]:
        found = self._pool.prepare("start", on_progress=self._on_ready)
        limits = {flag: min(each[flag] for each in found) for flag in found[0]}
        self._slots = limits["--max-num-seqs"]
        return limits | {"--data-parallel-size": len(found)}

    def counts(self) -> Counter[str]:
        return self._counts

    def run(
        self,
        requests: Iterable[Request | None],
        tally: Tally,
        on_progress: Callable[[Tally], object],
        result_store: ResultStore | None,
    ) -> Iterator[tuple[Request, Result]]:
        pool, source = self._pool, iter(requests)
        pool.is_working = True
        window = Window(tally, result_store, len(pool), self._flags)
        dispatcher = Dispatcher(self._transport, pool, window, self._slots)
        ahead, exhausted = max(_LEAST_AHEAD, 2 * self._slots * len(pool)), False
        while window or not exhausted:
            patience = REPORT_SECONDS
            # While no worker is waiting on it, the driver reads enough to find the groups.
            for _ in range(_TURN if dispatcher.is_busy else _LEAST_AHEAD):
                if exhausted or not window.has_room or dispatcher.backlog.arrivals >= ahead:
                    break
                try:
                    request = next(source)
                except StopIteration:
                    exhausted = True
                    break
                if request is None:
                    patience = _DRY_SECONDS
                    break
                if (number := window.add(request)) is not None:
                    dispatcher.backlog.add(number, request)
            else:
                patience = 0

            dispatcher.dispatch()
            for rank, answer in pool.answers(0 if window.has_next or not window else patience):
                if isinstance(answer, Lost):
                    dispatcher.recover(rank, answer.cause)
                else:
                    dispatcher.collect(rank, answer)
                    self._counts += answer.counts
            dispatcher.warn_of_stalls()
            dispatcher.dispatch()

            tally.prompt_tokens = self._counts["prompt_tokens"]
            tally.output_tokens = self._counts["output_tokens"]
            on_progress(tally)
            yield from window.take(_TURN)
