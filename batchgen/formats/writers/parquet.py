"""Flat rows as Parquet. The bytes depend on the rows alone, and not on how they arrived."""

import contextlib
import dataclasses
import io
import itertools
import json
import pickle
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, get_args, get_origin

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from batchgen.formats.writers import arrow
from batchgen.formats.writers.derived import TEXT, Kind, TableLayout
from batchgen.formats.writers.encoding import json_bytes
from batchgen.formats.writers.flat import (
    DERIVED,
    RESULT_COLUMNS,
    ArrowRow,
    Columns,
    ResultColumn,
    as_dict,
    without_none,
)
from batchgen.formats.writers.tables import OTHER_COLUMNS, TableWriter, as_text
from batchgen.protocol.errors import BatchgenError, brief
from batchgen.protocol.request import Logprob

_CHUNK_ROWS, _CHUNK_BYTES = 2**10, 2**21  # of rows as Python objects
_GROUP_ROWS, _GROUP_BYTES = 2**16, 2**24  # of a row group
# Each row group's statistics stay in memory until the footer is written. Wider tables have none.
_MAX_COLUMNS_WITH_STATISTICS = 256

_ADDED = "added:"  # the key under which a program's columns wait beside an Arrow row's results

_TOKEN = [("token_id", pa.int64()), ("token", pa.string()), ("logprob", pa.float64())]
_RESULT_TYPES = {
    int: pa.int64(),
    float: pa.float64(),
    bool: pa.bool_(),
    Logprob: pa.struct([*_TOKEN, ("top", pa.list_(pa.struct(_TOKEN)))]),  # No Arrow type recurses.
}
# Unless it is told these types, pandas reads integers beside a null as floats.
_NULLABLE = {
    pa.int64(): {"pandas_type": "int64", "numpy_type": "Int64"},
    pa.bool_(): {"pandas_type": "bool", "numpy_type": "boolean"},
}
_Cells = tuple[bytes, bytes]  # a row's results as JSON, and its embedding as float32


