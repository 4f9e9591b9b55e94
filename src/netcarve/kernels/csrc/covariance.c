/* The mean and the covariance of a tensor's channels. They give the batch statistics after a 1x1 convolution without
 * running it. */
#include "gemm.h"

#define CHUNK 128 /* pixels that are summed in float32 before they join a float64 total */

typedef struct {
    const void *x;
    i64 is_bfloat, pixels, channels, step, scratch_each;
    float *scratch;
} Job;

/* One thread's buffers. `totals` has the sums of the products, and then a row with the sums of the values. */
typedef struct { float *chunk, *products; double *totals; } Buffers;

INLINE Buffers buffers_of(const Job *job, Arena *arena) {
    i64 rows = round_up(job->channels, TILE_ROWS);
    float *chunk = take(arena, CHUNK * job->step), *products = take(arena, rows * job->step);
    return (Buffers){chunk, products, (double *)take(arena, 2 * (job->channels + 1) * job->step)};
}

INLINE vec channels_at(const Job *job, i64 pixel, i64 c) {
    return get(job->x, pixel * job->channels + c, job->channels - c, job->is_bfloat);
}

/* Sums are taken about the first pixel, or a large mean would swamp the covariance. */
static void add_up(void *data, Part part) {
    const Job job = *(Job *)data;
    Arena arena = {memset(job.scratch + part.index * job.scratch_each, 0, job.scratch_each * sizeof(float))};
    Buffers b = buffers_of(&job, &arena);
    Range mine = share(part, job.pixels);
    for (i64 first = mine.first; first < mine.end; first += CHUNK) {
        i64 count = MIN(CHUNK, mine.end - first);
        for (i64 c = 0; c < job.channels; c += LANES) {
            vec pivot = channels_at(&job, 0, c), sum = ZERO;
            for (i64 p = 0; p < count; p++)
                sum += AT(b.chunk + p * job.step + c) = channels_at(&job, first + p, c) - pivot;
            for (int lane = 0; lane < LANES; lane++) b.totals[job.channels * job.step + c + lane] += sum[lane];
        }
        gemm(b.chunk, 1, job.step, b.chunk, job.step, b.products, job.step, job.channels, job.channels, count, 0, NULL);
        for (i64 i = 0; i < job.channels * job.step; i++) b.totals[i] += b.products[i];
    }
}

EXPORT int covariance(const void *x, i64 is_bfloat, double *mean, double *matrix, i64 pixels, i64 channels,
                      i64 threads) {
    Job job = {x, is_bfloat, pixels, channels, round_up(channels, LANES)};
    Arena arena = {NULL};
    buffers_of(&job, &arena);
    job.scratch_each = arena.used, job.scratch = floats(threads * arena.used);
    if (!job.scratch) return NO_MEMORY;
    in_parallel(add_up, &job, threads);
    arena = (Arena){job.scratch};
    double *totals = buffers_of(&job, &arena).totals, *sums = totals + channels * job.step;
    for (i64 thread = 1; thread < threads; thread++)
        for (i64 i = 0; i < (channels + 1) * job.step; i++) totals[i] += totals[thread * job.scratch_each / 2 + i];
    for (i64 i = 0; i < channels; i++) {
        mean[i] = channels_at(&job, 0, i)[0] + sums[i] / pixels;
        for (i64 j = 0; j < channels; j++)
            matrix[i * channels + j] = (totals[i * job.step + j] - sums[i] * sums[j] / pixels) / pixels;
    }
    free(job.scratch);
    return DONE;
}
