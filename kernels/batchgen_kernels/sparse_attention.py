"""Sparse attention: `batchgen/attention/sparse.py` says which keys a token sees.

A token at position 64,000, with groups of 4 tokens and a budget of 2,048, takes three kernels:

    `_score_groups`     reads 16,000 index keys, spread over many programs
    `_choose_groups`    finds the best 512 of those scores
    `_attend_groups`    reads those groups' 2,048 keys and values, and its own unfinished group's

Only the first two grow with the sequence. Index keys are cached as `kv_cache.py` describes, with
one head, and a page's groups in the place of its tokens.

Order of summation. A tile has one shape in every step, and a token's keys are taken from left to
right by one program. The choice compares integers, so it has no order.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from batchgen_kernels.arithmetic import dot, dot_halves, two_halves
from batchgen_kernels.kv_cache import head_of_page, layout_of, store_tokens
from batchgen_kernels.launch import DeviceProperties, Launch, launch_options, pdl_wait
from batchgen_kernels.softmax import LOG2_E, NOTHING, add_tile, empty_state, result

_MAX_SCORES = 2**25  # that are held at once. A step with more goes in rounds of tokens.
_HELD_SCORES = 2**14  # of a token, that stay in registers while it chooses
_SCORING_PROGRAMS = 2048  # A small step divides each token's groups, to have about so many.
_FIELDS = tl.constexpr(4)  # of a sparse token: see `SparseWork.tokens`


class SparseTiles(NamedTuple):
    tokens: int  # that are scored together
    groups: int  # that are scored at a time
    stages: int
    keys: int  # that are attended to at a time
    attend: Launch


def sparse_tiles(
    gpu: DeviceProperties, element_bytes: int, head_size: int, index_heads: int, index_size: int
) -> SparseTiles:
    """Attention waits for gathered keys. Its tiles are small, so that programs share an SM."""
    hopper = gpu.capability == 90

    def rows(size: int, kib: int) -> int:
        return min(max(kib * 1024 // (element_bytes * triton.next_power_of_2(size)), 16), 64)

    groups, stages = rows(index_size, 32 if hopper else 16), 3 if hopper else 2
    tokens = max(1, groups // triton.next_power_of_2(index_heads))
    return SparseTiles(tokens, groups, stages, rows(head_size, 16), Launch(16, 2, stages))


@triton.jit
def _cache_groups(
    keys_ptr: tl.tensor, cache_ptr: tl.tensor, slots_ptr: tl.tensor, RATIO: tl.constexpr,
    IN_PAGE: tl.constexpr, DIM: tl.constexpr, PLANES: tl.constexpr, BLOCK_D: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_D)[None, :]
    slot = tl.load(slots_ptr + token)
    if (slot >= 0) & (slot % RATIO == RATIO - 1):
        key = tl.load(keys_ptr + token * DIM + column, column < DIM, 0.0).to(tl.float32)
        page_ptr = head_of_page(cache_ptr, slot // RATIO // IN_PAGE, IN_PAGE, DIM, PLANES)
        place = tl.full((1, 1), slot // RATIO % IN_PAGE, tl.int32)
        store_tokens(page_ptr, place, key, place >= 0, IN_PAGE, DIM, PLANES)


@triton.jit
def _gather(
    cache_ptr: tl.tensor, index: tl.tensor, place: tl.tensor, live: tl.tensor, PAGE: tl.constexpr,
    DIM: tl.constexpr, PLANES: tl.constexpr, BLOCK_D: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """`load_tokens` for rows that each have their own page. Those not `live` come as zeros."""
    column = tl.arange(0, BLOCK_D)[None, :]
    wanted = live[:, None] & (column < DIM)
    if PLANES:
        start = index.to(tl.int64) * PAGE
        halves_ptr = cache_ptr.to(tl.pointer_type(tl.float16))
        at = halves_ptr + (start * (2 * DIM + 2) + place * DIM)[:, None] + column
        scale = tl.load(cache_ptr + start * (DIM + 1) + PAGE * DIM + place, live, 0.0)
        tile = tl.load(at, wanted, 0.0), tl.load(at + PAGE * DIM, wanted, 0.0), scale
    else:
        at = cache_ptr + ((index * PAGE + place).to(tl.uint32).to(tl.int64) * DIM)[:, None] + column
        tile = (tl.load(at, wanted, 0.0),)  # type: ignore[assignment]
    return tile


@triton.jit
def _score_groups(
    q_ptr: tl.tensor, cache_ptr: tl.tensor, tokens_ptr: tl.tensor, pages_ptr: tl.tensor,
    scores_ptr: tl.tensor, room: tl.tensor, HEADS: tl.constexpr, RATIO: tl.constexpr,
    IN_PAGE: tl.constexpr, DIM: tl.constexpr, PLANES: tl.constexpr, BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr, TOKENS: tl.constexpr, GROUPS: tl.constexpr, STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A tile of neighbouring tokens, against every nth tile of their sequence's groups."""
    pdl_wait(PDL)
    first = tl.program_id(0)
    entry = tokens_ptr + first * _FIELDS
    count = tl.load(entry + 3)
    end = (tl.load(entry + 1) + count) // RATIO  # the last token's whole groups
    if (count == 0) | (tl.program_id(1) * GROUPS >= end):
        return
    pages_ptr += tl.load(entry + 2)

    row, column = tl.arange(0, TOKENS * BLOCK_H)[:, None], tl.arange(0, BLOCK_D)[None, :]
    member, head = row // BLOCK_H, row % BLOCK_H
    at = q_ptr + ((tl.load(entry).to(tl.int64) + member) * HEADS + head) * DIM + column
    q = tl.load(at, (member < count) & (head < HEADS) & (column < DIM), 0.0)
    if PLANES:
        q, q_low, q_scale = two_halves(q)
    token = tl.arange(0, TOKENS)[None, :]
    scores_ptr += (first + token) * room

    begin, stride = tl.program_id(1) * GROUPS, tl.num_programs(1) * GROUPS
    # Pages' numbers are fetched one tile early, which lets the compiler prefetch the tiles too.
    ahead = begin + tl.arange(0, GROUPS)
    next_page = tl.load(pages_ptr + ahead // IN_PAGE, ahead < end, 0)
    for start in tl.range(begin, end, stride, num_stages=STAGES):
        group, page = start + tl.arange(0, GROUPS), next_page
        next_page = tl.load(pages_ptr + (group + stride) // IN_PAGE, group + stride < end, 0)
        k = _gather(cache_ptr, page, group % IN_PAGE, group < end, IN_PAGE, DIM, PLANES, BLOCK_D)
        if PLANES:
            products = dot_halves(k[0], k[1], q.T, q_low.T) * k[2][:, None] * q_scale[None, :]
        else:
            products = dot(k[0], q.T)
        scores = tl.where(products < 0.0, 0.0, products)  # Unlike `maximum`, this passes NaN on.
        for _ in tl.static_range(8):  # A sum of two terms has only one order.
            if scores.shape[1] > TOKENS:
                scores = tl.sum(tl.reshape(scores, (GROUPS, scores.shape[1] // 2, 2)), 2)
        tl.store(scores_ptr + group[:, None], scores, (group < end)[:, None] & (token < count))


@triton.jit
def _ranks(
    scores_ptr: tl.tensor, start: tl.tensor, end: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """Integers that sort as the scores do, with NaN highest. Past the `end` they are -1."""
    group = start + tl.arange(0, BLOCK)
    bits = tl.load(scores_ptr + group, group < end, 0.0).to(tl.int32, bitcast=True)
    return tl.where(group < end, bits & 0x7FFFFFFF, -1)


@triton.jit
def _count_above(
    held: tl.tensor, scores_ptr: tl.tensor, end: tl.tensor, floor: tl.tensor
) -> tl.tensor:
    """How many ranks are above `floor`. The first are `held`, and any others are read again."""
    BLOCK: tl.constexpr = held.shape[0]
    count = tl.sum((held > floor).to(tl.int32))
    for start in range(BLOCK, end, BLOCK):
        count += tl.sum((_ranks(scores_ptr, start, end, BLOCK) > floor).to(tl.int32))
    return count


@triton.jit
def _choose_groups(
    scores_ptr: tl.tensor, tokens_ptr: tl.tensor, pages_ptr: tl.tensor, chosen_ptr: tl.tensor,
    room: tl.tensor, KEPT: tl.constexpr, RATIO: tl.constexpr, IN_PAGE: tl.constexpr,
    BLOCK: tl.constexpr, WRITTEN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """List a token's best groups in order, and then its own, by their places in the cache."""
    pdl_wait(PDL)
    token = tl.program_id(0)
    position = tl.load(tokens_ptr + token * _FIELDS + 1)
    if position == 0:
        return
    pages_ptr += tl.load(tokens_ptr + token * _FIELDS + 2)
    scores_ptr += token * room
    chosen_ptr += token * (KEPT + 1)
    end = (position + 1) // RATIO

    # Find the lowest rank that is kept, a bit at a time.
    held, lowest = _ranks(scores_ptr, 0, end, BLOCK), 0
    for done in range(31):
        trial = lowest | (1 << (30 - done))
        lowest = tl.where(_count_above(held, scores_ptr, end, trial - 1) >= KEPT, trial, lowest)

    # Of the groups that tie with it, the earliest are kept.
    ties_left, written = KEPT - _count_above(held, scores_ptr, end, lowest), 0
    for start in range(0, end, WRITTEN):
        group, rank = start + tl.arange(0, WRITTEN), _ranks(scores_ptr, start, end, WRITTEN)
        is_tie = (rank == lowest).to(tl.int32)
        keeps = (rank > lowest) | ((rank == lowest) & (tl.cumsum(is_tie) <= ties_left))
        place = tl.load(pages_ptr + group // IN_PAGE, keeps, 0) * IN_PAGE + group % IN_PAGE
        tl.store(chosen_ptr + written + tl.cumsum(keeps.to(tl.int32)) - 1, place, keeps)
        ties_left -= tl.sum(is_tie)
        written += tl.sum(keeps.to(tl.int32))
    own = position // RATIO
    tl.store(chosen_ptr + KEPT, tl.load(pages_ptr + own // IN_PAGE) * IN_PAGE + own % IN_PAGE)


@triton.jit
def _attend_groups(
    q_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor, tokens_ptr: tl.tensor,
    chosen_ptr: tl.tensor, out_ptr: tl.tensor, scale: tl.tensor, KV_HEADS: tl.constexpr,
    PAGE: tl.constexpr, DIM: tl.constexpr, PLANES: tl.constexpr, GROUP: tl.constexpr,
    KEPT: tl.constexpr, RATIO: tl.constexpr, ROWS: tl.constexpr, BLOCK_D: tl.constexpr,
    KEYS: tl.constexpr, STAGES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The `GROUP` query heads of one token that share a key head."""
    pdl_wait(PDL)
    token, kv_head = tl.program_id(0), tl.program_id(1)
    position = tl.load(tokens_ptr + token * _FIELDS + 1)
    if position == 0:
        return
    chosen_ptr += token * (KEPT + 1)
    end = KEPT * RATIO + (position + 1) % RATIO

    member, column = tl.arange(0, ROWS), tl.arange(0, BLOCK_D)[None, :]
    first_head = (tl.load(tokens_ptr + token * _FIELDS).to(tl.int64) * KV_HEADS + kv_head) * GROUP
    at = (first_head + member[:, None]) * DIM + column
    live = (member < GROUP)[:, None] & (column < DIM)
    q = tl.load(q_ptr + at, live, 0.0)
    if PLANES:
        q, q_low, row_scale = two_halves(q * scale)
    else:
        row_scale = tl.full((ROWS,), scale, tl.float32)

    # Addresses are much of this loop's work. So they are unsigned, which makes `//` a bare shift,
    # and the last key stands in for those after it, which spares the loads their masks.
    state, last = empty_state(ROWS, BLOCK_D), (end - 1).to(tl.uint32)
    ahead, every = tl.arange(0, KEYS).to(tl.uint32), tl.full((KEYS,), True, tl.int1)
    next_group = tl.load(chosen_ptr + tl.minimum(ahead, last) // RATIO)  # See `_score_groups`.
    for start in tl.range(0, end, KEYS, num_stages=STAGES):
        key = start + ahead
        slot = next_group.to(tl.uint32) * RATIO + tl.minimum(key, last) % RATIO
        next_group = tl.load(chosen_ptr + tl.minimum(key + KEYS, last) // RATIO)
        index, place = slot // PAGE * KV_HEADS + kv_head, slot % PAGE
        k = _gather(k_ptr, index, place, every, PAGE, DIM, PLANES, BLOCK_D)
        v = _gather(v_ptr, index, place, every, PAGE, DIM, PLANES, BLOCK_D)
        if PLANES:  # noqa: SIM108 (It is decided when compiling.)
            scores = dot_halves(q, q_low, k[0].T, k[1].T) * k[2][None, :]
        else:
            scores = dot(q, k[0].T)
        state = add_tile(state, tl.where((key <= last)[None, :], scores, NOTHING), row_scale, v)
    tl.store(out_ptr + at, result(state, None, member), live)


def cache_groups(keys: torch.Tensor, cache: torch.Tensor, slots: torch.Tensor, ratio: int) -> None:
    """`cache` is [pages, groups in a page, size], with one more column for planes' scales."""
    (tokens, size), planes = keys.shape, cache.dtype == torch.float32
    _cache_groups[(tokens,)](
        keys, cache, slots, ratio, cache.shape[1], size, planes, triton.next_power_of_2(size),
        num_warps=1, **launch_options(keys.device),
    )  # fmt: skip


def choose_groups(
    queries: torch.Tensor,
    cache: torch.Tensor,
    tokens: torch.Tensor,
    pages: torch.Tensor,
    room: int,
    kept: int,
    ratio: int,
    tiles: SparseTiles,
) -> torch.Tensor:
    """int32 [tokens, kept + 1]: see `_choose_groups`. No token has more than `room` groups."""
    (_, heads, size), in_page = queries.shape, cache.shape[1]
    options, held = launch_options(queries.device), min(room, _HELD_SCORES)
    at_once = max(64, _MAX_SCORES // room)  # No tile spans two rounds.
    scores = queries.new_empty((min(len(tokens), at_once), room), dtype=torch.float32)
    chosen = tokens.new_empty((len(tokens), kept + 1))
    for own, into in zip(tokens.split(at_once), chosen.split(at_once), strict=True):
        shares = min(max(2, _SCORING_PROGRAMS // len(own)), room // 256)
        _score_groups[len(own), shares](
            queries, cache, own, pages, scores, room, heads, ratio, in_page, size,
            cache.dtype == torch.float32, triton.next_power_of_2(heads),
            max(16, triton.next_power_of_2(size)), tiles.tokens, tiles.groups, tiles.stages,
            num_warps=4, **options,
        )  # fmt: skip
        _choose_groups[(len(own),)](
            scores, own, pages, into, room, kept, ratio, in_page, held, min(held, 4096),
            num_warps=min(16, max(4, held // 512)), **options,
        )  # fmt: skip
    return chosen


def attend_groups(
    out: torch.Tensor,
    q: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    tokens: torch.Tensor,
    chosen: torch.Tensor,
    ratio: int,
    scale: float,
    tiles: SparseTiles,
) -> None:
    """Write the rows of `out` that `tokens` names. `scale` must be positive."""
    layout = layout_of(keys)
    group = q.shape[1] // layout.kv_heads
    rows, block_d = (max(16, triton.next_power_of_2(size)) for size in (group, layout.size))
    warps = tiles.attend.warps * (1 if rows <= tiles.attend.rows else 2)
    _attend_groups[len(tokens), layout.kv_heads](
        q, keys, values, tokens, chosen, out, scale * LOG2_E.value, *layout, group,
        chosen.shape[1] - 1, ratio, rows, block_d, tiles.keys, tiles.attend.stages,
        num_warps=warps, **launch_options(q.device),
    )  # fmt: skip
