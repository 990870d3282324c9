"""JSON Lines, a JSON array, or pretty-printed objects one after another. The content decides."""

import functools
import itertools
import json
import math
import re
from collections.abc import Iterator
from typing import Any

from batchgen.data.errors import RequestError, brief
from batchgen.job.readers.records import DEEPEST, Gathered, Piece, Record, decoded, lines

_BETWEEN = re.compile(r"[\s,]*")
_ANOTHER = re.compile(r"\s*,?\s*\{")
_STRAY = re.compile(r"\s*[^\s,\]\[{]")
_STRING_BODY = re.compile(r'(?:[^"\\]++|\\.)*+', re.DOTALL)
_STRUCTURE = re.compile(r'["{}\[\]]')
_END_OF_WORD = re.compile(r"[,\]{\n]")


def json_records(source: Iterator[Piece]) -> Iterator[Record]:
    seen: list[Piece] = []

    def next_filled() -> str:
        for piece in source:
            if piece.text.strip() or not piece.text.endswith("\n"):
                seen.append(piece)
                return piece.text
        return ""

    first = next_filled()
    opening, is_array, is_spread = first.lstrip()[:1], False, False
    if opening == "[":  # If a whole list is followed by more lines, it is a wrong JSON line.
        is_array = not (first.endswith("\n") and _is_json(first) and next_filled())
    elif opening == "{" and first.endswith("\n") and not _is_json(first):
        second = next_filled()
        is_spread = second[:1].isspace() or (first.strip() == "{" and second[:1] in ('"', "}"))
        is_spread &= not _is_json(second)

    source = itertools.chain(seen, source)
    if is_array or is_spread:
        yield from _Scanner(is_array).records(source)
        return
    for line, text in lines(source):
        if text is None or text.strip():
            yield _record(line, text)


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _record(line: int, text: str | None) -> Record:
    if text is None:
        return Record.too_large(line)
    text = text.rstrip()
    if text.lstrip().startswith('"') and (text[0].isspace() or text.endswith(",")):
        message = "a piece of a JSON value that spans lines, in a file with a request on each line"
        return Record.broken(line, message, "invalid_json")
    read = functools.partial(parse_json, text.removesuffix(","), line)
    return Record(line, read, len(text), text[:200])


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


class _Scanner:
    """Finds where each value ends by its brackets, and contains the damage of a broken one.

    Streaming parsers stop for good at the first fault, which would lose the rest of the file.

    A string never runs past the end of a line. If a value begins a line, its indent marks its
    extent: one that seems to go on ends at the next `{` with that indent, and one that seems to
    end early takes the deeper lines with it. Without an indent to go by, a string after a broken
    value may be a piece of it, so it is never taken for a prompt.
    """

    def __init__(self, is_array: bool) -> None:
        self._is_array, self._array_open = is_array, False
        self._value: Gathered | None = None
        self._line = self._depth = 0
        self._in_string = self._escaped = False
        self._first_indent: int | None = None  # the value's, if it begins a line
        self._indent: int | None = None  # the same, while that marks its extent
        self._may_nest = False  # whether the line before ended with `[` or `:`
        self._after_broken = self._skipping = False

    def records(self, source: Iterator[Piece]) -> Iterator[Record]:
        line = 1
        for line, text, starts_line in source:
            indent = len(text) - len(text.lstrip()) if starts_line and text.strip() else None
            if self._value and indent is not None:
                self._in_string = self._escaped = False
                if indent == self._indent and text[indent] == "{" and not self._may_nest:
                    yield self._finish()
                elif self._first_indent is not None and indent > self._first_indent:
                    self._indent = self._first_indent
                elif line == self._line + 1:
                    self._indent = None  # until its inside turns out to be indented
            if self._skipping and indent is not None:
                self._skipping = indent > (self._indent or 0) or text[indent] == "}"
            if not self._skipping:
                yield from self._scan(line, text, indent)
            self._may_nest = text.rstrip().endswith(("[", ":"))
        if self._value:
            yield self._finish()
        elif self._array_open and not self._skipping:
            message = "the array is never closed: the file may be cut short"
            yield Record.broken(line, message, "invalid_json")

    def _scan(self, line: int, text: str, indent: int | None) -> Iterator[Record]:
        at = 0
        while at < len(text):
            is_word = False
            if self._value is None:
                at = _BETWEEN.match(text, at).end()  # type: ignore[union-attr]
                if at == len(text):
                    return
                if self._is_array and text[at] == ("]" if self._array_open else "["):
                    self._array_open, at = not self._array_open, at + 1
                    continue
                self._value, self._line = Gathered(), line
                self._indent = self._first_indent = indent if at == indent else None
                is_word = text[at] not in '{["'  # a number, or stray text
            if is_word:
                found = _END_OF_WORD.search(text, at + 1)
                end, is_whole = found.start() if found else len(text), True
            else:
                end, is_whole = self._advance(text, at)
            self._value.add(text[at:end])
            at = end
            if is_whole:
                if stray := _STRAY.match(text, at):  # It only seemed whole. Let the parser say so.
                    self._value.add(stray[0])
                yield self._finish()
                if self._after_broken and self._indent is not None and not _ANOTHER.match(text, at):
                    self._skipping = True
                    return

    def _advance(self, text: str, at: int) -> tuple[int, bool]:
        """Go to the end of the value, or else of `text`."""
        while True:
            if self._in_string:
                at = _STRING_BODY.match(text, at + self._escaped).end()  # type: ignore[union-attr]
                self._escaped = text[at:] == "\\" if at >= len(text) - 1 else False
                if at == len(text) or self._escaped:
                    return len(text), self._depth == 0 and text.endswith("\n")
                at, self._in_string = at + 1, False
            elif found := _STRUCTURE.search(text, at):
                at, self._in_string = found.end(), found[0] == '"'
                self._depth += (found[0] in "{[") - (found[0] in "}]")
            else:
                return len(text), False
            if self._depth == 0 and not self._in_string:
                return at, True

    def _finish(self) -> Record:
        text = self._value.take() if self._value else ""
        self._value, self._depth, self._in_string, self._escaped = None, 0, False, False
        if text is None:
            return Record.too_large(self._line)
        try:
            value = parse_json(text.rstrip().removesuffix(","), self._line)
        except RequestError as error:
            self._after_broken = True
            return Record.broken(self._line, str(error), error.code)._replace(start=text[:200])
        if self._after_broken and self._indent is None and not isinstance(value, dict):
            return Record.broken(self._line, "a piece of the broken JSON before it", "invalid_json")
        self._after_broken = False
        return Record.holding(self._line, value, len(text))
