"""Qwen4's attention block, with the indexer that chooses each token's keys.

The indexer has a few query heads, and one key for each *group* of neighbouring tokens: the mean of
their own, normalised, and rotated as the group's first token is. `attention/sparse.py` describes
the choice. A group may span chunks, so a sequence's state keeps its last tokens' keys and angles.
"""

import functools
from dataclasses import dataclass
from typing import cast

import torch

from batchgen.attention.sparse import Index, SparseBackend, SparseShape
from batchgen.models.history import History
from batchgen.models.layers import Attention, ForwardContext
from batchgen.ops.interface import Angles, HeadNorms, Linear, Operand, Ops


@dataclass(frozen=True, kw_only=True)
class Indexer:
    heads: SparseShape
    qk_proj: Linear
    query_norm: HeadNorms
    key_norm: HeadNorms  # Its weight is in the queries' place: see `_rotated`.
    state_index: int

    def __call__(
        self, x: Operand, angles: Angles, context: ForwardContext
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each token's queries, and the key of the group that it would end."""
        ops, size, ratio = context.ops, self.heads.index_size, self.heads.ratio
        queries, key = self.qk_proj(x).tensor_split([-size], 1)

        own, states = torch.cat([key.float(), *angles], 1), context.batch.states[self.state_index]
        group = cast(History, context.history).look_back(own, states, ratio - 1)
        mean = functools.reduce(torch.add, group[:, :, :size].unbind(1)) / ratio
        cos, sin = (part.contiguous() for part in group[:, 0, size:].chunk(2, 1))
        return (
            self._rotated(ops, queries, angles, self.query_norm),
            self._rotated(ops, mean.to(ops.dtype), (cos, sin), self.key_norm)[:, 0],
        )

    def _rotated(self, ops: Ops, x: torch.Tensor, angles: Angles, norm: HeadNorms) -> torch.Tensor:
        """Normalise and rotate heads as if they were queries. No cache is written."""
        no_cache = x.new_empty((1, 1, 1, self.heads.index_size))
        return ops.rotate_and_cache(x, no_cache, no_cache, None, angles, norm)


@dataclass(frozen=True, kw_only=True)
class SparseAttention:
    attention: Attention  # for its weights
    indexer: Indexer
    input_proj: None = None

    def __call__(self, x: torch.Tensor, context: ForwardContext) -> torch.Tensor:
        ops, own = context.ops, self.attention
        (keys, values), slots, backend, plan = context.batch.caches[own.cache_index]
        backend = cast(SparseBackend, backend)
        index_keys = context.batch.index_keys[own.cache_index]
        angles = context.angles[own.rope]
        for_qkv, for_indexer = ops.operands(x, to=[own.qkv_proj, self.indexer.qk_proj])

        index_queries, group_keys = self.indexer(for_indexer, angles, context)
        backend.cache_groups(group_keys, index_keys, slots)
        qkv, gate = own.qkv_proj(for_qkv).tensor_split([-own.gates], 1)
        q = ops.rotate_and_cache(qkv, keys, values, slots, angles, own.qk_norms)
        index = Index(index_queries, index_keys)
        attended = backend.attend(q, keys, values, plan, own.rule, index).flatten(1)
        return own.o_proj.in_parts(ops.sigmoid_gate(attended, gate, to=own.o_proj))
