"""Lay quantised weights out for the linear kernel. `expansion` reads them back.

Codes. A row is cut into steps of `terms` codes, and each step's rows lie together, so a tile is one
run of memory. A step is stored as 16-bit words, and is cut into as many *planes* as a word has
codes. Word i holds code i of every plane. With 4 bits and 64 terms:

    word 0 = codes 0, 16, 32, 48        word 1 = codes 1, 17, 33, 49        ...

So one shift and one mask of the words give 16 neighbouring codes, in the threads that need them.

Scales. An integer or an FP8 code is exact in 16 bits, but its product with a scale is not. So those
scales are applied to float32 sums, and a step never spans two groups. An FP4 code times its
one-byte scale is exact in 16 bits, so those scales go into the tile.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F

from batchgen_kernels.launch import SUM_TILE
from batchgen_kernels.operands import Packing, Weight

_TOP_EXPONENT = 13  # FP4's largest code times 2^13 fits in float16,
_EXPONENTS = 27  # and a scale this much lower is still a normal number there.


def packed_weight(
    kind: str,
    codes: torch.Tensor,
    group_size: int,
    scales: torch.Tensor | None,
    zeros: torch.Tensor | None,
    row_scales: torch.Tensor | None,
    order: torch.Tensor | None,
    pieces: int,
    everywhere: Callable[[bool], bool] = bool,
) -> Weight:
    """The arguments are a `Quantized`'s fields, with all experts' rows in one dimension.

    For `everywhere`, see `operands.exact_weight`.
    """
    bits = 4 if kind.endswith("4") else 8
    inputs = codes.shape[1] * 8 // bits
    if zeros is not None and everywhere(bool((zeros == 2 ** (bits - 1)).all())):
        zeros = None
    if kind == "mxfp4" and scales is not None:
        scales, row_scales = _relative_exponents(codes, scales, everywhere)

    if scales is not None and scales.dtype == torch.uint8:
        terms, each = SUM_TILE, SUM_TILE // group_size
        scales = F.pad(scales, (0, -scales.shape[1] % each)).unflatten(1, (-1, each))
    else:
        terms = 2 * SUM_TILE if pieces == 1 and inputs % (2 * SUM_TILE) == 0 else SUM_TILE
        terms = math.gcd(terms, group_size) if group_size < inputs else terms
    packing = Packing(
        kind="fp4" if kind.endswith("fp4") else kind,
        outputs=len(codes),
        terms=terms,
        group_size=group_size,
        scales=_in_words(scales),
        zeros=_in_words(zeros),
        order=order,
    )
    row_scales = None if row_scales is None else row_scales.flatten().contiguous()
    return Weight(_words(codes, bits, terms), row_scales, pieces, packing)


def _words(codes: torch.Tensor, bits: int, terms: int) -> torch.Tensor:
    """int16 [steps * outputs, words in a step]"""
    step_bytes = terms * bits // 8
    steps = -(-codes.shape[1] // step_bytes)
    out = codes.new_empty((steps, len(codes), step_bytes // 2, 2))  # each word's two bytes
    rows = max(1, 2**26 // codes.shape[1])  # Bounds the temporaries.
    for source, into in zip(codes.split(rows), out.split(rows, 1), strict=True):
        source = F.pad(source, (0, -source.shape[1] % step_bytes)).unflatten(1, (steps, 2, -1))
        if bits == 4:  # Each half of a step is two planes, which share a byte of each word.
            planes = torch.stack([source & 15, source >> 4], -1).flatten(-2).unflatten(-1, (2, -1))
            source = planes[..., 0, :] | planes[..., 1, :] << 4
        into.copy_(source.permute(1, 0, 3, 2))
    return out.view(-1, step_bytes).view(torch.int16)


def _in_words(values: torch.Tensor | None) -> torch.Tensor | None:
    """Flat, with each group's or step's rows together, to be read four bytes at a time.

    Single bytes go into a tile, so even their shifts must be loaded: four int32, which come first.
    """
    if values is None:
        return None
    by_step = values.transpose(0, 1).flatten(1)
    if values.dtype != torch.uint8:
        return torch.cat([by_step.flatten(), values.new_zeros(by_step.numel() % 2)])
    shifts = torch.arange(0, 32, 8, dtype=torch.int32, device=values.device).view(torch.uint8)
    return torch.cat([shifts, F.pad(by_step, (0, -by_step.shape[1] % 4)).flatten()])


def _relative_exponents(
    codes: torch.Tensor, exponents: torch.Tensor, everywhere: Callable[[bool], bool]
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """MXFP4's scales as the high bytes of float16 numbers, and a power of two for each row.

    If some row spans more than float16 can, they are bfloat16 numbers, to be applied to sums.
    """
    is_used = (codes & 0x77).unflatten(1, (-1, 16)).amax(2) > 0
    top = (exponents * is_used).amax(1, keepdim=True).clamp_(min=_TOP_EXPONENT + 1)
    below = (top - exponents) * is_used
    if not everywhere(bool(below.max() <= _EXPONENTS)):
        bits = (exponents.to(torch.int16) << 7).where(exponents > 0, 64)  # 2^-127 is subnormal.
        return bits.view(torch.bfloat16), None
    row_scales = ((top.int() - _TOP_EXPONENT) << 23).view(torch.float32)
    return (15 + _TOP_EXPONENT - below) << 2, row_scales
