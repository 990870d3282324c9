"""The recurrence of `recurrent_scan.py`, a tile of tokens at a time, on tensor cores.

Its rounding depends on where the tiles fall, so it serves only bfloat16 without batch
invariance. It is the chunkwise form of "Gated Delta Networks" (Yang, Kautz and Hatamizadeh, 2024).

Let the columns of Q, K and V be a tile's tokens, and S the matrix before them. Let d[i] be the
decay from the tile's start through token i, and D[j, i] that from token j to token i >= j. If U
holds what each token writes, then

    output = (S @ Q) * d + U @ (K.T @ Q * D)
    next S = S * d[-1] + (U * D[:, -1]) @ K.T

In Mamba 2, U is V * strength. Under the delta rule a token first subtracts what S and the tokens
before it already say about its key, which makes a triangular system:

    U @ (I + above_diagonal(K.T @ K * D * strength)) = (V - (S @ K) * d) * strength

One program takes some rows of one head's S through a whole chunk, so nothing but the output is
written to memory on the way.
"""

import triton
import triton.language as tl

from batchgen_kernels.arithmetic import INTERPRETED, dot
from batchgen_kernels.launch import launch_options, pdl_wait
from batchgen_kernels.recurrent_scan import Tensors

MIN_TOKENS = 16  # A shorter chunk is quicker a token at a time.
# Measured on an H100. Tiles of 64 tokens spill registers, and are slower on short chunks.
_TILE, _ROWS, _WARPS, _STAGES = 32, 64, 4, 2
_LANES = 32  # at most


@triton.jit
def _half(x: tl.tensor) -> tl.tensor:
    """`x` in float16. Before a `where`, Triton would round each number singly, on a slow unit."""
    if INTERPRETED:
        half = x.to(tl.float16)
    else:
        half = tl.inline_asm_elementwise(
            "cvt.rn.f16x2.f32 $0, $2, $1;", "=r,r,r", [x], tl.float16, True, 2
        )
    return half


@triton.jit
def _inverse(above: tl.tensor) -> tl.tensor:
    """The inverse of `I + above`, where `above` is read only above its diagonal.

    Blocks along the diagonal are inverted, and then joined in pairs until one is left:
    [[A, B], [0, C]] has the inverse [[A', -A' @ B @ C'], [0, C']]. No number here is far above one,
    so float16 has the range, and more digits than bfloat16.
    """
    TILE: tl.constexpr = above.shape[0]
    row, column = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    minus = _half(tl.where(row < column, -above, 0.0))
    inverse = tl.where(row == column, 1.0, tl.where(row ^ column == 1, minus, 0.0)).to(tl.float16)
    for level in tl.static_range(1, 7):
        if 1 << level < TILE:
            corners = _half(dot(dot(inverse, minus).to(tl.float16), inverse))
            inverse = tl.where((row ^ column) >> level == 1, corners, inverse)
    return inverse


