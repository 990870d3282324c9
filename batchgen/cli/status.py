"""`batchgen status`."""

import contextlib
import datetime
import json
import logging
import sys
from pathlib import Path
from typing import Annotated

import typer

from batchgen.cli import flags
from batchgen.cli.command import flag
from batchgen.cli.display import counted, displayed, reported
from batchgen.cli.flags import target_from
from batchgen.formats.writers.derived import ColumnFlags
from batchgen.job.status import JobView, Status
from batchgen.protocol.errors import UsageError

log = logging.getLogger("batchgen")


def status(
    output: Annotated[Path, typer.Argument(help="The job's --output-file.", metavar="OUT")],
    as_json: Annotated[bool, flag("Print the status as one JSON object.", "--json")] = False,
    export: Annotated[
        str | None,
        flag("Write the results so far to this file or URL, or to stdout for -.", metavar="FILE"),
    ] = None,
    output_format: flags.OutputFormat = None,
    flat: flags.Flat = False,
    output_field: flags.OutputField = None,
    expand_json: flags.ExpandJson = False,
    overwrite: Annotated[bool, flag("Replace an export that differs.", "--overwrite")] = False,
    quiet: flags.Quiet = False,
) -> None:
    """Show how far a job has come, or export its results so far.

    The job may be running, stopped or finished. It is not disturbed.
    """
    with reported(), displayed(quiet), contextlib.ExitStack() as cleanup:
        columns = ColumnFlags(output_field, expand_json)
        if not export and (output_format or flat or columns or overwrite):
            raise UsageError(
                "the flags for an output, such as --flat and --overwrite, need --export"
            )
        job, target = JobView(output, cleanup), target_from(export)
        found = job.status()
        if export:
            count = job.export(target, output_format, flat, columns, overwrite)
            log.info("Exported %s to %s", counted(count, "result"), target or "stdout")
        has_stdout = export and (target is None or str(target) == "/dev/stdout")
        text = json.dumps(found.as_json()) if as_json else _in_words(found)
        print(text, file=sys.stderr if has_stdout else sys.stdout, flush=True)


def _in_words(found: Status) -> str:
    state = "Running" if found.running else "Finished" if found.finished else "Stopped"
    share = f"{found.done:,}" if found.total is None else f"{found.done:,} of {found.total:,}"
    words = f"{state}: {share} done, {found.failed:,} failed"
    if found.running and found.seconds_left:
        return f"{words}, {datetime.timedelta(seconds=found.seconds_left)} left"
    if found.running or found.finished:
        return words
    return f"{words}. Run its command again to resume."
