"""Decides whether a drawn token ends its output.

A step's tokens are screened as an array, and Python looks only at the few that may be an end: an
end token, the last part of a stop string, the output's limit, or a time to look for a loop.
"""

import itertools
from array import array
from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from batchgen.frontend.replies.stops import UNKNOWN_TOKEN, StopFilter
from batchgen.protocol.core import CoreRequest, SamplingSettings, StopRule
from batchgen.protocol.request import FinishReason
from batchgen.scheduling.output import Fills

LOOP_TOKENS = 1024  # An output with no limit ends once a cycle has filled this many tokens.
MAX_CYCLE_TOKENS = 128
_NEVER = 2**62


class StopChecker:
    def __init__(self, slots: int, filter_for: Callable[[StopRule], StopFilter]) -> None:
        self._filter_for = filter_for
        self._filters = np.full(slots, None, object)
        self._filter_ids = np.zeros(slots, np.int64)
        self._next_loop_check = np.zeros(slots, np.int64)  # at this length
        self._latest_tokens = np.zeros(slots, np.int32)

    def fill_slots(self, fills: Fills) -> None:
        slots = fills.slots
        self._filters[slots] = filters = fills.setting(lambda s: self._filter_for(s.stop), object)
        self._filter_ids[slots] = [*map(id, filters)]
        self._latest_tokens[slots] = UNKNOWN_TOKEN
        self._next_loop_check[slots] = fills.prompt_lengths + fills.setting(_first_loop_check, int)

    def may_end(self, slots: np.ndarray, tokens: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Which draws `finish_reason` must see, besides those at their limits."""
        doubtful: np.ndarray = lengths >= self._next_loop_check[slots]
        previous = self._latest_tokens[slots]
        follows = np.flatnonzero(slots[1:] == slots[:-1])  # Draft tokens give a slot several draws.
        previous[follows + 1] = tokens[follows]
        self._latest_tokens[slots] = tokens  # The last of each slot's stays.
        filter_ids = self._filter_ids[slots]
        order = filter_ids.argsort(kind="stable")  # Most jobs have one filter for all their lines.
        edges = np.flatnonzero(np.diff(filter_ids[order])) + 1
        for start, end in itertools.pairwise([0, *edges.tolist(), len(order)]):
            rows = order[start:end]
            doubtful[rows] |= self._filters[slots[rows[0]]].may_stop(tokens[rows], previous[rows])
        return doubtful

    def finish_reason(
        self, slot: int, request: CoreRequest, tokens: "array[int]"
    ) -> FinishReason | None:
        """`tokens` are the prompt and the output so far."""
        sampling, prompt_length = request.sampling, len(request.prompt)
        generated = len(tokens) - prompt_length
        if tokens[-1] in sampling.stop.end_tokens:
            return "stop"
        if sampling.stop.strings and generated > sampling.min_tokens:
            strings = self._filters[slot].for_output(prompt_length, sampling.min_tokens)
            if strings.completed_by_last(tokens):
                return "stop"
        if sampling.stop.ends_loops and len(tokens) >= self._next_loop_check[slot]:
            if not (remaining := tokens_until_loop(tokens)):
                return "repetition"
            self._next_loop_check[slot] = len(tokens) + remaining
        return "length" if generated == request.max_tokens else None


def _first_loop_check(sampling: SamplingSettings) -> int:
    """After how many generated tokens."""
    return max(LOOP_TOKENS, sampling.min_tokens) if sampling.stop.ends_loops else _NEVER


def tokens_until_loop(tokens: "array[int]") -> int:
    """The fewest tokens to add before the last `LOOP_TOKENS` can all be one short cycle.

    It is 0 if they are already. So text that does not loop is checked once in about 900 tokens,
    and a loop still ends at the same token in any batch. There must be `LOOP_TOKENS` tokens.
    """
    recent = np.frombuffer(tokens[-LOOP_TOKENS:], np.int32)[::-1]  # the newest first
    padded = np.append(recent, np.full(MAX_CYCLE_TOKENS, -1, np.int32))
    earlier = sliding_window_view(padded, LOOP_TOKENS)[1:]  # Row i is shifted by i + 1 tokens.
    repeated = (earlier != recent).argmax(1)  # for each length of cycle, up to the first break
    filled = repeated + np.arange(1, MAX_CYCLE_TOKENS + 1)
    return LOOP_TOKENS - int(filled.max())
