/* Linear layers. Weights are stored as panels, [outputs / PANEL][inputs][PANEL], in their own
 * width, and are widened a block at a time. */

/* A weight's format is a `Type`, or one of these. Of two 4-bit codes in a byte, the low one is
 * column n and the high one column n + PANEL / 2. */
enum { INT8 = FLOAT16 + 1, FP8, INT4, FP4 };

enum { ROW_GROUP = 96 }; /* rows that pass over the weights together, while they stay in cache */
enum { SPAN = 16 * BLOCK }; /* Blocks are added up to spans, and then the spans. */

typedef struct {
    const uint8_t *panels;
    int64_t format, inputs, group_size;
    const float *scales; /* [panels][groups][PANEL], or NULL */
    const uint8_t *zeros; /* likewise */
} Weight;

/* Transpose a block at a time. Interleaving an array's halves moves the top bit of each index to
 * the bottom, and is easy to vectorise. Doing that for each bit of the row is a transposition. */
INLINE void pack_panel(char *out, const char *matrix, int64_t rows, int64_t columns, int64_t paired,
                       int bytes) {
    enum { ROW_BITS = 5, HALF = PANEL * BLOCK / 2 };
    _Alignas(64) char turns[ROW_BITS + 1][PANEL * BLOCK * sizeof(float)];
    memset(turns[0], 0, sizeof turns[0]);
    for (int64_t first = 0; first < columns; first += BLOCK) {
        int64_t count = MIN(BLOCK, columns - first);
        for (int64_t n = 0; n < MIN(PANEL, rows); n++) {
            int64_t place = paired ? n % (PANEL / 2) * 2 + n / (PANEL / 2) : n;
            memmove(turns[0] + place * BLOCK * bytes, matrix + (n * columns + first) * bytes,
                    count * bytes);
        }
#pragma GCC unroll 5
        for (int turn = 0; turn < ROW_BITS; turn++)
            for (int64_t i = 0; i < HALF; i++) {
                memcpy(&turns[turn + 1][2 * i * bytes], &turns[turn][i * bytes], bytes);
                memcpy(&turns[turn + 1][(2 * i + 1) * bytes], &turns[turn][(HALF + i) * bytes],
                       bytes);
            }
        memmove(out + first * PANEL * bytes, turns[ROW_BITS], count * PANEL * bytes);
    }
}

/* Lay out [rows][columns] as panels, padded with zeros. An element has 1, 2 or 4 `bytes`. If
 * `paired`, rows n and n + PANEL / 2 lie side by side. */
Status pack(int64_t threads, char *out, const char *matrix, int64_t rows, int64_t columns,
            int64_t bytes, int64_t paired) {
#pragma omp parallel for num_threads(threads) if (rows * columns > 16 * MIN_PARALLEL_ELEMENTS)
    for (int64_t n = 0; n < rows; n += PANEL) {
        int64_t start = n * columns * bytes;
        if (bytes == 1) pack_panel(out + start, matrix + start, rows - n, columns, paired, 1);
        if (bytes == 2) pack_panel(out + start, matrix + start, rows - n, columns, paired, 2);
        if (bytes == 4) pack_panel(out + start, matrix + start, rows - n, columns, paired, 4);
    }
    return OK;
}

/* The 8-bit and 4-bit floats are float16 with fewer bits and a smaller bias. */
INLINE float from_fp8(uint32_t code) {
    return (code & 127) == 127 ? NAN : from_float16((code & 128) << 8 | (code & 127) << 7) * 0x1p8f;
}

INLINE float from_fp4(uint32_t code) {
    return from_float16((code & 8) << 12 | (code & 7) << 9) * 0x1p14f;
}

/* Widen some lines of a panel, each exactly. Their scales are applied to the sums. */
static void expand(float *restrict out, const uint8_t *restrict codes, int64_t format,
                   int64_t terms, const uint8_t *zeros) {
    enum { HALF = PANEL / 2 };
    float zero[PANEL];
    for (int n = 0; n < PANEL; n++) zero[n] = zeros ? zeros[n] : format == INT4 ? 8 : 128;
    if (format == FLOAT16) widen(out, codes, 0, terms * PANEL, FLOAT16);
    if (format == FP8)
        for (int64_t i = 0; i < terms * PANEL; i++) out[i] = from_fp8(codes[i]);
    for (int64_t k = 0; format == INT8 && k < terms; k++)
#pragma omp simd
        for (int n = 0; n < PANEL; n++) out[k * PANEL + n] = codes[k * PANEL + n] - zero[n];
    for (int64_t k = 0; format >= INT4 && k < terms; k++)
#pragma omp simd
        for (int n = 0; n < HALF; n++) {
            int32_t low = codes[k * HALF + n] & 15, high = codes[k * HALF + n] >> 4;
            out[k * PANEL + n] = format == FP4 ? from_fp4(low) : low - zero[n];
            out[k * PANEL + HALF + n] = format == FP4 ? from_fp4(high) : high - zero[HALF + n];
        }
}

