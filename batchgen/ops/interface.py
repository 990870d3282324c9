"""The operations that a decoder is made of. A model never knows which kernels run them.

An MLP, from the update of the block before it to its own update:

    x = ops.add_and_norm(update, residual, norm, to=gate_up_proj)
    x = ops.activate(gate_up_proj(x), "silu", gated=True, to=down_proj)
    update = down_proj.in_parts(x)

`to` names the layer that comes next, so that a kernel can write its output straight in that layer's
form, an `Operand`. In float32 on a GPU, that is each number cut into 16-bit pieces. With FP8
activations, it is FP8 codes and their scales.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from batchgen.ops.quantized import Matrix
from batchgen.ops.recurrent import RecurrentLayer

Operand = Any  # A linear layer's input [rows, inputs], in the form that this layer wants.
CacheScales = tuple[torch.Tensor, torch.Tensor]  # see `Rule.cache_scales`
Angles = tuple[torch.Tensor, torch.Tensor]  # cosines and sines, float32 [tokens, turning pairs]
HostTable = Callable[[torch.Tensor], torch.Tensor]  # from int64 [rows] to those rows, on the device
QUERY_BLOCK = 64  # tokens: see `Packed`


class Packed(NamedTuple):
    """Whole sequences that lie end to end, for an encoder's attention."""

    lengths: list[int]
    # int32 [*, 3], with a row for every `QUERY_BLOCK` tokens of a sequence: that sequence's first
    # token and its length, and the block's first position in it.
    blocks: torch.Tensor

    @classmethod
    def of(cls, lengths: list[int], device: torch.device) -> "Packed":
        """This waits for the device."""
        blocks = [
            (end - length, length, row)
            for length, end in zip(lengths, accumulate(lengths), strict=True)
            for row in range(0, length, QUERY_BLOCK)
        ]
        return cls(lengths, torch.tensor(blocks, dtype=torch.int32, device=device))


class Norm(NamedTuple):
    weight: torch.Tensor | None
    bias: torch.Tensor | None
    eps: float
    centres: bool  # layer norm, not RMS norm
    replaces: bool = False  # whether its output also replaces the residual


class HeadNorms(NamedTuple):
    """QK-norm: RMS norms over each head."""

    query_weight: torch.Tensor | None
    key_weight: torch.Tensor | None
    eps: float
    values_too: bool  # with no weight
    whole_group: int = 0  # query heads for each key head, if one rank holds only some of them


class ExpertGroups(NamedTuple):
    """Experts lie in runs of equal length, and a token chooses only within its best runs."""

    groups: int
    kept: int
    ranked_by: int  # A group's score is the sum of this many of its experts' highest scores.


class Routing(NamedTuple):
    """How a token's router logits become its shares of a few experts: by default, a softmax."""

    experts: int
    chosen: int  # for each token
    renormalise: bool  # whether the chosen experts' shares are made to add up to one
    # These two are float32 [experts].
    sigmoid_bias: torch.Tensor | None = None  # Shares are sigmoids, and chosen with this added.
    scales: torch.Tensor | None = None  # the last factor on each expert's share
    groups: ExpertGroups | None = None


class Stack(NamedTuple):
    """One linear layer of every expert."""

    weight: Matrix  # [experts, outputs, inputs], of the checkpoint's own type
    bias: torch.Tensor | None  # [experts, outputs]


class Share(NamedTuple):
    """The outputs, heads or experts that one rank holds of a layer.

    Whatever decides the order of a sum must follow the whole layer, so that a share gives its bits.
    """

    first: int
    held: int
    whole: int
    everywhere: Callable[[bool], bool]  # whether something holds on every rank. All must ask.


class Linear(ABC):
    """A linear layer. Unless `Ops.linear` made it, its operand is a plain tensor."""

    nbytes: int

    @abstractmethod
    def __call__(self, x: Operand) -> torch.Tensor:
        """[rows, outputs]"""

    def in_parts(self, x: Operand) -> torch.Tensor:
        """Partial sums (split-K), [parts, rows, outputs], which `Ops.add_and_norm` adds up."""
        return self(x)[None]

    def tensors(self) -> list[torch.Tensor]:
        """The large tensors, whose storage offloading may replace."""
        return []


