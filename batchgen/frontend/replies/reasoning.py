"""Where a reply's reasoning begins and ends, followed a token at a time.

A marker that the vocabulary has a token for counts only as that token, so a model can write about
`</think>` in other tokens and go on reasoning. Any other marker is found in the text.
"""

import bisect
import itertools
import re
from collections.abc import Sequence

import numpy as np

from batchgen.frontend.replies.formats import HARMONY
from batchgen.frontend.tokenizer import Tokenizer
from batchgen.protocol.grammar import Phase, ReasoningFormat, ReasoningRule

_CUE_TOKENS = 16  # enough for the markers that a chat template writes last
_MARKUP_TOKENS = 64  # enough for the markup before or after the reasoning, however it is tokenised
_TAIL_CHARACTERS = 256  # of the reasoning, in which a marker is looked for


class Markers:
    """A reasoning format in one tokenizer's tokens.

    Attributes:
        opening, closing: the markers, with each of their tokens as `key` spells it.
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
        """The phase in which the reply begins. After a template's cue, only the cue counts."""
        text = "".join(map(self.key, prompt[-_CUE_TOKENS:]))
        if self.format is HARMONY and text.endswith(HARMONY.bridge):
            return Phase.START
        if not is_cue:
            text = self._last_turn(prompt)
        opened, closed = text.rfind(self.opening), text.rfind(self.closing)
        is_last = text.rstrip().endswith((self.opening, self.closing))
        # A raw prompt may only mention the markers, in the middle of a line.
        is_mentioned = text[:opened].endswith((" ", "`")) and self.format is not HARMONY
        if opened == closed or ((is_cue or is_mentioned) and not is_last):
            return Phase.ANSWER if self.format is HARMONY else Phase.START
        return Phase.REASONING if opened > closed else Phase.ANSWER

    def _last_turn(self, prompt: Sequence[int]) -> str:
        """The prompt after its last special token that is not a marker, if it can hold a marker."""
        if self.closing_token is not None and self._keys.keys().isdisjoint(prompt):
            return ""
        others = self._tokenizer.silent.difference(self._keys)
        start = next((i + 1 for i in reversed(range(len(prompt))) if prompt[i] in others), 0)
        return "".join(map(self.key, prompt[start:]))

    def length(self, output: Sequence[int]) -> int:
        """How many tokens of an output that begins with reasoning reach to its closing marker."""
        if isinstance(token := self.closing_token, int):
            (places,) = np.nonzero(np.asarray(output) == token)
            return int(places[0]) + 1 if len(places) else len(output)
        keys = [*map(self.key, output)]
        return bisect.bisect(
            range(len(keys)), False, key=lambda end: self.closing in "".join(keys[:end])
        )

    def answer_start(self, phase: Phase, output: Sequence[int]) -> int:
        """How many tokens of an output, finished or not, come before its answer."""
        head = "".join(map(self.key, output[:_MARKUP_TOKENS])).lstrip()
        is_opened = bool(head) and self.opening.startswith(head[: len(self.opening)])
        if phase is Phase.REASONING or (phase is Phase.START and is_opened):
            start = self.length(output)
        elif phase is Phase.START and self.format.header:
            start = 0
        else:
            return 0
        texts = [*map(self._tokenizer.spell, output[start : start + _MARKUP_TOKENS])]
        gap = re.match(self.format.gap, "".join(texts))
        ends = [*itertools.accumulate(map(len, texts))]
        return start + bisect.bisect(ends, gap.end() if gap else 0)


class ReasoningTracker:
    """Follows one output's phase.

    Attributes:
        forced: the tokens that must come next, if any.
        is_in_call: whether the reasoning has ended at the start of a call, with no closing marker.
    """

    def __init__(self, rule: ReasoningRule, markers: Markers) -> None:
        self._rule, self._markers, self.phase = rule, markers, rule.phase
        self._text, self._spent = "", 0
        self.is_in_call = False
        self.forced = rule.forced if self.phase is Phase.REASONING and rule.budget == 0 else ()

    def take(self, token: int) -> None:
        rule, markers = self._rule, self._markers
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
            self._text = self._text[-_TAIL_CHARACTERS:] + markers.key(token)
            self._spent += 1
            if markers.closing in self._text:
                self.phase = Phase.ANSWER
            elif self._opens_call(token):
                self.phase, self.is_in_call = Phase.ANSWER, True
            elif rule.last and self._text.endswith(markers.closing[:-1]):
                self.forced = rule.last
        if self.phase is Phase.REASONING and self._spent == rule.budget:
            self.forced = self.forced or rule.forced

    def _opens_call(self, token: int) -> bool:
        """In the middle of a line the model may only be writing about calls."""
        opening = self._rule.call_opening
        if isinstance(opening, int):
            opening = self._markers.key(token) if token == opening else None
        line_start = "" if self._rule.must_call else "\n"
        return opening is not None and self._text.endswith(line_start + opening)
