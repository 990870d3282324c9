"""Scaled dot-product attention in plain PyTorch, batched over all of a step's sequences.

A *row* is one query head of one token. A *tile* is a fixed number of rows that share a sequence
and a key head, and a *pair* is a tile with one page of keys. All pairs have the same shape, so
they go through one batched product, with no padding to the longest sequence. Pairs are taken in
*rounds* of bounded size.

For example, with 2 query heads for each key head, a prompt of 100 tokens has 200 rows, in 4 tiles
of 64. Tokens 0 to 63 fill two tiles, which see one page of 64 keys. The other two see two pages.
That makes 6 pairs.

On a CPU a row's bits do not depend on the batch, which PyTorch's fused operator cannot offer:
both tile heights are known to sum alike, a maximum has no order, pages are added from left to
right, and a masked page adds exactly zero.
"""

import math
from collections.abc import Iterator
from typing import Generic, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from batchgen.attention.backend import (
    FEATURES,
    Array,
    Backend,
    Batch,
    Heads,
    Plan,
    Rule,
    power_of_two,
)
from batchgen_kernels.ragged import ranges

_PREFILL_ROWS = 64
_ROUND_ELEMENTS = 2**19  # keys gathered at a time: few enough to stay in a CPU's cache


class _Round(NamedTuple, Generic[Array]):
    """Some tiles, with all their pairs."""

    places: Array  # [tiles, key heads, rows]: each row's index among all tokens' heads
    tile: Array  # [pairs]
    pages: Array  # [pairs]
    ahead: Array  # [pairs, rows]: a row's position, less that of the page's first key
    diagonal: Array  # the pairs in which a row must not see a key
    stale: Array  # the slots of all the pairs' pages that are not written yet


