/* Depthwise convolution and its two gradients, for any square kernel, stride and dilation.
 * Weights are [kernel, kernel, channels]. */
#include "vector.h"

#define RUN 8 /* neighbouring pixels that share each load of a weight */

/* Copy one vector of channels of a picture into a zeroed frame, its pixels `step` apart from (at, at). */
INLINE void frame_channels(const float *x, i64 height, i64 width, i64 channels, i64 left, vec *frame,
                           i64 pitch, i64 at, i64 step) {
    for (i64 y = 0; y < height; y++)
        for (i64 i = 0; i < width; i++)
            frame[(at + y * step) * pitch + at + i * step] = load(x + (y * width + i) * channels, left);
}

/* y = conv(x, w) over x spread out by `spacing`. The input's gradient is this with the output's
 * gradient as x, the stride as spacing, the flipped weights and the complementary padding. */
EXPORT int depthwise(const float *x, const float *w, float *y, i64 batch, i64 height, i64 width,
                     i64 down, i64 across, i64 channels, i64 kernel, i64 stride, i64 padding,
                     i64 dilation, i64 spacing, i64 threads) {
    i64 reach = (kernel - 1) * dilation + 1;
    i64 pitch = MAX(round_up(across, RUN) * stride + reach, padding + width * spacing);
    i64 each = pitch * MAX(down * stride + reach, padding + height * spacing);
    vec *frames = (vec *)floats(threads * each * LANES);
    if (!frames) return NO_MEMORY;
#pragma omp parallel num_threads(threads)
    {
        vec *frame = memset(frames + omp_get_thread_num() * each, 0, each * sizeof(vec));
        Share mine = my_share(batch);
        for (i64 n = mine.first; n < mine.end; n++)
            for (i64 c = 0, left = channels; c < channels; c += LANES, left -= LANES) {
                frame_channels(x + n * height * width * channels + c, height, width, channels, left, frame,
                               pitch, padding, spacing);
                for (i64 row = 0; row < down; row++)
                    for (i64 start = 0; start < across; start += RUN) {
                        vec sum[RUN] = {0};
                        for (i64 i = 0; i < kernel; i++)
                            for (i64 j = 0; j < kernel; j++) {
                                vec weight = load(w + (i * kernel + j) * channels + c, left);
                                const vec *from = frame + (row * stride + i * dilation) * pitch
                                                  + start * stride + j * dilation;
                                UNROLL for (int p = 0; p < RUN; p++) sum[p] += weight * from[p * stride];
                            }
                        float *out = y + ((n * down + row) * across + start) * channels + c;
                        UNROLL for (int p = 0; p < RUN; p++)
                            if (start + p < across) store(out + p * channels, left, sum[p]);
                    }
            }
    }
    free(frames);
    return DONE;
}

/* dw takes one gradient per thread, zeroed by the caller. */
EXPORT int depthwise_weights(const float *x, const float *dy, float *dw, i64 batch, i64 height, i64 width,
                             i64 down, i64 across, i64 channels, i64 kernel, i64 stride, i64 padding,
                             i64 dilation, i64 threads) {
    i64 reach = (kernel - 1) * dilation + 1, taps = kernel * kernel;
    i64 pitch = MAX(across * stride + reach, padding + width);
    i64 each = pitch * MAX(down * stride + reach, padding + height);
    vec *frames = (vec *)floats(threads * each * LANES);
    if (!frames) return NO_MEMORY;
#pragma omp parallel num_threads(threads)
    {
        vec *frame = memset(frames + omp_get_thread_num() * each, 0, each * sizeof(vec));
        Share mine = my_share(batch);
        for (i64 n = mine.first; n < mine.end; n++)
            for (i64 c = 0, left = channels; c < channels; c += LANES, left -= LANES) {
                frame_channels(x + n * height * width * channels + c, height, width, channels, left, frame,
                               pitch, padding, 1);
                for (i64 tap = 0; tap < taps; tap += 9) { /* nine taps share each load of a gradient */
                    vec sum[9] = {0};
                    i64 offset[9];
                    for (int t = 0; t < 9; t++)
                        offset[t] = tap + t < taps ? ((tap + t) / kernel * pitch + (tap + t) % kernel) * dilation : 0;
                    for (i64 row = 0; row < down; row++)
                        for (i64 i = 0; i < across; i++) {
                            vec g = load(dy + ((n * down + row) * across + i) * channels + c, left);
                            const vec *from = frame + (row * pitch + i) * stride;
                            _Pragma("GCC unroll 9") for (int t = 0; t < 9; t++) sum[t] += g * from[offset[t]];
                        }
                    for (int t = 0; t < MIN(9, taps - tap); t++) {
                        float *to = dw + (omp_get_thread_num() * taps + tap + t) * channels + c;
                        store(to, left, load(to, left) + sum[t]);
                    }
                }
            }
    }
    free(frames);
    return DONE;
}
