"""Turns the values of flags into a job's objects. Also has the flags that no schema declares."""

import json
import os
import re
from pathlib import Path
from typing import Annotated, Any

from batchgen.cli.command import flag
from batchgen.cli.config import load_config
from batchgen.formats.readers.source import FORMATS, Input
from batchgen.formats.writers.formats import OUTPUT_FORMATS
from batchgen.job.convert import Url
from batchgen.job.rows import Rows
from batchgen.protocol import constraints
from batchgen.protocol.errors import UsageError, brief, shown
from batchgen.protocol.images import checked_hosts
from batchgen.protocol.options import UNNAMED, Options, as_flag_errors, flag_name
from batchgen.protocol.sampling_params import SamplingParams
from batchgen.protocol.schema import GENERAL, INPUT, OUTPUT, SCORING, fields_of

# A shell passes '\n' on as a backslash and a letter, which is seldom what was meant. In prose, only
# \n is suspect, and not where it begins one of LaTeX's commands.
_ESCAPE = re.compile(r"(?<!\\)\\[nrt]")
_ESCAPE_IN_PROSE = re.compile(
    r"\\n(?!(abla|atural|e|earrow|eg|eq|ew(command|line|page)|exists|geq|i|leq|mid|o(indent|number|t"
    r"|tin)|parallel|subseteq|u|warrow)(?![a-zA-Z]))"
)
_SWITCH_DEFAULTS = {"skip_special_tokens": True}  # All others are off.
_SHORT_TEXTS = ("stop", "score_choices")  # In these, a doubled backslash writes an escape as text.

Quiet = Annotated[bool, flag("Show only warnings and errors.", "--quiet", "-q", section=GENERAL)]
Verbose = Annotated[bool, flag("Also show engine details.", "--verbose", "-v", section=GENERAL)]
Config = Annotated[
    list[Path] | None,
    flag(
        "Read flags from a YAML file. The command line overrides it. Repeatable.",
        metavar="FILE",
        section=GENERAL,
        is_eager=True,
        callback=load_config,
    ),
]
OutputFile = Annotated[
    Path | None,
    flag(
        "The results file. Default: stdout.", "--output-file", "-o", metavar="FILE", section=OUTPUT
    ),
]
OutputFormat = Annotated[
    str | None,
    flag(
        f"{', '.join(OUTPUT_FORMATS)}. Default: by extension, where .gz and .zst compress.",
        metavar="NAME",
        section=OUTPUT,
    ),
]
Flat = Annotated[
    bool,
    flag(
        "Write a row for each output: the input's columns, then response, finish_reason and error."
        " Parquet and CSV are always flat.",
        "--flat",
        section=OUTPUT,
    ),
]
OutputField = Annotated[
    str | None,
    flag("The name of the response column. Implies --flat.", metavar="NAME", section=OUTPUT),
]
ExpandJson = Annotated[
    bool,
    flag(
        "Add a typed column for each property of --json-schema. Implies --flat.",
        "--expand-json",
        section=OUTPUT,
    ),
]


def input_from(
    input_file: Annotated[
        list[str] | None,
        flag(
            "The requests: a file, folder, glob or URL. Repeatable. Default: stdin.",
            "--input-file",
            "-i",
            metavar="PATH",
            section=INPUT,
        ),
    ] = None,
    input_format: Annotated[
        str | None,
        flag(
            f"{', '.join(FORMATS)}. Default: by extension, or jsonl.", metavar="NAME", section=INPUT
        ),
    ] = None,
    encoding: Annotated[
        str | None,
        flag(
            "The input's encoding, such as cp1251. Default: UTF-8.", metavar="NAME", section=INPUT
        ),
    ] = None,
    limit: Annotated[
        int | None, flag("Run only the first N requests.", min=0, section=INPUT)
    ] = None,
    allowed_local_media_path: Annotated[
        str | None,
        flag("A folder that images may lie in, beside the input's.", metavar="DIR", section=INPUT),
    ] = None,
    allowed_media_domains: Annotated[
        list[str] | None,
        flag(
            "Fetch images only from this host, even if it is private. Repeatable. Default: from "
            "any public address.",
            metavar="HOST",
            section=INPUT,
        ),
    ] = None,
    **values: Any,
) -> Input:
    return Input(
        prompts=tuple(values.get("prompt") or ()),
        files=tuple(map(str, input_file or ())),
        format=input_format,
        limit=limit,
        encoding=encoding,
        allowed_folder=allowed_local_media_path and os.path.expanduser(allowed_local_media_path),
        allowed_hosts=checked_hosts(allowed_media_domains or ()),
    )


