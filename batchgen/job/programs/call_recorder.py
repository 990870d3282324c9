"""Makes programs resumable. A row's function runs again, and its stored calls return at once."""

from collections.abc import Callable, Mapping, Set
from typing import cast

from batchgen.engine.interface import Engine, Stats
from batchgen.formats.writers.encoding import json_bytes
from batchgen.formats.writers.results import outcome_of
from batchgen.job.resume.journal import Journal, is_worth_storing
from batchgen.protocol.request import ProgramCall, Request, Result


class CallRecorder:
    """An `Engine` for calls. A result is in the journal before its program sees it."""

    def __init__(self, engine: Engine, journal: Journal, start: Callable[[], None] | None) -> None:
        """`start` loads the weights, if that was put off until a call needs them."""
        self._engine, self._journal, self._start = engine, journal, start
        self._unfinished: dict[int, Request] = {}
        self._recalled: dict[int, Result] = {}

    @property
    def stats(self) -> Stats:
        return self._engine.stats

    def room(self) -> int:
        return self._engine.room()

    def submit(self, requests: Mapping[int, Request]) -> None:
        to_run = {}
        for number, request in requests.items():
            if stored := self._journal.recall(_key(request), request):
                self._recalled[number] = stored
            else:
                to_run[number] = request
        if not to_run:
            return
        if start := self._start:
            self._start = None
            start()
        self._unfinished |= to_run
        self._engine.submit(to_run)

    def poll(self) -> dict[int, Result]:
        results = self._engine.poll()
        calls = [(self._unfinished.pop(number), result) for number, result in results.items()]
        if to_store := [
            (_key(call), call, _outcome(r)) for call, r in calls if is_worth_storing(r)
        ]:
            self._journal.record(to_store)
        recalled, self._recalled = self._recalled, {}
        return recalled | results

    def abort(self, numbers: Set[int]) -> None:
        self._engine.abort(numbers)
        for number in numbers:
            self._unfinished.pop(number, None)
            self._recalled.pop(number, None)


def _key(request: Request) -> str:
    return cast(ProgramCall, request.call).key


def _outcome(result: Result) -> bytes:
    """With the fields that files leave out, since a resumed program must see the same result."""
    outcome = outcome_of(result)
    for stored, output in zip(outcome["outputs"], result.outputs, strict=True):
        stored |= {"index": output.index, "stop_reason": output.stop_reason}
    return json_bytes(outcome)
