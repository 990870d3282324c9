/* An encoder's attention, with no window and no bias: every token sees its whole sequence.
 *
 * A vector's lanes hold PANEL queries, so the softmax needs no sum across lanes. Keys are taken a
 * block at a time from the sequence's start, with a running softmax in float32.
 */

/* A row of `Packed.blocks`. Its BLOCK tokens serve as queries, and as keys. */
typedef struct {
    int32_t first_token, length, first_row;
} TokenBlock;

#define MIN_LOG2_WEIGHT -100.0f /* Smaller weights become zero, as subnormal numbers are slow. */

/* 2^x for x <= 0. With x = n + r, it is 2^n times a series in r ln 2. */
INLINE floats power_of_two(floats x) {
    static const float series[] = {1.525273380e-5f, 1.540353039e-4f, 1.333355815e-3f,
                                   9.618129108e-3f, 5.550410866e-2f, 2.402265070e-1f,
                                   6.931471806e-1f, 1};
    words is_kept = ~(words)(x < MIN_LOG2_WEIGHT); /* NaN is kept. */
    x = (floats)((words)x & is_kept);
    floats rounded = x + 0x1.8p23f; /* It has n in its low bits. */
    floats r = x - (rounded - 0x1.8p23f), sum = series[0] - (floats){0};
#pragma GCC unroll 8
    for (int i = 1; i < 8; i++) sum = FMA(sum, r, series[i] - (floats){0});
    return sum * (floats)(((words)rounded + 127) << 23 & is_kept);
}

/* Turn products[keys][PANEL] into weights. What earlier keys added to `sums` shrinks to match. */
static void weigh_block(float *restrict products, int64_t keys, float scale, float *restrict tops,
                        float *restrict totals, float *restrict sums, int64_t size) {
    for (int lane = 0; lane < PANEL; lane += LANES) {
        floats old_top = *(floats *)(tops + lane), top = old_top;
        for (int64_t key = 0; key < keys; key++) {
            floats product = *(floats *)(products + key * PANEL + lane);
            words is_higher = (words)(product > top);
            top = (floats)(((words)product & is_higher) | ((words)top & ~is_higher));
        }
        floats shrink = power_of_two((old_top - top) * scale), total = {0};
        for (int64_t key = 0; key < keys; key++) {
            floats *at = (floats *)(products + key * PANEL + lane);
            total += *at = power_of_two((*at - top) * scale);
        }
        *(floats *)(tops + lane) = top;
        *(floats *)(totals + lane) = FMA(*(floats *)(totals + lane), shrink, total);
        for (int64_t d = 0; d < size; d++) *(floats *)(sums + d * PANEL + lane) *= shrink;
    }
}

/* One head's block of keys and values, as the left-hand matrices of `multiply`: the keys as
 * [padded / BLOCK][BLOCK keys][BLOCK], and then the values as [size][BLOCK keys]. */
static void arrange_block(float *out, const float *k, const float *v, int64_t stride, int64_t keys,
                          int64_t size, int64_t padded) {
    for (int64_t key = 0; key < keys; key++) {
        for (int64_t d = 0; d < size; d += BLOCK)
            widen(out + (d + key) * BLOCK, k, key * stride + d, MIN(BLOCK, size - d), FLOAT32);
        for (int64_t d = 0; d < size; d++) out[(padded + d) * BLOCK + key] = v[key * stride + d];
    }
}

/* `count` queries of one head, over the `length` keys that are `arranged`. */
static void attend_panel(float *out, const float *q, int64_t width, int64_t count,
                         const float *arranged, int64_t length, int64_t size, int64_t padded) {
    _Alignas(64) float queries[size][PANEL], sums[size][PANEL], products[BLOCK][PANEL];
    _Alignas(64) float tops[PANEL], totals[PANEL] = {0};
    float scale = M_LOG2E / sqrt(size);
    memset(queries, 0, sizeof queries);
    memset(sums, 0, sizeof sums);
    for (int r = 0; r < PANEL; r++) tops[r] = -FLT_MAX;
    for (int64_t r = 0; r < count; r++)
        for (int64_t d = 0; d < size; d++) queries[d][r] = q[r * 3 * width + d];

    for (int64_t first = 0; first < length; first += BLOCK, arranged += (padded + size) * BLOCK) {
        int64_t keys = MIN(BLOCK, length - first);
        memset(products, 0, sizeof products);
        for (int64_t d = 0; d < size; d += PANEL) { /* Short chains: exp magnifies their error. */
            const float *k = arranged + d / BLOCK * BLOCK * BLOCK + d % BLOCK;
            multiply((Product){products[0], k, queries[d], NULL, MIN(PANEL, size - d)}, keys);
        }
        weigh_block(products[0], keys, scale, tops, totals, sums[0], size);
        multiply((Product){sums[0], arranged + padded * BLOCK, products, NULL, keys}, size);
    }
    for (int64_t r = 0; r < count; r++)
        for (int64_t d = 0; d < size; d++) out[r * width + d] = sums[d][r] / totals[r];
}

/* From qkv[tokens][3][heads][size] to out[tokens][heads][size]. Blocks must be in order. */
Status attend_bidirectional(int64_t threads, float *out, const float *qkv, int64_t tokens,
                            int64_t heads, int64_t size, const TokenBlock *blocks, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        TokenBlock b = blocks[i];
        int64_t first = i - b.first_row / BLOCK;
        if (b.first_token < 0 || b.length > tokens - b.first_token || b.first_row < 0 ||
            b.first_row >= b.length || first < 0 || first + CEIL_DIV(b.length, BLOCK) > count)
            return BAD_INDEX;
    }
    int64_t width = heads * size, padded = CEIL_DIV(size, BLOCK) * BLOCK;
    int64_t each = (padded + size) * BLOCK;
    float *arranged = aligned_alloc(64, sizeof(float) * heads * MAX(count, 1) * each);
    if (!arranged) return OUT_OF_MEMORY;

#pragma omp parallel num_threads(threads)
    {
#pragma omp for collapse(2)
        for (int64_t i = 0; i < count; i++)
            for (int64_t head = 0; head < heads; head++) {
                TokenBlock b = blocks[i];
                int64_t token = b.first_token + b.first_row;
                const float *k = qkv + (3 * token + 1) * width + head * size;
                arrange_block(arranged + (head * count + i) * each, k, k + width, 3 * width,
                              MIN(BLOCK, b.length - b.first_row), size, padded);
            }
#pragma omp for collapse(2) schedule(guided)
        for (int64_t head = 0; head < heads; head++)
            for (int64_t i = 0; i < count; i++) {
                TokenBlock b = blocks[i];
                const float *own = arranged + (head * count + i - b.first_row / BLOCK) * each;
                int64_t end = MIN(b.first_row + BLOCK, b.length);
                for (int64_t row = b.first_row; row < end; row += PANEL) {
                    int64_t at = (b.first_token + row) * width;
                    attend_panel(out + at + head * size, qkv + 3 * at + head * size, width,
                                 MIN(PANEL, end - row), own, b.length, size, padded);
                }
            }
    }
    free(arranged);
    return OK;
}
