"""Where a job's records come from: its files one after another, a pipe, or `--prompt`."""

import functools
import io
import itertools
import logging
import os
import queue
import re
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from batchgen.formats.disk import stamp
from batchgen.formats.readers.arrow import arrow_records
from batchgen.formats.readers.documents import file_records
from batchgen.formats.readers.files import STDIN, InputFile, checked, public_name
from batchgen.formats.readers.jsons import json_records
from batchgen.formats.readers.listing import files_of, format_of
from batchgen.formats.readers.records import (
    ENCODING_REMEDY,
    MAX_RECORD_SIZE,
    Record,
    UnreadableFile,
    lines,
    pieces,
    plain_records,
)
from batchgen.formats.readers.tables import table_records
from batchgen.protocol.errors import BatchgenError, UsageError, brief, shown
from batchgen.protocol.options import one_of

log = logging.getLogger("batchgen")

FORMATS = ("jsonl", "json", "csv", "tsv", "text", "parquet", "arrow", "files")
_BINARY = ("parquet", "arrow")
# A file's first bytes say what it is, whatever it is called.
_COMPRESSIONS = {  # by fsspec's names
    rb"\x1f\x8b": "gzip",
    rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18": "zstd",
    rb"\xfd7zXZ": "xz",
    rb"BZh[1-9](1AY|\x17rE)": "bz2",
    rb"\x04\x22\x4d\x18": "lz4",
}
_NOT_TEXT = {
    rb"PK\x03\x04": "a zip archive or an Excel workbook: unpack it, or save it as CSV",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook: save it as CSV",
    rb"PAR1\x15": "Parquet: pass --input-format parquet",
    rb"ARROW1\0|\xff{4}": "Arrow: pass --input-format arrow",
}
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
# A pipe is read this many records ahead of the job, but never past a record of this size.
_READ_AHEAD_RECORDS = 64
_LARGE_RECORD = 2**16
_PIPE_WAIT = 0.002  # seconds, before the job goes on without the next record


@dataclass(frozen=True, kw_only=True)
class Input:
    """If there are no `prompts`, the requests are in `files`, or else on stdin."""

    prompts: tuple[str, ...] = ()
    files: tuple[str, ...] = ()  # Each is a file, a folder, a glob, a URL or `-`.
    format: str | None = None
    limit: int | None = None
    encoding: str | None = None
    allowed_folder: str | None = None  # for the images that rows name, beside the input's own
    allowed_hosts: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.format:
            one_of("--input-format", self.format, FORMATS)
        if self.allowed_folder is not None and not os.path.isdir(self.allowed_folder):
            raise UsageError(f"--allowed-local-media-path {self.allowed_folder} is not a folder")
        if self.prompts and (set(self.files) - {STDIN} or self.format or self.encoding):
            raise UsageError("give --prompt or --input-file, not both")
        if self.files.count(STDIN) > 1:
            raise UsageError("--input-file names stdin twice, and it can be read only once")
        reads_stdin = STDIN in self.files or not self.files
        if not self.prompts and reads_stdin and (sys.stdin is None or sys.stdin.isatty()):
            raise UsageError("no input: give --input-file or --prompt, or pipe JSON Lines in")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except LookupError:
            example = "such as cp1251, shift_jis or utf-16-le"
            raise UsageError(
                f"--encoding must be a text encoding, {example}; not {shown(self.encoding)}"
            ) from None

    @property
    def name(self) -> str:
        return ", ".join(map(public_name, self.files or [STDIN]))


