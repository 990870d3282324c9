"""Structured output. llguidance compiles a grammar, and says which tokens may come next.

Reasoning is part of no grammar. While it lasts a `Matcher` has no parser, and forbids only the end
tokens, or all but the closing marker when the budget is spent. Then the answer's parser starts.
"""

import functools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import llguidance
import llguidance.numpy
import numpy as np

from batchgen.data.constraints import Constraint
from batchgen.data.errors import RequestError, brief, shown
from batchgen.text import schemas
from batchgen.text.grammar_source import Shape, lark_of
from batchgen.text.reasoning import Phase, ReasoningRule, ReasoningTracker
from batchgen.text.tokenizer import Tokenizer

_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


def bitmask(tokens: Collection[int], vocabulary: int) -> np.ndarray:
    """int32 words with a bit for each token, set for these."""
    bits = np.zeros(mask_words(vocabulary) * 32, bool)
    bits[list(tokens)] = True
    return np.packbits(bits, bitorder="little").view(np.int32)


def mask_words(vocabulary: int) -> int:
    return -(-vocabulary // 32)


class Grammars:
    """Compiles each distinct shape once. `no_ends` is the mask that forbids the end tokens."""

    def __init__(self, tokenizer: Tokenizer, ends: Collection[int]) -> None:
        if not ends:
            raise RequestError("structured output needs a model with an end token", "unsupported")
        try:
            self._tokens = llguidance.LLTokenizer(tokenizer.as_json(), tokenizer.size, sorted(ends))
        except (AttributeError, ValueError) as error:
            message = f"structured output cannot use this tokenizer: {brief(error)}"
            raise RequestError(message, "unsupported") from None
        self._tokenizer, self.no_ends = tokenizer, ~bitmask(ends, tokenizer.size)
        self._compiled = functools.lru_cache(maxsize=256)(self._compile)

    def parser(self, shape: Shape) -> llguidance.LLMatcher:
        compiled = self._compiled(shape)
        if isinstance(compiled, str):
            raise RequestError(compiled, "invalid_grammar")
        return compiled

    def _compile(self, shape: Shape) -> llguidance.LLMatcher | str:
        """Returns an error's message instead of raising, so that errors are cached too."""
        if not shape.calls:
            name = shape.constraint.name if shape.constraint else "grammar"
            return self._attempt(shape, f"the {name}")
        # Each schema is tried alone first, so that an error names the schema that caused it.
        if shape.constraint and isinstance(fault := self._compiled(Shape(shape.constraint)), str):
            return fault
        for name, parameters in shape.calls.functions:
            alone = Shape(Constraint("json", parameters))
            if isinstance(fault := self._attempt(alone, f"the parameters of {shown(name)}"), str):
                return fault
        return self._attempt(shape, "the tools")

    def _attempt(self, shape: Shape, subject: str) -> llguidance.LLMatcher | str:
        try:
            source = lark_of(shape, self._tokenizer)
        except (ValueError, RecursionError) as error:
            return f"{subject} cannot be used: {brief(error)}"
        start = llguidance.LLMatcher(self._tokens, source, log_level=0, limits=_LIMITS)
        trial = start.deep_copy()
        trial.compute_bitmask()  # This finds a grammar that nothing fits.
        if not (problem := _problem(trial)):
            return start
        if shape.constraint and shape.constraint.kind == "json":
            problem = schemas.located(problem, schemas.for_llguidance(shape.constraint.text))
        return f"{subject} cannot be used: {problem}"


class Grammar(NamedTuple):
    """What restricts a request's outputs. With no parsers, it is only a budget for reasoning."""

    vocabulary: int
    start: llguidance.LLMatcher | None  # for the first token, unless the prompt is in its reasoning
    reasoning: ReasoningRule | None = None
    answer: llguidance.LLMatcher | None = None  # for the first token after the reasoning
    no_ends: np.ndarray | None = None  # the mask for reasoning that an answer must follow
    call: llguidance.LLMatcher | None = None  # for a call that was opened inside the reasoning


class Matcher:
    """One output's place in its grammar.

    Attributes:
        taken: how many tokens it has moved past.
        problem: llguidance's error, if it could not compute the next mask.
        restricts: whether the next token needs a mask.
    """

    def __init__(self, grammar: Grammar) -> None:
        self._grammar, self.mask_words = grammar, mask_words(grammar.vocabulary)
        self.parser = grammar.start and grammar.start.deep_copy()
        self.tracker = grammar.reasoning and ReasoningTracker(grammar.reasoning)
        self.taken = 0
        self.problem: str | None = None
        self._update()

    def track(self, tracker: ReasoningTracker, token: int) -> None:
        was_reasoning = tracker.phase is Phase.REASONING
        tracker.take(token)
        if tracker.phase is Phase.REASONING:
            self.parser = None
        elif tracker.phase is Phase.ANSWER:
            self.tracker = None
            if was_reasoning:
                answer = self._grammar.call if tracker.is_in_call else self._grammar.answer
                self.parser = answer and answer.deep_copy()
        self._update()

    def reasoning_mask(self) -> np.ndarray | None:
        if self.tracker and self.tracker.forced:
            return bitmask(self.tracker.forced[:1], self._grammar.vocabulary)
        return self._grammar.no_ends if self.tracker else None

    def _update(self) -> None:
        self.restricts = self.parser is not None or self.reasoning_mask() is not None


def advance(moves: Mapping[Matcher, int]) -> None:
    parsed = []
    for matcher, token in moves.items():
        if not matcher.problem:
            matcher.taken += 1
            if matcher.parser:
                parsed.append((matcher.parser, token))
            if matcher.tracker:
                matcher.track(matcher.tracker, token)
    if parsed:
        _threads().consume_token_par(parsed)


def fill_masks(masks: np.ndarray, matchers: Sequence[Matcher]) -> None:
    """Write a row of `masks` for each matcher. `restricts` must be true for all of them."""
    if rows := [(matcher.parser, row) for row, matcher in enumerate(matchers) if matcher.parser]:
        llguidance.numpy.fill_next_token_bitmask_par(_threads(), rows, masks)
    for row, matcher in enumerate(matchers):
        if matcher.parser:
            matcher.problem = _problem(matcher.parser)
        else:
            masks[row] = matcher.reasoning_mask()


@functools.cache
def _threads() -> llguidance.LLExecutor:
    return llguidance.LLExecutor(4)  # A mask takes microseconds, so more threads only cost time.


def _problem(matcher: llguidance.LLMatcher) -> str | None:
    """llguidance's message, without the place in a source that the user has never seen."""
    if not matcher.is_error():
        return None
    message = re.split(r"\n +\d+ \| ", matcher.get_error())[0]
    message = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", message)
    message = re.sub(r"\s+", " ", message).removesuffix("<non-verbose/>").strip()
    return "no token fits it" if message.startswith("NoExtension") else message[:300]
