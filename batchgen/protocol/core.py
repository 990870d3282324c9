"""What passes between the front end and the engine core. All of it is plain data.

The front end turns a request into one `CoreRequest` for each sequence that must run. The core
answers each with one `CoreOutput`. Neither holds text, a tokenizer or a function.
"""

import enum
import functools
from array import array
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from batchgen.protocol.errors import RequestError
from batchgen.protocol.grammar import GrammarSpec, Phase, ReasoningFormat
from batchgen.protocol.request import FinishReason

NO_PENALTIES = (1, 0, 0)
MAX_BAD_WORD_TOKENS = 64


class Task(enum.Enum):
    GENERATE = enum.auto()  # Draw tokens after the prompt.
    SCORE = enum.auto()  # Report the logprobs of the prompt's own tokens, and draw none.
    POOL = enum.auto()  # Reduce the prompt's hidden states to one vector.


class StopRule(NamedTuple):
    """What ends an output before its `max_tokens`."""

    end_tokens: frozenset[int] = frozenset()
    strings: tuple[str, ...] = ()
    skip_special_tokens: bool = True  # whether the strings are looked for in text without them
    # If set, the strings count only after the reasoning, and the output begins in this phase.
    after: tuple[ReasoningFormat, Phase] | None = None
    ends_loops: bool = False


@dataclass(frozen=True, kw_only=True, eq=False)
class SamplingSettings:
    """How to draw tokens, with every default filled in. Equal requests share one."""

    stop: StopRule = StopRule()  # noqa: RUF009
    min_tokens: int = 0
    temperature: float = 0
    min_p: float = 0
    top_k: int = 0
    top_p: float = 1
    penalties: tuple[float, float, float] = NO_PENALTIES  # repetition, frequency and presence
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: tuple[int, ...] | None = None
    bad_words: tuple[tuple[int, ...], ...] = ()  # each of two tokens or more
    grammar: GrammarSpec | None = None
    logprobs: int | None = None  # how many of the likeliest tokens to report beside each drawn one

    @functools.cached_property
    def is_stateful(self) -> bool:
        """Whether each draw depends on the draws before it."""
        return self.grammar is not None or self.penalties != NO_PENALTIES or bool(self.bad_words)

    @functools.cached_property
    def changes_logits(self) -> bool:
        """Whether the sampler writes to the logits before it draws."""
        is_steered = self.logit_bias or self.allowed_token_ids or self.min_tokens
        return self.is_stateful or bool(is_steered)


class Scoring(NamedTuple):
    """Which of a prompt's tokens get logprobs."""

    start: int  # the first of them. All later ones do too.
    top: int = 0  # how many of the likeliest tokens to report beside each
    candidates: tuple[tuple[int, ...], ...] = ()  # for each position, more tokens to report


class PromptImage(NamedTuple):
    """An image in a prompt, ready for the vision tower."""

    digest: bytes  # of its pixels and its grid
    pixels: np.ndarray  # uint8 [tiles, 3, ...]
    grid: tuple[int, int]  # its rows and columns, of tiles or of tokens
    places: np.ndarray  # in the prompt: the placeholders that its features replace


class CoreRequest(Struct, frozen=True, gc=False):
    """One sequence to run."""

    task: Task
    prompt: "array[int]"
    adapter: int = 0  # 0 is the base model, and i + 1 is adapter i.
    scoring: Scoring | None = None
    is_sibling: bool = False  # whether it has the prompt of the one before it, which counts once
    # Only for `Task.GENERATE`:
    sampling: SamplingSettings = SamplingSettings()
    max_tokens: int = 0
    seed: int = 0  # a signed 64-bit key for its noise
    draft: "array[int] | None" = None  # a prediction of its output
    # Only for a program's calls:
    may_continue: bool = False  # whether a later request is likely to begin with this prompt
    is_follow_up: bool = False  # whether it must start soon, while its prefix is still cached
    images: tuple[PromptImage, ...] = ()  # for any task
    # Only for `Task.POOL`:
    pooled_span: tuple[int, int] = (0, 0)  # the first position to pool, and the one after the last
    second_length: int = 0  # how many last tokens have the type of a pair's second text


class CoreOutput(Struct, frozen=True, gc=False):
    """What came of one `CoreRequest`."""

    number: int  # of the request that it is part of
    place: int  # among that request's core requests
    outcome: FinishReason | RequestError
    tokens: "array[int]"  # those that were generated
    # Each is int32 [positions, 1 + top, 2]: for each position its own token and then the likeliest,
    # and for each of those the token and the bits of its float32 logprob.
    logprobs: bytes = b""
    prompt_logprobs: bytes = b""
    candidate_logprobs: bytes = b""  # float32, in the order of `Scoring.candidates`
    pooled: bytes = b""  # float32: an embedding before it is normalised, or a classifier's logits
