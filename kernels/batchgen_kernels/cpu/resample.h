/* Resizing an image along one axis, in integers. `models/vision/resizing.py` makes the weights.
 *
 * A pixel is a word, with red in its lowest byte. Output line i is a weighted sum of `taps` input
 * lines, from `firsts[i]` on.
 * Images are prepared on many threads at once, so these kernels start none.
 */
enum { WEIGHT_BITS = 22, RUN = 16 };

INLINE uint32_t to_byte(int32_t sum) { return MIN(MAX(sum >> WEIGHT_BITS, 0), 255); }

/* Up to RUN pixels of one output line. The input's lines are `stride` pixels apart. */
INLINE void blend(uint32_t *restrict out, const uint32_t *restrict in, int64_t stride,
                  const int32_t *weights, int64_t taps, int64_t count) {
    int32_t red[RUN], green[RUN], blue[RUN];
    for (int i = 0; i < RUN; i++) red[i] = green[i] = blue[i] = 1 << (WEIGHT_BITS - 1);
    for (int64_t tap = 0; tap < taps; tap++, in += stride)
#pragma omp simd
        for (int64_t i = 0; i < count; i++) {
            red[i] += weights[tap] * (int32_t)(in[i] & 255);
            green[i] += weights[tap] * (int32_t)(in[i] >> 8 & 255);
            blue[i] += weights[tap] * (int32_t)(in[i] >> 16 & 255);
        }
#pragma omp simd
    for (int64_t i = 0; i < count; i++)
        out[i] = to_byte(red[i]) | to_byte(green[i]) << 8 | to_byte(blue[i]) << 16;
}

/* A square of RUN by RUN pixels, transposed as in `pack_panel`. */
INLINE void turn_square(uint32_t *restrict out, int64_t out_stride, const uint32_t *restrict in,
                        int64_t in_stride, int64_t rows, int64_t columns) {
    enum { ROW_BITS = 4, HALF = RUN * RUN / 2 };
    if (rows < RUN || columns < RUN) {
        for (int64_t y = 0; y < rows; y++)
            for (int64_t x = 0; x < columns; x++) out[x * out_stride + y] = in[y * in_stride + x];
        return;
    }
    _Alignas(64) uint32_t turns[ROW_BITS + 1][RUN * RUN];
    for (int y = 0; y < RUN; y++) memcpy(turns[0] + y * RUN, in + y * in_stride, 4 * RUN);
#pragma GCC unroll 4
    for (int turn = 0; turn < ROW_BITS; turn++)
        for (int i = 0; i < HALF; i++) {
            turns[turn + 1][2 * i] = turns[turn][i];
            turns[turn + 1][2 * i + 1] = turns[turn][HALF + i];
        }
    for (int x = 0; x < RUN; x++) memcpy(out + x * out_stride, turns[ROW_BITS] + x * RUN, 4 * RUN);
}

static int taps_are_inside(const int32_t *firsts, int64_t outputs, int64_t taps, int64_t inputs) {
    for (int64_t i = 0; i < outputs; i++)
        if (firsts[i] < 0 || firsts[i] + taps > inputs) return 0;
    return 1;
}

Status resize_height(int64_t threads, uint32_t *out, const uint32_t *in, int64_t height,
                     int64_t width, int64_t new_height, const int32_t *firsts,
                     const int32_t *weights, int64_t taps) {
    if (!taps_are_inside(firsts, new_height, taps, height)) return BAD_INDEX;
    int64_t whole = width / RUN * RUN;
    for (int64_t y = 0; y < new_height; y++, out += width, weights += taps) {
        const uint32_t *from = in + firsts[y] * width;
        for (int64_t x = 0; x < whole; x += RUN)
            blend(out + x, from + x, width, weights, taps, RUN);
        blend(out + whole, from + whole, width, weights, taps, width - whole);
    }
    return OK;
}

/* A strip of rows is turned on its side, so that a vector's lanes share their weight. */
Status resize_width(int64_t threads, uint32_t *out, const uint32_t *in, int64_t height,
                    int64_t width, int64_t new_width, const int32_t *firsts,
                    const int32_t *weights, int64_t taps) {
    if (!taps_are_inside(firsts, new_width, taps, width)) return BAD_INDEX;
    uint32_t(*strip)[RUN] = aligned_alloc(64, width * sizeof *strip);
    _Alignas(64) uint32_t square[RUN][RUN];
    if (!strip) return OUT_OF_MEMORY;
    memset(strip, 0, width * sizeof *strip);
    for (int64_t top = 0; top < height; top += RUN) {
        int64_t rows = MIN(RUN, height - top);
        for (int64_t x = 0; x < width; x += RUN)
            turn_square(strip[x], RUN, in + top * width + x, width, rows, MIN(RUN, width - x));
        for (int64_t left = 0; left < new_width; left += RUN) {
            int64_t columns = MIN(RUN, new_width - left);
            for (int64_t x = left; x < left + columns; x++)
                blend(square[x - left], strip[firsts[x]], RUN, weights + x * taps, taps, RUN);
            turn_square(out + top * new_width + left, new_width, square[0], RUN, columns, rows);
        }
    }
    free(strip);
    return OK;
}

/* From in[rows][side][columns][side] to out[rows][columns][3][side][side]. */
Status cut_tiles(int64_t threads, uint8_t *restrict out, const uint32_t *restrict in, int64_t rows,
                 int64_t columns, int64_t side) {
    for (int64_t y = 0; y < rows * side; y++)
        for (int64_t column = 0; column < columns; column++, in += side)
            for (int channel = 0; channel < 3; channel++) {
                int64_t plane = (y / side * columns + column) * 3 + channel;
                uint8_t *line = out + (plane * side + y % side) * side;
                for (int64_t x = 0; x < side; x++) line[x] = in[x] >> 8 * channel;
            }
    return OK;
}
