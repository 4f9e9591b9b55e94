#include "unit.h"

#include "gemm.h"

Work work_for(const Unit *u, i64 down, i64 across, int backward, vec *base) {
    Work w = {u, sweep_of(u->height, u->width, down, across, u->inputs, u->kernel, u->stride, u->padding, u->dilation)};
    w.back = transposed(&w.forth), w.pixels = down * across, w.group = ceil_div(2 * CHUNK, w.pixels);
    w.in_step = round_up(u->inputs, LANES), w.out_step = round_up(u->outputs, LANES);
    i64 in = w.in_step / LANES, out = w.out_step / LANES;
#define TAKE(part, vectors) w.part = (void *)((uintptr_t)base + w.size * sizeof(vec)), w.size += (vectors)
    TAKE(in_scale, in), TAKE(in_shift, in), TAKE(scale, out), TAKE(shift, out), TAKE(slope, out), TAKE(mean, out);
    if (u->kind != SEPARABLE) return w;
    TAKE(taps, taps_size(&w.forth)), TAKE(flipped, taps_size(&w.forth)), TAKE(dtaps, taps_size(&w.forth));
    i64 mixes = u->mixer ? w.in_step * out : 0;
    TAKE(mixer, mixes), TAKE(dmixer, backward * mixes), TAKE(chunk, CHUNK * out);
    TAKE(inputs, w.group * frame_size(&w.forth)), TAKE(middle, round_up(w.group * w.pixels, TILE_ROWS) * in);
    TAKE(gradients, backward * frame_size(&w.back)), TAKE(dense, backward * u->height * u->width * in);
    return w;
}

void prepare(const Work *w, const float *filter, const float *mixer, int backward) {
    memset(w->taps, 0, (char *)w->dense - (char *)w->taps);
    pack_taps(&w->forth, filter, 0, w->taps);
    pack_taps(&w->forth, filter, 1, w->flipped);
    for (i64 out = 0; mixer && out < w->unit->outputs; out++)
        for (i64 in = 0; in < w->unit->inputs; in++)
            w->mixer[backward ? out * w->in_step + in : in * w->out_step + out] = mixer[out * w->unit->inputs + in];
}

/* How a gradient passes back through the batch norm. */
typedef struct { vec scale, shift, slope, mean; } Passage;

INLINE Passage passage(const Work *w, i64 plane) {
    return (Passage){w->scale[plane], w->shift[plane], w->slope[plane], w->mean[plane]};
}

INLINE vec through(Passage norm, vec g, vec z) { return norm.scale * g + norm.shift + norm.slope * (z - norm.mean); }

INLINE int sweeps(const Unit *u) { return u->filter || u->stride > 1; }
INLINE vec floor_of(const Unit *u) { return splat(u->rectifies ? 0 : -__builtin_inff()); }
INLINE i64 input_size(const Unit *u) { return u->height * u->width * u->inputs; }

/* What goes into the 1x1 convolution, `step` floats to a pixel. A null `middle` only fills the frames. */
static void before_mixer(const Work *w, i64 pictures, const float *x, float *middle, i64 step) {
    i64 inputs = w->unit->inputs, pixels = pictures * w->pixels;
    vec floor = floor_of(w->unit);
    for (i64 n = 0; sweeps(w->unit) && n < pictures; n++) {
        vec *frame = w->inputs + n * frame_size(&w->forth);
        fill_frame(&w->forth, x + n * input_size(w->unit), inputs, w->in_scale, w->in_shift, floor, frame);
        if (middle) convolve(&w->forth, frame, w->taps, middle + n * w->pixels * step, step);
    }
    for (i64 p = 0; !sweeps(w->unit) && p < pixels; p++)
        for (i64 c = 0, left = inputs; c < inputs; c += LANES, left -= LANES)
            AT(middle + p * step + c) =
                normalised(load(x + p * inputs + c, left), w->in_scale[c / LANES], w->in_shift[c / LANES], floor);
}

