/* The matrix product that linear layers and attention are made of. No other file depends on the
 * instruction set.
 *
 * Each output is one chain of fused multiply-adds over at most BLOCK terms. Short chains keep the
 * rounding error small.
 */

enum { PANEL = 32 }; /* columns of the right-hand matrix that are stored together */
enum { BLOCK = 64 }; /* terms, and the distance between rows of the left-hand matrix */

/* TILE_ROWS rows of two vectors of sums fill the registers. */
#if defined(ISA_avx512)
#include <immintrin.h>
enum { LANES = 16, TILE_ROWS = 12 };
#define FMA _mm512_fmadd_ps
#elif defined(ISA_avx2)
#include <immintrin.h>
enum { LANES = 8, TILE_ROWS = 6 };
#define FMA _mm256_fmadd_ps
#elif defined(ISA_neon)
#include <arm_neon.h>
enum { LANES = 4, TILE_ROWS = 12 };
#define FMA(a, b, c) vfmaq_f32(c, a, b)
#else
enum { LANES = 2, TILE_ROWS = 2 };
#define FMA emulated_fma
#endif

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#ifdef ISA_generic
typedef double doubles __attribute__((vector_size(8 * LANES)));
typedef uint64_t longs __attribute__((vector_size(8 * LANES)));

/* The product is exact in float64. Rounding the sum to odd there makes the second rounding, to
 * float32, give what a single one would. */
INLINE floats emulated_fma(floats a, floats b, floats c) {
    doubles product = __builtin_convertvector(a, doubles) * __builtin_convertvector(b, doubles);
    doubles addend = __builtin_convertvector(c, doubles);
    doubles sum = product + addend;
    doubles added = sum - product;
    doubles error = (product - (sum - added)) + (addend - added);
    longs inexact = (longs)(error * error > 0) >> 63;
    longs overshot = ((longs)sum ^ (longs)error) >> 63 & inexact;
    return __builtin_convertvector((doubles)(((longs)sum - overshot) | inexact), floats);
}
#endif

/* totals += scales * (x @ panel), with no scales if they are NULL. `panel` is [terms][PANEL]. */
typedef struct {
    float *totals; /* [rows][PANEL] */
    const float *x; /* [rows][BLOCK] */
    const void *panel;
    const float *scales; /* [PANEL] */
    int64_t terms;
} Product;

enum { PREFETCH_BYTES = 4096 }; /* how far ahead weights are fetched from memory */

/* `rows`, `type` and `is_narrow` are constants wherever this is inlined, so the sums stay in
 * registers. A narrow product has only the first LANES columns.
 * In a bfloat16 panel, a 32-bit word holds columns n and n + PANEL / 2. */
INLINE void multiply_tile(Product p, int64_t first_row, int rows, Type type, int is_narrow) {
    const float *x = p.x + first_row * BLOCK;
    int stride = type == BFLOAT16 ? PANEL / 2 : PANEL;
    for (int column = 0; column < (is_narrow ? LANES : PANEL / 2); column += LANES) {
        floats sums[TILE_ROWS][2];
#pragma GCC unroll 12
        for (int row = 0; row < rows; row++) sums[row][0] = sums[row][1] = (floats){0};
        for (int64_t k = 0; k < p.terms; k++) {
            const float *at = (const float *)p.panel + k * stride + column;
            __builtin_prefetch((const char *)at + PREFETCH_BYTES);
            floats low = type == BFLOAT16 ? (floats)(*(words *)at << 16) : *(floats *)at;
            floats high =
                type == BFLOAT16 ? (floats)(*(words *)at >> 16 << 16) : *(floats *)(at + PANEL / 2);
#pragma GCC unroll 12
            for (int row = 0; row < rows; row++) {
                floats factor = x[row * BLOCK + k] - (floats){0}; /* in every lane */
                sums[row][0] = FMA(factor, low, sums[row][0]);
                sums[row][1] = FMA(factor, high, sums[row][1]);
            }
        }
#pragma GCC unroll 24
        for (int i = 0; i < 2 * rows; i += 1 + is_narrow) {
            int at = i % 2 * PANEL / 2 + column;
            floats sum = sums[i / 2][i % 2];
            floats *total = (floats *)(p.totals + (first_row + i / 2) * PANEL + at);
            if (p.scales)
                *total = FMA(sum, *(floats *)(p.scales + at), *total);
            else
                *total += sum;
        }
    }
}

INLINE void multiply_rows(Product p, int64_t rows, Type type, int is_narrow) {
    int64_t row = 0;
    for (; row + TILE_ROWS <= rows; row += TILE_ROWS)
        multiply_tile(p, row, TILE_ROWS, type, is_narrow);
#pragma GCC unroll 12
    for (int rest = 1; rest < TILE_ROWS; rest++) /* One tile, so that it is fetching all the time. */
        if (rows - row == rest) multiply_tile(p, row, rest, type, is_narrow);
}

static void multiply(Product p, int64_t rows) { multiply_rows(p, rows, FLOAT32, 0); }
static void multiply_narrow(Product p, int64_t rows) { multiply_rows(p, rows, FLOAT32, 1); }
static void multiply_bfloat16(Product p, int64_t rows) { multiply_rows(p, rows, BFLOAT16, 0); }
