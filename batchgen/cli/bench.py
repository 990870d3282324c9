"""`batchgen bench`."""

import datetime
import json
import re
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from batchgen.bench.pages import GSM8K
from batchgen.bench.workloads import (
    EMBEDDED_TEXTS,
    EMBEDDING_MODEL,
    SCHEMA,
    SHAPES,
    SMOLLM2,
    WORKLOADS,
)
from batchgen.cli import flags
from batchgen.cli.command import flag, flags_of, with_flags
from batchgen.cli.display import counted, displayed, reported
from batchgen.cli.flags import input_from, options_from, rows_from, sampling_from
from batchgen.job.rows import Rows
from batchgen.protocol.errors import UsageError, shown
from batchgen.protocol.options import Options, flag_name, one_of
from batchgen.protocol.sampling_params import FIELDS, SamplingParams, given
from batchgen.protocol.schema import ENGINE, MODEL, PROMPTS, SAMPLING

if TYPE_CHECKING:
    from batchgen.bench.speed import TimedJob

_PEERS = ("vllm", "vllm-tf32", "transformers", "llama.cpp", "llama.cpp-q8_0")
_EMBEDDING_PEERS = ("sentence-transformers", "vllm")
_NOTES = {"vllm-tf32": ", TF32", "llama.cpp-q8_0": ", Q8_0", "batchgen-drafted": ", with drafts"}
_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "seconds": ("Seconds", lambda runs: ", ".join(f"{seconds:.2f}" for seconds in runs)),
    "output_tokens_per_second": ("Output tok/s", "{:,.0f}".format),
    "texts_per_second": ("Texts/s", "{:,.0f}".format),
    "speedup": ("batchgen is", "{:.2f}x".format),
    "gpu_busy": ("GPU busy", "{:.0%}".format),
    "roofline_share": ("Of roofline", "{:.0%}".format),
    "load_seconds": ("Loading", "{:.1f} s".format),
    "whole_file_seconds": ("Whole file", lambda s: str(datetime.timedelta(seconds=round(s)))),
    "outputs_changed": ("Outputs changed", "{:,}".format),
    "largest_difference": ("Largest difference", "{:.1e}".format),
    "linear_error": ("Linear error", "{:.1e}".format),
    "attention_error": ("Attention error", "{:.1e}".format),
    "answers_off_path": ("Leave float64's path", "{:,}".format),
    "largest_gap": ("Largest logit gap", "{:.2g}".format),
    "answers_changed": ("Change when run again", "{:,}".format),
}
# Groups of flags that apply only to some uses of the command.
_ROW_FLAGS = ("prompt_field", "id_field", "template", "chat", "system")
_FILE_TIMING_FLAGS = ("sample", "generation_config")
_WORKLOAD_FLAGS = ("requests", "prompt_tokens", "prefix_tokens", "output_tokens", "schema")
_TIMING_FLAGS = ("repeats", "fill_cache", "own_draft", "load_format", "tokenizer", "json_schema")
_BATCHGEN_FLAGS = ("schema", "tokenizer", "lora", "truncate", "own_draft")
_SAMPLING_FLAGS = (
    *("max_tokens", "min_tokens", "temperature", "top_p", "top_k", "min_p", "n", "stop"),
    *("repetition_penalty", "frequency_penalty", "presence_penalty", "ignore_eos"),
    *("logprobs", "prompt_logprobs", "response_format", "structured_outputs"),
)


