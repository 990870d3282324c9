"""Opens one input: a local file, a pipe, or a file at a URL. Every failure names the input."""

import contextlib
import io
import os
import re
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from batchgen.formats.disk import stamp, write_all, writing
from batchgen.protocol.errors import BatchgenError, brief

STDIN = "-"
_BUFFER_SIZE = 2**16
_USER_INFO = re.compile(r"(?<=://)[^/?#]*@")
# Outside HTTP a `?` may be a glob's, so there it begins a query only if `name=` follows.
_QUERY = re.compile(r"(https?://[^?#]*)[?#].*|(://.*?)\?[^/]*=.*", re.IGNORECASE | re.DOTALL)


class InputChanged(BatchgenError):
    def __init__(self, name: str) -> None:
        super().__init__(f"{name} changed while it was being read")


def public_name(text: str) -> str:
    """An input's name or a message, without a URL's user info or query, which may be secret."""
    return "stdin" if text == STDIN else _QUERY.sub(r"\1\2", _USER_INFO.sub("", text))


@contextlib.contextmanager
def reading(name: str) -> Iterator[None]:
    """Catches every exception, since each file system and decompressor has its own."""
    try:
        yield
    except BatchgenError:
        raise
    except Exception as error:
        if status := getattr(error.__cause__ or error, "status", None):
            cause = f"the server answered {status}"
        elif isinstance(error, FileNotFoundError) and not error.strerror:  # It holds only the path.
            cause = brief(error.__cause__) if error.__cause__ else "No such file or directory"
        else:
            cause = getattr(error, "strerror", None) or brief(error)
        raise BatchgenError(f"cannot read {name}: {public_name(cause)}") from None


class InputFile:
    """One file of the input, which can be opened for each pass.

    Attributes:
        name: for messages and errors. Its extension gives the format.
        repeatable: whether it can be opened more than once.
        status: of a regular local file, as it was when the job began.
        is_listed: whether it was found in a folder or by a glob.
        is_output: whether a manifest beside it shows that batchgen wrote it.
        root: the folder in which it was listed. For a glob, the part before any wildcard.
        partition: the columns that folders such as `lang=en/` give to its rows.
    """

    def __init__(self, name: str, opener: Callable[[], Any], is_stream: bool = False) -> None:
        self.name = name
        self.repeatable = not is_stream
        self.status: os.stat_result | None = None
        self.is_listed = self.is_output = False
        self.root: str | None = None
        self.partition: dict[str, str | None] = {}
        self._opener, self._is_stream = opener, is_stream
        self._held: Any = None  # a stream, or a file that stays open between passes
        self._copy: Any = None  # of what has been read from a stream

    @classmethod
    def local(cls, path: str, is_alone: bool) -> "InputFile":
        """A job's only file is held open, so that it may be moved or replaced during the job."""
        name = public_name(path)
        with reading(name):
            target = sys.stdin.fileno() if path == STDIN else path
            status = os.stat(target)
            is_stream = not stat.S_ISREG(status.st_mode)
            if path == STDIN and not is_stream:  # If a script has read a part, the rest is input.
                is_stream = os.lseek(sys.stdin.fileno(), 0, os.SEEK_CUR) > 0
            file = cls(name, lambda: io.FileIO(target, closefd=path != STDIN), is_stream)
            if not is_stream:
                file.status = status
                file.is_output = os.path.isfile(os.path.realpath(path) + ".manifest")
                if is_alone or path == STDIN:
                    file._held = file._opener()
        return file

    def make_repeatable(self) -> None:
        """From here on a stream is copied to a temporary file. Call this before `open`."""
        if not self.repeatable:
            with writing("a temporary copy of the input"):
                self._copy = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            self.repeatable = True

    @contextlib.contextmanager
    def open(self, seeks: bool) -> Iterator[io.BufferedReader]:
        self.require_unchanged()
        with contextlib.ExitStack() as stack:
            with reading(self.name):
                if self._is_stream:
                    file = self._open_stream(seeks)
                else:
                    file = self._held or stack.enter_context(self._opener())
                    file.seek(0)

            def read(size: int) -> Any:
                data = file.read(size)
                if self._copy and not data:
                    data = self._copy_more(size)
                self.require_unchanged()  # So no line is ever spliced from two versions.
                return data

            yield checked(self.name, read, file.seek if seeks else None)

    def _open_stream(self, seeks: bool) -> Any:
        """Only a reader that seeks waits for the stream's end, which may never come."""
        self._held = self._held or self._opener()
        if not self._copy:
            return self._held
        self._copy.seek(0, os.SEEK_END)
        while seeks and self._copy_more(_BUFFER_SIZE):
            pass
        self._copy.seek(0)
        return self._copy

    def _copy_more(self, size: int) -> bytes:
        data: bytes = self._held.read(size)
        with writing("a temporary copy of the input"):
            write_all(self._copy.fileno(), data)
        return data

    def require_unchanged(self) -> None:
        if self.status:
            now = os.fstat(self._held.fileno()) if self._held else Path(self.name)
            if stamp(now) != stamp(self.status):
                raise InputChanged(self.name)

    def close(self) -> None:
        for file in filter(None, [self._held, self._copy]):
            file.close()


def checked(
    name: str, read: Callable[[int], bytes], seek: Callable[[int, int], int] | None = None
) -> io.BufferedReader:
    """A file object made of `read` and `seek`, whose failures name the input."""
    return io.BufferedReader(_CheckedFile(name, read, seek), _BUFFER_SIZE)


class _CheckedFile(io.RawIOBase):
    def __init__(self, name: str, read: Callable[[int], bytes], seek: Any) -> None:
        self._name, self._read, self._seek = name, read, seek

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._seek is not None

    def readinto(self, buffer: Any) -> int:
        with reading(self._name):
            data = self._read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        with reading(self._name):
            return int(self._seek(offset, whence)) if self._seek else super().seek(offset, whence)