class SdpaBackend(Backend):
    features = FEATURES

    def __init__(self, heads: Heads, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(heads, dtype, device)
        self.invariant = device.type == "cpu"
        rows = min(_PREFILL_ROWS, power_of_two(heads.group, 4))
        while device.type == "cpu" and rows < _PREFILL_ROWS and not self._sums_alike(rows):
            rows *= 2
        self._decode_rows = rows
        self._round_elements = _ROUND_ELEMENTS * (1 if device.type == "cpu" else 16)
        self._key_offsets = torch.arange(self.page_size, device=device)

    def _sums_alike(self, rows: int) -> bool:
        """Whether this CPU's BLAS gives the same bits for a tile of `rows` as for a full tile."""
        generator = torch.Generator().manual_seed(0)
        shape = (2, 6, self.page_size, self.heads.size)
        q, k = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        with torch.autocast("cpu", enabled=False):
            few, whole = ((x @ k.mT) @ k for x in (q[:, -rows:].contiguous(), q))
        return torch.equal(few, whole[:, -rows:])

    def plan(self, batch: Batch, tokens: int) -> Plan[np.ndarray]:
        single = batch.counts == 1
        rounds = [
            *self._rounds(batch, single, self._decode_rows),
            *self._rounds(batch, ~single, _PREFILL_ROWS),
        ]
        return Plan(tuple(array.astype(np.int64) for arrays in rounds for array in arrays))

    def _rounds(self, batch: Batch, chosen: np.ndarray, rows: int) -> Iterator[_Round[np.ndarray]]:
        """Cut the chosen sequences into tiles, and those into rounds of bounded size."""
        q_heads, kv_heads, head_size = self.heads
        group = self.heads.group
        tiles_each = np.where(chosen, -(-batch.counts * group // rows), 0)
        sequence, index = ranges(tiles_each)  # each tile's sequence, and its place in that
        counts, lengths = batch.counts[sequence, None], batch.lengths[sequence, None]
        # [tiles, rows]. A tile is filled up with copies of its last row.
        row = np.minimum(index[:, None] * rows + np.arange(rows), counts * group - 1)
        token = np.cumsum(batch.counts)[sequence, None] - counts + row // group
        position = lengths - counts + row // group
        places = (token * q_heads + row % group)[:, None] + group * np.arange(kv_heads)[:, None]

        page_size = self.page_size
        pages_each = position[:, -1] // page_size + 1
        round_pairs = max(1, self._round_elements // (kv_heads * page_size * head_size))
        _, round_sizes = np.unique(np.cumsum(pages_each) // round_pairs, return_counts=True)
        for end, count in zip(np.cumsum(round_sizes), round_sizes, strict=True):
            own = slice(end - count, end)
            tile, page = ranges(pages_each[own])  # each pair's tile, and its page in the sequence
            pages = batch.pages[batch.first_page[sequence[own]][tile] + page]
            first_key = page[:, None] * page_size
            ahead = position[own][tile] - first_key
            diagonal = np.flatnonzero(ahead[:, 0] < page_size - 1)
            unwritten = first_key + np.arange(page_size) >= lengths[own][tile]
            stale = np.flatnonzero(unwritten.repeat(kv_heads, 0))
            yield _Round(places[own], tile, pages, ahead, diagonal, stale)

    def attend(
        self,
        q: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        plan: Plan[torch.Tensor],
        rule: Rule,
    ) -> torch.Tensor:
        size, fields = self.heads.size, len(_Round._fields)
        value_size = self.heads.value_size
        out, rows = q.new_empty((*q.shape[:2], value_size)), q.view(-1, size).float()
        for start in range(0, len(plan.arrays), fields):
            work = _Round(*plan.arrays[start : start + fields])
            places = work.places.index_select(0, work.tile)
            # [pairs, key heads, rows or keys, size]
            tiles = rows.index_select(0, places.view(-1)).view(*places.shape, size)
            k, v = (cache.index_select(0, work.pages).float() for cache in (keys, values))
            v.view(-1, value_size).index_fill_(0, work.stale, 0)  # Unwritten slots may hold NaN.

            scores = self._scores((tiles @ k.mT).mul_(rule.scale), places, work, rule)
            sinks = None if rule.sinks is None else self._for_rows(rule.sinks, work.places)
            result = _weighted_mean(scores, v, work.tile, len(work.places), sinks).to(q.dtype)
            out.flatten(0, 1).index_copy_(0, work.places.view(-1), result.view(-1, value_size))
        return out

    def _scores(
        self, scores: torch.Tensor, places: torch.Tensor, work: _Round[torch.Tensor], rule: Rule
    ) -> torch.Tensor:
        """Apply the rule. Plain causal attention touches only the pairs on the diagonal."""
        if rule.soft_cap:
            scores = rule.soft_cap * torch.tanh(scores / rule.soft_cap)
        if rule.alibi is not None or rule.window:
            distance = work.ahead[:, None, :, None] - self._key_offsets
            if rule.alibi is not None:
                scores -= self._for_rows(rule.alibi, places) * distance
            if rule.window:
                scores.masked_fill_(distance >= rule.window, -math.inf)
        future = work.ahead.index_select(0, work.diagonal)[:, None, :, None] < self._key_offsets
        masked = scores.index_select(0, work.diagonal).masked_fill_(future, -math.inf)
        return scores.index_copy_(0, work.diagonal, masked)

    def _for_rows(self, by_head: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        return by_head[places % self.heads.queries, None]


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
    top = top.scatter_reduce(0, tile.view(-1, 1, 1, 1).expand_as(tops), tops, "amax")
    # exp is slow where it underflows, so stop short of that. Such weights become exactly zero.
    weights = scores.sub_(top.index_select(0, tile)).clamp_(min=-80).exp_()
    F.threshold(weights, 1e-34, 0, inplace=True)

    totals = torch.zeros_like(top).index_add_(0, tile, weights.sum(-1, keepdim=True))
    sums = v.new_zeros((*top.shape[:-1], v.shape[-1])).index_add_(0, tile, weights @ v)
    return sums.div_(totals if sinks is None else totals + torch.exp(sinks - top))
