"""The two sides of a linear layer, held as 16-bit pieces that tensor cores can multiply.

A float32 input is cut into pieces to suit its layer's weights:

    weights                               held as            input pieces
    exact in float16, scaled by row       float16, scaled    2 float16, scaled by row
    bfloat16, of too wide a range         bfloat16           3 bfloat16
    anything else                         float32            3 bfloat16
    quantised                             codes: `packing`   2 float16, scaled by row

No weight is ever rounded. Three bfloat16 pieces hold an input exactly. Two float16 pieces hold it
to one part in 2^23, or to 2^-39 of the row's largest element if that is more. Scales are powers
of two, so they round nothing. In a 16-bit model, the input is its own single piece.

With FP8 activations, FP8 weights stay as they are, and the input is one piece of FP8: see `fp8`.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from batchgen_kernels.arithmetic import half_scale, three_bfloats

Pieces = int | str  # How many 16-bit pieces an input comes in, or else one of these two.
FP8_BY_GROUP, FP8_BY_ROW = tl.constexpr("fp8 by group"), tl.constexpr("fp8 by row")
FP8_GROUP = tl.constexpr(128)  # terms
FP8_ROW_UNIT = tl.constexpr(128)  # An FP8 input has room for a multiple of this many rows.


class Packing(NamedTuple):
    """The metadata needed to expand a quantised weight's codes."""

    kind: str  # int4, int8, fp8 or fp4
    outputs: int
    terms: int  # codes of a row that one step of the sum takes
    group_size: int
    scales: torch.Tensor | None  # See `packing._in_words` for these two.
    zeros: torch.Tensor | None
    order: torch.Tensor | None  # int32 [inputs], or [experts, inputs]: the input of each column


class Weight(NamedTuple):
    values: torch.Tensor  # [outputs, inputs], or words of codes
    scale: torch.Tensor | None  # float32 [outputs]; the weights are values * scale
    pieces: Pieces  # what the input must come in
    packing: Packing | None = None
    whole_outputs: int = 0  # if these are one rank's share: the layer's, which decide the tiles
    group_scales: torch.Tensor | None = None  # of FP8 `values`: float32 [blocks or outputs, groups]

    @property
    def has_blocks(self) -> bool:
        """Whether rows of FP8 `values` share their scales."""
        return self.group_scales is not None and len(self.group_scales) < len(self.values)

    @property
    def outputs(self) -> int:
        return self.packing.outputs if self.packing else len(self.values)

    def tensors(self) -> list[torch.Tensor]:
        """All that grows with the number of weights."""
        by_group = (
            [self.packing.scales, self.packing.zeros] if self.packing else [self.group_scales]
        )
        return [self.values, *(tensor for tensor in by_group if tensor is not None)]


class Operand(NamedTuple):
    pieces: torch.Tensor  # [pieces, rows, hidden_size], largest first
    scale: torch.Tensor | None  # float32 [rows] or [groups, room], which multiplies the pieces' sum
    dtype: torch.dtype  # of the numbers that it stands for

    @property
    def is_aligned(self) -> bool:
        """Bulk copies need rows aligned to 16 bytes."""
        return self.pieces.shape[2] * self.pieces.itemsize % 16 == 0


