"""A row's log-probabilities: the softmax's denominator, and the likeliest tokens.

The denominator is summed by one program of a fixed shape, and equal logits are ranked by token, so
neither depends on the batch.
"""

import torch
import triton
import triton.language as tl

from batchgen_kernels.launch import launch_options, pdl_wait

NOTHING = tl.constexpr(float("-inf"))
_CHUNK = 4096


@triton.jit
def _normaliser(
    logits_ptr: tl.tensor, vocab: tl.tensor, out_ptr: tl.tensor, CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    row, lane = tl.program_id(0), tl.arange(0, CHUNK)
    logits_ptr += row.to(tl.int64) * vocab
    tops, totals = tl.full((CHUNK,), -3e38, tl.float32), tl.zeros((CHUNK,), tl.float32)
    for start in tl.range(0, vocab, CHUNK, num_stages=3):
        x = tl.load(logits_ptr + start + lane, start + lane < vocab, NOTHING)
        higher = tl.maximum(tops, x)
        tops, totals = higher, totals * tl.exp(tops - higher) + tl.exp(x - higher)
    top = tl.max(tops)
    tl.store(out_ptr + row * 2, top)
    tl.store(out_ptr + row * 2 + 1, tl.log(tl.sum(totals * tl.exp(tops - top))))


@triton.jit(do_not_specialize=["count"])
def _likeliest(
    logits_ptr: tl.tensor, vocab: tl.tensor, values_ptr: tl.tensor, tokens_ptr: tl.tensor,
    count: tl.tensor, CHUNK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The `count` likeliest tokens of one chunk of a row."""
    pdl_wait(PDL)
    row, start, lane = tl.program_id(0).to(tl.int64), tl.program_id(1) * CHUNK, tl.arange(0, CHUNK)
    x = tl.load(logits_ptr + row * vocab + start + lane, start + lane < vocab, NOTHING)
    at = (row * tl.num_programs(1) + tl.program_id(1)) * count
    for rank in range(count):
        best, index = tl.max(x, 0, return_indices=True)
        tl.store(values_ptr + at + rank, best)
        tl.store(tokens_ptr + at + rank, start + index)
        x = tl.where(lane == index, NOTHING, x)


def normaliser(logits: torch.Tensor) -> torch.Tensor:
    """[rows, 2]: the largest logit, and the log of the denominator once that is subtracted."""
    out = logits.new_empty((len(logits), 2))
    _normaliser[(len(logits),)](
        logits, logits.shape[1], out, _CHUNK, num_warps=8, **launch_options(logits.device)
    )
    return out


def likeliest(logits: torch.Tensor, count: int) -> torch.Tensor:
    """[rows, count] tokens, the likeliest first."""
    rows, vocab = logits.shape
    chunks = triton.cdiv(vocab, _CHUNK)
    values = logits.new_empty((rows, chunks * count))
    tokens = torch.empty_like(values, dtype=torch.int32)
    _likeliest[rows, chunks](
        logits, vocab, values, tokens, count, _CHUNK, num_warps=4, **launch_options(logits.device)
    )
    return tokens.gather(1, values.argsort(dim=1, descending=True, stable=True)[:, :count])
