"""One generation in progress."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from batchgen.errors import RequestError
from batchgen.scheduling.sequence import Sequence


class Policy(NamedTuple):
    """A request's sampling settings, with every default filled in. Its samples share it."""

    max_tokens: int
    min_tokens: int
    temperature: float
    min_p: float
    top_k: int
    top_p: float
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    logit_bias: dict[int, float]
    adapter: int  # as in `Step.adapters`
    end_tokens: frozenset[int]
    # Whether the last of a sample's tokens has completed a stop string.
    completes_stop: Callable[["array[int]"], bool] | None


@dataclass(eq=False, kw_only=True)
class Sample(Sequence):
    policy: Policy
    prompt_length: int
    seed: int  # a signed 64-bit key for its noise
    is_first: bool = True  # among its request's samples
    row: int = 0  # where its awaited token lies among those that the last step sampled
    outcome: Literal["stop", "length"] | RequestError | None = None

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
