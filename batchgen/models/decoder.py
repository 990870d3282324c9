"""The forward pass of every family: blocks that take turns to add to the residual.

A Llama with one layer is two sublayers, and runs like this:

    residual = embed_tokens[tokens]
    x = input_layernorm(residual)
    update = attention(x)
    residual += update; x = post_attention_layernorm(residual)    one kernel: `add_and_norm`
    update = mlp(x)
    residual += update; hidden = norm(residual)                   likewise
    logits = lm_head(hidden)                                      `compute_logits`

So a block's update is added by the next sublayer, in the kernel that makes its input. The tokens of
all sequences lie end to end in one [tokens, hidden size] tensor, and only attention and recurrent
blocks tell them apart. The blocks are in `layers.py`.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from batchgen.models.base import ForwardBatch, ImageRows, Model
from batchgen.models.latent_attention import LatentAttention
from batchgen.models.layers import (
    Attention,
    Block,
    ForwardContext,
    LatentMoE,
    MLPAndMoE,
    MoE,
    Recurrent,
)
from batchgen.models.lora.layers import LoraManager
from batchgen.models.offload import Offloader
from batchgen.models.spec import Rope, Spec
from batchgen.models.streams import HyperConnection
from batchgen.ops.interface import Angles, Linear, Norm, Operand, Ops

_MIXERS = (Attention, LatentAttention, Recurrent)  # the blocks in which a token sees earlier ones


class Sublayer(NamedTuple):
    """An attention, recurrent or MLP block, with the norms around it."""

    norm: Norm | None  # of the residual, to make the block's input
    block: Block
    update_norm: Norm | None = None  # of the block's output
    factor: float | None = None  # on the residual, after the update
    parallel: bool = False  # whether it reads the residual without the last block's update
    connection: HyperConnection | None = None  # in place of the norms: see `stream_decoder.py`


class Update(NamedTuple):
    """A block's output, which has yet to be added to the residual."""

    parts: torch.Tensor  # [parts, rows, hidden size]
    norm: Norm | None
    factor: float | None


class Table(Protocol):
    """An embedding: a tensor, or one rank's part of it."""

    def index_select(self, dim: int, index: torch.Tensor) -> torch.Tensor: ...


class PerLayerEmbeddings(NamedTuple):
    """Gemma 4's input to each layer: one looked up, mixed with one made from the residual."""

    embed_tokens: Table  # [vocabulary, layers * their size]
    projection: Linear
    norm: Norm


