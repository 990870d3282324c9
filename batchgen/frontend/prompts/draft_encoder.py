"""Tokenise a `prediction`, or the outputs of an earlier run, as draft tokens.

Drafts only save time, so one that cannot be used is left out and its request still runs.
"""

import json
from array import array
from collections.abc import Sequence

from batchgen.frontend.prompts.encoder import checked_ids, needs_tokenizer
from batchgen.frontend.replies.parser import ReplyParser
from batchgen.frontend.tokenizer import Tokenizer
from batchgen.protocol.errors import RequestError, WarnOnce
from batchgen.protocol.grammar import Phase
from batchgen.protocol.request import Draft

_CHARACTERS_PER_TOKEN = 16  # an upper bound for ordinary text
_MAX_CHARACTERS = 2**20  # Tokenising more would hold up the engine for seconds.


class DraftEncoder:
    def __init__(self, tokenizer: Tokenizer | None, vocabulary: int, context: int) -> None:
        self._tokenizer, self._vocabulary, self._context = tokenizer, vocabulary, context
        self._warn = WarnOnce()

    def encode(
        self, drafts: Sequence[Draft], parser: ReplyParser | None, echo: str | None
    ) -> "tuple[array[int], ...]":
        """`parser` will take the outputs apart, and `echo` will stand before their text."""
        try:
            encoded = tuple(self._tokens(draft, parser, echo or "") for draft in drafts)
        except RequestError as error:
            self._warn("drafts", f"Some draft tokens are not used, which costs only time: {error}.")
            return ()
        return encoded if any(encoded) else ()

    def _tokens(self, draft: Draft, parser: ReplyParser | None, echo: str) -> "array[int]":
        if draft.token_ids:
            try:
                return checked_ids("a draft", draft.token_ids[: self._context], self._vocabulary)
            except RequestError:  # The ids are another tokenizer's, so use the text.
                if draft.text is None:
                    raise
        if not self._tokenizer:
            raise needs_tokenizer("a draft that is text")
        length = min(_CHARACTERS_PER_TOKEN * self._context, _MAX_CHARACTERS)
        text = _as_written(draft, parser).removeprefix(echo)[:length]
        tokens = _continuation(self._tokenizer, text)[: self._context]
        return checked_ids("a draft", tokens, self._vocabulary)


def _as_written(draft: Draft, parser: ReplyParser | None) -> str:
    """Put back the markup that the parser took out, with its usual spacing."""
    text = draft.text or ""
    calls = parser.calls.format if parser and parser.calls else None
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
    if not draft.reasoning and parser.phase is not Phase.REASONING and not form.header:
        return text
    opening = form.opening + form.padding if parser.phase is Phase.START else ""
    header = "" if draft.tool_calls else form.header
    return opening + draft.reasoning + form.ending + header + text


def _continuation(tokenizer: Tokenizer, text: str) -> list[int]:
    """Tokenise as if after other text: at the start, SentencePiece would add a space."""
    newline, tokens = tokenizer.encode_bare("\n"), tokenizer.encode_bare("\n" + text)
    has_merged = tokens[: len(newline)] != newline
    return tokenizer.encode_bare(text) if has_merged else tokens[len(newline) :]
