"""`batchgen run`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from batchgen.cli import flags
from batchgen.cli.display import SOME_LINES_FAILED, displayed, reported
from batchgen.cli.flags import flag, input_from, options_from, path_from, rows_from, sampling_from
from batchgen.cluster.placement import Workers
from batchgen.formats.writers.formats import format_for
from batchgen.job.run import Job, run_job
from batchgen.job.shards import shard_from
from batchgen.protocol.errors import UsageError

EXAMPLES = """
    batchgen run --model Qwen/Qwen3-0.6B --chat --prompt 'Name three rivers.'
    batchgen run --model Qwen/Qwen3-0.6B -i requests.jsonl -o results.jsonl
    batchgen run --model Qwen/Qwen3-0.6B -i reviews.csv -o summaries.parquet \\
        --chat --template 'Summarise: {review}' --max-tokens 64
    batchgen run --config job.yaml --limit 10
"""


def run(
    context: typer.Context,
    *,
    # `check` takes these too. The sections of `--help` follow their order: see command.py.
    # Input
    input_file: flags.InputFile = None,
    input_format: flags.InputFormat = None,
    encoding: flags.Encoding = None,
    prompt: Annotated[
        list[str] | None, flag("A prompt, in place of a file. Repeatable.", metavar="TEXT")
    ] = None,
    limit: flags.Limit = None,
    # From columns to prompts
    prompt_field: flags.PromptField = None,
    id_field: flags.IdField = None,
    template: flags.Template = None,
    chat: flags.Chat = False,
    system: flags.System = None,
    tools: Annotated[
        str | None,
        flag("Functions that the model may call, or @file. Implies --chat.", metavar="JSON"),
    ] = None,
    tools_field: Annotated[
        str | None, flag("The field with each line's tools. Implies --chat.", metavar="NAME")
    ] = None,
    tool_choice: Annotated[
        str | None,
        flag("auto, none, required, or OpenAI's object for one function.", metavar="JSON"),
    ] = None,
    reasoning_effort: Annotated[
        str | None, flag("none, low, medium, high and so on. Implies --chat.", metavar="LEVEL")
    ] = None,
    last_assistant_message: Annotated[
        str | None,
        flag(
            "For a conversation that ends with the assistant: data sets that message aside, "
            "continue goes on with it, and answer begins a new turn. Default: the line fails.",
            metavar="ACTION",
        ),
    ] = None,
    chat_template: flags.ChatTemplate = None,
    chat_template_kwargs: flags.ChatTemplateKwargs = None,
    truncate: flags.Truncate = None,
    # Output
    output_file: flags.OutputFile = None,
    output_format: flags.OutputFormat = None,
    flat: flags.Flat = False,
    overwrite: Annotated[
        bool,
        flag(
            "Replace an output that is not this job's, or run a finished job again.", "--overwrite"
        ),
    ] = False,
    summary: Annotated[
        Path | None, flag("Write counts, speed and settings here, as JSON.", metavar="FILE")
    ] = None,
    # Model
    model: Annotated[str, flag("A model's name on the hub, or its folder.", metavar="NAME")],
    revision: flags.Revision = None,
    tokenizer: flags.Tokenizer = None,
    dtype: flags.Dtype = "auto",
    device: flags.Device = "auto",
    load_format: flags.LoadFormat = "auto",
    trust_remote_code: flags.TrustRemoteCode = False,
    lora: flags.Lora = None,
    # Sampling
    max_tokens: flags.MaxTokens = None,
    min_tokens: flags.MinTokens = None,
    temperature: flags.Temperature = None,
    top_p: flags.TopP = None,
    top_k: flags.TopK = None,
    min_p: flags.MinP = None,
    n: flags.Samples = None,
    repetition_penalty: flags.RepetitionPenalty = None,
    frequency_penalty: flags.FrequencyPenalty = None,
    presence_penalty: flags.PresencePenalty = None,
    stop: flags.Stop = None,
    include_stop_str_in_output: Annotated[
        bool, flag("Keep the stop string in the text.", "--include-stop-str-in-output")
    ] = False,
    skip_special_tokens: Annotated[bool, flag("Leave special tokens out of the text.")] = True,
    ignore_eos: flags.IgnoreEos = False,
    seed: Annotated[int, flag("The run's seed, for lines that have none.")] = 0,
    generation_config: flags.GenerationConfig = "auto",
    # Logprobs and structured output
    return_token_ids: Annotated[bool, flag("Write token ids too.", "--return-token-ids")] = False,
    logprobs: flags.Logprobs = None,
    prompt_logprobs: flags.PromptLogprobs = None,
    score_choices: Annotated[
        list[str] | None,
        flag(
            "Score this text as the continuation, and generate nothing. Repeat it for each label. "
            "It may have {column} in it.",
            "--choice",
            metavar="TEXT",
        ),
    ] = None,
    response_format: flags.ResponseFormat = None,
    structured_outputs: flags.StructuredOutputs = None,
    json_schema: flags.JsonSchema = None,
    # Reasoning and tool calls
    reasoning_parser: Annotated[
        str | None,
        flag(
            "How to split the reasoning from the answer: auto, or a format such as qwen3. "
            "none keeps the whole reply in the text. Default: auto.",
            metavar="NAME",
        ),
    ] = None,
    thinking_token_budget: Annotated[
        int | None, flag("Close the reasoning after this many tokens, and go on to the answer.")
    ] = None,
    tool_call_parser: Annotated[
        str, flag("How to read tool calls: auto, none, or a format such as hermes.", metavar="NAME")
    ] = "auto",
    enable_auto_tool_choice: Annotated[
        bool, flag("vLLM needs it. Here it is always on.", "--enable-auto-tool-choice", hidden=True)
    ] = False,
    # Engine
    attention_backend: flags.AttentionBackend = None,
    deterministic: flags.Deterministic = False,
    max_model_len: flags.MaxModelLen = None,
    max_num_seqs: flags.MaxNumSeqs = None,
    max_num_batched_tokens: flags.MaxNumBatchedTokens = None,
    gpu_memory_utilization: flags.MemoryUtilization = 0.9,
    cpu_offload_gb: flags.CpuOffload = 0,
    kv_cache_tokens: flags.KvCacheTokens = None,
    enforce_eager: flags.EnforceEager = False,
    enable_prefix_caching: flags.PrefixCaching = True,
    speculate: Annotated[
        bool | None,
        flag(
            "Guess the next tokens from repeated text, and check several in a step. "
            "Default: on wherever results are batch-invariant."
        ),
    ] = None,
    draft_file: Annotated[
        Path | None,
        flag("An earlier output, whose results are checked as guesses, by id.", metavar="FILE"),
    ] = None,
    # Scaling
    shard: Annotated[
        str | None, flag("Run the requests whose position mod N is I. See merge.", metavar="I/N")
    ] = None,
    data_parallel_size: Annotated[
        int,
        flag("Engines to run under Ray, one for each GPU.", "--data-parallel-size", "-dp", min=1),
    ] = 1,
    ray_address: Annotated[
        str | None,
        flag("A running Ray cluster, or auto. Default: start Ray here.", metavar="HOST:PORT"),
    ] = None,
    tensor_parallel_size: Annotated[
        int, flag("Only 1.", "--tensor-parallel-size", "-tp", min=1, hidden=True)
    ] = 1,
    # General
    config: flags.Config = None,
    quiet: flags.Quiet = False,
    verbose: flags.Verbose = False,
) -> None:
    """Generate for every request in a file.

    A sampling value comes from the line, else the flag, else the model's generation_config.json.
    A job with an output file resumes when the same command is run again.
    The exit status is 0 if every request succeeded, 3 if some failed, and 1 if the job did.
    """
    with reported(), displayed(quiet, verbose) as display:
        job = job_from(context.params)
        if job.workers:
            job.workers.check(job.options)
        outcome = run_job(job, display)
        display.finish(outcome)
    raise typer.Exit(SOME_LINES_FAILED if outcome.totals.failed else 0)


def job_from(values: dict[str, Any]) -> Job:
    """Refuses flags that are wrong in themselves."""
    if (split := values["tensor_parallel_size"]) > 1:
        raise UsageError(
            "--tensor-parallel-size above 1 is not supported: the model must fit on one GPU. "
            f"For a copy on each GPU, pass --data-parallel-size {split}."
        )
    draft_file = values["draft_file"] and Path(values["draft_file"])
    if draft_file == Path("-"):
        raise UsageError("--draft-file must be a file, not stdin")
    flags.refuse_escapes(values)
    workers = Workers(values["data_parallel_size"], values["ray_address"])
    output = path_from(values["output_file"])
    return Job(
        input=input_from(values),
        rows=rows_from(values),
        options=options_from(values),
        flags=sampling_from(values),
        output=output,
        output_format=format_for(output, values["output_format"], values["flat"]),
        draft_file=draft_file or None,
        overwrite=values["overwrite"],
        summary=values["summary"] and (path_from(values["summary"]) or Path("/dev/stdout")),
        shard=None if values["shard"] is None else shard_from(values["shard"]),
        workers=workers if workers.count > 1 or workers.address is not None else None,
    )
