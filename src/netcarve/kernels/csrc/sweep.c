#include "sweep.h"

#define RUN 8   /* neighbouring outputs that share each load of the input */
#define BLOCK 8 /* rows that stay in the first-level cache while every tap passes over them */
#define FULLY _Pragma("GCC unroll 32")

static Sweep measured(Sweep s) {
    i64 reach = (s.kernel - 1) * s.dilation + 1;
    s.planes = ceil_div(s.channels, LANES), s.margin = MAX(0, -s.padding);
    s.pitch = s.margin + MAX((round_up(s.across, RUN) - 1) * s.stride + reach,
                             s.padding + round_up(s.width, RUN / 2) * s.spacing);
    return s;
}

Sweep sweep_of(i64 height, i64 width, i64 down, i64 across, i64 channels, i64 kernel, i64 stride, i64 padding,
               i64 dilation) {
    return measured((Sweep){height, width, down, across, channels, 0, kernel, stride, padding, dilation, 1});
}

Sweep transposed(const Sweep *f) {
    return measured((Sweep){f->down, f->across, f->height, f->width, f->channels, 0, f->kernel, 1,
                            (f->kernel - 1) * f->dilation - f->padding, f->dilation, f->stride});
}

void pack_taps(const Sweep *s, const float *filter, int flipped, vec *taps) {
    i64 count = s->kernel * s->kernel;
    memset(taps, 0, taps_size(s) * sizeof(vec));
    for (i64 c = 0; c < s->channels; c++)
        for (i64 t = 0; t < count; t++)
            taps[c / LANES * count + (flipped ? count - 1 - t : t)][c % LANES] = filter ? filter[c * count + t] : 1;
}

void add_taps(const Sweep *s, const vec *taps, i64 parts, i64 apart, float *filter) {
    i64 count = s->kernel * s->kernel;
    for (; parts--; taps += apart)
        for (i64 c = 0; c < s->channels; c++)
            for (i64 t = 0; t < count; t++) filter[c * count + t] += taps[c / LANES * count + t][c % LANES];
}

void fill_frame(const Sweep *s, const float *x, i64 step, const vec *scale, const vec *shift, vec floor,
                vec *frame) {
    i64 width = s->width, spacing = s->spacing;
    frame += s->margin + s->padding;
    for (i64 row = 0; row < s->height; row++, x += width * step)
        for (i64 plane = 0; plane < s->planes; plane++, frame += s->pitch) {
            const float *from = x + plane * LANES;
            i64 left = s->channels - plane * LANES;
            if (!scale) {
                for (i64 i = 0; i < width; i++) frame[i * spacing] = load(from + i * step, left);
                continue;
            }
            vec times = scale[plane], plus = shift[plane];
            for (i64 i = 0; i < width; i++) frame[i * spacing] = normalised(load(from + i * step, left), times, plus, floor);
        }
}

/* With `known` sizes the loops unroll, and each input is loaded once for all the outputs that it reaches. */
INLINE void convolve_with(const Sweep *s, const vec *frame, const vec *taps, float *y, i64 step, const i64 kernel,
                          const i64 stride, const i64 dilation, const int known) {
    i64 across = s->across, line[kernel], first_tap[kernel];
    for (i64 row = 0; row < s->down; row++, y += across * step) {
        i64 lines = 0;
        for (i64 i = 0; i < kernel; i++) {
            i64 at = row * stride + i * dilation - s->padding, source = s->spacing == 1 ? at : at / s->spacing;
            if (at >= 0 && source * s->spacing == at && source < s->height)
                line[lines] = source * s->planes * s->pitch + s->margin, first_tap[lines++] = i * kernel;
        }
        for (i64 plane = 0; plane < s->planes; plane++)
            for (i64 start = 0; start < across; start += RUN) {
                vec sum[RUN];
                FULLY for (int p = 0; p < RUN; p++) sum[p] = ZERO;
                for (i64 i = 0; i < lines; i++) {
                    const vec *from = frame + line[i] + plane * s->pitch + start * stride;
                    const vec *weights = taps + plane * kernel * kernel + first_tap[i];
                    if (known) {
                        vec weight[7];
                        FULLY for (int j = 0; j < kernel; j++) weight[j] = in_register(weights[j]);
                        FULLY for (int q = 0; q <= (RUN - 1) * stride + (kernel - 1) * dilation; q++) {
                            vec value = in_register(from[q]);
                            FULLY for (int j = 0; j < kernel; j++) {
                                int p = q - j * dilation;
                                if (p >= 0 && p % stride == 0 && p / stride < RUN) sum[p / stride] += weight[j] * value;
                            }
                        }
                    } else
                        for (i64 j = 0; j < kernel; j++)
                            FULLY for (int p = 0; p < RUN; p++) sum[p] += weights[j] * from[p * stride + j * dilation];
                }
                float *out = y + start * step + plane * LANES;
                i64 left = step - plane * LANES;
                if (left >= LANES && start + RUN <= across) FULLY for (int p = 0; p < RUN; p++) AT(out + p * step) = sum[p];
                else FULLY for (int p = 0; p < RUN; p++) if (start + p < across) store(out + p * step, left, sum[p]);
            }
    }
}

