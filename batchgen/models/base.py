"""The engine's interface to a model, be it batchgen's decoder or transformers' code."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch

from batchgen.attention.backend import Backend, Heads, Plan
from batchgen.models.lora.layers import LoraManager
from batchgen.models.offload import Offloader
from batchgen.models.quantization.config import Quantization
from batchgen.models.spec import Spec
from batchgen.ops.interface import Ops
from batchgen.platforms.base import Platform
from batchgen.protocol.pooling import PoolingSpec

if TYPE_CHECKING:
    from batchgen.platforms.rank_group import RankGroup


class PagedCache(NamedTuple):
    """One attention layer's KV cache, with this step's slots, backend and plan."""

    keys_and_values: torch.Tensor  # [backend.cache_parts, pages, *backend.page_shape()]
    slots: torch.Tensor  # int32 [tokens]: see `Ops.rotate_and_cache`
    backend: Backend
    plan: Plan[torch.Tensor]


class ImageSpan(NamedTuple):
    """An image whose tokens see each other in both directions. The step has at least its last."""

    start: int  # in its sequence
    end: int
    rows: slice  # among the step's tokens
    pages: list[torch.Tensor]  # for each layer's cache, the sequence's block table


class ImageRows(NamedTuple):
    """A step's tokens that stand for parts of images."""

    rows: torch.Tensor  # int64, among the step's tokens
    # [levels, rows, hidden size]. Level 0 is the embedding, and level i is added after i layers.
    features: torch.Tensor
    positions: torch.Tensor | None  # with M-RoPE, [rows, turning pairs]
    spans: Sequence[ImageSpan] = ()
    only_windowed: bool = False  # whether full attention stays causal within `spans`


class ForwardBatch(NamedTuple):
    """One step's inputs, on the device. The first three are int32 [tokens].

    `chunks` is for recurrent layers: int32 [*, 6]. A row has a chunk's first token in the step, its
    number of tokens, the state that it starts from (-1 for a sequence's start), and the state that
    it ends in. The two may be one. Then come how many of its last tokens are drafts that may be
    undone, and how many rejected drafts to undo before it. Neither is above
    `Ops.max_undone_drafts`. Rows of no tokens are padding.
    """

    tokens: torch.Tensor
    positions: torch.Tensor
    lora_ids: torch.Tensor  # 0 is the base model, and i + 1 is adapter i
    caches: Sequence[PagedCache]
    states: Sequence[torch.Tensor] = ()  # for each recurrent layer, float32 [states, its size]
    chunks: torch.Tensor | None = None
    images: ImageRows | None = None
    index_keys: Sequence[torch.Tensor] = ()  # for each sparse attention layer: see `Index`
    is_real: torch.Tensor | None = None  # bool [tokens], if a graph's padding may follow them


class Model(ABC):
    nbytes: int

    @property
    def active_bytes(self) -> int:
        """Of the weights that one token takes. That leaves out the experts it does not choose."""
        return self.nbytes

    @abstractmethod
    def forward(self, batch: ForwardBatch, rows: torch.Tensor | None = None) -> torch.Tensor:
        """Run all layers, and return [tokens, hidden size], or only those `rows`."""

    @abstractmethod
    def compute_logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """[rows, vocabulary], from rows of `hidden`: in float32, or in the model's type."""

    def replay_problem(self, platform: Platform, context: int) -> str | None:
        """Why a step must not be recorded as a graph, if it must not."""
        return None


class LoadContext(NamedTuple):
    ops: Ops
    device: torch.device
    dummy: bool  # whether to make the weights at random
    lora: LoraManager | None
    on_layer: Callable[[int, int], None]  # called with (layers loaded, total layers)
    offloader: Offloader
    group: "RankGroup | None" = None  # the ranks among which to split the model
    fp8_cache: bool = False  # whether to read the cache's scales


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """What is known of a model before its weights are fetched."""

    stored_dtype: torch.dtype
    vocab_size: int
    context: int
    longest_context: int = 0  # how far --max-model-len may go past `context`
    min_prompt_tokens: int = 1  # more only under LongRoPE's long scaling
    eos_token_id: int | list[int] | None
    hidden_size: int  # of what `Model.forward` returns
    token_bytes: int  # a bound on the working memory for each token of a step
    caches: tuple[Heads, ...]  # one for each layer that writes keys and values
    windows: tuple[int | None, ...]  # for each of those: how far back any layer reads it
    state_sizes: tuple[int, ...] = ()  # for each recurrent layer, the numbers in a sequence's state
    features: frozenset[str]  # see `Rule.features`
    load: Callable[[LoadContext], Model]
    spec: Spec | None = None  # set if batchgen's decoder runs it
    quantization: Quantization | None = None
    uses_transformers: bool = False  # whether transformers' code runs it, and not our decoder
    implementation: str = "batchgen's decoder"  # a description for the log
    image_problem: str | None = "batchgen runs only its text"  # None if it can take images
    pooling: PoolingSpec | None = None  # set if it embeds or classifies, and generates nothing
    is_split: bool = False  # If so, `caches` and `state_sizes` are those of one rank.
    is_encoder: bool = False  # If so, `load` gives an `Encoder`, and `caches` are never made.

    @property
    def head_shapes(self) -> list[Heads]:
        """The distinct shapes of attention heads, widest first."""
        return sorted(dict.fromkeys(self.caches), key=lambda heads: (-heads.size, *heads))
