"""The operations that a decoder is made of. A model never knows which kernels run them."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch

Operand = Any  # A linear layer's input [rows, width], in the form that this layer wants.
Angles = tuple[torch.Tensor, torch.Tensor]  # cosines and sines, float32 [tokens, head size / 2]


class Norm(NamedTuple):
    weight: torch.Tensor | None
    bias: torch.Tensor | None
    eps: float
    centres: bool  # layer norm, not RMS norm
    replaces: bool = False  # whether its output also replaces the residual stream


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


class Ops(ABC):
    """Attributes:
    dtype: the type of activations and of the cache.
    varies: why a row's bits may depend on its batch, or None if they never do.
    """

    dtype: torch.dtype
    varies: str | None

    @abstractmethod
    def describe(self) -> str: ...

    @abstractmethod
    def linear(self, weight: torch.Tensor, bias: torch.Tensor | None) -> Linear:
        """Prepare a layer from a [outputs, inputs] weight of the checkpoint's own type."""

    @abstractmethod
    def activate(self, x: torch.Tensor, function: str, gated: bool, to: Linear) -> Operand:
        """`function(x)`, or when gated `function(left half) * right half`."""

    def operand(self, x: torch.Tensor, to: Linear) -> Operand:
        return self.activate(x, "identity", False, to)

    @abstractmethod
    def add_and_norm(
        self, update: torch.Tensor | None, stream: torch.Tensor, norm: Norm, to: Linear
    ) -> Operand:
        """Add a result of `Linear.in_parts` to `stream` in place, and normalise the sum."""

    @abstractmethod
    def rotate_and_cache(
        self,
        qkv: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        slots: torch.Tensor,
        angles: Angles | None,
        norms: tuple[Norm, Norm] | None,
    ) -> torch.Tensor:
        """Normalise and rotate queries and keys, cache keys and values, and return the queries.

        A token's slot is `page * page size + offset`, or negative for padding. A value that has
        overflowed is cached as zero with NaN in its key. That spoils only the tokens that see it,
        where a weight of zero times infinity would spoil the earlier ones too.
        """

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
