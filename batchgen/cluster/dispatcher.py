"""The engine's interface over workers: deals requests out, and retries those of a dead worker."""

import dataclasses
import logging
import math
from collections import Counter
from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from batchgen.cluster.backlog import Backlog
from batchgen.cluster.protocol import REPORT_SECONDS, Lost, Transport, WorkerReport
from batchgen.cluster.worker_pool import WorkerPool
from batchgen.engine.interface import Stats
from batchgen.protocol.errors import BatchgenError, RequestError
from batchgen.protocol.request import Request, Result, failure_of

log = logging.getLogger("batchgen")

_MIN_LOOKAHEAD = 4096  # requests to sort at a time, so that shared prefixes stay on one worker
_BLOCK = 1024  # requests to accept between two polls while the workers are busy
_POLL_SECONDS = 0.05  # to wait for a report
_STALL_SECONDS = 300
_MAX_POISON = 8  # If this many requests crash workers and none succeeds, the job is at fault.
_GROUPS = 8  # Each crash costs a model's loading, so suspects are split further than in half.
_CRASHES_ALONE = 2


@dataclass
class _WorkerLoad:
    """What the driver knows of one worker."""

    target: int  # how many requests it should hold
    held: set[int] = field(default_factory=set)
    aborted: set[int] = field(default_factory=set)  # requests that it has yet to be told to drop
    is_called: bool = False  # whether it owes a report
    quiet_seconds: float = 0  # for which it has held requests and made no progress
    is_isolating: bool = False  # whether it holds suspect requests, and so gets no others