static void separable_forward(const Work *w, i64 pictures, const float *x, float *z) {
    i64 outputs = w->unit->outputs, pixels = pictures * w->pixels;
    if (!w->unit->mixer) return before_mixer(w, pictures, x, z, outputs);
    before_mixer(w, pictures, x, w->middle, w->in_step);
    for (i64 first = 0; first < pixels; first += CHUNK) {
        i64 count = MIN(CHUNK, pixels - first), rows = round_up(count, TILE_ROWS);
        int direct = outputs == w->out_step && rows == count;
        gemm(w->middle + first * w->in_step, w->in_step, 1, w->mixer, direct ? z + first * outputs : w->chunk, rows,
             w->out_step, w->unit->inputs, 0);
        if (!direct)
            for (i64 p = 0; p < count; p++)
                for (i64 c = 0; c < outputs; c += LANES)
                    store(z + (first + p) * outputs + c, outputs - c, AT(w->chunk + p * w->out_step + c));
    }
}

/* Take a gradient back through the unit's ReLU, into dx. */
static void to_input(const Work *w, i64 pixels, const float *x, const float *gradient, float *dx, int replace) {
    i64 inputs = w->unit->inputs, step = w->in_step;
    vec floor = floor_of(w->unit);
    for (i64 top = 0; top < pixels; top += CHUNK)
        for (i64 c = 0, left = inputs; c < inputs; c += LANES, left -= LANES) {
            vec scale = w->in_scale[c / LANES], shift = w->in_shift[c / LANES];
            for (i64 p = top, end = MIN(top + CHUNK, pixels); p < end; p++) {
                ivec passes = load(x + p * inputs + c, left) * scale + shift > floor;
                vec passed = blend(passes, AT(gradient + p * step + c), ZERO);
                store(dx + p * inputs + c, left, replace ? passed : passed + load(dx + p * inputs + c, left));
            }
        }
}

static void separable_backward(const Work *w, i64 pictures, const float *x, const float *z, const float *g, i64 step,
                               float *dx, int replace, int learn) {
    const Unit *u = w->unit;
    i64 outputs = u->outputs, in_step = w->in_step, out_step = w->out_step, pixels = pictures * w->pixels;
    /* The 1x1 convolution's input is made again: that is quicker than to fetch it from memory. */
    if (learn) before_mixer(w, pictures, x, u->mixer ? w->middle : NULL, in_step);
    for (i64 first = 0; first < pixels; first += CHUNK) {
        i64 count = MIN(CHUNK, pixels - first);
        float *middle = w->middle + first * in_step, *dz = u->mixer ? w->chunk : middle;
        for (i64 c = 0, left = outputs; c < outputs; c += LANES, left -= LANES) {
            Passage norm = passage(w, c / LANES);
            for (i64 p = 0; p < count; p++)
                AT(dz + p * out_step + c) =
                    through(norm, load(g + (first + p) * step + c, left), load(z + (first + p) * outputs + c, left));
        }
        if (!u->mixer) continue;
        if (learn) gemm(dz, 1, out_step, middle, (float *)w->dmixer, round_up(outputs, TILE_ROWS), in_step, count, 1);
        gemm(dz, out_step, 1, w->mixer, middle, round_up(count, TILE_ROWS), in_step, outputs, 0);
    }
    if (dx && !sweeps(u)) to_input(w, pixels, x, w->middle, dx, replace);
    for (i64 n = 0; sweeps(u) && n < pictures; n++) {
        fill_frame(&w->back, w->middle + n * w->pixels * in_step, in_step, NULL, NULL, ZERO, w->gradients);
        if (learn && u->filter)
            correlate(&w->forth, w->inputs + n * frame_size(&w->forth), &w->back, w->gradients, w->dtaps);
        if (!dx) continue;
        convolve(&w->back, w->gradients, w->flipped, w->dense, in_step);
        to_input(w, u->height * u->width, x + n * input_size(u), w->dense, dx + n * input_size(u), replace);
    }
}

