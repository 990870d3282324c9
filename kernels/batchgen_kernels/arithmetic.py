"""Pieces of arithmetic whose rounding is the same in every kernel and for every tile shape."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

# `three_bfloats` for two numbers at once. Triton would round them singly, on a much slower unit.
_CUT = tl.constexpr("""{
    .reg .b32 a, b, a_part, b_part;
    mov.b32 a, $3;                   mov.b32 b, $4;
    cvt.rn.bf16x2.f32 $0, b, a;
    shl.b32 a_part, $0, 16;          and.b32 b_part, $0, 0xffff0000;
    sub.rn.f32 a, a, a_part;         sub.rn.f32 b, b, b_part;
    cvt.rn.bf16x2.f32 $1, b, a;
    shl.b32 a_part, $1, 16;          and.b32 b_part, $1, 0xffff0000;
    sub.rn.f32 a, a, a_part;         sub.rn.f32 b, b, b_part;
    cvt.rn.bf16x2.f32 $2, b, a;
}""")


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, start: tl.tensor = None) -> tl.tensor:
    """`start + a @ b` on tensor cores: 16-bit operands, float32 sum."""
    if INTERPRETED:  # The interpreter would multiply the bit patterns of bfloat16 numbers.
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, start)


@triton.jit
def three_bfloats(x: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Cut float32's 24 significant bits into three bfloat16 pieces that add up to `x` exactly."""
    if INTERPRETED:
        high = x.to(tl.bfloat16)
        rest = x - high.to(tl.float32)
        middle = rest.to(tl.bfloat16)
        low = (rest - middle.to(tl.float32)).to(tl.bfloat16)
    else:
        high, middle, low = tl.inline_asm_elementwise(
            _CUT, "=r,=r,=r,r,r", [x], (tl.bfloat16, tl.bfloat16, tl.bfloat16), True, 2
        )
    return high, middle, low


@triton.jit
def dot_pieces(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    """The float32 product of two results of `three_bfloats`, smallest terms first.

    Three of the nine terms lie below float32's last bit and are left out.
    """
    total = dot(a[1], b[1])
    total = dot(a[2], b[0], total)
    total = dot(a[0], b[2], total)
    total = dot(a[1], b[0], total)
    total = dot(a[0], b[1], total)
    return dot(a[0], b[0], total)


@triton.jit
def half_scale(largest: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The power of two that divides `largest` into [2^14, 2^15), and its inverse."""
    exponent = tl.maximum(largest.to(tl.int32, bitcast=True) >> 23, 15)  # with float32's bias
    scale, inverse = exponent - 14, 2 * 127 + 14 - exponent
    return (scale << 23).to(tl.float32, bitcast=True), (inverse << 23).to(tl.float32, bitcast=True)


@triton.jit
def halves(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Cut rows that `half_scale` has scaled into float16 `high` and `low`.

    Their sum is `x` to one part in 2^23, or to 2^-39 of the row's largest element if that is more.
    """
    high = x.to(tl.float16)
    return high, (x - high.to(tl.float32)).to(tl.float16)


@triton.jit
def two_halves(x: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Rows as `(high + low) * scale`, with a `half_scale` for each."""
    scale, inverse = half_scale(tl.max(tl.abs(x), 1))
    high, low = halves(x * inverse[:, None])
    return high, low, scale


@triton.jit
def dot_halves(a: tl.tensor, a_low: tl.tensor, b: tl.tensor, b_low: tl.tensor) -> tl.tensor:
    """The product of two results of `two_halves`, unscaled. The lows' own product is negligible."""
    return dot(a, b, dot(a, b_low, dot(a_low, b)))


@triton.jit
def ordered_sum(x: tl.tensor) -> tl.tensor:
    """Sum each row of `x` as a balanced tree of neighbours.

    `tl.sum` adds in an order that follows the tile's layout over threads. A sum of two terms has
    only one order.
    """
    for _ in tl.static_range(8):
        if x.shape[1] > 1:
            x = tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)), 2)
    return tl.reshape(x, (x.shape[0],))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """To float32's precision. Near zero `1 - 2 / (exp(2x) + 1)` cancels, so use a Padé form."""
    square = x * x
    near = x - x * square * (315.0 + 14.0 * square) / (945.0 + square * (420.0 + 15.0 * square))
    far = 1.0 - 2.0 / (tl.exp(2.0 * tl.minimum(tl.abs(x), 20.0)) + 1.0)
    return tl.where(tl.abs(x) >= 0.8, tl.where(x < 0, -far, far), near)
