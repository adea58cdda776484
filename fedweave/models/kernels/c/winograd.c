// Winograd's method for 3×3 kernels and tiles of 4×4, with its gradients.
//
// Tiles and kernels are transformed to 6×6 points, where a convolution is one matrix product for
// each point. Points take much room, so they are made for a block of tiles at a time, and again for
// the gradients. The transforms come as a macro, so that their zeros and ones cost nothing.

#include "products.h"
#include "vectors.h"

#define TILE 4
#define SPAN 6
#define POINTS (SPAN * SPAN)

enum { INPUTS, KERNELS, OUTPUTS };
static const float transforms[3][SPAN][SPAN] = {TRANSFORMS};  // points × positions
#define POSITIONS(role) (role == INPUTS ? SPAN : role == KERNELS ? 3 : TILE)
#define PADDING(role) (role == INPUTS)

typedef struct {
    long height, width, channels;  // the last is a multiple of 16
} Maps;

// For each point, a matrix of tiles (or filters) × channels.
typedef struct {
    float *values;
    Strides step;
} Points;

// Multiplies each column by a transform, or by its transpose, and makes it a row of `to`.
INLINE void transform(Wide from[SPAN][SPAN], Wide to[SPAN][SPAN], const int columns, const int role,
                      const int back) {
    const int outputs = back ? POSITIONS(role) : SPAN, inputs = back ? SPAN : POSITIONS(role);
    UNROLLED for (int column = 0; column < columns; column++)
        UNROLLED for (int i = 0; i < outputs; i++) {
            Wide sum = -(Wide){0};  // the zero that the compiler may leave out of a sum
            UNROLLED for (int j = 0; j < inputs; j++) {
                const float factor = back ? transforms[role][j][i] : transforms[role][i][j];
                if (factor) sum += factor * from[j][column];
            }
            to[column][i] = sum;
        }
}

static long tiles_along(long side) { return (side + TILE - 1) / TILE; }

#define FOR_EACH(size) \
    UNROLLED for (int y = 0; y < size; y++) UNROLLED for (int x = 0; x < size; x++)
#define IS_INSIDE (0 <= top + y && top + y < size.height && 0 <= left + x && left + x < size.width)
#define PIXEL WIDE(image + ((top + y) * size.width + left + x) * size.channels + channel)
#define POINT \
    WIDE(points.values + (y * SPAN + x) * points.step.matrix + row * size.channels + channel)

// Makes the points of `count` tiles from the `first`. Going `back` is the transpose of that.
INLINE void convert(Maps size, float *maps, long first, long count, Points points, const int role,
                    const int back) {
    long across = tiles_along(size.width), tiles = across * tiles_along(size.height);
    long floats = size.height * size.width * size.channels;
    const int positions = POSITIONS(role), overlaps = positions > TILE, own = MIN(positions, TILE);
    for (long row = 0; row < count; row++) {
        float *image = maps + (first + row) / tiles * floats;
        long at = (first + row) % tiles;
        long top = at / across * TILE - PADDING(role), left = at % across * TILE - PADDING(role);
        const float *ahead = image + floats + at * TILE * TILE * size.channels;
        if (back && overlaps && !at) memset(image, 0, floats * sizeof(float));
        for (long channel = 0; channel < size.channels; channel += WIDE_LANES) {
            Wide tile[SPAN][SPAN], half[SPAN][SPAN];
            // The CPU does not foresee these strides: fetch the next tile's points, and this tile's
            // share of the next image.
            FOR_EACH(SPAN) __builtin_prefetch((float *)&POINT + size.channels, 1);
            FOR_EACH(own) __builtin_prefetch(ahead), ahead += WIDE_LANES;
            if (back) {
                FOR_EACH(SPAN) tile[y][x] = POINT;
                transform(tile, half, SPAN, role, back);
                transform(half, tile, positions, role, back);
                FOR_EACH(positions) if (IS_INSIDE) {
                    if (overlaps) tile[y][x] += PIXEL;
                    PIXEL = tile[y][x];
                }
            } else {
                FOR_EACH(positions) {
                    tile[y][x] = (Wide){0};
                    if (IS_INSIDE) tile[y][x] = PIXEL;
                }
                transform(tile, half, positions, role, back);
                transform(half, tile, SPAN, role, back);
                FOR_EACH(SPAN) POINT = tile[y][x];
            }
        }
    }
}

