/* exp, log and their kin. A C library's differ in their last bits from one machine to the next.
 *
 * These work in float64 to about ten digits, so a result rounded to float32 is nearly always the
 * nearest one. They have no branches, so loops over them are vectorised.
 */

#define LN_2 0.6931471805599453
#define ROUNDER 0x1.8p52 /* Adding it leaves a whole number in the low bits. */
#define MAX_EXPONENT 700.0 /* exp of more would overflow */

/* The polynomial in `x` whose coefficients follow, from the highest power down. */
#define POLYNOMIAL(x, ...) \
    horner(x, (const double[]){__VA_ARGS__}, sizeof((double[]){__VA_ARGS__}) / sizeof(double))

INLINE double horner(double x, const double *coefficients, int count) {
    double sum = coefficients[0];
#pragma GCC unroll 16
    for (int i = 1; i < count; i++) sum = sum * x + coefficients[i];
    return sum;
}

/* exp(x) - less. With x = n ln 2 + r, exp(x) is 2^n (1 + r + r^2/2 + ...). */
INLINE double exp_minus(double x, double less) {
    x = x < -MAX_EXPONENT ? -MAX_EXPONENT : x;
    x = x > MAX_EXPONENT ? MAX_EXPONENT : x;
    double rounded = x * (1 / LN_2) + ROUNDER;
    double r = x - (rounded - ROUNDER) * LN_2;
    double power = double_of((bits_of_double(rounded) + 1023) << 52);
    double series =
        r * POLYNOMIAL(r, 1. / 40320, 1. / 5040, 1. / 720, 1. / 120, 1. / 24, 1. / 6, .5, 1);
    return power * series + (power - less);
}

INLINE double fixed_exp(double x) { return exp_minus(x, 0); }
INLINE double fixed_expm1(double x) { return exp_minus(x, 1); }
INLINE double sigmoid(double x) { return 1 / (1 + fixed_exp(-x)); }
INLINE double silu(double x) { return x / (1 + fixed_exp(-x)); }

INLINE double fixed_tanh(double x) {
    double grown = fixed_expm1(2 * x);
    return grown / (grown + 2);
}

/* For x > 0. With x = 2^n m and m near 1, log m is 2 artanh((m - 1) / (m + 1)). */
INLINE double fixed_log(double x) {
    int64_t n = (int64_t)(bits_of_double(x) - bits_of_double(M_SQRT1_2)) >> 52;
    double m = double_of(bits_of_double(x) - ((uint64_t)n << 52));
    double s = (m - 1) / (m + 1);
    double series = s * POLYNOMIAL(s * s, 2. / 13, 2. / 11, 2. / 9, 2. / 7, 2. / 5, 2. / 3, 2);
    return (int32_t)n * LN_2 + series + (x - x); /* The last term passes NaN on. */
}

/* The quotient makes up for the rounding of 1 + x. */
INLINE double fixed_log1p(double x) {
    double sum = 1 + x;
    return sum == 1 ? x : fixed_log(sum) * x / (sum - 1);
}

/* The standard normal distribution function. The polynomial is a least-squares fit of
 * erfc(z) exp(z^2) / t for z up to 14, with a relative error of 3e-11. */
INLINE double normal_cdf(double x) {
    double z = fabs(x) * M_SQRT1_2;
    double t = 2 / (2 + z);
    double fit = POLYNOMIAL(t, 0.03153817573675163, -0.24449490879830368, 0.8255282468232163,
                            -1.5616473800188928, 1.761555410384481, -1.1739620437411205,
                            0.49934024989612036, -0.24226176607136007, 0.040014358031081325,
                            0.07625859240158082, 0.17716918151390196, 0.24676970878709448,
                            0.28209742950934186, 0.2820947455623752);
    double tail = 0.5 * t * fit * fixed_exp(-z * z);
    return x < 0 ? tail : 1 - tail;
}

/* sin(x + quarters * pi / 2), for |x| up to 1e8. pi / 2 has two parts, so that n times the first
 * is exact. */
INLINE double fixed_sin(double x, uint64_t quarters) {
    double rounded = x * M_2_PI + ROUNDER;
    double n = rounded - ROUNDER;
    double r = x - n * 0x1.921fb54p0 - n * 9.920935796805404e-10;
    double sine =
        r * POLYNOMIAL(r * r, -1. / 39916800, 1. / 362880, -1. / 5040, 1. / 120, -1. / 6, 1);
    double cosine =
        POLYNOMIAL(r * r, 1. / 479001600, -1. / 3628800, 1. / 40320, -1. / 720, 1. / 24, -.5, 1);
    uint64_t quadrant = bits_of_double(rounded) + quarters;
    double size = quadrant & 1 ? cosine : sine;
    return quadrant & 2 ? -size : size;
}
