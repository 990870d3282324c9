"""The passes that a job makes over its input: to count it, to survey it, and to run it."""

import functools
import itertools
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from batchgen.cluster.protocol import Description
from batchgen.formats.readers.records import Record
from batchgen.formats.readers.source import Source
from batchgen.formats.writers.flat import ArrowRow, Columns, asked_by
from batchgen.formats.writers.formats import OutputWriter
from batchgen.job.config import Job
from batchgen.job.draft_file import DraftFile
from batchgen.job.request_parser import RequestParser
from batchgen.job.resume.journal import key_of
from batchgen.job.shards import WHOLE_INPUT, InputHasher
from batchgen.job.url_secrets import hide_in_batch, hide_in_columns
from batchgen.protocol.errors import RequestError
from batchgen.protocol.prompt import Chat
from batchgen.protocol.request import Request
from batchgen.protocol.sampling_params import given

log = logging.getLogger("batchgen")


def count_requests(job: Job, source: Source) -> int | None:
    """None for a pipe. This pass also refuses an unreadable file before the weights load."""
    if not source.has_documents:
        job.rows.require_varied_prompts()
    if not source.repeatable:
        return None
    count = 0
    for count, record in enumerate(source.records(), 1):
        if count == 1:
            _parser_for(job).check_templates(record)
    return (job.shard or WHOLE_INPUT).share_of(count)


def read_requests(job: Job, source: Source) -> Iterator[Request]:
    """Other shards' lines are parsed too, since a request depends on the ids before it."""
    shard = job.shard or WHOLE_INPUT
    requests = map(_parser_for(job), source.records())
    return itertools.islice(requests, shard.index, None, shard.count)


def _parser_for(job: Job) -> RequestParser:
    return RequestParser(job.rows, job.options, given(job.flags), job.input)


@dataclass
class InputLine:
    request: Request
    columns: Columns  # the line as it was read, which a flat output repeats
    asked: list[str]  # the result columns that its options ask for
    outcome: bytes = b""  # its result's JSON, once that has been encoded for the journal

    @functools.cached_property
    def key(self) -> str:
        return key_of(self.request)


class LineReader:
    """The pass that feeds the engine. If the job is a shard, `hasher` sees every shard's lines."""

    def __init__(self, job: Job, drafts: DraftFile | None, model: Description) -> None:
        self._parser = _parser_for(job)
        self._shard = job.shard or WHOLE_INPUT
        self._prompt_field = job.rows.prompt_field or "prompt"
        self._drafts = drafts
        self._suggests_chat = model.has_chat_template and job.options.convert != "embed"
        self.hasher = InputHasher() if job.shard else None

        self._flags = vars(job.options) | vars(job.rows) | given(job.flags)
        self._layout = job.output_format.layout
        self._last_fields: dict[str, Any] = {}
        self._last_asked = asked_by(self._flags, self._layout)

        self.has_images = False  # whether any line so far has
        self._rows = job.rows
        self._read_batch: Any = None  # the latest of Arrow input,
        self._public_batch: Any = None  # and the same without the secrets in its images' URLs
        self._batch: Any = None
        self._own_rows: dict[int, ArrowRow] = {}  # by their number in `_batch`

    def lines(self, source: Source, writer: OutputWriter) -> Iterator[InputLine | None]:
        """Yields this shard's lines, and None whenever a pipe has nothing yet."""
        shard, drafts, positions = self._shard, self._drafts, itertools.count()
        for record in source.records_as_they_come():
            if record is None:
                yield None
                continue
            is_ours = next(positions) % shard.count == shard.index
            line = self._parse(record)
            if line.request.images:
                self.has_images = True
            writer.expect(line.columns, line.asked)  # Every shard's table gets the same columns.
            if self.hasher:
                self.hasher.add(line.request, line.key)
            # A draft file must meet all the requests that made it, so that repeated ids pair up.
            if drafts and (is_ours or drafts.shard != shard):
                line.request = drafts.attach(line.request)
            if not is_ours:
                continue
            if isinstance(line.columns, ArrowRow):
                line.columns = self._without_other_shards(line.columns)
            if self._suggests_chat and isinstance(line.request.prompt, str):
                self._suggests_chat = False
                log.info("Prompts: raw text. To apply the model's chat template, pass --chat.")
            yield line

    def _parse(self, record: Record) -> InputLine:
        """The columns share their objects with the request, so they take little more memory."""
        if record.arrow:
            request = self._parser(record)
            batch, number = record.arrow
            if batch is not self._read_batch:
                self._read_batch, self._public_batch = batch, hide_in_batch(batch, self._rows)
            return InputLine(
                request, ArrowRow(self._public_batch, number, 0), self._asked_by(request)
            )
        value: Any = None

        def read() -> Any:
            nonlocal value
            value = record.read()
            return value

        request = self._parser(Record(record.line, read, *record[2:]))
        if isinstance(value, str):
            value = {self._prompt_field: value}
        if not isinstance(value, dict):  # A broken OpenAI line still needs an id.
            value = {"custom_id": request.id, "body": None} if request.api else {}
        if request.images or isinstance(request.prompt, RequestError):
            value = hide_in_columns(value, self._rows)
        return InputLine(request, value, self._asked_by(request))

    def _asked_by(self, request: Request) -> list[str]:
        """Most lines set the same fields as the line before, so the last answer is reused."""
        fields = given(request.params)
        if isinstance(request.prompt, Chat):
            fields |= request.prompt.options
        if fields != self._last_fields:
            self._last_fields = fields
            self._last_asked = asked_by(self._flags | fields, self._layout)
        return self._last_asked

    def _without_other_shards(self, row: ArrowRow) -> ArrowRow:
        """A row keeps its whole batch in memory, so this shard's rows get a batch of their own."""
        from batchgen.formats.writers import arrow  # pyarrow is an extra.

        if row.batch is not self._batch:
            self._batch = ours = row.batch
            numbers = range(row.number, len(ours), self._shard.count)
            if len(numbers) < len(ours):
                ours = arrow.gathered([row._replace(number=number) for number in numbers])
            self._own_rows = dict(zip(numbers, arrow.rows_of(ours), strict=True))
        return self._own_rows[row.number]
