/* Moves blocks between a layer's tensors and a thread's buffers. All the work on single values is done on the way:
 * batch norm, activation, gate, bias, residual, statistics, and their gradients. */
#include "chain.h"

enum { UNCHANGED = HARDSWISH + 1 }; /* in place of an activation: the input is not transformed at all */

INLINE vec reciprocal(vec x) {
#if LANES == 16 /* an estimate and one step of Newton's method are quicker than a division */
    vec estimate = _mm512_rcp14_ps(x);
    return estimate + estimate * (1 - x * estimate);
#else
    return 1 / x;
#endif
}

INLINE vec sigmoid(vec z) {
    /* exp(-z) = 2^n 2^f with n whole and |f| <= 1/2; 2^f by its series, to about 1e-7. */
    vec t = smaller(splat(60), larger(splat(-60), z * -1.44269504f));
    vec shifted = t + 12582912.f, f = t - (shifted - 12582912.f); /* 1.5 * 2^23 rounds to whole */
    vec p = 1.5403530e-4f * f + 1.3333558e-3f;
    p = ((((p * f + 9.6181291e-3f) * f + 5.5504109e-2f) * f + 2.4022651e-1f) * f + 6.9314718e-1f) * f + 1;
    return reciprocal(1 + p * (vec)(((uvec)shifted + 127) << 23));
}

/* LINEAR and RELU run as RELU6 does, with other bounds. */
typedef struct { vec floor, ceiling; } Bounds;

INLINE Bounds bounds_of(const Layer *l) {
    return (Bounds){splat(l->activation == LINEAR ? -INFINITE : 0), splat(l->activation == RELU6 ? 6 : INFINITE)};
}

INLINE vec activate(vec z, Bounds bounds, const int kind) {
    if (kind == SILU) return z * sigmoid(z);
    if (kind == HARDSWISH) return z * smaller(splat(1), larger(ZERO, z * (1.f / 6) + 0.5f));
    return smaller(bounds.ceiling, larger(bounds.floor, z));
}

INLINE vec back_through(vec gradient, vec z, Bounds bounds, const int kind) {
    if (kind == SILU) {
        vec s = sigmoid(z);
        return gradient * s * (1 + z * (1 - s));
    }
    if (kind == HARDSWISH) return blend(z <= -3, ZERO, blend(z < 3, gradient * (z * (1.f / 3) + 0.5f), gradient));
    return blend(z <= bounds.floor, ZERO, blend(z >= bounds.ceiling, ZERO, gradient));
}

/* The last channels come first: the zeros after them may fall on the next pixel, whose own values then follow. */
#define EACH_VECTOR(b) for (i64 c = b.channel + (b.channels - 1) / LANES * LANES; c >= b.channel; c -= LANES)
#define EACH_ROW(b) for (i64 row = 0; row < b.rows; row++)
/* `at` is a pixel's place in the tensor, and `own` its place in the block's buffer. */
#define EACH_PIXEL(b, step)                                                          \
    for (i64 at = (b.pixel + row * b.width) * step + c, end = at + b.width * step,   \
             own = row * b.row_step + c - b.channel;                                 \
         at < end; at += step, own += b.pixel_step)

INLINE i64 picture_size(const Layer *l) { return l->rows.size * l->columns.size; }
INLINE i64 gate_at(const Layer *l, Block b, i64 c) { return b.pixel / picture_size(l) * l->inputs + c; }

INLINE void read_with(const Stage *s, Block b, const int is_bfloat, const int kind) {
    const Layer *l = s->layer;
    const void *x = s->x.data;
    const Bounds bounds = bounds_of(l);
    const i64 step = s->x.step;
    EACH_VECTOR(b) {
        i64 left = l->inputs - c;
        vec mean = AT(s->mean + c), scale = AT(s->scale + c), shift = AT(s->shift + c);
        vec gate = l->gate ? load(l->gate + gate_at(l, b, c), left) : splat(1);
        if (l->addend) {
            EACH_ROW(b) EACH_PIXEL(b, step) {
                vec addend = get(l->addend, at, left, s->pass->y_is_bfloat);
                AT(b.data + own) =
                    activate((get(x, at, left, is_bfloat) - mean) * scale + shift + addend, bounds, kind);
            }
            continue;
        }
        EACH_ROW(b) EACH_PIXEL(b, step) {
            vec value = get(x, at, left, is_bfloat);
            AT(b.data + own) =
                kind == UNCHANGED ? value : gate * activate((value - mean) * scale + shift, bounds, kind);
        }
    }
}

