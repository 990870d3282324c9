"""Attention's arithmetic: the online softmax of some rows, a tile of keys at a time.

Scores are in base 2, so a key's weight is `2 ** (score - top)`. A tile or a state that holds no
visible key changes no bit of another state.

Precision. In float32, queries, keys, weights and values are each two float16 halves and a scale
(`two_halves`), so a matrix product is three on tensor cores. Those scales are powers of two, and
round nothing. The softmax itself is float32 for every type.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from batchgen_kernels.arithmetic import dot, dot_halves, half_scale, halves, ordered_sum
from batchgen_kernels.fp8_cache import even_and_odd

NOTHING = tl.constexpr(float("-inf"))
LOG2_E = tl.constexpr(1.4426950408889634)
# A row's total is kept as 8 partial sums. That is how tensor cores deal a row out to threads, so
# adding a tile to them needs no exchange, and has one order for every shape of tile.
LANES = tl.constexpr(8)


class State(NamedTuple):
    top: Any  # [rows]: the largest score so far
    totals: Any  # [rows, LANES]: the sum of the weights
    weighted: Any  # [rows, size]: the weighted sum of the values, divided by `unit`
    unit: Any  # [rows]: a power of two, or the scale of an FP8 cache's values


@triton.jit
def empty_state(ROWS: tl.constexpr, BLOCK_D: tl.constexpr) -> State:
    top, unit = tl.full((ROWS,), NOTHING, tl.float32), tl.full((ROWS,), 1.0, tl.float32)
    totals, values = tl.zeros((ROWS, LANES), tl.float32), tl.zeros((ROWS, BLOCK_D), tl.float32)
    return State(top, totals, values, unit)


@triton.jit
def finite(top: tl.tensor) -> tl.tensor:
    """A maximum that is safe to subtract, also for a row that has seen no key yet."""
    return tl.where(top == NOTHING, 0.0, top)


@triton.jit
def add_tile(state: State, scores: tl.tensor, row_scale: tl.tensor, v: tl.tuple) -> State:
    """Add the values `v` of keys whose scores are `scores * row_scale`."""
    top = tl.maximum(state.top, tl.max(scores, 1) * row_scale)
    decay = tl.exp2(state.top - finite(top))
    weights = tl.exp2(tl.fma(scores, row_scale[:, None], -finite(top)[:, None]))
    if len(v) == 1:
        unit = state.unit
        weighted = dot(weights.to(v[0].dtype), v[0], state.weighted * decay[:, None])
    elif len(v) == 2:
        unit, narrow = state.unit, weights.to(tl.float16)
        even, odd = even_and_odd(state.weighted * decay[:, None])
        weighted = tl.interleave(dot(narrow, v[0], even), dot(narrow, v[1], odd))
    else:
        # Each value's scale moves to its weight. The row's unit follows the largest of those, so a
        # huge value costs the others digits only if it counts.
        value_scale = tl.minimum(tl.abs(v[2]), 2.0**113)  # An unwritten one may be NaN.
        scaled, old_unit = weights * value_scale[None, :], decay * state.unit
        unit, inverse = half_scale(tl.maximum(tl.max(scaled, 1), old_unit * 2.0**14))
        high, low = halves(scaled * inverse[:, None])
        # The tensor core's accumulator truncates, so the running sum stays outside it.
        product = dot_halves(high, low, v[0], v[1])
        weighted = tl.fma(state.weighted, (old_unit * inverse)[:, None], product)
    for _ in tl.static_range(4):
        if weights.shape[1] > LANES:
            weights = tl.sum(tl.reshape(weights, (weights.shape[0], 2, weights.shape[1] // 2)), 1)
    return State(top, tl.fma(state.totals, decay[:, None], weights), weighted, unit)


@triton.jit
def merge(left: State, right: State) -> State:
    top = tl.maximum(left.top, right.top)
    a, b = tl.exp2(left.top - finite(top)), tl.exp2(right.top - finite(top))
    totals = tl.fma(left.totals, a[:, None], right.totals * b[:, None])
    a, b = a * left.unit, b * right.unit
    values = tl.fma(left.weighted, a[:, None], right.weighted * b[:, None])
    return State(top, totals, values, tl.full(top.shape, 1.0, tl.float32))


@triton.jit
def result(state: State, sinks_ptr: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Attention's output. A row that has seen no key gets zeros."""
    total = ordered_sum(state.totals)
    if sinks_ptr is not None:
        total += tl.exp2(tl.fma(tl.load(sinks_ptr + head), LOG2_E, -finite(state.top)))
    inverse = tl.div_rn(1.0, tl.where(state.top == NOTHING, 1.0, total))
    return state.weighted * state.unit[:, None] * inverse[:, None]


@triton.jit
def state_places(
    states_ptr: tl.tensor, at: tl.tensor, BLOCK_D: tl.constexpr, COLUMNS: tl.constexpr
) -> State:
    """Pointers to the stored states `at`, and to the first `COLUMNS` of their weighted sums."""
    first = at * (BLOCK_D + 2 * LANES)
    weighted = states_ptr + (first[:, None] + tl.arange(0, COLUMNS)[None, :])
    totals = states_ptr + BLOCK_D + (first[:, None] + tl.arange(0, LANES)[None, :])
    top = states_ptr + BLOCK_D + LANES + first
    return State(top, totals, weighted, top + 1)


@triton.jit
def load_state(states_ptr: tl.tensor, at: tl.tensor, BLOCK_D: tl.constexpr) -> State:
    place = state_places(states_ptr, at, BLOCK_D, BLOCK_D)
    top, unit = tl.load(place.top), tl.load(place.unit)
    return State(top, tl.load(place.totals), tl.load(place.weighted), unit)


@triton.jit
def store_state(states_ptr: tl.tensor, at: tl.tensor, state: State, live: tl.tensor) -> None:
    place = state_places(states_ptr, at, state.weighted.shape[1], state.weighted.shape[1])
    tl.store(place.top, state.top, live)
    tl.store(place.totals, state.totals, live[:, None])
    tl.store(place.weighted, state.weighted, live[:, None])
    tl.store(place.unit, state.unit, live)


def state_size(block_d: int) -> int:
    """The float32 numbers that a stored state takes, with a gap to keep them aligned."""
    return block_d + 2 * int(LANES.value)