def rows_from(**values: Any) -> Rows:
    return Rows(**_given(Rows, values))


def options_from(**values: Any) -> Options:
    given = _given(Options, values)
    given["lora"] = _adapters(given.get("lora", []))
    for name in given.keys() & {"chat_template_kwargs", "mm_processor_kwargs"}:
        try:
            given[name] = json.loads(given[name])
        except ValueError as error:
            raise UsageError(f"{flag_name(name)} is not JSON: {error}") from None
    return Options(**given)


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


def path_from(value: Path | str | None) -> Path | None:
    """The path of a file to write, or None for stdout."""
    if value is None or str(value) == "-":
        return None
    if re.match(r"[a-z][a-z0-9]+:/", str(value)) and not os.path.isdir(Path(value).parts[0]):
        raise UsageError(
            "a job writes to a local file, not to a URL: upload it with status --export"
        )
    return Path(value)


def target_from(value: str | None) -> Path | Url | None:
    """Like `path_from`, for a command that can also write to a URL."""
    if not (value and re.match(r"[\w+.:-]+://", value)):
        return path_from(value)
    if value.startswith(("file://", "local://")):
        return Path(value.partition("://")[2])
    if value.lower().startswith(("http://", "https://")):
        raise UsageError("a web address cannot be written: give a store's URL, such as s3://...")
    return Url(value)


def sampling_from(
    json_schema: Annotated[
        str | None,
        flag(
            "A JSON schema that every output must match. @FILE reads it from a file.",
            metavar="JSON",
            section=SCORING,
        ),
    ] = None,
    **values: Any,
) -> SamplingParams:
    given = _given(SamplingParams, values)
    # A switch at its default is unset, so that it stays out of the job's stored settings.
    given = {k: v for k, v in given.items() if v is not _SWITCH_DEFAULTS.get(k, False)}
    for name in given.keys() & _SHORT_TEXTS:
        given[name] = [re.sub(r"\\(\\[nrt])", r"\1", text) for text in given[name]]

    formats = [flag_name(name) for name in constraints.FIELDS if name in given]
    if json_schema is not None:
        formats.append("--json-schema")
        text = _text_or_file("json_schema", json_schema)
        with as_flag_errors():
            given["structured_outputs"] = {"json": constraints.schema_text("json_schema", text)}
    if len(formats) > 1:
        raise UsageError(f"give only one of {' and '.join(formats)}")

    choices = given.get("score_choices", ())
    if choices and formats:
        raise UsageError(f"--choice generates nothing, so it cannot follow {formats[0]}")
    if len(choices) == 1:
        raise UsageError(
            f"there is one --choice, {shown(choices[0])}, whose probability would always be 1: "
            "repeat the flag for each label"
        )
    if given.get("max_tokens") == 0 and "prompt_logprobs" not in given and not choices:
        raise UsageError("--max-tokens must be at least 1, unless --prompt-logprobs is given")
    with as_flag_errors():
        return SamplingParams(**given)


def refuse_escapes(values: dict[str, Any]) -> None:
    """Refuses a backslash escape that the shell left as text, unless there is a real newline."""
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


def _given(schema: type, values: dict[str, Any]) -> dict[str, Any]:
    """The values of the flags that `schema` declares and that are set."""
    given = {}
    for name, field in fields_of(schema).items():
        if field.flag and values.get(name) not in (None, (), []):
            value = values[name]
            given[name] = _text_or_file(name, value) if field.flag.reads_file else value
    return given
