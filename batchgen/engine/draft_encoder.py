"""From a `prediction`, or the outputs of an earlier run, to the tokens that a step will check.

A guess that cannot be used is left out. It never fails its request.
"""

import json
import logging
from array import array
from collections.abc import Sequence

from batchgen.data.errors import RequestError
from batchgen.data.request import Draft
from batchgen.text.prompts import checked_ids, needs_tokenizer
from batchgen.text.reasoning import Phase
from batchgen.text.replies import ReplyParser
from batchgen.text.tokenizer import Tokenizer

log = logging.getLogger("batchgen")

_CHARACTERS_PER_TOKEN = 16  # more than text has
_MOST_CHARACTERS = 2**20  # Tokenising more would hold up the engine for seconds.


class DraftEncoder:
    def __init__(self, tokenizer: Tokenizer | None, vocabulary: int, context: int) -> None:
        self._tokenizer, self._vocabulary, self._context = tokenizer, vocabulary, context
        self._has_warned = False

    def encode(
        self, drafts: Sequence[Draft], parser: ReplyParser | None, echo: str | None
    ) -> "tuple[array[int], ...]":
        """`parser` will take the outputs apart, and `echo` will stand before their text."""
        try:
            encoded = tuple(self._tokens(draft, parser, echo or "") for draft in drafts)
        except RequestError as error:
            if not self._has_warned:
                log.warning("Some guesses are not used, which costs only time: %s.", error)
            self._has_warned = True
            return ()
        return encoded if any(encoded) else ()

    def _tokens(self, draft: Draft, parser: ReplyParser | None, echo: str) -> "array[int]":
        if draft.token_ids:
            try:
                return checked_ids("a guess", draft.token_ids[: self._context], self._vocabulary)
            except RequestError:  # They are another tokenizer's, but their text may be good.
                if draft.text is None:
                    raise
        if not self._tokenizer:
            raise needs_tokenizer("a guess that is text")
        length = min(_CHARACTERS_PER_TOKEN * self._context, _MOST_CHARACTERS)
        text = _as_written(draft, parser).removeprefix(echo)[:length]
        tokens = _continuation(self._tokenizer, text)[: self._context]
        return checked_ids("a guess", tokens, self._vocabulary)


def _as_written(draft: Draft, parser: ReplyParser | None) -> str:
    """Put back the markup that the parser took out. Its spacing is itself a guess."""
    text, calls = draft.text or "", parser.calls if parser else None
    if calls and draft.tool_calls:
        before, _, after = calls.call.partition("ARGUMENTS")
        written = (calls.separator or "").join(
            before.replace("NAME", call.name)
            + json.dumps(call.arguments, ensure_ascii=False)
            + after
            for call in draft.tool_calls
        )
        text += "\n" * bool(text) + calls.opening + calls.before + written + calls.after
    if draft.reasoning is None:
        return text
    if not (parser and parser.markers):
        return f"{draft.reasoning}\n{text}"
    form = parser.markers.format
    newline = "\n" if form.opening == "<think>" and not form.bridge else ""
    opening = form.opening + newline if parser.phase is Phase.START else ""
    closing = newline + form.closing + 2 * newline + form.bridge
    return opening + draft.reasoning + closing + ("" if draft.tool_calls else form.header) + text


def _continuation(tokenizer: Tokenizer, text: str) -> list[int]:
    """As after other text, since at a text's start SentencePiece would add a space."""
    newline, tokens = tokenizer.encode_bare("\n"), tokenizer.encode_bare("\n" + text)
    has_merged = tokens[: len(newline)] != newline
    return tokenizer.encode_bare(text) if has_merged else tokens[len(newline) :]