class Dispatcher:
    """An `Engine`."""

    def __init__(self, transport: Transport, pool: WorkerPool) -> None:
        self._transport = transport
        self._pool = pool
        self._loads: dict[int, _WorkerLoad] = {}  # by rank
        self._unfinished: dict[int, Request] = {}
        self._finished: dict[int, Result] = {}  # since the last poll
        self._backlog = Backlog()
        self._has_arrivals = False  # since the last poll
        self._poison_requests = PoisonRequests()
        self._poison_count = 0
        self.stats = Stats()
        self.begin(slots=1, has_succeeded=False)

    def begin(self, slots: int, has_succeeded: bool) -> None:
        """Each worker runs `slots` sequences at once. `has_succeeded` is true of a resumed job."""
        self._slots = slots
        self._has_succeeded = has_succeeded
        self._last_stall_check = self._transport.now()

    def room(self) -> int:
        lookahead = max(_MIN_LOOKAHEAD, 2 * self._slots * len(self._pool))
        is_busy = any(load.held for load in self._loads.values())
        wanted = _BLOCK if is_busy else _MIN_LOOKAHEAD
        return max(0, min(wanted, lookahead - self._backlog.arrivals))

    def submit(self, requests: Mapping[int, Request]) -> None:
        self._pool.is_working = self._has_arrivals = True
        self._unfinished.update(requests)
        for number, request in requests.items():
            self._backlog.add(number, request)

    def poll(self) -> dict[int, Result]:
        may_wait = self._unfinished and not self._has_arrivals  # The caller may have more to give.
        self._has_arrivals = False
        self._dispatch()
        for rank, answer in self._pool.answers(_POLL_SECONDS if may_wait else 0):
            if isinstance(answer, Lost):
                self._recover(rank, answer.cause)
            else:
                self._collect(rank, answer)
        self._warn_of_stalls()
        self._dispatch()

        finished, self._finished = self._finished, {}
        self.stats.count(finished.values())
        return finished

    def abort(self, numbers: Set[int]) -> None:
        self._backlog.remove(numbers)
        self._poison_requests.remove(numbers)
        for load in self._loads.values():
            load.aborted |= load.held & numbers
            load.held -= numbers
        for number in numbers:
            self._unfinished.pop(number, None)

    def _dispatch(self) -> None:
        """Answer each worker that has reported, with a batch that may be empty."""
        ready = self._pool.ready
        for rank in ready - self._loads.keys():
            self._loads[rank] = _WorkerLoad(self._slots)
        unfinished = len(self._backlog) + sum(len(load.held) for load in self._loads.values())
        # Near the end of a job, and all through a small one, each worker gets only its fair share.
        share = math.ceil(unfinished / max(len(ready), 1))
        for rank, load in self._loads.items():
            if load.is_called:
                continue
            numbers = self._batch_for(rank, load, min(load.target, share))
            load.held.update(numbers)
            if load.held or load.aborted:
                batch = {number: _without_metadata(self._unfinished[number]) for number in numbers}
                self._transport.call(rank, "exchange", batch, load.aborted)
                load.is_called = True
                load.aborted = set()

    def _batch_for(self, rank: int, load: _WorkerLoad, enough: int) -> list[int]:
        if not load.held:
            group = self._poison_requests.take(rank, has_others=len(self._loads) > 1)
            load.is_isolating = bool(group)
            if group:
                return group
        elif load.is_isolating or self._poison_requests:  # Isolation needs an empty worker.
            return []
        wanted = enough - len(load.held)
        return self._backlog.take(wanted, wanted + enough // 4) if wanted > 0 else []

    def _collect(self, rank: int, report: WorkerReport) -> None:
        load = self._loads[rank]
        for number, result in report.finished.items():
            if number in load.held:  # It may have been aborted meanwhile.
                load.held.remove(number)
                self._finish(number, result)
        for name, count in report.counts.items():
            setattr(self.stats, name, getattr(self.stats, name) + count)
        if report.finished or report.counts:
            load.quiet_seconds = 0
        # Aim for one batch running, one waiting, and what will finish before two more reports.
        # A full engine shows how many requests really fit, which memory or `n` may limit.
        batches = max(2 * report.running, 1 if report.is_full else self._slots)
        load.target = batches + 2 * len(report.finished)
        load.is_called = False

    def _finish(self, number: int, result: Result) -> None:
        if metadata := self._unfinished.pop(number).metadata:
            result = dataclasses.replace(result, metadata=metadata)
        self._finished[number] = result
        self._has_succeeded |= result.error is None
        self._poison_requests.forget(number)

    def _warn_of_stalls(self) -> None:
        """A hung device looks like a slow one, so only the user can decide to kill a worker."""
        now = self._transport.now()
        # Time in which the driver itself was blocked, as by a full pipe, does not count.
        watched = min(now - self._last_stall_check, 4 * REPORT_SECONDS)
        self._last_stall_check = now
        for rank, load in self._loads.items():
            earlier = load.quiet_seconds
            load.quiet_seconds += watched if load.held else 0
            if earlier <= _STALL_SECONDS < load.quiet_seconds:
                log.warning(
                    "No progress in %s s from %s. If it hangs, kill -9 that process, and its "
                    "requests will run again.",
                    _STALL_SECONDS,
                    self._pool.name(rank),
                )

    def _recover(self, rank: int, cause: str) -> None:
        load = self._loads.pop(rank)
        held = sorted(load.held)
        to_retry, poison = self._poison_requests.after_crash(held, rank, load.is_isolating)
        self._poison_count += len(poison)
        if self._poison_count >= _MAX_POISON and not self._has_succeeded:
            raise BatchgenError(
                f"every request kills the worker that runs it ({cause}): --verbose shows more"
            )
        self._backlog.put_back({number: self._unfinished[number] for number in to_retry})
        message = f"the request kills each worker that runs it, even alone: {cause}"
        error = RequestError(message, "worker_died")
        for number in poison:
            self._finish(number, failure_of(self._unfinished[number], error))


def _without_metadata(request: Request) -> Request:
    """The user's data may be large, so it stays with the driver."""
    return dataclasses.replace(request, metadata={}) if request.metadata else request


class _Group(NamedTuple):
    numbers: list[int]
    rank: int  # of the worker that they last crashed


class PoisonRequests:
    """Finds the request that crashes workers, among the many that a dead worker held.

    Most crashes are no request's fault, so after the first a request is simply retried. Requests
    that have seen two are split into groups, and each group gets a worker to itself. A group that
    crashes its worker is split again. A request is *poison* once it has twice crashed one alone.
    """

    def __init__(self) -> None:
        self._groups: list[_Group] = []
        self._crashes_alone = Counter[int]()  # has a key for each request that has seen a crash

    def __bool__(self) -> bool:
        return bool(self._groups)

    def after_crash(
        self, held: list[int], rank: int, is_isolating: bool
    ) -> tuple[list[int], list[int]]:
        """Returns the requests to retry as usual, and the poison. The rest are put into groups."""
        first_time = [number for number in held if number not in self._crashes_alone]
        suspects = [number for number in held if number in self._crashes_alone]
        self._crashes_alone.update(dict.fromkeys(first_time, 0))
        if is_isolating and len(held) == 1:
            self._crashes_alone[held[0]] += 1
            if self._crashes_alone[held[0]] == _CRASHES_ALONE:
                return [], held
        for start in range(min(_GROUPS, len(suspects))):
            self._groups.append(_Group(suspects[start::_GROUPS], rank))
        return first_time, []

    def take(self, rank: int, has_others: bool) -> list[int]:
        """A group for an idle worker, if any. Groups change workers, in case a device is faulty."""
        for index, group in enumerate(self._groups):
            if group.rank != rank or not has_others:
                return self._groups.pop(index).numbers
        return []

    def remove(self, numbers: Set[int]) -> None:
        for group in self._groups:
            group.numbers[:] = [number for number in group.numbers if number not in numbers]
        self._groups = [group for group in self._groups if group.numbers]

    def forget(self, number: int) -> None:
        self._crashes_alone.pop(number, None)
