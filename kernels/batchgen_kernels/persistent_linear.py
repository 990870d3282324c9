"""`linear` for large steps on Hopper, in float32 or with quantised weights. It has the same bits.

Those layers give the ordinary cores work at each step of a sum: expanding codes, and adding to the
total. Triton keeps a program's warps in step with each other, so the tensor cores idle meanwhile.
This kernel is written in Gluon, Triton's lower level, where warps can have roles:

    one warp          copies tiles of input and weights into a ring of slots in shared memory
    two warp groups   multiply half of the weights' rows each. While one expands or adds, the other
                      has the tensor cores.

Each SM has one program, which takes one output tile after another. So the copies for the next tile
run while this one is stored. A tile of 256 rows takes two slots for a step, with the weights in the
first. Gluon has no interpreter, so only the GPU tests run this file.
"""

from typing import Any, NamedTuple

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from batchgen_kernels import launch
from batchgen_kernels.expansion import expanded, group_scales
from batchgen_kernels.launch import SUM_TILE, launch_options, pdl_wait
from batchgen_kernels.operands import Operand, Weight

_SLOTS = gl.constexpr(4)
_SIDE = gl.constexpr(128)  # rows of the input or of the weights in a slot
_OWN = gl.constexpr(64)  # rows of the weights for each warp group
# How sums and expanded weights lie in a warp group's registers.
_SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, _SIDE.value, 16]))
_WEIGHTS = gl.constexpr(gl.DotOperandLayout(0, _SUMS.value, 2))
_start_copy = tma.async_copy_global_to_shared


class _Ring(NamedTuple):
    x: Any  # [slots * pieces, rows, terms]
    w: Any  # [slots, rows, terms or words]
    full: Any  # a barrier for each slot, which its copies complete
    free: Any  # and one that the two warp groups complete


class _LayerSizes(NamedTuple):
    rows: Any
    outputs: Any
    parts: Any
    steps: Any  # of the sum, in each part


class _Pointers(NamedTuple):
    x_scale: Any
    w_scale: Any
    scales: Any
    zeros: Any
    bias: Any
    out: Any


