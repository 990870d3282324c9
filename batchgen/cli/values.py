"""From a command's parameters to what a job takes. Each function picks out its own part."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from batchgen.data import constraints
from batchgen.data.errors import RequestError, UsageError, brief, shown
from batchgen.data.options import UNNAMED, Options, flag_name
from batchgen.data.sampling_params import SamplingParams
from batchgen.job.rows import Rows
from batchgen.job.source import Input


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
    template = values["template"] and _text_or_file("template", values["template"])
    return Rows(**_fields_of(Rows, values | {"template": template}))


def input_from(values: dict[str, Any]) -> Input:
    return Input(
        prompts=tuple(values.get("prompt") or ()),
        file=path_from(values["input_file"]),
        format=values["input_format"],
        limit=values["limit"],
    )


def path_from(value: Path | str | None) -> Path | None:
    """`-` is stdin or stdout."""
    return None if value is None or str(value) == "-" else Path(value)


def sampling_from(values: dict[str, Any]) -> SamplingParams:
    # --seed is the run's, and --lora loads adapters. Neither is a line's field of that name.
    chosen = _fields_of(SamplingParams, values) | {"seed": None, "lora": None}
    forms = {name: values.get(name) for name in (*constraints.FIELDS, "json_schema")}
    forms = {name: _text_or_file(name, text) for name, text in forms.items() if text is not None}
    if len(forms) > 1:
        raise UsageError(f"give only one of {' and '.join(map(flag_name, forms))}")
    schema = forms.get("json_schema")
    chosen |= forms if schema is None else {"structured_outputs": {"json": schema}}
    if chosen.get("max_tokens") == 0 and chosen.get("prompt_logprobs") is None:
        raise UsageError("--max-tokens must be at least 1, unless --prompt-logprobs is given")
    try:  # A switch that is off, or a repeatable flag that is not given, is unset.
        return SamplingParams(
            **{k: v for k, v in chosen.items() if v is not False and v not in ((), [])}
        )
    except RequestError as error:
        name, rest = str(error).replace("structured_outputs' json", "json_schema").split(" ", 1)
        raise UsageError(f"{flag_name(name)} {rest}") from None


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
