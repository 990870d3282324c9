"""Cells that a spreadsheet would run as formulas, and the ' that makes them text."""

import re

# A cell that starts with ' and then a formula gets another ', so taking one off gives it back.
_FORMULA = re.compile(r"'*+(?:[\t\r]|\s*+[=+\-@])")
_NUMBER = re.compile(r"[-+]?(\d++\.?\d*+|\.\d++)([eE][-+]?\d++)?", re.ASCII)


def guarded(cell: str) -> str:
    return "'" + cell if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell


def unguarded(cell: str) -> str:
    return cell[1:] if cell[:1] == "'" and _FORMULA.match(cell) else cell


def is_guarded(header: list[str]) -> bool:
    """Whether a table is one of batchgen's outputs. In any other, a ' is the user's own."""
    return "error" in header and ("completion_tokens" in header or "finish_reason" in header)
