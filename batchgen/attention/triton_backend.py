"""Our own flex-style kernel, for all three types."""

from abc import abstractmethod

import numpy as np
import torch

from batchgen.attention.backend import FEATURES, Backend, Batch, Heads, Plan, Rule, power_of_two
from batchgen_kernels import launch, variants
from batchgen_kernels.attention import attention
from batchgen_kernels.attention_work import Work, plan_work
from batchgen_kernels.variants import Variant


def _table_size(pages: int) -> int:
    return 8192 if pages <= 8192 else power_of_two(pages, 65536)


class TritonBackend(Backend):
    features = FEATURES
    runs_our_kernel = True

    def __init__(self, heads: Heads, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(heads, dtype, device)
        self.invariant = device.type != "cpu"  # The interpreter does not sum as tensor cores do.
        gpu = launch.device_properties(device)
        self._tiles = launch.attention_tiles(gpu, dtype.itemsize, heads.size, heads.group)

    def variant(self, rule: Rule) -> Variant:
        return variants.built_in(rule.window, rule.soft_cap, rule.alibi, rule.sinks)

    def can_replay(self, batch: Batch) -> bool:
        return True

    def plan(self, batch: Batch, tokens: int) -> Plan[np.ndarray]:
        table = np.zeros(_table_size(len(batch.pages)), np.int32)
        table[: len(batch.pages)] = batch.pages
        sequences = (batch.counts, batch.lengths, batch.first_page, table, self.page_size)
        return Plan((table, *plan_work(*sequences, self.heads.group, self._tiles, tokens)))

    def attend(
        self,
        q: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        plan: Plan[torch.Tensor],
        rule: Rule,
    ) -> torch.Tensor:
        table, *work = plan.arrays
        variant = self.variant(rule)
        return attention(q, keys, values, table, Work(*work), self._tiles, rule.scale, variant)


class VariantBackend(TritonBackend):
    """Our kernel with a user's `variant` inlined. Name what it honours of a rule in `features`."""

    features: frozenset[str] = frozenset()

    @abstractmethod
    def variant(self, rule: Rule) -> Variant:
        """The change to causal attention for the layer that has this rule."""
