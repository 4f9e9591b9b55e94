/* Depthwise convolution, one vector of channels of one picture at a time, out of the first-level cache.
 *
 * The buffers' rows have zeros at both ends. There are no rows of zeros: the taps that would fall on them are skipped.
 */
#include "chain.h"

#define LARGEST 7 /* kernel */
#define RUN 8     /* neighbouring results that share each load. Narrow pictures take half as many. */

/* The buffers of one tile, counted in vectors. */
typedef struct {
    i64 in_pitch;           /* of s->frame, which has the padding on its left */
    i64 out_pitch, margin;  /* of s->out and s->in, and the zeros on the left of s->in */
    i64 back_pitch, offset; /* of s->dframe, and where the picture begins in it */
    vec *results;           /* where a convolution writes, and how far apart its rows and its pixels are */
    i64 row_step, pixel_step;
} Buffers;

INLINE Buffers buffers_of(const Layer *l) {
    Axis axis = l->columns;
    i64 span = reach(l, axis), margin = (span - 1) / axis.stride, offset = axis.padding % axis.stride;
    i64 back_pitch = round_up(axis.size + offset, RUN);
    i64 results = MAX(round_up(axis.result, RUN), (axis.padding + back_pitch) / axis.stride);
    return (Buffers){round_up(axis.result, RUN) * axis.stride + span, margin + results, margin, back_pitch, offset};
}

INLINE i64 tap_count(const Layer *l) { return l->rows.kernel * l->rows.kernel; }
INLINE int takes_half_runs(i64 width) { return width < 2 * RUN && round_up(width, RUN / 2) % RUN; }

static void lay_out(Stage *s, Arena *shared, Arena *own) {
    Buffers b = buffers_of(s->layer);
    s->packed = take(shared, s->in_step * tap_count(s->layer));
    s->dweight = take(own, s->layer->dweight ? s->in_step * tap_count(s->layer) : 0);
    s->frame = take(own, s->most_rows_in * b.in_pitch * LANES);
    s->out = take(own, s->goes_forward ? s->most_rows_out * b.out_pitch * LANES : 0);
    s->in = take(own, s->is_backward ? s->most_rows_out * b.out_pitch * LANES : 0);
    s->dframe = take(own, s->passes_back ? s->most_rows_in * b.back_pitch * LANES : 0);
}

/* From [channel][tap] to [vector of channels][tap]. */
static void pack(const Stage *s, Part part) {
    i64 taps = tap_count(s->layer);
    Range mine = share(part, s->in_step / LANES);
    for (i64 c = mine.first * LANES; c < mine.end * LANES; c += LANES) {
        Range rows = {0, MIN(LANES, s->layer->inputs - c)};
        transpose_rows(s->layer->weight + c * taps, taps, rows, taps, s->packed + c * taps, LANES, 0);
    }
}

static void gather(const Stage *s, i64 threads, i64 apart, Part part) {
    i64 taps = tap_count(s->layer);
    Range mine = share(part, s->in_step / LANES);
    for (i64 c = mine.first * LANES; c < mine.end * LANES; c += LANES)
        for (i64 tap = 0; tap < taps; tap++) {
            vec sum = summed(s->dweight + c * taps + tap * LANES, threads, apart);
            for (i64 lane = 0; lane < MIN(LANES, s->layer->inputs - c); lane++)
                s->layer->dweight[(c + lane) * taps + tap] = sum[lane];
        }
}

/* In these three, the sizes after the pointers are constants. So the loops unroll, and each value is loaded once for
 * all the results that it reaches. */

