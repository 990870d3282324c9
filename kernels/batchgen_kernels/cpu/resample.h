/* Resizing an image along one axis, in integers. `models/vision/resizing.py` makes the weights.
 *
 * A pixel is 4 bytes. Output line i is a weighted sum of `taps` input lines, from `firsts[i]` on.
 * Images are prepared on many threads at once, so these kernels start none.
 */
enum { WEIGHT_BITS = 22, RUN_PIXELS = 16, RUN_BYTES = 4 * RUN_PIXELS };

/* `count` bytes of one output line. The input's lines are `stride` bytes apart. */
INLINE void blend(uint8_t *restrict out, const uint8_t *restrict in, int64_t stride,
                  const int32_t *weights, int64_t taps, int64_t count) {
    int32_t sums[RUN_BYTES];
    for (int64_t i = 0; i < count; i++) sums[i] = 1 << (WEIGHT_BITS - 1);
    for (int64_t tap = 0; tap < taps; tap++)
        for (int64_t i = 0; i < count; i++) sums[i] += weights[tap] * in[tap * stride + i];
    for (int64_t i = 0; i < count; i++) out[i] = MIN(MAX(sums[i] >> WEIGHT_BITS, 0), 255);
}

static int taps_are_inside(const int32_t *firsts, int64_t outputs, int64_t taps, int64_t inputs) {
    for (int64_t i = 0; i < outputs; i++)
        if (firsts[i] < 0 || firsts[i] + taps > inputs) return 0;
    return 1;
}

Status resize_height(int64_t threads, uint8_t *out, const uint8_t *in, int64_t height,
                     int64_t width, int64_t new_height, const int32_t *firsts,
                     const int32_t *weights, int64_t taps) {
    if (!taps_are_inside(firsts, new_height, taps, height)) return BAD_INDEX;
    int64_t line = 4 * width, whole = line / RUN_BYTES * RUN_BYTES;
    for (int64_t y = 0; y < new_height; y++, out += line, weights += taps) {
        const uint8_t *from = in + firsts[y] * line;
        for (int64_t x = 0; x < whole; x += RUN_BYTES)
            blend(out + x, from + x, line, weights, taps, RUN_BYTES);
        blend(out + whole, from + whole, line, weights, taps, line - whole);
    }
    return OK;
}

/* A strip of rows is turned on its side, so that a vector's lanes share their weight. */
Status resize_width(int64_t threads, uint32_t *out, const uint32_t *in, int64_t height,
                    int64_t width, int64_t new_width, const int32_t *firsts,
                    const int32_t *weights, int64_t taps) {
    if (!taps_are_inside(firsts, new_width, taps, width)) return BAD_INDEX;
    uint32_t(*strip)[RUN_PIXELS] = calloc(width + new_width, RUN_BYTES);
    if (!strip) return OUT_OF_MEMORY;
    uint32_t(*resized)[RUN_PIXELS] = strip + width;
    for (int64_t top = 0; top < height; top += RUN_PIXELS) {
        int64_t rows = MIN(RUN_PIXELS, height - top);
        for (int64_t left = 0; left < width; left += RUN_BYTES)
            for (int64_t y = 0; y < rows; y++)
                for (int64_t x = left; x < MIN(left + RUN_BYTES, width); x++)
                    strip[x][y] = in[(top + y) * width + x];
        for (int64_t x = 0; x < new_width; x++)
            blend((uint8_t *)resized[x], (uint8_t *)strip[firsts[x]], RUN_BYTES,
                  weights + x * taps, taps, RUN_BYTES);
        for (int64_t left = 0; left < new_width; left += RUN_BYTES)
            for (int64_t y = 0; y < rows; y++)
                for (int64_t x = left; x < MIN(left + RUN_BYTES, new_width); x++)
                    out[(top + y) * new_width + x] = resized[x][y];
    }
    free(strip);
    return OK;
}
