"""Structured output. llguidance compiles a grammar, and says which tokens may come next."""

import functools
import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import llguidance
import llguidance.numpy
import numpy as np

from batchgen.data.constraints import Constraint
from batchgen.data.errors import RequestError, brief
from batchgen.text.tokenizer import Tokenizer

# Enough for indented JSON. With no cap, a model that likes whitespace never closes its object.
_WHITESPACE = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,40}"}
_STRICT = {"lenient": False, "coerce_one_of": False}
# Text with only one continuation would otherwise be forced as its usual tokens. If it spells an
# added token or the end token, those do not fit the grammar.
_NO_FORCING = '%llguidance {"no_forcing": true}\n'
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
        try:
            source = _NO_FORCING + _as_lark(constraint)
        except ValueError as error:
            return brief(error)
        start = llguidance.LLMatcher(self._tokens, source, log_level=0, limits=_LIMITS)
        trial = start.deep_copy()
        trial.compute_bitmask()  # This finds a grammar that nothing fits.
        return _problem(trial) or Grammar(start, -(-self._tokens.vocab_size // 32))


def _as_lark(constraint: Constraint) -> str:
    kind, text = constraint
    if kind == "regex":
        return f"start: /{llguidance.regex_to_lark(text)}/"
    if kind == "choice":  # One terminal, since a rule may have only 2,000 alternatives.
        choices = (json.dumps(choice, ensure_ascii=False) for choice in json.loads(text))
        return "start: CHOICE\nCHOICE: " + " | ".join(choices).replace("\x7f", "\\u007f")
    schema = json.loads(text, object_hook=_exact_constants)
    own = schema.get("x-guidance")
    options = _WHITESPACE | (own if isinstance(own, dict) else {}) | _STRICT
    return "start: %json " + json.dumps(schema | {"x-guidance": options})


def _exact_constants(node: dict[str, Any]) -> dict[str, Any]:
    """llguidance holds numbers as float64."""
    listed = node.get("enum")
    for value in [node.get("const"), *(listed if isinstance(listed, list) else ())]:
        if isinstance(value, int) and abs(value) > 2**53:
            raise ValueError(f"the constant {value} is too large to be exact. Make it a string.")
    return node


class Grammar(NamedTuple):
    start: llguidance.LLMatcher
    mask_words: int  # int32 numbers in a mask, which has a bit for each token


class Matcher:
    """One output's place in its grammar.

    Attributes:
        taken: how many tokens it has moved past.
        problem: why it could give no mask after those, if it could not.
    """

    def __init__(self, grammar: Grammar) -> None:
        self.parser, self.mask_words = grammar.start.deep_copy(), grammar.mask_words
        self.taken = 0
        self.problem: str | None = None


def advance(moves: Mapping[Matcher, int]) -> None:
    sound = [matcher for matcher in moves if not matcher.problem]
    for matcher in sound:
        matcher.taken += 1
    if sound:
        _threads().consume_token_par([(matcher.parser, moves[matcher]) for matcher in sound])


def fill_masks(masks: np.ndarray, matchers: Sequence[Matcher]) -> None:
    if matchers:
        rows = [(matcher.parser, row) for row, matcher in enumerate(matchers)]
        llguidance.numpy.fill_next_token_bitmask_par(_threads(), rows, masks)
    for matcher in matchers:
        matcher.problem = _problem(matcher.parser)


@functools.cache
def _threads() -> llguidance.LLExecutor:
    return llguidance.LLExecutor(4)  # A mask takes microseconds, so more threads only cost time.


def _problem(matcher: llguidance.LLMatcher) -> str | None:
    if not matcher.is_error():
        return None
    message = re.sub(r"\s+", " ", matcher.get_error()).removesuffix("<non-verbose/>").strip()
    return "no token fits it" if message.startswith("NoExtension") else message[:300]
