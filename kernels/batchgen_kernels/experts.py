"""A mixture of experts: choose each token's experts, then run all experts' layers in one launch.

Layout. A *pair* is a token with its j-th choice, and has the number `j * tokens + token`. Each
expert has a list of its pairs. The experts' weights are one `Weight`, an expert after another.
The host never learns the lists' lengths, so a step can be a CUDA graph.

Precision and order of summation. As in `linear`. A list's order is left to a race, which is
harmless: a row's bits do not depend on its place in a tile.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from batchgen_kernels.fp8 import fp8_product
from batchgen_kernels.launch import launch_options, pdl_wait
from batchgen_kernels.linear import bulk_weights, product, tiles_for
from batchgen_kernels.operands import FP8_BY_ROW, Operand, Weight

LOWEST = tl.constexpr(-3e38)


class Routes(NamedTuple):
    lists: torch.Tensor  # int32 [experts, tokens]
    lengths: torch.Tensor  # int32 [experts]
    shares: torch.Tensor  # float32 [pairs]: how much of the expert's output the token takes

    def of_experts(self, first: int, count: int) -> "Routes":
        own = slice(first, first + count)
        return Routes(self.lists[own], self.lengths[own], self.shares)


@triton.jit
def _in_best_groups(
    scores: tl.tensor, EXPERTS: tl.constexpr, GROUPS: tl.constexpr, KEPT: tl.constexpr,
    RANKED_BY: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`scores`, with -inf outside the `KEPT` groups whose `RANKED_BY` best add up to the most."""
    expert = tl.arange(0, scores.shape[0])
    group = expert // (EXPERTS // GROUPS)
    group_scores = tl.full(scores.shape, float("-inf"), tl.float32)  # at each of their experts
    for index in range(GROUPS):
        left, total = tl.where(group == index, scores, float("-inf")), 0.0
        for _ in tl.static_range(RANKED_BY):
            top, best = tl.max(left, 0, return_indices=True)
            left, total = tl.where(expert == best, float("-inf"), left), total + top
        group_scores = tl.where(group == index, tl.maximum(total, LOWEST), group_scores)
    for _ in range(KEPT):
        is_best = group == tl.argmax(group_scores, 0) // (EXPERTS // GROUPS)
        group_scores = tl.where(is_best, float("-inf"), group_scores)
    return tl.where(group_scores == float("-inf"), scores, float("-inf"))


