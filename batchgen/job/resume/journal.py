"""The append-only record of finished requests. docs/resuming.md gives its format."""

import contextlib
import errno
import fcntl
import hashlib
import json
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from batchgen.formats.disk import open_as_private_as, scratch_table, write_all, writing
from batchgen.formats.writers.encoding import json_line
from batchgen.formats.writers.results import outcome_of, result_from
from batchgen.protocol.errors import BatchgenError, RequestError
from batchgen.protocol.options import non_defaults
from batchgen.protocol.prompt import Chat, Prompt, Several
from batchgen.protocol.request import Request, Result
from batchgen.protocol.sampling_params import given

log = logging.getLogger("batchgen")

SYNC_SECONDS = 2
_LOCK_TRIES, _LOCK_SECONDS = 10, 0.02  # `is_locked` holds the lock for a moment.
# A request's fields. Any that is in neither list joins the key when it is off its default.
_IN_EVERY_KEY = ("id", "occurrence", "prompt", "params", "endpoint", "echo", "declined")
# `fallback` follows from `endpoint`.
_NOT_IN_KEY = ("metadata", "line", "size", "fallback", "file", "repeated")


def key_of(request: Request) -> str:
    """A hash of all that decides a request's result. Stored journals depend on every detail."""

    def described(prompt: Prompt) -> object:
        if isinstance(prompt, Several):
            return {"prompts": [described(one) for one in prompt.prompts]}
        if not isinstance(prompt, Chat):
            return prompt
        # As text, since the order of a tool's keys shows in the prompt, and keys are sorted below.
        options = {"options": json.dumps(prompt.options)} if prompt.options else {}
        return {"messages": prompt.messages} | options

    if isinstance(request.prompt, RequestError):  # Its message is left out, as it may be reworded.
        return _digest([str(request.id), request.occurrence])
    params = given(request.params)
    params.pop("prediction", None)  # A guess decides only how long the request takes.
    what = [described(request.prompt), params, request.endpoint]
    what += ["echo"] * request.echo + sorted(request.declined)
    if others := non_defaults(request, but=_IN_EVERY_KEY + _NOT_IN_KEY):
        what.append(others)
    return _digest([str(request.id), request.occurrence, *what])


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def read_entries(file: IO[bytes], start: int = 0) -> Iterator[tuple[int, int, dict[str, Any]]]:
    """Each with its start and size. A line that a crash tore is passed over, to run again."""
    end = file.seek(start)
    for line in file:
        start, end = end, end + len(line)
        try:
            entry = json.loads(line)
            if "dropped" not in entry:
                result_from(Request(0, ""), entry["outcome"])
            if not entry.keys() >= {"occurrence", *(() if "dropped" in entry else ("key", "id"))}:
                raise KeyError
        except (ValueError, KeyError, TypeError, AttributeError):
            log.debug("Passing over a torn line at byte %s of %s", start, file.name)
        else:
            yield start, len(line), entry


