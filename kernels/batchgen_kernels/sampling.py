"""Draw one token for each row of logits, with no sort and no loop over requests on the host.

min-p, top-k and top-p each keep the logits at or above some cutoff, which a bisection finds. The
draw is the kept token with the largest `logit + temperature * Gumbel noise`, which follows the
softmax of the kept logits. Token t's noise comes from 32-bit word t of the Philox4x64 stream that
has the row's seed as its key and (t // 8 + 1, position) as its counter.

Sums stay within one program of a fixed shape, so a row's draw does not depend on its batch.
"""

import torch
import triton
import triton.language as tl

from batchgen_kernels.launch import launch_options, pdl_wait

INFINITY = tl.constexpr(float("inf"))
_CHUNK = 4096  # logits that one program of the draw takes


@triton.jit
def _count_above(
    row_ptr: tl.tensor, vocab: tl.tensor, pivot: tl.tensor, top: tl.tensor,
    temperature: tl.tensor, BY_MASS: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The count or mass of the logits >= `pivot`, the least of them, and the greatest other."""
    weight = tl.zeros((BLOCK,), tl.float32)
    above, below = tl.full((BLOCK,), INFINITY, tl.float32), tl.full((BLOCK,), -INFINITY, tl.float32)
    for start in tl.range(0, vocab, BLOCK, num_stages=3):
        token = start + tl.arange(0, BLOCK)
        x = tl.load(row_ptr + token, token < vocab, -INFINITY)
        kept = (x >= pivot) & (x > -INFINITY)
        weight += tl.where(kept, tl.exp((x - top) / temperature) if BY_MASS else 1.0, 0.0)
        above = tl.minimum(above, tl.where(kept, x, INFINITY))
        below = tl.maximum(below, tl.where(kept, -INFINITY, x))
    return tl.sum(weight), tl.min(above), tl.max(below)


@triton.jit
def _bisect(
    row_ptr: tl.tensor, vocab: tl.tensor, floor: tl.tensor, top: tl.tensor,
    temperature: tl.tensor, goal: tl.tensor, BY_MASS: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The highest cutoff that keeps `goal` logits, or that share of the mass above `floor`."""
    whole, low, _ = _count_above(row_ptr, vocab, floor, top, temperature, BY_MASS, BLOCK)
    if BY_MASS:
        goal *= whole
    high = top
    while low < high:  # Both ends are logits of the row, and each pass moves one inwards.
        pivot = 0.5 * low + 0.5 * high
        pivot = tl.where(pivot > low, pivot, high)
        weight, above, below = _count_above(row_ptr, vocab, pivot, top, temperature, BY_MASS, BLOCK)
        low = tl.where(weight >= goal, above, low)
        high = tl.where(weight >= goal, high, below)
    return low


@triton.jit
def _cutoffs(
    logits_ptr: tl.tensor, stride: tl.tensor, vocab: tl.tensor, params_ptr: tl.tensor,
    cutoffs_ptr: tl.tensor, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    row = tl.program_id(0)
    row_ptr, params_ptr = logits_ptr + row.to(tl.int64) * stride, params_ptr + row * 4
    temperature, log_min_p = tl.load(params_ptr), tl.load(params_ptr + 1)
    top_k, top_p = tl.load(params_ptr + 2), tl.load(params_ptr + 3)
    cutoff = tl.full((), -INFINITY, tl.float32)
    if (log_min_p > -INFINITY) | (top_k > 0) | (top_p < 1):
        _, _, top = _count_above(row_ptr, vocab, INFINITY, 0.0, 1.0, False, BLOCK)
        cutoff = top + temperature * log_min_p
        if top_k > 0:
            cutoff = _bisect(row_ptr, vocab, cutoff, top, temperature, top_k, False, BLOCK)
        if top_p < 1:
            cutoff = _bisect(row_ptr, vocab, cutoff, top, temperature, top_p, True, BLOCK)
    tl.store(cutoffs_ptr + row, cutoff)


@triton.jit
def _gumbel(seed: tl.tensor, position: tl.tensor, start: tl.tensor, N: tl.constexpr) -> tl.tensor:
    counter = (start // 8 + 1 + tl.arange(0, N // 8)).to(tl.uint64)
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
    noise_ptr: tl.tensor, cutoffs_ptr: tl.tensor, scores_ptr: tl.tensor, tokens_ptr: tl.tensor,
    CHUNK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The best token of one chunk of a row. A chunk that has overflowed wins, with token -1."""
    pdl_wait(PDL)
    row, start = tl.program_id(0), tl.program_id(1) * CHUNK
    token = start + tl.arange(0, CHUNK)
    x = tl.load(logits_ptr + row.to(tl.int64) * stride + token, token < vocab, -INFINITY)
    broken = ~(x < INFINITY)
    if cutoffs_ptr is not None:
        x = tl.where(x >= tl.load(cutoffs_ptr + row), x, -INFINITY)
    temperature = tl.load(params_ptr + row * 4)
    if temperature > 0:
        seed, position = tl.load(noise_ptr + row * 2), tl.load(noise_ptr + row * 2 + 1)
        x += temperature * _gumbel(seed, position, start, CHUNK)
    best, index = tl.max(tl.where(broken, INFINITY, x), 0, return_indices=True)
    at = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(scores_ptr + at, best)
    tl.store(tokens_ptr + at, tl.where(tl.abs(best) < INFINITY, start + index, -1))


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
    """Set to -inf each logit whose bit in int32 `masks` is zero. Their `rows` may be -1."""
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
        logits: float32 [rows, vocabulary].
        params: float32 [rows, 4]: temperature, log of min-p, top-k (0 is off), top-p.
        noise: int64 [rows, 2]: seed and position.
        filtered: whether any row uses min-p, top-k or top-p. Greedy rows must not.
    """
    rows, vocab = logits.shape
    shared, options = (logits, logits.stride(0), vocab, params), launch_options(logits.device)
    cutoffs = None
    if filtered:
        cutoffs = logits.new_empty(rows)
        _cutoffs[(rows,)](*shared, cutoffs, _CHUNK, num_warps=16, **options)
    scores = logits.new_empty((rows, triton.cdiv(vocab, _CHUNK)))
    tokens = torch.empty_like(scores, dtype=torch.int32)
    _draw[tuple(scores.shape)](
        *shared, noise, cutoffs, scores, tokens, _CHUNK, num_warps=8, **options
    )
    return tokens.gather(1, scores.argmax(1, keepdim=True))[:, 0]
