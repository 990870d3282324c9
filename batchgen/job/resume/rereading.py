"""Find the stored results of lines that are unchanged, but that this release reads differently.

A result is stored under a hash of its request. If a release parses a line into another request,
the hash no longer matches, just as if the user had edited the line. An unfinished job's progress
file tells the two cases apart, since it has a copy of each line with the hash that it had.
"""

import contextlib
import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

from batchgen.data.request import Request
from batchgen.job.disk import scratch_table
from batchgen.job.resume.journal import Journal
from batchgen.job.resume.progress import ProgressReader, SeenRequest
from batchgen.job.writers.flat import Columns, as_dict


def match_unchanged_lines(
    journal: Journal, progress_path: Path, lines: Iterable[tuple[Request, Columns]]
) -> None:
    """Let each of `lines` that is in the progress file find its result in the journal."""
    old_keys = scratch_table("old_keys (line TEXT PRIMARY KEY, key TEXT)")
    with contextlib.suppress(FileNotFoundError), progress_path.open("rb") as file:
        for seen in ProgressReader(file).requests():
            row = _digest(seen, seen.columns), seen.key
            old_keys.execute("REPLACE INTO old_keys VALUES (?, ?)", row)
        for request, columns in lines:
            query = "SELECT key FROM old_keys WHERE line = ?"
            if found := old_keys.execute(query, (_digest(request, columns),)).fetchone():
                journal.match(request, old_key=found[0])


def _digest(request: Request | SeenRequest, columns: Columns) -> str:
    line = [request.id, request.occurrence, as_dict(columns)]
    return hashlib.sha256(json.dumps(line).encode()).hexdigest()
