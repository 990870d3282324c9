"""The blocks that a decoder's layers are made of. Each turns its input into an update.

`decoder.py` normalises the residual to make a block's input `x`, and adds the update back. Llama's
MLP, for 5 tokens of hidden size 64 and intermediate size 256:

    x                                   [5, 64]
    gate_up = gate_up_proj(x)           [5, 512]         gate_proj and up_proj, side by side
    x = silu(gate) * up                 [5, 256]
    update = down_proj.in_parts(x)      [parts, 5, 64]   partial sums, which the next norm adds up

`for_tokens(lora_ids)` gives each row its LoRA adapter. With no adapters it is the layer itself.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol, cast

import torch

from batchgen.attention.backend import Rule
from batchgen.models.base import ForwardBatch
from batchgen.models.spec import Rope
from batchgen.ops.interface import Angles, Experts, HeadNorms, Linear, Operand, Ops


class ForwardContext(NamedTuple):
    """What all blocks share in one step."""

    ops: Ops
    batch: ForwardBatch
    angles: dict[Rope | None, Angles]
    lora_ids: torch.Tensor  # [rows]
    per_layer_inputs: torch.Tensor | None  # Gemma 4's, [rows, layers, their size]

    def select(self, rows: torch.Tensor) -> "ForwardContext":
        """For the blocks after the last attention, which need not run every token."""
        inputs = None if self.per_layer_inputs is None else self.per_layer_inputs[rows]
        return self._replace(lora_ids=self.lora_ids[rows], per_layer_inputs=inputs)


class Block(Protocol):
    @property
    def input_proj(self) -> Linear | None:
        """The layer in whose form it wants `x`, or None for a plain tensor."""

    def __call__(self, x: Operand, context: ForwardContext) -> torch.Tensor:
        """The update, as [parts, rows, hidden size]."""


@dataclass(frozen=True, kw_only=True)
class Attention:
    qkv_proj: Linear  # It makes only queries, unless `writes_cache`.
    qk_norms: HeadNorms | None
    rope: Rope | None
    rule: Rule  # the scale, the window and the like
    cache_index: int
    writes_cache: bool  # False if it reads an earlier layer's keys and values
    o_proj: Linear

    @property
    def input_proj(self) -> Linear:
        return self.qkv_proj

    def __call__(self, x: Operand, context: ForwardContext) -> torch.Tensor:
        ops, batch = context.ops, context.batch
        (keys, values), slots, plan = batch.caches[self.cache_index]
        angles = context.angles.get(self.rope)

        qkv = self.qkv_proj.for_tokens(context.lora_ids)(x)
        written = slots if self.writes_cache else None
        q = ops.rotate_and_cache(qkv, keys, values, written, angles, self.qk_norms)
        attended = batch.attention.attend(q, keys, values, plan, self.rule)
        x = ops.operand(attended.flatten(1), to=self.o_proj)
        return self.o_proj.for_tokens(context.lora_ids).in_parts(x)


@dataclass(frozen=True, kw_only=True)
class MLP:
    gate_up_proj: Linear  # With no gate, it is only up_proj.
    activation: str
    gated: bool
    down_proj: Linear

    @property
    def input_proj(self) -> Linear:
        return self.gate_up_proj

    def __call__(self, x: Operand, context: ForwardContext) -> torch.Tensor:
        gate_up = self.gate_up_proj.for_tokens(context.lora_ids)(x)
        x = context.ops.activate(gate_up, self.activation, self.gated, to=self.down_proj)
        return self.down_proj.for_tokens(context.lora_ids).in_parts(x)


@dataclass(frozen=True, kw_only=True)
class MoE:
    """A mixture of experts. The parts of its update come from each token's chosen experts."""

    router: Linear
    experts: Experts
    input_proj: None = None

    def __call__(self, x: torch.Tensor, context: ForwardContext) -> torch.Tensor:
        router_input = context.ops.operand(x, to=self.router)
        router_logits = self.router(router_input)
        return self.experts(x, router_logits)


@dataclass(frozen=True, kw_only=True)
class PerLayerInput:
    """Gemma 4: the residual gates an embedding of the token that belongs to this layer."""

    per_layer_input_gate: Linear
    activation: str
    layer_index: int
    per_layer_projection: Linear

    @property
    def input_proj(self) -> Linear:
        return self.per_layer_input_gate

    def __call__(self, x: Operand, context: ForwardContext) -> torch.Tensor:
        embedding = cast(torch.Tensor, context.per_layer_inputs)[:, self.layer_index]
        gate = self.per_layer_input_gate.for_tokens(context.lora_ids)(x)
        both = torch.cat([gate, embedding], 1)
        x = context.ops.activate(both, self.activation, gated=True, to=self.per_layer_projection)
        return self.per_layer_projection.for_tokens(context.lora_ids).in_parts(x)
