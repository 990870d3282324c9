/* Paged causal attention.
 *
 * A *row* is one query head of one token. A *tile* is up to PANEL rows that share a sequence and a
 * key head. It takes that sequence's pages from left to right, with a running softmax. A key that
 * a row must not see adds exactly zero, so the row's bits do not depend on its tile.
 */

enum { PAGE = BLOCK };
#define MIN_LOG_WEIGHT -80.0 /* Smaller weights become zero, as subnormal numbers are slow. */

typedef struct {
    const void *q, *keys, *values;
    void *out;
    int64_t type, heads, key_heads, size, window;
    int64_t value_size; /* Values lie `size` apart, like keys, but only this much of each is read. */
    double scale, soft_cap;
    const float *alibi, *sinks;
} Attention;

/* A sequence's tokens in this step, and one tile of them. cpu_backend.py makes these. */
typedef struct {
    int32_t first_token, tokens, length, first_page, first_row;
} Tile;

typedef struct {
    int64_t position, head, index; /* `index` is its place among the heads of all tokens. */
    double top, total; /* the largest score so far, and the sum of exp(score - top) */
} Row;

/* Turn a row's products with the page's keys into weights, in place. Only keys `begin` to `end` of
 * the page count. Returns the factor on what earlier pages added. */
static double weigh(const Attention *a, Row *row, float *restrict weights, int64_t first_key,
                    int64_t begin, int64_t end) {
    double scores[PAGE];
    float rounded[PAGE];
    int distance = row->position - first_key, first = begin, last = end;
    for (int i = 0; i < PAGE; i++) scores[i] = weights[i] * a->scale;
    if (a->soft_cap)
        for (int i = 0; i < PAGE; i++)
            scores[i] = a->soft_cap * fixed_tanh(scores[i] / a->soft_cap);
    if (a->alibi)
        for (int i = 0; i < PAGE; i++) scores[i] -= (double)a->alibi[row->head] * (distance - i);
    for (int i = 0; i < PAGE; i++)
        rounded[i] = (i >= first) & (i < last) ? (float)scores[i] : -INFINITY;

    double top = maximum(rounded, PAGE), sum;
    top = top < row->top ? row->top : top; /* A NaN spoils the whole row. */
    for (int i = 0; i < PAGE; i++) {
        float weight = fixed_exp(scores[i] - top), log_weight = rounded[i] - (float)top;
        weights[i] = log_weight < (float)MIN_LOG_WEIGHT ? 0 : weight;
    }
    SUM(sum, i, PAGE, weights[i]);
    double shrink = top == row->top ? 1 : fixed_exp(row->top - top);
    row->top = top;
    row->total = row->total * shrink + sum;
    return shrink;
}

/* Copy up to PANEL columns of some keys or values, padded with zeros, to rows `stride` apart. */
INLINE void widen_columns(float *out, int64_t stride, const void *cache, int64_t start,
                          int64_t size, int64_t keys, int64_t columns, Type type) {
    for (int64_t key = 0; key < keys; key++) {
        if (columns == PANEL && type == FLOAT32) { /* Constants make these two much faster. */
            for (int i = 0; i < PANEL; i += LANES)
                *(floats *)(out + key * stride + i) =
                    *(const floats *)((const float *)cache + start + key * size + i);
        } else if (columns == PANEL) {
            widen(out + key * stride, cache, start + key * size, PANEL, type);
        } else {
            memset(out + key * stride, 0, sizeof(float) * PANEL);
            widen(out + key * stride, cache, start + key * size, columns, type);
        }
    }
}

/* Reading a page in order is faster than meeting its columns in memory one block at a time. */
INLINE void prefetch(const char *cache, int64_t start, int64_t count, Type type) {
    int64_t bytes = type == FLOAT32 ? 4 : 2;
    for (int64_t byte = start * bytes; byte < (start + count) * bytes; byte += 64)
        __builtin_prefetch(cache + byte, 0, 2);
}

