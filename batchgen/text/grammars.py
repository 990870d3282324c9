"""Structured output. llguidance compiles a grammar, and says which tokens may come next."""

import functools
import json
import re
from collections.abc import Collection, Sequence
from typing import Any

import llguidance
import llguidance.numpy
import numpy as np

from batchgen.constraints import Constraint
from batchgen.errors import RequestError, brief
from batchgen.text.tokenizer import Tokenizer

# Enough for indented JSON. With no cap, a model that likes whitespace never closes its object.
_JSON_OPTIONS: Any = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,40}"}
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


class Grammars:
    """Compiles each distinct constraint once."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, ends: Collection[int]) -> None:
        if not ends:
            raise RequestError("structured output needs a model with an end token", "unsupported")
        try:
            self._tokens = llguidance.LLTokenizer(
                tokenizer.as_json(), max(vocabulary, tokenizer.size), sorted(ends)
            )
        except (AttributeError, ValueError) as error:
            message = f"structured output cannot use this tokenizer: {brief(error)}"
            raise RequestError(message, "unsupported") from None
        self._compiled = functools.lru_cache(maxsize=256)(self._compile)

    def grammar(self, constraint: Constraint) -> "Grammar":
        compiled = self._compiled(constraint)
        if isinstance(compiled, str):
            raise RequestError(
                f"the {constraint.name} cannot be used: {compiled}", "invalid_grammar"
            )
        return compiled

    def _compile(self, constraint: Constraint) -> "Grammar | str":
        """Returns what is wrong, if anything is, so that this is remembered too."""
        kind, text = constraint
        try:
            if kind == "json":
                source = llguidance.LLMatcher.grammar_from_json_schema(text, _JSON_OPTIONS)
            elif kind == "regex":
                source = llguidance.LLMatcher.grammar_from_regex(text)
            else:
                choices = (json.dumps(choice, ensure_ascii=False) for choice in json.loads(text))
                source = llguidance.LLMatcher.grammar_from_lark("start: " + " | ".join(choices))
        except ValueError as error:
            return brief(error)
        start = llguidance.LLMatcher(self._tokens, source, log_level=0, limits=_LIMITS)
        return _problem(start) or Grammar(start, self._tokens.vocab_size)


class Grammar:
    def __init__(self, start: llguidance.LLMatcher, vocabulary: int) -> None:
        self.start, self.vocabulary = start, vocabulary

    def guide(self) -> "Guide":
        return Guide(self.start.deep_copy(), self.vocabulary)


class Guide:
    """One output's place in its grammar."""

    def __init__(self, matcher: llguidance.LLMatcher, vocabulary: int) -> None:
        self.matcher, self.vocabulary = matcher, vocabulary

    @property
    def problem(self) -> str | None:
        """Why the grammar could not be followed, if it could not."""
        return _problem(self.matcher)


def next_masks(guides: Sequence[Guide], tokens: Sequence[int | None]) -> np.ndarray:
    """Move each guide past its token. Returns int32 [guides, *], with a bit for each token."""
    pairs = zip(guides, tokens, strict=True)
    if moves := [(guide.matcher, token) for guide, token in pairs if token is not None]:
        _threads().consume_token_par(moves)
    masks = np.empty(
        llguidance.numpy.get_bitmask_shape(len(guides), guides[0].vocabulary), np.int32
    )
    rows = [(guide.matcher, row) for row, guide in enumerate(guides)]
    llguidance.numpy.fill_next_token_bitmask_par(_threads(), rows, masks)
    return masks


@functools.cache
def _threads() -> llguidance.LLExecutor:
    return llguidance.LLExecutor()


def _problem(matcher: llguidance.LLMatcher) -> str | None:
    return re.sub(r"\s+", " ", matcher.get_error()).strip()[:300] if matcher.is_error() else None
