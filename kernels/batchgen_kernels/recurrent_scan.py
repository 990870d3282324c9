"""The recurrence itself, a token at a time, in float32:

    S = decay * S
    S = S + outer(strength * (v - S @ k), k)    # Mamba 2 leaves out `- S @ k`
    output = S @ q

A row of S, the part that belongs to one element of v, never needs another row. So a program takes
a few rows of one head, keeps them in registers through a whole chunk, and stores them at its end.
Decoding is a chunk of one token and runs the same instructions, so it gives the same bits.

A prompt is bound by arithmetic. To spend little of that on sums between threads, the rows are held
as a tuple of narrow slices. A product with q or k first runs through the slices as a chain of
multiply-adds inside each thread.

Decoding is bound by reading and writing S. So a decoded token stores only its update, which is a
hundredth of the size, and leaves it *pending*. Each chunk first applies the pending updates again,
with the same instructions, and S is written when there is no room for another.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from batchgen_kernels.arithmetic import ordered_sum
from batchgen_kernels.launch import launch_options, pdl_wait

_SLICE = 32  # keys. This decides the order of the sums.
_ROWS, _WARPS, _STAGES = 32, 2, 4  # These only change the speed, and were measured on an H100.


class Tensors(NamedTuple):
    q: torch.Tensor  # [tokens, key heads, key size]; q, k and v are columns of one tensor
    k: torch.Tensor
    v: torch.Tensor  # [tokens, value heads, value size]
    gates: torch.Tensor  # see `recurrent_inputs.convolve`
    skip: torch.Tensor | None  # float32 [value heads]; skip * v is added to the output
    states: torch.Tensor  # float32 [states, *]; a row starts with the heads' matrices
    chunks: torch.Tensor  # int32 [*, 4]: first token, tokens, source state or -1, destination
    out: torch.Tensor  # [tokens, values]

    def sizes(self) -> tuple[int, ...]:
        """The kernels' arguments from `STATE` to `VALUE`."""
        (_, key_heads, key_size), (_, heads, value_size) = self.q.shape, self.v.shape
        channels = 2 * key_heads * key_size + heads * value_size
        return self.states.stride(0), channels, key_heads, key_size, heads, value_size


@triton.jit
def _slices(ptr: tl.tensor, mask: tl.tensor, KEY: tl.constexpr, SLICE: tl.constexpr) -> tl.tuple:
    """Load [rows, KEY], given a pointer to each row, [rows, 1]."""
    slices = ()
    for start in tl.static_range(0, KEY, SLICE):
        column = start + tl.arange(0, SLICE)[None, :]
        slices += (tl.load(ptr + column, mask & (column < KEY), 0.0).to(tl.float32),)  # type: ignore[assignment]
    return slices


@triton.jit
def _times(matrix: tl.tuple, vector: tl.tuple) -> tl.tensor:
    total = matrix[0] * vector[0]
    for index in tl.static_range(1, len(matrix)):
        total = tl.fma(matrix[index], vector[index], total)
    return ordered_sum(total)[:, None]


@triton.jit
def _updated(
    matrix: tl.tuple, k: tl.tuple, written: tl.tensor, change: tl.tensor, DELTA: tl.constexpr
) -> tl.tuple:
    """decay * S + outer(written, k), where `change` is decay - 1."""
    updated = ()
    for index in tl.static_range(len(matrix)):
        old = matrix[index]
        if DELTA:
            new = tl.fma(written, k[index], tl.fma(old, change, old))
        else:  # Nothing here ever corrects an error, so spend an instruction to round S once.
            new = old + tl.fma(written, k[index], old * change)
        updated += (new,)  # type: ignore[assignment]
    return updated


@triton.jit
def _take_token(
    matrix: tl.tuple, q_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor, gates_ptr: tl.tensor,
    skip_ptr: tl.tensor, out_ptr: tl.tensor, inside: tl.tensor, KEY: tl.constexpr,
    DELTA: tl.constexpr, SLICE: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor]:  # fmt: skip
    """Store the token's output. Returns the new rows, and what was written to each."""
    k, q = _slices(k_ptr, True, KEY, SLICE), _slices(q_ptr, True, KEY, SLICE)
    v = tl.load(v_ptr, inside, 0.0).to(tl.float32)
    change, strength = tl.load(gates_ptr), tl.load(gates_ptr + 1)
    if DELTA:
        known = _times(matrix, k)
        written = (v - tl.fma(known, change, known)) * strength
    else:
        written = v * strength
    matrix = _updated(matrix, k, written, change, DELTA)
    out = _times(matrix, q)
    if DELTA:
        out *= KEY**-0.5
    if skip_ptr is not None:
        out = tl.fma(v, tl.load(skip_ptr), out)
    tl.store(out_ptr, out, inside)
    return matrix, written


