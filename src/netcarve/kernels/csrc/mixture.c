/* A weighted sum of operations, as in a cell's node. Each operation is a row of units, with a batch norm after each.
 *
 * Every unit runs as a chain. Its batch norm is applied by the next unit or, with the operation's weight, by the pass
 * that adds it to the sum. For the backward pass, nothing is kept but each separable unit's raw output.
 */
#include "chain.h"

enum { SEPARABLE, MAX_UNIT, AVERAGE_UNIT, IDENTITY }; /* as in units.py */
enum { NO_NORM, RUNNING, BATCH };

/* Written by native_mixture.py. Tensors are named by their place in a table, whose place 0 is null. */
typedef struct {
    i64 kind, kernel, stride, padding, dilation, rectifies, height, width, inputs, outputs;
    i64 first_output; /* the first of the mixture's channels that this unit gives */
    i64 source;       /* 0 for the normalised output of the unit before */
    i64 term;         /* its weight, or -1 if it feeds the next unit */
    i64 filter, mixer, gamma, beta, norm;
    i64 kept; /* where its moments and, if separable, its outputs are kept */
    i64 seed;
    float *running_mean, *running_var;
    i64 *batches;
    double momentum, eps, dropout;
} Unit;

typedef struct {
    float **tensors, **gradients, *kept, *dweights;
    const float *weights;
    void *y;        /* the sum or, backward, its gradient */
    void *spare[2]; /* as large as y: a pool's output, or the gradients between units */
    i64 is_bfloat, in_pairs, batch, channels, down, across, threads;
    /* Scratch memory. The gradients of a chain's weights go here first, since several units may share a weight. */
    float *gamma, *beta, *scale, *dgamma, *dbeta, *dmoments[2], *dfilter, *dmixer;
    uint8_t *where;
} Mixture;

INLINE float *moments_of(const Mixture *m, const Unit *u) { return m->kept + u->kept; }
INLINE float gamma_of(const Mixture *m, const Unit *u, i64 c) {
    return u->gamma ? m->tensors[u->gamma][u->first_output + c] : 1;
}
INLINE float beta_of(const Mixture *m, const Unit *u, i64 c) {
    return u->beta ? m->tensors[u->beta][u->first_output + c] : 0;
}
INLINE void *output_of(const Mixture *m, const Unit *u) {
    return u->kind == SEPARABLE ? moments_of(m, u) + round_up(2 * u->outputs, 16) : m->spare[0];
}
INLINE void *part_of_y(const Mixture *m, const Unit *u) {
    return (char *)m->y + u->first_output * (m->is_bfloat ? 2 : 4);
}
INLINE Pass pass_of(const Mixture *m, i64 layers) {
    return (Pass){layers, m->batch, m->is_bfloat, m->is_bfloat, m->in_pairs};
}

INLINE Layer pointwise(const Mixture *m, i64 kind, i64 inputs, i64 outputs) {
    return (Layer){kind, LINEAR, inputs, outputs, 1, {m->down, m->down, 1, 1}, {m->across, m->across, 1, 1}};
}

INLINE void normalise_by(const Mixture *m, const Unit *u, Layer *l) {
    l->mean = moments_of(m, u), l->variance = l->mean + u->outputs, l->eps = u->eps;
}

/* Write a unit's one or two layers, and return a forward pass over them. */
static Pass describe(const Mixture *m, const Unit *u, Layer *layers) {
    Pass pass = pass_of(m, u->filter && u->mixer ? 2 : 1);
    pass.x = u->source ? m->tensors[u->source] : output_of(m, u - 1), pass.y = output_of(m, u);
    i64 kind = u->kind == MAX_UNIT ? MAX_POOL : u->kind == AVERAGE_UNIT ? AVERAGE_POOL : u->filter ? DEPTHWISE : DENSE;
    layers[0] = (Layer){kind,
                        u->rectifies ? RELU : LINEAR,
                        u->inputs,
                        u->filter ? u->inputs : u->outputs,
                        u->dilation,
                        {u->height, m->down, u->kernel, u->stride, u->padding},
                        {u->width, m->across, u->kernel, u->stride, u->padding}};
    layers[0].weight = m->tensors[u->filter ? u->filter : u->mixer];
    if (!u->source) {
        normalise_by(m, u - 1, layers);
        layers[0].gamma = m->tensors[u[-1].gamma], layers[0].beta = m->tensors[u[-1].beta];
    }
    layers[1] = pointwise(m, DENSE, u->inputs, u->outputs);
    layers[1].weight = m->tensors[u->mixer];
    return pass;
}

