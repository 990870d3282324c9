"""Flags that several commands share, and the objects that a job makes of their values."""

import dataclasses
import json
import os
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from batchgen.cli.config import load_config
from batchgen.formats.readers.source import FORMATS, Input
from batchgen.job.rows import Rows
from batchgen.protocol import constraints
from batchgen.protocol.errors import RequestError, UsageError, brief, shown
from batchgen.protocol.options import BACKEND_VARIABLE, UNNAMED, Options, flag_name
from batchgen.protocol.sampling_params import SamplingParams

# A shell passes '\n' on as a backslash and a letter, which is seldom what was meant. In prose, only
# \n is suspect, and not where it begins one of LaTeX's commands.
_ESCAPE = re.compile(r"(?<!\\)\\[nrt]")
_ESCAPE_IN_PROSE = re.compile(
    r"\\n(?!(abla|atural|e|earrow|eg|eq|ew(command|line|page)|exists|geq|i|leq|mid|o(indent|number|t"
    r"|tin)|parallel|subseteq|u|warrow)(?![a-zA-Z]))"
)
_SHORT_TEXTS = ("stop", "score_choices")  # In these, a doubled backslash writes an escape as text.


def flag(meaning: str, *names: str, metavar: str = "N", **settings: Any) -> Any:
    """`metavar` stands for the value in `--help`.

    A FILE may not be given twice, and in `--config` a JSON value may be written as YAML.
    """
    return typer.Option(*names, help=meaning, metavar=metavar, **settings)


