/* What lies between the matrix products: activations, norms and the rotary embedding. A row is
 * widened, worked on in float64, and rounded as it is stored. */

/* cpu_ops.py lists these in the same order. */
enum { IDENTITY, SILU, GELU, GELU_TANH, CLAMPED_SWIGLU, RELU, RELU2, EXP, LOG, TANH, SIN, COS };

enum { PIECE = 512 }; /* elements that an elementwise kernel takes at a time */
#define SWIGLU_LIMIT 7.0

static void apply(double *restrict y, const float *restrict in, int64_t count, int64_t function) {
#define EACH(name, value)                     \
    case name:                                \
        for (int64_t i = 0; i < count; i++) { \
            double x = in[i];                 \
            y[i] = (value);                   \
        }                                     \
        break
    switch (function) {
        EACH(IDENTITY, x);
        EACH(SILU, silu(x));
        EACH(GELU, x * normal_cdf(x));
        EACH(GELU_TANH, x * sigmoid(M_2_SQRTPI * M_SQRT2 * (x + 0.044715 * x * x * x)));
        EACH(CLAMPED_SWIGLU, MIN(SWIGLU_LIMIT, x) * sigmoid(1.702 * MIN(SWIGLU_LIMIT, x)));
        EACH(RELU, MAX(0, x));
        EACH(RELU2, MAX(0, x) * MAX(0, x));
        EACH(EXP, fixed_exp(x));
        EACH(LOG, fixed_log(x));
        EACH(TANH, fixed_tanh(x));
        EACH(SIN, fixed_sin(x, 0));
        EACH(COS, fixed_sin(x, 1));
    }
#undef EACH
}

/* out[rows][width] = function(x), or if `gated`, function(left half of x) * right half. */
Status activate(int64_t threads, void *out, const void *x, int64_t type, int64_t rows,
                int64_t width, int64_t function, int64_t gated) {
#pragma omp parallel for num_threads(threads) collapse(2) if (rows * width > MIN_PARALLEL_ELEMENTS)
    for (int64_t row = 0; row < rows; row++)
        for (int64_t first = 0; first < width; first += PIECE) {
            int64_t count = MIN(PIECE, width - first), start = row * width * (1 + gated) + first;
            float piece[PIECE];
            double y[PIECE];
            widen(piece, x, start, count, type);
            apply(y, piece, count, function);
            if (gated) widen(piece, x, start + width, count, type);
            if (gated && function == CLAMPED_SWIGLU)
                for (int64_t i = 0; i < count; i++)
                    y[i] *= MAX(-SWIGLU_LIMIT, MIN(SWIGLU_LIMIT, piece[i])) + 1;
            else if (gated)
                for (int64_t i = 0; i < count; i++) y[i] *= piece[i];
            for (int64_t i = 0; i < count; i++) piece[i] = y[i];
            narrow(out, row * width + first, piece, count, type);
        }
    return OK;
}

enum { NO_NORM, RMS_NORM, LAYER_NORM };

/* In place. `weight` and `bias` may be NULL. */
static void normalise(double *restrict x, int64_t count, int64_t kind, const float *weight,
                      const float *bias, double eps) {
    double sum;
    if (kind == NO_NORM) return;
    if (kind == LAYER_NORM) {
        SUM(sum, i, count, x[i]);
        for (int64_t i = 0; i < count; i++) x[i] -= sum / count;
    }
    SUM(sum, i, count, x[i] * x[i]);
    double factor = 1 / sqrt(sum / count + eps);
    for (int64_t i = 0; i < count; i++) x[i] *= factor;
    for (int64_t i = 0; weight && i < count; i++) x[i] *= weight[i];
    for (int64_t i = 0; bias && i < count; i++) x[i] += bias[i];
}

