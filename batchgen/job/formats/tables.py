"""CSV and TSV, as spreadsheets save them."""

import csv
import functools
import itertools
import logging
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from batchgen.errors import BatchgenError, RequestError, shown
from batchgen.job.formats.record import LONGEST, Record, Row
from batchgen.job.formats.text import Piece, decoded, lines, with_windows_1252

log = logging.getLogger("batchgen")

Line = tuple[int, str | None]

_HEADER_WITHIN = 50  # lines
_NO_DELIMITER = "\x1f"


class _Header(NamedTuple):
    cells: list[str]
    dialect: dict[str, Any]


def table_records(
    source: Iterator[Piece], usual_delimiter: str, is_prompt: Callable[[str], bool]
) -> Iterator[Record]:
    """The header is the first row with a column that `is_prompt`. It decides the delimiter."""
    csv.field_size_limit(LONGEST)
    rest = with_windows_1252(lines(source))
    header = _find_header(rest, usual_delimiter, is_prompt)
    if header is None:
        return
    names = _column_names(header.cells, is_prompt)
    for line, cells in _rows(rest, header.dialect):
        if isinstance(cells, Record):
            yield cells
        elif any(map(str.strip, cells)) and cells != header.cells:  # Joined files repeat it.
            yield Record(line, functools.partial(_row, names, cells), sum(map(len, cells)))


def _find_header(
    source: Iterator[Line], usual: str, is_prompt: Callable[[str], bool]
) -> _Header | None:
    passed: list[list[str]] = []
    filled = ((line, text or "?") for line, text in source if text is None or text.strip(",; \t\n"))
    for line, text in itertools.islice(filled, _HEADER_WITHIN):
        readings = []
        for delimiter in (usual, ",", ";", "\t", "|"):
            dialect = {"delimiter": delimiter, "skipinitialspace": delimiter + " " in text}
            readings.append(_Header(next(csv.reader([text], **dialect)), dialect))  # type: ignore[arg-type]
        readings.sort(key=lambda reading: -len(reading.cells))
        for cells, dialect in readings:
            if any(is_prompt(cell.strip()) for cell in cells):
                if passed:
                    log.warning("The header is on line %s. The lines above it are skipped.", line)
                # With one column, any comma in a row belongs to the prompt.
                return _Header(cells, dialect if len(cells) > 1 else {"delimiter": _NO_DELIMITER})
        passed.append(readings[0].cells)
    if not passed:
        return None
    try:
        widest = max(passed, key=lambda cells: sum(map(bool, cells)))
        found = ", ".join(shown(decoded(cell)) for cell in widest[:20])
    except RequestError as error:
        raise BatchgenError(f"the input is not a table: {error}") from None
    raise BatchgenError(
        f"the table has no column for the prompt. Its columns seem to be {found}. "
        "Name one with --prompt-field, or use them in --template."
    )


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


def _rows(
    source: Iterator[Line], dialect: dict[str, Any]
) -> Iterator[tuple[int, list[str] | Record]]:
    """After a quote that is never properly closed, reading starts again at the next line."""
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

    while True:
        taken.clear()
        try:
            cells = next(csv.reader(texts(), strict=True, **dialect), None)
        except (csv.Error, OverflowError):
            again.extendleft(reversed(taken[1:]))
            line, text = taken[0]
            if text is None:
                yield line, Record.too_large(line)
            elif dialect["delimiter"] in ("\t", _NO_DELIMITER):  # These are often never quoted.
                yield line, text.removesuffix("\n").split(dialect["delimiter"])
            else:
                message = 'a quoted cell is not properly closed: write a " inside it as ""'
                yield line, Record.broken(line, message, "invalid_row")
            continue
        if cells is None:
            return
        yield taken[0][0], cells


def _row(names: list[str], cells: list[str]) -> Row:
    if any(map(str.strip, cells[len(names) :])):
        raise RequestError(
            f"the row has {len(cells)} cells and the header {len(names)}: "
            "put quotes around a cell that holds the delimiter",
            "invalid_row",
        )
    pairs = enumerate(itertools.zip_longest(names, cells[: len(names)], fillvalue=""), 1)
    return Row((name or f"column {n}", decoded(cell)) for n, (name, cell) in pairs if name or cell)
