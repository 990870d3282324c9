"""What CSV and Parquet share, and CSV itself.

A table names its columns before its first row, but the last line of a job may bring a new one.
So rows wait in a temporary file, and the table is written from that when the job ends.
"""

import abc
import csv
import json
import pickle
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from batchgen.formats.disk import writing
from batchgen.formats.formulas import guarded
from batchgen.formats.writers.derived import TableLayout
from batchgen.formats.writers.encoding import json_bytes
from batchgen.formats.writers.flat import (
    Columns,
    Entry,
    as_dict,
    asked_by,
    header,
    result_cells,
    result_names,
)

# A table has at most this many columns more than its widest row. Otherwise lines that each have
# a field of their own would make a table as wide as it is long.
SPARE_COLUMNS = 1000
OTHER_COLUMNS = "other_columns"  # holds the rest, as a JSON object


class TableWriter(abc.ABC):
    """Call `expect` for every line of the input, `write` for each result, and then `finish`."""

    def __init__(
        self, send: Callable[[bytes], Any], folder: Path | None, layout: TableLayout
    ) -> None:
        self._send, self.layout = send, layout
        self._inputs: dict[str, None] = {}  # in the order of their first appearance
        self._results: set[str] = set()
        self._batch: Any = None  # of the latest Arrow row
        self._spool_name = f"a temporary file in {folder or tempfile.gettempdir()}"
        with writing(self._spool_name):
            self._spool = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115

    def expect(self, columns: Columns, asked: Collection[str]) -> None:
        """A shard also passes the other shards' lines, so that all shards get the same columns."""
        self._results.update(asked)
        if isinstance(columns, dict):
            self._add_values(columns)
        elif columns.batch is not self._batch:
            self._batch = columns.batch
            self._add_batch(columns.batch)

    def write(self, entry: Entry) -> None:
        self._results.update(result_names(entry, self.layout))
        if entry.added is not None:
            self._add_values(entry.added)
        self._add_rows(entry.columns, entry.added or {}, result_cells(entry, self.layout))

    def put_last(self, names: Iterable[str]) -> None:
        """Move these input columns behind the others, in this order."""
        for name in names:
            if name in self._inputs:
                self._inputs[name] = self._inputs.pop(name)

    @abc.abstractmethod
    def finish(self) -> None: ...

    def close(self) -> None:
        self._spool.raw.close()  # Skips the flush, which would fail on a full disk.

    @abc.abstractmethod
    def _add_rows(
        self, columns: Columns, added: dict[str, Any], results: list[dict[str, Any]]
    ) -> None: ...

    def _add_values(self, columns: dict[str, Any]) -> None:
        if not columns.keys() <= self._inputs.keys():
            for name in columns:
                if name not in self._inputs:
                    has_room = len(self._inputs) < len(columns) + SPARE_COLUMNS
                    self._inputs[name if has_room else OTHER_COLUMNS] = None

    def _add_batch(self, batch: Any) -> None:
        self._inputs.update(dict.fromkeys(batch.schema.names))

    def _fitted(self, columns: dict[str, Any]) -> dict[str, Any]:
        if columns.keys() <= self._inputs.keys():
            return columns
        others = {n: v for n, v in columns.items() if n not in self._inputs or n == OTHER_COLUMNS}
        return columns | {OTHER_COLUMNS: as_text(others)}

    def _header(self) -> tuple[list[str], dict[str, str]]:
        with_no_rows = asked_by({"score_choices": self.layout.choices}, self.layout)
        return header(self._inputs, self._results or with_no_rows, self.layout)

    def _put(self, item: object) -> None:
        with writing(self._spool_name):
            pickle.dump(item, self._spool)

    def _spooled(self) -> Iterator[Any]:
        with writing(self._spool_name):
            self._spool.seek(0)
        while self._spool.peek(1):
            yield pickle.load(self._spool)


class CsvWriter(TableWriter):
    def _add_rows(
        self, columns: Columns, added: dict[str, Any], results: list[dict[str, Any]]
    ) -> None:
        cells = [{name: _cell(value) for name, value in row.items()} for row in results]
        self._put((as_dict(columns) | added, cells))

    def finish(self) -> None:
        inputs, results = self._header()
        file = SimpleNamespace(write=lambda line: self._send(line.encode(errors="replace")))
        table = csv.writer(file)
        table.writerow(map(_cell, [*inputs, *results.values()]))
        for columns, rows in self._spooled():
            start = [*map(_cell, map(self._fitted(columns).get, self._inputs))]
            table.writerows([*start, *map(row.get, results)] for row in rows)


def as_text(value: Any) -> str | None:
    """For a column of text: strings stay as they are, and other values become JSON."""
    if value is None or isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False)


def _cell(value: Any) -> str | None:
    if value is None:
        return None
    return guarded(value) if isinstance(value, str) else json_bytes(value).decode()
