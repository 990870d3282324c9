"""Where a job's records come from: a file, a pipe, or `--prompt`."""

import contextlib
import gzip
import io
import itertools
import os
import queue
import stat
import sys
import tempfile
import threading
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from batchgen.data.errors import BatchgenError, UsageError, brief
from batchgen.data.options import one_of
from batchgen.job.disk import stamp, write_all, writing
from batchgen.job.readers.arrow import parquet_records
from batchgen.job.readers.jsons import json_records
from batchgen.job.readers.records import Record, pieces, plain_records
from batchgen.job.readers.tables import table_records

FORMATS = ("jsonl", "json", "csv", "tsv", "text", "parquet")
_BY_SUFFIX = {".csv": "csv", ".tsv": "tsv", ".tab": "tsv", ".txt": "text"}
_UNREADABLE = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh91AY": "compressed with bzip2",
}


@dataclass(frozen=True, kw_only=True)
class Input:
    """If there are no `prompts`, the requests are in `file`, or else on stdin."""

    prompts: tuple[str, ...] = ()
    file: Path | None = None
    format: str | None = None
    limit: int | None = None

    def __post_init__(self) -> None:
        if self.format:
            one_of("--input-format", self.format, FORMATS)
        if self.prompts and (self.file or self.format):
            raise UsageError("give --prompt or --input-file, not both")
        if not self.prompts and not self.file and (sys.stdin is None or sys.stdin.isatty()):
            raise UsageError("no input: give --input-file or --prompt, or pipe JSON Lines in")


class Source:
    """Attributes:
    status: of the file as it was opened, or None for a pipe or `--prompt`.
    repeatable: whether `records` can be called more than once.
    """

    def __init__(self, given: Input, is_prompt: Callable[[str], bool]) -> None:
        self._given, self._is_prompt = given, is_prompt
        self._name = given.file or "stdin"
        suffixes = Path(given.file.name.lower().removesuffix(".gz")) if given.file else Path()
        fallback = "parquet" if suffixes.suffix == ".parquet" else "jsonl"
        self._format = given.format or _BY_SUFFIX.get(suffixes.suffix, fallback)
        self.status: os.stat_result | None = None
        self.repeatable, self._descriptor, self._start = True, -1, 0
        if not given.prompts:
            with (
                self._named_errors(),
                open(given.file or os.dup(sys.stdin.fileno()), "rb", 0) as file,
            ):
                self._descriptor = os.dup(file.fileno())
                status = os.fstat(self._descriptor)
                self.repeatable = stat.S_ISREG(status.st_mode)
                if self.repeatable:
                    self.status, self._start = status, file.tell()

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)

    def make_repeatable(self) -> None:
        """Read a pipe into a temporary file: to its end, or as far as `limit` needs."""
        if self.repeatable:
            return
        pipe, look_at = self._descriptor, 1
        with (
            writing("a temporary copy of the input"),
            tempfile.TemporaryFile() as copy,
            open(pipe, "rb", 0) as source,
        ):
            self._descriptor, self.repeatable = os.dup(copy.fileno()), True
            size = 0
            while chunk := source.read(2**20):
                os.lseek(self._descriptor, size, os.SEEK_SET)
                write_all(self._descriptor, chunk)
                size += len(chunk)
                if self._given.limit is not None and size >= look_at:
                    look_at = 2 * size
                    with contextlib.suppress(BatchgenError):  # Part of a file may not be readable.
                        past = itertools.islice(self._all_records(), self._given.limit + 1, None)
                        if next(past, None):
                            return

    def require_unchanged(self) -> None:
        if self.status and stamp(self.status) != stamp(os.fstat(self._descriptor)):
            raise BatchgenError(f"{self._name} changed while it was being read")

    def records(self) -> Iterator[Record]:
        if self._format == "parquet":
            self.make_repeatable()
        return itertools.islice(self._all_records(), self._given.limit)

    def records_as_they_come(self) -> Iterator[Record | None]:
        """Like `records`, with None whenever a pipe has nothing yet, so that work can go on."""
        records = self.records()
        return records if self.repeatable else _read_ahead(records)

    def _all_records(self) -> Iterator[Record]:
        if self._given.prompts:
            yield from (Record.holding(None, prompt, len(prompt)) for prompt in self._given.prompts)
            return
        with self._named_errors(), open(os.dup(self._descriptor), "rb") as file:
            if self.repeatable:
                file.seek(self._start)
            start = file.peek(8)
            if kind := next((k for mark, k in _UNREADABLE.items() if start.startswith(mark)), None):
                raise BatchgenError(
                    f"{self._name} is {kind}: save it as JSONL or CSV, plain or gzipped"
                )
            if self._format == "parquet":
                yield from parquet_records(file)
                return
            if start.startswith(b"PAR1\x15"):
                raise BatchgenError(f"{self._name} is Parquet: pass --input-format parquet")
            zipped = start.startswith(b"\x1f\x8b")
            text = pieces(cast(io.BufferedReader, gzip.GzipFile(fileobj=file)) if zipped else file)
            if self._format in ("csv", "tsv"):
                yield from table_records(
                    text, "," if self._format == "csv" else "\t", self._is_prompt
                )
            else:
                yield from plain_records(text) if self._format == "text" else json_records(text)

    @contextlib.contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError, zlib.error) as error:
            cause = getattr(error, "strerror", None) or brief(error)
            raise BatchgenError(f"cannot read {self._name}: {cause}") from None


def _read_ahead(records: Iterator[Record]) -> Iterator[Record | None]:
    ready: queue.Queue[Any] = queue.Queue(64)

    def read() -> None:
        try:
            for record in records:
                ready.put(record)
            ready.put(StopIteration())
        except Exception as error:  # It is raised again in the job's own thread.
            ready.put(error)

    threading.Thread(target=read, daemon=True).start()
    while True:
        try:
            item = ready.get(timeout=0.002)
        except queue.Empty:
            item = None
        if isinstance(item, StopIteration):
            return
        if isinstance(item, Exception):
            raise item
        yield item
