"""Makes an engine resumable: no request runs twice, and every result is stored as it finishes."""

import dataclasses
import itertools
import sys
from collections.abc import Mapping, Set

from batchgen.engine.interface import Engine, Stats
from batchgen.formats.writers.encoding import json_bytes
from batchgen.formats.writers.results import outcome_of
from batchgen.job.draft_file import drafts_of
from batchgen.job.reader import InputLine
from batchgen.job.resume.journal import Journal, is_worth_storing
from batchgen.job.resume.progress import ProgressWriter
from batchgen.protocol.request import Request, Result

_MAX_EXTRA_ROOM = 1024  # requests
_MAX_RECALLED_BYTES = 2**23  # of the journal, between two polls


class Recorder:
    """An `Engine` that answers from the journal where it can, and otherwise asks `engine`."""

    def __init__(
        self, engine: Engine, journal: Journal, progress: ProgressWriter, stores: bool = True
    ) -> None:
        """Unless it `stores` results, it keeps them only for `status`, as it does failures."""
        self._stores = stores
        self._engine = engine
        self._journal = journal
        self._progress = progress
        self._numbers = itertools.count()
        self._unfinished: dict[int, InputLine] = {}
        self._recalled: dict[int, Result] = {}
        self._extra_room = 0
        self._max_room = sys.maxsize
        if journal.entries:  # Stored results may be far larger than the caller expects.
            self._max_room = max(1, _MAX_RECALLED_BYTES * journal.entries // journal.size)

    @property
    def stats(self) -> Stats:
        return self._engine.stats

    def add(self, line: InputLine) -> None:
        """Call this for each line before it is submitted. Lines are numbered in order, from 0."""
        self._unfinished[next(self._numbers)] = line
        self._progress.add_request(line.request, line.key, line.columns, line.asked)

    def room(self) -> int:
        """Stored results take no room in the engine, so more is read where there are many."""
        room = self._engine.room()
        return min(room + self._extra_room, self._max_room) if room else 0

    def submit(self, requests: Mapping[int, Request]) -> None:
        to_run = {}
        for number, request in requests.items():
            key = self._unfinished[number].key
            if stored := self._journal.recall(key, request):
                self._recalled[number] = stored
                del self._unfinished[number]
            elif cut := self._journal.outdated_outcome(key, request):
                to_run[number] = dataclasses.replace(request, drafts=drafts_of(cut))
            else:
                to_run[number] = request
        self._extra_room = min(len(requests) - len(to_run), _MAX_EXTRA_ROOM)
        self._progress.flush()  # `status` must find a request before it finds the result.
        if to_run:
            self._engine.submit(to_run)

    def poll(self) -> dict[int, Result]:
        if results := self._engine.poll():
            self._record(results)
        self._journal.sync()
        recalled, self._recalled = self._recalled, {}
        return recalled | results

    def abort(self, numbers: Set[int]) -> None:
        self._engine.abort(numbers)
        for number in numbers:
            self._unfinished.pop(number, None)
            self._recalled.pop(number, None)

    def _record(self, results: dict[int, Result]) -> None:
        to_store = []
        for number, result in results.items():
            line = self._unfinished.pop(number)
            line.outcome = json_bytes(outcome_of(result))
            if self._stores and is_worth_storing(result):
                to_store.append((line.key, line.request, line.outcome))
            else:
                self._progress.add_failure(line.request, line.outcome)
        self._journal.record(to_store)
        self._progress.count(results.values(), self._journal.size)
