"""Rewrites outputs as one file in any format, for `merge` and to export a finished job."""

import contextlib
import hashlib
import itertools
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from batchgen.formats.disk import AtomicFile, digest_of, is_stream
from batchgen.formats.readers.files import public_name
from batchgen.formats.writers.formats import OutputFormat, OutputWriter, open_stream, stream_writer
from batchgen.formats.writers.stored import StoredOutput
from batchgen.job.shards import Shard
from batchgen.protocol.errors import BatchgenError, brief

T = TypeVar("T")


class Url(NamedTuple):
    """A remote file to write."""

    text: str

    @property
    def name(self) -> str:
        return str(self).rpartition("/")[2]

    def __str__(self) -> str:
        return public_name(self.text)


def named(target: Path | Url | None) -> Path | None:
    """A path with the target's extension."""
    return Path(target.name) if isinstance(target, Url) else target


@contextlib.contextmanager
def destination(
    path: Path | Url | None, form: OutputFormat, overwrite: bool, source: Path
) -> Iterator[OutputWriter]:
    """A file appears when the block ends. A `path` of None is stdout.

    A new file is as private as `source`, from which its results come.
    """
    form.check()
    if isinstance(path, Url):
        with tempfile.TemporaryDirectory() as folder:
            with destination(Path(folder, "whole"), form, overwrite, source) as writer:
                yield writer
            _upload(Path(folder, "whole"), path, overwrite)
        return
    if path is None or is_stream(path):
        with open_stream(path, form) as write, stream_writer(write, form) as writer:
            yield writer
        return
    with (
        contextlib.closing(AtomicFile(path, source=source)) as file,
        contextlib.closing(OutputWriter(form, file.write, path.resolve().parent)) as writer,
    ):
        yield writer
        writer.finish()
        if os.path.exists(path) and not overwrite and digest_of(path) != file.digest.hexdigest():
            raise BatchgenError(f"{path} exists: move it, or pass --overwrite to replace it")
        file.publish()


def _upload(path: Path, url: Url, overwrite: bool) -> None:
    import fsspec  # Local files should not wait for this import.

    try:
        system, remote = fsspec.url_to_fs(url.text)
        if not overwrite and system.exists(remote):
            with system.open(remote, "rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() == digest_of(path):
                    return
            raise BatchgenError("it exists: move it, or pass --overwrite to replace it")
        system.put_file(str(path), remote)
    except Exception as error:  # Each file system has its own exceptions.
        raise BatchgenError(f"cannot write {url}: {public_name(brief(error))}") from None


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
