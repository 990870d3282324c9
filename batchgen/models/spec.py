"""The description of a model that drives the decoder."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from batchgen.attention.backend import Heads, Rule
from batchgen.attention.sparse_heads import SparseHeads
from batchgen.models.history import window_size
from batchgen.ops.interface import Routing
from batchgen.ops.recurrent import RecurrentShape


class Names(NamedTuple):
    """Where a family keeps its tensors, without `.weight` or `.bias`. `{}` is the layer."""

    bases: tuple[str, ...]  # prefixes that may stand before these names
    embeddings: tuple[str, ...]  # any one of these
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
    expert_parts: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    shared_expert: str | None = None  # beside the router, with the same parts
    shared_expert_gate: str | None = None
    recurrent: str = ""  # holds a recurrent layer's tensors
    recurrent_in: tuple[str, ...] = ()  # the modules there that make its input projection
    unused: tuple[str, ...] = ()  # prefixes of tensors that text does not need
    transposed: bool = False  # whether a layer's weights are stored as [inputs, outputs]
    qkv_by_head: bool = False  # whether a fused tensor holds each head's q, k and v together
    experts_transposed: bool = False  # whether they may be stored as [experts, inputs, outputs]


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: torch.Tensor  # float32, one for each pair of a head's elements that turns
    # The same from correctly rounded powers. PyTorch's have a last bit that varies by processor.
    portable_frequencies: torch.Tensor
    amplitude: float
    # Ministral 3 scales queries by 1 + beta * log(1 + position // period). This is (beta, period).
    query_scaling: tuple[float, int] | None = None


class MoESpec(NamedTuple):
    routing: Routing
    intermediate_size: int  # of each expert
    latent_size: int | None = None  # if set, the experts work on a projection of this width
    sigmoid: bool = False  # whether shares are sigmoids, and not a softmax
    factor: float = 1  # on every share


class LatentSpec(NamedTuple):
    """The projections of latent attention. Its `LatentHeads` describe its cache."""

    query_rank: int | None  # if set, queries are compressed to this width too
    plain_size: int  # the part of a query head that does not rotate
    value_size: int
    interleaved: bool  # whether neighbours turn together, and not the two halves of a rotary part


class StreamShape(NamedTuple):
    """A residual of several streams: see `streams.py`."""

    streams: int
    rank: int


class NgramSpec(NamedTuple):
    """See `ngram_embedding.py`."""

    longest: int  # tokens in an n-gram
    heads: int  # for each length from 2 up
    size: int  # of all heads' rows together
    head_rows: int  # about how many each head has
    conv_width: int
    end_token: int

    @property
    def all_heads(self) -> int:
        return (self.longest - 1) * self.heads

    @property
    def conv_reach(self) -> int:
        """How far back the convolution looks. Its taps lie `longest` tokens apart."""
        return (self.conv_width - 1) * self.longest


class LayerSpec(NamedTuple):
    """Attention or a recurrent block, and then an MLP, experts or both. Any may be absent."""

    heads: Heads | None = None
    rule: Rule = Rule(1.0)
    intermediate_size: int = 0  # of the MLP, which beside experts is the shared expert
    rope: Rope | None = None
    moe: MoESpec | None = None
    recurrent: RecurrentShape | None = None
    reads: int | None = None  # an earlier layer, whose keys and values it uses for its own
    values_from_keys: bool = False  # whether one projection makes both
    latent: LatentSpec | None = None
    ngrams: NgramSpec | None = None  # an embedding that is added before a recurrent block


@dataclass(frozen=True, kw_only=True)
class Spec:
    names: Names
    stored_dtype: torch.dtype
    vocab_size: int
    context: int
    longest_context: int = 0  # how far --max-model-len may go past `context`
    min_prompt_tokens: int = 1  # see `ModelConfig`
    hidden_size: int
    embedding_size: int
    layers: tuple[LayerSpec, ...]
    activation: str
    gated: bool
    tied: bool
    biases: frozenset[str]  # among qkv, o_proj, mlp, norm, conv and recurrent
    norm_eps: float
    layer_norm: bool = False  # not RMS norm
    norm_weights: bool = True
    norm_offset: float = 0  # added to every norm's stored weights
    norm_after: bool = False  # normalise the residual after each block, not a block's input
    norm_values: bool = False
    parallel: bool = False  # whether a layer's MLP reads the same residual as its attention
    gated_attention: bool = False  # whether q_proj also makes a gate for each head's output
    experts_apart: bool = False  # whether experts and the MLP have their own norms, as in Gemma 4
    time_step_limits: tuple[float, float] = (0, math.inf)  # of recurrent layers
    sigmoid_recurrent_gate: bool = False
    streams: StreamShape | None = None  # If set, the names of norms are those of hyper-connections.
    position_offset: int = 0
    embedding_scale: float | None = None
    residual_divisor: float = 1  # the residual is held divided by this: see Granite
    logit_divisor: float = 1
    logit_cap: float | None = None
    per_layer_input_size: int = 0  # of the embeddings that Gemma 4 has for each layer
    end_tokens: int | list[int] | None = None
    generates: bool = True  # If not, its hidden states are pooled, and it needs no output head.

    @property
    def caches(self) -> tuple[Heads, ...]:
        return tuple(layer.heads for layer in self.layers if layer.heads and layer.reads is None)

    @property
    def windows(self) -> tuple[int | None, ...]:
        """A layer that reads another's cache has the same window."""
        writers = (layer for layer in self.layers if layer.heads and layer.reads is None)
        return tuple(layer.rule.window for layer in writers)

    @property
    def state_sizes(self) -> tuple[int, ...]:
        """Those of recurrent blocks, and then the windows of `history.py`."""
        recurrent = [layer.recurrent.state_size for layer in self.layers if layer.recurrent]
        return (*recurrent, *(size for layer in self.layers for size in self._window_sizes(layer)))

    def first_window_state(self, layer: int) -> int:
        """Where a layer's windows start among the states."""
        return len(self.state_sizes) - sum(map(len, map(self._window_sizes, self.layers[layer:])))

    def _window_sizes(self, layer: LayerSpec) -> list[int]:
        if isinstance(layer.heads, SparseHeads) and layer.rope:  # index keys, cosines and sines
            width = layer.heads.index_size + 2 * len(layer.rope.frequencies)
            return [window_size(layer.heads.ratio - 1, width)]
        if ngrams := layer.ngrams:  # tokens, and the convolution's inputs
            convolved = window_size(ngrams.conv_reach, self.residual_size)
            return [window_size(ngrams.longest - 1, 1), convolved]
        return []

    @property
    def residual_size(self) -> int:
        return self.hidden_size * (self.streams.streams if self.streams else 1)

    @property
    def features(self) -> frozenset[str]:
        learnt = frozenset({"sinks"} if self.names.sinks else ())
        return learnt.union(*(layer.rule.features for layer in self.layers))

    @property
    def token_bytes(self) -> int:
        """Room for four float32 copies of the widest activations."""

        def widths(layer: LayerSpec) -> int:
            total = self.residual_size
            if layer.heads:
                queries, keys, size = layer.heads
                total += ((1 + self.gated_attention) * queries + 2 * keys) * size
                if layer.latent:
                    total += queries * (layer.latent.plain_size + layer.latent.value_size)
            if layer.recurrent:
                total += layer.recurrent.projected + 2 * layer.recurrent.values
            if layer.intermediate_size:
                total += layer.intermediate_size + self.hidden_size
            if layer.moe:
                routing, inner = layer.moe.routing, layer.moe.intermediate_size
                total += routing.experts + routing.chosen * (inner + self.hidden_size)
            if layer.ngrams:  # Before the blocks, a token may hold two windows and 8 more rows.
                rows = 2 * layer.ngrams.conv_reach + 8
                total = max(total, rows * self.residual_size // 4)
            return total

        return 16 * (max(map(widths, self.layers)) + len(self.layers) * self.per_layer_input_size)
