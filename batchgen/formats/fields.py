"""Lenient readings of a line's fields, for what tables and hand-written files do to types."""

import contextlib
import functools
import json
import re
import typing
from collections.abc import Mapping
from typing import Any

from batchgen.formats.readers.arrow import with_base64
from batchgen.formats.readers.jsons import parse_json
from batchgen.formats.readers.records import Row, Struct
from batchgen.protocol import constraints
from batchgen.protocol.errors import RequestError, shown
from batchgen.protocol.prompt import CHAT_OPTIONS, checked_chat_options
from batchgen.protocol.sampling_params import FIELDS, NO_PARAMS, SamplingParams, checked_text

# A leading zero or a comma could mean more than one thing, so neither is read as a number.
_NUMBER = re.compile(r"[-+]?((0|[1-9][0-9]{0,30})(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,3})?")
_TRUTHS = {"true": True, "false": False}
_to_json = json.JSONEncoder(ensure_ascii=False).encode


def _holds_text(kind: Any) -> bool:
    return kind is str or any(map(_holds_text, typing.get_args(kind)))


# In these fields, "7" is text and not a number.
_TEXT_FIELDS = {name for name, field in FIELDS.items() if _holds_text(field.type)}


@functools.lru_cache(maxsize=2**16)
def folded(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def column(fields: Mapping[str, Any], name: str) -> str | None:
    """The key under which `fields` has the column `name`."""
    if name in fields:
        return name
    if not isinstance(fields, Row):
        return None
    wanted = folded(name)
    return next((key for key in fields if folded(key) == wanted), None)


def missing(wanted: str, fields: Mapping[str, Any], remedy: str = "") -> RequestError:
    found = ", ".join(map(shown, list(fields)[:20])) or "none"
    return RequestError(
        f"the line has no {wanted}. It has these fields: {found}. {remedy}".rstrip()
    )


def typed(value: Any) -> Any:
    """Converts numbers and Booleans that were written as strings. An empty string is unset."""
    if isinstance(value, list):
        return [typed(item) for item in value] if str in map(type, value) else value
    if isinstance(value, dict):
        return {key: typed(item) for key, item in value.items()}
    if not isinstance(value, str):
        return value
    text = value.strip()
    if _NUMBER.fullmatch(text):
        with contextlib.suppress(ValueError):
            return int(text)
        return float(text)
    return _TRUTHS.get(text.lower(), value) if text else None


def structured(name: str, value: Any) -> Any:
    """A list or an object, which a table's cell can hold only as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value) if value.strip() else None
    except RequestError as error:
        raise RequestError(f"{name} is {error}") from None


def sampling_params(*groups: Mapping[str, Any]) -> SamplingParams:
    """Merges the groups' sampling fields. Chat options are skipped, and other keys refused."""
    values: dict[str, Any] = {}
    for name, raw in (pair for group in groups for pair in group.items()):
        if name in CHAT_OPTIONS:
            continue
        value = raw if name in _TEXT_FIELDS else typed(raw)
        if value is None or (value == "" and name in ("lora", *constraints.FIELDS)):
            continue
        if name not in FIELDS:
            raise RequestError(f"the option {shown(name)} is not supported", "unsupported")
        if name == "logit_bias" and isinstance(value, dict):  # Parquet gives each row every key.
            value = {token: bias for token, bias in value.items() if bias is not None}
        if values.setdefault(name, value) != value:
            raise RequestError(f"{name} has one value in the line and another in its options")
    return SamplingParams(**values) if values else NO_PARAMS


def chat_options(*groups: Mapping[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in (pair for group in groups for pair in checked_chat_options(group).items()):
        if values.setdefault(name, value) != value:
            raise RequestError(f"{name} has one value in the line and another in its options")
    return values


def refuse_struct_schema(options: Mapping[str, Any]) -> None:
    """Parquet gives a struct every key that any row has, as null. That would change a schema."""
    for path in (("structured_outputs", "json"), ("response_format", "json_schema", "schema")):
        value: Any = options
        for key in path:
            value = value.get(key) if isinstance(value, Mapping) else None
        if isinstance(value, Struct):
            raise RequestError(f"in a table, {'.'.join(path)} must be JSON text, not a struct")


def checked_id(value: object) -> str | int | None:
    value = with_base64(value) if isinstance(value, bytes) else value
    if isinstance(value, str):
        return checked_text("id", value) or None
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    if value is not None and type(value) is not int:
        raise RequestError(f"id must be a string or an integer, not {shown(value)}")
    return value


def checked_data(data: dict[str, Any]) -> dict[str, Any]:
    """A line's own data, as its result can repeat it."""
    if not data:
        return data
    try:
        text = _to_json(data)
    except TypeError:  # Parquet columns can hold bytes.
        data = with_base64(data)
        text = _to_json(data)
    checked_text("the line's data", text)
    return data
