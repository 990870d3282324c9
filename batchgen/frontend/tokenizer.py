"""A transformers tokenizer, with the few operations that generation needs."""

import functools
import itertools
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple

from batchgen.frontend.prompts.chat import ChatTemplate
from batchgen.frontend.prompts.control_tokens import BREAK, ControlTokens, with_breaks
from batchgen.protocol.conversation import has_images
from batchgen.protocol.defaults import Defaults
from batchgen.protocol.errors import RequestError
from batchgen.protocol.prompt import Chat
from batchgen.protocol.token_spelling import token_bytes, token_text

HUGE_TEXT = 2**17  # characters


class Piece(NamedTuple):
    """Some of an output's text. `token` is set if this is one token that has been kept apart."""

    text: str
    token: int | None = None


class Tokenizer:
    def __init__(
        self,
        inner: Any,
        template: str | None = None,
        variables: Mapping[str, Any] | None = None,
        defaults: Defaults | None = None,
        processor_template: Callable[[], str | None] = lambda: None,
        has_unrun_code: bool = False,
    ) -> None:
        self.inner = inner
        self.chat = ChatTemplate(
            inner, template, variables, defaults or Defaults(), processor_template, has_unrun_code
        )
        vocabulary = inner.get_vocab()
        self.size: int = max(vocabulary.values()) + 1
        # SentencePiece spells a character that it has no token for as one token for each byte.
        self._byte_tokens = [vocabulary.get(f"<0x{byte:02X}>") for byte in range(256)]
        self._byte_of = (
            {} if None in self._byte_tokens else {t: b for b, t in enumerate(self._byte_tokens)}
        )
        self.end_token: int | None = inner.eos_token_id
        added = inner.added_tokens_decoder.items()
        self.special: dict[str, int] = {t.content: index for index, t in added if t.special}
        self.silent = frozenset(self.special.values())
        # The added tokens that can mark a part of a reply, special or not, such as `</think>`.
        self.markup: dict[str, int] = {
            t.content: index for index, t in added if t.content.startswith(("<", "["))
        }
        self._added = {index: t.content for index, t in added}
        # Other added tokens are vocabulary, such as runs of spaces, unless the template has them.
        source = self.chat.text
        written = [text for text in self._added.values() if "<" in text and text in source]
        self._control = ControlTokens([*self.special, *self.markup, *written])
        self.encode_markup = functools.cache(self._encode_markup)
        self.spell = functools.cache(self._spelling)
        self._decode_context = functools.lru_cache(maxsize=256)(self._decode)  # Prompts end alike.
        self.unspaced = functools.cache(self._unspaced)
        self._shown_bytes = functools.cache(self._bytes_of)
        # By the prompt's identity: the prompt, its text and its tokens.
        self._prefetched: dict[int, tuple[str | Chat, str, list[int]]] = {}

    def prefetch(self, prompts: list[str | Chat]) -> None:
        """Encode these on all cores, for `prefetched`. One that fails is left for later."""
        self._prefetched = {}
        raw = [prompt for prompt in prompts if isinstance(prompt, str)]
        self._prefetch(raw, map(self._control.escape_cells, raw), add_special_tokens=True)
        chats = [prompt for prompt in prompts if isinstance(prompt, Chat)]
        rendered = self.chat.render_all([*map(self._control.escape_chat, chats)])
        self._prefetch(chats, map(with_breaks, rendered), add_special_tokens=False)

    def _prefetch(
        self, prompts: Sequence[str | Chat], texts: Iterable[str], add_special_tokens: bool
    ) -> None:
        usual = [
            (prompt, text)
            for prompt, text in zip(prompts, texts, strict=True)
            if 0 < len(text) < HUGE_TEXT and BREAK not in text
        ]
        if not usual:
            return
        encoded = self.encode_all([text for _, text in usual], add_special_tokens)
        for (prompt, text), tokens in zip(usual, encoded, strict=True):
            self._prefetched[id(prompt)] = prompt, text, self._unclosed(tokens, add_special_tokens)

    def encode_all(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        options = {"add_special_tokens": add_special_tokens, "return_attention_mask": False}
        if not self._is_plain("encode", "__call__"):
            return list(self.inner(texts, verbose=False, **options)["input_ids"])
        self.inner("", **options)  # This turns off any padding and truncation of the backend.
        encodings = self.inner.backend_tokenizer.encode_batch_fast(
            texts, add_special_tokens=add_special_tokens
        )
        return [encoding.ids for encoding in encodings]

    def _is_plain(self, *words: str) -> bool:
        """Whether transformers would only pass these calls on to the Rust tokenizer.

        That is so unless the tokenizer's own class has a method with one of `words` in its name.
        """
        from transformers import PreTrainedTokenizerFast

        classes = type(self.inner).__mro__
        if PreTrainedTokenizerFast not in classes:
            return False
        subclasses = classes[: classes.index(PreTrainedTokenizerFast)]
        return not any(word in name for one in subclasses for name in vars(one) for word in words)

    def prefetched(self, prompt: str | Chat) -> tuple[str, list[int]] | None:
        found = self._prefetched.pop(id(prompt), None)
        return found[1:] if found else None

    def text(self, prompt: str | Chat) -> str:
        """What to `encode`. It has a `BREAK` wherever a user's text spells a control token."""
        if isinstance(prompt, str):
            return self._control.escape_cells(prompt)
        return with_breaks(self.chat.render(self._control.escape_chat(prompt)))

    def adds_special_tokens(self, prompt: str | Chat, text: str) -> bool:
        """transformers' processors add BOS if the template has not, and its tokenizers never do."""
        if isinstance(prompt, str):
            return True
        start = self.inner.bos_token
        return has_images(prompt.messages) and not (start and text.startswith(start))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Special tokens are added only in front, as BOS is. A chat template writes its own."""
        first, *rest = text.split(BREAK)
        tokens = self.inner.encode(first, add_special_tokens=add_special_tokens, verbose=False)
        tokens = self._unclosed(tokens, add_special_tokens)
        return tokens + self._encode_after_breaks(rest) if rest else tokens

    def _encode_after_breaks(self, pieces: list[str]) -> list[int]:
        """Each is encoded behind a newline, since SentencePiece adds a space at a text's start."""
        for anchor in ("\n", "0"):  # The second is for tokenizers that merge or drop a newline.
            texts = [anchor, *(anchor + piece for piece in pieces)]
            alone, *encoded = self.inner(texts, add_special_tokens=False, verbose=False).input_ids
            if alone and all(tokens[: len(alone)] == alone for tokens in encoded):
                return [token for tokens in encoded for token in tokens[len(alone) :]]
        raise RequestError(
            "the text spells a control token, which this tokenizer cannot keep as text: remove it",
            "unsupported",
        )

    def encode_bare(self, text: str) -> list[int]:
        return self.encode(text, add_special_tokens=False)

    def _unclosed(self, tokens: list[int], has_special_tokens: bool) -> list[int]:
        return tokens[: -self._closing] if has_special_tokens and self._closing else tokens

    @functools.cached_property
    def _closing(self) -> int:
        """How many tokens follow every text. A tokenizer saved for training may add EOS."""
        added = self.inner("a", return_special_tokens_mask=True)["special_tokens_mask"]
        return int(added[::-1].index(0)) if 0 in added else 0

    def split(self, markup: str) -> list[str | int]:
        """The tokens of `markup` that are in some text, and the text between them."""
        parts = filter(None, self._any_markup.split(markup))
        return [self.markup.get(part, part) for part in parts]

    @functools.cached_property
    def _any_markup(self) -> re.Pattern[str]:
        longest_first = sorted(self.markup, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def _encode_markup(self, markup: str) -> tuple[int, ...]:
        """As in the middle of a text. At its start, SentencePiece would add a space."""
        tokens, before = [], len(self.encode_bare("\n"))
        for part in self.split(markup):
            tokens += [part] if isinstance(part, int) else self.encode_bare("\n" + part)[before:]
        return tuple(tokens)

    def as_json(self) -> str:
        return str(self.inner.backend_tokenizer.to_str())

    def _spelling(self, token: int) -> str:
        """A token's text in the middle of other text. Special tokens show."""
        if token >= self.size:
            return ""
        if token in self._byte_of:
            return token_text(bytes([self._byte_of[token]]))
        tokens, before = self._anchor
        text = _after(before, self._decode([*tokens, token]))
        if token not in self.silent and "\ufffd" not in text:
            return text
        piece: str = self.inner.convert_ids_to_tokens(token) or ""
        if token in self.silent:
            return piece
        if (alphabet := byte_alphabet()).keys() >= set(piece):
            return token_text(bytes(alphabet[letter] for letter in piece))
        return text

    @functools.cached_property
    def _anchor(self) -> tuple[list[int], str]:
        """Some tokens to spell others after, and their text."""
        tokens = self.encode_bare("a")
        return tokens, self._decode(tokens)

    def _unspaced(self, token: int) -> bytes:
        return token_bytes(self.spell(token)).replace(b" ", b"")

    def continuation(self, tokens: Sequence[int], start: int, end: int) -> str:
        """What tokens `start` to `end` add to the text of those before them.

        Decoded alone they could lose a leading space, or begin inside a character.
        """
        reach = 4
        while True:
            first = max(0, start - reach)
            before = self._decode_context(tuple(tokens[first:start]))
            if first == 0 or reach > 256 or before[:1] not in ("", "\ufffd"):
                break
            reach = reach + 1 if reach < 8 else 2 * reach
        return _after(before, self._decode(tokens[first:end]))

    def pieces(self, tokens: Sequence[int], start: int, apart: Set[int]) -> list[Piece]:
        """The text from `start` on, cut at the tokens in `apart`. Those show, even if special."""
        pieces, end = [], len(tokens)
        places = [i for i in range(start, end) if tokens[i] in apart] if apart else []
        for place in [*places, end]:
            if start < place:
                pieces.append(Piece(self.continuation(tokens, start, place)))
            if place < end:
                pieces.append(Piece(self._added[tokens[place]], tokens[place]))
            start = place + 1
        return pieces

    def _decode(self, tokens: Sequence[int]) -> str:
        if self._is_byte_level:  # The Rust decoder would convert each token's letters anew.
            return b"".join(map(self._shown_bytes, tokens)).decode(errors="replace")
        shown = list(itertools.filterfalse(self.silent.__contains__, tokens))
        if max(shown, default=0) >= self.size:
            shown = [token for token in shown if token < self.size]
        if not self._byte_of.keys().isdisjoint(shown):
            shown = self._mended(shown)
        return self._decoder(shown)

    @functools.cached_property
    def _is_byte_level(self) -> bool:
        """Whether a text is just its tokens' bytes, as with GPT-2, Qwen and Llama 3."""
        if self._byte_of or not self._is_plain("decode"):
            return False
        return type(self.inner.backend_tokenizer.decoder).__name__ == "ByteLevel"

    def _bytes_of(self, token: int) -> bytes:
        if token in self.silent or token >= self.size:
            return b""
        piece: str = self.inner.backend_tokenizer.id_to_token(token) or ""
        try:
            return bytes(map(byte_alphabet().__getitem__, piece))
        except KeyError:  # An added token may be plain text.
            return piece.encode()

    @functools.cached_property
    def _decoder(self) -> Callable[[list[int]], str]:
        """transformers takes as long to check its arguments as the Rust decoder takes to run."""
        if self._is_plain("decode"):
            return functools.partial(self.inner.backend_tokenizer.decode, skip_special_tokens=False)
        return functools.partial(self.inner.decode, clean_up_tokenization_spaces=False)

    def _mended(self, tokens: list[int]) -> list[int]:
        """The decoder would discard a whole run of byte tokens for one cut character."""
        mended: list[int] = []
        for is_bytes, run in itertools.groupby(tokens, self._byte_of.__contains__):
            if is_bytes:
                valid = bytes(self._byte_of[token] for token in run).decode(errors="replace")
                mended += (self._byte_tokens[byte] for byte in valid.encode())
            else:
                mended += run
        return mended


def _after(before: str, whole: str) -> str:
    if whole.startswith(before):
        return whole[len(before) :]
    return whole[len(os.path.commonprefix([before, whole])) :]  # noqa: RUF071


@functools.cache
def byte_alphabet() -> dict[str, int]:
    """The letters in which GPT-2's kind of vocabulary writes bytes.

    A visible character of Latin-1 stands for itself. The other bytes take those after it, in order.
    """
    visible = {chr(byte): byte for byte in range(ord("!"), 256) if chr(byte).isprintable()}
    others = (byte for byte in range(256) if chr(byte) not in visible)
    return visible | {chr(code): byte for code, byte in enumerate(others, 256)}