@triton.jit
def _route(
    logits_ptr: tl.tensor, lists_ptr: tl.tensor, lengths_ptr: tl.tensor, shares_ptr: tl.tensor,
    bias_ptr: tl.tensor, scales_ptr: tl.tensor, EXPERTS: tl.constexpr, BLOCK: tl.constexpr,
    CHOSEN: tl.constexpr, RENORMALISE: tl.constexpr, SIGMOID: tl.constexpr, PDL: tl.constexpr,
    GROUPS: tl.constexpr = 0, KEPT: tl.constexpr = 0, RANKED_BY: tl.constexpr = 0,
    is_real_ptr: tl.tensor = None,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    token, tokens, expert = tl.program_id(0), tl.num_programs(0), tl.arange(0, BLOCK)
    x = tl.load(logits_ptr + token * EXPERTS + expert, expert < EXPERTS).to(tl.float32)
    if SIGMOID:
        weights = tl.div_rn(1.0, 1.0 + tl.exp(-x))
        x = weights + tl.load(bias_ptr + expert, expert < EXPERTS)
    else:
        weights = tl.exp(x - tl.max(tl.where(expert < EXPERTS, x, LOWEST)))
        if GROUPS:
            x = weights
    # A token that has overflowed must still choose distinct experts, or a list would overrun.
    left = tl.where(expert < EXPERTS, tl.where(x > LOWEST, x, LOWEST), float("-inf"))
    if GROUPS:
        left = _in_best_groups(left, EXPERTS, GROUPS, KEPT, RANKED_BY)
    rank = tl.full((BLOCK,), -1, tl.int32)
    for choice in tl.static_range(CHOSEN):
        best = expert == tl.argmax(left, 0)
        rank, left = tl.where(best, choice, rank), tl.where(best, float("-inf"), left)

    chosen, pair = rank >= 0, rank * tokens + token
    total = tl.sum(tl.where(chosen if RENORMALISE else expert < EXPERTS, weights, 0.0))
    if RENORMALISE or not SIGMOID:
        weights = tl.div_rn(weights, total + 1e-20)  # Sigmoids can all be zero.
    if scales_ptr is not None:
        weights *= tl.load(scales_ptr + expert, expert < EXPERTS)
    tl.store(shares_ptr + pair, weights, chosen)
    if is_real_ptr is not None:  # Padding holds noise, which would have every expert read.
        chosen &= tl.load(is_real_ptr + token)
    place = tl.atomic_add(lengths_ptr + expert, 1, chosen, sem="relaxed")
    tl.store(lists_ptr + expert * tokens + place, pair, chosen)


@triton.jit(do_not_specialize=["rows", "tokens"])
def _grouped_linear(
    x_ptr: tl.tensor, x_scale_ptr: tl.tensor, w: tl.tensor, w_scale_ptr: tl.tensor,
    bias_ptr: tl.tensor, lists_ptr: tl.tensor, lengths_ptr: tl.tensor, shares_ptr: tl.tensor,
    out_ptr: tl.tensor, rows: tl.tensor, tokens: tl.tensor, outputs: tl.tensor, inputs: tl.tensor,
    EXPERTS: tl.constexpr, BLOCK: tl.constexpr, PIECES: tl.constexpr, M: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, BULK: tl.constexpr, RAGGED: tl.constexpr,
    PDL: tl.constexpr, scales_ptr: tl.tensor = None, zeros_ptr: tl.tensor = None,
    KIND: tl.constexpr = None, GROUP: tl.constexpr = 0, STAGES: tl.constexpr = None,
    BLOCKS: tl.constexpr = False,
) -> None:  # fmt: skip
    """Each list is cut into tiles of `M` pairs. The launch has room for the most there can be."""
    pdl_wait(PDL)
    tile, first_column, every = tl.program_id(1), tl.program_id(0) * N, tl.arange(0, BLOCK)
    tiles_each = tl.cdiv(tl.load(lengths_ptr + every, every < EXPERTS, 0), M)
    earlier = (tl.cumsum(tiles_each, 0) <= tile) & (every < EXPERTS)
    expert = tl.sum(earlier.to(tl.int32))
    if expert < EXPERTS:
        place = (tile - tl.sum(tl.where(earlier, tiles_each, 0))) * M + tl.arange(0, M)
        length = tl.load(lengths_ptr + expert)
        pair = tl.load(lists_ptr + expert * tokens + tl.minimum(place, length - 1))
        row = pair % rows  # The input has a row for each token, or for each pair.
        column = first_column + tl.arange(0, N)
        own = expert * outputs + tl.minimum(column, outputs - 1)
        n = expert * outputs + first_column if BULK else own

        if KIND == "fp8 by fp8":
            total = fp8_product(
                x_ptr, row, row, rows, x_scale_ptr, w, n, own, scales_ptr, inputs, RAGGED, BLOCKS,
                STAGES,
            )  # fmt: skip
        else:
            total = product(
                x_ptr, row, rows, w, n, 0, inputs, inputs, PIECES, M, N, K, RAGGED,
                scales_ptr, zeros_ptr, own, EXPERTS * outputs, KIND, GROUP, STAGES,
            )  # fmt: skip
        if w_scale_ptr is not None:
            total *= tl.load(w_scale_ptr + own)[:, None]
        if PIECES == 2 or PIECES == FP8_BY_ROW:
            total *= tl.load(x_scale_ptr + row)[None, :]
        if bias_ptr is not None:
            total += tl.load(bias_ptr + own).to(tl.float32)[:, None]
        if shares_ptr is not None:
            total *= tl.load(shares_ptr + pair)[None, :]
        at = out_ptr + pair.to(tl.int64)[None, :] * outputs + column[:, None]
        tl.store(at, total, (place < length)[None, :] & (column < outputs)[:, None])


@triton.jit(do_not_specialize=["rows", "tokens", "pairs"])
def _reorder(
    x_ptr: tl.tensor, order_ptr: tl.tensor, lists_ptr: tl.tensor, lengths_ptr: tl.tensor,
    out_ptr: tl.tensor, rows: tl.tensor, tokens: tl.tensor, pairs: tl.tensor, inputs: tl.tensor,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    expert, place, piece = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    column, length = tl.arange(0, BLOCK), tl.load(lengths_ptr + expert)
    source = tl.load(order_ptr + expert * inputs + column, column < inputs, 0)
    while place < length:
        pair = tl.load(lists_ptr + expert * tokens + place)
        x = tl.load(x_ptr + (piece * rows + pair % rows) * inputs + source)
        tl.store(out_ptr + (piece * pairs + pair) * inputs + column, x, column < inputs)
        place += tl.num_programs(1)


def _in_order(x: Operand, order: torch.Tensor, routes: Routes) -> Operand:
    """Act-order: a row for each pair, with its inputs in the order of its own expert's columns."""
    (pieces, rows, inputs), (experts, tokens) = x.pieces.shape, routes.lists.shape
    pairs = len(routes.shares)
    out = x.pieces.new_empty((pieces, pairs, inputs))
    _reorder[experts, min(triton.cdiv(pairs, experts), 64), pieces](
        x.pieces, order, routes.lists, routes.lengths, out, rows, tokens, pairs, inputs,
        triton.next_power_of_2(inputs), num_warps=8, **launch_options(out.device),
    )  # fmt: skip
    return Operand(out, None if x.scale is None else x.scale.repeat(pairs // rows), x.dtype)


def route(
    logits: torch.Tensor,
    chosen: int,
    renormalise: bool,
    bias: torch.Tensor | None = None,
    scales: torch.Tensor | None = None,
    groups: tuple[int, int, int] | None = None,
    is_real: torch.Tensor | None = None,
) -> Routes:
    """Shares are a softmax of `logits` [tokens, experts], over the chosen if `renormalise`.

    With a `bias` they are sigmoids, and experts are chosen by sigmoid plus bias. Last, each is
    multiplied by its expert's entry in `scales`. `groups` has `_in_best_groups`' last arguments.
    A token for which `is_real` is false joins no list.
    """
    tokens, experts = logits.shape
    routes = Routes(
        logits.new_empty((experts, tokens), dtype=torch.int32),
        logits.new_zeros(experts, dtype=torch.int32),
        logits.new_empty(chosen * tokens, dtype=torch.float32),
    )
    grouping = dict(zip(("GROUPS", "KEPT", "RANKED_BY"), groups, strict=True)) if groups else {}
    _route[(tokens,)](
        logits, *routes, bias, scales, experts, triton.next_power_of_2(experts), chosen,
        renormalise, bias is not None, is_real_ptr=is_real, num_warps=1, **grouping,
        **launch_options(logits.device),
    )  # fmt: skip
    return routes


def grouped_linear(
    x: Operand,
    weight: Weight,
    bias: torch.Tensor | None,
    routes: Routes,
    apply_shares: bool,
    spare_rows: int = 0,
    invariant: bool = True,
) -> torch.Tensor:
    """[pairs + spare rows, outputs]: each pair's input through its own expert's layer.

    If `weight` is one rank's share, the pairs of the other ranks' experts get zeros.
    """
    if weight.packing and weight.packing.order is not None:
        x = _in_order(x, weight.packing.order, routes)
    (_, rows, inputs), (experts, tokens) = x.pieces.shape, routes.lists.shape
    pairs, outputs, device = len(routes.shares), weight.outputs // experts, x.pieces.device
    all_experts = weight.whole_outputs // outputs or experts
    long_list = min(tokens, 5 * pairs // (4 * all_experts))
    tiles, terms, arguments = tiles_for(
        weight, long_list, outputs, all_experts, invariant, experts=True
    )
    out = torch.empty((pairs + spare_rows, outputs), dtype=x.dtype, device=device)
    if weight.whole_outputs:
        out.zero_()

    bulk = tiles.bulk_copy and x.is_aligned
    right = bulk_weights(weight, tiles, terms) if bulk else weight.values
    grid = (triton.cdiv(outputs, tiles.columns), pairs // tiles.rows + min(experts, pairs))
    _grouped_linear[grid](
        x.pieces, x.scale, right, weight.scale, bias, routes.lists, routes.lengths,
        routes.shares if apply_shares else None, out, rows, tokens, outputs, inputs,
        experts, triton.next_power_of_2(experts), weight.pieces, tiles.rows, tiles.columns, terms,
        bulk, inputs % terms != 0, **arguments,
    )  # fmt: skip
    return out
