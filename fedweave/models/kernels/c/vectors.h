// What every kernel uses. All maps are channels-last. The vector types are GCC's and Clang's own,
// so the source suits any CPU.

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define UNROLLED _Pragma("GCC unroll 16")
#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

// The CPU's widest vector, and how many of them a row of sums may take.
#if defined(__AVX512F__)
#define WIDE_LANES 16
#define MAX_VECTORS 4
#elif defined(__AVX__)
#define WIDE_LANES 8
#define MAX_VECTORS 2
#elif defined(__aarch64__)
#define WIDE_LANES 4
#define MAX_VECTORS 4
#else
#define WIDE_LANES 4
#define MAX_VECTORS 2
#endif
typedef float Wide __attribute__((vector_size(4 * WIDE_LANES), aligned(4), may_alias));
#define WIDE(pointer) (*(Wide *)(pointer))

#define LANES 8
typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
#define AT(pointer) (*(Floats *)(pointer))
#ifdef __clang__
#define SHUFFLE __builtin_shufflevector
#else  // GCC has that only from version 12
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (Ints){__VA_ARGS__})
#endif

// Rows of `from` become columns of `to`.
static inline void transpose_tile(const float *from, long from_step, float *to, long to_step) {
    Floats pairs[LANES], quads[LANES];
    UNROLLED for (int i = 0; i < LANES; i += 2) {
        Floats a = AT(from + i * from_step), b = AT(from + (i + 1) * from_step);
        pairs[i] = SHUFFLE(a, b, 0, 8, 1, 9, 4, 12, 5, 13);
        pairs[i + 1] = SHUFFLE(a, b, 2, 10, 3, 11, 6, 14, 7, 15);
    }
    UNROLLED for (int i = 0; i < LANES; i += 2) {
        Floats a = pairs[i / 4 * 4 + i / 2 % 2], b = pairs[i / 4 * 4 + i / 2 % 2 + 2];
        quads[i] = SHUFFLE(a, b, 0, 1, 8, 9, 4, 5, 12, 13);
        quads[i + 1] = SHUFFLE(a, b, 2, 3, 10, 11, 6, 7, 14, 15);
    }
    UNROLLED for (int i = 0; i < 4; i++) {
        AT(to + i * to_step) = SHUFFLE(quads[i], quads[i + 4], 0, 1, 2, 3, 8, 9, 10, 11);
        AT(to + (i + 4) * to_step) = SHUFFLE(quads[i], quads[i + 4], 4, 5, 6, 7, 12, 13, 14, 15);
    }
}

static void transpose(const float *from, long from_step, float *to, long to_step, long rows,
                      long columns) {
    long tiled_rows = rows / LANES * LANES, tiled_columns = columns / LANES * LANES;
    for (long row = 0; row < tiled_rows; row += LANES)
        for (long column = 0; column < tiled_columns; column += LANES)
            transpose_tile(from + row * from_step + column, from_step, to + column * to_step + row,
                           to_step);
    for (long row = 0; row < rows; row++)
        for (long column = row < tiled_rows ? tiled_columns : 0; column < columns; column++)
            memcpy(to + column * to_step + row, from + row * from_step + column, sizeof(float));
}

// Interleaves half of the lanes of two wide vectors, starting at lane `from` of each.
#define ZIP_1(at) at, at + WIDE_LANES
#define ZIP_4(at) ZIP_1(at), ZIP_1(at + 1)
#define ZIP_8(at) ZIP_4(at), ZIP_4(at + 2)
#define ZIP_16(at) ZIP_8(at), ZIP_8(at + 4)
#define ZIP_OF(lanes, at) ZIP_##lanes(at)
#define ZIP_LANES(lanes, at) ZIP_OF(lanes, at)
typedef int32_t WideInts __attribute__((vector_size(sizeof(Wide)), aligned(4), may_alias));
#ifdef __clang__
#define ZIP(a, b, from) __builtin_shufflevector(a, b, ZIP_LANES(WIDE_LANES, from))
#else
#define ZIP(a, b, from) __builtin_shuffle(a, b, (WideInts){ZIP_LANES(WIDE_LANES, from)})
#endif

#define PARTS(count, size) (((count) + (size) - 1) / (size))
