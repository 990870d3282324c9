"""Starts the workers, checks that they are alike, and replaces those that die."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from batchgen.cluster.protocol import Answer, Description, Lost, Transport
from batchgen.protocol.errors import BatchgenError, differences

log = logging.getLogger("batchgen")

PLACEMENT_SECONDS = 300
_MAX_STARTS = 3  # A rank is dropped when this many workers in a row die before they are ready.


@dataclass
class _RankState:
    since: float
    failed_starts: int = 0
    answers: list[Any] = field(default_factory=list)  # one for each step that it has taken


class WorkerPool:
    """Every worker takes the same start-up steps, even a replacement that joins late.

    Attributes:
        ready: the ranks whose workers have taken every step.
        is_working: whether the job is under way. If so, a rank that cannot start is dropped.
    """

    def __init__(self, transport: Transport, size: int) -> None:
        self._transport = transport
        self._steps: list[tuple[Any, ...]] = [("locate",)]
        self._ranks: dict[int, _RankState] = {}
        self._first: tuple[str, Description] | None = None  # what all others must match
        self._shown: set[str] = set()  # log messages, and steps whose log has been shown
        self.ready: set[int] = set()
        self.is_working = False
        for rank in range(size):
            self._spawn(rank)

    def __len__(self) -> int:
        return len(self._ranks)

    def prepare(self, *step: Any, on_progress: Callable[[int, int], None]) -> list[Any]:
        """Add a step, which is a method and its arguments, and wait for everyone's answer."""
        self._steps.append(step)
        while self.ready:
            self._transport.call(self.ready.pop(), *step)
        while len(self.ready) < len(self):
            on_progress(len(self.ready), len(self))
            list(self.answers(1))
        return [rank.answers[-1] for rank in self._ranks.values()]

    def ask(self, method: str, *arguments: Any) -> Any:
        """Any one worker's answer, or `Lost`. No other call may be unanswered."""
        while not self.ready:
            list(self.answers(1))
        self._transport.call(min(self.ready), method, *arguments)
        while not (answers := list(self.answers(1))):
            pass
        return answers[0][1]

    def answers(self, seconds: float) -> Iterator[tuple[int, Any]]:
        """Yields the answers of ready workers, or `Lost`. Starting workers take their next step."""
        for rank, answer in self._transport.answers(seconds):
            self._relay(rank, answer)
            if rank not in self.ready:
                self._advance(rank, answer.value)
                continue
            if isinstance(answer.value, BatchgenError):
                raise self._named(rank, answer.value)
            if isinstance(answer.value, Lost):
                log.warning("Lost %s: %s. Starting another.", self.name(rank), answer.value.cause)
                self.ready.remove(rank)
                self._transport.kill(rank)
                self._spawn(rank)
            yield rank, answer.value
        self._require_placement()

    def _spawn(self, rank: int, failed_starts: int = 0) -> None:
        self._ranks[rank] = _RankState(self._transport.now(), failed_starts)
        self._transport.spawn(rank)
        self._transport.call(rank, *self._steps[0])

    def _advance(self, rank: int, value: Any) -> None:
        state = self._ranks[rank]
        if isinstance(value, Description):
            value = self._mismatch(rank, value) or value
        if isinstance(value, Lost) and state.failed_starts + 1 < _MAX_STARTS:
            log.warning("Lost %s as it started: %s. Trying again.", self.name(rank), value.cause)
            self._transport.kill(rank)
            self._spawn(rank, state.failed_starts + 1)
        elif isinstance(value, Lost):
            self._give_up(
                rank, BatchgenError(f"it died {_MAX_STARTS} times on starting: {value.cause}")
            )
        elif isinstance(value, BatchgenError):
            self._give_up(rank, value)
        else:
            state.answers.append(value)
            if len(state.answers) < len(self._steps):
                self._transport.call(rank, *self._steps[len(state.answers)])
            else:
                log.debug("Ready: %s", self.name(rank))
                self.ready.add(rank)

    def _mismatch(self, rank: int, found: Description) -> BatchgenError | None:
        self._first = self._first or (self.name(rank), found)
        name, first = self._first
        here, there = (d.model | d.settings | d.environment for d in (found, first))
        if changes := differences(here, there, "is {} here and {} there"):
            return BatchgenError(
                f"it is unlike {name}: {'; '.join(changes.values())}. All workers need the same "
                "kind of device, model files and libraries."
            )
        return None

    def _give_up(self, rank: int, error: BatchgenError) -> None:
        error = self._named(rank, error)
        if not self.is_working or len(self) == 1:
            raise error
        self._transport.kill(rank)
        del self._ranks[rank]
        log.warning("Going on with %s of the workers, without %s", len(self), error)

    def _require_placement(self) -> None:
        """A replacement may wait for a machine as long as another worker carries on."""
        unplaced = [rank for rank in self._ranks.values() if not rank.answers]
        if not unplaced or (self.is_working and len(unplaced) < len(self)):
            return
        if self._transport.now() - max(rank.since for rank in unplaced) > PLACEMENT_SECONDS:
            raise BatchgenError(
                f"the cluster has had no room for {len(unplaced)} of {len(self)} workers in "
                f"{PLACEMENT_SECONDS} s: see what else it runs, or lower --data-parallel-size"
            )

    def _relay(self, rank: int, answer: Answer) -> None:
        """Log a worker's messages. Only the first worker's start-up is shown by default."""
        step = "" if rank in self.ready else self._steps[len(self._ranks[rank].answers)][0]
        for level, message in answer.log:
            is_new = step not in self._shown and message not in self._shown
            if level >= logging.WARNING or (level == logging.INFO and is_new):
                log.log(level, "%s", message)
                self._shown.add(message)
            else:
                log.debug("Worker %s: %s", rank, message)
        if step:
            self._shown.add(step)

    def name(self, rank: int) -> str:
        answers = self._ranks[rank].answers
        return f"worker {rank} ({answers[0]})" if answers else f"worker {rank}"

    def _named(self, rank: int, error: BatchgenError) -> BatchgenError:
        return type(error)(f"{self.name(rank)}: {error}")
