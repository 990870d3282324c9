"""The backend for batchgen's CPU attention kernel, `kernels/batchgen_kernels/cpu/attention.h`."""

import numpy as np
import torch

from batchgen.attention.backend import FEATURES, Backend, Batch, Heads, Plan, Rule
from batchgen.platforms.cpu import cpu_kernels
from batchgen_kernels.cpu.library import TYPES, check_sizes, checked, floats
from batchgen_kernels.ragged import ranges

_TILE_ROWS = 32  # A row is one query head of one token.
_MAX_HEAD_SIZE = 1024
_NO_WINDOW = 2**31


class CpuBackend(Backend):
    features = FEATURES
    invariant = True

    def __init__(self, heads: Heads, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(heads, dtype, device)
        check_sizes("heads of a size", [heads.size], _MAX_HEAD_SIZE)
        self._library = cpu_kernels()

    def plan(self, batch: Batch, tokens: int) -> Plan[np.ndarray]:
        """Cut each sequence's rows into the kernel's `Tile`s."""
        sequence, index = ranges(-(-batch.counts * self.heads.group // _TILE_ROWS))
        first_token = np.cumsum(batch.counts) - batch.counts
        sequences = np.column_stack([first_token, batch.counts, batch.lengths, batch.first_page])
        tiles = np.column_stack([sequences[sequence], index * _TILE_ROWS])
        return Plan((tiles.astype(np.int32), batch.pages.astype(np.int32)))

    def attend(
        self,
        q: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        plan: Plan[torch.Tensor],
        rule: Rule,
    ) -> torch.Tensor:
        heads, key_heads, size = self.heads
        tiles, pages = plan.arrays
        tokens, cache_pages, tile_count = q.shape[0], keys.shape[0], tiles.shape[0]
        q = checked(q.contiguous(), self.dtype, tokens, heads, size)
        value_size = self.heads.value_size
        if value_size < size:
            values = keys
        for cache in (keys, values):
            checked(cache, self.dtype, cache_pages, key_heads, Backend.page_size, size)
        out = q.new_empty((tokens, heads, value_size))
        self._library.call(
            "attend",
            *(out, q, keys, values, TYPES[self.dtype], tokens, heads, key_heads, size, value_size),
            *(cache_pages, checked(tiles, torch.int32, tile_count, 5), tile_count),
            *(checked(pages, torch.int32, pages.numel()), pages.numel()),
            *(rule.window or _NO_WINDOW, floats(rule.alibi, heads), floats(rule.sinks, heads)),
            *(float(rule.scale), float(rule.soft_cap or 0)),
        )
        return out
