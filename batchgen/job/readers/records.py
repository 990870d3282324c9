"""What every reader yields, and the numbered lines of text that most of them start from."""

import codecs
import functools
import io
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

from batchgen.data.errors import BatchgenError, RequestError, shown

LONGEST = 64 * 2**20  # characters
DEEPEST = 100  # levels of nesting

_PIECE = 2**20
_LINE_ENDS = ("\n", "\r")
_MARKS = {  # UTF-32's mark begins with UTF-16's, so it comes first.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Bytes that do not decode become lone surrogates, which valid text never holds.
_UNDECODED = re.compile("[\udc00-\udcff]")
_DECODED = re.compile("[^\0-\x7f\udc80-\udcff]")  # neither ASCII nor a byte that UTF-8 refused
codecs.register_error("batchgen.mark", lambda error: ("\udc00", getattr(error, "end")))  # noqa: B009


Line = tuple[int, str | None]  # its number, and its whole text or None if that is too long
Warn = Callable[[str, str], None]  # It takes a topic and a message, and warns once of each topic.


class UnreadableFile(BatchgenError):
    """The message follows the file's name, as in "is not a table"."""


class Record(NamedTuple):
    line: int | None  # where it starts, as an editor counts; in Parquet, its row
    read: Callable[[], Any]  # Gives its value or raises `RequestError`. Counting needs neither.
    size: int = 0
    start: str = ""  # of a JSON record's text
    file: str | None = None  # as in `Request`
    arrow: tuple[Any, int] | None = None  # in Parquet or Arrow: a batch as stored, and a row in it

    @classmethod
    def holding(cls, line: int | None, value: Any, size: int = 0) -> "Record":
        return cls(line, lambda: value, size)

    @classmethod
    def broken(cls, line: int, message: str, code: str) -> "Record":
        def fail() -> NoReturn:
            raise RequestError(message, code)

        return cls(line, fail)

    @classmethod
    def too_large(cls, line: int) -> "Record":
        return cls.broken(line, f"the request is over {LONGEST // 2**20} MiB", "line_too_long")


class Row(dict[str, Any]):
    """A table's row. Its columns are found in any letter case, and are never sampling fields."""


class Struct(dict[str, Any]):
    """An object in `options` that was an Arrow struct, so its keys' order and nulls are lost."""


class Piece(NamedTuple):
    """A line with its newline, or a part of a very long line."""

    line: int
    text: str
    starts_line: bool


def pieces(
    file: io.BufferedReader, encoding: str | None = None, keeps_line_ends: bool = False
) -> Iterator[Piece]:
    """Unless `encoding` or a byte order mark says otherwise, the file is UTF-8."""
    start = file.peek(4)
    encoding = encoding or next((name for m, name in _MARKS.items() if start.startswith(m)), None)
    errors = "batchgen.mark" if encoding else "surrogateescape"
    text = io.TextIOWrapper(file, encoding or "utf-8", errors, "" if keeps_line_ends else None)
    line, starts_line = 1, True
    for piece in iter(functools.partial(text.readline, _PIECE), ""):
        # Files that were joined have byte order marks at the start of later lines too.
        yield Piece(line, piece.removeprefix("\ufeff") if starts_line else piece, starts_line)
        starts_line = piece.endswith(_LINE_ENDS)
        line += starts_line


class Gathered:
    """A record's text, which is let go as soon as it is too long."""

    def __init__(self) -> None:
        self._parts: list[str] = []
        self._size = 0

    def add(self, text: str) -> None:
        self._size += len(text)
        self._parts.append(text)
        if self._size > LONGEST:
            self._parts.clear()

    def take(self) -> str | None:
        parts, self._parts = self._parts, []
        return None if self._size > LONGEST else "".join(parts)


def lines(source: Iterator[Piece]) -> Iterator[Line]:
    for line, text, _ in source:
        if text.endswith(_LINE_ENDS):
            yield line, text
            continue
        gathered = Gathered()
        gathered.add(text)
        for piece in source:
            gathered.add(piece.text)
            if piece.text.endswith(_LINE_ENDS):
                break
        yield line, gathered.take()


def with_windows_1252(source: Iterator[Line], warn: Warn) -> Iterator[Line]:
    """Spreadsheets still save in this. Once a file has shown real UTF-8, a bad byte is an error."""
    is_utf8 = None
    for line, text in source:
        if text and not text.isascii() and not is_utf8:
            is_utf8 = is_utf8 is None and bool(_DECODED.search(text))
            if not is_utf8 and (bad := _UNDECODED.search(text)):
                text = text.encode("utf-8", "surrogateescape").decode("cp1252", "surrogateescape")
                example = shown(text[max(0, bad.start() - 15) : bad.start() + 30].strip())
                warn(
                    "encoding",
                    f"The input is not UTF-8, so it is read as Windows-1252: line {line} has "
                    f"{example}. If that is garbled, pass --encoding, such as cp1251 or gbk.",
                )
        yield line, text


def decoded(text: str) -> str:
    """Raises if `text` holds bytes that were not text."""
    if "\0" in text:
        hint = "save it as UTF-8, or name its encoding, as in --encoding utf-16-le"
        raise RequestError(f"the line holds zero bytes: {hint}", "invalid_encoding")
    if not text.isascii() and (found := _UNDECODED.search(text)):
        before = text[max(0, found.start() - 20) : found.start()]
        fault = "in the file's encoding" if found[0] == "\udc00" else "UTF-8: pass --encoding"
        raise RequestError(f"a byte after {before!r} is not valid {fault}", "invalid_encoding")
    return text


def plain_records(source: Iterator[Line]) -> Iterator[Record]:
    """A prompt on each line. Its spaces are kept."""
    for line, text in source:
        if text is None:
            yield Record.too_large(line)
        elif text.strip():
            yield Record(line, functools.partial(decoded, text.removesuffix("\n")), len(text))
