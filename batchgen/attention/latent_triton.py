"""The backend for batchgen's Triton kernel for latent attention."""

import torch

from batchgen.attention.backend import Heads, Plan, Rule
from batchgen.attention.latent_backend import LatentBackend
from batchgen.attention.triton_backend import TritonBackend
from batchgen.protocol.errors import BatchgenError
from batchgen_kernels import launch
from batchgen_kernels.attention_work import Work
from batchgen_kernels.latent_attention import MAX_RANK, head_group, latent_attention

_ROTARY_SIZES = (16, 32, 64)


class LatentTritonBackend(LatentBackend, TritonBackend):
    features: frozenset[str] = frozenset()

    def __init__(self, heads: Heads, dtype: torch.dtype, device: torch.device) -> None:
        rank, rotary = heads.value_size, heads.size - heads.value_size
        if rotary not in _ROTARY_SIZES or rank % 16 or rank > MAX_RANK:
            raise BatchgenError(
                "attention backend triton needs a qk_rope_head_dim of 16, 32 or 64, and a "
                f"kv_lora_rank that is a multiple of 16 up to {MAX_RANK}, not {rotary} and {rank}. "
                "Use --attention-backend sdpa."
            )
        super().__init__(heads, dtype, device)
        gpu = launch.device_properties(device)
        self._tiles = launch.latent_tiles(gpu, dtype.itemsize, heads.queries)
        self._group = head_group(heads.queries, self._tiles)

    def attend_latent(
        self,
        absorbed: torch.Tensor,
        rotary: torch.Tensor,
        cache: torch.Tensor,
        plan: Plan[torch.Tensor],
        rule: Rule,
    ) -> torch.Tensor:
        absorbed, rotary, work = absorbed.contiguous(), rotary.contiguous(), Work(*plan.arrays)
        return latent_attention(absorbed, rotary, cache, work, self._tiles, rule.scale)

    def attend(
        self,
        q: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        plan: Plan[torch.Tensor],
        rule: Rule,
    ) -> torch.Tensor:
        absorbed, rotary = q.tensor_split([self.heads.value_size], 2)
        return self.attend_latent(absorbed, rotary, keys, plan, rule)
