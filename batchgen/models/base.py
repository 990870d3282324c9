"""What the engine asks of a model, whether it is our decoder or transformers' own code."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from batchgen.attention.backend import Backend, Heads, Plan
from batchgen.models.lora.layers import LoraManager
from batchgen.ops.interface import Ops


class ForwardBatch(NamedTuple):
    """One step's inputs, on the device. The first four are int32 [tokens]."""

    tokens: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor  # see `Ops.rotate_and_cache`
    lora_ids: torch.Tensor  # 0 is the base model, and i + 1 is adapter i
    caches: Sequence[torch.Tensor]  # each [2, pages, key heads, page size, head size]
    attention: Backend
    plan: Plan[torch.Tensor]


class Model(ABC):
    nbytes: int

    @abstractmethod
    def forward(self, batch: ForwardBatch, rows: torch.Tensor | None = None) -> torch.Tensor:
        """Run all layers, and return [tokens, hidden size], or only those `rows`."""

    @abstractmethod
    def compute_logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """float32 [rows, vocabulary], from rows of `hidden`."""


class LoadContext(NamedTuple):
    ops: Ops
    device: torch.device
    dummy: bool  # whether to make the weights at random
    lora: LoraManager | None
    on_layer: Callable[[int, int], None]  # is told (done, total)


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """What is known of a model before its weights are fetched."""

    stored_dtype: torch.dtype
    vocab_size: int
    context: int
    longest_context: int = 0  # how far --max-model-len may go past `context`
    eos_token_id: int | list[int] | None
    hidden_size: int  # of what `Model.forward` returns
    token_bytes: int  # a bound on the working memory for each token of a step
    caches: tuple[Heads, ...]  # one for each layer that writes keys and values
    features: frozenset[str]  # see `Rule.features`
    load: Callable[[LoadContext], Model]
    route: str | None = None  # what to tell the user, if the model is not run by our decoder
    varies: str | None = None  # why its own code makes a row's bits depend on the batch
    replayable: bool = True  # whether a step may be recorded as a graph

    @property
    def head_shapes(self) -> list[Heads]:
        """The distinct ones, widest first."""
        return sorted(set(self.caches), key=lambda heads: (-heads.size, heads))
