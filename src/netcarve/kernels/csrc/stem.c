/* A convolution of few input channels, with the max pool after it (a window of 1 for none).
 *
 * This is a network's first layer, whose output before pooling is its largest tensor. It is made
 * and consumed a strip at a time, and never reaches memory.
 */
#include "gemm.h"
#include "pool.h"

typedef struct {
    i64 height, width, inputs, outputs, kernel, stride, padding, window;
} Stem;

INLINE i64 extent(const Stem *s, i64 size) { return (size + 2 * s->padding - s->kernel) / s->stride + 1; }

/* Copy a picture into the middle of a frame whose border stays zero. */
INLINE void frame_picture(const Stem *s, const float *x, float *frame) {
    i64 line = s->width * s->inputs, pitch = line + 2 * s->padding * s->inputs;
    for (i64 y = 0; y < s->height; y++)
        memcpy(frame + (y + s->padding) * pitch + s->padding * s->inputs, x + y * line, 4 * line);
}

INLINE void copy_patches(const Stem *s, const float *frame, i64 top, i64 rows, i64 across, float *out,
                         const i64 kernel, const i64 inputs) {
    i64 run = kernel * inputs, pitch = (s->width + 2 * s->padding) * inputs, stride = s->stride;
    for (i64 y = top; y < top + rows; y++)
        for (i64 x = 0; x < across; x++)
            for (i64 i = 0; i < kernel; i++, out += run)
                memcpy(out, frame + (y * stride + i) * pitch + x * stride * inputs, 4 * run);
}

/* Lay out the patch of each pixel in a strip. The usual sizes get copies of a fixed length. */
INLINE void patches(const Stem *s, const float *frame, i64 top, i64 rows, i64 across, float *out) {
    if (s->kernel == 3 && s->inputs == 3) copy_patches(s, frame, top, rows, across, out, 3, 3);
    else if (s->kernel == 3 && s->inputs == 1) copy_patches(s, frame, top, rows, across, out, 3, 1);
    else copy_patches(s, frame, top, rows, across, out, s->kernel, s->inputs);
}

/* w is [kernel, kernel, inputs, outputs in whole vectors]. Backward, y is the output's gradient and
 * w takes one such gradient per thread, zeroed by the caller, with its taps in whole tiles. */
EXPORT int stem(const float *x, float *w, float *y, uint8_t *where, i64 backward, i64 batch, i64 height,
                i64 width, i64 inputs, i64 outputs, i64 kernel, i64 stride, i64 padding, i64 window,
                i64 threads) {
    const Stem s = {height, width, inputs, outputs, kernel, stride, padding, window};
    i64 down = extent(&s, height), across = extent(&s, width), outs = round_up(outputs, LANES);
    i64 taps = kernel * kernel * inputs, strip = round_up(window * across, TILE_ROWS);
    i64 frame_size = round_up((height + 2 * padding) * (width + 2 * padding) * inputs + LANES, 16);
    i64 patch_size = round_up(strip * taps + 2 * LANES, 16), each = frame_size + patch_size + strip * outs;
    float *scratch = floats(threads * each);
    if (!scratch) return NO_MEMORY;
#pragma omp parallel num_threads(threads)
    {
        i64 me = omp_get_thread_num();
        float *frame = memset(scratch + me * each, 0, 4 * each);
        float *patch = frame + frame_size, *full = patch + patch_size;
        Share mine = my_share(batch);
        for (i64 n = mine.first; n < mine.end; n++) {
            frame_picture(&s, x + n * height * width * inputs, frame);
            for (i64 top = 0; top < down; top += window) {
                i64 rows = MIN(window, down - top), tiled = round_up(taps, TILE_ROWS);
                i64 pixel = (n * ceil_div(down, window) + top / window) * ceil_div(across, window);
                patches(&s, frame, top, rows, across, patch);
                if (backward) {
                    unpool_row(full, outs, rows, across, window, outputs, y + pixel * outputs, where + pixel * outs);
                    gemm(patch, 1, taps, full, w + me * tiled * outs, tiled, outs, rows * across, 1);
                } else {
                    gemm(patch, taps, 1, w, full, round_up(rows * across, TILE_ROWS), outs, taps, 0);
                    pool_row(full, outs, rows, across, window, outputs, y + pixel * outputs, where + pixel * outs);
                }
            }
        }
    }
    free(scratch);
    return DONE;
}

EXPORT i64 lanes(void) { return LANES; }
EXPORT i64 tile_rows(void) { return TILE_ROWS; }
