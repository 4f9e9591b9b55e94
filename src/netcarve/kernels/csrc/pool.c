#include "pool.h"

/* Backward, x and y are the gradients of the input and the output. */
EXPORT int max_pool(float *x, float *y, uint8_t *where, i64 backward, i64 batch, i64 height, i64 width,
                    i64 channels, i64 tall, i64 wide, i64 threads) {
    i64 down = ceil_div(height, tall), across = ceil_div(width, wide);
#pragma omp parallel for schedule(static) num_threads(threads)
    for (i64 row = 0; row < batch * down; row++) {
        i64 top = row % down * tall, rows = MIN(tall, height - top);
        float *in = x + (row / down * height + top) * width * channels, *out = y + row * across * channels;
        uint8_t *places = where + row * across * round_up(channels, LANES);
        if (backward) unpool_row(in, channels, rows, width, wide, channels, out, places);
        else pool_row(in, channels, rows, width, wide, channels, out, places);
    }
    return DONE;
}
