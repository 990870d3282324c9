"""Makes a row's prompt: from its own fields, or from the templates that flags give."""

import re
from typing import Any

from batchgen.formats.fields import missing, structured, typed
from batchgen.formats.readers.documents import FileRow
from batchgen.formats.readers.records import Row
from batchgen.job.near_misses import foreign_format
from batchgen.job.rows import Rows
from batchgen.job.template import Template, has_path, value_at
from batchgen.protocol.errors import RequestError, UsageError, shown
from batchgen.protocol.prompt import (
    PROMPT_FIELDS,
    SHAREGPT_FIELD,
    Chat,
    Prompt,
    checked_prompt,
    prompt_of,
)

_KINDS: dict[type, str] = {dict: "messages", int: "prompt_token_ids"}  # by a list's first item
_READY_PROMPTS = {("prompt", str), ("messages", list)}  # These need no conversion from text.
_PRINTED_CONVERSATION = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")


class PromptBuilder:
    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        self._template = Template(rows.template or "", "--template")
        self._messages = rows.messages_template()
        self._system = Template(rows.system or "", "--system")
        self.columns = self._template.columns | self._system.columns
        if self._messages:
            self.columns |= self._messages.columns

    def check_templates(self, row: dict[str, Any]) -> None:
        self._template.fill(row)
        self._system.fill(row)
        if self._messages:
            self._messages.fill(row)

    def from_fields(self, fields: dict[str, Any], given: dict[str, Any]) -> Prompt:
        """`given` are those of a line's `fields` that can hold a prompt."""
        if name := self._rows.turns_field:
            if name not in given:
                raise missing(f"{shown(name)} for --turns-field", fields)
            return _questions(name, given[name])
        if self._messages:
            return self._messages.fill(fields, has_images=bool(self._rows.image_field))
        if self._rows.template:
            text = self._template.fill(fields)
            if self._rows.has_fixed_template and type(fields) is not FileRow:
                self._rows.require_varied_prompts()
            elif not (text.cells or self._rows.image_field or getattr(fields, "image", None)):
                raise missing("column that --template names", fields)
            return prompt_of({"prompt": text})
        path = self._rows.prompt_field
        if len(given) == 1 and not path and type(fields) is dict:  # the usual line of JSON
            ((name, value),) = given.items()
            if (name, type(value)) in _READY_PROMPTS:
                return checked_prompt(name, value)
        if path and not given and has_path(fields, path):
            given = {path: value_at(fields, path, f"--prompt-field {path}")}
        if path or isinstance(fields, Row):
            given = {name: _read_conversation(name, value) for name, value in given.items()}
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
            raise missing(wanted, fields, "Choose the prompt's field with --prompt-field.")
        if self._rows.prompt_field and self._rows.prompt_field not in PROMPT_FIELDS[1:]:
            (value,) = given.values()
            first = value[0] if isinstance(value, list) and value else None
            return prompt_of({_KINDS.get(type(first), "prompt"): value})
        lists = (*PROMPT_FIELDS[1:], SHAREGPT_FIELD)
        given |= {name: structured(name, given[name]) for name in lists if name in given}
        return prompt_of(given | {"prompt_token_ids": typed(given.get("prompt_token_ids"))})

    def from_document(self, row: FileRow, given: dict[str, Any]) -> tuple[Prompt, list[Any]]:
        """With no flag, the prompt is a file's text, or its image alone."""
        rows = self._rows
        if row.error:
            raise row.error
        if set(rows.image_field) - {"image"}:
            raise UsageError("--image-field must be image, or be left out, if the input is files")
        if not row.image and rows.has_fixed_template:
            raise RequestError(f"{row['path']} is text, so --template needs {{text}}")
        if self._messages:
            images = [row.image] if row.image else []
            return self._messages.fill(row, has_images=bool(images)), images
        if rows.template or rows.prompt_field:
            prompt = self.from_fields(row, given)
        else:
            prompt = "" if row.image else prompt_of({"prompt": row["text"]})
        if not row.image:
            return prompt, []
        return Chat([{"role": "user", "content": prompt}]), [row.image]

    def system(self, fields: dict[str, Any]) -> str | None:
        """Returns a plain `str`: no part of a system message is read as control tokens."""
        return None if self._rows.system is None else str(self._system.fill(fields))


def _questions(name: str, cell: Any) -> Prompt:
    """A conversation with only the user's messages."""
    turns = structured(name, cell)
    if not (isinstance(turns, list) and all(isinstance(turn, str) for turn in turns)):
        raise RequestError(f"{name} must be a list of strings, not {shown(turns)}")
    if not (turns and all(turns)):
        raise RequestError(f"{name} is empty, or has an empty message", "empty_prompt")
    return checked_prompt("messages", [{"role": "user", "content": turn} for turn in turns])


def _read_conversation(name: str, cell: Any) -> Any:
    """A cell can hold a conversation as JSON. Python's printed form of one is not read."""
    if not (isinstance(cell, str) and _PRINTED_CONVERSATION.match(cell)):
        return cell
    try:
        return structured(name, cell)
    except RequestError as error:
        raise RequestError(
            f"{error}. If it is a conversation as pandas prints one, save it with json.dumps. "
            f"To send it as text, pass --template '{{{name}}}'.",
            error.code,
        ) from None
