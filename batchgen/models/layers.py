"""The blocks that a decoder's layers are made of. Each reads the stream and proposes an update."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol, cast

import torch

from batchgen.attention.backend import Rule
from batchgen.models.base import ForwardBatch
from batchgen.models.spec import Rope
from batchgen.ops.interface import Angles, Experts, HeadNorms, Linear, Operand, Ops


class Pass(NamedTuple):
    """What all blocks share in one step."""

    ops: Ops
    step: ForwardBatch
    angles: dict[Rope | None, Angles]
    adapters: torch.Tensor  # [rows]
    layer_inputs: torch.Tensor | None  # [rows, layers, their width]

    def only(self, rows: torch.Tensor) -> "Pass":
        """For the blocks after the last attention, which need not run every token."""
        inputs = None if self.layer_inputs is None else self.layer_inputs[rows]
        return self._replace(adapters=self.adapters[rows], layer_inputs=inputs)

    def apply(self, layer: Linear, x: Operand) -> torch.Tensor:
        return layer.for_tokens(self.adapters)(x)

    def finish(self, layer: Linear, x: torch.Tensor, function: str, gated: bool) -> torch.Tensor:
        """Activate `x`, and take it through a block's last layer."""
        operand = self.ops.activate(x, function, gated, to=layer)
        return layer.for_tokens(self.adapters).in_parts(operand)


class Block(Protocol):
    @property
    def first(self) -> Linear | None:
        """The layer whose operand it takes, or None for a plain tensor."""

    def __call__(self, x: Operand, now: Pass) -> torch.Tensor:
        """[parts, rows, width]"""


@dataclass(frozen=True, kw_only=True)
class Attention:
    first: Linear  # to queries, and if it `writes` to keys and values too
    norms: HeadNorms | None
    rope: Rope | None
    rule: Rule
    cache: int
    writes: bool
    last: Linear

    def __call__(self, x: Operand, now: Pass) -> torch.Tensor:
        step = now.step
        (keys, values), slots = step.caches[self.cache], step.slots if self.writes else None
        qkv, angles = now.apply(self.first, x), now.angles.get(self.rope)
        q = now.ops.rotate_and_cache(qkv, keys, values, slots, angles, self.norms)
        attended = step.attention.attend(q, keys, values, step.plan, self.rule)
        return now.finish(self.last, attended.flatten(1), "identity", gated=False)


@dataclass(frozen=True, kw_only=True)
class Mlp:
    first: Linear
    activation: str
    gated: bool
    last: Linear

    def __call__(self, x: Operand, now: Pass) -> torch.Tensor:
        return now.finish(self.last, now.apply(self.first, x), self.activation, self.gated)


@dataclass(frozen=True, kw_only=True)
class Mixture:
    first: None = None
    router: Linear
    experts: Experts

    def __call__(self, x: torch.Tensor, now: Pass) -> torch.Tensor:
        return self.experts(x, self.router(now.ops.operand(x, to=self.router)))


@dataclass(frozen=True, kw_only=True)
class LayerInput:
    """Gemma 4: the stream gates an embedding of the token that belongs to this layer."""

    first: Linear
    activation: str
    layer: int
    last: Linear

    def __call__(self, x: Operand, now: Pass) -> torch.Tensor:
        own = cast(torch.Tensor, now.layer_inputs)[:, self.layer]
        both = torch.cat([now.apply(self.first, x), own], 1)
        return now.finish(self.last, both, self.activation, gated=True)