class ParquetWriter(TableWriter):
    def __init__(
        self, send: Callable[[bytes], Any], folder: Path | None, layout: TableLayout
    ) -> None:
        super().__init__(send, folder, layout)
        self._kinds: dict[str, Kind] = {}  # of the columns that came as JSON or text
        self._has_values = False
        self._schemas: dict[bytes, Any] = {}  # of those that came as Arrow, by their serialisation
        self._encoder = arrow.BatchEncoder()
        self._categories: dict[str, Any] = {}  # the first of each column that has them
        self._varied: set[str] = set()  # the columns whose categories differ between batches
        # The chunk that is being gathered. Its input is all of one schema, or all pickled.
        self._sources: list[Any] = []
        self._cells: list[_Cells] = []
        self._bytes = 0
        self._replaced: set[str] = set()  # the Arrow columns that a program has set in all its rows
        self._vector_bytes: set[int] = set()  # the sizes that embeddings have had

    def _add_values(self, columns: dict[str, Any]) -> None:
        super()._add_values(columns)
        self._has_values = True
        for name, value in columns.items():
            if name in self._inputs:
                self._kinds[name] = arrow.widened(self._kinds.get(name), value)
            else:
                self._kinds[OTHER_COLUMNS] = TEXT

    def _add_batch(self, batch: Any) -> None:
        if (key := batch.schema.serialize().to_pybytes()) not in self._schemas:
            super()._add_batch(batch)
            self._schemas[key] = batch.schema
        for name, categories in _categories(batch).items():
            if self._categories.setdefault(name, categories) != categories:
                self._varied.add(name)

    def _add_rows(
        self, columns: Columns, added: dict[str, Any], results: list[dict[str, Any]]
    ) -> None:
        source = columns if isinstance(columns, ArrowRow) else pickle.dumps(columns | added)
        replaced = set()
        if added and isinstance(source, ArrowRow):
            replaced = added.keys() & source.batch.schema.names
            results = [row | {_ADDED: added} for row in results]
        if self._sources and not (
            _are_alike(self._sources[-1], source) and replaced == self._replaced
        ):
            self._end_chunk()
        self._replaced = replaced
        for row in results:
            if vector := row.pop("embedding", b""):
                self._vector_bytes.add(len(vector))
            self._sources.append(source)
            self._cells.append((cells := json_bytes(row), vector))
            self._bytes += len(cells) + len(vector)
            self._bytes += len(source) if isinstance(source, bytes) else source.size
            if len(self._cells) >= _CHUNK_ROWS or self._bytes >= _CHUNK_BYTES:
                self._end_chunk()

    def _end_chunk(self) -> None:
        if self._sources:
            sources: Any = self._sources
            if isinstance(sources[0], ArrowRow):
                with _named_errors():
                    sources = self._encoder.encode(arrow.gathered(sources))
            self._put((sources, self._cells))
            self._sources, self._cells, self._bytes = [], [], 0

    def finish(self) -> None:
        self._end_chunk()
        names, results = self._header()
        with _named_errors():
            renamed = dict(zip(self._inputs, names, strict=True))
            fields = {
                name: field.with_name(arrow.valid(renamed[name]))
                for name, field in self._input_fields().items()
            }
            result_fields = [
                pa.field(name, self._result_type(key)) for key, name in results.items()
            ]
            metadata = _metadata([*self._schemas.values()], renamed, result_fields)
            schema = pa.schema([*fields.values(), *result_fields], metadata)
            chunks = (
                pa.Table.from_arrays(
                    [_converted(array, fields[name].type) for name, array in arrays.items()]
                    + _result_arrays(cells, results, result_fields),
                    schema=pa.schema([*map(fields.get, arrays), *result_fields]),
                )
                for arrays, cells in self._chunks()
            )
            is_narrow = len(schema) <= _MAX_COLUMNS_WITH_STATISTICS
            with pq.ParquetWriter(
                _File(self._send),
                schema,
                write_batch_size=128,
                write_statistics=is_narrow,
                use_dictionary=not self._vector_bytes,  # It is slow where no number repeats.
            ) as file:
                for group in _row_groups(chunks, schema):
                    file.write_table(group)
                    del group  # Free it before the next one is gathered.

    def _result_type(self, key: str) -> Any:
        """A column that batchgen does not know, from a file that `merge` reads, is text."""
        if key.startswith(DERIVED):
            return arrow.type_of(self.layout.derived[key.removeprefix(DERIVED)])
        if key == "embedding":
            sizes = self._vector_bytes
            return pa.list_(pa.float32(), min(sizes) // 4 if len(sizes) == 1 else -1)
        if key == "score" and self.layout.labels:  # a classifier's
            return pa.float64()
        return _arrow_type(RESULT_COLUMNS.get(key, ResultColumn()).kind)

    def _input_fields(self) -> dict[str, Any]:
        """A column keeps its type. If files differ it gets one that holds them all, or is text."""
        found: dict[str, list[Any]] = {name: [] for name in self._inputs}
        for field in itertools.chain.from_iterable(self._schemas.values()):
            found[field.name].append(field)
        fields, widened = {}, set()
        for name, parts in found.items():
            if self._has_values or len(parts) < len(self._schemas):
                # A column that no JSON line has gets the null type, which makes it nullable.
                parts.append(pa.field(arrow.valid(name), arrow.type_of(self._kinds.get(name))))
            field = arrow.common_field(arrow.valid(name), parts)
            if name in self._varied and pa.types.is_dictionary(kind := field.type):
                # Together there may be more categories than the parts' narrow indexes can count.
                field = field.with_type(pa.dictionary(pa.int32(), kind.value_type, kind.ordered))
            if any(part.type not in (field.type, pa.null()) for part in parts):
                widened.add(name)
            fields[name] = field

        # A wider type may still not hold every value: float64 cannot hold 2**53 + 1.
        for arrays, _ in self._chunks() if widened else ():
            for name in widened & arrays.keys():
                try:
                    _converted(arrays[name], fields[name].type)
                except pa.ArrowException:
                    fields[name] = pa.field(name, pa.string())
        return fields

    def _chunks(self) -> Iterator[tuple[dict[str, Any], list[_Cells]]]:
        """Each chunk's input columns, with the types that they came in, and its results as JSON."""
        decoder = arrow.BatchDecoder()
        for sources, cells in self._spooled():
            if isinstance(sources, bytes):
                batch = decoder.decode(sources)
                arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
                decoded = (msgspec.json.decode(row) for row, _ in cells if self._kinds)
                rows = [self._fitted(row.get(_ADDED, {})) for row in decoded]
                names = [name for name in self._kinds if any(name in row for row in rows)]
            else:
                rows, arrays = [self._fitted(pickle.loads(source)) for source in sources], {}
                names = [*self._kinds]
            for name in names:
                kind = self._kinds[name]
                values = [row.get(name) for row in rows]
                values = [*map(as_text, values)] if kind == TEXT else values
                arrays[name] = _array(values, arrow.type_of(kind))
            yield arrays, cells


def _are_alike(a: ArrowRow | bytes, b: ArrowRow | bytes) -> bool:
    if isinstance(a, bytes) or isinstance(b, bytes):
        return type(a) is type(b)
    return a.batch is b.batch or (
        a.batch.schema == b.batch.schema and _categories(a.batch) == _categories(b.batch)
    )


def _categories(batch: Any) -> dict[str, Any]:
    columns = zip(batch.schema.names, batch.columns, strict=True)
    return {name: one.dictionary for name, one in columns if isinstance(one, pa.DictionaryArray)}


def _array(values: list[Any], kind: Any) -> Any:
    try:
        return pa.array(values, kind)
    except UnicodeEncodeError:  # A line that failed for its broken text still has its row.
        return pa.array(json.loads(arrow.valid(json.dumps(values, ensure_ascii=False))), kind)


def _converted(array: Any, kind: Any) -> Any:
    if array.type == pa.null():
        return pa.nulls(len(array), kind)
    if array.type == kind:
        return array
    if kind != pa.string():
        return array.cast(kind)
    batch = pa.record_batch([array], ["cell"])
    cells = (as_dict(ArrowRow(batch, number, 0)).get("cell") for number in range(len(array)))
    return _array([*map(as_text, cells)], kind)


def _arrow_type(kind: Any) -> Any:
    kind = without_none(kind)
    if get_origin(kind) is list:
        return pa.list_(_arrow_type(get_args(kind)[0]))
    if dataclasses.is_dataclass(kind):
        return pa.struct({one.name: _arrow_type(one.type) for one in dataclasses.fields(kind)})
    return _RESULT_TYPES.get(kind, pa.string())


def _result_arrays(cells: list[_Cells], keys: Iterable[str], fields: list[Any]) -> list[Any]:
    rows = [msgspec.json.decode(row) for row, _ in cells]
    for row in rows:
        for call in row.get("tool_calls") or ():  # No one struct fits every tool's arguments.
            call["arguments"] = as_text(call["arguments"])
    arrays = []
    for key, field in zip(keys, fields, strict=True):
        if key == "embedding":
            vectors = [np.frombuffer(one, np.float32) if one else None for _, one in cells]
            arrays.append(pa.array(vectors, field.type))
            continue
        values = [row.get(key) for row in rows]
        is_text = field.type == pa.string()
        arrays.append(pa.array([*map(as_text, values)] if is_text else values, field.type))
    return arrays


def _metadata(schemas: list[Any], names: dict[str, str], results: list[Any]) -> dict[str, str]:
    """What `datasets` and pandas know of the input's columns, such as a ClassLabel's names.

    Other programs' metadata is dropped, since it describes the input and not this table.
    """
    stored, kept = (schemas and schemas[0].metadata) or {}, {}
    with contextlib.suppress(KeyError, TypeError, ValueError, AttributeError):
        features = json.loads(stored[b"huggingface"])["info"]["features"]
        features = {names[name]: feature for name, feature in features.items() if name in names}
        kept["huggingface"] = json.dumps({"info": {"features": features}})
    for_pandas: dict[str, Any] = {"columns": [], "index_columns": [], "column_indexes": []}
    with contextlib.suppress(KeyError, TypeError, ValueError):
        notes = json.loads(stored[b"pandas"])
        types = [{field.name: field.type for field in schema} for schema in schemas]
        notes["columns"] = [
            column
            | ({"name": names[name], "field_name": names[name]} if names[name] != name else {})
            for column in notes["columns"]
            if (name := column["field_name"]) in names
            and all(each.get(name) == types[0].get(name) for each in types)
        ]
        described = {column["field_name"] for column in notes["columns"]}
        stored_indexes = (names.get(one) for one in notes["index_columns"] if isinstance(one, str))
        notes["index_columns"] = [name for name in stored_indexes if name in described]
        notes["column_indexes"] = []
        for_pandas = notes
    for_pandas["columns"] += [
        {"name": field.name, "field_name": field.name, "metadata": None} | _NULLABLE[field.type]
        for field in results
        if field.type in _NULLABLE
    ]
    return kept | {"pandas": json.dumps(for_pandas)}


def _row_groups(chunks: Iterable[Any], schema: Any) -> Iterator[Any]:
    """A chunk may lack columns of `schema`. They are filled with nulls once for each row group."""
    null_bytes = {
        field.name: arrow.row_sizes(pa.table([pa.nulls(1, field.type)], ["cell"]))[0]
        for field in schema
    }
    all_null_bytes = sum(null_bytes.values())
    held: list[Any] = []
    rows = size = 0
    for chunk in chunks:
        start = 0
        absent_bytes = all_null_bytes - sum(null_bytes[name] for name in chunk.column_names)
        for end, row_bytes in enumerate(arrow.row_sizes(chunk), 1):
            rows, size = rows + 1, size + row_bytes + absent_bytes
            if rows >= _GROUP_ROWS or size >= _GROUP_BYTES:
                held = [arrow.joined([*held, chunk[start:end]], schema)]
                yield held.pop()  # The chunks are freed before the group is written.
                rows, size, start = 0, 0, end
        if start < len(chunk):
            held.append(chunk[start:])
    if rows:
        yield arrow.joined(held, schema)


class _File(io.RawIOBase):
    """The file object that pyarrow writes to."""

    def __init__(self, send: Callable[[bytes], Any]) -> None:
        self._send = send

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._send(data)
        return len(data)


@contextlib.contextmanager
def _named_errors() -> Iterator[None]:
    try:
        yield
    except pa.ArrowException as error:
        raise BatchgenError(
            f"Parquet cannot hold these columns ({brief(error)}): pass --output-format jsonl or csv"
        ) from None
