"""A program's output: none, one or several flat rows for each row of the input.

    task   answer  error  prompt_tokens  completion_tokens
    2 + 2  4              12             2

To a reader, the returned columns are more of the input's. So a shard's output does not show which
of its rows belong together, and its manifest has a `ProgramShape` for `merge`.
"""

import base64
import dataclasses
import itertools
import zlib
from array import array
from collections.abc import Iterator
from typing import Any

from batchgen.formats.writers.flat import COUNTS, ArrowRow, Entry, new_names
from batchgen.formats.writers.formats import OutputWriter
from batchgen.formats.writers.stored import StoredOutput
from batchgen.formats.writers.tables import SPARE_COLUMNS
from batchgen.job.resume.manifest import ProgramShape
from batchgen.job.shards import WHOLE_INPUT, Shard

_MAX_COLUMNS = 10 * SPARE_COLUMNS  # that are kept in order, in case each row has new ones


class ProgramOutput:
    """Call `write` for each row of the input, in order, and then `finish`."""

    def __init__(self, writer: OutputWriter, shard: Shard | None = None) -> None:
        self._writer = writer
        shard = shard or WHOLE_INPUT
        self._positions = itertools.count(shard.index, shard.count)
        self._columns: dict[str, int] = {}
        self._compressor, self._counts = zlib.compressobj(), bytearray()

    def write(self, entry: Entry) -> None:
        """Its outcome has the `rows` that the program returned, unless it failed."""
        outcome, position = dict(entry.outcome), next(self._positions)
        rows: list[dict[str, Any]] = outcome.pop("rows", [{}])
        columns = entry.columns
        own = columns.batch.schema.names if isinstance(columns, ArrowRow) else columns
        for added in rows:
            for name in added:
                if name not in own and len(self._columns) < _MAX_COLUMNS:
                    self._columns.setdefault(name, position)
            self._writer.write(dataclasses.replace(entry, outcome=outcome, added=added))
        self._counts += self._compressor.compress(array("I", [len(rows)]))

    def finish(self) -> None:
        self._writer.put_last(self._columns)

    def shape(self, digest: str) -> ProgramShape:
        counts = base64.b64encode(self._counts + self._compressor.flush()).decode()
        return ProgramShape(digest=digest, columns=self._columns, row_counts=counts)


def merge_rows(shards: list[tuple[StoredOutput, ProgramShape]], writer: OutputWriter) -> None:
    """Writes what one run would have. `shards` must be in order."""

    def groups(stored: StoredOutput, shape: ProgramShape) -> Iterator[list[Entry]]:
        entries = stored.entries(None, itertools.count())
        for count in array("I", zlib.decompress(base64.b64decode(shape.row_counts))):
            yield list(itertools.islice(entries, count))

    writer.expect({}, COUNTS)
    for turn in itertools.zip_longest(*itertools.starmap(groups, shards), fillvalue=[]):
        for entry in itertools.chain.from_iterable(turn):
            writer.expect(entry.columns, entry.asked)
            writer.write(entry)
    firsts = [pair for _, shape in shards for pair in shape.columns.items()]
    names = dict.fromkeys(name for name, _ in sorted(firsts, key=lambda pair: pair[1]))
    renamed = new_names(names, ["finish_reason", "error", *COUNTS])  # as the shards have them
    writer.put_last(renamed.get(name, name) for name in names)
