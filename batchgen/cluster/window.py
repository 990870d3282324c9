"""The requests from the oldest unwritten one on. This is all that the driver holds of a job."""

import dataclasses
import pickle
from collections.abc import Iterator
from dataclasses import dataclass

from batchgen.data.request import (
    EXPECTED_OUTPUT_TOKENS,
    LOGPROB_BYTES,
    WINDOW_BYTES,
    Request,
    Result,
    ResultStore,
    Tally,
    request_bytes,
)
from batchgen.data.sampling_params import SamplingParams, given

_UNPICKLED = 4  # about how much larger a result is in memory


@dataclass(slots=True)
class _PendingRequest:
    request: Request
    size: int  # of its result, or of the result that is expected
    result: Result | None = None


class Window:
    """Requests are numbered as they come."""

    def __init__(
        self, tally: Tally, result_store: ResultStore | None, workers: int, flags: SamplingParams
    ) -> None:
        self._tally, self._result_store, self._flags = tally, result_store, given(flags)
        self.has_succeeded = False  # with any request, in this run or an earlier one
        self._entries: dict[int, _PendingRequest] = {}
        self._oldest, self._spare_bytes = 0, workers * WINDOW_BYTES

    def __bool__(self) -> bool:
        return bool(self._entries)

    @property
    def has_room(self) -> bool:
        return self._spare_bytes > 0

    @property
    def has_next(self) -> bool:
        return bool(self._entries) and self._entries[self._oldest].result is not None

    def add(self, request: Request) -> int | None:
        """Its number, or None if its result is known from an earlier run."""
        number = self._oldest + len(self._entries)
        known = self._result_store.recall(request) if self._result_store else None
        self.has_succeeded |= known is not None
        size = _UNPICKLED * len(pickle.dumps(known)) if known else self._expected_size(request)
        self._entries[number] = _PendingRequest(request, size, known)
        self._spare_bytes -= size + request_bytes(request)
        return None if known else number

    def lend(self, number: int) -> Request:
        """The request as a worker needs it. The user's data, which may be large, stays here."""
        request = self._entries[number].request
        return dataclasses.replace(request, metadata={}) if request.metadata else request

    def finish(self, number: int, result: Result, pickled_bytes: int) -> None:
        entry = self._entries[number]
        if entry.request.metadata:
            result = dataclasses.replace(result, metadata=entry.request.metadata)
        entry.result = result
        self._spare_bytes += entry.size - _UNPICKLED * pickled_bytes
        entry.size = _UNPICKLED * pickled_bytes
        self.has_succeeded |= result.error is None
        self._tally.done += 1
        self._tally.failed += result.error is not None
        if self._result_store:
            self._result_store.record(entry.request, result)

    def take(self, most: int) -> Iterator[tuple[Request, Result]]:
        """The results that are next in order."""
        for _ in range(most):
            entry = self._entries.get(self._oldest)
            if entry is None or entry.result is None:
                return
            del self._entries[self._oldest]
            self._oldest += 1
            self._spare_bytes += entry.size + request_bytes(entry.request)
            yield entry.request, entry.result

    def _expected_size(self, request: Request) -> int:
        """Only logprobs can be large. The driver has no tokenizer, so it guesses at the tokens."""
        values = self._flags | given(request.params)
        prompt = values.get("logprobs" if request.echo else "prompt_logprobs", -1) + 1
        output = values.get("n", 1) * (values.get("logprobs", -1) + 1)
        return int(LOGPROB_BYTES * (prompt * request.size // 4 + output * EXPECTED_OUTPUT_TOKENS))