/* `is_usual` says that there is no gate, no addend, and nothing to add by way of the moments. */
INLINE void write_gradient_with(const Stage *s, Block b, const int is_bfloat, const int kind, const int is_usual) {
    const Layer *l = s->layer;
    const void *x = s->x.data, *addend = is_usual ? NULL : l->addend;
    void *dx = s->dx.data, *daddend = is_usual ? NULL : l->daddend;
    const Line line = s->through_inner_moments;
    const Bounds bounds = bounds_of(l);
    const i64 step = s->x.step;
    EACH_VECTOR(b) {
        i64 left = l->inputs - c;
        vec mean = AT(s->mean + c), scale = AT(s->scale + c), shift = AT(s->shift + c);
        vec gate = l->gate ? load(l->gate + gate_at(l, b, c), left) : splat(1);
        vec level = line.level ? AT(line.level + c) : ZERO, slope = line.level ? AT(line.slope + c) : ZERO;
        vec sum = ZERO, products = ZERO, dgate = ZERO;
        EACH_ROW(b) {
            int adds = b.pixel + row * b.width < s->dx_adds_below;
            EACH_PIXEL(b, step) {
                vec g = AT(b.data + own);
                if (kind != UNCHANGED) {
                    vec centred = get(x, at, left, is_bfloat) - mean, z = centred * scale + shift;
                    if (addend) z += get(addend, at, left, is_bfloat);
                    if (!is_usual) dgate += g * activate(z, bounds, kind), g *= gate;
                    g = back_through(g, z, bounds, kind);
                    if (daddend) put(daddend, at, left, is_bfloat, g);
                    sum += g, products += g * centred;
                    g = is_usual ? g * scale : g * scale + (level + slope * centred);
                }
                if (dx) put(dx, at, left, is_bfloat, adds ? g + get(dx, at, left, is_bfloat) : g);
            }
        }
        AT(s->norm_sums + c) += sum, AT(s->norm_sums + s->in_step + c) += products;
        if (l->dgate) store(l->dgate + gate_at(l, b, c), left, dgate + load(l->dgate + gate_at(l, b, c), left));
    }
}

INLINE void write_gradient_either(const Stage *s, Block b, const int is_bfloat, const int kind) {
    if (kind != UNCHANGED && (s->layer->gate || s->layer->addend || s->through_inner_moments.level))
        write_gradient_with(s, b, is_bfloat, kind, 0);
    else write_gradient_with(s, b, is_bfloat, kind, 1);
}

#define BY_STORAGE(function, kind) (s->x.is_bfloat ? function(s, b, 1, kind) : function(s, b, 0, kind))
#define BY_ACTIVATION(function)                                                   \
    if (!s->transforms) BY_STORAGE(function, UNCHANGED);             \
    else if (s->layer->activation == SILU) BY_STORAGE(function, SILU);            \
    else if (s->layer->activation == HARDSWISH) BY_STORAGE(function, HARDSWISH);  \
    else BY_STORAGE(function, RELU6)

/* Cut off and return the start of a block. A single row may run on into the next picture, which has another gate,
 * or past the pixels whose gradient is added to. */
INLINE Block next_piece(const Stage *s, Block *rest) {
    Block piece = *rest;
    i64 size = picture_size(s->layer), to_add = s->dx_adds_below - piece.pixel;
    if (piece.rows == 1 && s->layer->gate) piece.width = MIN(piece.width, size - piece.pixel % size);
    if (piece.rows == 1 && to_add > 0) piece.width = MIN(piece.width, to_add);
    rest->pixel += piece.width, rest->data += piece.width * piece.pixel_step, rest->width -= piece.width;
    return piece;
}

