"""Gated residual streams: `batchgen/models/streams.py` has the arithmetic.

As in `rowwise.py`, one program takes one whole row, so its sums have one order in any batch.
"""

import torch
import triton
import triton.language as tl

from batchgen_kernels.arithmetic import half_scale, halves, three_bfloats
from batchgen_kernels.launch import launch_options, pdl_wait
from batchgen_kernels.operands import Operand, Pieces, empty_operand, store_operand


@triton.jit
def _load_stream(row_ptr: tl.tensor, HIDDEN: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    column = tl.arange(0, BLOCK)
    return tl.load(row_ptr + column, column < HIDDEN, 0.0).to(tl.float32)


@triton.jit
def _normed(x: tl.tensor, weight_ptr: tl.tensor, eps: tl.tensor, HIDDEN: tl.constexpr) -> tl.tensor:
    x *= tl.div_rn(1.0, tl.sqrt_rn(tl.div_rn(tl.sum(x * x), 1.0 * HIDDEN) + eps))
    return x * _load_stream(weight_ptr, HIDDEN, x.shape[0])


@triton.jit
def _add_to_streams(
    update_ptr: tl.tensor, shares_ptr: tl.tensor, streams_ptr: tl.tensor, weight_ptr: tl.tensor,
    eps: tl.tensor, PARTS: tl.constexpr, STREAMS: tl.constexpr, pieces_ptr: tl.tensor,
    scale_ptr: tl.tensor, HIDDEN: tl.constexpr, BLOCK: tl.constexpr, PIECES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    streams_ptr += row * STREAMS * HIDDEN
    update = tl.zeros((BLOCK,), tl.float32)
    for part in tl.static_range(PARTS):
        update += _load_stream(
            update_ptr + (part * tl.num_programs(0) + row) * HIDDEN, HIDDEN, BLOCK
        )

    # All loads come before any store, so that they overlap.
    streams, normed, largest = (), (), tl.zeros((BLOCK,), tl.float32)
    for index in tl.static_range(STREAMS):
        x = _load_stream(streams_ptr + index * HIDDEN, HIDDEN, BLOCK)
        if PARTS > 0:
            x += update * tl.load(shares_ptr + row * STREAMS + index)
        streams += (x.to(streams_ptr.dtype.element_ty),)  # type: ignore[assignment]
        x = _normed(streams[index].to(tl.float32), weight_ptr + index * HIDDEN, eps, HIDDEN)
        normed += (x,)
        largest = tl.maximum(largest, tl.abs(x))

    inverse = 1.0
    if PIECES == 2:
        scale, inverse = half_scale(tl.max(largest))
        tl.store(scale_ptr + row, scale)
    plane = tl.num_programs(0).to(tl.int64) * STREAMS * HIDDEN
    for index in tl.static_range(STREAMS):
        if PARTS > 0:
            tl.store(streams_ptr + index * HIDDEN + column, streams[index], column < HIDDEN)
        if PIECES == 1:
            pieces = (normed[index],)
        elif PIECES == 2:
            pieces = halves(normed[index] * inverse)
        else:
            pieces = three_bfloats(normed[index])
        at = pieces_ptr + (row * STREAMS + index) * HIDDEN + column
        for piece in tl.static_range(PIECES):
            tl.store(at + piece * plane, pieces[piece], column < HIDDEN)


@triton.jit
def _split_gates(
    parts_ptr: tl.tensor, shares_ptr: tl.tensor, PARTS: tl.constexpr, WIDTH: tl.constexpr,
    SHARES: tl.constexpr, pieces_ptr: tl.tensor, scale_ptr: tl.tensor, RANK: tl.constexpr,
    BLOCK: tl.constexpr, PIECES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x = tl.zeros((BLOCK,), tl.float32)
    for part in tl.static_range(PARTS):
        x += _load_stream(parts_ptr + (part * tl.num_programs(0) + row) * WIDTH, WIDTH, BLOCK)
    divisor = 1.0 + tl.exp(-x)
    if SHARES > 0:
        is_share = (column >= RANK) & (column < RANK + SHARES)
        tl.store(shares_ptr + row * SHARES + (column - RANK), tl.div_rn(2.0, divisor), is_share)
    narrow = tl.where(column < RANK, tl.div_rn(x, divisor), 0.0)
    store_operand(narrow, pieces_ptr, scale_ptr, RANK, PIECES, None)


@triton.jit
def _mix_streams(
    streams_ptr: tl.tensor, gates_ptr: tl.tensor, weight_ptr: tl.tensor, eps: tl.tensor,
    STREAMS: tl.constexpr, pieces_ptr: tl.tensor, scale_ptr: tl.tensor, HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr, PIECES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The norm is made again, which moves fewer bytes than keeping it would."""
    pdl_wait(PDL)
    mixed = tl.zeros((BLOCK,), tl.float32)
    for index in tl.static_range(STREAMS):
        start = (tl.program_id(0).to(tl.int64) * STREAMS + index) * HIDDEN
        x = _load_stream(streams_ptr + start, HIDDEN, BLOCK)
        gate = _load_stream(gates_ptr + start, HIDDEN, BLOCK)
        mixed += _normed(x, weight_ptr + index * HIDDEN, eps, HIDDEN) / (1.0 + tl.exp(-gate))
    store_operand(mixed, pieces_ptr, scale_ptr, HIDDEN, PIECES, streams_ptr.dtype.element_ty)


def _launch(
    kernel: triton.JITFunction, out: Operand, pieces: Pieces, size: int, width: int, *args: object
) -> Operand:
    """A program takes `width` columns at a time, and `size` of them make a part of `out`."""
    rows, block = out.pieces.shape[1], triton.next_power_of_2(width)
    kernel[(rows,)](
        *args, out.pieces, out.scale, size, block, pieces,
        num_warps=min(16, max(1, block // 256)), **launch_options(out.pieces.device),
    )  # fmt: skip
    return out


def add_to_streams(
    update: tuple[torch.Tensor, torch.Tensor] | None,
    streams: torch.Tensor,
    weight: torch.Tensor | None,
    eps: float,
    pieces: int,
) -> Operand:
    """Add each stream's share of the update's parts, in place. Returns the streams' norms."""
    rows, count, size = streams.shape
    parts, shares = update or (None, None)
    args = (parts, shares, streams, weight, eps, 0 if parts is None else len(parts), count)
    out = empty_operand(streams, rows, count * size, pieces)
    return _launch(_add_to_streams, out, pieces, size, size, *args)


def split_gates(
    parts: torch.Tensor, rank: int, count: int, dtype: torch.dtype, pieces: int
) -> tuple[Operand, torch.Tensor]:
    """Of the parts' sum: `silu` of `rank` columns, and twice the sigmoid of the next `count`."""
    _, rows, width = parts.shape
    shares = parts.new_empty((rows, count), dtype=torch.float32)
    out = empty_operand(parts.new_empty(0, dtype=dtype), rows, rank, pieces)
    args = (parts, shares if count else None, len(parts), width, count)
    return _launch(_split_gates, out, pieces, rank, width, *args), shares


def mix_streams(
    streams: torch.Tensor,
    gates: torch.Tensor,
    weight: torch.Tensor | None,
    eps: float,
    pieces: Pieces,
) -> Operand:
    """The sum of the streams' norms, each times the sigmoid of its gates."""
    rows, count, size = streams.shape
    out = empty_operand(streams, rows, size, pieces)
    return _launch(_mix_streams, out, pieces, size, size, streams, gates, weight, eps, count)
