/* Memory is slow, and the arithmetic leaves it idle. So whoever reads or writes a tensor says which part comes next,
 * and the loops that compute ask for a few lines of that as they go. */
#pragma once
#include "vector.h"

#define LINE 64 /* bytes */
#define LEAST_AHEAD 16384
enum { X_STREAM, Z_STREAM, DZ_STREAM, DX_STREAM, STREAMS };

typedef struct { uintptr_t next, end; } Stream; /* the addresses that are still to be asked for */
typedef struct { Stream streams[STREAMS]; } Ahead;

INLINE void prefetch(uintptr_t address) { __builtin_prefetch((const void *)address, 0, 2); }

/* The memory from `first` to `needed` is about to be used, and as much again soon. A thread only moves on. */
INLINE void announce(Stream *stream, uintptr_t first, uintptr_t needed) {
    uintptr_t next = MAX(stream->next, first);
    for (; next < needed; next += LINE) prefetch(next);
    *stream = (Stream){next, MAX(stream->end, needed + MAX(needed - first, LEAST_AHEAD))};
}

/* Take about `lines` lines from the first stream that has any. Return their address, or 0 if there are none. */
INLINE uintptr_t claim(Ahead *ahead, i64 lines) {
    for (int i = 0; ahead && i < STREAMS; i++) {
        Stream *stream = ahead->streams + i;
        if (stream->next < stream->end) return stream->next += lines * LINE, stream->next - lines * LINE;
    }
    return 0;
}

INLINE void fetch_some(Ahead *ahead, i64 lines) {
    uintptr_t address = claim(ahead, lines);
    for (i64 i = 0; address && i < lines; i++) prefetch(address + i * LINE);
}
