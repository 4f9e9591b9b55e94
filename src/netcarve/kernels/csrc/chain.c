/* Cuts a batch into tiles, and takes each through a chain's layers. */
#include "chain.h"

#define TILE_FLOATS 40000  /* in all the layers of one band, so that they stay in the second-level cache */
#define WHOLE_UP_TO 16     /* rows. Narrower bands would mostly repeat their neighbours' work. */
#define SPARE_PIXELS 8     /* after a tile, for loops that go in whole runs */
#define TILE_PIXELS 256    /* small pictures go together, to share each load of the weights */

static const Kind *const KINDS[] = {&copy_kind, &dense_kind, &depthwise_kind, &winograd_kind,
                                    &pool_kind, &pool_kind,  &mean_kind};

typedef struct {
    const Pass *pass;
    const Layer *layers;
    i64 band, bands, group; /* a tile is `band` rows of the output in one picture, or `group` whole pictures */
    i64 threads, own_size;
    float *shared, *own;
} Chain;

INLINE const Layer *last_layer(const Chain *chain) { return chain->layers + chain->pass->layers - 1; }

/* The rows that a layer reads for some of its output rows. Rows that a stride skips are included, so that the bands
 * together give every row its gradient. */
static Range rows_for(const Layer *l, Range out) {
    Axis axis = l->rows;
    i64 first = out.first * axis.stride - axis.padding;
    i64 end = first + (length(out) - 1) * axis.stride + MAX(reach(l, axis), axis.stride);
    return (Range){out.first ? MAX(first, 0) : 0, out.end < axis.result ? MIN(end, axis.size) : axis.size};
}

static void choose_tiles(Chain *chain) {
    const Layer *last = last_layer(chain);
    i64 rows = last->rows.result, floats = rows * last->columns.result * last->outputs, pixels = TILE_PIXELS;
    for (const Layer *l = chain->layers; l <= last; l++) {
        floats += l->rows.size * l->columns.size * l->inputs;
        if (l->kind == WINOGRAD && l->inputs * l->outputs > 64 * 64) pixels = 4 * TILE_PIXELS;
    }
    i64 bands = rows <= WHOLE_UP_TO ? 1 : MIN(ceil_div(floats, TILE_FLOATS), rows / 4);
    chain->band = MIN(round_up(ceil_div(rows, bands), 4), rows); /* Winograd's tiles have four rows */
    chain->bands = ceil_div(rows, chain->band);
    /* Backward, neighbouring bands add to the same rows, so one thread takes all of a picture. */
    chain->threads = MIN(chain->threads, chain->pass->batch * (chain->pass->dy ? 1 : chain->bands));
    i64 own_pictures = ceil_div(chain->pass->batch, chain->threads);
    i64 group = MAX(1, pixels / (chain->layers->rows.result * chain->layers->columns.result));
    chain->group = chain->bands > 1 ? 1 : ceil_div(own_pictures, ceil_div(own_pictures, group));
}

INLINE int learns_before_window(const Layer *l) {
    return l->dmoments || l->dgamma || l->dbeta || l->dgate || l->daddend;
}

INLINE Line take_line(Arena *arena, i64 step) {
    float *level = take(arena, step);
    return (Line){level, take(arena, step)};
}

/* Set up one thread's stages. Before the memory is allocated, this only finds its size. */
static Arena lay_out(const Chain *chain, i64 thread, Stage *stages, i64 *own_size) {
    const Pass *pass = chain->pass;
    Arena shared = {chain->shared}, own = {chain->own ? chain->own + thread * chain->own_size : NULL};
    int is_backward = pass->dy != NULL, passes_back = pass->dx != NULL;
    for (i64 i = 0; i < pass->layers; i++) {
        const Layer *l = chain->layers + i;
        passes_back |= learns_before_window(l);
        int transforms = l->mean || l->activation || l->gate || l->addend || (i && l[-1].bias);
        stages[i] = (Stage){l, pass, is_backward, passes_back, !is_backward, transforms, chain->group};
        passes_back |= l->dweight || l->dbias;
        if (l->dweight || transforms)
            for (i64 earlier = 0; earlier < i; earlier++) stages[earlier].goes_forward = 1;
    }
    for (i64 band = 0; band < chain->bands; band++) {
        Range rows = {band * chain->band, MIN((band + 1) * chain->band, last_layer(chain)->rows.result)};
        for (Stage *s = stages + pass->layers; s-- > stages;) {
            s->most_rows_out = MAX(s->most_rows_out, length(rows));
            rows = rows_for(s->layer, rows);
            s->most_rows_in = MAX(s->most_rows_in, length(rows));
        }
    }
    for (Stage *s = stages; s < stages + pass->layers; s++) {
        const Layer *l = s->layer;
        s->in_step = round_up(l->inputs, LANES), s->out_step = round_up(l->outputs, LANES);
        s->mean = take(&shared, s->in_step), s->scale = take(&shared, s->in_step), s->shift = take(&shared, s->in_step);
        s->norm_sums = take(&own, 2 * s->in_step), s->dbias = take(&own, s->out_step);
        s->inside_step = l->addend ? l->inputs : row_step(l->inputs);
        i64 tile = s > stages ? (chain->group * s->most_rows_in * l->columns.size + SPARE_PIXELS) * s->inside_step : 0;
        s->inside = take(&own, tile), s->dinside = take(&own, is_backward ? tile : 0);
        KINDS[l->kind]->lay_out(s, &shared, &own);
    }
    Stage *last = stages + pass->layers - 1;
    if (pass->moments && !is_backward) last->totals = (double *)take(&own, 4 * last->out_step);
    if (pass->dmoments) last->through_moments = take_line(&shared, last->out_step);
    if (pass->inner_dmoments) last->through_inner_moments = take_line(&shared, last->in_step);
    if (own_size) *own_size = own.used;
    return shared;
}

