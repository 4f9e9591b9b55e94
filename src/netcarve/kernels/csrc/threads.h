/* Runs work on PyTorch's own threads, whichever library provides them. A second pool would fight the first. */
#pragma once
#include "vector.h"

/* One of the `count` parts of a job. How a job is divided is fixed, so sums repeat bit for bit. */
typedef struct { i64 index, count; } Part;
typedef struct { i64 first, end; } Range;

INLINE i64 length(Range range) { return range.end - range.first; }
INLINE Range share(Part part, i64 items) {
    return (Range){items * part.index / part.count, items * (part.index + 1) / part.count};
}

/* Call `work` for each part, and return when all are done. */
void in_parallel(void (*work)(void *job, Part part), void *job, i64 parts);
