/* The units that a mixture is made of, on a few pictures. Each is the part of an operation before a batch norm. */
#pragma once
#include "sweep.h"

enum { SEPARABLE, MAX_POOL, AVERAGE_POOL, IDENTITY }; /* as in units.py */
enum { NO_NORM, RUNNING, BATCH };
#define CHUNK 64 /* pixels that go through a matrix product at once, in the first-level cache */

/* Written by native_mixture.py. Tensors are named by their place in a table, whose place 0 is null. */
typedef struct {
    i64 kind, kernel, stride, padding, dilation, rectifies, height, width, inputs, outputs;
    i64 first_output; /* the first of the mixture's channels that this unit gives */
    i64 source;       /* 0 for the normalised output of the unit before */
    i64 rectified;    /* whether a ReLU follows the whole sum, which then has no other term */
    i64 term;         /* its weight, or -1 if it feeds the next unit */
    i64 filter, mixer, gamma, beta, norm;
    i64 kept;         /* where its mean, its inverse deviation and, if separable, its outputs are kept */
    i64 seed;
    float *running_mean, *running_var;
    i64 *batches;
    double momentum, eps, dropout;
} Unit;

/* One thread's scratch memory for one unit. */
typedef struct {
    const Unit *unit;
    Sweep forth, back;
    i64 pixels, in_step, out_step; /* the steps are the channel counts in whole vectors */
    i64 group;                     /* pictures to take at once, so that small ones fill a chunk */
    vec *in_scale, *in_shift;      /* the batch norm before the unit, or ones and zeros */
    vec *scale, *shift;            /* forward: the unit's own batch norm. Backward, dz is ... */
    vec *slope, *mean;             /* ... scale * g + shift + slope * (z - mean) */
    vec *taps, *flipped, *dtaps, *dmixer, *inputs, *gradients;
    float *mixer, *middle, *chunk, *dense;
    i64 size;                      /* in vectors */
} Work;

/* Lay out the scratch memory from `base`, touching none of it. */
Work work_for(const Unit *unit, i64 down, i64 across, int backward, vec *base);
/* Get a separable unit's weights and frames ready. */
void prepare(const Work *w, const float *filter, const float *mixer, int backward);

/* z = pointwise(depthwise(relu(x * in_scale + in_shift))), where any of the three may be absent, or a 3x3
 * pool of x. */
void unit_forward(const Work *w, i64 pictures, const float *x, float *z);
/* g has `step` floats to a pixel. dx, unless null, is added to, or with `replace` set. With `learn`, the
 * weights' gradients are added to dtaps and dmixer. */
void unit_backward(const Work *w, i64 pictures, const float *x, const float *z, const float *g, i64 step, float *dx,
                   int replace, int learn);
