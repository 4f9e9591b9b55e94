/* Depthwise convolution of one picture at a time, out of a frame that stays in cache.
 *
 * A frame is [row][plane][column] vectors, where a plane is one vector of channels. Its rows have zeros
 * at both ends. It has no rows of zeros: a sweep skips the taps that would fall on them.
 */
#pragma once
#include "vector.h"

typedef struct {
    i64 height, width, down, across; /* of the framed picture, and of the result */
    i64 channels, planes, kernel, stride, padding, dilation;
    i64 spacing;        /* between the framed pixels */
    i64 margin, pitch;  /* of a frame's row, in vectors */
} Sweep;

Sweep sweep_of(i64 height, i64 width, i64 down, i64 across, i64 channels, i64 kernel, i64 stride, i64 padding,
               i64 dilation);
/* The sweep over an output's gradient that gives the input's, with flipped taps. */
Sweep transposed(const Sweep *forward);

INLINE i64 frame_size(const Sweep *s) { return s->height * s->planes * s->pitch; }
INLINE i64 taps_size(const Sweep *s) { return s->planes * s->kernel * s->kernel; }

/* From [channels, kernel, kernel], or ones if that is null, to [plane][tap] vectors. */
void pack_taps(const Sweep *s, const float *filter, int flipped, vec *taps);
/* The other way, as the sum of `parts` sets of taps that lie `apart` vectors from each other. */
void add_taps(const Sweep *s, const vec *taps, i64 parts, i64 apart, float *filter);

/* A batch norm, and a ReLU if `floor` is zero rather than minus infinity. A NaN gets through. */
INLINE vec normalised(vec x, vec scale, vec shift, vec floor) { return larger(floor, x * scale + shift); }

/* Copy in a picture whose pixels are `step` floats apart: as it is, or through `normalised`. The
 * frame must start as zeros. */
void fill_frame(const Sweep *s, const float *x, i64 step, const vec *scale, const vec *shift, vec floor,
                vec *frame);
/* y takes `step` channels for each pixel. */
void convolve(const Sweep *s, const vec *frame, const vec *taps, float *y, i64 step);
/* Add to the taps' gradient, from the frames of the input and of the output's gradient. */
void correlate(const Sweep *forward, const vec *x, const Sweep *backward, const vec *dy, vec *taps);
