"""JSON Lines, a JSON array, or pretty-printed objects one after another.

A broken line of JSON Lines fails alone. In the other two layouts nothing marks where a broken
value ends, so the file is refused.
"""

import functools
import itertools
import json
import math
import re
import sys
from collections.abc import Iterator
from typing import Any

from batchgen.formats.readers.records import (
    ENCODING_REMEDY,
    MAX_RECORD_SIZE,
    TOO_LARGE,
    Record,
    UnreadableFile,
    decoded,
    lines,
)
from batchgen.protocol.errors import RequestError, brief

MAX_DEPTH = 100  # levels of nesting

_TOO_DEEP = f"the JSON is nested over {MAX_DEPTH} levels deep"
_READ_SIZE = 2**16  # characters of an array that are read at a time
_SEPARATORS = re.compile(r"[\s,\ufeff]*")


def finite(number: str | float) -> float | None:
    """NaN becomes null, since Python programs write it for a missing value."""
    value = float(number)
    if math.isinf(value):
        raise RequestError(f"the number {str(number)[:40]} is out of range")
    return None if math.isnan(value) else value


_DECODER = json.JSONDecoder(parse_float=finite, parse_constant=finite)
_SYNTAX_CHECKER = json.JSONDecoder(parse_int=str)  # It accepts numbers of any size.


def parse_json(text: str, is_limited: bool = True) -> Any:
    decoded(text)
    try:
        value = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        cause = _syntax_error(error, f" at column {error.colno},")
        raise RequestError(f"not JSON: {cause}", "invalid_json") from None
    except RecursionError:
        raise RequestError(_TOO_DEEP, "invalid_json") from None
    except ValueError as error:
        raise RequestError(f"not usable JSON: {brief(error)}", "invalid_json") from None
    if is_limited and text.count("[") + text.count("{") > MAX_DEPTH and _is_too_deep(value):
        raise RequestError(_TOO_DEEP, "invalid_json")
    return value


def _syntax_error(error: json.JSONDecodeError, place: str = "") -> str:
    near = error.doc[max(0, error.pos - 12) : error.pos + 12]
    if "\0" in near:
        return f"it holds zero bytes: {ENCODING_REMEDY}"
    return f"{error.msg.removesuffix(' at')}{place} near {near!r}"


def _is_too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, list | dict) else []
    for _ in range(MAX_DEPTH):
        groups = (x.values() if isinstance(x, dict) else x for x in level)
        level = [child for group in groups for child in group if isinstance(child, list | dict)]
    return bool(level)


def json_records(source: Iterator[str], is_limited: bool = True) -> Iterator[Record]:
    """The first two lines decide the layout. batchgen's own outputs are read without limits."""
    seen: list[str] = []

    def next_filled() -> str:
        for piece in source:
            seen.append(piece)
            if piece.strip():
                return piece
        return ""

    first = next_filled()
    opening = first.lstrip()[:1]
    is_array = is_pretty = False
    if opening == "[":  # A whole list with more lines after it is one line of JSON Lines.
        is_array = not (first.endswith("\n") and _is_json(first) and next_filled())
    elif opening == "{" and first.endswith("\n") and not _is_json(first):
        second = next_filled()
        is_pretty = (first.strip() == "{" or second[:1].isspace()) and not _is_json(second)

    whole = itertools.chain(seen, source)
    max_size = MAX_RECORD_SIZE if is_limited else sys.maxsize
    if is_array or is_pretty:
        for line, value in _values(whole, is_array, max_size):
            read = functools.partial(parse_json, value, is_limited)
            yield Record(line, read, len(value), value[:200])
        return
    for line, text in lines(whole, max_size):
        if text is None:
            yield Record.too_large(line)
        elif text := text.removeprefix("\ufeff").rstrip():  # Joined files have a BOM each.
            read = functools.partial(_parse_line, text, is_limited)
            yield Record(line, read, len(text), text[:200])


def _is_json(text: str) -> bool:
    try:
        _SYNTAX_CHECKER.decode(text)
    except (ValueError, RecursionError):
        return False
    return True


def _parse_line(text: str, is_limited: bool) -> Any:
    if text.lstrip()[:1] == '"' and (text[0] != '"' or text[-1] == ","):  # not a whole prompt
        message = "a piece of a JSON value that spans lines, in a file with a request on each line"
        raise RequestError(message, "invalid_json")
    return parse_json(text.removesuffix(","), is_limited)


def _values(source: Iterator[str], is_array: bool, max_size: int) -> Iterator[tuple[int, str]]:
    """The line and text of each value. One that is not yet whole is retried with twice the text."""
    text, at, line = "", 0, 1
    is_open = False  # whether the array's `[` has come, and its `]` has not
    while True:
        start = _SEPARATORS.match(text, at).end()  # type: ignore[union-attr]
        line += text.count("\n", at, start)
        if start == len(text):
            text, at = _read(source, _READ_SIZE), 0
            if not text:
                break
        elif is_array and text[start] == ("]" if is_open else "["):
            is_open = not is_open
            at = start + 1
        else:
            try:
                _, at = _SYNTAX_CHECKER.raw_decode(text, start)
            except RecursionError:
                raise UnreadableFile(f"cannot be read at line {line}: {_TOO_DEEP}") from None
            except json.JSONDecodeError as error:
                text, at = _extended(error, start, line, source, max_size), 0
            else:
                yield line, text[start:at]
                line += text.count("\n", start, at)
    if is_open:
        raise UnreadableFile("has an array that is never closed: the file may be cut short")


def _extended(
    error: json.JSONDecodeError, start: int, line: int, source: Iterator[str], max_size: int
) -> str:
    """More of the value that begins at `start`, if `error` may come from its being cut off."""
    held = error.doc[start:]
    if error.doc.find("\n", error.pos) < 0:  # No string or number spans lines.
        if len(held) > max_size:
            raise UnreadableFile(f"cannot be read: the value in line {line} {TOO_LARGE}")
        if more := _read(source, min(max(len(held), _READ_SIZE), max_size + 1 - len(held))):
            return held + more
    line += error.doc.count("\n", start, error.pos)
    raise UnreadableFile(f"is not valid JSON in line {line}: {_syntax_error(error)}")


def _read(source: Iterator[str], size: int) -> str:
    """At least `size` characters, unless the file ends first."""
    parts = []
    for piece in source:
        parts.append(piece)
        size -= len(piece)
        if size <= 0:
            break
    return "".join(parts)
