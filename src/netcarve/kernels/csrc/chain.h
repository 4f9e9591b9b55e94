/* A chain of layers that takes a few pictures, or a band of one, from end to end while they are in cache.
 *
 * A layer is a convolution or a pool, with what comes *before* it: a batch norm, an activation and a gate. So the
 * tensors between layers are raw outputs of convolutions. Only the chain's input and its output are in memory.
 * The backward pass makes the tensors in between again.
 */
#pragma once
#include "gemm.h"

enum { COPY, DENSE, DEPTHWISE, WINOGRAD, MAX_POOL, AVERAGE_POOL, MEAN }; /* as in chain.py */
enum { LINEAR, RELU, RELU6, SILU, HARDSWISH };

/* How a window moves along the rows or the columns. `padding` comes before the first pixel, and may be negative. */
typedef struct { i64 size, result, kernel, stride, padding; } Axis;

/* Written by chain.py. The window sees gate * activation(norm(x) + addend). Whatever is null is left out. */
typedef struct {
    i64 kind, activation, inputs, outputs, dilation;
    Axis rows, columns;
    double eps;
    const float *mean, *variance;
    uint8_t *where; /* a max pool's choice in each window, in whole vectors for each pixel */
    const float *gamma, *beta, *gate, *weight, *bias; /* a gate has a row for each picture */
    const void *addend;                               /* stored as the chain's output is */
    float *dmoments, *dgamma, *dbeta, *dgate, *dweight, *dbias; /* dgate must start as zeros */
    void *daddend;
} Layer;

/* One pass over a chain: backward if there is a dy, and else forward. */
typedef struct {
    i64 layers, batch;
    i64 x_is_bfloat, y_is_bfloat, in_pairs;
    i64 adds_to_dx;
    double momentum;
    void *x, *y;          /* forward, y may be null if only its moments are wanted */
    const void *residual; /* added to y */
    float *moments;       /* the mean and the variance of each of y's channels */
    float *running_mean, *running_variance; /* moved towards the moments */
    void *dx, *dy;
    const float *dy_scale; /* dy is multiplied by this, for each channel */
    const float *dmoments;
    const float *inner_dmoments; /* that of the moments in the last layer's own norm, if an earlier pass found it */
    i64 y_step; /* if y or, backward, dy is some channels of a wider tensor: its values to a pixel. Else 0. */
} Pass;

int run_chain(const Pass *pass, const Layer *layers, i64 threads);

/* The rest is shared between chain.c and the files of the layers. */

/* Pictures, with channel c of pixel p at p * step + c. Pixels are counted through the whole batch. */
typedef struct { void *data; i64 step; int is_bfloat, is_in_memory; } Map;

/* A value's gradient by way of its channel's moments is level + slope * (value - mean). */
typedef struct { float *level, *slope; } Line;

/* What one thread has of one layer. */
typedef struct {
    const Layer *layer;
    const Pass *pass;
    int is_backward;
    int passes_back;  /* whether anything wants the gradient of the window's input */
    int goes_forward; /* in a backward pass: whether a later layer needs this one's output again */
    int transforms;   /* whether the window's input differs from x */
    i64 most_pictures, most_rows_in, most_rows_out; /* of any tile */
    i64 in_step, out_step;                          /* the channel counts in whole vectors */

    /* The current tile. */
    Range pictures, rows_in, rows_out;
    Map x, z, dx, dz;
    i64 dx_adds_below; /* earlier pixels have a part of their gradient already */

    /* Shared by all threads. */
    float *mean, *scale, *shift; /* the batch norm. Its mean takes in the bias of the layer before. */
    float *packed, *packed_back; /* the weights, as this kind of layer wants them in each direction */
    Line through_moments, through_inner_moments; /* of the last layer: what they add to dz and to dx */

    /* The thread's own. It starts as zeros. */
    Ahead *ahead;
    double *totals; /* of the last layer: the sums of z and of its square */
    float *norm_sums, *dbias, *dweight;
    float *inside, *dinside; /* the tiles of x and dx, unless this is the first layer */
    i64 inside_step;
    float *frame, *dframe, *results, *in, *out, *in_pairs, *out_pairs; /* as each kind of layer needs them */
} Stage;

/* Some pixels and channels of a tile, and a thread's buffer for them. */
typedef struct {
    i64 pixel, rows, width; /* the first pixel; `rows` times `width` of them follow */
    i64 channel, channels;
    float *data;
    i64 row_step, pixel_step;
} Block;

/* How every layer reads and writes, in ports.c. A block that is read ends each pixel with zeros, to a whole vector. */
#define PORT(name)                                         \
    void name##_block(const Stage *s, const Block *block); \
    INLINE void name(const Stage *s, Block block) { name##_block(s, &block); } /* a copy of a block would stall */
PORT(read_input)
PORT(write_output)
PORT(read_output_gradient)
PORT(write_input_gradient)

/* Say that a block of a tensor is about to be used. See ahead.h. */
INLINE void will_use(const Stage *s, int stream, Map map, Block b) {
    i64 bytes = map.step * (map.is_bfloat ? 2 : 4);
    uintptr_t first = (uintptr_t)map.data + b.pixel * bytes;
    if (map.data && map.is_in_memory) announce(s->ahead->streams + stream, first, first + b.rows * b.width * bytes);
}

/* Between layers, a port would often only copy. A layer may then use the tile itself, which has room to spare. */
INLINE int is_inside(Map map) { return !map.is_in_memory && map.step % LANES == 0; }
INLINE float *pixel_of(Map map, i64 pixel) { return (float *)((uintptr_t)map.data + pixel * map.step * sizeof(float)); }

INLINE i64 reach(const Layer *l, Axis axis) { return (axis.kernel - 1) * l->dilation + 1; }

/* The tile's first pixel in one of its pictures. */
INLINE i64 first_input(const Stage *s, i64 picture) {
    return (picture * s->layer->rows.size + s->rows_in.first) * s->layer->columns.size;
}
INLINE i64 first_output(const Stage *s, i64 picture) {
    return (picture * s->layer->rows.result + s->rows_out.first) * s->layer->columns.result;
}

/* The tile's part of one picture, from `channel` on. */
INLINE Block input_block(const Stage *s, i64 picture, i64 channel, i64 channels, float *data, i64 pitch, i64 step) {
    i64 pixel = first_input(s, picture), rows = length(s->rows_in), width = s->layer->columns.size;
    return (Block){pixel, rows, width, channel, channels, data, pitch * step, step};
}
INLINE Block output_block(const Stage *s, i64 picture, i64 channel, i64 channels, float *data, i64 pitch, i64 step) {
    i64 pixel = first_output(s, picture), rows = length(s->rows_out), width = s->layer->columns.result;
    return (Block){pixel, rows, width, channel, channels, data, pitch * step, step};
}

/* A kind of layer. One without weights has no `pack` and no `gather`. */
typedef struct {
    void (*lay_out)(Stage *s, Arena *shared, Arena *own);
    void (*pack)(const Stage *s, Part part);
    void (*forward)(const Stage *s);
    void (*backward)(const Stage *s);
    /* Write the weights' gradient, from `threads` copies of s->dweight that lie `apart` floats from each other. */
    void (*gather)(const Stage *s, i64 threads, i64 apart, Part part);
} Kind;

extern const Kind copy_kind, dense_kind, depthwise_kind, winograd_kind, pool_kind, mean_kind;

INLINE vec summed(const float *first, i64 threads, i64 apart) {
    vec sum = AT(first);
    for (i64 thread = 1; thread < threads; thread++) sum += AT(first + thread * apart);
    return sum;
}
