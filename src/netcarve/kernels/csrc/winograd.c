/* 3x3 convolution, stride 1, padding 1, by Winograd's F(4x4, 3x3) (Lavin and Gray, 2016).
 *
 * A 4x4 tile of outputs is A'[(G g G') * (B' d B)]A for filter g and 6x6 input patch d: 36
 * multiplications where the direct form needs 144. Each thread takes a block of tiles through the
 * transforms and the 36 matrix products while the block is in its cache.
 */
#include "gemm.h"

/* Each function applies one matrix to a column, whose items lie `s` vectors apart. */
INLINE void times_bt(vec *d, int s) { /* 6 -> 6 */
    vec a = d[4 * s] - 4 * d[2 * s], b = d[3 * s] - 4 * d[s];
    vec c = d[4 * s] - d[2 * s], e = d[3 * s] - d[s];
    d[0] = 4 * d[0] - 5 * d[2 * s] + d[4 * s];
    d[5 * s] = 4 * d[s] - 5 * d[3 * s] + d[5 * s];
    d[s] = a + b, d[2 * s] = a - b, d[3 * s] = c + 2 * e, d[4 * s] = c - 2 * e;
}

INLINE void times_at(vec *m, int s) { /* 6 -> 4 */
    vec a = m[s] + m[2 * s], b = m[s] - m[2 * s], c = m[3 * s] + m[4 * s], e = m[3 * s] - m[4 * s];
    m[0] += a + c, m[s] = b + 2 * e, m[2 * s] = a + 4 * c, m[3 * s] = b + 8 * e + m[5 * s];
}

INLINE void times_a(vec *y, int s) { /* 4 -> 6 */
    vec a = y[0] + y[2 * s], b = y[s] + y[3 * s], c = y[0] + 4 * y[2 * s], e = y[s] + 4 * y[3 * s];
    y[5 * s] = y[3 * s];
    y[s] = a + b, y[2 * s] = a - b, y[3 * s] = c + 2 * e, y[4 * s] = c - 2 * e;
}

INLINE void times_g(vec *g, int s) { /* 3 -> 6 */
    vec a = (g[0] + g[2 * s]) * (-1.f / 6), b = g[s] * (1.f / 6);
    vec c = g[0] * (1.f / 24) + g[2 * s] * (1.f / 6), e = g[s] * (1.f / 12);
    g[5 * s] = g[2 * s], g[0] *= 0.25f;
    g[s] = a - b, g[2 * s] = a + b, g[3 * s] = c + e, g[4 * s] = c - e;
}

INLINE void times_gt(vec *u, int s) { /* 6 -> 3 */
    vec a = (u[s] + u[2 * s]) * (1.f / 6), b = (u[2 * s] - u[s]) * (1.f / 6);
    vec c = u[3 * s] + u[4 * s], e = u[3 * s] - u[4 * s];
    u[0] = u[0] * 0.25f - a + c * (1.f / 24);
    u[s] = b + e * (1.f / 12), u[2 * s] = c * (1.f / 6) - a + u[5 * s];
}

/* Apply a matrix from both sides to a tile that is held in a 6x6 array. */
#define TRANSFORM(matrix, tile, from, to)                             \
    do {                                                              \
        UNROLL for (int i = 0; i < from; i++) matrix(tile + 6 * i, 1); \
        UNROLL for (int j = 0; j < to; j++) matrix(tile + j, 6);       \
    } while (0)
#define EACH(size) UNROLL for (int i = 0; i < size; i++) UNROLL for (int j = 0; j < size; j++)

typedef struct { i64 height, width, down, across; } Grid;
typedef struct { i64 pixel, y, x; } Corner;

INLINE Grid tiling(i64 height, i64 width) {
    return (Grid){height, width, ceil_div(height, 4), ceil_div(width, 4)};
}

INLINE Corner corner(Grid grid, i64 tile, int margin) {
    i64 row = tile / grid.across, y = row % grid.down * 4 - margin, x = tile % grid.across * 4 - margin;
    return (Corner){(row / grid.down * grid.height + y) * grid.width + x, y, x};
}

