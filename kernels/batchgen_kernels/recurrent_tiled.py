"""The recurrence of `recurrent_scan.py`, a tile of tokens at a time, on tensor cores.

It serves bfloat16, and is the chunkwise form of "Gated Delta Networks" (Yang, Kautz and
Hatamizadeh, 2024).

Let the columns of Q, K and V be a tile's tokens, and S the matrix before them. Let d[i] be the
decay from the tile's start through token i, and D[j, i] that from token j to token i >= j. If U
holds what each token writes, then

    output = (S @ Q) * d + U @ (K.T @ Q * D)
    next S = S * d[-1] + (U * D[:, -1]) @ K.T

In Mamba 2, U is V * strength. Under the delta rule a token first subtracts what S and the tokens
before it already say about its key, which makes a triangular system:

    U @ (I + above_diagonal(K.T @ K * D * strength)) = (V - (S @ K) * d) * strength

The same bits in any batch. Rounding depends on where the tiles fall, so they are counted from the
sequence's start, wherever its chunks end. A state holds S as it was after a whole tile, and the
tokens since then, which are *pending*. A chunk takes those again before its own. No token's result
depends on a later one, so it is the same in an unfinished tile. Drafts always stay pending, so that
the next chunk can leave out those that were rejected.

Reading half of S. Outputs need S only in bfloat16. So a state keeps the upper 16 bits of its
numbers apart from the lower, and a decoded token that does not finish a tile reads only the upper.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from batchgen_kernels.arithmetic import INTERPRETED, dot
from batchgen_kernels.launch import launch_options, pdl_wait
from batchgen_kernels.recurrent_inputs import read_chunk
from batchgen_kernels.recurrent_scan import Tensors

_ROWS, _WARPS, _STAGES, _REGISTERS = 64, 4, 3, 168  # These were measured on an H200.


class PendingTokens(NamedTuple):
    """Parts of `Tensors.states`."""

    counts: torch.Tensor  # int32 [states]
    gates: torch.Tensor  # float32 [states, places * value heads * 4]
    k: torch.Tensor  # bfloat16 [states, places * keys]
    v: torch.Tensor  # bfloat16 [states, places * values]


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


@triton.jit
def _upper_half(matrix: tl.tensor) -> tl.tensor:
    """The nearest bfloat16. With the lower 16 bits as a signed number, nothing is lost."""
    bits = (matrix.to(tl.int32, bitcast=True) + 0x8000) >> 16
    return bits.to(tl.int16).to(tl.bfloat16, bitcast=True)


@triton.jit
def _load_matrix(upper_ptr: tl.tensor, live: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    upper = tl.load(upper_ptr, live, 0.0).to(tl.int16, bitcast=True)
    lower = tl.load(upper_ptr + SIZE, live, 0.0).to(tl.int16, bitcast=True)
    return ((upper.to(tl.int32) << 16) + lower).to(tl.float32, bitcast=True)


@triton.jit
def _store_matrix(
    upper_ptr: tl.tensor, matrix: tl.tensor, live: tl.tensor, SIZE: tl.constexpr
) -> None:  # fmt: skip
    lower = matrix.to(tl.int32, bitcast=True).to(tl.int16)
    tl.store(upper_ptr, _upper_half(matrix), live)
    tl.store(upper_ptr + SIZE, lower.to(tl.bfloat16, bitcast=True), live)


@triton.jit
def _rows_at(rows: tl.tuple, place: tl.tensor, pending: tl.tensor) -> tl.tensor:
    """A pointer for each place. `rows` has place 0 and a stride, in the state and in the step."""
    old_ptr, old_stride, new_ptr, new_stride = rows
    wide = tl.cast(place, tl.int64)
    return tl.where(place < pending, old_ptr + wide * old_stride, new_ptr + wide * new_stride)


@triton.jit
def _relate(
    inputs: tl.tuple, place: tl.tensor, pending: tl.tensor, end: tl.tensor, KEY: tl.constexpr,
    DELTA: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """All that follows from a tile's tokens alone, and so is the same for every row of S."""
    queries, keys, _, gates = inputs
    place = tl.minimum(place, end - 1)  # What fills the rest of a tile changes no result.
    column = tl.arange(0, max(16, triton.next_power_of_2(KEY)))[None, :]
    q_ptr = queries[0] + tl.maximum(place, pending).to(tl.int64) * queries[1]
    q = tl.load(q_ptr[:, None] + column, column < KEY, 0.0)
    k = tl.load(_rows_at(keys, place, pending)[:, None] + column, column < KEY, 0.0)
    gate_ptr = _rows_at(gates, place, pending)
    strength, log_so_far = tl.load(gate_ptr + 1), tl.cumsum(tl.load(gate_ptr + 2))

    offset = tl.arange(0, place.shape[0])
    between = tl.exp2(log_so_far[None, :] - log_so_far[:, None])
    between = tl.where(offset[:, None] <= offset[None, :], between, 0.0)
    scores = (dot(k, q.T) * between).to(tl.bfloat16)
    weights = strength[None, :]  # from what is new in the tokens to what they write
    if DELTA:
        inverse = _inverse(dot(k, k.T) * between * weights)
        weights = (inverse.to(tl.float32) * strength[:, None]).to(tl.bfloat16)
    return q, k, log_so_far, scores, weights


