/* Max pooling over windows that do not overlap, one row of windows at a time.
 *
 * `rows` input rows of `width` pixels, `pitch` floats apart, make one output row. A last window may
 * be cut short. `where` holds each maximum's place in its window, in whole vectors per pixel.
 */
#pragma once
#include "vector.h"

INLINE void pool_any(const float *x, i64 pitch, i64 rows, i64 width, i64 window, i64 channels,
                     float *y, uint8_t *where, const int whole) {
    for (i64 left = 0; left < width; left += window, y += channels)
        for (i64 c = 0; c < channels; c += LANES, where += LANES) {
            vec best = splat(-__builtin_inff());
            ivec place = {0};
            for (i64 i = 0; i < rows; i++)
                for (i64 j = 0; j < (whole ? window : MIN(window, width - left)); j++) {
                    vec value = load(x + (i * width + left + j) * pitch + c, channels - c);
                    ivec wins = (value > best) | (value != value); /* a NaN must get through */
                    best = blend(wins, value, best);
                    place = (wins & (int32_t)(i * window + j)) | (~wins & place);
                }
            store(y + c, channels - c, best);
            *(bvec *)where = __builtin_convertvector(place, bvec);
        }
}

INLINE void unpool_any(float *dx, i64 pitch, i64 rows, i64 width, i64 window, i64 channels,
                       const float *dy, const uint8_t *where, const int whole) {
    for (i64 left = 0; left < width; left += window, dy += channels)
        for (i64 c = 0; c < channels; c += LANES, where += LANES) {
            vec gradient = load(dy + c, channels - c);
#if LANES == 16 /* GCC widens bytes one at a time unless it is told how */
            ivec place = (ivec)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)where));
#elif LANES == 8
            ivec place = (ivec)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)where));
#else
            ivec place = __builtin_convertvector(*(const bvec *)where, ivec);
#endif
            for (i64 i = 0; i < rows; i++)
                for (i64 j = 0; j < (whole ? window : MIN(window, width - left)); j++)
                    store(dx + (i * width + left + j) * pitch + c, pitch - c,
                          blend(place == (int32_t)(i * window + j), gradient, ZERO));
        }
}

/* Whole 2x2 windows, the usual case, get loops of a fixed length. */
#define DISPATCH(function, x, ...)                                                          \
    if (rows == 2 && window == 2 && width % 2 == 0) function(x, pitch, 2, width, 2, __VA_ARGS__, 1); \
    else function(x, pitch, rows, width, window, __VA_ARGS__, 0)

INLINE void pool_row(const float *x, i64 pitch, i64 rows, i64 width, i64 window, i64 channels,
                     float *y, uint8_t *where) {
    DISPATCH(pool_any, x, channels, y, where);
}

INLINE void unpool_row(float *dx, i64 pitch, i64 rows, i64 width, i64 window, i64 channels,
                       const float *dy, const uint8_t *where) {
    DISPATCH(unpool_any, dx, channels, dy, where);
}
