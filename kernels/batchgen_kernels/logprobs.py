"""Log-probabilities of a row's own token and of its likeliest, from one reading of the logits.

That reading sums up each *block* of 64 logits. The likeliest tokens are then looked up only in the
blocks with the highest maxima. Every sum has a fixed shape, and equal logits are ranked by token,
so nothing depends on the batch.
"""

import torch
import triton
import triton.language as tl

from batchgen_kernels.launch import launch_options, pdl_wait

INFINITY = tl.constexpr(float("inf"))
BLOCK = tl.constexpr(64)
_BLOCKS_AT_ONCE = 64


@triton.jit
def _summarise(
    logits_ptr: tl.tensor, stride: tl.tensor, vocab: tl.tensor, maxima_ptr: tl.tensor,
    totals_ptr: tl.tensor, BLOCKS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)
    token = block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    x = tl.load(logits_ptr + row * stride + token, token < vocab, -INFINITY).to(tl.float32)
    top = tl.max(tl.where(x < INFINITY, x, INFINITY), 1)
    total = tl.sum(tl.exp(x - tl.where(top == -INFINITY, 0.0, top)[:, None]), 1)
    at = row * tl.num_programs(1) * BLOCKS + block
    tl.store(maxima_ptr + at, top)
    tl.store(totals_ptr + at, total)


def summarise(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """[rows, blocks]: each block's largest logit (+inf for NaN), and `sum(exp(logit - that))`."""
    rows, vocab = logits.shape
    programs = triton.cdiv(vocab, BLOCK.value * _BLOCKS_AT_ONCE)
    shape = rows, programs * _BLOCKS_AT_ONCE
    maxima, totals = (logits.new_empty(shape, dtype=torch.float32) for _ in range(2))
    _summarise[rows, programs](
        logits, logits.stride(0), vocab, maxima, totals, _BLOCKS_AT_ONCE,
        **launch_options(logits.device),
    )  # fmt: skip
    return maxima, totals


@triton.jit
def _store_entry(entry_ptr: tl.tensor, token: tl.tensor, logprob: tl.tensor) -> None:
    tl.store(entry_ptr, token)
    tl.store(entry_ptr + 1, logprob.to(tl.int32, bitcast=True))


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["own_ptr"])
def _logprobs(
    logits_ptr: tl.tensor, stride: tl.tensor, vocab: tl.tensor, maxima_ptr: tl.tensor,
    totals_ptr: tl.tensor, blocks: tl.tensor, own_ptr: tl.tensor, count: tl.tensor,
    table_ptr: tl.tensor, normalisers_ptr: tl.tensor, BLOCKS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    row, block = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCKS)
    logits_ptr, table_ptr = logits_ptr + row * stride, table_ptr + row * (1 + count) * 2
    maxima = tl.load(maxima_ptr + row * blocks + block, block < blocks, -INFINITY)
    totals = tl.load(totals_ptr + row * blocks + block, block < blocks, 0.0)
    top = tl.max(maxima)
    log_total = tl.log(tl.sum(totals * tl.exp(maxima - top)))
    tl.store(normalisers_ptr + row * 2, top)
    tl.store(normalisers_ptr + row * 2 + 1, log_total)

    own = tl.load(own_ptr + row)
    _store_entry(table_ptr, own, tl.load(logits_ptr + own).to(tl.float32) - top - log_total)
    last, last_token = tl.full((), INFINITY, tl.float32), tl.full((), -1, tl.int32)
    for rank in range(1, 1 + count):
        best, chosen = tl.max(maxima, 0, return_indices=True)
        token = chosen * BLOCK + tl.arange(0, BLOCK)
        x = tl.load(logits_ptr + token, token < vocab, -INFINITY).to(tl.float32)
        unlisted = (x < last) | ((x == last) & (token > last_token))
        x = tl.where(unlisted, x, -INFINITY)
        last, last_token = best, chosen * BLOCK + tl.argmax(x, 0)
        _store_entry(table_ptr + rank * 2, last_token, best - top - log_total)
        runner_up = tl.max(tl.where(token == last_token, -INFINITY, x))
        maxima = tl.where(block == chosen, runner_up, maxima)


def logprobs(
    logits: torch.Tensor, own: torch.Tensor, count: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a table, and normalisers [rows, 2]: the top logit, and the log of the sum after it.

    The table is int32 [rows, 1 + count, 2]: each row's `own` token and then its likeliest, each
    with the bits of its logprob.
    """
    (rows, vocab), (maxima, totals) = logits.shape, summarise(logits)
    table = logits.new_empty((rows, 1 + count, 2), dtype=torch.int32)
    normalisers, blocks = maxima.new_empty((rows, 2)), maxima.shape[1]
    _logprobs[(rows,)](
        logits, logits.stride(0), vocab, maxima, totals, blocks, own, count, table, normalisers,
        triton.next_power_of_2(blocks), **launch_options(logits.device),
    )  # fmt: skip
    return table, normalisers
