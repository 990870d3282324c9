"""`batchgen merge`."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from batchgen.cli import flags
from batchgen.cli.command import flag
from batchgen.cli.display import SOME_LINES_FAILED, counted, displayed, reported
from batchgen.cli.flags import target_from
from batchgen.formats.writers.derived import ColumnFlags
from batchgen.job.merge import merge_shards
from batchgen.protocol.schema import OUTPUT

log = logging.getLogger("batchgen")


def merge(
    shards: Annotated[
        list[Path], typer.Argument(help="Every shard's output, in any order.", metavar="SHARD...")
    ],
    output_file: Annotated[
        str | None,
        flag(
            "A file or URL. Default: stdout.", "--output-file", "-o", metavar="FILE", section=OUTPUT
        ),
    ] = None,
    output_format: flags.OutputFormat = None,
    flat: flags.Flat = False,
    output_field: flags.OutputField = None,
    expand_json: flags.ExpandJson = False,
    overwrite: Annotated[bool, flag("Replace an output that differs.", "--overwrite")] = False,
    quiet: flags.Quiet = False,
) -> None:
    """Join the outputs of `run --shard`, in input order.

    Each needs its .manifest file beside it. The format is the shards', unless a flag or the
    output's extension names another.
    The exit status is 0 if every request succeeded, 3 if some failed, and 1 if nothing was merged.
    """
    with reported(), displayed(quiet):
        target, columns = target_from(output_file), ColumnFlags(output_field, expand_json)
        merged = merge_shards(shards, target, overwrite, output_format, flat, columns)
        log.info(
            "Merged %s: %s, %s failed",
            counted(merged.shards, "shard"),
            counted(merged.requests, "request"),
            f"{merged.failed:,}",
        )
    raise typer.Exit(SOME_LINES_FAILED if merged.failed else 0)