#define CONVERSION(name, role, back)                                                     \
    static __attribute__((noinline)) void name(Maps size, const float *maps, long first, \
                                               long count, Points points) {              \
        if (role == KERNELS) size.height = size.width = 3;                               \
        convert(size, (float *)maps, first, count, points, role, back);                  \
    }
CONVERSION(from_inputs, INPUTS, 0)
CONVERSION(from_kernels, KERNELS, 0)
CONVERSION(from_outputs, OUTPUTS, 0)
CONVERSION(to_inputs, INPUTS, 1)
CONVERSION(to_kernels, KERNELS, 1)
CONVERSION(to_outputs, OUTPUTS, 1)

// The matrices are a cache line longer, or all would compete for the same places in the cache.
static Points new_points(long rows, long channels) {
    long matrix = rows * channels + 16;
    return (Points){aligned_alloc(64, POINTS * matrix * sizeof(float)), {matrix, channels, 1}};
}

static Points transposed(Points points) {
    return (Points){points.values, {points.step.matrix, points.step.column, points.step.row}};
}

static void multiply_points(Multiply *multiply, long rows, long depth, long columns, Points left,
                            Points right, Points result, int starts) {
    Term terms[POINTS];
    for (int point = 0; point < POINTS; point++) terms[point] = (Term){point, point, point, starts};
    Shape shape = {rows, depth, columns, left.step, right.step, result.step};
    multiply(&shape, terms, POINTS, left.values, right.values, result.values);
}

int forward(Multiply *multiply, long images, long height, long width, long channels, long filters,
            long block, const float *inputs, const float *kernels, float *outputs) {
    Maps before = {height, width, channels}, after = {height, width, filters};
    long tiles = images * tiles_along(height) * tiles_along(width);
    Points weights = new_points(filters, channels);
    Points in = new_points(block, channels), out = new_points(block, filters);
    int fails = !weights.values || !in.values || !out.values;
    if (!fails) from_kernels(before, kernels, 0, filters, weights);
    for (long first = 0; first < tiles && !fails; first += block) {
        long count = MIN(block, tiles - first);
        from_inputs(before, inputs, first, count, in);
        multiply_points(multiply, count, channels, filters, in, transposed(weights), out, 1);
        to_outputs(after, outputs, first, count, out);
    }
    free(weights.values), free(in.values), free(out.values);
    return fails;
}

// Either gradient is left out if it is NULL.
int backward(Multiply *multiply, long images, long height, long width, long channels, long filters,
             long block, const float *inputs, const float *kernels, const float *grads,
             float *of_inputs, float *of_kernels) {
    Maps before = {height, width, channels}, after = {height, width, filters};
    long tiles = images * tiles_along(height) * tiles_along(width);
    Points weights = new_points(filters, channels);
    Points sums = tiles > block ? new_points(filters, channels) : weights;  // which one block frees
    Points in = new_points(block, channels), out = new_points(block, filters);
    int fails = !weights.values || !sums.values || !in.values || !out.values;
    if (!fails && of_inputs) from_kernels(before, kernels, 0, filters, weights);
    for (long first = 0; first < tiles && !fails; first += block) {
        long count = MIN(block, tiles - first);
        from_outputs(after, grads, first, count, out);
        if (of_inputs) {
            multiply_points(multiply, count, filters, channels, out, weights, in, 1);
            to_inputs(before, of_inputs, first, count, in);
        }
        if (of_kernels) {
            from_inputs(before, inputs, first, count, in);
            multiply_points(multiply, filters, count, channels, transposed(out), in, sums, !first);
        }
    }
    if (!fails && of_kernels) to_kernels(before, of_kernels, 0, filters, sums);
    if (sums.values != weights.values) free(sums.values);
    free(weights.values), free(in.values), free(out.values);
    return fails;
}