Revision = Annotated[str | None, flag("A branch, tag or commit on the hub.", metavar="NAME")]
Dtype = Annotated[
    str,
    flag(
        "auto, float32, float16 or bfloat16. auto is the checkpoint's type on a GPU, and float32 "
        "on a CPU.",
        metavar="TYPE",
    ),
]
Device = Annotated[
    str, flag("auto, cpu, cuda, cuda:1, a plugin's or another torch device.", metavar="NAME")
]
AttentionBackend = Annotated[
    str | None,
    flag(
        f"auto, flash, flashinfer, triton, sdpa or a plugin's. "
        f"Default: ${BACKEND_VARIABLE}, or auto.",
        metavar="NAME",
    ),
]
Deterministic = Annotated[
    bool, flag("Give the same bytes in any batch, or refuse to run.", "--deterministic")
]
MaxNumSeqs = Annotated[
    int | None, flag("Most samples in progress. Default: 1024 on a GPU, 64 on a CPU.")
]
MaxNumBatchedTokens = Annotated[
    int | None, flag("Most tokens in a step. Default: 8192 on a GPU, 1024 on a CPU.")
]
MemoryUtilization = Annotated[
    float,
    flag("The share to use of a GPU's memory, or of a CPU's available memory.", metavar="SHARE"),
]
CpuOffload = Annotated[
    float, flag("Keep this many GiB of the weights in the host's memory.", metavar="GIB")
]
KvCacheTokens = Annotated[int | None, flag("The cache's size. Default: what memory allows.")]
EnforceEager = Annotated[bool, flag("Use no CUDA graphs.", "--enforce-eager")]
PrefixCaching = Annotated[bool, flag("Reuse the cache for prompts that begin alike.")]
Limit = Annotated[int | None, flag("Run only the first N requests.", metavar="N", min=0)]
Quiet = Annotated[bool, flag("Show only warnings and errors.", "--quiet", "-q")]
Verbose = Annotated[bool, flag("Show the engine's details too.", "--verbose", "-v")]
InputFile = Annotated[
    list[str] | None,
    flag(
        "The requests: a file, folder, glob or URL. Repeatable. Default: stdin.",
        "--input-file",
        "-i",
        metavar="PATH",
    ),
]
OutputFile = Annotated[
    Path | None,
    flag("Where the results go. Default: stdout.", "--output-file", "-o", metavar="FILE"),
]
OutputFormat = Annotated[
    str | None,
    flag(
        "jsonl, parquet or csv. Default: by extension, where .gz and .zst compress.", metavar="NAME"
    ),
]
Flat = Annotated[
    bool,
    flag(
        "Write a row for each output: the input's columns, then response, finish_reason and error."
        " Parquet and CSV are always so.",
        "--flat",
    ),
]
Config = Annotated[
    list[Path] | None,
    flag(
        "Take flags from a YAML file. The command line wins. Repeatable.",
        metavar="FILE",
        is_eager=True,
        callback=load_config,
    ),
]
Encoding = Annotated[
    str | None, flag("The input's encoding, such as cp1251. Default: UTF-8.", metavar="NAME")
]
InputFormat = Annotated[
    str | None, flag(f"{', '.join(FORMATS)}. Default: by extension, or jsonl.", metavar="NAME")
]
PromptField = Annotated[
    str | None, flag("The field with the prompt. Others are then data.", metavar="NAME")
]
IdField = Annotated[str | None, flag("The field with the id.", metavar="NAME")]
Template = Annotated[str | None, flag("A prompt with {column} in it, or @file.", metavar="TEXT")]
Chat = Annotated[bool, flag("Send each text prompt as a user's message.", "--chat")]
System = Annotated[str | None, flag("A system message, or @file. Implies --chat.", metavar="TEXT")]
ChatTemplate = Annotated[str | None, flag("A Jinja chat template, or its file.", metavar="TEXT")]
ChatTemplateKwargs = Annotated[str | None, flag("Variables for the chat template.", metavar="JSON")]
Truncate = Annotated[str | None, flag("Cut over-long prompts at this end.", metavar="left|right")]
Tokenizer = Annotated[str | None, flag("Another model's tokenizer.", metavar="NAME")]
LoadFormat = Annotated[str, flag("auto, or dummy for random weights.", metavar="NAME")]
TrustRemoteCode = Annotated[
    bool, flag("Let the tokenizer run code from the model's files.", "--trust-remote-code")
]
Lora = Annotated[
    list[str] | None,
    flag(
        "A PEFT adapter's folder or hub name. With a NAME it is for the lines whose lora field has "
        "that name, and without for the rest. Repeatable.",
        metavar="[NAME=]PATH",
    ),
]
MaxModelLen = Annotated[int | None, flag("The context. Default: the model's.")]
MaxTokens = Annotated[
    int | None, flag("Most tokens to generate. Default: 256, and no limit for a conversation.")
]
MinTokens = Annotated[int | None, flag("Tokens to generate before any stop.")]
Temperature = Annotated[float | None, flag("0, the default, is greedy.", metavar="T")]
TopP = Annotated[float | None, flag("Keep the likeliest tokens up to this mass.", metavar="P")]
TopK = Annotated[int | None, flag("Keep this many tokens. 0 is off.", metavar="K")]
MinP = Annotated[float | None, flag("Keep tokens this likely, relative to the best.", metavar="P")]
RepetitionPenalty = Annotated[float | None, flag("Above 1, repeat less.", metavar="X")]
FrequencyPenalty = Annotated[float | None, flag("Lowers a logit for each use.", metavar="X")]
PresencePenalty = Annotated[float | None, flag("Lowers a logit once it is used.", metavar="X")]
Stop = Annotated[list[str] | None, flag("End an output at this text. Repeatable.", metavar="TEXT")]
IgnoreEos = Annotated[bool, flag("Go on past the model's end tokens.", "--ignore-eos")]
Samples = Annotated[int | None, flag("Samples for each request.", "--n", "-n")]
Logprobs = Annotated[
    int | None, flag("Report each output token's logprob, and the K likeliest.", metavar="K")
]
PromptLogprobs = Annotated[int | None, flag("The same for the prompt's tokens.", metavar="K")]
ResponseFormat = Annotated[str | None, flag("OpenAI's response_format, or @file.", metavar="JSON")]
StructuredOutputs = Annotated[
    str | None, flag("An object with one of json, regex and choice, or @file.", metavar="JSON")
]
JsonSchema = Annotated[
    str | None, flag("A schema that every output follows, or @file.", metavar="JSON")
]
GenerationConfig = Annotated[
    str, flag("auto takes sampling defaults from the model, and none does not.", metavar="NAME")
]


def options_from(values: dict[str, Any]) -> Options:
    variables = values.get("chat_template_kwargs")
    try:
        parsed = {"chat_template_kwargs": None if variables is None else json.loads(variables)}
    except ValueError as error:
        raise UsageError(f"--chat-template-kwargs is not JSON: {error}") from None
    adapters = {"lora": _adapters(values.get("lora") or [])}
    return Options(**_fields_of(Options, values | parsed | adapters))


def _adapters(given: list[str]) -> dict[str, str]:
    adapters: dict[str, str] = {}
    for text in given:
        name, equals, path = text.partition("=")
        if not equals or os.path.isdir(text):  # Training runs have folders like runs/lr=1e-4.
            name, path = UNNAMED, text
        elif not (name and path):
            raise UsageError(f"--lora must be PATH or NAME=PATH, not {shown(text)}")
        if name in adapters:
            clash = f"the name {shown(name)}" if name else "no name"
            raise UsageError(f"two adapters have {clash}: give each its own, as --lora NAME=PATH")
        adapters[name] = os.path.expanduser(path)  # Shells may leave a ~ after = as it is.
    return adapters