/* The layer that gives a last unit's term of the sum. */
static Layer weighted_norm(const Mixture *m, const Unit *u) {
    Layer l = pointwise(m, COPY, u->outputs, u->outputs);
    normalise_by(m, u, &l);
    for (i64 c = 0; c < u->outputs; c++) {
        m->gamma[c] = m->weights[u->term] * gamma_of(m, u, c);
        m->beta[c] = m->weights[u->term] * beta_of(m, u, c);
    }
    l.gamma = m->gamma, l.beta = m->beta;
    return l;
}

/* to += weight * dropout(from), and the sum of dropout(from) * other. The mask is a hash of each place,
 * so the backward pass makes it again. `to` or `other` may be null. */
typedef struct { const Mixture *m; const Unit *u; const void *from, *other; void *to; double *sums; } Skip;

static void add_skip_part(void *job, Part part) {
    const Skip skip = *(Skip *)job;
    const Mixture *m = skip.m;
    const float weight = m->weights[skip.u->term], survivor = skip.u->dropout < 1 ? 1 / (1 - skip.u->dropout) : 0;
    const int32_t threshold = skip.u->dropout * (1 << 24), is_bfloat = m->is_bfloat;
    const uint32_t seed = skip.u->seed;
    const i64 picture = m->down * m->across * m->channels;
    uvec lanes;
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane;
    Range mine = share(part, m->batch);
    skip.sums[part.index] = 0;
    for (i64 n = mine.first; n < mine.end; n++) {
        vec products = ZERO;
        for (i64 at = n * picture, left = picture; left > 0; at += LANES, left -= LANES) {
            vec value = get(skip.from, at, left, is_bfloat);
            if (threshold) {
                uvec hash = (lanes + (uint32_t)at) * 0x9E3779B1u + seed;
                hash = (hash ^ hash >> 16) * 0x85EBCA6Bu, hash = (hash ^ hash >> 13) * 0xC2B2AE35u;
                value *= blend((ivec)(hash >> 8) >= threshold, splat(survivor), ZERO);
            }
            if (skip.to) put(skip.to, at, left, is_bfloat, get(skip.to, at, left, is_bfloat) + weight * value);
            if (skip.other) products += value * get(skip.other, at, left, is_bfloat);
        }
        for (int lane = 0; lane < LANES; lane++) skip.sums[part.index] += products[lane];
    }
}

static double add_skip(const Mixture *m, const Unit *u, const void *from, void *to, const void *other) {
    double sums[m->threads], sum = 0;
    in_parallel(add_skip_part, &(Skip){m, u, from, other, to, sums}, m->threads);
    for (i64 thread = 0; thread < m->threads; thread++) sum += sums[thread];
    return sum;
}

static int forward(const Mixture *m, const Unit *u) {
    if (u->kind == IDENTITY) return add_skip(m, u, m->tensors[u->source], m->y, NULL), DONE;
    Layer layers[2];
    Pass pass = describe(m, u, layers);
    float *moments = moments_of(m, u);
    if (u->norm == BATCH) {
        pass.moments = moments, pass.momentum = u->momentum;
        pass.running_mean = u->running_mean + u->first_output, pass.running_variance = u->running_var + u->first_output;
        if (!u->first_output) ++*u->batches;
    } else
        for (i64 c = 0; c < u->outputs; c++) {
            moments[c] = u->norm ? u->running_mean[u->first_output + c] : 0;
            moments[u->outputs + c] = u->norm ? u->running_var[u->first_output + c] : 1;
        }
    if (run_chain(&pass, layers, m->threads)) return NO_MEMORY;
    if (u->term < 0) return DONE;
    Layer term = weighted_norm(m, u);
    pass = pass_of(m, 1);
    pass.x = output_of(m, u), pass.residual = pass.y = part_of_y(m, u), pass.y_step = m->channels;
    return run_chain(&pass, &term, m->threads);
}

static void add_gradient(const Mixture *m, i64 tensor, i64 offset, const float *gradient, i64 count, float factor) {
    float *total = m->gradients[tensor];
    for (i64 i = 0; total && i < count; i++) total[offset + i] += factor * gradient[i];
}

/* Take the sum's gradient back through a last unit's batch norm. That leaves m->scale and the moments' gradient. */
static int back_through_term(const Mixture *m, const Unit *u, float *dmoments) {
    Layer term = weighted_norm(m, u);
    term.dmoments = dmoments, term.dgamma = m->dgamma, term.dbeta = m->dbeta;
    Pass pass = pass_of(m, 1);
    pass.x = output_of(m, u), pass.dy = part_of_y(m, u), pass.y_step = m->channels;
    if (run_chain(&pass, &term, m->threads)) return NO_MEMORY;
    double dweight = 0;
    for (i64 c = 0; c < u->outputs; c++) {
        m->scale[c] = m->gamma[c] / __builtin_sqrtf(term.variance[c] + u->eps);
        dweight += gamma_of(m, u, c) * m->dgamma[c] + beta_of(m, u, c) * m->dbeta[c];
    }
    if (m->dweights) m->dweights[u->term] += dweight;
    add_gradient(m, u->gamma, u->first_output, m->dgamma, u->outputs, m->weights[u->term]);
    add_gradient(m, u->beta, u->first_output, m->dbeta, u->outputs, m->weights[u->term]);
    return DONE;
}

