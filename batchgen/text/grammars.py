"""Structured output. llguidance compiles a grammar, and says which tokens may come next."""

import functools
import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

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

    def __init__(self, tokenizer: Tokenizer, ends: Collection[int]) -> None:
        if not ends:
            raise RequestError("structured output needs a model with an end token", "unsupported")
        try:
            self._tokens = llguidance.LLTokenizer(tokenizer.as_json(), tokenizer.size, sorted(ends))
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
        return _problem(start) or Grammar(start, -(-self._tokens.vocab_size // 32))


class Grammar(NamedTuple):
    start: llguidance.LLMatcher
    mask_words: int  # int32 numbers in a mask, which has a bit for each token


class Guide:
    """One output's place in its grammar.

    Attributes:
        taken: how many tokens it has moved past.
        problem: why it could give no mask after those, if it could not.
    """

    def __init__(self, grammar: Grammar) -> None:
        self.matcher, self.mask_words = grammar.start.deep_copy(), grammar.mask_words
        self.taken = 0
        self.problem: str | None = None


def advance(moves: Mapping[Guide, int]) -> None:
    sound = [guide for guide in moves if not guide.problem]
    for guide in sound:
        guide.taken += 1
    if sound:
        _threads().consume_token_par([(guide.matcher, moves[guide]) for guide in sound])


def fill_masks(masks: np.ndarray, guides: Sequence[Guide]) -> None:
    if guides:
        rows = [(guide.matcher, row) for row, guide in enumerate(guides)]
        llguidance.numpy.fill_next_token_bitmask_par(_threads(), rows, masks)
    for guide in guides:
        guide.problem = _problem(guide.matcher)


@functools.cache
def _threads() -> llguidance.LLExecutor:
    return llguidance.LLExecutor(4)  # A mask takes microseconds, so more threads only cost time.


def _problem(matcher: llguidance.LLMatcher) -> str | None:
    return re.sub(r"\s+", " ", matcher.get_error()).strip()[:300] if matcher.is_error() else None