def rows_from(values: dict[str, Any]) -> Rows:
    names = [name for name in ("template", "system", "tools") if values.get(name)]
    texts = {name: _text_or_file(name, values[name]) for name in names}
    return Rows(**_fields_of(Rows, values | texts))


def input_from(values: dict[str, Any]) -> Input:
    return Input(
        prompts=tuple(values.get("prompt") or ()),
        files=tuple(map(str, values["input_file"] or ())),
        format=values["input_format"],
        limit=values["limit"],
        encoding=values["encoding"],
    )


def path_from(value: Path | str | None) -> Path | None:
    """Of a file to write. `-` is stdout."""
    if value is None or str(value) == "-":
        return None
    if re.match(r"[a-z][a-z0-9]+:/", str(value)) and not os.path.isdir(Path(value).parts[0]):
        raise UsageError("results go to a local file, not to a URL: upload it when it is whole")
    return Path(value)


def sampling_from(values: dict[str, Any]) -> SamplingParams:
    # --seed is the run's, and --lora loads adapters. Neither is a line's field of that name.
    chosen = _fields_of(SamplingParams, values) | {"seed": None, "lora": None}
    forms = {name: values.get(name) for name in (*constraints.FIELDS, "json_schema")}
    forms = {name: _text_or_file(name, text) for name, text in forms.items() if text is not None}
    if len(forms) > 1:
        raise UsageError(f"give only one of {' and '.join(map(flag_name, forms))}")
    schema = forms.get("json_schema")
    chosen |= forms if schema is None else {"structured_outputs": {"json": schema}}
    choices = list(chosen.get("score_choices") or ())
    if choices and forms:
        raise UsageError(f"--choice generates nothing, so it cannot follow {flag_name(min(forms))}")
    if len(choices) == 1:
        raise UsageError(
            f"there is one --choice, {shown(choices[0])}, whose probability would always be 1: "
            "repeat the flag for each label"
        )
    for name in _SHORT_TEXTS:
        chosen[name] = [re.sub(r"\\(\\[nrt])", r"\1", text) for text in chosen.get(name) or ()]
    if chosen.get("max_tokens") == 0 and chosen.get("prompt_logprobs") is None and not choices:
        raise UsageError("--max-tokens must be at least 1, unless --prompt-logprobs is given")
    # A switch at its default, or a repeatable flag that is not given, is unset.
    chosen = {
        name: value
        for name, value in chosen.items()
        if value is not (name == "skip_special_tokens") and value not in ((), [])
    }
    try:
        return SamplingParams(**chosen)
    except RequestError as error:
        name, rest = str(error).replace("structured_outputs' json", "json_schema").split(" ", 1)
        raise UsageError(f"{flag_name(name)} {rest}") from None


def refuse_escapes(values: dict[str, Any]) -> None:
    """Text that has a real newline was written by someone who knows how to make one."""
    as_written = {
        "stop": "double the backslash",
        "score_choices": "double the backslash",
        "template": "put the text in a file, and give @file",
        "system": "put the text in a file, and give @file",
        "prompt": "put the text in a file, and give it with -i",
    }
    for name, remedy in as_written.items():
        escape = _ESCAPE if name in _SHORT_TEXTS else _ESCAPE_IN_PROSE
        given = values.get(name) or ()
        for text in [given] if isinstance(given, str) else given:
            if (found := escape.search(text)) and "\n" not in text:
                quoted = text.replace("'", "\\'") if len(text) <= 60 else f"...{found[0]}..."
                raise UsageError(
                    f"{flag_name(name)} holds {found[0]} as a backslash and a letter. For the "
                    f"character, write $'{quoted}' in the shell, or use double quotes in YAML. "
                    f"To keep it as written, {remedy}."
                )


def _text_or_file(name: str, text: str) -> str:
    """`@file` is that file's text, without the last newline that editors add."""
    if not text.startswith("@"):
        return text
    try:
        return Path(text[1:]).read_text(encoding="utf-8-sig").removesuffix("\n")
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {flag_name(name)} {text}: {brief(error)}") from None


def _fields_of(kind: Any, values: dict[str, Any]) -> dict[str, Any]:
    return {f.name: values[f.name] for f in dataclasses.fields(kind) if f.name in values}