/* residual = (residual + update_norm(sum of the update's parts)) * factor; out = norm(residual) */
Status add_and_norm(int64_t threads, void *out, void *residual, const void *update, int64_t type,
                    int64_t parts, int64_t rows, int64_t width, int64_t replaces, double factor,
                    int64_t kind, const float *weight, const float *bias, double eps,
                    int64_t update_kind, const float *update_weight, const float *update_bias,
                    double update_eps) {
#pragma omp parallel for num_threads(threads) if (rows * width > MIN_PARALLEL_ELEMENTS)
    for (int64_t row = 0; row < rows; row++) {
        float line[width];
        double x[width];
        memset(x, 0, sizeof x);
        for (int64_t part = 0; part < parts; part++) {
            widen(line, update, (part * rows + row) * width, width, type);
            for (int64_t i = 0; i < width; i++) x[i] += line[i];
        }
        normalise(x, width, update_kind, update_weight, update_bias, update_eps);
        widen(line, residual, row * width, width, type);
        for (int64_t i = 0; i < width; i++) line[i] = (line[i] + x[i]) * factor;
        narrow(residual, row * width, line, width, type);

        widen(line, residual, row * width, width, type); /* as rounded */
        for (int64_t i = 0; i < width; i++) x[i] = line[i];
        normalise(x, width, kind, weight, bias, eps);
        for (int64_t i = 0; i < width; i++) line[i] = x[i];
        narrow(out, row * width, line, width, type);
        if (replaces) narrow(residual, row * width, line, width, type);
    }
    return OK;
}

/* Normalise one head, and rotate its element i with element i + pairs. */
static void prepare_head(float *restrict head, int64_t size, int64_t norm, const float *weight,
                         double eps, const float *cos, const float *sin, int64_t pairs) {
    double x[size];
    for (int64_t i = 0; i < size; i++) x[i] = head[i];
    normalise(x, size, norm, weight, NULL, eps);
    for (int64_t i = 0; i < pairs; i++) {
        head[i] = x[i] * cos[i] - x[pairs + i] * sin[i];
        head[pairs + i] = x[pairs + i] * cos[i] + x[i] * sin[i];
    }
    for (int64_t i = 2 * pairs; i < size; i++) head[i] = x[i];
}

/* See `Ops.rotate_and_cache`. With no `key_heads`, there are only queries. */
Status rotate_and_cache(int64_t threads, void *q, const void *qkv, void *keys, void *values,
                        int64_t type, int64_t tokens, int64_t heads, int64_t key_heads,
                        int64_t size, const int32_t *slots, int64_t pages, int64_t page_size,
                        const float *cosines, const float *sines, int64_t pairs, int64_t norm,
                        int64_t value_norm, const float *query_weight, const float *key_weight,
                        double eps) {
    int64_t width = (heads + 2 * key_heads) * size;
    for (int64_t token = 0; key_heads && token < tokens; token++)
        if (slots[token] >= pages * page_size) return BAD_INDEX;

#pragma omp parallel for num_threads(threads) if (tokens * width > MIN_PARALLEL_ELEMENTS)
    for (int64_t token = 0; token < tokens; token++) {
        const float *cos = cosines + token * pairs, *sin = sines + token * pairs;
        float x[size], value[size];
        for (int64_t head = 0; head < heads; head++) {
            widen(x, qkv, token * width + head * size, size, type);
            prepare_head(x, size, norm, query_weight, eps, cos, sin, pairs);
            narrow(q, (token * heads + head) * size, x, size, type);
        }
        for (int64_t head = 0; head < key_heads && slots[token] >= 0; head++) {
            widen(x, qkv, token * width + (heads + head) * size, size, type);
            widen(value, qkv, token * width + (heads + key_heads + head) * size, size, type);
            prepare_head(x, size, norm, key_weight, eps, cos, sin, pairs);
            prepare_head(value, size, value_norm, NULL, eps, NULL, NULL, 0);
            for (int64_t i = 0; i < size; i++) {
                int is_finite = fabsf(value[i]) <= FLT_MAX;
                x[i] = is_finite ? x[i] : NAN;
                value[i] = is_finite ? value[i] : 0;
            }
            int64_t page = slots[token] / page_size, offset = slots[token] % page_size;
            int64_t start = ((page * key_heads + head) * page_size + offset) * size;
            narrow(keys, start, x, size, type);
            narrow(values, start, value, size, type);
        }
    }
    return OK;
}
