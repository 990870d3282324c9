"""The output's side of a run: what is kept of each request, from its reading to its writing.

read       `watching`    its columns are held for a flat output, and noted for `status`
finished   `record`      its result goes to the journal, in any order
next       `write`       it goes to the output, in the input's order
"""

import itertools
from collections import deque
from collections.abc import Callable
from typing import Any

from batchgen.formats.readers.records import Record
from batchgen.formats.writers.encoding import json_bytes
from batchgen.formats.writers.flat import ArrowRow, Columns, Entry, asked_by
from batchgen.formats.writers.formats import OutputWriter
from batchgen.formats.writers.results import outcome_of, result_line
from batchgen.job.resume.journal import Journal, key_of
from batchgen.job.resume.progress import Counts, ProgressWriter
from batchgen.job.rows import Rows
from batchgen.job.shards import Shard
from batchgen.protocol.options import Options
from batchgen.protocol.prompt import Chat
from batchgen.protocol.request import Request, Result
from batchgen.protocol.sampling_params import SamplingParams, given


class Recorder:
    """A `ResultStore`. A stream has no journal, and so no progress file either."""

    def __init__(
        self,
        writer: OutputWriter,
        counts: Counts,
        settings: tuple[Options, SamplingParams, Rows],
        shard: Shard | None,
        journal: Journal | None = None,
        progress: ProgressWriter | None = None,
    ) -> None:
        options, flags, rows = settings
        self._writer, self._journal, self._progress = writer, journal, progress
        self._counts = counts
        self._model, self._prompt_field = options.model, rows.prompt_field or "prompt"
        self._flags = vars(options) | vars(rows) | given(flags)
        self._asked_by_flags = asked_by(self._flags)
        self._shard = shard or Shard(0, 1)
        self._held: deque[tuple[Columns, list[str]]] = deque()
        self._batch: Any = None
        self._rows_of_batch: dict[int, ArrowRow] = {}  # this shard's, by their number in it

    def watching(self, parse: Callable[[Record], Request]) -> Callable[[Record], Request]:
        """`parse`, for one pass over the whole input."""
        is_flat, positions = self._writer.format.flat, itertools.count()

        def watched(record: Record) -> Request:
            is_ours = next(positions) % self._shard.count == self._shard.index
            request, columns = self._parsed(parse, record)
            fields = given(request.params)
            if isinstance(request.prompt, Chat):
                fields |= request.prompt.options
            asked = asked_by(self._flags | fields) if fields else self._asked_by_flags
            self._writer.expect(columns, asked)
            if is_ours:
                columns = self._own(columns) if isinstance(columns, ArrowRow) else columns
                if is_flat:
                    self._held.append((columns, asked))
                if self._progress:
                    self._progress.add_request(request, key_of(request), columns, asked)
            return request

        return watched if is_flat or self._progress else parse

    def _parsed(
        self, parse: Callable[[Record], Request], record: Record
    ) -> tuple[Request, Columns]:
        """The columns are the very objects that the request holds, so they cost little more."""
        if record.arrow:
            return parse(record), ArrowRow(*record.arrow, size=0)
        value: Any = None

        def read() -> Any:
            nonlocal value
            value = record.read()
            return value

        request = parse(record._replace(read=read))
        if isinstance(value, str):
            value = {self._prompt_field: value}
        if not isinstance(value, dict):  # A broken OpenAI line has a stand-in for its id.
            value = {"custom_id": request.id, "body": None} if request.endpoint else {}
        return request, value

    def _own(self, row: ArrowRow) -> ArrowRow:
        """The row in a batch that has none of the other shards', which would be held with it."""
        from batchgen.formats.writers import arrow

        if row.batch is not self._batch:
            self._batch = ours = row.batch
            numbers = range(row.number, len(ours), self._shard.count)
            if len(numbers) < len(ours):
                ours = arrow.gathered([row._replace(number=number) for number in numbers])
            self._rows_of_batch = dict(zip(numbers, arrow.rows_of(ours), strict=True))
        return self._rows_of_batch[row.number]

    def recall(self, request: Request) -> Result | None:
        return self._journal.recall(request) if self._journal else None

    def record(self, finished: list[tuple[Request, Result]]) -> None:
        if not (self._journal and self._progress):
            return
        self._progress.flush()  # So no result is ever there without its request.
        for request, result in finished:
            entries = self._journal.entries
            self._journal.record(request, result)
            if self._journal.entries == entries:
                self._progress.add_failure(request, json_bytes(outcome_of(result)))
            self._counts.done += 1
            self._counts.failed += result.error is not None
        self._counts.journal_bytes = self._journal.size

    def write(self, request: Request, result: Result) -> None:
        if self._writer.format.flat:
            columns, asked = self._held.popleft()
            self._writer.write(Entry(request.id, columns, outcome_of(result), asked))
        else:
            self._writer.write_bytes(result_line(request, result, self._model))

    def checkpoint(self, seconds_left: int | None) -> None:
        """Call this after every step."""
        if self._journal and self._progress:
            self._counts.seconds_left = seconds_left
            self._progress.flush(self._counts)
            self._journal.sync()

    def close(self) -> None:
        if self._progress:
            self._progress.flush(self._counts)
            self._progress.close()
