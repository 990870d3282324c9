"""One backend for each shape of heads, for a model whose layers differ in it."""

import numpy as np
import torch

from batchgen.attention.contract import Backend, Batch, Heads, Plan, Rule


class MixedBackend(Backend):
    def __init__(self, backends: list[Backend]) -> None:
        first = backends[0]
        super().__init__(first.heads, first.dtype, first.device)
        self.backends, self.page_size = backends, first.page_size

    def can_replay(self, batch: Batch) -> bool:
        return all(backend.can_replay(batch) for backend in self.backends)

    def plan(self, batch: Batch, tokens: int) -> Plan[np.ndarray]:
        """All the plans in a row. The constants begin with where each one's pieces start."""
        plans = [backend.plan(batch, tokens) for backend in self.backends]
        sizes = [(len(plan.arrays), len(plan.constants)) for plan in plans]
        starts = np.cumsum([(0, 2 * len(plans) + 2), *sizes], 0).ravel().tolist()
        arrays = tuple(array for plan in plans for array in plan.arrays)
        return Plan(arrays, (*starts, *(n for plan in plans for n in plan.constants)))

    def attend(
        self,
        q: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        plan: Plan[torch.Tensor],
        rule: Rule,
    ) -> torch.Tensor:
        heads = Heads(q.shape[1], keys.shape[1], q.shape[2])
        index = [backend.heads for backend in self.backends].index(heads)
        array, constant, end_array, end_constant = plan.constants[2 * index : 2 * index + 4]
        own = Plan(plan.arrays[array:end_array], plan.constants[constant:end_constant])
        return self.backends[index].attend(q, keys, values, own, rule)
