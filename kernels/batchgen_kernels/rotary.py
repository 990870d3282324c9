"""From the fused query/key/value projection to attention: norm, rotate, and write to the cache.

One program takes a few of a token's key heads, with their groups of query heads, in float32.
"""

import torch
import triton
import triton.language as tl

from batchgen_kernels.fp8_cache import codes, head_scale, is_fp8
from batchgen_kernels.kv_cache import head_of_page, layout_of, store_tokens
from batchgen_kernels.launch import launch_options, pdl_wait

_WARP_NUMBERS = 1024  # the queries' numbers that a warp takes


@triton.jit
def _inverse_rms(x: tl.tensor, eps: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    return tl.div_rn(1.0, tl.sqrt_rn(tl.div_rn(tl.sum(x * x, 1), 1.0 * DIM) + eps))[:, None]


@triton.jit
def _prepare(
    heads_ptr: tl.tensor, live: tl.tensor, norm_ptr: tl.tensor, eps: tl.tensor,
    cos_ptr: tl.tensor, sin_ptr: tl.tensor, DIM: tl.constexpr, PAIRS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Load heads from a column of pointers. Element i < PAIRS turns with element i + PAIRS."""
    column = tl.arange(0, live.shape[1])[None, :]
    partner = tl.where(column < PAIRS, column + PAIRS, column - PAIRS)
    x = tl.load(heads_ptr + column, live, 0.0).to(tl.float32)
    other = tl.load(heads_ptr + partner, live, 0.0).to(tl.float32)
    if eps is not None:
        factor = _inverse_rms(x, eps, DIM)
        x, other = x * factor, other * factor
    if norm_ptr is not None:
        x *= tl.load(norm_ptr + column, column < DIM).to(tl.float32)
        other *= tl.load(norm_ptr + partner, column < DIM).to(tl.float32)
    if cos_ptr is not None:
        angle = tl.program_id(0) * PAIRS + tl.where(column < PAIRS, column, partner)
        turns = column < 2 * PAIRS
        cos, sin = tl.load(cos_ptr + angle, turns, 1.0), tl.load(sin_ptr + angle, turns, 0.0)
        x = x * cos + other * tl.where(column < PAIRS, -sin, sin)
    return x


@triton.jit
def _rotate_and_cache(
    qkv_ptr: tl.tensor, q_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor,
    k_scales_ptr: tl.tensor, v_scales_ptr: tl.tensor,
    slots_ptr: tl.tensor, cos_ptr: tl.tensor, sin_ptr: tl.tensor, q_norm_ptr: tl.tensor,
    k_norm_ptr: tl.tensor, eps: tl.tensor, NORM_VALUES: tl.constexpr, KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr, PAGE: tl.constexpr,
    PLANES: tl.constexpr, STRIDE: tl.constexpr, ROWS: tl.constexpr, BLOCK_D: tl.constexpr,
    GROUPS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    HEADS: tl.constexpr = KV_HEADS * GROUP
    token, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * GROUPS
    row, column = tl.arange(0, GROUPS * ROWS)[:, None], tl.arange(0, BLOCK_D)[None, :]
    qkv_ptr += token * STRIDE
    head = (first + row // ROWS) * GROUP + row % ROWS
    live = (head < HEADS) & (row % ROWS < GROUP) & (column < DIM)

    # All loads come before any store, so that they overlap.
    q = _prepare(qkv_ptr + head * DIM, live, q_norm_ptr, eps, cos_ptr, sin_ptr, DIM, PAIRS)
    if slots_ptr is not None:
        slot = tl.load(slots_ptr + token)
        kv_head = tl.minimum(first + tl.arange(0, GROUPS)[:, None], KV_HEADS - 1)
        key_ptr = qkv_ptr + (HEADS + kv_head) * DIM
        k = _prepare(key_ptr, column < DIM, k_norm_ptr, eps, cos_ptr, sin_ptr, DIM, PAIRS)
        v = tl.load(key_ptr + KV_HEADS * DIM + column, column < DIM, 0.0).to(tl.float32)
        if NORM_VALUES:
            v *= _inverse_rms(v, eps, DIM)

        # An overflowed value would spoil earlier tokens too (0 * inf). In the key it spoils only
        # the tokens that see it.
        finite = tl.abs(v) < float("inf")
        k, v = tl.where(finite, k, float("nan")), tl.where(finite, v, 0.0)
        place, wanted = tl.full((1, 1), slot % PAGE, tl.int32), slot >= 0
        index = slot // PAGE * KV_HEADS + kv_head
        k_ptr = head_of_page(k_ptr, index, PAGE, DIM, PLANES)
        v_ptr = head_of_page(v_ptr, index, PAGE, DIM, PLANES)
        if is_fp8(k_ptr.dtype):
            k = codes(k, head_scale(k_scales_ptr, kv_head))
            v = codes(v, head_scale(v_scales_ptr, kv_head))
        store_tokens(k_ptr, place, k, wanted, PAGE, DIM, PLANES)
        store_tokens(v_ptr, place, v, wanted, PAGE, DIM, PLANES)
    tl.store(q_ptr + (token * HEADS + head) * DIM + column, q, live)


def rotate_and_cache(
    qkv: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    slots: torch.Tensor | None,
    angles: tuple[torch.Tensor, torch.Tensor] | None,
    norms: tuple[torch.Tensor | None, torch.Tensor | None, float, bool, int] | None,
    cache_scales: tuple[torch.Tensor, torch.Tensor] | None = None,
) -> torch.Tensor:
    """Return the queries [tokens, heads, size].

    Args:
        slots: negative for padding. If None, `qkv` holds only queries, and nothing is cached.
        norms: RMS weights for queries and keys, epsilon, whether values are normalised too,
            and the whole layer's group if one rank has only part of it. The order of a norm's sum
            follows the tile, so the tile follows that group.
        cache_scales: those of an FP8 cache's keys and values, if they are not all 1.
    """
    kv_heads, page, size, planes = layout_of(keys)
    heads = qkv.shape[1] // size - (0 if slots is None else 2 * kv_heads)
    group, pairs = heads // kv_heads, angles[0].shape[1] if angles else 0
    *norm_arguments, whole_group = norms or (None, None, None, False, 0)
    rows, block_d = triton.next_power_of_2(whole_group or group), triton.next_power_of_2(size)
    q = qkv.new_empty((len(qkv), heads, size))
    # A GPU starts only one program a nanosecond, which 16-bit heads would outrun.
    groups = 1 if qkv.dtype == torch.float32 else max(1, _WARP_NUMBERS // (rows * block_d))
    _rotate_and_cache[len(qkv), triton.cdiv(kv_heads, groups)](
        qkv, q, keys, values, *(cache_scales or (None, None)), slots, *(angles or (None, None)),
        *norm_arguments, kv_heads, group, size, pairs, page, planes,
        qkv.stride(0), rows, block_d, groups,
        num_warps=min(8, max(1, rows * block_d // _WARP_NUMBERS)), **launch_options(qkv.device),
    )  # fmt: skip
    return q


@triton.jit
def _rotate_and_cache_latent(
    q_ptr: tl.tensor, key_ptr: tl.tensor, out_ptr: tl.tensor, cache_ptr: tl.tensor,
    slots_ptr: tl.tensor, cos_ptr: tl.tensor, sin_ptr: tl.tensor, norm_ptr: tl.tensor,
    eps: tl.tensor, Q_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr, KEY_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, RANK: tl.constexpr, PAIRS: tl.constexpr, PAGE: tl.constexpr,
    PLANES: tl.constexpr, ROWS: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    ROTARY: tl.constexpr = 2 * PAIRS
    token = tl.program_id(0).to(tl.int64)
    head, q_column = tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK_Q)[None, :]
    heads_ptr = q_ptr + token * Q_STRIDE + head * HEAD_STRIDE
    live = (head < HEADS) & (q_column < ROTARY)
    q = _prepare(heads_ptr, live, None, None, cos_ptr, sin_ptr, ROTARY, PAIRS)

    column = tl.arange(0, BLOCK_K)[None, :]
    is_latent, is_first_half = column < RANK, column < RANK + PAIRS
    turns = (column >= RANK) & (column < RANK + ROTARY)
    key_ptr += token * KEY_STRIDE + column
    latent = tl.load(key_ptr, is_latent, 0.0).to(tl.float32)
    latent *= _inverse_rms(latent, eps, RANK)
    latent *= tl.load(norm_ptr + column, is_latent, 0.0).to(tl.float32)
    own = tl.load(key_ptr, turns, 0.0).to(tl.float32)
    other = tl.load(key_ptr + tl.where(is_first_half, PAIRS, -PAIRS), turns, 0.0).to(tl.float32)
    angle = token * PAIRS + column - tl.where(is_first_half, RANK, RANK + PAIRS)
    cos, sin = tl.load(cos_ptr + angle, turns, 0.0), tl.load(sin_ptr + angle, turns, 0.0)
    key = tl.where(is_latent, latent, own * cos + other * tl.where(is_first_half, -sin, sin))

    # As above, an overflow must spoil only the tokens that see it. The latent is also the value.
    rounded = key.to(out_ptr.dtype.element_ty).to(tl.float32)
    if tl.min((tl.abs(rounded) < float("inf")).to(tl.int32)) == 0:
        key = tl.where(turns, float("nan"), 0.0)
    slot = tl.load(slots_ptr + token)
    page_ptr = head_of_page(cache_ptr, slot // PAGE, PAGE, RANK + ROTARY, PLANES)
    place = tl.full((1, 1), slot % PAGE, tl.int32)
    store_tokens(page_ptr, place, key, slot >= 0, PAGE, RANK + ROTARY, PLANES)
    tl.store(out_ptr + (token * HEADS + head) * ROTARY + q_column, q, live)


def rotate_and_cache_latent(
    q: torch.Tensor,
    key: torch.Tensor,
    cache: torch.Tensor,
    slots: torch.Tensor,
    angles: tuple[torch.Tensor, torch.Tensor],
    norm_weight: torch.Tensor | None,
    eps: float,
) -> torch.Tensor:
    """Cache `key`, and return the queries' rotary parts `q`, rotated. A program takes one token."""
    (tokens, heads, rotary), (_, page, size, planes) = q.shape, layout_of(cache)
    out = q.new_empty(q.shape)
    _rotate_and_cache_latent[(tokens,)](
        q, key, out, cache, slots, *angles, norm_weight, eps, q.stride(0), q.stride(1),
        key.stride(0), heads, size - rotary, rotary // 2, page, planes,
        *map(triton.next_power_of_2, (heads, rotary, size)),
        num_warps=4, **launch_options(q.device),
    )  # fmt: skip
    return out
