"""Attention variants: small Triton functions that the attention kernel inlines.

They see logical positions, never pages. `query` is a column and `key` a row of positions, so
their results broadcast to a tile.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from batchgen_kernels.arithmetic import tanh


@dataclass(frozen=True)
class Variant:
    """A change to causal attention. `Variant()` is causal attention itself.

    Attributes:
        mask: `mask(query, key, mask_arg)` is true where a query may see a key. The causal mask
            always applies too, since later keys are not in the cache yet.
        first_key: `first_key(query, mask_arg)` is the earliest key that `mask` allows to this or
            any later query, and the kernel starts there. Without it the kernel evaluates the mask
            on each tile, and loads no tile that is wholly masked.
        score: `score(scores, query, key, score_arg, head_arg)` changes the scaled scores.
        head_args: float32 [heads], the number that `score` gets for each query head.
        sinks: float32 [heads], a logit that joins the softmax and carries no value.
    """

    mask: triton.JITFunction | None = None
    first_key: triton.JITFunction | None = None
    mask_arg: int = 0
    score: triton.JITFunction | None = None
    score_arg: float = 0.0
    head_args: torch.Tensor | None = None
    sinks: torch.Tensor | None = None


@triton.jit
def sliding_window(query: tl.tensor, key: tl.tensor, size: tl.tensor) -> tl.tensor:
    """See the last `size` keys, the query's own included."""
    return query - key < size


@triton.jit
def sliding_window_start(query: tl.tensor, size: tl.tensor) -> tl.tensor:
    return query - size + 1


@triton.jit
def soft_cap(
    scores: tl.tensor, query: tl.tensor, key: tl.tensor, cap: tl.tensor, _: tl.tensor
) -> tl.tensor:
    """Squash scores smoothly into (-cap, cap)."""
    return cap * tanh(tl.div_rn(scores, cap))


@triton.jit
def alibi(
    scores: tl.tensor, query: tl.tensor, key: tl.tensor, _: tl.tensor, slope: tl.tensor
) -> tl.tensor:
    """Lower a score in proportion to the key's distance."""
    return scores + slope * (key - query).to(tl.float32)


@triton.jit
def soft_cap_then_alibi(
    scores: tl.tensor, query: tl.tensor, key: tl.tensor, cap: tl.tensor, slope: tl.tensor
) -> tl.tensor:
    return alibi(soft_cap(scores, query, key, cap, slope), query, key, cap, slope)


def built_in(
    window: int | None, cap: float | None, slopes: torch.Tensor | None, sinks: torch.Tensor | None
) -> Variant:
    """Any combination of the variants above."""
    uncapped, capped = (None, soft_cap) if slopes is None else (alibi, soft_cap_then_alibi)
    mask, first_key = (sliding_window, sliding_window_start) if window else (None, None)
    score = capped if cap else uncapped
    return Variant(mask, first_key, window or 0, score, float(cap or 0), slopes, sinks)
