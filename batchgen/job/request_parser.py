"""From a record to a request."""

import dataclasses
import json
import logging
from collections.abc import Collection
from typing import Any

from batchgen.data import constraints
from batchgen.data.chat_options import CHAT_OPTIONS
from batchgen.data.errors import RequestError, shown
from batchgen.data.options import Options
from batchgen.data.prompt import PROMPT_FIELDS, SHAREGPT_FIELD, Prompt, prompt_of
from batchgen.data.request import Request
from batchgen.data.sampling_params import FIELDS, OPTIONS_ONLY, checked_text
from batchgen.job.disk import scratch_table
from batchgen.job.fields import (
    chat_options,
    checked_id,
    column,
    folded,
    missing,
    refuse_struct_schema,
    sampling_params,
    structured,
    typed,
)
from batchgen.job.near_misses import advice_on, foreign_format
from batchgen.job.openai import requests as openai_requests
from batchgen.job.readers.records import Record, Row
from batchgen.job.rows import Rows
from batchgen.job.template import Template

log = logging.getLogger("batchgen")

# Other engines' options. Taking them for the user's data would ignore them silently.
_REFUSED = frozenset(
    """bad_words best_of do_sample early_stopping guided_choice guided_decoding
    guided_grammar guided_json guided_regex length_penalty
    logits_processors max_completion_tokens max_new_tokens min_new_tokens no_repeat_ngram_size
    num_beams num_return_sequences sampling_params stop_sequences top_logprobs echo
    truncate_prompt_tokens typical_p use_beam_search add_special_tokens chat_template""".split()  # noqa: SIM905
)
# At the top level of a line, these names are the user's own columns.
_OPTIONS_ONLY = (*OPTIONS_ONLY, "parallel_tool_calls", "reasoning_effort")
_TOP_LEVEL = _REFUSED.union(FIELDS, CHAT_OPTIONS).difference(_OPTIONS_ONLY)
_KINDS: dict[type, str] = {dict: "messages", int: "prompt_token_ids"}  # by a list's first item