static void attend_tile(const Attention *a, Tile tile, const int32_t *pages, int64_t key_head) {
    int64_t size = a->size, value_size = a->value_size, group = a->heads / a->key_heads;
    int64_t count = MIN(PANEL, tile.tokens * group - tile.first_row);
    Row rows[PANEL];
    double sums[count][value_size], shrink[PANEL];
    _Alignas(64) float queries[size][PANEL], line[size], cached[PAGE * BLOCK];
    _Alignas(64) float products[PAGE][PANEL], weights[PANEL][PAGE];

    memset(queries, 0, sizeof queries);
    memset(sums, 0, sizeof sums);
    for (int64_t r = 0; r < count; r++) {
        int64_t token = (tile.first_row + r) / group;
        int64_t head = key_head * group + (tile.first_row + r) % group;
        int64_t index = (tile.first_token + token) * a->heads + head;
        rows[r] = (Row){tile.length - tile.tokens + token, head, index, -FLT_MAX, 0};
        if (a->sinks) rows[r].top = a->sinks[head], rows[r].total = 1;
        widen(line, a->q, index * size, size, a->type);
        for (int64_t d = 0; d < size; d++) queries[d][r] = line[d];
    }

    /* Other slots are never read: they may hold anything. */
    int64_t oldest = MAX(0, rows[0].position + 1 - a->window), newest = rows[count - 1].position;
    for (int64_t first_key = oldest - oldest % PAGE; first_key <= newest; first_key += PAGE) {
        int64_t begin = MAX(0, oldest - first_key);
        int64_t keys = MIN(PAGE, newest + 1 - first_key) - begin;
        int64_t page = pages[tile.first_page + first_key / PAGE];
        int64_t start = ((page * a->key_heads + key_head) * PAGE + begin) * size;

        prefetch(a->keys, start, keys * size, a->type);
        if (a->values != a->keys) prefetch(a->values, start, keys * size, a->type);

        memset(products, 0, sizeof products);
        for (int64_t d = 0; d < size; d += PANEL) {
            int64_t terms = MIN(PANEL, size - d);
            widen_columns(cached, BLOCK, a->keys, start + d, size, keys, terms, a->type);
            Product product = {products[begin], cached, queries[d], NULL, terms};
            (count <= LANES ? multiply_narrow : multiply)(product, keys);
        }
        for (int64_t r = 0; r < count; r++) {
            for (int i = 0; i < PAGE; i++) weights[r][i] = products[i][r];
            int64_t end = MIN(PAGE, rows[r].position + 1 - first_key);
            shrink[r] = weigh(a, &rows[r], weights[r], first_key,
                              MAX(0, rows[r].position + 1 - a->window - first_key), end);
        }
        for (int64_t d = 0; d < value_size; d += PANEL) {
            int64_t columns = MIN(PANEL, value_size - d);
            widen_columns(cached, PANEL, a->values, start + d, size, keys, columns, a->type);
            memset(products, 0, count * sizeof products[0]);
            multiply((Product){products[0], weights[0] + begin, cached, NULL, keys}, count);
            for (int64_t r = 0; r < count; r++)
                for (int64_t i = 0; i < columns; i++)
                    sums[r][d + i] = sums[r][d + i] * shrink[r] + products[r][i];
        }
    }

    for (int64_t r = 0; r < count; r++) {
        for (int64_t d = 0; d < value_size; d++) line[d] = sums[r][d] * (1 / rows[r].total);
        narrow(a->out, rows[r].index * value_size, line, value_size, a->type);
    }
}

/* `window` is huge where there is none, and `soft_cap` is zero. */
Status attend(int64_t threads, void *out, const void *q, const void *keys, const void *values,
              int64_t type, int64_t tokens, int64_t heads, int64_t key_heads, int64_t size,
              int64_t value_size, int64_t cache_pages, const Tile *tiles, int64_t tile_count,
              const int32_t *pages, int64_t page_count, int64_t window, const float *alibi,
              const float *sinks, double scale, double soft_cap) {
    Attention a = {q,    keys,   values,     out,   type,     heads, key_heads,
                   size, window, value_size, scale, soft_cap, alibi, sinks};
    for (const Tile *t = tiles; t < tiles + tile_count; t++) {
        if (t->first_token < 0 || t->tokens > tokens - t->first_token || t->tokens > t->length ||
            window < 1 || t->first_row < 0 || t->first_row >= t->tokens * (heads / key_heads) ||
            t->first_page < 0)
            return BAD_INDEX;
        int64_t first = t->first_page + MAX(0, t->length - t->tokens + 1 - window) / PAGE;
        for (int64_t i = first; i <= t->first_page + (t->length - 1) / PAGE; i++)
            if (i >= page_count || pages[i] < 0 || pages[i] >= cache_pages) return BAD_INDEX;
    }
#pragma omp parallel for num_threads(threads) collapse(2) schedule(dynamic)
    for (int64_t tile = 0; tile < tile_count; tile++)
        for (int64_t head = 0; head < key_heads; head++) attend_tile(&a, tiles[tile], pages, head);
    return OK;
}
