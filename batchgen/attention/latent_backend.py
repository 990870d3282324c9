"""Backends for the compressed cache that `latent_heads.py` describes."""

import torch

from batchgen.attention.backend import Backend, Plan, Rule
from batchgen.attention.cpu_backend import CpuBackend
from batchgen.attention.sdpa_backend import SdpaBackend


class LatentBackend(Backend):
    cache_parts = 1

    def attend_latent(
        self,
        absorbed: torch.Tensor,
        rotary: torch.Tensor,
        cache: torch.Tensor,
        plan: Plan[torch.Tensor],
        rule: Rule,
    ) -> torch.Tensor:
        """A weighted mean of latents, shaped like `absorbed`.

        Args:
            absorbed: [tokens, heads, rank], the part of each query that multiplies latents.
            rotary: [tokens, heads, rotary size], the rest of it.
        """
        q = torch.cat([absorbed, rotary], 2)
        return self.attend(q, cache, cache[..., : self.heads.value_size], plan, rule)


class LatentSdpaBackend(LatentBackend, SdpaBackend):
    pass


class LatentCpuBackend(LatentBackend, CpuBackend):
    pass
