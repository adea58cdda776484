// A convolution, its 2×2 max-pooling and its ReLU in one pass, and their gradients.
//
// It is compiled for each layer with the sizes as macros, so that the inner loops unroll and their
// sums stay in registers: CHANNELS, HEIGHT and WIDTH of the input, FILTERS and SIDE of the kernel.
// Kernels are [FILTERS][SIDE][SIDE][CHANNELS]. If FLAT is 1, the pooled maps and their gradient are
// [FILTERS][ROWS][COLUMNS], as a dense layer takes them.

#include "vectors.h"

#define ROWS ((HEIGHT - SIDE + 1) / 2)  // of the pooled map
#define COLUMNS ((WIDTH - SIDE + 1) / 2)
#define PIXELS (ROWS * COLUMNS)
#define LINE (WIDTH * CHANNELS)
#define INPUTS (HEIGHT * LINE)  // per image
#define OUTPUTS (PIXELS * FILTERS)
#define OUTPUT(filter, pixel) (FLAT ? (filter) * PIXELS + (pixel) : (pixel) * FILTERS + (filter))
#define SPAN (SIDE * CHANNELS)  // a row of a kernel, which meets a contiguous stretch of the input
#define TAPS (SIDE * SPAN)

#define CHOOSE(mask, yes, no) (((mask) & (WideInts)(yes)) | (~(mask) & (WideInts)(no)))

// `argmax` gets the offset in the input of the window that won, or -1 under the ReLU.
INLINE Wide pool(const Wide *upper, const Wide *lower, Wide bias, WideInts corner,
                 WideInts *argmax) {
    Wide best = upper[0];
    WideInts winner = corner;
    UNROLLED for (int window = 1; window < 4; window++) {
        Wide sum = (window < 2 ? upper : lower)[window % 2];
        WideInts wins = (sum > best) | (sum != sum);  // as in torch: the first of equals, or a NaN
        best = (Wide)CHOOSE(wins, sum, best);
        winner = CHOOSE(wins, corner + (window / 2 * LINE + window % 2 * CHANNELS), winner);
    }
    best += bias;
    WideInts dead = best <= 0;
    *argmax = dead | winner;
    return (Wide)(~dead & (WideInts)best);
}

// The lanes hold filters where those fill whole vectors, and pooled pixels otherwise. Both ways sum
// in the same order, and so give the same bits. A last tile overlaps the one before it.
#if FILTERS % WIDE_LANES == 0

#define ARGMAX(filter, pixel) ((pixel) * FILTERS + (filter))
#define TILE PARTS(COLUMNS, PARTS(COLUMNS, MAX_VECTORS == 4 ? 5 : 2))  // pooled pixels in a row

// `kernels` is [TAPS][FILTERS].
INLINE void pool_tile(const float *image, int corner, const float *kernels, Wide bias,
                      float *pooled, int32_t *argmax) {
    Wide sums[2][2 * TILE] = {0};
    for (int row = 0; row < SIDE; row++)
        for (int channel = 0; channel < CHANNELS; channel++) {
            const float *line = image + corner + row * LINE + channel;
            const float *weights = kernels + (row * SPAN + channel) * FILTERS;
            UNROLLED for (int x = 0; x < 2 * TILE + SIDE - 1; x++)
                UNROLLED for (int y = 0; y < 2; y++)
                    UNROLLED for (int tap = 0; tap < SIDE; tap++)
                        if (0 <= x - tap && x - tap < 2 * TILE)
                            sums[y][x - tap] += WIDE(weights + tap * CHANNELS * FILTERS) *
                                                line[y * LINE + x * CHANNELS];
        }
    UNROLLED for (int x = 0; x < TILE; x++)
        WIDE(pooled + x * FILTERS) =
            pool(sums[0] + 2 * x, sums[1] + 2 * x, bias, (WideInts){0} + (corner + 2 * x * CHANNELS),
                 (WideInts *)(argmax + x * FILTERS));
}

