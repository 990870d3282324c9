"""A look at a job from outside: how far it has come, and its results so far.

It changes no file that the job writes, and reads each through a descriptor that it opens first.
So the job may go on, end or start again meanwhile.
"""

import contextlib
import io
import json
import logging
import os
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchgen.formats.disk import DRAFT_SUFFIX, digest_of, is_stream, scratch_table, stamp
from batchgen.formats.writers.flat import Entry
from batchgen.formats.writers.formats import OutputWriter, format_for
from batchgen.formats.writers.results import result_from, result_line
from batchgen.formats.writers.stored import StoredOutput, id_columns
from batchgen.job.convert import convert, destination
from batchgen.job.resume.journal import is_locked, read_entries
from batchgen.job.resume.manifest import load_manifest
from batchgen.job.resume.output import companions, note_export
from batchgen.job.resume.progress import ProgressReader, SeenRequest, place_of, progress_path
from batchgen.job.shards import shard_from
from batchgen.protocol.errors import BatchgenError

log = logging.getLogger("batchgen")

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Status:
    running: bool
    finished: bool
    done: int  # the failed ones included
    failed: int
    total: int | None
    seconds_left: int | None

    def as_json(self) -> dict[str, object]:
        return {"batchgen_status": FORMAT_VERSION, **vars(self)}


