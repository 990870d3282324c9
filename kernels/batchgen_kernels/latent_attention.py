"""Latent attention over a paged cache: all heads read one key, whose latent is also the value.

The work items, the spans and the order of summation are those of `attention`. What differs is the
shape. A key of 512 + 64 numbers leaves room on the chip for only a few rows, so:

One tile. A tile of keys is read once, for both products. On Hopper, two groups of warps each take
half its keys in the first product, and half the latent's columns in the second.

Chunks. A latent is read in chunks, and the rotary part follows as one more. Queries and weighted
sums are tuples of such chunks. In 16 bits a latent of 512 is one chunk. In float32 it is four,
since the tensor core's accumulator truncates, and must not take long sums.

Halves. In float32 a key is two *lines* of a tile, its high half and its low half (see `kv_cache`),
and so are a query and a row of weights. A tile has the same bytes in any type, and so in float32
half the keys.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.ragged_tma import create_ragged_descriptor, load_ragged

from batchgen_kernels.arithmetic import dot, half_scale, halves
from batchgen_kernels.attention import load_item, merge_spans, transposed
from batchgen_kernels.attention_work import Item, Work
from batchgen_kernels.kv_cache import head_of_page, layout_of
from batchgen_kernels.launch import AttentionTiles, Launch, launch_options, pdl_wait
from batchgen_kernels.softmax import (
    LANES,
    LOG2_E,
    NOTHING,
    State,
    empty_state,
    finite,
    merge,
    result,
    state_places,
    state_size,
)

MAX_RANK = 512
_FLOAT32_CHUNK = 128
# A row's two halves lie this many lines apart, where tensor cores give them to one thread.
_RUN = tl.constexpr(8)


class _LatentStep(NamedTuple):
    """What is the same for all of a program's items."""

    absorbed_ptr: Any
    rotary_ptr: Any
    cache_ptr: Any
    latent_tiles: Any  # a descriptor for bulk copies, or None
    rotary_tiles: Any
    table_ptr: Any
    positions_ptr: Any
    items_ptr: Any
    scale: Any
    first_head: Any
    shape: "_LatentShape"


class _LatentShape(NamedTuple):
    """Constants. See `AttentionTiles` and `Launch`."""

    heads: Any
    group: Any  # the heads that a program takes, which are the rows to a token
    chunk: Any  # the numbers in one
    chunks: Any  # in a latent
    rotary: Any  # the size of a rotary part
    columns: Any  # the size of a latent, padded to a power of two
    page: Any
    planes: Any
    span: Any
    long_span: Any
    keys: Any
    rows: Any
    stages: Any
    copies_early: Any
    one_span: Any  # whether this launch takes the blocks of one span, or the others


class _Queries(NamedTuple):
    chunks: Any  # each [lines, chunk]
    scale: Any  # [rows]: what their dot products are to be multiplied by


