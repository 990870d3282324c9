"""Sparse attention without Triton: copy out a token's keys, and attend to them as usual."""

import numpy as np
import torch

from batchgen.attention.backend import Backend, Batch, Rule, plan_on
from batchgen.attention.cpu_backend import CpuBackend
from batchgen.attention.sdpa_backend import SdpaBackend
from batchgen.attention.sparse import Index, SparseBackend, SparseShape, SparseWork
from batchgen.ops.cpu_linear import PanelLinear, WeightMemory
from batchgen.platforms.cpu import cpu_kernels

_GATHERED_BYTES = 2**22  # of keys at a time: few enough to stay in a CPU's cache


class GatheringBackend(SparseBackend):
    """In plain PyTorch. It is the reference for the kernels."""

    dense_class: type[Backend] = SdpaBackend

    def cache_groups(self, keys: torch.Tensor, cache: torch.Tensor, slots: torch.Tensor) -> None:
        ends = slots % self.heads.ratio == self.heads.ratio - 1  # No slot is padding here.
        cache.flatten(0, 1)[slots[ends] // self.heads.ratio] = keys[ends]

    def _attend_sparse(
        self,
        out: torch.Tensor,
        q: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        index: Index,
        work: SparseWork[torch.Tensor],
        rule: Rule,
    ) -> None:
        table, ratio = work.tokens.long(), self.heads.ratio
        rows, chosen, lengths = [], [], []
        for first, (_, _, first_page, count) in enumerate(table.tolist()):
            if count:
                own_rows, positions = table[first : first + count, :2].T
                pages = work.pages[first_page : first_page + positions[-1] // self.page_size + 1]
                rows.append(own_rows)
                chosen.append(self._choose(index.queries[own_rows], index.keys, pages, positions))
                lengths.append(self.heads.budget + (positions + 1) % ratio)

        at_once = max(1, _GATHERED_BYTES * self.page_size // (self.heads.budget * keys[0].nbytes))
        rounds = (torch.cat(parts).split(at_once) for parts in (rows, chosen, lengths))
        for own_rows, groups, own_lengths in zip(*rounds, strict=True):
            k, v = self._gathered(keys, groups), self._gathered(values, groups)
            own = np.arange(len(groups))
            first_page = own * (len(k) // len(own))
            step = Batch(
                np.ones_like(own), own_lengths.cpu().numpy(), first_page, np.arange(len(k))
            )
            plan = plan_on(self.device, self.dense.plan(step, len(own)))
            out[own_rows] = self.dense.attend(q[own_rows], k, v, plan, rule)

    def _choose(
        self, queries: torch.Tensor, cache: torch.Tensor, pages: torch.Tensor, ends: torch.Tensor
    ) -> torch.Tensor:
        """For the tokens at the positions `ends`: the best groups in order, and then their own.

        A group is named by its place in the cache. The last is repeated to fill a page.
        """
        ratio, in_page = self.heads.ratio, cache.shape[1]
        whole, kept = (ends[:, None] + 1) // ratio, self.heads.budget // ratio
        index_keys = cache[pages].flatten(0, 1)[: int(whole[-1])].float()
        products = self._products(queries.flatten(0, 1).float(), index_keys)
        first_head, *other_heads = products.relu().unflatten(0, (len(ends), -1)).unbind(1)
        scores = sum(other_heads, first_head)
        scores = scores.masked_fill(torch.arange(len(index_keys), device=self.device) >= whole, -1)

        best = scores.argsort(dim=1, descending=True, stable=True)[:, :kept].sort(1).values
        own = (ends[:, None] // ratio).expand(-1, in_page - kept % in_page)
        groups = torch.cat([best, own], 1)
        return pages[groups // in_page].long() * in_page + groups % in_page

    def _products(self, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        """[queries, keys]. A matrix product's bits would depend on their numbers."""
        return torch.stack([(keys * query).sum(1) for query in queries])

    def _gathered(self, cache: torch.Tensor, groups: torch.Tensor) -> torch.Tensor:
        """New pages that hold these groups of keys or values."""
        key_heads, in_page = self.heads.keys, self.page_size // self.heads.ratio
        groups, head = groups.view(-1, 1, in_page), torch.arange(key_heads, device=self.device)
        places = (groups // in_page * key_heads + head[:, None]) * in_page + groups % in_page
        pieces = cache.view(-1, self.heads.ratio * self.heads.size)
        return pieces.index_select(0, places.flatten()).view(-1, *cache.shape[1:])


class CpuSparseBackend(GatheringBackend):
    """The same, with every sum made by our CPU kernels."""

    dense_class = CpuBackend

    def __init__(self, heads: SparseShape, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(heads, dtype, device)
        self._library, self._memory = cpu_kernels(), WeightMemory()

    def _products(self, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        return PanelLinear(self._library, self._memory, queries, None, torch.float32)(keys).T
