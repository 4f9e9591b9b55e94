/* Batch norm and the activation after it: two passes forward, two backward, one tensor kept. */
#include "vector.h"

enum { IDENTITY, RELU, SILU, RELU6 };
#define BLOCK 32 /* rows summed in float32, in the first-level cache, before they join a float64 total */

INLINE vec sigmoid(vec z) {
    /* exp(-z) = 2^n 2^f with n whole and |f| <= 1/2; 2^f by its series, to about 1e-7. */
    vec t = z * -1.44269504f;
    t = blend(t > 60, splat(60), blend(t < -60, splat(-60), t));
    vec shifted = t + 12582912.f, f = t - (shifted - 12582912.f); /* 1.5 * 2^23 rounds to whole */
    vec p = 1.5403530e-4f * f + 1.3333558e-3f;
    p = ((((p * f + 9.6181291e-3f) * f + 5.5504109e-2f) * f + 2.4022651e-1f) * f + 6.9314718e-1f) * f + 1;
    return 1 / (1 + p * (vec)((((ivec)shifted + 127) & 255) << 23));
}

INLINE vec activate(vec z, i64 kind) {
    if (kind == RELU6) return blend(z > 6, splat(6), rectify(z));
    return kind == SILU ? z * sigmoid(z) : kind == RELU ? rectify(z) : z;
}

INLINE vec through(vec gradient, vec z, i64 kind) {
    if (kind == RELU6) return blend((z > 0) & (z < 6), gradient, ZERO);
    if (kind != SILU) return kind == RELU ? blend(z > 0, gradient, ZERO) : gradient;
    vec s = sigmoid(z);
    return gradient * s * (1 + z * (1 - s));
}

#define BLOCKS(share, channels)                                  \
    for (i64 top = share.first; top < share.end; top += BLOCK) \
        for (i64 c = 0, left = channels; c < channels; c += LANES, left -= LANES)
#define ROWS(share, channels) \
    for (i64 at = top * channels + c, end = MIN(top + BLOCK, share.end) * channels; at < end; at += channels)

INLINE void add_to(double *totals, vec first, vec second) {
    for (int lane = 0; lane < LANES; lane++) totals[lane] += first[lane], totals[LANES + lane] += second[lane];
}

/* Sum `which` (0 or 1) of channel c, over all threads. */
INLINE double total(const double *totals, i64 each, i64 c, int which) {
    double sum = 0;
    for (int t = 0; t < omp_get_num_threads(); t++) sum += totals[t * each + c + (c / LANES + which) * LANES];
    return sum;
}

/* stats takes the mean and the inverse deviation that were used. With `training` they are the
 * batch's, and the running ones move by `momentum`. weight and bias may be null. */
EXPORT int norm(const float *x, float *y, const float *weight, const float *bias, float *running_mean,
                float *running_var, float *stats, double momentum, double eps, i64 training, i64 kind,
                i64 rows, i64 channels, i64 threads) {
    i64 each = 2 * round_up(channels, LANES) + 16;
    double *totals = calloc(threads * each, sizeof(double));
    if (!totals) return NO_MEMORY;
#pragma omp parallel num_threads(threads)
    {
        Share mine = my_share(rows);
        if (training) BLOCKS(mine, channels) {
            /* Sums are taken about the first row, or a large mean would swamp the variance. */
            vec pivot = load(x + c, left), sum = ZERO, squares = ZERO;
            ROWS(mine, channels) {
                vec d = load(x + at, left) - pivot;
                sum += d, squares += d * d;
            }
            add_to(totals + omp_get_thread_num() * each + 2 * c, sum, squares);
        }
#pragma omp barrier
#pragma omp single
        for (i64 c = 0; c < channels; c++) {
            double mean = running_mean[c], variance = running_var[c];
            if (training) {
                double offset = total(totals, each, c, 0) / rows;
                mean = x[c] + offset, variance = total(totals, each, c, 1) / rows - offset * offset;
                if (variance < 0) variance = 0;
                running_mean[c] += momentum * (mean - running_mean[c]);
                running_var[c] += momentum * (variance * rows / (rows - 1) - running_var[c]);
            }
            stats[c] = mean, stats[channels + c] = 1 / __builtin_sqrt(variance + eps);
        }
        BLOCKS(mine, channels) {
            vec mean = load(stats + c, left), shift = bias ? load(bias + c, left) : ZERO;
            vec scale = load(stats + channels + c, left) * (weight ? load(weight + c, left) : splat(1));
            ROWS(mine, channels) store(y + at, left, activate((load(x + at, left) - mean) * scale + shift, kind));
        }
    }
    free(totals);
    return DONE;
}

/* sums takes the gradients of the bias and of the weight. */
EXPORT int norm_backward(const float *x, const float *dy, float *dx, const float *weight, const float *bias,
                         const float *stats, float *sums, i64 kind, i64 rows, i64 channels, i64 threads) {
    i64 each = 2 * round_up(channels, LANES) + 16;
    double *totals = calloc(threads * each, sizeof(double));
    if (!totals) return NO_MEMORY;
#pragma omp parallel num_threads(threads)
    {
        Share mine = my_share(rows);
        BLOCKS(mine, channels) {
            vec mean = load(stats + c, left), inverse = load(stats + channels + c, left);
            vec scale = inverse * (weight ? load(weight + c, left) : splat(1));
            vec shift = bias ? load(bias + c, left) : ZERO, sum = ZERO, products = ZERO;
            ROWS(mine, channels) {
                vec centred = load(x + at, left) - mean;
                vec g = through(load(dy + at, left), centred * scale + shift, kind);
                sum += g, products += g * centred;
                store(dx + at, left, g);
            }
            add_to(totals + omp_get_thread_num() * each + 2 * c, sum, products * inverse);
        }
#pragma omp barrier
#pragma omp single
        for (i64 c = 0; c < channels; c++)
            sums[c] = total(totals, each, c, 0), sums[channels + c] = total(totals, each, c, 1);
        BLOCKS(mine, channels) {
            vec mean = load(stats + c, left), inverse = load(stats + channels + c, left);
            vec scale = inverse * (weight ? load(weight + c, left) : splat(1));
            vec level = load(sums + c, left) / (float)rows;
            vec slope = load(sums + channels + c, left) * inverse / (float)rows;
            ROWS(mine, channels)
                store(dx + at, left, scale * (load(dx + at, left) - level - (load(x + at, left) - mean) * slope));
        }
    }
    free(totals);
    return DONE;
}
