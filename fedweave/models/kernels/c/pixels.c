// Gathers images of bytes, crops and mirrors them, and normalizes them, all in one pass.
//
// The macros are the CHANNELS of the result, and the STORED ones, which are as many or else 1.

#include "vectors.h"

typedef uint8_t Bytes __attribute__((vector_size(WIDE_LANES), aligned(1), may_alias));
typedef uint16_t Shorts __attribute__((vector_size(2 * WIDE_LANES)));
#define BLOCK (CHANNELS * WIDE_LANES)  // values after which the lanes hold the same channels again

typedef struct {
    int64_t top, left, is_mirrored;
} Move;

// Crops an image that has `padding` zeros on each side.
static void crop(const uint8_t *restrict image, long height, long width, long padding, Move move,
                 uint8_t *restrict cropped) {
    const long down = move.top - padding, across = move.left - padding;
    const long first = MAX(0, across), pixels = MIN(width, width + across) - first;
    const long before = first - across, start = move.is_mirrored ? width - before - pixels : before;
    memset(cropped, 0, height * width * CHANNELS);
    for (long y = MAX(0, -down); y < MIN(height, height - down) && pixels > 0; y++) {
        const uint8_t *from = image + ((y + down) * width + first) * STORED;
        uint8_t *to = cropped + (y * width + start) * CHANNELS;
        if (STORED != CHANNELS)
            for (long x = 0; x < pixels; x++)
                memset(to + x * CHANNELS, from[move.is_mirrored ? pixels - 1 - x : x], CHANNELS);
        else if (move.is_mirrored)
            _Pragma("GCC unroll 4") for (long x = 0; x < pixels; x++)
                memcpy(to + x * CHANNELS, from + (pixels - 1 - x) * CHANNELS, CHANNELS);
        else
            memcpy(to, from, pixels * CHANNELS);
    }
}

// Each product is volatile, so that it is rounded before the sum as torch's is.
static void normalize(const uint8_t *bytes, long size, const float *scale, const float *shift,
                      float *values) {
    long at = 0;
    for (; at + BLOCK <= size; at += BLOCK)
        UNROLLED for (int v = 0; v < BLOCK; v += WIDE_LANES) {
            const Shorts shorts = __builtin_convertvector(*(const Bytes *)(bytes + at + v), Shorts);
            const WideInts ints = __builtin_convertvector(shorts, WideInts);
            volatile Wide product = __builtin_convertvector(ints, Wide) * WIDE(scale + v);
            WIDE(values + at + v) = product + WIDE(shift + v);
        }
    for (; at < size; at++) {
        volatile float product = bytes[at] * scale[at % CHANNELS];
        values[at] = product + shift[at % CHANNELS];
    }
}

// `moves` may be null. Returns 0, or 1 if a row is not among the `known` or memory is short.
int prepare(long count, long known, long height, long width, long padding, const uint8_t *images,
            const int64_t *rows, const Move *moves, const float *scale, const float *shift,
            float *batch) {
    for (long n = 0; n < count; n++)
        if (rows[n] < 0 || rows[n] >= known) return 1;
    const long stored = height * width * STORED, size = height * width * CHANNELS;
    uint8_t *cropped = malloc(size);
    if (!cropped) return 1;
    float scales[BLOCK], shifts[BLOCK];
    for (int i = 0; i < BLOCK; i++)
        scales[i] = scale[i % CHANNELS], shifts[i] = shift[i % CHANNELS];
    for (long n = 0; n < count; n++) {
        const uint8_t *image = images + rows[n] * stored;
        for (long at = 0; n + 1 < count && at < MIN(stored, 4096); at += 64)
            __builtin_prefetch(images + rows[n + 1] * stored + at);
        if (moves || STORED != CHANNELS) {
            crop(image, height, width, padding, moves ? moves[n] : (Move){padding, padding, 0},
                 cropped);
            image = cropped;
        }
        normalize(image, size, scales, shifts, batch + n * size);
    }
    free(cropped);
    return 0;
}
