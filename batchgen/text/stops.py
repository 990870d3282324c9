"""Stop strings. They are found in the text, since tokens can cut them anywhere.

Decoding is slow, so it comes last. For the stop string "END", `StopFilter` lets through only tokens
such as "D", "ND." and " END". `StopStrings` then joins the last few tokens' bytes, and decodes the
output only if "END" is among them. Both ignore spaces, which decoders add and drop by context.
"""

import functools
from collections.abc import Sequence

import numpy as np

from batchgen.text.tokenizer import Tokenizer

_UNKNOWN, _CANNOT_STOP, _MAY_STOP = range(3)


class StopFilter:
    """Which tokens can end an output. Requests with the same stops share one."""

    def __init__(
        self, tokenizer: Tokenizer | None, end_tokens: frozenset[int], strings: Sequence[str]
    ) -> None:
        self._tokenizer, self.end_tokens, self.strings = tokenizer, end_tokens, strings
        # Any broken character is decoded as U+FFFD, so a string that has one could be anywhere.
        self.needles = [b"" if "\ufffd" in s else s.encode().replace(b" ", b"") for s in strings]
        self._ends = np.fromiter(end_tokens, np.int32)

    def may_stop(self, tokens: np.ndarray) -> np.ndarray:
        if not (self._tokenizer and self.strings):
            is_end: np.ndarray = (tokens[:, None] == self._ends).any(1)
            return is_end
        for token in set(tokens[self._verdicts[tokens] == _UNKNOWN].tolist()):
            may = token in self.end_tokens or self._may_complete(self._tokenizer.unspaced(token))
            self._verdicts[token] = _MAY_STOP if may else _CANNOT_STOP
        passes: np.ndarray = self._verdicts[tokens] == _MAY_STOP
        return passes

    @functools.cached_property
    def _verdicts(self) -> np.ndarray:
        return np.zeros(self._tokenizer.size if self._tokenizer else 0, np.int8)

    def _may_complete(self, piece: bytes) -> bool:
        """Whether a token holds a string or begins with its end. Any may bring a last space."""
        return any(
            string.endswith(" ")
            or needle in piece
            or any(needle.endswith(piece[:size]) for size in range(1, len(piece) + 1))
            for string, needle in zip(self.strings, self.needles, strict=True)
        )


class StopStrings:
    """One request's stop strings. One that ends within `min_tokens` tokens does not count."""

    def __init__(
        self, tokenizer: Tokenizer, stops: StopFilter, prompt_length: int, min_tokens: int
    ) -> None:
        self._tokenizer, self._strings, self._needles = tokenizer, stops.strings, stops.needles
        self._prompt_length, self._min_tokens = prompt_length, min_tokens
        self._longest = max((len(string.encode()) for string in self._strings), default=0)

    def completed_by_last(self, tokens: Sequence[int]) -> bool:
        """Look at the last few tokens first, so that the cost does not grow with the text."""
        start, needed = len(tokens), self._longest + 4  # A token that shows is at least a byte.
        pieces = []
        while needed and start > self._prompt_length:
            start -= 1
            if tokens[start] not in self._tokenizer.silent:
                pieces.append(self._tokenizer.unspaced(tokens[start]))
                needed -= 1
        joined = b"".join(reversed(pieces))
        if not any(needle in joined for needle in self._needles):
            return False
        recent = self._tokenizer.continuation(tokens, start, len(tokens))
        return any(string in recent for string in self._strings) and self.text(tokens)[1]

    def text(self, tokens: Sequence[int]) -> tuple[str, bool]:
        """The output's text up to the first stop string, and whether there is one."""
        start = self._prompt_length
        text = self._tokenizer.continuation(tokens, start, len(tokens))
        protected = 0
        if self._strings and self._min_tokens:
            early = self._tokenizer.continuation(tokens, start, start + self._min_tokens)
            protected = len(early if text.startswith(early) else early.rstrip("\ufffd"))
        places = (text.find(s, max(0, protected - len(s) + 1)) for s in self._strings)
        cut = min((place for place in places if place >= 0), default=None)
        return text[:cut], cut is not None
