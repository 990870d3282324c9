"""Read JSON Lines. A line that cannot be read becomes an error, and the rest go on."""

import codecs
import contextlib
import io
import json
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from batchgen.errors import BatchgenError, RequestError, brief

_DEEPEST = 100
_OTHER_FORMATS = (".csv", ".tsv", ".parquet", ".gz", ".xlsx", ".zip")
_ENCODINGS = {  # UTF-32's mark begins with UTF-16's, so it comes first.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# No valid text decodes to a lone surrogate, so one marks the place and spoils only its line.
_UNDECODABLE = "\udcff"
codecs.register_error("batchgen.mark", lambda error: (_UNDECODABLE, error.end))


class Record(NamedTuple):
    line: int | None
    value: Any  # a `RequestError` if the line is not JSON


class Input(NamedTuple):
    records: Iterator[Record]
    total: int | None  # None for a pipe


@contextlib.contextmanager
def open_input(path: Path | None) -> Iterator[Input]:
    """`None` is stdin."""
    if path and path.suffix.lower() in _OTHER_FORMATS:
        raise BatchgenError(f"cannot read {path}: only JSON Lines is supported, not {path.suffix}")
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(open(path or sys.stdin.fileno(), "rb", closefd=bool(path)))
            start = file.peek(4)
        except OSError as error:
            raise BatchgenError(f"cannot read {path or 'stdin'}: {error.strerror}") from None
        encoding = next((e for mark, e in _ENCODINGS.items() if start.startswith(mark)), "utf-8")
        text = io.TextIOWrapper(file, encoding, errors="batchgen.mark")
        count = None
        if text.seekable():
            beginning = text.tell()
            count = sum(1 for _ in _lines(text))
            text.seek(beginning)
        yield Input((Record(number, _parsed(line)) for number, line in _lines(text)), count)


def _lines(text: io.TextIOWrapper) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(text, 1):
        if content := line.removeprefix("\ufeff").rstrip():  # Joined files have marks inside.
            yield number, content


def _parsed(line: str) -> Any:
    if _UNDECODABLE in line:
        column = line.index(_UNDECODABLE) + 1
        return RequestError(f"not valid UTF-8 at column {column}", "invalid_encoding")
    if "\0" in line:
        hint = "save the file as UTF-8, or as UTF-16 with a byte order mark"
        return RequestError(f"the line holds zero bytes: {hint}", "invalid_encoding")
    try:
        value = json.loads(line, parse_float=_finite, parse_constant=_finite)
        if line.count("[") + line.count("{") > _DEEPEST and _is_too_deep(value):
            raise RecursionError
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        return RequestError(f"not JSON: {cause}. Each line must be one request.", "invalid_json")
    except RecursionError:
        return RequestError(f"the JSON is nested over {_DEEPEST} levels deep", "invalid_json")
    except ValueError as error:
        return RequestError(f"not usable JSON: {brief(error)}", "invalid_json")
    return value


def _finite(text: str) -> float | None:
    """NaN is how Python programs write a missing value. Results are strict JSON, so it is null."""
    number = float(text)
    if math.isinf(number):
        raise ValueError(f"the number {text[:40]} is out of range")
    return None if math.isnan(number) else number


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(_DEEPEST):
        children = (
            x.values() if isinstance(x, dict) else x for x in level if isinstance(x, list | dict)
        )
        level = [child for group in children for child in group if isinstance(child, list | dict)]
    return bool(level)
