"""Checks the two fields that ask for structured output, and converts both to a `Constraint`."""

import json
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from batchgen.protocol.errors import RequestError, brief, shown

FIELDS = ("response_format", "structured_outputs")
_NAMES = {
    "json": "JSON schema",
    "regex": "regex",
    "choice": "list of choices",
    "grammar": "grammar",
}
_LABELS = ("name", "description", "strict")  # Beside OpenAI's schema. Every schema is strict here.


class Constraint(NamedTuple):
    kind: Literal["json", "regex", "choice", "grammar"]
    text: str  # the regex or the grammar, or else JSON

    @property
    def name(self) -> str:
        return _NAMES[self.kind]


class StructuredOutputsParams(dict[str, Any]):
    """vLLM's way to write `structured_outputs`. Give it exactly one keyword."""

    def __init__(self, *, json_object: bool | None = None, **form: Any) -> None:
        if json_object and form.get("json") is None:
            form["json"] = {"type": "object"}
        super().__init__(checked_structured_outputs("StructuredOutputsParams", form))


def constraint_of(values: Mapping[str, Any]) -> Constraint | None:
    """`values` are a request's checked sampling fields."""
    if structured := values.get("structured_outputs"):
        ((kind, value),) = structured.items()
        return Constraint(kind, json.dumps(value) if kind == "choice" else value)
    form = values.get("response_format", {"type": "text"})
    if form["type"] == "json_schema":
        return Constraint("json", form["json_schema"]["schema"])
    return Constraint("json", '{"type": "object"}') if form["type"] == "json_object" else None


def checked_response_format(name: str, value: object) -> dict[str, Any]:
    form = _object(name, value)
    kind = form.get("type")
    if kind not in ("text", "json_object", "json_schema"):
        raise RequestError(
            f"response_format needs the type text, json_object or json_schema, not {shown(kind)}"
        )
    refuse_other_keys(name, form, "type", *(["json_schema"] if kind == "json_schema" else []))
    if kind != "json_schema":
        return form
    inner = _object("response_format's json_schema", form.get("json_schema"))
    refuse_other_keys("response_format's json_schema", inner, "schema", *_LABELS)
    schema = schema_text("response_format's json_schema.schema", inner.get("schema"))
    return {"type": kind, "json_schema": {"schema": schema}}


def checked_structured_outputs(name: str, value: object) -> dict[str, Any]:
    form = _object(name, value)
    refuse_other_keys(name, form, *_NAMES)
    if len(form) != 1:
        raise RequestError(
            "structured_outputs must have exactly one of json, regex, choice and grammar"
        )
    ((kind, content),) = form.items()
    if kind == "json":
        return {kind: schema_text("structured_outputs' json", content)}
    texts = content if kind == "choice" else [content]
    if not (isinstance(texts, list | tuple) and texts and all(isinstance(t, str) for t in texts)):
        wanted = "a list of strings" if kind == "choice" else "a string"
        raise RequestError(f"structured_outputs' {kind} must be {wanted}, not {shown(content)}")
    to_json(name, texts)
    return {kind: tuple(content) if kind == "choice" else content}


def schema_text(name: str, value: object) -> str:
    """Returns JSON text, which keeps the order of properties. The model writes them in order."""
    schema = from_json(name, value)
    if not isinstance(schema, Mapping):
        raise RequestError(f"{name} must be a JSON schema, not {shown(value)}")
    return to_json(name, schema)


def _object(name: str, value: object) -> dict[str, Any]:
    found = from_json(name, value)
    if not isinstance(found, Mapping):
        raise RequestError(f"{name} must be an object, not {shown(value)}")
    return {key: item for key, item in found.items() if item is not None}


def refuse_other_keys(name: str, form: dict[str, Any], *keys: str) -> None:
    if other := [key for key in form if key not in keys]:
        raise RequestError(f"{name} cannot have {shown(other[0])}", "unsupported")


def from_json(name: str, value: object) -> object:
    """Flags and table cells give a list or an object as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{name} is not JSON: {brief(error)}") from None


def to_json(name: str, value: object) -> str:
    """Refuses a value that JSON cannot hold, or that is not valid Unicode."""
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{name} is not JSON: {brief(error)}") from None
