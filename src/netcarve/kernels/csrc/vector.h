/* One vector type whose width follows the compiler's target, and the helpers all kernels share.
 *
 * Tensors are float32 and channels-last. Vectors run along the channels, so every load and store
 * takes the number of channels that are left and touches nothing beyond them.
 */
#pragma once
#include <omp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__AVX512F__)
#include <immintrin.h>
#define LANES 16
#elif defined(__AVX2__)
#include <immintrin.h>
#define LANES 8
#else
#define LANES 4
#endif

#define INLINE static inline __attribute__((always_inline))
#define EXPORT __attribute__((visibility("default")))
#define UNROLL _Pragma("GCC unroll 8")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

enum { DONE, NO_MEMORY };

typedef int64_t i64;
typedef float vec __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint8_t bvec __attribute__((vector_size(LANES), aligned(1)));

#define AT(pointer) (*(vec *)(pointer))
#define ZERO ((vec){0})

INLINE i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
INLINE i64 round_up(i64 a, i64 b) { return ceil_div(a, b) * b; }
INLINE vec splat(float value) { return value - ZERO; }
INLINE vec blend(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }
INLINE vec rectify(vec z) { return blend(z < 0, ZERO, z); } /* a NaN gets through */
INLINE float *floats(i64 count) { return aligned_alloc(64, round_up(4 * count + 64, 64)); }

/* b, if either is a NaN. */
INLINE vec larger(vec a, vec b) {
#if LANES == 16
    return _mm512_max_ps(a, b);
#elif LANES == 8
    return _mm256_max_ps(a, b);
#else
    return blend(a > b, a, b);
#endif
}

/* Keeps the compiler from loading a value again at each use. */
INLINE vec in_register(vec value) {
#if LANES > 4
    __asm__("" : "+v"(value));
#endif
    return value;
}

#if LANES == 8
INLINE __m256i first_lanes(i64 left) { return (__m256i)((ivec){0, 1, 2, 3, 4, 5, 6, 7} < (int32_t)left); }
#endif

INLINE vec load(const float *from, i64 left) {
#if LANES == 16
    return _mm512_maskz_loadu_ps((1u << MIN(left, 16)) - 1, from);
#elif LANES == 8
    return left >= LANES ? AT(from) : (vec)_mm256_maskload_ps(from, first_lanes(left));
#else
    if (left >= LANES) return AT(from);
    vec value = ZERO;
    for (int lane = 0; lane < left; lane++) value[lane] = from[lane];
    return value;
#endif
}

INLINE void store(float *to, i64 left, vec value) {
#if LANES == 16
    _mm512_mask_storeu_ps(to, (1u << MIN(left, 16)) - 1, value);
#else
    if (left >= LANES) AT(to) = value;
#if LANES == 8
    else _mm256_maskstore_ps(to, first_lanes(left), value);
#else
    else for (int lane = 0; lane < left; lane++) to[lane] = value[lane];
#endif
#endif
}

/* The calling thread's part of `count` items. It is fixed, so sums repeat bit for bit. */
typedef struct { i64 first, end; } Share;

INLINE Share my_share(i64 count) {
    i64 me = omp_get_thread_num(), team = omp_get_num_threads();
    return (Share){count * me / team, count * (me + 1) / team};
}
