"""Expand a tile of codes into the 16-bit numbers that they stand for. Nothing here rounds.

See `packing` for the layout. Conversion instructions are slow, so codes are moved into a float's
bits instead, two at a time:

    an integer c    goes in the mantissa of 1024 (float16) or 128 (bfloat16), where the last bit is
                    worth 1. Subtracting that number and the zero leaves c - zero.
    a small float   keeps its sign, exponent and mantissa in their places. Multiplying by a power
                    of two then makes up for the larger bias of the exponent.

Triton expands a tile in the registers that tensor cores read only if it is computed from loads and
constants alone. Anything else, even a row's number, sends the tile through shared memory.

`persistent_linear` calls this from Gluon, where a new tensor needs a layout. So none is made here.
"""

import triton
import triton.language as tl

from batchgen_kernels.arithmetic import INTERPRETED


@triton.constexpr_function
def _move_instructions(shift: int, mask: int) -> str:
    move = f"shl.b32 t, $1, {shift};" if shift >= 0 else f"shr.b32 t, $1, {-shift};"
    return f"{{ .reg .b32 t; {move} lop3.b32 $0, t, {mask * 0x10001:#x}, $2, 0xea; }}"


@triton.jit
def _moved(
    words: tl.tensor, FROM: tl.constexpr, TO: tl.constexpr, WIDTH: tl.constexpr, into: tl.tensor
) -> tl.tensor:
    """`into`, with `WIDTH` bits of each word from bit `FROM` set at bit `TO`."""
    if INTERPRETED:
        moved = (((words.to(tl.int32) >> FROM) & (2**WIDTH - 1)) << TO).to(tl.int16) | into
    else:  # Two words share a register. 0xea is the truth table of `a & b | c`.
        moved = tl.inline_asm_elementwise(
            _move_instructions(TO - FROM, (2**WIDTH - 1) << TO),
            "=r,r,r", [words, into], tl.int16, True, 2,
        )  # fmt: skip
    return moved


