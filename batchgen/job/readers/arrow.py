"""Parquet, through pyarrow."""

import base64
import datetime
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, BinaryIO

from batchgen.data.errors import BatchgenError, RequestError, brief
from batchgen.job.readers.jsons import finite
from batchgen.job.readers.records import LONGEST, Record, Row


def parquet_records(file: BinaryIO) -> Iterator[Record]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise BatchgenError("Parquet needs pyarrow: pip install 'batchgen[parquet]'") from None
    numbers = itertools.count(1)
    try:
        table = pyarrow.parquet.ParquetFile(file, pre_buffer=False, buffer_size=2**20)
        for batch in table.iter_batches(256):
            for index, number in zip(range(batch.num_rows), numbers, strict=False):
                if batch.nbytes > LONGEST and batch.slice(index, 1).nbytes > LONGEST:
                    yield Record.too_large(number)
                else:
                    yield Record(
                        number,
                        functools.partial(row_at, batch, index),
                        batch.nbytes // 256,
                        arrow=(batch, index),
                    )
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise BatchgenError(f"the input is not valid Parquet: {brief(error)}") from None


def row_at(batch: Any, index: int) -> Row:
    row = batch.slice(index, 1)
    for number, field in enumerate(row.schema):
        if getattr(field.type, "unit", None) == "ns":  # Python's own types are too coarse.
            row = row.set_column(number, field.name, row[number].cast("string"))
    try:
        return Row(_as_json(row.to_pylist(maps_as_pydicts="strict")[0]))
    except (ValueError, OverflowError, KeyError) as error:
        raise RequestError(f"the row cannot be read: {brief(error)}", "invalid_row") from None


def _as_json(value: Any) -> Any:
    """Dates become ISO 8601, bytes text or else base64, and decimals and the like their text."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return str(value) if math.isinf(value) else finite(value)
    if isinstance(value, dict):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_json(item) for item in value]
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)