class Experts(ABC):
    """A mixture of experts (MoE): MLPs, of which each token takes a few."""

    nbytes: int

    @abstractmethod
    def __call__(
        self,
        x: torch.Tensor,
        router_logits: torch.Tensor,
        shared: torch.Tensor | None = None,
        is_real: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """[top k, rows, hidden size], to be summed by `Ops.add_and_norm`.

        `shared` is the output of a shared expert, and becomes one more part. Where bool [rows]
        `is_real` is false, a row is padding: it needs no experts, and its result may be anything.
        """

    def tensors(self) -> list[torch.Tensor]:
        """The large tensors, whose storage offloading may replace."""
        return []


class Ops(ABC):
    """One device's implementation of everything in a forward pass but paged attention.

    Attributes:
        dtype: the type of activations and of the cache.
        variance_reason: why a row's bits may depend on its batch.
        same_on_any_processor: whether its own arithmetic fixes every bit of its results.
        fp8_activations: whether a layer with FP8 weights quantises its input to FP8 too.
        max_undone_drafts: how many of a chunk's last tokens `recur` can take back in the next.
    """

    dtype: torch.dtype
    variance_reason: str | None
    same_on_any_processor = False
    fp8_activations = False

    @property
    def batch_invariant(self) -> bool:
        return self.variance_reason is None

    @property
    def max_undone_drafts(self) -> int:
        return 0

    @abstractmethod
    def describe(self) -> str:
        """What runs the linear layers, for the log."""

    @abstractmethod
    def linear(
        self, weight: Matrix, bias: torch.Tensor | None, share: Share | None = None
    ) -> Linear:
        """Prepare a layer from a [outputs, inputs] weight of the checkpoint's own type."""

    @abstractmethod
    def head_linear(self, weight: torch.Tensor, share: Share | None = None) -> Linear:
        """A layer with a matrix for each head, from a weight [heads, outputs, inputs].

        It maps a plain tensor [rows, heads * inputs] to [rows, heads * outputs].
        """

    @abstractmethod
    def experts(
        self,
        gate_up: Stack,
        down: Stack,
        routing: Routing,
        activation: str,
        share: Share | None = None,
    ) -> Experts:
        """The outputs of `gate_up` are a gate, and then what it gates.

        If it has only as many outputs as `down` has inputs, the experts have no gate.
        With a `share`, the stacks hold only its experts, and the others' parts are zero.
        """

    def recurrent(self, layer: RecurrentLayer) -> RecurrentLayer:
        """Prepare a layer for `recur`."""
        return layer

    def elementwise(self, x: torch.Tensor, function: str) -> torch.Tensor:
        """`exp`, `log`, `tanh`, `sin` or `cos` of float32 numbers. `x` may be overwritten.

        Models call this and not PyTorch, whose last bits for these depend on the processor.
        """
        result: torch.Tensor = getattr(torch, function)(x, out=x)
        return result

    @abstractmethod
    def activate(self, x: torch.Tensor, function: str, gated: bool, to: Linear | None) -> Operand:
        """`function(x)`, or when gated `function(left half) * right half`.

        `clamped_swiglu` is gpt-oss's gate, which also clamps the right half and adds one to it.
        """

    def operand(self, x: torch.Tensor, to: Linear | None) -> Operand:
        """`x` itself, in the form that `to` wants."""
        return self.activate(x, "identity", False, to)

    def operands(self, x: torch.Tensor, to: Sequence[Linear]) -> list[Operand]:
        """`operand` for several layers, which share one where they want the same form."""
        return [self.operand(x, layer) for layer in to]

    @abstractmethod
    def sigmoid_gate(self, x: torch.Tensor, gate: torch.Tensor, to: Linear | None) -> Operand:
        """`x * sigmoid(gate)`, where `gate` has the shape of `x`, or one column."""

    @abstractmethod
    def add_and_norm(
        self,
        update: torch.Tensor | None,
        residual: torch.Tensor,
        norm: Norm | None,
        to: Linear | None,
        update_norm: Norm | None = None,
        factor: float | None = None,
    ) -> Operand:
        """`residual = (residual + update_norm(update)) * factor`, in place, and then its `norm`.

        `update` is [parts, rows, hidden size], and is summed first. Whatever is None is left out.
        """

    @abstractmethod
    def add_to_streams(
        self,
        update: tuple[torch.Tensor, torch.Tensor] | None,
        streams: torch.Tensor,
        norm: Norm,
        to: Linear | None,
    ) -> Operand:
        """`add_and_norm` for a residual of [rows, streams, hidden size]: see `models/streams.py`.

        `update` has a block's parts, and each stream's share of their sum. The streams are
        normalised one by one, and come side by side.
        """

    @abstractmethod
    def split_gates(
        self, parts: torch.Tensor, rank: int, shares: int, to: Linear | None
    ) -> tuple[Operand, torch.Tensor]:
        """Of the parts' sum: SiLU of `rank` columns, and twice the sigmoid of the next `shares`."""

    @abstractmethod
    def mix_streams(
        self, streams: torch.Tensor, norm: Norm, gates: torch.Tensor, to: Linear | None
    ) -> Operand:
        """The sum over the streams of `norm(streams) * sigmoid(gates)`."""

    @abstractmethod
    def host_table(self, table: torch.Tensor, device: torch.device) -> HostTable:
        """Prepare a table that stays in the host's memory, and whose rows `device` looks up."""

    @abstractmethod
    def rotate_and_cache(
        self,
        qkv: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        slots: torch.Tensor | None,
        angles: Angles | None,
        norms: HeadNorms | None,
        cache_scales: CacheScales | None = None,
    ) -> torch.Tensor:
        """Normalise and rotate queries and keys, cache keys and values, and return the queries.

        A token's slot is `page * page size + offset`, or negative for padding. A value that has
        overflowed is cached as zero with NaN in its key. That spoils only the tokens that see it,
        where a weight of zero times infinity would spoil the earlier ones too.

        With no `slots`, `qkv` holds only queries, and nothing is cached. It may be the first
        columns of a wider tensor.

        Only `TritonOps` meets an FP8 cache. It divides by `cache_scales`, and saturates.
        """

    @abstractmethod
    def rotate_and_cache_latent(
        self,
        q: torch.Tensor,
        key: torch.Tensor,
        cache: torch.Tensor,
        slots: torch.Tensor,
        angles: Angles,
        norm: Norm,
    ) -> torch.Tensor:
        """`rotate_and_cache` for latent attention. Both inputs may be slices of wider tensors.

        `q` has the queries' rotary parts, [tokens, heads, rotary size], and is returned rotated.
        `key` is [tokens, rank + rotary size]: a latent to normalise, and then a part to rotate.
        A key that has overflowed is cached as a latent of zeros, with NaN in its rotary part.
        """

    @abstractmethod
    def attend_bidirectional(
        self,
        qkv: torch.Tensor,
        packed: Packed,
        angles: Angles | None,
        window: int | None,
        bias: torch.Tensor | None,
    ) -> torch.Tensor:
        """An encoder's attention, from [tokens, 3, heads, size] to [tokens, heads * size].

        A token sees `window` tokens on each side, or else its whole sequence. `bias` is float32
        [heads, 2 * reach + 1], and adds to a score by the key's offset, clamped to the reach.
        """

    @abstractmethod
    def recur(
        self,
        x: torch.Tensor,
        layer: RecurrentLayer,
        states: torch.Tensor,
        chunks: torch.Tensor,
        to: Linear | None,
    ) -> Operand:
        """A recurrent layer between its two projections. `chunks` advance rows of `states`.

        If `layer` has only some heads of a `whole`, the result still has all of them.
        """

    @abstractmethod
    def copy_pages(self, caches: torch.Tensor, pairs: torch.Tensor) -> None:
        """In `caches`, [*, pages, numbers], copy from and to each int64 pair of pages in turn."""

    @abstractmethod
    def logprobs(
        self, logits: torch.Tensor, own: torch.Tensor, count: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """A table of logprobs, and the rows' normalisers. `logits` may have any type.

        The table is int32 [rows, 1 + count, 2]: tokens, each with the bits of its logprob. A row's
        `own` token is followed by its top `count` tokens. Ties go to the lower token id.

        A normaliser is two numbers that, subtracted in turn, make the row's logits its logprobs.
        """

    @abstractmethod
    def mask(self, logits: torch.Tensor, rows: torch.Tensor, masks: torch.Tensor) -> None:
        """Set to -inf each logit whose bit in int32 `masks` is zero. A row of -1 is skipped."""

    @abstractmethod
    def sample(
        self, logits: torch.Tensor, params: torch.Tensor, noise: torch.Tensor, filtered: bool
    ) -> torch.Tensor:
        """Draw int32 [rows] tokens, with -1 for a row whose logits have overflowed.

        Args:
            logits: [rows, vocabulary], in float32 if `filtered`, and otherwise in any type.
            params: float32 [rows, 4]: temperature, log of min-p, top-k (0 is off), top-p.
            noise: int64 [rows, 2]: seed and position.
            filtered: whether any row uses min-p, top-k or top-p.
        """