#define TAPS UNROLL for (i64 i = 0; i < tall; i++) UNROLL for (i64 j = 0; j < wide; j++)

/* One window of `tall` x `wide` pixels, from its corner. */
INLINE void window(const Work *w, const float *x, float *z, const float *g, float *dx, const i64 tall, const i64 wide,
                   i64 line, i64 channels, const int kind, const int backward) {
    for (i64 c = 0, left = channels; c < channels; c += LANES, left -= LANES) {
        if (!backward) {
            vec sum = ZERO, best = splat(-__builtin_inff());
            TAPS {
                vec value = load(x + i * line + j * channels + c, left);
                sum += value, best = larger(best, value);
            }
            /* The sum carries a NaN that the maximum would lose. */
            store(z + c, left, kind == MAX_POOL ? blend(sum != sum, sum, best) : sum * (1.f / (tall * wide)));
            continue;
        }
        vec best = load(z + c, left), dz = through(passage(w, c / LANES), load(g + c, left), best);
        if (kind == AVERAGE_POOL) dz *= 1.f / (tall * wide);
        TAPS {
            i64 at = i * line + j * channels + c;
            vec given = dz;
            if (kind == MAX_POOL) { /* the first of equal maxima takes it all, as in PyTorch */
                ivec wins = load(x + at, left) == best;
                given = blend(wins, dz, ZERO), dz = blend(wins, ZERO, dz);
            }
            store(dx + at, left, load(dx + at, left) + given);
        }
    }
}

INLINE void pool(const Work *w, const float *x, float *z, const float *g, i64 step, float *dx, const int kind,
                 const int backward) {
    i64 height = w->unit->height, width = w->unit->width, stride = w->unit->stride, channels = w->unit->inputs;
    for (i64 row = 0; row < height; row += stride)
        for (i64 column = 0; column < width; column += stride, z += channels, g += step) {
            i64 top = MAX(row - 1, 0), tall = MIN(row + 2, height) - top;
            i64 first = MAX(column - 1, 0), wide = MIN(column + 2, width) - first, at = (top * width + first) * channels;
#define WINDOW(tall, wide) window(w, x + at, z, g, dx + at * backward, tall, wide, width * channels, channels, kind, backward)
            if (tall == 3 && wide == 3) WINDOW(3, 3);
            else if (tall == 2 && wide == 3) WINDOW(2, 3);
            else if (tall == 3 && wide == 2) WINDOW(3, 2);
            else WINDOW(tall & 3, wide & 3);
        }
}

void unit_forward(const Work *w, i64 pictures, const float *x, float *z) {
    if (w->unit->kind == SEPARABLE) return separable_forward(w, pictures, x, z);
    for (; pictures--; x += input_size(w->unit), z += w->pixels * w->unit->outputs)
        if (w->unit->kind == MAX_POOL) pool(w, x, z, NULL, 0, NULL, MAX_POOL, 0);
        else pool(w, x, z, NULL, 0, NULL, AVERAGE_POOL, 0);
}

void unit_backward(const Work *w, i64 pictures, const float *x, const float *z, const float *g, i64 step, float *dx,
                   int replace, int learn) {
    if (!dx && !learn) return;
    if (w->unit->kind == SEPARABLE) return separable_backward(w, pictures, x, z, g, step, dx, replace, learn);
    for (i64 n = 0, in = input_size(w->unit), out = w->pixels * step; n < pictures; n++)
        if (w->unit->kind == MAX_POOL) pool(w, x + n * in, (float *)z + n * out, g + n * out, step, dx + n * in, MAX_POOL, 1);
        else pool(w, x + n * in, (float *)z + n * out, g + n * out, step, dx + n * in, AVERAGE_POOL, 1);
}
