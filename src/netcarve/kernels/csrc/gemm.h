/* A matrix product for operands that already sit in cache. */
#pragma once
#include "vector.h"

#define TILE_ROWS (LANES == 16 ? 8 : 4) /* times three vectors: three quarters of the registers */

/* c[rows x columns] (+)= a[rows x depth] b[depth x columns], with a[i, k] at i * a_row + k * a_depth.
 * b and c are dense. rows is a multiple of TILE_ROWS and columns of LANES. */
void gemm(const float *a, i64 a_row, i64 a_depth, const float *b, float *c, i64 rows, i64 columns,
          i64 depth, int accumulate);
