"""A linear layer on tensor cores, as accurate as float32 and the same for any batch.

Layout. See `operands`. A program computes the transposed tile, weights @ inputs^T, so that the
few rows of a decoding step lie along the dimension that tensor cores allow to be small.

Precision. A product of two 16-bit numbers is exact in float32, but the tensor core's accumulator
truncates, and over a long sum that error grows. So the largest piece's products are summed there
for only `SUM_TILE` terms at a time, and added to a float32 total that rounds properly. The smaller
pieces' sum is too small for truncation to show. It stays on the tensor cores, which work on it
while the total is updated.

Order of summation. Tiles of `SUM_TILE` terms from left to right, whatever the tile's other sides.
An input of one piece has a single sum on the tensor cores, so there a tile's length changes no bit.

Quantised weights. A tile of codes is expanded to 16-bit numbers, exactly, as it is read. A scale
that would round them multiplies the tile's float32 sum instead. See `packing`. Expanding costs the
same for any number of rows, so the largest tiles have 256. They are multiplied in halves, since the
registers do not hold a whole tile's sum beside its total.

FP8 activations. These have a product of their own, in `fp8`.

On Hopper, most large steps in float32 or with quantised weights go to `persistent_linear`.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from batchgen_kernels import launch
from batchgen_kernels.arithmetic import dot, dot_pieces, three_bfloats
from batchgen_kernels.expansion import beside, expanded, group_scales
from batchgen_kernels.fp8 import fp8_product
from batchgen_kernels.launch import SUM_TILE, LinearTiles, launch_options, pdl_wait
from batchgen_kernels.operands import FP8_BY_ROW, FP8_GROUP, Operand, Weight, load_tile

_ROWS_AT_ONCE = tl.constexpr(128)


@triton.jit
def _added(total: tl.tensor, weights: tl.tensor, x: tl.tensor, scales: tl.tensor) -> tl.tensor:
    return dot(weights, x, total) if scales is None else tl.fma(dot(weights, x), scales, total)


@triton.jit
def product(
    x: tl.tensor, m: tl.tensor, rows: tl.tensor, w: tl.tensor, n: tl.tensor, start: tl.tensor,
    terms: tl.tensor, inputs: tl.tensor, PIECES: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
    K: tl.constexpr, RAGGED: tl.constexpr, scales_ptr: tl.tensor, zeros_ptr: tl.tensor,
    own: tl.tensor, height: tl.tensor, KIND: tl.constexpr, GROUP: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[N, M]: `terms` terms of rows `n` of the weights times rows `m` of the input.

    Rows' scales are left to the caller. The arguments from `scales_ptr` on are for quantised
    weights: `own` is always a vector of the rows `n`, and the whole weight has `height` rows.
    """
    WORDS: tl.constexpr = K // 2 if KIND == "int8" or KIND == "fp8" else K // 4
    SCALES_SUMS: tl.constexpr = scales_ptr is not None and not (KIND == "fp4" and GROUP < K)
    HALVES: tl.constexpr = M > _ROWS_AT_ONCE
    total = tl.zeros((N, M // 2 if HALVES else M), tl.float32)
    rest = tl.zeros_like(total)  # of the smaller pieces, or of the second half
    for step in tl.range(0, terms, K, num_stages=STAGES):  # With STAGES, scales load ahead too.
        k = start + step
        if KIND is None:
            weights = load_tile(w, n, k, inputs, K, RAGGED)
        else:
            words = load_tile(w, k // K * height + n, 0, WORDS, WORDS, False)
        high = load_tile(x, m, k, inputs, K, RAGGED).T
        if HALVES:
            second_half = load_tile(x, m + M // 2, k, inputs, K, RAGGED).T
        if PIECES > 1:
            middle = load_tile(x, rows + m, k, inputs, K, RAGGED).T
        if PIECES > 2:
            low = load_tile(x, 2 * rows + m, k, inputs, K, RAGGED).T
        if KIND is not None:
            weights = expanded(
                words, scales_ptr, zeros_ptr, own, height, k, KIND, GROUP, K, high.dtype
            )
        scales = None
        if SCALES_SUMS:
            scales = group_scales(scales_ptr, k // GROUP * height + own)[:, None]

        if PIECES == 1:
            total = _added(total, weights, high, scales)
            if HALVES:
                rest = _added(rest, weights, second_half, scales)
        elif KIND is not None:
            group = dot(weights, high, dot(weights, middle))
            total = tl.fma(group, scales if SCALES_SUMS else 1.0, total)
        elif weights.dtype == tl.float32:
            total += dot_pieces(three_bfloats(weights), (high, middle, low))
        else:
            largest = dot(weights, high)
            if PIECES == 3:
                rest = dot(weights, low, rest)
            rest = dot(weights, middle, rest)
            total = tl.fma(largest, 1.0, total)  # Triton would fold a plain `+` into the dot.
    return beside(total, rest) if HALVES else total + rest


@triton.jit(do_not_specialize=["rows"])
def _linear(
    x: tl.tensor, x_scale_ptr: tl.tensor, w: tl.tensor, w_scale_ptr: tl.tensor,
    bias_ptr: tl.tensor, out_ptr: tl.tensor, rows: tl.tensor, outputs: tl.tensor,
    inputs: tl.tensor, part_size: tl.tensor, PIECES: tl.constexpr, M: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, BULK: tl.constexpr, RAGGED: tl.constexpr,
    PDL: tl.constexpr, scales_ptr: tl.tensor = None, zeros_ptr: tl.tensor = None,
    KIND: tl.constexpr = None, GROUP: tl.constexpr = 0, STAGES: tl.constexpr = None,
    BLOCKS: tl.constexpr = False,
) -> None:  # fmt: skip
    # Programs go down bands of 8 row tiles, so that those running together share data in L2.
    band_size = 8 * tl.cdiv(outputs, N)
    band, index = tl.program_id(0) // band_size, tl.program_id(0) % band_size
    height = tl.minimum(tl.cdiv(rows, M) - band * 8, 8)
    m, n, part = (band * 8 + index % height) * M, index // height * N, tl.program_id(1)
    if BULK:  # A copy that runs past the end is slow, so the last tile overlaps the one before.
        m = tl.maximum(tl.minimum(m, rows - M), 0)
    row, column = m + tl.arange(0, M), n + tl.arange(0, N)
    if not BULK:  # Rows past the end may hold anything. They are never stored.
        m, n = tl.minimum(row, rows - 1), tl.minimum(column, outputs - 1)
    pdl_wait(PDL)

    own = tl.minimum(column, outputs - 1)
    if KIND == "fp8 by fp8":
        total = fp8_product(
            x, m, tl.minimum(row, rows - 1), rows, x_scale_ptr, w, n, own, scales_ptr, inputs,
            RAGGED, BLOCKS, STAGES,
        )  # fmt: skip
    else:
        total = product(
            x, m, rows, w, n, part * part_size, part_size, inputs, PIECES, M, N, K, RAGGED,
            scales_ptr, zeros_ptr, own, outputs, KIND, GROUP, STAGES,
        )  # fmt: skip
    row, column = row[None, :], column[:, None]
    if w_scale_ptr is not None:
        total *= tl.load(w_scale_ptr + column, column < outputs)
    if PIECES == 2 or PIECES == FP8_BY_ROW:
        total *= tl.load(x_scale_ptr + row, row < rows)
    if bias_ptr is not None:
        total += tl.load(bias_ptr + column, (column < outputs) & (part == 0), 0.0).to(tl.float32)
    at = out_ptr + (part * rows + row).to(tl.int64) * outputs + column
    tl.store(at, total, (row < rows) & (column < outputs))


def tiles_for(
    weight: Weight, rows: int, outputs: int, parts: int, invariant: bool, experts: bool = False
) -> tuple[LinearTiles, int, dict[str, Any]]:
    """The tiles, the terms in each, and the kernel's arguments that go with them."""
    values, pieces, packing = weight.values, weight.pieces, weight.packing
    gpu = launch.device_properties(values.device)
    arguments: dict[str, Any]
    if isinstance(pieces, str):
        tiles, terms = launch.fp8_tiles(gpu, rows, outputs, parts, experts), FP8_GROUP.value
        arguments = dict(
            scales_ptr=weight.group_scales, KIND="fp8 by fp8", STAGES=tiles.stages,
            BLOCKS=weight.has_blocks,
        )  # fmt: skip
        if weight.has_blocks or weight.group_scales is None:  # Other scales need more registers.
            arguments["maxnreg"] = launch.FP8_REGISTERS
    elif packing is None:
        tiles = launch.linear_tiles(gpu, rows, outputs, parts, pieces, values.itemsize, experts)
        terms, arguments = SUM_TILE if values.shape[1] % tiles.terms else tiles.terms, {}
    else:
        terms, words, zeros = packing.terms, values.shape[1], packing.zeros is not None
        tiles = launch.packed_tiles(
            gpu, rows, outputs, parts, pieces, terms, words, zeros, invariant, experts
        )
        arguments = dict(
            scales_ptr=packing.scales, zeros_ptr=packing.zeros, KIND=packing.kind,
            GROUP=packing.group_size, STAGES=tiles.stages,
        )  # fmt: skip
    arguments |= dict(num_warps=tiles.warps, num_stages=tiles.stages)
    return tiles, terms, arguments | launch_options(values.device)


def bulk_weights(weight: Weight, tiles: LinearTiles, terms: int) -> TensorDescriptor:
    width = weight.values.shape[1] if weight.packing else terms
    return TensorDescriptor.from_tensor(weight.values, [tiles.columns, width])


def _suits_persistent_linear(weight: Weight) -> bool:
    """Whether its sums leave the tensor cores, or its codes need expanding, in whole steps."""
    pieces, packing = weight.pieces, weight.packing
    if packing is None:
        return pieces == 2
    return packing.kind != "fp4" and packing.terms == (SUM_TILE if pieces == 2 else 2 * SUM_TILE)


def linear(
    x: Operand, weight: Weight, bias: torch.Tensor | None, parts: int = 1, invariant: bool = True
) -> torch.Tensor:
    """`x @ weight^T + bias` as [parts, rows, outputs], whose parts the caller adds in order.

    Unless `invariant`, a row's last bits may depend on the number of rows.
    """
    pieces, rows, inputs = x.pieces.shape
    outputs, device = weight.outputs, x.pieces.device
    whole_outputs = weight.whole_outputs or outputs
    dtype = x.dtype if parts == 1 else torch.float32
    out = torch.empty((parts, rows, outputs), dtype=dtype, device=device)
    if weight.packing and weight.packing.order is not None:
        x = x._replace(pieces=x.pieces.index_select(2, weight.packing.order))

    if x.is_aligned and _suits_persistent_linear(weight):
        gpu, kind = launch.device_properties(device), weight.packing and weight.packing.kind
        if tile_rows := launch.persistent_rows(gpu, rows, whole_outputs, parts, pieces, kind):
            # Only now, since an unknown release of Triton may not have the names that it imports.
            from batchgen_kernels.persistent_linear import persistent_linear

            persistent_linear(x, weight, bias, out, tile_rows)
            return out

    tiles, terms, arguments = tiles_for(weight, rows, whole_outputs, parts, invariant)
    left, right = x.pieces.view(-1, inputs), weight.values
    bulk = tiles.bulk_copy and x.is_aligned
    if bulk:
        left = TensorDescriptor.from_tensor(left, [min(tiles.rows, _ROWS_AT_ONCE.value), terms])
        right = bulk_weights(weight, tiles, terms)
    _linear[triton.cdiv(rows, tiles.rows) * triton.cdiv(outputs, tiles.columns), parts](
        left, x.scale, right, weight.scale, bias, out, rows, outputs, inputs, inputs // parts,
        weight.pieces, tiles.rows, tiles.columns, terms, bulk, inputs % terms != 0, **arguments,
    )  # fmt: skip
    return out
