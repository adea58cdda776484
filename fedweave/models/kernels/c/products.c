// Sums of matrix products, of which a convolution and its gradients are made.
//
// Each result is summed in one fixed order, so the width of the CPU's vectors changes no bit.
// A panel of the right factor stays in the cache, and meets the left factor a strip at a time. Both
// are read as words. A word is a float. With BF16 it is two neighbours in the depth, rounded, and
// one instruction adds both their products to a float.

#include "products.h"
#include "vectors.h"

#define LINE 16    // floats in a cache line
#define STRIP 16   // rows
#define WORDS 128  // in the depth of a panel and a strip, which then fit the first cache
#define PER_WORD (BF16 ? 2 : 1)
#define DEPTH (WORDS * PER_WORD)

// A part of a matrix: `count` runs of `width` floats, which start `step` apart.
typedef struct {
    const float *start;
    long step, count, width;
} Runs;

// Fills up with zeros, if fewer floats are `left` than a vector holds.
INLINE Wide load(const float *from, long left) {
    if (left >= WIDE_LANES) return WIDE(from);
    Wide values = {0};
#ifdef __AVX512F__
    if (left > 0) values = __builtin_ia32_loadups512_mask(from, values, (1 << left) - 1);
#else
    if (left > 0) memcpy(&values, from, left * sizeof(float));
#endif
    return values;
}

#if BF16  // in assembly, since <immintrin.h> takes long to compile
INLINE Wide add_product(Wide sum, const float *word, Wide words) {
    Wide spread;
    __asm__("vbroadcastss %1, %0" : "=v"(spread) : "m"(*word));
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(spread), "v"(words));
    return sum;
}

INLINE Wide joined(Wide first, Wide second) {
    __asm__("vcvtne2ps2bf16 %0, %1, %0" : "+v"(first) : "v"(second));
    return first;
}

INLINE Wide interleaved(Wide first, Wide second) {
    typedef int16_t Halves __attribute__((vector_size(64)));
    const Halves order = {0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                          8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
    Wide words = joined(first, second);
    __asm__("vpermw %0, %1, %0" : "+v"(words) : "v"(order));
    return words;
}
#else
#define add_product(sum, word, words) ((sum) + *(word) * (words))
#define joined(first, second) (first)
#define interleaved(first, second) (first)
#endif

// Makes words of runs that go along the depth. Each run gets the room of WORDS.
INLINE void pack_along(Runs runs, float *to) {
    long k = 0;
#define PACK(left)                                                                  \
    _Pragma("GCC unroll 4") for (long run = 0; run < runs.count; run++) {           \
        const float *from = runs.start + run * runs.step + k;                       \
        WIDE(to + run * WORDS + k / PER_WORD) =                                     \
            joined(load(from, left), load(from + WIDE_LANES, (left) - WIDE_LANES)); \
    }
    for (; k + WIDE_LANES * PER_WORD <= runs.width; k += WIDE_LANES * PER_WORD)
        PACK(WIDE_LANES * PER_WORD)
    if (k < runs.width) PACK(runs.width - k)
}

// Makes words of runs that go across the depth, in rows of `width`.
INLINE void pack_across(Runs runs, float *to, long width) {
    for (long at = 0; at < width; at += WIDE_LANES) {
        const float *from = runs.start + at;
        long left = runs.width - at, k = 0;
        if (left >= WIDE_LANES)  // whole words of a whole vector need no checks
            for (; k + PER_WORD <= runs.count; k += PER_WORD, from += PER_WORD * runs.step)
                WIDE(to + k / PER_WORD * width + at) =
                    interleaved(WIDE(from), WIDE(from + runs.step));
        for (; k < runs.count; k += PER_WORD, from += PER_WORD * runs.step)
            WIDE(to + k / PER_WORD * width + at) = interleaved(
                load(from, left), load(from + runs.step, k + 1 < runs.count ? left : 0));
    }
}

// Runs that are needed next. The CPU does not foresee their strides, and to fetch them all at once
// would stall it, so each step of a multiplication asks for one line.
typedef struct {
    Runs runs;
    long at;
} Ahead;

INLINE void fetch_line(Ahead *ahead) {
    Runs *runs = &ahead->runs;
    if (!runs->count) return;
    __builtin_prefetch(runs->start + ahead->at);
    if ((ahead->at += LINE) >= runs->width) ahead->at = 0, runs->start += runs->step, runs->count--;
}

// A strip times a panel, and where it goes.
typedef struct {
    const float *strip, *panel;
    float *result, *next_result;
    long strip_step, result_row, rows, words, starts;
    Ahead left, right;
} Block;

// Sums `rows` from the `first` in registers, and keeps those that the block has.
INLINE void multiply_tile(Block *block, long first, const int rows, const int vectors,
                          const int is_across) {
    long kept = block->rows - first, result_row = block->result_row;
    if (kept <= 0) return;
    long step = !BF16 ? block->strip_step : is_across ? STRIP : WORDS;  // a constant is quicker
    long row_step = is_across ? 1 : step, word_step = is_across ? step : 1;
    const float *strip = block->strip + first * row_step, *panel = block->panel;
    float *result = block->result + first * result_row;
    Wide sums[STRIP][MAX_VECTORS];
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int v = 0; v < vectors; v++) {
            sums[row][v] = (Wide){0};
            __builtin_prefetch(block->next_result + (first + row) * result_row + v * WIDE_LANES, 1);
        }
    if (!block->starts)
        UNROLLED for (int row = 0; row < rows; row++)
            UNROLLED for (int v = 0; v < vectors; v++)
                if (row < kept) sums[row][v] = WIDE(result + row * result_row + v * WIDE_LANES);
    Ahead left = block->left, right = block->right;
    for (long k = block->words; k--; strip += word_step, panel += vectors * WIDE_LANES) {
        if (WIDE_LANES == 16) fetch_line(&left);  // a narrower step is too short for both
        fetch_line(&right);
        UNROLLED for (int row = 0; row < rows; row++)
            UNROLLED for (int v = 0; v < vectors; v++)
                sums[row][v] =
                    add_product(sums[row][v], strip + row * row_step, WIDE(panel + v * WIDE_LANES));
    }
    block->left = left, block->right = right;
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int v = 0; v < vectors; v++)
            if (row < kept) WIDE(result + row * result_row + v * WIDE_LANES) = sums[row][v];
}