@with_flags(
    flags_of(input_from),
    flags_of(Rows, *_ROW_FLAGS),
    flags_of(SamplingParams, *_SAMPLING_FLAGS),
    flags_of(sampling_from),
    flags_of(Options, MODEL, ENGINE, PROMPTS, SAMPLING),
)
def bench(
    context: typer.Context,
    workloads: Annotated[
        list[str] | None, typer.Argument(help=f"Any of {', '.join(WORKLOADS)}. Or exact, or embed.")
    ] = None,
    peer: Annotated[
        list[str] | None, flag(f"Also run in {', '.join(_PEERS)}. Repeatable.", metavar="NAME")
    ] = None,
    repeats: Annotated[int, flag("Timed runs, each in a new process. The best counts.", min=1)] = 2,
    fill_cache: Annotated[bool, flag("First fill the kernel cache, in a short pass.")] = True,
    own_draft: Annotated[
        bool, flag("Also time a run that has its own outputs as draft tokens.", "--own-draft")
    ] = False,
    limit: Annotated[int | None, flag("Run only the first N requests.", metavar="N", min=1)] = None,
    as_json: Annotated[bool, flag("Print each report as a line of JSON.", "--json")] = False,
    model: Annotated[
        str | None, flag(f"Another model, or a shape: {', '.join(SHAPES)}.", metavar="NAME")
    ] = None,
    # A workload
    seed: Annotated[int, flag("The seed for prompts, lengths and sampling.")] = 0,
    requests: Annotated[int | None, flag("Override the number of requests.", min=1)] = None,
    prompt_tokens: Annotated[
        str | None, flag("Override the prompt lengths.", metavar="N[:MAX]")
    ] = None,
    prefix_tokens: Annotated[
        int | None, flag("Override the shared prefix's length.", metavar="N", min=0)
    ] = None,
    output_tokens: Annotated[
        str | None, flag("Override the output lengths.", metavar="N[:MAX]")
    ] = None,
    schema: Annotated[
        bool, flag("Give every request a JSON schema. It needs a tokenizer.", "--schema")
    ] = False,
    # A user's own file
    input_file: Annotated[
        list[str] | None,
        flag("Your own requests. Repeatable.", "--input-file", "-i", metavar="PATH"),
    ] = None,
    sample: Annotated[
        int | None,
        flag("Requests of the file to time. Default: two full batches.", metavar="N", min=1),
    ] = None,
    speculate: Annotated[bool, flag("Propose draft tokens from repeated text.")] = False,
    quiet: flags.Quiet = False,
    verbose: flags.Verbose = False,
    **_: Any,  # The helpers below read all flags from `context.params`.
) -> None:
    """Time workloads or your own file, or check answers against float64, optionally beside a peer.

    `bench WORKLOAD...` times each one's first run in a new process. Sampling flags replace a
    workload's own values. `bench --model NAME -i FILE` times a sample of your file, and says how
    long all of it will take. `bench exact` answers your file greedily, or else GSM8K's questions,
    and checks every token against transformers in float64.
    `bench embed` times texts of mixed length, and its peers are sentence-transformers and vllm.

    A peer gets the model, type and requests. The engine flags apply to batchgen alone.
    """
    with reported(), displayed(quiet, verbose):
        known = _EMBEDDING_PEERS if workloads == ["embed"] else _PEERS
        peers = list(dict.fromkeys(one_of("--peer", name, known) for name in peer or ()))
        if peers:
            _refuse(context, _BATCHGEN_FLAGS, "cannot be combined with --peer")
        if not input_file:
            file_flags = ("input_format", "encoding", *_ROW_FLAGS, *_FILE_TIMING_FLAGS)
            _refuse(context, file_flags, "needs --input-file")
        if workloads == ["exact"]:
            reports: Iterable[dict[str, Any]] = [_exact(context, peers)]
        elif workloads == ["embed"]:
            reports = [_embed(context, peers)]
        elif workloads:
            _refuse(context, ["input_file"], "cannot be combined with a workload")
            reports = _time_workloads(context.params, workloads, peers)
        elif input_file and model:
            _refuse(context, _WORKLOAD_FLAGS, "is for a named workload")
            reports = _time_file(context.params, peers)
        else:
            raise UsageError(f"name a workload ({', '.join(WORKLOADS)}), or give --model and -i")
        for report in reports:
            print(json.dumps(report) if as_json else _table(report), flush=True)


def _refuse(context: typer.Context, names: Iterable[str], why: str) -> None:
    for name in names:
        if (source := context.get_parameter_source(name)) and source.name != "DEFAULT":
            raise UsageError(f"{flag_name(name)} {why}")


def _time_workloads(
    values: dict[str, Any], names: list[str], peers: list[str]
) -> Iterable[dict[str, Any]]:
    names = [one_of("the workload", name, WORKLOADS) for name in dict.fromkeys(names)]
    changes = {name: values[name] for name in ("requests", "prefix_tokens")}
    changes |= {name: _lengths(name, values[name]) for name in ("prompt_tokens", "output_tokens")}
    changes = {name: value for name, value in changes.items() if value is not None}
    params = given(sampling_from(**values))
    if values["schema"]:
        params |= {"structured_outputs": {"json": SCHEMA}, "ignore_eos": False}
    for name in names:
        if "prompt_tokens" in changes and not WORKLOADS[name].prompt_tokens:
            raise UsageError(f"--prompt-tokens is not for {name}, whose prompts are real questions")
        if WORKLOADS[name].turns > 1 and params.keys() & {"n", "logprobs", "prompt_logprobs"}:
            raise UsageError(f"--n and logprobs are not for {name}, which has several turns")
        if "prefix_tokens" in changes and not WORKLOADS[name].prefixes:
            raise UsageError(f"--prefix-tokens is not for {name}, which has no shared prefix")
    options = options_from(**values | {"model": "each job's own", "generation_config": "none"})

    from batchgen.bench.speed import TimedJob

    jobs = []
    for name in names:
        workload = WORKLOADS[name]._replace(**changes)
        items = [item.with_params(**params) for item in workload.items(options.seed)]
        model = values["model"] or workload.model
        jobs.append(TimedJob(name, model, items[: values["limit"]], workload))
    return _timed(jobs, options, peers, values)


