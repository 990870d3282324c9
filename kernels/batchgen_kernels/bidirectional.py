"""An encoder's attention: every token sees its whole sequence, and there is no cache.

Sequences lie end to end in `qkv`, [tokens, 3, heads, size]. One program takes one head and a block
of `ROWS` queries of one sequence, and walks that sequence's keys from left to right.

Blocks and tiles are counted from a sequence's own start, and have one shape. So a sequence gets the
same bits wherever it lies, and whatever lies beside it. `softmax` describes the precision.
"""

import torch
import triton
import triton.language as tl

from batchgen_kernels import launch
from batchgen_kernels.arithmetic import dot, dot_halves, two_halves
from batchgen_kernels.launch import launch_options, pdl_wait
from batchgen_kernels.softmax import LOG2_E, NOTHING, add_tile, empty_state, result

_MAX_NARROW_BYTES = 256  # of a head whose tiles fit in Hopper's shared memory twice


@triton.jit
def _load(
    head_ptr: tl.tensor, token: tl.tensor, is_real: tl.tensor, cos_ptr: tl.tensor,
    sin_ptr: tl.tensor, STRIDE: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One head of some tokens, [tokens, BLOCK_D], rotated if there are angles."""
    column = tl.arange(0, BLOCK_D)[None, :]
    live = is_real[:, None] & (column < DIM)
    at = head_ptr + token[:, None] * STRIDE
    x = tl.load(at + column, live, 0.0)
    if cos_ptr is not None:
        HALF: tl.constexpr = DIM // 2
        partner = tl.load(at + (column + HALF) % DIM, live, 0.0).to(tl.float32)
        angle = token[:, None] * HALF + column % HALF
        cos, sin = tl.load(cos_ptr + angle, live, 0.0), tl.load(sin_ptr + angle, live, 0.0)
        x = (x.to(tl.float32) * cos + partner * tl.where(column < HALF, -sin, sin)).to(x.dtype)
    return x


@triton.jit
def _attend_both_ways(
    qkv_ptr: tl.tensor, blocks_ptr: tl.tensor, cos_ptr: tl.tensor, sin_ptr: tl.tensor,
    bias_ptr: tl.tensor, out_ptr: tl.tensor, scale: tl.tensor, WINDOW: tl.constexpr,
    REACH: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    WIDTH: tl.constexpr = HEADS * DIM
    IS_FLOAT32: tl.constexpr = qkv_ptr.dtype.element_ty == tl.float32
    block, head = blocks_ptr + tl.program_id(0) // HEADS * 3, tl.program_id(0) % HEADS
    first_token, length = tl.load(block).to(tl.int64), tl.load(block + 1)
    first_row = tl.load(block + 2)
    query, q_ptr = first_row + tl.arange(0, ROWS), qkv_ptr + head * DIM

    q = _load(q_ptr, first_token + query, query < length, cos_ptr, sin_ptr, 3 * WIDTH, DIM, BLOCK_D)
    if IS_FLOAT32:
        q, q_low, q_scale = two_halves(q * scale)
    else:
        q_scale = tl.full((ROWS,), scale, tl.float32)

    begin, end = 0, length
    if WINDOW is not None:
        begin = tl.maximum(first_row - WINDOW, 0)
        end = tl.minimum(first_row + ROWS + WINDOW, length)
    state = empty_state(ROWS, BLOCK_D)
    for start in range(begin, end, KEYS):
        key = start + tl.arange(0, KEYS)
        token, is_real = first_token + key, key < length
        k = _load(q_ptr + WIDTH, token, is_real, cos_ptr, sin_ptr, 3 * WIDTH, DIM, BLOCK_D)
        v = _load(q_ptr + 2 * WIDTH, token, is_real, None, None, 3 * WIDTH, DIM, BLOCK_D)
        if IS_FLOAT32:
            k_high, k_low, k_scale = two_halves(k)
            scores = dot_halves(q, q_low, k_high.T, k_low.T) * k_scale[None, :]
            values = two_halves(v)
        else:
            scores, values = dot(q, k.T), (v,)

        distance, row_scale = key[None, :] - query[:, None], q_scale
        if bias_ptr is not None:
            place = tl.minimum(tl.maximum(distance, -REACH), REACH) + REACH
            bias = tl.load(bias_ptr + head * (2 * REACH + 1) + place)
            scores = scores * q_scale[:, None] + bias * LOG2_E
            row_scale = tl.full((ROWS,), 1.0, tl.float32)
        if WINDOW is not None:
            scores = tl.where(tl.abs(distance) <= WINDOW, scores, NOTHING)
        state = add_tile(state, tl.where(is_real[None, :], scores, NOTHING), row_scale, values)

    column = tl.arange(0, BLOCK_D)[None, :]
    at = out_ptr + (first_token + query)[:, None] * WIDTH + head * DIM + column
    tl.store(at, result(state, None, head), (query < length)[:, None] & (column < DIM))


def _tiles(capability: int, head_bytes: int) -> tuple[int, int]:
    """The keys in a tile, and the tiles in flight. Other GPUs have less shared memory."""
    keys = 64 if capability == 90 else 32
    return keys, 2 if head_bytes <= _MAX_NARROW_BYTES else 1


def attention(
    qkv: torch.Tensor,
    blocks: torch.Tensor,
    rows: int,
    angles: tuple[torch.Tensor, torch.Tensor] | None,
    window: int | None,
    bias: torch.Tensor | None,
) -> torch.Tensor:
    """See `Ops.attend_bidirectional`. Each of `blocks` stands for up to `rows` queries."""
    tokens, _, heads, size = qkv.shape
    out = qkv.new_empty((tokens, heads * size))
    block_d = max(16, triton.next_power_of_2(size))
    capability = launch.device_properties(qkv.device).capability
    keys, stages = _tiles(capability, block_d * qkv.itemsize)
    _attend_both_ways[(len(blocks) * heads,)](
        qkv, blocks, *(angles or (None, None)), bias, out, size**-0.5 * LOG2_E.value, window,
        None if bias is None else bias.shape[1] // 2, heads, size, block_d, rows, keys,
        num_warps=4, num_stages=stages, **launch_options(qkv.device),
    )  # fmt: skip
    return out
