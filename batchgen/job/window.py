"""Runs a stream of requests on an engine, and yields the results in order, in bounded memory.

The *window* holds every request from the oldest one that has not been yielded. Requests enter at
one end while there is room, results arrive anywhere, and finished requests leave at the other end.
The engine knows each request by its position in the stream, counted from 0.
"""

import math
import time
from collections.abc import Callable, Generator, Iterable, Iterator

from msgspec import Struct

from batchgen.engine.interface import Engine
from batchgen.protocol.request import Request, Result
from batchgen.protocol.sampling_params import SamplingParams
from batchgen.protocol.sizes import WINDOW_BYTES, expected_result_bytes, request_bytes, result_bytes

_MAX_READING_SECONDS = 0.1  # between two polls, so that a slow source does not idle the device
# Of the input's lines, between two polls. Results that come together are encoded together, and the
# window does not count those copies.
_MAX_READING_BYTES = 2**22
_MAX_BLOCK_BYTES = 2**21  # The consumer may copy a whole block as it encodes it.

Finished = list[tuple[Request, Result]]


class _WindowSlot(Struct):
    request: Request
    request_bytes: int = 0
    result_bytes: int = 0  # an estimate, until the result has come
    result: Result | None = None


class Window:
    def __init__(self, engine: Engine, flags: SamplingParams, width: float = 1) -> None:
        """`flags` help to estimate a result's size. It may hold `width` times `WINDOW_BYTES`."""
        self._engine = engine
        self._flags = flags
        self._spare_bytes = width * WINDOW_BYTES
        self._is_bounded = width < math.inf  # If not, nothing is measured.
        self._max_reading_bytes = width * _MAX_READING_BYTES
        self._slots: dict[int, _WindowSlot] = {}  # by position
        self._oldest = 0

    def run(
        self, requests: Iterable[Request | None], on_poll: Callable[[], object] = lambda: None
    ) -> Generator[Finished, None, None]:
        """Yields blocks of results. A `None` among `requests` means that the next has not come."""
        source, has_more = iter(requests), True
        while has_more or self._slots:
            if has_more:
                has_more = self._read(source)
            self._fill(self._engine.poll())
            on_poll()
            yield from iter(self._take_finished, [])

    def _read(self, source: Iterator[Request | None]) -> bool:
        """Submit as many requests as there is room for. Returns whether there may be more."""
        room, deadline = self._engine.room(), time.monotonic() + _MAX_READING_SECONDS
        block: dict[int, Request] = {}
        has_more, bytes_read = True, 0
        while len(block) < room and self._spare_bytes > 0:
            try:
                request = next(source)
            except StopIteration:
                has_more = False
                break
            if request is None:
                break
            position = self._oldest + len(self._slots)
            slot = self._slots[position] = _WindowSlot(request)
            if self._is_bounded:
                slot.request_bytes = request_bytes(request)
                slot.result_bytes = expected_result_bytes(request, self._flags)
                self._spare_bytes -= slot.request_bytes + slot.result_bytes
            block[position] = request
            bytes_read += request.size
            if bytes_read >= self._max_reading_bytes or time.monotonic() > deadline:
                break
        if block:
            self._engine.submit(block)
        return has_more

    def _fill(self, results: dict[int, Result]) -> None:
        for position, result in results.items():
            slot = self._slots[position]
            slot.result = result
            if self._is_bounded:
                expected, slot.result_bytes = slot.result_bytes, result_bytes(result)
                self._spare_bytes += expected - slot.result_bytes

    def _take_finished(self) -> Finished:
        block, size = [], 0
        while size < _MAX_BLOCK_BYTES and (slot := self._slots.get(self._oldest)) and slot.result:
            del self._slots[self._oldest]
            self._oldest += 1
            size += slot.request_bytes + slot.result_bytes
            block.append((slot.request, slot.result))
        self._spare_bytes += size
        return block
