"""`batchgen bench`."""

import json
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from batchgen.bench.workloads import SHAPES, WORKLOADS
from batchgen.cli import flags
from batchgen.cli.display import counted, displayed, reported
from batchgen.cli.flags import flag, options_from
from batchgen.data.errors import UsageError
from batchgen.data.options import one_of

_PEERS = ("vllm", "vllm-tf32", "transformers")
_COLUMNS = {
    "output_tokens_per_second": ("Output tok/s", "{:,.0f}"),
    "speedup": ("batchgen is", "{:.2f}x"),
    "roofline_share": ("Of roofline", "{:.0%}"),
    "linear_error": ("Linear error", "{:.1e}"),
    "attention_error": ("Attention error", "{:.1e}"),
}


def bench(
    context: typer.Context,
    workload: Annotated[str, typer.Argument(help=", ".join(WORKLOADS))],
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
    """Time a named workload, optionally beside a peer.

    A peer gets the model, type and requests. The engine flags apply to batchgen alone.
    """
    with reported(), displayed(quiet, verbose):
        own_model = WORKLOADS[one_of("the workload", workload, WORKLOADS)].model
        peers = [one_of("--peer", name, _PEERS) for name in peer or ()]
        if peers and (schema or tokenizer):
            raise UsageError("--peer cannot be combined with --schema or --tokenizer")
        settings = {"model": model or own_model, "generation_config": "none"}
        options = options_from(context.params | settings)

        from batchgen.bench.bench import run_bench

        report = run_bench(workload, options, peers, repeats, limit, schema)
        if as_json:
            print(json.dumps(report))
        else:
            _print(report)


def _print(report: dict[str, Any]) -> None:
    print(
        "{workload}: {model} in {dtype} on {device}; {count}, {prompt_tokens:,} tokens in, "
        "{output_tokens:,} out".format(**report, count=counted(report["requests"], "request"))
    )
    rows = report["engines"]
    columns = {key: form for key, form in _COLUMNS.items() if rows[0][key] is not None}
    table = Table("Engine", "Seconds", *(title for title, _ in columns.values()), box=box.MARKDOWN)
    for row in rows:
        table.add_row(
            row["version"] + (", TF32" if row["engine"] == "vllm-tf32" else ""),
            ", ".join(f"{seconds:.2f}" for seconds in row["seconds"]),
            *(
                "-" if row[key] is None else form.format(row[key])
                for key, (_, form) in columns.items()
            ),
        )
    Console(markup=False, highlight=False, width=140).print(table)
