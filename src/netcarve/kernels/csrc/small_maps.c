/* A wide 3x3 convolution of stride 1 and padding 1 on small maps, by Winograd's tiles, in float32.
 *
 * Here the filters are larger than the pictures. So the threads divide the filters, not the batch, and each block of
 * them is transformed in cache and used at once. The tiles' side `m` is whichever of 2, 3 and 4 fits the maps best.
 */
#include "winograd.h"

#define PANEL (LANES == 16 ? 2 * LANES : 6 * LANES) /* channels of the result in one block */
#define DEPTH 128                                   /* channels that are summed over in one block */

/* Pictures, and their transformed tiles as planes of [tile][channel]. */
typedef struct { float *pictures, *planes; i64 channels, step, apart; } Side;

typedef struct {
    i64 m, height, width, down, across, tiles;
    Side from, to;
    float *weight, *scratch;
    i64 scratch_each;
    int is_transposed; /* whether this is the convolution that gives the input's gradient */
} Job;

#define BY_TILE_SIDE(function, ...) \
    (job->m == 2 ? function(__VA_ARGS__, 2) : job->m == 3 ? function(__VA_ARGS__, 3) : function(__VA_ARGS__, 4))

typedef struct { i64 pixel, y, x; } Corner;

INLINE Corner corner_of(const Job *job, i64 tile, int margin) {
    i64 row = tile / job->across, y = row % job->down * job->m - margin, x = tile % job->across * job->m - margin;
    return (Corner){(row / job->down * job->height + y) * job->width + x, y, x};
}

INLINE int is_in_picture(const Job *job, Corner at, int i, int j) {
    return (uint64_t)(at.y + i) < (uint64_t)job->height && (uint64_t)(at.x + j) < (uint64_t)job->width;
}

#define PIXEL(side, at) (side.pictures + (at.pixel + i * job->width + j) * side.channels + c)

/* Transform input patches or, without `are_patches`, the gradients of output tiles. */
INLINE void spread(const Job *job, Side side, Range tiles, const int are_patches, const int m) {
    for (i64 tile = tiles.first; tile < tiles.end; tile++) {
        Corner at = corner_of(job, tile, are_patches);
        for (i64 c = 0; c < side.channels; c += LANES) {
            Tile t;
            EACH(m + 2 * are_patches)
                t[i][j] =
                    tile < job->tiles && is_in_picture(job, at, i, j) ? load(PIXEL(side, at), side.channels - c) : ZERO;
            are_patches ? from_patch(t, m) : from_outputs(t, m);
            store_planes(t, side.planes + tile * side.step + c, side.apart, m);
        }
    }
}

static void spread_sides(void *data, Part part) {
    const Job *job = data;
    Range tiles = share(part, round_up(job->tiles, TILE_ROWS));
    BY_TILE_SIDE(spread, job, job->from, tiles, 1);
    if (job->to.planes) BY_TILE_SIDE(spread, job, job->to, tiles, 0);
}

INLINE void convolve_panel(const Job *job, Range panel, float *scratch, const int m) {
    const Side from = job->from, to = job->to;
    const i64 planes = (m + 2) * (m + 2), filter_plane = plane_size(DEPTH, PANEL);
    const i64 sum_plane = plane_size(round_up(job->tiles, TILE_ROWS), PANEL);
    float *filters = scratch, *sums = scratch + planes * filter_plane;
    for (i64 first = 0; first < from.channels; first += DEPTH) {
        Range depth = {first, MIN(first + DEPTH, from.channels)};
        if (job->is_transposed)
            transform_filters(job->weight, to.channels, depth, panel, filters, PANEL, filter_plane, 0, 1, m);
        else transform_filters(job->weight, from.channels, panel, depth, filters, PANEL, filter_plane, 1, 0, m);
        for (i64 p = 0; p < planes; p++)
            gemm(from.planes + p * from.apart + first, from.step, 1, filters + p * filter_plane, PANEL,
                 sums + p * sum_plane, PANEL, job->tiles, length(panel), length(depth), first ? ACCUMULATE : 0, NULL);
    }
    for (i64 tile = 0; tile < job->tiles; tile++) {
        Corner at = corner_of(job, tile, 0);
        for (i64 c = panel.first; c < panel.end; c += LANES) {
            Tile t;
            load_planes(t, sums + tile * PANEL + c - panel.first, sum_plane, m), to_outputs(t, m);
            EACH(m) if (is_in_picture(job, at, i, j)) store(PIXEL(to, at), to.channels - c, t[i][j]);
        }
    }
}

