"""The record that every reader yields, and the lines of text that most readers start from."""

import codecs
import functools
import io
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

from batchgen.protocol.errors import BatchgenError, RequestError

MAX_RECORD_SIZE = 64 * 2**20  # characters, or bytes in Parquet and Arrow
TOO_LARGE = f"is over {MAX_RECORD_SIZE // 2**20} MiB"
ENCODING_REMEDY = "save the file as UTF-8, or pass its --encoding, such as cp1252 or utf-16-le"

_PIECE_SIZE = 2**20  # A longer line is read in pieces, so that one over the limit is never held.
_LINE_ENDS = ("\n", "\r")
_UNDECODED = re.compile("[\udc80-\udcff]")  # what "surrogateescape" makes of an invalid byte

Line = tuple[int, str | None]  # its number, and its text or None if it is over the limit


class UnreadableFile(BatchgenError):
    """The message is written to follow the file's name, as in "is not valid Parquet"."""


class Record(NamedTuple):
    line: int | None  # where it starts, as an editor counts; in Parquet, its row
    read: Callable[[], Any]  # Parses it or raises `RequestError`. Counting records skips this.
    size: int = 0
    start: str = ""  # the first characters of a JSON record
    file: str | None = None  # set if the job has several files
    arrow: tuple[Any, int] | None = None  # in Parquet or Arrow: a record batch, and a row in it

    @classmethod
    def holding(cls, line: int | None, value: Any, size: int = 0) -> "Record":
        return cls(line, lambda: value, size)

    @classmethod
    def too_large(cls, line: int) -> "Record":
        def fail() -> NoReturn:
            raise RequestError(f"the request {TOO_LARGE}", "line_too_long")

        return cls(line, fail)


class Row(dict[str, Any]):
    """A table's row. Its columns are found in any letter case, and are never sampling fields."""


class Struct(dict[str, Any]):
    """An object in `options` that was an Arrow struct, so its keys' order and nulls are lost."""


def pieces(
    file: io.BufferedReader, encoding: str | None = None, keeps_line_ends: bool = False
) -> Iterator[str]:
    """The file's text, a line at a time. A very long line comes in several pieces."""
    is_utf16 = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    encoding = encoding or ("utf-16" if is_utf16 else "utf-8")
    text = io.TextIOWrapper(file, encoding, "surrogateescape", "" if keeps_line_ends else None)
    yield text.readline(_PIECE_SIZE).removeprefix("\ufeff")
    yield from iter(functools.partial(text.readline, _PIECE_SIZE), "")


def lines(source: Iterator[str], max_size: int) -> Iterator[Line]:
    """Joins `pieces` into numbered lines."""
    for number, text in enumerate(source, 1):
        yield number, text if text.endswith(_LINE_ENDS) else _whole_line(text, source, max_size)


def _whole_line(start: str, source: Iterator[str], max_size: int) -> str | None:
    parts, size = [start], len(start)
    for piece in source:
        size += len(piece)
        if size <= max_size:
            parts.append(piece)
        if piece.endswith(_LINE_ENDS):
            break
    return "".join(parts) if size <= max_size else None


def decoded(text: str, allows_nul: bool = False) -> str:
    """Returns `text`, unless it shows that the file is in another encoding."""
    if not text.isascii() and (found := _UNDECODED.search(text)):
        before = text[max(0, found.start() - 20) : found.start()]
        fault = f"a byte after {before!r} cannot be decoded"
    elif not allows_nul and "\0" in text:
        fault = "the line holds zero bytes"
    else:
        return text
    raise RequestError(f"{fault}: {ENCODING_REMEDY}", "invalid_encoding")


def plain_records(source: Iterator[Line]) -> Iterator[Record]:
    """A prompt on each line. Its spaces are kept."""
    for line, text in source:
        if text is None:
            yield Record.too_large(line)
            continue
        prompt = text.removeprefix("\ufeff").removesuffix("\n")  # Joined files have a BOM each.
        if prompt.strip():
            yield Record(line, functools.partial(decoded, prompt), len(text))