void read_input_block(const Stage *s, const Block *block) {
    Block rest = *block;
    will_use(s, X_STREAM, s->x, rest);
    while (rest.width) {
        Block b = next_piece(s, &rest);
        BY_ACTIVATION(read_with);
    }
}

void write_input_gradient_block(const Stage *s, const Block *block) {
    Block rest = *block;
    if (s->transforms) will_use(s, X_STREAM, s->x, rest);
    will_use(s, DX_STREAM, s->dx, rest);
    while (rest.width) {
        Block b = next_piece(s, &rest);
        BY_ACTIVATION(write_gradient_either);
    }
}

/* Add a block's sums to the float64 totals. They were taken about `pivot`, or a large mean would swamp the variance. */
INLINE void add_moments(double *totals, double count, vec pivot, vec sum, vec squares) {
    typedef double dvec __attribute__((vector_size(8 * LANES), aligned(8)));
    dvec p = __builtin_convertvector(pivot, dvec), about = __builtin_convertvector(sum, dvec),
         plain = about + count * p;
    ((dvec *)totals)[0] += plain;
    ((dvec *)totals)[1] += __builtin_convertvector(squares, dvec) + p * (about + plain);
}

INLINE void write_with(const Stage *s, Block b, const int is_bfloat, const int has_moments) {
    const Layer *l = s->layer;
    const void *residual = s->z.data == s->pass->y ? s->pass->residual : NULL;
    void *z = s->z.data;
    const i64 step = s->z.step;
    EACH_VECTOR(b) {
        i64 left = l->outputs - c;
        vec bias = l->bias && s->z.is_in_memory ? load(l->bias + c, left) : ZERO;
        vec pivot = AT(b.data + c - b.channel), sum = ZERO, squares = ZERO;
        EACH_ROW(b) EACH_PIXEL(b, step) {
            vec value = AT(b.data + own), centred = value - pivot;
            sum += centred, squares += centred * centred;
            if (residual) value += get(residual, at, left, is_bfloat);
            if (z) put(z, at, left, is_bfloat, value + bias);
        }
        if (has_moments) add_moments(s->totals + 2 * c, b.rows * b.width, pivot + bias, sum, squares);
    }
}

void write_output_block(const Stage *s, const Block *block) {
    Block b = *block;
    will_use(s, Z_STREAM, s->z, b);
    if (s->totals) s->z.is_bfloat ? write_with(s, b, 1, 1) : write_with(s, b, 0, 1);
    else s->z.is_bfloat ? write_with(s, b, 1, 0) : write_with(s, b, 0, 0);
}

INLINE void read_gradient_with(const Stage *s, Block b, const int is_bfloat, const int has_moments) {
    const void *dz = s->dz.data, *z = s->z.data;
    const float *dy_scale = dz == s->pass->dy ? s->pass->dy_scale : NULL;
    const Line line = s->through_moments;
    const i64 step = s->dz.step, z_step = s->z.step;
    EACH_VECTOR(b) {
        i64 left = s->layer->outputs - c, z_at = b.pixel * z_step + c;
        vec scale = dy_scale ? load(dy_scale + c, left) : splat(1), sum = ZERO;
        vec mean = has_moments ? load(s->pass->moments + c, left) : ZERO;
        vec level = has_moments ? AT(line.level + c) : ZERO, slope = has_moments ? AT(line.slope + c) : ZERO;
        EACH_ROW(b) EACH_PIXEL(b, step) {
            vec g = get(dz, at, left, is_bfloat) * scale + level;
            if (has_moments) {
                g += slope * (get(z, z_at, left, is_bfloat) - mean);
                z_at += z_step;
            }
            AT(b.data + own) = g;
            sum += g;
        }
        AT(s->dbias + c) += sum;
    }
}

void read_output_gradient_block(const Stage *s, const Block *block) {
    Block b = *block;
    will_use(s, DZ_STREAM, s->dz, b);
    if (s->through_moments.level) will_use(s, Z_STREAM, s->z, b);
    if (s->through_moments.level) s->dz.is_bfloat ? read_gradient_with(s, b, 1, 1) : read_gradient_with(s, b, 0, 1);
    else s->dz.is_bfloat ? read_gradient_with(s, b, 1, 0) : read_gradient_with(s, b, 0, 0);
}
