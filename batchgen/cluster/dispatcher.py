"""Which worker gets which requests, and what becomes of those that a dead worker held."""

import itertools
import logging
import math
from collections import Counter, deque
from collections.abc import Set
from dataclasses import dataclass, field
from typing import NamedTuple

from batchgen.cluster.ledger import Ledger
from batchgen.cluster.protocol import REPORT_SECONDS, Transport, WorkerReport
from batchgen.cluster.worker_pool import WorkerPool
from batchgen.protocol.errors import BatchgenError
from batchgen.protocol.prompt import Chat, Prompt, Several
from batchgen.protocol.request import Failure, Request, Result

log = logging.getLogger("batchgen")

_MAX_POISON = 8  # With so many poison requests and no good one, the fault is not the requests'.
_STALL_SECONDS = 300
_BLOCK = 64  # characters: about a page of the cache, and less than a page is never shared
_GROUPS = 8  # Each death costs a model's loading, so this narrows faster than halving.
_DEATHS_ALONE = 2


@dataclass
class _WorkerLoad:
    """What the driver knows of one worker."""

    target: int  # how many requests it should hold
    held: set[int] = field(default_factory=set)
    aborted: set[int] = field(default_factory=set)  # which it has yet to be told of
    is_called: bool = False
    quiet_seconds: float = 0  # for which it has held requests and made no progress
    is_isolating: bool = False  # whether it holds possible poison, and so gets nothing else


