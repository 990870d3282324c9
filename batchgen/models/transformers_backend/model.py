"""A transformers model behind the engine's contract.

To the model, a step is one long sequence whose positions jump about. Only attention mixes tokens,
and ours knows where each request starts.
"""

import copy
import dataclasses
from typing import Any

import torch
import torch.nn.functional as F

from batchgen.models.base import ForwardBatch, Model
from batchgen.models.transformers_backend.hooks import plug
from batchgen.models.transformers_backend.probe import Call
from batchgen.ops.interface import Ops


class TransformersModel(Model):
    def __init__(self, inner: Any, calls: list[Call], output_type: type, ops: Ops) -> None:
        self._body, self._attention = inner.base_model, _PagedAttention(calls, ops)
        plug(self._body, self._attention)
        # Models scale or cap their logits in their own ways, so run their code for that too.
        self._head = copy.copy(inner)
        self._head._modules = inner._modules | {inner.base_model_prefix: _NoLayers(output_type)}
        self.nbytes = sum(tensor.nbytes for tensor in (*inner.parameters(), *inner.buffers()))

    def forward(self, batch: ForwardBatch, rows: torch.Tensor | None = None) -> torch.Tensor:
        self._attention.begin(batch)
        tokens, positions = batch.tokens[None].long(), batch.positions[None].long()
        output = self._body(input_ids=tokens, position_ids=positions, use_cache=False)
        hidden: torch.Tensor = output.last_hidden_state[0]
        return hidden if rows is None else hidden.index_select(0, rows)

    def compute_logits(self, hidden: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self._head(inputs_embeds=hidden[None]).logits[0]
        return logits.float().contiguous()


class _NoLayers(torch.nn.Module):
    def __init__(self, output_type: type) -> None:
        super().__init__()
        self._output_type = output_type

    def forward(self, *_: Any, inputs_embeds: torch.Tensor, **__: Any) -> Any:
        return self._output_type(last_hidden_state=inputs_embeds)


class _PagedAttention:
    """The nth call in a step uses the nth cache."""

    def __init__(self, calls: list[Call], ops: Ops) -> None:
        self._calls, self._ops = calls, ops

    def begin(self, batch: ForwardBatch) -> None:
        self._batch, self._pending = batch, zip(self._calls, batch.caches, strict=True)

    def __call__(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        mask: None,
        s_aux: torch.Tensor | None = None,
        **_: Any,  # The probe has put these in the rule, or refused them.
    ) -> torch.Tensor:
        batch, ((heads, rule), (keys, values)) = self._batch, next(self._pending)
        if s_aux is not None:
            rule = dataclasses.replace(rule, sinks=s_aux.float())
        parts = [_padded(x[0].transpose(0, 1), heads.size) for x in (q, k, v)]
        qkv = torch.cat(parts, 1).flatten(1).to(self._ops.dtype)
        queries = self._ops.rotate_and_cache(qkv, keys, values, batch.slots, None, None)
        attended = batch.attention.attend(queries, keys, values, batch.plan, rule)
        return attended[None, ..., : v.shape[3]].to(v.dtype).contiguous()


def _padded(x: torch.Tensor, size: int) -> torch.Tensor:
    return x if x.shape[2] == size else F.pad(x, (0, size - x.shape[2]))
