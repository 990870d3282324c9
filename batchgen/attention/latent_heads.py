"""The shape of a compressed cache, in which all heads share one key, and a value is part of it.

A token's key is its *latent*, followed by a short *rotary* part that carries its position. Its
value is the latent again. GLM-4.7-Flash so caches 512 + 64 numbers for a token, where the keys and
values of its 20 heads have 10,240. `models/latent_attention.py` makes queries to match.
"""

from dataclasses import dataclass

from batchgen.attention.backend import Backend, SpecialHeads
from batchgen.attention.latent_backend import LatentCpuBackend, LatentSdpaBackend


@dataclass(frozen=True)
class LatentHeads(SpecialHeads):
    """`keys` is 1, and `size` is that of a whole key."""

    rank: int  # the size of a latent
    description = "latent attention"

    @property
    def value_size(self) -> int:
        return self.rank

    @property
    def rotary_size(self) -> int:
        return self.size - self.rank

    def backend_class(self, name: str) -> type[Backend]:
        if name == "triton":  # Triton is imported only where it is used.
            from batchgen.attention.latent_triton import LatentTritonBackend

            return LatentTritonBackend
        return LatentCpuBackend if name == "cpu" else LatentSdpaBackend
