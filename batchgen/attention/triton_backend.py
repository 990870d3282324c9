"""The backend for batchgen's Triton attention kernel, in float32, float16 and bfloat16."""

from abc import abstractmethod

import numpy as np
import torch

from batchgen.attention.backend import FEATURES, Backend, Batch, Heads, Plan, Rule
from batchgen_kernels import kv_cache, launch, variants
from batchgen_kernels.attention import attention
from batchgen_kernels.attention_work import Sequences, Work, plan_work, with_pages
from batchgen_kernels.variants import Variant


class TritonBackend(Backend):
    features = FEATURES
    runs_our_kernel = True
    pads_with_zeros = True

    def __init__(self, heads: Heads, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(heads, dtype, device)
        self.invariant = device.type != "cpu"  # The interpreter does not sum as tensor cores do.
        gpu = launch.device_properties(device)
        self._tiles = launch.attention_tiles(gpu, dtype.itemsize, heads.size, heads.group)
        self._group = heads.group  # rows to a token
        self._uses_planes = dtype == torch.float32  # See `batchgen_kernels.kv_cache`.
        if self._uses_planes:
            self.page_size = kv_cache.PLANES_PAGE

    def variant(self, rule: Rule) -> Variant:
        return variants.built_in(rule.window, rule.soft_cap, rule.alibi, rule.sinks)

    def page_shape(self) -> tuple[int, ...]:
        if self._uses_planes:
            return kv_cache.planes_shape(self.heads.keys, self.heads.size)
        return super().page_shape()

    def convert_cache(self, cache: torch.Tensor) -> torch.Tensor:
        return kv_cache.to_planes(cache) if self._uses_planes else cache

    def plain_cache(self, pages: torch.Tensor) -> torch.Tensor:
        return kv_cache.from_planes(pages) if self._uses_planes else pages

    def can_replay(self, batch: Batch) -> bool:
        return True

    def plan(self, batch: Batch, tokens: int) -> Plan[np.ndarray]:
        step = Sequences(batch.counts, batch.lengths, batch.first_page, batch.pages, self.page_size)
        return Plan(tuple(plan_work(step, self._group, self._tiles, tokens)))

    def replan(self, plan: Plan[np.ndarray], batch: Batch) -> Plan[np.ndarray] | None:
        work = with_pages(Work(*plan.arrays), batch.pages)
        return Plan(tuple(work)) if work else None

    def attend(
        self,
        q: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        plan: Plan[torch.Tensor],
        rule: Rule,
    ) -> torch.Tensor:
        work, variant = Work(*plan.arrays), self.variant(rule)
        return attention(q, keys, values, work, self._tiles, rule.scale, variant, rule.cache_scales)


class Fp8TritonBackend(TritonBackend):
    """The same kernel over an FP8 cache. Its plain pages still lack `Rule.cache_scales`."""

    def __init__(self, heads: Heads, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(heads, dtype, device)
        gpu = launch.device_properties(device)
        self._tiles = launch.fp8_attention_tiles(gpu, heads.size, heads.group)

    def page_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn

    def convert_cache(self, cache: torch.Tensor) -> torch.Tensor:
        return cache.to(self.page_dtype())

    def plain_cache(self, pages: torch.Tensor) -> torch.Tensor:
        return pages.to(self.dtype)


class VariantBackend(TritonBackend):
    """The Triton kernel with a plugin's `variant` inlined. `features` lists what it supports."""

    features: frozenset[str] = frozenset()

    @abstractmethod
    def variant(self, rule: Rule) -> Variant:
        """The change to causal attention for the layer that has this rule."""
