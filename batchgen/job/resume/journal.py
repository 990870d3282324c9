"""The append-only record of finished requests. docs/resuming.md gives its format."""

import contextlib
import enum
import errno
import fcntl
import hashlib
import itertools
import json
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from batchgen.formats.disk import open_as_private_as, scratch_table, write_all, writing
from batchgen.formats.writers.encoding import json_bytes, json_line
from batchgen.formats.writers.results import result_from
from batchgen.protocol.errors import BatchgenError, RequestError
from batchgen.protocol.options import non_defaults
from batchgen.protocol.prompt import Chat, Prompt, Several
from batchgen.protocol.request import Request, Result
from batchgen.protocol.sampling_params import given

log = logging.getLogger("batchgen")

SYNC_SECONDS = 2
_LOCK_TRIES = 10  # `is_locked` holds the lock for a moment, so one failure means nothing.
_LOCK_RETRY_SECONDS = 0.02
# A request's field that is in neither list joins the key when it differs from its default.
_IN_EVERY_KEY = ("id", "occurrence", "prompt", "params", "api", "echo", "declined")
_NOT_IN_KEY = ("metadata", "line", "size", "file", "repeated", "images")
_sorted_json = json.JSONEncoder(sort_keys=True, check_circular=False).encode


def key_of(request: Request) -> str:
    """A hash of all that decides a request's result. Stored journals depend on every detail."""
    facts: list[object] = [str(request.id), request.occurrence]
    if not isinstance(request.prompt, RequestError):  # A release may reword an error.
        params = given(request.params)
        params.pop("prediction", None)  # Draft tokens change only the speed.
        facts += _prompt_facts(request.prompt), params, request.api and request.api.name
        facts += ["echo"] * request.echo + sorted(request.declined)
        if request.images:
            facts.append({"images": [image.digest for image in request.images]})
        if others := non_defaults(request, but=_IN_EVERY_KEY + _NOT_IN_KEY):
            facts.append(others)
    return hashlib.sha256(_sorted_json(facts).encode()).hexdigest()[:32]


def _prompt_facts(prompt: Prompt) -> object:
    if isinstance(prompt, Several):
        return {"prompts": [_prompt_facts(one) for one in prompt.prompts]}
    if not isinstance(prompt, Chat):
        return prompt
    if options := prompt.options:
        # The order of a tool's keys shows in the prompt. As a string, it survives the sorting.
        return {"messages": prompt.messages, "options": json.dumps(options)}
    return {"messages": prompt.messages}


def is_worth_storing(result: Result) -> bool:
    """Whether the model computed it. Other failures are cheap to repeat, and may not recur."""
    return result.error is None or result.error.code == "overflow"


def _entry_line(key: str, request: Request, outcome: bytes) -> bytes:
    template = b'{"key": "%b", "id": %b, "occurrence": %d, "outcome": %b}\n'
    return template % (key.encode(), json_bytes(str(request.id)), request.occurrence, outcome)


def read_entries(file: IO[bytes], start: int = 0) -> Iterator[tuple[int, int, dict[str, Any]]]:
    """Each entry with its offset and size. A line that a crash tore is skipped, and runs again."""
    end = file.seek(start)
    for line in file:
        start, end = end, end + len(line)
        try:
            entry = json.loads(line)
            required = {"occurrence"} if "dropped" in entry else {"occurrence", "key", "id"}
            if not entry.keys() >= required:
                raise KeyError
            if "dropped" not in entry and "outdated" not in entry:
                result_from(Request(0, ""), entry["outcome"])
        except (ValueError, KeyError, TypeError, AttributeError):
            log.debug("Skipping a torn line at byte %s of %s", start, file.name)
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


class Match(enum.IntEnum):
    """How an id's latest result relates to the input, as far as that has been read."""

    UNSEEN = 0  # No line has its id.
    EDITED = 1  # A line has its id, but another request.
    SETTLED = 2  # A line has a stored result, or the id was dropped. Older results are settled too.


