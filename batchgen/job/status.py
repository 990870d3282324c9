"""`batchgen status`: how far a job has come, and its results so far.

The job's files are opened first and only read, so the job may continue or end meanwhile.
"""

import contextlib
import io
import json
import logging
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchgen.formats.disk import digest_of, is_stream, scratch_table, stamp
from batchgen.formats.writers.derived import ColumnFlags, TableLayout
from batchgen.formats.writers.flat import Entry
from batchgen.formats.writers.formats import OutputWriter, format_for
from batchgen.formats.writers.results import result_from, result_line
from batchgen.formats.writers.stored import StoredOutput, id_columns
from batchgen.job.convert import Url, convert, destination, named
from batchgen.job.programs.output import ProgramOutput
from batchgen.job.resume.files import JobFiles
from batchgen.job.resume.journal import JournalIndex, Match, is_locked, read_entries
from batchgen.job.resume.manifest import load_manifest
from batchgen.job.resume.progress import ProgressReader, SeenRequest, place_of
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
        self._files = files = JobFiles(output)
        self._is_running = is_locked(files.journal)
        self._progress = ProgressReader(self._open(files.progress))
        self._journal = self._open(files.journal)
        self._manifest = load_manifest(files.manifest, remedy="name a job's output")
        if not (self._manifest or files.journal.exists()):
            raise BatchgenError(
                f"there is no job at {output}: {files.manifest.name} is not beside it. Name the "
                "--output-file of a run."
            )
        self._finished = self._manifest and self._manifest.finished
        self._settings = self._manifest.settings if self._manifest else {}
        # The journal then holds calls, and only the progress file knows which rows have finished.
        self._has_calls = bool(self._settings.keys() & {"--program", "--turns-field"})

    def status(self) -> Status:
        if self._finished:
            totals = self._finished.totals
            done = totals.requests
            return Status(self._is_running, True, done, totals.failed, done, seconds_left=0)
        if counts := self._progress.counts:
            done, failed = counts.done, counts.failed
            # These were stored after the counts were.
            for _, _, entry in read_entries(self._journal, counts.journal_bytes):
                if "outcome" in entry and not self._has_calls:
                    done += 1
                    failed += bool(entry["outcome"]["error"])
            left = counts.seconds_left if self._is_running else None
            return Status(self._is_running, False, done, failed, counts.total, left)
        latest = () if self._has_calls else JournalIndex(self._journal).select(Match.UNSEEN)
        by_failure = Counter(stored.failed for stored in latest if not stored.is_outdated)
        return Status(self._is_running, False, by_failure.total(), by_failure[True], None, None)

    def export(
        self,
        path: Path | Url | None,
        name: str | None,
        flat: bool,
        columns: ColumnFlags,
        overwrite: bool,
    ) -> int:
        """Returns how many results there were. A `path` of None is stdout."""
        if isinstance(path, Path) and path.resolve() in self._files.all:
            raise BatchgenError(f"{path} belongs to the job: export to another file")
        stored = self._stored_output()
        is_flat = self._progress.is_flat
        if stored and stored.format:
            is_flat = stored.format.flat and stored.format.name == "jsonl"
        if self._has_calls and not (stored or self._progress.counts):
            raise BatchgenError(
                f"the journal of {self._output} holds only calls: run the job's command again, "
                "which makes the rows from them"
            )
        is_flat |= "--program" in self._settings
        layout = self._manifest.layout(columns) if self._manifest else TableLayout(columns)
        form = format_for(named(path), name, flat or is_flat, layout=layout)
        with destination(path, form, overwrite, self._files.journal) as writer:
            if stored and self._finished:
                shard = shard_from(self._settings.get("--shard", "0/1"))
                convert([(stored, shard)], self._settings.get("--id-field"), writer)
                count = self._finished.totals.requests
            else:
                count = self._export_unfinished(writer)
        if isinstance(path, Path) and not is_stream(path):
            self._files.add_export(path)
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
        """Write the results of the lines that the last run has read, in order, and then others."""
        index = JournalIndex(self._journal)
        failures = scratch_table("failures (place TEXT PRIMARY KEY, outcome TEXT)")
        for place, failure in self._progress.failures():
            failures.execute("REPLACE INTO failures VALUES (?, ?)", (place, json.dumps(failure)))
        rows = ProgramOutput(writer) if "--program" in self._settings else None
        lines_read = count = 0
        for seen in self._progress.requests():
            lines_read += 1
            writer.expect(seen.columns, seen.asked)
            query = "SELECT outcome FROM failures WHERE place = ?"
            stored = index.match(seen.id, seen.occurrence, seen.key)
            if stored and not stored.is_outdated:
                self._write(writer, seen, index.outcome(stored))
            elif row := failures.execute(query, (place_of(seen),)).fetchone():
                self._write(writer, seen, json.loads(row[0]), rows)
            else:
                continue
            count += 1
        if rows:
            rows.finish()
        if self._has_calls or (self._progress.counts and self._progress.counts.total == lines_read):
            return count

        without_columns = 0
        id_column = self._settings.get("--id-field", "id") if lines_read else "id"
        for stored in index.select(Match.UNSEEN):
            if stored.is_outdated:
                continue
            columns = {id_column: stored.id}
            writer.expect(columns, ())
            writer.write(Entry(stored.id, columns, index.outcome(stored), id_column=id_column))
            without_columns += 1
        if without_columns:
            log.warning(
                "%s results are exported without the input's columns, which the journal lacks.",
                f"{without_columns:,}",
            )
        return count + without_columns

    def _write(
        self,
        writer: OutputWriter,
        seen: SeenRequest,
        outcome: dict[str, Any],
        rows: ProgramOutput | None = None,
    ) -> None:
        if outcome["error"]:  # A corrected input may have moved the line.
            outcome["error"] |= {"line": seen.line, "file": seen.file}
        if writer.format.flat:
            entry = Entry(seen.id, seen.columns, outcome, seen.asked)
            if not id_columns(seen.columns, self._settings.get("--id-field")):
                # With rows missing, a row's position no longer tells its id.
                cells = entry.columns if isinstance(entry.columns, dict) else outcome
                cells.setdefault("id", seen.id)
                writer.expect(entry.columns, ())
            (rows or writer).write(entry)
            return
        request = seen.as_request()
        writer.write_bytes(
            result_line(request, result_from(request, outcome), self._progress.model)
        )

    def _open(self, path: Path) -> io.BufferedReader:
        """A file that is absent reads as empty."""
        try:
            return self._cleanup.enter_context(open(path, "rb"))
        except (FileNotFoundError, NotADirectoryError):
            return self._open(Path(os.devnull))
        except OSError as error:
            raise BatchgenError(f"cannot read {path}: {error.strerror}") from None