// Returns 0, or 1 if memory is short.
int forward(long count, const float *maps, const float *kernels, const float *biases, float *pooled,
            int32_t *argmax) {
    float *by_tap = aligned_alloc(sizeof(Wide), (TAPS * FILTERS + OUTPUTS) * sizeof(float));
    if (!by_tap) return 1;
    transpose(kernels, TAPS, by_tap, FILTERS, FILTERS, TAPS);
    for (long n = 0; n < count; n++, maps += INPUTS, pooled += OUTPUTS, argmax += OUTPUTS) {
        float *by_pixel = FLAT ? by_tap + TAPS * FILTERS : pooled;
        for (int f = 0; f < FILTERS; f += WIDE_LANES)
            for (int row = 0; row < ROWS; row++)
                for (int next = 0; next < COLUMNS; next += TILE) {
                    int column = MIN(next, COLUMNS - TILE), at = ARGMAX(f, row * COLUMNS + column);
                    pool_tile(maps, 2 * (row * LINE + column * CHANNELS), by_tap + f,
                              WIDE(biases + f), by_pixel + at, argmax + at);
                }
        if (FLAT) transpose(by_pixel, FILTERS, pooled, PIXELS, PIXELS, FILTERS);
    }
    free(by_tap);
    return 0;
}

#else

#define ARGMAX(filter, pixel) ((filter) * PIXELS + (pixel))
#define TILE MIN(COLUMNS, WIDE_LANES)
#define TILE_FILTERS MIN(FILTERS, MAX_VECTORS == 4 ? 6 : 2)  // × 4 windows fill the registers

// A line is split into planes, one for each channel of its even pixels and of its odd ones.
#define PLANES (2 * CHANNELS)
#define PITCH (PARTS(WIDTH, 2 * WIDE_LANES) * WIDE_LANES)

INLINE void split_line(const float *line, float *planes) {
    for (int at = 0; at < PITCH; at += WIDE_LANES) {
        Wide parts[PLANES], zipped[PLANES];
        const float *from = line + at * PLANES;
        if (LINE < (at + WIDE_LANES) * PLANES)
            from = memcpy(memset(zipped, 0, sizeof zipped), from, (LINE - at * PLANES) * 4);
        UNROLLED for (int i = 0; i < PLANES; i++) parts[i] = WIDE(from + i * WIDE_LANES);
        // Each perfect shuffle moves one bit of the pixel's number to the end of a value's index.
        UNROLLED for (int done = 1; done < WIDE_LANES; done *= 2) {
            UNROLLED for (int i = 0; i < CHANNELS; i++) {
                zipped[2 * i] = ZIP(parts[i], parts[i + CHANNELS], 0);
                zipped[2 * i + 1] = ZIP(parts[i], parts[i + CHANNELS], WIDE_LANES / 2);
            }
            UNROLLED for (int i = 0; i < PLANES; i++) parts[i] = zipped[i];
        }
        UNROLLED for (int i = 0; i < PLANES; i++) WIDE(planes + i * PITCH + at) = parts[i];
    }
}

INLINE void pool_tile(const float *planes, WideInts corners, const float *kernels,
                      const float *biases, float *pooled, int32_t *argmax) {
    Wide sums[TILE_FILTERS][4] = {0};
    for (int row = 0; row < SIDE; row++)
        for (int channel = 0; channel < CHANNELS; channel++) {
            const float *plane = planes + (row * PLANES + channel) * PITCH;
            const float *weights = kernels + row * SPAN + channel;
            Wide pixels[4];
            UNROLLED for (int x = 0; x <= SIDE; x++) {
                // Volatile, or GCC reads ahead, and pushes sums out of the registers.
                const volatile float *weight = weights + (x - 1) * CHANNELS;
                UNROLLED for (int y = 0; y < 2; y++) {
                    const float *at = plane + (y * PLANES + x % 2 * CHANNELS) * PITCH + x / 2;
                    if (x) pixels[2 * y] = pixels[2 * y + 1];
                    pixels[2 * y + 1] = *(const volatile Wide *)at;
                }
                if (!x) continue;
                UNROLLED for (int f = 0; f < TILE_FILTERS; f++) {
                    const float factor = weight[f * TAPS];
                    UNROLLED for (int window = 0; window < 4; window++)
                        sums[f][window] += pixels[window] * factor;
                }
            }
        }
    Wide values[TILE_FILTERS];
    UNROLLED for (int f = 0; f < TILE_FILTERS; f++) {
        WideInts places;
        values[f] = pool(sums[f], sums[f] + 2, biases[f] - (Wide){0}, corners, &places);
        memcpy(argmax + ARGMAX(f, 0), &places, TILE * 4);
    }
    for (int x = 0; x < TILE; x++)
        UNROLLED for (int f = 0; f < TILE_FILTERS; f++)
            memcpy(pooled + OUTPUT(f, x), (float *)(values + f) + x, 4);
}

