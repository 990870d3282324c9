"""Flash attention over a paged cache, with masks and scores that a `Variant` can change.

For example, a token at position 1,200 decodes. Three programs of `_attend` reduce keys 0-512,
512-1,024 and 1,024-1,201 to a softmax state each, and `_merge_spans` joins the three. In a prompt,
one program walks the same three spans for that token and its neighbours.

Layout. Queries and outputs are [tokens, heads, size], and `kv_cache` describes keys and values.
A *row* is one query head of one token. The rows that share a key head go into the same tile, so
the keys are read once for all of them. `attention_work` deals rows and keys out to programs.

Order of summation. Keys are cut into *spans*, and spans into *tiles*, at absolute positions. A
row adds a span's tiles from left to right to an empty state, and merges the spans' states from
left to right. A tile or span that is masked for a row leaves its state unchanged to the bit. So it
does not matter which other rows share a tile, nor which program takes which of a row's tiles.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from batchgen_kernels.arithmetic import dot, dot_halves, two_halves
from batchgen_kernels.attention_work import Item, Work
from batchgen_kernels.fp8_cache import even_and_odd, head_scale, is_fp8
from batchgen_kernels.kv_cache import Cache, Layout, bulk_descriptors, layout_of, load_tokens
from batchgen_kernels.launch import AttentionTiles, Launch, launch_options, pdl_wait
from batchgen_kernels.softmax import (
    LOG2_E,
    NOTHING,
    State,
    add_tile,
    empty_state,
    load_state,
    merge,
    result,
    state_size,
    store_state,
)
from batchgen_kernels.variants import Variant

_MERGED_HEADS = 4  # heads that one program of the merge takes
_FIELDS = tl.constexpr(len(Item._fields))


class _Step(NamedTuple):
    """What is the same for all of a program's items."""

    q_ptr: Any
    k: Cache
    v: Cache
    table_ptr: Any
    positions_ptr: Any
    items_ptr: Any
    scale: Any
    variant: "_Variant"
    shape: "_Shape"


class _Variant(NamedTuple):
    """A `Variant`, in a kernel."""

    mask: Any
    first_key: Any
    mask_arg: Any
    score: Any
    score_arg: Any
    head_args_ptr: Any
    sinks_ptr: Any


class _Shape(NamedTuple):
    """Constants. See `AttentionTiles` and `Launch`."""

    group: Any  # rows to a token
    columns: Any  # the head size, padded to a power of two
    span: Any
    long_span: Any
    keys: Any
    rows: Any
    stages: Any
    copies_early: Any


class _Rows(NamedTuple):
    q: Any  # the queries alone, for FP8 (even, odd), or for float32 (high, low)
    scale: Any  # what their dot products are to be multiplied by
    position: Any
    head_arg: Any


@triton.jit
def load_item(items_ptr: tl.tensor, index: tl.tensor) -> Item:
    at = items_ptr + index * _FIELDS
    return Item(
        tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4),
        tl.load(at + 5), tl.load(at + 6), tl.load(at + 7), tl.load(at + 8), tl.load(at + 9),
        tl.load(at + 10),
    )  # fmt: skip


@triton.jit
def _load_rows(
    step: _Step, token: tl.tensor, head: tl.tensor, live: tl.tensor, spare_ptr: tl.tensor
) -> _Rows:
    """Load queries. `spare_ptr`, if any, is scratch space with the queries' layout."""
    DIM: tl.constexpr = step.k.layout.size
    first = (token * (step.k.layout.kv_heads * step.shape.group) + head)[:, None] * DIM
    column = tl.arange(0, step.shape.columns)[None, :]
    q = tl.load(step.q_ptr + (first + column), live, 0.0)
    position = tl.load(step.positions_ptr + token)
    if q.dtype == tl.float32:
        high, low, scale = two_halves(q * step.scale)
        if spare_ptr is not None:  # Triton keeps what it loads in shared memory, not in registers.
            at = spare_ptr.to(tl.pointer_type(tl.float16)) + (2 * first + column)
            tl.store(at, high, live)
            tl.store(at + DIM, low, live)
            tl.debug_barrier()
            high, low = tl.load(at, live, 0.0), tl.load(at + DIM, live, 0.0)
        pieces = high, low
    elif is_fp8(step.k.pointer.dtype):  # Its keys come as float16, whatever the model's type.
        high, _, scale = two_halves(q.to(tl.float32))
        scale *= step.scale * head_scale(step.k.scales, step.k.kv_head)
        pieces, scale = even_and_odd(high), tl.maximum(scale, 2.0**-126)
    else:
        pieces, scale = (q,), tl.full(head.shape, step.scale, tl.float32)  # type: ignore[assignment]
    if step.variant.head_args_ptr is not None:
        head = tl.load(step.variant.head_args_ptr + head)
    return _Rows(pieces, scale, position, head)


