"""Parquet and Arrow files, through pyarrow. Rows become the same values as in JSON Lines."""

import base64
import datetime
import functools
import io
import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from batchgen.formats.readers.jsons import finite, parse_json
from batchgen.formats.readers.records import Record, Row, Struct, UnreadableFile
from batchgen.protocol.errors import RequestError, brief, shown

_MAX_BATCH_ROWS = 256
_MAX_BATCH_BYTES = 2**22


def arrow_records(
    file: io.BufferedReader,
    kind: str,
    partition: Mapping[str, str | None],
    is_prompt: Callable[[str], bool],
    max_size: int,
) -> Iterator[Record]:
    try:
        import pyarrow
    except ImportError:
        raise UnreadableFile("needs pyarrow: pip install 'batchgen[parquet]'") from None
    numbers, sparse = itertools.count(1), None
    try:
        for batch in _parquet_batches(file) if kind == "parquet" else _ipc_batches(file):
            for name, value in partition.items():
                if name not in batch.schema.names:
                    column = pyarrow.array([value] * batch.num_rows, pyarrow.string())
                    batch = batch.append_column(name, column)
            sparse = _sparse_columns(batch.schema, is_prompt) if sparse is None else sparse
            size = _bytes_in(batch)
            may_be_too_large = batch.get_total_buffer_size() > max_size
            for index, number in zip(range(batch.num_rows), numbers, strict=False):
                if may_be_too_large and _bytes_in_row(batch, index) > max_size:
                    yield Record.too_large(number)
                else:
                    read = functools.partial(_row, batch, index, sparse)
                    yield Record(number, read, size // batch.num_rows, arrow=(batch, index))
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise UnreadableFile(f"is not valid {kind.title()}: {brief(error)}") from None


def _parquet_batches(file: io.BufferedReader) -> Iterator[Any]:
    """Each batch is sized from the one before, since the metadata undercounts repeated cells."""
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(file, pre_buffer=False, buffer_size=2**16)
    for batch in table.iter_batches(1, use_threads=False):
        fitting = _MAX_BATCH_BYTES * batch.num_rows // max(1, _bytes_in(batch))
        table.reader.set_batch_size(max(1, min(fitting, 2 * batch.num_rows, _MAX_BATCH_ROWS)))
        yield batch


def _ipc_batches(file: io.BufferedReader) -> Iterator[Any]:
    """Feather files have an index. `datasets` writes the stream form, which has none."""
    import pyarrow.ipc

    if file.peek().startswith(b"ARROW1"):
        indexed = pyarrow.ipc.open_file(file)
        batches = map(indexed.get_batch, range(indexed.num_record_batches))
    else:
        batches = pyarrow.ipc.open_stream(file)
    for batch in batches:
        batch.validate(full=True)  # pyarrow trusts a file's offsets, and would crash on bad ones.
        yield batch


def _bytes_in(batch: Any) -> int:
    """Leaves out a dictionary column's categories, which all batches share."""
    return sum(getattr(column, "indices", column).nbytes for column in batch.columns)


def _bytes_in_row(batch: Any, index: int) -> int:
    """`nbytes` counts the whole of a shared buffer, so such cells are measured by their text."""
    return sum(
        len(str(cell.to_pylist()))
        if re.search("dictionary<|_view", str(cell.type))
        else cell.nbytes
        for cell in batch.slice(index, 1).columns
    )


def _sparse_columns(schema: Any, is_prompt: Callable[[str], bool]) -> set[str]:
    """The columns in which null fields are dropped: the conversation, the options and tools.

    Arrow gives a struct every field that any row has, and fills the absent ones with null.
    """
    name, count = max(Counter(schema.names).items(), key=lambda pair: pair[1], default=("", 0))
    if count > 1:
        raise UnreadableFile(f"has two columns called {shown(name)}")

    def is_sparse(field: Any) -> bool:
        keys = set(getattr(getattr(field.type, "value_type", None), "names", ()))
        if is_prompt(field.name):
            return bool(keys & {"role", "from"})  # a conversation
        return field.name.casefold() == "options" or bool(keys & {"function", "parameters"})

    return {field.name for field in schema if is_sparse(field)}


def row_at(batch: Any, index: int) -> Row:
    """A row as JSON Lines and CSV outputs hold it."""
    return Row(with_base64(_row(batch, index, ())))


def with_base64(value: Any) -> Any:
    """Replaces `bytes`, which JSON cannot hold. This is for outputs, and never for prompts."""
    if isinstance(value, dict):
        return {key: with_base64(item) for key, item in value.items()}
    if isinstance(value, list):
        return [with_base64(item) for item in value]
    return base64.b64encode(value).decode() if isinstance(value, bytes) else value


def _row(batch: Any, index: int, sparse: Collection[str]) -> Row:
    row = Row()
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        try:
            cell, kind = column[index], column.type
            if getattr(kind, "unit", None) == "ns":  # Python's own types are too coarse.
                cell = column.slice(index, 1).cast("string")[0]
            value = cell.as_py(maps_as_pydicts="strict")
            row[name] = _as_json(value, kind, name if name in sparse else None)
        except (ValueError, OverflowError, KeyError, NotImplementedError) as error:
            message = f"the column {shown(name)} cannot be read: {brief(error)}"
            raise RequestError(message, "invalid_row") from None
    return row


def _as_json(value: Any, kind: Any, sparse_column: str | None) -> Any:
    """Dates become ISO 8601, and decimals and UTF-8 bytes become text. Other bytes stay `bytes`."""
    if isinstance(value, str):
        return parse_json(value) if getattr(kind, "extension_name", "") == "arrow.json" else value
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float):
        return str(value) if math.isinf(value) else finite(value)
    if isinstance(value, list):
        inner = getattr(kind, "value_type", None)
        return [_as_json(item, inner, sparse_column) for item in value]
    if isinstance(value, dict) and hasattr(kind, "names"):  # a struct
        fields = (
            (key, _as_json(item, kind.field(key).type, sparse_column))
            for key, item in value.items()
            if item is not None or not sparse_column
        )
        return Struct(fields) if (sparse_column or "").casefold() == "options" else dict(fields)
    if isinstance(value, dict):
        inner = getattr(kind, "item_type", None)
        return {str(key): _as_json(item, inner, sparse_column) for key, item in value.items()}
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return value
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)
