"""One generation in progress, and how it is to be sampled."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from batchgen.data.errors import RequestError
from batchgen.data.request import FinishReason
from batchgen.scheduling.sequence import ScheduledSequence
from batchgen.text.grammars import Grammar, Matcher
from batchgen.text.stops import StopFilter

NO_PENALTIES = (1, 0, 0)


class SamplingMetadata(NamedTuple):
    """A request's sampling settings, with every default filled in. Its sequences share it."""

    max_tokens: int  # With 0, the prompt is only scored.
    stop_filter: StopFilter  # has the end tokens, and knows which others may complete a stop string
    completes_stop: Callable[["array[int]"], bool] | None = None  # by the last token
    ends_loops: bool = False
    min_tokens: int = 0
    temperature: float = 0
    min_p: float = 0
    top_k: int = 0
    top_p: float = 1
    repetition_penalty: float = 1
    frequency_penalty: float = 0
    presence_penalty: float = 0
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: tuple[int, ...] | None = None
    adapter: int = 0  # 0 is the base model, and i + 1 is adapter i
    grammar: Grammar | None = None
    logprobs: int | None = None  # how many of the likeliest tokens to report beside each drawn one
    scored_from: int | None = None  # the first token of the prompt to report on
    prompt_logprobs: int = 0  # how many of the likeliest tokens to report beside those
    candidates: tuple[tuple[int, ...], ...] = ()  # from `scored_from` on, more tokens to report

    @property
    def penalties(self) -> tuple[float, float, float]:
        return self.repetition_penalty, self.frequency_penalty, self.presence_penalty

    @property
    def is_stateful(self) -> bool:
        """Whether each draw depends on the draws before it."""
        return self.grammar is not None or self.penalties != NO_PENALTIES


@dataclass(eq=False, kw_only=True, slots=True)
class Sequence(ScheduledSequence):
    sampling: SamplingMetadata
    seed: int  # a signed 64-bit key for its noise
    is_first: bool = True  # among its request's sequences
    outcome: FinishReason | RequestError | None = None
    matcher: Matcher | None = None  # its place in its grammar, while it runs
    whole_prompt: "array[int]"  # `tokens` lacks the last of a prompt that is only scored
    # Rows of `runner.logprobs.LogprobsTable`, as bytes.
    prompt_logprobs: bytearray = field(default_factory=bytearray)
    output_logprobs: bytearray = field(default_factory=bytearray)
    candidate_logprobs: bytes = b""  # float32, in the order of `sampling.candidates`

    @property
    def output(self) -> "array[int]":
        return self.tokens[self.prompt_length :]


class SampledRows(NamedTuple):
    """The rows of a step's logits: one for each draw. A guess gives a sequence several."""

    slots: np.ndarray
    sequences: np.ndarray
    positions: np.ndarray  # of the token to be drawn, within its output

    def select(self, rows: np.ndarray | slice) -> "SampledRows":
        return SampledRows(self.slots[rows], self.sequences[rows], self.positions[rows])