def is_locked(path: Path) -> bool:
    """Whether a run has this journal open."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


class Journal:
    """Opening one locks the job. The system drops the lock however the process ends.

    Attributes:
        entries: how many results it holds.
        size: its bytes.
        surveyed_failures: how many of the results that `survey` has found are failures.
    """

    def __init__(self, path: Path, output: Path) -> None:
        self.path, self.entries, self.surveyed_failures = path, 0, 0
        with writing(output):
            self._file = open_as_private_as(output, path, "ab+")
        self._index = scratch_table("places (key TEXT PRIMARY KEY, start, size, failed)")
        # The finished ids for which `survey` has found no result, and whether the input has them.
        self._unmatched = scratch_table(
            "ids (id TEXT, occurrence INTEGER, in_input, PRIMARY KEY (id, occurrence))"
        )
        self._unsynced_since: float | None = None
        self._has_old = False
        try:
            self._lock()
            if not os.fstat(self._file.fileno()).st_nlink:  # Its last holder removed it.
                raise BlockingIOError
        except BlockingIOError:
            self._file.close()
            raise BatchgenError(f"another process is writing {output}") from None
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                raise
            log.warning(
                "%s cannot be locked, so a second job on this output would not be refused.", path
            )
        self.size = os.fstat(self._file.fileno()).st_size

    def _lock(self) -> None:
        for _ in range(_LOCK_TRIES):
            with contextlib.suppress(BlockingIOError):
                return fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            time.sleep(_LOCK_SECONDS)
        raise BlockingIOError

    @property
    def is_empty(self) -> bool:
        return not os.fstat(self._file.fileno()).st_size

    def load(self) -> None:
        """Index the entries."""
        for start, size, entry in read_entries(self._file):
            if "dropped" in entry:
                self._forget(entry["dropped"], entry["occurrence"])
                continue
            place = entry["key"], start, size, bool(entry["outcome"]["error"])
            self._index.execute("REPLACE INTO places VALUES (?, ?, ?, ?)", place)
            self._unmatched.execute(
                "REPLACE INTO ids VALUES (?, ?, 0)", (entry["id"], entry["occurrence"])
            )
            self.entries += 1
        self._has_old = self.entries > 0
        if self.size and os.pread(self._file.fileno(), 1, self.size - 1) != b"\n":
            self._append(b"\n")

    def clear(self) -> None:
        with writing(self.path):
            self._file.truncate(0)
            os.fsync(self._file)
        self.entries, self.size, self._has_old = 0, 0, False

    def survey(self, request: Request) -> bool:
        """Note that the input has this request's id, and say whether its result is here."""
        place, identity = self._place(request), (str(request.id), request.occurrence)
        if place:
            self._forget(*identity)
            self.surveyed_failures += bool(place[2])
        else:
            query = "UPDATE ids SET in_input = 1 WHERE id = ? AND occurrence = ?"
            self._unmatched.execute(query, identity)
        return place is not None

    def unmatched(self, in_input: bool) -> tuple[int, str | None]:
        """How many finished ids have another request in the input, or none; and one such id."""
        query = "SELECT COUNT(*), MIN(id) FROM ids WHERE in_input = ?"
        count, example = self._unmatched.execute(query, (in_input,)).fetchone()
        return count, example

    def drop_lost_ids(self) -> None:
        """Record the ids that the input has lost, so that later runs do not miss them."""
        query = "SELECT id, occurrence FROM ids WHERE NOT in_input"
        for name, occurrence in self._unmatched.execute(query):
            self._append(json.dumps({"dropped": name, "occurrence": occurrence}).encode() + b"\n")

    def _forget(self, name: str, occurrence: int) -> None:
        query = "DELETE FROM ids WHERE id = ? AND occurrence = ?"
        self._unmatched.execute(query, (name, occurrence))

    def recall(self, request: Request) -> Result | None:
        place = self._place(request)
        if place is None:
            return None
        start, size, _ = place
        return result_from(
            request, json.loads(os.pread(self._file.fileno(), size, start))["outcome"]
        )

    def record(self, request: Request, result: Result) -> None:
        """Store what the model computed. Other failures are cheap to find again, and may pass."""
        if result.error is None or result.error.code == "overflow":
            name = {"id": str(request.id), "occurrence": request.occurrence}
            self._append(json_line({"key": key_of(request), **name, "outcome": outcome_of(result)}))
            self.entries += 1

    def sync(self, now: bool = False) -> None:
        """A written line survives the process. After this it survives the machine."""
        since = self._unsynced_since
        if since is not None and (now or time.monotonic() - since >= SYNC_SECONDS):
            self._unsynced_since = None
            with writing(self.path):
                os.fsync(self._file)

    def close(self, keep_empty: bool) -> None:
        with self._file:
            if self.is_empty and not keep_empty:
                self.path.unlink(missing_ok=True)
            self.sync(now=True)

    def _place(self, request: Request) -> tuple[int, int, bool] | None:
        if not self._has_old:
            return None
        query = "SELECT start, size, failed FROM places WHERE key = ?"
        place: tuple[int, int, bool] | None = self._index.execute(
            query, (key_of(request),)
        ).fetchone()
        return place

    def _append(self, data: bytes) -> None:
        with writing(self.path):
            write_all(self._file.fileno(), data)
        self.size += len(data)
        self._unsynced_since = self._unsynced_since or time.monotonic()
