"""The results in a file that `run` wrote, found by id. `compare` and `--draft-file` read these."""

import contextlib
import io
import itertools
import json
import os
import pickle
import shutil
import sys
import tempfile
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from batchgen.formats.disk import scratch_table, stamp, writing
from batchgen.formats.readers.files import STDIN
from batchgen.formats.writers.flat import Entry
from batchgen.formats.writers.stored import StoredOutput
from batchgen.job.resume.manifest import load_manifest
from batchgen.job.resume.output import companions
from batchgen.job.shards import Shard, shard_from
from batchgen.protocol.errors import BatchgenError

T = TypeVar("T")


class EarlierOutput(NamedTuple):
    name: str  # for messages
    shard: Shard  # of the job that wrote it
    entries: Iterator[Entry]


@contextlib.contextmanager
def earlier_output(name: str, id_field: str | None) -> Iterator[EarlierOutput]:
    """The file is opened at once, so it may be replaced while its entries are read."""
    shown_name, settings = ("stdin", {}) if name == STDIN else (name, _settings_beside(Path(name)))
    shard = shard_from(settings.get("--shard", "0/1"))
    with _seekable(name) as file:
        before, stored = stamp(os.fstat(file.fileno())), StoredOutput(file, shown_name)

        def entries() -> Generator[Entry, None, None]:
            positions = itertools.count(shard.index, shard.count)
            yield from stored.entries(id_field or settings.get("--id-field"), positions)
            if stamp(os.fstat(file.fileno())) != before:
                raise BatchgenError(f"{shown_name} changed while it was being read")

        with contextlib.closing(entries()) as opened:
            yield EarlierOutput(shown_name, shard, opened)


class ById(Generic[T]):
    """Items with their ids, each to be taken once. A repeated id's are taken in their order.

    The source is read just as far as the item that is wanted. Those that it passes wait on the
    disk, so a source in the right order sets nothing aside.
    """

    def __init__(self, source: Iterator[tuple[str | int, T]]) -> None:
        self._source, self._numbers = source, itertools.count()
        self._passed = scratch_table("passed (id, number, item, PRIMARY KEY (id, number))")

    def take(self, identity: str | int) -> T | None:
        key, passed = _key(identity), self._passed
        earliest = "SELECT number, item FROM passed WHERE id = ? ORDER BY number LIMIT 1"
        if row := passed.execute(earliest, (key,)).fetchone():
            passed.execute("DELETE FROM passed WHERE id = ? AND number = ?", (key, row[0]))
            found: T = pickle.loads(row[1])
            return found
        for other, item in self._source:
            if _key(other) == key:
                return item
            row = _key(other), next(self._numbers), pickle.dumps(item)
            passed.execute("INSERT INTO passed VALUES (?, ?, ?)", row)
        return None

    def rest(self) -> Iterator[T]:
        passed = self._passed.execute("SELECT item FROM passed ORDER BY number")
        yield from (pickle.loads(item) for (item,) in passed)
        yield from (item for _, item in self._source)


def _key(identity: str | int) -> str:
    return json.dumps(str(identity))  # Escaped, because SQLite refuses a lone surrogate.


def _settings_beside(output: Path) -> dict[str, Any]:
    """They say where a flat row's id is. A file needs no manifest to be read."""
    with contextlib.suppress(BatchgenError):
        if manifest := load_manifest(companions(output)[1], remedy=""):
            return manifest.settings
    return {}


@contextlib.contextmanager
def _seekable(name: str) -> Iterator[io.BufferedReader]:
    """A pipe is copied, since Parquet is read from its end."""
    with contextlib.ExitStack() as stack:
        try:
            file: Any = stack.enter_context(
                open(os.dup(sys.stdin.fileno()) if name == STDIN else name, "rb")
            )
        except (OSError, AttributeError) as error:
            raise BatchgenError(
                f"cannot read {name}: {getattr(error, 'strerror', 'it is closed')}"
            ) from None
        if file.isatty():
            raise BatchgenError("no input: pipe a file of results in")
        if not file.seekable() or file.tell():
            with writing("a temporary copy of the input"):
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, file)
                file.seek(0)
        yield file