@triton.jit(do_not_specialize=["chunks"])
def _scan_tiles(
    q_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor, gates_ptr: tl.tensor,
    skip_ptr: tl.tensor, states_ptr: tl.tensor, chunks_ptr: tl.tensor, out_ptr: tl.tensor,
    chunks: tl.tensor, STATE: tl.constexpr, CHANNELS: tl.constexpr, KEY_HEADS: tl.constexpr,
    KEY: tl.constexpr, HEADS: tl.constexpr, VALUE: tl.constexpr, DELTA: tl.constexpr,
    LEAST: tl.constexpr, TILE: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    BLOCKS: tl.constexpr = triton.cdiv(VALUE, ROWS)
    head = tl.program_id(0) // BLOCKS
    row = tl.program_id(0) % BLOCKS * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, max(16, triton.next_power_of_2(KEY)))[None, :]
    value, key = head * VALUE + row, head // (HEADS // KEY_HEADS) * KEY + column
    real_row, real_column = (row < VALUE) | (VALUE % ROWS == 0), column < KEY
    offset = tl.arange(0, TILE)

    # The long chunks are dealt in turn to a few lanes of programs. A program for every chunk would
    # cost a decoding step thousands of large programs that find nothing to do.
    chunk, turn = _long_chunk(chunks_ptr, chunks, tl.program_id(1), LEAST), tl.program_id(1)
    while chunk < chunks:
        chunk_ptr = chunks_ptr + 4 * chunk
        first, count = tl.load(chunk_ptr).to(tl.int64), tl.load(chunk_ptr + 1)
        source = tl.load(chunk_ptr + 2).to(tl.int64)
        inside = real_row & real_column
        matrix = tl.load(
            states_ptr + source * STATE + (value * KEY + column), inside & (source >= 0), 0.0
        )

        for start in tl.range(0, count, TILE, num_stages=STAGES):
            real, token = start + offset < count, first + start
            at = offset[:, None] * CHANNELS + key
            k = tl.load(k_ptr + token * CHANNELS + at, real[:, None] & real_column, 0.0)
            q = tl.load(q_ptr + token * CHANNELS + at, real[:, None] & real_column, 0.0)
            at = offset[None, :] * CHANNELS + value
            v = tl.load(v_ptr + token * CHANNELS + at, real[None, :] & real_row, 0.0)
            gate_ptr = gates_ptr + (token * HEADS + head) * 4 + offset * (HEADS * 4)
            strength = tl.load(gate_ptr + 1, real, 0.0)[None, :]
            log_decays = tl.load(gate_ptr + 2, real, 0.0)
            log_so_far, log_whole = tl.cumsum(log_decays), tl.sum(log_decays)
            so_far = tl.exp2(log_so_far)[None, :]
            between = tl.exp2(log_so_far[None, :] - log_so_far[:, None])
            between = tl.where(offset[:, None] <= offset[None, :], between, 0.0)

            scores = (dot(k, tl.trans(q)) * between).to(tl.bfloat16)
            if DELTA:
                inverse = _inverse(dot(k, tl.trans(k)) * between * strength)
                inverse = (inverse.to(tl.float32) * strength.T).to(tl.bfloat16)
            rounded = matrix.to(tl.bfloat16)
            if DELTA:
                news = tl.fma(dot(rounded, tl.trans(k)), -so_far, v.to(tl.float32))
                written = dot(news.to(tl.bfloat16), inverse)
            else:
                written = v * strength
            out = dot(written.to(tl.bfloat16), scores, dot(rounded, tl.trans(q)) * so_far)
            if DELTA:
                out *= KEY**-0.5
            if skip_ptr is not None:
                out += v * tl.load(skip_ptr + head)
            at = offset[None, :] * (HEADS * VALUE) + value
            tl.store(out_ptr + token * (HEADS * VALUE) + at, out, real[None, :] & real_row)
            lasting = written * tl.exp2(log_whole - log_so_far)[None, :]
            matrix = dot(lasting.to(tl.bfloat16), k, matrix * tl.exp2(log_whole))

        destination = tl.load(chunk_ptr + 3).to(tl.int64)
        tl.store(states_ptr + destination * STATE + (value * KEY + column), matrix, inside)
        turn += tl.num_programs(1)
        chunk = _long_chunk(chunks_ptr, chunks, turn, LEAST)


@triton.jit
def _long_chunk(
    chunks_ptr: tl.tensor, chunks: tl.tensor, rank: tl.tensor, LEAST: tl.constexpr
) -> tl.tensor:
    """The long chunk that has `rank` long ones before it, or a number past the last chunk."""
    found, seen = 0, 0
    for base in range(0, chunks, 512):
        chunk = base + tl.arange(0, 512)
        long = (tl.load(chunks_ptr + 4 * chunk + 1, chunk < chunks, 0) >= LEAST).to(tl.int32)
        found += tl.sum((seen + tl.cumsum(long) <= rank).to(tl.int32))
        seen += tl.sum(long)
    return found


def scan_tiles(tensors: Tensors, delta: bool) -> None:
    """Run the chunks of `MIN_TOKENS` or more."""
    (tokens, heads, value_size), chunks = tensors.v.shape, len(tensors.chunks)
    lanes = min(chunks, triton.cdiv(tokens, 128), _LANES)
    _scan_tiles[heads * triton.cdiv(value_size, _ROWS), lanes](
        *tensors, chunks, *tensors.sizes(), delta, MIN_TOKENS, _TILE, _ROWS, _STAGES,
        num_warps=_WARPS, **launch_options(tensors.out.device),
    )  # fmt: skip
