"""Runs a stream of requests on an engine, and gives the results back in order, in bounded memory.

The *window* holds every request from the oldest that has not been given back. Requests are read in
at one end while there is room, results arrive anywhere, and they leave from the other end.
"""

import time
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

from batchgen.engine.interface import Engine
from batchgen.protocol.request import (
    WINDOW_BYTES,
    Request,
    Result,
    expected_result_bytes,
    request_bytes,
    result_bytes,
)
from batchgen.protocol.sampling_params import SamplingParams

_MAX_RECALLED = 1024  # stored results to read between two polls
_MAX_READING_SECONDS = 0.1  # between two polls, so that a slow source does not idle the device

Finished = list[tuple[Request, Result]]


class ResultStore(Protocol):
    """Where results are kept from one run to the next."""

    def recall(self, request: Request) -> Result | None: ...

    def record(self, finished: Finished) -> None:
        """Called as soon as requests finish, in any order."""


@dataclass(slots=True)
class _Place:
    request: Request
    result: Result | None
    request_bytes: int
    result_bytes: int  # an estimate, until the result has come


class Window:
    def __init__(
        self,
        engine: Engine,
        flags: SamplingParams,
        store: ResultStore | None = None,
        engines: int = 1,
    ) -> None:
        """`flags` help to foresee a result's size. Each of the `engines` widens the window."""
        self._engine, self._flags, self._store = engine, flags, store
        self._spare_bytes = engines * WINDOW_BYTES
        self._places: dict[int, _Place] = {}  # by position in the stream
        self._oldest = 0

    def run(
        self, requests: Iterable[Request | None], on_poll: Callable[[], object] = lambda: None
    ) -> Generator[Finished, None, None]:
        """Yields blocks of results. A `None` among `requests` means that the next has not come."""
        source, has_more = iter(requests), True
        while has_more or self._places:
            if has_more:
                has_more = self._read(source)
            self._store_results(self._engine.poll())
            on_poll()
            if finished := self._take_finished():
                yield finished

    def _read(self, source: Iterator[Request | None]) -> bool:
        """Submit as many requests as the engine has room for. Returns whether there may be more."""
        room, deadline = self._engine.room(), time.monotonic() + _MAX_READING_SECONDS
        block: dict[int, Request] = {}
        recalled, has_more = 0, True
        while len(block) < room and recalled < _MAX_RECALLED and self._spare_bytes > 0:
            try:
                request = next(source)
            except StopIteration:
                has_more = False
                break
            if request is None:
                break
            number = self._oldest + len(self._places)
            expected = expected_result_bytes(request, self._flags)
            place = self._places[number] = _Place(request, None, request_bytes(request), expected)
            self._spare_bytes -= place.request_bytes + expected
            if self._store and (stored := self._store.recall(request)):
                self._fill(place, stored)
                recalled += 1
            else:
                block[number] = request
            if time.monotonic() > deadline:
                break
        if block:
            self._engine.submit(block)
        return has_more

    def _store_results(self, results: dict[int, Result]) -> None:
        for number, result in results.items():
            self._fill(self._places[number], result)
        if self._store and results:
            self._store.record([(self._places[n].request, one) for n, one in results.items()])

    def _fill(self, place: _Place, result: Result) -> None:
        size = result_bytes(result)
        self._spare_bytes += place.result_bytes - size
        place.result, place.result_bytes = result, size

    def _take_finished(self) -> Finished:
        finished = []
        while (place := self._places.get(self._oldest)) and place.result:
            del self._places[self._oldest]
            self._oldest += 1
            self._spare_bytes += place.request_bytes + place.result_bytes
            finished.append((place.request, place.result))
        return finished
