"""Flash attention over a paged cache, with masks and scores that a `Variant` can change.

For example, a token at position 600 decodes with spans of 256 keys. Three programs of `_attention`
reduce keys 0-256, 256-512 and 512-601 to a softmax state each, and `_merge_spans` joins the three.
In a prompt, one program walks the same three spans for that token and its neighbours.

Layout. Queries and outputs are [tokens, heads, size]. Keys and values are
[pages, key heads, page size, size], and the page table lists one sequence's pages after another.
A *row* is one query head of one token. The rows that share a key head go into the same tile, so
the keys are read once for all of them.

Precision. float32 operands are cut into three bfloat16 pieces each and multiplied on tensor
cores (`dot_pieces`). Softmax is float32 for every type.

Order of summation. Keys are cut into *spans*, and spans into *tiles*, at absolute positions. A
row folds a span's tiles from left to right into a fresh softmax state, and merges the spans'
states from left to right. A tile or span that is masked for a row leaves its state unchanged to
the bit. So it does not matter which other rows share a tile, nor whether one program walks all
the spans (prefill) or each span has a program and a second kernel merges them (decode), nor
whether that program serves one sequence or all that share the span (a shared prefix).
"""

import torch
import triton
import triton.language as tl

from batchgen_kernels.arithmetic import dot, dot_pieces, ordered_sum, three_bfloats
from batchgen_kernels.attention_work import Item, Work
from batchgen_kernels.launch import AttentionTiles, Launch, launch_options, pdl_wait
from batchgen_kernels.variants import Variant

NOTHING = tl.constexpr(float("-inf"))
_MERGED_HEADS = 4  # heads that one program of the merge takes


@triton.jit
def _finite(top: tl.tensor) -> tl.tensor:
    """A maximum that is safe to subtract, also for a row that has seen no key yet."""
    return tl.where(top == NOTHING, 0.0, top)


@triton.jit
def _first_state(sinks_ptr: tl.tensor, head: tl.tensor, BLOCK_D: tl.constexpr) -> tl.tuple:
    """A softmax state: (largest score, sum of weights, weighted sum of values) for each row."""
    values = tl.zeros((head.shape[0], BLOCK_D), tl.float32)
    if sinks_ptr is None:
        top, total = tl.full(head.shape, NOTHING, tl.float32), tl.zeros(head.shape, tl.float32)
    else:
        top, total = tl.load(sinks_ptr + head), tl.full(head.shape, 1.0, tl.float32)
    return top, total, values


@triton.jit
def _merge(left: tl.tuple, right: tl.tuple) -> tl.tuple:
    top = tl.maximum(left[0], right[0])
    a, b = tl.exp(left[0] - _finite(top)), tl.exp(right[0] - _finite(top))
    return top, left[1] * a + right[1] * b, left[2] * a[:, None] + right[2] * b[:, None]


@triton.jit
def _result(state: tl.tuple) -> tl.tensor:
    return state[2] * tl.div_rn(1.0, tl.where(state[1] == 0.0, 1.0, state[1]))[:, None]


@triton.jit
def _fold(
    state: tl.tuple, scores: tl.tensor, v_ptr: tl.tensor, written: tl.tensor, DIM: tl.constexpr
) -> tl.tuple:
    """Add one or more tiles to a span's state, one by one. `written` of their keys exist."""
    top, totals, values = state
    KEYS: tl.constexpr = totals.shape[1]
    if scores.shape[1] > KEYS:
        HALF: tl.constexpr = scores.shape[1] // 2
        left, right = tl.split(tl.permute(tl.reshape(scores, (scores.shape[0], 2, HALF)), 0, 2, 1))
        state = _fold(state, left, v_ptr, written, DIM)
        state = _fold(state, right, v_ptr + HALF * DIM, written - HALF, DIM)
    else:
        lane, column = tl.arange(0, KEYS)[:, None], tl.arange(0, values.shape[1])[None, :]
        v = tl.load(v_ptr + (lane * DIM + column), (lane < written) & (column < DIM), 0.0)
        new_top = tl.maximum(top, tl.max(scores, 1))
        decay = tl.exp(top - _finite(new_top))[:, None]
        weights = tl.exp(scores - _finite(new_top)[:, None])
        if v.dtype == tl.float32:
            # The tensor core's accumulator truncates, so the running sum stays outside it.
            values = tl.fma(values, decay, dot_pieces(three_bfloats(weights), three_bfloats(v)))
        else:
            values = dot(weights.to(v.dtype), v, values * decay)
        state = new_top, tl.fma(totals, decay, weights), values
    return state


