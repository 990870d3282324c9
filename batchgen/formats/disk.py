"""A job's use of the disk: writes that survive a crash, and tables too large for memory."""

import contextlib
import hashlib
import os
import re
import secrets
import sqlite3
import stat
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from batchgen.protocol.errors import BatchgenError, UsageError

PARTIAL_SUFFIX = ".batchgen-draft"  # of an `AtomicFile` that is not yet published
# Control characters that a terminal would obey, in UTF-8. They are shown as JSON escapes.
_CONTROLS = re.compile(rb"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]|\r(?!\n)|\xc2[\x80-\x9f]")


class writing:
    """In this block, an `OSError` becomes an error that names the file being written.

    It is a class because it is entered for every line, and a generator costs five times as much.
    """

    def __init__(self, name: Path | str) -> None:
        self._name = name

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, OSError) and not isinstance(error, BrokenPipeError):
            raise BatchgenError(f"cannot write {self._name}: {error.strerror}") from None


def write_all(descriptor: int, data: bytes | bytearray) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]


@contextlib.contextmanager
def streaming(path: Path | None, is_text: bool = True) -> Iterator[Callable[[bytes], None]]:
    """An unbuffered writer to a device or a FIFO, or else to stdout."""
    name = path or "to stdout"
    with contextlib.ExitStack() as stack:
        with writing(name):
            descriptor = (stack.enter_context(open(path, "ab")) if path else sys.stdout).fileno()
        is_terminal = os.isatty(descriptor)
        if is_terminal and not is_text:
            raise UsageError(
                "this format is not text, so a terminal cannot show it: give -o a file"
            )

        def write(data: bytes) -> None:
            if is_terminal:
                data = _CONTROLS.sub(lambda found: b"\\u%04x" % ord(found[0].decode()), data)
            with writing(name):
                write_all(descriptor, data)

        yield write


def is_stream(path: Path) -> bool:
    """Whether it is a device or a FIFO. /dev/stdout counts even when it points at a file."""
    if path.absolute().parent in (Path("/dev"), Path("/dev/fd"), Path("/proc/self/fd")):
        return os.path.exists(path)
    return os.path.exists(path) and not os.path.isfile(path)


def stamp(path: Path | os.stat_result) -> list[int] | None:
    """A file's size, time and inode, or None if it is absent."""
    try:
        status = path.stat() if isinstance(path, Path) else path
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ino]


def digest_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise BatchgenError(f"cannot read {path}: {error.strerror}") from None


def make_as_private_as(model: Path, path: Path) -> None:
    """Take from `path` any access for other users that `model` does not give them."""
    with contextlib.suppress(OSError):  # One is absent, or the file system has no permissions.
        wanted, found = model.stat(), path.stat()
        allowed = wanted.st_mode | stat.S_IRWXU
        if wanted.st_gid != found.st_gid and not allowed & stat.S_IROTH:
            allowed &= ~stat.S_IRWXG  # The two groups have different members.
        if stat.S_IMODE(found.st_mode) & ~allowed:
            path.chmod(found.st_mode & allowed)


def open_as_private_as(model: Path, path: Path, mode: str) -> IO[bytes]:
    """A new file is private from its first moment, since access is checked only on opening."""
    permissions = 0o666
    with contextlib.suppress(OSError):
        permissions &= model.stat().st_mode | stat.S_IRWXU
    file = open(path, mode, opener=lambda name, flags: os.open(name, flags, permissions))  # noqa: SIM115
    make_as_private_as(model, path)
    return file


class AtomicFile:
    """A file that gets its name only when it is complete and synced to the disk."""

    def __init__(self, path: Path, journal: Path | None = None, source: Path | None = None) -> None:
        """If a job owns `path`, pass its `journal`. The file is then as private as the journal.

        Any other is as private as the file that it replaces, or else as the `source` of its data.

        A job holds a lock, so its partial file has a fixed name and replaces one left by a kill.
        Other partial files have random names, since two processes may write one path at once.
        """
        self._path = path.resolve()
        tag = "" if journal else f".{secrets.token_hex(4)}"
        self._partial = self._path.with_name(self._path.name + tag + PARTIAL_SUFFIX)
        self.digest = hashlib.sha256()
        with writing(path):
            self._partial.unlink(missing_ok=True)
            model = journal or (source if source and not self._path.exists() else self._path)
            self._file = open_as_private_as(model, self._partial, "xb")

    def write(self, data: bytes) -> None:
        self.digest.update(data)
        with writing(self._path):
            self._file.write(data)

    def publish(self) -> None:
        with writing(self._path):
            self._file.flush()
            with contextlib.suppress(OSError):  # Keep the permissions of a file that it replaces.
                self._partial.chmod(self._path.stat().st_mode)
            os.fsync(self._file)
            # On a file system without locks, a second job may have replaced the partial file.
            if not os.path.samestat(os.fstat(self._file.fileno()), self._partial.stat()):
                raise BatchgenError(f"another process is writing {self._path}")
            self._partial.replace(self._path)
        with contextlib.suppress(OSError):  # Not every file system can sync a folder.
            folder = os.open(self._path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)

    def close(self) -> None:
        """Delete the file, unless it was published."""
        with contextlib.suppress(OSError):
            self._file.close()
        self._partial.unlink(missing_ok=True)


def replace_file(
    path: Path, data: bytes, journal: Path | None = None, source: Path | None = None
) -> None:
    with contextlib.closing(AtomicFile(path, journal, source)) as file:
        file.write(data)
        file.publish()


class _Scratch(sqlite3.Connection):
    def execute(self, *query: Any) -> sqlite3.Cursor:
        try:
            return super().execute(*query)
        except sqlite3.OperationalError as error:
            raise BatchgenError(f"cannot write a temporary file ({error}): set TMPDIR") from None

    def __del__(self) -> None:
        self.close()


def scratch_table(definition: str) -> sqlite3.Connection:
    """SQLite keeps the table in memory while it is small, and then in a nameless temporary file."""
    database = sqlite3.connect("", factory=_Scratch, check_same_thread=False)
    database.execute("PRAGMA journal_mode = OFF")
    database.execute("PRAGMA cache_size = -32000")  # KiB
    database.execute(f"CREATE TABLE {definition} WITHOUT ROWID")
    return database
