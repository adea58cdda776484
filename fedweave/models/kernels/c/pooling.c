// Max-pooling over 3×3 windows at stride 2, and its gradient, with the bits of torch's.

#include "vectors.h"

typedef int32_t Marks __attribute__((vector_size(4 * WIDE_LANES), aligned(4), may_alias));
#define MARKS(pointer) (*(Marks *)(pointer))

typedef struct {
    int64_t count, channels, height, width, rows, columns, padding;  // channels: a multiple of 16
} Shape;

#define FOR_EACH_WINDOW                                                                    \
    for (long top = -shape.padding; top < 2 * shape.rows - shape.padding; top += 2)        \
        for (long left = -shape.padding; left < 2 * shape.columns - shape.padding;         \
             left += 2, pooled += shape.channels, argmax += shape.channels)
#define FOR_EACH_VECTOR for (long c = 0; c < shape.channels; c += WIDE_LANES)
#define PIXEL WIDE(maps + at * shape.channels + c)

INLINE long clamped(long at, long size) { return MIN(MAX(at, 0), size - 1); }

// `argmax` gets the position in its map of each maximum.
int forward(const Shape *given, const float *maps, float *pooled, int32_t *argmax) {
    for (Shape shape = *given; shape.count--; maps += shape.height * shape.width * shape.channels)
        FOR_EACH_WINDOW {
            int32_t window[9];  // at an edge it repeats positions, which changes no winner
            UNROLLED for (int i = 0; i < 9; i++)
                window[i] = clamped(top + i / 3, shape.height) * shape.width +
                            clamped(left + i % 3, shape.width);
            FOR_EACH_VECTOR {
                Wide best = WIDE(maps + window[0] * shape.channels + c);
                Marks winner = (Marks){0} + window[0];
                UNROLLED for (int i = 1; i < 9; i++) {
                    const int32_t at = window[i];
                    const Wide value = PIXEL;
                    const Marks wins = (value > best) | (value != value);
                    best = (Wide)((wins & (Marks)value) | (~wins & (Marks)best));
                    winner = (wins & at) | (~wins & winner);
                }
                WIDE(pooled + c) = best;
                MARKS(argmax + c) = winner;
            }
        }
    return 0;
}

// `pooled` and `maps` are the gradients by them.
int backward(const Shape *given, const float *pooled, const int32_t *argmax, float *maps) {
    for (Shape shape = *given; shape.count--; maps += shape.height * shape.width * shape.channels) {
        memset(maps, 0, shape.height * shape.width * shape.channels * sizeof(float));
        FOR_EACH_WINDOW
        for (long y = MAX(top, 0); y < MIN(top + 3, shape.height); y++)
            for (int32_t at = y * shape.width + MAX(left, 0);
                 at < y * shape.width + MIN(left + 3, shape.width); at++)
                FOR_EACH_VECTOR PIXEL += (Wide)((MARKS(argmax + c) == at) & MARKS(pooled + c));
    }
    return 0;
}