@triton.jit
def transposed(tile: tl.tuple) -> tl.tuple:
    """A tile's pieces, with a column for each key."""
    pieces: tl.tuple = ()
    for i in tl.static_range(len(tile)):
        pieces += (tile[i].T if len(tile[i].shape) == 2 else tile[i][None, :],)
    return pieces


@triton.jit
def _dot_products(q: tl.tuple, k: tl.tuple) -> tl.tensor:
    """[rows, keys]. They still lack `_Rows.scale`."""
    if len(k) == 1:
        products = dot(q[0], k[0])
    elif len(k) == 2:
        products = dot(q[1], k[1], dot(q[0], k[0]))
    else:
        products = dot_halves(q[0], q[1], k[0], k[1]) * k[2]
    return products


@triton.jit
def _new_span(step: _Step) -> State:
    state = empty_state(step.shape.rows, step.shape.columns)
    if is_fp8(step.v.pointer.dtype):
        unit = state.unit * head_scale(step.v.scales, step.v.kv_head)
        state = State(state.top, state.totals, state.weighted, unit)
    return state  # type: ignore[no-any-return]


@triton.jit
def _page(step: _Step, item: Item, key: tl.tensor) -> tl.tensor:
    index = tl.minimum(key, item.end_key - 1) // step.k.layout.page
    return tl.load(step.table_ptr + item.first_page + index)


@triton.jit
def _add_keys(
    state: State, step: _Step, rows: _Rows, item: Item, begin: tl.tensor, end: tl.tensor
) -> State:
    """Add those of an item's keys that lie from `begin` to `end`, all in one span."""
    KEYS: tl.constexpr = step.shape.keys
    MASK: tl.constexpr = step.variant.mask
    SCORE: tl.constexpr = step.variant.score
    PROBE: tl.constexpr = MASK is not None and step.variant.first_key is None
    begin = tl.maximum(begin, _first_key(step, item)) // KEYS * KEYS
    end, query = tl.minimum(end, item.end_key), rows.position[:, None]
    seen_by_all = (tl.min(rows.position) + 1) // KEYS * KEYS

    # A page's number is fetched one tile early, which lets the compiler prefetch the tiles too.
    next_page = _page(step, item, begin)
    for start in tl.range(begin, end, KEYS, num_stages=step.shape.stages):
        page, next_page = next_page, _page(step, item, start + KEYS)
        key = start + tl.arange(0, KEYS)[None, :]
        if MASK is not None:
            visible = (key <= query) & MASK(query, key, step.variant.mask_arg)
        if not PROBE or tl.max(visible.to(tl.int32)) > 0:
            k = transposed(load_tokens(step.k, page, start, end - start, KEYS, step.shape.columns))
            if step.shape.copies_early:
                v = load_tokens(step.v, page, start, end - start, KEYS, step.shape.columns)
            # This always holds. But Triton starts the next tile's copies before any branch.
            if not step.shape.copies_early or start < item.end_key:
                scores, scale = _dot_products(rows.q, k), rows.scale
                if SCORE is not None:
                    own = step.variant.score_arg, rows.head_arg[:, None]
                    scores = LOG2_E * SCORE(scores * scale[:, None], query, key, *own)
                    scale = tl.full(scale.shape, 1.0, tl.float32)
                if MASK is not None:
                    scores = tl.where(visible, scores, NOTHING)
                elif start >= seen_by_all:
                    scores = tl.where(key <= query, scores, NOTHING)
                if not step.shape.copies_early:
                    v = load_tokens(step.v, page, start, end - start, KEYS, step.shape.columns)
                state = add_tile(state, scores, scale, v)
    return state


@triton.jit
def _first_key(step: _Step, item: Item) -> tl.tensor:
    """Where an item starts, past the keys that the mask hides from all its rows."""
    first = item.first_key
    if step.variant.first_key is not None:
        first = tl.maximum(first, step.variant.first_key(item.min_position, step.variant.mask_arg))
    return first


