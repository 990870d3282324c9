"""CSV and TSV, as spreadsheets save them."""

import csv
import functools
import itertools
import re
from collections import Counter, deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from batchgen.data.errors import RequestError, shown
from batchgen.job.formulas import is_guarded, unguarded
from batchgen.job.readers.records import LONGEST, Line, Record, Row, UnreadableFile, Warn, decoded

_HEADER_LINES, _HEADER_CHARACTERS = 50, 2**20  # The header begins within both.
_MOST_LINES = 500_000  # in a row
_NO_DELIMITER = "\x1f"
_INNER_LINE = "\udc01"  # No decoding gives it.
_BLANK = ",; \t\r\n"
_ESCAPED = re.compile(r'\\["\\]')  # as Spark writes a quote and a backslash
_CONVERSATION = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")
_READ_AS_JSON = ("messages", "conversations")
_A_PIECE = "a piece of the broken cell above it"


class _Header(NamedTuple):
    cells: list[str]
    delimiter: str
    is_spaced: bool  # whether a space follows each delimiter
    lines: int


class _Lines:
    """Lines that can be looked at more than once before they are taken."""

    def __init__(self, source: Iterator[Line]) -> None:
        self._source, self._held = source, deque[Line]()

    def ahead(self) -> Iterator[Line]:
        """From the first line that is not taken, and as far as one row may go."""
        size = 0
        for count, item in enumerate(itertools.chain(self._held, self._read())):
            size += LONGEST + 1 if item[1] is None else len(item[1])
            if count and (size > LONGEST or count >= _MOST_LINES):
                return
            yield item

    def _read(self) -> Iterator[Line]:
        for item in self._source:
            self._held.append(item)
            yield item

    def take(self, count: int) -> list[Line]:
        return [self._held.popleft() for _ in range(count)]


def table_records(
    source: Iterator[Line], usual_delimiter: str, is_prompt: Callable[[str], bool], warn: Warn
) -> Iterator[Record]:
    """The header is the first row with a column that `is_prompt`. It decides the delimiter."""
    csv.field_size_limit(2**31 - 1)  # Records have their own limit.
    lines = _Lines(itertools.dropwhile(_is_blank, source))
    header = _find_header(lines, usual_delimiter, is_prompt, warn)
    if header is None:
        return
    is_ours = is_guarded(header.cells)
    names = _column_names([*map(unguarded, header.cells)] if is_ours else header.cells, is_prompt)
    texts = [i for i, n in enumerate(names) if is_prompt(n) and n.casefold() not in _READ_AS_JSON]
    for line, cells in _RowReader(lines, header):
        if isinstance(cells, Record):
            yield cells
        elif any(map(str.strip, cells)) and cells != header.cells:  # Joined files repeat it.
            for name in (
                names[i] for i in texts if i < len(cells) and _CONVERSATION.match(cells[i])
            ):
                warn(
                    "conversation",
                    f"In line {line}, {shown(name)} looks like a printed conversation. As a prompt "
                    "it is sent as text. For a chat, save it as JSON in a column called messages.",
                )
            own = [*map(unguarded, cells)] if is_ours else cells
            yield Record(line, functools.partial(_row, names, own), sum(map(len, cells)))


def _is_blank(line: Line) -> bool:
    return line[1] is not None and not line[1].strip(_BLANK)


def _find_header(
    lines: _Lines, usual: str, is_prompt: Callable[[str], bool], warn: Warn
) -> _Header | None:
    """Takes the lines up to the header's last."""
    top, size = list[Line](), 0
    for item in itertools.islice(lines.ahead(), _HEADER_LINES + 1):
        top.append(item)
        size += len(item[1] or "")
        if size > _HEADER_CHARACTERS:
            break
    passed, index = list[_Header](), 0
    while index < len(top):
        row, is_header = _read_header(top[index:], usual, is_prompt)
        if is_header and sum(map(bool, row.cells)) == 1 < len(row.cells):  # A title, "Prompt"?
            below = list(itertools.dropwhile(_is_blank, top[index + 1 :]))
            is_header = not (below and _read_header(below, usual, is_prompt)[1])
        if is_header:
            if passed:
                found = f"Line {top[index][0]} is taken for the header, {shown(row.cells)}"
                warn("header", f"{found}. Those above it are skipped.")
            lines.take(index + row.lines)
            return row
        passed.append(row)
        index += row.lines  # A cell's later lines are never a header.
    if passed:
        raise _no_prompt_column(passed)
    return None


