#include "gemm.h"

INLINE void panel(const float *a, i64 a_row, i64 a_depth, const float *b, float *c, i64 rows,
                  i64 columns, i64 depth, int accumulate, const int vectors) {
    for (i64 row = 0; row < rows; row += TILE_ROWS) {
        vec sum[TILE_ROWS][3];
        float *out = c + row * columns;
        UNROLL for (int i = 0; i < TILE_ROWS; i++)
            UNROLL for (int j = 0; j < vectors; j++) {
                sum[i][j] = ZERO;
                __builtin_prefetch(out + i * columns + j * LANES, 1);
            }
        const float *left = a + row * a_row, *right = b;
        for (i64 k = 0; k < depth; k++, left += a_depth, right += columns) {
            vec line[3];
            UNROLL for (int j = 0; j < vectors; j++) line[j] = AT(right + j * LANES);
            UNROLL for (int i = 0; i < TILE_ROWS; i++)
                UNROLL for (int j = 0; j < vectors; j++) sum[i][j] += left[i * a_row] * line[j];
        }
        UNROLL for (int i = 0; i < TILE_ROWS; i++)
            UNROLL for (int j = 0; j < vectors; j++) {
                float *to = out + i * columns + j * LANES;
                if (accumulate) sum[i][j] += AT(to);
                AT(to) = sum[i][j];
            }
    }
}

void gemm(const float *a, i64 a_row, i64 a_depth, const float *b, float *c, i64 rows, i64 columns,
          i64 depth, int accumulate) {
    for (i64 done = 0; done < columns;) {
        /* Four vectors go as two and two: a panel of one cannot hide the latency of its adds. */
        i64 left = (columns - done) / LANES, vectors = left == 4 ? 2 : MIN(left, 3);
#define PANEL(n) panel(a, a_row, a_depth, b + done, c + done, rows, columns, depth, accumulate, n)
        if (vectors == 3) PANEL(3);
        else if (vectors == 2) PANEL(2);
        else PANEL(1);
        done += vectors * LANES;
    }
}
