"""A transformers model as the engine's `Model`, with our attention plugged into it.

To the model, a step is one long sequence whose positions jump about. Only attention mixes tokens,
and ours knows where each request starts.
"""

import copy
import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from transformers import AttentionInterface

from batchgen.attention.backend import Batch, Heads, Rule, plan_on
from batchgen.attention.sdpa_backend import SdpaBackend
from batchgen.models.base import ForwardBatch, LoadContext, Model, PagedCache
from batchgen.models.transformers_backend.replay import ReplayCheck, attend_to_itself
from batchgen.models.transformers_private import swap_attention
from batchgen.ops.interface import Ops
from batchgen.platforms.base import Platform
from batchgen.protocol.errors import BatchgenError
from batchgen_kernels.ragged import ranges

# transformers makes no mask for an implementation that has no mask function, such as this one.
PLUGGED = "batchgen"

# (queries, keys, values, mask, **options), each tensor [1, heads, tokens, size], to the result
# [1, tokens, heads, size].
Attend = Callable[..., torch.Tensor]

_LENGTH = 8
# For each step of `check_paged_logits`, how many tokens it takes from each sequence.
_WHOLE = np.array([(_LENGTH,)])
_PACKED = np.array([(3, 1), (1, 6), (4, 1)])
# Relative errors that rounding does not reach, even in a deep model.
_BOUNDS = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.2}


def plug(model: Any, attend: Attend) -> None:
    """Answer this model's attention calls with `attend`.

    It is stored on each module, since many models do not hand keyword arguments down their layers.
    """
    for module in model.modules():
        module.batchgen_attend = attend
    # Some models search their input for padding, which ours never has, and warn of it.
    model.warn_if_padding_and_no_attention_mask = lambda *_: None


def call_plugged(
    module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    return module.batchgen_attend(query, key, value, attention_mask, **options), None


AttentionInterface.register(PLUGGED, call_plugged)


class Call(NamedTuple):
    """One call of attention in a forward pass. Each gets a cache."""

    heads: Heads
    rule: Rule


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
        hidden = self._hidden(batch.tokens, batch.positions)
        return hidden if rows is None else hidden.index_select(0, rows)

    def _hidden(self, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        tokens, positions = tokens[None].long(), positions[None].long()
        output = self._body(input_ids=tokens, position_ids=positions, use_cache=False)
        hidden: torch.Tensor = output.last_hidden_state[0]
        return hidden

    def replay_problem(self, platform: Platform, context: int) -> str | None:
        self._replay_check = ReplayCheck(self._hidden, self._body.config.vocab_size, context)
        plug(self._body, attend_to_itself)
        try:
            return self._replay_check.problem(platform)
        finally:
            plug(self._body, self._attention)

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
        self._pending = zip(self._calls, batch.caches, strict=True)
        self._padding = batch.caches[0].slots[:, None, None] < 0

    def __call__(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        mask: None,
        s_aux: torch.Tensor | None = None,
        **_: Any,  # The probe has put these in the rule, or refused them.
    ) -> torch.Tensor:
        (heads, rule), ((keys, values), slots, backend, plan) = next(self._pending)
        if s_aux is not None:
            rule = dataclasses.replace(rule, sinks=s_aux.float())
        parts = [_padded(x[0].transpose(0, 1), heads.size) for x in (q, k, v)]
        qkv = torch.cat(parts, 1).flatten(1).to(self._ops.dtype)
        queries = self._ops.rotate_and_cache(qkv, keys, values, slots, None, None)
        attended = backend.attend(queries, keys, values, plan, rule)
        # Those rows are left unwritten, and a router might make an index out of a NaN.
        attended.masked_fill_(self._padding, 0)
        return attended[None, ..., : v.shape[3]].to(v.dtype).contiguous()


def _padded(x: torch.Tensor, size: int) -> torch.Tensor:
    return x if x.shape[2] == size else F.pad(x, (0, size - x.shape[2]))


def check_paged_logits(inner: Any, model: Model, shapes: list[Heads], loading: LoadContext) -> None:
    """Refuse `model` unless its batched, chunked logits match `inner`'s own forward pass."""
    dtype, vocabulary = loading.ops.dtype, inner.config.vocab_size
    tokens = (np.arange(2 * _LENGTH).reshape(2, -1) * 37 + 100) % vocabulary  # Low ids are common.
    expected = _eager_logits(inner, torch.from_numpy(tokens).to(loading.device))
    alone = torch.cat([_paged_logits(model, row[None], _WHOLE, shapes, loading) for row in tokens])
    packed = _paged_logits(model, tokens, _PACKED, shapes, loading)

    # A sequence run whole and alone shows how much rounding alone moves this model's logits.
    rounding, error, bound = _error(alone, expected), _error(packed, expected), _BOUNDS[dtype]
    remedy = "" if dtype == torch.float32 else ". Try --dtype float32"
    if not math.isfinite(error):
        raise BatchgenError(f"its logits overflow{remedy}")
    if error > min(bound, max(5 * rounding, bound / 5)):
        raise BatchgenError(
            f"with paged attention its logits are {error:.1%} away from those of transformers' own "
            f"forward pass{remedy}"
        )


def _eager_logits(inner: Any, tokens: torch.Tensor) -> torch.Tensor:
    plugged = swap_attention(inner.config, "eager")
    with tokens.device:  # Its cache makes tensors on the default device.
        logits: torch.Tensor = inner(input_ids=tokens).logits
    swap_attention(inner.config, plugged)
    return logits.float()


def _paged_logits(
    model: Model, tokens: np.ndarray, steps: np.ndarray, shapes: list[Heads], loading: LoadContext
) -> torch.Tensor:
    """Logits through paged attention, with one page per sequence and the SDPA backend."""
    dtype, device = loading.ops.dtype, loading.device
    backends = {heads: SdpaBackend(heads, dtype, device) for heads in set(shapes)}
    page, pages = SdpaBackend.page_size, [[index] for index in range(len(tokens))]
    caches = [torch.zeros(2, 2, h.keys, page, h.size, dtype=dtype, device=device) for h in shapes]
    pieces: list[tuple[torch.Tensor, ...]] = []
    for counts, lengths in zip(steps, steps.cumsum(0), strict=True):
        owner, index = ranges(counts)
        positions = (lengths - counts)[owner] + index
        arrays = (tokens[owner, positions], positions, owner * page + positions)
        ids, places, slots = (torch.tensor(x, dtype=torch.int32, device=device) for x in arrays)
        batch = Batch.of(list(counts), list(lengths), pages)
        plans = {heads: plan_on(device, b.plan(batch, len(ids))) for heads, b in backends.items()}
        paged = [
            PagedCache(cache, slots, backends[heads], plans[heads])
            for cache, heads in zip(caches, shapes, strict=True)
        ]
        step = ForwardBatch(ids, places, torch.zeros_like(ids), paged)
        pieces.append(model.compute_logits(model.forward(step)).split(counts.tolist()))
    return torch.stack([torch.cat(own) for own in zip(*pieces, strict=True)])


def _error(found: torch.Tensor, expected: torch.Tensor) -> float:
    """The median token's relative error. Rounding can send a few tokens to other experts."""
    # Some models rule a token out with a huge negative logit.
    found, expected = (x.masked_fill(expected < -1e4, 0) for x in (found, expected))
    errors = (found - expected).norm(dim=2) / expected.norm(dim=2)
    return float(errors.nan_to_num(math.inf, math.inf).median())