class Dispatcher:
    def __init__(self, transport: Transport, pool: WorkerPool, ledger: Ledger) -> None:
        self._transport, self._pool, self._ledger = transport, pool, ledger
        self.slots = 1  # sequences that a worker runs at once
        self._loads: dict[int, _WorkerLoad] = {}
        self._poison_requests = PoisonRequests()
        self._poison_count = 0
        self._last_look = transport.now()
        self.backlog = Backlog()

    def begin(self, slots: int) -> None:
        """The workers have started."""
        self.slots, self._last_look = slots, self._transport.now()

    @property
    def is_busy(self) -> bool:
        return any(load.held for load in self._loads.values())

    def dispatch(self) -> None:
        """Answer each worker that has reported, with a batch that may be empty."""
        ready = self._pool.ready
        for rank in ready - self._loads.keys():
            self._loads[rank] = _WorkerLoad(self.slots)
        unfinished = len(self.backlog) + sum(len(load.held) for load in self._loads.values())
        # Near the end of a job, and all through a small one, no worker may take the others' part.
        share = math.ceil(unfinished / max(len(ready), 1))
        for rank, load in self._loads.items():
            if load.is_called:
                continue
            numbers = self._batch_for(rank, load, min(load.target, share))
            load.held.update(numbers)
            if load.held or load.aborted:
                batch = {number: self._ledger.for_worker(number) for number in numbers}
                self._transport.call(rank, "exchange", batch, load.aborted)
                load.is_called, load.aborted = True, set()

    def abort(self, numbers: Set[int]) -> None:
        self.backlog.remove(numbers)
        self._poison_requests.remove(numbers)
        for load in self._loads.values():
            load.aborted |= load.held & numbers
            load.held -= numbers

    def _batch_for(self, rank: int, load: _WorkerLoad, enough: int) -> list[int]:
        if not load.held:
            group = self._poison_requests.take(rank, has_others=len(self._loads) > 1)
            load.is_isolating = bool(group)
            if group:
                return group
        elif load.is_isolating or self._poison_requests:  # Isolation needs an empty worker.
            return []
        wanted = enough - len(load.held)
        return self.backlog.take(wanted, wanted + enough // 4) if wanted > 0 else []

    def collect(self, rank: int, report: WorkerReport) -> None:
        load = self._loads[rank]
        for number, result in report.finished.items():
            if number in load.held:  # It may have been aborted meanwhile.
                load.held.remove(number)
                self._poison_requests.forget(number)
                self._ledger.finish(number, result)
        if report.finished or report.counts:
            load.quiet_seconds = 0
        # A batch running and a batch waiting, and what it will finish before two more reports.
        # A full engine shows how many requests really fit, which memory or `n` may limit.
        batches = max(2 * report.running, 1 if report.is_full else self.slots)
        load.target, load.is_called = batches + 2 * len(report.finished), False

    def warn_of_stalls(self) -> None:
        """A hung device looks like a slow one, so it is for the user to kill the worker."""
        before, self._last_look = self._last_look, self._transport.now()
        # Time in which the driver itself was held up, as by a full pipe, does not count.
        watched = min(self._last_look - before, 4 * REPORT_SECONDS)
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

    def recover(self, rank: int, cause: str) -> None:
        load = self._loads.pop(rank)
        usual, poison = self._poison_requests.after_death(
            sorted(load.held), rank, load.is_isolating
        )
        self._poison_count += len(poison)
        if self._poison_count >= _MAX_POISON and not self._ledger.has_succeeded:
            raise BatchgenError(
                f"every request kills the worker that runs it ({cause}): --verbose shows more"
            )
        self.backlog.put_back({number: self._ledger.for_worker(number) for number in usual})
        for number in poison:
            request = self._ledger.for_worker(number)
            message = "the request kills each worker that runs it, even alone"
            failure = Failure(
                code="worker_died",
                message=f"{message}: {cause}",
                line=request.line,
                file=request.file,
            )
            self._poison_requests.forget(number)
            self._ledger.finish(number, Result(id=request.id, error=failure))


class _Planned(NamedTuple):
    number: int
    bond: int  # the blocks that it shares with the next


class Backlog:
    """Requests that no worker has yet, in an order that keeps shared prefixes on one worker.

    The driver has no tokenizer, so it sorts prompts by their text. Those that begin alike become
    neighbours, at every depth, and a batch ends where two neighbours have least in common.
    Arrivals are sorted when the ones before them have all gone, so none waits for ever.
    """

    def __init__(self) -> None:
        self._planned = deque[_Planned]()
        self._arrivals: list[tuple[str, int]] = []

    def __len__(self) -> int:
        return len(self._planned) + len(self._arrivals)

    @property
    def arrivals(self) -> int:
        return len(self._arrivals)

    def add(self, number: int, request: Request) -> None:
        self._arrivals.append((_text_of(request), number))

    def put_back(self, requests: dict[int, Request]) -> None:
        """They go first, since the output is waiting for them."""
        plan = _plan([(_text_of(request), number) for number, request in requests.items()])
        self._planned.extendleft(reversed(plan))

    def remove(self, numbers: Set[int]) -> None:
        self._planned = deque(item for item in self._planned if item.number not in numbers)
        self._arrivals = [item for item in self._arrivals if item[1] not in numbers]

    def take(self, least: int, most: int) -> list[int]:
        """Between `least` and `most` requests, if there are so many."""
        if len(self._planned) < least:
            self._planned += _plan(self._arrivals)
            self._arrivals = []
        bonds = [item.bond for item in itertools.islice(self._planned, least - 1, most)]
        count = least + bonds.index(min(bonds)) if bonds else len(self._planned)
        return [self._planned.popleft().number for _ in range(count)]


def _plan(arrivals: list[tuple[str, int]]) -> list[_Planned]:
    pairs = itertools.pairwise([*sorted(arrivals), ("", 0)])
    return [_Planned(number, _shared_blocks(text, after)) for (text, number), (after, _) in pairs]


def _shared_blocks(one: str, other: str) -> int:
    low, high = 0, min(len(one), len(other)) // _BLOCK
    while low < high:
        middle = (low + high + 1) // 2
        if other.startswith(one[: middle * _BLOCK]):
            low = middle
        else:
            high = middle - 1
    return low


def _text_of(request: Request) -> str:
    """Requests with different adapters share nothing, so the adapter comes first."""
    if isinstance(request.prompt, Exception):
        return ""
    return f"{request.params.lora or ''}\0{_spelt(request.prompt)}"


def _spelt(prompt: Prompt) -> str:
    if isinstance(prompt, str):
        return prompt
    if isinstance(prompt, Several):
        return _spelt(prompt.prompts[0])
    if isinstance(prompt, Chat):
        return "\0".join(f"{message['role']}\0{message['content']}" for message in prompt.messages)
    return repr(prompt)


class _Group(NamedTuple):
    numbers: list[int]
    rank: int  # where they last were


class PoisonRequests:
    """Finds the request that kills workers, among the many that a dead worker held.

    Most deaths are no request's fault, so after one a request just runs again. Those that have seen
    two are split into groups, and each group runs in isolation: it gets a worker to itself. A group
    that kills its worker is split again. A request is poison once it has twice killed one alone.
    """

    def __init__(self) -> None:
        self._groups: list[_Group] = []
        self._deaths_alone = Counter[int]()  # has a key for each request that has seen any death

    def __bool__(self) -> bool:
        return bool(self._groups)

    def after_death(
        self, held: list[int], rank: int, is_isolating: bool
    ) -> tuple[list[int], list[int]]:
        """Of a dead worker's requests, those to run as usual, and the poison. It keeps the rest."""
        usual = [number for number in held if number not in self._deaths_alone]
        again = [number for number in held if number in self._deaths_alone]
        self._deaths_alone.update(dict.fromkeys(usual, 0))
        if is_isolating and len(held) == 1:
            self._deaths_alone[held[0]] += 1
            if self._deaths_alone[held[0]] == _DEATHS_ALONE:
                return [], held
        self._groups += (_Group(again[i::_GROUPS], rank) for i in range(min(_GROUPS, len(again))))
        return usual, []

    def take(self, rank: int, has_others: bool) -> list[int]:
        """A group for an empty worker, or none. Groups move, in case a device is at fault."""
        for index, group in enumerate(self._groups):
            if group.rank != rank or not has_others:
                return self._groups.pop(index).numbers
        return []

    def remove(self, numbers: Set[int]) -> None:
        kept = ([n for n in group.numbers if n not in numbers] for group in self._groups)
        self._groups = [
            _Group(own, old.rank) for own, old in zip(kept, self._groups, strict=True) if own
        ]

    def forget(self, number: int) -> None:
        self._deaths_alone.pop(number, None)
