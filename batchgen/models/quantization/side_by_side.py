"""One linear layer from modules that are stored in different formats."""

from collections.abc import Sequence

import torch

from batchgen.ops.interface import Linear, Ops, Share
from batchgen.ops.quantized import Matrix, can_join, joined, stored, with_rows


class SideBySide(Linear):
    """Layers with the same input, whose outputs are joined and then put in `order`."""

    def __init__(self, ops: Ops, layers: list[Linear], order: torch.Tensor | None) -> None:
        self._ops, self._layers, self._order = ops, layers, order
        self.nbytes = sum(layer.nbytes for layer in layers)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        operands = zip(self._layers, self._ops.operands(x, to=self._layers), strict=True)
        out = torch.cat([layer(operand) for layer, operand in operands], 1)
        return out if self._order is None else out.index_select(1, self._order)

    def tensors(self) -> list[torch.Tensor]:
        return [tensor for layer in self._layers for tensor in layer.tensors()]


def fused_linear(
    ops: Ops,
    weights: Sequence[Matrix],
    bias: torch.Tensor | None,
    order: torch.Tensor | None,
    share: Share | None = None,
) -> Linear:
    """Join modules, sharing a matrix where formats allow. Output i is their output `order[i]`."""
    runs: list[list[Matrix]] = []
    for weight in weights:
        if runs and can_join(runs[-1][0], weight):
            runs[-1].append(weight)
        else:
            runs.append([weight])
    matrices = [joined(run) for run in runs]
    order = None if order is None else order.to(stored(weights[0]).device)
    if len(matrices) > 1:
        sizes = [matrix.shape[0] for matrix in matrices]
        biases = [None] * len(sizes) if bias is None else [x.clone() for x in bias.split(sizes)]
        layers = [ops.linear(*pair, share) for pair in zip(matrices, biases, strict=True)]
        return SideBySide(ops, layers, order)
    if order is None:
        return ops.linear(matrices[0], bias, share)
    in_order = with_rows(matrices.pop(), lambda x: x[order])
    return ops.linear(in_order, None if bias is None else bias[order], share)
