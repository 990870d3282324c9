"""Scaled dot-product attention in plain PyTorch, batched over all of a step's sequences.

A *row* is one query head of one token. A *tile* is a fixed number of rows that share a sequence
and a key head, and a *pair* is a tile with one page of keys. All pairs have the same shape, so
they go through one batched product, with no padding to the longest sequence.

On a CPU a row's bits do not depend on the batch, which PyTorch's fused operator cannot offer:
both tile heights are known to sum alike, a maximum has no order, pages are added from left to
right, and a masked page adds exactly zero.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch

from batchgen.attention.contract import Backend, Batch, Heads, Plan, Rule, power_of_two, ranges

_PREFILL_ROWS = 64
_ROUND_ELEMENTS = 2**21  # keys gathered at a time: this bounds the working memory
_ROUND_ARRAYS = 6


class SdpaBackend(Backend):
    def __init__(self, heads: Heads, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(heads, dtype, device)
        rows = min(_PREFILL_ROWS, power_of_two(heads.group, 4))
        while device.type == "cpu" and rows < _PREFILL_ROWS and not self._sums_alike(rows):
            rows *= 2
        self._decode_rows = rows

    def _sums_alike(self, rows: int) -> bool:
        """Whether this CPU's BLAS gives a tile of `rows` the bits that it gives a full one."""
        generator = torch.Generator().manual_seed(0)
        shape = (2, 6, self.page_size, self.heads.size)
        q, k = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        with torch.autocast("cpu", enabled=False):
            few, whole = ((x @ k.mT) @ k for x in (q[:, -rows:].contiguous(), q))
        return torch.equal(few, whole[:, -rows:])

    def can_replay(self, batch: Batch) -> bool:
        return False

    def plan(self, batch: Batch, tokens: int) -> Plan[np.ndarray]:
        single = batch.counts == 1
        rounds = [
            *self._rounds(batch, single, self._decode_rows),
            *self._rounds(batch, ~single, _PREFILL_ROWS),
        ]
        return Plan(tuple(array.astype(np.int64) for arrays in rounds for array in arrays))

    def _rounds(
        self, batch: Batch, chosen: np.ndarray, rows: int
    ) -> Iterator[tuple[np.ndarray, ...]]:
        """Cut the chosen sequences into tiles, and those into rounds of bounded size."""
        group, page = self.heads.group, self.page_size
        sequence, index = ranges(np.where(chosen, -(-batch.counts * group // rows), 0))
        counts, lengths = batch.counts[sequence, None], batch.lengths[sequence, None]
        # [tiles, rows]. A tile is filled up with copies of its last row.
        row = np.minimum(index[:, None] * rows + np.arange(rows), counts * group - 1)
        token = np.cumsum(batch.counts)[sequence, None] - counts + row // group
        position = lengths - counts + row // group

        pages_each = position[:, -1] // page + 1
        pairs = max(1, _ROUND_ELEMENTS // (self.heads.keys * page * self.heads.size))
        _, round_sizes = np.unique(np.cumsum(pages_each) // pairs, return_counts=True)
        for end, size in zip(np.cumsum(round_sizes), round_sizes, strict=True):
            own = slice(end - size, end)
            tile, number = ranges(pages_each[own])
            pages = batch.pages[batch.first_page[sequence[own]][tile] + number]
            yield token[own], row[own] % group, position[own], tile, pages, number * page

    def attend(
        self,
        q: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        plan: Plan[torch.Tensor],
        rule: Rule,
    ) -> torch.Tensor:
        grouped = q.unflatten(1, (self.heads.keys, -1))  # [tokens, key heads, group, size]
        out = torch.empty_like(grouped)
        for start in range(0, len(plan.arrays), _ROUND_ARRAYS):
            token, member, position, tile, pages, first_key = plan.arrays[start:][:_ROUND_ARRAYS]
            key = first_key[:, None] + torch.arange(self.page_size, device=q.device)
            distance = (position[tile][:, :, None] - key[:, None, :])[:, None]

            # [pairs, key heads, rows or keys, size]
            tiles = grouped[token, :, member].transpose(1, 2).float().contiguous()
            k, v = keys.index_select(0, pages).float(), values.index_select(0, pages).float()
            v.masked_fill_(distance[:, :, -1, :, None] < 0, 0)  # Unwritten slots may hold NaN.

            scores = (tiles.index_select(0, tile) @ k.mT) * rule.scale
            if rule.soft_cap:
                scores = rule.soft_cap * torch.tanh(scores / rule.soft_cap)
            if rule.alibi is not None:
                scores -= self._for_rows(rule.alibi, member)[tile] * distance
            scores.masked_fill_((distance < 0) | (distance >= (rule.window or 2**62)), -math.inf)

            sinks = None if rule.sinks is None else self._for_rows(rule.sinks, member)
            result = _weighted_mean(scores, v, tile, len(token), sinks)
            out[token, :, member] = result.transpose(1, 2).to(q.dtype)
        return out.flatten(1, 2)

    def _for_rows(self, by_head: torch.Tensor, member: torch.Tensor) -> torch.Tensor:
        """[heads] -> [tiles, key heads, rows, 1]"""
        return by_head.view(self.heads.keys, -1)[:, member].transpose(0, 1)[..., None]


def _weighted_mean(
    scores: torch.Tensor,
    v: torch.Tensor,
    tile: torch.Tensor,
    tiles: int,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """softmax(scores) @ v, where the softmax runs over all the pairs of a tile."""
    tops = scores.amax(-1, keepdim=True)
    top = tops.new_full((tiles, *tops.shape[1:]), -math.inf) if sinks is None else sinks
    top = top.scatter_reduce(0, tile[:, None, None, None].expand_as(tops), tops, "amax")
    weights = torch.exp(scores - top[tile])

    terms = torch.cat([weights @ v, weights.sum(-1, keepdim=True)], -1)
    sums = terms.new_zeros((tiles, *terms.shape[1:])).index_add_(0, tile, terms)
    total = sums[..., -1:] if sinks is None else sums[..., -1:] + torch.exp(sinks - top)
    return sums[..., :-1] / total