@gluon.jit
def _slot(barriers: gl.tensor, count: gl.tensor, LAG: gl.constexpr = 0) -> gl.tensor:
    """The slot of the ring's use number `count`, once its barrier of `LAG` laps ago is complete."""
    mbarrier.wait(barriers.index(count % _SLOTS), (count // _SLOTS + LAG) % 2)
    return count % _SLOTS


@gluon.jit
def _tiles(sizes: _LayerSizes, M: gl.constexpr) -> gl.tensor:
    return gl.cdiv(sizes.rows, M) * gl.cdiv(sizes.outputs, _SIDE) * sizes.parts


@gluon.jit
def _corner(tile: gl.tensor, sizes: _LayerSizes, M: gl.constexpr) -> gl.tuple:
    """An output tile's first row, first column and part, in the order of `linear._linear`."""
    in_a_part, band_size = _tiles(sizes, M) // sizes.parts, 8 * gl.cdiv(sizes.outputs, _SIDE)
    band, index = tile % in_a_part // band_size, tile % in_a_part % band_size
    height = gl.minimum(gl.cdiv(sizes.rows, M) - band * 8, 8)
    m = gl.minimum((band * 8 + index % height) * M, sizes.rows - M)
    return m, index // height * _SIDE, tile // in_a_part


@gluon.jit
def _copy(
    x: gl.tensor, w: gl.tensor, ring: _Ring, sizes: _LayerSizes, M: gl.constexpr,
    KIND: gl.constexpr,
) -> None:  # fmt: skip
    PIECES: gl.constexpr = ring.x.shape[0] // _SLOTS
    K: gl.constexpr = ring.x.shape[2]
    count = 0
    for tile in range(gl.program_id(0), _tiles(sizes, M), gl.num_programs(0)):
        m, n, part = _corner(tile, sizes, M)
        for step in range(part * sizes.steps, (part + 1) * sizes.steps):
            for half in gl.static_range(M // _SIDE):
                slot = _slot(ring.free, count, 1)
                full = ring.full.index(slot)
                if half == 0:
                    mbarrier.expect(full, PIECES * x.block_type.nbytes + w.block_type.nbytes)
                    at = [n, step * K] if KIND is None else [step * sizes.outputs + n, 0]
                    _start_copy(w, at, full, ring.w.index(slot))
                else:
                    mbarrier.expect(full, PIECES * x.block_type.nbytes)
                for piece in gl.static_range(PIECES):
                    row = piece * sizes.rows + m + half * _SIDE
                    _start_copy(x, [row, step * K], full, ring.x.index(PIECES * slot + piece))
                count += 1


@gluon.jit
def _start_dot(weights: gl.tensor, x: gl.tensor, start: gl.tensor = None) -> gl.tensor:
    """`start + weights @ x^T`, to be waited for."""
    sums = gl.zeros((_OWN, _SIDE), gl.float32, _SUMS) if start is None else start
    return hopper.warpgroup_mma(
        weights, x.permute((1, 0)), sums, use_acc=start is not None, is_async=True
    )


@gluon.jit
def _added(
    total: gl.tensor, weights: gl.tensor, ring: _Ring, slot: gl.tensor, scales: gl.tensor
) -> gl.tensor:
    """`total`, with expanded `weights` times a slot's input. The slot is then free."""
    PIECES: gl.constexpr = ring.x.shape[0] // _SLOTS
    if PIECES == 2:
        low = _start_dot(weights, ring.x.index(2 * slot + 1))
        pending = _start_dot(weights, ring.x.index(2 * slot), low)
    else:
        pending = _start_dot(weights, ring.x.index(slot), total if scales is None else None)
    sums, _ = hopper.warpgroup_mma_wait(0, deps=[pending, weights])
    mbarrier.arrive(ring.free.index(slot))
    if scales is not None:  # The compiler would put off a plain `fma`, and run out of registers.
        FMA: gl.constexpr = "fma.rn.f32 $0, $1, $2, $3;"
        sums = gl.inline_asm_elementwise(
            FMA, "=f,f,f,f", [sums, scales, total], gl.float32, is_pure=False, pack=1
        )
    elif PIECES == 2:
        sums += total
    return sums


@gluon.jit
def _store(
    total: gl.tensor, pointers: _Pointers, sizes: _LayerSizes, m: gl.tensor, n: gl.tensor,
    part: gl.tensor, own: gl.tensor,
) -> None:  # fmt: skip
    if pointers.w_scale is not None:
        total *= gl.load(pointers.w_scale + own)[:, None]
    if pointers.x_scale is not None:
        row = m + gl.arange(0, _SIDE, gl.SliceLayout(0, _SUMS))
        total *= gl.load(pointers.x_scale + row)[None, :]
    if pointers.bias is not None:
        total += gl.load(pointers.bias + own, part == 0, 0.0).to(gl.float32)[:, None]
    total = total.to(pointers.out.dtype.element_ty)
    if total.dtype != gl.float32:  # As they lie, these would fill only half of a memory sector.
        total = gl.convert_layout(total, gl.BlockedLayout([8, 1], [8, 4], [1, 4], [0, 1]))
    column = n + gl.arange(0, _OWN, gl.SliceLayout(1, total.type.layout))[:, None]
    row = gl.arange(0, _SIDE, gl.SliceLayout(0, total.type.layout))[None, :]
    first_row = pointers.out + (part * sizes.rows + m).to(gl.int64) * sizes.outputs
    gl.store(first_row + (row * sizes.outputs + column), total, column < sizes.outputs)


@gluon.jit
def _multiply(
    ring: _Ring, pointers: _Pointers, sizes: _LayerSizes, M: gl.constexpr, KIND: gl.constexpr,
    GROUP: gl.constexpr, FIRST: gl.constexpr,
) -> None:  # fmt: skip
    """One warp group's `linear.product`, on each tile's weights from row `FIRST`."""
    K: gl.constexpr = ring.x.shape[2]
    count = 0
    for tile in range(gl.program_id(0), _tiles(sizes, M), gl.num_programs(0)):
        m, n, part = _corner(tile, sizes, M)
        n += FIRST
        own = gl.minimum(n + gl.arange(0, _OWN, gl.SliceLayout(1, _SUMS)), sizes.outputs - 1)
        total = gl.zeros((_OWN, _SIDE), gl.float32, _SUMS)
        rest = gl.zeros_like(total)  # of the smaller piece, or of the second half
        for step in range(part * sizes.steps, (part + 1) * sizes.steps):
            scales = None
            if pointers.scales is not None:
                index = step * K // GROUP * sizes.outputs + own
                scales = group_scales(pointers.scales, index)[:, None]
            slot = _slot(ring.full, count)
            weights = ring.w.index(slot).slice(FIRST, _OWN)
            if KIND is None:
                largest = _start_dot(weights, ring.x.index(2 * slot))
                smaller = _start_dot(weights, ring.x.index(2 * slot + 1), rest)
                total += hopper.warpgroup_mma_wait(1, deps=[largest])
                rest = hopper.warpgroup_mma_wait(0, deps=[smaller])
                mbarrier.arrive(ring.free.index(slot))
            else:
                rows = gl.convert_layout(own, gl.SliceLayout(1, _WEIGHTS))
                numbers = expanded(
                    weights.load(_WEIGHTS), None, pointers.zeros, rows, sizes.outputs, step * K,
                    KIND, GROUP, K, ring.x.dtype,
                )  # fmt: skip
                numbers = gl.convert_layout(numbers, _WEIGHTS, assert_trivial=True)
                total = _added(total, numbers, ring, slot, scales)
                if M > _SIDE:
                    rest = _added(rest, numbers, ring, _slot(ring.full, count + 1), scales)
            count += M // _SIDE
        _store(total if M > _SIDE else total + rest, pointers, sizes, m, n, part, own)
        if M > _SIDE:
            _store(rest, pointers, sizes, m + _SIDE, n, part, own)


@gluon.jit(do_not_specialize=["rows", "parts", "steps"])
def _persistent_linear(
    x: gl.tensor, w: gl.tensor, x_scale_ptr: gl.tensor, w_scale_ptr: gl.tensor,
    scales_ptr: gl.tensor, zeros_ptr: gl.tensor, bias_ptr: gl.tensor, out_ptr: gl.tensor,
    rows: gl.tensor, outputs: gl.tensor, parts: gl.tensor, steps: gl.tensor, PIECES: gl.constexpr,
    M: gl.constexpr, KIND: gl.constexpr, GROUP: gl.constexpr, PDL: gl.constexpr,
) -> None:  # fmt: skip
    K: gl.constexpr = x.block_shape[1]
    WIDTH: gl.constexpr = w.block_shape[1]
    ring = _Ring(
        gl.allocate_shared_memory(x.dtype, [_SLOTS * PIECES, _SIDE, K], x.layout),
        gl.allocate_shared_memory(w.dtype, [_SLOTS, _SIDE, WIDTH], w.layout),
        gl.allocate_shared_memory(gl.int64, [_SLOTS, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [_SLOTS, 1], mbarrier.MBarrierLayout()),
    )
    for slot in gl.static_range(_SLOTS):
        mbarrier.init(ring.full.index(slot), count=1)
        mbarrier.init(ring.free.index(slot), count=2)
    hopper.fence_async_shared()
    pdl_wait(PDL)

    pointers = _Pointers(x_scale_ptr, w_scale_ptr, scales_ptr, zeros_ptr, bias_ptr, out_ptr)
    sizes = _LayerSizes(rows, outputs, parts, steps)
    gl.warp_specialize(
        [
            (_multiply, (ring, pointers, sizes, M, KIND, GROUP, 0)),
            (_multiply, (ring, pointers, sizes, M, KIND, GROUP, _OWN)),
            (_copy, (x, w, ring, sizes, M, KIND)),
        ],
        worker_num_warps=[4, 1],  # The first role has the program's own four warps,
        worker_num_regs=[240, 24],  # and what these leave of three times `maxnreg`.
    )


def _described(matrix: torch.Tensor, width: int) -> TensorDescriptor:
    layout = gl.NVMMASharedLayout(swizzle_byte_width=min(2 * width, 128), element_bitwidth=16)
    return TensorDescriptor.from_tensor(matrix, [_SIDE.value, width], layout)


def persistent_linear(
    x: Operand, weight: Weight, bias: torch.Tensor | None, out: torch.Tensor, tile_rows: int
) -> None:
    """Fill `out`, which is [parts, rows, outputs]. `rows` is at least `tile_rows`."""
    (parts, rows, outputs), (pieces, _, inputs), packing = out.shape, x.pieces.shape, weight.packing
    terms, width = (packing.terms, weight.values.shape[1]) if packing else (SUM_TILE, SUM_TILE)
    scales, zeros = (packing.scales, packing.zeros) if packing else (None, None)
    kind, group = (packing.kind, packing.group_size) if packing else (None, 0)
    tiles = triton.cdiv(rows, tile_rows) * triton.cdiv(outputs, _SIDE.value) * parts
    _persistent_linear[(min(tiles, launch.device_properties(out.device).num_sms),)](
        _described(x.pieces.view(-1, inputs), terms), _described(weight.values, width),
        x.scale, weight.scale, scales, zeros, bias, out, rows, outputs, parts,
        triton.cdiv(inputs // parts, terms), pieces, tile_rows, kind, group, maxnreg=168,
        **launch_options(out.device),
    )  # fmt: skip
