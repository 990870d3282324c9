"""The forward pass of every supported family."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from batchgen.attention.contract import Rule
from batchgen.models.contract import Model, Step
from batchgen.models.spec import Rope, Spec
from batchgen.ops.contract import Angles, Linear, Norm, Ops


class Layer(NamedTuple):
    """Each norm is listed after the block whose update it is fused with."""

    qkv: Linear
    query_key_norms: tuple[Norm, Norm] | None
    rule: Rule
    attention_out: Linear
    middle_norm: Norm
    mlp_in: Linear
    mlp_out: Linear
    end_norm: Norm


@dataclass(kw_only=True)
class Decoder(Model):
    spec: Spec
    ops: Ops
    embedding: torch.Tensor  # in the checkpoint's type
    positions: torch.Tensor | None
    rope: Rope | None
    project_in: Linear | None
    first_norm: Norm | None
    layers: list[Layer]
    project_out: Linear | None
    head: Linear
    nbytes: int

    def hidden(self, step: Step, rows: torch.Tensor | None = None) -> torch.Tensor:
        tokens, positions, slots, adapters, cache, attention, plan = step
        ops, spec = self.ops, self.spec
        stream, angles = self._embed(tokens, positions), self._angles(positions)
        consumers = [layer.qkv for layer in self.layers] + [self.head]
        if self.first_norm:
            x = ops.add_and_norm(None, stream, self.first_norm, to=consumers[0])
        else:
            x = ops.operand(stream, to=consumers[0])

        gated = len(spec.names.mlp_in) == 2
        for layer, (keys, values), consumer in zip(self.layers, cache, consumers[1:], strict=True):
            qkv = layer.qkv.for_tokens(adapters)(x)
            q = ops.rotate_and_cache(qkv, keys, values, slots, angles, layer.query_key_norms)
            attended = attention.attend(q, keys, values, plan, layer.rule).flatten(1)
            if rows is not None and layer is self.layers[-1]:  # The other tokens' work is done.
                attended, stream = attended.index_select(0, rows), stream.index_select(0, rows)
                adapters = adapters.index_select(0, rows)
            out = layer.attention_out.for_tokens(adapters)
            update = out.in_parts(ops.operand(attended, to=out))
            x = ops.add_and_norm(update, stream, layer.middle_norm, to=layer.mlp_in)

            mlp_in, out = layer.mlp_in.for_tokens(adapters), layer.mlp_out.for_tokens(adapters)
            x = ops.activate(mlp_in(x), spec.activation, gated, to=out)
            x = ops.add_and_norm(out.in_parts(x), stream, layer.end_norm, to=consumer)
        return stream  # The last norm has replaced it.

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """float32 [rows, vocabulary], from rows of `hidden`."""
        return self._project(self.head, self._project(self.project_out, hidden)).float()

    def _embed(self, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        dtype = self.ops.dtype
        stream = self._project(self.project_in, self.embedding.index_select(0, tokens).to(dtype))
        if self.positions is not None:
            stream += self.positions.index_select(0, positions).to(dtype)
        return stream

    def _angles(self, positions: torch.Tensor) -> Angles | None:
        if self.rope is None:
            return None
        frequencies, amplitude = self.rope
        angles = positions[:, None] * frequencies
        cos, sin = angles.cos(), angles.sin()
        return (cos, sin) if amplitude == 1 else (cos * amplitude, sin * amplitude)

    def _project(self, linear: Linear | None, x: torch.Tensor) -> torch.Tensor:
        return linear(self.ops.operand(x, to=linear)) if linear else x