@triton.jit
def _scan(
    q_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor, gates_ptr: tl.tensor,
    skip_ptr: tl.tensor, states_ptr: tl.tensor, chunks_ptr: tl.tensor, out_ptr: tl.tensor,
    counts_ptr: tl.tensor, updates_ptr: tl.tensor, STATE: tl.constexpr, CHANNELS: tl.constexpr,
    KEY_HEADS: tl.constexpr, KEY: tl.constexpr, HEADS: tl.constexpr, VALUE: tl.constexpr,
    DELTA: tl.constexpr, LIMIT: tl.constexpr, MAX_PENDING: tl.constexpr, UPDATE: tl.constexpr,
    SLICE: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    BLOCKS: tl.constexpr = triton.cdiv(VALUE, ROWS)
    chunk_ptr = chunks_ptr + 4 * tl.program_id(1)
    first, count = tl.load(chunk_ptr).to(tl.int64), tl.load(chunk_ptr + 1)
    source, destination = tl.load(chunk_ptr + 2).to(tl.int64), tl.load(chunk_ptr + 3).to(tl.int64)
    if (count == 0) | (count >= LIMIT):
        return

    head = tl.program_id(0) // BLOCKS
    first_row = tl.program_id(0) % BLOCKS * ROWS
    row = first_row + tl.arange(0, ROWS)[:, None]
    inside, value = (row < VALUE) | (VALUE % ROWS == 0), head * VALUE + row
    matrix = _slices(states_ptr + source * STATE + value * KEY, inside & (source >= 0), KEY, SLICE)
    key = head // (HEADS // KEY_HEADS) * KEY
    q_ptr += first * CHANNELS + key
    k_ptr += first * CHANNELS + key
    v_ptr += first * CHANNELS + value
    gates_ptr += (first * HEADS + head) * 4
    out_ptr += first * (HEADS * VALUE) + value
    if skip_ptr is not None:
        skip_ptr += head

    # An update is what was written to each value, then k, and then each head's change.
    k_at, change_at, pending = HEADS * VALUE + key, HEADS * VALUE + KEY_HEADS * KEY + head, 0
    if MAX_PENDING:
        own_count_ptr = counts_ptr + source * STATE + head * VALUE + first_row
        pending = tl.load(own_count_ptr, source >= 0, 0.0).to(tl.int32)
        for turn in range(pending):
            old_ptr = updates_ptr + source * STATE + turn * UPDATE
            k, change = _slices(old_ptr + k_at, True, KEY, SLICE), tl.load(old_ptr + change_at)
            matrix = _updated(matrix, k, tl.load(old_ptr + value, inside, 0.0), change, DELTA)

    defers = (count == 1) & (source == destination) & (pending < MAX_PENDING)
    if MAX_PENDING and defers:  # Programs that share k or the change all store the same numbers.
        _, written = _take_token(
            matrix, q_ptr, k_ptr, v_ptr, gates_ptr, skip_ptr, out_ptr, inside, KEY, DELTA, SLICE
        )
        new_ptr = updates_ptr + destination * STATE + pending * UPDATE
        column = tl.arange(0, triton.next_power_of_2(KEY))
        tl.store(new_ptr + value, written, inside)
        tl.store(new_ptr + k_at + column, tl.load(k_ptr + column, column < KEY), column < KEY)
        tl.store(new_ptr + change_at, tl.load(gates_ptr))
    else:
        for token in tl.range(0, count.to(tl.int64), num_stages=STAGES):
            at = token * CHANNELS
            matrix = _take_token(
                matrix, q_ptr + at, k_ptr + at, v_ptr + at, gates_ptr + token * (HEADS * 4),
                skip_ptr, out_ptr + token * (HEADS * VALUE), inside, KEY, DELTA, SLICE,
            )[0]  # fmt: skip
        for index in tl.static_range(len(matrix)):
            columns = index * SLICE + tl.arange(0, SLICE)[None, :]
            slice_ptr = states_ptr + destination * STATE + value * KEY + columns
            tl.store(slice_ptr, matrix[index], inside & (columns < KEY))
    if MAX_PENDING:
        tl.debug_barrier()  # Every thread has read the count.
        tl.store(counts_ptr + destination * STATE + value, tl.where(defers, pending + 1, 0), inside)


class Pending(NamedTuple):
    """Parts of `Tensors.states`."""

    counts: torch.Tensor  # [states, values]: how many updates each row of the matrices lacks
    updates: torch.Tensor  # [states, the most that may be pending, *]


def scan(tensors: Tensors, pending: Pending, delta: bool, limit: int | None) -> None:
    """With a `limit`, only shorter chunks run. The other kernel knows of no pending updates."""
    (_, heads, value_size), (_, max_pending, update_size) = tensors.v.shape, pending.updates.shape
    _scan[heads * triton.cdiv(value_size, _ROWS), len(tensors.chunks)](
        *tensors, *pending, *tensors.sizes(), delta, limit or 2**31 - 1,
        0 if limit else max_pending, update_size, _SLICE, _ROWS, _STAGES, num_warps=_WARPS,
        **launch_options(tensors.out.device),
    )  # fmt: skip
