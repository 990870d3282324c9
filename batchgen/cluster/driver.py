"""The engine's interface over several workers, each of which holds one engine."""

import dataclasses
from collections.abc import Callable, Mapping, Set

from batchgen import __version__
from batchgen.cluster.dispatcher import Dispatcher
from batchgen.cluster.ledger import Ledger
from batchgen.cluster.protocol import Description, Lost, Transport
from batchgen.cluster.worker_pool import WorkerPool
from batchgen.engine.interface import Engine, Stats
from batchgen.protocol.errors import BatchgenError
from batchgen.protocol.request import Request, Result

_MIN_LOOKAHEAD = 4096  # requests to sort at a time, so that shared prefixes stay on one worker
_BLOCK = 1024  # requests to take between two looks at busy workers
_POLL_SECONDS = 0.05  # to wait for a report


class Cluster:
    """An `Executor` and its `Engine`. It loads no model and touches no device itself."""

    def __init__(
        self, transport: Transport, size: int, on_ready: Callable[[int, int], None]
    ) -> None:
        self._on_ready, self._pool, self._ledger = on_ready, WorkerPool(transport, size), Ledger()
        self._dispatcher = Dispatcher(transport, self._pool, self._ledger)
        self._has_arrivals = False  # since the last poll
        self.stats = Stats()

    @property
    def engine(self) -> Engine:
        return self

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
        """A request that crashes its worker counts as one that can: it is then retried alone."""
        return self._pool.ask("can_run", request) is not False

    def start(self, is_resumed: bool = False) -> dict[str, int]:
        found = self._pool.prepare("start", on_progress=self._on_ready)
        limits = {flag: min(each[flag] for each in found) for flag in found[0]}
        self._dispatcher.begin(slots=limits["--max-num-seqs"])
        self._ledger.has_succeeded = is_resumed
        return limits | {"--data-parallel-size": len(found)}

    def room(self) -> int:
        dispatcher = self._dispatcher
        lookahead = max(_MIN_LOOKAHEAD, 2 * dispatcher.slots * len(self._pool))
        wanted = _BLOCK if dispatcher.is_busy else _MIN_LOOKAHEAD
        return max(0, min(wanted, lookahead - dispatcher.backlog.arrivals))

    def submit(self, requests: Mapping[int, Request]) -> None:
        self._pool.is_working = self._has_arrivals = True
        self._ledger.unfinished.update(requests)
        for number, request in requests.items():
            self._dispatcher.backlog.add(number, request)

    def poll(self) -> dict[int, Result]:
        dispatcher = self._dispatcher
        may_wait = self._ledger.unfinished and not self._has_arrivals  # More may be ready to come.
        self._has_arrivals = False
        dispatcher.dispatch()
        for rank, answer in self._pool.answers(_POLL_SECONDS if may_wait else 0):
            if isinstance(answer, Lost):
                dispatcher.recover(rank, answer.cause)
            else:
                dispatcher.collect(rank, answer)
                for name, count in answer.counts.items():
                    setattr(self.stats, name, getattr(self.stats, name) + count)
        dispatcher.warn_of_stalls()
        dispatcher.dispatch()

        results = self._ledger.take_finished()
        self.stats.count(results.values())
        return results

    def abort(self, numbers: Set[int]) -> None:
        self._dispatcher.abort(numbers)
        for number in numbers:
            self._ledger.unfinished.pop(number, None)
