/* A weighted sum of operations, each a chain of units with a batch norm after every one.
 *
 * A thread takes the same pictures through every unit, and meets the others only to share batch statistics.
 * For the backward pass, nothing is kept but each separable unit's output, before its batch norm.
 */
#include "unit.h"

typedef struct {
    const Unit *units;
    float **tensors, *kept;
    float *spare; /* as large as the output: a pool's output, or the gradient between two units */
    const float *weights; /* null for ones */
    i64 count, batch, down, across, channels, backward;
    vec *scratch;
    double *totals;
    i64 scratch_each, totals_each, picture;
} Mixture;

static int allocate(Mixture *m, i64 threads) {
    for (i64 i = 0; i < m->count; i++)
        m->scratch_each = MAX(m->scratch_each, work_for(m->units + i, m->down, m->across, m->backward, NULL).size);
    m->scratch_each = round_up(m->scratch_each, 16), m->totals_each = 2 * round_up(m->channels, LANES) + 16;
    m->picture = m->down * m->across * m->channels;
    m->scratch = (vec *)floats(threads * m->scratch_each * LANES);
    m->totals = malloc(threads * m->totals_each * sizeof(double));
    if (m->scratch && m->totals) return DONE;
    free(m->scratch), free(m->totals);
    return NO_MEMORY;
}

INLINE float weight_of(const Mixture *m, const Unit *u) { return m->weights && u->term >= 0 ? m->weights[u->term] : 1; }
INLINE float gamma_of(const Mixture *m, const Unit *u, i64 c) { return u->gamma ? m->tensors[u->gamma][u->first_output + c] : 1; }
INLINE float beta_of(const Mixture *m, const Unit *u, i64 c) { return u->beta ? m->tensors[u->beta][u->first_output + c] : 0; }

INLINE float *output_of(const Mixture *m, const Unit *u, i64 n) {
    if (u->kind != SEPARABLE) return m->spare + n * m->picture;
    return m->kept + u->kept + round_up(2 * u->outputs, 16) + n * m->down * m->across * u->outputs;
}

INLINE i64 input_at(const Unit *u, i64 n) { return n * u->height * u->width * u->inputs; }

INLINE const float *input_of(const Mixture *m, const Unit *u, i64 n) {
    return u->source ? m->tensors[u->source] + input_at(u, n) : output_of(m, u - 1, n);
}

/* A unit's batch norm, times its weight in the mixture, as one multiply and one add. */
static void fold(const Mixture *m, const Unit *u, vec *scale, vec *shift) {
    const float *mean = m->kept + u->kept, *inverse = mean + u->outputs;
    for (i64 c = 0; c < u->outputs; c++) {
        float times = ((float *)scale)[c] = weight_of(m, u) * gamma_of(m, u, c) * inverse[c];
        ((float *)shift)[c] = weight_of(m, u) * beta_of(m, u, c) - mean[c] * times;
    }
}

static Work begin(const Mixture *m, const Unit *u, double **totals) {
    Work w = work_for(u, m->down, m->across, m->backward, m->scratch + omp_get_thread_num() * m->scratch_each);
    *totals = memset(m->totals + omp_get_thread_num() * m->totals_each, 0, m->totals_each * sizeof(double));
    memset(w.in_scale, 0, (2 * w.in_step + 4 * w.out_step) * sizeof(float));
    if (!u->source) fold(m, u - 1, w.in_scale, w.in_shift);
    else for (i64 c = 0; c < u->inputs; c++) ((float *)w.in_scale)[c] = 1;
    if (u->kind == SEPARABLE) prepare(&w, m->tensors[u->filter], m->tensors[u->mixer], m->backward);
    return w;
}

/* For each channel of some pictures, add to the sums of z and z * z or, with a g, of g and g * (z - mean).
 * Float32 sums are taken about the first pixel, or a large mean would swamp the variance. */
INLINE void add_moments(const Work *w, i64 pictures, const float *z, const float *g, i64 step, double *totals) {
    i64 channels = w->unit->outputs, pixels = pictures * w->pixels;
    vec *sums = w->shift, *products = w->slope;
    for (i64 top = 0; top < pixels; top += CHUNK)
        for (i64 c = 0, left = channels; c < channels; c += LANES, left -= LANES) {
            vec centre = g ? w->mean[c / LANES] : load(z + c, left), sum[2] = {0}, product[2] = {0};
            for (i64 p = top, end = MIN(top + CHUNK, pixels); p < end; p += 2)
                UNROLL for (int k = 0; k < 2; k++)
                    if (p + k < end) {
                        vec centred = load(z + (p + k) * channels + c, left) - centre;
                        vec other = g ? load(g + (p + k) * step + c, left) : centred;
                        sum[k] += other, product[k] += other * centred;
                    }
            sums[c / LANES] = (top ? sums[c / LANES] : ZERO) + sum[0] + sum[1];
            products[c / LANES] = (top ? products[c / LANES] : ZERO) + product[0] + product[1];
        }
    for (i64 c = 0; c < channels; c++) {
        double pivot = g ? 0 : z[c], sum = ((float *)sums)[c];
        totals[2 * c] += sum + pixels * pivot;
        totals[2 * c + 1] += ((float *)products)[c] + pivot * (2 * sum + pixels * pivot);
    }
}

