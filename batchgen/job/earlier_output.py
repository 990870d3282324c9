"""The results in a file that `run` wrote, found by id. `compare` and `--draft-file` read these."""

import contextlib
import itertools
import json
import os
import pickle
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from batchgen.formats.disk import scratch_table
from batchgen.formats.readers.files import STDIN, InputFile
from batchgen.formats.writers.flat import Entry
from batchgen.formats.writers.stored import StoredOutput
from batchgen.job.resume.files import JobFiles
from batchgen.job.resume.manifest import load_manifest
from batchgen.job.shards import Shard, shard_from
from batchgen.protocol.errors import BatchgenError

T = TypeVar("T")

_URL = re.compile(r"(?:[\w+.-]+::)*([a-zA-Z][\w+.-]+):/")  # `Path` drops the second slash.


class EarlierOutput(NamedTuple):
    name: str  # for messages
    shard: Shard  # of the job that wrote it
    entries: Iterator[Entry]


@contextlib.contextmanager
def earlier_output(name: str, id_field: str | None) -> Iterator[EarlierOutput]:
    """The file is opened at once, so it may be replaced while its entries are read."""
    if (url := _URL.match(name)) and not os.path.exists(name):
        # Only the scheme is shown, since the rest may hold a password or a token.
        raise BatchgenError(f"cannot read results from a URL ({url[1]}://...): download the file")
    if name == STDIN and sys.stdin and sys.stdin.isatty():
        raise BatchgenError("no input: pipe a file of results in")
    settings = {} if name == STDIN else _settings_beside(Path(name))
    shard = shard_from(settings.get("--shard", "0/1"))
    positions = itertools.count(shard.index, shard.count)
    with contextlib.closing(InputFile.local(name, is_alone=True)) as file:
        file.make_repeatable()  # A pipe is copied, since Parquet is read from its end.
        with file.open(seeks=True) as content:
            stored = StoredOutput(content, file.name)
            entries = stored.entries(id_field or settings.get("--id-field"), positions)
            with contextlib.closing(entries):
                yield EarlierOutput(file.name, shard, entries)


class ById(Generic[T]):
    """Looks items up by id. Each is taken once, and items with the same id are taken in order.

    The source is read only as far as the wanted item. Skipped items are kept on disk, so a source
    that is already in the right order needs no space.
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
    """The manifest's settings, if there is one. They say where a flat row's id is."""
    with contextlib.suppress(BatchgenError):
        if manifest := load_manifest(JobFiles(output).manifest, remedy=""):
            return manifest.settings
    return {}
