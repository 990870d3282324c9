"""How our kernels write and read the keys, or the values, of one layer.

A *plain* cache is [pages, key heads, page size, head size] in the model's type. In float32, our
attention kernel reads *planes* instead, which tensor cores multiply as they are. The cache is then
[pages, key heads, *], with pages of 64 tokens, and the bytes of each page and head are:

    float16 [64, head size]    each number's high 11 bits, scaled
    float16 [64, head size]    the rest of it, scaled likewise
    float32 [64]               each token's scale, a power of two

A token's head is scaled by its own largest number (`two_halves`). So nothing can overflow, and
what is cached does not depend on any other token.

A plain cache may also be in FP8: see `fp8_cache`.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.ragged_tma import create_ragged_descriptor, load_ragged
from triton.tools.tensor_descriptor import TensorDescriptor

from batchgen_kernels.arithmetic import two_halves
from batchgen_kernels.fp8_cache import is_fp8, widen

PLANES_PAGE = 64


class Layout(NamedTuple):
    """A cache's shape. In a kernel, these are constants."""

    kv_heads: Any
    page: Any
    size: Any
    planes: Any


class Cache(NamedTuple):
    """One key head's keys or values, in a kernel."""

    pointer: Any
    tiles: Any  # a descriptor for bulk copies, or None
    scales: Any  # likewise for planes; for FP8, a pointer to the heads' scales, or None
    kv_head: Any
    layout: Layout


def planes_shape(kv_heads: int, size: int) -> tuple[int, int]:
    """The shape of one page, in float32."""
    return kv_heads, PLANES_PAGE * (size + 1)


