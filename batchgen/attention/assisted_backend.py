"""flash-attn with our kernel beside it, on one cache. Only `auto` chooses this.

Ours decodes faster, reads a shared prefix once, and replays mixed steps as graphs. flash-attn is
faster on prompts, so it takes those of the steps that are too large for a graph, unless
they mostly attend to cached prefixes.
"""

import numpy as np
import torch

from batchgen.attention.backend import GRAPH_TOKENS, Batch, Heads, Plan, Rule
from batchgen.attention.flash_backend import FlashBackend
from batchgen.attention.triton_backend import TritonBackend


class AssistedFlashBackend(TritonBackend):
    page_size = FlashBackend.page_size
    features = FlashBackend.features

    def __init__(self, heads: Heads, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(heads, dtype, device)
        self.invariant = False
        self._flash = FlashBackend(heads, dtype, device)

    def plan(self, batch: Batch, tokens: int) -> Plan[np.ndarray]:
        decoding = batch.decoding
        cached = int((batch.lengths - batch.counts)[decoding:].sum())
        if tokens <= GRAPH_TOKENS or decoding == tokens or cached > 4 * tokens:
            return super().plan(batch, tokens)
        ours = super().plan(batch.part(slice(decoding)), decoding).arrays if decoding else ()
        theirs = self._flash.plan(batch.part(slice(decoding, None)), tokens - decoding)
        return Plan(ours + theirs.arrays, (decoding, len(ours), *theirs.constants))

    def attend(
        self,
        q: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        plan: Plan[torch.Tensor],
        rule: Rule,
    ) -> torch.Tensor:
        if not plan.constants:
            return super().attend(q, keys, values, plan, rule)
        decoding, arrays, *constants = plan.constants
        theirs = Plan(plan.arrays[arrays:], tuple(constants))
        prompts = self._flash.attend(q[decoding:], keys, values, theirs, rule)
        if not decoding:
            return prompts
        decoded = super().attend(q[:decoding], keys, values, Plan(plan.arrays[:arrays]), rule)
        return torch.cat([decoded, prompts])
