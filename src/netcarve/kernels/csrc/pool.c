/* The layers without weights: pools over windows, the mean of a whole picture, and the layer that only copies. */
#include "chain.h"

/* Pools take one vector of channels of one picture at a time. Padding counts neither for a maximum nor for a mean. */

static void lay_out_pool(Stage *s, Arena *shared, Arena *own) {
    s->frame = take(own, s->most_rows_in * s->layer->columns.size * LANES);
    s->out = take(own, s->most_rows_out * s->layer->columns.result * LANES);
}

INLINE ivec load_places(const uint8_t *where) {
#if LANES == 16 /* GCC widens bytes one at a time unless it is told how */
    return (ivec)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)where));
#elif LANES == 8
    return (ivec)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)where));
#else
    return __builtin_convertvector(*(const bvec *)where, ivec);
#endif
}

INLINE void store_places(uint8_t *where, ivec places) {
#if LANES == 16
    _mm_storeu_si128((__m128i *)where, _mm512_cvtepi32_epi8((__m512i)places));
#else
    *(bvec *)where = __builtin_convertvector(places, bvec);
#endif
}

enum { FIND_MAXIMUM, FIND_PLACE, RETURN_TO_MAXIMUM, FIND_MEAN, SHARE_EQUALLY };

/* One window of `tall` x `wide` pixels from `corner`, whose rows are `line` vectors apart. */
INLINE void window(vec *corner, i64 line, vec *out, uint8_t *where, const i64 tall, const i64 wide, const int job) {
    vec result = job == FIND_MAXIMUM || job == FIND_PLACE ? *corner : job == FIND_MEAN ? ZERO : *out, nan = ZERO;
    ivec place = job == RETURN_TO_MAXIMUM ? load_places(where) : (ivec){0};
    if (job == SHARE_EQUALLY) result *= 1.f / (tall * wide);
    _Pragma("GCC unroll 3") for (i64 i = 0; i < tall; i++)
        _Pragma("GCC unroll 3") for (i64 j = 0; j < wide; j++) {
            vec *pixel = corner + i * line + j;
            ivec here = (ivec){0} + (int32_t)(i * wide + j);
            if (job == FIND_MAXIMUM) result = larger(result, *pixel), nan = blend(*pixel != *pixel, *pixel, nan);
            if (job == FIND_PLACE) {
                ivec wins = (*pixel > result) | (*pixel != *pixel); /* the first of equals, and a NaN, as in PyTorch */
                result = blend(wins, *pixel, result);
                place = (ivec)blend(wins, (vec)here, (vec)place);
            }
            if (job == FIND_MEAN) result += *pixel;
            if (job == RETURN_TO_MAXIMUM) *pixel += blend(place == here, result, ZERO);
            if (job == SHARE_EQUALLY) *pixel += result;
        }
    if (job == FIND_MAXIMUM) *out = result + nan;
    if (job == FIND_PLACE) *out = result, store_places(where, place);
    if (job == FIND_MEAN) *out = result * (1.f / (tall * wide));
}

INLINE Range covered(Axis axis, i64 result) {
    i64 first = result * axis.stride - axis.padding;
    return (Range){MAX(first, 0), MIN(first + axis.kernel, axis.size)};
}

INLINE void windows(const Stage *s, i64 picture, i64 c, const int job) {
    const Axis rows = s->layer->rows, columns = s->layer->columns;
    const i64 where_step = s->layer->where ? s->out_step : 0;
    uint8_t *where = where_step ? s->layer->where + first_output(s, picture) * where_step + c : NULL;
    vec *out = (vec *)s->out, *frame = (vec *)s->frame - s->rows_in.first * columns.size;
    for (i64 row = s->rows_out.first, end = s->rows_out.end; row < end; row++) {
        Range down = covered(rows, row);
        fetch_some(s->ahead, columns.result);
        for (i64 column = 0; column < columns.result; column++, out++, where += where_step) {
            Range across = covered(columns, column);
            i64 tall = length(down), wide = length(across);
            vec *corner = frame + down.first * columns.size + across.first;
            if (tall == 2 && wide == 2) window(corner, columns.size, out, where, 2, 2, job);
            else if (tall == 3 && wide == 3) window(corner, columns.size, out, where, 3, 3, job);
            else if (tall == 2 && wide == 3) window(corner, columns.size, out, where, 2, 3, job);
            else if (tall == 3 && wide == 2) window(corner, columns.size, out, where, 3, 2, job);
            else window(corner, columns.size, out, where, tall, wide, job);
        }
    }
}

