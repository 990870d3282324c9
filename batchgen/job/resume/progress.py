"""What an unfinished job leaves for `batchgen status`. Resuming needs none of it.

The journal holds only results. This file adds the counts, the input's order and columns,
and the lines that failed without reaching the model. Each run writes it anew, as JSON Lines:

    {"batchgen_progress": 1, "done": 2, "failed": 1, ...}     rewritten in place, at a fixed width
    {"model": "Qwen/Qwen3-0.6B", "flat": false}
    ["739f67...", "q1", 0, 1, null, null, ["answer"], [], {"prompt": "2 + 2 =", "answer": 4}]
    {"failed": ["q2", 0, 2, null], "outcome": {...}}

An array is a `SeenRequest`. Rows of Arrow input follow their batch, which is `{"arrow": size}` and
that many bytes of an IPC stream, and give their number in it.
"""

import contextlib
import json
import logging
import os
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import msgspec

from batchgen.engine.interface import Stats
from batchgen.formats.disk import open_as_private_as, write_all
from batchgen.formats.openai.endpoints import BY_URL
from batchgen.formats.validation import validated
from batchgen.formats.writers.flat import ArrowRow, Columns, as_dict
from batchgen.formats.writers.formats import OutputFormat
from batchgen.job.resume.files import JobFiles
from batchgen.job.summary import seconds_left
from batchgen.protocol.prompt import Chat
from batchgen.protocol.request import Request, Result

log = logging.getLogger("batchgen")

FORMAT_VERSION = 1
_HEADER_BYTES = 256
_MAX_PENDING_BYTES = 2**20


@dataclass
class Counts:
    """The counts of the whole job, at the time when its journal was `journal_bytes` long."""

    done: int = 0  # the failed ones included
    failed: int = 0
    total: int | None = None
    seconds_left: int | None = None
    journal_bytes: int = 0


class SeenRequest(NamedTuple):
    key: str | None  # Release 0.3.0 gave none to a line that it could not read.
    id: str | int
    occurrence: int
    line: int | None
    file: str | None
    openai: list[Any] | None  # the API's name, and what the result repeats of the body and chat
    metadata: list[str]  # which of the columns are the user's data
    asked: Collection[str]
    columns: Columns

    def as_request(self) -> Request:
        """A request with just the fields that its result line repeats."""
        url, repeated, chat = self.openai or ("", {}, {})
        columns = as_dict(self.columns)
        return Request(
            self.id,
            Chat([], **chat),
            occurrence=self.occurrence,
            metadata={name: columns[name] for name in self.metadata},
            line=self.line,
            file=self.file,
            api=BY_URL.get(url),
            repeated=repeated,
        )


def place_of(request: Request | SeenRequest) -> str:
    """Tells the lines of a job apart, even those that have no key."""
    return json.dumps([request.id, request.occurrence, request.line, request.file])


