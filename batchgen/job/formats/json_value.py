"""Parse one JSON value, with errors that say where it is wrong."""

import json
import math
from typing import Any

from batchgen.data.errors import RequestError, brief
from batchgen.job.formats.record import DEEPEST
from batchgen.job.formats.text import decoded


def parse_json(text: str, line: int | None = None) -> Any:
    """Strict JSON, except that NaN, as Python programs write a missing value, is null."""
    decoded(text)
    try:
        value = json.loads(text, parse_float=finite, parse_constant=finite)
        if text.count("[") + text.count("{") > DEEPEST and _is_too_deep(value):
            raise RecursionError
    except json.JSONDecodeError as error:
        place = f"line {line + error.lineno - 1}, " if line and error.lineno > 1 else ""
        cause = f"{error.msg.removesuffix(' at')} at {place}column {error.colno}"
        near = text[max(0, error.pos - 12) : error.pos + 12]
        raise RequestError(f"not JSON: {cause}, near {near!r}", "invalid_json") from None
    except RecursionError:
        raise RequestError(
            f"the JSON is nested over {DEEPEST} levels deep", "invalid_json"
        ) from None
    except ValueError as error:
        raise RequestError(f"not usable JSON: {brief(error)}", "invalid_json") from None
    return value


def finite(number: str | float) -> float | None:
    value = float(number)
    if math.isinf(value):
        raise RequestError(f"the number {str(number)[:40]} is out of range")
    return None if math.isnan(value) else value


def _is_too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, list | dict) else []
    for _ in range(DEEPEST):
        groups = (x.values() if isinstance(x, dict) else x for x in level)
        level = [child for group in groups for child in group if isinstance(child, list | dict)]
    return bool(level)
