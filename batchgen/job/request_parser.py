"""From a record to a request."""

import difflib
import functools
import json
import logging
from collections.abc import Collection
from typing import Any

from batchgen.data import constraints
from batchgen.data.errors import RequestError, shown
from batchgen.data.options import Options
from batchgen.data.prompt import PROMPT_FIELDS, Prompt, prompt_of
from batchgen.data.request import Request
from batchgen.data.sampling_params import FIELDS, OPTIONS_ONLY, checked_text
from batchgen.job.disk import scratch_table
from batchgen.job.fields import checked_id, refuse_struct_schema, sampling_params, structured, typed
from batchgen.job.openai import requests as openai_requests
from batchgen.job.readers.records import Record, Row
from batchgen.job.rows import Rows, column, missing

log = logging.getLogger("batchgen")

# Options that would change a result. Taking them for the user's data would ignore them silently.
_REFUSED = frozenset(
    """allowed_token_ids bad_words best_of do_sample early_stopping guided_choice guided_decoding
    guided_grammar guided_json guided_regex include_stop_str_in_output length_penalty
    logits_processors max_completion_tokens max_new_tokens min_new_tokens no_repeat_ngram_size
    num_beams num_return_sequences sampling_params skip_special_tokens stop_sequences tool_choice
    tools top_logprobs truncate_prompt_tokens typical_p use_beam_search add_generation_prompt
    add_special_tokens chat_template chat_template_kwargs continue_final_message echo""".split()  # noqa: SIM905
)
_TOP_LEVEL = _REFUSED.union(FIELDS).difference(OPTIONS_ONLY)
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
        self._template_columns: set[str] = set()
        self._endpoint: str | None = None  # the last line's, for a line too broken to show its own

    def __call__(self, record: Record) -> Request:
        position, found = self._position, dict[str, Any]()
        self._position += 1
        try:
            self._parse(record.read(), position, found)
        except RequestError as error:
            found["prompt"] = error.with_traceback(None)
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
        id_column, options_column = column(value, rows.id_field or "id"), column(value, "options")
        if not is_plain and ("options" in self._places or isinstance(value.get("options"), list)):
            options_column = None  # It holds the choices of a multiple-choice question.
        options = {k: v for k, v in value.items() if is_plain and k in _TOP_LEVEL}
        taken = {*prompt_columns.values(), id_column, options_column, *options}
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
        if nested and isinstance(value, Row) and nested is value[str(options_column)]:
            refuse_struct_schema(nested)
        found["params"] = sampling_params(options, nested or {})
        given = {name: value[key] for name, key in prompt_columns.items() if key}
        found["prompt"] = rows.dressed(self._prompt(value, given))

    def _parse_openai(self, line: dict[str, Any], found: dict[str, Any]) -> None:
        found["endpoint"] = openai_requests.endpoint_of(line)
        identity = checked_id(line["custom_id"])
        if identity is None:
            raise RequestError("custom_id is empty")
        found["id"] = identity
        found["metadata"] = _checked_data(
            {k: line[k] for k in line if k not in openai_requests.KEYS}
        )
        found |= openai_requests.parse(line)
        found["declined"] &= self._flagged  # Otherwise it changes nothing, and is not in the key.
        found["prompt"] = self._rows.dressed(found["prompt"])
        self._warn_of_model(line["body"].get("model"), found["params"].lora)

    def _prompt(self, fields: dict[str, Any], given: dict[str, Any]) -> Prompt:
        if self._rows.template:
            return prompt_of({"prompt": self._filled_template(fields)})
        if isinstance(fields, Row) and len(given) > 1:  # Each row fills one of these columns.
            given = {name: value for name, value in given.items() if value != ""} or {"prompt": ""}
        if all(value is None for value in given.values()):
            wanted = self._rows.prompt_field or "prompt, messages or prompt_token_ids"
            if given:
                raise RequestError(f"{next(iter(given))} is null", "empty_prompt")
            raise missing(wanted, fields, "Name the prompt's with --prompt-field.")
        if self._rows.prompt_field and self._rows.prompt_field not in PROMPT_FIELDS[1:]:
            (value,) = given.values()
            first = value[0] if isinstance(value, list) and value else None
            return prompt_of({_KINDS.get(type(first), "prompt"): value})
        messages, tokens = (structured(name, given.get(name)) for name in PROMPT_FIELDS[1:])
        return prompt_of(given | {"messages": messages, "prompt_token_ids": typed(tokens)})

    def _filled_template(self, fields: dict[str, Any]) -> str:
        """A name in braces is a column if this line or an earlier one has it."""
        values = {name: fields[key] for name in self._places if (key := column(fields, name))}
        self._template_columns |= values.keys()
        if not self._template_columns:
            raise missing("column that --template names", fields, "")
        for name in self._places:
            if name in self._template_columns and values.get(name) is None:
                raise missing(f"value for {{{name}}} in --template", fields, "")
            if name not in values and name.isidentifier():
                self._warn("template", f"{{{name}}} in --template names no column, so it is text.")
        return self._rows.fill(values)

    def _warn_of_data(self, data: dict[str, Any], is_plain: bool) -> None:
        for name in data if is_plain else ():
            if meant := _misspelt(name):
                self._warn(meant, f"The field {shown(name)} is kept as data. Did you mean {meant}?")

    def _warn_of_model(self, named: object, lora: str | None) -> None:
        if not (named and self._options) or named in (self._options.model, lora):
            return
        if isinstance(named, str) and named in self._options.lora:  # vLLM chooses one this way.
            self._warn("lora", f"A line's model is {shown(named)}, but body.lora chooses adapters.")
        else:
            self._warn("model", f"A line names the model {shown(named)}, but --model chooses it.")

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning("%s", message)


def _checked_data(data: dict[str, Any]) -> dict[str, Any]:
    if data:
        checked_text("the line's data", json.dumps(data, ensure_ascii=False))
    return data


@functools.lru_cache(maxsize=1024)
def _misspelt(name: str) -> str | None:
    close = difflib.get_close_matches(name.lower().replace("-", "_")[:40], FIELDS, 1, 0.85)
    return close[0] if close and len(name) > 3 else None
