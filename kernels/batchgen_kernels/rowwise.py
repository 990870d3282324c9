"""What lies between two linear layers, fused with cutting the result into the next one's operand.

One program takes one whole row, in float32. Its shape depends only on the row's length, so a row's
sums have the same order in any batch.
"""

import torch
import triton
import triton.language as tl

from batchgen_kernels.arithmetic import tanh
from batchgen_kernels.launch import launch_options, pdl_wait
from batchgen_kernels.operands import Operand, Pieces, empty_operand, store_operand

# Weight, bias, epsilon, whether it is a layer norm, and whether its output becomes the residual.
Norm = tuple[torch.Tensor | None, torch.Tensor | None, float, bool, bool]
_NO_NORM = (None, None, None, False, False)


@triton.jit
def _load(row_ptr: tl.tensor, HIDDEN: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    column = tl.arange(0, BLOCK)
    return tl.load(row_ptr + column, column < HIDDEN, 0.0).to(tl.float32)


@triton.jit
def _normalise(
    x: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor, eps: tl.tensor,
    CENTRE: tl.constexpr, HIDDEN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """An RMS norm, or with `CENTRE` a layer norm. With no `eps` there is no norm."""
    BLOCK: tl.constexpr = x.shape[0]
    if CENTRE:
        x = tl.where(tl.arange(0, BLOCK) < HIDDEN, x - tl.div_rn(tl.sum(x), 1.0 * HIDDEN), 0.0)
    if eps is not None:
        x *= tl.div_rn(1.0, tl.sqrt_rn(tl.div_rn(tl.sum(x * x), 1.0 * HIDDEN) + eps))
    if weight_ptr is not None:
        x *= _load(weight_ptr, HIDDEN, BLOCK)
    if bias_ptr is not None:
        x += _load(bias_ptr, HIDDEN, BLOCK)
    return x


@triton.jit
def _add_and_norm(
    update_ptr: tl.tensor, residual_ptr: tl.tensor, update_weight_ptr: tl.tensor,
    update_bias_ptr: tl.tensor, update_eps: tl.tensor, CENTRE_UPDATE: tl.constexpr,
    factor: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor, eps: tl.tensor,
    CENTRE: tl.constexpr, REPLACE: tl.constexpr, PARTS: tl.constexpr, pieces_ptr: tl.tensor,
    scale_ptr: tl.tensor, HIDDEN: tl.constexpr, BLOCK: tl.constexpr, PIECES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x = tl.zeros((BLOCK,), tl.float32)
    for part in tl.static_range(PARTS):
        x += _load(update_ptr + (part * tl.num_programs(0) + row) * HIDDEN, HIDDEN, BLOCK)
    if PARTS > 0:
        x = _normalise(x, update_weight_ptr, update_bias_ptr, update_eps, CENTRE_UPDATE, HIDDEN)
    x += _load(residual_ptr + row * HIDDEN, HIDDEN, BLOCK)
    if factor is not None:
        x *= factor
    residual = x.to(residual_ptr.dtype.element_ty)

    x = _normalise(residual.to(tl.float32), weight_ptr, bias_ptr, eps, CENTRE, HIDDEN)
    tl.store(residual_ptr + row * HIDDEN + column, x if REPLACE else residual, column < HIDDEN)
    store_operand(x, pieces_ptr, scale_ptr, HIDDEN, PIECES, residual.dtype)


@triton.jit
def _activate(
    x_ptr: tl.tensor, FUNCTION: tl.constexpr, GATED: tl.constexpr, pieces_ptr: tl.tensor,
    scale_ptr: tl.tensor, HIDDEN: tl.constexpr, BLOCK: tl.constexpr, PIECES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    x_ptr += tl.program_id(0).to(tl.int64) * (2 * HIDDEN if GATED else HIDDEN)
    x = _load(x_ptr, HIDDEN, BLOCK)
    if FUNCTION == "silu":
        x = x / (1.0 + tl.exp(-x))
    elif FUNCTION == "clamped_swiglu":
        x = tl.where(x > 7.0, 7.0, x)
        x = x / (1.0 + tl.exp(-1.702 * x))
    elif FUNCTION == "gelu":
        x = 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    elif FUNCTION == "gelu_tanh":
        x = 0.5 * x * (1.0 + tanh(0.7978845608028654 * (x + 0.044715 * x * x * x)))
    elif FUNCTION == "relu":
        x = tl.where(x < 0.0, 0.0, x)  # Unlike `maximum`, this passes NaN on.
    elif FUNCTION == "relu2":
        x = tl.where(x < 0.0, 0.0, x * x)
    else:
        tl.static_assert(FUNCTION == "identity", "unknown activation")
    if GATED:
        up = _load(x_ptr + HIDDEN, HIDDEN, BLOCK)
        if FUNCTION == "clamped_swiglu":
            up = tl.where(up > 7.0, 7.0, tl.where(up < -7.0, -7.0, up)) + 1.0
        x *= up
    store_operand(x, pieces_ptr, scale_ptr, HIDDEN, PIECES, x_ptr.dtype.element_ty)


@triton.jit
def _sigmoid_gate(
    x_ptr: tl.tensor, gate_ptr: tl.tensor, GATE_STRIDE: tl.constexpr, ONE_GATE: tl.constexpr,
    pieces_ptr: tl.tensor, scale_ptr: tl.tensor, HIDDEN: tl.constexpr, BLOCK: tl.constexpr,
    PIECES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    row = tl.program_id(0).to(tl.int64)
    gate_ptr += row * GATE_STRIDE
    gate = tl.load(gate_ptr).to(tl.float32) if ONE_GATE else _load(gate_ptr, HIDDEN, BLOCK)
    x = _load(x_ptr + row * HIDDEN, HIDDEN, BLOCK) / (1.0 + tl.exp(-gate))
    store_operand(x, pieces_ptr, scale_ptr, HIDDEN, PIECES, x_ptr.dtype.element_ty)


def _launch(
    kernel: triton.JITFunction, like: torch.Tensor, hidden_size: int, pieces: Pieces, *args: object
) -> Operand:
    out = empty_operand(like, len(like), hidden_size, pieces)
    block = triton.next_power_of_2(hidden_size)
    kernel[(len(like),)](
        *args, out.pieces, out.scale, hidden_size, block, pieces,
        num_warps=min(16, max(1, block // 256)), **launch_options(like.device),
    )  # fmt: skip
    return out


def add_and_norm(
    update: torch.Tensor | None,
    residual: torch.Tensor,
    update_norm: Norm | None,
    factor: float | None,
    norm: Norm | None,
    pieces: Pieces,
) -> Operand:
    """`residual = (residual + update_norm(update)) * factor`, in place. Returns `norm(residual)`.

    `update` is [parts, rows, hidden_size], and is summed first.
    """
    before, after = (update_norm or _NO_NORM)[:4], norm or _NO_NORM
    args = (update, residual, *before, factor, *after, 0 if update is None else len(update))
    return _launch(_add_and_norm, residual, residual.shape[1], pieces, *args)


def activate(x: torch.Tensor, function: str, gated: bool, pieces: Pieces) -> Operand:
    """`function(x)`, or when gated `function(left half) * right half`."""
    return _launch(_activate, x, x.shape[1] // (1 + gated), pieces, x, function, gated)


def sigmoid_gate(x: torch.Tensor, gate: torch.Tensor, pieces: Pieces) -> Operand:
    """`x * sigmoid(gate)`. `gate` has one column or all, and may be a slice of a wider tensor."""
    args = (x.contiguous(), gate, gate.stride(0), gate.shape[1] == 1)
    return _launch(_sigmoid_gate, x, x.shape[1], pieces, *args)
