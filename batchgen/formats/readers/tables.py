"""CSV and TSV, as Python's `csv` and spreadsheets write them.

A row with too many cells fails alone. After a wrong quote nothing marks where the next row
begins, so the file is refused.
"""

import csv
import functools
import itertools
import re
import statistics
from collections.abc import Callable, Iterator
from typing import NamedTuple

from batchgen.formats.formulas import is_guarded, unguarded
from batchgen.formats.readers.records import TOO_LARGE, Line, Record, Row, UnreadableFile, decoded
from batchgen.protocol.errors import RequestError, shown

# The header begins within this many lines and characters of the top.
_MAX_HEADER_LINES = 50
_MAX_HEADER_OFFSET = 2**20
_DELIMITERS = (",", ";", "\t", "|")
_NO_DELIMITER = "\ud800"  # for a table of one column. Decoded text never holds it.
_BLANK = re.compile(r'(sep=.)?(?:""|[,;\s])*+')  # `sep=;` is Excel's note of the delimiter.


class _Candidate(NamedTuple):
    """A row near the top of the file, split at one of the delimiters."""

    cells: list[str]
    delimiter: str
    is_spaced: bool  # whether a space follows each delimiter, as in `id, prompt`
    lines: int

    @property
    def width(self) -> int:
        """Up to its last filled cell, since spreadsheets pad a title with empty ones."""
        return max((n for n, cell in enumerate(self.cells, 1) if cell.strip()), default=0)


def table_records(
    source: Iterator[Line],
    usual_delimiter: str,
    is_prompt: Callable[[str], bool],
    warn: Callable[[str], None],
    max_size: int,
    is_output: bool,
) -> Iterator[Record]:
    """`is_output` says that batchgen wrote the file, and so put a ' before each formula."""
    csv.field_size_limit(2**31 - 1)  # `max_size` is the limit.
    lines = itertools.dropwhile(lambda line: _BLANK.fullmatch(line[1]), _within_limit(source))
    top = _top_lines(lines)
    if not top:
        return
    index, header = _find_header(top, usual_delimiter, is_prompt)
    is_output = is_output and is_guarded(header.cells)
    names = _column_names([*map(unguarded, header.cells)] if is_output else header.cells, is_prompt)
    end = index + header.lines
    ends_in_lf = top[end - 1][1].endswith("\n") and not top[end - 1][1].endswith("\r\n")
    # The top's lines are dropped as they are read, since the last of them may be huge.
    below = (top.pop(end) for _ in range(len(top) - end))
    for line, cells in _rows(itertools.chain(below, lines), header, ends_in_lf, max_size):
        if not any(map(str.strip, cells)):
            continue
        if cells == header.cells and len(cells) > 1:
            warn("repeats its header in a row, which runs like any other.")
        if is_output:
            cells = [*map(unguarded, cells)]
        yield Record(line, functools.partial(_row, names, cells), sum(map(len, cells)))


def _within_limit(source: Iterator[Line]) -> Iterator[tuple[int, str]]:
    for line, text in source:
        if text is None:
            raise UnreadableFile(f"cannot be read: line {line} {TOO_LARGE}")
        yield line, text


def _top_lines(source: Iterator[tuple[int, str]]) -> list[tuple[int, str]]:
    top, size = [], 0
    for line, text in source:
        top.append((line, text))
        size += len(text)
        if len(top) > _MAX_HEADER_LINES or size > _MAX_HEADER_OFFSET:
            break
    return top


def _find_header(
    top: list[tuple[int, str]], usual_delimiter: str, is_prompt: Callable[[str], bool]
) -> tuple[int, _Candidate]:
    """The header is the first row that names the prompt's column. Only titles may precede it."""
    texts = [text for _, text in top]

    def first_row(texts: list[str]) -> tuple[list[_Candidate], _Candidate | None]:
        """Its split at each delimiter, and the widest of those that has the prompt's column."""
        splits = [_split(texts, delimiter) for delimiter in (usual_delimiter, *_DELIMITERS)]
        named = (one for one in splits if any(is_prompt(cell.strip()) for cell in one.cells))
        return splits, max(named, key=lambda one: len(one.cells), default=None)

    above: list[list[_Candidate]] = []
    index = 0
    while index < len(texts):
        row, header = first_row(texts[index:])
        if header and header.width == 1 < len(header.cells):  # Is `Prompt,,` a title?
            below = list(itertools.dropwhile(_BLANK.fullmatch, texts[index + 1 :]))
            header = None if below and first_row(below)[1] else header
        if header:
            if not (_are_titles(above, row) if header.width > 1 else _is_set_apart(texts, index)):
                note = f"If line {top[index][0]} is the header, delete the lines above it."
                raise _no_prompt_column([*above, row], note)
            return index, header
        if not _BLANK.fullmatch(texts[index]):
            above.append(row)
        index += max(split.lines for split in row)
    raise _no_prompt_column(above)


def _split(texts: list[str], delimiter: str) -> _Candidate:
    is_spaced = texts[0].count(delimiter + " ") == texts[0].count(delimiter) > 0
    reader = csv.reader(texts, delimiter=delimiter, skipinitialspace=is_spaced)
    cells = next(reader)
    if len(cells) <= 1:  # With one column, a comma in a later row belongs to the cell.
        return _Candidate(cells, _NO_DELIMITER, False, reader.line_num)
    return _Candidate(cells, delimiter, is_spaced, reader.line_num)


