"""CSV and TSV, as spreadsheets save them."""

import csv
import functools
import itertools
import logging
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from batchgen.data.errors import BatchgenError, RequestError, shown
from batchgen.job.readers.records import (
    LONGEST,
    Line,
    Piece,
    Record,
    Row,
    decoded,
    lines,
    with_windows_1252,
)

log = logging.getLogger("batchgen")

_HEADER_WITHIN = 50  # lines
_NO_DELIMITER = "\x1f"


class _Header(NamedTuple):
    cells: list[str]
    dialect: dict[str, Any]
    lines: int


def table_records(
    source: Iterator[Piece], usual_delimiter: str, is_prompt: Callable[[str], bool]
) -> Iterator[Record]:
    """The header is the first row with a column that `is_prompt`. It decides the delimiter."""
    csv.field_size_limit(2**31 - 1)  # Records have their own limit.
    header, rest = _find_header(with_windows_1252(lines(source)), usual_delimiter, is_prompt)
    if header is None:
        return
    names = _column_names(header.cells, is_prompt)
    for line, cells in _rows(rest, header):
        if isinstance(cells, Record):
            yield cells
        elif any(map(str.strip, cells)) and cells != header.cells:  # Joined files repeat it.
            yield Record(line, functools.partial(_row, names, cells), sum(map(len, cells)))


def _find_header(
    source: Iterator[Line], usual: str, is_prompt: Callable[[str], bool]
) -> tuple[_Header | None, Iterator[Line]]:
    """The header, and the lines after it."""
    filled = (item for item in source if item[1] is None or item[1].strip(",; \t\n"))
    first = next(filled, None)
    top = [first, *itertools.islice(source, _HEADER_WITHIN)] if first else []
    passed: list[list[str]] = []
    for index, (line, _) in enumerate(top):
        header, widest = _read_header(top[index:], usual, is_prompt)
        if header and sum(map(bool, widest)) == 1 < len(widest):  # This may be a title, "Prompt".
            below = next(
                (i for i in range(index + 1, len(top)) if (top[i][1] or "").strip(",; \t\n")), 0
            )
            header = None if below and _read_header(top[below:], usual, is_prompt)[0] else header
        if header:
            if passed:
                found = shown(header.cells)
                log.warning(
                    "Line %s is taken for the header, %s. Those above it are skipped.", line, found
                )
            return header, itertools.chain(top[index + header.lines :], source)
        passed.append(widest)
    if not passed:
        return None, source
    try:
        widest = max(passed, key=lambda cells: sum(map(bool, cells)))
        found = ", ".join(shown(decoded(cell)) for cell in widest[:20])
    except RequestError as error:
        raise BatchgenError(f"the input is not a table: {error}") from None
    raise BatchgenError(
        f"the table has no column for the prompt. Its columns seem to be {found}. "
        "Name one with --prompt-field, or use them in --template."
    )


def _read_header(
    top: list[Line], usual: str, is_prompt: Callable[[str], bool]
) -> tuple[_Header | None, list[str]]:
    """The first row as a header if it can be one, and its cells by the likeliest delimiter."""
    texts, readings = [text or "?" for _, text in top], []
    for delimiter in (usual, ",", ";", "\t", "|"):
        spaced = texts[0].count(delimiter + " ") == texts[0].count(delimiter) > 0
        dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": spaced}
        reader = csv.reader(texts, **dialect)
        cells = next(reader)
        # With one column, any comma in a row belongs to the prompt.
        readings.append(
            _Header(
                cells, dialect if len(cells) > 1 else {"delimiter": _NO_DELIMITER}, reader.line_num
            )
        )
    readings.sort(key=lambda reading: -len(reading.cells))
    header = next((r for r in readings if any(is_prompt(cell.strip()) for cell in r.cells)), None)
    return header, (header or readings[0]).cells


def _column_names(cells: list[str], is_prompt: Callable[[str], bool]) -> list[str]:
    """An unnamed column's name is empty."""
    names: list[str] = []
    for number, cell in enumerate(cells, 1):
        name = cell.strip()
        if name and name.casefold() in map(str.casefold, names):
            if is_prompt(name):
                raise BatchgenError(f"the table has two columns called {shown(name)}")
            name += f" (column {number})"
        names.append(name)
    return names


def _rows(source: Iterator[Line], header: _Header) -> Iterator[tuple[int, list[str] | Record]]:
    """After a quote that is never properly closed, reading starts again at the next line.

    That may be inside the broken cell, so rows fail until one has the header's width.
    """
    again: deque[Line] = deque()
    taken: list[Line] = []

    def texts() -> Iterator[str]:
        size = 0
        while item := again.popleft() if again else next(source, None):
            taken.append(item)
            size += LONGEST + 1 if item[1] is None else len(item[1])
            if item[1] is None or size > LONGEST:
                raise OverflowError
            yield item[1]

    delimiter, width, after_broken = header.dialect["delimiter"], len(header.cells), False
    while True:
        taken.clear()
        try:
            cells = next(csv.reader(texts(), strict=True, **header.dialect), None)
        except (csv.Error, OverflowError):
            cells = None
        if not taken:
            return
        line, text = taken[0]
        # TSV is often never quoted. Then a stray quote must not join lines that are whole rows.
        whole = (delimiter == "\t" and (t or "").count("\t") == width - 1 for _, t in taken)
        if cells is None or (len(taken) > 1 and all(whole)):
            again.extendleft(reversed(taken[1:]))
            literal = delimiter == "\t" or (width == 1 and (text or "").count('"') % 2 == 0)
            cells = text.removesuffix("\n").split(delimiter) if text and literal else None
        if text is None:
            yield line, Record.too_large(line)
        elif cells is None:
            after_broken = True
            message = 'a quoted cell is not properly closed: write a " inside it as ""'
            yield line, Record.broken(line, message, "invalid_row")
        elif (
            after_broken
            and cells
            and (len(cells) != width or text.count('"') % 2 == len(taken) == 1)
        ):
            yield line, Record.broken(line, "a piece of the broken cell above it", "invalid_row")
        else:
            after_broken &= not cells
            yield line, cells


def _row(names: list[str], cells: list[str]) -> Row:
    if any(map(str.strip, cells[len(names) :])):
        raise RequestError(
            f"the row has {len(cells)} cells and the header {len(names)}: "
            "put quotes around a cell that holds the delimiter",
            "invalid_row",
        )
    pairs = enumerate(itertools.zip_longest(names, cells[: len(names)], fillvalue=""), 1)
    return Row((name or f"column {n}", decoded(cell)) for n, (name, cell) in pairs if name or cell)
