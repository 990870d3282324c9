"""The workers' lives: start them, see that they are alike, and replace those that die."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from batchgen.cluster.contract import Answer, Description, Lost, Transport
from batchgen.data.errors import BatchgenError, differences

log = logging.getLogger("batchgen")

PLACEMENT_SECONDS = 300
_STARTS = 3  # A seat is given up when this many workers in a row die before they are ready.


@dataclass
class _Seat:
    since: float
    failed_starts: int = 0
    answers: list[Any] = field(default_factory=list)  # one for each step that it has taken


class Crew:
    """Every worker takes the same steps before it is ready, however late it joins.

    Attributes:
        ready: the seats whose workers have taken them all.
        is_working: whether the job is under way. It then goes on without a seat that fails.
    """

    def __init__(self, transport: Transport, size: int) -> None:
        self._transport = transport
        self._steps: list[tuple[Any, ...]] = [("locate",)]
        self._seats: dict[int, _Seat] = {}
        self._first: tuple[str, Description] | None = None  # what all others must match
        self._told: set[str] = set()  # steps whose log has been shown
        self.ready: set[int] = set()
        self.is_working = False
        for seat in range(size):
            self._spawn(seat)

    def __len__(self) -> int:
        return len(self._seats)

    def prepare(self, *step: Any, on_progress: Callable[[int, int], None]) -> list[Any]:
        """Add a step, which is a method and its arguments, and wait for everyone's answer."""
        self._steps.append(step)
        while self.ready:
            self._transport.call(self.ready.pop(), *step)
        while len(self.ready) < len(self):
            on_progress(len(self.ready), len(self))
            list(self.answers(1))
        return [seat.answers[-1] for seat in self._seats.values()]

    def ask(self, method: str, *arguments: Any) -> Any:
        """Any one worker's answer, or `Lost`. No other call may be unanswered."""
        while not self.ready:
            list(self.answers(1))
        self._transport.call(min(self.ready), method, *arguments)
        while not (answers := list(self.answers(1))):
            pass
        return answers[0][1]

    def answers(self, seconds: float) -> Iterator[tuple[int, Any]]:
        """The answers of ready workers, or `Lost`. The others take their next step."""
        for seat, answer in self._transport.answers(seconds):
            self._relay(seat, answer)
            if seat not in self.ready:
                self._advance(seat, answer.value)
                continue
            if isinstance(answer.value, BatchgenError):
                raise self._named(seat, answer.value)
            if isinstance(answer.value, Lost):
                log.warning("Lost %s: %s. Starting another.", self.name(seat), answer.value.cause)
                self.ready.remove(seat)
                self._transport.kill(seat)
                self._spawn(seat)
            yield seat, answer.value
        self._require_placement()

    def _spawn(self, seat: int, failed_starts: int = 0) -> None:
        self._seats[seat] = _Seat(self._transport.now(), failed_starts)
        self._transport.spawn(seat)
        self._transport.call(seat, *self._steps[0])

    def _advance(self, seat: int, value: Any) -> None:
        state = self._seats[seat]
        if isinstance(value, Description):
            value = self._mismatch(seat, value) or value
        if isinstance(value, Lost) and state.failed_starts + 1 < _STARTS:
            log.warning("Lost %s as it started: %s. Trying again.", self.name(seat), value.cause)
            self._transport.kill(seat)
            self._spawn(seat, state.failed_starts + 1)
        elif isinstance(value, Lost):
            self._give_up(
                seat, BatchgenError(f"it died {_STARTS} times on starting: {value.cause}")
            )
        elif isinstance(value, BatchgenError):
            self._give_up(seat, value)
        else:
            state.answers.append(value)
            if len(state.answers) < len(self._steps):
                self._transport.call(seat, *self._steps[len(state.answers)])
            else:
                log.debug("Ready: %s", self.name(seat))
                self.ready.add(seat)

    def _mismatch(self, seat: int, found: Description) -> BatchgenError | None:
        name, first = self._first = self._first or (self.name(seat), found)
        here, there = (d.model | d.settings | d.environment for d in (found, first))
        if changes := differences(here, there, "is {} here and {} there"):
            return BatchgenError(
                f"it is unlike {name}: {'; '.join(changes.values())}. All workers need the same "
                "kind of device, model files and libraries."
            )
        return None

    def _give_up(self, seat: int, error: BatchgenError) -> None:
        error = self._named(seat, error)
        if not self.is_working or len(self) == 1:
            raise error
        self._transport.kill(seat)
        del self._seats[seat]
        log.warning("Going on with %s of the workers, without %s", len(self), error)

    def _require_placement(self) -> None:
        """A replacement may wait for a machine as long as another worker carries on."""
        unplaced = [seat for seat in self._seats.values() if not seat.answers]
        if not unplaced or (self.is_working and len(unplaced) < len(self)):
            return
        if self._transport.now() - max(seat.since for seat in unplaced) > PLACEMENT_SECONDS:
            raise BatchgenError(
                f"the cluster has had no room for {len(unplaced)} of {len(self)} workers in "
                f"{PLACEMENT_SECONDS} s: see what else it runs, or lower --data-parallel-size"
            )

    def _relay(self, seat: int, answer: Answer) -> None:
        """Workers are alike, so the first to take a step speaks for all."""
        step = "" if seat in self.ready else self._steps[len(self._seats[seat].answers)][0]
        for level, message in answer.log:
            if level >= logging.WARNING or (level == logging.INFO and step not in self._told):
                log.log(level, "%s", message)
            else:
                log.debug("Worker %s: %s", seat, message)
        if step:
            self._told.add(step)

    def name(self, seat: int) -> str:
        answers = self._seats[seat].answers
        return f"worker {seat} ({answers[0]})" if answers else f"worker {seat}"

    def _named(self, seat: int, error: BatchgenError) -> BatchgenError:
        return type(error)(f"{self.name(seat)}: {error}")
