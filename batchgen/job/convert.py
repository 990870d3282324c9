"""Rewrites outputs as one file in any format, for `merge` and to export a finished job."""

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from batchgen.formats.disk import AtomicFile, digest_of, is_stream
from batchgen.formats.writers.formats import OutputFormat, OutputWriter, stream_writer
from batchgen.formats.writers.stored import StoredOutput
from batchgen.job.shards import Shard
from batchgen.protocol.errors import BatchgenError

T = TypeVar("T")


@contextlib.contextmanager
def destination(path: Path | None, form: OutputFormat, overwrite: bool) -> Iterator[OutputWriter]:
    """A file appears when the block ends. A `path` of None is stdout."""
    form.check()
    if path is None or is_stream(path):
        with stream_writer(path, form) as writer:
            yield writer
        return
    with (
        contextlib.closing(AtomicFile(path)) as draft,
        contextlib.closing(OutputWriter(form, draft.write, path.resolve().parent)) as writer,
    ):
        yield writer
        writer.finish()
        if os.path.exists(path) and not overwrite and digest_of(path) != draft.digest.hexdigest():
            raise BatchgenError(f"{path} exists: move it, or pass --overwrite to replace it")
        draft.publish()


def convert(
    parts: list[tuple[StoredOutput, Shard]], id_field: str | None, writer: OutputWriter
) -> None:
    """Interleaves the results of `parts`, which must be in shard order."""
    forms = [writer.format, *(stored.format for stored, _ in parts if stored.format)]
    if not any(form.flat for form in forms):  # These lines are not even parsed.
        for line in _in_turn([stored.lines() for stored, _ in parts]):
            writer.write_bytes(line)
        return
    readers = [
        stored.entries(id_field, itertools.count(shard.index, shard.count))
        for stored, shard in parts
    ]
    for entry in _in_turn(readers):
        writer.expect(entry.columns, entry.asked)
        writer.write(entry)


def _in_turn(readers: Sequence[Iterator[T]]) -> Iterator[T]:
    return (item for turn in itertools.zip_longest(*readers) for item in turn if item is not None)
