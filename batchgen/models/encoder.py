"""The forward pass of the BERT-like families: no cache, no padding, and attention both ways.

As in `decoder.py`, the tokens of all sequences lie end to end, and a block's update is added in the
kernel that makes the next block's input. BERT normalises the residual after each block. That is
the same as normalising it before the next block, with a norm whose output replaces the residual.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from batchgen.models.layers import MLP
from batchgen.models.spec import Rope
from batchgen.ops.interface import Angles, Linear, Norm, Ops, Packed


class EncoderBatch(NamedTuple):
    """One step's inputs, on the device. The first three are int32 [tokens]."""

    tokens: torch.Tensor
    positions: torch.Tensor
    types: torch.Tensor  # 1 in the second text of a pair
    packed: Packed


class EncoderLayer(NamedTuple):
    input_norm: Norm
    qkv_proj: Linear
    rope: Rope | None
    window: int | None
    o_proj: Linear
    mlp_norm: Norm
    mlp: MLP


@dataclass(kw_only=True)
class EncoderStack:
    """The layers, which a vision tower can have too."""

    ops: Ops
    heads: int
    relative_bias: torch.Tensor | None  # see `Ops.attend_bidirectional`
    layers: list[EncoderLayer]
    final_norm: Norm

    def run_layers(
        self, residual: torch.Tensor, packed: Packed, angles: dict[Rope | None, Angles]
    ) -> None:
        """Replace the embeddings in `residual` with the final norm's output."""
        ops, update = self.ops, None
        for layer in self.layers:
            x = ops.add_and_norm(update, residual, layer.input_norm, to=layer.qkv_proj)
            qkv = layer.qkv_proj(x).unflatten(1, (3, self.heads, -1))
            attended = ops.attend_bidirectional(
                qkv, packed, angles.get(layer.rope), layer.window, self.relative_bias
            )
            # Steps have many rows, so `in_parts` would only add traffic.
            update = layer.o_proj(ops.operand(attended, to=layer.o_proj))[None]

            mlp = layer.mlp
            x = ops.add_and_norm(update, residual, layer.mlp_norm, to=mlp.gate_up_proj)
            x = ops.activate(mlp.gate_up_proj(x), mlp.activation, mlp.gated, to=mlp.down_proj)
            update = mlp.down_proj(x)[None]
        ops.add_and_norm(update, residual, self.final_norm, to=None)


@dataclass(kw_only=True)
class Encoder(EncoderStack):
    embed_tokens: torch.Tensor
    embed_types: torch.Tensor | None
    embed_positions: torch.Tensor | None
    padding_token: int | None  # see `EncoderFamily`
    frequencies: dict[Rope, torch.Tensor]  # on the device
    nbytes: int

    def forward(self, batch: EncoderBatch) -> torch.Tensor:
        """[tokens, hidden size]"""
        hidden = self._embed(batch)
        self.run_layers(hidden, batch.packed, self._angles(batch.positions))
        return hidden

    def _embed(self, batch: EncoderBatch) -> torch.Tensor:
        hidden = self.embed_tokens.index_select(0, batch.tokens).to(self.ops.dtype)
        if self.embed_types is not None:
            hidden += self.embed_types.index_select(0, batch.types)
        if self.embed_positions is not None:
            hidden += self.embed_positions.index_select(0, batch.positions)
        return hidden

    def _angles(self, positions: torch.Tensor) -> dict[Rope | None, Angles]:
        found: dict[Rope | None, Angles] = {}
        for rope, frequencies in self.frequencies.items():
            angles = positions[:, None] * frequencies
            found[rope] = angles.cos() * rope.amplitude, angles.sin() * rope.amplitude
        return found