INLINE void correlate_with(const Sweep *s, const vec *x, const Sweep *back, const vec *dy, vec *taps,
                           const i64 kernel, const i64 stride, const i64 dilation, const int known) {
    const i64 together = known ? kernel : 1; /* taps of one row of the filter */
    for (i64 top = 0; top < s->down; top += BLOCK)
        for (i64 plane = 0; plane < s->planes; plane++)
            for (i64 i = 0; i < kernel; i++)
                for (i64 first = 0; first < kernel; first += together) {
                    vec sum[2][7]; /* two sums for each tap hide the latency of the adds */
                    FULLY for (int j = 0; j < together; j++) sum[0][j] = sum[1][j] = ZERO;
                    for (i64 row = top; row < MIN(top + BLOCK, s->down); row++) {
                        i64 source = row * stride + i * dilation - s->padding;
                        if (source < 0 || source >= s->height) continue;
                        const vec *from = x + (source * s->planes + plane) * s->pitch + s->margin + first * dilation;
                        const vec *gradients = dy + (row * s->planes + plane) * back->pitch + back->margin + back->padding;
                        for (i64 start = 0; start < s->across; start += 4, from += 4 * stride, gradients += 4 * stride) {
                            vec g[4];
                            FULLY for (int p = 0; p < 4; p++) g[p] = in_register(gradients[p * stride]);
                            if (!known) {
                                FULLY for (int p = 0; p < 4; p++) sum[p % 2][0] += g[p] * from[p * stride];
                                continue;
                            }
                            FULLY for (int q = 0; q <= 3 * stride + (kernel - 1) * dilation; q++) {
                                vec value = in_register(from[q]);
                                FULLY for (int j = 0; j < kernel; j++) {
                                    int p = q - j * dilation;
                                    if (p >= 0 && p % stride == 0 && p / stride < 4)
                                        sum[kernel < 7 && p / stride % 2][j] += g[p / stride] * value;
                                }
                            }
                        }
                    }
                    FULLY for (int j = 0; j < together; j++)
                        taps[(plane * kernel + i) * kernel + first + j] += sum[0][j] + sum[1][j];
                }
}

#define CASE(k, d, function, ...)                                                       \
    if (s->kernel == k && s->dilation == d && s->stride == 1) return function(__VA_ARGS__, k, 1, d, 1); \
    if (s->kernel == k && s->dilation == d && s->stride == 2) return function(__VA_ARGS__, k, 2, d, 1);
#define BY_SIZE(function, ...)                                                                    \
    CASE(1, 1, function, __VA_ARGS__) CASE(3, 1, function, __VA_ARGS__) CASE(5, 1, function, __VA_ARGS__) \
    CASE(7, 1, function, __VA_ARGS__) CASE(3, 2, function, __VA_ARGS__) CASE(5, 2, function, __VA_ARGS__) \
    function(__VA_ARGS__, s->kernel, s->stride, s->dilation, 0)

void convolve(const Sweep *s, const vec *frame, const vec *taps, float *y, i64 step) {
    BY_SIZE(convolve_with, s, frame, taps, y, step);
}

void correlate(const Sweep *s, const vec *x, const Sweep *backward, const vec *dy, vec *taps) {
    BY_SIZE(correlate_with, s, x, backward, dy, taps);
}
