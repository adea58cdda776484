// A network's first convolution, alone or with its pooling, bias and ReLU, and its gradient.
//
// It takes one image at a time, so that the patches and the maps never leave the cache.

#include "pooling.c"
#include "fusing.h"

#define GROUP 4  // filters whose gradients are summed at a time

typedef struct {
    int64_t channels, height, width, side, stride, padding;  // of an image, and of the kernel
    int64_t filters, rows, columns;                          // of the convolution's maps
    int64_t step;  // from one patch to the next: a multiple of 32
    Product maps, kernels;                                   // of one image; `kernels` adds
} Plan;

// One image's buffers, in a single allocation that starts at `maps`.
typedef struct {
    float *maps, *patches, *padded;
} Buffers;

static Buffers allocate(Plan plan) {
    const long pixels = plan.rows * plan.columns, maps = pixels * plan.filters;
    const long patches = pixels * plan.step + WIDE_LANES;
    const long padded =
        (plan.height + 2 * plan.padding) * (plan.width + 2 * plan.padding) * plan.channels;
    float *const all = scratch(maps + patches + padded);
    if (!all) return (Buffers){0};
    memset(all + maps, 0, (patches + padded + WIDE_LANES) * sizeof(float));
    return (Buffers){all, all + maps, all + maps + patches};
}

// Lists the values that each output sees. A vector may overshoot into a gap or the next patch.
static void cut_patches(Plan plan, const float *image, Buffers buffers) {
    const long line = plan.width * plan.channels, span = plan.side * plan.channels;
    const long margin = plan.padding * plan.channels, step = line + 2 * margin;
    for (long y = 0; y < plan.height; y++)
        memcpy(buffers.padded + (y + plan.padding) * step + margin, image + y * line,
               line * sizeof(float));
    for (long y = 0; y < plan.rows; y++)
        for (long x = 0; x < plan.columns; x++) {
            const float *from = buffers.padded + (y * step + x * plan.channels) * plan.stride;
            float *to = buffers.patches + (y * plan.columns + x) * plan.step;
            for (long down = 0; down < plan.side; down++, from += step, to += span)
                for (long i = 0; i < span; i += WIDE_LANES) WIDE(to + i) = WIDE(from + i);
        }
}

#define OUTPUT_PIXELS (pool ? pool->rows * pool->columns : plan->rows * plan->columns)
#define FOR_EACH_IMAGE                                                     \
    for (long at = 0; count-- && !fails; at += OUTPUT_PIXELS * plan->filters, \
              images += plan->height * plan->width * plan->channels)

// `kernels` is patch × filters. `pool` is for one image; without it there is no bias or ReLU.
int convolve(const Plan *plan, const Shape *pool, long count, const float *images,
             const float *kernels, const float *bias, float *outputs, int32_t *argmax) {
    const Buffers buffers = allocate(*plan);
    int fails = !buffers.maps;
    FOR_EACH_IMAGE {
        cut_patches(*plan, images, buffers);
        fails = run(plan->maps, buffers.patches, kernels, pool ? buffers.maps : outputs + at);
        if (!pool) continue;
        forward(pool, buffers.maps, outputs + at, argmax + at);
        activate(OUTPUT_PIXELS, plan->filters, bias, outputs + at);
    }
    free(buffers.maps);
    return fails;
}

// Adds to the gradient of the kernels, which is patch × filters, where there is no `pool`.
int differentiate(const Plan *plan, long count, const float *images, const float *grads,
                  float *grad_kernels) {
    const Shape *const pool = NULL;
    const Buffers buffers = allocate(*plan);
    int fails = !buffers.maps;
    FOR_EACH_IMAGE {
        cut_patches(*plan, images, buffers);
        fails = run(plan->kernels, buffers.patches, grads + at, grad_kernels);
    }
    free(buffers.maps);
    return fails;
}

// Adds to the gradients of the bias and the kernels, which here is filters × `plan->step`.
// Only the patches of the maxima count, which are a fifth of all.
int differentiate_pooled(const Plan *plan, const Shape *pool, long count, const float *images,
                         const float *outputs, const int32_t *argmax, const float *grads,
                         float *grad_kernels, float *grad_bias) {
    const long filters = plan->filters, step = plan->step, size = OUTPUT_PIXELS * filters;
    const Buffers buffers = allocate(*plan);
    const int fails = !buffers.maps;
    FOR_EACH_IMAGE {
        deactivate(OUTPUT_PIXELS, filters, outputs + at, grads + at, buffers.maps, grad_bias);
        cut_patches(*plan, images, buffers);
        for (long first = 0; first < filters; first += GROUP)
            for (long k = 0; k < step; k += 2 * WIDE_LANES) {
                Wide sums[GROUP][2] = {0};
                for (long output = first; output < size; output += filters)
                    UNROLLED for (int i = 0; i < GROUP; i++) {
                        const float *patch = buffers.patches + argmax[at + output + i] * step + k;
                        sums[i][0] += buffers.maps[output + i] * WIDE(patch);
                        sums[i][1] += buffers.maps[output + i] * WIDE(patch + WIDE_LANES);
                    }
                UNROLLED for (int i = 0; i < 2 * GROUP; i++)
                    WIDE(grad_kernels + (first + i / 2) * step + k + i % 2 * WIDE_LANES) +=
                        sums[i / 2][i % 2];
            }
    }
    free(buffers.maps);
    return fails;
}
