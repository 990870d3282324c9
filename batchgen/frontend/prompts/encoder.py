"""From a request's prompt to tokens that fit the context."""

from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import numpy as np
from msgspec import Struct, structs

from batchgen.frontend.prompts.choice_tokens import Tokens, tokenise_choices
from batchgen.frontend.prompts.control_tokens import BREAK
from batchgen.frontend.tokenizer import HUGE_TEXT, Tokenizer
from batchgen.protocol.errors import RequestError, shown
from batchgen.protocol.prompt import Chat, Prompt

_TOKENISED_WHOLE = 2**20  # characters. Of a longer text, --truncate reads only the ends.
_SEAM = 256  # tokens to spare where a text is cut, since those nearby can come out differently


class Encoded(Struct, frozen=True, gc=False):
    tokens: "array[int]"  # the prompt's, and then those of any continuation
    continuation: int  # how many are the continuation's
    cut: int  # how many more the prompt had
    text: str | None  # as the tokenizer saw it, before any cut in tokens
    choices: tuple[Tokens, ...] = ()


class _Tokenised(Struct, frozen=True, gc=False):
    tokens: Sequence[int]
    unread: int = 0  # about how many more lie in the part of a huge text that was left out
    text: str | None = None


class PromptEncoder(NamedTuple):
    tokenizer: Tokenizer | None
    embeddings: int
    context: int
    side: str | None  # --truncate
    min_tokens: int = 1  # see `ModelConfig.min_prompt_tokens`

    def for_generating(self, prompt: Prompt, max_tokens: int) -> Encoded:
        # The last token of a prompt that is only scored is never an input, so it needs no place.
        room = self.context - 1 if max_tokens else self.context + 1
        read = self._tokens(prompt)
        tokens = read.tokens
        if len(tokens) > room and not self.side:
            fault = "leaves no room for an output in" if max_tokens else "is too many for"
            raise self.too_long(f"the prompt has {len(tokens):,} tokens, which {fault}")
        length = self.context - min(max_tokens, self.context // 2)
        return self._fitted(prompt, read, length if len(tokens) > room else len(tokens))

    def for_pooling(self, prompt: Prompt) -> Encoded:
        read = self._tokens(prompt)
        if len(read.tokens) > self.context and not self.side:
            raise self.too_long(f"the prompt has {len(read.tokens):,} tokens, too many for")
        return self._fitted(prompt, read, min(len(read.tokens), self.context))

    def for_scoring(self, prompt: Prompt, continuation: str | tuple[int, ...]) -> Encoded:
        scored: Sequence[int]
        if not isinstance(continuation, str):
            read, scored = self._tokens(prompt), continuation
        elif isinstance(prompt, str | Chat):
            read, scored = self._pair(prompt, continuation)
        else:
            tokenizer = self._require_tokenizer("a text score_continuation")
            self._refuse_huge("score_continuation", continuation)
            read, scored = self._tokens(prompt), tokenizer.encode_bare(continuation)
        if not scored:
            raise RequestError(
                "score_continuation has no token of its own: it merges with the prompt's last one. "
                "End the prompt at a word's end, or give token ids."
            )
        room = self._room_before("score_continuation", len(scored), len(read.tokens))
        return self._fitted(prompt, read, room, scored)

    def for_choices(
        self,
        prompt: Prompt,
        choices: tuple[str, ...],
        answer_lead: Callable[[Prompt, str, Sequence[int]], str],
    ) -> Encoded:
        """`answer_lead` gives any markup between the prompt and the start of its answer."""
        tokenizer, read = self._require_tokenizer("score_choices"), self._tokens(prompt)
        texts = tuple(map(tokenizer.text, choices))
        text = read.text or ""
        markup = answer_lead(prompt, text, read.tokens)
        kept, lead, scored = tokenise_choices(tokenizer, text, read.tokens, texts, markup)
        if () in scored:
            raise RequestError(f"the choice {shown(choices[scored.index(())])} has no tokens")
        if read.tokens and kept < 1:
            raise RequestError("the prompt's only token merges with a choice: lengthen the prompt")
        checked_ids("a choice", (max(map(max, scored)),), self.embeddings)
        room = self._room_before("a choice", len(lead) + max(map(len, scored)), kept)
        encoded = self._fitted(prompt, structs.replace(read, tokens=read.tokens[:kept]), room)
        encoded.tokens.extend(checked_ids("the prompt", lead, self.embeddings))
        return structs.replace(encoded, choices=scored, text=read.text and text + markup)

    def _room_before(self, name: str, scored: int, prompt_length: int) -> int:
        """How many of a prompt's tokens fit before `scored` more."""
        room = self.context + 1 - scored
        if room < 1:
            raise RequestError(
                f"{name} has {scored:,} tokens, too many for a context of {self.context:,}",
                "prompt_too_long",
            )
        if prompt_length > room and not self.side:
            count = prompt_length + scored
            raise self.too_long(
                f"the prompt and its continuation have {count:,} tokens, too many for"
            )
        return min(prompt_length, room)

    def _tokens(self, prompt: Prompt) -> _Tokenised:
        if not isinstance(prompt, str | Chat):
            return _Tokenised(cast(tuple[int, ...], prompt))
        tokenizer = self._require_tokenizer("a text prompt")
        if known := tokenizer.prefetched(prompt):
            text, tokens = known
            return _Tokenised(tokens, 0, text)
        text, unread = self.text_of(tokenizer, prompt)
        special = tokenizer.adds_special_tokens(prompt, text)
        return _Tokenised(tokenizer.encode(text, special), unread, text)

    def _pair(self, prompt: str | Chat, continuation: str) -> tuple[_Tokenised, list[int]]:
        """As lm-evaluation-harness has it: whitespace at the prompt's end goes to the continuation,
        which gets the tokens of the joined text that lie past the length of the prompt's own.
        """
        tokenizer = self._require_tokenizer("a text prompt")
        text, unread = self.text_of(tokenizer, prompt)
        special = tokenizer.adds_special_tokens(prompt, text)
        self._refuse_huge("score_continuation", continuation)
        tokens = tokenizer.encode(text.rstrip(), special)
        joined = tokenizer.encode(text + continuation, special)
        return _Tokenised(tokens, unread, text), joined[len(tokens) :]

    def text_of(self, tokenizer: Tokenizer, prompt: str | Chat) -> tuple[str, int]:
        """Tokenising megabytes takes seconds and gigabytes, so they are refused or cut first."""
        text = tokenizer.text(prompt)
        if not self.side:
            self._refuse_huge("the prompt", text, ": shorten it, or pass --truncate")
        if not self.side or len(text) <= _TOKENISED_WHOLE:
            return text, 0
        head, tail = self._frame(prompt)
        if self.side == "left":
            return abridged(tokenizer, text, head, tail + self.context)
        return abridged(tokenizer, text, head + self.context, tail)

    def _refuse_huge(self, name: str, text: str, remedy: str = "") -> None:
        if not self.tokenizer or len(text) <= HUGE_TEXT + 16 * self.context:
            return
        if _reach(self.tokenizer, text, 2 * self.context)[0] < len(text):
            raise RequestError(
                f"{name} has {len(text):,} characters, far more than a context of "
                f"{self.context:,} tokens holds{remedy}",
                "prompt_too_long",
            )

    def _fitted(
        self,
        prompt: Prompt,
        read: _Tokenised,
        length: int,
        scored: Sequence[int] = (),
    ) -> Encoded:
        tokens, unread, text = read.tokens, read.unread, read.text
        if not tokens:
            raise RequestError("the prompt has no tokens", "empty_prompt")
        ids = checked_ids("the prompt", tokens, self.embeddings)
        if self.side and length < len(ids):
            ids = truncated(ids, length, self.side, self._frame(prompt))
        if scored:
            ids += checked_ids("score_continuation", scored, self.embeddings)
        if len(ids) < self.min_tokens:
            raise RequestError(
                f"the prompt has {len(ids):,} tokens, and with this --max-model-len the model's "
                f"LongRoPE scaling is right only for {self.min_tokens:,} or more: run shorter "
                "prompts as a separate job, without --max-model-len",
                "unsupported",
            )
        text = text and text.replace(BREAK, "")
        return Encoded(ids, len(scored), unread + len(tokens) - length, text)

    def _frame(self, prompt: Prompt) -> tuple[int, int]:
        """How many leading and trailing tokens to keep, found by varying the text between them.

        For text they are BOS and the like. For a conversation they are the system message with the
        first turn's opening, and the last turn's closing with the assistant's cue.
        """
        if not isinstance(prompt, str | Chat):
            return 0, 0
        tokenizer = self._require_tokenizer("a text prompt")

        def encoded(filler: str) -> list[int]:
            text = filler if isinstance(prompt, str) else tokenizer.text(_refilled(prompt, filler))
            if len(text) > _TOKENISED_WHOLE:
                text, _ = abridged(tokenizer, text, self.context, self.context)
            return tokenizer.encode(text, isinstance(prompt, str))

        one, other = encoded("a"), encoded("z")
        return _shared(one, other), _shared(one[::-1], other[::-1])

    def too_long(self, fault: str) -> RequestError:
        message = f"{fault} a context of {self.context:,}: shorten it, or pass --truncate"
        return RequestError(message, "prompt_too_long")

    def _require_tokenizer(self, what: str) -> Tokenizer:
        if self.tokenizer is None:
            raise needs_tokenizer(what)
        return self.tokenizer


def checked_ids(name: str, tokens: Sequence[int], size: int) -> "array[int]":
    try:
        ids = array("I", tokens)  # It refuses a negative id, and fills faster than a signed array.
        if not ids or ids[np.frombuffer(ids, np.uint32).argmax()] < size:
            return array("i", ids.tobytes())
    except OverflowError:
        pass
    wrong = next(token for token in tokens if not 0 <= token < size)
    message = f"{name} has token id {wrong}, and ids run from 0 to {size - 1}"
    raise RequestError(message, "invalid_token_id")


def needs_tokenizer(what: str) -> RequestError:
    return RequestError(f"{what} needs a tokenizer: name one with --tokenizer", "unsupported")


def abridged(tokenizer: Tokenizer, text: str, head: int, tail: int) -> tuple[str, int]:
    """A shorter text with the same first `head` and last `tail` tokens.

    How many tokens that leaves out is estimated, from the characters to a token in the rest.
    """
    start, in_start = _reach(tokenizer, text, head + _SEAM)
    end, in_end = _reach(tokenizer, text, tail + _SEAM, from_end=True)
    if start + end >= len(text):
        return text, 0
    unread = (len(text) - start - end) * (in_start + in_end) // (start + end)
    return text[:start] + text[-end:], unread


def _reach(tokenizer: Tokenizer, text: str, tokens: int, from_end: bool = False) -> tuple[int, int]:
    """How many characters at one end of a text hold at least `tokens`, and how many they hold."""
    size = 2048
    while size < len(text):
        count = len(tokenizer.encode_bare(text[-size:] if from_end else text[:size]))
        if count >= tokens:
            return size, count
        size = int(size * max(1.5, 1.1 * tokens / max(count, 64)))
    return len(text), 0


def _refilled(chat: Chat, filler: str) -> Chat:
    """With `filler` as the text of the first turn after the system's, and of the last."""
    turns = [message["role"] != "system" for message in chat.messages]
    ends = (turns.index(True) if any(turns) else 0, len(turns) - 1)
    numbered = enumerate(chat.messages)
    return chat._replace(
        messages=[m | {"content": filler} if i in ends else m for i, m in numbered]
    )


def truncated(tokens: "array[int]", length: int, side: str, frame: tuple[int, int]) -> "array[int]":
    head, tail = frame
    if head + tail >= length:
        raise RequestError(
            f"the system message and the template take {head + tail:,} tokens, and --truncate "
            f"must cut the whole prompt to {length:,}",
            "prompt_too_long",
        )
    if side == "left":
        return tokens[:head] + tokens[head - length :]
    return tokens[: length - tail] + tokens[len(tokens) - tail :]


def _shared(one: Sequence[int], other: Sequence[int]) -> int:
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), 0)
