"""The requests that a cluster has been given, until their results are handed back."""

import dataclasses

from batchgen.protocol.request import Request, Result


class Ledger:
    """
    Attributes:
        has_succeeded: whether any request of the job has, in this run or an earlier one.
    """

    def __init__(self) -> None:
        self.unfinished: dict[int, Request] = {}
        self.has_succeeded = False
        self._finished: dict[int, Result] = {}

    def for_worker(self, number: int) -> Request:
        """The user's data, which may be large, stays here."""
        request = self.unfinished[number]
        return dataclasses.replace(request, metadata={}) if request.metadata else request

    def finish(self, number: int, result: Result) -> None:
        if metadata := self.unfinished.pop(number).metadata:
            result = dataclasses.replace(result, metadata=metadata)
        self._finished[number] = result
        self.has_succeeded |= result.error is None

    def take_finished(self) -> dict[int, Result]:
        finished, self._finished = self._finished, {}
        return finished
