"""FP8 weights times FP8 activations, on FP8 tensor cores.

Scales. An input is quantised as the weights are: by groups of `FP8_GROUP` terms, or by whole rows.
A scale never spans two tokens, so a token's codes do not depend on its batch.

Order of summation. The tensor cores sum a group, in an accumulator of some 14 bits. That sum, times
the two sides' scales, is added to a float32 total. Groups go from left to right, whatever the tile.
"""

import torch
import triton
import triton.language as tl

from batchgen_kernels.arithmetic import dot
from batchgen_kernels.operands import (
    FP8_BY_GROUP,
    FP8_BY_ROW,
    FP8_GROUP,
    Weight,
    fp8_room,
    load_tile,
)

BLOCK_ROWS = tl.constexpr(128)  # rows of weights that usually share a group's scale


def fp8_weight(
    codes: torch.Tensor, scales: torch.Tensor | None, row_scales: torch.Tensor | None
) -> Weight:
    """The arguments are a `Quantized`'s fields. For experts, they have a dimension in front.

    `scales` has a row for each row of weights. They are shrunk to one for each block, unless
    joining, reordering or splitting the layer has broken its blocks up.
    """
    values = codes.flatten(0, -2).contiguous().view(torch.float8_e4m3fn)
    if row_scales is not None:
        row_scales = row_scales.flatten().contiguous()
    if scales is None:
        return Weight(values, row_scales, FP8_BY_ROW.value)
    rows = BLOCK_ROWS.value
    whole_blocks = codes.dim() == 2 or codes.shape[1] % rows == 0  # No block spans two experts.
    scales = scales.flatten(0, -2).float()
    if whole_blocks and torch.equal(
        scales[::rows].repeat_interleave(rows, 0)[: len(scales)], scales
    ):
        scales = scales[::rows]
    return Weight(values, row_scales, FP8_BY_GROUP.value, group_scales=scales.contiguous())


@triton.jit
def fp8_product(
    x: tl.tensor, m: tl.tensor, row: tl.tensor, rows: tl.tensor, x_scales_ptr: tl.tensor,
    w: tl.tensor, n: tl.tensor, own: tl.tensor, scales_ptr: tl.tensor, inputs: tl.tensor,
    RAGGED: tl.constexpr, BLOCKS: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[N, M]: rows `n` of the weights times rows `m` of the input, as `linear.product` gives it.

    `own` and `row` are those rows as vectors. Scales by row are left to the caller.
    """
    M: tl.constexpr = row.shape[0]
    N: tl.constexpr = own.shape[0]
    # With tokens along the first dimension, a thread has two of them, and needs only two scales.
    # But tensor cores need 64 there.
    TALL: tl.constexpr = M >= 64
    groups = tl.cdiv(inputs, FP8_GROUP)
    block = tl.min(own) // BLOCK_ROWS + tl.zeros_like(row)  # Only vectors are loaded ahead.
    total = tl.zeros((M, N) if TALL else (N, M), tl.float32)
    for group in tl.range(groups, num_stages=STAGES):
        scales = 1.0
        if scales_ptr is not None:
            scales = tl.load(x_scales_ptr + group * fp8_room(rows) + row)
            if BLOCKS:
                scales *= tl.load(scales_ptr + block * groups + group)
            scales = scales[:, None] if TALL else scales[None, :]
            if not BLOCKS:
                by_output = tl.load(scales_ptr + own * groups + group)
                scales *= by_output[None, :] if TALL else by_output[:, None]
        tokens = load_tile(x, m, group * FP8_GROUP, inputs, FP8_GROUP, RAGGED)
        weights = load_tile(w, n, group * FP8_GROUP, inputs, FP8_GROUP, RAGGED)
        total = tl.fma(dot(tokens, weights.T) if TALL else dot(weights, tokens.T), scales, total)
    return total.T if TALL else total
