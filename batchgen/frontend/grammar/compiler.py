"""Structured output. llguidance compiles a grammar, and says which tokens may come next.

Reasoning is part of no grammar. While it lasts a `Matcher` has no parser, and forbids only the end
tokens, or all but the closing marker when the budget is spent. Then the answer's parser starts.
"""

import functools
import re
from collections.abc import Collection, Mapping, Sequence

import llguidance
import llguidance.numpy
import numpy as np

from batchgen.frontend.grammar import schemas
from batchgen.frontend.grammar.source import Shape, lark_of
from batchgen.frontend.prompts.encoder import needs_tokenizer
from batchgen.frontend.replies.reasoning import Markers, ReasoningTracker
from batchgen.frontend.tokenizer import Tokenizer
from batchgen.protocol.bitmask import bitmask, mask_words
from batchgen.protocol.constraints import Constraint
from batchgen.protocol.errors import RequestError, brief, shown
from batchgen.protocol.grammar import GrammarSpec, Phase

_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_CACHED_GRAMMARS = 256


class Grammars:
    """Compiles each distinct shape once, and is the sampler's `GrammarBackend`."""

    def __init__(self, tokenizer: Tokenizer | None, ends: Collection[int]) -> None:
        self._optional_tokenizer, self._ends = tokenizer, ends
        self._compiled = functools.lru_cache(maxsize=_CACHED_GRAMMARS)(self._compile)
        self._parser = functools.lru_cache(maxsize=_CACHED_GRAMMARS)(self._new_parser)
        self._markers = functools.cache(Markers)

    def source(self, shape: Shape) -> str:
        """The shape as a Lark grammar that is known to compile."""
        compiled = self._compiled(shape)
        if isinstance(compiled, RequestError):
            raise compiled.detached()
        return compiled

    def matcher(self, spec: GrammarSpec) -> "Matcher":
        rule, tokenizer = spec.reasoning, self._tokenizer
        tracker = rule and ReasoningTracker(rule, self._markers(tokenizer, rule.format))
        sources = spec.start, spec.answer, spec.call
        parsers = (self._parser(source) if source else None for source in sources)
        return Matcher(tokenizer.size, tracker, self._no_ends if spec.answer else None, *parsers)

    def advance(self, moves: Mapping["Matcher", int]) -> None:
        parsed = []
        for matcher, token in moves.items():
            if not matcher.problem:
                if matcher.parser:
                    parsed.append((matcher.parser, token))
                if matcher.tracker:
                    matcher.track(matcher.tracker, token)
        if parsed:
            _threads().consume_token_par(parsed)

    def fill_masks(self, masks: np.ndarray, matchers: Sequence["Matcher"]) -> None:
        if rows := [(one.parser, row) for row, one in enumerate(matchers) if one.parser]:
            llguidance.numpy.fill_next_token_bitmask_par(_threads(), rows, masks)
        for row, matcher in enumerate(matchers):
            if matcher.parser:
                matcher.problem = _problem(matcher.parser)
            else:
                masks[row] = matcher.reasoning_mask()

    @property
    def _tokenizer(self) -> Tokenizer:
        if not self._optional_tokenizer:
            raise needs_tokenizer("structured output")
        return self._optional_tokenizer

    @functools.cached_property
    def _tokens(self) -> llguidance.LLTokenizer:
        tokenizer = self._tokenizer
        if not self._ends:
            raise RequestError("structured output needs a model with an end token", "unsupported")
        try:
            return llguidance.LLTokenizer(tokenizer.as_json(), tokenizer.size, sorted(self._ends))
        except (AttributeError, ValueError) as error:
            message = f"structured output cannot use this tokenizer: {brief(error)}"
            raise RequestError(message, "unsupported") from None

    @functools.cached_property
    def _no_ends(self) -> np.ndarray:
        return ~bitmask(self._ends, self._tokenizer.size)

    def _new_parser(self, source: str) -> llguidance.LLMatcher:
        return llguidance.LLMatcher(self._tokens, source, log_level=0, limits=_LIMITS)

    def _compile(self, shape: Shape) -> str | RequestError:
        """Returns an error instead of raising it, so that errors are cached too."""
        if not shape.calls:
            name = shape.constraint.name if shape.constraint else "grammar"
            return self._attempt(shape, f"the {name}")
        # Each schema is tried alone first, so that an error names the schema that caused it.
        if shape.constraint:
            found = self._compiled(Shape(shape.constraint))
            if isinstance(found, RequestError):
                return found
        for name, parameters in shape.calls.functions:
            alone = Shape(Constraint("json", parameters))
            found = self._attempt(alone, f"the parameters of {shown(name)}")
            if isinstance(found, RequestError):
                return found
        return self._attempt(shape, "the tools")

    def _attempt(self, shape: Shape, subject: str) -> str | RequestError:
        tokenizer = self._tokenizer
        try:
            source = lark_of(shape, tokenizer)
        except (ValueError, RecursionError) as error:
            return RequestError(f"{subject} cannot be used: {brief(error)}", "invalid_grammar")
        trial = self._parser(source).deep_copy()
        trial.compute_bitmask()  # This finds a grammar that nothing fits.
        if not (problem := _problem(trial)):
            return source
        if shape.constraint and shape.constraint.kind == "json":
            problem = schemas.located(problem, schemas.for_llguidance(shape.constraint.text))
        return RequestError(f"{subject} cannot be used: {problem}", "invalid_grammar")


class Matcher:
    """One output's place in its grammar.

    Attributes:
        problem: llguidance's error, if it could not compute the next mask.
        restricts: whether the next token needs a mask.
    """

    def __init__(
        self,
        vocabulary: int,
        tracker: ReasoningTracker | None,
        no_ends: np.ndarray | None,
        start: llguidance.LLMatcher | None,
        answer: llguidance.LLMatcher | None,
        call: llguidance.LLMatcher | None,
    ) -> None:
        """`no_ends` is the mask for reasoning that an answer must follow."""
        self._vocabulary, self._no_ends = vocabulary, no_ends
        self._answer, self._call = answer, call
        self.parser, self.tracker = start and start.deep_copy(), tracker
        self.mask_words = mask_words(vocabulary)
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
                answer = self._call if tracker.is_in_call else self._answer
                self.parser = answer and answer.deep_copy()
        self._update()

    def reasoning_mask(self) -> np.ndarray | None:
        if self.tracker and self.tracker.forced:
            return bitmask(self.tracker.forced[:1], self._vocabulary)
        return self._no_ends if self.tracker else None

    def _update(self) -> None:
        self.restricts = self.parser is not None or self.reasoning_mask() is not None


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