/* From s->frame to the results. */
INLINE void convolve(const Stage *s, Buffers b, vec *taps, const int kernel, const int stride, const int dilation,
                     const int run) {
    const i64 across = s->layer->columns.result, rows_in = length(s->rows_in), rows_out = length(s->rows_out);
    const vec *frame = (vec *)s->frame;
    vec *out = b.results;
    i64 top = s->rows_out.first * stride - s->layer->rows.padding - s->rows_in.first;
    for (i64 row = 0; row < rows_out; row++, top += stride, out += b.row_step)
        for (i64 start = 0; start < across; start += run) {
            vec sum[RUN];
            fetch_some(s->ahead, run * kernel / 8);
            UNROLL for (int p = 0; p < run; p++) sum[p] = ZERO;
            for (i64 i = 0, source = top; i < kernel && source < rows_in; i++, source += dilation) {
                if (source < 0) continue;
                const vec *from = frame + source * b.in_pitch + start * stride;
                vec weight[LARGEST];
                UNROLL for (int j = 0; j < kernel; j++) weight[j] = in_register(taps[i * kernel + j]);
                UNROLL for (int q = 0; q <= (run - 1) * stride + (kernel - 1) * dilation; q++) {
                    if (stride == 2 && dilation == 2 && q % 2) continue;
                    vec value = in_register(from[q]);
                    UNROLL for (int j = 0; j < kernel; j++) {
                        int p = q - j * dilation;
                        if (p >= 0 && p % stride == 0 && p / stride < run) sum[p / stride] += weight[j] * value;
                    }
                }
            }
            UNROLL for (int p = 0; p < run; p++) out[(start + p) * b.pixel_step] = sum[p];
        }
}

/* From the output's gradient in s->in to the input's in s->dframe. */
INLINE void spread(const Stage *s, Buffers b, vec *taps, const int kernel, const int stride, const int dilation,
                   const int run) {
    const i64 width = s->layer->columns.size + b.offset, rows_in = length(s->rows_in), rows_out = length(s->rows_out);
    const int margin = (kernel - 1) * dilation / stride;
    const vec *gradients = (vec *)s->in + s->layer->columns.padding / stride;
    vec *out = (vec *)s->dframe;
    i64 top = s->rows_in.first + s->layer->rows.padding - s->rows_out.first * stride;
    for (i64 row = 0; row < rows_in; row++, top++, out += b.back_pitch)
        for (i64 start = 0; start < width; start += run) {
            vec sum[RUN];
            fetch_some(s->ahead, run * kernel / 8);
            UNROLL for (int p = 0; p < run; p++) sum[p] = ZERO;
            for (i64 i = 0, source = top; i < kernel && source >= 0; i++, source -= dilation) {
                if (source % stride || source / stride >= rows_out) continue;
                const vec *from = gradients + source / stride * b.out_pitch + start / stride;
                vec weight[LARGEST];
                UNROLL for (int j = 0; j < kernel; j++) weight[j] = in_register(taps[i * kernel + j]);
                UNROLL for (int q = 0; q < margin + run / stride; q++) {
                    vec value = in_register(from[q]);
                    UNROLL for (int j = 0; j < kernel; j++) {
                        int p = (q - margin) * stride + j * dilation;
                        if (p >= 0 && p < run) sum[p] += weight[j] * value;
                    }
                }
            }
            UNROLL for (int p = 0; p < run; p++) out[start + p] = sum[p];
        }
}

/* From s->frame and the output's gradient in s->in, add to the taps' gradient. */
INLINE void correlate(const Stage *s, Buffers b, vec *taps, const int kernel, const int stride, const int dilation,
                      const int run) {
    const i64 across = s->layer->columns.result, rows_in = length(s->rows_in), rows_out = length(s->rows_out);
    const vec *frame = (vec *)s->frame, *gradients = (vec *)s->in + b.margin;
    const i64 top = s->rows_out.first * stride - s->layer->rows.padding - s->rows_in.first;
    const int sums = LANES == 8 && kernel > 5 ? 1 : 2; /* two for each tap hide the latency of the adds */
    for (i64 i = 0; i < kernel; i++) {
        vec sum[2][LARGEST];
        UNROLL for (int j = 0; j < kernel; j++) sum[0][j] = taps[i * kernel + j], sum[1][j] = ZERO;
        for (i64 row = 0, source = top + i * dilation; row < rows_out && source < rows_in; row++, source += stride) {
            if (source < 0) continue;
            for (i64 start = 0; start < across; start += run) {
                const vec *from = frame + source * b.in_pitch + start * stride;
                vec g[RUN];
                UNROLL for (int p = 0; p < run; p++) g[p] = in_register(gradients[row * b.out_pitch + start + p]);
                UNROLL for (int q = 0; q <= (run - 1) * stride + (kernel - 1) * dilation; q++) {
                    if (stride == 2 && dilation == 2 && q % 2) continue;
                    vec value = in_register(from[q]);
                    UNROLL for (int j = 0; j < kernel; j++) {
                        int p = q - j * dilation;
                        if (p >= 0 && p % stride == 0 && p / stride < run)
                            sum[p / stride % sums][j] += g[p / stride] * value;
                    }
                }
            }
        }
        UNROLL for (int j = 0; j < kernel; j++) taps[i * kernel + j] = sum[0][j] + sum[1][j];
    }
}

