#include "gemm.h"

/* sum + a * b, where a and b hold pairs. Only AVX-512 has an instruction here; the other form is for tests. */
INLINE vec dot_pairs(vec sum, vec a, vec b) {
#if LANES == 16
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#else
    sum += (vec)((uvec)a << 16) * (vec)((uvec)b << 16);
    return sum + (vec)((uvec)a & 0xFFFF0000u) * (vec)((uvec)b & 0xFFFF0000u);
#endif
}

/* Keeps the compiler from holding a pointer to each vector of a tile, for which there are too few registers. */
INLINE float *opaque(float *pointer) {
    __asm__("" : "+r"(pointer));
    return pointer;
}

INLINE void panel(const float *a, i64 a_row, i64 a_depth, const float *b, i64 b_row, float *c, i64 c_row, i64 rows,
                  i64 depth, int accumulate, Ahead *ahead, const int vectors, const int pairs) {
    for (i64 row = 0; row < rows; row += TILE_ROWS) {
        vec sum[TILE_ROWS][3];
        float *out = c + row * c_row;
        UNROLL for (int i = 0; i < TILE_ROWS; i++, out = opaque(out + c_row))
            UNROLL for (int j = 0; j < vectors; j++) {
                sum[i][j] = ZERO;
                if (accumulate) __builtin_prefetch(out + j * LANES, 1);
            }
        const float *left = a + row * a_row, *right = b;
        uintptr_t wanted = claim(ahead, depth), wanted_step = wanted ? LINE : 0;
        if (!wanted) wanted = (uintptr_t)b; /* which is in cache: that is quicker than a branch */
        for (i64 k = 0; k < depth; k++, left += a_depth, right += b_row, wanted += wanted_step) {
            prefetch(wanted);
            vec line[3];
            UNROLL for (int j = 0; j < vectors; j++) line[j] = AT(right + j * LANES);
            UNROLL for (int i = 0; i < TILE_ROWS; i++) {
                vec item = pairs ? (vec)((uvec){0} + *(const uint32_t *)(left + i * a_row)) : splat(left[i * a_row]);
                UNROLL for (int j = 0; j < vectors; j++)
                    sum[i][j] = pairs ? dot_pairs(sum[i][j], item, line[j]) : sum[i][j] + item * line[j];
            }
        }
        out = c + row * c_row;
        UNROLL for (int i = 0; i < TILE_ROWS; i++, out = opaque(out + c_row))
            UNROLL for (int j = 0; j < vectors; j++)
                AT(out + j * LANES) = accumulate ? sum[i][j] + AT(out + j * LANES) : sum[i][j];
    }
}

void gemm(const float *a, i64 a_row, i64 a_depth, const float *b, i64 b_row, float *c, i64 c_row, i64 rows,
          i64 columns, i64 depth, int options, Ahead *ahead) {
    int accumulate = options & ACCUMULATE;
    for (i64 done = 0; done < columns;) {
        /* Four vectors go as two and two: a panel of one cannot hide the latency of its adds. */
        i64 left = ceil_div(columns - done, LANES), vectors = left == 4 ? 2 : MIN(left, 3);
#define PANEL(vectors, pairs) \
    panel(a, a_row, a_depth, b + done, b_row, c + done, c_row, rows, depth, accumulate, ahead, vectors, pairs)
        if (options & IN_PAIRS) vectors == 3 ? PANEL(3, 1) : vectors == 2 ? PANEL(2, 1) : PANEL(1, 1);
        else vectors == 3 ? PANEL(3, 0) : vectors == 2 ? PANEL(2, 0) : PANEL(1, 0);
        done += vectors * LANES;
    }
}

void copy_rows(const float *from, i64 from_row, Range rows, i64 columns, float *to, i64 to_row) {
    for (i64 row = rows.first; row < rows.end; row++)
        for (i64 c = 0; c < columns; c += LANES)
            AT(to + row * to_row + c) = load(from + row * from_row + c, columns - c);
}

INLINE vec pair(vec first, vec second) {
#if LANES == 16
    const ivec zipped = (ivec){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + 0x100000;
    return (vec)_mm512_permutexvar_epi16((__m512i)zipped, (__m512i)_mm512_cvtne2ps_pbh(second, first));
#else
    return (vec)(rounded(first) >> 16 | (rounded(second) & 0xFFFF0000u));
#endif
}

void pair_rows(const float *from, i64 from_row, Range rows, i64 columns, float *to, i64 to_row) {
    i64 whole = columns / LANES * LANES, rest = columns - whole;
    for (i64 row = rows.first; row < rows.end; row += 2) {
        const float *first = from + row * from_row, *second = first + from_row;
        float *out = to + row / 2 * to_row;
        int is_odd = row + 1 == rows.end;
        for (i64 c = 0; c < whole; c += LANES) AT(out + c) = pair(AT(first + c), is_odd ? ZERO : AT(second + c));
        if (rest) AT(out + whole) = pair(load(first + whole, rest), is_odd ? ZERO : load(second + whole, rest));
    }
}

/* The LANES pairs from `from` on, of which only the first `left` values exist. */
INLINE vec neighbours(const float *from, i64 left) {
    vec low = load(from, left), high = left > LANES ? load(from + LANES, left - LANES) : ZERO;
#if LANES == 16
    return (vec)_mm512_cvtne2ps_pbh(high, low);
#elif LANES == 8
    return pair(SHUFFLE(low, high, 0, 2, 4, 6, 8, 10, 12, 14), SHUFFLE(low, high, 1, 3, 5, 7, 9, 11, 13, 15));
#else
    return pair(SHUFFLE(low, high, 0, 2, 4, 6), SHUFFLE(low, high, 1, 3, 5, 7));
#endif
}

void pair_columns(const float *from, i64 from_row, Range rows, i64 columns, float *to, i64 to_row) {
    i64 whole = columns / (2 * LANES) * 2 * LANES, rest = columns - whole;
    for (i64 row = rows.first; row < rows.end; row++) {
        const float *in = from + row * from_row;
        float *out = to + row * to_row;
        for (i64 c = 0; c < whole; c += 2 * LANES) AT(out + c / 2) = neighbours(in + c, 2 * LANES);
        if (rest) AT(out + whole / 2) = neighbours(in + whole, rest);
    }
}

void transpose_rows(const float *from, i64 from_row, Range rows, i64 columns, float *to, i64 to_row, int pairs) {
    i64 items = pairs ? ceil_div(columns, 2) : columns;
    for (i64 row = rows.first; row < rows.end; row += LANES)
        for (i64 item = 0; item < items; item += LANES) {
            vec square[LANES];
            UNROLL for (int i = 0; i < LANES; i++) {
                const float *in = from + (row + i) * from_row;
                if (row + i >= rows.end) square[i] = ZERO;
                else
                    square[i] = pairs ? neighbours(in + 2 * item, columns - 2 * item) : load(in + item, columns - item);
            }
            transpose(square);
            UNROLL for (int i = 0; i < LANES; i++)
                if (item + i < items) AT(to + (item + i) * to_row + row) = square[i];
        }
}