def exact_weight(weight: torch.Tensor, everywhere: Callable[[bool], bool] = bool) -> Weight:
    """Hold `weight` for float32 inputs, in the fastest form that gives back every bit of it.

    The ranks that share a layer must take one form, so each test of a form goes to `everywhere`.
    """
    values = torch.empty_like(weight, dtype=torch.float16)
    scale = weight.new_empty(len(weight), dtype=torch.float32)
    rows = max(1, 2**25 // weight.shape[1])  # Bounds the float32 temporaries.
    for source, halves, unit in zip(
        weight.split(rows), values.split(rows), scale.split(rows), strict=True
    ):
        # Put each row's largest weight in float16's top octave, leaving the most room below it.
        _, exponent = torch.frexp(source.abs().amax(1).float())
        unit.copy_(((exponent - 16 + 127).clamp(1, 254) << 23).view(torch.float32))
        halves.copy_(source / unit[:, None])
        if not (exact := torch.equal(halves * unit[:, None], source.float())):
            break
    if everywhere(exact):
        return Weight(values, scale, 2)
    narrow = weight.bfloat16()
    exact = everywhere(torch.equal(narrow.to(weight.dtype), weight))
    return Weight(narrow if exact else weight.float(), None, 3)


def empty_operand(like: torch.Tensor, rows: int, hidden_size: int, pieces: Pieces) -> Operand:
    if isinstance(pieces, str):
        groups = -(-hidden_size // FP8_GROUP.value) if pieces == FP8_BY_GROUP.value else 1
        room = rows + -rows % FP8_ROW_UNIT.value  # so that cuBLAS meets few numbers of rows
        codes = like.new_empty((1, room, hidden_size), dtype=torch.float8_e4m3fn)[:, :rows]
        return Operand(codes, like.new_empty((groups, room), dtype=torch.float32), like.dtype)
    dtype = {1: like.dtype, 2: torch.float16, 3: torch.bfloat16}[pieces]
    scale = like.new_empty(rows, dtype=torch.float32) if pieces == 2 else None
    return Operand(
        like.new_empty((pieces, rows, hidden_size), dtype=dtype),
        scale,
        like.dtype if pieces == 1 else torch.float32,
    )


@triton.jit
def load_tile(
    source: tl.tensor, rows: tl.tensor, k: tl.tensor, inputs: tl.tensor, K: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`K` columns of a matrix. `rows` is a vector, or for a bulk copy only the first row."""
    if len(rows.shape) == 0:
        tile = source.load([rows, k])
    else:
        at = source + (rows.to(tl.int64)[:, None] * inputs + tl.arange(0, K)[None, :]) + k
        tile = tl.load(at, k + tl.arange(0, K)[None, :] < inputs, 0.0) if RAGGED else tl.load(at)
    return tile


@triton.jit
def fp8_room(rows: tl.tensor) -> tl.tensor:
    return tl.cdiv(rows, FP8_ROW_UNIT) * FP8_ROW_UNIT


@triton.jit
def _as_fp8(
    x: tl.tensor, scale_ptr: tl.tensor, HIDDEN: tl.constexpr, GROUP: tl.constexpr
) -> tl.tensor:
    """Store a scale for each group, which makes its largest element 448, FP8's largest number."""
    groups = tl.reshape(x, (x.shape[0] // GROUP, GROUP))
    largest, group = tl.maximum(tl.max(tl.abs(groups), 1), 1e-10), tl.arange(0, groups.shape[0])
    at = scale_ptr + group * fp8_room(tl.num_programs(0)) + tl.program_id(0)
    tl.store(at, largest * (1 / 448), group * GROUP < HIDDEN)
    return tl.reshape(groups * tl.div_rn(448.0, largest)[:, None], x.shape).to(tl.float8e4nv)


@triton.jit
def store_operand(
    x: tl.tensor, pieces_ptr: tl.tensor, scale_ptr: tl.tensor, HIDDEN: tl.constexpr,
    PIECES: tl.constexpr, TYPE: tl.constexpr,
) -> None:  # fmt: skip
    """Store the row `x` (float32, zero past `HIDDEN`). The launch has one program for each row.

    `TYPE` is the model's. FP8 is made from a row of that type, so that it gets the same codes when
    it is stored on the way, as it is between ranks or beside a LoRA adapter.
    """
    row, column = tl.program_id(0), tl.arange(0, x.shape[0])
    at = pieces_ptr + row.to(tl.int64) * HIDDEN + column
    plane = tl.num_programs(0).to(tl.int64) * HIDDEN
    if PIECES == 1:
        pieces = (x,)
    elif PIECES == 2:
        scale, inverse = half_scale(tl.max(tl.abs(x)))
        tl.store(scale_ptr + row, scale)
        x *= inverse
        high = x.to(tl.float16)
        pieces = (high, x - high.to(tl.float32))  # type: ignore[assignment]
    elif PIECES == 3:
        pieces = three_bfloats(x)
    else:
        BY_GROUP: tl.constexpr = PIECES == FP8_BY_GROUP and HIDDEN > FP8_GROUP
        GROUP: tl.constexpr = FP8_GROUP if BY_GROUP else x.shape[0]
        pieces = (_as_fp8(x.to(TYPE).to(tl.float32), scale_ptr, HIDDEN, GROUP),)
    for index in tl.static_range(len(pieces)):
        tl.store(at + index * plane, pieces[index], column < HIDDEN)