class JobView:
    def __init__(self, output: Path, cleanup: contextlib.ExitStack) -> None:
        self._output, self._cleanup = output, cleanup
        journal, manifest = companions(output)
        self._is_running = is_locked(journal)
        self._progress = ProgressReader(self._open(progress_path(output)))
        self._journal = self._open(journal)
        self._manifest = load_manifest(manifest, remedy="name a job's output")
        if not (self._manifest or journal.exists()):
            raise BatchgenError(
                f"there is no job at {output}: {manifest.name} is not beside it. Name the "
                "--output-file of a run."
            )
        self._finished = self._manifest and self._manifest.finished
        self._settings = self._manifest.settings if self._manifest else {}

    def status(self) -> Status:
        if self._finished:
            totals = self._finished.totals
            done = totals.requests
            return Status(self._is_running, True, done, totals.failed, done, seconds_left=0)
        if counts := self._progress.counts:
            later = [entry["outcome"] for entry in self._journal_from(counts.journal_bytes)]
            done, total = counts.done + len(later), counts.total
            failed = counts.failed + sum(bool(outcome["error"]) for outcome in later)
            left = counts.seconds_left if self._is_running else None
            return Status(self._is_running, False, done, failed, total, left)
        query = "SELECT COUNT(*), TOTAL(failed) FROM results WHERE is_latest"
        done, failed = self._index().execute(query).fetchone()
        return Status(self._is_running, False, done, int(failed), None, None)

    def export(self, path: Path | None, name: str | None, flat: bool, overwrite: bool) -> int:
        """Returns how many results there were. A `path` of None is stdout."""
        output = self._output.resolve()
        ours = [output, *companions(output), progress_path(output), Path(f"{output}{DRAFT_SUFFIX}")]
        if path and path.resolve() in ours:
            raise BatchgenError(f"{path} belongs to the job: export to another file")
        stored = self._stored_output()
        is_flat = self._progress.is_flat
        if stored and stored.format:
            is_flat = stored.format.flat and stored.format.name == "jsonl"
        form = format_for(path, name, flat or is_flat)
        with destination(path, form, overwrite) as writer:
            if stored and self._finished:
                shard = shard_from(self._settings.get("--shard", "0/1"))
                convert([(stored, shard)], self._settings.get("--id-field"), writer)
                count = self._finished.totals.requests
            else:
                count = self._export_unfinished(writer)
        if path and not is_stream(path):
            note_export(output, path)
        return count

    def _stored_output(self) -> StoredOutput | None:
        if not (self._manifest and self._finished):
            return None
        found = stamp(self._output)
        if found and (
            found == self._finished.output or digest_of(self._output) in self._manifest.outputs
        ):
            return StoredOutput(self._open(self._output), str(self._output))
        log.warning(
            "%s is gone or was changed, so the export is made from the journal.", self._output
        )
        return None

    def _export_unfinished(self, writer: OutputWriter) -> int:
        """The requests that this run has read, in order, and then what only the journal knows."""
        index, count = self._index(), 0
        failures = scratch_table("failures (place TEXT PRIMARY KEY, outcome TEXT)")
        for place, failure in self._progress.failures():
            failures.execute("REPLACE INTO failures VALUES (?, ?)", (place, json.dumps(failure)))
        seen_all = 0
        for seen in self._progress.requests():
            seen_all += 1
            writer.expect(seen.columns, seen.asked)
            identity = str(seen.id), seen.occurrence
            index.execute(
                "UPDATE results SET is_latest = 0 WHERE id = ? AND occurrence = ?", identity
            )
            query = "SELECT start FROM results WHERE id = ? AND occurrence = ? AND key = ?"
            if row := index.execute(query, (*identity, seen.key)).fetchone():
                outcome = next(self._journal_from(row[0]))["outcome"]
            elif row := failures.execute(
                "SELECT outcome FROM failures WHERE place = ?", (place_of(seen),)
            ).fetchone():
                outcome = json.loads(row[0])
            else:
                continue
            self._write(writer, seen, outcome)
            count += 1
        if self._progress.counts and self._progress.counts.total == seen_all:
            return count

        # Ids that are positions are put in order. Others stay in the order in which they finished.
        query = "SELECT start FROM results WHERE is_latest ORDER BY CAST(id AS INTEGER), start"
        bare = 0
        id_column = self._settings.get("--id-field", "id") if seen_all else "id"
        for bare, (start,) in enumerate(index.execute(query), 1):  # noqa: B007
            entry = next(self._journal_from(start))
            columns = {id_column: entry["id"]}
            writer.expect(columns, ())
            writer.write(Entry(entry["id"], columns, entry["outcome"], id_column=id_column))
        if bare:
            log.warning(
                "%s results are exported without the input's columns, which the journal lacks.",
                f"{bare:,}",
            )
        return count + bare

    def _write(self, writer: OutputWriter, seen: SeenRequest, outcome: dict[str, Any]) -> None:
        if outcome["error"]:  # A corrected input may have moved the line.
            outcome["error"] |= {"line": seen.line, "file": seen.file}
        if writer.format.flat:
            entry = Entry(seen.id, seen.columns, outcome, seen.asked)
            if not id_columns(seen.columns, self._settings.get("--id-field")):
                # With rows missing, a row's position no longer tells its id.
                cells = entry.columns if isinstance(entry.columns, dict) else outcome
                cells.setdefault("id", seen.id)
                writer.expect(entry.columns, ())
            writer.write(entry)
            return
        request = seen.as_request()
        writer.write_bytes(
            result_line(request, result_from(request, outcome), self._progress.model)
        )

    def _index(self) -> sqlite3.Connection:
        """Where the journal has each result. An id has several if its line was corrected."""
        index = scratch_table(
            "results (id TEXT, occurrence, key, start, failed, is_latest, "
            "PRIMARY KEY (id, occurrence, key))"
        )
        for start, _, entry in read_entries(self._journal):
            identity = entry.get("dropped", entry.get("id")), entry["occurrence"]
            index.execute(
                "UPDATE results SET is_latest = 0 WHERE id = ? AND occurrence = ?", identity
            )
            if "outcome" in entry:
                row = *identity, entry["key"], start, bool(entry["outcome"]["error"])
                index.execute("REPLACE INTO results VALUES (?, ?, ?, ?, ?, 1)", row)
        return index

    def _journal_from(self, start: int) -> Iterator[dict[str, Any]]:
        return (entry for _, _, entry in read_entries(self._journal, start) if "outcome" in entry)

    def _open(self, path: Path) -> io.BufferedReader:
        """A file that is absent reads as empty."""
        try:
            return self._cleanup.enter_context(open(path if path.exists() else os.devnull, "rb"))
        except FileNotFoundError:
            return self._open(path)
        except OSError as error:
            raise BatchgenError(f"cannot read {path}: {error.strerror}") from None
