"""Draw one token for each row of logits, with no sort and no loop over requests on the host.

min-p, top-k and top-p each keep the logits at or above some cutoff. The draw is the kept token with
the largest `logit + temperature * Gumbel noise`, which follows the softmax of the kept logits.
Token t's noise comes from 32-bit word t of the Philox4x64 stream that has the row's seed as its key
and (t // 8 + 1, position) as its counter.

With filters, the logits are read once for the maximum of each *block* of 64. The k-th highest
maximum is a floor for top-k's cutoff, so about k blocks are listed, and only those are read again.
Top-p's cutoff is never found. A token is drawn without it, and stands if it lies in the nucleus.
If not, all the tokens up to its logit are ruled out, and the same noise draws again.

Sums stay within one program of a fixed shape, so a row's draw does not depend on its batch.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from batchgen_kernels.launch import launch_options, pdl_wait
from batchgen_kernels.logprobs import BLOCK, INFINITY, summarise

_CHUNK = 4096  # logits that one program takes, where a row has many programs
_TILE = tl.constexpr(32)  # listed blocks that are read at once
# The noise lies between -3 and 23. So a token this many temperatures below the top is never drawn,
# and all such tokens together have less mass than float32 can add to the top's.
_REACH = tl.constexpr(32.0)


class _Candidates(NamedTuple):
    """The blocks of one row that may hold a kept token."""

    logits_ptr: Any
    vocab: Any
    blocks_ptr: Any  # in rising order
    count: Any


@triton.jit
def _gumbel(seed: tl.tensor, position: tl.tensor, block: tl.tensor) -> tl.tensor:
    """[blocks, 64]: the noise of these blocks' tokens."""
    counter = (block[:, None] * (BLOCK // 8) + 1 + tl.arange(0, BLOCK // 8)[None, :]).to(tl.uint64)
    zero = tl.zeros_like(counter)
    a, b, c, d = tl.philox(seed, counter, zero + position.to(tl.uint64), zero, zero)
    words = tl.interleave(tl.interleave(a, c), tl.interleave(b, d))
    bits = tl.interleave(words.to(tl.uint32), (words >> 32).to(tl.uint32))
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1.0 - 2.0**-24)
    # -log(1 - u). Small values win the draw, and for those 1 - u would round away their digits.
    series = u * (1.0 + u * (0.5 + u * (1.0 / 3.0 + u * 0.25)))
    return -tl.log(tl.where(u < 1.0 / 32.0, series, -tl.log(1.0 - u)))


@triton.jit
def _draw(
    logits_ptr: tl.tensor, stride: tl.tensor, vocab: tl.tensor, params_ptr: tl.tensor,
    noise_ptr: tl.tensor, scores_ptr: tl.tensor, tokens_ptr: tl.tensor, CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The best token of one chunk of a row. A chunk that has overflowed wins, with token -1."""
    pdl_wait(PDL)
    row, start = tl.program_id(0), tl.program_id(1) * CHUNK
    token = start + tl.arange(0, CHUNK)
    x = tl.load(logits_ptr + row.to(tl.int64) * stride + token, token < vocab, -INFINITY)
    x = x.to(tl.float32)
    broken, temperature = ~(x < INFINITY), tl.load(params_ptr + row * 4)
    if temperature > 0:
        seed, position = tl.load(noise_ptr + row * 2), tl.load(noise_ptr + row * 2 + 1)
        block = start // BLOCK + tl.arange(0, CHUNK // BLOCK)
        x += temperature * tl.reshape(_gumbel(seed, position, block), (CHUNK,))
    best, index = tl.max(tl.where(broken, INFINITY, x), 0, return_indices=True)
    at = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(scores_ptr + at, best)
    tl.store(tokens_ptr + at, tl.where(tl.abs(best) < INFINITY, start + index, -1))


@triton.jit
def _read(row: _Candidates, start: tl.tensor) -> tl.tuple:
    """A tile of listed blocks: their numbers, and their tokens and logits as [blocks, 64]."""
    listed = start + tl.arange(0, _TILE) < row.count
    block = tl.load(row.blocks_ptr + start + tl.arange(0, _TILE), listed, 0)
    token = block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    live = listed[:, None] & (token < row.vocab)
    return block, token, tl.load(row.logits_ptr + token, live, -INFINITY).to(tl.float32)


@triton.jit
def _top_k_cutoff(row: _Candidates, low: tl.tensor, high: tl.tensor, k: tl.tensor) -> tl.tensor:
    """The highest cutoff from `low` to `high` that keeps `k` logits, or else `low`."""
    while low < high:  # Each pass moves one end inwards, to a logit of the row.
        pivot = 0.5 * low + 0.5 * high
        pivot = tl.where(pivot > low, pivot, high)
        kept = tl.zeros((_TILE, BLOCK), tl.int32)
        above = tl.full((_TILE, BLOCK), INFINITY, tl.float32)
        below = tl.full((_TILE, BLOCK), -INFINITY, tl.float32)
        for start in range(0, row.count, _TILE):
            x = _read(row, start)[2]
            kept += (x >= pivot).to(tl.int32)
            above = tl.minimum(above, tl.where(x >= pivot, x, INFINITY))
            below = tl.maximum(below, tl.where(x >= pivot, -INFINITY, x))
        if tl.sum(kept) >= k:
            low = tl.min(above)
        else:
            high = tl.max(below)
    return low


@triton.jit
def _winner(
    row: _Candidates, cutoff: tl.tensor, ruled_out: tl.tensor, temperature: tl.tensor,
    seed: tl.tensor, position: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """The draw among the logits that reach `cutoff` and are above `ruled_out`."""
    best = tl.full((_TILE, BLOCK), -INFINITY, tl.float32)
    best_token = tl.zeros((_TILE, BLOCK), tl.int32)
    for start in tl.range(0, row.count, _TILE, num_stages=3):
        block, token, x = _read(row, start)
        score = x + temperature * _gumbel(seed, position, block)
        wins = (x >= cutoff) & (x > ruled_out) & (score > best)
        best, best_token = tl.where(wins, score, best), tl.where(wins, token, best_token)
    return tl.min(tl.where(best == tl.max(best), best_token, row.vocab))


@triton.jit
def _share_above(
    row: _Candidates, logit: tl.tensor, cutoff: tl.tensor, top: tl.tensor, temperature: tl.tensor
) -> tl.tensor:
    """Of the mass of the logits that reach `cutoff`, the share that lies above `logit`."""
    whole, above = tl.zeros((_TILE, BLOCK), tl.float32), tl.zeros((_TILE, BLOCK), tl.float32)
    for start in tl.range(0, row.count, _TILE, num_stages=5):
        x = _read(row, start)[2]
        mass = tl.exp((x - top) / temperature)
        whole += tl.where(x >= cutoff, mass, 0.0)
        above += tl.where(x > logit, mass, 0.0)
    return tl.sum(above) / tl.sum(whole)


@triton.jit
def _draw_filtered(
    logits_ptr: tl.tensor, stride: tl.tensor, vocab: tl.tensor, params_ptr: tl.tensor,
    noise_ptr: tl.tensor, maxima_ptr: tl.tensor, listed_ptr: tl.tensor, blocks: tl.tensor,
    tokens_ptr: tl.tensor, BLOCKS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    index, block = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCKS)
    params_ptr, noise_ptr = params_ptr + index * 4, noise_ptr + index * 2
    temperature, log_min_p = tl.load(params_ptr), tl.load(params_ptr + 1)
    top_k, top_p = tl.load(params_ptr + 2), tl.load(params_ptr + 3)
    seed, position = tl.load(noise_ptr), tl.load(noise_ptr + 1)
    maxima = tl.load(maxima_ptr + index * blocks + block, block < blocks, -INFINITY)
    top, token = tl.max(maxima), tl.full((), -1, tl.int32)

    if tl.abs(top) < INFINITY:
        cutoff = tl.maximum(top + temperature * tl.maximum(log_min_p, -_REACH), -3.4028234e38)
        if top_k > 0:  # Any cutoff that k maxima reach will do as a floor, so a rough one does.
            high = top
            for _ in range(12):
                pivot = 0.5 * cutoff + 0.5 * high
                enough = tl.sum((maxima >= pivot).to(tl.int32)) >= top_k
                cutoff, high = tl.where(enough, pivot, cutoff), tl.where(enough, high, pivot)
        listed, listed_ptr = (maxima >= cutoff).to(tl.int32), listed_ptr + index * blocks
        tl.store(listed_ptr + tl.cumsum(listed) - 1, block, listed == 1)
        tl.debug_barrier()  # Other threads read the list.
        row = _Candidates(logits_ptr + index * stride, vocab, listed_ptr, tl.sum(listed))
        if top_k > 0:
            cutoff = _top_k_cutoff(row, cutoff, top, top_k)

        ruled_out = tl.full((), -INFINITY, tl.float32)
        while token < 0:
            token = _winner(row, cutoff, ruled_out, temperature, seed, position)
            ruled_out = tl.load(row.logits_ptr + token).to(tl.float32)
            if (top_p < 1) & (ruled_out < top):
                share = _share_above(row, ruled_out, cutoff, top, temperature)
                token = tl.where(share >= top_p, -1, token)
    tl.store(tokens_ptr + index, token)


@triton.jit
def _mask(
    logits_ptr: tl.tensor, stride: tl.tensor, vocab: tl.tensor, rows_ptr: tl.tensor,
    masks_ptr: tl.tensor, words: tl.tensor, CHUNK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    token = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    row = tl.load(rows_ptr + tl.program_id(0)).to(tl.int64)
    at, live = logits_ptr + row * stride + token, (token < vocab) & (row >= 0)
    word = tl.load(masks_ptr + tl.program_id(0) * words + token // 32, live)
    tl.store(at, tl.where((word >> (token % 32)) & 1 == 1, tl.load(at, live), -INFINITY), live)


def mask(logits: torch.Tensor, rows: torch.Tensor, masks: torch.Tensor) -> None:
    """Set to -inf each logit whose bit in int32 `masks` is zero. A row of -1 is skipped."""
    vocab = logits.shape[1]
    _mask[len(rows), triton.cdiv(vocab, _CHUNK)](
        logits, logits.stride(0), vocab, rows, masks, masks.shape[1], _CHUNK,
        num_warps=8, **launch_options(logits.device),
    )  # fmt: skip


def sample(
    logits: torch.Tensor, params: torch.Tensor, noise: torch.Tensor, filtered: bool
) -> torch.Tensor:
    """Return int32 [rows] tokens, with -1 for a row that holds NaN or +inf or nothing finite.

    Args:
        logits: [rows, vocabulary], in any of the three types.
        params: float32 [rows, 4]: temperature, log of min-p, top-k (0 is off), top-p.
        noise: int64 [rows, 2]: seed and position.
        filtered: whether any row uses min-p, top-k or top-p. Greedy rows must not.
    """
    rows, vocab = logits.shape
    inputs = (logits, logits.stride(0), vocab, params, noise)
    options = {"num_warps": 8, **launch_options(logits.device)}
    if filtered:
        maxima, _ = summarise(logits)
        listed, blocks = torch.empty_like(maxima, dtype=torch.int32), maxima.shape[1]
        tokens = listed.new_empty(rows)
        _draw_filtered[(rows,)](
            *inputs, maxima, listed, blocks, tokens, triton.next_power_of_2(blocks), **options
        )
        return tokens
    scores = logits.new_empty((rows, triton.cdiv(vocab, _CHUNK)), dtype=torch.float32)
    tokens = torch.empty_like(scores, dtype=torch.int32)
    _draw[tuple(scores.shape)](*inputs, scores, tokens, _CHUNK, **options)
    return tokens.gather(1, scores.argmax(1, keepdim=True))[:, 0]
