/* Gated DeltaNet and Mamba 2, a token at a time. batchgen/ops/recurrent.py explains the layer. */

typedef struct {
    int32_t first, tokens, source, destination; /* A negative source is a state of zeros. */
} Chunk;

/* The causal convolution and its SiLU, for a chunk's channels `begin` to `end`. `window` holds the
 * last `width - 1` inputs, oldest first, and is moved on. */
static void convolve(float *mixed, const float *x, int64_t stride, float *window, int64_t tokens,
                     int64_t channels, int64_t begin, int64_t end, int64_t width,
                     const float *weight, const float *bias) {
    int64_t past = width - 1;
#define INPUT(t) ((t) < 0 ? window + (past + (t)) * channels : x + (t) * stride)
    for (int64_t token = 0; token < tokens; token++) {
        double sums[PIECE];
        for (int64_t i = begin; i < end; i++) sums[i - begin] = bias ? bias[i] : 0;
        for (int64_t tap = 0; tap < width; tap++) {
            const float *in = INPUT(token + tap - past);
            for (int64_t i = begin; i < end; i++)
                sums[i - begin] += (double)in[i] * weight[tap * channels + i];
        }
        for (int64_t i = begin; i < end; i++) mixed[token * channels + i] = silu(sums[i - begin]);
    }
    for (int64_t age = 0; age < past; age++)
        memcpy(window + age * channels + begin, INPUT(tokens + age - past) + begin,
               sizeof(float) * (end - begin));
#undef INPUT
}

/* Gated DeltaNet gives its queries and keys a set `length`. A length of zero leaves them alone. */
static void widen_to_length(double *out, const float *x, int64_t size, double length) {
    double squares;
    SUM(squares, i, size, (double)x[i] * x[i]);
    double factor = length ? length / sqrt(squares + 1e-6) : 1;
    for (int64_t i = 0; i < size; i++) out[i] = x[i] * factor;
}

/* One token's step of one head's matrix, [value_size][size]. */
static void advance(float *restrict out, float *restrict matrix, const float *query,
                    const float *key, const float *value, int64_t size, int64_t value_size,
                    int64_t delta, double decay, double strength, double skip) {
    double q[size], k[size];
    widen_to_length(q, query, size, delta / sqrt(size));
    widen_to_length(k, key, size, delta);
    for (int64_t row = 0; row < value_size; row++, matrix += size) {
        double known = 0, read;
        if (delta) SUM(known, i, size, matrix[i] * k[i]);
        double written = strength * (value[row] - decay * known);
        for (int64_t i = 0; i < size; i++) matrix[i] = decay * matrix[i] + written * k[i];
        SUM(read, i, size, matrix[i] * q[i]);
        out[row] = read + skip * value[row];
    }
}

/* Gated DeltaNet applies the gate after the norm, and Mamba 2 before it. */
static void gated_norm(float *x, const float *gate, const float *weight, int64_t size,
                       int64_t delta, int64_t sigmoid_gate, double eps) {
    double y[size], gates[size];
    if (sigmoid_gate)
        for (int64_t i = 0; i < size; i++) gates[i] = sigmoid(gate[i]);
    else
        apply(gates, gate, size, SILU);
    for (int64_t i = 0; i < size; i++) y[i] = delta ? x[i] : x[i] * gates[i];
    normalise(y, size, RMS_NORM, weight, NULL, eps);
    for (int64_t i = 0; i < size; i++) x[i] = delta ? y[i] * gates[i] : y[i];
}

/* All arrays of numbers are float32, and `out` starts as zeros. `mixed` is working space. */
Status recur(int64_t threads, float *out, float *mixed, const float *x, int64_t tokens,
             float *states, int64_t state_count, int64_t state_size, const Chunk *chunks,
             int64_t chunk_count, int64_t delta, int64_t key_heads, int64_t heads, int64_t size,
             int64_t value_size, int64_t conv_width, const float *conv_weight,
             const float *conv_bias, const float *a_log, const float *dt_bias, const float *skip,
             const float *norm_weight, int64_t sigmoid_gate, double eps, double min_step,
             double max_step) {
    int64_t keys = key_heads * size, values = heads * value_size, channels = 2 * keys + values;
    int64_t stride = channels + values + (1 + delta) * heads;
    int64_t norm_size = delta ? value_size : values / key_heads;
    /* Where each part starts: see `RecurrentShape.columns` and `RecurrentShape.split`. */
    int64_t convolved_at = delta ? 0 : values, gate_at = delta ? channels : 0;
    int64_t strength_at = channels + values, step_at = strength_at + delta * heads;
    int64_t q_at = delta ? 0 : values + keys, k_at = delta ? keys : values,
            v_at = delta ? 2 * keys : 0;

    for (const Chunk *c = chunks; c < chunks + chunk_count; c++) {
        if (!c->tokens) continue;
        if (c->first < 0 || c->tokens < 0 || c->tokens > tokens - c->first ||
            c->source >= state_count || c->destination < 0 || c->destination >= state_count)
            return BAD_INDEX;
        float *state = states + c->destination * state_size; /* Chunks then work in place. */
        if (c->source < 0)
            memset(state, 0, sizeof(float) * state_size);
        else if (c->source != c->destination)
            memcpy(state, states + c->source * state_size, sizeof(float) * state_size);
    }

#pragma omp parallel num_threads(threads)
    {
#pragma omp for collapse(2) schedule(dynamic)
        for (int64_t chunk = 0; chunk < chunk_count; chunk++)
            for (int64_t begin = 0; begin < channels; begin += PIECE) {
                Chunk c = chunks[chunk];
                if (!c.tokens) continue;
                convolve(mixed + c.first * channels, x + c.first * stride + convolved_at, stride,
                         states + c.destination * state_size + values * size, c.tokens, channels,
                         begin, MIN(begin + PIECE, channels), conv_width, conv_weight, conv_bias);
            }
#pragma omp for collapse(2) schedule(dynamic)
        for (int64_t chunk = 0; chunk < chunk_count; chunk++)
            for (int64_t head = 0; head < heads; head++) {
                Chunk c = chunks[chunk];
                int64_t key_start = head / (heads / key_heads) * size, start = head * value_size;
                for (int64_t token = c.first; token < c.first + c.tokens; token++) {
                    const float *own = x + token * stride, *qkv = mixed + token * channels;
                    double raw = (double)own[step_at + head] + dt_bias[head];
                    double softplus = MAX(0, raw) + fixed_log1p(fixed_exp(-fabs(raw)));
                    double step = MAX(min_step, MIN(max_step, softplus));
                    advance(out + token * values + start,
                            states + c.destination * state_size + start * size,
                            qkv + q_at + key_start, qkv + k_at + key_start, qkv + v_at + start,
                            size, value_size, delta, fixed_exp(-fixed_exp(a_log[head]) * step),
                            delta ? sigmoid(own[strength_at + head]) : step, skip ? skip[head] : 0);
                }
            }
#pragma omp for collapse(2)
        for (int64_t token = 0; token < tokens; token++)
            for (int64_t start = 0; start < values; start += norm_size)
                gated_norm(out + token * values + start, x + token * stride + gate_at + start,
                           norm_weight + start, norm_size, delta, sigmoid_gate, eps);
    }
    return OK;
}
