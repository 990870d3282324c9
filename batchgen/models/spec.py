"""The description of a model that drives the decoder."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from batchgen.attention.contract import Heads, Rule


class Names(NamedTuple):
    """Where a family keeps its tensors, without `.weight` or `.bias`. `{}` is the layer."""

    base: str  # a prefix that checkpoints saved without their head leave out
    embedding: str
    attention_norm: str
    qkv: tuple[str, ...]  # one fused tensor, or three
    attention_out: str
    mlp_norm: str
    mlp_in: tuple[str, ...]  # one tensor, or a gate and what it gates
    mlp_out: str
    final_norm: str
    positions: str | None = None  # learned position embeddings
    query_key_norms: tuple[str, str] | None = None
    projections: tuple[str, str] | None = None  # from the embedding's width, and back to it
    head: str = "lm_head"
    transposed: bool = False  # whether a layer's weights are stored as [inputs, outputs]


class Rope(NamedTuple):
    frequencies: torch.Tensor  # float32 [head size / 2]
    amplitude: float


@dataclass(frozen=True, kw_only=True)
class Spec:
    family: str
    names: Names
    stored_dtype: torch.dtype
    vocabulary: int
    context: int
    longest_context: int = 0  # how far --max-model-len may go past `context`
    width: int
    embedding_width: int
    mlp_width: int
    heads: Heads
    rules: tuple[Rule, ...]  # one for each layer
    activation: str
    tied: bool
    biases: frozenset[str]  # among qkv, attention_out, mlp and norm
    norm_eps: float
    layer_norm: bool = False  # not RMS norm
    norm_weights: bool = True
    norm_after: bool = False  # normalise the stream after each block, not a block's input
    rope: Rope | None = None
    position_offset: int = 0
    end_tokens: int | list[int] | None = None

    @property
    def caches(self) -> tuple[Heads, ...]:
        return (self.heads,) * len(self.rules)

    @property
    def token_bytes(self) -> int:
        queries, keys, size = self.heads
        return 16 * (2 * self.width + (queries + 2 * keys) * size + self.mlp_width)

    @property
    def features(self) -> frozenset[str]:
        return frozenset().union(*(rule.features for rule in self.rules))