INLINE double total(const Mixture *m, i64 index) {
    double sum = 0;
    for (int thread = 0; thread < omp_get_num_threads(); thread++) sum += m->totals[thread * m->totals_each + index];
    return sum;
}

static void settle_statistics(const Mixture *m, const Unit *u) {
    double count = m->batch * m->down * m->across;
    for (i64 c = 0; c < u->outputs; c++) {
        float *running_mean = u->running_mean + u->first_output + c, *running_var = u->running_var + u->first_output + c;
        double mean = u->norm ? *running_mean : 0, variance = u->norm ? *running_var : 1;
        if (u->norm == BATCH) {
            mean = total(m, 2 * c) / count, variance = total(m, 2 * c + 1) / count - mean * mean;
            if (variance < 0) variance = 0;
            *running_mean += u->momentum * (mean - *running_mean);
            *running_var += u->momentum * (variance * count / (count - 1) - *running_var);
        }
        m->kept[u->kept + c] = mean, m->kept[u->kept + u->outputs + c] = 1 / __builtin_sqrt(variance + u->eps);
    }
    if (u->norm == BATCH && !u->first_output) ++*u->batches;
}

/* to += weight * dropout(from), and the sum of dropout(from) * other. The mask is a hash of each place,
 * so the backward pass makes it again. `to` or `other` may be null. */
static double add_identity(const Mixture *m, const Unit *u, Share mine, const float *from, float *to, const float *other) {
    typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
    float weight = weight_of(m, u), survivor = u->dropout < 1 ? 1 / (1 - u->dropout) : 0;
    int32_t threshold = u->dropout * (1 << 24);
    uvec lanes;
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane;
    double sum = 0;
    for (i64 n = mine.first; n < mine.end; n++) {
        vec products = ZERO;
        for (i64 at = n * m->picture, left = m->picture; left > 0; at += LANES, left -= LANES) {
            vec value = load(from + at, left);
            if (threshold) {
                uvec hash = (lanes + (uint32_t)at) * 0x9E3779B1u + (uint32_t)u->seed;
                hash = (hash ^ hash >> 16) * 0x85EBCA6Bu, hash = (hash ^ hash >> 13) * 0xC2B2AE35u;
                value *= blend((ivec)(hash >> 8) >= threshold, splat(survivor), ZERO);
            }
            if (to) store(to + at, left, load(to + at, left) + weight * value);
            if (other) products += value * load(other + at, left);
        }
        for (int lane = 0; lane < LANES; lane++) sum += products[lane];
    }
    return sum;
}

/* The last pictures of one pass are still in cache, so the next pass begins with them. */
#define FIRST_TO_LAST for (i64 n = mine.first, some; (some = MIN(w.group, mine.end - n)) > 0; n += some)
#define LAST_TO_FIRST for (i64 n = mine.end, some; some = MIN(w.group, n - mine.first), n -= some, some > 0;)

static void forward(const Mixture *m, const Unit *u, Share mine, float *y) {
    if (u->kind == IDENTITY) return (void)add_identity(m, u, mine, m->tensors[u->source], y, NULL);
    double *totals;
    Work w = begin(m, u, &totals);
    FIRST_TO_LAST {
        unit_forward(&w, some, input_of(m, u, n), output_of(m, u, n));
        if (u->norm == BATCH) add_moments(&w, some, output_of(m, u, n), NULL, 0, totals);
    }
#pragma omp barrier
#pragma omp single
    settle_statistics(m, u);
    if (u->term < 0) return;
    fold(m, u, w.scale, w.shift);
    i64 outputs = u->outputs, step = m->channels;
    LAST_TO_FIRST {
        const float *z = output_of(m, u, n);
        float *to = y + n * m->picture + u->first_output;
        for (i64 top = 0; top < some * w.pixels; top += CHUNK)
            for (i64 c = 0, left = outputs; c < outputs; c += LANES, left -= LANES) {
                vec scale = w.scale[c / LANES], shift = w.shift[c / LANES];
                for (i64 p = top, end = MIN(top + CHUNK, some * w.pixels); p < end; p++) {
                    vec value = load(z + p * outputs + c, left) * scale + shift;
                    store(to + p * step + c, left, u->rectified ? rectify(value) : value + load(to + p * step + c, left));
                }
            }
    }
}

