"""From the fused query/key/value projection to attention: norm, rotate, and write to the cache.

One program takes one token's key head with its group of query heads, in float32.
"""

import torch
import triton
import triton.language as tl

from batchgen_kernels.cards import launch_options, take_turn


@triton.jit
def _prepare(
    heads_ptr: tl.tensor, live: tl.tensor, norm_ptr: tl.tensor, eps: tl.tensor,
    cos_ptr: tl.tensor, sin_ptr: tl.tensor, SIZE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Load heads from a column of pointers. Element i turns with element i + SIZE / 2."""
    column = tl.arange(0, live.shape[1])[None, :]
    partner = tl.where(column < SIZE // 2, column + SIZE // 2, column - SIZE // 2)
    x = tl.load(heads_ptr + column, live, 0.0).to(tl.float32)
    other = tl.load(heads_ptr + partner, live, 0.0).to(tl.float32)
    if norm_ptr is not None:
        factor = tl.div_rn(1.0, tl.sqrt_rn(tl.div_rn(tl.sum(x * x, 1), 1.0 * SIZE) + eps))[:, None]
        x = x * factor * tl.load(norm_ptr + column, column < SIZE).to(tl.float32)
        other = other * factor * tl.load(norm_ptr + partner, column < SIZE).to(tl.float32)
    if cos_ptr is not None:
        angle = tl.program_id(0) * (SIZE // 2) + tl.where(column < SIZE // 2, column, partner)
        cos, sin = tl.load(cos_ptr + angle, column < SIZE), tl.load(sin_ptr + angle, column < SIZE)
        x = x * cos + other * tl.where(column < SIZE // 2, -sin, sin)
    return x


@triton.jit
def _rotate_and_cache(
    qkv_ptr: tl.tensor, q_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor,
    slots_ptr: tl.tensor, cos_ptr: tl.tensor, sin_ptr: tl.tensor, q_norm_ptr: tl.tensor,
    k_norm_ptr: tl.tensor, eps: tl.tensor, KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    SIZE: tl.constexpr, PAGE: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    take_turn(OVERLAP)
    HEADS: tl.constexpr = KV_HEADS * GROUP
    token, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    member, column = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    qkv_ptr += token * (HEADS + 2 * KV_HEADS) * SIZE
    head, live = kv_head * GROUP + member, (member < GROUP) & (column < SIZE)

    slot = tl.load(slots_ptr + token).to(tl.int64)
    q = _prepare(qkv_ptr + head * SIZE, live, q_norm_ptr, eps, cos_ptr, sin_ptr, SIZE)
    key_ptr = qkv_ptr + (HEADS + kv_head) * SIZE
    k = _prepare(key_ptr, column < SIZE, k_norm_ptr, eps, cos_ptr, sin_ptr, SIZE)
    v = tl.load(key_ptr + KV_HEADS * SIZE + column, column < SIZE, 0.0)
    tl.store(q_ptr + (token * HEADS + head) * SIZE + column, q, live)

    # An overflowed value would spoil earlier tokens too (0 * inf). In the key it spoils only
    # the tokens that see it.
    finite = tl.abs(v.to(tl.float32)) < float("inf")
    at = ((slot // PAGE * KV_HEADS + kv_head) * PAGE + slot % PAGE) * SIZE + column
    tl.store(k_ptr + at, tl.where(finite, k, float("nan")), (column < SIZE) & (slot >= 0))
    tl.store(v_ptr + at, tl.where(finite, v, 0.0), (column < SIZE) & (slot >= 0))


def rotate_and_cache(
    qkv: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    slots: torch.Tensor,
    angles: tuple[torch.Tensor, torch.Tensor] | None,
    norms: tuple[torch.Tensor | None, torch.Tensor | None],
    eps: float,
) -> torch.Tensor:
    """Return the queries [tokens, heads, size]. A token whose slot is negative is padding."""
    _, kv_heads, page, size = keys.shape
    heads = qkv.shape[1] // size - 2 * kv_heads
    group = heads // kv_heads
    q = qkv.new_empty((len(qkv), heads, size))
    _rotate_and_cache[len(qkv), kv_heads](
        qkv, q, keys, values, slots, *(angles or (None, None)), *norms, eps,
        kv_heads, group, size, page, triton.next_power_of_2(group), triton.next_power_of_2(size),
        num_warps=1, **launch_options(qkv.device),
    )  # fmt: skip
    return q