@triton.jit
def _attend_span(
    q: tl.tensor, position: tl.tensor, head_arg: tl.tensor, begin: tl.tensor, end: tl.tensor,
    k_ptr: tl.tensor, v_ptr: tl.tensor, pages_ptr: tl.tensor, scale: tl.tensor,
    mask_arg: tl.tensor, score_arg: tl.tensor, MASK: tl.constexpr, PROBE: tl.constexpr,
    SCORE: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, DIM: tl.constexpr,
    KEYS: tl.constexpr, REACH: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The softmax state of the rows `q` over keys `begin` to `end`, all in one span.

    Scores are computed for `REACH` keys at a time, which changes none of their bits.
    """
    lane, column = tl.arange(0, REACH), tl.arange(0, q.shape[1])
    top, values = tl.full(position.shape, NOTHING, tl.float32), tl.zeros(q.shape, tl.float32)
    totals = tl.zeros((q.shape[0], KEYS), tl.float32)  # One sum for each lane, joined at the end.
    if q.dtype == tl.float32:
        q_pieces = three_bfloats(q)

    # A page's number is fetched one tile ahead, which lets the compiler prefetch the tiles too.
    page = tl.load(pages_ptr + tl.minimum(begin, end - 1) // PAGE)
    for start in range(begin, end, REACH):
        tile = page.to(tl.int64) * PAGE_STRIDE + start % PAGE * DIM
        page = tl.load(pages_ptr + tl.minimum(start + REACH, end - 1) // PAGE)
        key = start + lane
        visible = key[None, :] <= position[:, None]
        if MASK is not None:
            visible &= MASK(position[:, None], key[None, :], mask_arg)
        if not PROBE or tl.max(visible.to(tl.int32)) > 0:
            within = lane[:, None] * DIM + column[None, :]
            written = (key < end)[:, None] & (column < DIM)[None, :]
            k = tl.trans(tl.load(k_ptr + tile + within, written, 0.0))
            if q.dtype == tl.float32:
                scores = dot_pieces(q_pieces, three_bfloats(k)) * scale
            else:
                scores = dot(q, k) * scale
            if SCORE is not None:
                scores = SCORE(
                    scores, position[:, None], key[None, :], score_arg, head_arg[:, None]
                )
            scores = tl.where(visible, scores, NOTHING)
            top, totals, values = _fold(
                (top, totals, values), scores, v_ptr + tile, end - start, DIM
            )
    return top, ordered_sum(totals), values


@triton.jit
def _load_item(items_ptr: tl.tensor, index: tl.tensor) -> Item[tl.tensor]:
    at = items_ptr + index * 9
    return Item(
        tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4),
        tl.load(at + 5), tl.load(at + 6), tl.load(at + 7), tl.load(at + 8),
    )  # fmt: skip


@triton.jit
def _keys(
    item: Item[tl.tensor], mask_arg: tl.tensor, FIRST_KEY: tl.constexpr, REACH: tl.constexpr
) -> tl.tuple:
    """An item's range of keys, less the leading tiles that the mask hides from all its rows."""
    begin = item.first_key
    if FIRST_KEY is not None:
        begin = tl.maximum(begin, FIRST_KEY(item.least_position, mask_arg)) // REACH * REACH
    return begin, item.end_key


@triton.jit(do_not_specialize=["mask_arg"])
def _attention(
    q_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor, out_ptr: tl.tensor,
    stats_ptr: tl.tensor, members_ptr: tl.tensor, items_ptr: tl.tensor, count_ptr: tl.tensor,
    positions_ptr: tl.tensor, table_ptr: tl.tensor, scale: tl.tensor, mask_arg: tl.tensor,
    score_arg: tl.tensor, head_args_ptr: tl.tensor, sinks_ptr: tl.tensor, MASK: tl.constexpr,
    FIRST_KEY: tl.constexpr, SCORE: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    DIM: tl.constexpr, BLOCK_D: tl.constexpr, PAGE: tl.constexpr, SPAN: tl.constexpr,
    KEYS: tl.constexpr, REACH: tl.constexpr, ROWS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Run work items (see `attention_work`) for one key head.

    With `stats_ptr`, an item is one span, and its unmerged state is stored at a slot. With
    `members_ptr` too, the span is shared, and its rows come from many sequences.
    """
    pdl_wait(PDL)
    PROBE: tl.constexpr = MASK is not None and FIRST_KEY is None
    kv_head, column = tl.program_id(0), tl.arange(0, BLOCK_D)
    k_ptr, v_ptr = k_ptr + kv_head * PAGE * DIM, v_ptr + kv_head * PAGE * DIM

    # The count is read from memory so that one CUDA graph serves steps with different work.
    # Programs take runs of items, the longer runs first, so the launch ends on the shortest work.
    count, program = tl.load(count_ptr), tl.program_id(1)
    each, extra = count // tl.num_programs(1), count % tl.num_programs(1)
    first_item = program * each + tl.minimum(program, extra)
    for index in range(first_item, first_item + each + (program < extra)):
        item = _load_item(items_ptr, index)
        row, end_row = item.first_row + tl.arange(0, ROWS), item.end_row
        token, slot = tl.minimum(row, end_row - 1) // GROUP, item.slot
        if members_ptr is not None:
            token, slot = tl.load(members_ptr + token * 2), tl.load(members_ptr + token * 2 + 1)
        live = (row < end_row)[:, None] & (column < DIM)[None, :]
        head = kv_head * GROUP + row % GROUP
        position = tl.load(positions_ptr + token, row < end_row, -1)
        place = token.to(tl.int64) * (KV_HEADS * GROUP) + head
        q = tl.load(q_ptr + place[:, None] * DIM + column[None, :], live, 0.0)
        head_arg = head if head_args_ptr is None else tl.load(head_args_ptr + head)

        if stats_ptr is None:
            state = _first_state(sinks_ptr, head, BLOCK_D)
            for tail in range(item.first_tail - 1, item.end_tail):  # The block itself goes first.
                walk = _load_item(items_ptr, tl.where(tail < item.first_tail, index, tail))
                own = tl.where((row >= walk.first_row) & (row < walk.end_row), position, -1)
                begin, end = _keys(walk, mask_arg, FIRST_KEY, REACH)
                for span in range(begin // SPAN * SPAN, end, SPAN):
                    part = _attend_span(
                        q, own, head_arg, tl.maximum(span, begin), tl.minimum(span + SPAN, end),
                        k_ptr, v_ptr, table_ptr + walk.first_page, scale, mask_arg, score_arg, MASK,
                        PROBE, SCORE, PAGE, KV_HEADS * PAGE * DIM, DIM, KEYS, REACH,
                    )  # fmt: skip
                    state = _merge(state, part)
            tl.store(out_ptr + place[:, None] * DIM + column[None, :], _result(state), live)
        else:
            begin, end = _keys(item, mask_arg, FIRST_KEY, REACH)
            top, total, values = _attend_span(
                q, position, head_arg, begin, end,
                k_ptr, v_ptr, table_ptr + item.first_page, scale, mask_arg, score_arg, MASK,
                PROBE, SCORE, PAGE, KV_HEADS * PAGE * DIM, DIM, KEYS, REACH,
            )  # fmt: skip
            at = slot * (KV_HEADS * GROUP) + head
            tl.store(stats_ptr + at * 2, top, row < end_row)
            tl.store(stats_ptr + at * 2 + 1, total, row < end_row)
            tl.store(out_ptr + at[:, None] * DIM + column[None, :], values, live)


@triton.jit
def _merge_spans(
    values_ptr: tl.tensor, stats_ptr: tl.tensor, out_ptr: tl.tensor, merges_ptr: tl.tensor,
    sinks_ptr: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr,
    ROWS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Merge one token's stored span states, for `ROWS` of its heads."""
    pdl_wait(PDL)
    merge = merges_ptr + tl.program_id(0) * 3
    token, first_slot, end_slot = tl.load(merge), tl.load(merge + 1), tl.load(merge + 2)
    head = tl.minimum(tl.program_id(1) * ROWS + tl.arange(0, ROWS), HEADS - 1)
    column = tl.arange(0, BLOCK_D)[None, :]
    state = _first_state(sinks_ptr, head, BLOCK_D)
    for index in tl.range(first_slot, end_slot, num_stages=4):
        slot = index * HEADS + head
        values = tl.load(values_ptr + slot[:, None] * DIM + column, column < DIM, 0.0)
        top, total = tl.load(stats_ptr + slot * 2), tl.load(stats_ptr + slot * 2 + 1)
        state = _merge(state, (top, total, values))
    place = token.to(tl.int64) * HEADS + head
    live = (column < DIM) & (first_slot < end_slot)
    tl.store(out_ptr + place[:, None] * DIM + column, _result(state), live)


def attention(
    q: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    page_table: torch.Tensor,
    work: Work[torch.Tensor],
    tiles: AttentionTiles,
    scale: float,
    variant: Variant,
) -> torch.Tensor:
    """Attend with contiguous queries `q`. Rows that `work` does not name are left unwritten."""
    tokens, heads, size = q.shape
    _, kv_heads, page, _ = keys.shape
    block_d = max(16, triton.next_power_of_2(size))
    out, options = torch.empty_like(q), launch_options(q.device)

    def run(shape: Launch, programs: int, *tensors: torch.Tensor | None) -> None:
        _attention[kv_heads, programs](
            q, keys, values, *tensors, work.positions, page_table, scale,
            variant.mask_arg, variant.score_arg, variant.head_args, variant.sinks,
            variant.mask, variant.first_key, variant.score,
            kv_heads, heads // kv_heads, size, block_d, page, tiles.span, tiles.keys,
            shape.reach, shape.rows,
            num_warps=shape.warps, num_stages=shape.stages, **options,
        )  # fmt: skip

    if len(work.blocks):
        programs = triton.cdiv(tokens * heads // kv_heads, tiles.prefill.rows) + 32
        run(tiles.prefill, programs, out, None, None, work.blocks, work.block_count)
    if len(work.spans):
        partial = q.new_empty((len(work.spans), heads, size), dtype=torch.float32)
        stats = q.new_empty((len(work.spans), heads, 2), dtype=torch.float32)
        programs = min(len(work.spans), triton.cdiv(tiles.decode_programs, kv_heads))
        run(tiles.decode, programs, partial, stats, None, work.spans, work.span_count)
        if len(work.shared):
            shared = (work.members, work.shared, work.shared_count)
            programs = triton.cdiv(tiles.decode_programs, 3 * kv_heads)
            run(tiles.shared, programs, partial, stats, *shared)
        _merge_spans[len(work.merges), triton.cdiv(heads, _MERGED_HEADS)](
            partial, stats, out, work.merges, variant.sinks, heads, size, block_d, _MERGED_HEADS,
            **options,
        )  # fmt: skip
    return out
