"""`batchgen check`."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from batchgen.cli import flags
from batchgen.cli.display import SOME_LINES_FAILED, counted, displayed, reported
from batchgen.cli.flags import flag, input_from, options_from, rows_from, sampling_from
from batchgen.data.errors import RequestError, UsageError
from batchgen.data.options import flag_name
from batchgen.data.request import Request
from batchgen.job.check import check_input

log = logging.getLogger("batchgen")

_NEED_A_MODEL = (
    "revision",
    "tokenizer",
    "lora",
    "max_model_len",
    "truncate",
    "chat_template",
    "chat_template_kwargs",
    "max_tokens",
    "min_tokens",
    "n",
    "prompt_logprobs",
    "response_format",
    "structured_outputs",
    "json_schema",
)


def check(
    context: typer.Context,
    file: Annotated[Path | None, typer.Argument(help="The same as --input-file.")] = None,
    input_file: flags.InputFile = None,
    input_format: flags.InputFormat = None,
    limit: flags.Limit = None,
    prompt_field: flags.PromptField = None,
    id_field: flags.IdField = None,
    template: flags.Template = None,
    chat: flags.Chat = False,
    system: flags.System = None,
    chat_template: flags.ChatTemplate = None,
    chat_template_kwargs: flags.ChatTemplateKwargs = None,
    truncate: flags.Truncate = None,
    model: Annotated[str | None, flag("Also count this model's tokens.", metavar="NAME")] = None,
    revision: flags.Revision = None,
    tokenizer: flags.Tokenizer = None,
    trust_remote_code: flags.TrustRemoteCode = False,
    load_format: flags.LoadFormat = "auto",
    lora: flags.Lora = None,
    max_model_len: flags.MaxModelLen = None,
    max_tokens: flags.MaxTokens = None,
    min_tokens: flags.MinTokens = None,
    n: flags.Samples = None,
    prompt_logprobs: flags.PromptLogprobs = None,
    response_format: flags.ResponseFormat = None,
    structured_outputs: flags.StructuredOutputs = None,
    json_schema: flags.JsonSchema = None,
    generation_config: flags.GenerationConfig = "auto",
    quiet: flags.Quiet = False,
) -> None:
    """List the lines that would fail, with no weights loaded.

    With --model, also count tokens and find over-long lines. The exit status is 3 if any fails.
    """
    with reported(), displayed(quiet):
        if file and input_file:
            raise UsageError("give the input file once")
        values = context.params | {"input_file": file or input_file}
        for name in () if model else _NEED_A_MODEL:
            if values[name] not in (None, (), []):
                raise UsageError(f"{flag_name(name)} needs --model")
        anywhere = {"device": "cpu", "attention_backend": "auto"}
        options = options_from(values | anywhere) if model else None
        requests, rows = input_from(values), rows_from(values)
        found = check_input(requests, rows, options, sampling_from(values), _report)

        log.info(
            "Checked %s: %s would fail.", counted(found.requests, "request"), f"{found.failing:,}"
        )
        if found.context:
            log.info(
                f"Tokens: {found.prompt_tokens:,} in, at most {found.most_output_tokens:,} out. "
                f"The longest prompt has {found.longest_prompt:,}, of a possible {found.context:,}."
            )
        if found.truncated:
            log.info("%s would be truncated.", counted(found.truncated, "prompt"))
    raise typer.Exit(SOME_LINES_FAILED if found.failing else 0)


def _report(request: Request, error: RequestError) -> None:
    print(f"line {request.line}: {error.code}: {error}", flush=True)
