// A network's first convolution, alone or with its pooling, bias and ReLU, and its gradient.
//
// It takes one image at a time, so that the patches and the maps never leave the cache.

#include "pooling.c"
#include "fusing.h"

typedef struct {
    int64_t channels, height, width, side, stride, padding;  // of an image, and of the kernel
    int64_t filters, rows, columns;                          // of the convolution's maps
    Product maps, kernels;                                   // of one image; `kernels` adds
} Plan;

// One image's buffers, in a single allocation that starts at `maps`.
typedef struct {
    float *maps, *grads, *patches, *padded;
} Buffers;

static Buffers allocate(Plan plan) {
    const long pixels = plan.rows * plan.columns, maps = pixels * plan.filters;
    const long patches = pixels * plan.side * plan.side * plan.channels + WIDE_LANES;
    const long padded =
        (plan.height + 2 * plan.padding) * (plan.width + 2 * plan.padding) * plan.channels;
    float *const all = scratch(2 * maps + patches + padded);
    if (!all) return (Buffers){0};
    memset(all + 2 * maps + patches, 0, (padded + WIDE_LANES) * sizeof(float));
    return (Buffers){all, all + maps, all + 2 * maps, all + 2 * maps + patches};
}

// Lists the values that each output sees. A vector may overshoot into what is written next.
static void cut_patches(Plan plan, const float *image, Buffers buffers) {
    const long line = plan.width * plan.channels, span = plan.side * plan.channels;
    const long margin = plan.padding * plan.channels, step = line + 2 * margin;
    for (long y = 0; y < plan.height; y++)
        memcpy(buffers.padded + (y + plan.padding) * step + margin, image + y * line,
               line * sizeof(float));
    float *to = buffers.patches;
    for (long y = 0; y < plan.rows; y++)
        for (long x = 0; x < plan.columns; x++) {
            const float *from = buffers.padded + (y * step + x * plan.channels) * plan.stride;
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

// Adds to the gradients of the kernels and the bias.
int differentiate(const Plan *plan, const Shape *pool, long count, const float *images,
                  const float *outputs, const int32_t *argmax, const float *grads,
                  float *grad_kernels, float *grad_bias) {
    const Buffers buffers = allocate(*plan);
    int fails = !buffers.maps;
    FOR_EACH_IMAGE {
        if (pool) {
            deactivate(OUTPUT_PIXELS, plan->filters, outputs + at, grads + at, buffers.grads,
                       grad_bias);
            backward(pool, buffers.grads, argmax + at, buffers.maps);
        }
        cut_patches(*plan, images, buffers);
        fails = run(plan->kernels, buffers.patches, pool ? buffers.maps : grads + at, grad_kernels);
    }
    free(buffers.maps);
    return fails;
}