@triton.jit
def _take_tile(
    rounded: tl.tensor, row: tl.tensor, real_row: tl.tensor, inputs: tl.tuple, place: tl.tensor,
    pending: tl.tensor, end: tl.tensor, skip_ptr: tl.tensor, out_ptr: tl.tensor, KEY: tl.constexpr,
    VALUES: tl.constexpr, DELTA: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Store the new tokens' outputs for some rows of S. Returns what `_after_tile` needs."""
    v_ptr = _rows_at(inputs[2], tl.minimum(place, end - 1), pending)
    v = tl.load(v_ptr[None, :] + row, real_row, 0.0)
    q, k, log_so_far, scores, weights = _relate(inputs, place, pending, end, KEY, DELTA)
    v, so_far = v.to(tl.float32), tl.exp2(log_so_far)[None, :]
    if DELTA:
        written = dot(tl.fma(dot(rounded, k.T), -so_far, v).to(tl.bfloat16), weights)
    else:
        written = v * weights
    out = dot(written.to(tl.bfloat16), scores, dot(rounded, q.T) * so_far)
    if DELTA:
        out *= KEY**-0.5
    if skip_ptr is not None:
        out += v * tl.load(skip_ptr)
    is_new = ((place >= pending) & (place < end))[None, :]
    tl.store(out_ptr + place.to(tl.int64)[None, :] * VALUES + row, out, real_row & is_new)
    return written, k, log_so_far


@triton.jit
def _after_tile(matrix: tl.tensor, tile: tl.tuple) -> tl.tensor:
    written, k, log_so_far = tile
    log_whole = tl.sum(tl.where(tl.arange(0, k.shape[0]) == k.shape[0] - 1, log_so_far, 0.0))
    lasting = written * tl.exp2(log_whole - log_so_far)[None, :]
    return dot(lasting.to(tl.bfloat16), k, matrix * tl.exp2(log_whole))


@triton.jit
def _places(chunk: tl.tuple, old_count_ptr: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """Where the chunk starts, where it ends, and where its last whole tile without drafts ends.

    Places count from the first pending token.
    """
    _, count, source, _, drafts, rejected = chunk
    pending = tl.load(old_count_ptr, source >= 0, 0) - rejected
    return pending, pending + count, (pending + count - drafts) // TILE * TILE


@triton.jit
def _scan_tiles(
    q_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor, gates_ptr: tl.tensor,
    skip_ptr: tl.tensor, states_ptr: tl.tensor, chunks_ptr: tl.tensor, out_ptr: tl.tensor,
    counts_ptr: tl.tensor, old_gates_ptr: tl.tensor, old_k_ptr: tl.tensor, old_v_ptr: tl.tensor,
    STATE: tl.constexpr, CHANNELS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY: tl.constexpr,
    HEADS: tl.constexpr, VALUE: tl.constexpr, span: tl.tensor, DELTA: tl.constexpr,
    TILE: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes `span` rows of one head's S through a chunk, `ROWS` at a time.

    If the chunk lies in one tile and leaves S as it is, a head's first program takes all rows.
    """
    pdl_wait(PDL)
    VALUES: tl.constexpr = HEADS * VALUE
    chunk = read_chunk(chunks_ptr, tl.program_id(1))
    first, count, source, destination, _drafts, _rejected = chunk
    if count == 0:
        return
    pending, end, settled = _places(chunk, counts_ptr + source * STATE, TILE)
    writes = (settled > 0) | (source != destination)

    head, first_row = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS * span
    key, value = head // (HEADS // KEY_HEADS) * KEY, head * VALUE
    old, origin = source * STATE, first - pending
    gates_ptr += (origin * HEADS + head) * 4
    inputs = (
        (q_ptr + origin * CHANNELS + key, CHANNELS),
        (old_k_ptr + 2 * old + key, KEY_HEADS * KEY, k_ptr + origin * CHANNELS + key, CHANNELS),
        (old_v_ptr + 2 * old + value, VALUES, v_ptr + origin * CHANNELS + value, CHANNELS),
        (old_gates_ptr + old + 4 * head, 4 * HEADS, gates_ptr, 4 * HEADS),
    )
    out_ptr += origin * VALUES + value
    if skip_ptr is not None:
        skip_ptr += head
    upper_ptr = states_ptr.to(tl.pointer_type(tl.bfloat16)) + value * KEY
    from_ptr, to_ptr = upper_ptr + 2 * old, upper_ptr + 2 * destination * STATE
    offset, column = tl.arange(0, TILE), tl.arange(0, max(16, triton.next_power_of_2(KEY)))[None, :]

    if (end <= TILE) & ~writes:
        if first_row == 0:
            every = tl.arange(0, max(ROWS, triton.next_power_of_2(VALUE)))[:, None]
            rounded = tl.load(
                from_ptr + (every * KEY + column), (every < VALUE) & (column < KEY), 0.0
            )
            _take_tile(
                rounded, every, every < VALUE, inputs, offset, pending, end, skip_ptr, out_ptr, KEY,
                VALUES, DELTA,
            )  # fmt: skip
        return

    row = tl.arange(0, ROWS)[:, None]
    at = row * KEY + column
    # Addresses that were worked out ahead of these loops would crowd S out of the registers.
    for top in tl.range(first_row, first_row + span, ROWS, num_stages=1, disable_licm=True):
        real_row = (top + row < VALUE) | (VALUE % ROWS == 0)
        inside = real_row & (column < KEY)
        matrix = _load_matrix(from_ptr + top * KEY + at, inside & (source >= 0), VALUES * KEY)
        for is_tail in tl.range(2, num_stages=1, disable_licm=True):
            stop = tl.where(is_tail == 1, end, settled)
            for start in tl.range(is_tail * settled, stop, TILE, num_stages=STAGES):
                tile = _take_tile(
                    _upper_half(matrix), top + row, real_row, inputs, start + offset, pending, end,
                    skip_ptr, out_ptr, KEY, VALUES, DELTA,
                )  # fmt: skip
                matrix = _after_tile(matrix, tile)
            if writes & (is_tail == 0):
                _store_matrix(to_ptr + top * KEY + at, matrix, inside, VALUES * KEY)


@triton.jit
def _load_row(
    rows: tl.tuple, place: tl.tensor, pending: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    column = tl.arange(0, triton.next_power_of_2(WIDTH))
    return tl.load(_rows_at(rows, place, pending) + column, column < WIDTH)


@triton.jit
def _store_row(ptr: tl.tensor, place: tl.tensor, row: tl.tensor, WIDTH: tl.constexpr) -> None:
    column = tl.arange(0, row.shape[0])
    tl.store(ptr + place * WIDTH + column, row, column < WIDTH)


@triton.jit
def _keep_pending(
    k_ptr: tl.tensor, v_ptr: tl.tensor, gates_ptr: tl.tensor, chunks_ptr: tl.tensor,
    counts_ptr: tl.tensor, old_gates_ptr: tl.tensor, old_k_ptr: tl.tensor, old_v_ptr: tl.tensor,
    STATE: tl.constexpr, CHANNELS: tl.constexpr, K_WIDTH: tl.constexpr, VALUES: tl.constexpr,
    GATES: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Replace the pending tokens. The scan cannot, since several of its programs read each."""
    pdl_wait(PDL)
    chunk = read_chunk(chunks_ptr, tl.program_id(0))
    first, count, source, destination, _drafts, _rejected = chunk
    if count == 0:
        return
    pending, end, settled = _places(chunk, counts_ptr + source * STATE, TILE)
    old, new, origin = source * STATE, destination * STATE, first - pending
    keys = old_k_ptr + 2 * old, K_WIDTH, k_ptr + origin * CHANNELS, CHANNELS
    values = old_v_ptr + 2 * old, VALUES, v_ptr + origin * CHANNELS, CHANNELS
    gates = old_gates_ptr + old, GATES, gates_ptr + origin * GATES, GATES
    for place in range(tl.where((settled == 0) & (source == destination), pending, settled), end):
        k, v = _load_row(keys, place, pending, K_WIDTH), _load_row(values, place, pending, VALUES)
        gate = _load_row(gates, place, pending, GATES)
        _store_row(old_k_ptr + 2 * new, place - settled, k, K_WIDTH)
        _store_row(old_v_ptr + 2 * new, place - settled, v, VALUES)
        _store_row(old_gates_ptr + new, place - settled, gate, GATES)
    tl.debug_barrier()  # Every thread has read the count.
    tl.store(counts_ptr + new, end - settled)


def scan_tiles(tensors: Tensors, pending: PendingTokens, tile: int, delta: bool) -> None:
    (tokens, heads, value_size), chunks = tensors.v.shape, tensors.chunks
    sizes, options = tensors.sizes(), launch_options(chunks.device)
    blocks = triton.cdiv(value_size, _ROWS)
    # Many short chunks fill the chip with one program for each head. A second would mostly idle.
    together = blocks if len(chunks) >= 32 and tokens <= 4 * len(chunks) else 1
    _scan_tiles[heads * blocks // together, len(chunks)](
        *tensors, *pending, *sizes, together * _ROWS, delta, tile, _ROWS, _STAGES,
        num_warps=_WARPS, maxnreg=_REGISTERS, **options,
    )  # fmt: skip
    widths = (x.shape[1:].numel() for x in (tensors.k, tensors.v, tensors.gates))
    _keep_pending[(len(chunks),)](
        tensors.k, tensors.v, tensors.gates, chunks, *pending, *sizes[:2], *widths, tile,
        num_warps=8, **options,
    )  # fmt: skip