INLINE double output_pixels(const Stage *s) {
    return (double)s->pass->batch * s->layer->rows.result * s->layer->columns.result;
}
INLINE float inverse_deviation(const Layer *l, i64 c) {
    return l->mean ? 1 / __builtin_sqrtf(l->variance[c] + l->eps) : 1;
}

static void set_line(Line line, const float *dmoments, i64 channels, double pixels, Part part) {
    Range mine = share(part, line.level ? round_up(channels, LANES) : 0);
    for (i64 c = mine.first; c < mine.end; c++) {
        line.level[c] = c < channels ? dmoments[c] / pixels : 0;
        line.slope[c] = c < channels ? 2 * dmoments[channels + c] / pixels : 0;
    }
}

static void prepare(void *job, Part part) {
    const Chain *chain = job;
    const Pass *pass = chain->pass;
    Stage stages[pass->layers];
    lay_out(chain, part.index, stages, NULL);
    memset(chain->own + part.index * chain->own_size, 0, chain->own_size * sizeof(float));
    for (const Stage *s = stages; s < stages + pass->layers; s++) {
        const Layer *l = s->layer;
        Range mine = share(part, s->in_step);
        for (i64 c = mine.first; c < mine.end; c++) {
            int exists = c < l->inputs;
            s->mean[c] =
                (exists && l->mean ? l->mean[c] : 0) - (exists && s > stages && l[-1].bias ? l[-1].bias[c] : 0);
            s->scale[c] = exists ? inverse_deviation(l, c) * (l->gamma ? l->gamma[c] : 1) : 0;
            s->shift[c] = exists && l->beta ? l->beta[c] : 0;
        }
        set_line(s->through_moments, pass->dmoments, l->outputs, output_pixels(s), part);
        set_line(s->through_inner_moments, pass->inner_dmoments, l->inputs,
                 (double)pass->batch * l->rows.size * l->columns.size, part);
        if (KINDS[l->kind]->pack) KINDS[l->kind]->pack(s, part);
    }
}

/* Point the stages at a tile. */
static void aim(const Chain *chain, Stage *stages, Range pictures, i64 band) {
    const Pass *pass = chain->pass;
    Range rows = {band * chain->band, MIN((band + 1) * chain->band, last_layer(chain)->rows.result)};
    i64 outputs = last_layer(chain)->outputs, rows_done = band ? stages->rows_in.end : 0;
    i64 y_step = pass->y_step ? pass->y_step : outputs;
    Map z = {pass->y, pass->dy ? outputs : y_step, pass->y_is_bfloat, 1}, dz = {pass->dy, y_step, pass->y_is_bfloat, 1};
    for (Stage *s = stages + pass->layers; s-- > stages;) {
        s->pictures = pictures, s->rows_out = rows, s->z = z, s->dz = dz;
        s->rows_in = rows = rows_for(s->layer, rows);
        i64 step = s->inside_step, origin = first_input(s, pictures.first) * step * sizeof(float);
        s->x = z = (Map){(void *)((uintptr_t)s->inside - origin), step};
        s->dx = dz = (Map){(void *)((uintptr_t)s->dinside - origin), step};
    }
    const Layer *first = chain->layers;
    stages->x = (Map){pass->x, first->inputs, pass->x_is_bfloat, 1};
    stages->dx = (Map){pass->dx, first->inputs, pass->x_is_bfloat, 1};
    if (pass->adds_to_dx) stages->dx_adds_below = INT64_MAX;
    else if (pass->dy) stages->dx_adds_below = (pictures.first * first->rows.size + rows_done) * first->columns.size;
}

