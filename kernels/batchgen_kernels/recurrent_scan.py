"""The recurrence itself, a token at a time, in float32:

    S = decay * S
    S = S + outer(strength * (v - S @ k), k)    # Mamba 2 leaves out `- S @ k`
    output = S @ q

A row of S, the part that belongs to one element of v, never needs another row. So a program takes
a few rows of one head, keeps them in registers through a whole chunk, and stores them at its end.
Decoding is a chunk of one token and runs the same instructions, so it gives the same bits.

Decoding is bound by reading and writing S, and a prompt by arithmetic. To spend little of that on
sums between threads, the rows are held as a tuple of narrow slices. A product with q or k first
runs through the slices as a chain of multiply-adds inside each thread.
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
def _scan(
    q_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor, gates_ptr: tl.tensor,
    skip_ptr: tl.tensor, states_ptr: tl.tensor, chunks_ptr: tl.tensor, out_ptr: tl.tensor,
    STATE: tl.constexpr, CHANNELS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY: tl.constexpr,
    HEADS: tl.constexpr, VALUE: tl.constexpr, DELTA: tl.constexpr, LIMIT: tl.constexpr,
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
    row = tl.program_id(0) % BLOCKS * ROWS + tl.arange(0, ROWS)[:, None]
    inside, value = (row < VALUE) | (VALUE % ROWS == 0), head * VALUE + row
    matrix = _slices(states_ptr + source * STATE + value * KEY, inside & (source >= 0), KEY, SLICE)
    key = head // (HEADS // KEY_HEADS) * KEY

    for token in tl.range(first, first + count, num_stages=STAGES):
        k = _slices(k_ptr + token * CHANNELS + key, True, KEY, SLICE)
        q = _slices(q_ptr + token * CHANNELS + key, True, KEY, SLICE)
        v = tl.load(v_ptr + token * CHANNELS + value, inside, 0.0).to(tl.float32)
        change = tl.load(gates_ptr + (token * HEADS + head) * 4)  # decay - 1
        strength = tl.load(gates_ptr + (token * HEADS + head) * 4 + 1)
        if DELTA:
            known = _times(matrix, k)
            written = (v - tl.fma(known, change, known)) * strength
        else:
            written = v * strength
        updated = ()
        for index in tl.static_range(len(matrix)):
            old = matrix[index]
            if DELTA:
                new = tl.fma(written, k[index], tl.fma(old, change, old))
            else:  # Nothing here ever corrects an error, so spend an instruction to round S once.
                new = old + tl.fma(written, k[index], old * change)
            updated += (new,)  # type: ignore[assignment]
        matrix = updated
        out = _times(matrix, q)
        if DELTA:
            out *= KEY**-0.5
        if skip_ptr is not None:
            out = tl.fma(v, tl.load(skip_ptr + head), out)
        tl.store(out_ptr + token * (HEADS * VALUE) + value, out, inside)

    for index in tl.static_range(len(matrix)):
        column = index * SLICE + tl.arange(0, SLICE)[None, :]
        at = states_ptr + destination * STATE + value * KEY + column
        tl.store(at, matrix[index], inside & (column < KEY))


def scan(tensors: Tensors, delta: bool, limit: int) -> None:
    """Run the chunks of fewer than `limit` tokens."""
    _, heads, value_size = tensors.v.shape
    _scan[heads * triton.cdiv(value_size, _ROWS), len(tensors.chunks)](
        *tensors, *tensors.sizes(), delta, limit, _SLICE, _ROWS, _STAGES,
        num_warps=_WARPS, **launch_options(tensors.out.device),
    )  # fmt: skip
