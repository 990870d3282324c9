"""The last guard: our packed and chunked route must agree with the model left to itself."""

import math
from typing import Any

import numpy as np
import torch

from batchgen.attention.backend import Batch, Heads, MixedBackend, plan_on
from batchgen.attention.sdpa_backend import SdpaBackend
from batchgen.data.errors import BatchgenError
from batchgen.models.base import ForwardBatch, LoadContext, Model
from batchgen.text.transformers_private import swap_attention
from batchgen_kernels.ragged import ranges

_LENGTH = 8
# For each step, how many tokens it takes from each sequence.
_WHOLE = np.array([(_LENGTH,)])
_PACKED = np.array([(3, 1), (1, 6), (4, 1)])
# Relative errors that rounding does not reach, even in a deep model.
_BOUNDS = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.2}


def check_route(inner: Any, model: Model, shapes: list[Heads], loading: LoadContext) -> None:
    """`inner` is the transformers model inside `model`."""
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
            f"with paged attention its logits are {error:.1%} away from those of its own forward "
            f"pass{remedy}"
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
    """Each sequence has one page. The plain backend will do, since only the model is in doubt."""
    dtype, device = loading.ops.dtype, loading.device
    backend = MixedBackend([SdpaBackend(heads, dtype, device) for heads in set(shapes)])
    page, pages = backend.page_size, [[index] for index in range(len(tokens))]
    caches = [torch.zeros(2, 2, h.keys, page, h.size, dtype=dtype, device=device) for h in shapes]
    pieces: list[tuple[torch.Tensor, ...]] = []
    for counts, lengths in zip(steps, steps.cumsum(0), strict=True):
        owner, index = ranges(counts)
        positions = (lengths - counts)[owner] + index
        arrays = (tokens[owner, positions], positions, owner * page + positions)
        ids, places, slots = (torch.tensor(x, dtype=torch.int32, device=device) for x in arrays)
        plan = plan_on(device, backend.plan(Batch.of(list(counts), list(lengths), pages), len(ids)))
        step = ForwardBatch(ids, places, slots, torch.zeros_like(ids), caches, backend, plan)
        pieces.append(model.compute_logits(model.forward(step)).split(counts.tolist()))
    return torch.stack([torch.cat(own) for own in zip(*pieces, strict=True)])


def _error(found: torch.Tensor, expected: torch.Tensor) -> float:
    """That of the median token, since rounding can send a few tokens to other experts."""
    # Some models rule a token out with a huge negative logit.
    found, expected = (x.masked_fill(expected < -1e4, 0) for x in (found, expected))
    errors = (found - expected).norm(dim=2) / expected.norm(dim=2)
    return float(errors.nan_to_num(math.inf, math.inf).median())