INLINE int inside(Grid grid, Corner at, int i, int j) {
    return (uint64_t)(at.y + i) < (uint64_t)grid.height && (uint64_t)(at.x + j) < (uint64_t)grid.width;
}

/* The 36 planes of a buffer lie a cache line more than their size apart, so that a tile's 36
 * vectors do not all compete for one cache set. */
INLINE i64 plane(i64 rows, i64 columns) { return rows * columns + 16; }

/* Transform `count` tiles of input patches (size 6) or of output gradients (size 4). */
INLINE void spread(const float *image, Grid grid, i64 channels, i64 first, i64 count, float *out,
                   i64 stride, const int size) {
    for (i64 t = 0; t < count; t++) {
        Corner at = corner(grid, first + t, size == 6);
        for (i64 c = 0; c < channels; c += LANES, out += LANES) {
            vec d[36];
            EACH(size) d[6 * i + j] = inside(grid, at, i, j)
                ? load(image + (at.pixel + i * grid.width + j) * channels + c, channels - c) : ZERO;
            if (size == 6) TRANSFORM(times_bt, d, 6, 6);
            else TRANSFORM(times_a, d, 4, 6);
            EACH(6) AT(out + (6 * i + j) * stride) = d[6 * i + j];
        }
    }
}

INLINE void collect(float *image, Grid grid, i64 channels, i64 first, i64 count, const float *in,
                    i64 stride) {
    for (i64 t = 0; t < count; t++) {
        Corner at = corner(grid, first + t, 0);
        for (i64 c = 0; c < channels; c += LANES, in += LANES) {
            vec m[36];
            EACH(6) m[6 * i + j] = AT(in + (6 * i + j) * stride);
            TRANSFORM(times_at, m, 6, 4);
            EACH(4) if (inside(grid, at, i, j))
                store(image + (at.pixel + i * grid.width + j) * channels + c, channels - c, m[6 * i + j]);
        }
    }
}

/* Memory is slow and the products leave it idle, so each of the 36 fetches a part of the rows that
 * tiles [first, first + count) will soon touch. */
typedef struct { const char *start; i64 part; } Ahead;

INLINE Ahead ahead(const float *image, Grid grid, i64 channels, i64 first, i64 count) {
    i64 from = corner(grid, first, 0).pixel, to = corner(grid, first + count, 0).pixel;
    return (Ahead){(const char *)(image + from * channels), round_up(ceil_div(4 * (to - from) * channels, 36), 64)};
}

INLINE void fetch(Ahead rows, int p) {
    for (i64 at = p * rows.part; at < (p + 1) * rows.part; at += 64) __builtin_prefetch(rows.start + at, 0, 2);
}

/* Small filters stay in cache beside a small block. Large ones stream past, once per block. */
INLINE i64 block_size(i64 inputs, i64 outputs) { return inputs * outputs <= 64 * 64 ? 16 : 64; }

/* y = conv(x, w), with w[tap, input, output] at tap * w_tap + input * w_input + output.
 * A negative w_tap flips the filter, which gives the gradient of the input. */