/* sums[rows][PANEL] = x @ one panel, where `x` is [blocks][rows][BLOCK]. */
static void multiply_panel(float *sums, const float *x, int64_t rows, Weight w, int64_t panel) {
    _Alignas(64) float totals[ROW_GROUP * PANEL], expanded[BLOCK * PANEL];
    int64_t line_bytes = w.format == FLOAT32 ? 128
                         : w.format < INT8   ? 64
                         : w.format < INT4   ? 32
                                             : 16;
    int64_t group = panel * CEIL_DIV(w.inputs, w.group_size), group_end = w.group_size;
    memset(sums, 0, sizeof(float) * rows * PANEL);
    for (int64_t k = 0, end; k < w.inputs; k = end) {
        if (k == group_end) group++, group_end += w.group_size;
        end = MIN(MIN(w.inputs, group_end), (k / BLOCK + 1) * BLOCK);
        if (k % SPAN == 0) memset(totals, 0, sizeof(float) * rows * PANEL);

        const uint8_t *lines = w.panels + (panel * w.inputs + k) * line_bytes;
        const float *scales = w.scales ? w.scales + group * PANEL : NULL;
        Product product = {totals, x + k / BLOCK * rows * BLOCK + k % BLOCK, lines, scales,
                           end - k};
        if (w.format > BFLOAT16) {
            for (int64_t byte = 0; byte < (end - k) * line_bytes; byte += 64)
                __builtin_prefetch(lines + byte + PREFETCH_BYTES);
            expand(expanded, lines, w.format, end - k, w.zeros ? w.zeros + group * PANEL : NULL);
            product.panel = expanded;
        }
        (w.format == BFLOAT16 ? multiply_bfloat16 : multiply)(product, rows);

        if (end % SPAN == 0 || end == w.inputs)
            for (int64_t i = 0; i < rows * PANEL; i++) sums[i] += totals[i];
    }
}

/* out = (x @ weight) * row_scales + bias. Those two are float32 [outputs], or NULL. */
Status linear(int64_t threads, void *out, const void *x, int64_t type, int64_t rows, int64_t inputs,
              int64_t outputs, const void *panels, int64_t format, int64_t group_size,
              const float *scales, const uint8_t *zeros, const float *row_scales,
              const float *bias) {
    Weight weight = {panels, format, inputs, group_size, scales, zeros};
    int64_t width = CEIL_DIV(inputs, BLOCK) * BLOCK;
    float *blocks = aligned_alloc(64, sizeof(float) * MAX(rows, 1) * width);
    if (!blocks) return OUT_OF_MEMORY;

#pragma omp parallel num_threads(threads) if (rows * inputs * outputs > 16 * MIN_PARALLEL_ELEMENTS)
    {
#pragma omp for
        for (int64_t row = 0; row < rows; row++) {
            int64_t first = row - row % ROW_GROUP, count = MIN(ROW_GROUP, rows - first);
            for (int64_t k = 0; k < inputs; k += BLOCK)
                widen(blocks + first * width + k * count + (row - first) * BLOCK, x,
                      row * inputs + k, MIN(BLOCK, inputs - k), type);
        }
#pragma omp for collapse(2) schedule(guided) nowait
        for (int64_t first = 0; first < rows; first += ROW_GROUP)
            for (int64_t n = 0; n < outputs; n += PANEL) {
                _Alignas(64) float sums[ROW_GROUP][PANEL];
                int64_t count = MIN(ROW_GROUP, rows - first), columns = MIN(PANEL, outputs - n);
                multiply_panel(sums[0], blocks + first * width, count, weight, n / PANEL);
                for (int64_t row = 0; row < count; row++) {
                    for (int i = 0; row_scales && i < columns; i++)
                        sums[row][i] *= row_scales[n + i];
                    for (int i = 0; bias && i < columns; i++) sums[row][i] += bias[n + i];
                    narrow(out, (first + row) * outputs + n, sums[row], columns, type);
                }
            }
    }
    free(blocks);
    return OK;
}