class Source:
    """A folder or a glob is listed once, so every pass reads the same files."""

    def __init__(
        self, given: Input, is_prompt: Callable[[str], bool], own: Sequence[Path] = ()
    ) -> None:
        """`own` are files that the job has written. A folder or a glob leaves them out."""
        self._given, self._is_prompt = given, is_prompt
        arguments = () if given.prompts else given.files or (STDIN,)
        self._listings = [
            files_of(one, len(arguments) == 1, given.format, own) for one in arguments
        ]
        self._files = [file for listing in self._listings for file in listing.files]
        # Errors do not name a job's only file, so a pipe or a copy of it gives the same output.
        self._names_files = len(self._files) > 1 or any(file.is_listed for file in self._files)
        self._current: InputFile | None = None
        self._warn_once = functools.cache(log.warning)  # The files are read several times.
        binary = [file for file in self._files if self._format(file) in _BINARY]
        if given.encoding and binary == self._files:
            self.close()
            raise UsageError("--encoding is for text: Parquet and Arrow are always UTF-8")
        for file in binary:  # A pipe is copied, since these readers seek.
            file.make_repeatable()
        documents = [file for file in self._files if self._format(file) == "files"]
        self.has_documents = bool(documents)
        for file in documents:
            if not file.is_listed:
                file.make_repeatable()

    def close(self) -> None:
        for file in self._files:
            file.close()

    @property
    def repeatable(self) -> bool:
        """Whether `records` can be called more than once."""
        return all(file.repeatable for file in self._files)

    def make_repeatable(self) -> None:
        for file in self._files:
            file.make_repeatable()

    def stamps(self) -> list[object] | None:
        """Each file's name, size, time and inode. None if any is a pipe or a URL."""
        found: list[object] = [(f.name, stamp(f.status)) for f in self._files if f.status]
        return found if len(found) == len(self._files) else None

    def holds(self, path: Path) -> bool:
        other = path.stat()
        return any(file.status and os.path.samestat(file.status, other) for file in self._files)

    def require_unchanged(self, every_file: bool = True) -> None:
        """Without `every_file`, only the latest local file is checked, which is cheap."""
        if every_file:
            for listing in self._listings:
                listing.require_unchanged()
        elif self._current:
            self._current.require_unchanged()

    def records(self) -> Iterator[Record]:
        prompts = (Record.holding(None, prompt, len(prompt)) for prompt in self._given.prompts)
        in_files = itertools.chain.from_iterable(map(self._records_of, self._files))
        return itertools.islice(itertools.chain(prompts, in_files), self._given.limit)

    def records_as_they_come(self) -> Iterator[Record | None]:
        """Like `records`, with None whenever a pipe has nothing yet, so that work can go on."""
        return self.records() if self.repeatable else _read_ahead(self.records())

    def _format(self, file: InputFile) -> str:
        return self._given.format or format_of(file.name) or "jsonl"

    def _records_of(self, file: InputFile) -> Iterator[Record]:
        self._current = file
        try:
            if self._format(file) == "files":
                given = self._given
                for record in file_records(
                    file, self._path_of(file), given.encoding, given.allowed_folder
                ):
                    yield record._replace(file=file.name) if self._names_files else record
                return
            with file.open(seeks=self._format(file) in _BINARY) as content:
                records = self._parsed(file, content)
                if self._names_files:
                    records = (record._replace(file=file.name) for record in records)
                yield from records
        except UnreadableFile as error:
            raise BatchgenError(f"{file.name} {error}") from None
        except UnicodeError as error:
            message = f"{file.name} cannot be decoded ({brief(error)}): {ENCODING_REMEDY}"
            raise BatchgenError(message) from None

    def _path_of(self, file: InputFile) -> str:
        """Relative to the input, so that a folder may move. Several inputs could then clash."""
        if len(self._listings) > 1:
            return file.name
        if file.root is None:
            return os.path.basename(file.name)
        return os.path.relpath(file.name, file.root or ".")

    def _parsed(self, file: InputFile, content: io.BufferedReader) -> Iterator[Record]:
        kind, encoding = self._format(file), self._given.encoding
        max_size = sys.maxsize if file.is_output else MAX_RECORD_SIZE
        if content.peek().startswith(_LFS_POINTER):
            raise UnreadableFile("is only a pointer to its data: run `git lfs pull`")
        if compression := _marked(content, _COMPRESSIONS):
            if kind == "parquet":
                raise UnreadableFile(f"is compressed with {compression}: Parquet must be unpacked")
            from fsspec.compression import compr

            if compression not in compr:
                raise UnreadableFile(f"is compressed with {compression}: pip install {compression}")
            content = checked(file.name, compr[compression](content, mode="rb").read1)
        if kind in _BINARY:
            return arrow_records(content, kind, file.partition, self._is_prompt, max_size)
        if other := _marked(content, _NOT_TEXT):
            raise UnreadableFile(f"is {other}")
        if kind in ("jsonl", "json"):
            return json_records(pieces(content, encoding), is_limited=not file.is_output)
        text = lines(pieces(content, encoding, keeps_line_ends=kind != "text"), max_size)
        if kind == "text":
            return plain_records(text)
        delimiter = "," if kind == "csv" else "\t"
        warn = functools.partial(self._warn_once, "%s %s", file.name)
        return table_records(text, delimiter, self._is_prompt, warn, max_size, file.is_output)


def _marked(content: io.BufferedReader, marks: dict[bytes, str]) -> str | None:
    start = content.peek()
    return next((meaning for mark, meaning in marks.items() if re.match(mark, start)), None)


def _read_ahead(records: Iterator[Record]) -> Iterator[Record | None]:
    """Reads a pipe on a thread, which ends by queueing None or the error that stopped it."""
    ready = queue.Queue[Record | Exception | None](_READ_AHEAD_RECORDS)

    def read() -> None:
        try:
            for record in records:
                ready.put(record)
                if record.size > _LARGE_RECORD:
                    ready.join()
            ready.put(None)
        except Exception as error:
            ready.put(error)

    threading.Thread(target=read, daemon=True).start()
    while True:
        try:
            item = ready.get(timeout=_PIPE_WAIT)
        except queue.Empty:
            yield None
            continue
        ready.task_done()
        if isinstance(item, Exception):
            raise item
        if item is None:
            return
        yield item
