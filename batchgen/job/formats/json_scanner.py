"""JSON values that span lines: the items of an array, or objects one after another."""

import re
from collections.abc import Iterator

from batchgen.data.errors import RequestError
from batchgen.job.formats.json_value import parse_json
from batchgen.job.formats.record import Record
from batchgen.job.formats.text import Gathered, Piece

_BETWEEN = re.compile(r"[\s,]*")
_ANOTHER = re.compile(r"\s*,?\s*\{")
_STRAY = re.compile(r"\s*[^\s,\]\[{]")
_STRING_BODY = re.compile(r'(?:[^"\\]++|\\.)*+', re.DOTALL)
_STRUCTURE = re.compile(r'["{}\[\]]')
_END_OF_WORD = re.compile(r"[,\]{\n]")


class Scanner:
    """Finds where each value ends by its brackets, and contains the damage of a broken one.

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
        text = self._value.text() if self._value else ""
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
