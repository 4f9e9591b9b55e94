/* A tile's input with zeros around each picture, so that a window never has to ask where it is. */
#pragma once
#include "chain.h"

typedef struct {
    i64 rows, pitch, step; /* of one picture: its rows, the pixels to a row, and the floats to a pixel */
    i64 size;              /* in floats */
    i64 margin;            /* the rows and the columns before the first window, if the padding is negative */
} Frame;

/* The frame for windows whose results are rounded up to a multiple of `unit` along both axes. */
INLINE Frame frame_of(const Stage *s, i64 unit, i64 step) {
    Axis rows = s->layer->rows, columns = s->layer->columns;
    i64 margin = MAX(0, -rows.padding);
    i64 tall = margin + round_up(s->most_rows_out, unit) * rows.stride + rows.kernel - 1;
    i64 wide = margin + round_up(columns.result, unit) * columns.stride + columns.kernel - 1;
    return (Frame){tall, wide, step, tall * wide * step, margin};
}

/* The rows of zeros above the tile's first input row. */
INLINE i64 rows_above(const Stage *s, Frame f) {
    return f.margin + s->rows_in.first - (s->rows_out.first * s->layer->rows.stride - s->layer->rows.padding);
}

INLINE Block framed_block(const Stage *s, Frame f, float *frames, i64 picture) {
    float *corner = frames + (picture - s->pictures.first) * f.size;
    corner += (rows_above(s, f) * f.pitch + f.margin + s->layer->columns.padding) * f.step;
    return input_block(s, picture, 0, s->layer->inputs, corner, f.pitch, f.step);
}

INLINE void fill_frames(const Stage *s, Frame f) {
    i64 above = rows_above(s, f), below = above + length(s->rows_in), line = f.pitch * f.step;
    for (i64 picture = s->pictures.first; picture < s->pictures.end; picture++) {
        float *frame = s->frame + (picture - s->pictures.first) * f.size;
        memset(frame, 0, above * line * sizeof(float));
        memset(frame + below * line, 0, (f.rows - below) * line * sizeof(float));
        read_input(s, framed_block(s, f, s->frame, picture));
    }
}

/* Pass on the gradient that was added up in s->dframe, and clear that. */
INLINE void empty_frames(const Stage *s, Frame f) {
    for (i64 picture = s->pictures.first; picture < s->pictures.end; picture++)
        write_input_gradient(s, framed_block(s, f, s->dframe, picture));
    memset(s->dframe, 0, length(s->pictures) * f.size * sizeof(float));
}
