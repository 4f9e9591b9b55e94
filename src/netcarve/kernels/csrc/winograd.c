/* A 3x3 convolution of stride 1 in a chain, by Winograd's tiles of 4x4 outputs. It is always float32, whose
 * precision the transforms need. A block of tiles goes through the transforms and the 36 products while in cache. */
#include "winograd.h"

#include "frame.h"

/* Small filters stay in cache beside a small block. Large ones stream past, once for each block. */
INLINE i64 block_of(const Layer *l) { return l->inputs * l->outputs <= 64 * 64 ? 16 : 64; }

typedef struct {
    Frame frame, results; /* of the input, and of the output in s->results */
    i64 across, down;     /* the tiles of a picture's band */
    i64 in_plane, out_plane, filter_plane;
} Layout;

INLINE Layout layout_of(const Stage *s) {
    i64 block = block_of(s->layer), rows = round_up(s->most_rows_out, 4),
        across = ceil_div(s->layer->columns.result, 4);
    Frame results = {rows, 4 * across, s->out_step, rows * 4 * across * s->out_step};
    return (Layout){frame_of(s, 4, s->in_step),
                    results,
                    across,
                    ceil_div(length(s->rows_out), 4),
                    plane_size(block, s->in_step),
                    plane_size(block, s->out_step),
                    plane_size(round_up(s->out_step, TILE_ROWS), s->in_step)};
}

static void lay_out(Stage *s, Arena *shared, Arena *own) {
    Layout y = layout_of(s);
    s->packed = take(shared, s->goes_forward ? 36 * y.filter_plane : 0);
    s->packed_back = take(shared, s->passes_back ? 36 * y.filter_plane : 0);
    s->dweight = take(own, s->layer->dweight ? 36 * y.filter_plane : 0);
    s->frame = take(own, s->most_pictures * y.frame.size);
    s->dframe = take(own, s->passes_back ? s->most_pictures * y.frame.size : 0);
    s->results = take(own, s->most_pictures * y.results.size);
    s->in = take(own, 36 * y.in_plane), s->out = take(own, 36 * y.out_plane);
}

static void pack(const Stage *s, Part part) {
    const Layer *l = s->layer;
    Range outs = share(part, s->out_step / LANES), ins = {0, l->inputs};
    outs = (Range){outs.first * LANES, MIN(outs.end * LANES, l->outputs)};
    i64 apart = layout_of(s).filter_plane;
    if (s->goes_forward)
        transform_filters(l->weight, l->inputs, outs, ins, s->packed + outs.first, s->out_step, apart, 1, 0, 4);
    if (s->passes_back)
        transform_filters(l->weight, l->inputs, outs, ins, s->packed_back + outs.first * s->in_step, s->in_step, apart,
                          0, 0, 4);
}

enum { READ_PATCHES, WRITE_OUTPUTS, READ_GRADIENTS, ADD_TO_PATCHES };

/* Move some tiles between the pictures and the planes, through a transform. */
INLINE void move_tiles(const Stage *s, const Layout *y, i64 first, i64 count, const int job) {
    const int is_input = job == READ_PATCHES || job == ADD_TO_PATCHES;
    const Frame f = is_input ? y->frame : y->results;
    const i64 apart = is_input ? y->in_plane : y->out_plane, line = f.pitch * f.step;
    float *pictures = job == READ_PATCHES ? s->frame : job == ADD_TO_PATCHES ? s->dframe : s->results;
    float *planes = is_input ? s->in : s->out;
    for (i64 tile = first; tile < first + count; tile++) {
        i64 row = tile / y->across;
        float *corner = pictures + row / y->down * f.size + row % y->down * 4 * line + tile % y->across * 4 * f.step;
        for (i64 c = 0; c < f.step; c += LANES, planes += LANES) {
#define PIXEL AT(corner + i * line + j * f.step + c)
            Tile t;
            if (job == READ_PATCHES) {
                EACH(6) t[i][j] = PIXEL;
                from_patch(t, 4), store_planes(t, planes, apart, 4);
            } else if (job == READ_GRADIENTS) {
                EACH(4) t[i][j] = PIXEL;
                from_outputs(t, 4), store_planes(t, planes, apart, 4);
            } else if (job == WRITE_OUTPUTS) {
                load_planes(t, planes, apart, 4), to_outputs(t, 4);
                EACH(4) PIXEL = t[i][j];
            } else {
                load_planes(t, planes, apart, 4), to_patch(t, 4);
                EACH(6) PIXEL += t[i][j];
            }
        }
    }
}

