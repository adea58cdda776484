// SqueezeNet's Fire module, alone or with the pooling after it, and its gradients. The two
// expansions are written side by side.

#include "pooling.c"
#include "fusing.h"

#define GROUP 4  // images whose squeezed maps and their gradients fit the first cache
#define OUTPUT_PIXELS (pool ? pool->count * pool->rows * pool->columns : plan->pixels)

// A convolution's products, by what they compute.
typedef struct {
    Product inputs, kernels, outputs;
} Conv;

typedef struct {
    int64_t pixels, inner, half;  // the last two are the filters of the squeeze and an expansion
    Conv squeeze, narrow, wide;   // of which the last adds its `inputs` to those of `narrow`
} Plan;

// The module's operands, or their gradients.
typedef struct {
    float *maps, *squeeze, *squeeze_bias, *narrow, *narrow_bias, *wide, *wide_bias;
} Inputs;

// `pool` and `argmax` may be null.
int fire(const Plan *plan, const Shape *pool, const Inputs *in, float *inner, float *outputs,
         int32_t *argmax) {
    const long half = plan->half;
    float *const expanded = pool ? scratch(plan->pixels * 2 * half) : outputs, bias[2 * half];
    if (!expanded) return 1;
    int fails = run(plan->squeeze.outputs, in->maps, in->squeeze, inner);
    activate(plan->pixels, plan->inner, in->squeeze_bias, inner);
    fails |= run(plan->wide.outputs, inner, in->wide, expanded + half);
    fails |= run(plan->narrow.outputs, inner, in->narrow, expanded);
    if (pool) {  // which commutes with the bias and the ReLU
        forward(pool, expanded, outputs, argmax);
        free(expanded);
    }
    memcpy(bias, in->narrow_bias, half * sizeof(float));
    memcpy(bias + half, in->wide_bias, half * sizeof(float));
    activate(OUTPUT_PIXELS, 2 * half, bias, outputs);
    return fails;
}

// One vector of the squeezed maps of a few images, with a margin of zeros, and its gradient.
typedef struct {
    Wide *values, *grads;
    const long *places;            // of each position in a map
    long images, line, area;       // the last two include the margin
    long windows, outputs, inner;  // an image's pooled pixels, their channels, and the squeeze's
} Group;

// Takes one filter's pooled gradients back to its kernel and to the patch of each maximum.
INLINE void scatter(Group group, const float *grads, const int32_t *argmax, const float *kernel,
                    float *grad_kernel, const int side) {
    Wide taps[9], sums[9];
    UNROLLED for (int i = 0; i < side * side; i++)
        taps[i] = WIDE(kernel + i * group.inner), sums[i] = WIDE(grad_kernel + i * group.inner);
    for (long window = 0; window < group.windows; window++)
        for (long image = 0; image < group.images; image++) {
            const long at = (image * group.windows + window) * group.outputs;
            const long corner =
                image * group.area + group.places[argmax[at]] - side / 2 * (group.line + 1);
            const float grad = grads[at];
            UNROLLED for (int i = 0; i < side * side; i++) {
                const long place = corner + i / side * group.line + i % side;
                sums[i] += grad * group.values[place];
                group.grads[place] += grad * taps[i];
            }
        }
    UNROLLED for (int i = 0; i < side * side; i++) WIDE(grad_kernel + i * group.inner) = sums[i];
}

// Does the work of the expansions' products for the maxima alone, which are a fifth of the outputs.
static void through_maxima(const Plan *plan, Shape pool, const Inputs *in, const float *inner,
                           const float *grads, const int32_t *argmax, const Inputs *of,
                           float *of_inner) {
    const long pixels = pool.height * pool.width, depth = plan->inner, half = plan->half;
    const long line = pool.width + 2, area = (pool.height + 2) * line;  // 10 × 10 at most
    long places[pixels];
    for (long at = 0; at < pixels; at++)
        places[at] = (at / pool.width + 1) * line + at % pool.width + 1;
    Wide values[GROUP * area] __attribute__((aligned(64)));
    Wide sums[GROUP * area] __attribute__((aligned(64)));
    memset(values, 0, sizeof values);
    memset(of->narrow, 0, half * depth * sizeof(float));
    memset(of->wide, 0, half * 9 * depth * sizeof(float));
    Group group = {values, sums, places, 0, line, area, pool.rows * pool.columns, 2 * half, depth};
#define FOR_EACH_PIXEL                                 \
    for (long image = 0; image < group.images; image++) \
        for (long at = 0; at < pixels; at++)
#define PACKED(maps) WIDE(maps + ((first + image) * pixels + at) * depth + k)
    for (long first = 0; first < pool.count; first += GROUP)
        for (long k = 0; k < depth; k += WIDE_LANES) {
            group.images = MIN(GROUP, pool.count - first);
            FOR_EACH_PIXEL values[image * area + places[at]] = PACKED(inner);
            memset(sums, 0, sizeof sums);
            for (long f = 0, at = first * group.windows * 2 * half; f < half; f++, at++) {
                scatter(group, grads + at, argmax + at, in->narrow + f * depth + k,
                        of->narrow + f * depth + k, 1);
                scatter(group, grads + at + half, argmax + at + half, in->wide + f * 9 * depth + k,
                        of->wide + f * 9 * depth + k, 3);
            }
            FOR_EACH_PIXEL PACKED(of_inner) = sums[image * area + places[at]];
        }
}

// Writes the gradients to `of`, whose `maps` may be null.
int differentiate(const Plan *plan, const Shape *pool, const Inputs *in, const float *inner,
                  const float *outputs, const int32_t *argmax, const float *grads,
                  const Inputs *of) {
    const long half = plan->half, pixels = OUTPUT_PIXELS;
    float *const of_outputs = scratch(pixels * 2 * half + plan->pixels * plan->inner);
    if (!of_outputs) return 1;
    float *const of_inner = of_outputs + pixels * 2 * half, of_bias[2 * half];
    memset(of_bias, 0, sizeof of_bias);
    deactivate(pixels, 2 * half, outputs, grads, of_outputs, of_bias);
    memcpy(of->narrow_bias, of_bias, half * sizeof(float));
    memcpy(of->wide_bias, of_bias + half, half * sizeof(float));
    int fails = 0;
    if (pool) {
        through_maxima(plan, *pool, in, inner, of_outputs, argmax, of, of_inner);
    } else {
        fails |= run(plan->narrow.inputs, of_outputs, in->narrow, of_inner);
        fails |= run(plan->narrow.kernels, of_outputs, inner, of->narrow);
        fails |= run(plan->wide.inputs, of_outputs + half, in->wide, of_inner);
        fails |= run(plan->wide.kernels, of_outputs + half, inner, of->wide);
    }
    memset(of->squeeze_bias, 0, plan->inner * sizeof(float));
    deactivate(plan->pixels, plan->inner, inner, of_inner, of_inner, of->squeeze_bias);
    fails |= run(plan->squeeze.kernels, of_inner, in->maps, of->squeeze);
    if (of->maps) fails |= run(plan->squeeze.inputs, of_inner, in->squeeze, of->maps);
    free(of_outputs);
    return fails;
}
