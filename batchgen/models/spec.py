"""The description of a model that drives the decoder."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from batchgen.attention.backend import Heads, Rule
from batchgen.ops.interface import Routing


class Names(NamedTuple):
    """Where a family keeps its tensors, without `.weight` or `.bias`. `{}` is the layer."""

    bases: tuple[str, ...]  # prefixes that may stand before these names
    embedding: str
    attention_norm: str
    qkv: tuple[str, ...]  # one fused tensor, or three
    o_proj: str
    mlp_norm: str
    mlp_in: tuple[str, ...]  # one tensor, or a gate and what it gates
    mlp_out: str
    final_norm: str
    heads: tuple[str, ...] = ("lm_head",)  # any one of these
    positions: str | None = None  # learned position embeddings
    projections: tuple[str, str] | None = None  # from the embedding's width, and back to it
    query_key_norms: tuple[str, str] | None = None
    update_norms: tuple[str, str] | None = None  # on what attention and the MLP add to the residual
    sinks: str | None = None
    layer_factor: str | None = None  # multiplies the residual after a layer
    moe: tuple[str, ...] = ()  # any one of these holds the router and `.experts`
    router: str = "gate"
    expert_parts: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    unused: tuple[str, ...] = ()  # prefixes of tensors that text does not need
    transposed: bool = False  # whether a layer's weights are stored as [inputs, outputs]
    qkv_by_head: bool = False  # whether a fused tensor holds each head's q, k and v together


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: torch.Tensor  # float32, one for each pair of a head's elements that turns
    amplitude: float


class LayerSpec(NamedTuple):
    heads: Heads
    rule: Rule
    intermediate_size: int  # of each expert, if it has those
    rope: Rope | None = None
    routing: Routing | None = None
    reads: int | None = None  # an earlier layer, whose keys and values it uses for its own
    values_from_keys: bool = False  # whether one projection makes both


@dataclass(frozen=True, kw_only=True)
class Spec:
    names: Names
    stored_dtype: torch.dtype
    vocab_size: int
    context: int
    longest_context: int = 0  # how far --max-model-len may go past `context`
    hidden_size: int
    embedding_size: int
    layers: tuple[LayerSpec, ...]
    activation: str
    gated: bool
    tied: bool
    biases: frozenset[str]  # among qkv, o_proj, mlp and norm
    norm_eps: float
    layer_norm: bool = False  # not RMS norm
    norm_weights: bool = True
    norm_offset: float = 0  # added to every norm's stored weights
    norm_after: bool = False  # normalise the residual after each block, not a block's input
    norm_values: bool = False
    parallel: bool = False  # whether a layer's MLP reads the same residual as its attention
    position_offset: int = 0
    embedding_scale: float | None = None
    residual_divisor: float = 1  # the residual is held divided by this: see Granite
    logit_divisor: float = 1
    logit_cap: float | None = None
    per_layer_input_size: int = 0  # of the embeddings that Gemma 4 has for each layer
    end_tokens: int | list[int] | None = None

    @property
    def caches(self) -> tuple[Heads, ...]:
        return tuple(layer.heads for layer in self.layers if layer.reads is None)

    @property
    def windows(self) -> tuple[int | None, ...]:
        """A layer that reads another's cache has the same window."""
        return tuple(layer.rule.window for layer in self.layers if layer.reads is None)

    @property
    def features(self) -> frozenset[str]:
        learnt = frozenset({"sinks"} if self.names.sinks else ())
        return learnt.union(*(layer.rule.features for layer in self.layers))

    @property
    def token_bytes(self) -> int:
        """Room for four float32 copies of the widest activations."""

        def widths(layer: LayerSpec) -> int:
            queries, keys, size = layer.heads
            chosen = layer.routing.chosen if layer.routing else 1
            mlp = chosen * (layer.intermediate_size + self.hidden_size)
            return self.hidden_size + (queries + 2 * keys) * size + mlp

        return 16 * (max(map(widths, self.layers)) + len(self.layers) * self.per_layer_input_size)
