"""An `Engine` whose requests are rows. Each row runs a coroutine, which calls another engine.

    submit    starts a task for each row
    poll      runs the tasks until all are waiting, submits their calls, polls the other engine,
              and hands out its results

Nothing may depend on timing. So a call's noise comes from its row, its content and how often the
row has made it. And a row gets its results one at a time, in the order of its calls: branches under
`asyncio.gather` then interleave in the same way whichever call finishes first.
"""

import asyncio
import dataclasses
import itertools
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Mapping, Set
from dataclasses import dataclass

from batchgen.engine.interface import Engine
from batchgen.job.programs.event_loop import SteppedLoop
from batchgen.job.resume.journal import key_of
from batchgen.protocol.errors import RequestError
from batchgen.protocol.images import ImageInput
from batchgen.protocol.prompt import Prompt
from batchgen.protocol.request import ProgramCall, Request, Result, Usage, failure_of
from batchgen.protocol.sampling_params import SamplingParams

MAX_CALLS = 1000  # for each row
MAX_ROWS = 4096  # in flight, for each engine
_IDLE_SECONDS = 0.05


class _TooManyCalls(BaseException):
    """Not an `Exception`, so that it ends a loop that retries after any of those."""


@dataclass(slots=True, eq=False)
class _PendingCall:
    number: int  # in the inner engine
    row: "RowState"
    future: "asyncio.Future[Result]"
    result: Result | None = None


class RowState:
    """One row in flight.

    Attributes:
        usage: of all the results that it has received.
        pending: its calls whose results it has not received, oldest first.
    """

    def __init__(self, request: Request, engine: "ProgramEngine") -> None:
        self.request = request
        self.usage = Usage(prompt_tokens=0, completion_tokens=0)
        self.pending = deque[_PendingCall]()
        self.calls = 0
        self.has_ended = False
        self._engine = engine
        self._repeats = Counter[str]()
        self._has_result = False

    async def call(
        self, prompt: Prompt, params: SamplingParams, images: tuple[ImageInput, ...] = ()
    ) -> Result:
        """Raises `RequestError` if the request fails."""
        if self.has_ended:  # A task that the program left behind has made this call.
            raise asyncio.CancelledError
        self.calls += 1
        if self.calls > MAX_CALLS:
            raise _TooManyCalls
        name, occurrence = self.request.id, self.request.occurrence
        content = key_of(Request(name, prompt, params, occurrence, images=images))
        mark = ProgramCall(f"{content}-{self._repeats[content]}", self._has_result)
        self._repeats[content] += 1
        call = self._engine.send(
            self, Request(name, prompt, params, occurrence, images=images, call=mark)
        )
        self.pending.append(call)

        try:
            result = await call.future
        except asyncio.CancelledError:  # as by a timeout
            self._engine.drop(call)
            raise
        if result.error:
            raise RequestError(result.error.message, result.error.code)
        return result

    def deliver(self) -> bool:
        """Hand over its oldest call's result, if that has come. Returns whether it had."""
        while self.pending and self.pending[0].future.cancelled():
            self.pending.popleft()
        if not (self.pending and (result := self.pending[0].result)):
            return False
        self._has_result = True
        for name in Usage.__dataclass_fields__ if result.usage else ():
            setattr(self.usage, name, getattr(self.usage, name) + getattr(result.usage, name))
        self.pending.popleft().future.set_result(result)
        return True


RowFunction = Callable[[RowState], Awaitable[Result]]  # A `RequestError` from it fails the row.


class ProgramEngine:
    """Call `close` when it is no longer needed."""

    def __init__(self, engine: Engine, function: RowFunction, engines: int = 1) -> None:
        self._engine, self._function = engine, function
        self._max_rows = engines * MAX_ROWS
        self._loop = SteppedLoop()
        self._numbers = itertools.count()
        self._tasks: dict[int, asyncio.Task[None]] = {}  # by the row's number
        self._calls: dict[int, _PendingCall] = {}  # that have no result yet
        self._first_calls: dict[int, Request] = {}  # These two are yet to be submitted.
        self._follow_ups: dict[int, Request] = {}
        self._unwanted: set[int] = set()
        self._to_serve: dict[RowState, None] = {}  # rows that may have a result to receive
        self._finished: dict[int, Result] = {}
        self._has_arrivals = False  # since the last poll
        self.has_images = False  # whether any call so far has had one
        self.stats = dataclasses.replace(engine.stats, done=0, failed=0)  # These two count rows.

    def room(self) -> int:
        return min(self._engine.room(), self._max_rows - len(self._tasks))

    def submit(self, requests: Mapping[int, Request]) -> None:
        self._has_arrivals = True
        for number, request in requests.items():
            row = RowState(request, self)
            self._tasks[number] = self._loop.create_task(self._run(number, row))

    def poll(self) -> dict[int, Result]:
        if self._tasks and not (self._calls or self._to_serve or self._has_arrivals):
            self._loop.idle(_IDLE_SECONDS)
        self._has_arrivals = False
        self._loop.settle()
        self._submit_calls()
        self._deliver(self._engine.poll())
        self._submit_calls()  # now, so that `room` allows for the follow-ups

        finished, self._finished = self._finished, {}
        rows = {"done": self.stats.done, "failed": self.stats.failed}
        vars(self.stats).update(vars(self._engine.stats) | rows)
        self.stats.count(finished.values())
        return finished

    def abort(self, numbers: Set[int]) -> None:
        for number in numbers:
            self._finished.pop(number, None)
            if task := self._tasks.pop(number, None):
                task.cancel()

    def close(self) -> None:
        self._loop.shut_down()

    def send(self, row: RowState, request: Request) -> _PendingCall:
        number = next(self._numbers)
        self.has_images |= bool(request.images)
        is_follow_up = request.call and request.call.is_follow_up
        (self._follow_ups if is_follow_up else self._first_calls)[number] = request
        call = self._calls[number] = _PendingCall(number, row, self._loop.create_future())
        return call

    def drop(self, call: _PendingCall) -> None:
        call.future.cancel()
        self._to_serve[call.row] = None  # Its later results may have waited for this one.
        if self._calls.pop(call.number, None):
            self._unwanted.add(call.number)

    def _submit_calls(self) -> None:
        blocks = self._follow_ups, self._first_calls
        self._follow_ups, self._first_calls = {}, {}
        for block in filter(None, blocks):
            self._engine.submit(block)
        if unwanted := self._unwanted:
            self._unwanted = set()
            self._engine.abort(unwanted)

    def _deliver(self, results: dict[int, Result]) -> None:
        for number, result in results.items():
            if call := self._calls.pop(number, None):
                call.result = result
                self._to_serve[call.row] = None
        rows, self._to_serve = [*self._to_serve], {}
        while rows := [row for row in rows if row.deliver()]:
            self._loop.settle()

    async def _run(self, number: int, row: RowState) -> None:
        request = row.request
        try:
            if isinstance(request.prompt, RequestError):
                raise request.prompt
            result = await self._function(row)
        except RequestError as error:
            result = failure_of(request, error)
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:  # such as a cancellation. The row must get a result.
            fault = f"the row was ended by {error!r}"
            result = failure_of(request, RequestError(fault, "program_error"))
        row.has_ended = True
        for call in row.pending:  # It has not waited for these.
            self.drop(call)
        if row.calls > MAX_CALLS:  # even if the program caught that
            fault = f"the row made over {MAX_CALLS:,} calls: end its loop sooner, or split the row"
            result = failure_of(request, RequestError(fault, "program_error"))
        if self._tasks.pop(number, None):
            self._finished[number] = dataclasses.replace(result, metadata=request.metadata)
