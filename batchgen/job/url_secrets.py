"""Hides the secrets of images' URLs in the columns and settings that a job's files repeat."""

import contextlib
import hashlib
import json
import re
from typing import Any

from batchgen.job.messages import parsed_messages
from batchgen.job.rows import Rows
from batchgen.protocol.conversation import IMAGE_PARTS
from batchgen.protocol.images import HIDDEN, is_web_url, without_secrets

_MAY_HOLD_URLS = re.compile(r"^\w*string|image|url|json")  # by the name of an Arrow type


def hide_in_columns(columns: dict[str, Any], rows: Rows) -> dict[str, Any]:
    return {name: _hidden_cell(name, cell, rows) for name, cell in columns.items()}


def hide_in_batch(batch: Any, rows: Rows) -> Any:
    import pyarrow

    for number, field in enumerate(batch.schema):
        is_prompt = rows.is_prompt(field.name) and _MAY_HOLD_URLS.search(str(field.type))
        if is_prompt or rows.is_image(field.name):
            with contextlib.suppress(UnicodeError):  # Rows that are not UTF-8 fail on their own.
                cells = batch.column(number).to_pylist()
                hidden = [_hidden_cell(field.name, cell, rows) for cell in cells]
                if hidden != cells:
                    batch = batch.set_column(number, field, pyarrow.array(hidden, field.type))
    return batch


def hide_in_messages(text: str) -> str:
    """`--messages`, or only its digest if it has a secret. A resumed job can compare either."""
    messages = parsed_messages(text)
    if _hidden(messages, is_image=False) == messages:
        return text
    return f"sha256:{hashlib.sha256(text.encode()).hexdigest()}"


def _hidden_cell(name: str, cell: Any, rows: Rows) -> Any:
    if rows.is_image(name):
        return _hidden(cell, is_image=True)
    return _hidden(cell, is_image=False) if rows.is_prompt(name) or name == "body" else cell


def _hidden(value: Any, is_image: bool) -> Any:
    if isinstance(value, list):
        return [_hidden(item, is_image) for item in value]
    if isinstance(value, dict):
        is_image |= value.get("type") in IMAGE_PARTS
        return {
            key: _hidden(item, is_image or (key == "images" and "role" in value))
            for key, item in value.items()
        }
    if not isinstance(value, str):
        return value
    if is_image and is_web_url(value):
        public = without_secrets(value)
        return value if public.lower() == value.strip().lower() else public + HIDDEN
    if value.startswith(("[", "{")) and "http" in value:  # A table's cell may hold JSON.
        with contextlib.suppress(ValueError, RecursionError):
            parsed = json.loads(value)
            if (hidden := _hidden(parsed, is_image)) != parsed:
                return json.dumps(hidden, ensure_ascii=False)
    return value
