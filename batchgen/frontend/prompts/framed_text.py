"""Tokenise texts and pairs for a model that pools: with their closing tokens, many at a time.

A tokenizer puts a frame around its texts, such as `[CLS] first [SEP] second [SEP]`. Here the texts
are tokenised bare, cut to fit, and then framed, which gives what the tokenizer's truncation gives.
"""

import contextlib
import itertools
from array import array
from collections.abc import Iterable
from typing import NamedTuple

from batchgen.frontend.prompts.control_tokens import BREAK
from batchgen.frontend.prompts.encoder import Encoded, PromptEncoder, checked_ids
from batchgen.frontend.tokenizer import Tokenizer
from batchgen.protocol.errors import BatchgenError, RequestError
from batchgen.protocol.pooling import PoolingSpec
from batchgen.protocol.prompt import Pair


class _Frame(NamedTuple):
    parts: list[list[int]]  # the tokens before the first text, and after each
    room: int  # for the texts' own tokens
    typed: int | None  # how many of its tokens have type 1, if the second text has that type


class FramedTextEncoder:
    def __init__(self, tokenizer: Tokenizer, encoder: PromptEncoder, spec: PoolingSpec) -> None:
        if not getattr(tokenizer.inner, "is_fast", False):
            raise BatchgenError("embedding and classifying need a tokenizer with a tokenizer.json")
        self._tokenizer, self._encoder, self._spec = tokenizer, encoder, spec
        self._single, self._double = self._frame("a"), self._frame("a", "b")
        self._checks_ids = tokenizer.size > encoder.embeddings
        self._prefetched: dict[str, list[int]] = {}
        self.unpooled = 0  # how many first tokens the pooling skips
        if spec.prompt and not spec.pools_prompt:
            self.unpooled = len(self._single.parts[0] + tokenizer.encode_bare(spec.prompt))

    def _frame(self, *texts: str) -> _Frame:
        sample = self._tokenizer.inner(*texts)
        owners = sample.sequence_ids()
        parts: list[list[int]] = [[] for _ in range(len(texts) + 1)]
        place = 0
        for token, owner in zip(sample["input_ids"], owners, strict=True):
            if owner is None:
                parts[place].append(token)
            else:
                place = owner + 1
        typed = sum(sample.get("token_type_ids", ()))
        room = self._encoder.context - owners.count(None)
        return _Frame(parts, room, typed - owners.count(1) if typed else None)

    def prefetch(self, prompts: Iterable[object]) -> None:
        """Tokenise the texts among these on all cores. One that fails is left for `encode`."""
        texts: list[str] = []
        for prompt in prompts:
            if isinstance(prompt, str | Pair):
                with contextlib.suppress(RequestError):
                    texts += (text for text, _ in self._texts(prompt) if BREAK not in text)
        texts = list(dict.fromkeys(texts))
        encoded = self._tokenizer.encode_all(texts, add_special_tokens=False) if texts else []
        self._prefetched = dict(zip(texts, encoded, strict=True))

    def _texts(self, prompt: str | Pair) -> list[tuple[str, int]]:
        """Each as the tokenizer is to see it, and about how many tokens were left out of it."""
        given = [prompt] if isinstance(prompt, str) else prompt
        texts = [self._encoder.text_of(self._tokenizer, text) for text in given]
        if self._spec.prompt:
            texts[0] = self._spec.prompt + texts[0][0], texts[0][1]
        return [(text.lower(), cut) for text, cut in texts] if self._spec.lowercase else texts

    def encode(self, prompt: str | Pair) -> tuple[Encoded, int]:
        """Also returns how many last tokens have type 1."""
        frame = self._single if isinstance(prompt, str) else self._double
        pieces, cut = [], 0
        for text, unread in self._texts(prompt):
            pieces.append(self._prefetched.get(text) or self._tokenizer.encode_bare(text))
            cut += unread
        if (excess := sum(map(len, pieces)) - frame.room) > 0:
            pieces = self._truncated(pieces, frame.room, excess)
            cut += excess
        tokens = frame.parts[0] + pieces[0] + frame.parts[1]
        if frame is self._double:
            tokens += itertools.chain(pieces[1], frame.parts[2])
        if self._checks_ids:
            checked_ids("the prompt", tokens, self._encoder.embeddings)
        if not tokens:
            raise RequestError("the prompt has no tokens", "empty_prompt")
        typed = 0 if frame.typed is None else frame.typed + len(pieces[-1])
        return Encoded(array("i", tokens), 0, cut, None), typed

    def _truncated(self, pieces: list[list[int]], room: int, excess: int) -> list[list[int]]:
        """Of a pair, the longer text is cut first, until each has half of the room."""
        side, context = self._encoder.side, self._encoder.context
        if not side or room < len(pieces):
            raise self._encoder.too_long(
                f"the prompt has {context + excess:,} tokens, too many for"
            )
        kept = [room]
        if len(pieces) == 2:
            first, second = map(len, pieces)
            shorter = min(first, second, room // 2)
            kept = [room - shorter, shorter] if first > second else [shorter, room - shorter]
        return [
            piece[:count] if side == "right" else piece[len(piece) - count :]
            for piece, count in zip(pieces, kept, strict=True)
        ]
