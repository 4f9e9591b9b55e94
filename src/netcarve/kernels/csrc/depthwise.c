/* Depthwise convolution and its two gradients, for any square kernel, stride and dilation. */
#include "sweep.h"

/* Forward it writes y. Backward, y is the output's gradient, and dx and the zeroed dfilter may be null. */
EXPORT int depthwise(const float *x, const float *filter, float *y, float *dx, float *dfilter, i64 backward,
                     i64 batch, i64 height, i64 width, i64 down, i64 across, i64 channels, i64 kernel,
                     i64 stride, i64 padding, i64 dilation, i64 threads) {
    Sweep forth = sweep_of(height, width, down, across, channels, kernel, stride, padding, dilation);
    Sweep back = transposed(&forth);
    i64 each = 2 * taps_size(&forth) + frame_size(&forth) + backward * frame_size(&back);
    vec *scratch = (vec *)floats(threads * each * LANES);
    if (!scratch) return NO_MEMORY;
#pragma omp parallel num_threads(threads)
    {
        vec *sums = memset(scratch + omp_get_thread_num() * each, 0, each * sizeof(vec));
        vec *taps = sums + taps_size(&forth), *inputs = taps + taps_size(&forth), *outputs = inputs + frame_size(&forth);
        pack_taps(&forth, filter, backward, taps);
        Share mine = my_share(batch);
        for (i64 n = mine.first; n < mine.end; n++) {
            i64 in = n * height * width * channels, out = n * down * across * channels;
            if (!backward || dfilter) fill_frame(&forth, x + in, channels, NULL, NULL, ZERO, inputs);
            if (backward) fill_frame(&back, y + out, channels, NULL, NULL, ZERO, outputs);
            else convolve(&forth, inputs, taps, y + out, channels);
            if (dx) convolve(&back, outputs, taps, dx + in, channels);
            if (dfilter) correlate(&forth, inputs, &back, outputs, sums);
        }
#pragma omp barrier
#pragma omp single
        if (dfilter) add_taps(&forth, scratch, omp_get_num_threads(), each, dfilter);
    }
    free(scratch);
    return DONE;
}
