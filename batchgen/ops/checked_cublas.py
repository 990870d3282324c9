"""Give a large step's linear layers to cuBLAS, wherever it has been seen to give our kernel's bits.

cuBLAS is the faster on large steps, above all in FP8. It mostly sums in our kernel's order, but
chooses its algorithm by the operands' shapes, and some algorithms split the sum. So each shape is
tried once, on noise. Another order would round some of the trial's millions of outputs differently.
"""

import logging
from collections.abc import Hashable

import torch
import torch.nn.functional as F

from batchgen_kernels import linear, rowwise
from batchgen_kernels.operands import Operand, Weight

log = logging.getLogger("batchgen")

ROW_UNIT = 128  # Other numbers of rows are too many to try, and seldom come twice.
_LEAST_ROWS = 512
_LEAST_PRODUCTS = 2**33  # A smaller layer would not repay its trial.


class CheckedCublas:
    def __init__(self) -> None:
        self.agrees: dict[Hashable, bool] = {}  # for each shape that has been tried

    def linear(self, x: Operand, weight: Weight, bias: torch.Tensor | None) -> torch.Tensor | None:
        """[rows, outputs] with the bits of `linear.linear`, or None if that must run."""
        if not _is_worth_trying(x, weight):
            return None
        shape = x.pieces.shape, weight.outputs, weight.pieces, bias is None
        # A trial waits for the device, which a graph cannot. But a step runs before it is recorded.
        if shape not in self.agrees and not torch.cuda.is_current_stream_capturing():
            self.agrees[shape] = _gives_our_bits(x, weight, bias)
        return _cublas(x, weight, bias) if self.agrees.get(shape) else None


def _is_worth_trying(x: Operand, weight: Weight) -> bool:
    rows = x.pieces.shape[1]
    if rows % ROW_UNIT or rows < _LEAST_ROWS or not x.pieces.is_cuda:
        return False
    is_plain = weight.pieces == 1 and not weight.packing
    return (is_plain or weight.has_blocks) and rows * weight.values.numel() >= _LEAST_PRODUCTS


def _cublas(x: Operand, weight: Weight, bias: torch.Tensor | None) -> torch.Tensor:
    if x.scale is None or weight.group_scales is None:
        return F.linear(x.pieces[0], weight.values, bias)
    scales = x.scale.T, weight.group_scales.T
    return torch._scaled_mm(x.pieces[0], weight.values.T, *scales, bias, out_dtype=x.dtype)


def _gives_our_bits(x: Operand, weight: Weight, bias: torch.Tensor | None) -> bool:
    """`x` itself would not do: a step's padding is many copies of one row."""
    (_, rows, inputs), device = x.pieces.shape, x.pieces.device
    noise = torch.empty(rows, inputs, dtype=x.dtype, device=device)
    noise.normal_(generator=torch.Generator(device).manual_seed(0))
    trial = rowwise.activate(noise, "identity", False, weight.pieces)
    try:
        theirs = _cublas(trial, weight, bias)
    except (
        RuntimeError,
        ValueError,
    ) as error:  # It has FP8 by block for only some GPUs and shapes.
        log.debug("cuBLAS cannot run a layer of %s by %s: %s", weight.outputs, inputs, error)
        return False
    ours = linear.linear(trial, weight, bias)[0]
    # Weights that are all zero would pass any trial, and then speak for others of their shape.
    return torch.equal(theirs, ours) and not torch.equal(ours[0], ours[1])
