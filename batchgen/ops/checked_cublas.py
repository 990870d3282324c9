"""Give a large step's linear layers to cuBLAS, wherever it has been seen to give our kernel's bits.

cuBLAS is the faster on large steps, above all in FP8. It mostly sums in our kernel's order, but
chooses its algorithm by the operands' shapes, and some algorithms split the sum. So each shape is
tried once, on noise. Another order would round some of the trial's many outputs differently.
"""

import logging
from collections import Counter
from collections.abc import Hashable
from typing import cast

import torch
import torch.nn.functional as F

from batchgen.platforms.cuda import is_recording
from batchgen_kernels import linear, rowwise
from batchgen_kernels.operands import FP8_BY_ROW, Operand, Weight

log = logging.getLogger("batchgen")

_ROW_UNIT = 32  # Graphs' sizes are multiples. Other sizes seldom come twice.
# Up to these sizes, our kernel is as fast, or the layer would not repay its trial.
_FEW_ROWS = 128
_FEW_PRODUCTS = 2**32
# A trial waits for the device. A layer's shape comes this often in one step, but the head's only
# while the batch keeps its size.
TRIED_AT_CALL = 4


class CheckedCublas:
    def __init__(self) -> None:
        self.agrees: dict[Hashable, bool] = {}  # for each shape that has been tried
        self._calls = Counter[Hashable]()

    def linear(self, x: Operand, weight: Weight, bias: torch.Tensor | None) -> torch.Tensor | None:
        """[rows, outputs] with the bits of `linear.linear`, or None if that must run."""
        if not _is_worth_trying(x, weight):
            return None
        shape = _room(x), weight.values.shape, weight.pieces, bias is None
        if shape not in self.agrees and not is_recording():  # A step runs before it is recorded.
            self._calls[shape] += 1
            if self._calls[shape] >= TRIED_AT_CALL:
                self.agrees[shape] = _gives_our_bits(x, weight, bias)
        return _cublas(x, weight, bias) if self.agrees.get(shape) else None


def _room(x: Operand) -> int:
    """The rows that cuBLAS is given. Those past the end of an FP8 input may hold anything."""
    return x.pieces.shape[1] if x.scale is None else x.scale.shape[-1]


def _is_worth_trying(x: Operand, weight: Weight) -> bool:
    rows = _room(x)
    is_large = rows > _FEW_ROWS and rows * weight.values.numel() > _FEW_PRODUCTS
    is_plain = weight.pieces in (1, FP8_BY_ROW.value) and not weight.packing
    return (
        is_large and (is_plain or weight.has_blocks) and rows % _ROW_UNIT == 0 and x.pieces.is_cuda
    )


def _cublas(x: Operand, weight: Weight, bias: torch.Tensor | None) -> torch.Tensor:
    if x.scale is None:
        return F.linear(x.pieces[0], weight.values, bias)
    _, rows, inputs = x.pieces.shape
    codes = x.pieces.as_strided((_room(x), inputs), (inputs, 1))
    if weight.group_scales is None:
        scales = x.scale.view(-1, 1), cast(torch.Tensor, weight.scale)[None]
    else:
        scales = x.scale.T, weight.group_scales.T
    return torch._scaled_mm(codes, weight.values.T, *scales, bias, out_dtype=x.dtype)[:rows]


def _gives_our_bits(x: Operand, weight: Weight, bias: torch.Tensor | None) -> bool:
    """`x` itself would not do: a step's padding is many copies of one row."""
    rows, inputs, device = _room(x), x.pieces.shape[2], x.pieces.device
    noise = torch.empty(rows, inputs, dtype=x.dtype, device=device)
    noise.normal_(generator=torch.Generator(device).manual_seed(0))
    trial = rowwise.activate(noise, "identity", False, weight.pieces)
    try:
        theirs = _cublas(trial, weight, bias)
    except (RuntimeError, ValueError) as error:
        # It has FP8 for only some GPUs and shapes.
        log.debug("cuBLAS cannot run a layer of %s by %s: %s", weight.outputs, inputs, error)
        return False
    ours = linear.linear(trial, weight, bias)[0]
    # Weights that are all zero would pass any trial, and then speak for others of their shape.
    return torch.equal(theirs, ours) and not torch.equal(ours[0], ours[1])
