"""What an engine must offer to be measured, and the measurement that all of them go through."""

import time
from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
import torch.nn.functional as F

from batchgen.bench.workloads import Item
from batchgen.data.errors import BatchgenError

HEADS, KEY_HEADS, HEAD_SIZE, LENGTH = 32, 8, 128, 1024


class Contender(ABC):
    version: str
    device: torch.device

    @abstractmethod
    def generate(self, items: list[Item]) -> list[int]:
        """Run the items, empty any prefix cache, and return each one's count of new tokens."""

    def linear(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """The engine's float32 linear layer, for a bfloat16 weight."""
        return F.linear(x, weight.float())

    def attention(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor | None:
        """The engine's causal attention on [tokens, heads, size], or None if it is out of reach."""
        return _causal_attention(q, k, v)


class Measurement(NamedTuple):
    version: str
    seconds: list[float]
    linear_error: float | None  # relative L2 against float64, in float32 runs
    attention_error: float | None


def measure(contender: Contender, items: list[Item], dtype: str, repeats: int) -> Measurement:
    # The warm-up has every prompt, and passes through every batch size as its outputs end.
    contender.generate([Item(item.prompt, 2 + index % 32) for index, item in enumerate(items)])
    seconds = []
    for _ in range(repeats):
        began = time.perf_counter()
        made = contender.generate(items)
        seconds.append(time.perf_counter() - began)
        if made != [item.output_tokens for item in items]:
            raise BatchgenError(f"{contender.version} did not make the tokens that were asked for")
    errors = _errors(contender) if dtype == "float32" else (None, None)
    return Measurement(contender.version, seconds, *errors)


def _errors(contender: Contender) -> tuple[float, float | None]:
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32).to(contender.device)

    def distance(found: torch.Tensor, exact: torch.Tensor) -> float:
        return float((found - exact).norm() / exact.norm())

    x, weight = normal(256, 4096), normal(4096, 4096).bfloat16()
    q, k, v = (normal(LENGTH, heads, HEAD_SIZE) for heads in (HEADS, KEY_HEADS, KEY_HEADS))
    linear = distance(contender.linear(x, weight), F.linear(x.double(), weight.double()))
    attended = contender.attention(q, k, v)
    if attended is None:
        return linear, None
    return linear, distance(attended, _causal_attention(q.double(), k.double(), v.double()))


def _causal_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return attended[0].transpose(0, 1)
