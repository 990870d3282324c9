"""Reads an output back, in any format that `run` writes.

The format is detected from the content, since releases up to 0.2.1 wrote JSON Lines under any name.
"""

import contextlib
import csv
import gzip
import io
import itertools
import json
import re
from collections.abc import Generator, Iterable, Iterator
from typing import Any, NamedTuple

from batchgen.formats.fields import checked_id, column
from batchgen.formats.formulas import unguarded
from batchgen.formats.openai.outcomes import is_openai_result, outcome_from_openai
from batchgen.formats.readers.files import checked, reading
from batchgen.formats.readers.jsons import json_records
from batchgen.formats.readers.records import Row, pieces
from batchgen.formats.validation import validated
from batchgen.formats.writers.flat import (
    RESULT_COLUMNS,
    ArrowRow,
    Columns,
    Entry,
    as_dict,
    new_names,
    outcome_from,
    split_row,
)
from batchgen.formats.writers.formats import OutputFormat, zstd
from batchgen.protocol.errors import BatchgenError, RequestError, brief, shown

_HEADER_BYTES = 2**24
_JSON = re.compile(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"')
_CSV = re.compile(
    rb',"?finish_reason"?,"?error"?[,\r\n]|,"?prompt_tokens"?,"?completion_tokens"?[,\r\n]'
)
# Our header, as a spreadsheet may have saved it again.
_OTHER_TABLE = re.compile(rb"(?i)[^{\r\n]*(finish.?reason|completion.?tokens)")
_JSON_CELLS = {name for name, column in RESULT_COLUMNS.items() if not column.is_text}
_NOT_A_RESULT = "not a result, since it has no outputs: give a file that `batchgen run` wrote"


class TextRow(Row):
    """The columns of a CSV, whose cells have lost their types."""


class _FlatRow(NamedTuple):
    line: int
    columns: Columns
    results: dict[str, Any]


class StoredOutput:
    """Its `format` is None if the file is empty, which could be flat or nested JSON Lines."""

    def __init__(
        self, file: io.BufferedReader, name: str, categories: dict[str, Any] | None = None
    ) -> None:
        """`file` must be seekable, and stays the caller's to close.

        Outputs whose rows are interleaved share one dict of `categories`. Otherwise a categorical
        column's values would be compared again for every row.
        """
        self._categories = {} if categories is None else categories
        self._file, self._name, self._line = file, name, 0
        self._compression: str | None = None
        with self._named_errors():
            self.format = self._find_format()

    def lines(self) -> Iterator[bytes]:
        with self._named_errors():
            yield from self._opened()

    def entries(
        self, id_field: str | None, positions: Iterator[int]
    ) -> Generator[Entry, None, None]:
        """A flat row with no id column takes its id from `positions`, as its input line did."""
        with self._named_errors():
            if not self.format:
                return
            if not self.format.flat:
                yield from map(self._nested_entry, self._objects())
                return
            readers = {"jsonl": self._json_rows, "csv": self._csv_rows}
            for rows in _by_request(readers.get(self.format.name, self._parquet_rows)()):
                line, columns, results = rows[0]
                position, identity = next(positions), _id_in(columns, results, id_field)
                outcome = outcome_from([row.results for row in rows])
                identity = position if identity is None else identity
                names = id_columns(columns, id_field) or [id_field or "id"]
                yield Entry(identity, columns, outcome, [*results], line, id_column=names[-1])

    def _find_format(self) -> OutputFormat | None:
        start = self._file.read(5)
        if start == b"PAR1\x15":  # Without the fifth byte, it may be a CSV's first column.
            return OutputFormat("parquet", flat=True)
        if start[:2] == b"\x1f\x8b" or start[:4] == b"\x28\xb5\x2f\xfd":
            self._compression = "gzip" if start[:2] == b"\x1f\x8b" else "zstd"
        if not _JSON.match(self._opened().read(256)):
            head = self._opened().read(_HEADER_BYTES)
            if _CSV.search(head):
                return OutputFormat("csv", True, self._compression)
            if _OTHER_TABLE.match(head):
                raise RequestError(
                    "the header must have response,finish_reason,error as `run` wrote them"
                )
        first = next(self._objects(), None)
        if first is None:
            return None
        is_flat = "error" in first and ("finish_reason" in first or "completion_tokens" in first)
        return OutputFormat("jsonl", is_flat, self._compression)

    def _opened(self) -> io.BufferedReader:
        self._file.seek(0)
        # Python's wrappers close their file when they are collected, and this one shields ours.
        file = checked(self._name, self._file.read)
        if self._compression:
            library = gzip if self._compression == "gzip" else zstd()
            return checked(self._name, library.open(file).read1)
        return file

    def _objects(self) -> Iterator[dict[str, Any]]:
        for record in json_records(pieces(self._opened()), is_limited=False):
            self._line = record.line or 0
            yield validated(dict, record.read())

    def _nested_entry(self, fields: dict[str, Any]) -> Entry:
        if "outputs" in fields:
            name = "id"
            outcome = {"usage": None, "error": None} | fields | {"outputs": fields["outputs"] or []}
            outcome.pop("id", None)
            outcome.pop("metadata", None)
        elif is_openai_result(fields):
            name, outcome = "custom_id", outcome_from_openai(fields)
        else:
            raise RequestError(_NOT_A_RESULT)
        if type(identity := fields.get(name)) not in (str, int):
            raise RequestError(f"{name} must be a string or an integer, not {shown(identity)}")
        data = fields.get("metadata")
        data = data if isinstance(data, dict) else {}
        columns = {"id": identity, name: identity}
        renamed = new_names(data, columns)  # With --id-field, the data may have its own `id`.
        columns |= {renamed.get(key) or key: cell for key, cell in data.items()}
        is_cut = isinstance(outcome["usage"], dict) and "truncated_tokens" in outcome["usage"]
        return Entry(fields[name], columns, outcome, ["truncated_tokens"] * is_cut, self._line)

    def _json_rows(self) -> Iterator[_FlatRow]:
        for fields in self._objects():
            start, keys = split_row([*fields])
            results = dict(zip(keys, [*fields.values()][start:], strict=False))
            yield _FlatRow(self._line, dict([*fields.items()][:start]), results)

    def _csv_rows(self) -> Iterator[_FlatRow]:
        csv.field_size_limit(2**31 - 1)
        table = csv.reader(io.TextIOWrapper(self._opened(), "utf-8-sig", newline=""), strict=True)
        names = [*map(unguarded, next(table))]
        start, keys = split_row(names)
        names[start : start + len(keys)] = keys
        self._line = table.line_num + 1
        for row in table:
            if row and len(row) != len(names):
                raise RequestError(f"the row has {len(row)} cells and the header {len(names)}")
            if cells := [*zip(names, map(unguarded, row[: start + len(keys)]), strict=False)]:
                results = _as_in_json({name: cell or None for name, cell in cells[start:]})
                if results.get("finish_reason"):  # An empty cell is then an empty text.
                    results["response"] = results["response"] or ""
                yield _FlatRow(self._line, TextRow(cells[:start]), results)
            self._line = table.line_num + 1

    def _parquet_rows(self) -> Iterator[_FlatRow]:
        OutputFormat("parquet").check()
        import pyarrow.parquet

        from batchgen.formats.writers import arrow

        try:
            table = pyarrow.parquet.ParquetFile(self._file, pre_buffer=False, buffer_size=2**16)
            start, keys = split_row(table.schema_arrow.names)
            for group in range(table.num_row_groups):  # One at a time, as each is of bounded size.
                for batch in table.iter_batches(256, [group], use_threads=False):
                    shared = arrow.sharing_categories(batch.select(range(start)), self._categories)
                    inputs = arrow.rows_of(shared)
                    results = batch.select(range(start, start + len(keys))).rename_columns(keys)
                    for columns, cells in zip(inputs, results.to_pylist(), strict=True):
                        self._line += 1
                        yield _FlatRow(self._line, columns, _as_in_json(cells))
        except pyarrow.ArrowException as error:
            raise BatchgenError(f"{self._name} is not valid Parquet: {brief(error)}") from None

    @contextlib.contextmanager
    def _named_errors(self) -> Iterator[None]:
        with reading(self._name):
            try:
                yield
            except (ValueError, csv.Error) as error:
                place = f":{self._line}" if self._line else ""
                raise BatchgenError(f"{self._name}{place}: {error}") from None


def _by_request(rows: Iterable[_FlatRow]) -> Iterator[list[_FlatRow]]:
    number = 0

    def request_of(row: _FlatRow) -> int:
        nonlocal number
        number += not row.results.get("output_index")
        return number

    return (list(group) for _, group in itertools.groupby(rows, request_of))


def id_columns(columns: Columns, id_field: str | None) -> list[str]:
    """The columns that may hold a row's id. A table can have both OpenAI's lines and plain ones."""
    names = Row.fromkeys(columns.batch.schema.names) if isinstance(columns, ArrowRow) else columns
    is_openai = "custom_id" in names and "body" in names
    wanted = [id_field] if id_field else ["custom_id"] * is_openai + ["id"]
    return [found for name in wanted if (found := column(names, name))]


def _id_in(columns: Columns, results: dict[str, Any], id_field: str | None) -> str | int | None:
    if results.get("id") is not None:
        return checked_id(results["id"])
    names = id_columns(columns, id_field)
    if isinstance(columns, ArrowRow):
        columns = as_dict(columns._replace(batch=columns.batch.select(names)))
    for name in names:
        with contextlib.suppress(RequestError):  # A bad id was replaced by the position.
            if (identity := checked_id(columns.get(name))) is not None:
                return identity
    return None


def _as_in_json(cells: dict[str, Any]) -> dict[str, Any]:
    """A table's result cells, as JSON Lines has them. Another program may have saved the table."""
    for name in _JSON_CELLS & cells.keys():
        if isinstance(cells[name], str):
            cells[name] = json.loads(cells[name])
    if calls := cells.get("tool_calls"):
        cells["tool_calls"] = [*map(_call_as_in_json, validated(list[dict[str, Any]], calls))]
    for name in ("logprobs", "prompt_logprobs"):
        for logprob in cells[name] if isinstance(cells.get(name), list) else ():
            if isinstance(logprob, dict) and logprob.get("top", ()) is None:
                del logprob["top"]
    return cells


def _call_as_in_json(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call.get("arguments")
    return call | {"arguments": json.loads(arguments)} if isinstance(arguments, str) else call
