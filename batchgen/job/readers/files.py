"""The bytes of one input: a file on this machine, a pipe, or a file at a URL."""

import contextlib
import io
import os
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from batchgen.data.errors import BatchgenError, brief
from batchgen.job.disk import stamp, write_all, writing

STDIN = "-"
_BUFFER = 2**16
_LONGEST_MARK = 16  # bytes at a file's start that say what it is
# What the file systems of fsspec call the facts that change with a file's content.
_VERSION_KEYS = ("size", "ETag", "etag", "blob_id", "mtime", "created")


class InputChanged(BatchgenError):
    def __init__(self, name: str) -> None:
        super().__init__(f"{name} changed while it was being read")


@contextlib.contextmanager
def reading(name: str) -> Iterator[None]:
    """Each file system and decompressor has exceptions of its own, so this takes them all."""
    try:
        yield
    except BatchgenError:
        raise
    except Exception as error:
        if status := getattr(error.__cause__ or error, "status", None):  # Its text has the query.
            cause = f"the server answered {status}"
        elif isinstance(error, FileNotFoundError) and not error.strerror:  # It holds only the path.
            cause = brief(error.__cause__) if error.__cause__ else "No such file or directory"
        else:
            cause = getattr(error, "strerror", None) or brief(error)
        raise BatchgenError(f"cannot read {name}: {cause}") from None


class InputFile:
    """Attributes:
    name: for messages and errors. Its extension gives the format.
    repeatable: whether it can be opened more than once.
    status: of a regular file on this machine, as it was when the job began.
    is_listed: whether a folder or a glob gave it.
    partition: the columns that folders such as `lang=en/` give to its rows.
    """

    def __init__(self, name: str) -> None:
        self.name, self.repeatable, self.is_listed = name, True, False
        self.status: os.stat_result | None = None
        self.partition: dict[str, str | None] = {}
        self._held = contextlib.ExitStack()

    def open(self) -> contextlib.AbstractContextManager[io.BufferedReader]:
        raise NotImplementedError

    def make_repeatable(self) -> None:
        """Call this before the first `open`."""

    def require_unchanged(self) -> None:
        """Raises `InputChanged`."""

    def close(self) -> None:
        self._held.close()


def local_input(path: str, is_alone: bool) -> InputFile:
    """A job's only file is held open, so that it may be moved or replaced while the job runs."""
    name = "stdin" if path == STDIN else path

    def opened() -> io.FileIO:
        return io.FileIO(os.dup(sys.stdin.fileno()) if path == STDIN else path)

    with reading(name):
        status = os.stat(sys.stdin.fileno() if path == STDIN else path)
        if not stat.S_ISREG(status.st_mode):
            return Pipe(name, opened)
        return _LocalFile(name, status, opened() if is_alone or path == STDIN else None)


class _LocalFile(InputFile):
    """It is checked after every read, so no line is ever spliced from two versions."""

    def __init__(self, name: str, status: os.stat_result, held: io.FileIO | None) -> None:
        super().__init__(name)
        self.status, self._stamp, self._size = status, stamp(status), status.st_size
        self._file = held and self._held.enter_context(held)
        self._start = held.tell() if held else 0  # A script may have read some of stdin.

    @contextlib.contextmanager
    def open(self) -> Iterator[io.BufferedReader]:
        self.require_unchanged()
        with reading(self.name):
            file = io.FileIO(os.dup(self._file.fileno()) if self._file else self.name)

        def read(size: int, offset: int) -> bytes:
            data = os.pread(file.fileno(), size, self._start + offset)
            if stamp(os.fstat(file.fileno())) != self._stamp:
                raise InputChanged(self.name)
            return data

        with file:
            yield buffered(self.name, read, lambda: self._size - self._start)

    def require_unchanged(self) -> None:
        if stamp(os.fstat(self._file.fileno()) if self._file else Path(self.name)) != self._stamp:
            raise InputChanged(self.name)


class Pipe(InputFile):
    """Bytes that come only once. To be repeatable, they are copied to a temporary file."""

    def __init__(self, name: str, opened: Callable[[], Any]) -> None:
        super().__init__(name)
        self.repeatable, self._opened = False, opened
        self._pipe: Any = None
        self._copy, self._copied = -1, 0

    def make_repeatable(self) -> None:
        if not self.repeatable:
            with writing("a temporary copy of the input"):
                self._copy = self._held.enter_context(tempfile.TemporaryFile()).fileno()  # noqa: SIM115
            self.repeatable = True

    @contextlib.contextmanager
    def open(self) -> Iterator[io.BufferedReader]:
        if self._pipe is None:
            with reading(self.name):
                self._pipe = self._held.enter_context(self._opened())
        if self.repeatable:
            yield buffered(self.name, self._read_copy, lambda: self._copy_up_to(sys.maxsize))
        else:
            yield buffered(self.name, lambda size, offset: self._pipe.read(size))

    def _read_copy(self, size: int, offset: int) -> bytes:
        self._copy_up_to(max(offset + 1, _LONGEST_MARK))  # No more, as the pipe may never end.
        return os.pread(self._copy, size, offset)

    def _copy_up_to(self, end: int) -> int:
        while self._copied < end and (data := self._pipe.read(2**20)):
            with writing("a temporary copy of the input"):
                write_all(self._copy, data)
            self._copied += len(data)
        return self._copied


class RemoteFile(InputFile):
    """A file of an fsspec file system. Asking for its version is slow, so each pass asks twice."""

    def __init__(self, name: str, system: Any, path: str) -> None:
        super().__init__(name)
        self._system, self._path = system, path
        self._version: list[object] | None = None

    @contextlib.contextmanager
    def open(self) -> Iterator[io.BufferedReader]:
        self._compare_version()
        with reading(self.name):
            file = self._system.open(self._path, "rb")

        def read(size: int, offset: int) -> Any:
            file.seek(offset)
            return file.read(size)

        with file:
            yield buffered(self.name, read, lambda: file.seek(0, os.SEEK_END))
        self._compare_version()

    def _compare_version(self) -> None:
        with reading(self.name):
            self._system.invalidate_cache(self._path)
            facts = self._system.info(self._path)
        earlier, self._version = self._version, [facts.get(key) for key in _VERSION_KEYS]
        if earlier not in (None, self._version):
            raise InputChanged(self.name)


def buffered(
    name: str, read: Callable[[int, int], bytes], size: Callable[[], int] | None = None
) -> io.BufferedReader:
    """A file made of `read(size, offset)`, whose failures name it. With a `size` it can seek."""
    return io.BufferedReader(_Raw(name, read, size), _BUFFER)


class _Raw(io.RawIOBase):
    def __init__(
        self, name: str, read: Callable[[int, int], bytes], size: Callable[[], int] | None
    ) -> None:
        self._name, self._read, self._size, self._offset = name, read, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._size is not None

    def readinto(self, buffer: Any) -> int:
        with reading(self._name):
            data = self._read(len(buffer), self._offset)
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END and self._size:
            with reading(self._name):
                offset += self._size()
        self._offset = offset + (self._offset if whence == os.SEEK_CUR else 0)
        return self._offset
