"""Rows of Arrow batches, and Arrow types for columns that came as JSON.

pyarrow's own inference would change values: it gives every object the keys of all the others, and
turns `true` beside a float into 1.0.
"""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from batchgen.formats.writers.derived import TEXT, Kind
from batchgen.formats.writers.flat import ArrowRow

_SCALARS = {
    "string": pa.string(),
    "bool": pa.bool_(),
    "int": pa.int64(),
    "big int": pa.int64(),  # which a float would round
    "float": pa.float64(),
}
_WIDER = {
    frozenset({"int", "float"}): "float",
    frozenset({"int", "big int"}): "big int",
}
_MAX_NESTING = 16  # Values with more levels of lists and objects become text.


def widened(kind: Kind, value: Any, depth: int = 0) -> Kind:
    """The narrowest kind that holds both `kind` and `value`, with nothing lost or added."""
    if value is None or kind == TEXT:
        return kind
    if isinstance(value, list):
        if not isinstance(kind, tuple | None) or depth == _MAX_NESTING:
            return TEXT
        inner = kind[0] if kind else None
        for item in value:
            inner = widened(inner, item, depth + 1)
        return TEXT if inner == TEXT else (inner,)
    if isinstance(value, dict):
        if kind is None and value and all(key == valid(key) for key in value):
            kind = dict.fromkeys(value)
        if not isinstance(kind, dict) or kind.keys() != value.keys() or depth == _MAX_NESTING:
            return TEXT
        members = {key: widened(inner, value[key], depth + 1) for key, inner in kind.items()}
        return TEXT if TEXT in members.values() else members
    own = _scalar_kind(value)
    if kind is None or kind == own:
        return own
    return _WIDER.get(frozenset({kind, own}), TEXT) if isinstance(kind, str) else TEXT


def _scalar_kind(value: Any) -> str:
    if type(value) is not int:
        return "string" if isinstance(value, str) else type(value).__name__
    return "int" if abs(value) <= 2**53 else "big int" if -(2**63) <= value < 2**63 else TEXT


def type_of(kind: Kind) -> Any:
    if isinstance(kind, tuple):
        return pa.list_(pa.field("element", type_of(kind[0])))  # as Parquet names it
    if isinstance(kind, dict):
        return pa.struct({key: type_of(inner) for key, inner in kind.items()})
    return pa.null() if kind is None else _SCALARS.get(kind, pa.string())


def valid(text: str) -> str:
    """Without lone surrogates, which JSON can spell and UTF-8 cannot."""
    return text.encode(errors="replace").decode()


def common_field(name: str, fields: list[Any]) -> Any:
    """The field that Arrow unifies these into, or a text field if that would lose values."""
    text = pa.field(name, pa.string())
    try:
        schemas = [pa.schema([field]) for field in fields]
        field = pa.unify_schemas(schemas, promote_options="permissive")[0]
    except pa.ArrowException:
        return text
    had_decimals = any("decimal" in str(one.type) for one in fields)
    rounds_decimals = had_decimals and "decimal" not in str(field.type)
    return field if _fits_parquet(field.type) and not rounds_decimals else text


def _fits_parquet(kind: Any) -> bool:
    """Arrow has a few types that Parquet lacks, such as unions."""
    try:
        pq.ParquetWriter(io.BytesIO(), pa.schema([("column", kind)])).close()
    except pa.ArrowException:
        return False
    return True


def rows_of(batch: Any) -> list[ArrowRow]:
    return [ArrowRow(batch, number, size) for number, size in enumerate(row_sizes(batch))]


def row_sizes(table: Any) -> list[int]:
    """About how many bytes each row has, judged by its values and not by its buffers."""
    total = np.zeros(len(table))
    for column in table.columns:
        total += _sizes(column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column)
    sizes: list[int] = total.astype(int).tolist()
    return sizes