def _read_header(
    top: list[Line], usual: str, is_prompt: Callable[[str], bool]
) -> tuple[_Header, bool]:
    """The first row by its likeliest delimiter, and whether it can be the header."""
    texts, readings = [text or "?" for _, text in top], []
    for delimiter in dict.fromkeys((usual, ",", ";", "\t", "|")):
        is_spaced = texts[0].count(delimiter + " ") == texts[0].count(delimiter) > 0
        reader = csv.reader(texts, delimiter=delimiter, skipinitialspace=is_spaced)
        cells = next(reader)
        if len(cells) <= 1:  # With one column, any comma in a row belongs to the prompt.
            delimiter, is_spaced = _NO_DELIMITER, False
        readings.append(_Header(cells, delimiter, is_spaced, reader.line_num))
    readings.sort(key=lambda reading: -len(reading.cells))
    for reading in readings:
        if any(is_prompt(cell.strip()) for cell in reading.cells):
            return reading, True
    return max(readings, key=lambda reading: reading.lines), False


def _no_prompt_column(rows: list[_Header]) -> UnreadableFile:
    """The columns are likely to be the first of the fullest rows that have the usual shape."""
    shapes = Counter((len(row.cells), row.delimiter) for row in rows if any(row.cells))
    usual = max(shapes, key=lambda shape: shapes[shape], default=None)
    alike = [row.cells for row in rows if (len(row.cells), row.delimiter) == usual]
    cells = max(alike, key=lambda cells: sum(map(bool, cells)), default=[])
    try:
        found = ", ".join(shown(decoded(cell)) for cell in cells[:20])
    except RequestError as error:
        return UnreadableFile(f"is not a table: {error}")
    return UnreadableFile(
        f"has no column for the prompt. Its columns seem to be {found}. "
        "Name one with --prompt-field, or use them in --template."
    )


def _column_names(cells: list[str], is_prompt: Callable[[str], bool]) -> list[str]:
    """An unnamed column's name is empty."""
    names, seen = [], set()
    for number, cell in enumerate(cells, 1):
        name = cell.strip()
        if name and name.casefold() in seen:
            if is_prompt(name):
                raise UnreadableFile(f"has two columns called {shown(name)}")
            name += f" (column {number})"
        names.append(name)
        seen.add(name.casefold())
    return names


