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
with the same instructions, and S is written when there is no room for another. Drafts always
stay pending, so that the next chunk can leave out those that were rejected.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from batchgen_kernels.arithmetic import ordered_sum
from batchgen_kernels.launch import launch_options, pdl_wait
from batchgen_kernels.recurrent_inputs import read_chunk

_SLICE = 32  # keys. This decides the order of the sums.
_ROWS, _WARPS, _STAGES = 32, 2, 4  # These only change the speed, and were measured on an H200.
_FEW_CHUNKS = 8  # So few leave SMs idle, unless programs take half the rows.


class Tensors(NamedTuple):
    q: torch.Tensor  # [tokens, key heads, key size]; q, k and v are columns of one tensor
    k: torch.Tensor
    v: torch.Tensor  # [tokens, value heads, value size]
    gates: torch.Tensor  # see `recurrent_inputs.convolve`
    skip: torch.Tensor | None  # float32 [value heads]; skip * v is added to the output
    states: torch.Tensor  # float32 [states, *]; a row starts with the heads' matrices
    chunks: torch.Tensor  # int32 [*, 6]: see `read_chunk`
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
    ends_ptr: tl.tensor, updates_ptr: tl.tensor, STATE: tl.constexpr, CHANNELS: tl.constexpr,
    KEY_HEADS: tl.constexpr, KEY: tl.constexpr, HEADS: tl.constexpr, VALUE: tl.constexpr,
    DELTA: tl.constexpr, HALF: tl.constexpr, UPDATE: tl.constexpr, SLICE: tl.constexpr,
    ROWS: tl.constexpr, STAGES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    BLOCKS: tl.constexpr = triton.cdiv(VALUE, ROWS)
    first, count, source, destination, drafts, rejected = read_chunk(chunks_ptr, tl.program_id(1))
    if count == 0:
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
    k_at, change_at = HEADS * VALUE + key, HEADS * VALUE + KEY_HEADS * KEY + head
    end = tl.load(ends_ptr + source * STATE + head * VALUE + first_row, source >= 0, 0) - rejected
    begin = end // HALF * HALF
    for place in range(begin, end):
        old_ptr = updates_ptr + source * STATE + place * UPDATE
        k, change = _slices(old_ptr + k_at, True, KEY, SLICE), tl.load(old_ptr + change_at)
        matrix = _updated(matrix, k, tl.load(old_ptr + value, inside, 0.0), change, DELTA)

    deferred = count
    if (source != destination) | (end + count >= begin + HALF):
        deferred, end = drafts, HALF - begin
        for token in tl.range(0, (count - drafts).to(tl.int64), num_stages=STAGES):
            at = token * CHANNELS
            matrix = _take_token(
                matrix, q_ptr + at, k_ptr + at, v_ptr + at, gates_ptr + token * (HEADS * 4),
                skip_ptr, out_ptr + token * (HEADS * VALUE), inside, KEY, DELTA, SLICE,
            )[0]  # fmt: skip
        for part in tl.static_range(len(matrix)):
            columns = part * SLICE + tl.arange(0, SLICE)[None, :]
            slice_ptr = states_ptr + destination * STATE + value * KEY + columns
            tl.store(slice_ptr, matrix[part], inside & (columns < KEY))

    column = tl.arange(0, triton.next_power_of_2(KEY))
    for token in range((count - deferred).to(tl.int64), count):
        at, gate_ptr = token * CHANNELS, gates_ptr + token * (HEADS * 4)
        whole_k, change = tl.load(k_ptr + at + column, column < KEY), tl.load(gate_ptr)
        matrix, written = _take_token(
            matrix, q_ptr + at, k_ptr + at, v_ptr + at, gate_ptr, skip_ptr,
            out_ptr + token * (HEADS * VALUE), inside, KEY, DELTA, SLICE,
        )  # fmt: skip
        new_ptr = updates_ptr + destination * STATE + end * UPDATE
        tl.store(new_ptr + value, written, inside)
        tl.store(new_ptr + k_at + column, whole_k, column < KEY)  # Others store the same numbers.
        tl.store(new_ptr + change_at, change)
        end += 1
    tl.debug_barrier()  # Every thread has read the old end.
    tl.store(ends_ptr + destination * STATE + value, end, inside)


class PendingUpdates(NamedTuple):
    """Parts of `Tensors.states`.

    The places for updates come in two halves, of which the first ends in a gap. Writing S moves a
    state to the other half, since a slower program may still be reading the one that it was in.
    """

    ends: torch.Tensor  # int32 [states, values]: the place after the last update that a row lacks
    updates: torch.Tensor  # [states, places, *]


def scan(tensors: Tensors, pending: PendingUpdates, delta: bool) -> None:
    (_, heads, value_size), (_, places, update_size) = tensors.v.shape, pending.updates.shape
    chunks, key_size = len(tensors.chunks), tensors.k.shape[2]
    registers = 128 if delta and key_size <= 128 else None  # so that eight programs share an SM
    rows = _ROWS if chunks > _FEW_CHUNKS else _ROWS // 2
    _scan[heads * triton.cdiv(value_size, rows), chunks](
        *tensors, *pending, *tensors.sizes(), delta, (places + 1) // 2, update_size, _SLICE, rows,
        _STAGES, num_warps=_WARPS, maxnreg=registers, **launch_options(tensors.out.device),
    )  # fmt: skip