class RequestParser:
    """Parses one pass over a file, in order: ids and warnings depend on the earlier records."""

    def __init__(
        self, rows: Rows, options: Options | None = None, flagged: Collection[str] = ()
    ) -> None:
        """`flagged` are the sampling fields that flags have set."""
        self._flagged = set(flagged)
        if self._flagged & set(constraints.FIELDS):
            self._flagged |= set(constraints.FIELDS)
        self._rows, self._places, self._options = rows, rows.places, options
        self._position = 0
        self._ids = scratch_table("ids (id TEXT PRIMARY KEY, count INTEGER)")
        self._warned: set[str] = set()
        self._has_tools_column = False
        self._template = Template(rows.template or "", self._warn)
        self._endpoint: str | None = None  # the last line's, for a line too broken to show its own

    def __call__(self, record: Record) -> Request:
        position, found = self._position, dict[str, Any]()
        self._position += 1
        try:
            self._parse(record.read(), position, found)
        except RequestError as error:
            found["prompt"] = error.detached()
        if "endpoint" not in found:  # It is too broken to say, so go by its text or its neighbours.
            found["endpoint"] = (
                openai_requests.CHAT if '"custom_id"' in record.start else self._endpoint
            )
        self._endpoint = found["endpoint"]
        if "id" in found:
            found["occurrence"] = self._count(found["id"])
        else:  # A stand-in, which must not disturb a line that really has this id.
            found["id"] = f"line-{record.line}" if found["endpoint"] else position
        return Request(**found, line=record.line, size=record.size, file=record.file)

    def _count(self, identity: str | int) -> int:
        """How often this id has come before."""
        name = (str(identity),)
        earlier = self._ids.execute("SELECT count FROM ids WHERE id = ?", name).fetchone()
        occurrence: int = earlier[0] if earlier else 0
        self._ids.execute("REPLACE INTO ids VALUES (?, ?)", (*name, occurrence + 1))
        if occurrence:
            self._warn("id", f"The id {shown(identity)} is repeated. Each such request runs.")
        return occurrence

    def _parse(self, value: Any, position: int, found: dict[str, Any]) -> None:
        """Fill `found` with a request's fields as they are read, so that a failure keeps them."""
        rows = self._rows
        if isinstance(value, str):
            value = {rows.prompt_field or "prompt": value}
        if not isinstance(value, dict):
            raise RequestError(f"a line must be a JSON object or string, not {shown(value)}")
        is_plain = not (isinstance(value, Row) or rows.prompt_field or rows.template)
        if is_plain and "custom_id" in value and ("body" in value or value.get("method") == "POST"):
            self._parse_openai(value, found)
            return

        found["endpoint"] = None
        if rows.template:
            prompt_columns: dict[str, str | None] = {}
        elif rows.prompt_field:
            prompt_columns = {rows.prompt_field: column(value, rows.prompt_field)}
        else:
            prompt_columns = {name: column(value, name) for name in PROMPT_FIELDS}
            if all(value[key] in (None, "") for key in prompt_columns.values() if key):
                prompt_columns |= _sharegpt_column(value)
        id_column, options_column = column(value, rows.id_field or "id"), column(value, "options")
        if not is_plain and ("options" in self._places or isinstance(value.get("options"), list)):
            options_column = None  # It holds the choices of a multiple-choice question.
        options = {k: v for k, v in value.items() if is_plain and k in _TOP_LEVEL}
        tools_column = column(value, rows.tools_field) if rows.tools_field else None
        taken = {*prompt_columns.values(), id_column, options_column, tools_column, *options}
        data = {name: item for name, item in value.items() if name not in taken}

        try:
            identity = checked_id(value[id_column] if id_column else None)
            if rows.id_field and identity is None:
                raise missing(f"{shown(rows.id_field)} for --id-field", value, "")
            found["id"] = position if identity is None else identity
        finally:
            found["metadata"] = _checked_data(data)
        self._warn_of_data(data, is_plain)

        nested = structured("options", value[options_column]) if options_column else None
        if not isinstance(nested, dict | None):
            raise RequestError(f"options must be an object, not {shown(nested)}")
        if nested:
            refuse_struct_schema(nested)
        found["params"] = sampling_params(options, nested or {})
        given = {name: value[key] for name, key in prompt_columns.items() if key}
        if rows.tools_field:
            self._has_tools_column |= bool(tools_column)
            if not self._has_tools_column:  # Later lines may do without, as they may with null.
                raise missing(f"{shown(rows.tools_field)} for --tools-field", value, "")
            options |= {"tools": value[tools_column]} if tools_column else {}
        own = chat_options(options, nested or {})
        found["prompt"] = rows.dressed(self._prompt(value, given), own)

    def _parse_openai(self, line: dict[str, Any], found: dict[str, Any]) -> None:
        found["endpoint"] = openai_requests.endpoint_of(line)
        identity = checked_id(line["custom_id"])
        if identity is None:
            raise RequestError("custom_id is empty")
        found["id"] = identity
        found["metadata"] = _checked_data(
            {k: line[k] for k in line if k not in openai_requests.KEYS}
        )
        fields, own = openai_requests.parse(line)
        found |= fields
        found["declined"] &= self._flagged  # Otherwise it changes nothing, and is not in the key.
        if "n" in found["declined"]:
            self._warn("n", f"--n does not apply to {found['endpoint']}, which has one output.")
        found["prompt"] = self._rows.dressed(found["prompt"], own)
        self._choose_model(line["body"].get("model"), found)

    def _prompt(self, fields: dict[str, Any], given: dict[str, Any]) -> Prompt:
        if self._rows.template:
            return prompt_of({"prompt": self._template.fill(fields)})
        if isinstance(fields, Row) and len(given) > 1:  # Each row fills one of these columns.
            given = {name: value for name, value in given.items() if value != ""} or {"prompt": ""}
        if all(value is None for value in given.values()):
            wanted = self._rows.prompt_field or "prompt, messages or prompt_token_ids"
            if given:
                raise RequestError(f"{next(iter(given))} is null", "empty_prompt")
            if provider := foreign_format(fields):
                raise RequestError(
                    f"the line is in the format of {provider}, and batchgen reads only OpenAI's "
                    "Batch format and its own: convert the file",
                    "unsupported",
                )
            raise missing(wanted, fields, "Name the prompt's with --prompt-field.")
        if self._rows.prompt_field and self._rows.prompt_field not in PROMPT_FIELDS[1:]:
            (value,) = given.values()
            first = value[0] if isinstance(value, list) and value else None
            return prompt_of({_KINDS.get(type(first), "prompt"): value})
        lists = (*PROMPT_FIELDS[1:], SHAREGPT_FIELD)
        given |= {name: structured(name, given[name]) for name in lists if name in given}
        return prompt_of(given | {"prompt_token_ids": typed(given.get("prompt_token_ids"))})

    def _warn_of_data(self, data: dict[str, Any], is_plain: bool) -> None:
        for name, value in data.items():
            advice = advice_on(name, is_plain)
            if advice and value not in (None, "", []) and name not in self._places:
                self._warn(
                    f"field {folded(name)}", f"The field {shown(name)} is kept as data. {advice}"
                )

    def _choose_model(self, named: object, found: dict[str, Any]) -> None:
        """As in vLLM, a body's `model` may be an adapter's name."""
        params = found["params"]
        if not (named and self._options) or named == params.lora:
            return
        is_adapter = isinstance(named, str) and named in self._options.lora
        if is_adapter and params.lora is None:
            found["params"] = dataclasses.replace(params, lora=str(named))
            found["repeated"] = found["repeated"] | {"model": named}
        elif is_adapter:
            self._warn("lora", f"A line's model is {shown(named)}, but its lora chooses another.")
        elif named != self._options.model:
            self._warn("model", f"A line names the model {shown(named)}, but --model chooses it.")

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning("%s", message)


def _checked_data(data: dict[str, Any]) -> dict[str, Any]:
    if data:
        checked_text("the line's data", json.dumps(data, ensure_ascii=False))
    return data


def _sharegpt_column(fields: dict[str, Any]) -> dict[str, str | None]:
    key = column(fields, SHAREGPT_FIELD)
    return {SHAREGPT_FIELD: key} if key else {}