/* The gradient of the filters of some outputs: G'[sum over tiles of (A dy A') * (B' x B)]G */
INLINE void learn_panel(const Job *job, Range outs, float *sums, const int m) {
    const Side x = job->from, dy = job->to;
    const i64 step = row_step(DEPTH), apart = plane_size(PANEL, step);
    for (i64 first = 0; first < x.channels; first += DEPTH) {
        i64 count = MIN(DEPTH, x.channels - first);
        for (i64 p = 0; p < (m + 2) * (m + 2); p++)
            gemm(dy.planes + p * dy.apart + outs.first, 1, dy.step, x.planes + p * x.apart + first, x.step,
                 sums + p * apart, step, length(outs), count, job->tiles, 0, NULL);
        for (i64 out = outs.first; out < outs.end; out++)
            for (i64 c = 0; c < count; c += LANES) {
                Tile t;
                load_planes(t, sums + (out - outs.first) * step + c, apart, m), to_filter(t, m);
                EACH(3) store(job->weight + (9 * out + 3 * i + j) * x.channels + first + c, count - c, t[i][j]);
            }
    }
}

static void each_panel(void *data, Part part) {
    const Job *job = data;
    Range mine = share(part, ceil_div(job->to.channels, PANEL));
    for (i64 index = mine.first; index < mine.end; index++) {
        Range panel = {index * PANEL, MIN((index + 1) * PANEL, job->to.channels)};
        float *scratch = job->scratch + part.index * job->scratch_each;
        if (job->to.planes) BY_TILE_SIDE(learn_panel, job, panel, scratch); /* only the weight's gradient has them */
        else BY_TILE_SIDE(convolve_panel, job, panel, scratch);
    }
}

enum { OUTPUT, INPUT_GRADIENT, WEIGHT_GRADIENT }; /* as in small_maps.py */

/* Compute what is `wanted` from the other two. For the input's gradient, `from` is dy and `to` is dx. For the
 * weight's, `from` is x and `to` is dy. */
EXPORT int small_maps(float *from, float *to, float *weight, i64 wanted, i64 m, i64 batch, i64 height, i64 width,
                      i64 from_channels, i64 to_channels, i64 threads) {
    Job job = {m, height, width, ceil_div(height, m), ceil_div(width, m), .weight = weight};
    job.tiles = batch * job.down * job.across, job.is_transposed = wanted == INPUT_GRADIENT;
    i64 planes = (m + 2) * (m + 2), rows = round_up(job.tiles, TILE_ROWS);
    job.from = (Side){from, NULL, from_channels, row_step(from_channels), plane_size(rows, row_step(from_channels))};
    job.to = (Side){to, NULL, to_channels, row_step(to_channels), plane_size(rows, row_step(to_channels))};
    int learns = wanted == WEIGHT_GRADIENT;
    job.scratch_each =
        planes * (learns ? plane_size(PANEL, row_step(DEPTH)) : plane_size(DEPTH, PANEL) + plane_size(rows, PANEL));
    float *memory = floats(planes * (job.from.apart + (learns ? job.to.apart : 0)) + threads * job.scratch_each);
    if (!memory) return NO_MEMORY;
    job.scratch = memory, job.from.planes = memory + threads * job.scratch_each;
    if (learns) job.to.planes = job.from.planes + planes * job.from.apart;
    in_parallel(spread_sides, &job, threads);
    in_parallel(each_panel, &job, threads);
    free(memory);
    return DONE;
}
