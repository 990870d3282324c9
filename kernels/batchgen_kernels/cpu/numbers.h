/* Conversions between float32 and the 16-bit types, in a form that compilers vectorise. */

typedef enum { FLOAT32, BFLOAT16, FLOAT16 } Type;

INLINE float float_of(uint32_t bits) {
    float x;
    memcpy(&x, &bits, 4);
    return x;
}

INLINE uint32_t bits_of(float x) {
    uint32_t bits;
    memcpy(&bits, &x, 4);
    return bits;
}

INLINE double double_of(uint64_t bits) {
    double x;
    memcpy(&x, &bits, 8);
    return x;
}

INLINE uint64_t bits_of_double(double x) {
    uint64_t bits;
    memcpy(&bits, &x, 8);
    return bits;
}

INLINE float from_float16(uint32_t half) {
    uint32_t size = half & 0x7fff;
    uint32_t normal = (size << 13) + (112 << 23); /* The exponents' biases differ by 112. */
    uint32_t subnormal = bits_of((float)(int32_t)size * 0x1p-24f);
    uint32_t bits = size < 0x400 ? subnormal : size < 0x7c00 ? normal : normal | 0x7f800000;
    return float_of(bits | (half & 0x8000) << 16);
}

/* Both narrowings round to the nearest, with ties to even. */
INLINE uint16_t to_float16(float x) {
    uint32_t size = bits_of(x) & 0x7fffffff;
    uint32_t normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    uint32_t subnormal = bits_of(float_of(size) + 0.5f) - bits_of(0.5f); /* in units of 2^-24 */
    uint32_t half = size < 113 << 23 ? subnormal : size > 0x7f800000 ? 0x7e00 : MIN(normal, 0x7c00);
    return half | (bits_of(x) >> 16 & 0x8000);
}

INLINE uint16_t to_bfloat16(float x) {
    uint32_t bits = bits_of(x);
    return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

/* Read `count` elements of `array`, from element `start` on. */
INLINE void widen(float *restrict out, const void *restrict array, int64_t start, int64_t count,
                  Type type) {
    if (type == FLOAT32) {
        memcpy(out, (const float *)array + start, sizeof(float) * count);
        return;
    }
    const uint16_t *in = (const uint16_t *)array + start;
    if (type == BFLOAT16)
        for (int64_t i = 0; i < count; i++) out[i] = float_of((uint32_t)in[i] << 16);
    else
        for (int64_t i = 0; i < count; i++) out[i] = from_float16(in[i]);
}

/* Write `count` elements of `array`, from element `start` on. */
INLINE void narrow(void *restrict array, int64_t start, const float *restrict in, int64_t count,
                   Type type) {
    if (type == FLOAT32) {
        memcpy((float *)array + start, in, sizeof(float) * count);
        return;
    }
    uint16_t *out = (uint16_t *)array + start;
    if (type == BFLOAT16)
        for (int64_t i = 0; i < count; i++) out[i] = to_bfloat16(in[i]);
    else
        for (int64_t i = 0; i < count; i++) out[i] = to_float16(in[i]);
}

/* Set `result` to the float64 sum of `term`, an expression in `i`, for i from 0 to `count`.
 * It keeps PARTIAL_SUMS running sums whatever the vector width, so the order is fixed. */
enum { PARTIAL_SUMS = 16 };
#define SUM(result, i, count, term)                                                  \
    do {                                                                             \
        double partial[PARTIAL_SUMS] = {0};                                          \
        int64_t first = 0;                                                           \
        for (; first + PARTIAL_SUMS <= (count); first += PARTIAL_SUMS) {             \
            _Pragma("omp simd") for (int lane = 0; lane < PARTIAL_SUMS; lane++) {    \
                int64_t i = first + lane;                                            \
                partial[lane] += (term);                                             \
            }                                                                        \
        }                                                                            \
        for (int lane = 0; lane < (count) % PARTIAL_SUMS; lane++) {                  \
            int64_t i = first + lane;                                                \
            partial[lane] += (term);                                                 \
        }                                                                            \
        for (int half = PARTIAL_SUMS / 2; half; half /= 2)                           \
            for (int lane = 0; lane < half; lane++) partial[lane] += partial[lane + half]; \
        (result) = partial[0];                                                       \
    } while (0)

/* An integer that sorts as `x` does. The same function of its bits turns it back. */
INLINE int32_t sort_key(uint32_t bits) { return bits ^ ((int32_t)bits >> 31 & 0x7fffffff); }

/* The largest element, or NaN if there is one. */
INLINE float maximum(const float *x, int64_t count) {
    int32_t largest = sort_key(bits_of(-INFINITY)), has_nan = 0;
    for (int64_t i = 0; i < count; i++) {
        int32_t key = sort_key(bits_of(x[i]));
        has_nan |= x[i] != x[i];
        largest = MAX(largest, key);
    }
    return has_nan ? NAN : float_of(sort_key(largest));
}
