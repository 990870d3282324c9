"""What a job asks of its engines, and what passes between the driver and its workers."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from batchgen.engine.interface import Engine
from batchgen.protocol.pooling import PoolingSpec
from batchgen.protocol.request import Request, Result

REPORT_SECONDS = 0.25  # A worker reports this often, and at once when it has run out of work.


@dataclass(frozen=True, kw_only=True)
class Description:
    """What decides an engine's results. It is known before the weights load."""

    settings: dict[str, Any]
    environment: dict[str, Any]
    summary: dict[str, Any]  # what follows from those, for `--summary`
    model: dict[str, Any] = field(default_factory=dict)  # its commit, or its files' digests
    references: list[str] = field(default_factory=list)  # the hub's files that change with it
    file_digests: dict[str, str] = field(default_factory=dict)
    writes_date: bool = False  # whether the chat template may put the date into prompts
    has_chat_template: bool = False
    pooling: PoolingSpec | None = None


class Executor(Protocol):
    """One engine in this process, or a cluster whose workers each hold one."""

    def describe(self, file_digests: dict[str, str] | None) -> Description:
        """Called first. Pass None to skip identifying the model, which may hash large files."""

    def can_run(self, request: Request) -> bool:
        """Whether the request would reach the model. This needs no weights."""

    def start(self, is_resumed: bool = False) -> dict[str, int]:
        """Load the weights. Returns the limits by flag, and whether it is batch-invariant."""

    @property
    def engine(self) -> Engine: ...


class WorkerExecutor(Executor, Protocol):
    """The executor inside a worker."""

    def sequences(self) -> tuple[int, int]:
        """How many are running, and how many are waiting."""


@dataclass(frozen=True, kw_only=True)
class WorkerReport:
    finished: dict[int, Result]  # since the last report
    counts: Counter[str]  # token counts added to the engine's `Stats` since the last report
    running: int  # requests in progress
    is_full: bool  # whether others are waiting for room


class Lost(NamedTuple):
    """Stands in for an answer when the worker is dead or unusable."""

    cause: str


class Answer(NamedTuple):
    value: Any  # what the method returned, a `BatchgenError` that it raised, or `Lost`
    log: tuple[tuple[int, str], ...] = ()  # levels and messages


class Transport(Protocol):
    """Reaches workers by their rank. Each has at most one unanswered call."""

    def spawn(self, rank: int) -> None: ...
    def kill(self, rank: int) -> None: ...
    def call(self, rank: int, method: str, *arguments: Any) -> None: ...
    def answers(self, seconds: float) -> list[tuple[int, Answer]]:
        """The answers that have arrived, with their ranks. Waits up to `seconds` for the first."""

    def now(self) -> float: ...