static void run_tile(const Stage *stages, i64 count) {
    for (const Stage *s = stages; s < stages + count; s++)
        if (s->goes_forward) KINDS[s->layer->kind]->forward(s);
    for (const Stage *s = stages + count; s-- > stages;)
        if (s->passes_back || s->layer->dweight || s->layer->dbias) KINDS[s->layer->kind]->backward(s);
}

static void run_tiles(void *job, Part part) {
    const Chain *chain = job;
    const Pass *pass = chain->pass;
    Stage stages[pass->layers];
    lay_out(chain, part.index, stages, NULL);
    Ahead ahead = {0};
    for (i64 i = 0; i < pass->layers; i++) stages[i].ahead = &ahead;
    Range mine = share(part, pass->batch * chain->bands); /* counted in bands */
    if (pass->dy) mine = share(part, pass->batch), mine.first *= chain->bands, mine.end *= chain->bands;
    for (i64 at = mine.first; at < mine.end; at += chain->group) {
        i64 picture = at / chain->bands;
        aim(chain, stages, (Range){picture, picture + MIN(chain->group, mine.end - at)}, at % chain->bands);
        run_tile(stages, pass->layers);
    }
}

static void gather_moments(const Chain *chain, const Stage *s) {
    const Pass *pass = chain->pass;
    double count = output_pixels(s);
    for (i64 c = 0; c < s->layer->outputs; c++) {
        double sum = 0, squares = 0;
        for (i64 thread = 0; thread < chain->threads; thread++) {
            const double *totals = s->totals + thread * chain->own_size / 2 + c / LANES * 2 * LANES + c % LANES;
            sum += totals[0], squares += totals[LANES];
        }
        double mean = sum / count, variance = squares / count - mean * mean;
        if (variance < 0) variance = 0;
        pass->moments[c] = mean, pass->moments[s->layer->outputs + c] = variance;
        if (!pass->running_mean) continue;
        pass->running_mean[c] += pass->momentum * (mean - pass->running_mean[c]);
        pass->running_variance[c] += pass->momentum * (variance * count / (count - 1) - pass->running_variance[c]);
    }
}

/* From the sums of g and of g * (x - mean), where g is the gradient of the batch norm's output. */
static void gather_norm(const Chain *chain, const Stage *s, Part part) {
    const Layer *l = s->layer;
    Range mine = share(part, l->mean ? s->in_step / LANES : 0);
    for (i64 c = mine.first * LANES; c < mine.end * LANES; c += LANES) {
        i64 left = l->inputs - c;
        vec sum = summed(s->norm_sums + c, chain->threads, chain->own_size), inverse = ZERO;
        vec products = summed(s->norm_sums + s->in_step + c, chain->threads, chain->own_size);
        for (int lane = 0; lane < MIN(left, LANES); lane++) inverse[lane] = inverse_deviation(l, c + lane);
        if (l->dbeta) store(l->dbeta + c, left, sum);
        if (l->dgamma) store(l->dgamma + c, left, products * inverse);
        if (!l->dmoments) continue;
        store(l->dmoments + c, left, -sum * AT(s->scale + c));
        store(l->dmoments + l->inputs + c, left, -0.5f * products * AT(s->scale + c) * inverse * inverse);
    }
}

static void gather_gradients(void *job, Part part) {
    const Chain *chain = job;
    Stage stages[chain->pass->layers];
    lay_out(chain, 0, stages, NULL);
    for (const Stage *s = stages; s < stages + chain->pass->layers; s++) {
        const Layer *l = s->layer;
        gather_norm(chain, s, part);
        if (l->dweight) KINDS[l->kind]->gather(s, chain->threads, chain->own_size, part);
        for (i64 c = 0; l->dbias && !part.index && c < l->outputs; c += LANES)
            store(l->dbias + c, l->outputs - c, summed(s->dbias + c, chain->threads, chain->own_size));
    }
}

int run_chain(const Pass *pass, const Layer *layers, i64 threads) {
    Chain chain = {pass, layers, .threads = threads};
    Stage stages[pass->layers];
    choose_tiles(&chain);
    i64 shared_size = lay_out(&chain, 0, stages, &chain.own_size).used;
    chain.shared = floats(shared_size + chain.threads * chain.own_size);
    if (!chain.shared) return NO_MEMORY;
    chain.own = chain.shared + shared_size;
    in_parallel(prepare, &chain, chain.threads);
    in_parallel(run_tiles, &chain, chain.threads);
    if (pass->dy) in_parallel(gather_gradients, &chain, chain.threads);
    else if (pass->moments) {
        lay_out(&chain, 0, stages, NULL);
        gather_moments(&chain, stages + pass->layers - 1);
    }
    free(chain.shared);
    return DONE;
}

/* `record` is a Pass, and then its layers. */
EXPORT int chain(const Pass *record, i64 threads) { return run_chain(record, (const Layer *)(record + 1), threads); }

EXPORT i64 lanes(void) { return LANES; }
