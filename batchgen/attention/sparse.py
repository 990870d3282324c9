"""Sparse attention: an indexer chooses the keys that each token attends to.

A sequence is cut into *groups* of `ratio` tokens, and each whole group has one index key. A token
scores the whole groups so far, by the sum over its index heads of `relu(query . key)`. It attends
to the best, up to a `budget` of tokens, and to its own unfinished group. With groups of 2 and a
budget of 4:

    groups       AB     CD     EF     G
    G's scores   0.7    0.2    0.2
    G sees       AB     CD            G      A tie goes to the earlier group.

A token near the start keeps every group, and ordinary attention runs it. The others are *sparse*.
Only its position decides which a token is, so its bits are the same in any step.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Generic, NamedTuple

import numpy as np
import torch

from batchgen.attention.backend import (
    Array,
    Backend,
    Batch,
    Heads,
    Plan,
    Rule,
    SpecialHeads,
)
from batchgen_kernels.ragged import grown, ranges

_TILE_TOKENS = 16  # that are scored together


@dataclass(frozen=True)
class SparseShape(SpecialHeads):
    index_heads: int
    index_size: int
    budget: int  # tokens, in whole groups
    ratio: int  # tokens in a group. It divides the page size.

    description = "sparse attention"

    @property
    def first_sparse(self) -> int:
        """The first position with more whole groups than the budget holds."""
        return self.budget + self.ratio - 1


class Index(NamedTuple):
    queries: torch.Tensor  # [tokens, index heads, index size]
    keys: torch.Tensor  # the layer's cache of them, [pages, *index_shape()]


class SparseWork(NamedTuple, Generic[Array]):
    """The first arrays of a plan. Those of ordinary attention follow, if any token needs it."""

    # [*, 4], for each sparse token: its row in the step, its position, where its sequence's pages
    # start in `pages`, and the number of tokens in the tile that it begins, or else 0.
    tokens: Array
    pages: Array
    dense_first: Array  # the step's rows, those of ordinary attention first; empty if it has all
    room: Array  # [0, n]: its shape says that no token has more than n groups


class SparseBackend(Backend):
    """Divides a step between ordinary attention and `_attend_sparse`."""

    heads: SparseShape
    dense_class: type[Backend]
    tile_tokens = _TILE_TOKENS

    def __init__(self, heads: SparseShape, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(heads, dtype, device)
        self.dense = self.dense_class(Heads(*heads), dtype, device)
        self.invariant = self.dense.invariant

    def page_shape(self) -> tuple[int, ...]:
        return self.dense.page_shape()

    def index_shape(self) -> tuple[int, ...]:
        return self.page_size // self.heads.ratio, self.heads.index_size

    def plan(self, batch: Batch, tokens: int) -> Plan[np.ndarray]:
        starts = batch.lengths - batch.counts
        dense_counts = np.clip(self.heads.first_sparse - starts, 0, batch.counts)
        dense = Batch(dense_counts, starts + dense_counts, batch.first_page, batch.pages)
        has_dense = dense_counts > 0
        arrays = self.dense.plan(dense.part(has_dense), tokens).arrays if has_dense.any() else ()
        return Plan((*self._sparse_work(batch, dense_counts, tokens), *arrays))

    def _sparse_work(
        self, batch: Batch, dense_counts: np.ndarray, tokens: int
    ) -> SparseWork[np.ndarray]:
        """Its shapes take few values, since each needs a graph."""
        owner, index = ranges(batch.counts - dense_counts)
        if not len(owner):
            return SparseWork(*[np.zeros(0, np.int32)] * len(SparseWork._fields))
        places = dense_counts[owner] + index
        rows = (np.cumsum(batch.counts) - batch.counts)[owner] + places
        positions = (batch.lengths - batch.counts)[owner] + places
        # A tile has one sequence, and lies within one aligned run of `tile_tokens`.
        leaders = np.flatnonzero((index == 0) | (np.arange(len(rows)) % self.tile_tokens == 0))

        table = np.zeros((tokens, 4), np.int32)  # Padding has the position 0, which is not sparse.
        table[: len(rows), :3] = np.column_stack([rows, positions, batch.first_page[owner]])
        table[leaders, 3] = np.diff(leaders, append=len(rows))
        pages = np.zeros(grown(len(batch.pages), 2**14), np.int32)
        pages[: len(batch.pages)] = batch.pages
        is_sparse = np.zeros(tokens, bool)
        is_sparse[rows] = True
        dense_first = np.argsort(is_sparse, kind="stable") if dense_counts.any() else rows[:0]
        room = grown(int(batch.lengths.max()) // self.heads.ratio, 2**10)
        return SparseWork(table, pages, dense_first, np.zeros((0, room), np.int32))

    def attend(
        self,
        q: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        plan: Plan[torch.Tensor],
        rule: Rule,
        index: Index | None = None,
    ) -> torch.Tensor:
        fields = len(SparseWork._fields)
        work, dense_plan = SparseWork(*plan.arrays[:fields]), Plan(plan.arrays[fields:])
        if not len(work.tokens):
            return self.dense.attend(q, keys, values, dense_plan, rule)
        if index is None:
            raise ValueError("tokens beyond the budget of sparse attention need an index")
        out = torch.empty_like(q)
        if len(work.dense_first):
            dense_q = q.index_select(0, work.dense_first)
            dense_out = self.dense.attend(dense_q, keys, values, dense_plan, rule)
            out.index_copy_(0, work.dense_first, dense_out)
        self._attend_sparse(out, q, keys, values, index, work, rule)
        return out

    @abstractmethod
    def cache_groups(self, keys: torch.Tensor, cache: torch.Tensor, slots: torch.Tensor) -> None:
        """Store the index `keys`, [tokens, index size], of the tokens that end a group."""

    @abstractmethod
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
        """Write the sparse tokens' rows of `out`."""