class _RowReader:
    """Gives each row's cells, or the failure of a row whose quotes are wrong.

    If the end of the broken row can be found, each of its lines fails. Otherwise reading starts
    again at the next line, and rows fail until one has the header's width.
    """

    def __init__(self, lines: _Lines, header: _Header) -> None:
        self._lines, self._header, self._width = lines, header, len(header.cells)
        self._delimiter = header.delimiter
        self._after_broken = False
        self._doubles_quotes = False  # whether a row has shown that the file is not Spark's
        # Up to this line, an open quote is known not to close properly. That keeps time linear.
        self._hopeless_until = 0
        edge = re.escape(header.delimiter)
        self._closes = re.compile(rf'"({edge}|[\r\n]|$)')
        self._opens = re.compile(rf'(^|{edge}) ?"(?!{edge}|[\r\n]|$)([^"]++|"")*+$')
        self._plain_row = re.compile(rf'((?> ?"[^"]*+"|[^"{edge}]*+)({edge}|[\r\n]*+$))*+')

    def __iter__(self) -> Iterator[tuple[int, list[str] | Record]]:
        while first := next(self._lines.ahead(), None):
            line, text = first
            if text is None:
                self._lines.take(1)
                yield line, Record.too_large(line)
                continue
            if '"' not in text and not self._header.is_spaced:  # Most rows are as plain as this.
                self._lines.take(1)
                yield line, self._unless_a_piece(line, self._split(text), False)
                continue
            cells, count = self._parse(line)
            if cells is None:
                extent = self._spark_extent(1) or self._broken_extent()
            else:
                extent = [] if self._doubles_quotes else self._spark_extent(count)
            if extent and not self._are_whole_rows(extent):
                yield from self._failures(self._lines.take(len(extent)))
                self._after_broken = False
            elif cells is None and (cells := self._literal(text)) is None:
                yield from self._failures(self._lines.take(1))
                self._after_broken = True
            else:
                self._lines.take(count)
                self._doubles_quotes = self._doubles_quotes or any('"' in cell for cell in cells)
                yield line, self._unless_a_piece(line, cells, text.count('"') % 2 == count == 1)

    def _parse(self, line: int) -> tuple[list[str] | None, int]:
        """The cells of the next row, if it has any, and its count of lines.

        `csv` takes four bytes for each character, so lines that lie wholly in a cell go round it.
        """
        header, seen, inner = self._header, list[str](), deque[str]()

        def texts() -> Iterator[str]:
            for number, more in self._lines.ahead():
                if line < number <= self._hopeless_until:
                    return
                seen.append(more or "")
                if is_inner := number > line and '"' not in seen[-1]:
                    inner.append(seen[-1])
                yield _INNER_LINE if is_inner else seen[-1]

        try:
            cells: list[str] | None = next(
                csv.reader(
                    texts(),
                    strict=True,
                    delimiter=header.delimiter,
                    skipinitialspace=header.is_spaced,
                )
            )
        except csv.Error:
            cells = None
        if cells is None or (len(seen) > 1 and self._are_whole_rows(seen)):
            self._hopeless_until = max(self._hopeless_until, line + len(seen) - 1)
            return None, 1
        if inner:
            cells = [
                re.sub(_INNER_LINE, lambda m: inner.popleft() if inner else m[0], cell)
                for cell in cells
            ]
        return cells, len(seen)

    def _split(self, text: str) -> list[str]:
        return text.split(self._delimiter) if (text := text.rstrip("\r\n")) else []

    def _are_whole_rows(self, texts: list[str]) -> bool:
        """TSV is often never quoted. Then a stray quote must not join lines that are whole rows."""
        return self._delimiter == "\t" and all(t.count("\t") == self._width - 1 for t in texts)

    def _literal(self, text: str) -> list[str] | None:
        """The cells of a line whose quotes may be mere text."""
        is_prose = self._width == 1 and text.count('"') % 2 == 0 and '\\"' not in text
        return self._split(text) if is_prose or self._delimiter == "\t" else None

    def _spark_extent(self, count: int) -> list[str]:
        """The lines of the next row, if it has a quote that is escaped with a backslash.

        A cell may also just end with a backslash. So this reading counts only if it makes sense
        of all the `count` lines that the usual one would take.
        """
        if not any('\\"' in (t or "") for _, t in itertools.islice(self._lines.ahead(), count)):
            return []
        first, row, quotes = list[str](), list[str](), 0
        for number, (_, text) in enumerate(self._lines.ahead(), 1):
            row.append(text or "")
            quotes += _ESCAPED.sub("_", row[-1]).count('"')
            if quotes % 2:
                continue
            if not self._plain_row.fullmatch(_ESCAPED.sub("_", "".join(row))):
                return []
            first, row = first or row, []
            if number >= count:
                return first if '\\"' in _ESCAPED.findall("".join(first)) else []
        return []

    def _broken_extent(self) -> list[str]:
        """The lines from one that leaves a quote open to the one that closes it, if one does."""
        extent: list[str] = []
        for _, text in self._lines.ahead():
            extent.append(text or "")
            bare = _ESCAPED.sub("_", extent[-1])
            is_odd = bare.count('"') % 2 == 1
            if len(extent) == 1 and not is_odd:
                break
            if len(extent) > 1 and is_odd:
                return extent if self._closes.search(bare) and not self._opens.search(bare) else []
        return []

    def _failures(self, lines: list[Line]) -> Iterator[tuple[int, Record]]:
        message = 'a quoted cell is not properly closed: write a " inside it as ""'
        if any('\\"' in (text or "") for _, text in lines):
            message += """, not as \\". In Spark, save with escape='"'"""
        for line, text in lines:
            if not _is_blank((line, text)):
                yield line, Record.broken(line, message, "invalid_row")
                message = _A_PIECE

    def _unless_a_piece(self, line: int, cells: list[str], is_odd: bool) -> list[str] | Record:
        if self._after_broken and cells and (len(cells) != self._width or is_odd):
            return Record.broken(line, _A_PIECE, "invalid_row")
        self._after_broken &= not cells
        return cells


def _row(names: list[str], cells: list[str]) -> Row:
    if any(map(str.strip, cells[len(names) :])):
        raise RequestError(
            f"the row has {len(cells)} cells and the header {len(names)}: "
            "put quotes around a cell that holds the delimiter",
            "invalid_row",
        )
    pairs = enumerate(itertools.zip_longest(names, cells[: len(names)], fillvalue=""), 1)
    return Row((name or f"column {n}", decoded(cell)) for n, (name, cell) in pairs if name or cell)