class StoredResult(NamedTuple):
    id: str
    occurrence: int
    key: str
    start: int
    size: int
    failed: bool
    is_cut: bool  # whether a limit or a loop ended any of its outputs
    tokens: int  # in all its outputs
    is_outdated: bool  # whether it was cut under an earlier `--max-tokens`, and must run again


def _facts_of(outcome: dict[str, Any]) -> tuple[bool, bool, int]:
    """A `StoredResult`'s `failed`, `is_cut` and `tokens`."""
    is_cut = any(one["finish_reason"] in ("length", "repetition") for one in outcome["outputs"])
    return bool(outcome["error"]), is_cut, (outcome.get("usage") or {}).get("completion_tokens", 0)


class JournalIndex:
    """Where a journal has each result. An id has several results if its line was corrected."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._table = scratch_table(
            "results (id TEXT, occurrence, key, start, size, failed, cut, tokens, outdated, "
            "state, PRIMARY KEY (id, occurrence, key))"
        )
        self.entries = 0
        for start, size, entry in read_entries(file):
            name = entry["dropped" if "dropped" in entry else "id"], entry["occurrence"]
            if "outdated" in entry:
                self._set_outdated(*name, entry["key"], True)
                continue
            self._mark(*name, Match.SETTLED)
            if "dropped" not in entry:
                row = *name, entry["key"], start, size, *_facts_of(entry["outcome"]), False
                query = "REPLACE INTO results VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
                self._table.execute(query, (*row, Match.UNSEEN))
                self.entries += 1

    def find(self, name: str | int, occurrence: int, key: str | None) -> StoredResult | None:
        query = "SELECT * FROM results WHERE id = ? AND occurrence = ? AND key = ?"
        row = self._table.execute(query, (str(name), occurrence, key)).fetchone()
        return StoredResult(*row[:-1]) if row else None

    def match(self, name: str | int, occurrence: int, key: str | None) -> StoredResult | None:
        """Like `find`, and notes that the input has this line."""
        stored = self.find(name, occurrence, key)
        self._mark(name, occurrence, Match.SETTLED if stored else Match.EDITED)
        return stored

    def match_row(self, name: str | int, occurrence: int) -> bool:
        """Notes that the input has this row of a program. Returns whether it has stored calls."""
        self._mark(name, occurrence, Match.SETTLED)
        query = "SELECT 1 FROM results WHERE id = ? AND occurrence = ?"
        return bool(self._table.execute(query, (str(name), occurrence)).fetchone())

    def select(self, state: Match) -> Iterator[StoredResult]:
        """Ids that are positions come in order, and others in the order in which they finished."""
        query = "SELECT * FROM results WHERE state = ? ORDER BY CAST(id AS INTEGER), start"
        for row in self._table.execute(query, (state,)):
            yield StoredResult(*row[:-1])

    def count(self, state: Match) -> tuple[int, str | None]:
        """How many ids are in this state, and one of them."""
        query = "SELECT COUNT(*), MIN(id) FROM results WHERE state = ?"
        count, example = self._table.execute(query, (state,)).fetchone()
        return count, example

    def has_more_tokens_than(self, limit: int) -> bool:
        query = "SELECT 1 FROM results WHERE tokens > ? LIMIT 1"
        return bool(self._table.execute(query, (limit,)).fetchone())

    def outdate_cut_results(self) -> None:
        self._table.execute("UPDATE results SET outdated = cut")

    def restore(self, stored: StoredResult) -> StoredResult:
        self._set_outdated(stored.id, stored.occurrence, stored.key, False)
        return stored._replace(is_outdated=False)

    def outdated(self) -> Iterator[StoredResult]:
        for row in self._table.execute("SELECT * FROM results WHERE outdated"):
            yield StoredResult(*row[:-1])

    def _set_outdated(self, name: str, occurrence: int, key: str, value: bool) -> None:
        query = "UPDATE results SET outdated = ? WHERE id = ? AND occurrence = ? AND key = ?"
        self._table.execute(query, (value, name, occurrence, key))

    def outcome(self, stored: StoredResult) -> dict[str, Any]:
        with contextlib.suppress(ValueError, KeyError, TypeError):
            entry = json.loads(os.pread(self._file.fileno(), stored.size, stored.start))
            if entry["key"] == stored.key:
                return dict(entry["outcome"])
        raise BatchgenError(f"{self._file.name} was rewritten while it was being read: try again")

    def _mark(self, name: str | int, occurrence: int, state: Match) -> None:
        query = "UPDATE results SET state = ?1 WHERE id = ?2 AND occurrence = ?3 AND state < ?1"
        self._table.execute(query, (state, str(name), occurrence))


class Journal:
    """Opening a journal locks the job. The system drops the lock however the process ends.

    Attributes:
        entries: how many results it holds, once it is loaded.
        size: its length in bytes.
        index: the results of earlier runs, once it is loaded.
    """

    index: JournalIndex

    def __init__(self, path: Path, output: Path) -> None:
        self.path = path
        self.entries = 0
        self._has_earlier_results = False
        self._unsynced_since: float | None = None
        with writing(output):
            self._file = open_as_private_as(output, path, "ab+")
        if not self._lock():
            self._file.close()
            raise BatchgenError(f"another process is writing {output}")
        self.size = os.fstat(self._file.fileno()).st_size

    def _lock(self) -> bool:
        for _ in range(_LOCK_TRIES):
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(_LOCK_RETRY_SECONDS)
            except OSError as error:
                if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                    raise
                log.warning(
                    "%s cannot be locked, so a second job on this output would not be refused.",
                    self.path,
                )
                return True
            else:  # The last holder may have deleted the file before it let go.
                return os.fstat(self._file.fileno()).st_nlink > 0
        return False

    @property
    def is_empty(self) -> bool:
        return not os.fstat(self._file.fileno()).st_size

    def load(self) -> None:
        self.index = JournalIndex(self._file)
        self.entries = self.index.entries
        self._has_earlier_results = self.entries > 0
        if self.size and os.pread(self._file.fileno(), 1, self.size - 1) != b"\n":
            self._append(b"\n")  # A new entry must not continue a torn line.

    def clear(self) -> None:
        with writing(self.path):
            self._file.truncate(0)
            os.fsync(self._file)
        self.entries = self.size = 0
        self._has_earlier_results = False

    def survey(self, request: Request) -> StoredResult | None:
        stored = self.index.match(request.id, request.occurrence, key_of(request))
        if stored and stored.is_outdated and request.params.max_tokens is not None:
            return self.index.restore(stored)  # The flag does not apply to this line.
        return stored

    def record_outdated(self) -> None:
        """Call this before the manifest has the higher limit, or a kill would keep cut results."""
        for stored in self.index.outdated():
            place = {"key": stored.key, "id": stored.id, "occurrence": stored.occurrence}
            self._append(json_line(place | {"outdated": True}))
        self.sync(now=True)

    def drop_unseen_ids(self) -> None:
        """Record the ids that have left the input, so that later runs do not miss them."""
        for stored in self.index.select(Match.UNSEEN):
            self._append(json_line({"dropped": stored.id, "occurrence": stored.occurrence}))

    def recall(self, key: str, request: Request) -> Result | None:
        stored = self._has_earlier_results and self.index.find(request.id, request.occurrence, key)
        if not stored or stored.is_outdated:
            return None
        return result_from(request, self.index.outcome(stored))

    def outdated_outcome(self, key: str, request: Request) -> dict[str, Any] | None:
        """For a request that `recall` has no result for."""
        stored = self._has_earlier_results and self.index.find(request.id, request.occurrence, key)
        return self.index.outcome(stored) if stored else None

    def record(self, block: list[tuple[str, Request, bytes]]) -> None:
        """Store results in one write. Each is a key, its request and the JSON of its outcome."""
        self._append(b"".join(itertools.starmap(_entry_line, block)))
        self.entries += len(block)

    def sync(self, now: bool = False) -> None:
        """A written line survives a killed process. A synced line also survives a power cut."""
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

    def _append(self, data: bytes) -> None:
        self._unsynced_since = self._unsynced_since or time.monotonic()
        with writing(self.path):
            write_all(self._file.fileno(), data)
        self.size += len(data)
