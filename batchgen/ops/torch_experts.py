"""A mixture of experts in plain PyTorch: the routing, and one expert after another."""

import math

import torch

from batchgen.ops.interface import ExpertGroups, Experts, Linear, Ops, Routing, Share, Stack


class TorchExperts(Experts):
    """Each expert's rows are gathered, and go through that expert's own linear layers."""

    def __init__(
        self,
        ops: Ops,
        gate_up: Stack,
        down: Stack,
        routing: Routing,
        activation: str,
        share: Share | None,
    ) -> None:
        def layer(stack: Stack, expert: int) -> Linear:
            bias = None if stack.bias is None else stack.bias[expert]
            return ops.linear(stack.weight[expert], bias)

        self._ops, self._routing, self._activation = ops, routing, activation
        self._gated = gate_up.weight.shape[1] != down.weight.shape[2]
        self._share = share
        self._mlps = [(layer(gate_up, i), layer(down, i)) for i in range(down.weight.shape[0])]
        self.nbytes = sum(proj.nbytes for mlp in self._mlps for proj in mlp)

    def tensors(self) -> list[torch.Tensor]:
        return [tensor for mlp in self._mlps for proj in mlp for tensor in proj.tensors()]

    def __call__(
        self,
        x: torch.Tensor,
        router_logits: torch.Tensor,
        shared: torch.Tensor | None = None,
        is_real: torch.Tensor | None = None,
    ) -> torch.Tensor:
        topk_weights, topk_ids = self._route(router_logits)
        out = x.new_empty((len(topk_ids), *x.shape))
        experts = topk_ids.unique().tolist()
        if self._share:
            out.zero_()
            topk_ids = topk_ids - self._share.first
            experts = [i for i in topk_ids.unique().tolist() if 0 <= i < self._share.held]
        for expert in experts:
            gate_up_proj, down_proj = self._mlps[expert]
            rank, row = torch.where(topk_ids == expert)
            gate_up = gate_up_proj(x[row])
            inner = self._ops.activate(gate_up, self._activation, self._gated, to=down_proj)
            out[rank, row] = down_proj(inner).mul_(topk_weights[rank, row, None])
        return out if shared is None else torch.cat([out, shared[None]])

    def _route(self, router_logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each row's weights and the experts that they belong to, both [top k, rows]."""
        _, top_k, renormalise, sigmoid_bias, scales, groups = self._routing
        logits = router_logits.float()
        if sigmoid_bias is None:
            weights = self._ops.elementwise(logits - logits.amax(1, keepdim=True), "exp")
            scores = weights if groups else logits
        else:
            weights = 1 / self._ops.elementwise(-logits, "exp").add_(1)
            scores = weights + sigmoid_bias
        if groups:
            scores = _in_best_groups(scores, groups)
        ids = scores.argsort(dim=1, descending=True, stable=True)
        weights = weights.gather(1, ids)
        if renormalise or sigmoid_bias is None:
            # A running sum has one order, whatever the number of rows. Sigmoids can all be zero.
            weights /= weights.cumsum(1)[:, top_k - 1 if renormalise else -1, None] + 1e-20
        weights, ids = weights.T[:top_k], ids.T[:top_k]
        return weights if scales is None else weights * scales[ids], ids


def _in_best_groups(scores: torch.Tensor, groups: ExpertGroups) -> torch.Tensor:
    """Experts' scores, with -inf outside each row's best groups. Ties go to the earlier group."""
    by_group = scores.view(len(scores), groups.groups, -1)
    group_scores = by_group.topk(groups.ranked_by).values.cumsum(2)[..., -1]
    dropped = group_scores.argsort(dim=1, descending=True, stable=True)[:, groups.kept :]
    is_dropped = torch.zeros_like(group_scores, dtype=torch.bool).scatter_(1, dropped, True)
    return by_group.masked_fill(is_dropped[..., None], -math.inf).flatten(1)