typedef void Sweep(const Stage *s, const Buffers *b, vec *taps);
typedef struct { i64 kernel, stride, dilation; Sweep *convolve, *spread, *correlate; } Form;

/* The forms that exist are listed in chain.py too. */
#define EACH_FORM(F) \
    F(3, 1, 1) F(3, 2, 1) F(5, 1, 1) F(5, 2, 1) F(7, 1, 1) F(7, 2, 1) F(3, 1, 2) F(3, 2, 2) F(5, 1, 2) F(5, 2, 2)
#define SWEEP(name, is_half, k, s, d)                                          \
    static void name##k##s##d(const Stage *stage, const Buffers *b, vec *taps) {\
        if (is_half) name(stage, *b, taps, k, s, d, RUN / 2);                   \
        else name(stage, *b, taps, k, s, d, RUN);                               \
    }
#define DEFINE(k, s, d)                                                             \
    SWEEP(convolve, takes_half_runs(stage->layer->columns.result), k, s, d)         \
    SWEEP(spread, takes_half_runs(stage->layer->columns.size + b->offset), k, s, d)  \
    SWEEP(correlate, LANES == 8 || takes_half_runs(stage->layer->columns.result), k, s, d)
#define LIST(k, s, d) {k, s, d, convolve##k##s##d, spread##k##s##d, correlate##k##s##d},
EACH_FORM(DEFINE)
static const Form FORMS[] = {EACH_FORM(LIST)};

static const Form *form_of(const Layer *l) {
    const Form *form = FORMS;
    while (form->kernel != l->rows.kernel || form->stride != l->rows.stride || form->dilation != l->dilation) form++;
    return form;
}

INLINE void fill_frame(const Stage *s, Buffers b, i64 picture, i64 c) {
    read_input(s, input_block(s, picture, c, 1, s->frame + s->layer->columns.padding * LANES, b.in_pitch, LANES));
}

static void forward(const Stage *s) {
    const Layer *l = s->layer;
    const Form *form = form_of(l);
    Buffers b = buffers_of(l);
    b.pixel_step = is_inside(s->z) ? s->z.step / LANES : 1;
    b.row_step = is_inside(s->z) ? l->columns.result * b.pixel_step : b.out_pitch;
    for (i64 picture = s->pictures.first; picture < s->pictures.end; picture++)
        for (i64 c = 0; c < l->inputs; c += LANES) {
            fill_frame(s, b, picture, c);
            b.results = (vec *)(is_inside(s->z) ? pixel_of(s->z, first_output(s, picture)) + c : s->out);
            form->convolve(s, &b, (vec *)(s->packed + c * tap_count(l)));
            if (!is_inside(s->z)) write_output(s, output_block(s, picture, c, 1, s->out, b.out_pitch, LANES));
        }
}

static void backward(const Stage *s) {
    const Layer *l = s->layer;
    const Buffers b = buffers_of(l);
    const Form *form = form_of(l);
    for (i64 picture = s->pictures.first; picture < s->pictures.end; picture++)
        for (i64 c = 0; c < l->inputs; c += LANES) {
            read_output_gradient(s, output_block(s, picture, c, 1, s->in + b.margin * LANES, b.out_pitch, LANES));
            if (l->dweight) {
                fill_frame(s, b, picture, c);
                form->correlate(s, &b, (vec *)(s->dweight + c * tap_count(l)));
            }
            if (!s->passes_back) continue;
            form->spread(s, &b, (vec *)(s->packed + c * tap_count(l)));
            write_input_gradient(s, input_block(s, picture, c, 1, s->dframe + b.offset * LANES, b.back_pitch, LANES));
        }
}

const Kind depthwise_kind = {lay_out, pack, forward, backward, gather};
