/* Muon's Newton-Schulz iteration, for many matrices at once. Each thread takes whole matrices.
 *
 * It iterates on the Gram matrix of the shorter side, and applies the product of the steps once. Of a product
 * that is symmetric by its form, only half is computed. The others are symmetric but for rounding, and taking them
 * to be so would magnify that.
 */
#include "gemm.h"

#define PANEL (LANES == 16 ? 3 * LANES : 6 * LANES) /* a multiple of TILE_ROWS */
#define DEPTH 256                                   /* of a panel that stays in the first-level cache */

typedef struct { float *values; i64 rows, columns, thread; } Matrix; /* written by orthogonalising.py */

typedef struct {
    const Matrix *matrices;
    i64 count, iterations, scratch_each;
    float a, b, c, *scratch;
} Job;

typedef struct { float *tall, *wide, *gram, *step, *product, *spare; } Buffers;

INLINE i64 whole(i64 count) { return round_up(count, MAX(LANES, TILE_ROWS)); }

static Buffers buffers_for(Matrix m, Arena *arena) {
    i64 side = MIN(m.rows, m.columns), other = MAX(m.rows, m.columns), square = whole(side) * row_step(whole(side));
    Buffers b;
    b.tall = take(arena, whole(other) * row_step(whole(side))), b.wide = take(arena, whole(side) * row_step(other));
    b.gram = take(arena, square), b.step = take(arena, square), b.product = take(arena, square),
    b.spare = take(arena, square);
    return b;
}

/* c = a' b, which must be symmetric. All three have the same step. */
static void symmetric_product(const float *a, const float *b, float *c, i64 side, i64 depth) {
    i64 step = row_step(whole(side));
    for (i64 first = 0; first < side; first += PANEL) {
        i64 end = MIN(first + PANEL, side);
        for (i64 k = 0; k < depth; k += DEPTH)
            gemm(a + k * step, 1, step, b + k * step + first, step, c + first, step, end, end - first,
                 MIN(DEPTH, depth - k), k ? ACCUMULATE : 0, NULL);
        transpose_rows(c + first, step, (Range){0, first}, end - first, c + first * step, step, 0);
    }
}

static void square_product(const float *a, const float *b, float *c, i64 side) {
    i64 step = row_step(whole(side));
    gemm(a, step, 1, b, step, c, step, side, side, side, 0, NULL);
}

INLINE void swap(float **one, float **other) {
    float *was = *one;
    *one = *other, *other = was;
}

static void orthogonalise_one(const Job *job, Matrix m, float *scratch) {
    const int is_wide = m.rows < m.columns;
    const i64 side = MIN(m.rows, m.columns), other = MAX(m.rows, m.columns), step = row_step(whole(side)),
              size = side * step;
    const Range rows = {0, m.rows};
    Arena arena = {scratch};
    Buffers b = buffers_for(m, &arena);
    memset(b.gram, 0, (scratch + arena.used - b.gram) * sizeof(float));
    if (is_wide) transpose_rows(m.values, m.columns, rows, m.columns, b.tall, step, 0);
    else copy_rows(m.values, m.columns, rows, m.columns, b.tall, step);

    /* Scale to a norm of one first, or the squares of small gradients would vanish. */
    vec squares = ZERO;
    for (i64 row = 0; row < other; row++)
        for (i64 c = 0; c < side; c += LANES) squares += AT(b.tall + row * step + c) * AT(b.tall + row * step + c);
    float norm = 0;
    for (int lane = 0; lane < LANES; lane++) norm += squares[lane];
    const float scale = 1 / (__builtin_sqrtf(norm) + 1e-20f);
    for (i64 row = 0; row < other; row++)
        for (i64 c = 0; c < side; c += LANES) AT(b.tall + row * step + c) *= scale;

    symmetric_product(b.tall, b.tall, b.gram, side, other);
    for (i64 iteration = 0; iteration < job->iterations; iteration++) {
        symmetric_product(b.gram, b.gram, b.step, side, side);
        for (i64 i = 0; i < size; i += LANES) AT(b.step + i) = job->b * AT(b.gram + i) + job->c * AT(b.step + i);
        for (i64 i = 0; i < side; i++) b.step[i * step + i] += job->a;
        if (iteration) square_product(b.product, b.step, b.spare, side), swap(&b.product, &b.spare);
        else memcpy(b.product, b.step, size * sizeof(float));
        if (iteration + 1 == job->iterations) break;
        square_product(b.gram, b.step, b.spare, side);
        symmetric_product(b.step, b.spare, b.gram, side, side);
    }

    /* tall times the product, a few rows at a time. */
    for (i64 first = 0; first < other; first += whole(side)) {
        Range some = {0, MIN(whole(side), other - first)};
        gemm(b.tall + first * step, step, 1, b.product, step, b.spare, step, some.end, side, side, 0, NULL);
        if (is_wide) transpose_rows(b.spare, step, some, side, b.wide + first, row_step(other), 0);
        for (i64 row = 0; !is_wide && row < some.end; row++)
            memcpy(m.values + (first + row) * side, b.spare + row * step, side * sizeof(float));
    }
    for (i64 row = 0; is_wide && row < side; row++)
        memcpy(m.values + row * other, b.wide + row * row_step(other), other * sizeof(float));
}

static void orthogonalise_own(void *data, Part part) {
    const Job *job = data;
    for (const Matrix *m = job->matrices; m < job->matrices + job->count; m++)
        if (m->thread == part.index) orthogonalise_one(job, *m, job->scratch + part.index * job->scratch_each);
}

/* Each step is x = (a + b G + c G G) x, for G = x x'. The matrices are changed in place. */
EXPORT int orthogonalise(const Matrix *matrices, i64 count, double a, double b, double c, i64 iterations, i64 threads) {
    Job job = {matrices, count, iterations, 0, a, b, c};
    for (i64 i = 0; i < count; i++) {
        Arena arena = {NULL};
        buffers_for(matrices[i], &arena);
        job.scratch_each = MAX(job.scratch_each, arena.used);
    }
    job.scratch = floats(threads * job.scratch_each);
    if (!job.scratch) return NO_MEMORY;
    in_parallel(orthogonalise_own, &job, threads);
    free(job.scratch);
    return DONE;
}
