"""JSON Lines, a JSON array, or pretty-printed objects one after another. The content decides."""

import functools
import itertools
import json
from collections.abc import Iterator

from batchgen.job.formats.json_scanner import Scanner
from batchgen.job.formats.json_value import parse_json
from batchgen.job.formats.record import Record
from batchgen.job.formats.text import Piece, lines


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
        yield from Scanner(is_array).records(source)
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
