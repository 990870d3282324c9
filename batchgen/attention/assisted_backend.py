"""FlashAttention with our kernel beside it, on one cache. Only `auto` chooses this.

Ours decodes faster, reads a shared prefix once, and replays mixed steps as graphs. FlashAttention
is faster on prompts, so it takes those of the steps that are too large for a graph, unless they
mostly attend to cached prefixes.
"""

import numpy as np
import torch

from batchgen.attention.backend import GRAPH_TOKENS, Backend, Batch, Heads, Plan, Rule
from batchgen.attention.triton_backend import TritonBackend

MOST_CACHED = 4  # keys that the prompts find in the cache, for each token of the step


class AssistedFlashBackend(TritonBackend):
    flash: type[Backend]  # set by `with_our_kernel`

    def __init__(self, heads: Heads, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(heads, dtype, device)
        self.invariant = False
        self._flash = self.flash(heads, dtype, device)

    def plan(self, batch: Batch, tokens: int) -> Plan[np.ndarray]:
        decoding = batch.decoding
        cached = int((batch.lengths - batch.counts)[decoding:].sum())
        if tokens <= GRAPH_TOKENS or decoding == tokens or cached > MOST_CACHED * tokens:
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


def with_our_kernel(version: type[Backend]) -> type[Backend]:
    class Assisted(AssistedFlashBackend):
        flash, page_size, features = version, version.page_size, version.features

    return Assisted
