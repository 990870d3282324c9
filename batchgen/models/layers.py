"""The blocks that a decoder's layers are made of. Each turns its input into an update.

`decoder.py` normalises the residual to make a block's input `x`, and adds the update back. Llama's
MLP, for 5 tokens of hidden size 64 and intermediate size 256:

    x                                   [5, 64]
    gate_up = gate_up_proj(x)           [5, 512]         gate_proj and up_proj, side by side
    x = silu(gate) * up                 [5, 256]
    update = down_proj.in_parts(x)      [parts, 5, 64]   partial sums, which the next norm adds up

A linear layer that has LoRA adapters applies them itself: see `lora/layers.py`.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol, cast

import torch

from batchgen.attention.backend import Rule
from batchgen.models.base import ForwardBatch
from batchgen.models.history import History
from batchgen.models.spec import Rope
from batchgen.models.vision.image_attention import attend_within_images
from batchgen.ops.interface import Angles, Experts, HeadNorms, Linear, Norm, Operand, Ops
from batchgen.ops.recurrent import RecurrentLayer


class ForwardContext(NamedTuple):
    """What all blocks share in one step."""

    ops: Ops
    batch: ForwardBatch
    angles: dict[Rope | None, Angles]
    query_scales: dict[Rope | None, torch.Tensor]  # [tokens, 1, 1], for a rope that has them
    per_layer_inputs: torch.Tensor | None  # Gemma 4's, [rows, layers, their size]
    history: History | None = None  # Qwen4's

    def select(self, rows: torch.Tensor) -> "ForwardContext":
        """Keep only `rows`. After the last attention or recurrent block, no others are needed."""
        if self.per_layer_inputs is None:
            return self
        return self._replace(per_layer_inputs=self.per_layer_inputs[rows])


class Block(Protocol):
    @property
    def input_proj(self) -> Linear | None:
        """The linear layer that `x` must be prepared for, or None if `x` is a plain tensor."""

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
    gates: int = 0  # how many last outputs of `qkv_proj` gate the result
    o_proj: Linear

    @property
    def input_proj(self) -> Linear:
        return self.qkv_proj

    def __call__(self, x: Operand, context: ForwardContext) -> torch.Tensor:
        ops = context.ops
        (keys, values), slots, backend, plan = context.batch.caches[self.cache_index]
        angles = context.angles.get(self.rope)

        qkv = self.qkv_proj(x)
        qkv, gate = qkv.tensor_split([qkv.shape[1] - self.gates], 1) if self.gates else (qkv, None)
        written, scales = slots if self.writes_cache else None, self.rule.cache_scales
        q = ops.rotate_and_cache(qkv, keys, values, written, angles, self.qk_norms, scales)
        if self.rope in context.query_scales:
            q *= context.query_scales[self.rope]
        attended = backend.attend(q, keys, values, plan, self.rule).flatten(1)
        if context.batch.images:
            attend_within_images(context.batch, self.cache_index, self.rule, q, attended)
        if gate is None:
            x = ops.operand(attended, to=self.o_proj)
        else:
            x = ops.sigmoid_gate(attended, gate, to=self.o_proj)
        return self.o_proj.in_parts(x)


@dataclass(frozen=True, kw_only=True)
class Recurrent:
    """Gated DeltaNet or Mamba 2: a state of fixed size stands for all the earlier tokens."""

    in_proj: Linear
    layer: RecurrentLayer
    state_index: int
    out_proj: Linear

    @property
    def input_proj(self) -> Linear:
        return self.in_proj

    def __call__(self, x: Operand, context: ForwardContext) -> torch.Tensor:
        states = context.batch.states[self.state_index]
        chunks = cast(torch.Tensor, context.batch.chunks)

        x = context.ops.recur(self.in_proj(x), self.layer, states, chunks, to=self.out_proj)
        return self.out_proj.in_parts(x)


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
        x = self.intermediate(x, context)
        return self.down_proj.in_parts(x)

    def intermediate(self, x: Operand, context: ForwardContext) -> Operand:
        gate_up = self.gate_up_proj(x)
        return context.ops.activate(gate_up, self.activation, self.gated, to=self.down_proj)


@dataclass(frozen=True, kw_only=True)
class MoE:
    """A mixture of experts. The parts of its update come from each token's chosen experts."""

    router: Linear
    experts: Experts
    shared_expert: MLP | None = None  # Every token takes it, as one more part.
    shared_expert_gate: Linear | None = None  # The sigmoid of its one output is that part's share.
    input_proj: None = None

    def __call__(self, x: torch.Tensor, context: ForwardContext) -> torch.Tensor:
        ops, mlp, gate = context.ops, self.shared_expert, self.shared_expert_gate
        is_real = context.batch.is_real
        if mlp is None:
            return self.experts(x, self.router(ops.operand(x, to=self.router)), is_real=is_real)
        readers = [self.router, mlp.input_proj, gate or self.router]
        for_router, for_mlp, for_gate = ops.operands(x, to=readers)
        shared = mlp.down_proj(mlp.intermediate(for_mlp, context))
        if gate:
            shared = ops.sigmoid_gate(shared, gate(for_gate), to=None)
        return self.experts(x, self.router(for_router), shared, is_real)


@dataclass(frozen=True, kw_only=True)
class LatentMoE:
    """Nemotron's larger models: the experts work on a narrower projection of the input."""

    router: Linear
    fc1_latent_proj: Linear
    experts: Experts
    fc2_latent_proj: Linear
    shared_expert: MLP
    input_proj: None = None

    def __call__(self, x: torch.Tensor, context: ForwardContext) -> torch.Tensor:
        ops, mlp = context.ops, self.shared_expert
        readers = [self.router, self.fc1_latent_proj, mlp.input_proj]
        for_router, for_latent, for_mlp = ops.operands(x, to=readers)

        latent = self.fc1_latent_proj(for_latent)
        parts = self.experts(latent, self.router(for_router), is_real=context.batch.is_real)
        summed = ops.add_and_norm(parts, torch.zeros_like(latent), None, to=self.fc2_latent_proj)
        routed = self.fc2_latent_proj.in_parts(summed)
        return torch.cat([routed, mlp(for_mlp, context)])


@dataclass(frozen=True, kw_only=True)
class MLPAndMoE:
    """Gemma 4: an MLP beside experts. It takes the residual itself, and each has its own norms."""

    mlp: MLP
    mlp_norms: tuple[Norm, Norm]  # of its input and of its output
    router: Linear
    router_norm: Norm
    experts: Experts
    experts_norms: tuple[Norm, Norm]
    input_proj: None = None

    def __call__(self, x: torch.Tensor, context: ForwardContext) -> torch.Tensor:
        add_and_norm = context.ops.add_and_norm
        dense = self.mlp(add_and_norm(None, x, self.mlp_norms[0], self.mlp.input_proj), context)
        router_logits = self.router(add_and_norm(None, x, self.router_norm, self.router))
        normed = add_and_norm(None, x, self.experts_norms[0], None)
        routed = self.experts(normed, router_logits, is_real=context.batch.is_real)

        total = torch.zeros_like(x)
        add_and_norm(dense, total, None, None, update_norm=self.mlp_norms[1])
        add_and_norm(routed, total, None, None, update_norm=self.experts_norms[1])
        return total[None]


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
        gate = self.per_layer_input_gate(x)
        both = torch.cat([gate, embedding], 1)
        x = context.ops.activate(both, self.activation, gated=True, to=self.per_layer_projection)
        return self.per_layer_projection.in_parts(x)
