"""The operations that a decoder is made of. A model never knows which kernels run them."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch

Operand = Any  # A linear layer's input [rows, width], in the form that this layer wants.
Angles = tuple[torch.Tensor, torch.Tensor]  # cosines and sines, float32 [tokens, turning pairs]


class Norm(NamedTuple):
    weight: torch.Tensor | None
    bias: torch.Tensor | None
    eps: float
    centres: bool  # layer norm, not RMS norm
    replaces: bool = False  # whether its output also replaces the residual stream


class HeadNorms(NamedTuple):
    """RMS norms over each head."""

    query_weight: torch.Tensor | None
    key_weight: torch.Tensor | None
    eps: float
    values_too: bool  # with no weight


class Routing(NamedTuple):
    experts: int
    chosen: int  # for each token
    renormalise: bool  # whether the chosen experts' shares are made to add up to one


class Stack(NamedTuple):
    """One linear layer of every expert."""

    weight: torch.Tensor  # [experts, outputs, inputs], of the checkpoint's own type
    bias: torch.Tensor | None  # [experts, outputs]


class Linear(ABC):
    """The operand of a layer that `Ops.linear` did not make is a plain tensor."""

    nbytes: int

    @abstractmethod
    def __call__(self, x: Operand) -> torch.Tensor:
        """[rows, outputs]"""

    def in_parts(self, x: Operand) -> torch.Tensor:
        """[parts, rows, outputs], to be summed by `Ops.add_and_norm`."""
        return self(x)[None]

    def for_tokens(self, adapters: torch.Tensor) -> "Linear":
        """This layer for rows that use these adapters. It takes the same operand."""
        return self


class Experts(ABC):
    """Gated MLPs, of which each token takes a few."""

    nbytes: int

    @abstractmethod
    def __call__(self, x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        """[chosen, rows, width], to be summed by `Ops.add_and_norm`. `logits` are the router's."""


class Ops(ABC):
    """Attributes:
    dtype: the type of activations and of the cache.
    varies: why a row's bits may depend on its batch, or None if they never do. Making a layer
            may set it.
    """

    dtype: torch.dtype
    varies: str | None

    @abstractmethod
    def describe(self) -> str: ...

    @abstractmethod
    def linear(self, weight: torch.Tensor, bias: torch.Tensor | None) -> Linear:
        """Prepare a layer from a [outputs, inputs] weight of the checkpoint's own type."""

    @abstractmethod
    def experts(self, first: Stack, second: Stack, routing: Routing, activation: str) -> Experts:
        """The outputs of `first` are a gate, and then what it gates."""

    @abstractmethod
    def activate(self, x: torch.Tensor, function: str, gated: bool, to: Linear) -> Operand:
        """`function(x)`, or when gated `function(left half) * right half`.

        `clamped_swiglu` is gpt-oss's gate, which also clamps the right half and adds one to it.
        """

    def operand(self, x: torch.Tensor, to: Linear) -> Operand:
        return self.activate(x, "identity", False, to)

    @abstractmethod
    def add_and_norm(
        self,
        update: torch.Tensor | None,
        stream: torch.Tensor,
        norm: Norm | None,
        to: Linear | None,
        update_norm: Norm | None = None,
        factor: float | None = None,
    ) -> Operand:
        """`stream = (stream + update_norm(update)) * factor`, in place. Returns `norm(stream)`.

        `update` is [parts, rows, width], and is summed first. Whatever is None is left out.
        """

    @abstractmethod
    def rotate_and_cache(
        self,
        qkv: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        slots: torch.Tensor | None,
        angles: Angles | None,
        norms: HeadNorms | None,
    ) -> torch.Tensor:
        """Normalise and rotate queries and keys, cache keys and values, and return the queries.

        A token's slot is `page * page size + offset`, or negative for padding. A value that has
        overflowed is cached as zero with NaN in its key. That spoils only the tokens that see it,
        where a weight of zero times infinity would spoil the earlier ones too.

        With no `slots`, `qkv` holds only queries, and nothing is cached.
        """

    @abstractmethod
    def normaliser(self, logits: torch.Tensor) -> torch.Tensor:
        """[rows, 2]: two numbers that, subtracted in turn, make a row's logits its logprobs."""

    @abstractmethod
    def likeliest(self, logits: torch.Tensor, count: int) -> torch.Tensor:
        """[rows, count] tokens, the likeliest first. Of two that are equal, the lower is first."""

    @abstractmethod
    def mask(self, logits: torch.Tensor, rows: torch.Tensor, masks: torch.Tensor) -> None:
        """Set to -inf each logit whose bit in int32 `masks` is zero. Their `rows` may be -1."""

    @abstractmethod
    def sample(
        self, logits: torch.Tensor, knobs: torch.Tensor, noise: torch.Tensor, filtered: bool
    ) -> torch.Tensor:
        """Draw int32 [rows] tokens, with -1 for a row whose logits have overflowed.

        Args:
            logits: float32 [rows, vocabulary].
            knobs: float32 [rows, 4]: temperature, log of min-p, top-k (0 is off), top-p.
            noise: int64 [rows, 2]: seed and position.
            filtered: whether any row uses min-p, top-k or top-p.
        """