class ProgressWriter:
    """If the file cannot be written, it is removed, and the job continues."""

    def __init__(self, files: JobFiles, counts: Counts, model: str, form: OutputFormat) -> None:
        """`counts` are those that earlier runs have reached."""
        self._path = files.progress
        self._resumed = counts
        self._stats = Stats()  # of this run
        self._began = time.perf_counter()
        self._batch: Any = None  # the latest Arrow batch that was written
        self._encoder: Any = None  # made for the first Arrow row, since pyarrow is an extra
        about = {"model": model, "flat": form.flat and form.name == "jsonl"}
        self._pending = bytearray(_header(counts) + json.dumps(about).encode() + b"\n")
        self._file: IO[bytes] | None = None
        try:
            self._file = open_as_private_as(files.journal, self._path, "xb")
        except OSError as error:
            self._give_up(error)
        self.flush()

    def add_request(
        self, request: Request, key: str, columns: Columns, asked: Collection[str]
    ) -> None:
        cells: Any = columns
        if isinstance(columns, ArrowRow):
            cells = columns.number
            if columns.batch is not self._batch:
                from batchgen.formats.writers.arrow import BatchEncoder

                self._encoder = self._encoder or BatchEncoder()
                self._batch, data = columns.batch, self._encoder.encode(columns.batch)
                self._add(b'{"arrow": %d}\n%b' % (len(data), data))
        chat = request.prompt.options if isinstance(request.prompt, Chat) else {}
        openai = request.api and [request.api.name, request.repeated, chat]
        where = request.id, request.occurrence, request.line, request.file, openai
        self._add(_any_json([key, *where, [*request.metadata], asked, cells]) + b"\n")

    def add_failure(self, request: Request, outcome: bytes) -> None:
        self._add(b'{"failed": %b, "outcome": %b}\n' % (place_of(request).encode(), outcome))

    def count(self, results: Collection[Result], journal_bytes: int) -> None:
        """Update the header, after these results have made the journal `journal_bytes` long."""
        resumed, stats = self._resumed, self._stats
        stats.count(results)
        left = seconds_left(resumed.total, resumed.done, stats, time.perf_counter() - self._began)
        done, failed = resumed.done + stats.done, resumed.failed + stats.failed
        self.flush(Counts(done, failed, resumed.total, left, journal_bytes))

    def flush(self, counts: Counts | None = None) -> None:
        pending, self._pending = self._pending, bytearray()
        if not self._file:
            return
        try:
            write_all(self._file.fileno(), pending)
            if counts:
                os.pwrite(self._file.fileno(), _header(counts), 0)
        except OSError as error:
            self._give_up(error)

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None

    def _add(self, data: bytes) -> None:
        self._pending += data
        if len(self._pending) > _MAX_PENDING_BYTES:
            self.flush()

    def _give_up(self, error: OSError) -> None:
        log.warning(
            "Cannot write %s: %s. The job continues, but until it ends `batchgen status` will "
            "export results without the input's columns.",
            self._path,
            error.strerror,
        )
        with contextlib.suppress(OSError):
            self._path.unlink()
        self.close()


def _header(counts: Counts) -> bytes:
    text = json.dumps({"batchgen_progress": FORMAT_VERSION, **vars(counts)})
    return text.ljust(_HEADER_BYTES - 1).encode() + b"\n"


class ProgressReader:
    """Reads up to the first incomplete line, which a running or killed job may have left.

    Attributes:
        counts: None if there is no file, or none that this release can read.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.model, self.is_flat = file, "", False
        self.counts: Counts | None = None
        with contextlib.suppress(ValueError, KeyError, TypeError):
            header = json.loads(file.readline(_HEADER_BYTES))
            if header["batchgen_progress"] == FORMAT_VERSION:
                about = json.loads(file.readline())
                self.model, self.is_flat = about["model"], about["flat"]
                self.counts = validated(Counts, header)
        self._start = file.tell()

    def failures(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """The `place_of` and the outcome of each line that failed and is not in the journal."""
        for item in self._items():
            if isinstance(item, dict):
                yield json.dumps(item["failed"]), item["outcome"]

    def requests(self) -> Iterator[SeenRequest]:
        rows: list[ArrowRow] = []
        decoder: Any = None
        for item in self._items():
            if isinstance(item, bytes):
                from batchgen.formats.writers import arrow

                decoder = decoder or arrow.BatchDecoder()
                rows = arrow.rows_of(decoder.decode(item))
            elif isinstance(item, list):
                item[-1] = item[-1] if isinstance(item[-1], dict) else rows[item[-1]]
                yield SeenRequest(*item)

    def _items(self) -> Iterator[Any]:
        self._file.seek(self._start)
        while self.counts and (line := self._file.readline()):
            try:
                item = json.loads(line)
            except ValueError:
                return
            if isinstance(item, dict) and (size := item.get("arrow")):
                item = self._file.read(size)
                if len(item) < size:
                    return
            yield item


def _any_json(value: object) -> bytes:
    """Only `status` reads this file, so its spelling is free, and the fastest is taken."""
    try:
        return msgspec.json.encode(value)
    except (UnicodeEncodeError, TypeError):  # a lone surrogate, or None as a key
        return json.dumps(value).encode()
