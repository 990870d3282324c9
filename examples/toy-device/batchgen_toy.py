"""A make-believe accelerator that keeps its tensors in the CPU's memory, so it runs anywhere.

pip install ./examples/toy-device
batchgen run --device toy --model HuggingFaceTB/SmolLM2-135M-Instruct --prompt Hello
python -m batchgen_toy  # checks the backend
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import psutil
import torch

from batchgen import BatchgenError
from batchgen.plugins import Backend, Batch, Heads, Plan, Platform, Rule, check_backend


class ToyPlatform(Platform):
    device_type = "cpu"  # A real one names the type that its PyTorch extension adds, such as "npu".
    backends = ("gather", "sdpa")  # sdpa takes the models that gather cannot.
    dtypes = (torch.float32, torch.float16)
    has_graphs = False

    @classmethod
    def is_present(cls) -> bool:
        return True  # A real one asks its driver.

    def name(self) -> str:
        return "Toy One"

    def free_bytes(self) -> int:
        return min(2**30, psutil.virtual_memory().available)

    def adjust(self, settings: Mapping[str, Any]) -> Mapping[str, Any]:
        return {"max_num_seqs": min(settings["max_num_seqs"], 8)}


class GatherBackend(Backend):
    """For each sequence, gather its keys from their pages and attend to them densely."""

    page_size = 16
    features = frozenset({"window"})

    def __init__(self, heads: Heads, dtype: torch.dtype, device: torch.device) -> None:
        if device.type != ToyPlatform.device_type:
            raise BatchgenError("it needs a toy device")
        super().__init__(heads, dtype, device)

    def plan(self, batch: Batch, tokens: int) -> Plan[np.ndarray]:
        """One array for each sequence: the page of each of its keys."""
        pages = tuple(
            batch.pages[first + np.arange(length) // self.page_size].astype(np.int64)
            for first, length in zip(batch.first_page, batch.lengths, strict=True)
        )
        return Plan(pages, tuple(batch.counts.tolist()))

    def attend(
        self,
        q: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        plan: Plan[torch.Tensor],
        rule: Rule,
    ) -> torch.Tensor:
        results = []
        for own, pages in zip(q.split(plan.constants), plan.arrays, strict=True):
            key = torch.arange(len(pages), device=q.device)
            k, v = (cache[pages, :, key % self.page_size].float() for cache in (keys, values))
            grouped = own.float().unflatten(1, (self.heads.keys, self.heads.group))
            scores = torch.einsum("qhgd,khd->hgqk", grouped, k) * rule.scale
            behind = key[-len(own) :, None] - key
            scores.masked_fill_((behind < 0) | (behind >= (rule.window or len(key))), -math.inf)
            results.append(torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), v).flatten(1, 2))
        return torch.cat(results).to(q.dtype).contiguous()


if __name__ == "__main__":
    for case, error in check_backend(GatherBackend, "toy").items():
        print(f"{error:.1e}  {case}")
