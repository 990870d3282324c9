"""Finds outputs that are stuck in a loop. Without `max_tokens` they would fill the context."""

from array import array

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

LOOP_TOKENS = 1024  # An output ends once a cycle has filled this many tokens.
MAX_CYCLE_TOKENS = 128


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