def _sizes(array: Any) -> Any:
    if isinstance(array, pa.ExtensionArray):
        return _sizes(array.storage)
    if isinstance(array, pa.StringViewArray | pa.BinaryViewArray):
        return _sizes(array.cast(pa.large_binary()))
    if isinstance(
        array, pa.StringArray | pa.LargeStringArray | pa.BinaryArray | pa.LargeBinaryArray
    ):
        return 8 + _numbers(pc.binary_length(array))
    if isinstance(array, pa.StructArray):
        return sum(map(_sizes, array.flatten()))
    if isinstance(array, pa.MapArray):
        return 8 + 32 * np.diff(np.from_dlpack(array.offsets))
    if isinstance(array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        items = array.flatten()
        owners = np.repeat(np.arange(len(array)), _numbers(pc.list_value_length(array)))
        return 8 + np.bincount(owners, _sizes(items) + np.zeros(len(items)), len(array))
    return 8


def _numbers(array: Any) -> Any:
    """Nulls count as 0."""
    return np.from_dlpack(pa.concat_arrays([pc.coalesce(array, _zero(array.type))])).astype(int)


def _zero(kind: Any) -> Any:
    return pa.Array.from_buffers(kind, 1, [None, pa.py_buffer(bytes(8))])[0]


def gathered(rows: Sequence[ArrowRow]) -> Any:
    """One batch of these rows, which have one schema."""
    slices, start = [], 0
    for end, row in enumerate(rows, 1):
        following = rows[end] if end < len(rows) else None
        if not (following and following.batch is row.batch and following.number == row.number + 1):
            slices.append(row.batch.slice(rows[start].number, end - start))
            start = end
    return pa.concat_batches(slices)


def sharing_categories(batch: Any, known: dict[str, Any]) -> Any:
    """Makes equal dictionaries share the arrays in `known`, so that later comparisons are fast."""
    for number, (field, column) in enumerate(zip(batch.schema, batch.columns, strict=True)):
        if isinstance(column, pa.DictionaryArray):
            categories = known.setdefault(field.name, column.dictionary)
            if categories.equals(column.dictionary):
                shared = pa.DictionaryArray.from_arrays(
                    column.indices, categories, ordered=field.type.ordered
                )
                batch = batch.set_column(number, field, shared)
    return batch


def joined(tables: list[Any], schema: Any) -> Any:
    """One table of `schema`. Where a table lacks a column, its rows are null."""
    pieces: dict[str, list[Any]] = {name: [] for name in schema.names}
    filled, rows = dict.fromkeys(schema.names, 0), 0

    def fill(name: str) -> None:
        if filled[name] < rows:
            pieces[name].append(pa.nulls(rows - filled[name], schema.field(name).type))

    for table in tables:
        for name, column in zip(table.column_names, table.columns, strict=True):
            fill(name)
            pieces[name] += column.chunks
            filled[name] = rows + len(table)
        rows += len(table)
    for name in schema.names:
        fill(name)
    columns = [pa.chunked_array(pieces[field.name], field.type) for field in schema]
    return pa.Table.from_arrays(columns, schema=schema).combine_chunks()


class BatchEncoder:
    """Batches as pieces of an IPC stream, which holds a column's categories only when they change.

    A batch with another schema starts a new stream.
    """

    def __init__(self) -> None:
        self._buffer = io.BytesIO()
        self._schema: Any = None
        self._stream: Any = None

    def encode(self, batch: Any) -> bytes:
        for number, column in enumerate(batch.columns):
            if isinstance(column, pa.StringViewArray):  # A slice holds the other rows' text too.
                compact = column.cast(pa.large_string()).cast(column.type)
                batch = batch.set_column(number, batch.field(number), compact)
        if self._schema is None or not batch.schema.equals(self._schema, check_metadata=True):
            self._schema, self._buffer = batch.schema, io.BytesIO()
            self._stream = pa.ipc.new_stream(self._buffer, batch.schema)
        _refill(self._buffer, b"")
        self._stream.write_batch(batch)
        return self._buffer.getvalue()


class BatchDecoder:
    """Reads a `BatchEncoder`'s pieces, which must come in their order."""

    def __init__(self) -> None:
        self._buffer = io.BytesIO()
        self._stream: Any = None

    def decode(self, data: bytes) -> Any:
        _refill(self._buffer, data)
        if pa.ipc.read_message(data).type == "schema":
            self._stream = pa.ipc.open_stream(self._buffer)
        return self._stream.read_next_batch()


def _refill(buffer: io.BytesIO, data: bytes) -> None:
    buffer.seek(0)
    buffer.write(data)
    buffer.truncate()
    buffer.seek(0)
