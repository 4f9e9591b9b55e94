/* The transforms of Winograd's 3x3 convolution F(m x m, 3 x 3), for m of 2, 3 or 4 (Lavin and Gray, 2016).
 *
 * An m x m tile of outputs is A'[(G g G') * (B' d B)]A for filter g and input patch d, whose side is m + 2. For m = 4
 * that is 36 multiplications where the direct form needs 144.
 */
#pragma once
#include "gemm.h"

typedef float Matrix[6][6];

/* Each is indexed by m - 2. */
static const Matrix B_TRANSPOSED[] = {
    {{1, 0, -1, 0}, {0, 1, 1, 0}, {0, -1, 1, 0}, {0, 1, 0, -1}},
    {{2, -1, -2, 1, 0}, {0, -2, -1, 1, 0}, {0, 2, -3, 1, 0}, {0, -1, 0, 1, 0}, {0, 2, -1, -2, 1}},
    {{4, 0, -5, 0, 1, 0},
     {0, -4, -4, 1, 1, 0},
     {0, 4, -4, -1, 1, 0},
     {0, -2, -1, 2, 1, 0},
     {0, 2, -1, -2, 1, 0},
     {0, 4, 0, -5, 0, 1}},
};
static const Matrix G[] = {
    {{1, 0, 0}, {.5, .5, .5}, {.5, -.5, .5}, {0, 0, 1}},
    {{.5, 0, 0}, {-.5, -.5, -.5}, {-1. / 6, 1. / 6, -1. / 6}, {1. / 6, 1. / 3, 2. / 3}, {0, 0, 1}},
    {{.25, 0, 0},
     {-1. / 6, -1. / 6, -1. / 6},
     {-1. / 6, 1. / 6, -1. / 6},
     {1. / 24, 1. / 12, 1. / 6},
     {1. / 24, -1. / 12, 1. / 6},
     {0, 0, 1}},
};
static const Matrix A_TRANSPOSED[] = {
    {{1, 1, 1, 0}, {0, 1, -1, -1}},
    {{1, 1, 1, 1, 0}, {0, 1, -1, 2, 0}, {0, 1, 1, 4, 1}},
    {{1, 1, 1, 1, 1, 0}, {0, 1, -1, 2, -2, 0}, {0, 1, 1, 4, 4, 0}, {0, 1, -1, 8, -8, 1}},
};

/* A square of up to 6 x 6 vectors. */
typedef vec Tile[6][6];
#define EACH(size) UNROLL for (int i = 0; i < size; i++) UNROLL for (int j = 0; j < size; j++)

/* Multiply a line of a tile, whose items are `apart` vectors from each other. The compiler drops the zeros. */
INLINE void multiply_line(const Matrix matrix, const int transposed, vec *line, const int apart, const int from,
                          const int to) {
    vec result[6];
    UNROLL for (int i = 0; i < to; i++) {
        result[i] = -ZERO; /* adding to minus zero is no operation */
        UNROLL for (int k = 0; k < from; k++) {
            float factor = transposed ? matrix[k][i] : matrix[i][k];
            if (factor != 0) result[i] += factor * line[k * apart];
        }
    }
    UNROLL for (int i = 0; i < to; i++) line[i * apart] = result[i];
}

INLINE void transform(const Matrix matrix, const int transposed, Tile tile, const int from, const int to) {
    UNROLL for (int i = 0; i < from; i++) multiply_line(matrix, transposed, (vec *)tile + 6 * i, 1, from, to);
    UNROLL for (int j = 0; j < to; j++) multiply_line(matrix, transposed, (vec *)tile + j, 6, from, to);
}

/* The three transforms, and the three that take a gradient back through them. */
INLINE void from_patch(Tile t, const int m) { transform(B_TRANSPOSED[m - 2], 0, t, m + 2, m + 2); }
INLINE void from_filter(Tile t, const int m) { transform(G[m - 2], 0, t, 3, m + 2); }
INLINE void to_outputs(Tile t, const int m) { transform(A_TRANSPOSED[m - 2], 0, t, m + 2, m); }
INLINE void to_patch(Tile t, const int m) { transform(B_TRANSPOSED[m - 2], 1, t, m + 2, m + 2); }
INLINE void to_filter(Tile t, const int m) { transform(G[m - 2], 1, t, m + 2, 3); }
INLINE void from_outputs(Tile t, const int m) { transform(A_TRANSPOSED[m - 2], 1, t, m, m + 2); }

/* Each place in a transformed tile has a matrix of its own, a *plane*. Planes lie a cache line more than their size
 * apart, so that a tile's vectors do not all compete for one cache set. */
INLINE i64 plane_size(i64 rows, i64 step) { return rows * step + 16; }

INLINE void load_planes(Tile t, const float *planes, i64 apart, const int m) {
    EACH(m + 2) t[i][j] = AT(planes + (i * (m + 2) + j) * apart);
}
INLINE void store_planes(Tile t, float *planes, i64 apart, const int m) {
    EACH(m + 2) AT(planes + (i * (m + 2) + j) * apart) = t[i][j];
}

/* Transform the filters [output][3][3][input] of some outputs and some inputs. Each plane takes them as
 * [output][input] or, `transposed`, as [input][output]. Both ranges begin at whole vectors. */
INLINE void transform_filters(const float *weight, i64 inputs, Range outs, Range ins, float *planes, i64 step,
                              i64 apart, const int transposed, const int flipped, const int m) {
    for (i64 out = outs.first; out < outs.end; out += LANES)
        for (i64 in = ins.first; in < ins.end; in += LANES) {
            vec taps[9][LANES];
            for (int tap = 0; tap < 9; tap++) {
                vec square[LANES];
                UNROLL for (int k = 0; k < LANES; k++) square[k] =
                    out + k < outs.end ? load(weight + ((out + k) * 9 + tap) * inputs + in, ins.end - in) : ZERO;
                if (transposed) transpose(square);
                UNROLL for (int k = 0; k < LANES; k++) taps[flipped ? 8 - tap : tap][k] = square[k];
            }
            i64 row = transposed ? in - ins.first : out - outs.first,
                column = transposed ? out - outs.first : in - ins.first;
            for (int k = 0; k < LANES; k++) {
                Tile t;
                EACH(3) t[i][j] = taps[3 * i + j][k];
                from_filter(t, m);
                store_planes(t, planes + (row + k) * step + column, apart, m);
            }
        }
}
