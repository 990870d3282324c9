"""FlashAttention with our kernel beside it, on one cache. Only `auto` chooses this.

The Triton kernel is faster at decoding and on short prompts, reads a shared prefix once, and can
replay mixed steps as CUDA graphs. FlashAttention is faster on long prompts, and runs only those.
"""

import numpy as np
import torch

from batchgen.attention.backend import GRAPH_TOKENS, Backend, Batch, Heads, Plan, Rule
from batchgen.attention.triton_backend import TritonBackend

# Times on an H100, in units of our kernel's time for one pair of a query and a key.
_OUR_QUERY, _FLASH_QUERY, _FLASH_PAIR = 300, 450, 0.68
_FLASH_TILE = 128  # rows (queries times group size). A partial tile costs as much as a full one.
_GRAPH = 2**23  # the time that replaying a step as a CUDA graph saves


class AssistedFlashBackend(TritonBackend):
    flash: type[Backend]  # set by `with_our_kernel`

    def __init__(self, heads: Heads, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(heads, dtype, device)
        self.invariant = False
        self._flash = self.flash(heads, dtype, device)

    def _suits_flash(self, batch: Batch) -> bool:
        prompts = batch.part(slice(batch.decoding, None))
        keys_seen = prompts.lengths - prompts.counts / 2
        tile = max(1, _FLASH_TILE // self.heads.group)
        ours = prompts.counts * (_OUR_QUERY + keys_seen)
        theirs = np.ceil(prompts.counts / tile) * tile * (_FLASH_QUERY + _FLASH_PAIR * keys_seen)
        return bool((ours - theirs).sum() > _GRAPH * (batch.counts.sum() <= GRAPH_TOKENS))

    def can_replay(self, batch: Batch) -> bool:
        return not self._suits_flash(batch)

    def plan(self, batch: Batch, tokens: int) -> Plan[np.ndarray]:
        if not self._suits_flash(batch):
            return super().plan(batch, tokens)
        decoding = batch.decoding
        ours = super().plan(batch.part(slice(decoding)), decoding).arrays if decoding else ()
        theirs = self._flash.plan(batch.part(slice(decoding, None)), tokens - decoding)
        return Plan(ours + theirs.arrays, (decoding, len(ours), *theirs.constants))

    def replan(self, plan: Plan[np.ndarray], batch: Batch) -> None:
        """Always plan again: FlashAttention's part of a plan has its own block table."""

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