@dataclass(kw_only=True)
class Decoder(Model):
    spec: Spec
    ops: Ops
    embed_tokens: Table  # in the checkpoint's type
    embed_positions: torch.Tensor | None
    per_layer_embeddings: PerLayerEmbeddings | None
    frequencies: dict[Rope, torch.Tensor]  # on the device
    project_in: Linear | None
    sublayers: list[Sublayer]
    final_norm: Norm | None
    project_out: Linear | None
    lm_head: Linear | None
    lora: LoraManager | None
    offloader: Offloader
    nbytes: int

    @property
    def expert_bytes(self) -> int:
        blocks = (sublayer.block for sublayer in self.sublayers)
        return sum(b.experts.nbytes for b in blocks if isinstance(b, MoE | LatentMoE | MLPAndMoE))

    @property
    def expert_share(self) -> float:
        """Of the experts, that one token takes."""
        routing = next((layer.moe.routing for layer in self.spec.layers if layer.moe), None)
        return routing.chosen / routing.experts if routing else 0

    @property
    def active_bytes(self) -> int:
        return self.nbytes - round((1 - self.expert_share) * self.expert_bytes)

    def forward(self, batch: ForwardBatch, rows: torch.Tensor | None = None) -> torch.Tensor:
        if self.lora:
            self.lora.row_adapters = batch.lora_ids
        residual = self._embed(batch)
        angles = self._angles(batch)
        per_layer_inputs = self._per_layer_inputs(batch, residual)
        scales = self._query_scales(batch.positions)
        context = ForwardContext(self.ops, batch, angles, scales, per_layer_inputs)
        last_mixer = next(s for s in reversed(self.sublayers) if isinstance(s.block, _MIXERS))

        update: Update | None = None
        for index, sublayer in enumerate(self.offloader.in_turn(self.sublayers)):
            if batch.images:
                _add_deepstack(batch.images, residual, index)
            pending = None if sublayer.parallel else update
            x = self._add_and_norm(pending, residual, sublayer.norm, to=sublayer.block.input_proj)
            parts = sublayer.block(x, context)
            if sublayer.parallel and update:  # The two blocks' updates are added together.
                parts = torch.cat([update.parts, parts])
            if sublayer is last_mixer and rows is not None:
                # The other tokens have written their keys and states, and need no logits.
                residual = residual[rows]
                parts = parts.index_select(1, rows)
                context = context.select(rows)
                if self.lora:
                    self.lora.row_adapters = batch.lora_ids[rows]
            update = Update(parts, sublayer.update_norm, sublayer.factor)
        self._add_and_norm(update, residual, self.final_norm, to=None)
        if self.lora:
            del self.lora.row_adapters  # No tensor may outlive its step, which may be a graph.
        return residual  # The final norm was applied in place.

    def compute_logits(self, hidden: torch.Tensor) -> torch.Tensor:
        hidden = self._project(self.project_out, hidden)
        logits = self._project(self.lm_head, hidden)
        if self.spec.logit_divisor != 1:
            logits = logits.float().div_(self.spec.logit_divisor)
        if cap := self.spec.logit_cap:
            logits = self.ops.elementwise(logits.float().div_(cap), "tanh").mul_(cap)
        return logits

    def _add_and_norm(
        self, update: Update | None, residual: torch.Tensor, norm: Norm | None, to: Linear | None
    ) -> Operand:
        if update is None:
            return self.ops.add_and_norm(None, residual, norm, to)
        return self.ops.add_and_norm(update.parts, residual, norm, to, update.norm, update.factor)

    def _embed(self, batch: ForwardBatch) -> torch.Tensor:
        hidden = self._look_up(self.embed_tokens, batch.tokens)
        hidden = self._project(self.project_in, hidden)
        if self.spec.embedding_scale:
            hidden *= self._rounded(self.spec.embedding_scale)
        if batch.images:
            hidden[batch.images.rows] = batch.images.features[0]
        if self.embed_positions is not None:
            hidden += self._look_up(self.embed_positions, batch.positions)
        if self.spec.residual_divisor != 1:
            hidden /= self.spec.residual_divisor
        return hidden

    def _per_layer_inputs(self, batch: ForwardBatch, hidden: torch.Tensor) -> torch.Tensor | None:
        if self.per_layer_embeddings is None:
            return None
        embed_tokens, projection, norm = self.per_layer_embeddings
        size = self.spec.per_layer_input_size

        projected = self._project(projection, hidden)
        projected = projected * self.spec.hidden_size**-0.5
        projected = self.ops.add_and_norm(None, projected.view(-1, size), norm, to=None)
        embedded = self._look_up(embed_tokens, batch.tokens).view(-1, size)
        embedded = embedded * self._rounded(size**0.5)
        mixed: torch.Tensor = (projected + embedded) * 0.5**0.5
        return mixed.view(len(hidden), -1, size)

    def _angles(self, batch: ForwardBatch) -> dict[Rope | None, Angles]:
        """The cosines and sines of each rotary embedding, once for all the layers that use it."""
        found: dict[Rope | None, Angles] = {}
        for rope, frequencies in self.frequencies.items():
            angles = batch.positions[:, None] * frequencies
            if batch.images and batch.images.positions is not None:
                angles[batch.images.rows] = batch.images.positions * frequencies
            cos = self.ops.elementwise(angles.clone(), "cos")
            sin = self.ops.elementwise(angles, "sin")
            if rope.amplitude != 1:
                cos, sin = cos * rope.amplitude, sin * rope.amplitude
            found[rope] = (cos, sin)
        return found

    def _query_scales(self, positions: torch.Tensor) -> dict[Rope | None, torch.Tensor]:
        found: dict[Rope | None, torch.Tensor] = {}
        for rope in self.frequencies:
            if rope.query_scaling:
                beta, period = rope.query_scaling
                periods = (positions[:, None, None] // period + 1).float()
                found[rope] = 1 + beta * self.ops.elementwise(periods, "log")
        return found

    def _look_up(self, table: Table, rows: torch.Tensor) -> torch.Tensor:
        return table.index_select(0, rows).to(self.ops.dtype)

    def _rounded(self, scale: float) -> float:
        """Gemma rounds an embedding's scale to the model's type."""
        return torch.tensor(scale, dtype=self.ops.dtype, device="cpu").item()

    def _project(self, linear: Linear | None, x: torch.Tensor) -> torch.Tensor:
        return linear(self.ops.operand(x, to=linear)) if linear else x


def _add_deepstack(images: ImageRows, residual: torch.Tensor, sublayers_done: int) -> None:
    """Qwen3-VL adds more of an image's features after each of its first layers."""
    layers_done, is_midway = divmod(sublayers_done, 2)
    if not is_midway and 0 < layers_done < len(images.features):
        residual[images.rows] += images.features[layers_done]
