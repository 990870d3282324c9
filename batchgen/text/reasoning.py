"""Where a reply's reasoning begins and ends, followed a token at a time.

A marker that the vocabulary has a token for counts only as that token, so a model can write about
`</think>` in other tokens and go on reasoning. Any other marker is found in the text.
"""

import bisect
import enum
from collections.abc import Sequence
from typing import NamedTuple

from batchgen.text.reply_formats import HARMONY, ReasoningFormat
from batchgen.text.tokenizer import Tokenizer

_CUE_TOKENS = 16  # enough for the markers that a chat template writes last


class Phase(enum.Enum):
    START = enum.auto()  # The reply may open its reasoning, or answer at once.
    REASONING = enum.auto()
    ANSWER = enum.auto()


class Markers:
    """A reasoning format in one tokenizer's tokens.

    Attributes:
        opening, closing: as `key` spells their tokens.
    """

    def __init__(self, tokenizer: Tokenizer, format: ReasoningFormat) -> None:
        self._tokenizer, self.format = tokenizer, format
        opening, closing = tokenizer.split(format.opening), tokenizer.split(format.closing)
        tokens = {part for part in opening + closing if isinstance(part, int)}
        self._keys = {token: chr(0xD800 + number) for number, token in enumerate(tokens)}
        self.opening, self.closing = (
            "".join(part if isinstance(part, str) else self._keys[part] for part in parts)
            for parts in (opening, closing)
        )
        self.closing_token = closing[0] if closing[0] in tokens and len(closing) == 1 else None

    def key(self, token: int) -> str:
        """A token's text. A marker's token gets a character that no text has."""
        return self._keys.get(token) or self._tokenizer.spell(token)

    def phase_after(self, prompt: Sequence[int], is_cue: bool) -> Phase:
        """Where the reply begins. If the prompt ends with a template's cue, only that counts."""
        text = "".join(map(self.key, prompt[-_CUE_TOKENS:]))
        if self.format is HARMONY and text.endswith(HARMONY.bridge):
            return Phase.START
        if not is_cue:
            text = "".join(map(self.key, prompt[self._turn_start(prompt) :]))
        opened, closed = text.rfind(self.opening), text.rfind(self.closing)
        is_last = text.rstrip().endswith((self.opening, self.closing))
        if opened == closed or (is_cue and not is_last):
            return Phase.ANSWER if self.format is HARMONY else Phase.START
        return Phase.REASONING if opened > closed else Phase.ANSWER

    def _turn_start(self, prompt: Sequence[int]) -> int:
        """The place after the last special token that is no marker."""
        others = self._tokenizer.silent.difference(self._keys)
        return next((i + 1 for i in reversed(range(len(prompt))) if prompt[i] in others), 0)

    def length(self, output: list[int]) -> int:
        """How many tokens of an output that begins with reasoning come before its answer."""
        if isinstance(token := self.closing_token, int):
            return output.index(token) + 1 if token in output else len(output)
        keys = [*map(self.key, output)]
        return bisect.bisect(
            range(len(keys)), False, key=lambda end: self.closing in "".join(keys[:end])
        )


class ReasoningRule(NamedTuple):
    """What one request asks of its reasoning.

    Attributes:
        forced: the tokens that close the reasoning when the budget is spent.
        last: if a grammar follows a closing marker that is text, the token for its last character.
            That is forced, or a token such as `>{"` could begin the answer outside the grammar.
    """

    markers: Markers
    phase: Phase
    budget: int | None
    forced: tuple[int, ...]
    last: tuple[int, ...]


class ReasoningTracker:
    """One output's phase. `forced` has the tokens that must come next, if any must."""

    def __init__(self, rule: ReasoningRule) -> None:
        self._rule, self.phase = rule, rule.phase
        self._text, self._spent = "", 0
        self.forced = rule.forced if self.phase is Phase.REASONING and rule.budget == 0 else ()

    def take(self, token: int) -> None:
        rule, markers = self._rule, self._rule.markers
        if self.forced:
            self.forced = self.forced[1:]
            self.phase = Phase.REASONING if self.forced else Phase.ANSWER
            return
        if self.phase is Phase.START:
            self._text = (self._text + markers.key(token)).lstrip()
            if self._text.startswith(markers.opening):
                self.phase, self._text = Phase.REASONING, ""
            elif not markers.opening.startswith(self._text):
                self.phase = Phase.ANSWER
        else:
            self._text = self._text[-len(markers.closing) :] + markers.key(token)
            self._spent += 1
            if markers.closing in self._text:
                self.phase = Phase.ANSWER
            elif rule.last and self._text.endswith(markers.closing[:-1]):
                self.forced = rule.last
        if self.phase is Phase.REASONING and self._spent == rule.budget:
            self.forced = self.forced or rule.forced
