"""A linear layer with a matrix for each head. Its precision and order of summation are `linear`'s.

Layout. The input has a row for each head of each token, and the weight has one head after another.
"""

import torch
import triton
import triton.language as tl

from batchgen_kernels.launch import pdl_wait
from batchgen_kernels.linear import product, tiles_for
from batchgen_kernels.operands import Operand, Weight


@triton.jit(do_not_specialize=["tokens"])
def _head_linear(
    x_ptr: tl.tensor, x_scale_ptr: tl.tensor, w_ptr: tl.tensor, w_scale_ptr: tl.tensor,
    out_ptr: tl.tensor, tokens: tl.tensor, outputs: tl.tensor, inputs: tl.tensor,
    HEADS: tl.constexpr, PIECES: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    RAGGED: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    column = tl.program_id(0) * N + tl.arange(0, N)
    head, token = tl.program_id(1), tl.program_id(2) * M + tl.arange(0, M)
    row = tl.minimum(token, tokens - 1) * HEADS + head
    own = head * outputs + tl.minimum(column, outputs - 1)

    total = product(
        x_ptr, row, tokens * HEADS, w_ptr, own, 0, inputs, inputs, PIECES, M, N, K, RAGGED,
        None, None, own, 0, None, 0, None,
    )  # fmt: skip
    if w_scale_ptr is not None:
        total *= tl.load(w_scale_ptr + own)[:, None]
    if PIECES == 2:
        total *= tl.load(x_scale_ptr + row)[None, :]
    at = out_ptr + row.to(tl.int64)[None, :] * outputs + column[:, None]
    tl.store(at, total, (token < tokens)[None, :] & (column < outputs)[:, None])


def head_linear(x: Operand, weight: Weight, heads: int) -> torch.Tensor:
    """[tokens, heads * outputs], from an `x` with `tokens * heads` rows."""
    pieces, rows, inputs = x.pieces.shape
    tokens, outputs = rows // heads, weight.outputs // heads
    # Like experts' layers, these are many small products whose rows are gathered.
    all_heads = weight.whole_outputs // outputs or heads
    tiles, terms, arguments = tiles_for(weight, tokens, outputs, all_heads, True, experts=True)
    out = x.pieces.new_empty((tokens, heads * outputs), dtype=x.dtype)
    _head_linear[triton.cdiv(outputs, tiles.columns), heads, triton.cdiv(tokens, tiles.rows)](
        x.pieces, x.scale, weight.values, weight.scale, out, tokens, outputs, inputs, heads, pieces,
        tiles.rows, tiles.columns, terms, inputs % terms != 0, **arguments,
    )  # fmt: skip
    return out