static void pool_forward(const Stage *s) {
    const Layer *l = s->layer;
    for (i64 picture = s->pictures.first; picture < s->pictures.end; picture++)
        for (i64 c = 0; c < l->inputs; c += LANES) {
            read_input(s, input_block(s, picture, c, 1, s->frame, l->columns.size, LANES));
            if (l->kind == AVERAGE_POOL) windows(s, picture, c, FIND_MEAN);
            else if (l->where) windows(s, picture, c, FIND_PLACE);
            else windows(s, picture, c, FIND_MAXIMUM);
            write_output(s, output_block(s, picture, c, 1, s->out, l->columns.result, LANES));
        }
}

static void pool_backward(const Stage *s) {
    const Layer *l = s->layer;
    for (i64 picture = s->pictures.first; picture < s->pictures.end; picture++)
        for (i64 c = 0; c < l->inputs; c += LANES) {
            read_output_gradient(s, output_block(s, picture, c, 1, s->out, l->columns.result, LANES));
            memset(s->frame, 0, length(s->rows_in) * l->columns.size * sizeof(vec));
            l->kind == MAX_POOL ? windows(s, picture, c, RETURN_TO_MAXIMUM) : windows(s, picture, c, SHARE_EQUALLY);
            write_input_gradient(s, input_block(s, picture, c, 1, s->frame, l->columns.size, LANES));
        }
}

const Kind pool_kind = {lay_out_pool, NULL, pool_forward, pool_backward, NULL};

/* The other two take all channels of a few pixels at a time. */

INLINE i64 chunk_of(const Stage *s) { return MAX(16, 4096 / s->in_step); }

static void lay_out_chunk(Stage *s, Arena *shared, Arena *own) {
    s->in = take(own, chunk_of(s) * s->in_step), s->out = take(own, s->in_step);
}

#define EACH_CHUNK(s, first_pixel, count)                                                              \
    for (Block b = {first_pixel, 1, 0, 0, s->layer->inputs, s->in, 0, s->in_step};                     \
         (b.width = MIN(chunk_of(s), first_pixel + count - b.pixel)) > 0; b.pixel += b.width)

INLINE i64 pixels_in(const Stage *s) { return length(s->rows_in) * s->layer->columns.size; }

/* A float32 tensor in whole vectors can serve as a block, which spares the port that would only copy it. */
INLINE int can_be_block(const Stage *s, Map map) { return map.data && !map.is_bfloat && s->layer->inputs % LANES == 0; }

INLINE Block block_in(Map map, Block b) {
    b.data = pixel_of(map, b.pixel), b.pixel_step = map.step;
    return b;
}

static void copy_forward(const Stage *s) {
    int only_writes = !s->pass->residual && can_be_block(s, s->z);
    EACH_CHUNK(s, first_input(s, s->pictures.first), length(s->pictures) * pixels_in(s)) {
        if (only_writes) will_use(s, Z_STREAM, s->z, b), read_input(s, block_in(s->z, b));
        else read_input(s, b), write_output(s, b);
    }
}

static void copy_backward(const Stage *s) {
    int only_reads = !s->pass->dy_scale && can_be_block(s, s->dz);
    EACH_CHUNK(s, first_input(s, s->pictures.first), length(s->pictures) * pixels_in(s)) {
        if (only_reads) will_use(s, DZ_STREAM, s->dz, b), write_input_gradient(s, block_in(s->dz, b));
        else read_output_gradient(s, b), write_input_gradient(s, b);
    }
}

const Kind copy_kind = {lay_out_chunk, NULL, copy_forward, copy_backward, NULL};

static void mean_forward(const Stage *s) {
    for (i64 picture = s->pictures.first; picture < s->pictures.end; picture++) {
        memset(s->out, 0, s->in_step * sizeof(float));
        EACH_CHUNK(s, first_input(s, picture), pixels_in(s)) {
            read_input(s, b);
            for (i64 c = 0; c < s->in_step; c += LANES)
                AT(s->out + c) += summed(s->in + c, b.width, s->in_step) / (float)pixels_in(s);
        }
        write_output(s, output_block(s, picture, 0, s->layer->inputs, s->out, 1, s->in_step));
    }
}

static void mean_backward(const Stage *s) {
    for (i64 picture = s->pictures.first; picture < s->pictures.end; picture++) {
        read_output_gradient(s, output_block(s, picture, 0, s->layer->inputs, s->out, 1, s->in_step));
        for (i64 c = 0; c < s->in_step; c += LANES) AT(s->out + c) /= (float)pixels_in(s);
        /* With no step between its pixels, a block gives each of them the same gradient. */
        write_input_gradient(s, input_block(s, picture, 0, s->layer->inputs, s->out, 0, 0));
    }
}

const Kind mean_kind = {lay_out_chunk, NULL, mean_forward, mean_backward, NULL};