int forward(long count, const float *maps, const float *kernels, const float *biases, float *pooled,
            int32_t *argmax) {
    struct __attribute__((aligned(64))) {
        float planes[HEIGHT * PLANES * PITCH + 2 * WIDE_LANES];  // idle lanes read past the last
    } *split = aligned_alloc(64, sizeof *split);
    if (!split) return 1;
    memset(split, 0, sizeof *split);
    WideInts steps;
    for (int lane = 0; lane < WIDE_LANES; lane++) steps[lane] = 2 * lane * CHANNELS;
    for (long n = 0; n < count; n++, maps += INPUTS, pooled += OUTPUTS, argmax += OUTPUTS) {
        for (int y = 0; y < HEIGHT; y++)
            split_line(maps + y * LINE, split->planes + y * PLANES * PITCH);
        for (int row = 0; row < ROWS; row++)
            for (int next = 0; next < COLUMNS; next += TILE)
                for (int group = 0; group < FILTERS; group += TILE_FILTERS) {
                    int column = MIN(next, COLUMNS - TILE), pixel = row * COLUMNS + column;
                    int f = MIN(group, FILTERS - TILE_FILTERS);
                    pool_tile(split->planes + 2 * row * PLANES * PITCH + column,
                              steps + 2 * (row * LINE + column * CHANNELS), kernels + f * TAPS,
                              biases + f, pooled + OUTPUT(f, pixel), argmax + ARGMAX(f, pixel));
                }
    }
    free(split);
    return 0;
}

#endif

// After pooling and the ReLU, about one window in eight has a gradient. The backward pass visits
// only those, and a lane now holds a tap.
typedef struct {
    uint32_t offset;
    float grad;
} Window;

static inline long live_windows(const int32_t *argmax, const float *grads, Window *live) {
    long found = 0;
    _Pragma("GCC unroll 7") for (long pixel = 0; pixel < PIXELS; pixel++) {
        const int32_t offset = argmax[ARGMAX(0, pixel)];
        live[found].offset = offset;
        memcpy(&live[found].grad, grads + OUTPUT(0, pixel), 4);
        found += offset >= 0;
    }
    return found;
}

// A kernel with its rows filled up to whole vectors, so that it reaches a little past its window.
#define SPAN_VECTORS PARTS(SPAN, WIDE_LANES)
#define WIDE_TAPS (SIDE * SPAN_VECTORS)
#define WIDE_OFFSET(vector, line) \
    ((vector) / SPAN_VECTORS * (line) + (vector) % SPAN_VECTORS * WIDE_LANES)
#define VECTORS_AT_ONCE 10

// Returns the sum of the gradients, which is the bias's.
static inline float add_to_kernel(const float *image, const Window *live, long found,
                                  Wide *kernel) {
    float total = 0;
    UNROLLED for (int first = 0; first < WIDE_TAPS; first += VECTORS_AT_ONCE) {
        const int vectors = MIN(VECTORS_AT_ONCE, WIDE_TAPS - first);
        Wide sums[VECTORS_AT_ONCE] = {0};
        for (long i = 0; i < found; i++) {
            const float *window = image + live[i].offset;
            if (!first) total += live[i].grad;
            UNROLLED for (int v = 0; v < vectors; v++)
                sums[v] += WIDE(window + WIDE_OFFSET(first + v, LINE)) * live[i].grad;
        }
        UNROLLED for (int v = 0; v < vectors; v++) kernel[first + v] += sums[v];
    }
    return total;
}

