"""Sparse attention on our Triton kernels. The host never reads the work back."""

import torch

from batchgen.attention.backend import Batch, Rule
from batchgen.attention.sparse import Index, SparseBackend, SparseShape, SparseWork
from batchgen.attention.triton_backend import TritonBackend
from batchgen.protocol.errors import BatchgenError
from batchgen_kernels import launch, sparse_attention

_MAX_HEAD_SIZE = 256
_MAX_INDEX_HEADS = 32


class TritonSparseBackend(SparseBackend):
    dense_class = TritonBackend
    runs_our_kernel = True

    def __init__(self, heads: SparseShape, dtype: torch.dtype, device: torch.device) -> None:
        if (
            max(heads.size, heads.index_size) > _MAX_HEAD_SIZE
            or heads.index_heads > _MAX_INDEX_HEADS
        ):
            raise BatchgenError(
                f"sparse attention in triton takes head sizes up to {_MAX_HEAD_SIZE}, and up to "
                f"{_MAX_INDEX_HEADS} heads in the indexer: use --attention-backend sdpa"
            )
        super().__init__(heads, dtype, device)
        gpu = launch.device_properties(device)
        sizes = heads.size, heads.index_heads, heads.index_size
        self.tiles = sparse_attention.sparse_tiles(gpu, dtype.itemsize, *sizes)
        self.tile_tokens = self.tiles.tokens

    def index_shape(self) -> tuple[int, ...]:
        groups, size = super().index_shape()
        return groups, size + (self.dtype == torch.float32)  # Planes have a scale for each key.

    def can_replay(self, batch: Batch) -> bool:
        return True

    def cache_groups(self, keys: torch.Tensor, cache: torch.Tensor, slots: torch.Tensor) -> None:
        sparse_attention.cache_groups(keys, cache, slots, self.heads.ratio)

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
        ratio, room = self.heads.ratio, work.room.shape[1]
        chosen = sparse_attention.choose_groups(
            *index, work.tokens, work.pages, room, self.heads.budget // ratio, ratio, self.tiles
        )
        sparse_attention.attend_groups(
            out, q, keys, values, work.tokens, chosen, ratio, rule.scale, self.tiles
        )