// Cuts a block into tiles whose sums, with a row of the panel, fill the registers.
INLINE void multiply_block(Block *block, long vectors, const int is_across) {
#define TILES_OF(rows, vectors, first, end)        \
    for (long row = first; row < end; row += rows) \
    multiply_tile(block, row, rows, vectors, is_across)
    if (vectors == MAX_VECTORS || WIDE_LANES < 16) {  // those panels divide every multiple of 16
        TILES_OF(6, MAX_VECTORS, 0, 12);
        TILES_OF(4, MAX_VECTORS, 12, STRIP);
    } else if (vectors == 2) {
        TILES_OF(8, 2, 0, STRIP);
    } else if (BF16 || is_across) {
        TILES_OF(STRIP, 1, 0, STRIP);
    } else {  // each row's address takes a register
        TILES_OF(8, 1, 0, STRIP);
    }
}

// A part of a right-hand matrix, and the terms with that matrix.
typedef struct {
    const Term *first, *end;
    long k, column, depth, width;
} Panel;

static Panel panel_after(Panel panel, const Shape *shape, const Term *end) {
    if ((panel.column += panel.width) == shape->columns) panel.column = 0, panel.k += DEPTH;
    if (panel.k >= shape->depth) panel.k = 0, panel.first = panel.end;
    while (panel.end < end && panel.end->right == panel.first->right) panel.end++;
    panel.depth = MIN(DEPTH, shape->depth - panel.k);
    panel.width = MAX_VECTORS * WIDE_LANES;
    while (panel.width > shape->columns - panel.column) panel.width /= 2;
    return panel;
}

INLINE Runs part_of(const float *stack, Strides step, long matrix, long row, long rows, long column,
                    long columns) {
    stack += matrix * step.matrix + row * step.row + column * step.column;
    return step.column == 1 ? (Runs){stack, step.row, rows, columns}
                            : (Runs){stack, step.column, columns, rows};
}

#define RIGHT_PART(p) part_of(right, shape->right, p.first->right, p.k, p.depth, p.column, p.width)
#define LEFT_PART(p, term, row) \
    part_of(left, shape->left, (term)->left, row, MIN(STRIP, shape->rows - (row)), p.k, p.depth)
#define RESULT_PART(p, term, at) \
    (result + (term)->result * shape->result.matrix + (at) * shape->result.row + p.column)
#define LOOK_AT(...) \
    block.left = (Ahead){LEFT_PART(__VA_ARGS__)}, block.next_result = RESULT_PART(__VA_ARGS__)

static void pack_panel(Runs runs, int is_across, float *panel, float *scratch) {
    if (is_across) return pack_across(runs, panel, runs.width);
    for (long column = 0; column < runs.count; column += STRIP) {
        long count = MIN(STRIP, runs.count), words = (runs.width + PER_WORD - 1) / PER_WORD;
        pack_along((Runs){runs.start + column * runs.step, runs.step, count, runs.width}, scratch);
        transpose(scratch, WORDS, panel + column, runs.count, count, words);
    }
}

// A whole strip of floats is read where it is. Any other is copied.
INLINE void multiply_strip(Block *block, Runs runs, int is_across, float *copy, long vectors) {
    block->strip = runs.start, block->strip_step = runs.step;
    if (BF16 || block->rows < STRIP) {
        is_across ? pack_across(runs, copy, STRIP) : pack_along(runs, copy);
        block->strip = copy, block->strip_step = is_across ? STRIP : WORDS;
    }
    is_across ? multiply_block(block, vectors, 1) : multiply_block(block, vectors, 0);
}

int multiply(const Shape *shape, const Term *terms, long count, const float *left,
             const float *right, float *result) {
    float words[WORDS * MAX_VECTORS * WIDE_LANES] __attribute__((aligned(64)));
    float strip[WORDS * STRIP] __attribute__((aligned(64))) = {0};
    const Term *end = terms + count;
    Block block = {.panel = words, .next_result = result, .result_row = shape->result.row};
    Panel panel = panel_after((Panel){terms, terms}, shape, end), next;
    for (; panel.first < end; panel = next) {
        next = panel_after(panel, shape, end);
        pack_panel(RIGHT_PART(panel), shape->right.column == 1, words, strip);
        block.words = (panel.depth + PER_WORD - 1) / PER_WORD;
        if (next.first < end) block.right = (Ahead){RIGHT_PART(next)};
        for (const Term *term = panel.first; term < panel.end; term++)
            for (long row = 0; row < shape->rows; row += STRIP) {
                if (row + STRIP < shape->rows)
                    LOOK_AT(panel, term, row + STRIP);
                else if (term + 1 < panel.end)
                    LOOK_AT(panel, term + 1, 0);
                else if (next.first < end)
                    LOOK_AT(next, next.first, 0);
                block.result = RESULT_PART(panel, term, row);
                block.rows = MIN(STRIP, shape->rows - row);
                block.starts = panel.k == 0 && term->starts;
                multiply_strip(&block, LEFT_PART(panel, term, row), shape->left.column != 1, strip,
                               panel.width / WIDE_LANES);
            }
    }
    return 0;
}
