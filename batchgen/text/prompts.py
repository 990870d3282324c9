"""From a request's prompt to tokens that fit the context."""

import contextlib
from array import array
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from batchgen.data.errors import RequestError
from batchgen.data.prompt import Chat, Prompt
from batchgen.text.tokenizer import Tokenizer


class Encoded(NamedTuple):
    tokens: "array[int]"  # the prompt's, and then those of any continuation
    continuation: int  # how many are the continuation's
    cut: int  # how many more the prompt had


class PromptEncoder(NamedTuple):
    tokenizer: Tokenizer | None
    embeddings: int
    context: int
    side: str | None  # --truncate

    def for_generating(self, prompt: Prompt, max_tokens: int) -> Encoded:
        # The last token of a prompt that is only scored is never an input, so it needs no place.
        room = self.context - 1 if max_tokens else self.context + 1
        tokens = self._tokens(prompt)
        if len(tokens) > room and not self.side:
            fault = "leaves no room for an output in" if max_tokens else "is too many for"
            raise self._too_long(f"the prompt has {len(tokens):,} tokens, which {fault}")
        length = self.context - min(max_tokens, self.context // 2)
        return self._fitted(prompt, tokens, length if len(tokens) > room else len(tokens), ())

    def for_scoring(self, prompt: Prompt, continuation: str | tuple[int, ...]) -> Encoded:
        if not isinstance(continuation, str):
            tokens, scored = self._tokens(prompt), continuation
        elif isinstance(prompt, str | Chat):
            tokenizer = self._require_tokenizer("a text prompt")
            tokens, scored = map(tuple, tokenizer.encode_pair(prompt, continuation, self._most))
        else:
            tokenizer = self._require_tokenizer("a text score_continuation")
            tokens, scored = self._tokens(prompt), tuple(tokenizer.encode_bare(continuation))
        if not scored:
            raise RequestError(
                "score_continuation has no token of its own: it merges with the prompt's last one. "
                "End the prompt at a word's end, or give token ids."
            )
        room = self.context + 1 - len(scored)
        if room < 1:
            raise RequestError(
                f"score_continuation has {len(scored):,} tokens, too many for a context of "
                f"{self.context:,}",
                "prompt_too_long",
            )
        if len(tokens) > room and not self.side:
            count = len(tokens) + len(scored)
            raise self._too_long(
                f"the prompt and its continuation have {count:,} tokens, too many for"
            )
        return self._fitted(prompt, tokens, min(len(tokens), room), scored)

    @property
    def _most(self) -> int | None:
        return None if self.side else self.context

    def _tokens(self, prompt: Prompt) -> tuple[int, ...]:
        if isinstance(prompt, str | Chat):
            return tuple(self._require_tokenizer("a text prompt").encode(prompt, self._most))
        return cast(tuple[int, ...], prompt)

    def _fitted(
        self, prompt: Prompt, tokens: tuple[int, ...], length: int, scored: tuple[int, ...]
    ) -> Encoded:
        if not tokens:
            raise RequestError("the prompt has no tokens", "empty_prompt")
        ids = checked_ids("the prompt", tokens, self.embeddings)
        if self.side and length < len(ids):
            is_text = isinstance(prompt, str | Chat)
            frame = frame_of(self.tokenizer, prompt) if self.tokenizer and is_text else (0, 0)  # type: ignore[arg-type]
            ids = truncated(ids, length, self.side, frame)
        ids += checked_ids("score_continuation", scored, self.embeddings)
        return Encoded(ids, len(scored), len(tokens) - length)

    def _too_long(self, fault: str) -> RequestError:
        message = f"{fault} a context of {self.context:,}: shorten it, or pass --truncate"
        return RequestError(message, "prompt_too_long")

    def _require_tokenizer(self, what: str) -> Tokenizer:
        if self.tokenizer is None:
            raise needs_tokenizer(what)
        return self.tokenizer


def checked_ids(name: str, tokens: tuple[int, ...], size: int) -> "array[int]":
    with contextlib.suppress(OverflowError):
        ids = array("i", tokens)
        if not ids or np.frombuffer(ids, np.uint32).max() < size:  # A negative id reads as huge.
            return ids
    wrong = next(token for token in tokens if not 0 <= token < size)
    message = f"{name} has token id {wrong}, and ids run from 0 to {size - 1}"
    raise RequestError(message, "invalid_token_id")


def needs_tokenizer(what: str) -> RequestError:
    return RequestError(f"{what} needs a tokenizer: name one with --tokenizer", "unsupported")


def frame_of(tokenizer: Tokenizer, prompt: str | Chat) -> tuple[int, int]:
    """How many leading and trailing tokens to keep, found by varying the text between them.

    For text they are BOS and the like. For a conversation they are the system message with the
    first turn's opening, and the last turn's closing with the assistant's cue.
    """

    def encoded(filler: str) -> list[int]:
        if isinstance(prompt, str):
            return tokenizer.encode(filler)
        turns = [message["role"] != "system" for message in prompt.messages]
        ends = (turns.index(True) if any(turns) else 0, len(turns) - 1)
        messages = enumerate(prompt.messages)
        return tokenizer.encode(
            Chat([m | {"content": filler} if i in ends else m for i, m in messages])
        )

    one, other = encoded("a"), encoded("z")
    return _shared(one, other), _shared(one[::-1], other[::-1])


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
