/* A convolution of all channels, as matrix products over a few pixels at a time. Its weight is channels-last. */
#include "frame.h"

#define CHUNK 64 /* pixels */

INLINE i64 depth_of(const Layer *l) { return l->rows.kernel * l->columns.kernel * l->inputs; }
INLINE int is_pointwise(const Layer *l) { return depth_of(l) == l->inputs && l->rows.stride == 1; }
INLINE Frame dense_frame(const Stage *s) { return frame_of(s, 1, s->layer->inputs); }

static void lay_out(Stage *s, Arena *shared, Arena *own) {
    const Layer *l = s->layer;
    i64 depth = depth_of(l), in = CHUNK * row_step(depth) + LANES, out = CHUNK * row_step(l->outputs);
    s->packed = take(shared, s->goes_forward ? depth * row_step(l->outputs) : 0);
    s->packed_back = take(shared, s->passes_back ? l->outputs * row_step(depth) : 0);
    s->dweight = take(own, l->dweight ? round_up(l->outputs, TILE_ROWS) * row_step(depth) : 0);
    s->in = take(own, in), s->out = take(own, out);
    if (s->pass->in_pairs) s->in_pairs = take(own, in), s->out_pairs = take(own, s->is_backward ? out : 0);
    if (is_pointwise(l)) return;
    i64 frames = s->most_pictures * dense_frame(s).size + LANES;
    s->frame = take(own, frames), s->dframe = take(own, s->passes_back ? frames : 0);
}

static void pack(const Stage *s, Part part) {
    const Layer *l = s->layer;
    i64 depth = depth_of(l);
    Range rows = share(part, s->out_step / LANES);
    rows = (Range){rows.first * LANES, MIN(rows.end * LANES, l->outputs)};
    if (s->goes_forward)
        transpose_rows(l->weight, depth, rows, depth, s->packed, row_step(l->outputs), s->pass->in_pairs);
    if (s->passes_back)
        (s->pass->in_pairs ? pair_rows : copy_rows)(l->weight, depth, rows, depth, s->packed_back, row_step(depth));
}

/* Copy the windows of some of the tile's output pixels from the frames to the rows of s->in. Or with `back`, add
 * those rows to the windows in s->dframe. */
INLINE void move_windows(const Stage *s, i64 first, i64 count, const int back) {
    const Layer *l = s->layer;
    const Frame f = dense_frame(s);
    const i64 across = l->columns.result, down = length(s->rows_out), stride = l->rows.stride, kernel = l->rows.kernel;
    const i64 run = l->columns.kernel * l->inputs, line = f.pitch * f.step, in_row = row_step(depth_of(l));
    float *in = s->in, *frames = (back ? s->dframe : s->frame) + f.margin * (line + f.step);
    for (i64 pixel = first, some; pixel < first + count; pixel += some) {
        i64 row = pixel / across, column = pixel % across;
        float *window = frames + row / down * f.size + row % down * stride * line + column * stride * f.step;
        some = MIN(across - column, first + count - pixel);
        for (i64 p = 0; p < some; p++, in += in_row, window += stride * f.step)
            for (i64 i = 0; i < kernel; i++)
                for (i64 c = 0; c < run; c += LANES) {
                    if (back) AT(window + i * line + c) += load(in + i * run + c, run - c);
                    else AT(in + i * run + c) = AT(window + i * line + c); /* the next run replaces the excess */
                }
    }
}

INLINE Block input_run(const Stage *s, i64 first, i64 count) {
    i64 inputs = s->layer->inputs;
    return (Block){first_input(s, s->pictures.first) + first, 1, count, 0, inputs, s->in, 0, row_step(inputs)};
}

INLINE Block output_run(const Stage *s, i64 first, i64 count) {
    i64 outputs = s->layer->outputs;
    return (Block){first_output(s, s->pictures.first) + first, 1, count, 0, outputs, s->out, 0, row_step(outputs)};
}

/* The pixels of a chunk, `step` floats apart. */
typedef struct { float *data; i64 step; } Rows;

INLINE Rows rows_of(Block block) { return (Rows){block.data, block.pixel_step}; }
INLINE Rows rows_inside(Map map, Block block) { return (Rows){pixel_of(map, block.pixel), map.step}; }

