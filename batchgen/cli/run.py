"""`batchgen run`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from batchgen.cli import flags
from batchgen.cli.command import flag, flags_of, with_flags
from batchgen.cli.display import SOME_LINES_FAILED, displayed, reported
from batchgen.cli.flags import input_from, options_from, path_from, rows_from, sampling_from
from batchgen.cluster.placement import Workers
from batchgen.formats.writers.derived import ColumnFlags, layout_for
from batchgen.formats.writers.formats import format_for
from batchgen.job.config import Job
from batchgen.job.rows import Rows
from batchgen.job.run import run_job
from batchgen.job.shards import shard_from
from batchgen.protocol.errors import UsageError
from batchgen.protocol.options import Options
from batchgen.protocol.sampling_params import SamplingParams, given
from batchgen.protocol.schema import ENGINE, INPUT, OUTPUT, SCALING

EXAMPLES = """
    batchgen run --model Qwen/Qwen3-0.6B --chat --prompt 'Name three rivers.'
    batchgen run --model Qwen/Qwen3-0.6B -i requests.jsonl -o results.jsonl
    batchgen run --model Qwen/Qwen3-0.6B -i reviews.csv -o summaries.parquet \\
        --chat --template 'Summarise: {review}' --max-tokens 64
    batchgen run --config job.yaml --limit 10
"""


def job_from(
    prompt: Annotated[
        list[str] | None,
        flag("A prompt, instead of a file. Repeatable.", metavar="TEXT", section=INPUT),
    ] = None,
    output_file: flags.OutputFile = None,
    output_format: flags.OutputFormat = None,
    flat: flags.Flat = False,
    output_field: flags.OutputField = None,
    expand_json: flags.ExpandJson = False,
    overwrite: Annotated[
        bool,
        flag(
            "Replace another job's output, or rerun a finished job.", "--overwrite", section=OUTPUT
        ),
    ] = False,
    summary: Annotated[
        Path | None,
        flag("Write counts, speed and settings here, as JSON.", metavar="FILE", section=OUTPUT),
    ] = None,
    draft_file: Annotated[
        Path | None,
        flag("An earlier output to take draft tokens from, by id.", metavar="FILE", section=ENGINE),
    ] = None,
    shard: Annotated[
        str | None,
        flag(
            "Run the requests whose position mod N is I. See merge.", metavar="I/N", section=SCALING
        ),
    ] = None,
    data_parallel_size: Annotated[
        int,
        flag(
            "Run N engines with Ray, each on its own GPUs.",
            "--data-parallel-size",
            "-dp",
            min=1,
            section=SCALING,
        ),
    ] = 1,
    ray_address: Annotated[
        str | None,
        flag(
            "A Ray cluster, or auto. Default: start Ray here.", metavar="HOST:PORT", section=SCALING
        ),
    ] = None,
    # This is accepted so that vLLM's command lines work.
    enable_auto_tool_choice: Annotated[
        bool, flag("Always on.", "--enable-auto-tool-choice", hidden=True)
    ] = False,
    **values: Any,
) -> Job:
    """Refuses flags that are wrong whatever the model and the input are."""
    if draft_file == Path("-"):
        raise UsageError("--draft-file must be a file, not stdin")
    flags.refuse_escapes(values | {"prompt": prompt})
    workers = Workers(data_parallel_size, ray_address)
    output = path_from(output_file)
    rows, sampling = rows_from(**values), sampling_from(**values)
    if rows.has_calls:
        calls_flag = "--program" if rows.program else "--turns-field"
        refused: dict[str, Any] = {"--draft-file": draft_file, "--choice": sampling.score_choices}
        if rows.program:
            refused |= {"--output-field": output_field, "--expand-json": expand_json}
        for name in filter(refused.get, refused):
            raise UsageError(f"give {calls_flag} or {name}, not both")
    source, options = input_from(prompt=prompt, **values), options_from(**values)
    labels = () if options.convert in ("embed", "classify") else None  # until the model is read
    columns = ColumnFlags(output_field, expand_json)
    layout = layout_for(columns, given(sampling), rows.id_field, labels)
    return Job(
        input=source,
        rows=rows,
        options=options,
        flags=sampling,
        output=output,
        output_format=format_for(output, output_format, flat or bool(rows.program), layout=layout),
        draft_file=draft_file,
        overwrite=overwrite,
        summary=summary and (path_from(summary) or Path("/dev/stdout")),
        shard=None if shard is None else shard_from(shard),
        workers=workers if workers.count > 1 or workers.address is not None else None,
    )


@with_flags(*map(flags_of, (input_from, Rows, SamplingParams, sampling_from, Options, job_from)))
def run(
    config: flags.Config = None,
    quiet: flags.Quiet = False,
    verbose: flags.Verbose = False,
    **values: Any,
) -> None:
    """Generate for every request in a file.

    A request's own sampling fields override the flags, which override the model's
    generation_config.json.
    A job with an output file resumes when the same command is run again.
    The exit status is 0 if every request succeeded, 3 if some failed, and 1 if the job failed.
    """
    with reported(), displayed(quiet, verbose) as display:
        job = job_from(**values)
        if job.workers:
            job.workers.check(job.options)
        outcome = run_job(job, display)
        display.finish(outcome)
    raise typer.Exit(SOME_LINES_FAILED if outcome.totals.failed else 0)