/* `turn` is 0 and 1 for neighbouring units: one buffer of a pair has this unit's gradients, and one the next's. */
static int backward(const Mixture *m, const Unit *u, int turn) {
    if (u->kind == IDENTITY) {
        double dweight = add_skip(m, u, m->y, m->gradients[u->source], m->dweights ? m->tensors[u->source] : NULL);
        if (m->dweights) m->dweights[u->term] += dweight;
        return DONE;
    }
    Layer layers[2];
    Pass pass = describe(m, u, layers);
    if (u->kind == MAX_UNIT) layers->where = m->where;
    if (u->kind != SEPARABLE && run_chain(&pass, layers, m->threads)) return NO_MEMORY;
    pass.dy = m->spare[turn];
    if (u->term >= 0) {
        if (back_through_term(m, u, m->dmoments[turn])) return NO_MEMORY;
        pass.dy = part_of_y(m, u), pass.y_step = m->channels, pass.dy_scale = m->scale;
    }
    if (u->norm == BATCH) pass.moments = moments_of(m, u), pass.dmoments = m->dmoments[turn];
    if (u->source) pass.dx = m->gradients[u->source], pass.adds_to_dx = 1;
    else {
        pass.dx = m->spare[!turn];
        layers->dmoments = m->dmoments[!turn], layers->dgamma = m->dgamma, layers->dbeta = m->dbeta;
    }
    if (m->gradients[u->filter]) layers[0].dweight = m->dfilter;
    if (m->gradients[u->mixer]) layers[pass.layers - 1].dweight = m->dmixer;
    if (run_chain(&pass, layers, m->threads)) return NO_MEMORY;
    add_gradient(m, u->filter, 0, m->dfilter, u->inputs * u->kernel * u->kernel, 1);
    add_gradient(m, u->mixer, 0, m->dmixer, u->inputs * u->outputs, 1);
    if (u->source) return DONE;
    add_gradient(m, u[-1].gamma, 0, m->dgamma, u->inputs, 1);
    add_gradient(m, u[-1].beta, 0, m->dbeta, u->inputs, 1);
    return DONE;
}

static i64 lay_out(Mixture *m, const Unit *units, i64 count, float *base) {
    Arena arena = {base};
    i64 filter = 0, mixer = 0, channels = m->channels;
    for (const Unit *u = units; u < units + count; u++)
        filter = MAX(filter, u->inputs * u->kernel * u->kernel), mixer = MAX(mixer, u->inputs * u->outputs);
    m->gamma = take(&arena, channels), m->beta = take(&arena, channels), m->scale = take(&arena, channels);
    m->dgamma = take(&arena, channels), m->dbeta = take(&arena, channels);
    m->dmoments[0] = take(&arena, 2 * channels), m->dmoments[1] = take(&arena, 2 * channels);
    m->dfilter = take(&arena, filter), m->dmixer = take(&arena, mixer);
    m->where =
        (uint8_t *)take(&arena, m->gradients ? m->batch * m->down * m->across * round_up(channels, LANES) / 4 : 0);
    return arena.used;
}

/* Without `gradients`, the sum is added to y. With them, y is its gradient, and the gradient of each tensor and of
 * the weights is added to what is not null. Every unit of a row gives all `channels`, at the output's size. */
EXPORT int mixture(const Unit *units, float **tensors, const float *weights, float *kept, void *spare,
                   void *second_spare, void *y, float **gradients, float *dweights, i64 is_bfloat, i64 in_pairs,
                   i64 count, i64 batch, i64 channels, i64 down, i64 across, i64 threads) {
    Mixture m = {tensors,   gradients, kept,  dweights, weights, y,      {spare, second_spare},
                 is_bfloat, in_pairs,  batch, channels, down,    across, threads};
    float *scratch = floats(lay_out(&m, units, count, NULL));
    if (!scratch) return NO_MEMORY;
    lay_out(&m, units, count, scratch);
    int status = DONE;
    for (i64 i = 0; i < count && status == DONE; i++)
        status = gradients ? backward(&m, units + count - 1 - i, i % 2) : forward(&m, units + i);
    free(scratch);
    return status;
}
