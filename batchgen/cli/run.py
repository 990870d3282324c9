"""`batchgen run`."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from batchgen.cli import flags
from batchgen.cli.display import displayed
from batchgen.cli.exits import SOME_LINES_FAILED, reported
from batchgen.cli.flags import flag
from batchgen.errors import RequestError, UsageError
from batchgen.job.job import Job, run_job
from batchgen.params import FIELDS, SamplingParams


def run(
    context: typer.Context,
    model: Annotated[str, flag("A model's name on the hub, or its folder.", metavar="NAME")],
    # Files
    input_file: Annotated[
        Path | None, flag("JSON Lines of requests. Default: stdin.", "--input-file", "-i")
    ] = None,
    prompt: Annotated[list[str] | None, flag("A prompt, in place of a file. Repeatable.")] = None,
    output_file: Annotated[
        Path | None, flag("Where the results go. Default: stdout.", "--output-file", "-o")
    ] = None,
    overwrite: Annotated[bool, flag("Replace an existing output.", "--overwrite")] = False,
    limit: flags.Limit = None,
    # Rows
    prompt_field: Annotated[
        str | None, flag("The field with the prompt. Others are then data.", metavar="NAME")
    ] = None,
    chat: Annotated[bool, flag("Send each text prompt as a user's message.", "--chat")] = False,
    chat_template: Annotated[str | None, flag("A Jinja chat template, or its file.")] = None,
    chat_template_kwargs: Annotated[
        str | None, flag("Variables for the chat template.", metavar="JSON")
    ] = None,
    # Model
    revision: flags.Revision = None,
    tokenizer: Annotated[str | None, flag("Another model's tokenizer.", metavar="NAME")] = None,
    dtype: flags.Dtype = "auto",
    device: flags.Device = "auto",
    load_format: Annotated[str, flag("auto, or dummy for random weights.")] = "auto",
    trust_remote_code: Annotated[
        bool, flag("Let the tokenizer run code from the model's files.", "--trust-remote-code")
    ] = False,
    # Engine
    attention_backend: flags.AttentionBackend = None,
    deterministic: flags.Deterministic = False,
    max_model_len: Annotated[int | None, flag("The context. Default: the model's.")] = None,
    max_num_seqs: flags.MaxNumSeqs = None,
    max_num_batched_tokens: flags.MaxNumBatchedTokens = None,
    gpu_memory_utilization: flags.MemoryUtilization = 0.9,
    kv_cache_tokens: flags.KvCacheTokens = None,
    enforce_eager: flags.EnforceEager = False,
    enable_prefix_caching: flags.PrefixCaching = True,
    tensor_parallel_size: Annotated[
        int, flag("Only 1.", "--tensor-parallel-size", "-tp", min=1, hidden=True)
    ] = 1,
    # Sampling
    max_tokens: Annotated[int | None, flag("Most tokens to generate. Default: 256.")] = None,
    min_tokens: Annotated[int | None, flag("Tokens to generate before any stop.")] = None,
    temperature: Annotated[float | None, flag("0, the default, is greedy.")] = None,
    top_p: Annotated[float | None, flag("Keep the likeliest tokens up to this mass.")] = None,
    top_k: Annotated[int | None, flag("Keep this many tokens. 0 is off.")] = None,
    min_p: Annotated[float | None, flag("Keep tokens this likely, relative to the best.")] = None,
    n: Annotated[int | None, flag("Samples for each request.", "--n", "-n")] = None,
    repetition_penalty: Annotated[float | None, flag("Above 1, repeat less.")] = None,
    frequency_penalty: Annotated[float | None, flag("Lowers a logit for each use.")] = None,
    presence_penalty: Annotated[float | None, flag("Lowers a logit once it is used.")] = None,
    stop: Annotated[list[str] | None, flag("End an output at this text. Repeatable.")] = None,
    ignore_eos: Annotated[bool, flag("Go on past the model's end tokens.", "--ignore-eos")] = False,
    return_token_ids: Annotated[bool, flag("Write token ids too.", "--return-token-ids")] = False,
    seed: Annotated[int, flag("The run's seed, for lines that have none.")] = 0,
    generation_config: Annotated[
        str, flag("auto takes sampling defaults from the model, and none does not.")
    ] = "auto",
    # Display
    quiet: flags.Quiet = False,
    verbose: flags.Verbose = False,
) -> None:
    """Generate for every request in a file.

    A sampling value comes from the line, else the flag, else the model's generation_config.json.
    The exit status is 0 if every request succeeded, 3 if some failed, and 1 if the job did.
    """
    with reported(), displayed(quiet, verbose) as display:
        if tensor_parallel_size > 1:
            raise UsageError(
                "--tensor-parallel-size above 1 is not supported. Several GPUs are for data "
                "parallelism (--data-parallel-size, not in this version): split the input, and run "
                "one job on each --device."
            )
        if prompt and input_file:
            raise UsageError("give --prompt or --input-file, not both")
        if not prompt and not input_file and (sys.stdin is None or sys.stdin.isatty()):
            raise UsageError("no input: give --input-file or --prompt, or pipe JSON Lines in")
        variables = {"chat_template_kwargs": _json("--chat-template-kwargs", chat_template_kwargs)}
        job = Job(
            options=flags.options_from(context.params | variables),
            flags=_sampling_flags(context.params),
            prompts=prompt or [],
            input_file=None if input_file == Path("-") else input_file,
            output_file=None if output_file == Path("-") else output_file,
            overwrite=overwrite,
            limit=limit,
            prompt_field=prompt_field,
            chat=chat,
        )
        tally = run_job(job, display)
        display.finish(tally)
    raise typer.Exit(SOME_LINES_FAILED if tally.failed else 0)


def _sampling_flags(values: dict[str, Any]) -> SamplingParams:
    chosen = {name: values.get(name) for name in FIELDS if name != "seed"}  # --seed is the run's.
    try:
        return SamplingParams(**chosen)
    except RequestError as error:
        name, rest = str(error).split(" ", 1)
        raise UsageError(f"--{name.replace('_', '-')} {rest}") from None


def _json(name: str, text: str | None) -> Any:
    try:
        return None if text is None else json.loads(text)
    except ValueError as error:
        raise UsageError(f"{name} is not JSON: {error}") from None
