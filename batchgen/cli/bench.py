"""`batchgen bench`."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from batchgen.bench.workloads import GSM8K, SHAPES, SMOLLM2, WORKLOADS
from batchgen.cli import flags
from batchgen.cli.display import counted, displayed, reported
from batchgen.cli.flags import flag, input_from, options_from, rows_from, sampling_from
from batchgen.data.errors import BatchgenError, UsageError
from batchgen.data.options import flag_name, one_of

_PEERS = ("vllm", "vllm-tf32", "transformers")
_COLUMNS = {
    "answers_off_path": ("Leave float64's path", "{:,}"),
    "largest_gap": ("Largest logit gap", "{:.2g}"),
    "answers_changed": ("Change when run again", "{:,}"),
    "seconds": ("Seconds", "{:.2f}"),
    "output_tokens_per_second": ("Output tok/s", "{:,.0f}"),
    "speedup": ("batchgen is", "{:.2f}x"),
    "roofline_share": ("Of roofline", "{:.0%}"),
    "linear_error": ("Linear error", "{:.1e}"),
    "attention_error": ("Attention error", "{:.1e}"),
}
_ROW_FLAGS = ("input_format", "prompt_field", "template", "chat", "system")


def bench(
    context: typer.Context,
    workload: Annotated[str, typer.Argument(help=", ".join([*WORKLOADS, "or exact"]))],
    peer: Annotated[
        list[str] | None, flag(f"Also run in {', '.join(_PEERS)}. Repeatable.", metavar="NAME")
    ] = None,
    repeats: Annotated[int, flag("Timed runs. The best counts.", min=1)] = 2,
    limit: Annotated[int | None, flag("Run only the first N requests.", metavar="N", min=1)] = None,
    as_json: Annotated[bool, flag("Print the report as JSON.", "--json")] = False,
    model: Annotated[
        str | None, flag(f"Another model, or a shape: {', '.join(SHAPES)}.", metavar="NAME")
    ] = None,
    schema: Annotated[
        bool, flag("Give every request a JSON schema. It needs a tokenizer.", "--schema")
    ] = False,
    # A user's own file
    input_file: Annotated[Path | None, flag("Your own requests.", "--input-file", "-i")] = None,
    input_format: flags.InputFormat = None,
    prompt_field: flags.PromptField = None,
    template: flags.Template = None,
    chat: flags.Chat = False,
    system: flags.System = None,
    chat_template: flags.ChatTemplate = None,
    chat_template_kwargs: flags.ChatTemplateKwargs = None,
    max_tokens: flags.MaxTokens = None,
    # Model and engine
    revision: flags.Revision = None,
    trust_remote_code: flags.TrustRemoteCode = False,
    max_model_len: flags.MaxModelLen = None,
    tokenizer: flags.Tokenizer = None,
    load_format: flags.LoadFormat = "auto",
    dtype: flags.Dtype = "auto",
    device: flags.Device = "auto",
    attention_backend: flags.AttentionBackend = None,
    deterministic: flags.Deterministic = False,
    max_num_seqs: flags.MaxNumSeqs = None,
    max_num_batched_tokens: flags.MaxNumBatchedTokens = None,
    gpu_memory_utilization: flags.MemoryUtilization = 0.9,
    kv_cache_tokens: flags.KvCacheTokens = None,
    enforce_eager: flags.EnforceEager = False,
    enable_prefix_caching: flags.PrefixCaching = True,
    quiet: flags.Quiet = False,
    verbose: flags.Verbose = False,
) -> None:
    """Time a named workload, or check answers against float64, optionally beside a peer.

    `bench exact` answers your file greedily, or else GSM8K's questions, and checks every token
    against transformers in float64.

    A peer gets the model, type and requests. The engine flags apply to batchgen alone.
    """
    with reported(), displayed(quiet, verbose):
        one_of("the workload", workload, [*WORKLOADS, "exact"])
        peers = [one_of("--peer", name, _PEERS) for name in peer or ()]
        if peers and (schema or tokenizer):
            raise UsageError("--peer cannot be combined with --schema or --tokenizer")
        if not input_file:
            _refuse(context, _ROW_FLAGS, "needs --input-file")
        if workload == "exact":
            report = _exact(context, peers)
        else:
            _refuse(context, ("input_file", "max_tokens"), "is for bench exact")
            settings = {"model": model or WORKLOADS[workload].model, "generation_config": "none"}
            options = options_from(context.params | settings)

            from batchgen.bench.speed import run_bench

            report = run_bench(workload, options, peers, repeats, limit, schema)
        if as_json:
            print(json.dumps(report))
        else:
            _print(report)


def _refuse(context: typer.Context, names: Iterable[str], why: str) -> None:
    for name in names:
        if (source := context.get_parameter_source(name)) and source.name != "DEFAULT":
            raise UsageError(f"{flag_name(name)} {why}")


def _exact(context: typer.Context, peers: list[str]) -> dict[str, Any]:
    _refuse(context, ("repeats", "schema", "tokenizer", "load_format"), "is not for bench exact")
    values = context.params | {"generation_config": "none"}
    values["model"] = values["model"] or SMOLLM2
    if values["model"] in SHAPES:
        raise UsageError(f"bench exact needs real weights, and {values['model']} is only a shape")
    if not values["input_file"]:
        values |= {"input_file": GSM8K, "chat": True}
    file, options, sampling = input_from(values), options_from(values), sampling_from(values)

    from batchgen.bench.exact import check_exactness
    from batchgen.bench.user_file import read_items

    if not (items := list(read_items(file, rows_from(values), options, sampling))):
        raise BatchgenError(f"{file.file or 'stdin'} has no request that can run")
    return check_exactness(items, options, peers)


def _print(report: dict[str, Any]) -> None:
    heading = "{workload}: {model} in {dtype} on {device}; {count}"
    if "prompt_tokens" in report:
        heading += ", {prompt_tokens:,} tokens in, {output_tokens:,} out"
    print(heading.format(**report, count=counted(report["requests"], "request")))
    rows = report["engines"]
    columns = {key: form for key, form in _COLUMNS.items() if rows[0].get(key) is not None}
    table = Table("Engine", *(title for title, _ in columns.values()), box=box.MARKDOWN)
    for row in rows:
        cells = (_cell(row[key], form) for key, (_, form) in columns.items())
        table.add_row(row["version"] + (", TF32" if row["engine"] == "vllm-tf32" else ""), *cells)
    Console(markup=False, highlight=False, width=160).print(table)


def _cell(value: Any, form: str) -> str:
    if isinstance(value, list):
        return ", ".join(map(form.format, value))
    return "-" if value is None else form.format(value)