EXPORT int winograd(const float *x, const float *w, float *y, i64 w_tap, i64 w_input, i64 batch,
                    i64 height, i64 width, i64 inputs, i64 outputs, i64 threads) {
    Grid grid = tiling(height, width);
    i64 ins = round_up(inputs, LANES), outs = round_up(outputs, LANES), block = block_size(ins, outs);
    i64 u_plane = plane(inputs, outs), v_plane = plane(block, ins), m_plane = plane(block, outs);
    float *u = floats(36 * (u_plane + threads * (v_plane + m_plane)));
    if (!u) return NO_MEMORY;
    if (w_tap < 0) w -= 8 * w_tap;
#pragma omp parallel num_threads(threads)
    {
#pragma omp for schedule(static)
        for (i64 c = 0; c < inputs; c++)
            for (i64 k = 0; k < outputs; k += LANES) {
                vec g[36];
                EACH(3) g[6 * i + j] = load(w + (3 * i + j) * w_tap + c * w_input + k, outputs - k);
                TRANSFORM(times_g, g, 3, 6);
                EACH(6) AT(u + (6 * i + j) * u_plane + c * outs + k) = g[6 * i + j];
            }
        float *v = u + 36 * (u_plane + omp_get_thread_num() * (v_plane + m_plane)), *m = v + 36 * v_plane;
        Share tiles = my_share(batch * grid.down * grid.across);
        for (i64 first = tiles.first; first < tiles.end; first += block) {
            i64 count = MIN(block, tiles.end - first), rows = round_up(count, TILE_ROWS);
            spread(x, grid, inputs, first, count, v, v_plane, 6);
            Ahead next = ahead(x, grid, inputs, first + count, count), out = ahead(y, grid, outputs, first, count);
            for (int p = 0; p < 36; p++) {
                fetch(next, p), fetch(out, p);
                memset(v + p * v_plane + count * ins, 0, 4 * (rows - count) * ins);
                gemm(v + p * v_plane, ins, 1, u + p * u_plane, m + p * m_plane, rows, outs, inputs, 0);
            }
            collect(y, grid, outputs, first, count, m, m_plane);
        }
    }
    free(u);
    return DONE;
}

/* dw[output, 3, 3, input] = G'[sum over tiles of (A dy A') * (B' x B)]G */
EXPORT int winograd_weights(const float *x, const float *dy, float *dw, i64 batch, i64 height,
                            i64 width, i64 inputs, i64 outputs, i64 threads) {
    Grid grid = tiling(height, width);
    i64 ins = round_up(inputs, LANES), outs = round_up(outputs, LANES), rows = round_up(outputs, TILE_ROWS);
    i64 block = MAX(32, block_size(ins, outs)), total = batch * grid.down * grid.across;
    i64 u_plane = plane(rows, ins), v_plane = plane(block, ins), m_plane = plane(block, outs);
    i64 each = 36 * (u_plane + v_plane + m_plane);
    threads = MIN(threads, ceil_div(total, block)); /* every thread has work, and so a sum */
    float *scratch = floats(threads * each);
    if (!scratch) return NO_MEMORY;
#pragma omp parallel num_threads(threads)
    {
        float *u = scratch + omp_get_thread_num() * each, *v = u + 36 * u_plane, *m = v + 36 * v_plane;
        Share tiles = my_share(total);
        for (i64 first = tiles.first; first < tiles.end; first += block) {
            i64 count = MIN(block, tiles.end - first);
            spread(x, grid, inputs, first, count, v, v_plane, 6);
            spread(dy, grid, outputs, first, count, m, m_plane, 4);
            Ahead next_x = ahead(x, grid, inputs, first + count, count);
            Ahead next_dy = ahead(dy, grid, outputs, first + count, count);
            for (int p = 0; p < 36; p++) {
                fetch(next_x, p), fetch(next_dy, p);
                gemm(m + p * m_plane, 1, outs, v + p * v_plane, u + p * u_plane, rows, ins, count,
                     first > tiles.first);
            }
        }
#pragma omp barrier
        int team = omp_get_num_threads();
#pragma omp for schedule(static)
        for (i64 k = 0; k < outputs; k++)
            for (i64 c = 0; c < inputs; c += LANES) {
                vec g[36];
                const float *part = scratch + k * ins + c;
                EACH(6) g[6 * i + j] = AT(part + (6 * i + j) * u_plane);
                for (int t = 1; t < team; t++)
                    EACH(6) g[6 * i + j] += AT(part + t * each + (6 * i + j) * u_plane);
                TRANSFORM(times_gt, g, 6, 3);
                EACH(3) store(dw + (9 * k + 3 * i + j) * inputs + c, inputs - c, g[6 * i + j]);
            }
    }
    free(scratch);
    return DONE;
}
