"""An output's format, and the writer that turns results into its bytes.

A new table format is a `TableWriter`. Name it in `_TITLES` and `_BY_SUFFIX`, create it in
`OutputWriter`, and give `StoredOutput` a way to recognise and read it.
"""

import contextlib
import importlib.util
import sys
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchgen.formats.disk import streaming
from batchgen.formats.vectors import with_embedding
from batchgen.formats.writers.derived import TableLayout
from batchgen.formats.writers.encoding import json_line
from batchgen.formats.writers.flat import RESULT_COLUMNS, Columns, Entry, as_dict, flat_objects
from batchgen.formats.writers.results import nested_line
from batchgen.formats.writers.tables import CsvWriter, TableWriter
from batchgen.protocol.errors import BatchgenError, UsageError
from batchgen.protocol.options import one_of

_TITLES = {"jsonl": "JSONL", "parquet": "Parquet", "csv": "CSV"}
OUTPUT_FORMATS = tuple(_TITLES)
_BY_SUFFIX = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv"}
_BY_SUFFIX |= {".parquet": "parquet", ".pq": "parquet"}
_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd"}
# These extensions promise another format, and are refused. Any other name gets JSON Lines.
_NOT_WRITTEN = frozenset(
    """.7z .arrow .avro .br .bz2 .db .feather .gzip .h5 .html .ipc .lz4 .lzma .npy .npz .ods .orc
    .pickle .pkl .sqlite .tab .tar .tgz .tsv .xls .xlsm .xlsx .xml .xz .yaml .yml .zip
    .zstd""".split()  # noqa: SIM905
)
NO_LAYOUT = TableLayout()


@dataclass(frozen=True)
class OutputFormat:
    name: str = "jsonl"
    flat: bool = False
    compression: str | None = None
    layout: TableLayout = NO_LAYOUT

    def __str__(self) -> str:
        name = "flat JSONL" if self.flat and self.name == "jsonl" else _TITLES[self.name]
        flags = self.layout.flags
        renamed = flags.output_field and f"--output-field {flags.output_field}"
        extras = " and ".join(
            filter(None, [self.compression, renamed, "--expand-json" * flags.expand_json])
        )
        return f"{name} with {extras}" if extras else name

    def check(self) -> None:
        """Checks for the format's library before the job starts."""
        if self.name == "parquet" and not importlib.util.find_spec("pyarrow"):
            raise BatchgenError("Parquet needs pyarrow: pip install 'batchgen[parquet]'")


PLAIN = OutputFormat()


def format_for(
    path: Path | None,
    name: str | None,
    flat: bool,
    usual: OutputFormat = PLAIN,
    layout: TableLayout = NO_LAYOUT,
) -> OutputFormat:
    """The flags decide first, then the file's extension, and then `usual`."""
    file = Path(path.name.lower() if path else "")
    compression = _COMPRESSIONS.get(file.suffix)
    suffix = Path(file.stem).suffix if compression else file.suffix
    if name is None and suffix in _NOT_WRITTEN:
        raise UsageError(
            f"batchgen writes no {suffix} files: give {path} a name that ends in .jsonl, .csv, "
            ".parquet, .jsonl.gz or .jsonl.zst, or choose its content with --output-format"
        )
    name = one_of("--output-format", name or _BY_SUFFIX.get(suffix, usual.name), OUTPUT_FORMATS)
    if name == "parquet" and compression:
        raise UsageError(f"Parquet is already compressed: leave {file.suffix} off the name {path}")
    taken = {"", *RESULT_COLUMNS, (layout.id_field or "custom_id").casefold()} - {"response"}
    if (field := layout.flags.output_field) is not None and field.casefold() in taken:
        raise UsageError(
            f"--output-field cannot be {field!r}, which is empty or names another column"
        )
    flat = flat or bool(layout.flags) or name != "jsonl" or (name == usual.name and usual.flat)
    return OutputFormat(name, flat, compression, layout)


class OutputWriter:
    """Only uncompressed JSON Lines can be read before `finish` has been called."""

    def __init__(
        self, form: OutputFormat, send: Callable[[bytes], Any], folder: Path | None
    ) -> None:
        """A table's rows wait in `folder`, or else in the system's temporary one."""
        self.format, self._send = form, send
        self._compressor: Any = None
        if form.compression == "gzip":  # This header holds no time and no name.
            self._compressor = zlib.compressobj(wbits=31)
        elif form.compression:
            checked = {zstd().CompressionParameter.checksum_flag: True}
            self._compressor = zstd().ZstdCompressor(options=checked)
        self._table: TableWriter | None = None
        if form.name == "csv":
            self._table = CsvWriter(self.write_bytes, folder, form.layout)
        elif form.name == "parquet":
            from batchgen.formats.writers.parquet import ParquetWriter  # pyarrow is an extra.

            self._table = ParquetWriter(self.write_bytes, folder, form.layout)

    def expect(self, columns: Columns, asked: Collection[str]) -> None:
        """Call this for each line of the input, before its result is written."""
        if self._table:
            self._table.expect(columns, asked)

    def write(self, entry: Entry) -> None:
        if "vectors" in entry.outcome or "embedding" in entry.outcome:
            entry.outcome = with_embedding(entry.outcome, keeps_bytes=self.format.name == "parquet")
        if self._table:
            self._table.write(entry)
        elif self.format.flat:
            for row in flat_objects(entry, self.format.layout):
                self.write_bytes(json_line(row))
        else:
            data = {**as_dict(entry.columns)}
            data.pop(entry.id_column, None)
            self.write_bytes(nested_line(entry.id, entry.outcome, data))

    def put_last(self, names: Iterable[str]) -> None:
        if self._table:
            self._table.put_last(names)

    def write_bytes(self, data: bytes) -> None:
        if data := self._compressor.compress(data) if self._compressor else data:
            self._send(data)

    def finish(self) -> None:
        if self._table:
            self._table.finish()
        if self._compressor:
            self._send(self._compressor.flush())

    def close(self) -> None:
        if self._table:
            self._table.close()


@contextlib.contextmanager
def open_stream(
    path: Path | None, form: OutputFormat, before: Callable[[], object] = lambda: None
) -> Iterator[Callable[[bytes], None]]:
    """A device, a FIFO or stdout. `before` is called ahead of each write."""
    with streaming(path, is_text=form.name != "parquet" and not form.compression) as send:

        def write(data: bytes) -> None:
            before()
            send(data)

        yield write


@contextlib.contextmanager
def stream_writer(write: Callable[[bytes], None], form: OutputFormat) -> Iterator[OutputWriter]:
    """To what `open_stream` gave."""
    with contextlib.closing(OutputWriter(form, write, None)) as writer:
        yield writer
        writer.finish()


def zstd() -> Any:
    return importlib.import_module(
        "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
    )
