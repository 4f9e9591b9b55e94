/* One vector type whose width follows the compiler's target, and the helpers all kernels share.
 *
 * Tensors are channels-last, in float32 or bfloat16. Vectors are float32 and run along the channels, so
 * every load and store takes the number of channels that are left and touches nothing beyond them.
 */
#pragma once
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__AVX512F__)
#include <immintrin.h>
#define LANES 16
#elif defined(__AVX2__)
#include <immintrin.h>
#define LANES 8
#elif defined(__aarch64__)
#include <arm_neon.h>
#define LANES 4
#else
#define LANES 4
#endif

#define INLINE static inline __attribute__((always_inline))
#define EXPORT __attribute__((visibility("default")))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define INFINITE __builtin_inff()

/* UNROLL goes before a loop whose length is a constant once its function is inlined. */
#ifdef __clang__
#define UNROLL _Pragma("clang loop unroll(full)")
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define UNROLL _Pragma("GCC unroll 32")
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (ivec){__VA_ARGS__})
#endif

enum { DONE, NO_MEMORY };

typedef int64_t i64;
typedef float vec __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint16_t hvec __attribute__((vector_size(2 * LANES), aligned(2)));
typedef uint8_t bvec __attribute__((vector_size(LANES), aligned(1)));

#define AT(pointer) (*(vec *)(pointer))
#define ZERO ((vec){0})

INLINE i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
INLINE i64 round_up(i64 a, i64 b) { return ceil_div(a, b) * b; }
INLINE vec splat(float value) { return value - ZERO; }
INLINE vec blend(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }
INLINE float *floats(i64 count) { return aligned_alloc(64, round_up(4 * count + 64, 64)); }

/* Both give a NaN if b is one. */
#if LANES == 16
INLINE vec larger(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE vec smaller(vec a, vec b) { return _mm512_min_ps(a, b); }
#elif LANES == 8
INLINE vec larger(vec a, vec b) { return _mm256_max_ps(a, b); }
INLINE vec smaller(vec a, vec b) { return _mm256_min_ps(a, b); }
#elif defined(__aarch64__)
INLINE vec larger(vec a, vec b) { return vmaxq_f32(a, b); }
INLINE vec smaller(vec a, vec b) { return vminq_f32(a, b); }
#else
INLINE vec larger(vec a, vec b) { return blend(a > b, a, b); }
INLINE vec smaller(vec a, vec b) { return blend(a < b, a, b); }
#endif

/* Keeps the compiler from loading a value again at each use. */
INLINE vec in_register(vec value) {
#if LANES > 4
    __asm__("" : "+v"(value));
#endif
    return value;
}

#if LANES == 16
INLINE __mmask16 first_lanes(i64 left) { return (1u << MIN(left, 16)) - 1; }
#elif LANES == 8
INLINE __m256i first_lanes(i64 left) { return (__m256i)((ivec){0, 1, 2, 3, 4, 5, 6, 7} < (int32_t)left); }
#endif

INLINE vec load(const float *from, i64 left) {
#if LANES == 16
    return _mm512_maskz_loadu_ps(first_lanes(left), from);
#elif LANES == 8
    return left >= LANES ? AT(from) : (vec)_mm256_maskload_ps(from, first_lanes(left));
#else
    if (left >= LANES) return AT(from);
    return (vec){from[0], left > 1 ? from[1] : 0, left > 2 ? from[2] : 0, 0};
#endif
}

INLINE void store(float *to, i64 left, vec value) {
#if LANES == 16
    _mm512_mask_storeu_ps(to, first_lanes(left), value);
#else
    if (left >= LANES) AT(to) = value;
#if LANES == 8
    else _mm256_maskstore_ps(to, first_lanes(left), value);
#else
    else for (int lane = 0; lane < left; lane++) to[lane] = value[lane];
#endif
#endif
}

/* Bits whose upper halves are the nearest bfloat16 values. A float addition, unlike an integer one, keeps a NaN. */
INLINE uvec rounded(vec value) { return (uvec)(value + (vec)((uvec)value & 0xFF800000u) * 0x1p-8f); }

INLINE vec load_bfloat(const uint16_t *from, i64 left) {
#if LANES == 16
    return (vec)((uvec)_mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(first_lanes(left), from)) << 16);
#else
    hvec bits = {0};
    if (left >= LANES) bits = *(const hvec *)from;
    else for (int lane = 0; lane < left; lane++) bits[lane] = from[lane];
#if LANES == 8
    return (vec)((uvec)_mm256_cvtepu16_epi32((__m128i)bits) << 16);
#else
    return (vec)(__builtin_convertvector(bits, uvec) << 16);
#endif
#endif
}

INLINE void store_bfloat(uint16_t *to, i64 left, vec value) {
#if LANES == 16
    _mm256_mask_storeu_epi16(to, first_lanes(left), _mm512_cvtepi32_epi16((__m512i)(rounded(value) >> 16)));
#else
    hvec bits = __builtin_convertvector(rounded(value) >> 16, hvec);
    if (left >= LANES) *(hvec *)to = bits;
    else for (int lane = 0; lane < left; lane++) to[lane] = bits[lane];
#endif
}

INLINE vec get(const void *data, i64 at, i64 left, int is_bfloat) {
    return is_bfloat ? load_bfloat((const uint16_t *)data + at, left) : load((const float *)data + at, left);
}

INLINE void put(void *data, i64 at, i64 left, int is_bfloat, vec value) {
    if (is_bfloat) store_bfloat((uint16_t *)data + at, left, value);
    else store((float *)data + at, left, value);
}

/* Transpose a square of LANES vectors, by zipping its two halves together again and again. */
INLINE void transpose(vec *square) {
#if LANES == 16
#define LOW 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define HIGH 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#elif LANES == 8
#define LOW 0, 8, 1, 9, 2, 10, 3, 11
#define HIGH 4, 12, 5, 13, 6, 14, 7, 15
#else
#define LOW 0, 4, 1, 5
#define HIGH 2, 6, 3, 7
#endif
    UNROLL for (int round = 0; round < __builtin_ctz(LANES); round++) {
        vec zipped[LANES];
        UNROLL for (int i = 0; i < LANES / 2; i++) {
            zipped[2 * i] = SHUFFLE(square[i], square[i + LANES / 2], LOW);
            zipped[2 * i + 1] = SHUFFLE(square[i], square[i + LANES / 2], HIGH);
        }
        UNROLL for (int i = 0; i < LANES; i++) square[i] = zipped[i];
    }
}

/* Hands out scratch memory in whole cache lines. With a null base it only counts. */
typedef struct { float *base; i64 used; } Arena;

INLINE float *take(Arena *arena, i64 count) {
    float *start = arena->base ? arena->base + arena->used : NULL;
    arena->used += round_up(count, 16);
    return start;
}
