"""The gated RMS norm that ends a recurrent layer, fused with cutting the next layer's operand.

As in `rowwise.py`, one program takes one whole row, so its sums have one order in any batch.
"""

import torch
import triton
import triton.language as tl

from batchgen_kernels.launch import launch_options, pdl_wait
from batchgen_kernels.operands import Operand, Pieces, empty_operand, store_operand
from batchgen_kernels.recurrent_inputs import silu


@triton.jit
def _inverse_root(squares: tl.tensor, eps: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    if squares.dtype == tl.float64:
        inverse = 1.0 / tl.sqrt(squares / GROUP + eps)
    else:
        inverse = tl.div_rn(1.0, tl.sqrt_rn(squares * (1.0 / GROUP) + eps))
    return inverse


@triton.jit
def _gated_norm(
    x_ptr: tl.tensor, gate_ptr: tl.tensor, weight_ptr: tl.tensor, eps: tl.tensor,
    pieces_ptr: tl.tensor, scale_ptr: tl.tensor, GATE_STRIDE: tl.constexpr, GROUP: tl.constexpr,
    GATE_FIRST: tl.constexpr, HIDDEN: tl.constexpr, BLOCK: tl.constexpr, PIECES: tl.constexpr,
    PDL: tl.constexpr, SIGMOID: tl.constexpr = False,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * HIDDEN + column, column < HIDDEN, 0.0).to(tl.float32)
    gate = tl.load(gate_ptr + row * GATE_STRIDE + column, column < HIDDEN, 0.0).to(tl.float32)
    if GATE_FIRST and gate_ptr.dtype.element_ty == tl.float32:  # Mamba 2: see `_convolve`.
        x, gate = x.to(tl.float64), gate.to(tl.float64)
    gate = 1.0 / (1.0 + tl.exp(-gate)) if SIGMOID else silu(gate, gate_ptr.dtype.element_ty)
    if GATE_FIRST:
        x *= gate
    if BLOCK % GROUP == 0:
        groups = tl.reshape(x, (BLOCK // GROUP, GROUP))
        groups *= _inverse_root(tl.sum(groups * groups, 1), eps, GROUP)[:, None]
        x = tl.reshape(groups, (BLOCK,))
    else:  # A tile's sides must be powers of two.
        for group in range(HIDDEN // GROUP):
            member = column // GROUP == group
            squares = tl.sum(tl.where(member, x * x, 0.0))
            x = tl.where(member, x * _inverse_root(squares, eps, GROUP), x)
    x *= tl.load(weight_ptr + column, column < HIDDEN, 0.0)
    x = x.to(tl.float32) if GATE_FIRST else x * gate
    store_operand(x, pieces_ptr, scale_ptr, HIDDEN, PIECES, gate_ptr.dtype.element_ty)


def gated_norm(
    x: torch.Tensor,
    gate: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    group: int,
    gate_first: bool,
    pieces: Pieces,
    sigmoid: bool = False,
) -> Operand:
    """An RMS norm of each `group` of columns, times the gate's SiLU or sigmoid before or after."""
    rows, hidden_size = x.shape
    out, block = empty_operand(gate, rows, hidden_size, pieces), triton.next_power_of_2(hidden_size)
    _gated_norm[(rows,)](
        x, gate, weight, eps, out.pieces, out.scale, gate.stride(0), group, gate_first,
        hidden_size, block, pieces, SIGMOID=sigmoid, num_warps=min(16, max(1, block // 512)),
        **launch_options(x.device),
    )  # fmt: skip
    return out
