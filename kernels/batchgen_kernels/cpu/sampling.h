/* The sampler, and the normalisers that turn logits into logprobs. One thread takes a row. */

/* out[rows][2]: the largest logit, and the log of the sum of exp(logit - largest). */
Status normalisers(int64_t threads, float *out, const float *logits, int64_t rows, int64_t size) {
#pragma omp parallel for num_threads(threads) if (rows > 1)
    for (int64_t row = 0; row < rows; row++) {
        const float *x = logits + row * size;
        double top = maximum(x, size), total;
        SUM(total, i, size, fixed_exp(x[i] - top));
        out[2 * row] = top;
        out[2 * row + 1] = fixed_log(total);
    }
    return OK;
}

/* Eight 32-bit words of the Philox4x64-10 stream that a GPU draws from. */
static void philox(uint32_t out[8], uint64_t seed, uint64_t position, uint64_t block) {
    uint64_t x[4] = {block + 1, position, 0, 0}, key[2] = {seed, 0};
    for (int round = 0; round < 10; round++) {
        unsigned __int128 a = (unsigned __int128)x[0] * 0xD2E7470EE14C6C93;
        unsigned __int128 b = (unsigned __int128)x[2] * 0xCA5A826395121157;
        x[0] = (b >> 64) ^ x[1] ^ key[0];
        x[1] = b;
        x[2] = (a >> 64) ^ x[3] ^ key[1];
        x[3] = a;
        key[0] += 0x9E3779B97F4A7C15;
        key[1] += 0xBB67AE8584CAA73B;
    }
    memcpy(out, x, sizeof x);
}

/* The highest cutoff whose logits have weights that add up to `needed`, by bisection. */
static float cutoff_for(const float *logits, const double *weights, int64_t count, double needed) {
    int64_t low = sort_key(bits_of(-INFINITY)), high = sort_key(bits_of(maximum(logits, count)));
    while (low < high) {
        int64_t middle = (low + high + 1) >> 1;
        float cutoff = float_of(sort_key(middle));
        double mass;
        SUM(mass, i, count, (logits[i] >= cutoff) * weights[i]);
        if (mass >= needed)
            low = middle;
        else
            high = middle - 1;
    }
    return float_of(sort_key(low));
}

static int64_t keep_from(float *kept, const float *logits, int64_t size, float cutoff) {
    int64_t count = 0;
    for (int64_t i = 0; i < size; i++)
        if (logits[i] >= cutoff) kept[count++] = logits[i];
    return count;
}

typedef struct {
    float temperature, log_min_p, top_k, top_p;
} Sampling;

/* Raise `cutoff` for top-k and then top-p. */
static Status filter(float *cutoff, const float *logits, int64_t size, float top, Sampling s) {
    double *weights = malloc(size * (sizeof(double) + sizeof(float))), total;
    if (!weights) return OUT_OF_MEMORY;
    float *kept = (float *)(weights + size);
    int64_t count = keep_from(kept, logits, size, *cutoff);
    if (0 < s.top_k && s.top_k < count) {
        for (int64_t i = 0; i < count; i++) weights[i] = 1;
        *cutoff = cutoff_for(kept, weights, count, s.top_k);
        count = keep_from(kept, kept, count, *cutoff);
    }
    if (s.top_p < 1) {
        for (int64_t i = 0; i < count; i++)
            weights[i] = fixed_exp(((double)kept[i] - top) / s.temperature);
        SUM(total, i, count, weights[i]);
        *cutoff = cutoff_for(kept, weights, count, s.top_p * total);
    }
    free(weights);
    return OK;
}

/* Of the logits from `cutoff` up, the largest `logit + temperature * noise`: a draw from their
 * softmax, by the Gumbel-max trick. */
static int32_t draw(const float *logits, int64_t size, float cutoff, float temperature,
                    uint64_t seed, uint64_t position) {
    float best = -INFINITY;
    int64_t winner = 0, block = -1;
    uint32_t random[8];
    for (int64_t token = 0; token < size; token++) {
        if (logits[token] < cutoff) continue;
        if (block != token / 8) philox(random, seed, position, block = token / 8);
        uint32_t bits = random[token % 8];
        /* The noise is under -log(uniform), which rules out most tokens without a logarithm. */
        float max_noise = (__builtin_clz(bits | 1) + 2) * 0.7f;
        if (logits[token] + temperature * max_noise < best) continue;
        float uniform = MIN(((float)bits + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
        float noise = -fixed_log(-fixed_log1p(-uniform));
        float score = logits[token] + temperature * noise;
        if (score > best) best = score, winner = token;
    }
    return winner;
}

/* Noise from 32 bits lies between -3 and 23, so a logit further below the top cannot win. */
#define NOISE_RANGE 27.0f

/* See `Ops.sample`. */
Status sample(int64_t threads, int32_t *tokens, const float *all_logits, int64_t rows, int64_t size,
              const Sampling *params, const int64_t *noise) {
    int status = OK;
#pragma omp parallel for num_threads(threads) schedule(dynamic) reduction(| : status) if (rows > 1)
    for (int64_t row = 0; row < rows; row++) {
        const float *logits = all_logits + row * size;
        Sampling s = params[row];
        float top = maximum(logits, size), cutoff = top + s.temperature * s.log_min_p;
        if (!isfinite(top)) {
            tokens[row] = -1;
        } else if (s.temperature == 0) {
            for (tokens[row] = 0; logits[tokens[row]] != top;) tokens[row]++;
        } else {
            if (s.top_k > 0 || s.top_p < 1) status |= filter(&cutoff, logits, size, top, s);
            cutoff = MAX(cutoff, top - NOISE_RANGE * s.temperature);
            tokens[row] =
                draw(logits, size, cutoff, s.temperature, noise[2 * row], noise[2 * row + 1]);
        }
    }
    return status;
}
