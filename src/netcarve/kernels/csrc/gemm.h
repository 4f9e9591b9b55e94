/* A matrix product for operands that already sit in cache, and the ways to lay its operands out.
 *
 * A product in *pairs* takes each 32-bit item of its operands as two bfloat16 values that follow each other along
 * the depth. Processors with a bfloat16 dot product do that at up to twice the rate. The sums are float32.
 */
#pragma once
#include "ahead.h"
#include "threads.h"

#if LANES == 16 || defined(__aarch64__)
#define TILE_ROWS 8 /* times three vectors: three quarters of the registers */
#else
#define TILE_ROWS 4
#endif

enum { ACCUMULATE = 1, IN_PAIRS = 2 };

/* c[rows x columns] (+)= a[rows x depth] b[depth x columns], with a[i, k] at i * a_row + k * a_depth.
 * The rows and the columns are rounded up to TILE_ROWS and LANES, so the operands need that room.
 * `ahead` may be null. */
void gemm(const float *a, i64 a_row, i64 a_depth, const float *b, i64 b_row, float *c, i64 c_row, i64 rows,
          i64 columns, i64 depth, int options, Ahead *ahead);

/* The floats from one row to the next: whole vectors, and never so many that the rows compete for a few cache sets. */
INLINE i64 row_step(i64 columns) { return round_up(columns, LANES) + (round_up(columns, LANES) % 128 ? 0 : 16); }

/* In these, `to` has `to_row` floats to a row, and what they write of it is padded with zeros to whole vectors. */

/* Copy some rows of a matrix. */
void copy_rows(const float *from, i64 from_row, Range rows, i64 columns, float *to, i64 to_row);
/* Make a row of pairs from every two rows. An odd last row is paired with zeros. `rows` begins at an even one. */
void pair_rows(const float *from, i64 from_row, Range rows, i64 columns, float *to, i64 to_row);
/* Make a column of pairs from every two columns. */
void pair_columns(const float *from, i64 from_row, Range rows, i64 columns, float *to, i64 to_row);
/* Make columns from some rows, with `pairs` after `pair_columns`. `rows` begins at a multiple of LANES. */
void transpose_rows(const float *from, i64 from_row, Range rows, i64 columns, float *to, i64 to_row, int pairs);