static Rows read_windows(const Stage *s, i64 first, i64 count) {
    Block block = input_run(s, first, count);
    if (!is_pointwise(s->layer)) return move_windows(s, first, count, 0), (Rows){s->in, row_step(depth_of(s->layer))};
    if (is_inside(s->x) && !s->transforms) return rows_inside(s->x, block);
    return read_input(s, block), rows_of(block);
}

/* c = a b, where `a_pairs` is room for a in pairs, or null for a product in float32. */
static void multiply(const Stage *s, Rows a, float *a_pairs, const float *b, Rows c, i64 rows, i64 columns, i64 depth) {
    if (a_pairs) {
        i64 pairs = ceil_div(depth, 2);
        pair_columns(a.data, a.step, (Range){0, rows}, depth, a_pairs, row_step(pairs));
        a = (Rows){a_pairs, row_step(pairs)}, depth = pairs;
    }
    gemm(a.data, a.step, 1, b, row_step(columns), c.data, c.step, rows, columns, depth, a_pairs ? IN_PAIRS : 0,
         s->ahead);
}

#define EACH_CHUNK(s)                                                                                        \
    for (i64 first = 0, count, pixels = length(s->pictures) * length(s->rows_out) * s->layer->columns.result; \
         (count = MIN(CHUNK, pixels - first)) > 0; first += count)

static void forward(const Stage *s) {
    const Layer *l = s->layer;
    if (!is_pointwise(l)) fill_frames(s, dense_frame(s));
    EACH_CHUNK(s) {
        Block block = output_run(s, first, count);
        Rows out = is_inside(s->z) ? rows_inside(s->z, block) : rows_of(block);
        multiply(s, read_windows(s, first, count), s->in_pairs, s->packed, out, count, l->outputs, depth_of(l));
        if (!is_inside(s->z)) write_output(s, block);
    }
}

/* dweight += out' in */
static void learn(const Stage *s, Rows in, Rows out, i64 count) {
    i64 depth = depth_of(s->layer), outputs = s->layer->outputs, options = ACCUMULATE;
    if (s->pass->in_pairs) {
        pair_rows(in.data, in.step, (Range){0, count}, depth, s->in_pairs, row_step(depth));
        pair_rows(out.data, out.step, (Range){0, count}, outputs, s->out_pairs, row_step(outputs));
        in = (Rows){s->in_pairs, row_step(depth)}, out = (Rows){s->out_pairs, row_step(outputs)};
        count = ceil_div(count, 2), options |= IN_PAIRS;
    }
    gemm(out.data, 1, out.step, in.data, in.step, s->dweight, row_step(depth), outputs, depth, count, options,
         s->ahead);
}

static void backward(const Stage *s) {
    const Layer *l = s->layer;
    const int reads_inside = is_inside(s->dz) && !l->dbias;
    const int writes_inside = is_pointwise(l) && is_inside(s->dx) && !s->transforms;
    if (l->dweight && !is_pointwise(l)) fill_frames(s, dense_frame(s));
    EACH_CHUNK(s) {
        Block from = output_run(s, first, count), to = input_run(s, first, count);
        if (!reads_inside) read_output_gradient(s, from);
        Rows out = reads_inside ? rows_inside(s->dz, from) : rows_of(from);
        if (l->dweight) learn(s, read_windows(s, first, count), out, count);
        if (!s->passes_back) continue;
        Rows in = writes_inside ? rows_inside(s->dx, to) : (Rows){s->in, row_step(depth_of(l))};
        multiply(s, out, s->out_pairs, s->packed_back, in, count, depth_of(l), l->outputs);
        if (!is_pointwise(l)) move_windows(s, first, count, 1);
        else if (!writes_inside) write_input_gradient(s, to);
    }
    if (s->passes_back && !is_pointwise(l)) empty_frames(s, dense_frame(s));
}

static void gather(const Stage *s, i64 threads, i64 apart, Part part) {
    i64 depth = depth_of(s->layer);
    Range rows = share(part, s->layer->outputs);
    for (i64 row = rows.first; row < rows.end; row++)
        for (i64 c = 0; c < depth; c += LANES)
            store(s->layer->dweight + row * depth + c, depth - c,
                  summed(s->dweight + row * row_step(depth) + c, threads, apart));
}

const Kind dense_kind = {lay_out, pack, forward, backward, gather};
