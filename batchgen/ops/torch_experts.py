"""A mixture of experts in plain PyTorch: each expert's rows go through its own linear layers."""

import torch

from batchgen.ops.contract import Experts, Ops, Routing, Stack


class TorchExperts(Experts):
    def __init__(
        self, ops: Ops, first: Stack, second: Stack, routing: Routing, activation: str
    ) -> None:
        self._ops, self._routing, self._activation = ops, routing, activation
        self._layers = [
            [
                ops.linear(weight[i], None if bias is None else bias[i])
                for weight, bias in (first, second)
            ]
            for i in range(routing.experts)
        ]
        self.nbytes = sum(layer.nbytes for pair in self._layers for layer in pair)

    def __call__(self, x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        _, chosen, renormalise = self._routing
        ranked, experts = logits.float().sort(dim=1, descending=True, stable=True)
        weights = (ranked - ranked[:, :1]).exp_()
        # A running sum has one order, whatever the number of rows.
        total = weights.cumsum(1)[:, chosen - 1 if renormalise else -1, None]
        shares, experts = (weights / total).T[:chosen], experts.T[:chosen]

        out = x.new_empty((chosen, *x.shape))
        for expert in experts.unique().tolist():
            first, second = self._layers[expert]
            choice, row = torch.where(experts == expert)
            inner = self._ops.activate(first(x[row]), self._activation, True, to=second)
            out[choice, row] = second(inner).mul_(shares[choice, row, None])
        return out
