"""Stop strings. They are found in the text, since tokens can cut them anywhere.

Decoding is slow, so it comes last. For the stop string "END", `StopFilter` lets through only tokens
such as " END", "ND." after "E", and "D" after "N". `StopStrings` then joins the last few tokens'
bytes, and decodes the output only if "END" is among them. Both ignore spaces, which decoders add
and drop by context.

Special tokens do not show in the text. A stop string that holds one is looked for in another view
of the output, where they do.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import numpy as np

from batchgen.frontend.prompts.encoder import needs_tokenizer
from batchgen.frontend.replies.reasoning import Markers
from batchgen.frontend.tokenizer import Piece, Tokenizer
from batchgen.protocol.core import StopRule

_UNKNOWN, _CANNOT_STOP, _MAY_STOP = range(3)
UNKNOWN_TOKEN = -1


class _View(NamedTuple):
    hidden: frozenset[int]  # the tokens that do not show in it
    strings: list[str]
    needles: list[bytes]

    def text(self, pieces: list[Piece]) -> str:
        return "".join(text for text, token in pieces if token not in self.hidden)

    def head(self, pieces: list[Piece], length: int) -> list[Piece]:
        """The pieces that make the first `length` characters of its text."""
        kept: list[Piece] = []
        for text, token in pieces:
            size = 0 if token in self.hidden else len(text)
            if size > length:
                return [*kept, Piece(text[:length], token)] if length else kept
            kept.append(Piece(text, token))
            length -= size
        return kept


class StopFilter:
    """Which tokens can end an output. Requests with the same stops share one."""

    def __init__(self, tokenizer: Tokenizer | None, rule: StopRule) -> None:
        end_tokens, strings, skip_special_tokens = rule[:3]
        self._tokenizer, self.end_tokens, self.strings = tokenizer, end_tokens, strings
        self.longest = max((len(string.encode()) for string in strings), default=0)
        # Given an output, this says how many of its tokens come before the answer.
        self.answer_start: Callable[[Sequence[int]], int] | None = None
        if tokenizer and rule.after:
            format, phase = rule.after
            self.answer_start = functools.partial(Markers(tokenizer, format).answer_start, phase)
        self.needles = [*map(_needle, strings)]
        special = tokenizer.special if tokenizer else {}
        silent = tokenizer.silent if tokenizer else frozenset()
        self.hidden = silent if skip_special_tokens else frozenset()
        with_special = [s for s in strings if any(token in s for token in special)]
        without = [s for s in strings if s not in with_special]
        self.views = [
            _View(hidden, own, [*map(_needle, own)])
            for hidden, own in ((self.hidden, without), (frozenset[int](), with_special))
            if own
        ]
        # The tokens that some view shows, though decoding leaves them out.
        self.apart = silent if with_special or not skip_special_tokens else frozenset()
        self._ends = np.fromiter(end_tokens, np.int32)
        self._may_stop_after = functools.lru_cache(maxsize=8192)(self._pair_may_stop)

    def for_output(
        self, prompt_length: int, min_tokens: int, include_stop: bool = False
    ) -> "StopStrings":
        if not self._tokenizer:
            raise needs_tokenizer("stop")
        return StopStrings(self._tokenizer, self, prompt_length, min_tokens, include_stop)

    def may_stop(self, tokens: np.ndarray, previous: np.ndarray) -> np.ndarray:
        """`previous` has the token before each, or `UNKNOWN_TOKEN`."""
        if not (self._tokenizer and self.strings):
            is_end: np.ndarray = (tokens[:, None] == self._ends).any(1)
            return is_end
        for token in set(tokens[self._verdicts[tokens] == _UNKNOWN].tolist()):
            may = self._pair_may_stop(UNKNOWN_TOKEN, token)
            self._verdicts[token] = _MAY_STOP if may else _CANNOT_STOP
        passes: np.ndarray = self._verdicts[tokens] == _MAY_STOP
        rows = np.flatnonzero(passes)
        passes[rows] = [*map(self._may_stop_after, previous[rows].tolist(), tokens[rows].tolist())]
        return passes

    def _pair_may_stop(self, previous: int, token: int) -> bool:
        unspaced = cast(Tokenizer, self._tokenizer).unspaced
        lead = b"" if previous == UNKNOWN_TOKEN or previous in self.hidden else unspaced(previous)
        return token in self.end_tokens or self._may_complete(lead + unspaced(token))

    @functools.cached_property
    def _verdicts(self) -> np.ndarray:
        return np.zeros(self._tokenizer.size if self._tokenizer else 0, np.int8)

    def _may_complete(self, piece: bytes) -> bool:
        """Whether a stop string can end in these bytes. Any token can bring a final space."""
        return any(
            string.endswith(" ")
            or needle in piece
            or any(needle.endswith(piece[:size]) for size in range(1, len(piece) + 1))
            for string, needle in zip(self.strings, self.needles, strict=True)
        )


class StopStrings:
    """One request's stop strings.

    A match does not count if it ends within `min_tokens` tokens, or starts before the answer.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: StopFilter,
        prompt_length: int,
        min_tokens: int,
        include_stop: bool,
    ) -> None:
        self._tokenizer, self._stops, self._include_stop = tokenizer, stops, include_stop
        self._prompt_length, self._min_tokens = prompt_length, min_tokens

    def completed_by_last(self, tokens: Sequence[int]) -> bool:
        for view in self._stops.views:
            if self._is_among_last(view, tokens):
                is_answering = self._first_answer_token(tokens) < len(tokens)
                return is_answering and self._cut(tokens, self._stops.apart)[1] is not None
        return False

    def _first_answer_token(self, tokens: Sequence[int]) -> int:
        start, answer_start = self._prompt_length, self._stops.answer_start
        return start + answer_start(tokens[start:]) if answer_start else start

    def _is_among_last(self, view: _View, tokens: Sequence[int]) -> bool:
        """Look at the last few tokens first, so that the cost does not grow with the text."""
        needed = self._stops.longest + 4  # A token that shows is at least a byte.
        start = max(self._prompt_length, len(tokens) - needed)
        shown = tokens[start:]
        if not view.hidden.isdisjoint(shown):
            places = range(self._prompt_length, len(tokens))
            showing = (place for place in reversed(places) if tokens[place] not in view.hidden)
            start = min(itertools.islice(showing, needed), default=start)
            shown = [token for token in tokens[start:] if token not in view.hidden]
        joined = b"".join(map(self._tokenizer.unspaced, shown))
        if not any(map(joined.__contains__, view.needles)):
            return False
        recent = view.text(self._tokenizer.pieces(tokens, start, self._stops.apart))
        return any(string in recent for string in view.strings)

    def pieces(
        self, tokens: Sequence[int], markers: frozenset[int] = frozenset()
    ) -> tuple[list[Piece], str | None]:
        """A finished output's text up to its stop, and the stop string if that is one.

        `tokens` begin with the prompt. Each of the `markers` is a piece, even if it is special.
        """
        stops = self._stops
        has_end = len(tokens) > self._prompt_length and tokens[-1] in stops.end_tokens
        shown = tokens[:-1] if has_end and not self._include_stop else tokens
        pieces, stop = self._cut(shown, stops.apart | markers if markers else stops.apart)
        return [p for p in pieces if p.token not in stops.hidden or p.token in markers], stop

    def _cut(self, tokens: Sequence[int], apart: frozenset[int]) -> tuple[list[Piece], str | None]:
        start = self._prompt_length
        pieces, found = self._tokenizer.pieces(tokens, start, apart), []
        if not self._stops.views:
            return pieces, None
        reasoning = self._tokenizer.pieces(tokens[: self._first_answer_token(tokens)], start, apart)
        for view in self._stops.views:
            text, protected = view.text(pieces), 0
            if self._min_tokens:
                first = self._tokenizer.pieces(tokens[: start + self._min_tokens], start, apart)
                early = view.text(first)
                protected = len(early if text.startswith(early) else early.rstrip("\ufffd"))
            for stop in view.strings:
                earliest = max(len(view.text(reasoning)), protected - len(stop) + 1)
                if (place := text.find(stop, earliest)) >= 0:
                    before = sum(len(piece.text) for piece in view.head(pieces, place))
                    kept = view.head(pieces, place + len(stop) * self._include_stop)
                    found.append((before, kept, stop))
        return min(found, key=lambda one: one[0])[1:] if found else (pieces, None)


def _needle(string: str) -> bytes:
    """Any broken character is decoded as U+FFFD, so a string that has one could be anywhere."""
    return b"" if "\ufffd" in string else string.encode().replace(b" ", b"")