def _are_titles(above: list[list[_Candidate]], header: list[_Candidate]) -> bool:
    """A title is narrower than the header, at every delimiter that splits the header."""
    pairs = (pair for row in above for pair in zip(row, header, strict=True))
    return all(title.width < split.width for title, split in pairs if split.width > 1)


def _is_set_apart(texts: list[str], index: int) -> bool:
    """Above a single column, a title is `#` comments, or one line and then an empty row."""
    is_blank = [bool(_BLANK.fullmatch(text)) for text in texts]
    titles = [n for n in range(index) if not (is_blank[n] or texts[n].startswith("# "))]
    return not titles or (titles == [0] and is_blank[index - 1] and not any(is_blank[index:][:2]))


def _no_prompt_column(rows: list[list[_Candidate]], note: str = "") -> UnreadableFile:
    """Lists the first row of the most common width, which is likely to be the header."""
    widest = [max(splits, key=lambda split: split.width) for splits in rows]
    usual_width = statistics.mode(row.width for row in reversed(widest))
    cells = next(row.cells for row in widest if row.width == usual_width)
    try:
        decoded("".join(widest[0].cells + cells))
    except RequestError as error:
        return UnreadableFile(f"is not a table: {error}")
    return UnreadableFile(
        f"has no column for the prompt. Its columns seem to be {', '.join(map(shown, cells[:20]))}"
        f". Name one with --prompt-field, or use them in --template. {note}".rstrip()
    )


def _column_names(cells: list[str], is_prompt: Callable[[str], bool]) -> list[str]:
    """An unnamed column's name is empty. A repeated name gets its column's number."""
    names, seen = [], set()
    for number, cell in enumerate(cells, 1):
        try:
            name = decoded(cell.strip(), allows_nul=True)
        except RequestError as error:
            raise UnreadableFile(f"has a header in which {error}") from None
        if name and name.casefold() in seen:
            if is_prompt(name):
                raise UnreadableFile(f"has two columns called {shown(name)}")
            name += f" (column {number})"
        names.append(name)
        seen.add(name.casefold())
    return names


def _rows(
    source: Iterator[tuple[int, str]], header: _Candidate, ends_in_lf: bool, max_size: int
) -> Iterator[tuple[int, list[str]]]:
    """The first line and the cells of each row."""
    quoted_cells = re.compile(rf'(^|{re.escape(header.delimiter)}) *("[^"]*+")++')
    may_be_spark = False  # Spark writes a quote as \", which `csv` takes for the end of a cell.
    for line, text in source:
        if '"' in text or header.is_spaced:
            cells, taken = _parse_row(line, text, source, header, max_size)
            may_be_spark = may_be_spark or any('\\"' in part for part in taken)
            if may_be_spark and '"' in quoted_cells.sub("", "".join(taken)):
                raise _wrong_quotes(line)
            text = taken[-1]
            taken.clear()  # A large row must not be held twice while it runs.
        else:  # Most rows need no parser.
            cells = text.rstrip("\r\n").split(header.delimiter)
        if ends_in_lf and text.endswith("\r"):  # Some versions of `csv` leave it unquoted.
            raise UnreadableFile(
                f"has a carriage return outside quotes in line {line}: put quotes around its cell"
            )
        yield line, cells


def _parse_row(
    line: int, first: str, source: Iterator[tuple[int, str]], header: _Candidate, max_size: int
) -> tuple[list[str], list[str]]:
    """The cells and the lines of the row that starts with `first`, and may go on in `source`."""
    taken = [first]

    def texts() -> Iterator[str]:
        yield first
        size = len(first)
        for _, text in source:
            size += len(text)
            if size > max_size:
                raise UnreadableFile(f"has a row in line {line} that {TOO_LARGE}, or an open quote")
            taken.append(text)
            yield text

    delimiter = header.delimiter
    reader = csv.reader(
        texts(), delimiter=delimiter, skipinitialspace=header.is_spaced, strict=True
    )
    try:
        return next(reader), taken
    except csv.Error:
        # TSV and lists of prompts are often saved with no quoting, as in `"Hi," she said`.
        cells = first.rstrip("\r\n").split(delimiter)
        is_whole = len(taken) == 1 and len(cells) == len(header.cells) and first.count('"') % 2 == 0
        if is_whole and delimiter in ("\t", _NO_DELIMITER):
            return cells, taken
        raise _wrong_quotes(line) from None


def _wrong_quotes(line: int) -> UnreadableFile:
    return UnreadableFile(
        f"has a stray quote in the row that starts in line {line}. Put quotes around the cell, "
        """and write a " inside it as "". In Spark, save with escape='"'."""
    )


def _row(names: list[str], cells: list[str]) -> Row:
    if any(map(str.strip, cells[len(names) :])):
        raise RequestError(
            f"the row has {len(cells)} cells and the header {len(names)}: "
            "put quotes around a cell that holds the delimiter",
            "invalid_row",
        )
    pairs = enumerate(itertools.zip_longest(names, cells[: len(names)], fillvalue=""), 1)
    return Row(
        (name or f"column {number}", decoded(cell, allows_nul=True))
        for number, (name, cell) in pairs
        if name or cell
    )
