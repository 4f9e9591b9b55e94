/* Makes a batch of augmented pictures from their bytes, one picture at a time in cache. Its twin is in data/. */
#include "threads.h"

typedef float Pixel __attribute__((vector_size(16), aligned(4))); /* up to four channels */

typedef struct {
    const uint8_t *store; /* lines of width * channels bytes */
    const i64 *lines;     /* [picture][row]: the line that each row is */
    const i64 *columns;   /* [picture][column]: the pixel of its line that each column is */
    const float *views;   /* [picture][2][3], as `affine_grid` takes them; or null */
    const float *colours; /* [picture][brightness, contrast, saturation]; or null */
    const float *scale, *offset; /* of each value in a line */
    float *out;
    i64 count, height, width, channels;
    float *scratch;
    i64 scratch_each;
} Job;

INLINE void gather(const Job *job, i64 n, float *to, const i64 step, const i64 channels) {
    const i64 width = job->width, *columns = job->columns + n * width;
    for (i64 row = 0; row < job->height; row++) {
        const uint8_t *line = job->store + job->lines[n * job->height + row] * width * channels;
        for (i64 column = 0; column < width; column++, to += step)
            for (i64 c = 0; c < channels; c++) to[c] = line[columns[column] * channels + c];
    }
}

/* Reflect coordinates at the picture's edges, which lie half a pixel outside its first and its last pixel. */
INLINE vec reflected(vec coordinate, float size) {
    vec distance = (vec)((ivec)(coordinate + 0.5f) & 0x7FFFFFFF);
    distance -= 2 * size * __builtin_convertvector(__builtin_convertvector(distance * (0.5f / size), ivec), vec);
    return smaller(splat(size - 1), larger(ZERO, smaller(distance, 2 * size - distance) - 0.5f));
}

/* Sample bilinearly, as `grid_sample` does with reflection. `from` has a row and a pixel to spare. */
INLINE void resample(const Job *job, const float *view, const Pixel *from, float *to, const i64 channels) {
    const i64 height = job->height, width = job->width;
    vec lanes;
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane;
    for (i64 row = 0; row < height; row++)
        for (i64 first = 0; first < width; first += LANES) {
            vec u = (2 * (lanes + (float)first) + 1) / (float)width - 1;
            float v = (2.f * row + 1) / height - 1;
            vec x = reflected((view[0] * u + (view[1] * v + view[2] + 1)) * (0.5f * width) - 0.5f, width);
            vec y = reflected((view[3] * u + (view[4] * v + view[5] + 1)) * (0.5f * height) - 0.5f, height);
            ivec left = __builtin_convertvector(x, ivec), top = __builtin_convertvector(y, ivec);
            float across[LANES], down[LANES];
            int32_t corners[LANES];
            AT(across) = x - __builtin_convertvector(left, vec), AT(down) = y - __builtin_convertvector(top, vec);
            *(ivec *)corners = top * (int32_t)width + left;
            for (i64 i = 0; i < MIN(LANES, width - first); i++, to += channels) {
                const Pixel *p = from + corners[i];
                Pixel upper = p[0] + across[i] * (p[1] - p[0]),
                      lower = p[width] + across[i] * (p[width + 1] - p[width]);
                *(Pixel *)to = upper + down[i] * (lower - upper); /* the next pixel replaces the excess */
            }
        }
}

INLINE void recolour(const Job *job, const float *factors, float *values, const i64 channels) {
    const i64 size = job->height * job->width * channels;
    const float brightness = factors[0], contrast = factors[1], saturation = factors[2];
    vec sums = ZERO;
    for (i64 i = 0; i < size; i += LANES) sums += load(values + i, size - i);
    float mean = 0; /* which a change of saturation keeps */
    for (int lane = 0; lane < LANES; lane++) mean += sums[lane] / size;
    for (i64 i = 0; i < size; i += channels) {
        float gray = 0;
        for (i64 c = 0; c < channels; c++) gray += values[i + c] * (1.f / channels);
        for (i64 c = 0; c < channels; c++) values[i + c] = gray + saturation * (values[i + c] - gray);
    }
    for (i64 i = 0; i < size; i += LANES)
        AT(values + i) = smaller(splat(255), larger(ZERO, brightness * (mean + contrast * (AT(values + i) - mean))));
}

INLINE void make(const Job *job, Part part, const i64 channels) {
    const i64 line = job->width * channels, size = job->height * line;
    float *values = job->scratch + part.index * job->scratch_each, *source = values + round_up(size + LANES, 16);
    memset(values, 0, job->scratch_each * sizeof(float));
    Range mine = share(part, job->count);
    for (i64 n = mine.first; n < mine.end; n++) {
        if (job->views) {
            gather(job, n, source, 4, channels);
            resample(job, job->views + 6 * n, (Pixel *)source, values, channels);
        } else
            gather(job, n, values, channels, channels);
        if (job->colours) recolour(job, job->colours + 3 * n, values, channels);
        for (i64 at = 0; at < size; at += line)
            for (i64 i = 0, left = line; i < line; i += LANES, left -= LANES)
                store(job->out + n * size + at + i, left,
                      AT(values + at + i) * load(job->scale + i, left) + load(job->offset + i, left));
    }
}

static void make_part(void *data, Part part) {
    const Job job = *(Job *)data;
    job.channels == 3 ? make(&job, part, 3) : make(&job, part, 1);
}

/* The pictures have one channel or three. */
EXPORT int pictures(const uint8_t *store, const i64 *lines, const i64 *columns, const float *views,
                    const float *colours, const float *scale, const float *offset, float *out, i64 count, i64 height,
                    i64 width, i64 channels, i64 threads) {
    i64 each =
        round_up(height * width * channels + LANES, 16) + (views ? round_up(4 * ((height + 1) * width + 1), 16) : 0);
    Job job = {store, lines, columns, views, colours, scale, offset, out, count, height, width, channels};
    job.scratch = floats(threads * each), job.scratch_each = each;
    if (!job.scratch) return NO_MEMORY;
    in_parallel(make_part, &job, threads);
    free(job.scratch);
    return DONE;
}
