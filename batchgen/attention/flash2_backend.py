"""FlashAttention 2: the flash-attn package, which is compiled when it is installed."""

from typing import Any

import numpy as np
import torch

from batchgen.attention.backend import Backend, Batch, Heads, Plan, Rule, power_of_two


class Flash2Backend(Backend):
    page_size = 256  # flash-attn takes no smaller page.
    features = frozenset({"window", "soft_cap", "alibi"})

    def __init__(self, heads: Heads, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(heads, dtype, device)
        import flash_attn

        self._decode = flash_attn.flash_attn_with_kvcache
        self._prefill = flash_attn.flash_attn_varlen_func

    def can_replay(self, batch: Batch) -> bool:
        return bool(batch.counts.max() == 1)

    def plan(self, batch: Batch, tokens: int) -> Plan[np.ndarray]:
        """Leading one-query sequences use the decoding kernel, and the rest the varlen kernel."""
        counts, lengths, first_page = batch.counts, batch.lengths, batch.first_page
        padding = (0, tokens - counts.sum())  # Each pad token is a sequence with one key.
        counts, lengths = (np.pad(x, padding, constant_values=1) for x in (counts, lengths))
        width = power_of_two(-(-int(lengths.max()) // self.page_size), 4)
        table = batch.pages.take(np.pad(first_page, padding)[:, None] + range(width), mode="clip")

        single = batch.decoding + padding[1]
        starts = (np.cumsum([0, *x[single:]]) for x in (counts, lengths))
        arrays = tuple(x.astype(np.int32) for x in (table, lengths[:single], *starts))
        return Plan(arrays, tuple(int(x[single:].max(initial=0)) for x in (counts, lengths)))

    def attend(
        self,
        q: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        plan: Plan[torch.Tensor],
        rule: Rule,
    ) -> torch.Tensor:
        table, lengths, *starts = plan.arrays
        single, cache = len(lengths), (keys.transpose(1, 2), values.transpose(1, 2))
        options: dict[str, Any] = {
            "softmax_scale": rule.scale,
            "causal": True,
            "window_size": (rule.window - 1, 0) if rule.window else (-1, -1),
            "softcap": rule.soft_cap or 0.0,
            "alibi_slopes": rule.alibi,
        }
        parts: list[torch.Tensor] = []
        if single:
            options["block_table"] = table[:single]
            parts += [
                self._decode(q[:single, None], *cache, cache_seqlens=lengths, **options)[:, 0]
            ]
        if single < len(q):
            options["block_table"] = table[single:]
            parts += [self._prefill(q[single:], *cache, *starts, *plan.constants, **options)]
        return torch.cat(parts) if len(parts) > 1 else parts[0].contiguous()