def _timed(
    jobs: "list[TimedJob]", options: Options, peers: list[str], values: dict[str, Any]
) -> Iterable[dict[str, Any]]:
    from batchgen.bench.speed import DRAFTED, time_jobs

    others = [DRAFTED] if values["own_draft"] else peers
    return time_jobs(jobs, options, others, values["repeats"], values["fill_cache"])


def _lengths(name: str, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    found = re.fullmatch(r"([0-9]{1,7})(?::([0-9]{1,7}))?", text)
    shortest, longest = (int(found[1]), int(found[2] or found[1])) if found else (0, 0)
    if not 0 < shortest <= longest:
        raise UsageError(f"{flag_name(name)} must be like 500 or 100:1000, not {shown(text)}")
    return shortest, longest


def _time_file(values: dict[str, Any], peers: list[str]) -> Iterable[dict[str, Any]]:
    file, rows, sampling = input_from(**values), rows_from(**values), sampling_from(**values)
    options = options_from(**values)

    from batchgen.bench.speed import TimedJob, options_for
    from batchgen.bench.user_file import read_items, sample_of
    from batchgen.platforms.registry import platform_for

    size = values["sample"] or 2 * (
        options.max_num_seqs or platform_for(options.device).max_num_seqs
    )
    every = read_items(file, rows, options_for(options.model, options), sampling)
    items, total = sample_of(every, size, options.seed)
    job = TimedJob(file.name, options.model, items, file_requests=total)
    # The items spell out the model's defaults.
    options = options_from(**values | {"generation_config": "none"})
    return _timed([job], options, peers, values)


def _exact(context: typer.Context, peers: list[str]) -> dict[str, Any]:
    sampling = (name for name in FIELDS if name != "max_tokens")
    unused = (*_WORKLOAD_FLAGS, *_TIMING_FLAGS, *_FILE_TIMING_FLAGS, *sampling)
    _refuse(context, unused, "is not for bench exact")
    values: dict[str, Any] = context.params | {"generation_config": "none"}
    values["model"] = values["model"] or SMOLLM2
    if values["model"] in SHAPES:
        raise UsageError(f"bench exact needs real weights, and {values['model']} is only a shape")
    if not values["input_file"]:
        values |= {"input_file": [GSM8K], "chat": True}
    file, rows, options = input_from(**values), rows_from(**values), options_from(**values)

    from batchgen.bench.exact import check_exactness
    from batchgen.bench.user_file import read_items

    items = list(read_items(file, rows, options, sampling_from(**values)))
    return check_exactness(items, options, peers)


def _embed(context: typer.Context, peers: list[str]) -> dict[str, Any]:
    unused = {*_WORKLOAD_FLAGS, *_TIMING_FLAGS, *FIELDS, "input_file", "speculate", "convert"}
    _refuse(context, sorted(unused - {"requests", "repeats", "seed"}), "is not for bench embed")
    values: dict[str, Any] = context.params | {"convert": "embed"}
    values |= {
        "model": values["model"] or EMBEDDING_MODEL,
        "truncate": values["truncate"] or "right",
    }
    count = values["requests"] or EMBEDDED_TEXTS
    count = min(count, values["limit"] or count)

    from batchgen.bench.embeddings import time_embedding

    return time_embedding(options_from(**values), count, peers, values["repeats"])


def _table(report: dict[str, Any]) -> str:
    heading = "{workload}: {model} in {dtype} on {device}; {count}"
    if report.get("file_requests"):
        heading += " of {file_requests:,}"
    if "prompt_tokens" in report:
        heading += ", {prompt_tokens:,} tokens in, {output_tokens:,} out"
    rows = report["engines"]
    columns = {key: form for key, form in _COLUMNS.items() if rows[0].get(key) is not None}
    table = Table("Engine", *(title for title, _ in columns.values()), box=box.MARKDOWN)
    for row in rows:
        cells = ("-" if row[key] is None else form(row[key]) for key, (_, form) in columns.items())
        table.add_row(row["version"] + _NOTES.get(row["engine"], ""), *cells)
    console = Console(markup=False, highlight=False, width=160)
    with console.capture() as captured:
        console.print(table)
    heading = heading.format(**report, count=counted(report["requests"], "request"))
    return f"{heading}\n{captured.get().rstrip()}\n"
