// A dense layer and its ReLU, and their gradients. A BLAS spends much of such a small product on
// repacking the weights, whereas this reads them in place, once in each direction.
//
// The macros INPUTS and OUTPUTS are the layer's sizes, and each is at least 16. Where a size is no
// multiple of a tile, the last tile overlaps the one before it.

#include "vectors.h"

// Calls `tile` with a constant number of rows, so that its sums stay in registers.
#define IN_TILES(count, most, tile, ...)                                             \
    do {                                                                             \
        long first = 0;                                                              \
        for (; first + most <= count; first += most) tile(first, most, __VA_ARGS__); \
        for (; first + 2 <= count; first += 2) tile(first, 2, __VA_ARGS__);          \
        if (first < count) tile(first, 1, __VA_ARGS__);                              \
    } while (0)

// Sums the lanes of each of WIDE_LANES vectors into one lane of the first.
INLINE void add_up(Wide *sums) {
    UNROLLED for (int round = 1; round <= 4; round++) {
        const int left = WIDE_LANES >> round;
        UNROLLED for (int i = 0; i < left; i++)
            sums[i] = ZIP(sums[i], sums[i + left], 0) + ZIP(sums[i], sums[i + left], WIDE_LANES / 2);
    }
}

#define DOT_ROWS 4

// MAX_VECTORS outputs for each of some rows of features.
INLINE void dot_tile(long first, const int rows, const float *features, const float *weights,
                     Wide bias, float *outputs, WideInts unseen) {
    Wide sums[DOT_ROWS * MAX_VECTORS] = {0};
    features += first * INPUTS;
    for (long k = 0; k + WIDE_LANES <= INPUTS; k += WIDE_LANES) {
        Wide factors[MAX_VECTORS];
        UNROLLED for (int v = 0; v < MAX_VECTORS; v++) {
            if (INPUTS * OUTPUTS > 1 << 17)  // the next outputs' weights are not in the cache
                __builtin_prefetch(weights + (MAX_VECTORS + v) * INPUTS + k, 0, 2);
            factors[v] = *(const volatile Wide *)(weights + v * INPUTS + k);  // read only once
        }
        UNROLLED for (int row = 0; row < rows; row++) {
            const Wide values = *(const volatile Wide *)(features + row * INPUTS + k);
            UNROLLED for (int v = 0; v < MAX_VECTORS; v++)
                sums[row * MAX_VECTORS + v] += values * factors[v];
        }
    }
    UNROLLED for (int row = 0; row < rows; row++) {
        if (INPUTS % WIDE_LANES == 0) break;
        const long k = INPUTS - WIDE_LANES;
        const Wide last = (Wide)(unseen & (WideInts)WIDE(features + row * INPUTS + k));
        UNROLLED for (int v = 0; v < MAX_VECTORS; v++)
            sums[row * MAX_VECTORS + v] += last * WIDE(weights + v * INPUTS + k);
    }
    float alive[DOT_ROWS * MAX_VECTORS];
    UNROLLED for (int at = 0; at < rows * MAX_VECTORS; at += WIDE_LANES) {
        add_up(sums + at);
        const Wide sum = sums[at] + bias;
        WIDE(alive + at) = (Wide)(~(sum <= 0) & (WideInts)sum);
    }
    UNROLLED for (int row = 0; row < rows; row++)
        memcpy(outputs + (first + row) * OUTPUTS, alive + row * MAX_VECTORS, MAX_VECTORS * 4);
}

// `kept` gets a copy of the outputs, for `backward`. Returns 0.
int forward(long count, const float *features, const float *weights, const float *biases,
            float *outputs, float *kept) {
    WideInts unseen;  // the lanes of a row's last vector that the whole vectors leave out
    for (int lane = 0; lane < WIDE_LANES; lane++)
        unseen[lane] = -(lane >= WIDE_LANES - INPUTS % WIDE_LANES);
    for (long next = 0; next < OUTPUTS; next += MAX_VECTORS) {
        const long at = MIN(next, OUTPUTS - MAX_VECTORS);
        Wide bias;
        UNROLLED for (int lane = 0; lane < WIDE_LANES; lane++)
            bias[lane] = biases[at + lane % MAX_VECTORS];
        IN_TILES(count, DOT_ROWS, dot_tile, features, weights + at * INPUTS, bias, outputs + at,
                 unseen);
    }
    memcpy(kept, outputs, count * OUTPUTS * 4);
    return 0;
}

#define TILE_ROWS 5  // × TILE_VECTORS sums, and their factors, fill the registers
#define FITTING(vectors) (INPUTS % ((vectors) * WIDE_LANES) == 0)
#define TILE_VECTORS \
    (MAX_VECTORS == 4 && FITTING(5) && !FITTING(4) ? 5 : MIN(MAX_VECTORS, INPUTS / WIDE_LANES))
#define TILE (TILE_VECTORS * WIDE_LANES)
// Rows of the weights that the backward pass goes along at once. Tiles that overlap cannot add to
// an earlier band's sums.
#define BAND (FITTING(TILE_VECTORS) && OUTPUTS % 16 == 0 ? 16 : OUTPUTS)

// A tile in some rows of `result`: the rows of `right`, weighed by gradients.
INLINE void weigh_tile(long first, const int rows, const float *grads, long row_step, long k_step,
                       long depth, const float *right, float *result, int starts) {
    Wide sums[TILE_ROWS][TILE_VECTORS];
    grads += first * row_step, result += first * INPUTS;
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
            sums[row][v] = starts ? (Wide){0} : WIDE(result + row * INPUTS + v * WIDE_LANES);
    for (long k = 0; k < depth; k++, grads += k_step, right += INPUTS)
        UNROLLED for (int row = 0; row < rows; row++)
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
                sums[row][v] += grads[row * row_step] * WIDE(right + v * WIDE_LANES);
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
            WIDE(result + row * INPUTS + v * WIDE_LANES) = sums[row][v];
}

// `grads` is the gradient of the outputs. Returns 0, or 1 if memory is short.
int backward(long count, const float *features, const float *weights, const float *kept,
             const float *grads, float *grad_features, float *grad_weights, float *grad_biases) {
    float *live = malloc(count * OUTPUTS * 4);  // the gradient before the ReLU
    if (!live) return 1;
    for (long next = 0; next < OUTPUTS; next += WIDE_LANES) {
        const long first = MIN(next, OUTPUTS - WIDE_LANES);
        Wide total = {0};
        for (long at = first; at < count * OUTPUTS; at += OUTPUTS)
            total += WIDE(live + at) = (Wide)(~(WIDE(kept + at) <= 0) & (WideInts)WIDE(grads + at));
        WIDE(grad_biases + first) = total;
    }
    for (long band = 0; band < OUTPUTS; band += BAND)
        for (long next = 0; next < INPUTS; next += TILE) {
            const long k = MIN(next, INPUTS - TILE), at = band * INPUTS + k;
            IN_TILES(count, TILE_ROWS, weigh_tile, live + band, OUTPUTS, 1, BAND, weights + at,
                     grad_features + k, band == 0);
            for (long row = 0; row < BAND; row += 4)
                weigh_tile(MIN(row, BAND - 4), 4, live + band, 1, OUTPUTS, count, features + k,
                           grad_weights + at, 1);
        }
    free(live);
    return 0;
}
