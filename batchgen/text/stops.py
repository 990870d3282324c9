"""Stop strings. They are found in the text, since tokens can cut them anywhere."""

from collections.abc import Sequence

from batchgen.text.tokenizer import Tokenizer


class StopStrings:
    """One request's stop strings. One that ends within `min_tokens` tokens does not count."""

    def __init__(
        self, tokenizer: Tokenizer, strings: Sequence[str], prompt_length: int, min_tokens: int
    ) -> None:
        self._tokenizer, self._strings = tokenizer, strings
        self._prompt_length, self._min_tokens = prompt_length, min_tokens
        self._longest = max((len(string.encode()) for string in strings), default=0)

    def completed_by_last(self, tokens: Sequence[int]) -> bool:
        """Look at the last few tokens first, so that the cost does not grow with the text."""
        start, needed = len(tokens), self._longest + 4  # A token that shows is at least a byte.
        while needed and start > self._prompt_length:
            start -= 1
            needed -= tokens[start] not in self._tokenizer.silent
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