static void read_patches(const Stage *s, const Layout *y, i64 first, i64 count) {
    move_tiles(s, y, first, count, READ_PATCHES);
}

INLINE Block results_of(const Stage *s, const Layout *y, i64 picture) {
    float *data = s->results + (picture - s->pictures.first) * y->results.size;
    return output_block(s, picture, 0, s->layer->outputs, data, y->results.pitch, s->out_step);
}

#define EACH_BLOCK(s, y)                                                           \
    for (i64 first = 0, count, tiles = length(s->pictures) * y.down * y.across;    \
         (count = MIN(block_of(s->layer), tiles - first)) > 0; first += count)

static void forward(const Stage *s) {
    const Layout y = layout_of(s);
    fill_frames(s, y.frame);
    EACH_BLOCK(s, y) {
        read_patches(s, &y, first, count);
        for (int p = 0; p < 36; p++)
            gemm(s->in + p * y.in_plane, s->in_step, 1, s->packed + p * y.filter_plane, s->out_step,
                 s->out + p * y.out_plane, s->out_step, count, s->out_step, s->layer->inputs, 0, s->ahead);
        move_tiles(s, &y, first, count, WRITE_OUTPUTS);
    }
    for (i64 picture = s->pictures.first; picture < s->pictures.end; picture++)
        write_output(s, results_of(s, &y, picture));
}

static void backward(const Stage *s) {
    const Layer *l = s->layer;
    const Layout y = layout_of(s);
    if (l->dweight) fill_frames(s, y.frame);
    if (length(s->rows_out) % 4 || l->columns.result % 4) /* tiles reach past the picture */
        memset(s->results, 0, length(s->pictures) * y.results.size * sizeof(float));
    for (i64 picture = s->pictures.first; picture < s->pictures.end; picture++)
        read_output_gradient(s, results_of(s, &y, picture));
    EACH_BLOCK(s, y) {
        move_tiles(s, &y, first, count, READ_GRADIENTS);
        if (l->dweight) read_patches(s, &y, first, count);
        for (int p = 0; p < 36; p++) {
            float *in = s->in + p * y.in_plane, *out = s->out + p * y.out_plane;
            if (l->dweight)
                gemm(out, 1, s->out_step, in, s->in_step, s->dweight + p * y.filter_plane, s->in_step, l->outputs,
                     l->inputs, count, ACCUMULATE, s->ahead);
            if (s->passes_back)
                gemm(out, s->out_step, 1, s->packed_back + p * y.filter_plane, s->in_step, in, s->in_step, count,
                     l->inputs, l->outputs, 0, s->ahead);
        }
        if (s->passes_back) move_tiles(s, &y, first, count, ADD_TO_PATCHES);
    }
    if (s->passes_back) empty_frames(s, y.frame);
}

static void gather(const Stage *s, i64 threads, i64 apart, Part part) {
    const Layer *l = s->layer;
    const i64 plane = layout_of(s).filter_plane;
    Range outs = share(part, l->outputs);
    for (i64 out = outs.first; out < outs.end; out++)
        for (i64 c = 0; c < l->inputs; c += LANES) {
            vec sums[36];
            for (int p = 0; p < 36; p++)
                sums[p] = summed(s->dweight + p * plane + out * s->in_step + c, threads, apart);
            Tile t;
            load_planes(t, (float *)sums, LANES, 4), to_filter(t, 4);
            EACH(3) store(l->dweight + (9 * out + 3 * i + j) * l->inputs + c, l->inputs - c, t[i][j]);
        }
}

const Kind winograd_kind = {lay_out, pack, forward, backward, gather};