/* From the sums of g and g * (z - mean): how g passes the batch norm, and the gradients of its own weights. */
static void settle_gradients(const Mixture *m, const Unit *u, const Work *w, float **gradients, float *dweights) {
    double count = m->batch * w->pixels, weight = weight_of(m, u), dweight = 0;
    int writes = omp_get_thread_num() == 0;
    for (i64 c = 0; c < u->outputs; c++) {
        double inverse = m->kept[u->kept + u->outputs + c], sum = total(m, 2 * c), product = total(m, 2 * c + 1) * inverse;
        double scale = ((float *)w->scale)[c] = weight * gamma_of(m, u, c) * inverse;
        ((float *)w->shift)[c] = u->norm == BATCH ? -scale * sum / count : 0;
        ((float *)w->slope)[c] = u->norm == BATCH ? -scale * product * inverse / count : 0;
        dweight += gamma_of(m, u, c) * product + beta_of(m, u, c) * sum;
        if (writes && gradients[u->gamma]) gradients[u->gamma][u->first_output + c] += weight * product;
        if (writes && gradients[u->beta]) gradients[u->beta][u->first_output + c] += weight * sum;
    }
    if (writes && dweights && u->term >= 0) dweights[u->term] += dweight;
}

static void gather_weights(const Mixture *m, const Unit *u, float **gradients) {
    Work w = work_for(u, m->down, m->across, 1, m->scratch);
    if (gradients[u->filter]) add_taps(&w.forth, w.dtaps, omp_get_num_threads(), m->scratch_each, gradients[u->filter]);
    for (int thread = 0; gradients[u->mixer] && thread < omp_get_num_threads(); thread++)
        for (i64 out = 0; out < u->outputs; out++)
            for (i64 in = 0; in < u->inputs; in++)
                gradients[u->mixer][out * u->inputs + in] += ((float *)(w.dmixer + thread * m->scratch_each))[out * w.in_step + in];
}

static void through_last_relu(const Mixture *m, const Unit *u, const Work *w, Share mine, const float *dy) {
    fold(m, u, w->scale, w->shift);
    const float *z = output_of(m, u, 0);
    for (i64 at = mine.first * m->picture, channels = m->channels; at < mine.end * m->picture; at += channels)
        for (i64 c = 0, left = channels; c < channels; c += LANES, left -= LANES) {
            vec value = load(z + at + c, left) * w->scale[c / LANES] + w->shift[c / LANES];
            store(m->spare + at + c, left, blend(value > 0, load(dy + at + c, left), ZERO));
        }
}

static void backward(const Mixture *m, const Unit *u, Share mine, const float *dy, float **gradients, float *dweights) {
    double *totals;
    Work w = begin(m, u, &totals);
    if (u->kind == IDENTITY) {
        totals[0] = add_identity(m, u, mine, dy, gradients[u->source], dweights ? m->tensors[u->source] : NULL);
#pragma omp barrier
#pragma omp single
        if (dweights) dweights[u->term] += total(m, 0);
        return;
    }
    const float *g = u->term < 0 || u->rectified ? m->spare : dy + u->first_output;
    if (u->rectified) through_last_relu(m, u, &w, mine, dy);
    memcpy(w.mean, m->kept + u->kept, u->outputs * sizeof(float));
    FIRST_TO_LAST {
        if (u->kind != SEPARABLE) unit_forward(&w, some, input_of(m, u, n), output_of(m, u, n));
        add_moments(&w, some, output_of(m, u, n), g + n * m->picture, m->channels, totals);
    }
#pragma omp barrier
    settle_gradients(m, u, &w, gradients, dweights);
    int learn = gradients[u->filter] || gradients[u->mixer];
    LAST_TO_FIRST {
        float *dx = u->source ? gradients[u->source] : m->spare;
        unit_backward(&w, some, input_of(m, u, n), output_of(m, u, n), g + n * m->picture, m->channels,
                      dx ? dx + input_at(u, n) : NULL, !u->source, learn);
    }
#pragma omp barrier
#pragma omp single
    if (learn) gather_weights(m, u, gradients);
}

/* Without `gradients`, y takes the sum. With them, y is its gradient, and the gradient of each tensor and of
 * the weights is added to what is not null. Every unit of a chain gives all `channels`, at the output's size. */
EXPORT int mixture(const Unit *units, float **tensors, const float *weights, float *kept, float *spare, float *y,
                   float **gradients, float *dweights, i64 count, i64 batch, i64 channels, i64 down, i64 across,
                   i64 threads) {
    Mixture m = {units, tensors, kept, spare, weights, count, batch, down, across, channels, gradients != NULL};
    if (allocate(&m, threads)) return NO_MEMORY;
#pragma omp parallel num_threads(threads)
    {
        Share mine = my_share(batch);
        if (!gradients && !units[count - 1].rectified) memset(y + mine.first * m.picture, 0, (mine.end - mine.first) * m.picture * sizeof(float));
        for (i64 i = 0; i < count; i++)
            if (gradients) backward(&m, units + count - 1 - i, mine, y, gradients, dweights);
            else forward(&m, units + i, mine, y);
    }
    free(m.scratch), free(m.totals);
    return DONE;
}
