"""The forward pass of every family: blocks that take turns to add to a stream."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from batchgen.models.base import ForwardBatch, Model
from batchgen.models.layers import Attention, Block, Pass
from batchgen.models.spec import Rope, Spec
from batchgen.ops.interface import Angles, Linear, Norm, Ops


class Stage(NamedTuple):
    """A block, with what surrounds it. All that lies between two blocks runs as one kernel."""

    norm: Norm | None  # of the stream, as the block's input
    block: Block
    update_norm: Norm | None = None  # of the block's output
    factor: float | None = None  # on the stream, after the update
    waits: bool = False  # whether the update is added only together with the next one


class LayerEmbeddings(NamedTuple):
    """Gemma 4's input to each layer: one looked up, mixed with one made from the stream."""

    table: torch.Tensor  # [vocabulary, layers * their width]
    projection: Linear
    norm: Norm


@dataclass(kw_only=True)
class Decoder(Model):
    spec: Spec
    ops: Ops
    embedding: torch.Tensor  # in the checkpoint's type
    positions: torch.Tensor | None
    layer_embeddings: LayerEmbeddings | None
    frequencies: dict[Rope, torch.Tensor]  # on the device
    project_in: Linear | None
    stages: list[Stage]
    final_norm: Norm | None
    project_out: Linear | None
    head: Linear
    nbytes: int

    def forward(self, step: ForwardBatch, rows: torch.Tensor | None = None) -> torch.Tensor:
        ops, stream = self.ops, self._embed(step)
        layer_inputs = self._layer_inputs(step, stream)
        now = Pass(ops, step, self._angles(step.positions), step.adapters, layer_inputs)
        last_attention = next(s for s in reversed(self.stages) if isinstance(s.block, Attention))

        update: torch.Tensor | None = None
        update_norm, factor, waits = None, None, False
        for stage in self.stages:
            ready = None if waits else update
            x = ops.add_and_norm(ready, stream, stage.norm, stage.block.first, update_norm, factor)
            proposed = stage.block(x, now)
            update = torch.cat([update, proposed]) if waits and update is not None else proposed
            _, _, update_norm, factor, waits = stage
            if rows is not None and stage is last_attention:  # The other tokens' work is done.
                stream, update, now = stream[rows], update.index_select(1, rows), now.only(rows)
        ops.add_and_norm(update, stream, self.final_norm, None, update_norm, factor)
        return stream  # The last norm has replaced it.

    def compute_logits(self, hidden: torch.Tensor) -> torch.Tensor:
        logits = self._project(self.head, self._project(self.project_out, hidden)).float()
        cap = self.spec.logit_cap
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits

    def _embed(self, step: ForwardBatch) -> torch.Tensor:
        stream = self._project(self.project_in, self._look_up(self.embedding, step.tokens))
        if self.spec.embedding_scale:
            stream *= self._rounded(self.spec.embedding_scale)
        if self.positions is not None:
            stream += self._look_up(self.positions, step.positions)
        return stream

    def _layer_inputs(self, step: ForwardBatch, stream: torch.Tensor) -> torch.Tensor | None:
        if self.layer_embeddings is None:
            return None
        (table, projection, norm), width = self.layer_embeddings, self.spec.layer_input_width
        made = self._project(projection.for_tokens(step.adapters), stream) * self.spec.width**-0.5
        made = self.ops.add_and_norm(None, made.view(-1, width), norm, None)
        found = self._look_up(table, step.tokens).view(-1, width) * self._rounded(width**0.5)
        mixed: torch.Tensor = (made + found) * 0.5**0.5
        return mixed.view(len(stream), -1, width)

    def _angles(self, positions: torch.Tensor) -> dict[Rope | None, Angles]:
        found: dict[Rope | None, Angles] = {}
        for rope, frequencies in self.frequencies.items():
            angles, amplitude = positions[:, None] * frequencies, rope.amplitude
            cos, sin = angles.cos(), angles.sin()
            found[rope] = (cos, sin) if amplitude == 1 else (cos * amplitude, sin * amplitude)
        return found

    def _look_up(self, table: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        return table.index_select(0, rows).to(self.ops.dtype)

    def _rounded(self, scale: float) -> float:
        """Gemma rounds an embedding's scale to the model's type."""
        return torch.tensor(scale, dtype=self.ops.dtype, device="cpu").item()

    def _project(self, linear: Linear | None, x: torch.Tensor) -> torch.Tensor:
        return linear(self.ops.operand(x, to=linear)) if linear else x
