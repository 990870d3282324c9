"""A reply as one string, in which patterns can tell a marker's token from the same text.

The marks are lone surrogates, which decoded text never holds.
"""

import re
from collections.abc import Sequence, Set
from typing import Any

from batchgen.frontend.tokenizer import Piece, Tokenizer

_BREAK = "\udfff"  # goes inside a marker that the model spelt out in other tokens
_HIDE = "\udffd"  # goes on both sides of a special token that a reply's text does not show
CUT = "\udffe"  # follows a reply that did not end by itself
_NO_MARKS = dict.fromkeys(map(ord, (_BREAK, _HIDE, CUT)))
_HIDDEN = re.compile(f"{_HIDE}.*?{_HIDE}")


class MarkerTokens:
    """The added tokens that some patterns name."""

    def __init__(self, tokenizer: Tokenizer, patterns: str) -> None:
        named = patterns.replace("\\", "")
        markers = {text: token for text, token in tokenizer.markup.items() if text in named}
        self.ids = frozenset(markers.values())
        self.with_special = self.ids | tokenizer.silent
        self._spelt_out = re.compile("|".join(map(re.escape, markers)) or "(?!)")

    def marked(self, pieces: Sequence[Piece], hidden: Set[int]) -> str:
        parts = []
        for text, token in pieces:
            if token in self.ids:
                parts.append(text)
            elif token in hidden:
                parts.append(_HIDE + text + _HIDE)
            else:
                parts.append(self._spelt_out.sub(_broken, text))
        return "".join(parts)


def _broken(marker: re.Match[str]) -> str:
    return marker[0][0] + _BREAK + marker[0][1:]


def plain(text: str) -> str:
    """Reasoning or an answer, without marks or hidden tokens."""
    return text if text.isascii() else _HIDDEN.sub("", text).translate(_NO_MARKS)


def unmarked(value: Any) -> Any:
    """A call's JSON value without marks. It keeps special tokens, so that no argument changes."""
    if isinstance(value, dict):
        return {unmarked(key): unmarked(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(unmarked, value)]
    return value.translate(_NO_MARKS) if isinstance(value, str) else value