@triton.jit
def _number(bits: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    if INTERPRETED and tl.bfloat16 == TYPE:  # The interpreter has no arithmetic on bfloat16.
        number = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        number = bits.to(TYPE, bitcast=True)
    return number


@triton.jit
def _narrow(x: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """A float32 vector that `TYPE` holds exactly, as a column."""
    if not (INTERPRETED and tl.bfloat16 == TYPE):
        x = x.to(TYPE)
    return x[:, None]


@triton.jit
def _plane(
    words: tl.tensor, zeros: tl.tensor, INDEX: tl.constexpr, KIND: tl.constexpr, TYPE: tl.constexpr
) -> tl.tensor:
    """The numbers of one plane, less their float32 `zeros`."""
    HALF: tl.constexpr = tl.float16 == TYPE
    MANTISSA: tl.constexpr = 10 if HALF else 7
    BIAS: tl.constexpr = 15 if HALF else 127
    BITS: tl.constexpr = 8 if KIND == "int8" or KIND == "fp8" else 4
    if KIND == "fp8" or KIND == "fp4":
        OWN_MANTISSA: tl.constexpr = 3 if KIND == "fp8" else 1
        OWN_BIAS: tl.constexpr = 7 if KIND == "fp8" else 1
        sign = _moved(words, BITS * INDEX + BITS - 1, 15, 1, tl.cast(0, tl.int16))
        bits = _moved(words, BITS * INDEX, MANTISSA - OWN_MANTISSA, BITS - 1, sign)
        plane = _number(bits, TYPE)
        plane *= tl.cast(2.0 ** (BIAS - OWN_BIAS), plane.dtype)
    else:
        base = tl.cast((BIAS + MANTISSA) << MANTISSA, tl.int16)
        if BITS <= MANTISSA:
            raised = _number(_moved(words, BITS * INDEX, 0, BITS, base), TYPE)
            plane = raised - _narrow(zeros + 2**MANTISSA, TYPE)
        else:  # The eighth bit falls in bfloat16's exponent. Alone, it turns 128 into 256.
            low = _number(_moved(words, 8 * INDEX, 0, 7, base), TYPE)
            top = _number(_moved(words, 8 * INDEX + 7, 7, 1, base), TYPE)
            plane = (low - tl.cast(256.0, low.dtype)) + (top - _narrow(zeros, TYPE))
    return plane


@triton.jit
def _bytes_at(
    pointer: tl.tensor, step: tl.tensor, own: tl.tensor, height: tl.tensor, EACH: tl.constexpr
) -> tl.tensor:
    """int32 that begin with the `EACH` bytes of rows `own`. See `packing._in_words`."""
    words = pointer.to(tl.pointer_type(tl.int32))
    word = tl.load(words + 4 + step * tl.cdiv(height * EACH, 4) + own * EACH // 4)
    return word if EACH == 4 else word >> tl.load(words + own * EACH % 4)


@triton.jit
def group_scales(scales_ptr: tl.tensor, index: tl.tensor) -> tl.tensor:
    """`scales_ptr[index]` as float32. Only reads of four bytes can be made ahead."""
    EACH: tl.constexpr = 32 // scales_ptr.dtype.element_ty.primitive_bitwidth
    bits = tl.load(scales_ptr.to(tl.pointer_type(tl.int32)) + index // EACH) >> (index % EACH * 16)
    if scales_ptr.dtype.element_ty == tl.float16:
        scales = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif scales_ptr.dtype.element_ty == tl.bfloat16:
        scales = (bits << 16).to(tl.float32, bitcast=True)
    else:
        scales = bits.to(tl.float32, bitcast=True)
    return scales


@triton.jit
def _byte_scale(
    scales: tl.tensor, PLANE: tl.constexpr, GROUP: tl.constexpr, TYPE: tl.constexpr
) -> tl.tensor:
    """A plane of 16 codes has its own byte in E4M3, or shares the high byte of a float16."""
    byte = scales >> (PLANE * 16 // GROUP * 8)
    bits = (byte & 127) << 7 | (byte & 128) << 8 if GROUP == 16 else byte << 8
    scale = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    return _narrow(scale * 256 if GROUP == 16 else scale, TYPE)


@triton.jit
def beside(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """This moves no data: it only names a thread's registers anew."""
    both = tl.permute(tl.join(left, right), (0, 2, 1))
    return tl.reshape(both, (left.shape[0], 2 * left.shape[1]))


@triton.jit
def expanded(
    words: tl.tensor, scales_ptr: tl.tensor, zeros_ptr: tl.tensor, own: tl.tensor,
    height: tl.tensor, k: tl.tensor, KIND: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr,
    TYPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[N, K], from the step at column `k` of rows `own`. Only scales of one byte are applied."""
    if zeros_ptr is None:
        zeros = (0 * own + (8 if KIND == "int4" else 128)).to(tl.float32)
    else:
        zeros = (_bytes_at(zeros_ptr, k // GROUP, own, height, 1) & 255).to(tl.float32)
    a, b = _plane(words, zeros, 0, KIND, TYPE), _plane(words, zeros, 1, KIND, TYPE)
    if KIND == "int8" or KIND == "fp8":
        tile = beside(a, b)
    else:
        c, d = _plane(words, zeros, 2, KIND, TYPE), _plane(words, zeros, 3, KIND, TYPE)
        if GROUP < K and KIND == "fp4":
            scales = _bytes_at(scales_ptr, k // K, own, height, K // GROUP)
            a, b = a * _byte_scale(scales, 0, GROUP, TYPE), b * _byte_scale(scales, 1, GROUP, TYPE)
            c, d = c * _byte_scale(scales, 2, GROUP, TYPE), d * _byte_scale(scales, 3, GROUP, TYPE)
        tile = beside(beside(a, b), beside(c, d))
    return tile