@triton.jit
def _walk_block(step: _Step, rows: _Rows, row: tl.tensor, index: tl.tensor, block: Item) -> State:
    """The state of a block's rows over all their spans."""
    done = empty_state(step.shape.rows, step.shape.columns)
    begin = _first_key(step, block)
    while begin < block.reach:
        size = tl.where(begin < step.shape.long_span, step.shape.span, step.shape.long_span)
        end, span = (begin // size + 1) * size, _new_span(step)
        # The block's own keys go first, as if they were the tail before its first.
        first = tl.where(begin < block.end_key, block.first_tail - 1, block.first_tail)
        for tail in range(first, tl.where(end > block.end_key, block.end_tail, block.first_tail)):
            item = load_item(step.items_ptr, tl.where(tail < block.first_tail, index, tail))
            position = tl.where((row >= item.first_row) & (row < item.end_row), rows.position, -1)
            own = _Rows(rows.q, rows.scale, position, rows.head_arg)
            span = _add_keys(span, step, own, item, begin, end)
        done, begin = merge(done, span), end
    return done  # type: ignore[no-any-return]


@triton.jit
def _run_item(
    step: _Step, index: tl.tensor, members_ptr: tl.tensor, states_ptr: tl.tensor,
    out_ptr: tl.tensor, OFFSET: tl.constexpr,
) -> None:  # fmt: skip
    GROUP: tl.constexpr = step.shape.group
    HEADS: tl.constexpr = step.k.layout.kv_heads * GROUP
    item, column = load_item(step.items_ptr, index), tl.arange(0, step.shape.columns)[None, :]
    wanted = item.first_row + tl.arange(0, step.shape.rows)
    row, real = tl.minimum(wanted, item.end_row - 1), wanted < item.end_row
    token, slot, head = row // GROUP, item.slot, step.k.kv_head * GROUP + row % GROUP
    if members_ptr is not None:
        token, slot = tl.load(members_ptr + token * 2), tl.load(members_ptr + token * 2 + 1)
    token, slot = token.to(OFFSET), slot.to(OFFSET)
    live = real[:, None] & (column < step.k.layout.size)
    rows = _load_rows(step, token, head, live, out_ptr)

    if out_ptr is not None:
        out = result(_walk_block(step, rows, row, index, item), step.variant.sinks_ptr, head)
        tl.store(
            out_ptr + ((token * HEADS + head)[:, None] * step.k.layout.size + column), out, live
        )
    else:
        state = _new_span(step)
        if members_ptr is None:  # noqa: SIM102 (The first is decided when compiling.)
            if item.resumes:
                state = load_state(states_ptr, slot * HEADS + head, step.shape.columns)
        state = _add_keys(state, step, rows, item, item.first_key, item.end_key)
        store_state(states_ptr, slot * HEADS + head, state, real)


@triton.jit(do_not_specialize=["mask_arg"])
def _attend(
    q_ptr: tl.tensor, k_ptr: tl.tensor, k_tiles: tl.tensor, k_scales: tl.tensor, v_ptr: tl.tensor,
    v_tiles: tl.tensor, v_scales: tl.tensor, table_ptr: tl.tensor, positions_ptr: tl.tensor,
    count_ptr: tl.tensor, items_ptr: tl.tensor, members_ptr: tl.tensor, states_ptr: tl.tensor,
    out_ptr: tl.tensor, scale: tl.tensor, MASK: tl.constexpr, FIRST_KEY: tl.constexpr,
    mask_arg: tl.tensor, SCORE: tl.constexpr, score_arg: tl.tensor, head_args_ptr: tl.tensor,
    sinks_ptr: tl.tensor, KV_HEADS: tl.constexpr, PAGE: tl.constexpr, DIM: tl.constexpr,
    PLANES: tl.constexpr, GROUP: tl.constexpr, BLOCK_D: tl.constexpr, SPAN: tl.constexpr,
    LONG_SPAN: tl.constexpr, KEYS: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
    COPIES_EARLY: tl.constexpr, OFFSET: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Run work items for one key head.

    With `out_ptr` they are blocks. Otherwise each is a span, whose state is stored at a slot. With
    `members_ptr` the span is shared, and its rows come from many sequences.
    """
    pdl_wait(PDL)
    # Blocks that run together have one head, so that they find each other's keys in L2.
    ITEMS: tl.constexpr = 1 if out_ptr is None else 0
    kv_head = tl.program_id(1 - ITEMS)
    # The count is read from memory so that one CUDA graph serves steps with different work.
    for index in range(tl.program_id(ITEMS), tl.load(count_ptr), tl.num_programs(ITEMS)):
        # In a variable, Triton would turn these records' constants into tensors.
        _run_item(
            _Step(
                q_ptr,
                Cache(k_ptr, k_tiles, k_scales, kv_head, Layout(KV_HEADS, PAGE, DIM, PLANES)),
                Cache(v_ptr, v_tiles, v_scales, kv_head, Layout(KV_HEADS, PAGE, DIM, PLANES)),
                table_ptr, positions_ptr, items_ptr, scale,
                _Variant(MASK, FIRST_KEY, mask_arg, SCORE, score_arg, head_args_ptr, sinks_ptr),
                _Shape(GROUP, BLOCK_D, SPAN, LONG_SPAN, KEYS, ROWS, STAGES, COPIES_EARLY),
            ),
            index, members_ptr, states_ptr, out_ptr, OFFSET,
        )  # fmt: skip


@triton.jit
def _merge_spans(
    states_ptr: tl.tensor, out_ptr: tl.tensor, merges_ptr: tl.tensor, sinks_ptr: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr, ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Merge one token's stored states, for `ROWS` of its heads."""
    pdl_wait(PDL)
    entry = merges_ptr + tl.program_id(0) * 3
    token, first_slot, end_slot = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    head = tl.minimum(tl.program_id(1) * ROWS + tl.arange(0, ROWS), HEADS - 1).to(tl.int64)
    column = tl.arange(0, BLOCK_D)[None, :]
    state = empty_state(ROWS, BLOCK_D)
    for slot in tl.range(first_slot, end_slot, num_stages=4):
        state = merge(state, load_state(states_ptr, slot * HEADS + head, BLOCK_D))
    at = out_ptr + (token.to(tl.int64) * HEADS + head)[:, None] * DIM + column
    tl.store(at, result(state, sinks_ptr, head), (column < DIM) & (first_slot < end_slot))


def merge_spans(
    states: torch.Tensor,
    out: torch.Tensor,
    merges: torch.Tensor,
    sinks: torch.Tensor | None,
    block_d: int,
) -> None:
    """Write the rows of `out` whose keys were split into spans."""
    _, heads, size = out.shape
    _merge_spans[len(merges), triton.cdiv(heads, _MERGED_HEADS)](
        states, out, merges, sinks, heads, size, block_d, _MERGED_HEADS,
        num_warps=1, **launch_options(out.device),
    )  # fmt: skip


def attention(
    q: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    work: Work[torch.Tensor],
    tiles: AttentionTiles,
    scale: float,
    variant: Variant,
    cache_scales: tuple[torch.Tensor, torch.Tensor] | None = None,
) -> torch.Tensor:
    """Attend with contiguous queries `q`. Rows that `work` does not name are left unwritten.

    `cache_scales` are those of an FP8 cache's keys and values, if they are not all 1.
    """
    (tokens, heads, size), layout = q.shape, layout_of(keys)
    narrowest = 32 if keys.element_size() == 1 else 16  # A product has at least 16 terms.
    group, block_d = heads // layout.kv_heads, max(narrowest, triton.next_power_of_2(size))
    out, options = torch.empty_like(q), launch_options(q.device)
    states = q.new_empty((len(work.spans), heads, state_size(block_d)), dtype=torch.float32)
    offset = tl.int32 if max(2 * q.numel(), states.numel()) < 2**31 else tl.int64
    if not scale > 0:  # The kernel finds a row's top score before it scales them.
        q, scale = q * (-1 if scale else 0), -scale or 1.0
    scale *= 1.0 if variant.score else LOG2_E.value

    def run(shape: Launch, grid: tuple[int, int], *own: torch.Tensor | None) -> None:
        k: tuple[Any, Any] = None, None
        v = k
        if shape.bulk_copy:
            k, v = (bulk_descriptors(cache, tiles.keys, block_d) for cache in (keys, values))
        if cache_scales:
            k, v = (k[0], cache_scales[0]), (v[0], cache_scales[1])
        _attend[grid](
            q, keys, *k, values, *v, work.page_table, work.positions, *own, scale,
            variant.mask, variant.first_key, variant.mask_arg, variant.score, variant.score_arg,
            variant.head_args, variant.sinks, *layout, group, block_d, tiles.span, tiles.long_span,
            tiles.keys, shape.rows, shape.stages, shape.copies_early, offset,
            num_warps=shape.warps, **options,
        )  # fmt: skip

    if len(work.blocks):
        grid = triton.cdiv(tokens * group, tiles.prefill.rows) + 32, layout.kv_heads
        run(tiles.prefill, grid, work.block_count, work.blocks, None, None, out)
    if len(work.spans):
        programs = triton.cdiv(tiles.decode_programs, layout.kv_heads)
        if len(work.shared):
            grid = layout.kv_heads, triton.cdiv(programs, 6)
            run(tiles.shared, grid, work.shared_count, work.shared, work.members, states, None)
        grid = layout.kv_heads, min(len(work.spans), programs)
        run(tiles.decode, grid, work.span_count, work.spans, None, states, None)
        merge_spans(states, out, work.merges, variant.sinks, block_d)
    return out