@triton.jit
def _twice(x: tl.tensor) -> tl.tensor:
    """[rows, columns] as [lines, columns]."""
    ROWS: tl.constexpr = x.shape[0]
    COLUMNS: tl.constexpr = x.shape[1]
    runs = x.reshape(ROWS // _RUN, 1, _RUN, COLUMNS)
    return runs.broadcast_to(ROWS // _RUN, 2, _RUN, COLUMNS).reshape(2 * ROWS, COLUMNS)


@triton.jit
def _cut(lines: tl.tensor) -> tl.tensor:
    """Of a row that is there `_twice`, keep the high half in one line and the low in the other.

    After `tl.join`, Triton would give some tensor cores a product's terms in another order.
    """
    high, low = halves(lines)
    return tl.where(tl.arange(0, lines.shape[0])[:, None] // _RUN % 2 == 0, high, low)


@triton.jit
def _sum_lines(x: tl.tensor) -> tl.tensor:
    """[lines, columns] as [rows, columns]."""
    ROWS: tl.constexpr = x.shape[0] // 2
    COLUMNS: tl.constexpr = x.shape[1]
    return tl.sum(x.reshape(ROWS // _RUN, 2, _RUN, COLUMNS), 1).reshape(ROWS, COLUMNS)


@triton.jit
def _load_queries(step: _LatentStep, index: tl.tensor) -> _Queries:
    """`index` is each row's place among the heads of all tokens."""
    CHUNK: tl.constexpr = step.shape.chunk
    CHUNKS: tl.constexpr = step.shape.chunks
    ROTARY: tl.constexpr = step.shape.rotary
    ROWS: tl.constexpr = step.shape.rows
    scale = tl.full(index.shape, step.scale, tl.float32)
    if step.shape.planes:
        index = _twice(index[:, None]).reshape(2 * ROWS)
    at = step.absorbed_ptr + index[:, None] * (CHUNKS * CHUNK) + tl.arange(0, CHUNK)[None, :]
    loaded: tl.tuple = ()
    for i in tl.static_range(CHUNKS):
        loaded += (tl.load(at + i * CHUNK),)
    loaded += (tl.load(step.rotary_ptr + index[:, None] * ROTARY + tl.arange(0, ROTARY)),)

    if step.shape.planes:
        largest = tl.zeros((2 * ROWS,), tl.float32)
        for i in tl.static_range(CHUNKS + 1):
            largest = tl.maximum(largest, tl.max(tl.abs(loaded[i]), 1))
        unit, inverse = half_scale(largest)
        cut: tl.tuple = ()
        for i in tl.static_range(CHUNKS + 1):
            cut += (_cut(loaded[i] * inverse[:, None]),)
        q = _Queries(cut, scale * tl.max(unit.reshape(ROWS // _RUN, 2, _RUN), 1).reshape(ROWS))
    else:
        q = _Queries(loaded, scale)
    return q


@triton.jit
def _load_tile(
    step: _LatentStep, page: tl.tensor, start: tl.tensor, count: tl.tensor
) -> tuple[tl.tuple, tl.tensor]:
    """Chunks of [lines, chunk], and each key's scale. Keys after the first `count` are zeros."""
    KEYS: tl.constexpr = step.shape.keys
    PAGE: tl.constexpr = step.shape.page
    CHUNK: tl.constexpr = step.shape.chunk
    RANK: tl.constexpr = step.shape.chunks * CHUNK
    SIZE: tl.constexpr = RANK + step.shape.rotary
    first = 0 if PAGE == KEYS else tl.multiple_of(start % PAGE, KEYS)
    page_ptr = head_of_page(step.cache_ptr, page, PAGE, SIZE, step.shape.planes)
    key = tl.arange(0, KEYS)
    if step.shape.planes:
        scale = tl.load(page_ptr + PAGE * SIZE + first + key, key < count, 0.0)
        line = tl.arange(0, 2 * KEYS)
        key, half = line // (2 * _RUN) * _RUN + line % _RUN, line // _RUN % 2
        lines_ptr = page_ptr.to(tl.pointer_type(tl.float16)) + (half * PAGE + first + key) * SIZE
    else:
        scale, lines_ptr = tl.full((KEYS,), 1.0, tl.float32), page_ptr + (first + key) * SIZE
    at, live = lines_ptr[:, None], (key < count)[:, None]
    chunks: tl.tuple = ()
    for i in tl.static_range(step.shape.chunks):
        chunks += (tl.load(at + i * CHUNK + tl.arange(0, CHUNK), live, 0.0),)
    chunks += (tl.load(at + RANK + tl.arange(0, step.shape.rotary), live, 0.0),)
    return chunks, scale


@triton.jit
def _copy_tile(
    step: _LatentStep, page: tl.tensor, start: tl.tensor, count: tl.tensor
) -> tuple[tl.tuple, tl.tensor]:
    """`_load_tile` by bulk copies, for 16 bits and a latent of one chunk."""
    KEYS: tl.constexpr = step.shape.keys
    first, count = start % step.shape.page, tl.minimum(tl.maximum(count, 0), KEYS)
    latent = load_ragged(step.latent_tiles, first, count, [page, 0, 0], 1)
    rotary = load_ragged(step.rotary_tiles, first, count, [page, 0, step.shape.chunk], 1)
    chunks = latent.reshape(KEYS, step.shape.chunk), rotary.reshape(KEYS, step.shape.rotary)
    return chunks, tl.full((KEYS,), 1.0, tl.float32)


@triton.jit
def _product(a: tl.tensor, b: tl.tensor, start: tl.tensor = None) -> tl.tensor:
    """`dot`. Hopper's tensor cores take 64 rows, but any few columns, so few rows go as columns."""
    if a.shape[0] >= 64:
        product = dot(a, b, start)
    else:
        product = dot(b.T, a.T, None if start is None else start.T).T
    return product


@triton.jit
def _dot_products(keys: tl.tuple, key_scale: tl.tensor, q: _Queries) -> tl.tensor:
    """[rows, keys]. They still lack `q.scale`."""
    total = _product(q.chunks[0], keys[0])
    for i in tl.static_range(1, len(keys)):  # Triton would fold a plain `+` into the dot.
        total = tl.fma(_product(q.chunks[i], keys[i]), 1.0, total)
    if total.shape[0] > q.scale.shape[0]:  # Each product is still in four parts.
        total = _sum_lines(_sum_lines(total).T).T * key_scale[None, :]
    return total


@triton.jit
def _add_tile(
    state: State, scores: tl.tensor, q: _Queries, tile: tl.tuple, key_scale: tl.tensor
) -> State:
    """`softmax.add_tile`, where `state.weighted` is chunks."""
    ROWS: tl.constexpr = scores.shape[0]
    KEYS: tl.constexpr = scores.shape[1]
    top = tl.maximum(state.top, tl.max(scores, 1) * q.scale)
    decay = tl.exp2(state.top - finite(top))
    weights = tl.exp2(tl.fma(scores, q.scale[:, None], -finite(top)[:, None]))
    weighted: tl.tuple = ()
    if tile[0].shape[0] == KEYS:
        unit, narrow = state.unit, weights.to(tile[0].dtype)
        for i in tl.static_range(len(state.weighted)):
            weighted += (_product(narrow, tile[i], state.weighted[i] * decay[:, None]),)
    else:
        scaled, old_unit = weights * key_scale[None, :], decay * state.unit
        unit, inverse = half_scale(tl.maximum(tl.max(scaled, 1), old_unit * 2.0**14))
        narrow = _cut(_twice(scaled * inverse[:, None]))
        narrow = _twice(narrow.T).T  # A weight multiplies both halves of its value.
        for i in tl.static_range(len(state.weighted)):
            product = _sum_lines(_product(narrow, tile[i]))
            weighted += (tl.fma(state.weighted[i], (old_unit * inverse)[:, None], product),)
    # Add the weights that one thread holds. Each half of the keys leaves four of the lanes.
    weights = tl.sum(weights.reshape(ROWS, KEYS // 2, 2), 2)
    for _ in tl.static_range(2):
        if weights.shape[1] > LANES:
            weights = tl.sum(weights.reshape(ROWS, weights.shape[1] // 8, 2, 4), 2)
            weights = weights.reshape(ROWS, weights.shape[1] * 4)
    totals = tl.fma(state.totals, decay[:, None, None], weights.reshape(ROWS, 2, LANES // 2))
    return State(top, totals, weighted, unit)


@triton.jit
def _page(step: _LatentStep, item: Item, key: tl.tensor) -> tl.tensor:
    index = tl.minimum(key, item.end_key - 1) // step.shape.page
    return tl.load(step.table_ptr + item.first_page + index)


@triton.jit
def _add_keys(
    state: State, step: _LatentStep, q: _Queries, position: tl.tensor, item: Item,
    begin: tl.tensor, end: tl.tensor,
) -> State:  # fmt: skip
    """Add those of an item's keys that lie from `begin` to `end`, all in one span."""
    KEYS: tl.constexpr = step.shape.keys
    ROWS: tl.constexpr = step.shape.rows
    begin, end = tl.maximum(begin, item.first_key), tl.minimum(end, item.end_key)
    seen_by_all = (tl.min(position) + 1) // KEYS * KEYS
    # In this shape, Triton leaves each half of the totals with the warps that add to it.
    state = State(state.top, state.totals.reshape(ROWS, 2, LANES // 2), state.weighted, state.unit)
    # A page's number is fetched one tile early, which lets the compiler prefetch the tiles too.
    next_page = _page(step, item, begin)
    for start in tl.range(begin, end, KEYS, num_stages=step.shape.stages):
        page, next_page = next_page, _page(step, item, start + KEYS)
        if step.latent_tiles is None:
            tile, key_scale = _load_tile(step, page, start, end - start)
        else:
            tile, key_scale = _copy_tile(step, page, start, end - start)
        keys = transposed(tile)
        # This always holds. But Triton starts the next tile's copy before any branch.
        if not step.shape.copies_early or start < item.end_key:
            scores = _dot_products(keys, key_scale, q)
            if start >= seen_by_all:
                key = start + tl.arange(0, KEYS)
                scores = tl.where(key[None, :] <= position[:, None], scores, NOTHING)
            state = _add_tile(state, scores, q, tile, key_scale)
    return State(state.top, state.totals.reshape(ROWS, LANES), state.weighted, state.unit)


@triton.jit
def _empty(step: _LatentStep) -> State:
    state = empty_state(step.shape.rows, step.shape.chunk)
    weighted: tl.tuple = ()
    for _ in tl.static_range(step.shape.chunks):
        weighted += (tl.zeros((step.shape.rows, step.shape.chunk), tl.float32),)
    return State(state.top, state.totals, weighted, state.unit)


@triton.jit
def _chunk(state: State, i: tl.constexpr) -> State:
    """One chunk of a state, as `softmax` takes it."""
    return State(state.top, state.totals, state.weighted[i], state.unit)


@triton.jit
def _merge(left: State, right: State) -> State:
    weighted: tl.tuple = ()
    for i in tl.static_range(len(left.weighted)):
        merged = merge(_chunk(left, i), _chunk(right, i))
        weighted += (merged.weighted,)
    return State(merged.top, merged.totals, weighted, merged.unit)


@triton.jit
def _load_state(step: _LatentStep, place: State) -> State:
    weighted: tl.tuple = ()
    for i in tl.static_range(step.shape.chunks):
        weighted += (tl.load(place.weighted + i * step.shape.chunk),)
    return State(tl.load(place.top), tl.load(place.totals), weighted, tl.load(place.unit))


@triton.jit
def _store_state(step: _LatentStep, place: State, state: State, live: tl.tensor) -> None:
    tl.store(place.top, state.top, live)
    tl.store(place.totals, state.totals, live[:, None])
    tl.store(place.unit, state.unit, live)
    for i in tl.static_range(step.shape.chunks):
        tl.store(place.weighted + i * step.shape.chunk, state.weighted[i], live[:, None])


@triton.jit
def _walk_span(
    step: _LatentStep, q: _Queries, position: tl.tensor, row: tl.tensor, index: tl.tensor,
    block: Item, begin: tl.tensor,
) -> tuple[State, tl.tensor]:  # fmt: skip
    """The state of a block's rows over the span at `begin`, and where that span ends."""
    end = begin + tl.where(begin < step.shape.long_span, step.shape.span, step.shape.long_span)
    span = _empty(step)
    # The block's own keys go first, as if they were the tail before its first.
    first = tl.where(begin < block.end_key, block.first_tail - 1, block.first_tail)
    for tail in range(first, tl.where(end > block.end_key, block.end_tail, block.first_tail)):
        item = load_item(step.items_ptr, tl.where(tail < block.first_tail, index, tail))
        own = tl.where((row >= item.first_row) & (row < item.end_row), position, -1)
        span = _add_keys(span, step, q, own, item, begin, end)
    return span, end


@triton.jit
def _walk_block(
    step: _LatentStep, q: _Queries, position: tl.tensor, row: tl.tensor, index: tl.tensor,
    block: Item,
) -> State:  # fmt: skip
    """The state of a block's rows over all their spans."""
    done, begin = _empty(step), block.first_key
    if step.shape.one_span:
        done = _merge(done, _walk_span(step, q, position, row, index, block, begin)[0])
    else:
        while begin < block.reach:
            span, begin = _walk_span(step, q, position, row, index, block, begin)
            done = _merge(done, span)
    return done  # type: ignore[no-any-return]


@triton.jit
def _run_item(
    step: _LatentStep, index: tl.tensor, members_ptr: tl.tensor, states_ptr: tl.tensor,
    out_ptr: tl.tensor,
) -> None:  # fmt: skip
    GROUP: tl.constexpr = step.shape.group
    CHUNK: tl.constexpr = step.shape.chunk
    item = load_item(step.items_ptr, index)
    wanted = item.first_row + tl.arange(0, step.shape.rows)
    row, real = tl.minimum(wanted, item.end_row - 1), wanted < item.end_row
    token, slot, head = row // GROUP, item.slot, step.first_head + row % GROUP
    if members_ptr is not None:
        token, slot = tl.load(members_ptr + token * 2), tl.load(members_ptr + token * 2 + 1)
    among_all = token.to(tl.int64) * step.shape.heads + head
    q, position = _load_queries(step, among_all), tl.load(step.positions_ptr + token)

    if out_ptr is not None:
        state = _walk_block(step, q, position, row, index, item)
        at = out_ptr + among_all[:, None] * (step.shape.chunks * CHUNK) + tl.arange(0, CHUNK)
        for i in tl.static_range(step.shape.chunks):
            tl.store(at + i * CHUNK, result(_chunk(state, i), None, head), real[:, None])
    else:
        stored = slot.to(tl.int64) * step.shape.heads + head
        state = _empty(step)
        if members_ptr is None:  # noqa: SIM102 (The first is decided when compiling.)
            if item.resumes:
                place = state_places(states_ptr, stored, step.shape.columns, CHUNK)
                state = _load_state(step, place)
        state = _add_keys(state, step, q, position, item, item.first_key, item.end_key)
        _store_state(step, state_places(states_ptr, stored, step.shape.columns, CHUNK), state, real)


@triton.jit
def _attend_latent(
    absorbed_ptr: tl.tensor, rotary_ptr: tl.tensor, cache_ptr: tl.tensor,
    latent_tiles: tl.tensor, rotary_tiles: tl.tensor, table_ptr: tl.tensor,
    positions_ptr: tl.tensor, count_ptr: tl.tensor, items_ptr: tl.tensor, members_ptr: tl.tensor,
    states_ptr: tl.tensor, out_ptr: tl.tensor, scale: tl.tensor, HEADS: tl.constexpr,
    GROUP: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr, ROTARY: tl.constexpr,
    BLOCK_D: tl.constexpr, PAGE: tl.constexpr, PLANES: tl.constexpr, SPAN: tl.constexpr,
    LONG_SPAN: tl.constexpr, KEYS: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
    COPIES_EARLY: tl.constexpr, ONE_SPAN: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Run work items for one group of heads. The pointers say which kind, as in `_attend`."""
    pdl_wait(PDL)
    # The count is read from memory so that one CUDA graph serves steps with different work.
    for index in range(tl.program_id(1), tl.load(count_ptr), tl.num_programs(1)):
        if out_ptr is None or (load_item(items_ptr, index).reach <= SPAN) == ONE_SPAN:
            # In a variable, Triton would turn these records' constants into tensors.
            _run_item(
                _LatentStep(
                    absorbed_ptr, rotary_ptr, cache_ptr, latent_tiles, rotary_tiles, table_ptr,
                    positions_ptr, items_ptr, scale, tl.program_id(0) * GROUP,
                    _LatentShape(
                        HEADS, GROUP, CHUNK, CHUNKS, ROTARY, BLOCK_D, PAGE, PLANES, SPAN, LONG_SPAN,
                        KEYS, ROWS, STAGES, COPIES_EARLY, ONE_SPAN,
                    ),
                ),
                index, members_ptr, states_ptr, out_ptr,
            )  # fmt: skip


def head_group(heads: int, tiles: AttentionTiles) -> int:
    """How many heads a program takes: as many as divide them, and fit a decoding tile."""
    return max(size for size in range(1, tiles.decode.rows + 1) if heads % size == 0)


def latent_attention(
    absorbed: torch.Tensor,
    rotary: torch.Tensor,
    cache: torch.Tensor,
    work: Work[torch.Tensor],
    tiles: AttentionTiles,
    scale: float,
) -> torch.Tensor:
    """Attend with both parts of the queries contiguous. `work` is planned for a `head_group`."""
    (tokens, heads, rank), layout = absorbed.shape, layout_of(cache)
    chunk = math.gcd(rank, _FLOAT32_CHUNK if layout.planes else MAX_RANK)
    group, block_d = head_group(heads, tiles), triton.next_power_of_2(rank)
    out = torch.empty_like(absorbed)
    states = out.new_empty((len(work.spans), heads, state_size(block_d)), dtype=torch.float32)

    def run(shape: Launch, programs: int, *own: torch.Tensor | None, short: bool = False) -> None:
        descriptors = [None, None]
        copies_early = shape.copies_early and chunk >= 64  # A chunk may be a product's rows.
        if shape.bulk_copy and chunk == rank >= 64 and not layout.planes:
            blocks = ([1, tiles.keys, size] for size in (rank, rotary.shape[2]))
            descriptors = [create_ragged_descriptor(cache[:, 0], block, 1) for block in blocks]
        # An item's groups of heads run together, so that they find each other's keys in L2.
        _attend_latent[heads // group, min(programs, tiles.decode_programs)](
            absorbed, rotary, cache, *descriptors, work.page_table, work.positions, *own,
            scale * LOG2_E.value, heads, group, chunk, rank // chunk, rotary.shape[2], block_d,
            layout.page, layout.planes, tiles.span, tiles.long_span, tiles.keys, shape.rows,
            shape.stages, copies_early, short, num_warps=shape.warps, **launch_options(out.device),
        )  # fmt: skip

    if len(work.blocks):
        programs = triton.cdiv(tokens * group, tiles.prefill.rows) + 32
        # Two states do not fit in registers. Blocks of one span get a kernel that spills neither.
        for short in (False, True):
            own = work.block_count, work.blocks, None, None, out
            run(tiles.prefill, programs, *own, short=short)
    if len(work.spans):
        if len(work.shared):
            items = work.shared_count, work.shared, work.members
            run(tiles.shared, len(work.shared), *items, states, None)
        run(tiles.decode, len(work.spans), work.span_count, work.spans, None, states, None)
        merge_spans(states, out, work.merges, None, block_d)
    return out