def layout_of(cache: torch.Tensor) -> Layout:
    if cache.ndim == 3:
        return Layout(cache.shape[1], PLANES_PAGE, cache.shape[2] // PLANES_PAGE - 1, True)
    return Layout(cache.shape[1], cache.shape[2], cache.shape[3], False)


@triton.jit
def head_of_page(
    cache_ptr: tl.tensor, index: tl.tensor, PAGE: tl.constexpr, DIM: tl.constexpr,
    PLANES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Where one head's tokens in a page start. `index` is `page * key heads + head`."""
    return cache_ptr + index.to(tl.int64) * (PAGE * (DIM + 1 if PLANES else DIM))


@triton.jit
def store_tokens(
    page_ptr: tl.tensor, token: tl.tensor, x: tl.tensor, wanted: tl.tensor, PAGE: tl.constexpr,
    DIM: tl.constexpr, PLANES: tl.constexpr,
) -> None:  # fmt: skip
    """Store the rows of `x` (float32, zero past `DIM`) at the places `token`, a column."""
    column = tl.arange(0, x.shape[1])[None, :]
    at, live = token * DIM + column, wanted & (column < DIM)
    if PLANES:
        high, low, scale = two_halves(x)
        halves_ptr = page_ptr.to(tl.pointer_type(tl.float16))
        tl.store(halves_ptr + at, high, live)
        tl.store(halves_ptr + PAGE * DIM + at, low, live)
        tl.store(page_ptr + PAGE * DIM + token, scale[:, None], wanted)
    else:
        tl.store(page_ptr + at, x, live)


def bulk_descriptors(
    cache: torch.Tensor, keys: int, block_d: int
) -> tuple[TensorDescriptor, TensorDescriptor | None]:
    """`Cache.tiles` and `Cache.scales`. A ragged descriptor can end a tile at any token."""
    (_, page, size, planes), pages, scales = layout_of(cache), cache.flatten(0, 1), None
    if planes:
        scales = TensorDescriptor.from_tensor(pages, [1, keys])
        pages = pages[:, : page * size].view(torch.float16).unflatten(1, (2 * page, size))
    elif cache.dtype == torch.float8_e4m3fn:
        pages, block_d = pages.view(torch.int16), block_d // 2
    return create_ragged_descriptor(pages, [1, keys, block_d], 1), scales


@triton.jit
def load_tokens(
    cache: Cache, page: tl.tensor, start: tl.tensor, count: tl.tensor, KEYS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A tile as tensor cores take it: itself, for FP8 (even, odd), for float32 (high, low, scale).

    It begins at position `start`, which lies in `page`. Tokens after the first `count` may never
    have been written, and come as zeros.
    """
    PAGE: tl.constexpr = cache.layout.page
    PLANES: tl.constexpr = cache.layout.planes
    FP8: tl.constexpr = is_fp8(cache.pointer.dtype)  # If so, each column here is a word of two.
    DIM: tl.constexpr = cache.layout.size // 2 if FP8 else cache.layout.size
    COLUMNS: tl.constexpr = BLOCK_D // 2 if FP8 else BLOCK_D
    first = 0 if PAGE == KEYS else tl.multiple_of(start % PAGE, KEYS)
    token, column = tl.arange(0, KEYS), tl.arange(0, COLUMNS)[None, :]
    index = page * cache.layout.kv_heads + cache.kv_head
    if cache.tiles is not None:
        count = tl.minimum(tl.maximum(count, 0), KEYS)
        high = load_ragged(cache.tiles, first, count, [index, 0, 0], 1).reshape(KEYS, COLUMNS)
        if PLANES:
            low = load_ragged(cache.tiles, PAGE + first, count, [index, 0, 0], 1)
            low = low.reshape(KEYS, COLUMNS)
            scale = cache.scales.load([index, PAGE * DIM + first]).reshape(KEYS)
    else:
        cache_ptr = cache.pointer.to(tl.pointer_type(tl.int16)) if FP8 else cache.pointer
        page_ptr = head_of_page(cache_ptr, index, PAGE, DIM, PLANES)
        at, live = token[:, None] * DIM + column, (token < count)[:, None] & (column < DIM)
        if PLANES:
            halves_ptr = page_ptr.to(tl.pointer_type(tl.float16)) + first * DIM
            high = tl.load(halves_ptr + at, live, 0.0)
            low = tl.load(halves_ptr + PAGE * DIM + at, live, 0.0)
            scale = tl.load(page_ptr + PAGE * DIM + first + token)
        else:
            high = tl.load(page_ptr + first * DIM + at, live, 0.0)
    if PLANES:
        tile = high, low, scale
    elif FP8:
        tile = widen(high, 0), widen(high, 1)  # type: ignore[assignment]
    else:
        tile = (high,)  # type: ignore[assignment]
    return tile


@triton.jit
def _to_planes(
    cache_ptr: tl.tensor, planes_ptr: tl.tensor, PAGE: tl.constexpr, DIM: tl.constexpr,
    BLOCK_D: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    page = tl.program_id(0).to(tl.int64)
    token = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)[:, None]
    column = tl.arange(0, BLOCK_D)[None, :]
    x = tl.load(cache_ptr + (page * PAGE + token) * DIM + column, column < DIM, 0.0)
    store_tokens(planes_ptr + page * PAGE * (DIM + 1), token, x, token < PAGE, PAGE, DIM, True)


def to_planes(cache: torch.Tensor) -> torch.Tensor:
    """A plain float32 cache with pages of 64 tokens, as planes."""
    *outer, kv_heads, page, size = cache.shape
    planes = cache.new_empty((*outer, *planes_shape(kv_heads, size)))
    _to_planes[cache.numel() // (page * size), page // 16](
        cache.contiguous(), planes, page, size, triton.next_power_of_2(size), 16
    )
    return planes


def from_planes(planes: torch.Tensor) -> torch.Tensor:
    """The inverse of `to_planes`."""
    halves, scales = planes.tensor_split([planes.shape[-1] - PLANES_PAGE], -1)
    high, low = halves.view(torch.float16).unflatten(-1, (2, PLANES_PAGE, -1)).float().unbind(-3)
    whole: torch.Tensor = (high + low) * scales[..., None]
    return whole


@triton.jit(do_not_specialize=["count", "pages"])
def _copy_pages(
    caches_ptr: tl.tensor, pairs_ptr: tl.tensor, count: tl.tensor, pages: tl.tensor,
    SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program has the same part of every page, so the copies keep their order."""
    part = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    first_page_ptr = caches_ptr + tl.program_id(1).to(tl.int64) * pages * SIZE + part
    for pair in range(count):
        source, destination = tl.load(pairs_ptr + 2 * pair), tl.load(pairs_ptr + 2 * pair + 1)
        numbers = tl.load(first_page_ptr + source * SIZE, part < SIZE)
        tl.store(first_page_ptr + destination * SIZE, numbers, part < SIZE)


def copy_pages(caches: torch.Tensor, pairs: torch.Tensor) -> None:
    """In contiguous `caches`, [*, pages, numbers], copy from and to each pair of pages in turn."""
    caches = caches.view(torch.uint8) if caches.element_size() == 1 else caches
    (layers, pages, size), block = caches.shape, 4096 // caches.element_size()
    _copy_pages[triton.cdiv(size, block), layers](caches, pairs, len(pairs), pages, size, block)