// A load stalls if it overlaps only part of a recent store. So unless a pixel is whole vectors, the
// image's gradient is summed in a strip for each column of windows, and those are added up last.
#define STRIPS (CHANNELS % WIDE_LANES ? 2 * COLUMNS : 0)
#define STRIP_LINE (SPAN_VECTORS * WIDE_LANES)

static inline void add_to_image(const Wide *restrict kernel, const Window *live, long found,
                                float *restrict sums) {
    for (long i = 0; i < found; i++) {
        const Window window = live[i];
        const uint32_t y = window.offset / LINE, x = window.offset % LINE / CHANNELS;
        float *to = sums + (STRIPS ? (x * HEIGHT + y) * STRIP_LINE : window.offset);
        _Pragma("GCC unroll 64") for (int v = 0; v < WIDE_TAPS; v++)
            WIDE(to + WIDE_OFFSET(v, STRIPS ? STRIP_LINE : LINE)) += kernel[v] * window.grad;
    }
}

static inline void drain_strips(Wide *strips, float *image) {
    for (int x = 0; x < STRIPS; x++)
        for (int y = 0; y < HEIGHT; y++)
            UNROLLED for (int v = 0; v < SPAN_VECTORS; v++, strips++) {
                WIDE(image + y * LINE + x * CHANNELS + v * WIDE_LANES) += *strips;
                *strips = (Wide){0};
            }
}

// `grads` is the gradient of the pooled maps. `grad_maps` may be null. Returns as `forward` does.
int backward(long count, const float *maps, const float *kernels, const int32_t *argmax,
             const float *grads, float *grad_maps, float *grad_kernels, float *grad_biases) {
    struct __attribute__((aligned(64))) {  // or every vector would straddle two cache lines
        Wide kernels[FILTERS][WIDE_TAPS], grad_kernels[FILTERS][WIDE_TAPS];
        float grad_image[INPUTS + WIDE_LANES], image[INPUTS + WIDE_LANES];
        Window live[FILTERS][PIXELS];
        Wide strips[] __attribute__((aligned(64)));
    } *wide;
    const size_t strips = grad_maps ? STRIPS * HEIGHT * STRIP_LINE * sizeof(float) : 0;
    if (!(wide = aligned_alloc(64, sizeof *wide + PARTS(strips, 64) * 64))) return 1;
    memset(wide, 0, sizeof *wide + strips);
    for (int row = 0; row < FILTERS * SIDE; row++)
        memcpy((Wide *)wide->kernels + row * SPAN_VECTORS, kernels + row * SPAN, SPAN * 4);
    memset(grad_biases, 0, FILTERS * 4);
    for (long n = 0; n < count; n++, maps += INPUTS, argmax += OUTPUTS, grads += OUTPUTS) {
        const float *image = maps;
        if ((count - 1 - n) * INPUTS < WIDE_LANES)  // the reach past a window must not leave `maps`
            image = memcpy(wide->image, image, INPUTS * 4);
        long found[FILTERS];
        for (int f = 0; f < FILTERS; f++)
            found[f] = live_windows(argmax + ARGMAX(f, 0), grads + OUTPUT(f, 0), wide->live[f]);
        for (int f = 0; f < FILTERS; f++)
            grad_biases[f] += add_to_kernel(image, wide->live[f], found[f], wide->grad_kernels[f]);
        if (!grad_maps) continue;
        for (int f = 0; f < FILTERS; f++)
            add_to_image(wide->kernels[f], wide->live[f], found[f],
                         STRIPS ? (float *)wide->strips : wide->grad_image);
        drain_strips(wide->strips, wide->grad_image);
        memcpy(grad_maps + n * INPUTS, wide->grad_image, INPUTS * 4);
        memset(wide->grad_image, 0, sizeof wide->grad_image);
    }
    for (int row = 0; row < FILTERS * SIDE; row++)
        memcpy(grad_kernels + row * SPAN, (Wide *)wide->grad_kernels + row * SPAN_VECTORS,
               SPAN * 4);
    free(wide);
    return 0;
}
