"""Deal requests to workers as they have room, and put their results back in order."""

import dataclasses
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from batchgen import __version__
from batchgen.cluster.backlog import Backlog
from batchgen.cluster.contract import REPORT_SECONDS, Description, Lost, Report, Transport
from batchgen.cluster.crew import Crew
from batchgen.cluster.suspects import Suspects
from batchgen.cluster.window import Window
from batchgen.data.errors import BatchgenError
from batchgen.data.request import Failure, Memory, Request, Result, Tally
from batchgen.data.sampling_params import SamplingParams

log = logging.getLogger("batchgen")
_TURN = 1024  # requests to read, and to write, between two looks at the workers
_LEAST_AHEAD = 4096  # requests to sort at a time
_MOST_GUILTY = 8  # With so many convicted and none through, the fault is not the requests'.
_DRY_SECONDS = 0.02  # to wait for workers, when a pipe may have more at any moment
_STALL_SECONDS = 300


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
        self._crew, self._counts = Crew(transport, size), Counter[str]()
        self._slots = 1  # samples that an engine runs at once

    def describe(self, file_digests: dict[str, str] | None) -> Description:
        found: list[Description] = self._crew.prepare(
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
        return self._crew.ask("can_run", request) is not False  # If it kills, it needs a trial.

    def start(self) -> dict[str, int]:
        found = self._crew.prepare("start", on_progress=self._on_ready)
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
        memory: Memory | None,
    ) -> Iterator[tuple[Request, Result]]:
        crew, source = self._crew, iter(requests)
        crew.is_working = True
        window = Window(tally, memory, len(crew), self._flags)
        dealer = _Dealer(self._transport, crew, window, self._slots)
        ahead, exhausted = max(_LEAST_AHEAD, 2 * self._slots * len(crew)), False
        while window or not exhausted:
            patience = REPORT_SECONDS
            # While no worker is waiting on it, the driver reads enough to find the groups.
            for _ in range(_TURN if dealer.is_busy else _LEAST_AHEAD):
                if exhausted or not window.has_room or dealer.backlog.arrivals >= ahead:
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
                    dealer.backlog.add(number, request)
            else:
                patience = 0

            dealer.deal()
            for seat, answer in crew.answers(0 if window.has_next or not window else patience):
                if isinstance(answer, Lost):
                    dealer.recover(seat, answer.cause)
                else:
                    dealer.collect(seat, answer)
                    self._counts += answer.counts
            dealer.warn_of_stalls()
            dealer.deal()

            tally.prompt_tokens = self._counts["prompt_tokens"]
            tally.output_tokens = self._counts["output_tokens"]
            on_progress(tally)
            yield from window.take(_TURN)


@dataclass
class _Hand:
    """What the driver knows of one worker."""

    appetite: int  # how many requests it should hold
    held: set[int] = field(default_factory=set)
    is_called: bool = False
    quiet_seconds: float = 0  # for which it has held requests and made no progress
    on_trial: bool = False  # whether it holds suspects, and so gets nothing else


class _Dealer:
    def __init__(self, transport: Transport, crew: Crew, window: Window, slots: int) -> None:
        self._transport, self._crew, self._window, self._slots = transport, crew, window, slots
        self._hands: dict[int, _Hand] = {}
        self._suspects = Suspects()
        self._convicted = 0
        self._last_look = transport.now()
        self.backlog = Backlog()

    @property
    def is_busy(self) -> bool:
        return any(hand.held for hand in self._hands.values())

    def deal(self) -> None:
        """Answer each worker that has reported, with a batch that may be empty."""
        ready = self._crew.ready
        for seat in ready - self._hands.keys():
            self._hands[seat] = _Hand(self._slots)
        unfinished = len(self.backlog) + sum(len(hand.held) for hand in self._hands.values())
        # Near the end of a job, and all through a small one, no worker may take the others' part.
        share = math.ceil(unfinished / max(len(ready), 1))
        for seat, hand in self._hands.items():
            if hand.is_called:
                continue
            numbers = self._batch_for(seat, hand, min(hand.appetite, share))
            hand.held.update(numbers)
            if hand.held:
                hand.is_called = True
                self._transport.call(seat, "exchange", [(n, self._window.lend(n)) for n in numbers])

    def _batch_for(self, seat: int, hand: _Hand, enough: int) -> list[int]:
        if not hand.held:
            group = self._suspects.take(seat, has_others=len(self._hands) > 1)
            hand.on_trial = bool(group)
            if group:
                return group
        elif hand.on_trial or self._suspects:  # Suspects need a worker to run empty.
            return []
        wanted = enough - len(hand.held)
        return self.backlog.take(wanted, wanted + enough // 4) if wanted > 0 else []

    def collect(self, seat: int, report: Report) -> None:
        hand = self._hands[seat]
        for number, result, size in report.finished:
            hand.held.remove(number)
            self._suspects.forget(number)
            self._window.finish(number, result, size)
        if report.finished or report.counts:
            hand.quiet_seconds = 0
        # A batch running and a batch waiting, and what it will finish before two more reports.
        # A full engine shows how many requests really fit, which memory or `n` may limit.
        batches = max(2 * report.running, 1 if report.is_full else self._slots)
        hand.appetite, hand.is_called = batches + 2 * len(report.finished), False

    def warn_of_stalls(self) -> None:
        """A hung device looks like a slow one, so it is for the user to kill the worker."""
        before, self._last_look = self._last_look, self._transport.now()
        # Time in which the driver itself was held up, as by a full pipe, does not count.
        watched = min(self._last_look - before, 4 * REPORT_SECONDS)
        for seat, hand in self._hands.items():
            earlier = hand.quiet_seconds
            hand.quiet_seconds += watched if hand.held else 0
            if earlier <= _STALL_SECONDS < hand.quiet_seconds:
                log.warning(
                    "No progress in %s s from %s. If it hangs, kill -9 that process, and its "
                    "requests will run again.",
                    _STALL_SECONDS,
                    self._crew.name(seat),
                )

    def recover(self, seat: int, cause: str) -> None:
        hand = self._hands.pop(seat)
        usual, guilty = self._suspects.judge(sorted(hand.held), seat, hand.on_trial)
        self._convicted += len(guilty)
        if self._convicted >= _MOST_GUILTY and not self._window.has_succeeded:
            raise BatchgenError(
                f"every request kills the worker that runs it ({cause}): --verbose shows more"
            )
        self.backlog.put_back({number: self._window.lend(number) for number in usual})
        for number in guilty:
            request = self._window.lend(number)
            message = "the request kills each worker that runs it, even alone"
            failure = Failure(code="worker_died", message=f"{message}: {cause}", line=request.line)
            self._suspects.forget(number)
            self._window.finish(number, Result(id=request.id, error=failure), 0)
