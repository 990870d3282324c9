"""One generation in progress."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from batchgen.data.errors import RequestError
from batchgen.data.request import FinishReason
from batchgen.scheduling.sequence import ScheduledSequence
from batchgen.text.grammars import Grammar, Matcher


class LogprobsArrays(NamedTuple):
    """[positions, 1 + K]: each position's own token, and then the K likeliest."""

    tokens: np.ndarray
    logprobs: np.ndarray


class SamplingMetadata(NamedTuple):
    """A request's sampling settings, with every default filled in. Its sequences share it."""

    max_tokens: int  # With 0, the prompt is only scored.
    min_tokens: int
    temperature: float
    min_p: float
    top_k: int
    top_p: float
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    logit_bias: dict[int, float]
    adapter: int  # as in `ForwardBatch.lora_ids`
    end_tokens: frozenset[int]
    # Whether the last of a sequence's tokens has completed a stop string.
    completes_stop: Callable[["array[int]"], bool] | None
    grammar: Grammar | None
    logprobs: int | None  # K for the output's tokens, or None for no reports
    scored_from: int | None  # the first token of the prompt to report on
    prompt_logprobs: int  # K for those


@dataclass(eq=False, kw_only=True)
class Sequence(ScheduledSequence):
    sampling: SamplingMetadata
    prompt_length: int
    seed: int  # a signed 64-bit key for its noise
    is_first: bool = True  # among its request's sequences
    row: int = 0  # where its awaited token lies among those that the last step sampled
    outcome: FinishReason | RequestError | None = None
    matcher: Matcher | None = None  # made when its first token is drawn
    scored: "array[int]"  # the whole prompt, even if its last token is not run
    prompt_logprobs: list[LogprobsArrays] = field(default_factory=list)
    output_logprobs: list[LogprobsArrays] = field(default_factory=list)

    @property
    def generated(self) -> int:
        """Awaited tokens included."""
        return self.length - self.prompt_length

    def references(self, start: int, end: int) -> "array[int]":
        """Tokens `start` to `end`. One that is still on the device appears as `-1 - row`."""
        tokens = self.tokens[start:end]
        if end > len(self.tokens):
            tokens.append(-1 - self.row)
        return tokens
