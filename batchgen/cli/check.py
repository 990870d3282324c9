"""`batchgen check`."""

import dataclasses
import logging
from typing import Annotated, Any

import typer

from batchgen.cli.command import flag, flags_of, with_flags
from batchgen.cli.display import SOME_LINES_FAILED, counted, displayed, printable, reported
from batchgen.cli.pooling import classify, embed
from batchgen.cli.run import job_from, run
from batchgen.job.check import check_input, prompts_at
from batchgen.job.config import Job
from batchgen.protocol.errors import RequestError, UsageError
from batchgen.protocol.options import Options, flag_name
from batchgen.protocol.request import Request

log = logging.getLogger("batchgen")

_NEED_A_MODEL = (
    "revision",
    "tokenizer",
    "lora",
    "max_model_len",
    "truncate",
    "pooling",
    "normalize",
    "dimensions",
    "prompt_name",
    "chat_template",
    "chat_template_kwargs",
    "mm_processor_kwargs",
    "max_tokens",
    "min_tokens",
    "n",
    "prompt_logprobs",
    "response_format",
    "structured_outputs",
    "json_schema",
    "reasoning_parser",
    "thinking_token_budget",
)
# The machine that checks a job need not be the one that runs it.
_ANYWHERE: dict[str, Any] = {
    "device": "cpu",
    "dtype": "auto",
    "kv_cache_dtype": "auto",
    "attention_backend": "auto",
    "deterministic": False,
    "tensor_parallel_size": 1,
    "cpu_offload_gb": 0,
}


@with_flags(flags_of(run), flags_of(embed), flags_of(classify))
def check(
    files: Annotated[
        list[str] | None, typer.Argument(help="The same as --input-file.", metavar="PATH...")
    ] = None,
    model: Annotated[str | None, flag("Also count tokens for this model.", metavar="NAME")] = None,
    show_prompt: Annotated[
        int | None,
        flag("Only print this line's prompt, as the model gets it.", metavar="LINE", min=1),
    ] = None,
    **values: Any,
) -> None:
    """List the lines that would fail, without loading weights.

    check takes every flag of run, embed and classify. It reads the whole input,
    ignores --shard, and writes no file.
    With --model, it also counts tokens, and finds lines that are too long or that the chat
    template would not render in full.
    The exit status is 3 if any line would fail.
    """
    with reported(), displayed(values["quiet"], values["verbose"]):
        if files and values["input_file"]:
            raise UsageError("give the input files with --input-file or without, not both")
        for name in () if model else _NEED_A_MODEL:
            if values[name] not in (None, (), []):
                raise UsageError(f"{flag_name(name)} needs --model")
        values["input_file"] = files or values["input_file"]
        job = job_from(model=model or "", **values)
        options = dataclasses.replace(job.options, **_ANYWHERE) if model else None
        if show_prompt:
            if not options:
                raise UsageError("--show-prompt needs --model")
            raise typer.Exit(_show(show_prompt, job, options))
        found = check_input(job.input, job.rows, options, job.flags, _report)

        log.info(
            "Checked %s: %s would fail.", counted(found.requests, "request"), f"{found.failing:,}"
        )
        if found.context:
            log.info(
                f"Tokens: {found.prompt_tokens:,} in, at most {found.max_output_tokens:,} out. "
                f"The longest prompt has {found.longest_prompt:,}, of a possible {found.context:,}."
            )
        if found.truncated:
            log.info("%s would be truncated.", counted(found.truncated, "prompt"))
    raise typer.Exit(SOME_LINES_FAILED if found.failing else 0)


def _show(line: int, job: Job, options: Options) -> int:
    """Returns the exit status."""
    found = list(prompts_at(line, job.input, job.rows, options, job.flags))
    if not found:
        raise UsageError(f"--show-prompt: no request begins on line {line}")
    for request, prompt in found:
        if isinstance(prompt, RequestError):
            _report(request, prompt)
        else:
            print(printable(prompt))
    return SOME_LINES_FAILED if any(isinstance(one, RequestError) for _, one in found) else 0


def _report(request: Request, error: RequestError) -> None:
    file = f"{request.file}: " if request.file else ""
    print(printable(f"{file}line {request.line}: {error.code}: {error}"), flush=True)
