"""The FP8 cache: a plain cache of *codes*, with one scale for each key head's keys or values.

A code is a number divided by its scale, as the nearest FP8 (e4m3) up to 448. Attention widens codes
to float16, which is exact, and multiplies those.

Codes are read in 16-bit *words* of two, and a tile so comes as its even and its odd columns. Given
bytes, Triton would hand a decoding step's terms to the tensor cores in another order than a
prompt's, and would load values from shared memory one by one.
"""

import triton
import triton.language as tl

from batchgen_kernels.arithmetic import INTERPRETED

# Widen the bytes that $2 picks from two words.
_WIDEN = tl.constexpr("""{
    .reg .b32 bytes;
    .reg .b16 pair;
    prmt.b32 bytes, $1, 0, $2;
    cvt.u16.u32 pair, bytes;
    cvt.rn.f16x2.e4m3x2 $0, pair;
}""")


@triton.constexpr_function
def is_fp8(pointer_type: tl.dtype) -> bool:
    return bool(pointer_type.element_ty == tl.float8e4nv)


@triton.jit
def head_scale(scales_ptr: tl.tensor, kv_head: tl.tensor) -> tl.tensor:
    return 1.0 if scales_ptr is None else tl.load(scales_ptr + kv_head)


@triton.jit
def codes(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """A finite number saturates. One that has overflowed already must stay noticeable, as NaN."""
    return tl.where(tl.abs(x) < float("inf"), tl.div_rn(x, scale), float("nan")).to(tl.float8e4nv)


@triton.jit
def widen(words: tl.tensor, BYTE: tl.constexpr) -> tl.tensor:
    """The first or the second code of each word, as float16."""
    if INTERPRETED:
        wide = (words >> 8 * BYTE).to(tl.uint8).to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        picked = tl.full(words.shape, 0x31 if BYTE else 0x20, tl.int32)
        wide = tl.inline_asm_elementwise(_WIDEN, "=r,r,r,r", [words, picked], tl.float16, True, 2)
    return wide


@triton.jit
def even_and_odd(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The columns of `x`, as words part them."""
    return tl.split(x.reshape(x.shape[0], x.shape[1] // 2, 2))  # type: ignore[no-any-return]
